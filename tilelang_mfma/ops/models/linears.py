"""Puts linear layers on `ops.linear`, keeping each module with its parameters and hooks."""

from __future__ import annotations

import contextlib
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import pytorch_utils

from tilelang_mfma import ops
from tilelang_mfma.ops.checks import HALVES, autocast, compute_dtype
from tilelang_mfma.ops.models.fallbacks import (
    dtype_obstacle,
    warn_of_call,
    weight_obstacle,
)


class Linear(nn.Linear):
    """`torch.nn.Linear` on `ops.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is (in_features, out_features), on `ops.linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias)


class QuantizedLinear(nn.Linear):
    """A linear layer whose weight is a `QuantizedWeight`."""

    activation_format: str | None
    compute_dtype: torch.dtype
    """The model's dtype, under the name that peft reads to make an adapter."""

    def forward(self, input: Tensor) -> Tensor:
        x = as_half(input)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        y = ops.linear(quantized(x, self.activation_format), self.weight, bias)
        return y.to(compute_dtype(input))


_OURS: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: Linear, pytorch_utils.Conv1D: Conv1D}
KINDS = tuple(_OURS)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if obstacle := dtype_obstacle(x, weight, bias):
        warn_of_call(obstacle)
        return nn.functional.linear(x, weight, bias)
    return ops.linear(x, weight, bias)


def as_half(x: Tensor) -> Tensor:
    """Gives the 16-bit input of a quantised weight, which torch has no wider GEMM for."""
    x = autocast(x)
    return x if x.dtype in HALVES else x.bfloat16()


def quantized(x: Tensor, format: str | None) -> Any:
    """Quantises activations, if the checkpoint has a format for them."""
    return x if format is None else ops.quantize(x, format)


def is_plain(module: nn.Module) -> bool:
    return type(module) in _OURS


def make_quantized(module: Any, dtype: torch.dtype) -> None:
    """Turns a plain linear layer into a `QuantizedLinear`, which has yet to get its weight."""
    if isinstance(module, pytorch_utils.Conv1D):
        module.in_features, module.out_features = module.nx, module.nf
    module.__class__, module.compute_dtype = QuantizedLinear, dtype


def patch(module: Any) -> str | None:
    """Patches a module of one of the `KINDS`, or says why it cannot."""
    if isinstance(module, (*_OURS.values(), QuantizedLinear)):
        return None
    theirs = next(kind for kind in KINDS if isinstance(module, kind))
    if type(module).forward is not theirs.forward:
        return f"{type(module).__name__} has a forward of its own"
    if hasattr(module, "quantization_scheme") and type(module) is nn.Linear:
        module.__class__ = Linear  # That package's wrapper calls the class's forward.
        return "compressed-tensors dequantises it first: pass the checkpoint's folder or hub name"
    if obstacle := weight_obstacle(getattr(module, "weight", None)):
        return obstacle
    forward = MethodType(_OURS[theirs].forward, module)
    if "forward" in vars(module):
        if not _rebind(module, MethodType(theirs.forward, module), forward):
            return "its forward has been replaced"
    elif type(module) is not theirs:  # FSDP and parametrizations rely on the class that they made.
        module.forward = forward
    if type(module) is theirs:
        module.__class__ = _OURS[theirs]
    return None


def _rebind(module: nn.Module, old: MethodType, new: MethodType) -> bool:
    """Makes the wrappers around a module's forward call `new`, and tells whether they now do.

    accelerate's hooks keep the method that they wrap in an attribute, and the tensor parallelism of
    `transformers` keeps it in a closure.
    """
    is_found = False

    def rebound(value: Any, depth: int = 4) -> Any:
        nonlocal is_found
        if isinstance(value, MethodType) and value in (old, new):
            is_found = True
            return new
        if isinstance(value, FunctionType) and depth:
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    cell.cell_contents = rebound(cell.cell_contents, depth - 1)
        return value

    vars(module).update({name: rebound(value) for name, value in vars(module).items()})
    return is_found
