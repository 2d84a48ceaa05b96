"""Conversions between number formats."""

from __future__ import annotations

from functools import partial

import numpy as np

from tilelang_mfma.sim.isa import formats
from tilelang_mfma.sim.isa.alu import Alu, Function, Table
from tilelang_mfma.sim.isa.floats import to_integer
from tilelang_mfma.sim.isa.operands import (
    DTYPES,
    HALVES,
    BitField,
    Decoder,
    Execute,
    Reader,
    put,
    sign_extend,
)
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.program import register

Array = np.ndarray
_HALF = np.dtype(np.float16)
_SMALL, _WIDE = ("fp8", "bf8", "fp4"), ("f32", "f16", "bf16")


def _saturates(mode: Array) -> Array:
    """The FP16_OVFL bit of MODE, which the 8-bit conversions obey too."""
    return mode >> 23 & 1 != 0


def _half_toward_zero(a: Array) -> Array:
    nearest = a.astype(_HALF)
    return nearest.view(np.uint16) - (np.abs(nearest) > np.abs(a))


def _to_half(a: Array, mode: Array) -> Array:
    codes = formats.encode(a, _HALF, _saturates(mode))
    if (truncates := mode >> 2 & 3 == 3).any():
        codes = np.where(truncates, _half_toward_zero(a), codes)
    return codes.view(_HALF)


def _paired(convert: Function, bits: int = 16) -> Function:
    def both(a: Array, b: Array, *rest: Array) -> Array:
        low, high = (convert(x, *rest).astype(np.uint32) & (1 << bits) - 1 for x in (a, b))
        return low | high << bits

    return both


def _normalized(dtype: type[np.integer], a: Array) -> Array:
    return to_integer(dtype, np.rint(np.clip(a.astype(np.float64), -1, 1) * np.iinfo(dtype).max))


def _insert_byte(a: Array, n: Array, old: Array) -> Array:
    shift = 8 * (n & 3)
    return old & ~(0xFF << shift) | to_integer(np.uint8, np.rint(a)) << shift


def _byte(n: int, a: Array) -> Array:
    return a >> 8 * n & 0xFF


def _from_eight(name: str, paired: bool, d: Decoder) -> Execute:
    table = formats.values_of(formats.dtype_of(name, d.arch)).astype(np.float32).view(np.uint32)
    if paired:
        wide = table.astype(np.uint64)
        return Alu("u64 = u32", lambda a: wide[a & 0xFF] | wide[a >> 8 & 0xFF] << 32)(d)
    if "op_sel" in d.modifiers:
        raise d.unsupported("op_sel")
    return Alu("f32 = u32", lambda a: table[a & 0xFF].view(np.float32))(d)


def _to_eight(name: str, d: Decoder) -> Execute:
    dtype = formats.dtype_of(name, d.arch)
    convert = _paired(lambda a, mode: formats.encode(a, dtype, _saturates(mode)), bits=8)
    return Alu("u32 = f32 f32 u32@mode", convert, field=HALVES[d.flag("op_sel", 2)])(d)


def _to_bfloat(d: Decoder) -> Execute:
    dtype = formats.dtype_of("bf16", d.arch)
    return Alu("u32 = f32 f32", _paired(lambda a: formats.encode(a, dtype)))(d)


def _elements(d: Decoder, operand: str, name: str, field: BitField | None) -> Reader:
    """An operand's values, as (waves, lanes, elements)."""
    dtype, width, found = formats.dtype_of(name, d.arch), formats.width_of(name), register(operand)
    if found and found.size > 1:
        rows = d.rows(operand)
        return lambda c: formats.decode(formats.unpack(c.v[rows, c.sel], width), dtype)
    read = d.source(operand, "u32", field)
    count = (field.bits if field else 32) // width
    return lambda c: formats.decode(
        formats.unpack(c.spread(read(c))[None], width)[..., :count], dtype
    )


