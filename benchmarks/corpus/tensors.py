"""Makes the inputs of the corpus's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from tilelang_mfma.arch import Arch

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PERIOD = 262139
"""A large tensor repeats after this many elements. It is prime, so that rows differ."""


def normal(
    *shape: int, dtype: torch.dtype = BF16, scale: float = 1.0, mean: float = 0.0
) -> torch.Tensor:
    """Draws from a normal distribution. Large tensors repeat, to save time."""
    count = math.prod(shape)
    block = (torch.randn(min(count, PERIOD)) * scale + mean).to(dtype)
    repeated = block.view(torch.uint8).repeat(-(-count // PERIOD)).view(dtype)
    return repeated[:count].view(shape)


def positive(*shape: int, dtype: torch.dtype = F32, scale: float = 1.0) -> torch.Tensor:
    """Draws scales, gates and the like: positive numbers near `scale`."""
    return normal(*shape, dtype=dtype, scale=scale / 6, mean=scale).abs_()


def integers(end: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.randint(end, shape, dtype=dtype)


def offsets(lengths: Sequence[int]) -> torch.Tensor:
    """Gives `cu_seqlens`."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def page_table(lengths: Sequence[int], page_size: int) -> torch.Tensor:
    """Gives each sequence as many pages as the longest needs, scattered over the pool."""
    pages = -(-max(lengths) // page_size)
    return torch.randperm(len(lengths) * pages).view(-1, pages).int()


def fp8(arch: Arch) -> torch.dtype:
    return torch.float8_e4m3fnuz if arch.fp8 == "fnuz" else torch.float8_e4m3fn
