"""Defines a kernel as a tree of frozen nodes.

A workgroup runs them in order, and finishes each before it starts the next. The iterations of a
`Map` are independent, and each happens once. Fields that default to None are the plan's to fill in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, takewhile
from math import prod
from typing import Any

from tilelang.ir import get_stmt_span
from tvm import DataType, tirx
from typing_extensions import Self

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.layout.distribution import Axis, Digit, Distribution, Index
from tilelang_mfma.layout.exchange import Rounds, Shuffle
from tilelang_mfma.program.call import GemmCall
from tilelang_mfma.program.effects import BARRIER, BREAKS, Access, Effects
from tilelang_mfma.program.thread_group import ThreadGroup

Change = Callable[[Any], Any]
"""Takes a statement or an expression, and gives another."""
NOTHING = tirx.Evaluate(0)


@dataclass(frozen=True)
class Place:
    """Who runs a statement, how often, and where the user wrote it."""

    group: ThreadGroup
    depth: int = 0
    """The number of loops around it."""
    source: str = ""
    repeat: bool = False
    """Whether it is a second copy of the statement, for iterations that cannot be prefetched."""

    @property
    def weight(self) -> float:
        """Estimates how often it runs. By convention, not measurement: 8 times a loop, 3 deep."""
        return 0.0 if self.repeat else 8.0 ** min(self.depth, 3)


@dataclass(frozen=True, eq=False)
class Node:
    place: Place

    @cached_property
    def effects(self) -> Effects:
        """What it touches and does. For a block, that is its header alone."""
        raise NotImplementedError

    def rewritten(self, change: Change) -> Self:
        """Applies `change` to each piece of its own TIR."""
        raise NotImplementedError

    def placed(self, **changes: Any) -> Self:
        return replace(self, place=replace(self.place, **changes))


@dataclass(frozen=True, eq=False)
class Opaque(Node):
    """A statement that each thread runs for itself."""

    stmt: tirx.Stmt

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(self.stmt)

    def rewritten(self, change: Change) -> Self:
        return replace(self, stmt=change(self.stmt))


@dataclass(frozen=True, eq=False)
class Table(Opaque):
    """Sets a variable that is the same for all threads, although each lane may hold a part of it.

    It may read tensors where the user does not.
    """

    @staticmethod
    def of(place: Place, name: str, value: tirx.PrimExpr) -> Table:
        variable = tirx.decl_buffer([1], value.dtype, name, scope="local.var")
        return Table(place, ir.store(variable, [0], value))

    @property
    def value(self) -> tirx.PrimExpr:
        return ir.load(self.stmt.buffer, [0])


@dataclass(frozen=True, eq=False)
class Map(Node):
    """`T.Parallel`, or a tile operator written out as one."""

    variables: tuple[tirx.Var, ...]
    extents: tuple[Index, ...]
    body: tirx.Stmt
    given: Mapping[tirx.Var, Axis] = field(default_factory=dict, kw_only=True)
    """Axes that are not the planner's to choose."""
    layout: Distribution | None = field(default=None, kw_only=True)
    once: bool = field(default=False, kw_only=True)
    """Whether only the first replica of an iteration runs it."""

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(self.body, *self.extents)

    def rewritten(self, change: Change) -> Self:
        return replace(self, body=change(self.body))

    @property
    def moves_a_matrix(self) -> bool:
        """Whether it reads or writes a matrix in memory."""
        in_memory = any(access.in_memory for access in self.effects.accesses)
        return in_memory and len(self.variables) > 1

    def overwrites(self, buffer: tirx.Buffer) -> bool:
        """Whether it sets every element of the buffer, and reads none."""
        if buffer.data in self.effects.reads or self.effects.calls & {*BREAKS}:
            return False
        return _sets_all(self.body, buffer, dict(zip(self.variables, self.extents, strict=True)))


def _sets_all(code: tirx.Stmt, buffer: tirx.Buffer, spans: Mapping[tirx.Var, Index]) -> bool:
    """Whether a store that is sure to run covers the buffer, as variables count to `spans`."""
    if isinstance(code, tirx.SeqStmt):
        return any(_sets_all(part, buffer, spans) for part in code.seq)
    if isinstance(code, tirx.For) and ir.is_zero(code.min) and isinstance(code.extent, tirx.IntImm):
        return code.extent.value > 0 and _sets_all(
            code.body, buffer, {**spans, code.loop_var: code.extent}
        )
    if not (isinstance(code, tirx.BufferStore) and code.buffer.same_as(buffer)):
        return False
    left = dict(spans)
    found = (left.pop(i, 0) if isinstance(i, tirx.Var) else 1 for i in code.indices)
    return all(map(ir.same, found, ir.shape_of(buffer)))


