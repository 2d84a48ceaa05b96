"""The registers of a batch of workgroups, and views of some of its waves.

Registers are arrays with one row for each wave of the batch. Waves that are at one instruction
execute it together, on their rows. They may branch apart and meet again, and neither copies a
register.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilelang_mfma.arch import MAX_VGPRS, REGISTERS_PER_LANE, WAVE
from tilelang_mfma.sim.errors import Fault, Finding, SanitizerError
from tilelang_mfma.sim.program import EXEC, Instruction, Kernel
from tilelang_mfma.sim.registers import SCALAR_REGISTERS
from tilelang_mfma.sim.results import TracedLdsAccess

_STALE = 0x7BAD7BAD
"""What a register holds before it is written: large in every format."""
_FULL_EXEC = b"\xff" * (WAVE // 8)


@dataclass(eq=False)
class LaunchState:
    """A launch's settings, and the counts that its batches add to."""

    kernel: Kernel
    block: tuple[int, int, int]
    lds_bytes: int
    lds_names: Mapping[str, tuple[int, int]]
    sanitize: bool
    instruction_limit: int
    sliced: bool = False
    symbols: dict[str, int] = field(default_factory=dict)
    conflicts: dict[int, int] = field(default_factory=dict)
    lds_accesses: dict[Hashable, TracedLdsAccess] = field(default_factory=dict)

    @cached_property
    def executed(self) -> list[int]:
        return [0] * len(self.kernel.instructions)

    @cached_property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @cached_property
    def waves_per_group(self) -> int:
        return -(-self.threads // WAVE)


class Batch:
    """Workgroups that run together. `workgroups` has a row of (x, y, z) for each."""

    def __init__(self, launch: LaunchState, workgroups: np.ndarray, tracing: bool) -> None:
        self.launch = launch
        self.kernel = launch.kernel
        self.workgroups = workgroups
        self.size = len(workgroups) * launch.waves_per_group
        self.v = np.zeros((REGISTERS_PER_LANE, self.size, WAVE), np.uint32)
        if not launch.sliced:  # A slice's batch is large, and most of its rows stay untouched.
            self.v[: self.kernel.resources.vgprs] = _STALE
            self.v[MAX_VGPRS : MAX_VGPRS + self.kernel.resources.agprs] = _STALE
        self.s = np.full((self.size, SCALAR_REGISTERS), _STALE, np.uint32)
        self.watched = 0
        """Includes every register that awaits a load or holds taint. Using one is checked."""
        self.tracing = tracing * launch.waves_per_group
        """How many waves are traced: those of the first workgroup, or none."""
        self.traffic = np.zeros((self.size, 2), np.int64)
        self.lines: dict[int, tuple[tuple[int, ...], str]] = {}
        """While tracing, these hold each wave's memory figures for the current `TraceEntry`."""
        self.skipped = np.zeros(self.size, np.int64)
        """How many instructions each wave has passed over, in a slice."""

    def finding(
        self, kind: Fault, buffer: str, wave: int, instruction: Instruction, detail: str
    ) -> Finding:
        group, within = divmod(int(wave), self.launch.waves_per_group)
        x, y, z = self.workgroups[group].tolist()
        return Finding(kind, buffer, (x, y, z), within, instruction, detail)

    def error(self, *findings: Finding) -> SanitizerError:
        return SanitizerError(self.kernel.name, findings)


class Waves:
    """Some waves of a batch, at one instruction. Their registers are `v[n, sel]`, `s[sel, n]`."""

    def __init__(self, batch: Batch, waves: np.ndarray, pc: int) -> None:
        self.batch = batch
        self.waves = waves
        self.pc = pc
        self.size = len(waves)
        first, last = int(waves[0]), int(waves[-1])
        self.sel = slice(first, last + 1) if last - first < self.size else waves
        self.key = waves.tobytes()
        self.v = batch.v
        self.s = batch.s
        self.s64 = batch.s.view(np.uint64)
        self.mask: np.ndarray | None = None
        """EXEC as a flag for each lane, or None if it is all ones."""
        self.load_exec()

    def load_exec(self) -> None:
        full = self.s[self.sel, EXEC : EXEC + 2].tobytes() == _FULL_EXEC * self.size
        self.mask = None if full else self.lanes(EXEC)

    def lanes(self, first: int) -> np.ndarray:
        """A pair of scalar registers as a flag for each lane."""
        pair = self.s[self.sel, first : first + 2].view(np.uint8)
        return np.unpackbits(pair, axis=1, bitorder="little").view(bool)

    @property
    def active(self) -> np.ndarray:
        return np.ones((self.size, WAVE), bool) if self.mask is None else self.mask

    @cached_property
    def members(self) -> np.ndarray:
        """For each wave of the batch, whether it is one of these."""
        members = np.zeros(self.batch.size, bool)
        members[self.waves] = True
        return members

    @cached_property
    def traced(self) -> list[int]:
        """Its waves that are traced, which are its first rows."""
        return self.waves[self.waves < self.batch.tracing].tolist()

    @property
    def instruction(self) -> Instruction:
        return self.batch.kernel.instructions[self.pc]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Scalar or constant values, repeated for each wave and lane."""
        shape = (self.size, WAVE)
        return values if values.shape == shape else np.broadcast_to(values, shape)

    def finding(self, kind: Fault, buffer: str, row: int, detail: str) -> Finding:
        return self.batch.finding(kind, buffer, self.waves[row], self.instruction, detail)

    def fault(self, kind: Fault, buffer: str, row: int, detail: str) -> SanitizerError:
        return self.batch.error(self.finding(kind, buffer, row, detail))
