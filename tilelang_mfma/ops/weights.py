"""Holds weights as the kernels take them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tilelang_mfma.device.formats import SCALE_BLOCK
from tilelang_mfma.intrinsics.preshuffle import unshuffled
from tilelang_mfma.ops.checks import expect
from tilelang_mfma.ops.kernels import readers
from tilelang_mfma.ops.launching import dtype_of

VERSION = 1
_READERS: dict[torch.dtype, Any] = {torch.int32: readers.Int4, torch.uint8: readers.Mxfp4}
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float).tolist()

WeightParts = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""The numbers, scales, zero points and order of columns, each with a first axis of experts."""


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix of (out_features, in_features), or a stack of them, from a `load_` function."""

    shape: tuple[int, ...]
    _group: int
    """Numbers along K that share a scale."""
    _parts: WeightParts
    version: int

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={self.shape}, device={self.device})"

    @property
    def device(self) -> torch.device:
        return self._parts[0].device

    def to(self, device: torch.device | str) -> QuantizedWeight:
        moved: Any = tuple(p if p is None else p.to(torch.device(device)) for p in self._parts)
        return replace(self, _parts=moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the matrix that it stands for."""
        _check_version(self)
        *_, n, k = self.shape
        return dequantized(self._parts, self._group, n, k, dtype).reshape(self.shape)


torch.serialization.add_safe_globals([QuantizedWeight])
Weight = torch.Tensor | QuantizedWeight


def _check_version(weight: QuantizedWeight) -> None:
    if weight.version != VERSION:
        raise ValueError(
            f"the weight has format version {weight.version}, and this release reads {VERSION}: "
            "upgrade tilelang-mfma, or load the checkpoint again"
        )


def taken_apart(
    name: str, weight: Weight, dtype: torch.dtype, *shape: Any
) -> tuple[WeightParts, int]:
    """Checks it as `expect` does, and gives its parts and its group, which is 0 if it has none."""
    if not isinstance(weight, QuantizedWeight):
        expect(name, weight, [dtype], shape)
        return (weight if weight.ndim == 3 else weight[None], None, None, None), 0
    _check_version(weight)
    expect(name, torch.empty(weight.shape, dtype=dtype, device="meta"), [dtype], shape)
    return weight._parts, weight._group


def reader_for(
    parts: WeightParts, group: int, n: int, k: int
) -> tuple[readers.Reader, WeightParts]:
    """Picks the reader and its tensors. A matrix is copied only if no axis is contiguous."""
    numbers, scales, zeros, order = parts
    if scales is None:
        is_transposed = not _has_rows(numbers) and _has_rows(numbers.mT)
        if not _has_rows(numbers := numbers.mT if is_transposed else numbers):
            numbers = numbers.clone(memory_format=torch.contiguous_format)
        layout = dtype_of(numbers), numbers.stride(), is_transposed
        return readers.Dense(len(numbers), n, k, *layout), (numbers, None, None, None)
    kind = _READERS.get(numbers.dtype, readers.Fp8)
    types = dtype_of(numbers), dtype_of(scales)
    numbers = numbers.view(torch.uint8) if kind is readers.Fp8 else numbers
    reader = kind(len(numbers), n, k, group, *types, order is not None)
    return reader, (numbers, scales, zeros, order)


def _has_rows(stack: torch.Tensor) -> bool:
    """Whether each row is contiguous, and apart from the others."""
    return stack.stride(2) == 1 and min(stack.stride()[:2]) >= stack.shape[2]


def fields(words: torch.Tensor) -> torch.Tensor:
    """Unpacks the 4-bit fields of each element, lowest first, along the last axis."""
    halves = words.contiguous().view(torch.uint8)
    return torch.stack([halves & 15, halves >> 4], -1).flatten(-2)


def dequantized(parts: WeightParts, group: int, n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    codes, scales, zeros, order = parts
    assert scales is not None
    numbers, wide = unshuffled(codes)[:, :n], torch.promote_types(dtype, torch.float32)

    def spread(by_group: torch.Tensor) -> torch.Tensor:
        return by_group.mT.repeat_interleave(group, -1)[..., :k].to(wide)

    if zeros is not None:
        matrix = (fields(numbers)[..., :k] - spread(zeros)) * spread(scales)
    elif codes.dtype == torch.uint8:
        values = torch.tensor(_E2M1, dtype=wide, device=codes.device)
        exponents = unshuffled(scales)[:, :n, : k // SCALE_BLOCK].mT
        powers = torch.where(exponents == 255, torch.nan, torch.exp2(exponents.to(wide) - 127))
        matrix = values[fields(numbers)[..., :k].int()] * spread(powers)
    else:
        matrix = numbers[..., :k].to(wide) * spread(scales)
    if order is not None:
        matrix = matrix.take_along_dim(order.argsort(-1)[:, None], -1)
    return matrix.to(dtype)
