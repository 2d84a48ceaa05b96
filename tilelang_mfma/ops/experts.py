"""Implements `moe`, a mixture of experts."""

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
from tilelang_mfma.ops.kernels import experts, grids
from tilelang_mfma.ops.launching import dtype_of, launch
from tilelang_mfma.ops.registration import operator
from tilelang_mfma.ops.weights import Weight, reader_for, taken_apart


def moe(
    x: Tensor, gate: Weight, up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Computes each token's weighted sum over its experts of `down(silu(gate(x)) * up(x))`.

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
    parts, groups = [*gates[0][1:], *ups[0][1:], *downs[0][1:]], [gates[1], ups[1], downs[1]]
    weights = {"gate": gates[0][0], "up": ups[0][0], "down": downs[0][0]}
    expect_together(x=x, **weights, topk_ids=topk_ids, topk_weights=topk_weights)
    rows, ids, shares = (t[None].flatten(0, -2) for t in (x, topk_ids, topk_weights))
    y = _moe(rows, ids, shares, *weights.values(), parts, groups, inner, outer := down.shape[1])
    return y.view(*batch, outer)


def _result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], others[-1])


@operator("moe", "ops.moe", _result)
def _moe(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    parts: Sequence[Tensor | None],
    groups: Sequence[int],
    inner: int,
    outer: int,
) -> Tensor:
    """Runs the experts. `parts` has all of the weights but the numbers, which autograd sees."""
    (tokens, k), slots, count, y = x.shape, ids.numel(), len(gate), _result(x, outer)
    if not (slots and count and k and inner and outer):
        return y.zero_()
    shapes = (inner, k), (inner, k), (outer, inner)
    given: Any = [(w, *parts[3 * i : 3 * i + 3]) for i, w in enumerate((gate, up, down))]
    readers, tensors = zip(
        *(reader_for(given[i], groups[i], *shapes[i]) for i in range(3)), strict=True
    )
    tile = tiles.for_experts(readers, slots)
    choices = int32(ids)
    ranked, order = choices.flatten().sort(stable=True)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=x.device)
    routes = choices, shares.float().contiguous(), int32(order)
    starts = torch.searchsorted(ranked, numbers, out_int32=True)
    most = min(slots, (slots + count * (tile.m - 1)) // tile.m)
    spaces = choices.new_empty(most, 2), x.new_empty(slots, inner), x.new_empty(slots, outer)
    parameters = *readers, dtype_of(x), ids.shape[1], tile, grids.is_long(most, tokens)
    launch(experts.moe, parameters, x.contiguous(), *chain(*tensors), *routes, starts, *spaces, y)
    return y
