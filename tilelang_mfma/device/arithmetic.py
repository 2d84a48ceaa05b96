"""Makes a lowered kernel's conversions and narrow arithmetic right on every chip, and cheap.

Work on bfloat16 and float8 values becomes float32 work between our own conversions:

    a * b + c    ->    narrow(round(widen(a) * widen(b)) + widen(c))

Each operation still rounds once, as torch's does. `packing` then groups neighbouring elements.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ml_dtypes import bfloat16
from tvm import tirx

from tilelang_mfma.arch import Arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import FLOAT8_FORMATS, Format, format_of
from tilelang_mfma.device.functions import (
    COSTLY,
    DIVISION,
    FAST_IN_FLOAT16,
    FAST_RCP,
    POWER,
    float32_function,
)
from tilelang_mfma.device.helpers import FAST_MATHS, Helper, called, define
from tilelang_mfma.device.integers import element, is_integer, values
from tilelang_mfma.device.packing import UNPACK_FLOAT8, pack_stores

_WIDEN_BF16 = define("num::widen_bf16", "float16", pure=True, lanes=1)
_NARROW_BF16 = define("num::narrow_bf16", "float16", pure=True, lanes=2)
_ROUND_BF16 = define("num::round_bf16", "float16", pure=True, lanes=2)
_EXACT_BF16 = define("num::exact_bf16", "float16", pure=True, lanes=2)
_WIDEN_FLOAT8 = define("num::widen_float8", "float8", pure=True, lanes=4)
_NARROW_FLOAT8 = define("num::narrow_float8", "float8", pure=True, lanes=4)
_EXACT_FLOAT8 = define("num::exact_float8", "float8", pure=True, lanes=4)
_EXTREMES = {
    kind: define(f"num::{kind.__name__.lower()}_f16", "float16", pure=True, lanes=2)
    for kind in (tirx.Min, tirx.Max)
}
"""TileLang's own compare and select, which takes longer and lets a NaN through."""
_CHOOSE = define("num::choose", "lanes", pure=True, lanes=1)
_EITHER = define("num::either", "lanes", pure=True)
_OPAQUE = define("num::opaque", "lanes", pure=True)
_SAME = define("num::same", "lanes", pure=True)
_REPRESENTABLE = define("num::representable", "lanes", pure=True)

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_NODES = (*_ARITHMETIC, *_COMPARISONS, tirx.Cast, tirx.Call, tirx.Broadcast, tirx.Select)
_KINDS = ["FloatImm", *(node.__name__ for node in _NODES)]
_WHOLE = {f"tirx.{name}" for name in ("floor", "ceil", "trunc", "round", "nearbyint")}
_FUNCTIONS = {
    *COSTLY,
    *FAST_MATHS,
    *_WHOLE,
    *(f"tirx.{name}" for name in ("exp2", "log2", "fabs", "copysign", "ldexp")),
    *(f"tl.warp_reduce_{name}" for name in ("sum", "max", "min")),
}
"""On narrower types they go through float32. ROCm's headers have few of them for float16."""
_SHUFFLES = {f"tl.shfl{way}_sync" for way in ("", "_xor", "_up", "_down")}
_SUPPLIED = {
    "tl.pow_of_int": POWER,
    "tl.fma": define("num::fused", "maths", pure=True),
    "tl.fmul": define("num::unfused_mul", "maths", pure=True),
}
_NEXT_AFTER = define("num::next_after", "maths", pure=True)


def cast_exactly(value: tirx.PrimExpr, dtype: str) -> tirx.PrimExpr:
    """Casts a value that `dtype` is known to hold, so that nothing is spent on rounding it."""
    if (str(value.dtype), dtype) == ("float32", "bfloat16"):
        value = _REPRESENTABLE.value("float32", value)
    return value.astype(dtype)


