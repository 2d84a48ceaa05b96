"""Keeps LLVM from dividing integers in float32, which it gets wrong at 23 and 24 bits.

It does so when it knows that both operands are small. So a zero is added to each divisor, which
for all LLVM knows may be large. TVM still sees that it is not negative, and keeps what it knows of
the divisor's sign.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import define
from tilelang_mfma.device.integers import is_integer

_OPAQUE_ZERO = define("num::opaque_zero", "maths", pure=True)
_LARGE = 1 << 30
"""Masks the opaque zero: the highest bit that leaves an int32 positive, far beyond any LDS size."""


def with_opaque_divisors(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Guards divisors, but not those under 32 bits (exact) or parameters (of unknown range)."""

    def change(division: Any) -> tirx.PrimExpr | None:
        divisor, lanes = division.b, division.b.dtype.lanes
        common = divisor.value if isinstance(divisor, tirx.Broadcast) else divisor
        if not is_integer(divisor) or divisor.dtype.bits < 32 or isinstance(common, tirx.IntImm):
            return None
        if any(map(common.same_as, function.params)):
            return None
        one = ir.lane_of(common, 0)
        zero = _OPAQUE_ZERO.value(one.dtype, one) & _LARGE
        opaque = divisor + (tirx.Broadcast(zero, lanes) if lanes > 1 else zero)
        return type(division)(division.a, opaque)

    return ir.rewrite(function, change, "Div", "Mod", "FloorDiv", "FloorMod")
