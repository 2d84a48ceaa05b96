"""Computes with torch what several kernels should give."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def visible(queries: int, keys: int, window: float = math.inf) -> Tensor:
    """Gives the causal mask, aligned at the last query. `window` counts a query's own key."""
    behind = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    return (behind >= 0) & (behind < window)


def scores(q: Tensor, k: Tensor, mask: Tensor | None = None) -> Tensor:
    """Takes (tokens, heads, head_dim), and gives scaled (heads, queries, keys)."""
    k = k.float().repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    found = torch.einsum("...qhd,...khd->...hqk", q.float(), k) / math.sqrt(q.shape[-1])
    return found if mask is None else found.masked_fill(~mask, -math.inf)


def weighted(logits: Tensor, v: Tensor) -> Tensor:
    v = v.float().repeat_interleave(logits.shape[-3] // v.shape[-2], -2)
    return torch.einsum("...hqk,...khd->...qhd", logits.softmax(-1), v)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return weighted(scores(q, k, mask), v)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, visible(q.shape[-3], k.shape[-3]))


def packed(function: Callable[..., Tensor], lengths: Sequence[int], *tensors: Tensor) -> Tensor:
    """Applies a function to each of the sequences that the tensors hold end to end."""
    return torch.cat(list(map(function, *(each.split(list(lengths)) for each in tensors))))


def unpaged(cache: Tensor, table: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    return [cache[pages].flatten(0, 1)[:n] for pages, n in zip(table, lengths, strict=True)]


def log2_sum_exp(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1) / math.log(2)


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor
) -> Sequence[Tensor]:
    leaves = [each.detach().float().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, upstream.float())
