"""Turns a replay into an estimate of a kernel's speed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from math import prod
from types import MappingProxyType

from tilelang_mfma.arch import SIMDS_PER_CU, WAVE
from tilelang_mfma.sim.program import Instruction
from tilelang_mfma.sim.results import Run
from tilelang_mfma.sim.timing.caches import past_l1
from tilelang_mfma.sim.timing.compute_unit import Cause, ComputeUnit, Streams
from tilelang_mfma.sim.timing.loops import WorkgroupTrace, read_trace
from tilelang_mfma.sim.timing.parameters import ISSUE, PARAMETERS
from tilelang_mfma.sim.timing.queues import Latencies

UNKNOWN: Latencies = MappingProxyType({})
"""For a workgroup seen alone, all of whose loads are taken to miss L2."""

_WARMUP_ITERATIONS = 8
_TIMED_ITERATIONS = 16
_KEPT_ITERATIONS = 6
"""Those replayed between prologue and epilogue. The rest cost the steady state's rate.

Doubling any of the three changes the estimate of the 1024³ GEMM of `examples/gemm.py` by under
0.1%, on each chip.
"""
_LONG_ITERATION = 4096
"""Instructions of a wave. Such an iteration, as of a loop around other loops, settles within
itself, and to repeat it as often as a short one would take minutes."""


@dataclass(frozen=True)
class Stall:
    """The estimated clocks per iteration for which one instruction idles a matrix core."""

    instruction: Instruction
    reason: str
    cycles: float


@dataclass(frozen=True)
class Estimate:
    """What the cycle model expects. None of it is measured.

    Cycles are a compute unit's clocks, divided among the workgroups that share it.
    """

    loop_cycles: float
    """For one iteration of one workgroup. A kernel without a main loop is one iteration."""
    loop_macs: float
    """The multiply-adds of that iteration, over all its waves."""
    loop_instructions: float
    """Likewise."""
    iterations: int
    mfma_busy: float
    """The share of the loop, from 0 to 1, in which a matrix core is busy."""
    workgroup_cycles: float
    """For one workgroup, from start to end."""
    kernel_cycles: float
    """For the launch, if every workgroup is like the traced one."""
    workgroups_per_cu: int
    waves_per_simd: float
    stalls: tuple[Stall, ...]
    """Where the loop's idle clocks go, largest first."""

    @property
    def idle_cycles(self) -> dict[str, float]:
        """The stalls summed by reason, largest first."""
        totals: dict[str, float] = {}
        for stall in self.stalls:
            totals[stall.reason] = totals.get(stall.reason, 0) + stall.cycles
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def __str__(self) -> str:
        idle = ", ".join(f"{why} {n:.0f}" for why, n in self.idle_cycles.items() if n >= 0.5)
        return "\n".join(
            [
                f"Estimate, not a measurement: {self.loop_cycles:.0f} cycles an iteration, "
                f"matrix cores {self.mfma_busy:.1%} busy, "
                f"{self.workgroup_cycles:.0f} cycles a workgroup, "
                f"{self.workgroups_per_cu} to a compute unit",
                f"Idle cycles an iteration: {idle or 'none'}",
                *(f"{s.cycles:8.1f}  {s.reason}: {s.instruction}" for s in self.stalls[:8]),
            ]
        )


def estimate(run: Run, *, whole: bool = False, latencies: Latencies = UNKNOWN) -> Estimate:
    """Estimates a traced run's speed. With `whole`, all of the kernel counts as one iteration."""
    return Replay(run, whole).estimate(residents(run), latencies)


