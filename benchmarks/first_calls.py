"""Measures how long the first call of an operator compiles, on the forms that take longest.

    python -m benchmarks.first_calls [NAME ...] [--arch gfx950]

Each run is a new process with an empty cache. A figure is the median of three, by the clock.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import tilelang
import torch

from benchmarks.attention_backward import backward_inputs
from benchmarks.call_times import operators_for
from tilelang_mfma import ops
from tilelang_mfma.ops import activations
from tilelang_mfma.ops.launching import call_of

_RUNS = 3
_halves = partial(torch.empty, dtype=torch.bfloat16)
_indices = partial(torch.zeros, dtype=torch.int32)


def _experts() -> None:
    stored = torch.empty(8, 2048, 2048, dtype=torch.float8_e4m3fn)
    experts = [ops.load_fp8(stored, torch.ones(8, 16, 16))] * 3
    with mock.patch.object(activations, "launch"):
        x = ops.quantize(_halves(2048, 2048), "fp8_block")
    call_of(ops.moe, (x, *experts, _indices(2048, 2), torch.ones(2048, 2)))


def _paged(tokens: int, starts: torch.Tensor | None) -> None:
    cache, pages = _halves(1024, 16, 8, 128), (_indices(64, 256), _indices(64))
    attend = partial(ops.paged_attention, cu_seqlens_q=starts)
    call_of(attend, (_halves(tokens, 32, 128), cache, cache, *pages))


def _backward(*problem: int, **changes: Any) -> None:
    operator = torch.ops.tilelang_mfma.attention_backward
    names = (argument.name for argument in operator.default._schema.arguments)
    arguments = dict(zip(names, backward_inputs(*problem), strict=True)) | changes
    call_of(operator, list(arguments.values()))


_CALLS: dict[str, Callable[[], Any]] = {
    "linear": lambda: call_of(ops.linear, [_halves(4096, 4096)] * 2),
    "moe in fp8": _experts,
    "attention": lambda: call_of(ops.attention, [_halves(4, 32, 4096, 128)] * 3),
    "decoding": lambda: _paged(64, None),
    "prefill with decoding": lambda: _paged(2111, _indices(65)),
    "attention backward": lambda: _backward(4, 32, 32, 4096, 4096, 128, 1),
    "packed backward of head_dim 256, with a mask's gradient": lambda: _backward(
        *(1, 4, 4, 1024, 1024, 256, 0),
        q_starts=_indices(3),
        k_starts=_indices(3),
        mask=_halves(1, 4, 1024, 512),
        mask_needs_grad=True,
    ),
}


def _seconds(name: str, chip: str) -> float:
    tilelang.disable_cache()
    with operators_for(chip):
        start = time.perf_counter()
        _CALLS[name]()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {list(_CALLS)}")
    parser.add_argument("--arch", nargs="+", default=["gfx942", "gfx950"])
    options = parser.parse_args()
    if unknown := set(options.names) - set(_CALLS):
        parser.error(f"there is no call {min(unknown)!r}: name any of {list(_CALLS)}")
    print("| First call, s |", *(f"{chip} |" for chip in options.arch))
    print("|---|" + "--:|" * len(options.arch))
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in options.names or _CALLS:
            runs = ([pool.apply(_seconds, (name, c)) for _ in range(_RUNS)] for c in options.arch)
            print(f"| {name} |", *(f"{statistics.median(r):.1f} |" for r in runs), flush=True)


if __name__ == "__main__":
    main()
