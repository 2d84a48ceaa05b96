"""Prepares the tensors of `attention`, for its forward and backward kernels alike."""

from __future__ import annotations

import torch
from torch import Tensor

from tilelang_mfma.ops.kernels.backward.blocks import ALIGNMENT

LARGEST_HEAD = 256


def by_tokens(like: Tensor, size: int) -> Tensor:
    """Allocates a result token by token, as models use it. It is no view, so may be written."""
    batch, heads, length, _ = like.shape
    return like.new_empty_strided(
        (batch, heads, length, size), (length * heads * size, size, heads * size, 1)
    )


def aligned(x: Tensor) -> Tensor:
    """Gives it with rows that are aligned and apart, as a copy only if it must be."""
    steps = [
        step if size > 1 else x.shape[3] for size, step in zip(x.shape, x.stride(), strict=True)
    ]
    if x.stride(3) != 1 or any(step % ALIGNMENT for step in steps[:3]) or steps[2] < x.shape[3]:
        return x.clone(memory_format=torch.contiguous_format)
    return x.as_strided(x.shape, (*steps[:3], 1))


def is_empty(q: Tensor, k: Tensor, starts: Tensor | None) -> bool:
    return not (q.numel() and k.numel()) or (starts is not None and len(starts) < 2)


def scale_of(given: float | None, size: int) -> float:
    return max(size, 1) ** -0.5 if given is None else given
