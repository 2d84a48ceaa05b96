"""Finished code, with what it touches, in a tree of the control flow around it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.program.effects import BREAKS, Access
from tilelang_mfma.program.nodes import Node, with_bodies


@dataclass(frozen=True, eq=False)
class Work:
    """Code that needs no barrier within it."""

    code: tirx.Stmt
    touches: Sequence[Access] = ()
    exactly: Node | None = None
    """Its node, if each thread touches just the elements that the indices name for it."""

    @property
    def breaks(self) -> bool:
        return ir.op_name(self.code) in BREAKS


@dataclass(frozen=True)
class Barrier:
    after_lds: bool = False
    source: str = ""
    """The line of the user's own `T.sync_threads`."""


@dataclass(frozen=True, eq=False)
class Nested:
    header: tirx.Stmt
    bodies: tuple[tuple[Item, ...], ...]
    diverges: bool = False
    is_entered: bool = False
    """It is a loop that runs at least once."""
    unroll: int | None = 1
    """Its iterations between two branches. None for all of them."""

    @property
    def is_loop(self) -> bool:
        return isinstance(self.header, tirx.For | tirx.While)

    def around(self, *bodies: tirx.Stmt) -> tirx.Stmt:
        stmt = with_bodies(self.header, *bodies)
        if self.unroll is None:
            return ir.with_loop(stmt, kind=tirx.ForKind.UNROLLED)
        return _unrolled(stmt, self.unroll) if self.unroll > 1 else stmt


Item = Work | Barrier | Nested


def leaves(items: Iterable[Item], into_loops: bool = True) -> Iterator[Work | Barrier]:
    for item in items:
        if not isinstance(item, Nested):
            yield item
        elif into_loops or not item.is_loop:
            yield from leaves(chain(*item.bodies), into_loops)


def barriers(items: Iterable[Item]) -> int:
    return sum(isinstance(item, Barrier) for item in leaves(items))


def as_written(items: Iterable[Item]) -> tirx.Stmt:
    """Writes items with no masks, which is right where all threads take the same way."""

    def code(item: Item) -> tirx.Stmt:
        if isinstance(item, Nested):
            return item.around(*map(as_written, item.bodies))
        if isinstance(item, Work):
            return item.code
        barrier = helpers.BARRIER_AFTER_LDS() if item.after_lds else helpers.BARRIER()
        return ir.written_at(item.source, barrier)[0]

    return ir.sequence(map(code, items))


def under(conditions: Sequence[tirx.PrimExpr], code: tirx.Stmt) -> tirx.Stmt:
    """Puts the code in a branch, but for its declarations, which later code may need."""
    parts = ir.statements(code)
    # Arrays go first, so that none comes between a name and its use.
    parts.sort(key=lambda part: not (conditions and isinstance(part, tirx.AllocBuffer)))
    groups = groupby(parts, lambda part: isinstance(part, tirx.AllocBuffer | tirx.DeclBuffer))
    return ir.sequence(
        ir.when([] if kept else conditions, ir.sequence(run)) for kept, run in groups
    )


def _unrolled(loop: tirx.For, factor: int) -> tirx.Stmt:
    """Runs whole groups of `factor` iterations with no branch among them, and then the rest."""
    groups = tirx.max(loop.extent, 0) // factor

    def part(rest: tirx.Var) -> tirx.Stmt:
        def iteration(group: tirx.Var, offset: tirx.Var) -> tirx.Stmt:
            number = (rest * groups + group) * factor + offset
            exists = tirx.all(offset < factor - 1, number < loop.extent)
            body = ir.sequence([tirx.Bind(loop.loop_var, loop.min + number), loop.body])
            return ir.when([tirx.any(rest == 0, exists)], body)

        count = tirx.Select(rest == 0, groups, groups * 0 + 1)
        return ir.loop(count, lambda group: ir.loop(factor, partial(iteration, group)), loop.kind)

    return ir.loop(2, part)
