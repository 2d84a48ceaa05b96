"""Implements `moe`, a mixture of experts, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.ops import expert_tiles, operands
from tilelang_mfma.ops.activations import QuantizedActivation, allocated
from tilelang_mfma.ops.checks import FLOATS, INDICES, as_matrix, autocast, expect, expect_together
from tilelang_mfma.ops.kernels import experts, grids, routing
from tilelang_mfma.ops.kernels.gating import ACTIVATIONS, Gating
from tilelang_mfma.ops.kernels.operands import FP8_BLOCK, WHOLE_ROW, Activations, Weights
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch, preset
from tilelang_mfma.ops.operands import Activation, Operand, Weight
from tilelang_mfma.ops.registration import operator

OAI_ALPHA = 1.702
_MOST_EXPERTS = 4096
"""Three counts of each then fit in LDS."""
_IDS, _SHARES, _BIASES, _SETTINGS = 12, 13, slice(14, 17), slice(17, None)
"""Where `_moe` has its arguments, after the three fields of each of four operands."""


def moe(
    x: Activation,
    gate: Weight,
    up: Weight,
    down: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = OAI_ALPHA,
) -> Tensor:
    """Computes each token's weighted sum over its experts of `down(activation(gate(x)) * up(x))`.

    Args:
        x: (..., features). If it is quantised, so are the hidden values.
        gate: (experts, intermediate, features), and so is `up`.
        down: (experts, out_features, intermediate).
        topk_ids: (..., top_k). One that is no expert's number, such as -1, adds nothing.
        topk_weights: (..., top_k).
        gate_bias: (experts, intermediate). The other biases are likewise one row for each expert.
        activation: "silu", "gelu", "gelu_tanh", or gpt-oss's "swiglu_oai", which makes the hidden
            value `gate * sigmoid(alpha * gate) * (up + 1)`.
        limit: First clamps gate(x) from above, and up(x) on both sides.
    """
    x, gate, up, down = autocast(x), autocast(gate), autocast(up), autocast(down)
    if isinstance(x, QuantizedActivation) and any(map(operands.is_ordered, (gate, up, down))):
        x = x.dequantize(x.dtype)
    rows = operands.rows_of(x)
    *batch, k = x.shape
    gates = operands.weight_of("gate", gate, x.dtype, "experts", "intermediate", k)
    count, inner, _ = gate.shape
    ups = operands.weight_of("up", up, x.dtype, count, inner, k)
    downs = operands.weight_of("down", down, x.dtype, count, "out_features", inner)
    if count > _MOST_EXPERTS:
        raise ValueError(f"gate has {count} experts: pass at most {_MOST_EXPERTS} in one call")
    expect("topk_ids", topk_ids, INDICES, (*batch, "top_k"))
    expect("topk_weights", topk_weights, FLOATS, topk_ids.shape)
    outer = down.shape[1]
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    biases = {name: autocast(bias) for name, bias in biases.items()}
    for (name, bias), size in zip(biases.items(), (inner, inner, outer), strict=True):
        if bias is not None:
            expect(name, bias, [x.dtype], (count, size))
    _check_gating(activation, limit, alpha)
    weights = {"gate": gates.tensor, "up": ups.tensor, "down": downs.tensor}
    expect_together(
        x=rows.anchor, **weights, **biases, topk_ids=topk_ids, topk_weights=topk_weights
    )
    routes = topk_ids, topk_weights
    settings = activation, limit, alpha, k, inner, outer
    return _moe(*rows, *gates, *ups, *downs, *routes, *biases.values(), *settings)


def _check_gating(activation: str, limit: float | None, alpha: float) -> None:
    if activation not in ACTIVATIONS:
        known = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation is {activation!r}: use one of {known}")
    if limit is not None and not (isinstance(limit, Real) and limit > 0):
        raise ValueError(f"limit is {limit!r}: give a positive number, or None for no clamp")
    if not (isinstance(alpha, Real) and -math.inf < alpha < math.inf):
        raise ValueError(f"alpha is {alpha!r}: give a finite number")


def _operands(inputs: Sequence[Any]) -> list[Operand]:
    """Gives x and the three weights, from the operator's first arguments."""
    return [Operand(*inputs[first : first + 3]) for first in range(0, _IDS, 3)]