@dataclass(frozen=True, eq=False)
class Exchange:
    """A change of layout. `scratch` is the LDS that it passes through, if it does."""

    source: Distribution
    target: Distribution
    dtype: str
    route: Shuffle | Rounds | None = None
    scratch: tirx.Buffer | None = None

    @staticmethod
    def gathering(parts: Axis, each: Distribution, dtype: str) -> Exchange:
        """Makes an all-gather: each thread along `parts` has one value, and gets all of them."""
        shape = parts.width, *each.shape
        apart = Distribution(shape, (parts, *each.axes), each.threads)
        return Exchange(apart, replace(apart, axes=(Axis(), *each.axes)), dtype)


@dataclass(frozen=True, eq=False)
class Reduce(Map):
    """A reduction over `variables[dim]`. `body` stores a source element to its destination."""

    kind: str
    dim: int
    clear: bool
    keeps_nan: bool = False
    exchange: Exchange | None = None
    """The all-gather of the waves' partial results."""

    @cached_property
    def effects(self) -> Effects:
        kept = [] if self.clear else [ir.load(self.body.buffer, self.body.indices)]
        return Effects.of(self.body, *kept, *self.extents)

    @property
    def dtype(self) -> str:
        """The type that it accumulates in."""
        dtype = self.body.buffer.dtype
        narrow = "float" in str(dtype) and dtype.bits < 32
        wide = "float32" if narrow else "int32" if str(dtype) == "bool" else None
        return str(DataType(wide).with_lanes(dtype.lanes) if wide else dtype)


@dataclass(frozen=True, eq=False)
class Scan(Reduce):
    """A prefix scan along `variables[dim]`, of elements that fit the threads' registers."""

    reverse: bool = field(default=False, kw_only=True)

    @property
    def digits_in_a_wave(self) -> list[Digit]:
        """The scanned axis's digits, up to the first that counts waves."""
        assert self.layout is not None
        return list(takewhile(lambda d: d.stride < WAVE, self.layout.axes[self.dim].split(WAVE)))

    def gathering(self) -> Exchange | None:
        """Makes the all-gather of the totals of the runs that one wave holds, if it needs one."""
        loop, dim, low = self.layout, self.dim, self.digits_in_a_wave
        assert loop is not None
        if not (high := [*loop.axes[dim].split(WAVE)][len(low) :]):
            return None
        runs = loop.padded_shape[dim] // prod(digit.size for digit in low)
        shape = *loop.shape[:dim], runs, *loop.shape[dim + 1 :]
        axes = (
            (*loop.axes[:dim], axis, *loop.axes[dim + 1 :]) for axis in (Axis.of(*high), Axis())
        )
        source, target = (Distribution(shape, each, loop.threads) for each in axes)
        return Exchange(source, target, self.dtype)


@dataclass(frozen=True, eq=False)
class Convert(Node):
    """A copy between fragments of different layouts, which reads one of each set of replicas."""

    source: tirx.Buffer
    target: tirx.Buffer
    exchange: Exchange

    @cached_property
    def effects(self) -> Effects:
        return Effects((Access.to(self.source, True, False), Access.to(self.target, False, True)))


@dataclass(frozen=True, eq=False)
class Gemm(Node):
    call: GemmCall
    tiling: Tiling | None = None
    reasons: tuple[str, ...] = ()
    """Why that tiling was chosen."""

    @cached_property
    def effects(self) -> Effects:
        call = self.call
        kept = not (isinstance(call.clear, int) and call.clear)
        regions = [(region, True, False) for region in call.operands] + [(call.c, kept, True)]
        accesses = tuple(Access.to(region.buffer, *how) for region, *how in regions)
        starts = (start for region, *_ in regions for start in region.origin)
        return Effects(accesses) | Effects.of(*starts, call.clear, call.k_start)

    def rewritten(self, change: Change) -> Self:
        return replace(self, call=self.call.with_regions(lambda region: region.rewritten(change)))


