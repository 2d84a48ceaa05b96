"""Counts what a main loop executes. Nothing here is estimated."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from tilelang_mfma.sim.counters import MAX_VMCNT
from tilelang_mfma.sim.results import Run
from tilelang_mfma.sim.timing.loops import read_trace
from tilelang_mfma.sim.timing.operations import VECTOR_MEMORY, Category, Operation
from tilelang_mfma.sim.timing.parameters import PARAMETERS

UNIT_MACS = 2**18
"""One wave's share of a 128×128×64 tile on four waves."""

_NARROW_READ = re.compile(r"ds_read_[ui](8|16)")
_MOST_OUTSTANDING = MAX_VMCNT + 1
_TALLY_OF = {
    Category.VALU: "valu",
    Category.LDS_READ: "lds",
    Category.LDS_WRITE: "lds",
    Category.LOAD: "global_loads",
    Category.SCRATCH: "scratch",
    Category.BARRIER: "barriers",
    Category.SCALAR: "salu",
}


@dataclass(frozen=True)
class Counts:
    """The main loop's instructions, for each wave and iteration, as a mean over the waves."""

    trips: int
    """The trip count. It is 1 for a kernel without a main loop, which is counted whole."""
    lines: tuple[int, int]
    """The loop's first and last line in the assembly."""
    kernel_macs: int
    """Multiply-adds of the whole workgroup, from start to end, padding included."""
    least_in_flight: float | None
    """MFMA cycles between a global load and the wait that retires it: the least of the loads."""
    mean_in_flight: float | None
    macs: float
    mfma_cycles: float
    lds: float
    narrow_lds_reads: float
    """Reads of 8 or 16 bits a lane."""
    valu: float
    salu: float
    global_loads: float
    barriers: float
    scratch: float
    conflict_cycles: float

    def scaled(self, factor: float) -> Counts:
        """The counts of `factor` iterations. Times in flight do not scale."""
        return replace(self, **{name: getattr(self, name) * factor for name in _AMOUNTS})

    def normalized(self) -> Counts:
        """The counts for each 2¹⁸ multiply-adds, so that tiles and unrolled loops compare."""
        if not self.macs:
            raise ValueError("this loop has no MFMA to normalize by: use its counts per iteration")
        return self.scaled(UNIT_MACS / self.macs)


_AMOUNTS = {"macs", "mfma_cycles", "narrow_lds_reads", "conflict_cycles", *_TALLY_OF.values()}


def count(run: Run, *, whole: bool = False) -> Counts:
    """Counts the main loop of a traced run or, with `whole`, all of the kernel as one iteration."""
    group = read_trace(run, PARAMETERS[run.kernel.arch.name], whole)
    instructions, operations = run.kernel.instructions, group.operations
    totals = dict.fromkeys(_AMOUNTS, 0.0)
    in_flight: list[int] = []
    lines: set[int] = set()
    for wave in group.waves:
        order = [entry.instruction for entry in wave.sample]
        in_flight += _cycles_in_flight([operations[index] for index in order], group.looped)
        for index, times in Counter(order).items():
            operation, share = operations[index], times / wave.sampled_iterations / len(group.waves)
            lines.add(instructions[index].line)
            totals["conflict_cycles"] += share * run.conflicts.get(index, 0) / run.executed[index]
            if operation.kind is Category.MFMA:
                totals["macs"] += share * operation.macs
                totals["mfma_cycles"] += share * operation.matrix
            elif tally := _TALLY_OF.get(operation.kind):
                totals[tally] += share
            if _NARROW_READ.match(instructions[index].mnemonic):
                totals["narrow_lds_reads"] += share
    return Counts(
        trips=group.trip_count,
        lines=(min(lines), max(lines)),
        kernel_macs=sum(operations[e.instruction].macs for w in group.waves for e in w.entries),
        least_in_flight=min(in_flight, default=None),
        mean_in_flight=fmean(in_flight) if in_flight else None,
        **{name: round(total, 6) for name, total in totals.items()},
    )


def _cycles_in_flight(iterations: Sequence[Operation], repeated: bool) -> Iterator[int]:
    """For each global load of `iterations`, the wave's MFMA cycles until a wait retires it."""
    unretired = sum(operation.kind is Category.LOAD for operation in iterations)
    pending: deque[int | None] = deque()
    clock = 0
    for repeat in range(_MOST_OUTSTANDING if repeated else 1):
        if not unretired:
            return
        for operation in iterations:
            if operation.kind is Category.MFMA:
                clock += operation.matrix
            elif operation.kind in VECTOR_MEMORY:
                pending.append(clock if operation.kind is Category.LOAD and repeat == 0 else None)
            elif operation.vmcnt is not None:
                while len(pending) > operation.vmcnt:
                    if (issued := pending.popleft()) is not None:
                        unretired -= 1
                        yield clock - issued