def use_our_arithmetic(function: tirx.PrimFunc, arch: Arch, fast: Collection[str]) -> tirx.PrimFunc:
    """Rewrites a lowered device function. `fast` lists the operators to do as in fast maths."""
    narrow = ("bfloat16", "float8_e4m3", *(f.dtypes[0] for f in FLOAT8_FORMATS))
    widening = _Widening(arch, {dtype: format_of("", dtype, arch) for dtype in narrow}, fast)
    widened = ir.rewrite(function, widening.visit, *_KINDS)
    packed = ir.rewrite(pack_stores(widened), _in_words, "Broadcast")
    return ir.rewrite(packed, _with_loads_apart, "Call")


@dataclass(frozen=True)
class _Widening:
    """Rewrites one node whose operands have been rewritten."""

    arch: Arch
    formats: Mapping[str, Format]
    """The storage-only dtypes, whose arithmetic is done in float32."""
    fast: Collection[str]

    def visit(self, expr: tirx.PrimExpr) -> tirx.PrimExpr | None:
        is_narrow = element(expr) in self.formats
        if isinstance(expr, tirx.Cast):
            return self._cast(expr)
        if isinstance(expr, tirx.Call):
            return self._call(expr, is_narrow)
        if isinstance(expr, tirx.Select):
            return _without_a_branch(expr)
        if isinstance(expr, _COMPARISONS) and element(expr.a) in self.formats:
            return type(expr)(self._widen(expr.a), self._widen(expr.b))
        if isinstance(expr, tirx.Div) and DIVISION in self.fast and self._fits_float32(expr):
            product = self._widen(expr.a) * FAST_RCP.value(_float32(expr), self._widen(expr.b))
            return self._narrow(product, expr) if is_narrow else product.astype(expr.dtype)
        if type(expr) in _EXTREMES and element(expr) == "float16":
            return _EXTREMES[type(expr)].value(expr.dtype, expr.a, expr.b)
        if not is_narrow:
            return None
        if isinstance(expr, tirx.FloatImm):
            return self._narrow(tirx.FloatImm("float32", expr.value), expr)
        if isinstance(expr, tirx.Broadcast):  # TileLang can print this for few float8 vectors.
            return _SAME.value(expr.dtype, expr.value) if expr.dtype.bits == 8 else None
        result = type(expr)(self._widen(expr.a), self._widen(expr.b))
        return self._narrow(result, expr, "short_nans")

    def _cast(self, cast: tirx.Cast) -> tirx.PrimExpr | None:
        source, target = element(cast.value), element(cast)
        if not {source, target} & self.formats.keys():
            return None
        if {source, target} == {"bfloat16", "float4_e2m1fn"}:  # TileLang does these in pairs.
            return None
        wide = self._widen(cast.value)
        if target in self.formats:
            return self._narrow(wide, cast, "short_nans" if "int" in source else "nothing")
        return wide if target == "float32" else tirx.Cast(cast.dtype, wide)

    def _call(self, call: tirx.Call, is_narrow: bool) -> tirx.PrimExpr | None:
        op = ir.op_name(call)
        if op == "tirx.reinterpret":
            return _at_declared_width(call)
        if op == "tl.infinity" and is_narrow:
            return self._narrow(tirx.FloatImm("float32", float("inf")), call)
        is_half = element(call) == "float16"
        if op in _SHUFFLES and str(call.dtype) == "float16":
            return _shuffled_as_bits(call)
        if op == "tirx.nextafter" and str(call.dtype) in ("float32", "float64"):
            return _NEXT_AFTER.value(call.dtype, *call.args)
        if not self._fits_float32(call):
            return _supplied(call, call.args) if op in _SUPPLIED else None
        if op not in _FUNCTIONS and op not in _SUPPLIED:
            return None
        arguments = [x if is_integer(x) else self._widen(x) for x in call.args]
        fast = {*self.fast, *FAST_IN_FLOAT16} if is_half else self.fast
        if op in _SUPPLIED:
            wide = _supplied(call, arguments)
        elif (ours := float32_function(op, arguments, fast)) is not None:
            wide = ours
        else:
            wide = tirx.Call(_float32(call), call.op, arguments, call.annotations)
        return self._narrow(wide, call) if is_narrow else wide.astype(call.dtype)

    def _fits_float32(self, expr: tirx.PrimExpr) -> bool:
        return element(expr) in ("float32", "float16", *self.formats)

    def _widen(self, expr: tirx.PrimExpr) -> tirx.PrimExpr:
        if isinstance(expr, tirx.Broadcast):
            return tirx.Broadcast(self._widen(expr.value), expr.lanes)
        if (format := self.formats.get(element(expr))) is None:
            return expr if element(expr) == "float32" else tirx.Cast(_float32(expr), expr)
        if _EXACT_BF16.is_called_by(expr) or _EXACT_FLOAT8.is_called_by(expr):
            return expr.args[1]
        if format.minifloat:
            helper = UNPACK_FLOAT8 if format.native_on(self.arch) else _WIDEN_FLOAT8
            return helper[self._class_of(format)].value(_float32(expr), expr)
        if (made_by := called(expr)) and _NARROW_BF16.is_called_by(expr):
            return _ROUND_BF16[made_by.parameters].value(_float32(expr), expr.args[1])
        return _WIDEN_BF16.value(_float32(expr), expr)

    def _narrow(
        self, wide: tirx.PrimExpr, like: tirx.PrimExpr, known: str = "nothing"
    ) -> tirx.PrimExpr:
        if _is_widened(wide) and wide.args[1].dtype == like.dtype:
            return wide.args[1]
        is_exact = _holds(element(like), wide)
        if (format := self.formats[element(like)]).minifloat:
            helper = (_EXACT_FLOAT8 if is_exact else _NARROW_FLOAT8)[self._class_of(format)]
        else:
            helper = _EXACT_BF16 if is_exact else _NARROW_BF16[Helper(f"num::{known}")]
        return helper.value(like.dtype, wide)

    def _class_of(self, format: Format) -> Helper:
        fields = format.minifloat
        assert fields is not None
        byte, specials = f"fp8_e{fields.exponent}_t", Helper(f"num::{fields.specials}")
        native = format.native_on(self.arch)
        return Helper("num::Float8")[byte, fields.mantissa, fields.bias, specials, native]


