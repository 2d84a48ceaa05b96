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
from tilelang_mfma.device.formats import BF16, F16, F32, F64, FLOAT4, FLOAT8_FORMATS

_FLOATS = (*(f.dtypes[0] for f in (F64, F32, F16, BF16, *FLOAT8_FORMATS)), FLOAT4)
_NUMPY = {name: np.dtype(name).type for name in _FLOATS}


def constant(value: Any, dtype: Any) -> tirx.PrimExpr | None:
    """Rounds a number to this float type, through float32 as a cast in a kernel does.

    It gives None for other values or types, and where a float8 or float4 would overflow.
    """
    value = value.value if isinstance(value, tirx.FloatImm | tirx.IntImm) else value
    if (kind := _NUMPY.get(str(dtype))) is None or not isinstance(value, int | float):
        return None
    limits = ml_dtypes.finfo(kind)
    if limits.bits <= 8 and not abs(value) <= float(limits.max):
        return None
    with np.errstate(over="ignore"):
        rounded = np.float64(value) if kind is np.float64 else np.float32(value).astype(kind)
    # TVM takes -0 for +0 when it compares expressions, and the fnuz types for unsigned.
    if limits.bits >= 8 and np.signbit(rounded) and (rounded == 0 or str(dtype).endswith("fnuz")):
        return _from_bits(rounded, dtype)
    return tirx.FloatImm(dtype, float(rounded))


def converted(value: Any, dtype: Any) -> tirx.PrimExpr:
    """Casts a value or a Python number to this type. A constant is rounded at once."""
    rounded = constant(value, dtype)
    return tirx.convert(value).astype(dtype) if rounded is None else rounded


def _from_bits(number: np.generic, dtype: Any) -> tirx.PrimExpr:
    unsigned = f"uint{8 * number.itemsize}"
    return tirx.reinterpret(dtype, tirx.const(int(number.view(unsigned)), unsigned))


def with_rounded_constants(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rounds the narrow constants and the casts of constants, before a simplifier folds them.

    A float32 constant stays as it is: it may be a Python literal that is yet to meet a float64.
    """
    named: dict[tirx.Var, tirx.PrimExpr] = {}

    def fold(node: Any) -> Any:
        if isinstance(node, tirx.FloatImm):
            return constant(node, node.dtype) if node.dtype.bits < 32 or not node.value else None
        operand = named.get(node.value, node.value)
        if not isinstance(operand, tirx.FloatImm | tirx.IntImm):
            return None
        if isinstance(node, tirx.Bind):
            named[node.var] = operand
            return None
        return constant(operand, node.dtype)

    return ir.rewrite(function, fold, "FloatImm", "Cast", "Bind")


def with_printable_constants(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Writes each constant that seven digits would change as its bits. Only printing may follow."""

    def exact(number: tirx.FloatImm) -> tirx.PrimExpr | None:
        dtype, value = str(number.dtype), number.value
        if number.dtype.bits < 32:  # Seven digits tell the narrower types' numbers apart.
            return constant(value, dtype) if value else None
        kind = _NUMPY.get(dtype, np.float32)
        wanted, printed = kind(value), kind(f"{value:e}")
        return None if wanted.tobytes() == printed.tobytes() else _from_bits(wanted, dtype)

    return ir.rewrite(function, exact, "FloatImm")
