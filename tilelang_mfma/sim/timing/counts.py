"""Counts what a main loop executes. Nothing here is estimated."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from tilelang_mfma.sim.results import Run
from tilelang_mfma.sim.timing.loops import read_trace
from tilelang_mfma.sim.timing.operations import VECTOR_MEMORY, Kind, Operation
from tilelang_mfma.sim.timing.parameters import PARAMETERS

UNIT_MACS = 2**18
"""One wave's share of a 128×128×64 tile on four waves."""

_NARROW_READ = re.compile(r"ds_read_[ui](8|16)")
_MOST_OUTSTANDING = 64
_TALLY_OF = {
    Kind.VALU: "valu",
    Kind.LDS_READ: "lds",
    Kind.LDS_WRITE: "lds",
    Kind.LOAD: "global_loads",
    Kind.SCRATCH: "scratch",
    Kind.BARRIER: "barriers",
    Kind.SCALAR: "salu",
}


@dataclass(frozen=True)
class Counts:
    """The main loop's instructions, for each wave and trip, as a mean over the waves."""

    trips: int
    """1 for a kernel without a main loop, which is counted whole."""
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
        """The counts of `factor` trips. Times in flight are not amounts, and stay."""
        return replace(self, **{name: getattr(self, name) * factor for name in _AMOUNTS})

    def normalized(self) -> Counts:
        """The counts for each 2¹⁸ multiply-adds, so that tiles and unrolled loops compare."""
        if not self.macs:
            raise ValueError("this loop has no MFMA to normalize by: use its counts per trip")
        return self.scaled(UNIT_MACS / self.macs)


_AMOUNTS = {"macs", "mfma_cycles", "narrow_lds_reads", "conflict_cycles", *_TALLY_OF.values()}


def count(run: Run, *, whole: bool = False) -> Counts:
    """Counts the main loop of a traced run or, with `whole`, all of the kernel as one trip."""
    group = read_trace(run, PARAMETERS[run.kernel.arch.name], whole)
    instructions, operations = run.kernel.instructions, group.operations
    totals = dict.fromkeys(_AMOUNTS, 0.0)
    flights: list[int] = []
    lines: set[int] = set()
    for path in group.paths:
        order = [step.instruction for step in path.sample]
        flights += _flights([operations[index] for index in order], group.looped)
        for index, times in Counter(order).items():
            operation, share = operations[index], times / path.sampled_trips / len(group.paths)
            lines.add(instructions[index].line)
            totals["conflict_cycles"] += share * run.conflicts.get(index, 0) / run.executed[index]
            if operation.kind is Kind.MFMA:
                totals["macs"] += share * operation.macs
                totals["mfma_cycles"] += share * operation.matrix
            elif tally := _TALLY_OF.get(operation.kind):
                totals[tally] += share
            if _NARROW_READ.match(instructions[index].mnemonic):
                totals["narrow_lds_reads"] += share
    return Counts(
        trips=group.trips,
        lines=(min(lines), max(lines)),
        kernel_macs=sum(operations[s.instruction].macs for p in group.paths for s in p.steps),
        least_in_flight=min(flights, default=None),
        mean_in_flight=fmean(flights) if flights else None,
        **{name: round(total, 6) for name, total in totals.items()},
    )


def _flights(trips: Sequence[Operation], repeated: bool) -> Iterator[int]:
    """For each global load of `trips`, the wave's MFMA cycles until a wait retires it."""
    unretired = sum(operation.kind is Kind.LOAD for operation in trips)
    pending: deque[int | None] = deque()
    clock = 0
    for lap in range(_MOST_OUTSTANDING if repeated else 1):
        if not unretired:
            return
        for operation in trips:
            if operation.kind is Kind.MFMA:
                clock += operation.matrix
            elif operation.kind in VECTOR_MEMORY:
                pending.append(clock if operation.kind is Kind.LOAD and lap == 0 else None)
            elif operation.vmcnt is not None:
                while len(pending) > operation.vmcnt:
                    if (issued := pending.popleft()) is not None:
                        unretired -= 1
                        yield clock - issued
