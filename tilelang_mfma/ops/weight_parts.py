"""Says which tensors hold a quantised weight of each format, and how their bits are read."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilelang_mfma.device.formats import FLOAT4, SCALE_BLOCK
from tilelang_mfma.ops.checks import FLOATS, dtype_name, expect, expect_together
from tilelang_mfma.ops.kernels.operands import FP8_BLOCK, Weights

WeightParts = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""The tensors that `PART_NAMES` names, each with a first axis of experts."""

PART_NAMES = "numbers", "scales", "zeros", "order"
"""Column j of the numbers is column `order[j]` of the matrix."""

OCP, FNUZ = E4M3S = torch.float8_e4m3fn, torch.float8_e4m3fnuz
INTEGER_GROUPS = 32, 64, 128

PACKED = {"int4": "uint4", "mxfp4": FLOAT4}
"""The types of the numbers that share an element."""

_FORMATS: dict[str, tuple[Sequence[torch.dtype], Sequence[int]]] = {
    "int4": ([torch.int32], INTEGER_GROUPS),
    "int8": ([torch.int8], [0, *INTEGER_GROUPS]),
    "fp8": (E4M3S, [0]),
    "fp8_block": (E4M3S, [FP8_BLOCK]),
    "mxfp4": ([torch.uint8], [SCALE_BLOCK]),
    "mxfp8": ([OCP], [SCALE_BLOCK]),
}
"""The dtypes that may hold the numbers, and the sizes of a group."""

_ZERO_POINTS = {"int4": torch.uint8, "int8": torch.int8}
_MINUS_ZERO, _MAGNITUDE = 0x80, 0x7F
_E8M0_BIAS, _E8M0_NAN = 127, 255


def check_parts(format: str, shape: Sequence[int], group: int, parts: WeightParts) -> None:
    """Refuses parts that are not those of such a weight."""
    if format not in _FORMATS:
        raise ValueError(f"the format is {format!r}: use one of {', '.join(_FORMATS)}")
    dtypes, groups = _FORMATS[format]
    if group not in groups:
        raise ValueError(f"{format} has no groups of {group}: use one of {list(groups)}")
    numbers, scales, zeros, order = parts
    experts, n, k = (1, *shape)[-3:]
    spec = Weights(k, PACKED.get(format) or dtype_name(dtypes[0]), group, experts, n)
    expect("numbers", numbers, dtypes, spec.numbers_shape)
    if format in _ZERO_POINTS and group:
        expect("scales", scales, FLOATS, spec.scales_shape)
        expect("zeros", zeros, [_ZERO_POINTS[format]], spec.scales_shape)
        if order is not None:
            expect("order", order, [torch.int32], (experts, k))
    elif zeros is not None or order is not None:
        raise ValueError(f"{format} with these scales has no zeros or order: leave them out")
    else:
        expect("scales", scales, [torch.uint8 if spec.is_mx else torch.float32], spec.scales_shape)
    expect_together(**dict(zip(PART_NAMES, parts, strict=True)))


def fields(words: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Unpacks the 4- or 8-bit fields of each element, lowest first, along the last axis."""
    shape = *words.shape[:-1], words.shape[-1] * words.itemsize
    octets = words.flatten().contiguous().view(torch.uint8).view(shape)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def e2m1_values(pairs: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Decodes packed e2m1: a sign, then halves up to 2, whole numbers up to 4, and 6."""
    codes = fields(pairs)
    steps = (codes & 7).to(dtype)
    magnitudes = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * steps - 8))
    return torch.where(codes > 7, -magnitudes, magnitudes)


def powers(exponents: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Decodes E8M0 bytes."""
    values = torch.exp2(exponents.to(dtype) - _E8M0_BIAS)
    return values.masked_fill(exponents == _E8M0_NAN, torch.nan)


def recoded(
    numbers: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes scaled e4m3 numbers in the encoding `dtype` if that is exact, or else leaves them.

    A byte means half as much in FNUZ as in OCP, so the scales make up for it. Only the special
    codes change: FNUZ's one NaN is OCP's minus zero, and OCP's NaNs are FNUZ's largest numbers.
    """
    if numbers.dtype == dtype:
        return numbers, scales
    codes = numbers.view(torch.uint8)
    is_minus_zero, is_all_ones = codes == _MINUS_ZERO, codes & _MAGNITUDE == _MAGNITUDE
    if dtype == FNUZ:
        codes = codes.masked_fill(is_minus_zero, 0).masked_fill(is_all_ones, _MINUS_ZERO)
        return codes.view(FNUZ), scales * 2
    if not codes.is_meta and is_all_ones.any():
        return numbers, scales
    return codes.masked_fill(is_minus_zero, _MAGNITUDE).view(OCP), scales / 2