def _is_widened(wide: tirx.PrimExpr) -> bool:
    return any(h.is_called_by(wide) for h in (_WIDEN_BF16, _WIDEN_FLOAT8, UNPACK_FLOAT8))


def _holds(dtype: str, wide: tirx.PrimExpr) -> bool:
    """Tells whether bfloat16, or a float8, is sure to hold this float32."""
    op, is_bf16 = ir.op_name(wide), dtype == "bfloat16"
    if _is_widened(wide):
        return is_bf16 or element(wide.args[1]) == dtype
    if isinstance(wide, tirx.Broadcast):
        parts = [wide.value]
    elif isinstance(wide, tirx.Min | tirx.Max):
        parts = [wide.a, wide.b]
    elif isinstance(wide, tirx.Select):
        parts = [wide.true_value, wide.false_value]
    elif op == ir.CHOICE or _CHOOSE.is_called_by(wide):
        parts = list(wide.args)[-2:]
    elif op == "tirx.fabs":
        parts = [wide.args[0]]
    elif not is_bf16:  # The rest can give a minus zero, which the fnuz types lack.
        return ir.is_zero(wide)
    elif op in (*_WHOLE, "tirx.copysign"):
        parts = [wide.args[0]]
    elif isinstance(wide, tirx.Mul) and values(wide.b) == range(-1, 0):  # This is a negation.
        parts = [wide.a]
    elif isinstance(wide, tirx.FloatImm):
        return float(bfloat16(wide.value)) == wide.value
    else:
        return bool(values(wide)) or any(
            h.is_called_by(wide) for h in (_ROUND_BF16, _REPRESENTABLE)
        )
    return all(_holds(dtype, part) for part in parts)


def _in_words(broadcast: tirx.Broadcast) -> tirx.PrimExpr | None:
    """Broadcasts bytes as words. TileLang stores them so, but prints a constructor of bytes."""
    words, rest = divmod(broadcast.dtype.lanes, 4)
    if element(broadcast) not in ("int8", "uint8") or rest:
        return None
    word = (broadcast.value.astype("uint32") & 0xFF) * 0x01010101
    return tirx.reinterpret(broadcast.dtype, tirx.Broadcast(word, words) if words > 1 else word)


