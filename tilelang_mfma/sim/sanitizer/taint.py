"""Reads of LDS that nothing wrote, reported only when the value matters.

Unwritten LDS holds one kind of garbage, and could as well have held another. A value's *taint* is
the XOR of what it is and what it would have been. An instruction that uses tainted registers runs
twice, once on each version, so selects, masks and permutes drop taint exactly, with no rule of
their own. Taint that reaches global memory, an address or a branch is a finding.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.errors import Finding, SanitizerError
from tilelang_mfma.sim.registers import EXEC_BITS, FIRST_SCALAR, members

if TYPE_CHECKING:
    from tilelang_mfma.sim.isa.operands import Op
    from tilelang_mfma.sim.machine import Cohort, Machine

GARBAGE = 0x7B
"""Large and positive in every format."""
GARBAGE_TAINT = GARBAGE ^ 0xFF
"""The other garbage is all ones: NaN, or -1."""


class Taint:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.registers = 0
        self._bits: dict[int, np.ndarray] = {}
        self._origins: dict[int, Finding] = {}
        self.spilled: Finding | None = None
        """The origin of the taint that was last stored to scratch."""

    def _file(self, register: int) -> np.ndarray:
        if register < FIRST_SCALAR:
            return self._machine.v[register]
        return self._machine.s[:, register - FIRST_SCALAR, None]

    def of(self, first: int, count: int) -> np.ndarray:
        """The taint of a run of vector registers, shaped like that part of `Machine.v`."""
        clean = np.zeros((self._machine.size, WAVE), np.uint32)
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
        elif not self._bits[register].any():
            del self._bits[register]
            self.registers &= ~(1 << register)
        self._machine.rewatch()

    def error(self, c: Cohort, origin: Finding, use: str) -> SanitizerError:
        detail = f"{origin.detail}, and the value {use} at {c.instruction}"
        return self._machine.error(replace(origin, detail=detail))

    def refuse(self, c: Cohort, registers: int, use: str) -> None:
        for register in members(registers & self.registers):
            bits = self._bits[register][c.sel]
            if (bits[c.active] if register < FIRST_SCALAR else bits).any():
                raise self.error(c, self._origins[register], use)

    def run(self, op: Op, c: Cohort) -> Any:
        """Executes an instruction that touches tainted registers."""
        self.refuse(c, op.steers, "decides an address or a branch")
        if op.moves_data or not op.writes:
            return op.run(c)

        tainted = op.touches & self.registers
        origin = self.origin(op.reads & ~EXEC_BITS & tainted or tainted)
        before = {r: self._file(r)[c.sel].copy() for r in members(tainted | op.writes)}
        for register in members(tainted):
            self._file(register)[c.sel] ^= self._bits[register][c.sel]
        c.load_exec()
        op.run(c)
        other = {r: self._file(r)[c.sel].copy() for r in members(op.writes)}
        for register, values in before.items():
            self._file(register)[c.sel] = values
        c.load_exec()
        flow = op.run(c)
        for register, values in other.items():
            self.set(register, c.sel, values ^ self._file(register)[c.sel], origin)
        return flow
