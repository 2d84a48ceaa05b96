"""Values are float64, int64 or bool, and each is checked against the type it stands for.

A constant of 2**63 or more is uint64, and can only be stored.
"""

import functools
import re

import ml_dtypes
import numpy as np


class Undefined(Exception):
    """The program has no one exact result."""


@functools.cache
def components(dtype):
    """The scalar type, and the axis that a vector type adds: `float32x2` is `float32` and (2,)."""
    vector = re.fullmatch(r"(.+)x(\d+)", dtype)
    return (vector[1], (int(vector[2]),)) if vector else (dtype, ())


@functools.cache
def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def is_float(dtype):
    return "float" in dtype


def widened(values, dtype):
    wide = bool if dtype == "bool" else np.float64 if is_float(dtype) else np.int64
    return np.asarray(values).astype(wide, copy=False)


def exactly(values, dtype):
    """The values as `dtype` has them, which must be without loss."""
    values = np.asarray(values)
    if dtype == "bool":
        return values != 0
    if dtype == "uint64" and values.dtype == np.uint64:
        return values
    held = widened(values.astype(numpy_type(dtype)), dtype)
    if (held != values).any() or (dtype == "uint64" and (values < 0).any()):
        raise Undefined(f"a value does not fit {dtype}")
    return held


def nearest(value, dtype):
    return widened(np.asarray(value).astype(numpy_type(dtype)), dtype)


def quantum(values):
    """The largest power of two, up to 1, of which every value is a multiple."""
    if not np.isfinite(values).all():
        raise Undefined("a sum has an infinite term")
    step = 1.0
    while (np.rint(values / step) != values / step).any():
        step /= 2
    return step


def require_exact_sum(magnitude, step, dtype):
    """Multiples of `step`, whose sizes add up to `magnitude`, must have one sum in any order."""
    if is_float(dtype):
        limit = step * 2.0 ** (ml_dtypes.finfo(numpy_type(dtype)).nmant + 1)
    else:
        limit = np.iinfo(numpy_type(dtype)).max
    if np.max(magnitude, initial=0) > limit:
        raise Undefined(f"a sum may not fit {dtype}")
