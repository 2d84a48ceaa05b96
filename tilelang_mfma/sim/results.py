"""What a launch returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilelang_mfma.sim.program import Kernel
from tilelang_mfma.sim.traffic import Traffic


class TraceEntry(NamedTuple):
    """One instruction that a wave executed."""

    instruction: int
    """Its index in `Kernel.instructions`."""
    lds_cycles: int = 0
    """For a `ds_*` access: one cycle for each lane group, plus its bank conflicts."""
    global_bytes: int = 0
    """For a vector memory access: the bytes moved by active, in-range lanes."""
    lines: tuple[int, ...] = ()
    """The distinct cache lines that those bytes lie in."""
    tensor: str = ""
    """The one that the first of them belongs to."""


class TracedLdsAccess(NamedTuple):
    """Where one `ds_*` instruction pointed."""

    instruction: int
    addresses: np.ndarray
    """In bytes, by [wave, lane]."""
    active: np.ndarray | None
    width: int
    write: bool


@dataclass(frozen=True)
class Run:
    """Counts from one launch, summed over every wave that ran."""

    kernel: Kernel
    grid: tuple[int, int, int]
    lds_bytes: int
    """Static and dynamic LDS, for each workgroup."""
    waves: int
    work: tuple[int, ...] = field(repr=False)
    """The instructions of each workgroup that ran, with those that a slice passed over."""
    cost: int = field(repr=False)
    """The instructions that the simulator itself executed."""
    traffic: Traffic = field(repr=False)
    executed: tuple[int, ...] = field(repr=False)
    """How many times each of `kernel.instructions` was executed."""
    conflicts: Mapping[int, int] = field(repr=False)
    """LDS cycles lost to bank conflicts, by index of the instruction. Zeros are left out, and
    direct-to-LDS loads are not counted."""
    trace: tuple[tuple[TraceEntry, ...], ...] | None = field(repr=False)
    """With `trace=True`, what each wave of the first workgroup executed."""
    lds_accesses: tuple[TracedLdsAccess, ...] = field(repr=False, default=())
    """With `trace=True`, each distinct access of that workgroup."""

    @property
    def workgroups(self) -> int:
        """How many ran: fewer than the grid has if the launch was sampled."""
        return len(self.work)

    @property
    def instructions(self) -> int:
        return sum(self.executed)

    @property
    def counts(self) -> Counter[str]:
        """Executions by mnemonic."""
        counts: Counter[str] = Counter()
        for instruction, times in zip(self.kernel.instructions, self.executed, strict=True):
            if times:
                counts[instruction.mnemonic] += times
        return counts

    @property
    def bank_conflict_cycles(self) -> int:
        return sum(self.conflicts.values())
