"""Reads of LDS that nothing wrote, reported only when the value matters.

Unwritten LDS holds one kind of garbage, and could as well have held another. A value's *taint* is
the XOR of what it is and what it would have been. An instruction that uses tainted registers runs
twice, once on each version, so selects, masks and permutes drop taint exactly, with no rule of
their own. Taint that reaches global memory, an address or a branch is a finding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.batch import Batch, Waves
from tilelang_mfma.sim.counters import ALL, Rows
from tilelang_mfma.sim.errors import Fault, Finding, SanitizerError
from tilelang_mfma.sim.lds import GARBAGE, AddressPattern, Lds, LdsAccess
from tilelang_mfma.sim.memory import Bytes
from tilelang_mfma.sim.registers import EXEC_BITS, FIRST_SCALAR, RegisterUse, members

_GARBAGE_TAINT = GARBAGE ^ 0xFF
"""The other garbage is all ones: NaN, or -1."""
_CLEAN_PLACES = 1024
"""Bounds a cache, and changes no result."""


class LdsTaint:
    """The taint of each byte of a batch's LDS."""

    def __init__(self, batch: Batch, lds: Lds) -> None:
        self._batch, self._lds, self._enabled = batch, lds, batch.launch.sanitize
        self._bits = Bytes(np.full(lds.data.data.size * self._enabled, _GARBAGE_TAINT, np.uint8))
        self._clean: set[tuple[AddressPattern, int, int]] = set()
        """Accesses that are known to cover no tainted byte."""

    def read(self, access: LdsAccess) -> tuple[np.ndarray, Finding] | None:
        """Returns the taint of the bytes that an access reads, if any, and a finding for it."""
        if not self._enabled or access.place in self._clean:
            return None
        taint = access.gather(self._bits)
        if not taint.any():
            self._note_clean(access)
            return None
        row, lane, byte = np.argwhere(taint)[0].tolist()
        buffer, place = self._lds.describe(
            int(access.pattern.addresses[row, lane]) + access.offset + byte
        )
        detail = f"lane {lane} reads {place}, to which no defined value was written"
        wave = access.pattern.waves[row]
        kind = Fault.UNINITIALIZED_LDS
        return taint, self._batch.finding(kind, buffer, wave, access.instruction, detail)

    def write(self, access: LdsAccess, taint: np.ndarray | None, rows: Rows) -> None:
        """Records the taint of the bytes that the waves in `rows` store. None means clean."""
        if taint is not None:
            access.scatter(self._bits, taint, rows)
            self._clean.clear()
        elif self._enabled and access.place not in self._clean:
            shape = (*access.pattern.addresses.shape, access.width)
            access.scatter(self._bits, np.zeros(shape, np.uint8), rows)
            if rows is ALL:
                self._note_clean(access)

    def _note_clean(self, access: LdsAccess) -> None:
        if len(self._clean) >= _CLEAN_PLACES:
            self._clean.clear()
        self._clean.add(access.place)


class Taint:
    """The taint of a batch's registers. `registers` is the set of those that have any."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.registers = 0
        self._bits: dict[int, np.ndarray] = {}
        self._origins: dict[int, Finding] = {}
        self.spilled: Finding | None = None
        """The origin of the taint that was last stored to scratch."""

    def _file(self, register: int) -> np.ndarray:
        if register < FIRST_SCALAR:
            return self._batch.v[register]
        return self._batch.s[:, register - FIRST_SCALAR, None]

    def of(self, first: int, count: int) -> np.ndarray:
        """The taint of a run of vector registers, shaped like that part of `Batch.v`."""
        clean = np.zeros((self._batch.size, WAVE), np.uint32)
        return np.stack([self._bits.get(first + n, clean) for n in range(count)])

    def origin(self, registers: int) -> Finding:
        return self._origins[next(members(registers & self.registers))]

    def set(self, register: int, waves: Any, bits: np.ndarray, origin: Finding | None) -> None:
        if register not in self._bits:
            self._bits[register] = np.zeros_like(self._file(register))
        self._bits[register][waves] = bits
        if origin is not None and bits.any():
            self._origins[register] = origin
            self.registers |= 1 << register
            self._batch.watched |= 1 << register
        elif not self._bits[register].any():
            del self._bits[register]
            self.registers &= ~(1 << register)

    def error(self, c: Waves, origin: Finding, use: str) -> SanitizerError:
        detail = f"{origin.detail}, and the value {use} at {c.instruction}"
        return self._batch.error(replace(origin, detail=detail))

    def refuse(self, c: Waves, registers: int, use: str) -> None:
        for register in members(registers & self.registers):
            bits = self._bits[register][c.sel]
            if (bits[c.active] if register < FIRST_SCALAR else bits).any():
                raise self.error(c, self._origins[register], use)

    def run(self, op: RegisterUse, c: Waves, execute: Callable[[], Any]) -> Any:
        """Executes an instruction that touches tainted registers."""
        self.refuse(c, op.steers, "decides an address or a branch")
        if op.moves_data or not op.writes:
            return execute()

        tainted = op.touches & self.registers
        origin = self.origin(op.reads & ~EXEC_BITS & tainted or tainted)
        before = {r: self._file(r)[c.sel].copy() for r in members(tainted | op.writes)}
        for register in members(tainted):
            self._file(register)[c.sel] ^= self._bits[register][c.sel]
        c.load_exec()
        execute()
        other = {r: self._file(r)[c.sel].copy() for r in members(op.writes)}
        for register, values in before.items():
            self._file(register)[c.sel] = values
        c.load_exec()
        flow = execute()
        for register, values in other.items():
            self.set(register, c.sel, values ^ self._file(register)[c.sel], origin)
        return flow
