"""Estimates a launch's time in microseconds, from machine code and the launch alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import hypot

from tilelang_mfma.arch import ARCHS, SIMDS_PER_CU
from tilelang_mfma.sim.results import Run
from tilelang_mfma.sim.timing.estimates import Estimate, estimate
from tilelang_mfma.sim.timing.grids import Sample, survey
from tilelang_mfma.sim.timing.operations import describe
from tilelang_mfma.sim.timing.parameters import PARAMETERS, PRICES, Prices


@dataclass(frozen=True)
class Work:
    """What a launch asks of a chip. No fitted price has gone into it."""

    arch: str
    flops: float
    """Of all MFMAs, padding included."""
    loaded_bytes: float
    """No more than its size for any tensor: the caches serve the rest."""
    stored_bytes: float
    """Every store and atomic counts, so each part of a split K pays for the result again."""
    matrix_cycles: float
    """The cycles for which the mean matrix core is busy."""
    mean_cycles: float
    """The cycles for which the mean compute unit has workgroups."""
    cycles: float
    """The same for the compute unit that finishes last."""


@dataclass(frozen=True)
class LaunchTime:
    """What the time model expects. None of it is measured."""

    work: Work
    run: Run = field(repr=False)
    """Some workgroups, of which a typical one is traced."""
    estimate: Estimate = field(repr=False)

    @property
    def parts(self) -> dict[str, float]:
        """The microseconds by cause."""
        return _parts(self.work, PRICES)

    @property
    def microseconds(self) -> float:
        return price(self.work)

    @property
    def bound(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def flops(self) -> float:
        return self.work.flops

    @property
    def memory_bytes(self) -> float:
        return self.work.loaded_bytes + self.work.stored_bytes

    @property
    def tflops(self) -> float:
        return self.flops / self.microseconds / 1e6

    @property
    def tb_per_s(self) -> float:
        return self.memory_bytes / self.microseconds / 1e6

    @property
    def peak_tflops(self) -> float:
        """The chip's, for this kernel's mix of MFMAs. 0 if it has none."""
        work = self.work
        return work.flops and work.flops / work.matrix_cycles * ARCHS[work.arch].peak_ghz / 1e3

    @property
    def peak_tb_per_s(self) -> float:
        return ARCHS[self.work.arch].memory_tb_per_s


def time_launch(sample: Sample, grid: Sequence[int]) -> LaunchTime:
    """Estimates a launch's time from some of its workgroups.

    `sample(workgroups, trace=, sanitize=)` must run those workgroups, as `sim.launch` does.
    """
    found = survey(sample, grid)
    run, longest = found.run, float(found.shares.max())
    arch, typical = run.kernel.arch, estimate(run)
    cycles = typical.workgroup_cycles * found.fullest(arch.compute_units)
    if longest > 1 and typical.workgroups_per_cu > 1:  # It is no faster than it would be alone.
        cycles = max(cycles, longest * estimate(replace(run, grid=(1, 1, 1))).workgroup_cycles)

    operations = (describe(each, arch, PARAMETERS[arch.name]) for each in run.kernel.instructions)
    mfmas = [(op, times) for op, times in zip(operations, run.executed, strict=True) if op.macs]
    scale, simds = found.scale, arch.compute_units * SIMDS_PER_CU
    work = Work(
        arch.name,
        flops=scale * sum(2 * op.macs * times for op, times in mfmas),
        loaded_bytes=sum(found.memory_bytes(each) for each in run.traffic if not each.stores),
        stored_bytes=sum(found.memory_bytes(each) for each in run.traffic if each.stores),
        matrix_cycles=scale * sum(op.matrix * times for op, times in mfmas) / simds,
        mean_cycles=typical.workgroup_cycles * found.total / arch.compute_units,
        cycles=cycles,
    )
    return LaunchTime(work, run, typical)


def price(work: Work, prices: Prices = PRICES) -> float:
    """The microseconds that this work takes."""
    return sum(_parts(work, prices).values())


def _parts(work: Work, prices: Prices) -> dict[str, float]:
    """Splits the time by cause. Compute and loads overlap in part: they add in quadrature."""
    arch = ARCHS[work.arch]
    clock, byte = 1e-3 / arch.peak_ghz, 1e-6 / arch.memory_tb_per_s * prices.byte
    occupied = max(work.mean_cycles, work.matrix_cycles)
    computing = {
        "matrix cores": clock * (prices.cycle + prices.matrix_cycle) * work.matrix_cycles,
        "stalls": clock * prices.cycle * (occupied - work.matrix_cycles),
        "idle compute units": clock * prices.cycle * max(0.0, work.cycles - occupied),
    }
    compute, loads = sum(computing.values()), byte * work.loaded_bytes
    both = hypot(compute, loads) or 1
    return {
        "launch": prices.launch,
        "memory": loads * loads / both + byte * work.stored_bytes,
        **{cause: time * compute / both for cause, time in computing.items()},
    }
