"""Recognises the statements that fill a tile from global memory, however they are written."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from tvm import tirx
from typing_extensions import Self

from tilelang_mfma.arch import BANK_BYTES
from tilelang_mfma.device import ir
from tilelang_mfma.device.ir import element_size
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import NotConstant, as_expr, evaluate
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import Effects, inline_bindings
from tilelang_mfma.program.facts import Facts
from tilelang_mfma.program.feeding import may_speculate
from tilelang_mfma.program.fills import divides_under_a_choice, one_store
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Change, Map, Node

LARGEST_OFFSET = (1 << 31) - (1 << 16)
"""The bytes that a buffer load may reach past its descriptor's base, the tile's corner.

Offsets are int32. The last 64 KiB are kept for masked lanes, whose offsets must be out of range.
"""
_PROMOTED = ("int8", "uint8", "int16", "uint16")
"""The types that become int32, exactly, in a choice between one of them and a plain 0."""


@dataclass(frozen=True, eq=False)
class TileRead:
    """A global load at `origin + relative`, where only `relative` depends on the tile's element."""

    load: tirx.BufferLoad
    origin: tuple[Index, ...]
    relative: tuple[Index, ...]
    extents: tuple[int, ...]
    """The size of the box that `relative` stays in."""
    within_rows: bool = False
    """Whether it runs only where the box ends before the tensor's rows do."""

    @property
    def buffer(self) -> tirx.Buffer:
        return self.load.buffer

    @property
    def strides(self) -> list[Index]:
        return ir.strides_of(self.buffer)

    @property
    def width(self) -> int:
        """The most elements that one load can take."""
        if not (isinstance(self.strides[-1], int) and self.strides[-1] == 1):
            return 1
        return min(WIDEST // element_size(self.buffer), 1 << self.extents[-1].bit_length() - 1)

    @property
    def room(self) -> Index:
        """Elements from the origin to the end of the tensor's row."""
        return self.buffer.shape[-1] - self.origin[-1]

    def reachable(self, facts: Facts) -> list[tirx.PrimExpr]:
        """Lists what must hold for offsets to fit, and no vector to straddle a row's start."""
        axes = ((as_expr(s), n) for s, n in zip(self.strides, self.extents, strict=True) if n > 1)
        span = sum(stride.astype("int64") * n for stride, n in axes) * element_size(self.buffer)
        start = as_expr(self.origin[-1])
        return facts.unproved(span < LARGEST_OFFSET, tirx.any(start >= 0, start % self.width == 0))

    def edge_is_clean(self, facts: Facts) -> list[tirx.PrimExpr]:
        """Lists what must hold for no vector to straddle a row's end."""
        either = facts.unproved(self.room % self.width == 0, self.room >= self.extents[-1])
        return [tirx.any(*either)] if len(either) == 2 else []

    def dword_aligned(self, facts: Facts) -> list[tirx.PrimExpr]:
        unit = max(BANK_BYTES // element_size(self.buffer), 1)
        return facts.unproved(*(n % unit == 0 for n in (*self.strides[:-1], self.origin[-1])))


@dataclass(frozen=True, eq=False)
class Copy(Map):
    """`target[variables] = value`. A tile in LDS has two variables, for its rows and columns."""

    target: Region
    value: tirx.PrimExpr
    reads: tuple[TileRead, ...]
    """The loads in `value` that vary over the tile, or none if any is gathered."""
    conditions: tuple[tirx.PrimExpr, ...]
    """The mask of a masked load: `value` is then the bare load, and zero is stored elsewhere."""
    rows: tuple[tirx.BufferLoad, ...] = ()
    """In place of `reads`, the loads of a gather that take one address for each row."""
    gathers: tuple[tirx.BufferLoad, ...] = ()
    """In place of either, loads at any subscripts. With none of the three, `value` is staged."""
    ahead: int = 0
    """The prefetch distance of its loads into registers, in iterations."""
    direct: bool = False
    """Whether it loads straight into one buffer of a multi-buffered tile in LDS."""
    iterations: int = 1
    """How many iterations' columns each direct load brings."""

    def rewritten(self, change: Change) -> Self:
        body = change(self.body)
        if self.target.in_registers:
            return replace(self, body=body, target=Region.of(body.buffer))
        return replace(self, body=body, target=self.target.rewritten(change))

    @property
    def prefetched(self) -> bool:
        return self.direct or self.ahead > 0

    @property
    def sources(self) -> tuple[tirx.BufferLoad, ...]:
        """The loads that are made ahead of the rest of `value`."""
        return self.rows or self.gathers or tuple(read.load for read in self.reads)

    @property
    def is_verbatim(self) -> bool:
        return len(self.sources) == 1 and self.value.same_as(self.sources[0])

    @property
    def bytes(self) -> int:
        return prod(self.extents) * element_size(self.target.buffer)

    def table_entries(self) -> list[tirx.BufferLoad]:
        """Lists a gather's index loads: those that pick a row, and need no other such load.

        In a tile of one row, they pick an element.
        """
        row, column = self.variables
        loads = [x for x in ir.nodes(self.body.value, tirx.BufferLoad) if ir.in_memory(x.buffer)]
        if self.extents[0] == 1:
            row, column = column, row
            loads = [y for x in loads for y in _in_subscripts(x)]
        by_row = (x for x in loads if ir.mentions(x, [row]) and not ir.mentions(x, [column]))
        return [x for x in by_row if not any(ir.mentions(y, [row]) for y in _in_subscripts(x))]

    def gathering(self) -> Copy:
        """Gives the same copy as a gather, which uses no buffer loads."""
        return replace(self, value=_bits(self.body), reads=(), conditions=())

    def with_sources(self, kernel: Kernel) -> Copy:
        """Sets a gather's loads apart from the rest of its value, which would wait for them.

        They are `rows` if each is known to stay in one row of its tensor.
        """
        if self.reads or self.target.in_registers or divides_under_a_choice(self.value):
            return self
        value, conditions = _masked_load(self.value, list(self.variables))
        loads = tuple(x for x in _outermost_loads(value) if ir.mentions(x, self.variables))
        column, width = self.variables[1], self.extents[1]
        by_rows = self.extents[0] > 1 and not any(ir.mentions(c, [column]) for c in conditions)
        if loads and by_rows and all(_is_in_one_row(kernel, x, column, width) for x in loads):
            return replace(self, value=value, conditions=conditions, rows=loads)
        loads = tuple(x for x in _outermost_loads(self.value) if ir.is_global(x.buffer))
        if isinstance(self.value, tirx.BufferLoad):
            return replace(self, gathers=loads) if self.is_scattered(self.value) else self
        if not all(may_speculate(kernel, x) for x in loads):
            return self
        masked = _mask_in_address(kernel, self.value)
        if masked is not None and self.is_scattered(self.value.args[1]):
            return replace(self, value=masked, gathers=(masked,))
        return replace(self, gathers=loads)

    def is_scattered(self, load: tirx.BufferLoad) -> bool:
        """Whether it takes the elements of the tile's rows one by one."""
        column, (*rows, last) = self.variables[-1], load.indices or [0]
        rest = ir.plain(last - column.astype(last.dtype)) if ir.mentions(last, [column]) else 0
        return any(ir.mentions(index, [column]) for index in (*rows, rest))


@dataclass(frozen=True, eq=False)
class Fetch(Node):
    """Starts the loads of a copy that stands later in the same body."""

    copy: Copy

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(
            ir.substitute(self.copy.body.value, dict.fromkeys(self.copy.variables, 0))
        )


def as_copy(program: Program, node: Node) -> Copy | None:
    """Recognises a node as a `Copy`, if it sets a whole tile from tensors."""
    if type(node) is not Map or node.given or not node.place.group.everyone:
        return None
    body = one_store(inline_bindings(node.body))
    if body is None or not all(isinstance(extent, int) for extent in node.extents):
        return None
    variables, extents, target = list(node.variables), list(node.extents), body.buffer
    if ir.is_shared(target) and len(variables) == 1 and len(target.shape) > 1:
        other = int(not ir.mentions(body.indices[-1], variables))  # It fills a row, or a column.
        variables.insert(other, tirx.Var("only", "int32"))
        extents.insert(other, 1)
    rank = len(variables)
    if not 0 < rank <= len(target.shape):
        return None
    steps = [
        v if n > 1 or ir.mentions(body, [v]) else 0 for v, n in zip(variables, extents, strict=True)
    ]
    steps = [0] * (len(target.shape) - rank) + steps
    origin = tuple(ir.plain(index - step) for index, step in zip(body.indices, steps, strict=True))
    region = Region(target, origin, (*[1] * (len(origin) - rank), *extents))
    corner, effects = Effects.of(*origin), Effects.of(body.value)
    value, conditions = _masked_load(_bits(body), variables)
    loads = _outermost_loads(value)
    in_addresses = (a for a in effects.accesses if a.scope != "global" and not a.is_scalar)
    if (
        not (region.whole if ir.is_fragment(target) else ir.is_shared(target) and rank == 2)
        or not corner.variables.isdisjoint(variables)
        or not all(access.is_private for access in corner.accesses)
        or {"global"} != {load.buffer.scope() for load in loads if not ir.is_private(load.buffer)}
        or not all(
            access.in_lds and not access.storage.same_as(target.data) for access in in_addresses
        )
        or any(access.indices is None for access in effects.accesses)
        or any(b.dtype.lanes > 1 or not ir.is_movable(b) for b in (target, *effects.buffers))
        or program.uniformity.varies(effects | corner)
    ):
        return None
    varying = [x for x in ir.nodes(value, tirx.BufferLoad) if ir.mentions(x, variables)]
    found = [_tile_read(program, x, variables, extents) for x in varying]
    reads = tuple(read for read in found if read is not None)
    copy = Copy(
        node.place, tuple(variables), tuple(extents), body, region, value, reads, conditions
    )
    return copy if len(reads) == len(varying) else copy.gathering()


def _masked_load(
    value: tirx.PrimExpr, variables: list[tirx.Var]
) -> tuple[tirx.PrimExpr, tuple[tirx.PrimExpr, ...]]:
    """Splits `load if condition else 0` into load and mask, if it masks whole vectors."""
    is_narrowed = isinstance(value, tirx.Cast) and value.value.dtype == "int32"
    choice = value.value if is_narrowed else value
    if ir.op_name(choice) == ir.CHOICE:
        condition, load, other = choice.args
        if is_narrowed and isinstance(load, tirx.Cast) and str(value.dtype) in _PROMOTED:
            load = load.value
        is_load = isinstance(load, tirx.BufferLoad) and load.dtype == value.dtype
        if ir.is_zero(other) and is_load and load.indices:
            along = [v for v in variables if ir.mentions(load.indices[-1], [v])]
            if along and not ir.mentions(condition, along):
                return load, (condition,)
    return value, ()


def _mask_in_address(kernel: Kernel, value: tirx.PrimExpr) -> tirx.BufferLoad | None:
    """Makes `load if condition else 0` a load from beyond the tensor."""
    if ir.op_name(value) != ir.CHOICE or not ir.is_zero(value.args[2]):
        return None
    condition, load, _ = value.args
    if not (isinstance(load, tirx.BufferLoad) and kernel.is_plain_tensor(load.buffer)):
        return None
    *rows, last = load.indices
    return ir.load(load.buffer, [*rows, tirx.Select(condition, last, tirx.const(-1, last.dtype))])


def _tile_read(
    program: Program, load: tirx.BufferLoad, variables: list[tirx.Var], extents: list[int]
) -> TileRead | None:
    facts = program.kernel.facts.with_loops(variables, extents)
    if not program.kernel.is_plain_tensor(load.buffer) or load.dtype.lanes > 1:
        return None
    grid = dict(zip(variables, np.indices(extents, sparse=True), strict=True))
    corner = dict.fromkeys(variables, 0)
    origin = [facts.simplify(ir.substitute(index, corner)) for index in load.indices]
    relative = [
        facts.simplify(index - start) if ir.mentions(index, variables) else 0
        for index, start in zip(load.indices, origin, strict=True)
    ]
    try:
        values = [np.asarray(evaluate(as_expr(step), grid)) for step in relative]
    except NotConstant:
        return None
    if any(steps.min() < 0 for steps in values):
        return None
    box = tuple(int(steps.max()) + 1 for steps in values)
    read = TileRead(load, tuple(origin), tuple(relative), box)
    return None if any(map(ir.is_zero, read.reachable(facts))) else read


def _bits(store: tirx.BufferStore) -> tirx.PrimExpr:
    """Gives the stored value, less any `reinterpret` into LDS, which takes bits of any type."""
    value = store.value
    retyped = ir.is_shared(store.buffer) and ir.op_name(value) == "tirx.reinterpret"
    return value.args[0] if retyped and value.args[0].dtype.lanes == 1 else value


def _in_subscripts(load: tirx.BufferLoad) -> list[tirx.BufferLoad]:
    return ir.nodes(load, tirx.BufferLoad)[:-1]


def _outermost_loads(value: tirx.PrimExpr) -> list[tirx.BufferLoad]:
    """Finds the loads that are not just part of another's subscript."""
    found: dict[int, tirx.BufferLoad] = {}
    ir.rewrite(value, lambda x: found.setdefault(ir.id_of(x), x), "BufferLoad", outermost=True)
    return list(found.values())


def _is_in_one_row(kernel: Kernel, load: tirx.BufferLoad, column: tirx.Var, width: int) -> bool:
    """Whether a row of the tile loads one element, or a run that is all in bounds if any is."""
    tensor, facts = load.buffer, kernel.facts
    if not kernel.is_plain_tensor(tensor) or load.dtype.lanes > 1:
        return False
    if not ir.mentions(load, [column]):
        return True
    *rows, last = load.indices
    start = as_expr(facts.simplify(last - column.astype(last.dtype)))
    if any(ir.mentions(index, [column]) for index in (*rows, start)):
        return False
    inside = start >= 0, start.astype("int64") + width <= tensor.shape[-1]
    return ir.same(ir.strides_of(tensor)[-1], 1) and not facts.unproved(*inside)
