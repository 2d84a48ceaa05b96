"""Recognise the statements that fill a tile from global memory, however they are written."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import BANK_BYTES
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import NotConstant, as_expr, evaluate
from tilelang_mfma.tileop.call import Region, is_fragment, is_shared, plain
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.tree import Elementwise, Node, Reduction

LARGEST_OFFSET = (1 << 31) - (1 << 16)
"""A buffer load reaches this many bytes past its descriptor's base, the tile's corner."""


@dataclass(frozen=True, eq=False)
class TileRead:
    """A global load at `origin + relative`, where only `relative` depends on the tile's element."""

    load: tirx.BufferLoad
    origin: tuple[Index, ...]
    relative: tuple[Index, ...]
    extents: tuple[int, ...]
    """Of the box that `relative` stays in."""
    within_rows: bool = False
    """It only runs where the box ends before the tensor's rows do."""

    @property
    def buffer(self) -> tirx.Buffer:
        return self.load.buffer

    @property
    def strides(self) -> list[Index]:
        return [plain(stride) for stride in ir.strides_of(self.buffer)]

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

    def reachable(self, kernel: Kernel) -> list[tirx.PrimExpr]:
        """What must hold for offsets to fit, and for no vector to straddle the start of a row."""
        spans = (
            as_expr(s).astype("int64") * n
            for s, n in zip(self.strides, self.extents, strict=True)
            if n > 1
        )
        span = sum(spans) * element_size(self.buffer)
        start = as_expr(self.origin[-1])
        return kernel.unproved(span < LARGEST_OFFSET, tirx.any(start >= 0, start % self.width == 0))

    def edge_is_clean(self, kernel: Kernel) -> list[tirx.PrimExpr]:
        """What must hold for no vector to straddle the end of a row."""
        either = (
            kernel.unproved(self.room % self.width == 0),
            kernel.unproved(self.room >= self.extents[-1]),
        )
        return [tirx.any(either[0][0], either[1][0])] if all(either) else []

    def dword_aligned(self, kernel: Kernel) -> list[tirx.PrimExpr]:
        unit = max(BANK_BYTES // element_size(self.buffer), 1)
        return kernel.unproved(*(n % unit == 0 for n in (*self.strides[:-1], self.origin[-1])))


@dataclass(eq=False)
class Fill(Elementwise):
    """`target[variables] = value`. A tile in LDS has two variables, for its rows and columns."""

    target: Region
    value: tirx.PrimExpr
    reads: tuple[TileRead, ...]
    """The loads in `value` that vary over the tile, or none if any is gathered."""
    conditions: tuple[tirx.PrimExpr, ...]
    """If `value` is its one read where these hold and zero elsewhere, it is given as that read."""
    ahead: int = 0
    """Trips by which its loads into registers go ahead of their use."""
    direct: bool = False
    """It goes straight into a slot of a ring in LDS."""

    @property
    def prefetched(self) -> bool:
        return self.direct or self.ahead > 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extents

    @property
    def is_copy(self) -> bool:
        return len(self.reads) == 1 and self.value.same_as(self.reads[0].load)

    @property
    def bytes(self) -> int:
        return prod(self.shape) * element_size(self.target.buffer)

    def table_entries(self) -> list[tirx.BufferLoad]:
        """The loads that pick a row and depend on no other load."""
        row, column = self.variables
        loads = (x for x in ir.nodes(self.value, tirx.BufferLoad) if x.buffer.scope() == "global")
        by_row = (x for x in loads if ir.mentions(x, [row]) and not ir.mentions(x, [column]))
        return [
            x
            for x in by_row
            if not any(ir.mentions(y, [row]) for y in ir.nodes(x, tirx.BufferLoad)[:-1])
        ]

    def gathering(self) -> Fill:
        """The same fill, to be done without buffer loads."""
        return replace(self, value=self.body.value, reads=(), conditions=())


def as_fill(
    kernel: Kernel, node: Node, bindings: dict[tirx.Var, Index] | None = None
) -> Fill | None:
    """`bindings` are the values of names that the fill may not rely on."""
    if not isinstance(node, Elementwise) or isinstance(node, Reduction):
        return None
    body = _one_store(ir.substitute(ir.inline_bindings(node.body), bindings or {}))
    if body is None or not all(isinstance(extent, int) for extent in node.extents):
        return None
    variables, extents, target = list(node.variables), list(node.extents), body.buffer
    if is_shared(target) and len(variables) == 1 and len(target.shape) > 1:
        variables, extents = [tirx.Var("row", "int32"), *variables], [1, *extents]
    rank = len(variables)
    storable = is_fragment(target) or (is_shared(target) and rank == 2 and ir.static_shape(target))
    if not storable or not ir.has_whole_bytes(target) or not 0 < rank <= len(target.shape):
        return None
    steps = [0] * (len(target.shape) - rank) + [
        v if ir.mentions(body, [v]) else 0 for v in variables
    ]
    origin = tuple(plain(index - step) for index, step in zip(body.indices, steps, strict=True))
    if any(ir.mentions(start, [*variables, *kernel.varying]) for start in origin):
        return None
    if any(isinstance(s, int) and n > 1 for s, n in zip(steps[-rank:], extents, strict=True)):
        return None

    effects = ir.Effects.of(body.value)
    scopes = {buffer.scope() for buffer in effects.buffers}
    if "global" not in scopes or scopes - {"global", "local.var"} or effects.pointers:
        return None
    value, conditions = _masked_load(body.value, variables[-1])
    loads = [x for x in ir.nodes(value, tirx.BufferLoad) if ir.mentions(x, variables)]
    found = [_tile_read(kernel, x, variables, extents) for x in loads]
    reads = tuple(read for read in found if read is not None)
    if len(reads) < len(loads):
        value, reads, conditions = body.value, (), ()
    region = Region(target, origin, (*[1] * (len(origin) - rank), *extents))
    return Fill(
        node.stmt,
        node.place,
        tuple(variables),
        tuple(extents),
        body,
        region,
        value,
        reads,
        conditions,
    )


def _one_store(body: tirx.Stmt | None) -> tirx.BufferStore | None:
    if isinstance(body, tirx.IfThenElse):
        yes, no = _one_store(body.then_case), _one_store(body.else_case)
        if yes is None or no is None or not yes.buffer.same_as(no.buffer):
            return None
        if not all(map(tirx.analysis.expr_deep_equal, yes.indices, no.indices)):
            return None
        return ir.store(
            yes.buffer, yes.indices, tirx.if_then_else(body.condition, yes.value, no.value)
        )
    return body if isinstance(body, tirx.BufferStore) else None


def _masked_load(
    value: tirx.PrimExpr, column: tirx.Var
) -> tuple[tirx.PrimExpr, tuple[tirx.PrimExpr, ...]]:
    """`load if condition else 0`, for a condition on whole rows, is a load with lanes masked."""
    if ir.op_name(value) == "tirx.if_then_else":
        condition, load, other = value.args
        if (
            ir.is_zero(other)
            and isinstance(load, tirx.BufferLoad)
            and ir.mentions(load, [column])
            and not ir.mentions(condition, [column])
        ):
            return load, (condition,)
    return value, ()


def _tile_read(
    kernel: Kernel, load: tirx.BufferLoad, variables: list[tirx.Var], extents: list[int]
) -> TileRead | None:
    buffer = load.buffer
    plain_tensor = ir.has_whole_bytes(buffer) and ir.is_zero(buffer.elem_offset)
    if (
        buffer.scope() != "global"
        or not plain_tensor
        or kernel.has_safe_values
        or ir.mentions(load, kernel.varying)
    ):
        return None
    for variable, extent in zip(variables, extents, strict=True):
        kernel.declare(variable, 0, extent)
    grid = dict(zip(variables, np.indices(extents, sparse=True), strict=True))
    origin = [
        kernel.simplify(ir.substitute(index, dict.fromkeys(variables, 0))) for index in load.indices
    ]
    relative = [
        kernel.simplify(index - start) if ir.mentions(index, variables) else 0
        for index, start in zip(load.indices, origin, strict=True)
    ]
    try:
        values = [np.asarray(evaluate(as_expr(step), grid)) for step in relative]
    except NotConstant:
        return None
    if any(steps.min() < 0 for steps in values):
        return None
    read = TileRead(
        load, tuple(origin), tuple(relative), tuple(int(steps.max()) + 1 for steps in values)
    )
    return None if any(map(ir.is_zero, read.reachable(kernel))) else read