class Replay:
    """A traced workgroup, ready to be replayed at any occupancy."""

    def __init__(self, run: Run, whole: bool = False) -> None:
        self._run, self._chip = run, PARAMETERS[run.kernel.arch.name]
        group = read_trace(run, self._chip, whole)
        self.group = past_l1(group, run.kernel.arch.l1_bytes // residents(run))

    def unit(
        self, streams: Streams, resident: int, latencies: Latencies, rounds: int = 1
    ) -> ComputeUnit:
        return ComputeUnit(self._chip, self.group.operations, streams, resident, latencies, rounds)

    def estimate(self, resident: int, latencies: Latencies, staggered: bool = False) -> Estimate:
        """Times `resident` copies on a compute unit.

        They start together, as in a first round. If `staggered`, each starts when an earlier one
        ends, so that its prologue can hide behind the others' loops.
        """
        group = self.group
        shortened = group.shortened(_KEPT_ITERATIONS)
        unit = self.unit(shortened, resident, latencies)
        unit.run()
        loop_cycles = workgroup_cycles = unit.end / resident
        idle = unit.idle
        macs, mfma_cycles, length = _iteration(group)
        if staggered and resident > 1:
            twice = self.unit(shortened, resident, latencies, rounds=2)
            twice.run()
            kept = (group.operations[entry.instruction] for wave in shortened for entry in wave)
            least = sum(op.matrix for op in kept if op.macs) / SIMDS_PER_CU
            loop_cycles = workgroup_cycles = max((twice.end - unit.end) / resident, least, ISSUE)
        if group.looped:
            loop_cycles, idle = self._steady_state(resident, latencies)
            dropped = sum(len(wave.entries) for wave in group.waves) - sum(map(len, shortened))
            workgroup_cycles += dropped / length * loop_cycles

        ideal = mfma_cycles / SIMDS_PER_CU
        lost = max(0.0, loop_cycles - ideal)
        instructions, blamed = self._run.kernel.instructions, idle.total()
        return Estimate(
            loop_cycles=loop_cycles,
            loop_macs=macs,
            loop_instructions=length,
            iterations=group.trip_count,
            mfma_busy=ideal / loop_cycles,
            workgroup_cycles=workgroup_cycles,
            kernel_cycles=workgroup_cycles * _assigned(self._run),
            workgroups_per_cu=resident,
            waves_per_simd=resident * len(group.waves) / SIMDS_PER_CU,
            stalls=tuple(
                Stall(instructions[index], reason, lost * clocks / blamed)
                for (index, reason), clocks in idle.most_common()
            ),
        )

    def _steady_state(self, resident: int, latencies: Latencies) -> tuple[float, Counter[Cause]]:
        """Repeats the sampled iterations after the prologue, and times them once they settle."""
        streams, opens, closes = [], [], []
        _, mfma_cycles, instructions = _iteration(self.group)
        is_long = instructions > _LONG_ITERATION * len(self.group.waves)
        for wave in self.group.waves:
            lead_in, sample = wave.entries[: wave.starts[1]], list(wave.sample)
            warmup = sample * (1 if is_long else _WARMUP_ITERATIONS // wave.sampled_iterations)
            timed = sample * (1 if is_long else _TIMED_ITERATIONS // wave.sampled_iterations)
            streams.append([*lead_in, *warmup, *timed])
            opens.append(len(lead_in) + len(warmup))
            closes.append(len(streams[-1]))
        unit = self.unit(streams, resident, latencies)
        unit.run(until=opens)
        start, unit.issued, unit.mfma_cycles, unit.idle = unit.now, 0, 0, Counter()
        unit.run(until=closes)

        # Workgroups advance unevenly, so the iterations done are found from the work done.
        iterations = unit.mfma_cycles / mfma_cycles if mfma_cycles else unit.issued / instructions
        return max((unit.now - start) / iterations, mfma_cycles / SIMDS_PER_CU), unit.idle


def residents(run: Run) -> int:
    """How many of the launch's workgroups share the fullest compute unit."""
    arch, resources, waves = run.kernel.arch, run.kernel.resources, run.waves // run.workgroups
    fit = arch.workgroups_per_cu(waves * WAVE, run.lds_bytes, resources.vgprs, resources.agprs)
    if not fit:
        raise ValueError(
            f"{run.kernel.name} does not fit a compute unit of {arch.name}, with {waves} waves, "
            f"{resources.vgprs + resources.agprs} registers and {run.lds_bytes} bytes of LDS: "
            "use fewer waves or a smaller tile"
        )
    return min(fit, _assigned(run))


def _assigned(run: Run) -> int:
    return -(-prod(run.grid) // run.kernel.arch.compute_units)


def _iteration(group: WorkgroupTrace) -> tuple[float, float, float]:
    """The multiply-adds, MFMA cycles and instructions of one iteration, over all waves."""
    macs = cycles = instructions = 0.0
    for wave in group.waves:
        operations = [group.operations[entry.instruction] for entry in wave.sample]
        macs += sum(op.macs for op in operations) / wave.sampled_iterations
        cycles += sum(op.matrix for op in operations if op.macs) / wave.sampled_iterations
        instructions += len(operations) / wave.sampled_iterations
    return macs, cycles, instructions
