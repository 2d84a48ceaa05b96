"""The kernels of every example, workload and operator, at sizes that reach their different code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import torch

from benchmarks.attention_backward import backward_inputs
from benchmarks.rows import OperatorCall
from tilelang_mfma import ops

_HEAD_DIMS = (64, 72, 80, 96, 112, 128, 256)
_WEIGHTS = ("bf16", "awq", "gptq", "fp8", "mxfp4")
_zeros = partial(torch.zeros, dtype=torch.bfloat16)
_integers = partial(torch.zeros, dtype=torch.int32)


def _made(module: str, factory: str, *arguments: Any) -> Any:
    function = getattr(import_module(module), factory)
    return getattr(function, "get_tir", function)(*arguments)


def _factories(package: str, calls: dict[str, tuple[Any, ...]]) -> dict[str, Callable[[], Any]]:
    """A name starts with its module's, and a call with its function's."""
    return {
        name: partial(_made, f"{package}.{name.split('-')[0]}", *call)
        for name, call in calls.items()
    }


def examples(chip: str) -> dict[str, Callable[[], Any]]:
    """Returns each example's factory. `language_model.py` has only the operators' kernels."""
    size = 1024, 1024, 2048
    calls: dict[str, tuple[Any, ...]] = {
        **{f"dataflows-{flow}": ("matmul", *size, flow) for flow in ("SS", "SR", "RS", "RR")},
        "emitter_gemm": ("emitter_gemm", *size, {"kind": "hip", "mcpu": chip}),
        **{f"flash_attention-{d}": ("flash_attention", 4, 2, d) for d in (64, 72, 128)},
        "gemm": ("matmul", *size),
        "kkt": ("kkt", 2, 4, 128, 64, True),
        "mxfp4": ("mxfp4", *size),
        "preshuffled_weights": ("preshuffled", *size),
        "split_k": ("split_k", *size),
        "torch_library": ("linear_kernel", 1024, 2048),
    }
    return _factories("examples", calls)


def workloads() -> dict[str, Callable[[], Any]]:
    calls: dict[str, tuple[Any, ...]] = {
        "decode_gemm": ("decode_gemm", 4, 1024, 2048),
        **{f"flash_attention_backward-{d}": ("attention_backward", 2, d) for d in (64, 80)},
        "mla_decode": ("mla_decode", 16, 16, 0.1),
        "w4a16": ("w4a16", 48, 1024, 2048),
    }
    return _factories("benchmarks.workloads", calls)


def _weight(kind: str, *shape: int) -> Any:
    *stack, n, k = shape
    zeros, scales = _integers(*stack, k // 128, n // 8), _zeros(*stack, k // 128, n)
    if kind == "awq":
        return ops.load_awq(_integers(*stack, k, n // 8), zeros, scales)
    if kind == "gptq":
        return ops.load_gptq(_integers(*stack, k // 8, n), zeros, scales)
    if kind == "fp8":
        codes = torch.zeros(shape, dtype=torch.float8_e4m3fn)
        return ops.load_fp8(codes, torch.ones(*stack, n // 128, k // 128))
    if kind == "mxfp4":
        codes, exponents = (torch.zeros(*stack, n, k // per, dtype=torch.uint8) for per in (2, 32))
        return ops.load_mxfp4(codes, exponents)
    return _zeros(shape)


def _linear(kind: str, rows: int) -> OperatorCall:
    return ops.linear, [_zeros(rows, 2048), _weight(kind, 2048, 2048)]


def _moe(kind: str) -> OperatorCall:
    weights = [_weight(kind, 4, 512, 512)] * 3
    return ops.moe, [_zeros(64, 512), *weights, _integers(64, 2), torch.ones(64, 2)]


def _attention(size: int) -> OperatorCall:
    return partial(ops.attention, is_causal=True), [_zeros(2, 8, 1024, size)] * 3


def _backward(size: int) -> OperatorCall:
    inputs = backward_inputs(2, 8, 8, 1024, 1024, size, causal=True)
    return torch.ops.tilelang_mfma.attention_backward, inputs


def _paged(size: int, dtype: torch.dtype = torch.bfloat16) -> OperatorCall:
    cache = torch.zeros(8, 16, 2, size, dtype=dtype)
    return ops.paged_attention, [_zeros(4, 16, size), cache, cache, _integers(4, 64), _integers(4)]


def _mla() -> OperatorCall:
    inputs = [_zeros(4, 16, 576), _zeros(8, 16, 576), _integers(4, 64), _integers(4)]
    return partial(ops.mla_decode, scale=0.1), inputs


def _kkt() -> OperatorCall:
    return ops.chunk_kkt, [_zeros(1, 256, 2, 128), _zeros(1, 256, 4), torch.zeros(1, 256, 4)]


def operators() -> dict[str, Callable[[], OperatorCall]]:
    rows = product(_WEIGHTS, (1, 64, 4096))
    return {
        **{f"linear-{kind}-{m}": partial(_linear, kind, m) for kind, m in rows},
        **{f"moe-{kind}": partial(_moe, kind) for kind in _WEIGHTS},
        **{f"attention-{size}": partial(_attention, size) for size in _HEAD_DIMS},
        **{f"attention-backward-{size}": partial(_backward, size) for size in _HEAD_DIMS},
        **{f"paged_attention-{size}": partial(_paged, size) for size in _HEAD_DIMS},
        "paged_attention-fp8": partial(_paged, 128, torch.float8_e4m3fn),
        "mla_decode": _mla,
        "chunk_kkt": _kkt,
    }
