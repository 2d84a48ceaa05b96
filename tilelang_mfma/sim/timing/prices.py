"""Turns a launch's work into microseconds."""

from __future__ import annotations

from dataclasses import dataclass

from tilelang_mfma.arch import ARCHS, Arch
from tilelang_mfma.sim.timing.parameters import PRICES, Prices

_KIB = 1024


@dataclass(frozen=True)
class Work:
    """What a launch asks of a chip. No price has gone into it."""

    chip: str
    compute_units: int
    flops: float = 0
    """Of all MFMAs, padding included."""
    matrix_cycles: float = 0
    """The cycles for which the mean matrix core is busy."""
    wide_cycles: float = 0
    """Those of them that go to 32×32 MFMAs."""
    mean_cycles: float = 0
    """The cycles for which the mean compute unit has workgroups."""
    cycles: float = 0
    """The same for the compute unit that finishes last."""
    requested_bytes: float = 0
    """Of all loads."""
    missed_bytes: float = 0
    """Of the lines that miss L2."""
    loaded_bytes: float = 0
    """Of those that come from memory."""
    stored_bytes: float = 0
    atomic_bytes: float = 0
    """Every store and atomic counts, so each part of a split K pays for the result again."""
    instructions: int = 0
    """Those of the code that run at all."""

    @property
    def arch(self) -> Arch:
        return ARCHS[self.chip].with_compute_units(self.compute_units)

    @property
    def memory_bytes(self) -> float:
        return self.loaded_bytes + self.stored_bytes + self.atomic_bytes


def price(work: Work, prices: Prices | None = None) -> float:
    """Gives the microseconds that this work takes."""
    return sum(parts(work, prices).values())


def parts(work: Work, prices: Prices | None = None) -> dict[str, float]:
    """Splits the time by cause. What the power limit costs goes to the matrix cores and memory."""
    arch, prices = work.arch, prices or PRICES[work.chip]
    clock, byte = 1e-3 / arch.peak_ghz, 1e-6 / arch.memory_tb_per_s
    occupied = max(min(work.mean_cycles, work.cycles), work.matrix_cycles)
    cycles = {
        "matrix cores": clock * work.matrix_cycles,
        "stalls": clock * (occupied - work.matrix_cycles),
        "idle compute units": clock * max(0.0, work.cycles - occupied),
    }
    energy = _energy(work, prices)
    unloaded, supplied = sum(cycles.values()), sum(energy.values())
    at_peak = _norm(prices.queueing, unloaded, clock * _loading(work, prices))
    compute = _norm(prices.throttling, at_peak, supplied)
    computing = {"memory": max(0.0, at_peak - unloaded), **cycles}
    for cause, share in energy.items():
        computing[cause] += (compute - at_peak) * share / (supplied or 1)

    written = prices.store * work.stored_bytes + prices.atomic * work.atomic_bytes
    moving = byte * (work.loaded_bytes + written)
    both, power = _norm(prices.overlap, compute, moving) or 1, prices.overlap - 1
    found = {cause: time * (compute / both) ** power for cause, time in computing.items()}
    found["memory"] += moving * (moving / both) ** power
    return {"launch": prices.launch + prices.instruction * work.instructions / 1000, **found}


def _loading(work: Work, prices: Prices) -> float:
    """Gives the cycles that the last compute unit's loads take. Its share is that of the cycles."""
    every = prices.load_cycles * work.requested_bytes + prices.miss_cycles * work.missed_bytes
    imbalance = work.cycles / work.mean_cycles if work.mean_cycles else 1
    return imbalance * every / _KIB / work.compute_units


def _energy(work: Work, prices: Prices) -> dict[str, float]:
    """Gives the microseconds in which the power supplies the work, by cause.

    Every product of a chip is taken to have the default one's power, so fewer units throttle less.
    """
    whole = ARCHS[work.chip]
    cycles = prices.matrix_cycle * work.matrix_cycles + prices.wide_cycle * work.wide_cycles
    matrix = work.compute_units * cycles + prices.multiply_adds * work.flops / 2 / 1024
    loads = (prices.l2_kib * work.requested_bytes + prices.missed_kib * work.missed_bytes) / _KIB
    each = 1e-3 / whole.peak_ghz / whole.compute_units
    return {"matrix cores": each * matrix, "memory": each * loads}


def _norm(order: float, a: float, b: float) -> float:
    least, most = sorted((a, b))
    return most and most * (1 + (least / most) ** order) ** (1 / order)
