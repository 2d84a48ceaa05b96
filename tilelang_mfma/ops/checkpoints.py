"""Loads quantised weights from a checkpoint's tensors, which may have a first axis of experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilelang_mfma.device.formats import E4M3_FNUZ, SCALE_BLOCK
from tilelang_mfma.intrinsics.preshuffle import preshuffle
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.checks import FLOATS, INDICES, expect, expect_together, int32
from tilelang_mfma.ops.launching import arch_for
from tilelang_mfma.ops.registration import refuse_tangents
from tilelang_mfma.ops.weight_groups import grouping
from tilelang_mfma.ops.weight_parts import (
    E4M3S,
    FNUZ,
    FP8_BLOCK,
    INTEGER_GROUPS,
    OCP,
    fields,
    powers,
    recoded,
)
from tilelang_mfma.ops.weights import QuantizedWeight

_PER_WORD = 8
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which field of a word has each of its eight columns."""
_ONES = 0x11111111
_E8M0 = torch.uint8, torch.float8_e8m0fnu


def load_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
) -> QuantizedWeight:
    """Loads AutoAWQ's "gemm" layout of 4-bit weights. `group_size` is as in `load_gptq`."""
    _stack_of("qweight", qweight, [torch.int32], "in_features", "out_features / 8")
    _check_groups(qweight, qzeros, scales, qweight.shape[-1] * _PER_WORD)
    codes, zeros = (
        fields(words).unflatten(-1, (-1, _PER_WORD))[..., _AWQ_FIELDS].flatten(-2)
        for words in (qweight, qzeros)
    )
    return _in_groups("int4", codes.mT, scales, zeros, group_size)


def load_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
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
    _check_groups(qweight, qzeros, scales, n)
    if g_idx is not None:
        expect("g_idx", g_idx, INDICES, (*stack, k))
        expect_together(qweight=qweight, g_idx=g_idx)
    if checkpoint_format == "gptq":  # Ones were taken from the whole word, so a 0 borrowed.
        qzeros = (qzeros.long() + _ONES).int()
    codes, zeros = fields(qweight.mT), fields(qzeros)[..., :n]
    return _in_groups("int4", codes, scales, zeros, group_size, g_idx)


def load_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor | Sequence[int],
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    num_bits: int,
    group_size: int | None = None,
) -> QuantizedWeight:
    """Loads compressed-tensors' "pack-quantized" int4 or int8 weights.

    `num_bits` and `group_size` are those of the model's quantization_config.
    """
    if not isinstance(num_bits, int) or num_bits not in (4, 8):
        raise ValueError(f"num_bits is {num_bits!r}: pass 4 or 8, the widths that we multiply")
    stack = _stack_of("weight_packed", weight_packed, [torch.int32], "out_features", "words")
    n, k = _matrix_shape(weight_shape, stack)
    per_word, offset = 32 // num_bits, 1 << (num_bits - 1)
    words = *stack, n, ceil_div(k, per_word)
    expect(f"weight_packed, for {num_bits} bits of {(n, k)},", weight_packed, [torch.int32], words)

    def signed(packed: Tensor, count: int) -> Tensor:
        return (fields(packed, num_bits)[..., :count] - offset).view(torch.int8)

    codes, zeros, g_idx = signed(weight_packed, k), weight_zero_point, weight_g_idx
    scales = _scales_by_group(codes, weight_scale)
    if isinstance(zeros, Tensor) and zeros.dtype == torch.int32:  # Packed along out_features.
        packed = *stack, ceil_div(n, per_word), scales.shape[-2]
        expect("weight_zero_point", zeros, [torch.int32], packed)
        zeros = signed(zeros.mT, n)
    elif zeros is not None:
        zeros = _zeros_by_group(codes, weight_scale, zeros)
    if g_idx is not None:
        expect("weight_g_idx", g_idx, INDICES, (*stack, k))
    expect_together(
        weight_packed=codes, weight_scale=scales, weight_zero_point=zeros, weight_g_idx=g_idx
    )
    if g_idx is not None and not g_idx.is_meta and (g_idx == -1).all():  # It was never set.
        g_idx = None
    if num_bits == 8:
        return _int8(codes, scales, zeros, group_size, g_idx)
    zeros = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
    if not zeros.is_meta and ((zeros < -offset) | (zeros >= offset)).any():
        raise ValueError("weight_zero_point is not within -8 to 7: pass that of 4-bit weights")
    codes, zeros = ((values + offset).view(torch.uint8) for values in (codes, zeros))
    return _in_groups("int4", codes, scales, zeros, group_size, g_idx)


