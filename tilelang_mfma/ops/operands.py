"""Takes a GEMM's operands apart into what a `torch.library` operator can take: tensors and text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tilelang_mfma.ops import activations, weights
from tilelang_mfma.ops.activations import GROUPS, QuantizedActivation
from tilelang_mfma.ops.checks import (
    HALVES,
    as_matrix,
    dtype_name,
    expect,
    expect_axes,
    expect_shape,
)
from tilelang_mfma.ops.kernels.operands import WHOLE_ROW, Activations, Weights
from tilelang_mfma.ops.launching import dtype_of
from tilelang_mfma.ops.weight_parts import PACKED
from tilelang_mfma.ops.weights import QuantizedWeight

Activation = Tensor | QuantizedActivation
Weight = Tensor | QuantizedWeight
Extras = Sequence[Tensor | None]
"""An operand's other tensors, which have no gradients."""


class Operand(NamedTuple):
    tensor: Any
    """What autograd sees: a plain operand, a weight's numbers, or a quantised x's source."""
    extras: Extras
    """A quantised x's numbers and scales, or a weight's scales, zero points and order."""
    coding: str
    """An x's dtype or a weight's format, then the type of the numbers, and their group."""

    @property
    def anchor(self) -> Any:
        """Gives one of its tensors, to tell the device by."""
        return self.extras[0] if self.tensor is None else self.tensor

    @property
    def fields(self) -> tuple[str, str, int]:
        first, numbers, group = self.coding.split()
        return first, numbers, int(group)


def rows_of(x: Activation) -> Operand:
    """Checks activations. They keep their leading axes, as each view is a node for autograd."""
    if not isinstance(x, QuantizedActivation):
        expect_axes("x", x, HALVES, "features")
        return Operand(x, [None, None], f"{dtype_of(x)} {dtype_of(x)} {WHOLE_ROW}")
    coding = f"{dtype_name(x.dtype)} {x._type} {GROUPS[x.format]}"
    return Operand(x._source, [x._numbers, x._scales], coding)


def empty_result(x: Operand, columns: int) -> Tensor:
    """Allocates rows with the leading axes, type and device of these activations."""
    return x.anchor.new_empty(*x.anchor.shape[:-1], columns, dtype=getattr(torch, x.fields[0]))


def weight_of(name: str, weight: Weight, dtype: torch.dtype, *shape: Any) -> Operand:
    """Checks a weight as `expect` does."""
    if not isinstance(weight, QuantizedWeight):
        expect(name, weight, [dtype], shape)
        return Operand(weight, [None] * 3, f"plain {dtype_of(weight)} {WHOLE_ROW}")
    expect_shape(name, weight.shape, shape)
    numbers, *extras = weight._parts
    coding = f"{weight.format} {PACKED.get(weight.format) or dtype_of(numbers)} {weight._group}"
    return Operand(
        numbers.view(torch.uint8) if numbers.is_floating_point() else numbers, extras, coding
    )


def is_ordered(weight: Weight) -> bool:
    """Whether it takes the columns of x in an order of its own, which would break x's groups."""
    return isinstance(weight, QuantizedWeight) and weight._parts[3] is not None


def activations_for(x: Operand, k: int) -> tuple[Activations, Extras]:
    """Describes activations to a kernel, and gives their tensors."""
    dtype, numbers, group = x.fields
    spec = Activations(k, numbers, group, dtype)
    rows = x.extras[0] if spec.is_quantized else x.tensor
    return spec, (as_matrix(cast(Tensor, rows)).contiguous(), x.extras[1])


def weights_for(weight: Operand, n: int, k: int) -> tuple[Weights, Extras]:
    """Describes a weight to a kernel, and gives its tensors: a copy, if no axis is contiguous."""
    (_, numbers, group), (scales, zeros, order) = weight.fields, weight.extras
    stack = _stack(weight)
    common = k, numbers, group, len(stack), n
    if scales is not None:
        types = dtype_of(scales), None if zeros is None else dtype_of(zeros)
        return Weights(*common, *types, order is not None), (stack, *weight.extras)
    is_transposed = not _has_rows(stack) and _has_rows(stack.mT)
    if not _has_rows(stack := stack.mT if is_transposed else stack):
        stack = stack.clone(memory_format=torch.contiguous_format)
    spec = Weights(*common, strides=stack.stride(), is_transposed=is_transposed)
    return spec, (stack, *weight.extras)


def _stack(weight: Operand) -> Tensor:
    """Gives its tensor with a first axis of experts."""
    return weight.tensor[None] if weight.tensor.ndim == 2 else weight.tensor


def _has_rows(stack: Tensor) -> bool:
    """Whether each row is contiguous, and apart from the others."""
    return stack.stride(2) == 1 and min(stack.stride()[:2]) >= stack.shape[2]


def no_gradients(ctx: Any) -> list[Any]:
    """Gives None for each input. torch wants a list of those for extras that are all tensors."""
    return [[None] * len(each) if isinstance(each, list) else None for each in ctx.needs_input_grad]


def plain_rows(x: Operand, k: int) -> Tensor:
    """Gives the matrix that activations stand for, as a backward pass takes it."""
    dtype, kind, group = x.fields
    numbers, scales = x.extras
    if numbers is None or scales is None:
        return as_matrix(x.tensor)
    spec = Activations(k, kind, group, dtype)
    return activations.dequantized(spec, numbers, scales, getattr(torch, dtype))


def plain_stack(weight: Operand, n: int, k: int, dtype: torch.dtype) -> Tensor:
    """Gives the matrices that a weight stands for, as a backward pass takes them."""
    format, kind, group = weight.fields
    if format == "plain":
        return _stack(weight)
    numbers = weight.tensor if format in PACKED else weight.tensor.view(getattr(torch, kind))
    parts: Any = numbers, *weight.extras
    return weights.dequantized(format, parts, group, n, k, dtype)
