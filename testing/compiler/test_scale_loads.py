"""Scales, a few bytes to a row in each iteration, are loaded by few cache lines."""

import random

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import assert_exact, compiled, integers, plan_of, target

import tilelang_mfma
from examples.mxfp4 import dequantize, mxfp4

E2M1 = {"a_format": "e2m1", "b_format": "e2m1", "transpose_B": True}


def is_banded(kernel, name):
    return any(t["name"] == name and t["layout"].get("band") for t in plan_of(kernel)["tiles"])


def mx_inputs(m, n, k):
    a, b = (integers((rows, k // 2), "uint8", 0, 255, seed) for seed, rows in enumerate((m, n)))
    sa, sb = (integers((rows, k // 32), "uint8", 126, 128, i) for i, rows in enumerate((m, n)))
    return (a, b, sa, sb), dequantize(a, sa).double() @ dequantize(b, sb).double().T


@pytest.mark.parametrize(("block_k", "iterations"), [(256, 4), (256, 5), (128, 3), (128, 9)])
def test_plain_mx_scales_are_loaded_for_several_iterations(block_k, iterations):
    size = 100, 70, block_k * iterations
    kernel, (inputs, expected) = compiled(mxfp4(*size, 64, 64, block_k), "gfx950"), mx_inputs(*size)
    assert_exact(kernel(*inputs), expected.bfloat16())
    assert is_banded(kernel, "sa") and is_banded(kernel, "sb")


def rows_scaled(rows, m, width, dtype, stages, threads, allocate, step, first, left):
    """Iterations `first` to `last` each add a·b, times the last of each row's `width` scales."""

    @T.prim_func
    def main(
        A: T.Tensor((m, 12 * 32), "float16"),
        B: T.Tensor((32, 12 * 32), "float16"),
        Scales: T.Tensor((m, 11 * step), dtype),
        last: T.int32,
        C: T.Tensor((m, 32), "float32"),
    ):
        with T.Kernel(T.ceildiv(m, rows), threads=threads) as block:
            a, b = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, 32), "float16")
            part, c = (T.alloc_fragment((rows, 32), "float32") for _ in range(2))
            scales = allocate((rows, width), dtype)
            T.clear(c)
            for k in T.Pipelined(first, last, num_stages=stages):
                T.copy(A[block * rows, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.copy(Scales[block * rows, left + k * step], scales)
                T.gemm_v2(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, 32):
                    c[i, j] += part[i, j] * scales[i, width - 1]
            T.copy(c, C[block * rows, 0])

    return main


@pytest.mark.parametrize("seed", range(12))
def test_any_narrow_tile_with_any_number_of_iterations(seed):
    pick = random.Random(seed).choice
    (dtype, size), row_bytes = pick([("float32", 4), ("float16", 2), ("int8", 1)]), pick([4, 8])
    rows, width, moves_along = pick([64, 128, 192]), row_bytes // size, seed % 4 > 0
    m, step = pick([rows, 2 * rows - 21]), width if moves_along else 2 * width
    first, left = pick([0, 1]), pick([0, 4 // size, -width])
    scopes = [T.alloc_shared, T.alloc_fragment][:width]
    ways = pick([2, 3, 4]), pick([64, 256, 512]), pick(scopes)
    kernel = compiled(rows_scaled(rows, m, width, dtype, *ways, step, first, left), "gfx950")
    assert is_banded(kernel, "scales") == (moves_along and width > 1)
    assert [bool(fill["route"]) for fill in plan_of(kernel)["loops"][0]["fills"]] == [True] * 3

    a, b, scales = integers((m, 12 * 32)), integers((32, 12 * 32)), integers((m, 11 * step), dtype)
    padded = torch.nn.functional.pad(scales.double(), (16, 32))
    of_iterations = padded[:, 16 + left + width - 1 :: step][:, :12].repeat_interleave(32, 1)
    for last in (0, 1, 2, 7, 12):
        used = slice(32 * first, 32 * last)
        expected = (a.double() * of_iterations)[:, used] @ b.double()[:, used].T
        assert_exact(kernel(a, b, scales, last), expected)


def test_version_1_of_the_scales_order():
    scales = torch.arange(1, 20 * 11 + 1, dtype=torch.uint8).reshape(20, 11)
    stored = tilelang_mfma.preshuffle(scales, scales=True, version=1)
    assert stored.shape == (2, 2, 16, 8) and stored.is_contiguous()
    assert stored.flatten()[:10].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 12, 13]
    assert stored[1, 1, 3].tolist() == [218, 219, 220, 0, 0, 0, 0, 0]
    assert stored.sum() == scales.sum()
    with pytest.raises(ValueError, match="E8M0 bytes"):
        tilelang_mfma.preshuffle(scales.float(), scales=True)


def with_shuffled_scales(m, n, k, block_k, block=(16, 8)):
    width = block_k // 32

    @T.prim_func
    def main(
        A: T.Tensor((m, k // 2), "uint8"),
        B: T.Tensor((n, k // 2), "uint8"),
        SA: T.Tensor((-(-m // 16), -(-k // 256), *block), "uint8"),
        SB: T.Tensor((n, k // 32), "uint8"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(m, 64), threads=256) as by:
            a, b = (T.alloc_shared((rows, block_k // 2), "uint8") for rows in (64, n))
            sb, c = T.alloc_shared((n, width), "uint8"), T.alloc_fragment((64, n), "float32")
            T.clear(c)
            for i in T.Pipelined(T.ceildiv(k, block_k), num_stages=2):
                T.copy(A[by * 64, i * block_k // 2], a)
                T.copy(B[0, i * block_k // 2], b)
                T.copy(SB[0, i * width], sb)
                at, left = i * width // 8, i * width % 8
                sa = SA[
                    4 * by : 4 * by + 4, at : at + -(-width // 8), :, left : left + min(width, 8)
                ]
                T.gemm_v2(a, b, c, scale_a=sa, scale_b=sb, scale_a_preshuffled=True, **E2M1)
            T.copy(c, C[by * 64, 0])

    return main


@pytest.mark.parametrize("block_k", [128, 256, 512])
def test_preshuffled_scales_beside_plain_ones(block_k):
    size = 100, 64, 1408
    (a, b, sa, sb), expected = mx_inputs(*size)
    kernel = compiled(with_shuffled_scales(*size, block_k), "gfx950")
    assert_exact(kernel(a, b, tilelang_mfma.preshuffle(sa, scales=True), sb), expected)


def test_scales_in_the_weights_order_are_refused():
    with pytest.raises(ValueError, match=r"must be blocks of \[16, 8\] bytes"):
        tilelang.lower(with_shuffled_scales(64, 64, 512, 256, (16, 16)), target=target("gfx950"))
