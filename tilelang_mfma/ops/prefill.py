"""Implements `attention` and its backward pass, for prefill and training."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilelang_mfma.ops import attention_inputs, variants
from tilelang_mfma.ops.attention_forward import KeysAndValues, Logits, attend
from tilelang_mfma.ops.attention_gradients import attention_gradients
from tilelang_mfma.ops.checks import (
    HALVES,
    INDICES,
    autocast,
    expect,
    expect_axes,
    expect_together,
    int32,
)
from tilelang_mfma.ops.kernels.backward.blocks import ALIGNMENT
from tilelang_mfma.ops.kernels.key_sources import Dense, Packed
from tilelang_mfma.ops.registration import operator

_SETTINGS = "scale", "head_dim", "behind", "ahead", "aligns_ends", "softcap", "deterministic"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    align_ends: bool | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
) -> Any:
    """Computes `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        attn_mask: Boolean, where false hides a key, or floats to add to the scaled scores. It
            broadcasts to the scores, or with packed sequences to (heads, tokens, keys).
        window: A sliding window: a query sees only keys fewer than this many places from its own.
        align_ends: The last query has the last key's place, as when earlier keys are cached.
            Otherwise the first ones share a place, as in torch.
        cu_seqlens_q: Where each sequence starts, and then where the last ends. The tensors are
            then (tokens, heads, head_dim).
        cu_seqlens_k: The same for k and v, if their lengths are not q's.
        softcap: Makes each scaled score x into `softcap * tanh(x / softcap)`, before the mask.
        sinks: (heads,). A logit that joins each row's softmax, and has no value.
        return_lse: Also return each query's log of the sum of exp(logit), in float32.
        deterministic: Whether the gradients must have the same bits in every run.
    """
    is_packed = cu_seqlens_q is not None
    q, k, v, mask = autocast(q), autocast(k), autocast(v), attn_mask
    behind = variants.keys_behind(window)
    if cu_seqlens_k is not None and not is_packed:
        raise ValueError("cu_seqlens_k is given without cu_seqlens_q: pass both")
    if cu_seqlens_k is not None and align_ends is None and (is_causal or window):
        raise ValueError(
            "with cu_seqlens_k, a mask depends on which ends of the sequences meet: pass "
            "align_ends=True if the queries are the last tokens, or False if they are the first"
        )
    starts: list[Tensor | None] = [None, None]
    if cu_seqlens_q is None:
        (q, k, v), outer = _batched(q, k, v, enable_gqa)
        if mask is not None:
            mask = variants.checked_mask(mask, (*outer, q.shape[2], k.shape[2]))
            mask = _with_one_batch_axis(mask, outer[:-1])
    else:
        expect("q", q, HALVES, ("tokens", "heads", "head_dim"))
        tokens = q.shape[0] if cu_seqlens_k is None else "tokens"
        expect("k", k, [q.dtype], (tokens, "heads", q.shape[2]))
        expect("v", v, [q.dtype], (*k.shape[:2], "head_dim"))
        _check_heads(q.shape[1], k.shape[1], enable_gqa)
        expect("cu_seqlens_q", cu_seqlens_q, INDICES, ("sequences + 1",))
        cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        expect("cu_seqlens_k", cu_seqlens_k, INDICES, cu_seqlens_q.shape)
        starts = [int32(cu_seqlens_q), int32(cu_seqlens_k)]
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        if mask is not None:
            mask = variants.checked_mask(mask, (*q.shape[1:3], "keys"))[None]
    variants.check_logits(softcap, sinks, q.shape[1])
    expect_together(q=q, k=k, v=v, attn_mask=mask, sinks=sinks)
    expect_together(q=q, cu_seqlens_q=starts[0], cu_seqlens_k=starts[1])
    head_dim, value_size = q.shape[3], v.shape[3]
    if max(head_dim, value_size) > attention_inputs.LARGEST_HEAD:
        raise ValueError(
            f"q's heads have {head_dim} numbers and v's {value_size}, but the most is "
            f"{attention_inputs.LARGEST_HEAD}: use torch's attention, or mla_decode"
        )
    # The kernel finds the maximum before it scales.
    if scale is not None and scale < variants.LEAST_SCALE:
        q, scale = (-q, -scale) if -scale >= variants.LEAST_SCALE else (q * 0, 1.0)
    reach = behind, 0 if is_causal else behind, bool(align_ends)
    out, lse = _attention(
        *map(_padded, (q, k, v)),
        *starts,
        mask,
        sinks,
        scale,
        head_dim,
        *reach,
        softcap,
        deterministic,
    )
    out = out[..., :value_size] if value_size < out.shape[3] else out
    if is_packed:
        out, lse = out[0].transpose(0, 1), lse[0].transpose(0, 1)
    elif len(outer) != 2:
        out, lse = out.reshape(*outer, *out.shape[2:]), lse.reshape(*outer, lse.shape[2])
    return (out, lse) if return_lse else out


def _check_heads(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if kv_heads not in (heads, 1) and not (enable_gqa and kv_heads and heads % kv_heads == 0):
        raise ValueError(
            f"q has {heads} heads, and k and v have {kv_heads}: pass as many, or enable_gqa=True "
            "and a number that divides q's"
        )


def _batched(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[list[Tensor], list[int]]:
    """Broadcasts each to (batch, heads, length, head_dim), and gives the result's outer axes."""
    expect_axes("q", q, HALVES, "length", "head_dim")
    expect_axes("k", k, [q.dtype], "length", q.shape[-1])
    expect_axes("v", v, [q.dtype], k.shape[-2], "head_dim")
    is_batched = q.ndim == k.ndim == 4 and k.shape[:2] == v.shape[:-2] and q.shape[0] == k.shape[0]
    if is_batched and q.shape[1] != 1:  # Each view would be one more node for autograd.
        _check_heads(q.shape[1], k.shape[1], enable_gqa)
        return [q, k, v], list(q.shape[:2])
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (q, k, v))
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        (kv_heads,) = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
    except RuntimeError:
        leading = ", ".join(str(tuple(x.shape[:-2])) for x in (q, k, v))
        raise ValueError(
            f"q, k and v have the leading axes {leading}: pass one batch, or axes that broadcast, "
            "and as many heads in k as in v"
        ) from None
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    _check_heads(heads, kv_heads, enable_gqa)
    tensors = [
        x.expand(*batch, count, -1, -1).reshape(math.prod(batch), count, *x.shape[-2:])
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    ]
    return tensors, [*batch, heads][len(batch) + 3 - rank :]


def _with_one_batch_axis(mask: Tensor, batch: list[int]) -> Tensor:
    """Gives a mask four axes. It is copied only if it broadcasts along some of its batch axes."""
    if len(batch) == 1:
        return mask
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(*(1, 1, *mask.shape[-3:])[-4:])
    return mask.expand(*batch, -1, -1, -1).flatten(0, -4)


def _padded(x: Tensor) -> Tensor:
    missing = -x.shape[3] % ALIGNMENT if x.shape[3] else ALIGNMENT
    return pad(x, (0, missing)) if missing else x


def _results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return attention_inputs.by_tokens(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _keep(ctx: Any, inputs: Any, output: Any) -> Any:
    ctx.settings = dict(zip(_SETTINGS, inputs[7:], strict=True))
    return *inputs[:7], *output


def _backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    tensors: tuple[Any, ...] = *ctx.saved_tensors, dout, dlse
    dq, dk, dv, dmask, dsinks = attention_gradients(
        *tensors, mask_needs_grad=ctx.needs_input_grad[5], **ctx.settings
    )
    return dq, dk, dv, None, None, dmask, dsinks, *[None] * len(_SETTINGS)


@operator("attention", "ops.attention", _results, _backward, _keep)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    head_dim: int,
    behind: int,
    ahead: int,
    aligns_ends: bool,
    softcap: float | None,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    out, lse = _results(q, k, v)
    if q.numel() and k.numel():
        q, k, v = map(attention_inputs.aligned, (q, k, v))
    keys = KeysAndValues(Dense if k_starts is None else Packed, k, v, k_starts)
    scale = attention_inputs.scale_of(scale, head_dim)
    attend(
        q, q_starts, keys, Logits(scale, behind, ahead, aligns_ends, mask, softcap, sinks), out, lse
    )
    return out, lse
