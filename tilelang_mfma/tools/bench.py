"""Times a few kernels on the GPU, beside torch and their estimates, for `doctor --bench`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang
import torch

from tilelang_mfma.arch import Arch
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import time_launch
from tilelang_mfma.tools import bench_kernels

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
    function: Callable[[], Any]
    reference: Callable[..., torch.Tensor]


def results(arch: Arch, size: int) -> Iterator[BenchResult]:
    """Checks and times each kernel on the current GPU. A failure is a result like any other."""
    for case in _cases(size):
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Where TileLang logs.
                result = _result(case, arch)
        except Exception as error:
            result = BenchResult(case.name, f"{type(error).__name__}: {error}")
        yield result


def _cases(size: int) -> Iterator[_BenchCase]:
    linear = torch.nn.functional.linear
    for m, dtype, tile, threads in (
        (size, "float16", (256, 256, 64), 512),
        (size, "bfloat16", (128, 128, 64), 256),
        (16, "bfloat16", (16, 64, 128), 256),
    ):
        function = partial(bench_kernels.linear, m, size, size, dtype, tile, threads)
        yield _BenchCase(f"GEMM {m}×{size}×{size}, {dtype}", function, linear)
    heads = max(size // _TOKENS_TO_A_HEAD, 1)
    yield _BenchCase(
        f"attention {heads}×{size}×{_HEAD_DIM}, bfloat16",
        partial(bench_kernels.attention, heads, size, _HEAD_DIM),
        torch.nn.functional.scaled_dot_product_attention,
    )


def _result(case: _BenchCase, arch: Arch) -> BenchResult:
    kernel = tilelang.compile(case.function(), [-1], target={"kind": "hip", "mcpu": arch.name})
    times = (time_launch(launch.sample, launch.grid) for launch in executable_of(kernel).launches())
    estimate = sum(time.microseconds for time in times)

    inputs = [
        torch.randn([*map(int, param.shape)], device="cuda").to(param.torch_dtype())
        for param in kernel.params[:-1]
    ]
    expected = case.reference(*(tensor.float() for tensor in inputs))
    close = (kernel(*inputs) - expected).abs() <= _TOLERANCE * expected.abs().max()
    if wrong := int((~close).sum()):
        return BenchResult(case.name, f"{wrong} of {close.numel()} results differ from torch's")
    ours, theirs = (
        1000 * tilelang.profiler.do_bench(partial(call, *inputs), return_mode="median")
        for call in (kernel, case.reference)
    )
    return BenchResult(case.name, None, ours, estimate, theirs)
