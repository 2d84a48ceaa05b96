"""Verifies a schedule by playing it on a model of registers and LDS, beside the user's order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import inf

from tilelang_mfma.schedule.expansion import Expansion
from tilelang_mfma.schedule.steps import Cell, Do, Event, Step, Unit

Instance = tuple[int, int]
"""A step's number, and the iteration that it is done for."""


class BrokenStage(AssertionError):
    """A stage's result breaks one of its rules."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise BrokenStage(fault)


def play(steps: Sequence[Step], order: Expansion, staggered: bool, count: int) -> None:
    """Plays `count` iterations. If `staggered`, half of the waves are a barrier behind."""
    events = [(event, False) for event in order.prologue]
    for done, part in enumerate([order.steady] * (count - 1) + [order.epilogue or order.steady]):
        events += [(event._replace(lead=done + event.lead), staggered) for event in part]
    _check_tiles(steps, events)
    scheduled = ((event.number, event.lead) for event, _ in events if event.is_step)
    written = ((number, done) for done, number in product(range(count), range(len(steps))))
    same = sorted(_sources(steps, scheduled, count)) == sorted(_sources(steps, written, count))
    require(same, "the steps do not find the values that the user's order gives them")


def _sources(
    steps: Sequence[Step], instances: Iterable[Instance], count: int
) -> Iterator[tuple[Instance, list[Instance]]]:
    """Yields each step that is done, with the last writer of each cell that it reads or writes."""
    writers: dict[Cell, Instance] = {}
    for instance in instances:
        if (step := steps[instance[0]]).unit is not Unit.MEMORY:
            if step.computes or instance[1] < count:
                yield instance, [writers.get(cell, (-1, -1)) for cell in step.reads]
            writers.update(dict.fromkeys(step.writes, instance))


def _check_tiles(steps: Sequence[Step], events: Iterable[tuple[Event, bool]]) -> None:
    """Checks that barriers and waits part each prefetch from the reads before and after it."""
    loads: dict[Cell, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for tile in step.writes if step.unit is Unit.MEMORY and step.cycles else ():
            loads[tile].append(number)
    barriers, flying, latest = 0, list[Instance](), dict[Cell, tuple[int, int]]()
    arrived: dict[Instance, int] = {}
    free: dict[tuple[Cell, int], int] = defaultdict(int)
    """The barrier after which every wave has read an iteration's tile. -1 once it is gone."""
    for (do, number, iteration), is_behind in events:
        known = barriers + 1 + is_behind  # When every wave has got this far.
        if do in (Do.BARRIER, Do.HANDOVER):
            barriers += 1
        elif do is Do.WAIT_VMCNT:
            while len(flying) > number:
                arrived[flying.pop(0)] = known
        elif do is not Do.PRIORITY and (step := steps[number]).unit is Unit.MEMORY:
            (tile,), earlier = step.writes, iteration - max(step.buffers, 1)
            in_order = latest.get(tile, (-1, -1)) < (iteration, number)
            require(in_order, "a tile's loads, which share a descriptor, change their order")
            latest[tile] = iteration, number
            if step.cycles:
                require(
                    free[tile, earlier] <= barriers, "a tile is filled while a wave may read it"
                )
                free[tile, earlier] = -1
                if step.is_direct:
                    flying.append((number, iteration))
                else:
                    arrived[number, iteration] = known
        elif do is not Do.PRIORITY:
            for tile in loads.keys() & step.reads:
                require(free[tile, iteration] >= 0, "a tile is read after it is filled again")
                free[tile, iteration] = known
                last = max(arrived.get((load, iteration), inf) for load in loads[tile])
                require(last <= barriers, "a tile is read before it has arrived")
