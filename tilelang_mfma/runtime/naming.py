"""Kernel names that show the configuration in a profiler's trace.

    matmul_128x128x64_w4_s2_mfma16x16x16_f16_split4
    function, tile, waves, stages, instruction, operand type, then what `named_by` lists

A kernel with several GEMMs lists each distinct tile, instruction and type once, in order.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from tilelang import tvm

from tilelang_mfma.arch import WAVE

tirx = tvm.tirx

PARAMETERS = "mfma.name_parameters"
"""The function attribute in which `named_by` leaves its part of the name."""

_LONGEST = 128
_HASH_DIGITS = 12
_SHORT_TYPES = {
    r"^float[468]_": "",
    r"^bfloat": "bf",
    r"^float": "f",
    r"^int": "i",
    r"^uint": "u",
    r"^custom\[tfloat32\]$": "xf32",
}

Factory = TypeVar("Factory", bound=Callable[..., Any])


def named_by(*keys: str) -> Callable[[Factory], Factory]:
    """Adds these parameters of a kernel's factory, with their values, to the kernel's name.

    It decorates a `@tilelang.jit` function (so write it above that line), or a plain function
    that returns a `T.prim_func`.
    """

    def decorate(factory: Any) -> Any:
        jitted = getattr(factory, "jit_impl", factory)  # Looks through `@tilelang.autotune`.
        plain = not hasattr(jitted, "get_tir")
        signature = inspect.signature(factory) if plain else jitted.signature
        for key in keys:
            if key not in signature.parameters:
                known = ", ".join(signature.parameters) or "none"
                raise ValueError(f"named_by lists {key!r}, which is not a parameter: use {known}")
        make = factory if plain else jitted.func.get_tir

        @functools.wraps(make)
        def make_named(*args: Any, **options: Any) -> Any:
            func = make(*args, **options)
            if not isinstance(func, tirx.PrimFunc):
                raise TypeError(f"named_by needs a T.prim_func, but got {type(func).__name__}")
            # An eager kernel may be compiled without its tensors, and given their sizes instead.
            named = {key: options[key] for key in options if key in signature.parameters}
            bound = signature.bind_partial(*args, **named)
            bound.apply_defaults()
            listed = _parameters({key: bound.arguments.get(key, func) for key in keys})
            earlier = [str(func.attrs[PARAMETERS])] if PARAMETERS in func.attrs else []
            renamed = func.with_attr(PARAMETERS, "_".join([*earlier, listed]))
            vars(renamed).update(vars(func))  # Such as the Python function that it came from.
            return renamed

        if plain:
            return make_named
        jitted.func.get_tir = make_named
        return factory

    if not keys or not all(isinstance(key, str) for key in keys):
        raise TypeError("named_by takes the names of parameters, as in @named_by('block_K')")
    return decorate


def name_kernels(lowered: Any, source: Any) -> Any:
    """Renames the kernels of a lowered module. `source` is the module before lowering."""
    given = _given_names(source)
    taken = {var.name_hint for var in lowered.functions}
    renamed = {}
    for var, func in sorted(lowered.functions.items(), key=lambda item: item[0].name_hint):
        symbol = var.name_hint
        parent = re.sub(r"_kernel(_\d+)?$", "", symbol)
        if "tirx.kernel_launch_params" not in func.attrs or symbol in given:
            continue
        plan = json.loads(str(func.attrs["mfma.plan"])) if "mfma.plan" in func.attrs else None
        listed = source[parent].attrs.get(PARAMETERS) if parent in source else None
        if not (parts := [*_configuration(plan), *([str(listed)] if listed else [])]):
            continue
        name, copies = _symbol([parent, *parts]), 0
        while name in taken:
            copies += 1
            name = _symbol([parent, *parts, str(copies)])
        taken.add(name)
        renamed[symbol] = name
    if not renamed:
        return lowered

    def redirect(call: Any) -> Any:
        callee = call.args[0] if call.args else None
        if isinstance(callee, tirx.StringImm) and callee.value in renamed:
            return tirx.Call(call.dtype, call.op, [renamed[callee.value], *call.args[1:]])
        return None

    functions = {}
    for var, func in lowered.functions.items():
        if var.name_hint in renamed:
            name = renamed[var.name_hint]
            functions[tvm.ir.GlobalVar(name)] = func.with_attr("global_symbol", name)
        elif "tirx.kernel_launch_params" in func.attrs:
            functions[var] = func
        else:
            body = tirx.stmt_functor.ir_transform(func.body, None, redirect, ["tirx.Call"])
            functions[var] = func.with_body(body)
    return tvm.IRModule(functions, attrs=lowered.attrs, global_infos=lowered.global_infos)


def _given_names(mod: Any) -> set[str]:
    """Collects the names that `T.Kernel(..., name=...)` gives."""
    names = set()

    def visit(block: Any) -> None:
        if (name := block.annotations.get("tl.kernel_name")) is not None:
            names.add(str(getattr(name, "value", name)))

    for func in mod.functions.values():
        tirx.stmt_functor.ir_transform(func.body, None, visit, ["tirx.SBlock"])
    return names


def _configuration(plan: Mapping[str, Any] | None) -> list[str]:
    if not plan or not (gemms := plan["gemms"]):
        return []
    return [
        *dict.fromkeys(f"{gemm['m']}x{gemm['n']}x{gemm['k']}" for gemm in gemms),
        f"w{-(-plan['threads'] // WAVE)}",
        f"s{max(gemm['stages'] for gemm in gemms)}",
        *dict.fromkeys(f"mfma{gemm['instruction']}" for gemm in gemms),
        *dict.fromkeys(_short(gemm[side]) for gemm in gemms for side in ("a_type", "b_type")),
    ]


def _short(dtype: str) -> str:
    for pattern, replacement in _SHORT_TYPES.items():
        dtype = re.sub(pattern, replacement, dtype)
    return dtype


def _parameters(values: Mapping[str, Any]) -> str:
    """Formats parameters as `BK64_causalTrue`, and adds a hash where that is ambiguous."""
    parts, exact = [], True
    for key, value in values.items():
        if hasattr(value, "shape") or isinstance(value, tirx.PrimExpr | tirx.PrimFunc):
            raise ValueError(
                f"named_by lists {key!r}, a tensor or a dynamic size: list only parameters whose "
                "values are fixed when the kernel is compiled"
            )
        text = str(value)
        word = re.fullmatch(r"(?!True$|False$|None$)[A-Za-z][A-Za-z0-9]*", text)
        exact &= bool(word) if isinstance(value, str) else _is_plain(value)
        parts.append(key + re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:24])
        exact &= len(text) <= 24
    return "_".join(parts if exact else [*parts, _hash(repr(list(values.items())))])


def _is_plain(value: Any) -> bool:
    return value is None or (type(value) in (bool, int) and value >= 0)


def _symbol(parts: Iterable[str]) -> str:
    """Joins parts into a C identifier of bounded length. Distinct parts give distinct symbols."""
    full = "_".join(parts)
    name = re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", full)
    if name == full and len(name) <= _LONGEST:
        return name
    return f"{name[: _LONGEST - _HASH_DIGITS - 1]}_{_hash(full)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_HASH_DIGITS]