def _result(*inputs: Any) -> Tensor:
    return operands.empty_result(Operand(*inputs[:3]), inputs[-1])


def _keep(ctx: Any, inputs: Any, output: Tensor) -> Any:
    given = _operands(inputs)
    ctx.layout = [(len(each.extras), each.coding) for each in given]
    ctx.settings = inputs[_SETTINGS]
    tensors = (tensor for each in given for tensor in (each.tensor, *each.extras))
    return *tensors, inputs[_IDS], inputs[_SHARES], *inputs[_BIASES]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needed, saved = ctx.needs_input_grad, iter(ctx.saved_tensors)
    if any(needed[3:_IDS:3]) or any(needed[_BIASES]):
        raise NotImplementedError(
            "ops.moe has no derivative for its weights and biases, but one needs a gradient: "
            "freeze the experts, or use torch's own operators for this step"
        )
    x, gate, up, down = (
        Operand(next(saved), [next(saved) for _ in range(extras)], coding)
        for extras, coding in ctx.layout
    )
    ids, shares, gate_bias, up_bias, down_bias = saved
    *gating, k, inner, outer = ctx.settings
    weights = (
        operands.plain_stack(weight, *shape, dy.dtype)
        for weight, shape in ((gate, (inner, k)), (up, (inner, k)), (down, (outer, inner)))
    )
    rows, batch = operands.plain_rows(x, k), dy.shape[:-1]
    dy, ids, routes = as_matrix(dy), as_matrix(ids), as_matrix(shares)
    dx, dshares = _moe_backward(rows, dy, *weights, ids, routes, gate_bias, up_bias, *gating)
    if down_bias is not None and down_bias.numel():
        chosen = ids.clamp(0, len(down_bias) - 1)
        by_bias = (dy.float() @ down_bias.float().mT).gather(1, chosen.long())
        dshares = dshares + torch.where(chosen == ids, by_bias, 0)
    gradients = operands.no_gradients(ctx)
    gradients[0] = dx.view(*batch, k) if needed[0] else None
    gradients[_SHARES] = dshares.to(shares.dtype).view(shares.shape)
    return tuple(gradients)


@operator("moe", "ops.moe", _result, _backward, _keep)
def _moe(
    x: Tensor | None,
    x_extras: Sequence[Tensor | None],
    x_coding: str,
    gate: Tensor,
    gate_extras: Sequence[Tensor | None],
    gate_coding: str,
    up: Tensor,
    up_extras: Sequence[Tensor | None],
    up_coding: str,
    down: Tensor,
    down_extras: Sequence[Tensor | None],
    down_coding: str,
    ids: Tensor,
    shares: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    limit: float | None,
    alpha: float,
    k: int,
    inner: int,
    outer: int,
) -> Tensor:
    result = _result(x, x_extras, x_coding, outer)
    if not (ids.numel() and len(gate) and outer):
        return result.zero_()
    biases = [b if b is None else b.contiguous() for b in (gate_bias, up_bias, down_bias)]
    if not (k and inner):
        _expect_no_biases(biases, len(gate))
        return result.zero_()
    y, ids, shares = as_matrix(result), as_matrix(ids), as_matrix(shares)
    rows, inputs = operands.activations_for(Operand(x, x_extras, x_coding), k)
    described = [
        operands.weights_for(Operand(gate, gate_extras, gate_coding), inner, k),
        operands.weights_for(Operand(up, up_extras, up_coding), inner, k),
        operands.weights_for(Operand(down, down_extras, down_coding), outer, inner),
    ]
    specs, parts = zip(*described, strict=True)
    sorts = expert_tiles.needs_sorting(arch_for(y), specs, len(y), ids.numel())
    spec = _spec(rows, specs, biases, Gating(activation, limit, alpha), ids, shares, sorts)
    routes, places = _routes(spec, ids, shares)
    by_place = allocated(rows, [places], y) if sorts and rows.is_quantized else [None, None]
    hidden = allocated(spec.hidden, [places], y)
    arguments = *inputs, *parts[0], *parts[1], *parts[2], *biases, *routes, *by_place, *hidden
    launch(experts.moe, (spec,), *arguments, y.new_empty(ids.numel(), outer), y)
    return result


