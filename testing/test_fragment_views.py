"""Fragments and integers that a kernel reads as another shape or type."""

import pytest
import tilelang
import tilelang.language as T
import torch

GFX942 = {"kind": "hip", "mcpu": "gfx942"}


def test_a_reshaped_result_stays_in_registers():
    """The result is 128 KiB, so staging through LDS would not fit."""

    @T.prim_func
    def grouped_sums(
        A: T.Tensor((512, 16), "float16"),
        B: T.Tensor((128, 16), "float16"),
        Scale: T.Tensor((512,), "float32"),
        Out: T.Tensor((512, 2), "float32"),
    ):
        with T.Kernel(1, threads=512):
            a, b = T.alloc_shared((256, 16), "float16"), T.alloc_shared((128, 16), "float16")
            c = T.alloc_fragment((256, 128), "float32")
            scale, sums = T.alloc_fragment((256,), "float32"), T.alloc_fragment((256, 2), "float32")
            groups = T.reshape(c, (256, 2, 64))
            T.copy(B, b)
            for tile in T.Pipelined(2, num_stages=2):
                T.copy(A[tile * 256, 0], a)
                T.copy(Scale[tile * 256], scale)
                T.gemm(a, b, c, transpose_B=True, clear_accum=True)
                for i, j, k in T.Parallel(256, 2, 64):
                    groups[i, j, k] *= scale[i]
                T.reduce_sum(groups, sums, dim=-1)
                T.copy(sums, Out[tile * 256, 0])

    a, b, scale = (torch.randint(-3, 4, shape).float() for shape in ((512, 16), (128, 16), (512,)))
    got = tilelang.compile(grouped_sums, [3], target=GFX942)(a.half(), b.half(), scale)
    assert torch.equal(got, (a @ b.T).view(512, 2, 64).sum(-1) * scale[:, None])


def test_narrow_integer_arithmetic_can_be_reinterpreted():
    @T.prim_func
    def low_nibbles(
        A: T.Tensor((16, 32), "int8"),
        B: T.Tensor((16, 32), "uint8"),
        C: T.Tensor((16, 16), "int32"),
    ):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_fragment((16, 32), "int8"), T.alloc_fragment((16, 32), "int8")
            c = T.alloc_fragment((16, 16), "int32")
            T.copy(A, a)
            for i, j in T.Parallel(16, 32):
                b[i, j] = T.reinterpret(B[i, j] << T.uint8(4), "int8") >> T.int8(4)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, b = torch.randint(-9, 9, (16, 32)), torch.randint(0, 256, (16, 32))
    got = tilelang.compile(low_nibbles, [2], target=GFX942)(a.to(torch.int8), b.to(torch.uint8))
    assert torch.equal(got.long(), a @ ((b + 8) % 16 - 8).T)


def adding_to_rows(declared, columns=64):
    """Stores 64 rows of `bias`, and `columns` of `c`, whatever their shapes."""

    @T.prim_func
    def main(
        A: T.Tensor((64, 32), "float16"),
        Bias: T.Tensor((64,), "float32"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            bias = T.alloc_fragment((declared,), "float32")
            T.copy(A, a)
            for i in T.Parallel(64):
                bias[i] = Bias[i]
            for i, j in T.Parallel(64, columns):
                c[i, j] = bias[i]
            T.gemm(a, a, c, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(c, C)

    return main


@pytest.mark.parametrize("declared", [1, 2, 48])
def test_a_fragment_holds_all_that_a_parallel_loop_stores_past_its_end(declared):
    a, bias = torch.randint(-3, 4, (64, 32)).float(), torch.arange(64.0)
    got = tilelang.compile(adding_to_rows(declared), [2], target=GFX942)(a.half(), bias)
    assert torch.equal(got, a @ a.T + bias[:, None])


def test_a_store_past_the_end_of_an_accumulator_is_refused():
    with pytest.raises(ValueError, match=r"a loop of 96 stores along axis 1 of c, .*\[64, 64\]"):
        tilelang.compile(adding_to_rows(64, columns=96), [2], target=GFX942)
