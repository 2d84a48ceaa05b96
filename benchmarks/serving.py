"""Estimates attention on the batches that a server makes, each against a simpler one.

python -m benchmarks.serving                  Every comparison, on gfx942 and gfx950
python -m benchmarks.serving fp8 --arch gfx950

Calls have 32 query heads on 8 key heads of 128 numbers, and pages of 16 tokens in a drawn order.
MLA has 128 heads. Times are the time model's estimates, in microseconds.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.call_times import call_time, operators_for
from tilelang_mfma import ops
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.launching import call_of

_HEADS, _KV_HEADS, _SIZE, _PAGE = 32, 8, 128, 16
_BATCHES = (1, 4, 8, 16, 19, 20, 32, 33, 38, 39, 64, 65, 76, 77)
"""With those on both sides of where the workgroups fill either chip."""
_untouched = partial(torch.empty, dtype=torch.bfloat16)
_compile_seconds: list[float] = []

Comparison = tuple[str, float, float]


def _estimate(operator: Callable[..., Any], *inputs: Any) -> float:
    start = sum(os.times()[:4])
    call = call_of(operator, inputs)
    _compile_seconds.append(sum(os.times()[:4]) - start)
    estimate = call_time(*call)
    if doubts := [each.time.doubt for each in estimate.timed if each.time and each.time.doubt]:
        raise RuntimeError(f"the work could not be counted: {doubts[0]}")
    return estimate.microseconds


def _pages(lengths: Sequence[int]) -> tuple[int, torch.Tensor, torch.Tensor]:
    """Gives the number of pages, the table and the lengths."""
    counts = [ceil_div(length, _PAGE) for length in lengths]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True)
    return sum(counts), table.int(), torch.tensor(lengths).int()


def _paged(
    lengths: Sequence[int], queries: int | Sequence[int] = 1, dtype: torch.dtype = torch.bfloat16
) -> float:
    pages, *lists = _pages(lengths)
    caches = [_untouched(pages, _PAGE, _KV_HEADS, _SIZE, dtype=dtype) for _ in range(2)]
    if isinstance(queries, int):
        q, starts = _untouched(len(lengths), queries, _HEADS, _SIZE), None
    else:
        q = _untouched(sum(queries), _HEADS, _SIZE)
        starts = torch.tensor([0, *itertools.accumulate(queries)]).int()
    return _estimate(partial(ops.paged_attention, cu_seqlens_q=starts), q, *caches, *lists)


def _mla(lengths: Sequence[int]) -> float:
    pages, *lists = _pages(lengths)
    inputs = _untouched(len(lengths), 128, 576), _untouched(pages, _PAGE, 576), *lists
    return _estimate(partial(ops.mla_decode, scale=0.1), *inputs)


def _dense(queries: int, keys: int) -> float:
    q = _untouched(1, _HEADS, queries, _SIZE)
    k, v = (_untouched(1, _KV_HEADS, keys, _SIZE) for _ in range(2))
    attend = partial(ops.attention, is_causal=True, align_ends=True, enable_gqa=True)
    return _estimate(attend, q, k, v)


def ragged() -> Iterator[Comparison]:
    draw = random.Random(0)
    batches = {
        "255 of 512 tokens and one of 65,536": [512] * 255 + [65536],
        "64 log-normal lengths": [int(draw.lognormvariate(7, 1)) + 1 for _ in range(64)],
    }
    for name, lengths in batches.items():
        even = [sum(lengths) // len(lengths)] * len(lengths)
        yield f"{name}, over an even batch", _paged(lengths), _paged(even)


def drafts() -> Iterator[Comparison]:
    lengths = [2048] * 64
    yield "Four queries over one, for 64 of 2,048 tokens", _paged(lengths, 4), _paged(lengths)


def fp8() -> Iterator[Comparison]:
    lengths = [16384] * 16
    wide = _paged(lengths)
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        yield f"{dtype} over bfloat16, for 16 of 16,384 tokens", _paged(lengths, 1, dtype), wide


def batches() -> Iterator[Comparison]:
    for name, estimate, length in ("Paged", _paged, 2048), ("MLA", _mla, 1024):
        times = [(batch, estimate([length] * batch)) for batch in _BATCHES]
        pairs = itertools.combinations(times, 2)
        (fewer, small), (more, large) = max(pairs, key=lambda pair: pair[0][1] / pair[1][1])
        yield f"{name}, the worst smaller batch over a larger: {fewer} and {more}", small, large


def prefill() -> Iterator[Comparison]:
    dense = _dense(2048, 4096)
    yield "A chunk of 2,048 queries in 4,096 tokens, over dense", _paged([4096], [2048]), dense
    together, decoding = _paged([2048] * 32 + [4096], [1] * 32 + [2048]), _paged([2048] * 32)
    yield "That chunk with 32 decoding, over dense and decoding apart", together, dense + decoding
    yield "One dense query in 8,192 tokens, over paged", _dense(1, 8192), _paged([8192])


def main() -> None:
    groups = {group.__name__: group for group in (ragged, drafts, fp8, batches, prefill)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}")
    parser.add_argument("--arch", nargs="+", default=["gfx942", "gfx950"])
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"there is no group {min(unknown)}: name any of {', '.join(groups)}")
    for chip, group in itertools.product(options.arch, options.groups or groups):
        with operators_for(chip):
            for name, time, other in groups[group]():
                print(
                    f"{chip}  {time / other:4.2f} = {time:6.1f} / {other:6.1f}  {name}", flush=True
                )
    print(f"The slowest first call took {max(_compile_seconds):.1f} CPU-seconds, as measured.")


if __name__ == "__main__":
    main()
