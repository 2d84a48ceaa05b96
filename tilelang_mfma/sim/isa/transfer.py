"""The registers of loads and stores. A load's data reaches them at its `s_waitcnt`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilelang_mfma.sim.counters import ALL, Rows
from tilelang_mfma.sim.errors import Finding
from tilelang_mfma.sim.isa import formats
from tilelang_mfma.sim.isa.operands import Decoder
from tilelang_mfma.sim.machine import Cohort

Array = np.ndarray
Tainted = tuple[Array, Finding] | None
"""The taint of some bytes and where it came from, if there is any."""


class Shape(NamedTuple):
    """What one lane moves."""

    width: int
    signed: bool = False
    half: int | None = None
    """For the d16 forms: which half of the register."""


def with_halves(shapes: dict[str, Shape]) -> dict[str, Shape]:
    """Adds the `_d16` and `_d16_hi` forms of the narrow shapes."""
    return shapes | {
        name + suffix: shape._replace(half=half)
        for name, shape in shapes.items()
        for half, suffix in enumerate(("_d16", "_d16_hi"))
        if shape.width < 4
    }


class StoreData:
    """Registers that a store reads, as bytes (waves, lanes, width)."""

    def __init__(self, d: Decoder, operand: str, shape: Shape | None = None) -> None:
        self._rows = rows = d.rows(operand)
        self._registers = (1 << rows.stop) - (1 << rows.start)
        start = 2 * (shape.half or 0) if shape else 0
        self._bytes = slice(start, start + shape.width if shape else None)

    def _as_bytes(self, words: Array) -> Array:
        return formats.unpack(words, 8)[..., self._bytes]

    def read(self, c: Cohort) -> Array:
        return np.ascontiguousarray(self._as_bytes(c.v[self._rows, c.sel]))

    def taint(self, c: Cohort) -> Tainted:
        taint = c.machine.taint
        if not taint.registers & self._registers:
            return None
        words = taint.of(self._rows.start, self._rows.stop - self._rows.start)
        bits = self._as_bytes(words[:, c.sel]) * c.active[..., None]
        return (bits, taint.origin(self._registers)) if bits.any() else None


class LoadTarget:
    """Registers that a load fills, at the wait that retires it."""

    def __init__(self, d: Decoder, operand: str, shape: Shape, count: int | None = None) -> None:
        """`count` limits the load to the operand's first registers."""
        rows = d.rows(operand, write=True)
        self._rows = rows = slice(rows.start, rows.start + count) if count else rows
        self._shape = shape
        self.registers = (1 << rows.stop) - (1 << rows.start)

    def _merged(self, old: Array, data: Array, mask: Array | None) -> Array:
        width, signed, half = self._shape
        if width >= 4:
            words = data.view(np.uint32).transpose(2, 0, 1)
        else:
            words = data.view(f"{'ui'[signed]}{width}")[None, ..., 0].astype(np.uint32)
        if half is not None:
            words = (words & 0xFFFF) << 16 * half | old & 0xFFFF0000 >> 16 * half
        return words if mask is None else np.where(mask, words, old)

    def delivery(
        self, c: Cohort, data: Array, tainted: Tainted = None, mask: Array | None = None
    ) -> Callable[[Rows], None]:
        """Returns what to call when the load retires. `mask` narrows the lanes that it writes."""
        lanes = c.mask if mask is None else mask
        registers, taint = self._rows, c.machine.taint

        def deliver(rows: Rows) -> None:
            waves = c.sel if rows is ALL else c.waves[rows]
            active = None if lanes is None else lanes[rows]
            c.v[registers, waves] = self._merged(c.v[registers, waves], data[rows], active)
            if tainted or taint.registers & self.registers:
                bits, origin = tainted or (np.zeros_like(data), None)
                old = taint.of(registers.start, registers.stop - registers.start)[:, waves]
                for n, words in enumerate(self._merged(old, bits[rows], active)):
                    taint.set(registers.start + n, waves, words, origin)

        return deliver
