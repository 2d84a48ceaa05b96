"""Narrow number formats, and their packing into registers."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from tilelang_mfma.arch import Arch

_DTYPES: dict[str, Any] = {
    "f64": np.float64,
    "f32": np.float32,
    "xf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn,
    "fp4": ml_dtypes.float4_e2m1fn,
}
_EIGHT_BIT: dict[str | None, dict[str, Any]] = {
    "fnuz": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "ocp": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
    None: {},
}


def dtype_of(name: str, arch: Arch) -> np.dtype:
    """The type that a name in a mnemonic means on this chip."""
    return np.dtype((_DTYPES | _EIGHT_BIT[arch.fp8])[name])


def width_of(name: str) -> int:
    return int(name.lstrip("bfipx"))


@cache
def values_of(dtype: np.dtype) -> np.ndarray:
    """The float64 value of each code of a type of at most 16 bits."""
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float64)


def decode(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (
        values_of(dtype).take(codes)
        if dtype.itemsize <= 2
        else codes.view(dtype).astype(np.float64)
    )


def encode(values: np.ndarray, dtype: np.dtype, saturate: Any = False) -> np.ndarray:
    """Rounds to nearest even. Finite values that overflow become the largest if `saturate`."""
    if np.any(saturate):
        largest = float(ml_dtypes.finfo(dtype).max)
        clips = saturate & np.isfinite(values)
        values = np.where(clips, np.clip(values, -largest, largest), values)
    return values.astype(dtype).view(f"u{dtype.itemsize}")


def by_lane(words: np.ndarray) -> np.ndarray:
    """Copies registers (count, waves, lanes) to a new array (waves, lanes, count)."""
    lanes = np.empty((*words.shape[1:], len(words)), words.dtype)
    for n, word in enumerate(words):  # One transposed copy would have a far shorter inner loop.
        lanes[..., n] = word
    return lanes


def split(words: np.ndarray, width: int) -> np.ndarray:
    """Splits the last axis into codes of `width` bits, low bits first."""
    if width >= 8:
        return words.view(f"u{width // 8}")
    octets = words.view(np.uint8)
    if width == 4:
        codes = [octets & 15, octets >> 4]
    else:
        a, b, c = (octets[..., n::3] for n in range(3))
        codes = [a & 63, a >> 6 | (b & 15) << 2, b >> 4 | (c & 3) << 4, c >> 2]
    return np.stack(codes, axis=-1).reshape(*octets.shape[:-1], -1)


def unpack(words: np.ndarray, width: int) -> np.ndarray:
    """Splits registers (count, waves, lanes) into codes (waves, lanes, elements)."""
    return split(by_lane(words), width)


def pack(codes: np.ndarray, width: int) -> np.ndarray:
    """The inverse of `unpack`. A last register that is not filled is padded with zeros."""
    octets = np.ascontiguousarray(codes).view(np.uint8)
    if width < 8:
        bits = np.unpackbits(octets[..., None], axis=-1, count=width, bitorder="little")
        octets = np.packbits(bits.reshape(*codes.shape[:2], -1), axis=-1, bitorder="little")
    if spare := -octets.shape[-1] % 4:
        octets = np.concatenate([octets, np.zeros((*codes.shape[:2], spare), np.uint8)], axis=-1)
    return octets.view(np.uint32).transpose(2, 0, 1)


def power_of_two(exponents: np.ndarray) -> np.ndarray:
    """The value of E8M0 scale bytes."""
    return decode(exponents, np.dtype(ml_dtypes.float8_e8m0fnu))
