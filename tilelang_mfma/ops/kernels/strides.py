"""Makes the types of tensors whose strides may be past int32."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T


def strided(shape: Sequence[Any], strides: Sequence[Any], dtype: str) -> Any:
    """Makes a `T.StridedTensor`. A stride past int32 cannot be a constant, so the call gives it."""
    steps = [
        T.dynamic(f"stride_{axis}", "int64") if isinstance(step, int) and step >= 2**31 else step
        for axis, step in enumerate(strides)
    ]
    return T.StridedTensor(shape, steps, dtype)


def contiguous(shape: Sequence[Any], dtype: str) -> Any:
    """Makes a `T.Tensor` whose strides do not wrap where run-time sizes multiply past int32."""
    steps: list[Any] = [1]
    for size in reversed(shape[1:]):
        steps.insert(0, steps[0] * (size if isinstance(size, int) else T.cast(size, "int64")))
    return strided(shape, steps, dtype)
