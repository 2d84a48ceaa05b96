"""Measures the CPU time of a warm call of each operator, with no kernel run.

    python -m benchmarks.host_time [NAME ...]

"To the kernel" ends where the compiled function would be called. "To the host code" goes on through
our launcher, on the tests' stand-in for a GPU, and ends in a C function that takes the arguments
and does nothing. Tensors are the CPU's, and so are the allocator and any operator of torch's that
a call uses. Each figure is this thread's CPU time, the least of many short runs.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tvm_ffi

from tilelang_mfma import ops
from tilelang_mfma.ops import launching

_CALLS, _RUNS, _ROUNDS = 10, 10, 100


def _halves(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16)


def _indices(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int32)


def _fp8(*shape: int) -> ops.QuantizedWeight:
    scales = torch.ones(*shape[:-2], shape[-2] // 128, shape[-1] // 128)
    return ops.load_fp8(torch.zeros(shape, dtype=torch.float8_e4m3fn), scales)


def _calls() -> dict[str, Callable[[], Any]]:
    """Calls that a model makes in decoding, or in a short prefill."""
    call, x, pages = functools.partial, _halves(4, 1, 1024), (_indices(4, 64), _indices(4))
    with _without_kernels():
        fp8_x = ops.quantize(x, "fp8_block")
    q, k, v = (_halves(1, 64, heads, 64).transpose(1, 2) for heads in (8, 2, 2))
    caches = _halves(2, 8, 16, 2, 128)
    experts, routes = _halves(3, 8, 1024, 1024), (_indices(4, 1, 2), torch.ones(4, 1, 2))
    fp8_experts = [_fp8(8, 1024, 1024) for _ in range(3)]
    return {
        "linear": call(ops.linear, x, _halves(1024, 1024), _halves(1024)),
        "linear, needing a gradient": call(ops.linear, x, _halves(1024, 1024).requires_grad_()),
        "quantize": call(ops.quantize, x, "fp8_block"),
        "linear in fp8": call(ops.linear, fp8_x, _fp8(1024, 1024)),
        "attention": call(ops.attention, q, k, v, is_causal=True, enable_gqa=True),
        "attention, needing a gradient": call(ops.attention, k.detach().requires_grad_(), k, v),
        "paged_attention": call(ops.paged_attention, _halves(4, 8, 128), *caches, *pages),
        "mla_decode": call(
            ops.mla_decode, _halves(4, 16, 576), _halves(8, 16, 576), *pages, scale=0.1
        ),
        "moe": call(ops.moe, x, *experts, *routes),
        "moe in fp8": call(ops.moe, fp8_x, *fp8_experts, *routes),
        "chunk_kkt": call(ops.chunk_kkt, _halves(1, 64, 2, 64), *torch.ones(2, 1, 64, 2)),
    }


def _compiling_with(compiled: Callable[..., Any]) -> Any:
    return mock.patch.object(launching, "compiled", functools.cache(compiled))


def _without_kernels() -> Any:
    return _compiling_with(lambda *parameters: lambda *arguments: None)


@contextlib.contextmanager
def _without_host_code() -> Iterator[None]:
    sys.path.insert(0, str(Path(__file__).parent.parent / "testing"))
    import standin

    # The stand-in wraps these in Python, to track memory that no kernel will now read.
    own = [(torch.Tensor, "data_ptr"), (torch.Tensor, "to"), (torch, "empty_strided")]
    restored = [mock.patch.object(*name, getattr(*name)) for name in own]
    nothing = tvm_ffi.get_global_func("testing.nop")
    with contextlib.ExitStack() as stack:
        for context in (
            standin.install().present(),
            *restored,
            mock.patch.object(tvm_ffi.Module, "main", nothing, create=True),
            _compiling_with(launching.compiled.__wrapped__),
        ):
            stack.enter_context(context)
        yield


def _microseconds(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Takes the calls in turn, so that a busy spell of the machine does not fall on just one."""
    timers = [timeit.Timer(call, timer=time.thread_time) for call in calls]
    rounds = [[min(timer.repeat(_RUNS, _CALLS)) for timer in timers] for _ in range(_ROUNDS)]
    return [min(times) / _CALLS * 1e6 for times in zip(*rounds, strict=True)]


def main() -> None:
    calls = _calls()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(calls)}")
    names = parser.parse_args().names or list(calls)
    torch.set_num_threads(1)
    columns = []
    for stopping in (_without_kernels, _without_host_code):
        with stopping():
            columns.append(_microseconds([calls[name] for name in names]))
    print("| Warm call, µs | To the kernel | To the host code |\n|---|--:|--:|")
    for name, shallow, deep in zip(names, *columns, strict=True):
        print(f"| {name} | {shallow:.1f} | {deep:.1f} |")


if __name__ == "__main__":
    main()