def _shuffled_as_bits(shuffle: tirx.Call) -> tirx.PrimExpr:
    """Shuffles a float16 as an integer, since ROCm has no shuffle for it."""
    mask, value, *rest = shuffle.args
    bits = tirx.reinterpret("uint16", value).astype("int32")
    moved = tirx.Call("int32", shuffle.op, [mask, bits, *rest])
    return tirx.reinterpret("float16", moved.astype("uint16"))


def _supplied(call: tirx.Call, arguments: Sequence[tirx.PrimExpr]) -> tirx.PrimExpr:
    helper, dtype, lanes = _SUPPLIED[ir.op_name(call)], arguments[0].dtype, call.dtype.lanes
    if helper is POWER:
        helper, arguments = POWER[int(arguments[1])], arguments[:1]
    if lanes == 1:
        return helper.value(dtype, *arguments)
    by_lane = ([tirx.Shuffle([x], [lane]) for x in arguments] for lane in range(lanes))
    return tirx.Shuffle([helper.value(x[0].dtype, *x) for x in by_lane], list(range(lanes)))


def _without_a_branch(select: tirx.Select) -> tirx.PrimExpr | None:
    """Calls a function for a select, which takes both values.

    TileLang's `?:` branches around all but the cheapest arms. Between two elements of a thread's
    array it picks an address, which sends the array to scratch memory.
    """
    arms = (select.true_value, select.false_value)
    if any(ir.in_memory(load.buffer) for arm in arms for load in ir.nodes(arm, tirx.BufferLoad)):
        return None
    if str(select.dtype) in ("float16", "float32"):
        return _CHOOSE.value(select.dtype, select.condition.astype("int32"), *arms)
    test = select.condition
    test = test.value if isinstance(test, tirx.Broadcast) else test
    stored = (isinstance(arm, tirx.BufferLoad) or _EITHER.is_called_by(arm) for arm in arms)
    return (
        _EITHER.value(select.dtype, test, *arms) if test.dtype.lanes == 1 and all(stored) else None
    )


def _with_loads_apart(call: tirx.Call) -> tirx.Call | None:
    """Keeps LLVM from making one load of a choice between two, unless both are of registers.

    That would send an array to scratch memory, or make a flat load of one from LDS.
    """
    if ir.op_name(call) != ir.CHOICE:
        return None
    test, *arms = call.args
    first, second = map(_chosen_loads, arms)
    if not (first and second and any(ir.in_memory(load.buffer) for load in (*first, *second))):
        return None
    side = int(any(ir.in_memory(load.buffer) for load in first))
    arms[side] = _OPAQUE.value(call.dtype, arms[side])
    return tirx.Call(call.dtype, call.op, [test, *arms])


def _chosen_loads(value: tirx.PrimExpr) -> list[tirx.BufferLoad]:
    if ir.op_name(value) == ir.CHOICE:
        return [load for arm in list(value.args)[1:] for load in _chosen_loads(arm)]
    return [value] if isinstance(value, tirx.BufferLoad) else []


def _at_declared_width(reinterpret: tirx.Call) -> tirx.Call | None:
    """Casts an 8- or 16-bit operand back to its type, since C++ promotes it to int."""
    value = reinterpret.args[0]
    is_promoted = is_integer(value) and value.dtype.lanes == 1 and value.dtype.bits in (8, 16)
    if not is_promoted or isinstance(value, tirx.BufferLoad | tirx.Var | tirx.Cast):
        return None
    narrowed = tirx.Cast(value.dtype, tirx.Cast("int32", value))
    return tirx.Call(reinterpret.dtype, reinterpret.op, [narrowed])


def _float32(like: tirx.PrimExpr) -> str:
    lanes = like.dtype.lanes
    return f"float32x{lanes}" if lanes > 1 else "float32"
