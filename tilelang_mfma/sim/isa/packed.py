"""Instructions that see a register as several values: packed, mixed-precision and dot products."""

from __future__ import annotations

from functools import partial

import numpy as np

from tilelang_mfma.sim.isa import floats
from tilelang_mfma.sim.isa.alu import Alu, Function, Table, apply, with_output_modifiers
from tilelang_mfma.sim.isa.integers import shift_left, shift_right, wide
from tilelang_mfma.sim.isa.operands import (
    DTYPES,
    HALVES,
    BitField,
    Decoder,
    Execute,
    Reader,
    sign_extend,
)
from tilelang_mfma.sim.isa.vector import of_three, swapped
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.program import register

Array = np.ndarray


def _element(operand: str, kind: str, n: int) -> tuple[str, str, BitField | None]:
    """Element `n` of a packed operand, as arguments of `Decoder.source` and `Decoder.dest`."""
    if DTYPES[kind].itemsize == 2:
        return operand, kind, HALVES[n]
    found = register(operand)
    return (f"{found.file}{found.first + n}" if found else operand), kind, None


def _source(d: Decoder, operand: str, kind: str, position: int, high: int) -> Reader:
    """What `op_sel` and `neg` give the low or the high half of the computation."""
    n = d.flag("op_sel_hi", position, 1) if high else d.flag("op_sel", position)
    return d.source(*_element(operand, kind, n), d.flag("neg_hi" if high else "neg_lo", position))


def _both(d: Decoder, kind: str, low: Reader, high: Reader) -> Execute:
    write_low, write_high = (d.dest(*_element(d.operands[0], kind, n)) for n in (0, 1))

    def run(c: Cohort) -> None:
        first, second = low(c), high(c)
        write_low(c, first)
        write_high(c, second)

    return run


def _packed(kind: str, function: Function, d: Decoder, accumulates: bool = False) -> Execute:
    operands = d.operands[1:] + d.operands[:accumulates]
    function = with_output_modifiers(d, function, kind)
    low, high = (
        apply(function, [_source(d, operand, kind, n, high) for n, operand in enumerate(operands)])
        for high in (0, 1)
    )
    return _both(d, kind, low, high)


def _move(d: Decoder) -> Execute:
    low, high = (apply(np.copy, [_source(d, d.operands[n + 1], "b32", n, 0)]) for n in (0, 1))
    return _both(d, "b32", low, high)


def _mixed(kind: str, field: BitField | None, d: Decoder) -> Execute:
    """`op_sel_hi` says which sources are f16, and `op_sel` which half holds them."""
    reads = [
        d.source(operand, "f16", HALVES[d.flag("op_sel", n)])
        if d.flag("op_sel_hi", n)
        else d.source(operand, "f32")
        for n, operand in enumerate(d.operands[1:])
    ]
    function = with_output_modifiers(d, lambda *x: floats.fma(*x).astype(np.float32), kind)
    result, write = apply(function, reads), d.dest(d.operands[0], kind, field)
    return lambda c: write(c, result(c))


def _float_dot(name: str, d: Decoder) -> Execute:
    def widen(bits: Array) -> Array:
        if name == "f16":
            return floats.double(bits.view(np.float16))
        return floats.double((bits.astype(np.uint32) << 16).view(np.float32))

    def factor(position: int, high: int) -> Reader:
        operand = d.operands[position + 1]
        if name == "bf16" and "." in operand:  # An inline constant is the top half of its f32.
            operand = hex(int(np.float32(operand).view(np.uint32)) >> 16)
        return apply(widen, [_source(d, operand, "b16", position, high)])

    addend = d.source(d.operands[3 % len(d.operands)], "f32", None, d.flag("neg_lo", 2))
    function = with_output_modifiers(d, lambda a, b, x, y, c: a * b + x * y + c, "f32")
    result = apply(function, [factor(0, 0), factor(1, 0), factor(0, 1), factor(1, 1), addend])
    write = d.dest(d.operands[0], "f32")
    return lambda c: write(c, result(c))


def _integer_dot(bits: int, signed: bool, a: Array, b: Array, c: Array) -> Array:
    def part(x: Array, shift: int) -> Array:
        return wide(sign_extend(x >> shift, bits) if signed else x >> shift & (1 << bits) - 1)

    return c + sum(part(a, shift) * part(b, shift) for shift in range(0, 32, bits))


_PACKED: list[tuple[str, str, Function]] = [
    ("add", "u16 i16 f16 f32", np.add),
    ("sub", "u16 i16", np.subtract),
    ("mul", "f16 f32", np.multiply),
    ("mul_lo", "u16", np.multiply),
    ("mad", "u16 i16", lambda a, b, c: a * b + c),
    ("fma", "f16 f32", floats.fma),
    ("min", "u16 i16", np.minimum),
    ("max", "u16 i16", np.maximum),
    ("min", "f16", floats.minimum),
    ("max", "f16", floats.maximum),
    ("minimum3", "f16", of_three(np.minimum)),
    ("maximum3", "f16", of_three(np.maximum)),
    ("lshlrev", "b16", swapped(shift_left)),
    ("lshrrev", "b16", swapped(shift_right)),
    ("ashrrev", "i16", swapped(shift_right)),
]

TABLE: Table = {
    **{
        f"v_pk_{name}_{kind}": partial(_packed, kind, function)
        for name, kinds, function in _PACKED
        for kind in kinds.split()
    },
    "v_pk_fmac_f16": partial(_packed, "f16", floats.fma, accumulates=True),
    "v_pk_mov_b32": _move,
    "v_fma_mix_f32": partial(_mixed, "f32", None),
    "v_fma_mixlo_f16": partial(_mixed, "f16", HALVES[0]),
    "v_fma_mixhi_f16": partial(_mixed, "f16", HALVES[1]),
    **{
        f"v_dot2{c}_f32_{name}": partial(_float_dot, name)
        for c in ("", "c")
        for name in ("f16", "bf16")
    },
}
for _bits in (16, 8, 4):
    for _sign in "iu":
        _dot, _kind = partial(_integer_dot, _bits, _sign == "i"), f"{_sign}32"
        _suffix = f"{_kind}_{_sign}{_bits}"
        TABLE[f"v_dot{32 // _bits}_{_suffix}"] = Alu(f"{_kind} = u32 u32 {_kind}", _dot)
        TABLE[f"v_dot{32 // _bits}c_{_suffix}"] = Alu(f"{_kind} = u32 u32 {_kind}@0", _dot)
