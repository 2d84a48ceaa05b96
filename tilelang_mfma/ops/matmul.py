"""Implements `linear` and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops import operands, tiles
from tilelang_mfma.ops.activations import QuantizedActivation
from tilelang_mfma.ops.checks import as_matrix, autocast, expect, expect_together
from tilelang_mfma.ops.kernels import grids, matmul
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch
from tilelang_mfma.ops.operands import Activation, Operand, Weight
from tilelang_mfma.ops.registration import operator


def linear(x: Activation, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Computes `x @ weight.T + bias`, accumulated in float32, with the same bits in every run."""
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if isinstance(weight, Tensor) and weight.ndim == 1:
        return linear(x, weight[None], bias).squeeze(-1)
    if isinstance(x, QuantizedActivation) and operands.is_ordered(weight):
        x = x.dequantize(x.dtype)
    rows = operands.rows_of(x)
    k = x.shape[-1]
    w, n = operands.weight_of("weight", weight, x.dtype, "out_features", k), weight.shape[0]
    if bias is not None:
        expect("bias", bias, [x.dtype])
        bias = bias.reshape(1).expand(n) if bias.ndim < 2 and bias.numel() == 1 else bias
        expect("bias", bias, [x.dtype], (n,))
    expect_together(x=rows.anchor, weight=w.tensor, bias=bias)
    scales, zeros, order = w.extras
    if order is not None:  # Once for all, where the kernel would gather in every tile.
        rows = rows._replace(tensor=rows.tensor.index_select(-1, order[0]))
    return _linear(*rows, w.tensor, [scales, zeros, None], w.coding, bias, n, k)


def _linear_result(*inputs: Any) -> Tensor:
    return operands.empty_result(Operand(*inputs[:3]), inputs[-2])


def _keep_linear(ctx: Any, inputs: Any, output: Tensor) -> Any:
    x, w, ctx.k = Operand(*inputs[:3]), Operand(*inputs[3:6]), inputs[-1]
    ctx.codings = x.coding, w.coding
    kept = [x.tensor, *x.extras] if w.tensor.requires_grad else [None] * 3
    return *kept, w.tensor, *w.extras


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved, needed, k = ctx.saved_tensors, ctx.needs_input_grad, ctx.k
    x, w = (
        Operand(saved[0], saved[1:3], ctx.codings[0]),
        Operand(saved[3], saved[4:], ctx.codings[1]),
    )
    gradients = operands.no_gradients(ctx)
    if needed[0]:
        gradients[0] = linear(dy, operands.plain_stack(w, dy.shape[-1], k, dy.dtype)[0].mT)
    if needed[3]:
        gradients[3] = _weight_gradient(as_matrix(dy), operands.plain_rows(x, k))
    if needed[6]:
        gradients[6] = as_matrix(dy).sum(0)
    return tuple(gradients)


@operator("linear", "ops.linear", _linear_result, _linear_backward, _keep_linear)
def _linear(
    x: Tensor | None,
    x_extras: Sequence[Tensor | None],
    x_coding: str,
    weight: Tensor,
    weight_extras: Sequence[Tensor | None],
    weight_coding: str,
    bias: Tensor | None,
    n: int,
    k: int,
) -> Tensor:
    result = _linear_result(x, x_extras, x_coding, n, k)
    if not (result.numel() and k):
        return result.zero_() if bias is None else result.copy_(bias)
    y = as_matrix(result)
    rows, inputs = operands.activations_for(Operand(x, x_extras, x_coding), k)
    w, parts = operands.weights_for(Operand(weight, weight_extras, weight_coding), n, k)
    tile = tiles.for_linear(arch_for(y), rows, w, len(y))
    is_long = grids.is_long(len(y) if tile.split_k > 1 else ceil_div(len(y), tile.m))
    others = None if bias is None else bias.contiguous(), _workspace(y, tile.split_k), y
    launch(matmul.linear, (rows, w, bias is not None, tile, is_long), *inputs, *parts[:3], *others)
    return result


def _gradient_result(dy: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(dy.shape[1], x.shape[1])


def _keep_inputs(ctx: Any, inputs: Any, output: Tensor) -> Any:
    return inputs


def _gradient_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
    dy, x = ctx.saved_tensors
    return linear(x, outer), linear(dy, outer.mT)


@operator("weight_gradient", "ops.linear", _gradient_result, _gradient_backward, _keep_inputs)
def _weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    (m, n), k = dy.shape, x.shape[1]
    dw = _gradient_result(dy, x)
    if not (m and n and k):
        return dw.zero_()
    tile = tiles.for_gradient(arch_for(x), n, k, m)
    arguments = dy.contiguous(), x.contiguous(), _workspace(dw, tile.split_k), dw
    launch(matmul.weight_gradient, (n, k, dtype_of(x), tile), *arguments)
    return dw


def _workspace(result: Tensor, split_k: int) -> Tensor | None:
    return result.new_empty(split_k, *result.shape, dtype=torch.float32) if split_k > 1 else None
