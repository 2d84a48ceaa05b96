"""Finished code, with what it touches, in a tree of the control flow around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.program.effects import BREAKS, Access
from tilelang_mfma.program.nodes import with_bodies
from tilelang_mfma.program.team import Team


@dataclass(frozen=True, eq=False)
class Work:
    """Code that needs no barrier within it."""

    code: tirx.Stmt
    touches: Sequence[Access] = ()
    each_of: Team | None = None
    """The threads, if each of them touches just the elements that the accesses' indices name."""

    @property
    def breaks(self) -> bool:
        return ir.op_name(self.code) in BREAKS


@dataclass(frozen=True)
class Barrier:
    after_lds: bool = False


@dataclass(frozen=True, eq=False)
class Nested:
    header: tirx.Stmt
    bodies: tuple[tuple[Step, ...], ...]
    diverges: bool = False
    makes_a_trip: bool = False
    unroll: Callable[[tirx.For], tirx.Stmt] | None = None

    @property
    def is_loop(self) -> bool:
        return isinstance(self.header, tirx.For | tirx.While)

    def around(self, *bodies: tirx.Stmt) -> tirx.Stmt:
        stmt = with_bodies(self.header, *bodies)
        return self.unroll(stmt) if self.unroll else stmt


Step = Work | Barrier | Nested


def leaves(steps: Iterable[Step], into_loops: bool = True) -> Iterator[Work | Barrier]:
    for step in steps:
        if not isinstance(step, Nested):
            yield step
        elif into_loops or not step.is_loop:
            yield from leaves(chain(*step.bodies), into_loops)


def barriers(steps: Iterable[Step]) -> int:
    return sum(isinstance(step, Barrier) for step in leaves(steps))


def as_written(steps: Iterable[Step]) -> tirx.Stmt:
    """Right where all threads take the same way to each barrier."""

    def code(step: Step) -> tirx.Stmt:
        if isinstance(step, Nested):
            return step.around(*map(as_written, step.bodies))
        if isinstance(step, Work):
            return step.code
        return helpers.BARRIER_AFTER_LDS() if step.after_lds else helpers.BARRIER()

    return ir.sequence(map(code, steps))


def under(conditions: Sequence[tirx.PrimExpr], code: tirx.Stmt) -> tirx.Stmt:
    """The code in a branch, but for its declarations, which later code may need."""
    parts = ir.statements(code)
    # Arrays go first, so that none comes between a name and its use.
    parts.sort(key=lambda part: not (conditions and isinstance(part, tirx.AllocBuffer)))
    groups = groupby(parts, lambda part: isinstance(part, tirx.AllocBuffer | tirx.DeclBuffer))
    return ir.sequence(
        ir.when([] if kept else conditions, ir.sequence(run)) for kept, run in groups
    )
