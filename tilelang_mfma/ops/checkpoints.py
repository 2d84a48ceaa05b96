"""Loads quantised weights from a checkpoint's tensors, which may have a first axis of experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from tilelang_mfma.device.formats import E4M3_FNUZ, SCALE_BLOCK
from tilelang_mfma.intrinsics.preshuffle import preshuffle
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.checks import FLOATS, INDICES, expect, expect_together, int32
from tilelang_mfma.ops.launching import arch_for
from tilelang_mfma.ops.registration import refuse_tangents
from tilelang_mfma.ops.weights import VERSION, QuantizedWeight, fields

_PER_WORD = 8
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which field of a word has each of its eight columns."""
_ONES = 0x11111111
_BLOCK, _LEAST_GROUP = 128, 32
_MINUS_ZERO, _MAGNITUDE = 0x80, 0x7F


def load_awq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    *,
    group_size: int | None = None,
) -> QuantizedWeight:
    """Loads AutoAWQ's "gemm" layout of 4-bit weights. `group_size` is as in `load_gptq`."""
    stack = _stack_of("qweight", qweight, [torch.int32], "in_features", "out_features / 8")
    k, n = qweight.shape[-2], qweight.shape[-1] * _PER_WORD
    groups = _check_groups(qweight, qzeros, scales, n)
    codes, zeros = (
        fields(words).unflatten(-1, (-1, _PER_WORD))[..., _AWQ_FIELDS].flatten(-2)
        for words in (qweight, qzeros)
    )
    return _int4(stack, codes.mT, scales, zeros, _group(k, groups, group_size), None)


