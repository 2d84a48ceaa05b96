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

    # Fitted by `python -m benchmarks.calibration --fit`, on the loops of docs/cycle-model.md.
    memory_latency: int = 900
    """Fitted between MT4G's L2 and HBM latencies. It came out at HBM's, which gfx90a uses too."""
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
    scratch_latency: int = 288
    """Taken as MT4G's L2 latency."""

    # From Gluon.
    l1_per_line: int = 2
    """For each 128-byte line of an access."""
    l1_per_wide_access: int = 16
    """The least for an access of more than a dword a lane. A narrower one takes `ISSUE`."""
    l1_bytes_in_flight: int = 32 * 1024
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
            scratch_latency=302,
        ),
        "gfx942": _GFX942,
        "gfx950": replace(
            _GFX942,
            mfma_valu_hold=8,
            transcendental=8,
            packed_f32_overlaps=False,
            lds_latency=60,
        ),
    }
)


class Prices(NamedTuple):
    """What turns cycles and bytes into time, on every chip."""

    launch: float
    """In microseconds."""
    cycle: float
    """In periods of the peak clock. At least 1, so that nothing passes the peak rate."""
    matrix_cycle: float
    """What a cycle costs on top with every matrix core at work, whose power slows the clock."""
    byte: float
    """In bytes at the peak bandwidth. At least 1 too."""


PRICES = Prices(launch=2.85, cycle=1.25, matrix_cycle=0.34, byte=1.16)
"""Fitted by `python -m benchmarks.calibration --fit`."""
