"""Implements the backward pass of `attention`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilelang_mfma.ops import attention_inputs
from tilelang_mfma.ops.kernels import attention_backward as kernels
from tilelang_mfma.ops.kernels.blocks import Blocks
from tilelang_mfma.ops.launching import launch, preset
from tilelang_mfma.ops.registration import operator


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
    if attn_mask is not None or softcap is not None or sinks is not None:
        raise NotImplementedError(
            "ops.attention has no gradient with attn_mask, softcap or sinks: use torch's attention"
        )
    settings = scale, head_dim, behind, ahead, aligns_ends
    dq, dk, dv = _backward(q, k, v, q_starts, k_starts, out, lse, dout, dlse, *settings)
    return dq, dk, dv, None, None


def _gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (attention_inputs.by_tokens(x, x.shape[3]) for x in (q, k, v))
    return dq, dk, dv


@operator("attention_backward", "the backward pass of ops.attention", _gradients)
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    k_starts: Tensor | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
    scale: float | None,
    head_dim: int,
    behind: int,
    ahead: int,
    aligns_ends: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients, is_empty = _gradients(q, k, v), attention_inputs.is_empty(q, k, q_starts)
    if q_starts is not None or is_empty:
        for gradient in gradients:
            preset(gradient, 0)
    if not is_empty:
        spec, given = attention_inputs.prepared(q, k, v, q_starts)
        blocks = Blocks(64, 32 if attention_inputs.has_small_heads(spec) else 16, 256)
        out, dout = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (out, dout))
        scalars = attention_inputs.scale_of(scale, head_dim), behind, ahead, int(aligns_ends)
        saved = out, lse.contiguous(), dout, dlse.contiguous(), lse.new_empty(lse.shape)
        arguments = *given, q_starts, k_starts, *scalars, *saved, *gradients
        launch(kernels.backward, (spec, blocks), *arguments)
    return gradients
