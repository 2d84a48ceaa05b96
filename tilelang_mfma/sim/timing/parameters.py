"""The parameters of the cycle model and the time model. Each names its source.

They are frozen. A compiler that is tuned against the model must not be able to move it.

"Gluon" is AMD's https://github.com/ROCm/gfx950-gluon-tutorials, "the calculator" is AMD's Matrix
Instruction Calculator, and "MT4G" is that tool's published latencies.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

ISSUE = 4
"""A wave issues at most one instruction in this many clocks."""


@dataclass(frozen=True)
class Parameters:
    """One chip's timing, in shader clocks. The defaults are gfx942's."""

    # Fitted on the rows of docs/time-model.md, in steps of about 7%.
    memory_latency: int = 800
    """Of a load that misses L2. MT4G measured 900 here, and the 741 that gfx90a uses."""

    # Fitted on the loops of docs/cycle-model.md.
    barrier_latency: int = 8
    taken_branch: int = 32
    """The largest value that the fit tried."""

    mfma_valu_hold: int = 4
    """How long an MFMA keeps other vector arithmetic out. From the calculator; gfx950: Gluon."""
    mfma_without_overlap: tuple[str, ...] = ("f32", "f64")
    """Input types whose MFMA keeps it out from start to end. From the calculator."""
    transcendental: int = 16
    """Assumed to be quarter rate; gfx950: Gluon."""
    packed_f32_overlaps: bool = True
    """Whether packed f32 arithmetic runs beside an MFMA. By Gluon, gfx950's does not."""

    lds_latency: int = 51
    """From MT4G; gfx950: Gluon."""
    lds_queue: int = 8
    """Requests that a pair of SIMDs can have waiting for the LDS. From Gluon."""
    lds_write_per_dword: int = 4
    """What a write takes to issue for each dword, on top of `ISSUE`. From rocRoller."""

    scalar_latency: int = 116
    """Taken as MT4G's L1 latency."""
    l2_latency: int = 288
    """Of a load that hits L2, from MT4G. Scratch and stores take this long too."""

    # From Gluon.
    l1_per_line: int = 2
    """For each 128-byte line of an access."""
    l1_per_wide_access: int = 16
    """The least for an access of more than a dword a lane. A narrower one takes `ISSUE`."""
    l1_bytes_in_flight: int = 44 * 1024
    """Of the lines that missed: 32 KiB, and 12 requests more."""
    l1_queue: int = 12
    """Requests that can wait for L1."""


_GFX942 = Parameters()

PARAMETERS: Mapping[str, Parameters] = MappingProxyType(
    {
        "gfx90a": replace(
            _GFX942,
            memory_latency=741,
            mfma_without_overlap=("f64",),
            lds_latency=50,
            scalar_latency=124,
            l2_latency=302,
        ),
        "gfx942": _GFX942,
        "gfx950": replace(
            _GFX942,
            memory_latency=1030,
            mfma_valu_hold=8,
            transcendental=8,
            packed_f32_overlaps=False,
            lds_latency=60,
        ),
    }
)


class Prices(NamedTuple):
    """What turns a launch's work into time. `prices.py` has the formula."""

    launch: float
    """In microseconds."""
    instruction: float
    """Microseconds to fetch a thousand instructions, which no cache holds at first."""
    store: float
    atomic: float
    """A byte of each, in bytes at the peak bandwidth. At least 1."""

    load_cycles: float
    miss_cycles: float
    """For which a KiB occupies a compute unit's way to L2, and on top if it misses there."""

    # Energy: the cycles at the peak clock in which a compute unit's share of the power supplies it.
    matrix_cycle: float
    multiply_adds: float
    """For 1,024 of them. That is a cycle of all four matrix cores of gfx942, in 16 bits."""
    wide_cycle: float
    """On top of `matrix_cycle`, for a 32×32 MFMA."""
    l2_kib: float
    missed_kib: float
    """For each KiB that is loaded, and on top for each that misses L2."""

    queueing: float
    throttling: float
    overlap: float
    """The norms that join cycles with loads, then energy, then memory: 1 adds, ∞ takes the most."""


_FITTED = Prices(
    launch=1.25,
    instruction=1.87,
    store=2.41,
    atomic=3.19,
    load_cycles=5.17,
    miss_cycles=36.12,
    matrix_cycle=0.77,
    multiply_adds=0.59,
    wide_cycle=0.38,
    l2_kib=14.46,
    missed_kib=31.67,
    queueing=3.54,
    throttling=2.0,
    overlap=1.62,
)

PRICES: Mapping[str, Prices] = MappingProxyType(
    {
        "gfx90a": _FITTED,  # Nothing was measured on it.
        "gfx942": _FITTED,
        "gfx950": _FITTED._replace(
            load_cycles=22.38, miss_cycles=12.82, matrix_cycle=0.93, multiply_adds=0.01, l2_kib=5.15
        ),
    }
)
"""Fitted by `python -m benchmarks.calibration --fit`."""
