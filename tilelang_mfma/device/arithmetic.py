"""Makes a lowered kernel's conversions and narrow arithmetic right on every chip, and cheap.

Work on bfloat16 and float8 values becomes float32 work between our own conversions:

    a * b + c    ->    narrow(round(widen(a) * widen(b)) + widen(c))

Each operation still rounds once, as torch's does. `packing` then groups neighbouring elements.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import Arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import FLOAT8_FORMATS, Format, format_of
from tilelang_mfma.device.helpers import FAST_MATHS, Helper, called, define
from tilelang_mfma.device.integers import element, is_integer, values
from tilelang_mfma.device.packing import UNPACK_FLOAT8, pack_stores

_WIDEN_BF16 = define("num::widen_bf16", "float16", pure=True, lanes=1)
_NARROW_BF16 = define("num::narrow_bf16", "float16", pure=True, lanes=2)
_ROUND_BF16 = define("num::round_bf16", "float16", pure=True, lanes=2)
_EXACT_BF16 = define("num::exact_bf16", "float16", pure=True, lanes=2)
_WIDEN_FLOAT8 = define("num::widen_float8", "float8", pure=True, lanes=4)
_NARROW_FLOAT8 = define("num::narrow_float8", "float8", pure=True, lanes=4)
_CHOOSE = define("num::choose", "lanes", pure=True, lanes=1)
_SAME = define("num::same", "lanes", pure=True)
RECIPROCAL = define("num::reciprocal", "lanes", pure=True)
FAST = {
    f"tirx.{name}": define(f"num::fast_{name}", "fast", pure=True, lanes=1)
    for name in ("exp", "exp2", "log2")
}
"""The functions that the chip has an instruction for, by operator."""
_FAST_FLAGS = ("-ffast-math", "--use_fast_math", "-Ofast")

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_NODES = (*_ARITHMETIC, *_COMPARISONS, tirx.Cast, tirx.Call, tirx.Broadcast, tirx.Select)
_KINDS = ["FloatImm", *(node.__name__ for node in _NODES)]
_FUNCTIONS = {
    *FAST,
    *FAST_MATHS,
    *(f"tirx.{name}" for name in ("exp10", "log", "log10", "log1p", "pow", "sqrt", "rsqrt")),
    *(f"tirx.{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "atan", "erf")),
    *(f"tirx.{name}" for name in ("floor", "ceil", "trunc", "round", "nearbyint", "fabs", "fmod")),
    *(f"tirx.{name}" for name in ("asin", "acos", "asinh", "acosh", "atanh", "atan2", "hypot")),
    *(f"tirx.{name}" for name in ("copysign", "sigmoid", "ldexp")),
    *(f"tl.warp_reduce_{name}" for name in ("sum", "max", "min")),
}
"""On narrower types they go through float32. ROCm's headers have few of them for float16."""
_SHUFFLES = {f"tl.shfl{way}_sync" for way in ("", "_xor", "_up", "_down")}
_POWER = define("num::power", "maths", pure=True)
_SUPPLIED = {
    "tl.pow_of_int": _POWER,
    "tl.fma": define("num::fused", "maths", pure=True),
    "tl.fmul": define("num::unfused_mul", "maths", pure=True),
}
_NEXT_AFTER = define("num::next_after", "maths", pure=True)


def asks_for_fast_math(settings: Mapping[str, Any]) -> bool:
    """Tells whether the C++ compiler gets a fast-math flag."""
    return any(flag in str(settings.get("tl.device_compile_flags")) for flag in _FAST_FLAGS)


def use_our_arithmetic(function: tirx.PrimFunc, arch: Arch, fast: Collection[str]) -> tirx.PrimFunc:
    """Rewrites a lowered device function. `fast` lists those of `FAST` that it may use."""
    narrow = ("bfloat16", "float8_e4m3", *(f.dtypes[0] for f in FLOAT8_FORMATS))
    widening = _Widening(arch, {dtype: format_of("", dtype, arch) for dtype in narrow}, fast)
    widened = ir.rewrite(function, widening.visit, *_KINDS)
    return ir.rewrite(pack_stores(widened), _in_words, "Broadcast")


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
        if not (is_narrow or is_half or element(call) == "float32"):
            return _supplied(call, call.args) if op in _SUPPLIED else None
        if op not in _FUNCTIONS and op not in _SUPPLIED:
            return None
        arguments = [x if is_integer(x) else self._widen(x) for x in call.args]
        if op in _SUPPLIED:
            wide = _supplied(call, arguments)
        elif op in self.fast or (is_half and op in FAST):  # No float16 is a float32 denormal.
            wide = FAST[op].value(_float32(call), *arguments)
        else:
            wide = tirx.Call(_float32(call), call.op, arguments, call.annotations)
        return self._narrow(wide, call) if is_narrow else wide.astype(call.dtype)

    def _widen(self, expr: tirx.PrimExpr) -> tirx.PrimExpr:
        if isinstance(expr, tirx.Broadcast):
            return tirx.Broadcast(self._widen(expr.value), expr.lanes)
        if (format := self.formats.get(element(expr))) is None:
            return expr if element(expr) == "float32" else tirx.Cast(_float32(expr), expr)
        if format.minifloat:
            helper = UNPACK_FLOAT8 if format.native_on(self.arch) else _WIDEN_FLOAT8
            return helper[self._class_of(format)].value(_float32(expr), expr)
        if _EXACT_BF16.is_called_by(expr):
            return expr.args[1]
        if (made_by := called(expr)) and _NARROW_BF16.is_called_by(expr):
            return _ROUND_BF16[made_by.parameters].value(_float32(expr), expr.args[1])
        return _WIDEN_BF16.value(_float32(expr), expr)

    def _narrow(
        self, wide: tirx.PrimExpr, like: tirx.PrimExpr, known: str = "nothing"
    ) -> tirx.Call:
        if (format := self.formats[element(like)]).minifloat:
            return _NARROW_FLOAT8[self._class_of(format)].value(like.dtype, wide)
        helper = _EXACT_BF16 if values(wide) else _NARROW_BF16[Helper(f"num::{known}")]
        return helper.value(like.dtype, wide)

    def _class_of(self, format: Format) -> Helper:
        fields = format.minifloat
        assert fields is not None
        byte, specials = f"fp8_e{fields.exponent}_t", Helper(f"num::{fields.specials}")
        native = format.native_on(self.arch)
        return Helper("num::Float8")[byte, fields.mantissa, fields.bias, specials, native]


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
    if helper is _POWER:
        helper, arguments = _POWER[int(arguments[1])], arguments[:1]
    if lanes == 1:
        return helper.value(dtype, *arguments)
    by_lane = ([tirx.Shuffle([x], [lane]) for x in arguments] for lane in range(lanes))
    return tirx.Shuffle([helper.value(x[0].dtype, *x) for x in by_lane], list(range(lanes)))


def _without_a_branch(select: tirx.Select) -> tirx.PrimExpr | None:
    """Calls `choose` for a select. TileLang's `?:` branches around all but the cheapest arms."""
    arms = (select.true_value, select.false_value)
    loads = (load for arm in arms for load in ir.nodes(arm, tirx.BufferLoad))
    if str(select.dtype) not in ("float16", "float32") or any(
        ir.in_memory(x.buffer) for x in loads
    ):
        return None
    return _CHOOSE.value(select.dtype, select.condition.astype("int32"), *arms)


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
