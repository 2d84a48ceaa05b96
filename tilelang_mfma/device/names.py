"""Renames the variables whose names C++ would take for something else."""

from __future__ import annotations

import re

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

from tilelang_mfma.device import ir

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool catch char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
    decltype delete dynamic_cast explicit export false friend inline mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public reinterpret_cast requires restrict
    signed sizeof static static_assert static_cast template this thread_local throw true try typeid
    typename typeof using virtual volatile wchar_t xor xor_eq
"""
"""Those of C++20 and C23 that TileLang does not avoid by itself."""
_MACROS = """
    BUFSIZ EOF HUGE HUGE_VAL HUGE_VALF INFINITY MAXFLOAT NAN NULL TL_DEVICE TL_PATCH
    errno linux stderr stdin stdout unix
    (U?INT|U?LONG|U?LLONG|U?SHRT|[US]?CHAR|SIZE|RAND|FLT|DBL)\\d*_(MAX|MIN|BIT|EPSILON)
    M_(E|LOG2E|LOG10E|LN2|LN10|PI|PI_2|PI_4|1_PI|2_PI|2_SQRTPI|SQRT2|SQRT1_2)
"""
_PRINTED = """
    (thread|block)Idx (block|grid)Dim warpSize dim3 uchar ushort uint ulong
    (u?int\\d+|half|bfloat16|size|fp[48]_e\\w+)_t
    (u?char|u?short|u?int|u?long|u?longlong|half|float|double)[234]
    (b?float16|float32)x\\d+
"""
"""The types and built-in variables that TileLang's source names."""
_RESERVED = re.compile("|".join((_KEYWORDS + _MACROS + _PRINTED).split()))
_NOT_IN_A_NAME = re.compile(r"[^\w.]|^(?=\d)", re.ASCII)


def with_legal_names(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Renames them in a copy, since the function shares its variables with the user's."""
    if not _illegal(function):
        return function
    function = tvm.ir.load_json(tvm.ir.save_json(function))
    for variable in _illegal(function):
        IRBuilder.name(_NOT_IN_A_NAME.sub("_", variable.name) + "_", variable)
    return function


def _illegal(function: tirx.PrimFunc) -> list[tirx.Var]:
    found = ir.nodes(function.body)
    variables = [*function.params, *ir.defined(function.body)]
    variables += [node for node in found if isinstance(node, tirx.Var)]
    variables += [node.buffer.data for node in found if isinstance(node, tirx.AllocBuffer)]
    called = {node.value for node in found if isinstance(node, tirx.StringImm)}
    called |= {type(n).__name__.lower() for n in found if isinstance(n, tirx.Max | tirx.Min)}
    return [
        variable
        for variable in dict.fromkeys(variables)
        if _RESERVED.fullmatch(name := variable.name)
        or _NOT_IN_A_NAME.search(name)
        or name in called
    ]
