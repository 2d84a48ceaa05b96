"""Checks the arguments that make a variant of attention, and describes them to its kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilelang_mfma.ops.checks import FLOATS, expect
from tilelang_mfma.ops.kernels.variants import Variant
from tilelang_mfma.ops.launching import dtype_of

FAR = 1 << 29
"""A side of the sliding window that sets no limit."""
LEAST_SCALE = 2.0**-149
"""The least positive float32."""
_SOFTCAPS = 1e-30, 1e30
"""Within these, the cap and its inverse are both normal in float32."""


def keys_behind(window: int | None, most: int = FAR) -> int:
    """Counts the keys before its own that a query may see."""
    if window is not None and window < 1:
        raise ValueError(f"window is {window}: give 1 or more, or None for no window")
    return most if window is None else min(window - 1, most)


def check_logits(softcap: float | None, sinks: Tensor | None, heads: int) -> None:
    if softcap is not None and not _SOFTCAPS[0] <= softcap <= _SOFTCAPS[1]:
        raise ValueError(
            f"softcap is {softcap}: give {_SOFTCAPS[0]} to {_SOFTCAPS[1]}, or None for no cap"
        )
    if sinks is not None:
        expect("sinks", sinks, FLOATS, (heads,))


def checked_mask(mask: Tensor, shape: Sequence[int | str]) -> Tensor:
    """Gives a mask as many axes as `shape`, to which it must broadcast. A name is any size."""
    expect("attn_mask", mask, (torch.bool, *FLOATS))
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or not all(isinstance(n, str) or m in (1, n) for m, n in pairs):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}: pass one that broadcasts to "
            f"({', '.join(map(str, shape))})"
        )
    return mask if mask.ndim == len(shape) else mask[(None,) * (len(shape) - mask.ndim)]


def expanded_mask(mask: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """Broadcasts a mask of four axes as a view, for `q` of (batch, heads, queries, head_dim)."""
    return None if mask is None else mask.expand(*q.shape[:3], keys if mask.shape[3] == 1 else -1)


def variant_of(mask: Tensor | None, softcap: float | None, sinks: Tensor | None) -> Variant:
    """Describes a call, whose mask is expanded."""
    return Variant(
        None if mask is None else dtype_of(mask),
        mask is not None and mask.stride(3) == 1,
        softcap is not None,
        None if sinks is None else dtype_of(sinks),
    )
