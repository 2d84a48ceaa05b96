"""Implements the backward pass of `attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops import attention_inputs, backward_tiles, variants
from tilelang_mfma.ops.kernels import grids
from tilelang_mfma.ops.kernels.backward.blocks import BackwardSpec
from tilelang_mfma.ops.kernels.backward.lines import count_lines
from tilelang_mfma.ops.kernels.backward.passes import backward
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch, preset
from tilelang_mfma.ops.registration import operator

_FEWEST_ROWS = 32
"""That a workgroup owns."""
_BY_ADDING = 1.5
"""Instructions to round a number to bfloat16 by an addition: that, and half of one to pack two."""


def attention_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
    *,
    scale: float | None,
    head_dim: int,
    behind: int,
    ahead: int,
    aligns_ends: bool,
    softcap: float | None,
    deterministic: bool,
    mask_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Gives the gradients of q, k, v, `attn_mask` and `sinks`. `lse` counts the sinks."""
    tensors = q, k, v, q_starts, k_starts, attn_mask, sinks, out, lse, dout, dlse
    settings = scale, head_dim, behind, ahead, aligns_ends, softcap, deterministic, mask_needs_grad
    dq, dk, dv, each_mask, each_sink = _backward(*tensors, *settings)
    dmask = dsinks = None
    if attn_mask is not None and mask_needs_grad:
        dmask = each_mask.sum_to_size(attn_mask.shape).to(attn_mask.dtype)
    if sinks is not None:
        dsinks = each_sink.sum((0, 2)).to(sinks.dtype)
    return dq, dk, dv, dmask, dsinks


def _results(
    q: Tensor, k: Tensor, v: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _, _, mask, sinks, *_, mask_needs_grad = others
    dq, dk, dv = (attention_inputs.by_tokens(x, x.shape[3]) for x in (q, k, v))
    mask = variants.expanded_mask(mask, q, k.shape[2]) if mask_needs_grad else None
    dmask = _floats(q, 0) if mask is None else _floats(q, *mask.shape)
    return dq, dk, dv, dmask, _floats(q, 0) if sinks is None else _floats(q, *q.shape[:3])


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _spec(tensors: Sequence[Tensor], starts: Tensor | None) -> BackwardSpec:
    q, k, v = tensors
    sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3]
    pitches = q.stride(2), k.stride(2), v.stride(2)
    sequences = 1 if starts is None else len(starts)
    is_long = grids.is_long(len(q), max(q.shape[2], k.shape[2]) // _FEWEST_ROWS + sequences)
    return BackwardSpec(dtype_of(q), *sizes, starts is not None, pitches, is_long)


@operator("attention_backward", "the backward pass of ops.attention", _results)
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
    scale: float | None,
    head_dim: int,
    behind: int,
    ahead: int,
    aligns_ends: bool,
    softcap: float | None,
    deterministic: bool,
    mask_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives dq, dk and dv, and the other two gradients before they are summed over any axis."""
    results = _results(q, k, v, q_starts, k_starts, mask, sinks, mask_needs_grad)
    dq, dk, dv, dmask, dsinks = results
    is_empty = attention_inputs.is_empty(q, k, q_starts)
    if mask_needs_grad:  # Some blocks may be out of sight.
        preset(dmask, 0)
    if q_starts is not None or is_empty:  # Some rows may be in no sequence.
        for result in (dq, dk, dv, dsinks):
            preset(result, 0)
    if sinks is not None and not k.numel():  # Each lse is then its sink.
        dsinks.copy_(dlse)
    if is_empty:
        return results

    given = [attention_inputs.aligned(x) for x in (q, k, v)]
    spec = _spec(given, q_starts)
    arch, mask = arch_for(q), variants.expanded_mask(mask, q, k.shape[2])
    variant = variants.variant_of(mask, softcap, sinks)
    sequences = len(q) if q_starts is None else len(q_starts) - 1
    queries, keys = (ceil_div(len(q) * x.shape[2], sequences) for x in (q, k))
    problem = backward_tiles.BackwardCall(
        arch, spec, variant, sequences, queries, keys, behind, ahead
    )
    may_use_atomics = not (deterministic or torch.are_deterministic_algorithms_enabled())
    passes = backward_tiles.choose(problem, may_use_atomics)

    block = passes.by_keys.other
    padded = *q.shape[:2], q.shape[2] // block + (1 if q_starts is None else sequences)
    lines = _floats(q, *padded, count_lines(variant), block)
    q_sums = _floats(q, *padded, block, q.shape[3]) if passes.by_queries is None else None
    kv_sums = [
        _floats(x, len(x) * passes.parts, *x.shape[1:]) if passes.parts > 1 else None
        for x in (k, v)
    ]
    out, dout = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (out, dout))
    rounds_by_adding = spec.dtype == "bfloat16" and arch.pace.narrowing[spec.dtype] > _BY_ADDING
    sinks = None if sinks is None else sinks.contiguous()
    inputs = *given, q_starts, k_starts, mask, sinks
    scalars = softcap or 0.0, attention_inputs.scale_of(scale, head_dim), behind, ahead
    saved = out, lse.contiguous(), dout, dlse.contiguous()
    wanted = dq, dk, dv, dmask if mask_needs_grad else None, None if sinks is None else dsinks
    arguments = *inputs, *scalars, int(aligns_ends), *saved, lines, q_sums, *kv_sums, *wanted
    launch(backward, (spec, variant, passes, mask_needs_grad, rounds_by_adding), *arguments)
    return results
