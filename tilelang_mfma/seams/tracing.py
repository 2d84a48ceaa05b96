"""Patches how TileLang traces a kernel's Python, for named slices and typed constants."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import tilelang.language as T
import tvm_ffi
from tvm import tirx
from tvm.ir import Range

from tilelang_mfma.device import ir
from tilelang_mfma.device.constants import constant
from tilelang_mfma.program.call import GEMMS, Region
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import source_of
from tilelang_mfma.seams.patches import Stock

_TILE_OPERATORS = re.compile(r"tilelang\..*\.(atomic|logical|(copy|fill|gemm|reduce|scan)_op)")
"""Matches the modules of the tile operators, in any of TileLang's dialects."""
_AS_STOCK = ContextVar("as_stock", default=False)


def bind(stock: Stock, self: Any, name: str, value: Any) -> Any:
    """Names a slice. Its bounds are read now, so later stores to their variables do not move it.

    TileLang makes a vector of it, which is of use only for a fixed length along one axis.
    """
    if _AS_STOCK.get() or not isinstance(value, tirx.BufferRegion):
        return stock(self, name, value)

    def now(number: tirx.PrimExpr) -> tirx.PrimExpr:
        return stock(self, f"{name}_at", number) if Effects.of(number).accesses else number

    ranges = [
        Range.from_min_extent(now(r.min), now(ir.as_expr(ir.plain(r.extent)))) for r in value.region
    ]
    region = tirx.BufferRegion(value.buffer, ranges)
    spanned = [r.extent for r in ranges if not ir.same(r.extent, 1)]
    is_vector = len(spanned) <= 1 and all(isinstance(n, tirx.IntImm) for n in spanned)
    return stock(self, name, region) if is_vector else region


def resolve_call(stock: Stock, self: Any, func: Any) -> Any:
    """Hands a tile operator the slice itself, where it is given the name of one."""
    resolved = stock(self, func)
    if _AS_STOCK.get() or not _TILE_OPERATORS.fullmatch(getattr(func, "__module__", None) or ""):
        return resolved
    return partial(_with_slices, resolved)


def _with_slices(operator: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return operator(*map(_slice, args), **{key: _slice(x) for key, x in options.items()})


def _slice(argument: Any) -> Any:
    named = T.get_let_value(argument) if isinstance(argument, tirx.Var) else None
    return named if isinstance(named, tirx.BufferRegion) else argument


def gemm_operand(stock: Stock, arg: Any) -> Any:
    """Resolves a slice's name for a `T.gemm` in plain Python. TileLang takes the whole buffer."""
    return stock(arg if _AS_STOCK.get() else _slice(arg))


def typed(stock: Stock, self: Any, *args: Any, **options: Any) -> Any:
    """Rounds the constant of `T.float16(0.1)`, and lets `T.float64` have one of any size."""
    return stock(self, *(_rounded(value, self) for value in args), **options)


def cast(stock: Stock, value: Any, dtype: Any, *args: Any, **options: Any) -> Any:
    """Rounds the constant of `T.cast(0.1, dtype)`."""
    return stock(_rounded(value, dtype), dtype, *args, **options)


def store(stock: Stock, self: Any, lval: Any, sl: Any, value: Any, *more: Any) -> Any:
    """Rounds a constant that is stored in a buffer."""
    typed = _rounded(value, lval.dtype) if isinstance(lval, tirx.Buffer) else value
    return stock(self, lval, sl, typed, *more)


def _rounded(value: Any, dtype: Any) -> Any:
    rounded = None if _AS_STOCK.get() else constant(value, T.dtype(dtype))
    return value if rounded is None else rounded


def as_written(function: Any) -> Any:
    """Traces a function again if it was defined before `enable()`, and lost a slice for it."""
    if not isinstance(function, tirx.PrimFunc) or (lost := _lost_slice(function)) is None:
        return function
    if (python := getattr(function, "orig_func", None)) is not None:
        token = _AS_STOCK.set(True)
        try:
            is_unchanged = tvm_ffi.structural_equal(T.prim_func(python), function)
        finally:
            _AS_STOCK.reset(token)
        if is_unchanged:
            return T.prim_func(python)
    with blaming(source_of(lost), [lost.value.buffer]):
        raise ValueError(
            f"{lost.var.name} names a slice in a function that was defined before enable(), when "
            "T.gemm took such a name for the whole buffer: call tilelang_mfma.enable() first"
        )


def _lost_slice(function: tirx.PrimFunc) -> tirx.Bind | None:
    """Finds a name for a slice of several axes, whose buffer a GEMM takes whole."""
    statements = ir.nodes(function.body, tirx.Bind | tirx.Evaluate)
    calls = (s.value for s in statements if isinstance(s, tirx.Evaluate) and ir.op_name(s) in GEMMS)
    regions = [Region.of(a) for call in calls for a in call.args if ir.op_name(a) == "tl.region"]
    whole = {region.buffer for region in regions if region.whole}
    for bind in (s for s in statements if isinstance(s, tirx.Bind)):
        load = bind.value
        is_taken = isinstance(load, tirx.BufferLoad) and load.buffer in whole
        if is_taken and sum(isinstance(index, tirx.Ramp) for index in load.indices) > 1:
            return bind
    return None
