"""Arithmetic as table rows: a signature and a NumPy function.

    Alu("u32 mask = u32 u32", add_with_carry)

reads two operands as uint32 and writes the function's two results to the first two operands.
`f32@0` names an operand again and `u32@scc` one that the text leaves out. All that modifiers do
(neg, abs, op_sel, SDWA, DPP, omod, clamp) happens here, around the function.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tilelang_mfma.sim.isa import dpp
from tilelang_mfma.sim.isa.operands import (
    DTYPES,
    HALVES,
    HIGH_HALF,
    BitField,
    Decoder,
    Execute,
    Reader,
    Writer,
)
from tilelang_mfma.sim.machine import Cohort

Function = Callable[..., Any]
Table = dict[str, Callable[[Decoder], Execute]]

_Operand = tuple[int | str, str]
"""An operand's position, or the name of an implicit one, and its type."""
_SDWA_FIELDS = {
    **{f"BYTE_{n}": (8 * n, 8) for n in range(4)},
    **{f"WORD_{n}": (16 * n, 16) for n in range(2)},
}


@dataclass(frozen=True)
class Alu:
    signature: str
    function: Function
    keeps_half: bool = False
    """Whether a 16-bit result leaves the other half of its register alone, or zeroes it."""
    field: BitField | None = None
    """Where the result goes, for instructions that read `op_sel` in a way of their own."""

    def __call__(self, d: Decoder) -> Execute:
        outputs, inputs, explicit = _read_signature(self.signature)
        if explicit != len(d.operands):
            raise d.unsupported(f"a form with {len(d.operands)} operands")
        targets, sources = (
            [(d.operands[at] if isinstance(at, int) else at, kind) for at, kind in side]
            for side in (outputs, inputs)
        )
        field = self._result_field(d, explicit - 1)
        reads = [d.source(*source, self._source_field(d, n)) for n, source in enumerate(sources)]
        function = with_output_modifiers(d, self.function, targets[0][1])
        write = d.dest(*targets[0], field)
        if len(targets) > 1:
            write = _write_each([write, *(d.dest(*target) for target in targets[1:])])
        if dpp.applies(d):
            return dpp.wrap(d, function, reads, write)
        match reads:
            case [x]:
                return lambda c: write(c, function(x(c)))
            case [x, y]:
                return lambda c: write(c, function(x(c), y(c)))
            case [x, y, z]:
                return lambda c: write(c, function(x(c), y(c), z(c)))
        return lambda c: write(c, function(*[read(c) for read in reads]))

    def _source_field(self, d: Decoder, n: int) -> BitField | None:
        if not d.modifiers or self.field:
            return None
        if place := _SDWA_FIELDS.get(d.modifiers.get(f"src{n}_sel", "")):
            return BitField(*place)
        return HIGH_HALF if d.flag("op_sel", n) else None

    def _result_field(self, d: Decoder, sources: int) -> BitField | None:
        if self.field:
            return self.field
        if place := _SDWA_FIELDS.get(d.modifiers.get("dst_sel", "")):
            rest = d.modifiers.get("dst_unused", "UNUSED_PRESERVE")
            return BitField(*place, rest.removeprefix("UNUSED_"))
        return HALVES[d.flag("op_sel", sources)] if self.keeps_half else None


@cache
def _read_signature(signature: str) -> tuple[list[_Operand], list[_Operand], int]:
    """The results, the sources, and how many operands the text has."""
    position = itertools.count()

    def operand(text: str) -> _Operand:
        kind, _, where = text.partition("@")
        return (int(where) if where.isdigit() else where or next(position)), kind

    outputs, inputs = ([operand(text) for text in side.split()] for side in signature.split("="))
    return outputs, inputs, next(position)


def _write_each(writes: list[Writer]) -> Writer:
    def write(c: Cohort, results: Any) -> None:
        for write_one, result in zip(writes, results, strict=True):
            write_one(c, result)

    return write


def with_output_modifiers(d: Decoder, function: Function, kind: str) -> Function:
    """Adds `mul:`, `div:` and `clamp`, which holds floats to [0, 1] and saturates integers."""
    scale = d.modifiers.get("mul", 1) / d.modifiers.get("div", 1)
    if kind == "mask" or (scale == 1 and "clamp" not in d.modifiers):
        return function
    dtype = DTYPES[kind]
    if dtype.kind == "f":
        if "clamp" not in d.modifiers:
            return lambda *values: function(*values) * scale
        return lambda *values: np.fmin(np.fmax(function(*values) * scale, 0), 1)
    if dtype.itemsize == 8 or "_cvt_" in d.instruction.mnemonic:
        raise d.unsupported("clamp")
    limits = np.iinfo(dtype)

    def saturated(*values: np.ndarray) -> Any:
        result = function(*(value.astype(np.int64) for value in values))
        if isinstance(result, tuple):
            return np.clip(result[0], limits.min, limits.max), *result[1:]
        return np.clip(result, limits.min, limits.max)

    return saturated


def apply(function: Function, reads: list[Reader]) -> Reader:
    return lambda c: function(*[read(c) for read in reads])


def family(pattern: str, kinds: str, signature: str, function: Function, **options: Any) -> Table:
    """One row for each type in `kinds`, which replaces `T` in the mnemonic and the signature."""
    return {
        pattern.replace("T", kind): Alu(signature.replace("T", kind), function, **options)
        for kind in kinds.split()
    }
