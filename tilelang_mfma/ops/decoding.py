"""Implements `paged_attention` and `mla_decode`, which attend to the tokens in a paged cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.ops import attention_inputs, variants
from tilelang_mfma.ops.attention_forward import KeysAndValues, Logits, attend
from tilelang_mfma.ops.checks import (
    FLOATS,
    HALVES,
    INDICES,
    MOST_INT32,
    expect,
    expect_together,
    int32,
)
from tilelang_mfma.ops.kernels.key_sources import Paged, Sparse
from tilelang_mfma.ops.registration import operator

Scale = Tensor | float | None

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_LARGEST_ROW = 960
"""Of keys and values together. 32 tokens then take 60 KiB of the smallest LDS, which has 64."""
_MOST_TOKENS = MOST_INT32 - 2**16
"""With room to round a length up to whole blocks."""


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    attn_mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes causal attention for the last tokens of each sequence, with grouped queries.

    Args:
        q: (batch, heads, head_dim), or (batch, queries, heads, head_dim).
        k_cache: (pages, page_size, kv_heads, head_dim), in q's type or fp8.
        v_cache: Likewise, with any head_dim.
        block_table: (batch, most pages). Token t of sequence b is in page `[b, t // page_size]`.
            The tokens of a page that the caches lack, such as -1, count for nothing.
        lengths: (batch,), the tokens that each sequence has in the caches, with the queries' own.
        cu_seqlens_q: Where each sequence's queries start in a `q` of (tokens, heads, head_dim), and
            then where the last ends.
        scale: Of the scores. The default is 1 / sqrt(head_dim).
        k_scale: What the numbers of `k_cache` are to be multiplied by: one number.
        v_scale: Likewise.
        attn_mask: Broadcasts to (batch, heads, queries, keys), or if packed (heads, tokens, keys).
            One with fewer columns than a sequence has keys covers the last of those.
        softcap: As in `attention`, and so are `sinks`, `window` and `return_lse`.
    """
    _check_queries(q, cu_seqlens_q)
    expect("k_cache", k_cache, [q.dtype, *_FP8], ("pages", "page_size", "kv_heads", q.shape[-1]))
    expect("v_cache", v_cache, [q.dtype, *_FP8], (*k_cache.shape[:3], "head_dim"))
    if not k_cache.shape[2] or q.shape[-2] % k_cache.shape[2]:
        raise ValueError(
            f"q has {q.shape[-2]} heads, and the caches {k_cache.shape[2]}: pass a number that "
            "divides q's, on their third axis"
        )
    _check_caches(k_cache=k_cache, v_cache=v_cache)
    expect_together(q=q, k_cache=k_cache, v_cache=v_cache)
    scales = _factor("k_scale", k_scale, q), _factor("v_scale", v_scale, q)
    pages = _pages(q, cu_seqlens_q, k_cache, block_table, lengths)
    hooks = _hooks(q, cu_seqlens_q, attn_mask, sinks, softcap, window)
    out, lse = _decode(q, k_cache, v_cache, *pages, *scales, *hooks, scale, v_cache.shape[3])
    return (out, lse) if return_lse else out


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
    cu_seqlens_q: Tensor | None = None,
    attn_mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes multi-head latent attention for the last tokens of each sequence.

    Any argument that is not listed is as in `paged_attention`.

    Args:
        q: With the up-projection of the keys absorbed.
        cache: (pages, page_size, head_dim). A token's row is its key, and starts with its value.
        scale: Of the scores. It is the model's own, which head_dim does not tell.
        indices: In place of the table and lengths: (..., top_k) tokens for each query to attend to,
            each as `page * page_size + offset`, or -1 for none.
        cache_scale: What the numbers of the cache are to be multiplied by: one number.
    """
    _check_queries(q, cu_seqlens_q)
    expect("cache", cache, [q.dtype, *_FP8], ("pages", "page_size", q.shape[-1]))
    if not 0 < value_size <= q.shape[-1]:
        raise ValueError(f"value_size is {value_size}: give 1 to {q.shape[-1]}, the size of a row")
    _check_caches(cache=cache)
    pages: tuple[Tensor | None, ...]
    if indices is None:
        pages = _pages(q, cu_seqlens_q, cache, block_table, lengths)
    elif block_table is not None or lengths is not None:
        raise ValueError(
            "indices number the rows of the whole cache, not a sequence's tokens: turn positions "
            "into rows through block_table, and pass neither that nor lengths"
        )
    elif cu_seqlens_q is not None or window is not None:
        raise ValueError(
            "indices list all that each query sees, in no order: leave out of them what a window "
            "would hide, and pass neither window nor cu_seqlens_q"
        )
    else:
        expect("indices", indices, INDICES, (*q.shape[:-2], "top_k"))
        _check_tokens("cache", cache.shape[0], cache.shape[1], "a slice of its pages")
        pages = None, int32(indices), None
    expect_together(q=q, cache=cache, indices=indices)
    factor = _factor("cache_scale", cache_scale, q)
    hooks = _hooks(q, cu_seqlens_q, attn_mask, sinks, softcap, window)
    out, lse = _decode(
        q, cache[:, :, None], None, *pages, factor, factor, *hooks, scale, value_size
    )
    return (out, lse) if return_lse else out


def _check_queries(q: Tensor, starts: Tensor | None) -> None:
    has_queries = starts is None and getattr(q, "ndim", 0) > 3
    outer = ("batch", "queries") if has_queries else ("batch" if starts is None else "tokens",)
    expect("q", q, HALVES, (*outer, "heads", "head_dim"))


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
    q: Tensor, starts: Tensor | None, cache: Tensor, table: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor | None, Tensor, Tensor]:
    expect("block_table", table, INDICES, (q.shape[0] if starts is None else "batch", "pages"))
    assert table is not None
    expect("lengths", lengths, INDICES, (table.shape[0],))
    assert lengths is not None
    if starts is not None:
        expect("cu_seqlens_q", starts, INDICES, (table.shape[0] + 1,))
    expect_together(q=q, block_table=table, lengths=lengths, cu_seqlens_q=starts)
    _check_tokens("a row of block_table", table.shape[1], cache.shape[1], "fewer columns")
    return None if starts is None else int32(starts), int32(table), int32(lengths)


def _factor(name: str, given: Scale, q: Tensor) -> Tensor | None:
    if not isinstance(given, Tensor):
        return None if given is None else q.new_full((1,), given, dtype=torch.float32)
    expect(name, given, FLOATS, (1,) * given.ndim)
    expect_together(q=q, **{name: given})
    return given.float().reshape(1)


def _hooks(
    q: Tensor,
    starts: Tensor | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
    window: int | None,
) -> tuple[Tensor | None, Tensor | None, float | None, int]:
    variants.check_logits(softcap, sinks, heads := q.shape[-2])
    if mask is not None and starts is not None:
        mask = variants.checked_mask(mask, (heads, q.shape[0], "keys"))[None]
    elif mask is not None:
        queries = q.shape[1] if q.ndim == 4 else 1
        mask = variants.checked_mask(mask, (q.shape[0], heads, queries, "keys"))
    expect_together(q=q, attn_mask=mask, sinks=sinks)
    return mask, sinks, softcap, variants.keys_behind(window, _MOST_TOKENS)


def _results(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], others[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


@operator("decode", "ops.paged_attention or ops.mla_decode", _results)
def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    q_starts: Tensor | None,
    table: Tensor,
    lengths: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
    behind: int,
    scale: float | None,
    value_size: int,
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, value_size)
    heads, size = q.shape[-2:]
    outer = tuple(q.shape[:-2])
    if q_starts is not None:
        outer = 1, len(q)
    elif q.ndim == 3:
        outer = len(q), 1
    elif lengths is None:  # Each query has keys of its own, so it is a sequence.
        if mask is not None:
            mask = mask.expand(outer[0], -1, outer[1], -1).transpose(1, 2).flatten(0, 1)[:, :, None]
        outer, table = (outer[0] * outer[1], 1), table.flatten(0, 1)

    def by_heads(x: Tensor, size: int) -> Tensor:
        strides = outer[1] * heads * size, size, heads * size, 1
        return x.as_strided((outer[0], heads, outer[1], size), strides)

    caches = k.transpose(1, 2), None if v is None else v.transpose(1, 2)
    keys = KeysAndValues(
        Sparse if lengths is None else Paged, *caches, lengths, table, k_scale, v_scale
    )
    scale = attention_inputs.scale_of(scale, size)
    logits = Logits(scale, min(behind, keys.most), 0, True, mask, softcap, sinks)
    results = by_heads(out, value_size), by_heads(lse, 1)[..., 0]
    attend(by_heads(q.contiguous(), size), q_starts, keys, logits, *results)
    return out, lse
