"""Finds which computing steps must follow which, within an iteration and across two."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilelang_mfma.arch import ISSUE_CYCLES, LDS_LATENCY
from tilelang_mfma.schedule.steps import Cell, Step, Unit

_BEFORE_AN_MFMA = 2 * ISSUE_CYCLES
"""The ISA's two wait states, from the end of vector work until an MFMA may read its result."""

Edges = dict[int, float]
"""The steps that come first, each with the cycles from its end."""


@dataclass(frozen=True)
class Dependences:
    """The edges among computing steps. A step that needs an LDS read takes over its edges."""

    within: dict[int, Edges]
    carried: dict[int, Edges]
    """Loop-carried: on steps of the iteration before."""
    operands: dict[int, list[int]]
    """The reads that each step needs."""
    tiles: dict[Cell, list[int]]
    """The steps that use each prefetched tile."""
    users: dict[int, list[int]]
    """The steps that need each read."""
    accumulates: set[int]
    """The steps that go on from an MFMA of the iteration before."""


def dependences(steps: Sequence[Step]) -> Dependences:
    """Plays two iterations of the steps, which are in the user's order."""
    loaded = {cell: i for i, s in enumerate(steps) if s.unit is Unit.LDS for cell in s.writes}
    prefetched = [cell for step in steps if step.unit is Unit.MEMORY for cell in step.writes]
    graph = Dependences({}, {}, {}, {tile: [] for tile in prefetched}, defaultdict(list), set())
    writer: dict[Cell, tuple[int, int]] = {}
    readers: dict[Cell, list[tuple[int, int]]] = defaultdict(list)
    for iteration in (0, 1):
        for number, step in ((i, s) for i, s in enumerate(steps) if s.computes):
            operands = sorted({loaded[cell] for cell in step.reads if cell in loaded})
            through = frozenset[Cell]().union(*(steps[read].reads for read in operands))
            found: tuple[Edges, Edges] = ({}, {})
            for cell in step.writes:
                for then, other in (*readers[cell], *([writer[cell]] if cell in writer else ())):
                    found[iteration - then][other] = 0
            for cell in (cell for cell in step.reads | through if cell in writer):
                then, other = writer[cell]
                source, edges = steps[other], found[iteration - then]
                chained = source.unit is step.unit is Unit.MATRIX and cell in step.writes
                wait = 0 if chained else source.latency + LDS_LATENCY * (cell in through)
                if source.unit is not step.unit is Unit.MATRIX and source.cycles:
                    wait = max(wait, _BEFORE_AN_MFMA)
                edges[other] = max(edges.get(other, 0), wait)
                if then < iteration and source.unit is Unit.MATRIX:
                    graph.accumulates.add(number)
            for cell in step.reads | through:
                readers[cell].append((iteration, number))
                if iteration and cell in graph.tiles:
                    graph.tiles[cell].append(number)
            for cell in step.writes:
                writer[cell], readers[cell] = (iteration, number), []
            graph.within[number], graph.carried[number] = found
            graph.operands[number] = operands
            for read in operands * iteration:
                graph.users[read].append(number)
    return graph
