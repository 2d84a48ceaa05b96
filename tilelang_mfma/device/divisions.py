"""Keeps LLVM from dividing integers in float32, which it gets wrong at 23 and 24 bits.

It does so when it knows that both operands are small. So a zero is added to each divisor, which
for all LLVM knows may be large. TVM still sees that it is not negative, and keeps what it knows of
the divisor's sign.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import define
from tilelang_mfma.device.integers import is_integer

_OPAQUE_ZERO = define("num::opaque_zero", "maths", pure=True)
_LARGE = 1 << 30


def with_opaque_divisors(function: tirx.PrimFunc) -> tirx.PrimFunc:
    guard = partial(_guarded, function.params)
    return function.with_body(
        ir.rewrite(function.body, guard, "Div", "Mod", "FloorDiv", "FloorMod")
    )


def _guarded(parameters: Sequence[tirx.Var], division: Any) -> tirx.PrimExpr | None:
    """Types under 32 bits divide exactly in float32, and a parameter's range is not known."""
    divisor = division.b
    common = divisor.value if isinstance(divisor, tirx.Broadcast) else divisor
    if not is_integer(divisor) or divisor.dtype.bits < 32 or isinstance(common, tirx.IntImm):
        return None
    if any(common.same_as(parameter) for parameter in parameters):
        return None
    one = ir.lane_of(common, 0)
    zero = _OPAQUE_ZERO.value(one.dtype, one) & _LARGE
    lanes = divisor.dtype.lanes
    return type(division)(
        division.a, divisor + (tirx.Broadcast(zero, lanes) if lanes > 1 else zero)
    )
