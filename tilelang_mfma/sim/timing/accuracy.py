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
        ("gfx942", MEMORY): Accuracy(5, 0.034, 0.063, 0.011),
        ("gfx942", SHORT): Accuracy(10, 0.076, 0.161, 0.005),
        ("gfx942", ALONE): Accuracy(35, 0.059, 0.127, 0.041),
        ("gfx942", SHARING): Accuracy(78, 0.036, 0.1, -0.01),
        ("gfx950", MEMORY): Accuracy(22, 0.044, 0.08, 0.026),
        ("gfx950", SHORT): Accuracy(57, 0.032, 0.131, 0.009),
        ("gfx950", ALONE): Accuracy(97, 0.05, 0.141, -0.011),
        ("gfx950", SHARING): Accuracy(85, 0.076, 0.169, 0.039),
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
