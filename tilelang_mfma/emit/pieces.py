"""Cuts a thread's code into pieces of a few instructions, with the registers that each touches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import gcd, prod

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import BANK_BYTES, Pace
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.tir import NotConstant, evaluate
from tilelang_mfma.plan.costs import Cost, cost_of
from tilelang_mfma.program.effects import Access, Effects

Values = Mapping[tirx.Var, np.ndarray]
_MOST_POINTS = 1 << 14
"""Bounds compile time: the iterations that are enumerated."""


@dataclass(frozen=True)
class Touch:
    storage: tirx.Var
    elements: frozenset[int] | None
    """None where it may be any."""
    size: int
    reads: bool
    writes: bool


@dataclass(frozen=True, eq=False)
class Piece:
    code: tirx.Stmt
    touches: Sequence[Touch] = ()
    """Of registers."""
    cost: Cost = field(default_factory=Cost)
    in_memory: bool = False
    packed: tirx.Stmt | None = None
    """The same code, with its float32 arithmetic in pairs."""
    keeper: tirx.Stmt | None = None
    """Keeps an MFMA's result alive."""

    def written(self, packed: bool, keep_alive: bool) -> tirx.Stmt:
        """Gives its code. With `keep_alive`, LLVM cannot put off the whole words that it sets."""
        code = [self.packed if packed and self.packed is not None else self.code]
        computes = self.cost.cycles and not self.in_memory
        for touch in (t for t in self.touches if t.writes and keep_alive and computes):
            filled = Counter(number * touch.size // BANK_BYTES for number in touch.elements or ())
            whole = (word for word, count in filled.items() if count * touch.size == BANK_BYTES)
            code += [helpers.KEEP_ALIVE(touch.storage, word) for word in sorted(whole)]
        return ir.sequence(code + [self.keeper] * (keep_alive and self.keeper is not None))


def cut(code: tirx.Stmt, pace: Pace) -> tuple[list[tirx.Stmt], list[Piece]]:
    """Cuts code into the declarations that its pieces share, and those pieces in order."""
    parts, declarations, pieces = ir.statements(code), [], list[Piece]()
    if any(isinstance(part, tirx.Bind) for part in parts):
        parts = [code]
    for part in parts:
        if isinstance(part, tirx.AllocBuffer | tirx.DeclBuffer):
            declarations.append(part)
        elif not (isinstance(part, tirx.Evaluate) and isinstance(part.value, tirx.IntImm)):
            pieces += _iterations(part, pace)
    return declarations, pieces


def joined(pieces: Sequence[Piece]) -> Piece:
    return Piece(
        ir.sequence(piece.written(packed=True, keep_alive=False) for piece in pieces),
        [touch for piece in pieces for touch in piece.touches],
        Cost(sum(piece.cost.cycles for piece in pieces)),
        any(piece.in_memory for piece in pieces),
    )


def _is_unrolled(stmt: tirx.Stmt) -> bool:
    if not isinstance(stmt, tirx.For) or stmt.kind != tirx.ForKind.UNROLLED:
        return False
    plain = ir.is_zero(stmt.min) and (stmt.step is None or ir.same(stmt.step, 1))
    return plain and isinstance(stmt.extent, tirx.IntImm)


def _iterations(stmt: tirx.Stmt, pace: Pace) -> Iterator[Piece]:
    """Cuts a nest of unrolled loops. Neighbours that share an instruction stay together."""
    loops, body = [], stmt
    while _is_unrolled(body):
        loops.append(body)
        body = body.body
    own = {found.buffer.data for found in ir.nodes(body, tirx.AllocBuffer)}
    effects = Effects.of(body)
    accesses = [a for a in effects.accesses if not a.in_memory and a.storage not in own]
    moves = any(map(helpers.moves_memory, ir.nodes(body, tirx.Call)))
    in_memory = moves or any(access.in_memory for access in effects.accesses)

    inner = list({loop.loop_var: loop for loop in ir.nodes(body) if _is_unrolled(loop)}.values())
    outer = [int(loop.extent) for loop in loops]
    if prod(outer) * prod(int(loop.extent) for loop in inner) > _MOST_POINTS:
        inner = []
    extents = [*outer, *(int(loop.extent) for loop in inner)]
    points = np.indices(extents, sparse=True)
    grid = dict(zip((loop.loop_var for loop in (*loops, *inner)), points, strict=True))
    group = gcd(outer[-1], _together(body, accesses)) if loops else 1
    count = prod(outer) // group
    tables = [_elements(access, grid, extents, count) for access in accesses]
    cost = cost_of(stmt, grid, pace) / count
    body = ir.rewrite(body, _one_multiply_fused, "Add", "Sub") if cost.saving else body
    apart = _unpacked(body) if cost.saving else body
    cost = replace(cost, saving=cost.saving * (group > 1))

    starts = [*map(range, outer[:-1]), *(range(0, extent, group) for extent in outer[-1:])]
    for number, start in enumerate(product(*starts)):
        at = dict(zip((loop.loop_var for loop in loops), start, strict=True))
        code = _written_out(apart, at, group)
        packed = _written_out(body, at, group) if cost.saving else None
        touches = [
            Touch(
                access.storage,
                None if table is None else frozenset(table[number].tolist()),
                0 if access.buffer is None else ir.element_size(access.buffer),
                access.reads,
                access.writes,
            )
            for access, table in zip(accesses, tables, strict=True)
        ]
        yield Piece(code, touches, cost, in_memory, packed)


def _together(body: tirx.Stmt, accesses: Sequence[Access]) -> int:
    """Counts the iterations that fill a register with the narrowest of its elements, or a pair."""
    if not all(isinstance(part, tirx.BufferStore | tirx.Bind) for part in ir.statements(body)):
        return 1
    sizes = (ir.element_size(a.buffer) for a in accesses if a.buffer is not None)
    return max(2, BANK_BYTES // min(sizes, default=BANK_BYTES))


def _elements(
    access: Access, grid: Values, extents: Sequence[int], count: int
) -> np.ndarray | None:
    """Tabulates the elements that an access touches, with a row for each piece."""
    if access.indices is None or len(access.indices) != 1 or access.scope == "local.var":
        return None
    try:
        return np.broadcast_to(evaluate(access.indices[0], grid), extents).reshape(count, -1)
    except NotConstant:
        return None


def _written_out(body: tirx.Stmt, at: Mapping[tirx.Var, int], group: int) -> tirx.Stmt:
    if not at:
        return body
    *_, last = at
    return ir.loop(group, lambda lane: ir.substitute(body, {**at, last: at[last] + lane}))


def _one_multiply_fused(total: tirx.Add | tirx.Sub) -> tirx.PrimExpr | None:
    """Keeps LLVM from packing a sum's two multiplies, which holds back all that needs either."""
    if str(total.dtype) == "float32" and all(isinstance(x, tirx.Mul) for x in (total.a, total.b)):
        return type(total)(total.a, helpers.UNPACKED.value("float32", total.b))
    return None


def _unpacked(body: tirx.Stmt) -> tirx.Stmt:
    """Keeps LLVM from pairing up float32 arithmetic from anywhere, and moving it together."""

    def unpacked(store: tirx.BufferStore) -> tirx.Stmt | None:
        if str(store.value.dtype) != "float32":
            return None
        return ir.store(store.buffer, store.indices, helpers.UNPACKED.value("float32", store.value))

    return ir.rewrite(body, unpacked, "BufferStore")
