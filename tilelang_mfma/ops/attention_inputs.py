"""Prepares the tensors of `attention`, for its forward and backward kernels alike."""

from __future__ import annotations

import torch
from torch import Tensor

from tilelang_mfma.ops.kernels import grids
from tilelang_mfma.ops.kernels.blocks import ALIGNMENT, AttentionSpec
from tilelang_mfma.ops.launching import dtype_of

LARGEST_HEAD = 256
_FEWEST_ROWS = 32
"""That a workgroup of the backward pass owns."""


def by_tokens(like: Tensor, size: int) -> Tensor:
    """Allocates a result token by token, as models use it. It is no view, so may be written."""
    batch, heads, length, _ = like.shape
    return like.new_empty_strided(
        (batch, heads, length, size), (length * heads * size, size, heads * size, 1)
    )


def prepared(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None
) -> tuple[AttentionSpec, list[Tensor]]:
    """Describes the call, and copies each tensor whose rows are not aligned."""

    def usable(x: Tensor) -> Tensor:
        steps = [
            step if size > 1 else x.shape[3] for size, step in zip(x.shape, x.stride(), strict=True)
        ]
        if x.stride(3) != 1 or any(step % ALIGNMENT for step in steps[:3]) or steps[2] < x.shape[3]:
            return x.clone(memory_format=torch.contiguous_format)
        return x.as_strided(x.shape, (*steps[:3], 1))

    q, k, v = tensors = [usable(x) for x in (q, k, v)]
    sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3]
    pitches = q.stride(2), k.stride(2), v.stride(2)
    sequences = 1 if starts is None else len(starts)
    is_long = grids.is_long(len(q), max(q.shape[2], k.shape[2]) // _FEWEST_ROWS + sequences)
    return AttentionSpec(dtype_of(q), *sizes, starts is not None, pitches, is_long), tensors


def is_empty(q: Tensor, k: Tensor, starts: Tensor | None) -> bool:
    return not (q.numel() and k.numel()) or (starts is not None and len(starts) < 2)


def scale_of(given: float | None, size: int) -> float:
    return max(size, 1) ** -0.5 if given is None else given
