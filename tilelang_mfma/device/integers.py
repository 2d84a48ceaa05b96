"""Recognises the small integers that quantised weights unpack to."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tilelang_mfma.device.ir import op_name

_EXACT = range(-256, 257)
_BYTES = (range(256), range(-128, 128))


@dataclass(frozen=True)
class Field:
    """Stands for the bit field `word >> shift & (1 << bits) - 1`."""

    word: tirx.PrimExpr
    shift: tirx.PrimExpr
    bits: int


def element(expr: tirx.PrimExpr) -> str:
    """Names the dtype of one lane."""
    return str(expr.dtype).partition("x")[0]


def is_integer(expr: tirx.PrimExpr) -> bool:
    return element(expr).startswith(("int", "uint"))


def values(expr: tirx.PrimExpr) -> range | None:
    """Bounds `expr`, if it is sure to be a whole number between -256 and 256.

    All of float16, bfloat16 and float32 hold those exactly. TVM's own bounds will not do: they
    assume that unsigned subtraction never wraps.
    """
    found = _unchecked_values(expr)
    if not is_integer(expr):
        is_wide_enough = element(expr) in ("float16", "bfloat16", "float32")
        return found if is_wide_enough and within(found, _EXACT) else None
    size = 1 << expr.dtype.bits
    held = range(size) if element(expr).startswith("u") else range(-size // 2, size // 2)
    if not within(found, held):
        # C++ computes in int, so arithmetic on bytes can leave their range.
        found = held if isinstance(expr, tirx.BufferLoad | tirx.Var | tirx.Cast) else None
    return found if within(found, _EXACT) else None


def _unchecked_values(expr: tirx.PrimExpr) -> range | None:
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return range(int(expr.value), int(expr.value) + 1) if expr.value % 1 == 0 else None
    if isinstance(expr, tirx.Cast | tirx.Broadcast):
        return values(expr.value)
    if isinstance(expr, tirx.Add | tirx.Sub) and (a := values(expr.a)) and (b := values(expr.b)):
        low, high = (b[0], b[-1]) if isinstance(expr, tirx.Add) else (-b[-1], -b[0])
        return range(a[0] + low, a[-1] + high + 1)
    if op_name(expr) == "tirx.shift_right" and (a := values(expr.args[0])):
        return range(min(a[0], 0), max(a[-1], 0) + 1)
    if op_name(expr) == "tirx.bitwise_and":
        masks = [mask[-1] for mask in map(values, expr.args) if mask and mask[0] >= 0]
        return range(min(masks) + 1) if masks else None
    return None


def within(inner: range | None, outer: range) -> bool:
    return inner is not None and outer[0] <= inner[0] and inner[-1] <= outer[-1]


def is_byte(expr: tirx.PrimExpr) -> bool:
    """Tells whether `expr` is an integer that a signed or an unsigned byte holds."""
    return is_integer(expr) and any(within(values(expr), byte) for byte in _BYTES)


def uncast(expr: tirx.PrimExpr) -> tirx.PrimExpr:
    """Strips the casts around `expr` that change nothing because its value is small."""
    while isinstance(expr, tirx.Cast) and (inner := values(expr.value)) and values(expr) == inner:
        expr = expr.value
    return expr


def as_field(expr: tirx.PrimExpr) -> Field | None:
    """Matches `expr` as a field of at most 4 bits in a word of at most 32."""
    if op_name(expr) != "tirx.bitwise_and" or expr.dtype.bits not in (8, 16, 32):
        return None
    for shifted, mask in (expr.args, reversed(expr.args)):
        for bits in range(1, 5):
            is_mask = values(mask) == range((1 << bits) - 1, 1 << bits)
            if is_mask and op_name(shifted) == "tirx.shift_right":
                return Field(shifted.args[0], shifted.args[1], bits)
    return None
