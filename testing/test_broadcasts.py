"""Rows and columns that an elementwise loop reads from memory, under conditions too."""

import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, compiled, integers

SIZE = 64


def after_a_gemm(value):
    """C = value(a·aᵀ, g in LDS, G, count, i, j). Only the first `count` of g are written."""

    @T.prim_func
    def main(
        A: T.Tensor((SIZE, SIZE), "float16"),
        G: T.Tensor((SIZE,), "float32"),
        count: T.int32,
        C: T.Tensor((SIZE, SIZE), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((SIZE, SIZE), "float16")
            g = T.alloc_shared((SIZE,), "float32")
            c = T.alloc_fragment((SIZE, SIZE), "float32")
            T.copy(A, a)
            for i in T.Parallel(SIZE):
                if i < count:
                    g[i] = G[i]
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(SIZE, SIZE):
                c[i, j] = value(c, g, G, count, i, j)
            T.copy(c, C)

    return compiled(main)


def test_a_masked_gate_has_no_branch_for_each_element():
    kernel = after_a_gemm(
        lambda c, g, G, count, i, j: T.if_then_else(i > j, c[i, j] * T.exp2(g[i] - G[j]), 0)
    )
    a, g = integers((SIZE, SIZE)), -8.0 * torch.arange(SIZE)  # Infinite above the diagonal.
    expected = (a.float() @ a.float().T * torch.exp2(g[:, None] - g)).tril(-1)
    torch.testing.assert_close(kernel(a, g, SIZE), expected, rtol=0, atol=1e-30)
    assert assembly_of(kernel).count("saveexec") <= 2


def test_a_load_keeps_the_conditions_that_protect_it():
    """The simulator reports a read of LDS that nothing wrote, or that is outside the tile."""
    kernel = after_a_gemm(
        lambda c, g, G, count, i, j: (
            T.if_then_else(T.And(i < count, j < count), g[i] - 2 * g[j], c[i, j])
            + T.if_then_else(T.And(i < count, i > j), g[i - 1], 0)
            + T.if_then_else(j >= count, 0, G[j + 60])
        )
    )
    a, g, count = integers((SIZE, SIZE)), torch.arange(1.0, SIZE + 1), 37
    i, j = torch.arange(SIZE)[:, None], torch.arange(SIZE)
    expected = torch.where((i < count) & (j < count), g[i] - 2 * g[j], a.float() @ a.float().T)
    expected += torch.where((i < count) & (i > j), g[i - 1], 0)
    expected[:, :4] += g[60:]
    assert_exact(kernel(a, g, count), expected)