@dataclass(frozen=True, eq=False)
class Block(Node):
    """Nodes under an attribute, or under one of the headers below."""

    header: tirx.Stmt
    """The statement, with nothing in its bodies."""
    bodies: tuple[tuple[Node, ...], ...]

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(self.header)

    @cached_property
    def inner_effects(self) -> Effects:
        return effects_of(chain(*self.bodies))

    def rewritten(self, change: Change) -> Self:
        return replace(self, header=change(self.header))

    def around(self, *bodies: tirx.Stmt) -> tirx.Stmt:
        return with_bodies(self.header, *bodies)


@dataclass(frozen=True, eq=False)
class Loop(Block):
    """A `for` or a `while`. Its header reads no memory, and it has no `continue`."""

    stages: int = 0
    asked: str | None = field(default=None, kw_only=True)
    """The schedule that the user asked for."""
    is_implied: bool = field(default=False, kw_only=True)
    """Whether its stages are ours, and the user wrote a plain loop."""


@dataclass(frozen=True, eq=False)
class Branch(Block):
    """An `if`, with both of its sides."""

    @cached_property
    def sides_meet(self) -> bool:
        """Whether both sides have barriers of the user's, at which their threads may meet."""
        return all(BARRIER in effects_of(body).calls for body in self.bodies)

    @staticmethod
    def when(condition: tirx.PrimExpr, node: Node, place: Place) -> Branch:
        return Branch(place, tirx.IfThenElse(condition, NOTHING, NOTHING), ((node,), ()))


def bodies_of(stmt: tirx.Stmt) -> tuple[tirx.Stmt | None, ...]:
    return (stmt.then_case, stmt.else_case) if isinstance(stmt, tirx.IfThenElse) else (stmt.body,)


def with_bodies(stmt: tirx.Stmt, *bodies: tirx.Stmt) -> tirx.Stmt:
    if isinstance(stmt, tirx.For):
        return ir.with_loop(stmt, body=bodies[0])
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, *bodies, span=get_stmt_span(stmt))
    if isinstance(stmt, tirx.IfThenElse):
        return tirx.IfThenElse(stmt.condition, *bodies, span=get_stmt_span(stmt))
    return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, *bodies)


def is_tile_level(node: Node) -> bool:
    return not isinstance(node, Opaque | Block)


def scratch_of(node: Node) -> tirx.Buffer | None:
    """Gives the LDS that the node's exchange passes through, which is not among its effects."""
    return node.exchange.scratch if isinstance(node, Convert | Reduce) and node.exchange else None


def effects_of(nodes: Iterable[Node]) -> Effects:
    """Joins the effects of the nodes, and of all within them."""
    total = Effects()
    for node in nodes:
        total |= (node.effects | node.inner_effects) if isinstance(node, Block) else node.effects
    return total


def address_taken(nodes: Iterable[Node]) -> set[tirx.Var]:
    """Finds the storage that anything but a GEMM reaches through a pointer."""
    accesses = (a for n in walk(nodes) if not isinstance(n, Gemm) for a in n.effects.accesses)
    return {access.storage for access in accesses if access.indices is None}


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Lists the nodes and all within them, in program order."""
    for node in nodes:
        yield node
        if isinstance(node, Block):
            yield from walk(chain(*node.bodies))


def expand(nodes: Iterable[Node], change: Callable[[Any], Sequence[Node]]) -> tuple[Node, ...]:
    """Replaces each node with what `change` makes of it, and then those within the results."""

    def within(node: Node) -> Node:
        if not isinstance(node, Block):
            return node
        return replace(node, bodies=tuple(expand(body, change) for body in node.bodies))

    return tuple(within(part) for node in nodes for part in change(node))


def replaced(nodes: Iterable[Node], parts: Mapping[Any, Sequence[Node]]) -> tuple[Node, ...]:
    """Puts other nodes in the place of these."""
    return expand(nodes, lambda node: parts.get(node, [node])) if parts else tuple(nodes)


def redirected(
    nodes: Iterable[Node], targets: Mapping[tirx.Buffer, ir.Redirect]
) -> tuple[Node, ...]:
    def change(node: Node) -> list[Node]:
        touched = not targets.keys().isdisjoint(node.effects.buffers)
        return [node.rewritten(lambda code: ir.redirect(code, targets)) if touched else node]

    return expand(nodes, change) if targets else tuple(nodes)
