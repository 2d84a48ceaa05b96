"""Deals a grid's workgroups to the compute units, and finds when the last one ends."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from math import prod

import numpy as np

from tilelang_mfma.arch import Arch
from tilelang_mfma.sim.timing.census import Census
from tilelang_mfma.sim.timing.estimates import Estimate

_DEALT = 1 << 15
"""Of a sampled grid, about this many last workgroups are dealt one by one."""


def durations(census: Census, typical: Estimate, instructions: int) -> np.ndarray:
    """Gives each counted workgroup's cycles from start to end, on a full compute unit.

    The typical one has this many `instructions`. Others differ from it by iterations of its main
    loop, and one too short for that takes a part of the time that is spent outside the loop.
    """
    work = census.work * instructions / census.work[census.typical]
    cycles = typical.workgroup_cycles
    rate = min(typical.loop_cycles / typical.loop_instructions, cycles / instructions)
    outside = max(1.0, instructions - typical.iterations * typical.loop_instructions)
    fixed = (cycles - rate * instructions) * np.minimum(1, work / outside)
    return (fixed + rate * work) * typical.workgroups_per_cu


def last_end(
    census: Census, cycles: np.ndarray, arch: Arch, resident: int, pace: Callable[[int], float]
) -> float:
    """Gives the cycle at which the launch ends.

    Each XCD gets every so-manyth workgroup, and starts it in the first slot that is free. A compute
    unit has `resident` slots. With only `n` of them in use, each takes `pace(n)` of its time.
    A workgroup that was not counted is like the last before it on its XCD that was.
    """
    units, count = -(-arch.compute_units // arch.xcds), prod(census.grid)
    each_round = arch.xcds * units * resident
    skipped = max(0, count - max(_DEALT, len(census.ids))) // each_round
    ends = np.empty((arch.xcds, resident * units))
    for xcd in range(arch.xcds):
        known = census.ids % arch.xcds == xcd
        known |= not known.any()
        start = skipped * float(np.average(cycles[known], weights=census.weights[known]))
        dealt = np.arange(skipped * each_round + xcd, count, arch.xcds)
        like = np.searchsorted(census.ids[known][1:], dealt, side="right")
        slots = [(start, slot) for slot in range(resident * units)]
        for duration in cycles[known][like].tolist():
            heapq.heapreplace(slots, (slots[0][0] + duration, slots[0][1]))
        for end, slot in slots:
            ends[xcd, slot] = end

    # For each unit, how long it has all of its slots in use, then one fewer, and so on.
    spans = np.diff(np.sort(ends.reshape(arch.xcds, resident, units), axis=1), axis=1, prepend=0)
    spans = spans.transpose(0, 2, 1).reshape(-1, resident)
    in_use = np.arange(resident, 0, -1)
    fewest = int(in_use[spans[spans.sum(axis=1).argmax()] > 0].min(initial=resident))
    paces = np.interp(in_use, [fewest, resident], [pace(fewest), 1])
    return float((spans @ paces).max())