def load_gptq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
    group_size: int | None = None,
) -> QuantizedWeight:
    """Loads GPTQ's 4-bit weights, as GPTQModel writes them.

    `checkpoint_format` and `group_size` are those of the model's quantization_config. The size,
    which is -1 for one group, is needed only where the tensors leave it in doubt.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(f"checkpoint_format is {checkpoint_format!r}: use 'gptq' or 'gptq_v2'")
    stack = _stack_of("qweight", qweight, [torch.int32], "in_features / 8", "out_features")
    k, n = qweight.shape[-2] * _PER_WORD, qweight.shape[-1]
    groups = _check_groups(qweight, qzeros, scales, n)
    if checkpoint_format == "gptq":  # Ones were taken from the whole word, so a 0 borrowed.
        qzeros = (qzeros.long() + _ONES).int()
    codes, zeros = fields(qweight.mT), fields(qzeros)[..., :n]
    if g_idx is None:
        return _int4(stack, codes, scales, zeros, _group(k, groups, group_size), None)
    expect("g_idx", g_idx, INDICES, (*stack, k))
    expect_together(qweight=qweight, g_idx=g_idx)
    ranked, order = g_idx.sort(stable=True)
    group, columns = int((ranked == 0).sum(-1).max()), torch.arange(k, device=g_idx.device)
    if not group or ceil_div(k, group) != groups or (ranked != columns // group).any():
        raise ValueError(
            f"g_idx does not deal {k} columns into the {groups} groups of scales evenly, with only "
            "the last one short: load the whole matrix, not a shard of its columns"
        )
    if group_size is not None and _group(k, groups, group_size) != group:
        raise ValueError(
            f"group_size is {group_size}, but g_idx has groups of {group}: pass the size in this "
            "model's quantization_config, or none"
        )
    if (order == columns).all():
        return _int4(stack, codes, scales, zeros, group, None)
    return _int4(stack, codes.take_along_dim(order[..., None, :], -1), scales, zeros, group, order)


def load_fp8(weight: torch.Tensor, weight_scale_inv: torch.Tensor) -> QuantizedWeight:
    """Loads e4m3 weights with a scale for each 128×128 block, as DeepSeek-V3 has them."""
    kinds = torch.float8_e4m3fn, torch.float8_e4m3fnuz
    stack = _stack_of("weight", weight, kinds, "out_features", "in_features")
    blocks = (ceil_div(size, _BLOCK) for size in weight.shape[-2:])
    expect("weight_scale_inv", weight_scale_inv, FLOATS, (*stack, *blocks))
    expect_together(weight=weight, weight_scale_inv=weight_scale_inv)
    codes, scales, kind = weight.view(torch.uint8), weight_scale_inv.float(), weight.dtype
    if kind == kinds[0] and E4M3_FNUZ.native_on(arch_for(weight)):
        # In FNUZ a byte means half as much, and that of minus zero is the one NaN.
        numbers = codes.masked_fill(codes == _MINUS_ZERO, 0)
        codes = numbers.masked_fill(codes & _MAGNITUDE == _MAGNITUDE, _MINUS_ZERO)
        scales, kind = scales * 2, kinds[1]
    by_row = scales.mT.repeat_interleave(_BLOCK, -1)[..., : weight.shape[-2]]
    return _weight(weight.shape, _BLOCK, preshuffle(codes).view(kind), by_row, None, None)


def load_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> QuantizedWeight:
    """Loads packed e2m1, with or without an axis for the 16 bytes that share an E8M0 scale."""
    e8m0, e2m1 = (_bytes_or(name) for name in ("float8_e8m0fnu", "float4_e2m1fn_x2"))
    _stack_of("scales", scales, e8m0, "out_features", "in_features / 32")
    *rows, groups = scales.shape
    size = SCALE_BLOCK // 2
    is_flat = getattr(blocks, "ndim", 0) == scales.ndim
    expect("blocks", blocks, e2m1, (*rows, groups * size) if is_flat else (*rows, groups, size))
    expect_together(blocks=blocks, scales=scales)
    codes = preshuffle(blocks.view(torch.uint8).flatten(len(rows)))
    exponents = preshuffle(scales.view(torch.uint8), scales=True)
    return _weight((*rows, groups * SCALE_BLOCK), SCALE_BLOCK, codes, exponents, None, None)


def _bytes_or(name: str) -> list[torch.dtype]:
    return list(dict.fromkeys([torch.uint8, getattr(torch, name, torch.uint8)]))


def _stack_of(name: str, tensor: Any, dtypes: Sequence[torch.dtype], *axes: str) -> Sequence[int]:
    """Checks the tensor, and returns its axis of experts, if it has one."""
    expect(name, tensor, dtypes, ("experts", *axes) if getattr(tensor, "ndim", 0) > 2 else axes)
    if not tensor.numel():
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}: pass one that holds a weight")
    return tuple(tensor.shape[:-2])


def _check_groups(qweight: torch.Tensor, qzeros: Any, scales: Any, n: int) -> int:
    expect("scales", scales, FLOATS, (*qweight.shape[:-2], "groups", n))
    expect("qzeros", qzeros, [torch.int32], (*scales.shape[:-1], ceil_div(n, _PER_WORD)))
    expect_together(qweight=qweight, qzeros=qzeros, scales=scales)
    return int(scales.shape[-2])


def _group(k: int, groups: int, given: int | None) -> int:
    """Counts the columns in each group but the last, which may be short."""
    if given is None:
        return _even_group(k, groups)
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise TypeError(f"group_size is {given!r}: pass an int")
    group = k if given == -1 else min(int(given), k)
    if group < 1 or ceil_div(k, group) != groups:
        raise ValueError(
            f"group_size is {given}, which does not cut {k} in_features into the {groups} groups "
            "of scales: pass the size in this model's quantization_config, or -1 for one group"
        )
    return group


def _even_group(k: int, groups: int) -> int:
    """Divides K evenly, and refuses if a power of two with a short last group would fit too."""
    if not groups or k % groups:
        raise ValueError(
            f"scales has {groups} groups, which do not divide {k} in_features: pass the "
            "group_size in the model's quantization_config"
        )
    even = k // groups
    power = 1 << (even - 1).bit_length()
    if groups > 1 and power != even and ceil_div(k, power) == groups:
        raise ValueError(
            f"the {groups} groups of scales may have {even} of the {k} in_features each, or "
            f"{power} and a short last one: pass the group_size in the model's quantization_config"
        )
    return even


def _int4(
    stack: Sequence[int],
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    group: int,
    order: torch.Tensor | None,
) -> QuantizedWeight:
    """Packs a code for each weight, with K last. A large group's scales are repeated."""
    n, k = codes.shape[-2:]
    if group < k and group % _LEAST_GROUP:
        raise ValueError(
            f"the weights are in groups of {group}: quantise with a multiple of {_LEAST_GROUP}, "
            "or with one group"
        )
    stretch = math.gcd(group, _BLOCK) if group < k else _BLOCK
    rows = torch.arange(0, k, stretch, device=codes.device) // group
    padded = torch.nn.functional.pad(codes, (0, -k % _PER_WORD))
    words = (padded[..., ::2] | padded[..., 1::2] << 4).contiguous().view(torch.int32)
    parts = preshuffle(words), scales[..., rows, :], zeros[..., rows, :]
    return _weight((*stack, n, k), stretch, *parts, None if order is None else int32(order))


def _weight(shape: Sequence[int], group: int, *parts: torch.Tensor | None) -> QuantizedWeight:
    def own(part: torch.Tensor) -> torch.Tensor:
        part = part.detach().clone(memory_format=torch.contiguous_format)
        return part if len(shape) > 2 else part[None]

    refuse_tangents("a loader of quantised weights", parts)
    kept: Any = tuple(part if part is None else own(part) for part in parts)
    return QuantizedWeight(tuple(shape), group, kept, VERSION)
