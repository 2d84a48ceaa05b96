"""The state of a batch of workgroups.

Registers are arrays with one row for each wave of the batch. A *cohort* is the waves that stand
at one instruction: it executes that instruction once, on its rows. Waves that branch apart become
separate cohorts and merge again where they meet, and neither step copies a register.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilelang_mfma.arch import MAX_VGPRS, REGISTERS_PER_LANE, WAVE
from tilelang_mfma.sim.counters import MAX_LGKMCNT, MAX_VMCNT, UNORDERED, Counter
from tilelang_mfma.sim.errors import Fault, Finding, SanitizerError
from tilelang_mfma.sim.lds import Lds, PatternCache
from tilelang_mfma.sim.matrices import OperandCache
from tilelang_mfma.sim.memory import Bytes, GlobalMemory
from tilelang_mfma.sim.program import EXEC, Instruction, Kernel
from tilelang_mfma.sim.registers import SCALAR_SLOTS
from tilelang_mfma.sim.sanitizer.barriers import BarrierCheck
from tilelang_mfma.sim.sanitizer.global_races import GlobalRaceCheck
from tilelang_mfma.sim.sanitizer.taint import Taint

_STALE = 0x7BAD7BAD
"""What a register holds before it is written: large in every format."""
_FULL_EXEC = b"\xff" * (WAVE // 8)
_DYNAMIC_STACK_BYTES = 4096


@dataclass(eq=False)
class Launch:
    """What the batches of one launch share."""

    kernel: Kernel
    block: tuple[int, int, int]
    lds_bytes: int
    lds_names: Mapping[str, tuple[int, int]]
    sanitize: bool
    instruction_limit: int
    memory: GlobalMemory = field(default_factory=GlobalMemory)
    patterns: PatternCache = field(default_factory=PatternCache)
    symbols: dict[str, int] = field(default_factory=dict)
    conflicts: dict[int, int] = field(default_factory=dict)

    @cached_property
    def executed(self) -> list[int]:
        return [0] * len(self.kernel.instructions)

    @cached_property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @cached_property
    def waves_per_group(self) -> int:
        return -(-self.threads // WAVE)


class Machine:
    def __init__(self, launch: Launch, workgroups: np.ndarray, tracing: bool) -> None:
        self.launch = launch
        self.kernel = launch.kernel
        self.memory = launch.memory
        self.workgroups = workgroups
        self.size = len(workgroups) * launch.waves_per_group
        self.v = np.zeros((REGISTERS_PER_LANE, self.size, WAVE), np.uint32)
        self.v[: self.kernel.resources.vgprs] = _STALE
        self.v[MAX_VGPRS : MAX_VGPRS + self.kernel.resources.agprs] = _STALE
        self.s = np.full((self.size, SCALAR_SLOTS), _STALE, np.uint32)
        self.vm = Counter("vmcnt", self.size, MAX_VMCNT)
        self.ds = Counter("lgkmcnt", self.size, MAX_LGKMCNT)
        self.smem = Counter("lgkmcnt(0)", self.size, UNORDERED)
        self.mfma_operands = OperandCache()
        self.watched = 0
        """Registers that await a load or hold tainted data: using one takes the careful path."""
        self.taint = Taint(self)
        self.barriers = BarrierCheck(self)
        self.lds = Lds(self)
        self.global_races = GlobalRaceCheck(self)
        self.tracing = tracing * launch.waves_per_group
        """How many waves are traced: those of the first workgroup, or none."""
        self.traffic = np.zeros((self.size, 3), np.int64)
        """While tracing, the current instruction's fields of `Step`, for each wave."""

    @cached_property
    def scratch_bytes(self) -> int:
        dynamic = self.kernel.descriptor.get("uses_dynamic_stack", 0)
        return self.kernel.resources.scratch_bytes + dynamic * _DYNAMIC_STACK_BYTES

    @cached_property
    def scratch(self) -> Bytes:
        return Bytes(np.zeros(self.size * WAVE * self.scratch_bytes, np.uint8))

    @cached_property
    def scratch_taint(self) -> Bytes:
        return Bytes(np.zeros_like(self.scratch.data))

    def close(self) -> None:
        """Frees the arrays now: the parts refer back to the machine, so they would linger."""
        vars(self).clear()

    def rewatch(self) -> None:
        pending = self.vm.registers | self.ds.registers | self.smem.registers
        self.watched = pending | self.taint.registers

    def finding(
        self, kind: Fault, buffer: str, wave: int, instruction: Instruction, detail: str
    ) -> Finding:
        group, within = divmod(int(wave), self.launch.waves_per_group)
        x, y, z = self.workgroups[group].tolist()
        return Finding(kind, buffer, (x, y, z), within, instruction, detail)

    def error(self, *findings: Finding) -> SanitizerError:
        return SanitizerError(self.kernel.name, findings)


class Cohort:
    """Waves at one instruction. `v[n, sel]` and `s[sel, n]` are their registers."""

    def __init__(self, machine: Machine, waves: np.ndarray, pc: int) -> None:
        self.machine = machine
        self.waves = waves
        self.pc = pc
        self.size = len(waves)
        first, last = int(waves[0]), int(waves[-1])
        self.sel = slice(first, last + 1) if last - first < self.size else waves
        self.key = waves.tobytes()
        self.v = machine.v
        self.s = machine.s
        self.s64 = machine.s.view(np.uint64)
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
        """For each wave of the batch, whether it is in this cohort."""
        members = np.zeros(self.machine.size, bool)
        members[self.waves] = True
        return members

    @cached_property
    def traced(self) -> list[int]:
        """Its waves that are traced, which are its first rows."""
        return self.waves[self.waves < self.machine.tracing].tolist()

    @property
    def instruction(self) -> Instruction:
        return self.machine.kernel.instructions[self.pc]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Scalar or constant values, repeated for each wave and lane."""
        shape = (self.size, WAVE)
        return values if values.shape == shape else np.broadcast_to(values, shape)

    def finding(self, kind: Fault, buffer: str, row: int, detail: str) -> Finding:
        return self.machine.finding(kind, buffer, self.waves[row], self.instruction, detail)

    def fault(self, kind: Fault, buffer: str, row: int, detail: str) -> SanitizerError:
        return self.machine.error(self.finding(kind, buffer, row, detail))
