"""Makes a lowered kernel's conversions and narrow arithmetic right on every chip, and cheap.

Work on bfloat16 and float8 values becomes float32 work between our own conversions:

    a * b + c    ->    narrow(round(widen(a) * widen(b)) + widen(c))

Each operation still rounds once, as torch's does. `packing` then groups neighbouring elements.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from tvm import IRModule, tirx
from tvm.ir import CallingConv
from tvm.tirx.stmt_functor import ir_transform

from tilelang_mfma.arch import Arch
from tilelang_mfma.intrinsics.formats import OPERAND_FORMATS

from . import ir
from .headers import with_headers
from .integers import element, is_integer, values
from .packing import NAMESPACE, helper, lanewise, pack_stores

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
_CHOICES = (tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_NODES = (*_ARITHMETIC, *_CHOICES, *_COMPARISONS, tirx.Cast, tirx.Call, tirx.Broadcast, tirx.Select)
_KINDS = ["ir.FloatImm", *(f"tirx.{node.__name__}" for node in _NODES)]
_FAST = {f"tirx.{name}": f"{name.capitalize()}::of" for name in ("exp", "exp2", "log2")}
_FUNCTIONS = {
    *_FAST,
    *(f"tirx.{name}" for name in ("exp10", "log", "log10", "log1p", "pow", "sqrt", "rsqrt")),
    *(f"tirx.{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "atan", "erf")),
    *(f"tirx.{name}" for name in ("floor", "ceil", "trunc", "round", "nearbyint", "fabs", "fmod")),
}


def use_fast_arithmetic(mod: IRModule, arch: Arch) -> IRModule:
    """Rewrites the device functions of a module that has been through the whole ROCm pipeline."""
    result = mod.clone()
    for name, func in mod.functions.items():
        if func.attrs.get("calling_conv") == CallingConv.DEVICE_KERNEL_LAUNCH:
            result[name] = func.with_body(_rewrite(func.body, arch))
    return result


def _rewrite(body: tirx.Stmt, arch: Arch) -> tirx.Stmt:
    widening = _Widening(_formats(arch))
    body = ir_transform(body, None, widening.visit, _KINDS)
    packed = pack_stores(body)
    headers = widening.headers
    if not packed.same_as(body):
        headers |= {"float16", "integers"}
    if headers:
        headers.add("lanes")
    return with_headers(packed, sorted(headers, key=lambda name: (name != "lanes", name)))


@functools.cache
def _formats(arch: Arch) -> dict[str, str]:
    """The C++ class that converts each dtype that is not to be computed in."""
    formats = {"bfloat16": "Bf16"}
    for format in OPERAND_FORMATS:
        if format.bits == 8 and (fields := format.minifloat):
            layout = f"{fields.mantissa}, {fields.bias}, {NAMESPACE}{fields.specials}"
            native = str(format.native_on(arch)).lower()
            formats[format.dtypes[0]] = f"Float8<fp8_e{fields.exponent}_t, {layout}, {native}>"
    formats["float8_e4m3"] = formats["float8_e4m3fnuz" if arch.fp8 == "fnuz" else "float8_e4m3fn"]
    return formats


@dataclass
class _Widening:
    """Rewrites one node whose operands have been rewritten."""

    formats: dict[str, str]
    headers: set[str] = field(default_factory=set)

    def visit(self, expr: tirx.PrimExpr) -> tirx.PrimExpr | None:
        is_narrow = element(expr) in self.formats
        if isinstance(expr, tirx.Cast):
            return self._cast(expr)
        if isinstance(expr, tirx.Call):
            return self._call(expr, is_narrow)
        if isinstance(expr, tirx.Select):
            return self._select(expr)
        if isinstance(expr, _COMPARISONS) and element(expr.a) in self.formats:
            return type(expr)(self._widen(expr.a), self._widen(expr.b))
        if not is_narrow:
            return None
        if isinstance(expr, tirx.FloatImm):
            return self._narrow(tirx.FloatImm("float32", expr.value), expr)
        if isinstance(expr, tirx.Broadcast):  # TileLang can print this for few float8 vectors.
            return helper(expr.dtype, "same", expr.value) if expr.dtype.bits == 8 else None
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
        if op not in _FUNCTIONS or not (is_narrow or element(call) == "float32"):
            return None
        arguments = [self._widen(argument) for argument in call.args]
        if op in _FAST:
            self.headers.add("fast")
            wide = helper(_float32(call), _FAST[op], *arguments)
        else:
            wide = tirx.Call(_float32(call), call.op, arguments, call.annotations)
        return self._narrow(wide, call) if is_narrow else wide

    def _select(self, select: tirx.Select) -> tirx.PrimExpr | None:
        """TileLang prints `?:`, which becomes a branch around all but the cheapest arm."""
        arms = (select.true_value, select.false_value)
        if str(select.dtype) not in ("float16", "float32"):
            return None
        loads = (load for arm in arms for load in ir.nodes(arm, tirx.BufferLoad))
        if any(load.buffer.scope() != "local" for load in loads):
            return None
        self.headers.add("lanes")
        return helper(select.dtype, "Choice::of", select.condition.astype("int32"), *arms)

    def _widen(self, expr: tirx.PrimExpr) -> tirx.PrimExpr:
        if isinstance(expr, tirx.Broadcast):
            return tirx.Broadcast(self._widen(expr.value), expr.lanes)
        if element(expr) not in self.formats:
            return expr if element(expr) == "float32" else tirx.Cast(_float32(expr), expr)
        name = lanewise(expr)
        if name.endswith("::exact>"):
            return expr.args[1]
        if name.startswith("Bf16::narrow"):
            return helper(_float32(expr), name.replace("narrow", "round"), expr.args[1])
        return helper(_float32(expr), f"{self._format(expr)}::widen", expr)

    def _narrow(
        self, wide: tirx.PrimExpr, like: tirx.PrimExpr, known: str = "nothing"
    ) -> tirx.Call:
        if element(like) == "bfloat16" and values(wide):
            known = "exact"
        return helper(like.dtype, f"{self._format(like)}::narrow<{NAMESPACE}{known}>", wide)

    def _format(self, expr: tirx.PrimExpr) -> str:
        self.headers.add("float8" if expr.dtype.bits == 8 else "float16")
        return self.formats[element(expr)]


def _at_declared_width(reinterpret: tirx.Call) -> tirx.Call | None:
    """C++ computes on 8- and 16-bit integers in int, whose size the bit cast would refuse."""
    value = reinterpret.args[0]
    is_promoted = is_integer(value) and value.dtype.lanes == 1 and value.dtype.bits in (8, 16)
    if not is_promoted or isinstance(value, tirx.BufferLoad | tirx.Var | tirx.Cast):
        return None
    narrowed = tirx.Cast(value.dtype, tirx.Cast("int32", value))
    return tirx.Call(reinterpret.dtype, reinterpret.op, [narrowed])


def _float32(like: tirx.PrimExpr) -> str:
    lanes = like.dtype.lanes
    return f"float32x{lanes}" if lanes > 1 else "float32"
