"""Picks the code for each float32 function and division: ours, the chip's, or the C library's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import frexp
from typing import Any

from tvm import DataType, tirx

from tilelang_mfma.device.helpers import Helper, define
from tilelang_mfma.device.integers import element

DIVISION = "division"
"""Stands for `/` among the operators' names."""
POWER = define("num::power", "maths", pure=True)
FAST_RCP = define("num::fast_rcp", "fast", pure=True, lanes=1)
_RECIPROCAL = define("num::reciprocal", "lanes", pure=True)
IEEE = {
    f"tl.ieee_{name}": define(f"num::ieee_{name}", "ieee", pure=True)
    for name in ("add", "sub", "mul", "fmaf", "fdiv", "frcp", "fsqrt", "frsqrt")
}
_FAST_FLAGS = ("-ffast-math", "--use_fast_math", "-Ofast")
_SMALL_POWERS = range(1, 17)


def _helpers(names: str, prefix: str, header: str, lanes: int) -> dict[str, Helper]:
    return {
        f"tirx.{name}": define(f"num::{prefix}{name}", header, pure=True, lanes=lanes)
        for name in names.split()
    }


_ACCURATE = {
    **_helpers("exp exp10 log log10 rsqrt sigmoid tanh erf", "", "functions", 2),
    **_helpers("log1p sinh cosh pow", "", "functions", 0),
}
_FAST = {
    **_helpers("exp exp2 exp10 log log2 log10 sqrt rsqrt sigmoid", "fast_", "fast", 1),
    **_helpers("log1p tanh erf", "fast_", "functions", 2),
    **_helpers("pow", "fast_", "functions", 0),
}
COSTLY = frozenset(
    {*_ACCURATE, "tirx.sqrt", "tirx.fmod", "tirx.hypot", "tirx.atan2"}
    | {f"tirx.{name}" for name in ("sin", "cos", "tan", "asin", "acos", "atan")}
    | {f"tirx.{name}" for name in ("asinh", "acosh", "atanh")}
)
"""The functions that take more than a few instructions."""
ALL_FAST = frozenset({*_FAST, DIVISION})
"""The operators that fast maths changes."""
FAST_IN_FLOAT16 = frozenset(f"tirx.{name}" for name in ("exp", "exp2", "log2", "rsqrt"))
"""Their fast forms lose nothing that float16 shows, as no float16 is a float32 denormal."""


def asks_for_fast_math(settings: Mapping[str, Any]) -> bool:
    """Tells whether TileLang's setting or a flag of the C++ compiler turns fast maths on."""
    flags = str(settings.get("tl.device_compile_flags"))
    return bool(settings.get("tl.enable_fast_math")) or any(f in flags for f in _FAST_FLAGS)


def float32_function(
    op: str, arguments: Sequence[tirx.PrimExpr], fast: Collection[str]
) -> tirx.PrimExpr | None:
    """Calls our code for an operator, or gives None where the C library's is as good."""
    x, last = arguments[0], arguments[-1]
    last = last.value if isinstance(last, tirx.Broadcast) else last
    if op == "tirx.pow" and isinstance(last, tirx.FloatImm) and last.value in _SMALL_POWERS:
        wide = x if op in fast else _as(x, "float64")
        return POWER[int(last.value)].value(wide.dtype, wide).astype(x.dtype)
    if op.startswith("tl.__"):
        helper = _FAST.get(op.replace("tl.__", "tirx."))
    else:
        helper = _FAST[op] if op in fast else _ACCURATE.get(op)
    return helper and helper.value(x.dtype, *arguments)


def fast_reciprocal(x: tirx.PrimExpr) -> tirx.PrimExpr:
    """Writes out `T.fast_rcp`. A float64 keeps its digits, and is divided."""
    if element(x) == "float64":
        return tirx.const(1, x.dtype) / x
    wide = _as(x, "float32")
    return FAST_RCP.value(wide.dtype, wide).astype(x.dtype)


def ieee_operation(op: str, *arguments: tirx.PrimExpr) -> tirx.PrimExpr | None:
    """Writes out one of `IEEE`, or gives None unless it rounds to nearest even."""
    if any(x.value != "rn" for x in arguments if isinstance(x, tirx.StringImm)):
        return None
    operands = [x for x in arguments if not isinstance(x, tirx.StringImm)]
    dtype = operands[0].dtype
    wide = [_as(x, f"float{max(dtype.bits, 32)}") for x in operands]
    return IEEE[op].value(wide[0].dtype, *wide).astype(dtype)


def _as(x: tirx.PrimExpr, lane: str) -> tirx.PrimExpr:
    return x.astype(DataType(lane).with_lanes(x.dtype.lanes))


def gains_from_an_inverse(division: tirx.Div) -> bool:
    """Tells whether `quotient` can do it, and the C++ compiler would not multiply anyway."""
    divisor = division.b
    is_power_of_two = isinstance(divisor, tirx.FloatImm) and abs(frexp(divisor.value)[0]) == 0.5
    return str(division.dtype) in ("float32", "bfloat16", "float16") and not is_power_of_two


def inverse(divisor: tirx.PrimExpr, fast: bool) -> tirx.PrimExpr:
    """Inverts a divisor for `quotient`: in float64, unless maths is fast."""
    helper, dtype = (FAST_RCP, "float32") if fast else (_RECIPROCAL, "float64")
    return helper.value(dtype, divisor.astype("float32"))


def quotient(dividend: tirx.PrimExpr, inverted: tirx.PrimExpr) -> tirx.PrimExpr:
    """Multiplies by an `inverse`.

    In float64 the product is so near the quotient that it rounds alike, and no float32 is too large
    or small for it.
    """
    product = dividend.astype("float32").astype(inverted.dtype) * inverted
    return product.astype("float32").astype(dividend.dtype)
