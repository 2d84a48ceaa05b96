"""Implements `linear` and its gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops import tiles
from tilelang_mfma.ops.checks import HALVES, autocast, expect, expect_axes, expect_together
from tilelang_mfma.ops.kernels import grids, matmul
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch
from tilelang_mfma.ops.registration import operator
from tilelang_mfma.ops.weights import Weight, dequantized, reader_for, taken_apart


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Computes `x @ weight.T + bias`, accumulated in float32, with the same bits in every run."""
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    expect_axes("x", x, HALVES, "in_features")
    if isinstance(weight, Tensor) and weight.ndim == 1:
        return linear(x, weight[None], bias).squeeze(-1)
    *batch, k = x.shape
    (numbers, scales, zeros, order), group = taken_apart(
        "weight", weight, x.dtype, "out_features", k
    )
    n = weight.shape[0]
    if bias is not None:
        expect("bias", bias, [x.dtype])
        bias = bias.reshape(1).expand(n) if bias.ndim < 2 and bias.numel() == 1 else bias
        expect("bias", bias, [x.dtype], (n,))
    expect_together(x=x, weight=numbers, bias=bias)
    rows = x.reshape(math.prod(batch), k)
    rows = rows if order is None else rows.index_select(1, order[0])
    return _linear(rows, numbers, bias, scales, zeros, group, n).view(*batch, n)


def _linear_result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], others[-1])


def _keep_linear(ctx: Any, inputs: Any, output: Tensor) -> Any:
    x, numbers, _, scales, zeros, ctx.group, _ = inputs
    ctx.k = x.shape[1]
    return x if ctx.needs_input_grad[1] else None, numbers, scales, zeros


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, numbers, scales, zeros), needed = ctx.saved_tensors, ctx.needs_input_grad
    if needed[0] and scales is not None:
        numbers = dequantized(
            (numbers, scales, zeros, None), ctx.group, dy.shape[1], ctx.k, dy.dtype
        )
    dx = linear(dy, numbers[0].mT) if needed[0] else None
    dw = _weight_gradient(dy, x)[None] if needed[1] else None
    return dx, dw, dy.sum(0) if needed[2] else None, None, None, None, None


@operator("linear", "ops.linear", _linear_result, _linear_backward, _keep_linear)
def _linear(
    x: Tensor,
    numbers: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    zeros: Tensor | None,
    group: int,
    n: int,
) -> Tensor:
    (m, k), y = x.shape, _linear_result(x, n)
    if not (m and n and k):
        return y.zero_() if bias is None else y.copy_(bias)
    reader, parts = reader_for((numbers, scales, zeros, None), group, n, k)
    tile = tiles.for_linear(arch_for(x), reader, m)
    is_long = grids.is_long(m if tile.split_k > 1 else ceil_div(m, tile.m))
    parameters = reader, dtype_of(x), bias is not None, tile, is_long
    bias = None if bias is None else bias.contiguous()
    launch(
        matmul.linear, parameters, x.contiguous(), *parts[:3], bias, _workspace(y, tile.split_k), y
    )
    return y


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
