"""Joins a batch's registers to its memories, its wait counters and the sanitizer's checks."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.batch import Batch, LaunchState, Waves
from tilelang_mfma.sim.counters import ALL, MAX_LGKMCNT, MAX_VMCNT, UNORDERED, Rows, WaitCounter
from tilelang_mfma.sim.lds import AddressPattern, Lds, LdsAccess, PatternCache
from tilelang_mfma.sim.matrices import OperandCache
from tilelang_mfma.sim.memory import Bytes, GlobalMemory, Span
from tilelang_mfma.sim.sanitizer.barriers import BarrierCheck
from tilelang_mfma.sim.sanitizer.global_races import GlobalRaceCheck
from tilelang_mfma.sim.sanitizer.overwrites import OverwriteCheck
from tilelang_mfma.sim.sanitizer.races import LdsRaceCheck
from tilelang_mfma.sim.sanitizer.taint import LdsTaint, Taint
from tilelang_mfma.sim.traffic import AccessKind

_DYNAMIC_STACK_BYTES = 4096
"""Each lane's scratch for a stack of unknown size. Overrunning it is reported."""


class Machine(Batch):
    """Everything that an instruction can read or change.

    A launch's batches share `memory`, `patterns` and `overwrites`.
    """

    def __init__(
        self,
        launch: LaunchState,
        memory: GlobalMemory,
        patterns: PatternCache,
        overwrites: OverwriteCheck | None,
        workgroups: np.ndarray,
        tracing: bool,
    ) -> None:
        super().__init__(launch, workgroups, tracing)
        self.memory = memory
        self.lds = Lds(self, patterns)
        self.vm = WaitCounter("vmcnt", self.size, MAX_VMCNT)
        self.ds = WaitCounter("lgkmcnt", self.size, MAX_LGKMCNT)
        self.smem = WaitCounter("lgkmcnt(0)", self.size, UNORDERED)
        self.counters = self.vm, self.ds, self.smem
        self.mfma_operands = OperandCache()
        self.taint = Taint(self)
        self.lds_taint = LdsTaint(self, self.lds)
        self.lds_races = LdsRaceCheck(self, self.lds)
        self.global_races = GlobalRaceCheck(self, memory)
        self.overwrites = overwrites
        self.barriers = BarrierCheck(self, self.lds, self.lds_races)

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
        """Narrows `watched` to the registers that still await a load or hold taint."""
        pending = self.vm.registers | self.ds.registers | self.smem.registers
        self.watched = pending | self.taint.registers

    def begin_lds(
        self, c: Waves, pattern: AddressPattern, offset: int, width: int, kind: AccessKind
    ) -> LdsAccess:
        """Starts an LDS access, and shows it to the checks."""
        access = self.lds.begin(c, pattern, offset, width, kind)
        if self.launch.sanitize and not pattern.empty:
            self.barriers.note_access(c, access)
            self.lds_races.record(access)
        return access

    def write_lds(
        self, access: LdsAccess, taint: np.ndarray | None = None, rows: Rows = ALL
    ) -> None:
        """Stores `access.values` and their taint, for the waves in `rows`."""
        assert access.values is not None
        access.scatter(self.lds.data, access.values, rows)
        self.lds_taint.write(access, taint, rows)

    def read_global(
        self, c: Waves, addresses: np.ndarray, active: np.ndarray | None, width: int
    ) -> np.ndarray:
        """Returns each lane's bytes, with zeros for inactive lanes."""
        values = np.zeros((*addresses.shape, width), np.uint8)
        for span in self.memory.readable_spans(c, addresses, active, width):
            self.global_races.record(c, span, width, AccessKind.READ)
            if span.lanes is None:
                return span.bytes.read(span.offsets, width)
            values[span.lanes] = span.bytes.read(span.offsets, width)
        return values

    def write_global(self, c: Waves, span: Span, values: np.ndarray) -> None:
        """Stores the bytes of each lane that lies in the span, and shows them to the checks."""
        stored = values if span.lanes is None else values[span.lanes]
        span.bytes.write(span.offsets, stored)
        self.global_races.record(c, span, stored.shape[-1], AccessKind.WRITE, stored)
        if self.overwrites:
            self.overwrites.record(c, span, stored)


class Cohort(Waves):
    """Waves that execute an instruction together, with the machine that they run on."""

    def __init__(self, machine: Machine, waves: np.ndarray, pc: int) -> None:
        super().__init__(machine, waves, pc)
        self.machine = machine
