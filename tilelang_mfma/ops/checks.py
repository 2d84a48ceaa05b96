"""Checks an operator's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
MOST_INT32 = 2**31 - 1


def expect(
    name: str, tensor: Any, dtypes: Sequence[torch.dtype], shape: Sequence[Any] | None = None
) -> None:
    """Refuses any other type or shape. In `shape`, a name stands for any size."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: pass a torch.Tensor")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}: pass {' or '.join(map(str, dtypes))}")
    if shape is not None:
        expect_shape(name, tensor.shape, shape)


def expect_shape(name: str, given: Sequence[int], shape: Sequence[Any]) -> None:
    sizes = zip(shape, given, strict=False)
    if len(given) != len(shape) or not all(isinstance(n, str) or n == m for n, m in sizes):
        raise ValueError(f"{name} has shape {tuple(given)}: pass ({', '.join(map(str, shape))})")


def expect_axes(name: str, tensor: Any, dtypes: Sequence[torch.dtype], *last: Any) -> None:
    """Checks as `expect` does, with any axes before these."""
    leading = max(getattr(tensor, "ndim", 0) - len(last), 0)
    expect(name, tensor, dtypes, (*getattr(tensor, "shape", ())[:leading], *last))


def expect_together(**tensors: torch.Tensor | None) -> None:
    (first, device), *others = ((name, t.device) for name, t in tensors.items() if t is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}: move it there")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Joins all axes but the last."""
    return x if x.ndim == 2 else x[None].flatten(0, -2)


def int32(tensor: torch.Tensor) -> torch.Tensor:
    """Converts to contiguous int32. A number beyond its range is clamped, and never wraps."""
    within = tensor if tensor.dtype == torch.int32 else tensor.clamp(-MOST_INT32 - 1, MOST_INT32)
    return within.int().contiguous()


def autocast_dtype(kind: str) -> torch.dtype | None:
    """Gives the type that autocast casts to on this kind of device, or None if it is off."""
    is_enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Gives the type that the tensor has in a GEMM, under any autocast."""
    cast = autocast_dtype(tensor.device.type) if tensor.dtype in FLOATS else None
    return cast or tensor.dtype


def autocast(value: Any) -> Any:
    """Casts a tensor as autocast would for one of torch's GEMMs. Anything else passes through."""
    if isinstance(value, torch.Tensor) and torch._C._is_any_autocast_enabled():
        dtype = compute_dtype(value)
        return value if dtype == value.dtype else value.to(dtype)
    return value
