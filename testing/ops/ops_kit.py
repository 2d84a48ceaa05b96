"""Checkpoints written a number at a time from their makers' layouts, and float64 comparisons."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from tilelang_mfma import ops

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
"""The column that each field of a word holds, lowest first."""


def on(*chips):
    """Runs a test under `enable(chip)` for each."""

    def decorate(test):
        return pytest.mark.parametrize("chip", chips)(pytest.mark.usefixtures("as_chip")(test))

    return decorate


def assert_near(result, expected, roundings=1.0, dtype=None):
    """To within so many roundings of the element itself, and of a typical one."""
    eps = roundings * torch.finfo(dtype or result.dtype).eps
    finite = expected[expected.isfinite()]
    typical = float(finite.square().mean().sqrt()) if finite.numel() else 0.0
    torch.testing.assert_close(result.double(), expected, rtol=eps, atol=eps * typical + 1e-5)


def words(codes, order=range(8)):
    grouped = codes.long().unflatten(-1, (-1, 8))
    return sum(grouped[..., column] << 4 * i for i, column in enumerate(order)).to(torch.int32)


def int4(shape, group_of, scale_dtype=torch.float16):
    """Codes, zero points and scales with K first, and the float64 matrix."""
    *stack, n, k = shape
    groups = int(group_of.max()) + 1
    codes, zeros = torch.randint(16, (*stack, k, n)), torch.randint(16, (*stack, groups, n))
    scales = ((torch.rand(*stack, groups, n) + 0.5) / 32).to(scale_dtype)
    zero, scale = (x.take_along_dim(group_of[..., None], -2) for x in (zeros, scales.double()))
    return codes, zeros, scales, ((codes - zero) * scale).mT


def evenly(shape, group):
    return (torch.arange(shape[-1]) // group).expand(*shape[:-2], -1)


def awq(shape, group=128):
    codes, zeros, scales, matrix = int4(shape, evenly(shape, group))
    return ops.load_awq(words(codes, AWQ_COLUMNS), words(zeros, AWQ_COLUMNS), scales), matrix


def gptq(shape, group=128, act_order=False, version="gptq"):
    g_idx = evenly(shape, group)
    if act_order:
        g_idx = g_idx.take_along_dim(torch.rand(g_idx.shape).argsort(-1), -1)
    codes, zeros, scales, matrix = int4(shape, g_idx)
    qzeros = (words(zeros).long() - 0x11111111 * (version == "gptq")).int()
    stored = words(codes.mT).mT.contiguous(), qzeros, scales, g_idx.int()
    return ops.load_gptq(*stored, checkpoint_format=version), matrix


def fp8(shape):
    *stack, n, k = shape
    codes = torch.randint(256, shape, dtype=torch.uint8)
    weight = codes.masked_fill(codes & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fn)
    scales = (torch.rand(*stack, math.ceil(n / 128), math.ceil(k / 128)) + 0.5) / 1024
    spread = scales.double().repeat_interleave(128, -1).repeat_interleave(128, -2)
    return ops.load_fp8(weight, scales), weight.double() * spread[..., :n, :k]


def fp8_by_channel(shape):
    weight = (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(*shape[:-1], 1) + 0.5) / 1024
    return ops.load_fp8(weight, scales), weight.double() * scales.double()


def int8(shape, group=None):
    """Symmetric with a scale for each row, or else with zero points in groups."""
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    by_group = *shape[:-1], math.ceil(shape[-1] / (group or shape[-1]))
    scales = (torch.rand(by_group) + 0.5) / 1024
    if group is None:
        return ops.load_int8(codes, scales), codes.double() * scales.double()
    zeros = torch.randint(-128, 128, by_group, dtype=torch.int8)
    zero, scale = (
        x.double().repeat_interleave(group, -1)[..., : shape[-1]] for x in (zeros, scales)
    )
    return ops.load_int8(codes, scales, zeros, group_size=group), (codes - zero) * scale


def mxfp8(shape):
    weight = (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.randint(115, 120, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    powers = (2.0 ** (scales.double() - 127)).repeat_interleave(32, -1)
    return ops.load_fp8(weight, scales), weight.double() * powers


def quantized(x, format, fnuz):
    """Rounds activations as the manual says, with ml_dtypes. Gives what they then stand for."""
    e4m3 = ml_dtypes.float8_e4m3fnuz if fnuz else ml_dtypes.float8_e4m3fn
    kind = {"int8": np.int8, "mxfp8": ml_dtypes.float8_e4m3fn, "mxfp4": ml_dtypes.float4_e2m1fn}
    kind = kind.get(format, e4m3)
    largest = 127 if format == "int8" else float(ml_dtypes.finfo(kind).max)
    group = {"fp8_block": 128, "mxfp8": 32, "mxfp4": 32}.get(format, x.shape[-1])
    stretches = []
    for stretch in x.detach().float().split(group, -1):
        top = stretch.abs().amax(-1, keepdim=True)
        if format.startswith("mx"):
            overflow = 7 if format == "mxfp4" else 464
            scale = torch.exp2((top.double() / overflow).log2().floor().clamp(min=-128) + 1)
        else:
            scale = (top / largest).clamp(min=2.0**-126)
        scaled = (stretch / scale).clamp(-largest, largest)
        numbers = (scaled.round() if format == "int8" else scaled).numpy().astype(kind)
        stretches.append(torch.from_numpy(numbers.astype(np.float64)) * scale.double())
    return torch.cat(stretches, -1)


def mxfp4(shape):
    *rows, k = shape
    codes = torch.randint(16, (*rows, k // 32, 32), dtype=torch.uint8)
    scales = torch.randint(120, 125, (*rows, k // 32), dtype=torch.uint8)
    values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64))
    matrix = (values * 2.0 ** (scales[..., None].double() - 127)).flatten(-2)
    return ops.load_mxfp4(codes[..., ::2] | codes[..., 1::2] << 4, scales), matrix


WEIGHTS = {"fp8": fp8_by_channel, "int8": int8, "fp8_block": fp8, "mxfp8": mxfp8, "mxfp4": mxfp4}
"""The weights that go with activations of each format."""


def dense(shape, dtype=torch.bfloat16):
    weight = (torch.randn(shape) / 8).to(dtype)
    return weight, weight.double()


def gradients(function, tensors, dtype=None):
    """The results, and the tensors' gradients under a seeded weighting of those."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randint(-4, 5, r.shape, generator=generator).to(r.dtype) / 4 for r in results]
    return *(r.detach() for r in results), *torch.autograd.grad(results, leaves, weights)
