"""Reductions of a GEMM's result, along both axes and so across every distance between lanes."""

import pytest
import tilelang.language as T
import torch
from kernels import assert_exact, compiled, integers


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
