"""Keeps every bit of a floating-point constant.

TVM holds each as a double, whatever its type, and converts one without rounding it. TileLang then
prints seven digits.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from tilelang_mfma.device import ir

_EIGHT_BITS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_NUMPY = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    **{name: getattr(ml_dtypes, name) for name in ("bfloat16", *_EIGHT_BITS, "float4_e2m1fn")},
}
_PRINTED_TYPES = {"float64": "uint64", "float32": "uint32"}


def constant(value: float, dtype: Any) -> tirx.FloatImm | None:
    """The number rounded to this float type, through float32 as a cast in a kernel does.

    None for any other type, and beyond the range of 8 bits or fewer, where a cast decides.
    """
    if (kind := _NUMPY.get(str(dtype))) is None:
        return None
    limits = ml_dtypes.finfo(kind)
    if limits.bits <= 8 and not abs(value) <= float(limits.max):
        return None
    with np.errstate(over="ignore"):
        rounded = value if kind is np.float64 else float(np.float32(value).astype(kind))
    return tirx.FloatImm(dtype, rounded)


def with_rounded_constants(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rounds the narrow constants and the casts of constants, before a simplifier folds them.

    A float32 constant stays as it is: it may be a Python literal that is yet to meet a float64.
    """
    named: dict[tirx.Var, tirx.PrimExpr] = {}

    def fold(node: Any) -> Any:
        if isinstance(node, tirx.FloatImm):
            return constant(node.value, node.dtype) if node.dtype.bits < 32 else None
        operand = named.get(node.value, node.value)
        if not isinstance(operand, tirx.FloatImm | tirx.IntImm):
            return None
        if isinstance(node, tirx.Bind):
            named[node.var] = operand
            return None
        return constant(float(operand.value), node.dtype)

    return function.with_body(ir.rewrite(function.body, fold, "FloatImm", "Cast", "Bind"))


def with_printable_constants(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Writes each constant that seven digits would change as its bits. Only printing may follow."""

    def exact(number: tirx.FloatImm) -> tirx.PrimExpr | None:
        dtype, value = str(number.dtype), number.value
        if dtype not in _PRINTED_TYPES:  # Seven digits tell the narrower types' numbers apart.
            return constant(value, dtype)
        kind = _NUMPY[dtype]
        wanted, printed = kind(value), kind(f"{value:e}")
        if wanted.tobytes() == printed.tobytes():
            return None
        bits = tirx.const(int(wanted.view(_PRINTED_TYPES[dtype])), _PRINTED_TYPES[dtype])
        return tirx.reinterpret(dtype, bits)

    return function.with_body(ir.rewrite(function.body, exact, "FloatImm"))
