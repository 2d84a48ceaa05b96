"""Times a few calls of the operators on the GPU, beside torch and their estimates."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import tilelang
import torch
from torch.nn import functional

from tilelang_mfma import ops
from tilelang_mfma.ops.launching import call_of
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.runtime.call_time import time_call

_TOLERANCE = 0.02
"""Of the largest result. Rounding to bfloat16 alone can take a fifth of it."""
_HEAD_DIM, _TOKENS_TO_A_HEAD = 128, 128


@dataclass(frozen=True)
class BenchResult:
    kernel: str
    problem: str | None = None
    """None if it matches torch."""
    measured_us: float | None = None
    estimated_us: float | None = None
    torch_us: float | None = None


@dataclass(frozen=True)
class _BenchCase:
    name: str
    operator: Callable[..., torch.Tensor]
    reference: Callable[..., torch.Tensor]
    shapes: Sequence[Sequence[int]]
    dtype: str


def results(size: int) -> Iterator[BenchResult]:
    """Checks and times each call on the current GPU. A failure is a result like any other."""
    for case in _cases(size):
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Where TileLang logs.
                result = _result(case)
        except Exception as error:
            result = BenchResult(case.name, f"{type(error).__name__}: {error}")
        yield result


def _cases(size: int) -> Iterator[_BenchCase]:
    for m, dtype in ((size, "float16"), (size, "bfloat16"), (16, "bfloat16")):
        name, shapes = f"GEMM {m}×{size}×{size}, {dtype}", [(m, size), (size, size)]
        yield _BenchCase(name, ops.linear, functional.linear, shapes, dtype)
    heads = max(size // _TOKENS_TO_A_HEAD, 1)
    yield _BenchCase(
        f"attention {heads}×{size}×{_HEAD_DIM}, bfloat16",
        ops.attention,
        functional.scaled_dot_product_attention,
        [(1, heads, size, _HEAD_DIM)] * 3,
        "bfloat16",
    )


def _result(case: _BenchCase) -> BenchResult:
    dtype = getattr(torch, case.dtype)
    inputs = [torch.randn(shape, device="cuda").to(dtype) for shape in case.shapes]
    expected = case.reference(*(tensor.float() for tensor in inputs))
    close = (case.operator(*inputs) - expected).abs() <= _TOLERANCE * expected.abs().max()
    if wrong := int((~close).sum()):
        return BenchResult(case.name, f"{wrong} of {close.numel()} results differ from torch's")
    ours, theirs = (
        1000 * tilelang.profiler.do_bench(partial(call, *inputs), return_mode="median")
        for call in (case.operator, case.reference)
    )
    return BenchResult(case.name, None, ours, _estimate(case.operator, inputs), theirs)


def _estimate(operator: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]) -> float:
    """Estimates the microseconds of all of the call's launches."""
    kernel, arguments = call_of(operator, inputs)
    total = 0.0
    for timed in time_call(partial(executable_of(kernel).sandboxed_launches, arguments)):
        if timed.error:
            raise timed.error
        assert timed.time
        total += timed.launches * timed.time.microseconds
    return total