def _scaled(target: str, origin: str, count: int, d: Decoder) -> Execute:
    """`v_cvt_scalef32_*`: widening multiplies by the scale's power of two, narrowing divides."""
    result, *operands, scale = d.operands
    dtype, width = formats.dtype_of(target, d.arch), formats.width_of(target)
    narrows = width < formats.width_of(origin)
    taken, given = count * formats.width_of(origin), count * width
    source_field = result_field = None
    if taken < 32:
        part = d.flag("op_sel", 0) + 2 * d.flag("op_sel", 1) * (taken == 8)
        source_field = BitField(part * taken, taken)
    if given == 16:
        result_field = HALVES[d.flag("op_sel", len(operands) + 1)]
    elif given == 8:
        result_field = BitField(8 * (d.flag("op_sel", 2) + 2 * d.flag("op_sel", 3)), 8)
    reads = [_elements(d, operand, origin, source_field) for operand in operands]
    read_scale, read_mode = d.source(scale, "u32"), d.bits("mode")
    rows, write = d.rows(result, write=True), d.dest(result, "u32", result_field)

    def run(c: Cohort) -> None:
        values = np.stack([read(c) for read in reads], axis=-1).reshape(c.size, -1, count)
        factor = formats.power_of_two(read_scale(c) >> 23 & 0xFF)[..., None]
        values = values / factor if narrows else values * factor
        words = formats.pack(
            formats.encode(values, dtype, _saturates(read_mode(c))[..., None]), width
        )
        if result_field:
            write(c, words[0])
        else:
            put(c, rows, words)

    return run


TABLE: Table = {
    "v_cvt_f16_f32": Alu("f16 = f32 u32@mode", _to_half),
    "v_cvt_f32_bf16": Alu("f32 = u32", lambda a: (a << 16).view(np.float32)),
    "v_cvt_pk_f16_f32": Alu(
        "u32 = f32 f32 u32@mode", _paired(lambda *x: _to_half(*x).view(np.uint16))
    ),
    "v_cvt_pkrtz_f16_f32": Alu("u32 = f32 f32", _paired(_half_toward_zero)),
    "v_cvt_pk_bf16_f32": _to_bfloat,
    "v_cvt_rpi_i32_f32": Alu("i32 = f32", lambda a: to_integer(np.int32, np.floor(a + 0.5))),
    "v_cvt_flr_i32_f32": Alu("i32 = f32", lambda a: to_integer(np.int32, np.floor(a))),
    "v_cvt_off_f32_i4": Alu("f32 = u32", lambda a: sign_extend(a, 4) / 16),
    "v_cvt_pk_u8_f32": Alu("u32 = f32 u32 u32", _insert_byte),
    "v_cvt_pk_u16_u32": Alu("u32 = u32 u32", _paired(partial(to_integer, np.uint16))),
    "v_cvt_pk_i16_i32": Alu("u32 = i32 i32", _paired(partial(to_integer, np.int16))),
    **{f"v_cvt_f32_ubyte{n}": Alu("f32 = u32", partial(_byte, n)) for n in range(4)},
}
for _target, _origin in (("f32", "f16"), ("f32", "f64"), ("f64", "f32")):
    TABLE[f"v_cvt_{_target}_{_origin}"] = Alu(f"{_target} = {_origin}", lambda a: a)
for _float, _bits in (("f16", 16), ("f32", 32), ("f64", 32)):
    for _int in (f"i{_bits}", f"u{_bits}"):
        TABLE[f"v_cvt_{_float}_{_int}"] = Alu(f"{_float} = {_int}", lambda a: a)
        TABLE[f"v_cvt_{_int}_{_float}"] = Alu(
            f"{_int} = {_float}", partial(to_integer, DTYPES[_int].type)
        )
for _int in ("i16", "u16"):
    _convert = partial(_normalized, DTYPES[_int].type)
    TABLE[f"v_cvt_norm_{_int}_f16"] = Alu(f"{_int} = f16", _convert)
    for _float in ("f16", "f32"):
        TABLE[f"v_cvt_pknorm_{_int}_{_float}"] = Alu(f"u32 = {_float} {_float}", _paired(_convert))
for _small in ("fp8", "bf8"):
    TABLE[f"v_cvt_f32_{_small}"] = partial(_from_eight, _small, False)
    TABLE[f"v_cvt_pk_f32_{_small}"] = partial(_from_eight, _small, True)
    TABLE[f"v_cvt_pk_{_small}_f32"] = partial(_to_eight, _small)
    for _wide in ("f32", "f16"):
        TABLE[f"v_cvt_scalef32_{_wide}_{_small}"] = partial(_scaled, _wide, _small, 1)
for _prefix, _count, _names in (("pk", 2, _SMALL), ("pk32", 32, ("fp6", "bf6"))):
    for _small in _names:
        for _wide in _WIDE:
            TABLE[f"v_cvt_scalef32_{_prefix}_{_wide}_{_small}"] = partial(
                _scaled, _wide, _small, _count
            )
            TABLE[f"v_cvt_scalef32_{_prefix}_{_small}_{_wide}"] = partial(
                _scaled, _small, _wide, _count
            )
for _small in ("fp6", "bf6"):
    TABLE[f"v_cvt_scalef32_2xpk16_{_small}_f32"] = partial(_scaled, _small, "f32", 32)