def _expect_no_biases(biases: Sequence[Tensor | None], count: int) -> None:
    if any(bias is not None and bias.numel() for bias in biases):
        raise ValueError(
            f"the {count} experts have biases, but no features or no intermediate ones: pass "
            "weights that hold numbers"
        )


def _spec(
    x: Activations,
    weights: Sequence[Weights],
    biases: Sequence[Tensor | None],
    gating: Gating,
    ids: Tensor,
    shares: Tensor,
    sorts: bool,
) -> experts.ExpertsSpec:
    (gate, up, down), arch, slots = weights, arch_for(ids), ids.numel()
    # A tile has only a part of each row, so a scale for the whole row would take another launch.
    hidden = replace(x, k=gate.n, group=(x.group or FP8_BLOCK) if x.is_quantized else WHOLE_ROW)
    pair = expert_tiles.for_experts(arch, x, hidden, weights, sorts * slots / gate.experts)
    return experts.ExpertsSpec(
        *(x, hidden, gate, up, down),
        has_biases=tuple(bias is not None for bias in biases),
        gating=gating,
        top_k=ids.shape[1],
        choice_dtype=dtype_of(ids),
        share_dtype=dtype_of(shares),
        tiles=pair,
        chunks=routing.chunks_for(slots) if sorts else 0,
        xcds=arch.xcds,
        is_long=grids.is_long(routing.most_tiles(slots, gate.experts, pair[0].m), len(ids)),
    )


def _routes(spec: experts.ExpertsSpec, ids: Tensor, shares: Tensor) -> tuple[list[Any], int]:
    """Gives the choices and shares by slot and room to sort them, and counts the tiles' rows."""
    given, rows = [ids.contiguous().view(-1), shares.contiguous().view(-1)], spec.tiles[0].m
    if not spec.chunks:
        return [*given, None, None, None, None], ids.numel() * rows
    most = routing.most_tiles(ids.numel(), spec.gate.experts, rows)
    shapes = (spec.chunks, spec.gate.experts), (most * rows,), (most, 2), (1,)
    return [*given, *(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)], most * rows


def _gradients(x: Tensor, dy: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(others[3].shape, dtype=torch.float32)


@operator("moe_backward", "the backward pass of ops.moe", _gradients)
def _moe_backward(
    x: Tensor,
    dy: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    limit: float | None,
    alpha: float,
) -> tuple[Tensor, Tensor]:
    """Gives the gradients of x and the shares, but for what `down_bias` adds to the second."""
    dx, dshares = _gradients(x, dy, gate, up, down, ids)
    if not (ids.numel() and gate.numel() and down.numel()):
        return dx.zero_(), dshares.zero_()
    rows, inputs = operands.activations_for(operands.rows_of(x), x.shape[1])
    stacks = (operands.weight_of("", w, x.dtype, *w.shape) for w in (gate, up, down))
    specs, parts = zip(*(operands.weights_for(w, *w.tensor.shape[1:]) for w in stacks), strict=True)
    biases = [b if b is None else b.contiguous() for b in (gate_bias, up_bias, None)]
    spec = _spec(rows, specs, biases, Gating(activation, limit, alpha), ids, shares, True)
    routes, places = _routes(spec, ids, shares)
    hidden = (x.new_empty(places, spec.hidden.k) for _ in range(2))
    by_tile = dshares.new_empty(ids.numel(), math.ceil(spec.hidden.k / spec.tiles[0].n))
    preset(by_tile, 0)  # A slot with no expert is in no tile.
    arguments = (
        inputs[0],
        dy.contiguous(),
        *(each[0] for each in parts),
        *biases[:2],
        *routes,
        *hidden,
    )
    launch(experts.moe_backward, (spec,), *arguments, x.new_empty(ids.numel(), rows.k), dx, by_tile)
    return dx, by_tile.sum(1).view(ids.shape)
