"""Says what is left to the model's own code, and why."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tilelang_mfma.ops.checks import HALVES, compute_dtype

_PLAIN = (Tensor, torch.nn.Parameter, DTensor)


class Unserved(NamedTuple):
    """A part of a model that the operators do not run as it is."""

    name: str
    reason: str


def warn_of_parts(parts: Iterable[Unserved]) -> None:
    """Gives one warning, with a line for each reason, to the caller of `patch_model`."""
    names: dict[str, list[str]] = {}
    for part in parts:
        names.setdefault(part.reason, []).append(part.name)
    lines = [
        f"\n- {first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in names.items()
    ]
    if lines:
        warnings.warn(f"ops.patch_model cannot serve everything:{''.join(lines)}", stacklevel=3)


@torch.compiler.assume_constant_result  # So Dynamo warns as it traces, with no graph break.
def warn_of_call(reason: str) -> None:
    """Warns from one place, so that Python shows each reason once, however many layers have it."""
    warnings.warn(f"ops.patch_model leaves some calls to torch: {reason}", stacklevel=1)


def dtype_obstacle(first: Tensor, *others: Tensor | None) -> str | None:
    """Says why these cannot be one operator's operands, if their types are the reason."""
    if first.dtype in HALVES and all(t is None or t.dtype == first.dtype for t in others):
        return None
    dtype = compute_dtype(first)
    if dtype not in HALVES:
        return f"they are in {dtype}: use bfloat16, float16 or autocast"
    for other in others:
        if other is not None and compute_dtype(other) != dtype:
            return f"they mix {dtype} and {other.dtype}"
    return None


def weight_obstacle(weight: object) -> str | None:
    """Says why a weight is not a plain matrix of floats, as when another package quantised it."""
    if not isinstance(weight, Tensor) or (type(weight) in _PLAIN and weight.dtype.itemsize > 1):
        return None
    kind = weight.dtype if type(weight) in _PLAIN else type(weight).__name__
    return f"its weight is stored as {kind}: try passing the checkpoint's folder or hub name"