def load_int8(
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    *,
    group_size: int | None = None,
) -> QuantizedWeight:
    """Loads int8 weights with a scale for the tensor, for each row, or for each group in a row."""
    _stack_of("weight", weight, [torch.int8], "out_features", "in_features")
    scales, zeros = _scales_by_group(weight, weight_scale), weight_zero_point
    zeros = None if zeros is None else _zeros_by_group(weight, weight_scale, zeros)
    expect_together(weight=weight, weight_scale=scales, weight_zero_point=zeros)
    return _int8(weight, scales, zeros, group_size)


def load_fp8(weight: Tensor, weight_scale_inv: Tensor) -> QuantizedWeight:
    """Loads e4m3 weights with a scale for the tensor, for each row or for each 128×128 block.

    The scales are floats or E8M0. With an E8M0 scale for each 32 numbers of a row, it is MXFP8.
    """
    stack = _stack_of("weight", weight, E4M3S, "out_features", "in_features")
    expect("weight_scale_inv", scales := weight_scale_inv, (*FLOATS, *_E8M0))
    expect_together(weight=weight, weight_scale_inv=scales)
    n, k = weight.shape[-2:]
    blocks = *stack, ceil_div(n, FP8_BLOCK), ceil_div(k, FP8_BLOCK)
    if scales.dtype in _E8M0:
        exponents = scales.view(torch.uint8)
        if weight.dtype == OCP and scales.shape == (*stack, n, k / SCALE_BLOCK):
            return _microscaled("mxfp8", weight.shape, weight, exponents)
        scales = powers(exponents)
    if scales.shape == blocks:
        format, group, by_row = "fp8_block", FP8_BLOCK, scales.mT.repeat_interleave(FP8_BLOCK, -1)
    elif (each := _for_each_row(weight, scales)) is not None:
        format, group, by_row = "fp8", 0, each
    else:
        raise ValueError(
            f"weight_scale_inv has shape {tuple(scales.shape)}: pass {blocks} for 128×128 blocks, "
            f"{(*stack, n, 1)} for rows, {(*stack, 1)} for the tensor or, for MXFP8, an E8M0 scale "
            "for each 32 numbers of float8_e4m3fn"
        )
    native = FNUZ if E4M3_FNUZ.native_on(arch_for(weight)) else OCP
    numbers, by_row = recoded(weight, by_row[..., :n].float(), native)
    return _weight(format, weight.shape, group, _preshuffled_bytes(numbers), by_row)


def load_mxfp4(blocks: Tensor, scales: Tensor) -> QuantizedWeight:
    """Loads packed e2m1, with or without an axis for the 16 bytes that share an E8M0 scale."""
    _stack_of("scales", scales, _E8M0, "out_features", "in_features / 32")
    *rows, groups = scales.shape
    size, e2m1 = SCALE_BLOCK // 2, (torch.uint8, torch.float4_e2m1fn_x2)
    is_flat = getattr(blocks, "ndim", 0) == scales.ndim
    expect("blocks", blocks, e2m1, (*rows, groups * size) if is_flat else (*rows, groups, size))
    expect_together(blocks=blocks, scales=scales)
    codes = blocks.view(torch.uint8).flatten(len(rows))
    return _microscaled("mxfp4", (*rows, groups * SCALE_BLOCK), codes, scales.view(torch.uint8))


def _stack_of(name: str, tensor: Any, dtypes: Sequence[torch.dtype], *axes: str) -> Sequence[int]:
    """Checks the tensor, and returns its axis of experts, if it has one."""
    expect(name, tensor, dtypes, ("experts", *axes) if getattr(tensor, "ndim", 0) > 2 else axes)
    if not tensor.numel():
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}: pass one that holds a weight")
    return tuple(tensor.shape[:-2])


def _check_groups(qweight: Tensor, qzeros: Any, scales: Any, n: int) -> None:
    expect("scales", scales, FLOATS, (*qweight.shape[:-2], "groups", n))
    expect("qzeros", qzeros, [torch.int32], (*scales.shape[:-1], ceil_div(n, _PER_WORD)))
    expect_together(qweight=qweight, qzeros=qzeros, scales=scales)


