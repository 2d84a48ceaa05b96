"""Implements `paged_attention` and `mla_decode`, which decode one token of each sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.arch import ARCHS
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.checks import (
    FLOATS,
    HALVES,
    INDICES,
    MOST_INT32,
    expect,
    expect_together,
    int32,
)
from tilelang_mfma.ops.kernels import grids
from tilelang_mfma.ops.kernels.decoding import MOST_PARTS, THREADS, Cache, DecodeSpec, decode
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch
from tilelang_mfma.ops.registration import operator
from tilelang_mfma.plan.budget import Budget
from tilelang_mfma.runtime.tuning.tiles import BLOCK

Scale = Tensor | float | None

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_LARGEST_ROW = 960
"""Of keys and values together. 32 tokens then take 60 KiB of the smallest LDS, which has 64."""
_MOST_TOKENS = MOST_INT32 - 2**16
"""With room to round a length up to whole blocks for every part."""
_TILE_BYTES = min(Budget(arch, THREADS, occupancy=2).lds_bytes for arch in ARCHS.values())
"""The most for a long block of tokens, with which two workgroups share any chip's compute unit."""
_LEAST_ITERATIONS = 2
"""In each part of a split sequence, so that its loop has something to prefetch."""


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Tensor:
    """Computes attention for one new token of each sequence, with grouped queries.

    Args:
        q: (batch, heads, head_dim).
        k_cache: (pages, page_size, kv_heads, head_dim), in q's type or fp8.
        v_cache: Likewise, with any head_dim.
        block_table: (batch, most pages). Token t of sequence b is in page `[b, t // page_size]`.
            The tokens of a page that the caches lack, such as -1, count for nothing.
        lengths: (batch,), the tokens that each sequence has in the caches.
        scale: Of the scores. The default is 1 / sqrt(head_dim).
        k_scale: What the numbers of `k_cache` are to be multiplied by: one number.
        v_scale: Likewise.
    """
    expect("q", q, HALVES, ("batch", "heads", "head_dim"))
    expect("k_cache", k_cache, [q.dtype, *_FP8], ("pages", "page_size", "kv_heads", q.shape[2]))
    expect("v_cache", v_cache, [q.dtype, *_FP8], (*k_cache.shape[:3], "head_dim"))
    if not k_cache.shape[2] or q.shape[1] % k_cache.shape[2]:
        raise ValueError(
            f"q has {q.shape[1]} heads, and the caches {k_cache.shape[2]}: pass a number that "
            "divides q's, on their third axis"
        )
    _check_caches(k_cache=k_cache, v_cache=v_cache)
    expect_together(q=q, k_cache=k_cache, v_cache=v_cache)
    scales = _factor("k_scale", k_scale, q), _factor("v_scale", v_scale, q)
    pages = _pages(q, k_cache, block_table, lengths)
    return _decode(q, k_cache, v_cache, *pages, *scales, scale, v_cache.shape[3])


def mla_decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    scale: float,
    indices: Tensor | None = None,
    value_size: int = 512,
    cache_scale: Scale = None,
) -> Tensor:
    """Computes multi-head latent attention for one new token of each sequence.

    Args:
        q: (batch, heads, head_dim), with the up-projection of the keys absorbed.
        cache: (pages, page_size, head_dim). A token's row is its key, and starts with its value.
        block_table: As in `paged_attention`, and so is `lengths`.
        scale: Of the scores. It is the model's own, which head_dim does not tell.
        indices: In place of the table and lengths: (batch, top_k) tokens to attend to, each as
            `page * page_size + offset`, or -1 for none.
        cache_scale: What the numbers of the cache are to be multiplied by: one number.
    """
    expect("q", q, HALVES, ("batch", "heads", "head_dim"))
    expect("cache", cache, [q.dtype, *_FP8], ("pages", "page_size", q.shape[2]))
    if not 0 < value_size <= q.shape[2]:
        raise ValueError(f"value_size is {value_size}: give 1 to {q.shape[2]}, the size of a row")
    _check_caches(cache=cache)
    pages: tuple[Tensor, Tensor | None]
    if indices is None:
        pages = _pages(q, cache, block_table, lengths)
    elif block_table is None and lengths is None:
        expect("indices", indices, INDICES, (q.shape[0], "top_k"))
        _check_tokens("cache", cache.shape[0], cache.shape[1], "a slice of its pages")
        pages = int32(indices), None
    else:
        raise ValueError(
            "indices number the rows of the whole cache, not a sequence's tokens: turn positions "
            "into rows through block_table, and pass neither that nor lengths"
        )
    expect_together(q=q, cache=cache, indices=indices)
    factor = _factor("cache_scale", cache_scale, q)
    return _decode(q, cache[:, :, None], None, *pages, factor, factor, scale, value_size)


