"""Reductions of a GEMM's result, along both axes and so across every distance between lanes."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, compiled, integers


@pytest.mark.parametrize(("chip", "instruction"), [("gfx90a", "32x32x8"), ("gfx950", "16x16x32")])
def test_rows_and_columns(chip, instruction):
    @T.prim_func
    def main(A: T.Tensor((2, 64, 32), "float16"), Out: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = (T.alloc_shared((64, 32), "float16") for _ in range(2))
            c = T.alloc_fragment((64, 64), "float32")
            row_sum, column_sum, row_max, column_min = (
                T.alloc_fragment((64,), "float32") for _ in range(4)
            )
            T.copy(A[0, :, :], a)
            T.copy(A[1, :, :], b)
            T.gemm_v2(a, b, c, transpose_B=True, clear_accum=True, instruction=instruction)
            T.reduce_sum(c, row_sum, dim=1)
            T.reduce_sum(c, column_sum, dim=0)
            T.reduce_max(c, row_max, dim=1)
            T.reduce_min(c, column_min, dim=0)
            T.copy(row_sum, Out[0, :])
            T.copy(column_sum, Out[1, :])
            T.copy(row_max, Out[2, :])
            T.copy(column_min, Out[3, :])

    a = integers((2, 64, 32))
    c = a[0].float() @ a[1].float().T
    assert_exact(compiled(main, chip)(a), torch.stack([c.sum(1), c.sum(0), c.amax(1), c.amin(0)]))


@pytest.mark.parametrize(
    ("rows", "columns", "shuffles"), [(16, 32, False), (16, 20, False), (16, 64, True)]
)
def test_a_rows_few_parts_all_meet_in_lds(rows, columns, shuffles):
    @T.prim_func
    def main(
        A: T.Tensor((rows, 128), "float16"),
        B: T.Tensor((columns, 128), "float16"),
        Out: T.Tensor((2, rows), "float32"),
    ):
        with T.Kernel(1, threads=-(-columns // 16) * 64):
            a, b = (T.alloc_shared((n, 128), "float16") for n in (rows, columns))
            c = T.alloc_fragment((rows, columns), "float32")
            total, least = (T.alloc_fragment((rows,), "float32") for _ in range(2))
            T.copy(A, a)
            T.copy(B, b)
            T.gemm_v2(a, b, c, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
            T.reduce_sum(c, total, dim=1)
            T.reduce_min(c, least, dim=1)
            T.copy(total, Out[0, :])
            T.copy(least, Out[1, :])

    a, b = integers((rows, 128), low=1, high=3), integers((columns, 128), low=1, high=3, seed=1)
    kernel, c = compiled(main), a.float() @ b.float().T
    assert_exact(kernel(a, b), torch.stack([c.sum(1), c.amin(1)]))
    assert ("ds_swizzle" in assembly_of(kernel)) == shuffles
