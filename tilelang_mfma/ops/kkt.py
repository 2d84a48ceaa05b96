"""Implements `chunk_kkt`, a step of gated linear attention."""

from __future__ import annotations

import torch
from torch import Tensor

from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.checks import FLOATS, HALVES, INDICES, expect, expect_together, int32
from tilelang_mfma.ops.kernels import grids, kkt
from tilelang_mfma.ops.launching import dtype_of, launch, preset
from tilelang_mfma.ops.registration import operator

_LARGEST_CHUNK = 256


def chunk_kkt(
    k: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int = 64,
) -> Tensor:
    """Computes `beta[i] * (k[i] · k[j]) * exp(g[i] - g[j])` in each chunk, or 0 unless i > j.

    Args:
        k: (batch, tokens, heads, head_dim).
        beta: (batch, tokens, value_heads), a multiple of the heads.
        g: Likewise, already summed within its chunk.
        cu_seqlens: For a batch of one: where each sequence starts, and then where the last ends.
            Each starts a new chunk.

    Returns:
        (batch, tokens, value_heads, chunk_size), in float32.
    """
    expect("k", k, HALVES, ("batch" if cu_seqlens is None else 1, "tokens", "heads", "head_dim"))
    expect("beta", beta, FLOATS, (*k.shape[:2], "value_heads"))
    if not k.shape[2] or beta.shape[2] % k.shape[2]:
        raise ValueError(f"beta has {beta.shape[2]} heads: pass a multiple of k's {k.shape[2]}")
    if not 0 < chunk_size <= _LARGEST_CHUNK:
        raise ValueError(f"chunk_size is {chunk_size}: give 1 to {_LARGEST_CHUNK}")
    if g is not None:
        expect("g", g, FLOATS, beta.shape)
    if cu_seqlens is not None:
        expect("cu_seqlens", cu_seqlens, INDICES, ("sequences + 1",))
    expect_together(k=k, beta=beta, g=g, cu_seqlens=cu_seqlens)
    return _chunk_kkt(k, beta, g, cu_seqlens, chunk_size)


def _result(k: Tensor, beta: Tensor, g: Tensor | None, starts: Tensor | None, chunk: int) -> Tensor:
    return k.new_empty(*beta.shape, chunk, dtype=torch.float32)


@operator("chunk_kkt", "ops.chunk_kkt", _result)
def _chunk_kkt(
    k: Tensor, beta: Tensor, g: Tensor | None, starts: Tensor | None, chunk: int
) -> Tensor:
    a = _result(k, beta, g, starts, chunk)
    if starts is not None or not k.numel():  # Some rows may be in no sequence.
        preset(a, 0)
    if k.numel() and a.numel() and (starts is None or len(starts) > 1):
        sizes = k.shape[2], beta.shape[2], k.shape[3], chunk
        modes = starts is not None, g is not None, dtype_of(k), dtype_of(beta)
        g = None if g is None else g.float().contiguous()
        arguments = k.contiguous(), beta.contiguous(), g, None if starts is None else int32(starts)
        chunks = ceil_div(k.shape[1], chunk) + (0 if starts is None else len(starts))
        launch(kkt.chunk_kkt, (*sizes, *modes, grids.is_long(len(k), chunks)), *arguments, a)
    return a