def _check_caches(**caches: Tensor) -> None:
    for name, cache in caches.items():
        if not cache.shape[-1] or not cache.shape[1] or (cache.stride(-1) != 1 and cache.numel()):
            raise ValueError(
                f"{name} has shape {tuple(cache.shape)} and strides {cache.stride()}, and a cache "
                "is never copied: give it pages that hold tokens, and a contiguous last axis"
            )
    if (row := sum(cache.shape[-1] for cache in caches.values())) > _LARGEST_ROW:
        raise ValueError(
            f"a token has {row} numbers for each head in {' and '.join(caches)}, but the most is "
            f"{_LARGEST_ROW}: check the order of the axes, or use torch's attention"
        )


def _check_tokens(name: str, pages: int, page_size: int, way_out: str) -> None:
    if pages * page_size > _MOST_TOKENS:
        raise ValueError(
            f"{name} spans {pages} pages of {page_size} tokens, but the kernel numbers at most "
            f"{_MOST_TOKENS} tokens: pass {way_out}"
        )


def _pages(
    q: Tensor, cache: Tensor, table: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    expect("block_table", table, INDICES, (q.shape[0], "pages"))
    expect("lengths", lengths, INDICES, (q.shape[0],))
    expect_together(q=q, block_table=table, lengths=lengths)
    assert table is not None and lengths is not None
    _check_tokens("a row of block_table", table.shape[1], cache.shape[1], "fewer columns")
    return int32(table), int32(lengths)


def _factor(name: str, given: Scale, q: Tensor) -> Tensor | None:
    if not isinstance(given, Tensor):
        return None if given is None else q.new_full((1,), given, dtype=torch.float32)
    expect(name, given, FLOATS, (1,) * given.ndim)
    expect_together(q=q, **{name: given})
    return given.float().reshape(1)


def _cache(tensor: Tensor, factor: Tensor | None) -> Cache:
    return Cache(dtype_of(tensor), tuple(tensor.shape[1:]), tensor.stride(), factor is not None)


def _result(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], others[-1])


@operator("decode", "ops.paged_attention or ops.mla_decode", _result)
def _decode(
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    table: Tensor,
    lengths: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    scale: float | None,
    value_size: int,
) -> Tensor:
    (batch, heads, head_dim), (_, page, kv_heads, _) = q.shape, keys.shape
    out = _result(q, value_size)
    if not (q.numel() and keys.numel() and table.numel()):
        return out.zero_()
    row = head_dim + value_size * (values is not None)
    block = 64 if 64 * row * q.element_size() <= _TILE_BYTES else 32
    rows = min(ceil_div(heads // kv_heads, BLOCK) * BLOCK, 2 * BLOCK)
    # The lengths stay on the GPU, so the table's width stands for them.
    blocks = ceil_div(table.shape[1] * (1 if lengths is None else page), block)
    unsplit = batch * kv_heads * ceil_div(heads // kv_heads, rows)
    parts = min(arch_for(q).compute_units // unsplit, blocks // _LEAST_ITERATIONS, MOST_PARTS)

    caches = _cache(keys, k_scale), None if values is None else _cache(values, v_scale)
    modes = lengths is None, rows, block, parts > 1, grids.is_long(batch)
    spec = DecodeSpec(dtype_of(q), heads, caches[0], caches[1], value_size, *modes)
    shapes = (batch, heads, parts, value_size), *[(batch, heads, parts)] * 2
    partial = (q.new_empty(shape, dtype=torch.float32) if parts > 1 else None for shape in shapes)
    scales = k_scale, v_scale, head_dim**-0.5 if scale is None else scale
    launch(decode, (spec,), q.contiguous(), keys, values, table, lengths, *scales, *partial, out)
    return out
