"""Says how far the time model's estimates were from measurements, by kind of kernel."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tilelang_mfma.sim.timing.prices import Work

SHORT_US = 10
_STREAMING = 1 / 3
"""A launch that moves this share of the peak bandwidth counts as bound by memory."""

SHORT = f"GEMMs under {SHORT_US} µs"
MEMORY = "GEMMs bound by memory"
SHARING = "compiled GEMMs with several workgroups on a compute unit"
ALONE = "compiled GEMMs with one workgroup on a compute unit"


class Accuracy(NamedTuple):
    """The errors on rows that were held back from the fit, as shares of the measured time."""

    rows: int
    median: float
    percentile_90: float
    bias: float
    """The median with its sign. Below 0, estimates flatter."""


MEASURED: Mapping[tuple[str, str], Accuracy] = MappingProxyType(
    {
        ("gfx942", MEMORY): Accuracy(5, 0.034, 0.058, 0.003),
        ("gfx942", SHORT): Accuracy(10, 0.08, 0.165, 0.007),
        ("gfx942", ALONE): Accuracy(35, 0.07, 0.132, 0.045),
        ("gfx942", SHARING): Accuracy(78, 0.034, 0.101, -0.009),
        ("gfx950", MEMORY): Accuracy(22, 0.029, 0.102, 0.02),
        ("gfx950", SHORT): Accuracy(57, 0.043, 0.131, 0.027),
        ("gfx950", ALONE): Accuracy(97, 0.054, 0.162, 0.007),
        ("gfx950", SHARING): Accuracy(85, 0.075, 0.172, 0.047),
    }
)
"""By chip and kind, from `python -m benchmarks.calibration`."""


def kinds_of(work: Work, workgroups_per_cu: int, microseconds: float) -> list[str]:
    """Lists the kinds that a launch of a compiled kernel is near, the nearest first."""
    if not work.flops:
        return []
    streams = work.memory_bytes / microseconds / 1e6 >= _STREAMING * work.arch.memory_tb_per_s
    occupancy = SHARING if workgroups_per_cu > 1 else ALONE
    return [*[SHORT] * (microseconds < SHORT_US), *[MEMORY] * streams, occupancy]
