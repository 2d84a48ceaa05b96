"""Implements `quantize`, and holds the activations that it gives."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.device.formats import E4M3_FNUZ, FLOAT4, SCALE_BLOCK
from tilelang_mfma.intrinsics.preshuffle import unshuffled
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.checks import HALVES, as_matrix, autocast, expect_axes
from tilelang_mfma.ops.kernels import grids
from tilelang_mfma.ops.kernels import quantize as kernels
from tilelang_mfma.ops.kernels.operands import FP8_BLOCK, WHOLE_ROW, Activations
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch
from tilelang_mfma.ops.registration import operator, refuse_tangents
from tilelang_mfma.ops.weight_parts import e2m1_values, powers

GROUPS = {
    "fp8": WHOLE_ROW,
    "int8": WHOLE_ROW,
    "fp8_block": FP8_BLOCK,
    "mxfp8": SCALE_BLOCK,
    "mxfp4": SCALE_BLOCK,
}
_PORTABLE = {"int8": "int8", "mxfp8": "float8_e4m3fn", "mxfp4": FLOAT4}
"""The numbers of the formats that are the same on every chip."""


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedActivation:
    """What `quantize` gives, for `linear` and `moe` to take in place of `x`."""

    format: str
    dtype: torch.dtype
    """Of the tensor that it stands for, and so of the results."""
    _type: str
    """Of the numbers."""
    _k: int
    _numbers: Tensor
    _scales: Tensor
    _source: Tensor | None
    """The tensor that it was made from, if that needs a gradient."""

    def __repr__(self) -> str:
        return f"QuantizedActivation(format={self.format!r}, shape={tuple(self.shape)})"

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._numbers.shape[:-1], self._k))

    @property
    def device(self) -> torch.device:
        return self._numbers.device

    def contents(self) -> tuple[Hashable, Iterable[Any]]:
        """Gives all that an operator reads of it."""
        key = self.format, self.dtype, self._type, self._k
        return key, (self._numbers, self._scales, self._source)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the tensor that it stands for. Its gradient passes straight through to `x`."""
        spec = Activations(self._k, self._type, GROUPS[self.format], "")
        values = dequantized(spec, self._numbers, self._scales, dtype).view(self.shape)
        return (
            values
            if self._source is None
            else values + (self._source - self._source.detach()).to(dtype)
        )


def dequantized(spec: Activations, numbers: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Gives the matrix that the numbers' rows stand for."""
    numbers, wide = as_matrix(numbers), torch.promote_types(dtype, torch.float32)
    if spec.numbers == FLOAT4:
        values = e2m1_values(numbers, wide)
    else:
        values = numbers.view(getattr(torch, spec.numbers)).to(wide)
    factors = (powers(unshuffled(scales), wide) if spec.is_mx else scales.mT)[: len(values)]
    spread = factors.repeat_interleave(spec.group, -1)[:, : spec.k] if spec.group else factors
    return (values[:, : spec.k] * spread).to(dtype)


def quantize(x: Tensor, format: str) -> QuantizedActivation:
    """Quantises activations along their last axis, so that GEMMs run at the 8- or 4-bit rate.

    Args:
        format: "fp8" or "int8", with a scale for each row; "fp8_block", with one for each 128
            numbers; "mxfp8" or "mxfp4", with a power of two for each 32.
    """
    x = autocast(x)
    expect_axes("x", x, HALVES, "features")
    if not isinstance(format, str) or format not in GROUPS:
        raise ValueError(f"format is {format!r}: use one of {', '.join(map(repr, GROUPS))}")
    refuse_tangents("ops.quantize", [x])
    kind = _PORTABLE.get(format) or _native_fp8(x.device)
    numbers, scales = _quantize(x.detach(), kind, GROUPS[format])
    source = x if x.requires_grad and torch.is_grad_enabled() else None
    return QuantizedActivation(format, x.dtype, kind, x.shape[-1], numbers, scales, source)


@torch.compiler.assume_constant_result
def _native_fp8(device: torch.device) -> str:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        arch = arch_for(torch.empty(0, device=device))
    return "float8_e4m3fnuz" if E4M3_FNUZ.native_on(arch) else "float8_e4m3fn"


def allocated(spec: Activations, batch: Sequence[int], like: Tensor) -> list[Any]:
    """Allocates the numbers and any scales of rows with these leading axes."""
    arrays = spec.arrays(*batch)
    return [array and like.new_empty(array[0], dtype=getattr(torch, array[1])) for array in arrays]


def _results(x: Tensor, kind: str, group: int) -> tuple[Tensor, Tensor]:
    spec = Activations(x.shape[-1], kind, group, dtype_of(x))
    numbers, scales = allocated(spec, x.shape[:-1], x)
    return numbers, scales


@operator("quantize", "ops.quantize", _results)
def _quantize(x: Tensor, kind: str, group: int) -> tuple[Tensor, Tensor]:
    numbers, scales = _results(x, kind, group)
    if not x.numel():
        return numbers, scales.zero_()
    spec, rows = Activations(x.shape[-1], kind, group, dtype_of(x)), as_matrix(x)
    is_long = grids.is_long(ceil_div(spec.scaled_rows(len(rows)), kernels.tile_of(spec)[0]))
    launch(
        kernels.quantize, (spec, is_long), rows.contiguous(), numbers.view(len(rows), -1), scales
    )
    return numbers, scales