def _matrix_shape(weight_shape: Any, stack: Sequence[int]) -> tuple[int, int]:
    """Reads N and K from the shape of one matrix, of the stack, or of each expert's matrix."""
    sizes = torch.as_tensor(weight_shape, device=getattr(weight_shape, "device", "cpu"))
    if sizes.is_meta:
        raise ValueError("weight_shape is on the meta device: pass its numbers")
    expect("weight_shape", sizes, INDICES)
    n, k = [0, 0, *sizes.flatten().tolist()][-2:]
    if sizes.tolist() not in ([n, k], [*stack, n, k], [[n, k]] * math.prod(stack)):
        raise ValueError(f"weight_shape is {sizes.tolist()}: pass (out_features, in_features)")
    return n, k


def _for_each_row(weight: Tensor, values: Tensor) -> Tensor | None:
    """Spreads a value for the tensor, each expert or each row to (..., 1, N). Else gives None.

    A stack's values must have its axis of experts, unless there is one value in all.
    """
    *stack, n, _ = weight.shape
    if values.numel() == 1 and values.ndim <= weight.ndim:
        return values.reshape(1).expand(*stack, 1, n)
    if values.shape in [(*stack, *last) for last in ((), (1,), (1, 1), (n,), (n, 1))]:
        return values.reshape(*stack, 1, -1).expand(*stack, 1, n)
    return None


def _by_group(weight: Tensor, values: Tensor) -> Tensor:
    each = _for_each_row(weight, values)
    return values.mT if each is None else each


def _scales_by_group(weight: Tensor, scales: Any) -> Tensor:
    """Checks integer weights' scales, and gives them as (..., groups, N)."""
    expect("weight_scale", scales, FLOATS)
    if _for_each_row(weight, scales) is None:
        expect("weight_scale", scales, FLOATS, (*weight.shape[:-1], "groups"))
    return _by_group(weight, scales)


def _zeros_by_group(weight: Tensor, scales: Tensor, zeros: Any) -> Tensor:
    expect("weight_zero_point", zeros, [torch.int8], scales.shape)
    return _by_group(weight, zeros)


def _int8(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int | None,
    g_idx: Tensor | None = None,
) -> QuantizedWeight:
    k = codes.shape[-1]
    if zeros is None and grouping(k, scales.shape[-2], group_size, g_idx)[0] == k:
        return _weight("int8", codes.shape, 0, preshuffle(codes), scales.float())
    zeros = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
    return _in_groups("int8", codes, scales, zeros, group_size, g_idx)


def _in_groups(
    format: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int | None,
    g_idx: Tensor | None = None,
) -> QuantizedWeight:
    """Packs (..., N, K) integers, whose scales and zero points are (..., groups, N).

    A group that is larger than the kernels' is cut up, and its scale and zero point repeated.
    """
    shape, k, least, most = codes.shape, codes.shape[-1], min(INTEGER_GROUPS), max(INTEGER_GROUPS)
    group, order = grouping(k, scales.shape[-2], group_size, g_idx)
    if group < k and group % least:
        raise ValueError(
            f"the weights are in groups of {group}: quantise with a multiple of {least}, "
            "or with one group"
        )
    if order is not None:
        codes, order = codes.take_along_dim(order[..., None, :], -1), int32(order)
    if format == "int4":
        padded = torch.nn.functional.pad(codes, (0, -k % _PER_WORD))
        codes = (padded[..., ::2] | padded[..., 1::2] << 4).contiguous().view(torch.int32)
    stretch = math.gcd(group, most) if group < k else most
    rows = torch.arange(0, k, stretch, device=codes.device) // group
    parts = preshuffle(codes), scales[..., rows, :], zeros[..., rows, :], order
    return _weight(format, shape, stretch, *parts)


def _microscaled(
    format: str, shape: Sequence[int], codes: Tensor, exponents: Tensor
) -> QuantizedWeight:
    scales = preshuffle(exponents, scales=True)
    return _weight(format, shape, SCALE_BLOCK, _preshuffled_bytes(codes), scales)


def _preshuffled_bytes(codes: Tensor) -> Tensor:
    return preshuffle(codes.view(torch.uint8)).view(codes.dtype)


def _weight(
    format: str,
    shape: Sequence[int],
    group: int,
    numbers: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    order: Tensor | None = None,
) -> QuantizedWeight:
    """Makes a weight of copies of the parts, so that it shares nothing with the checkpoint."""

    def own(part: Tensor) -> Tensor:
        stacked = part if len(shape) > 2 else part[None]
        return stacked.detach().clone(memory_format=torch.contiguous_format)

    refuse_tangents("a loader of quantised weights", [scales])
    parts: Any = tuple(p if p is None else own(p) for p in (numbers, scales, zeros, order))
    return QuantizedWeight(format, shape, group, parts)
