"""`moe`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.ops import tiles
from tilelang_mfma.ops.checks import (
    FLOATS,
    HALVES,
    INDICES,
    expect,
    expect_axes,
    expect_together,
    int32,
)
from tilelang_mfma.ops.kernels import experts
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch
from tilelang_mfma.ops.weights import Weight, reader_for, taken_apart


def moe(
    x: Tensor, gate: Weight, up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """For each token, the weighted sum over its experts of `down(silu(gate(x)) * up(x))`.

    Args:
        x: (..., features).
        gate: (experts, intermediate, features), and so is `up`.
        down: (experts, out_features, intermediate).
        topk_ids: (..., top_k). One that is no expert's number, such as -1, adds nothing.
        topk_weights: (..., top_k).
    """
    expect_axes("x", x, HALVES, "features")
    *batch, k = x.shape
    gates = taken_apart("gate", gate, x.dtype, "experts", "intermediate", k)
    count, inner, _ = gate.shape
    ups = taken_apart("up", up, x.dtype, count, inner, k)
    downs = taken_apart("down", down, x.dtype, count, "out_features", inner)
    expect("topk_ids", topk_ids, INDICES, (*batch, "top_k"))
    expect("topk_weights", topk_weights, FLOATS, topk_ids.shape)
    parts, groups = [*gates[0], *ups[0], *downs[0]], [gates[1], ups[1], downs[1]]
    weights = {"gate": gates[0][0], "up": ups[0][0], "down": downs[0][0]}
    expect_together(x=x, **weights, topk_ids=topk_ids, topk_weights=topk_weights)
    rows, ids, shares = (t[None].flatten(0, -2) for t in (x, topk_ids, topk_weights))
    y = _moe(rows, ids, shares, parts, groups, inner, outer := down.shape[1])
    return y.view(*batch, outer)


@torch.library.custom_op("tilelang_mfma::moe", mutates_args=())
def _moe(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    parts: Sequence[Tensor | None],
    groups: Sequence[int],
    inner: int,
    outer: int,
) -> Tensor:
    (tokens, k), slots, given = x.shape, ids.numel(), list[Any](parts)
    y, count = x.new_empty(tokens, outer), len(given[0])
    if not (slots and count and k and inner and outer):
        return y.zero_()
    shapes = (inner, k), (inner, k), (outer, inner)
    readers, tensors = zip(
        *(reader_for(tuple(given[4 * i : 4 * i + 4]), groups[i], *shapes[i]) for i in range(3)),
        strict=True,
    )
    tile = tiles.for_experts(arch_for(x), readers, slots)
    choices = int32(ids if ids.dtype == torch.int32 else ids.clamp(-1, count))
    ranked, order = choices.flatten().sort(stable=True)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=x.device)
    routes = choices, shares.float().contiguous(), int32(order)
    starts = torch.searchsorted(ranked, numbers, out_int32=True)
    most = min(slots, (slots + count * (tile.rows - 1)) // tile.rows)
    spaces = choices.new_empty(most, 2), x.new_empty(slots, inner), x.new_empty(slots, outer)
    parameters = *readers, dtype_of(x), ids.shape[1], tile
    launch(experts.moe, parameters, x.contiguous(), *chain(*tensors), *routes, starts, *spaces, y)
    return y


_moe.register_fake(lambda x, *others: x.new_empty(x.shape[0], others[-1]))
