"""Finds the main loop in what a wave executed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median

from tilelang_mfma.sim.results import Run, TraceEntry
from tilelang_mfma.sim.timing.operations import Category, Operation, describe
from tilelang_mfma.sim.timing.parameters import Parameters

_SAMPLED_ITERATIONS = 4
"""Doubling it changes the estimate of the 1024³ GEMM of `examples/gemm.py` by under 0.01%."""
_LEAST_SHARE = 0.25
"""A loop that does less of the wave's work than this is not its main loop. Not fitted."""
_LONGEST_ITERATION = 1.25
"""An iteration longer than this many median ones passed through an outer loop. Not fitted."""


@dataclass(frozen=True)
class WaveTrace:
    """One wave's trace, and the positions at which the iterations of its main loop begin."""

    entries: Sequence[TraceEntry]
    starts: Sequence[int]

    @property
    def sampled_iterations(self) -> int:
        """How many iterations `sample` has: an even number if possible, for double buffering."""
        inner = len(self.starts) - 3
        return min(_SAMPLED_ITERATIONS, inner - inner % 2) if inner >= 2 else 1

    @cached_property
    def regular(self) -> list[int]:
        """The iterations that do not pass through an outer loop, from the middle outwards."""
        lengths = [b - a for a, b in pairwise(self.starts)]
        most = _LONGEST_ITERATION * median(lengths)
        iterations = (iteration for iteration, length in enumerate(lengths) if length <= most)
        return sorted(iterations, key=lambda iteration: abs(2 * iteration + 1 - len(lengths)))

    @cached_property
    def sample(self) -> Sequence[TraceEntry]:
        """Regular iterations from the middle, away from a pipeline's prologue and epilogue."""
        count, regular = self.sampled_iterations, set(self.regular)
        middle = (len(self.starts) - count) // 2
        firsts = sorted(regular, key=lambda iteration: abs(iteration - middle))
        first = next((i for i in firsts if regular.issuperset(range(i, i + count))), middle)
        return self.entries[self.starts[first] : self.starts[first + count]]

    def without_iterations(self, iterations: int) -> Sequence[TraceEntry]:
        """Returns the trace without this many of its regular iterations."""
        cuts = (self.starts[i + end] for i in sorted(self.regular[:iterations]) for end in (0, 1))
        ends = [0, *cuts, len(self.entries)]
        return [
            entry for a, b in zip(ends[::2], ends[1::2], strict=True) for entry in self.entries[a:b]
        ]


@dataclass(frozen=True)
class WorkgroupTrace:
    """The traced workgroup. With no main loop, each wave's whole trace is one iteration."""

    operations: Sequence[Operation]
    waves: Sequence[WaveTrace]
    looped: bool

    @property
    def trip_count(self) -> int:
        return min(len(wave.starts) for wave in self.waves) if self.looped else 1

    def shortened(self, iterations: int) -> list[Sequence[TraceEntry]]:
        """Returns each wave's trace, cut to about this many regular iterations."""
        dropped = max(0, min(len(wave.regular) for wave in self.waves) + 1 - iterations)
        return [wave.without_iterations(dropped) for wave in self.waves]


def read_trace(run: Run, chip: Parameters, whole: bool) -> WorkgroupTrace:
    if not run.trace:
        raise ValueError(
            f"this run of {run.kernel.name} has no trace: launch it with trace=True, "
            "and with workgroups=[0] to save time"
        )
    operations = [describe(each, run.kernel.arch, chip) for each in run.kernel.instructions]
    loops = [] if whole else [_main_loop(entries, operations) for entries in run.trace]
    if loops and all(loops):
        return WorkgroupTrace(operations, list(map(WaveTrace, run.trace, loops)), looped=True)
    return WorkgroupTrace(operations, [WaveTrace(s, (0, len(s))) for s in run.trace], looped=False)


def _main_loop(entries: Sequence[TraceEntry], operations: Sequence[Operation]) -> list[int]:
    """Finds where each iteration of the main loop starts.

    That is the loop that does most work, among those with global loads if any has them. So a K loop
    wins over both a loop over tiles around it and a loop over MFMAs inside it.
    """
    order = [entry.instruction for entry in entries]
    visits: dict[int, list[int]] = {b: [] for a, b in pairwise(order) if b <= a}
    for position, index in enumerate(order):
        if index in visits:
            visits[index].append(position)
    work = [operations[index].macs for index in order]
    if not any(work):
        work = [1] * len(order)
    least = _LEAST_SHARE * sum(work)

    ranked = []
    for starts in visits.values():
        if iterations := sorted(pairwise(starts), key=lambda ends: ends[1] - ends[0]):
            typical = slice(*iterations[len(iterations) // 2])
            loads = any(operations[index].kind is Category.LOAD for index in order[typical])
            if (done := sum(work[typical]) * len(iterations)) >= least:
                ranked.append((loads, done, starts))
    return max(ranked)[-1] if ranked else []
