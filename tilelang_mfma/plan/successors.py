"""Starts a pipeline's first loads while the outer loop's iteration before is still finishing.

That is how a persistent kernel's next tile loads during this one's epilogue:

    for w in tiles:                     for w in tiles:
        load(w, 0)                          if w is the first: load(w, 0)
        pipeline(w)           ->            pipeline(w)
        epilogue(w)                         if w + 1 exists: load(w + 1, 0)
                                            epilogue(w)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan.budget import Budget, Concession, registers
from tilelang_mfma.plan.pipelines import Pipeline, Successor
from tilelang_mfma.plan.pressure import Pressure
from tilelang_mfma.program.feeding import Feeding
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Branch, Loop, Node, Opaque, replaced, walk

Names = Mapping[tirx.Var, tirx.PrimExpr]
Found = tuple[Pipeline, Names, Sequence[tirx.PrimExpr]]
"""A pipeline, the values of the names in its scope, and the conditions around it."""


def with_successors(
    program: Program,
    budget: Budget,
    nodes: tuple[Node, ...],
    fragments: Mapping[tirx.Buffer, Distribution],
) -> tuple[Node, ...]:
    made: dict[Node, list[Node]] = {}
    outers = (n for n in walk(nodes) if type(n) is Loop and isinstance(n.header, tirx.For))
    for outer in () if Concession.SHARED_BYTES in budget.concessions else outers:
        feeding = Feeding(program.kernel, program.uniformity, outer)
        found = [] if feeding.obstacle else list(_pipelines(feeding, outer.bodies[0], {}, ()))
        for loop, names, conditions in found if len(found) == 1 else ():
            is_known = _can_start_early(feeding, loop, names)
            if is_known and _fits(outer, loop, budget, Pressure(nodes, budget, fragments)):
                made[loop] = [replace(loop, successor=_successor(outer.header, names, conditions))]
    return replaced(nodes, made)


def _pipelines(
    feeding: Feeding, nodes: Sequence[Node], outer: Names, conditions: Sequence[tirx.PrimExpr]
) -> Iterator[Found]:
    """Finds those in no further loop, of which it is known beforehand whether they run."""
    names = dict(outer)
    for node in nodes:
        if isinstance(node, Pipeline):
            yield node, dict(names), conditions
        elif isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
            value = ir.substitute(node.stmt.value, names)
            names |= {node.stmt.var: value} if _is_known(feeding, value) else {}
        elif isinstance(node, Branch):
            if _is_known(feeding, test := ir.substitute(node.header.condition, names)):
                for body, holds in zip(node.bodies, (test, tirx.Not(test)), strict=True):
                    yield from _pipelines(feeding, body, names, (*conditions, holds))
        elif isinstance(node, Block) and not isinstance(node, Loop):
            yield from _pipelines(feeding, node.bodies[0], names, conditions)


def _is_known(feeding: Feeding, value: tirx.PrimExpr) -> bool:
    """Whether it is arithmetic that holds for an iteration that does not exist, too."""
    is_number = str(value.dtype) != "handle" and not ir.nodes(value, tirx.BufferLoad)
    return is_number and feeding.is_known(value)


def _can_start_early(feeding: Feeding, loop: Pipeline, names: Names) -> bool:
    own, header = {*walk([loop])}, loop.header
    tiles = {copy.target.buffer.data for copy in loop.copies if copy.direct}
    bounds = (ir.substitute(n, names) for n in (header.min, header.extent))
    return (
        not (loop.place.repeat or ir.nodes(header.extent, tirx.Select))
        and all(_is_known(feeding, bound) for bound in bounds)
        and all(n in own or not n.effects.touches & tiles for n in walk([feeding.loop]))
        and all(
            copy.reads
            and copy.iterations == 1
            and feeding.is_known(
                ir.substitute(copy.body.value, names), (*copy.variables, header.loop_var)
            )
            for copy in loop.copies
        )
    )


def _fits(outer: Loop, loop: Pipeline, budget: Budget, pressure: Pressure) -> bool:
    """Whether the rest of the outer loop has the registers to hold the first tiles."""
    inside = {*walk([loop])}
    others = (n for n in walk([outer]) if not isinstance(n, Block) and n not in inside)
    staged = sum(registers([c.bytes], 1, budget.threads) for c in loop.copies if not c.direct)
    needed = max(map(pressure.needed, others), default=0) + staged
    return needed <= max(pressure.needed(outer), budget.spare(0))


def _successor(header: tirx.For, names: Names, conditions: Sequence[tirx.PrimExpr]) -> Successor:
    number = header.loop_var

    def runs(step: int) -> tirx.PrimExpr:
        other = number + step
        exists = other >= header.min if step < 0 else other < header.min + header.extent
        holds = (ir.substitute(condition, {number: other}) for condition in conditions)
        return tirx.all(exists, *holds)

    later = {name: ir.substitute(value, {number: number + 1}) for name, value in names.items()}
    return Successor({**later, number: number + 1}, tirx.Not(runs(-1)), runs(1))
