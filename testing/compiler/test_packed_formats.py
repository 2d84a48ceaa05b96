"""fp4 and fp6 packed into bytes, MX scales, and preshuffled weights."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assembly_of, assert_exact, compiled, integers
from minifloats import packed, run_gemm, scaled

import tilelang_mfma

pytestmark = pytest.mark.filterwarnings("ignore::tilelang_mfma.tileop.gemm_mfma.WideningWarning")


@pytest.mark.parametrize(
    ("chip", "a_format", "b_format", "shape", "scales", "fragment"),
    [
        ("gfx950", "e2m1", "e2m1", (32, 32, 256), True, ""),
        ("gfx950", "e2m1", "e2m1", (20, 48, 512), True, "a"),
        ("gfx950", "e2m1", "e2m1", (32, 32, 40), False, ""),
        ("gfx950", "e2m3", "e3m2", (32, 32, 128), True, ""),
        ("gfx950", "e3m2", "e2m1", (16, 40, 160), True, "a"),
        ("gfx950", "e4m3", "e2m1", (32, 32, 192), True, ""),
        ("gfx950", "e2m3", "e5m2", (32, 32, 140), False, ""),
        ("gfx950", "e4m3", "e5m2", (32, 32, 96), True, ""),
        ("gfx942", "e2m1", "e4m3", (32, 32, 72), False, ""),
        ("gfx90a", "e2m3", "e3m2", (32, 32, 68), False, "a"),
    ],
)
def test_packed_operands(chip, a_format, b_format, shape, scales, fragment):
    m, n, k = shape
    (a, x), (b, y) = packed(a_format, m, 2 * k, 0), packed(b_format, n, 2 * k, 1)
    sa, sb = (integers((rows, 2 * -(-k // 32)), "uint8", 126, 128, rows) for rows in (m, n))
    given = (sa, sb) if scales else (None, None)
    kernel, result = run_gemm(chip, (a_format, b_format), a, b, given, 2, fragment)
    assert_exact(result, scaled(x, sa) @ scaled(y, sb).T if scales else x @ y.T)
    assert ("f8f6f4" in assembly_of(kernel)) == (chip == "gfx950")


@pytest.mark.parametrize(("granularity", "dtype"), [(32, "uint8"), (128, "uint8"), (32, "uint32")])
def test_tilelangs_gemm_blockscaled(granularity, dtype):
    columns, fp8 = 256 // granularity // (4 if dtype == "uint32" else 1), "float8_e4m3fn"

    @T.prim_func
    def main(
        A: T.Tensor((32, 256), fp8),
        B: T.Tensor((32, 256), fp8),
        SA: T.Tensor((32, columns), dtype),
        SB: T.Tensor((32, columns), dtype),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 128), fp8), T.alloc_shared((32, 128), fp8)
            sa, sb = T.alloc_shared((32, columns), dtype), T.alloc_shared((32, columns), dtype)
            c = T.alloc_fragment((32, 32), "float32")
            T.copy(SA, sa)
            T.copy(SB, sb)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 128], a)
                T.copy(B[0, k * 128], b)
                T.gemm_blockscaled(
                    a, b, c, sa, sb, transpose_B=True, clear_accum=k == 0, k_start=k * 128,
                    sf_a_granularity_k=granularity, sf_b_granularity_k=granularity,
                )  # fmt: skip
            T.copy(c, C)

    a, b = integers((32, 256), fp8), integers((32, 256), fp8, seed=1)
    sa, sb = (integers((32, 256 // granularity), "uint8", 125, 129, seed) for seed in (2, 3))
    result = compiled(main, "gfx950")(a, b, *(s.view(getattr(torch, dtype)) for s in (sa, sb)))
    assert_exact(
        result, scaled(a.double(), sa, granularity) @ scaled(b.double(), sb, granularity).T
    )


def test_version_1_of_the_preshuffled_order():
    matrix = torch.arange(1, 20 * 6 + 1, dtype=torch.float32).reshape(20, 6)
    stored = tilelang_mfma.preshuffle(matrix)
    assert stored.shape == (2, 2, 16, 4) and stored.is_contiguous()
    assert stored.flatten()[:8].tolist() == [1, 2, 3, 4, 7, 8, 9, 10]
    assert stored[1, 1, 3].tolist() == [119, 120, 0, 0]
    assert stored.sum() == matrix.sum()
    assert torch.equal(tilelang_mfma.preshuffle(matrix.T, k_dim=-2), stored)
    assert torch.equal(tilelang_mfma.preshuffle(matrix.expand(3, 20, 6))[2], stored)
    with pytest.raises(ValueError, match="version 2 is unknown"):
        tilelang_mfma.preshuffle(matrix, version=2)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_preshuffled_operands_go_straight_into_registers(chip, dtype):
    width, accum = (8, "float32") if dtype == "float16" else (16, "int32")
    a, b = integers((40, 24 * width), dtype), integers((64, 24 * width), dtype, seed=1)
    x, w = tilelang_mfma.preshuffle(a), tilelang_mfma.preshuffle(b)

    @T.prim_func
    def main(
        X: T.Tensor(tuple(x.shape), dtype),
        W: T.Tensor(tuple(w.shape), dtype),
        C: T.Tensor((40, 64), accum),
    ):
        with T.Kernel(2, threads=128) as block:
            c = T.alloc_fragment((32, 64), accum)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.gemm_v2(
                    X[block * 2 : block * 2 + 2, k * 8 : k * 8 + 8, :, :],
                    W[:, k * 8 : k * 8 + 8, :, :],
                    c,
                    a_preshuffled=True,
                    b_preshuffled=True,
                )
            T.copy(c, C[block * 32, 0])

    kernel = compiled(main, chip)
    assert_exact(kernel(x, w), a.double() @ b.double().T)
    words = assembly_of(kernel).split()
    assert not any(word.startswith("ds_") for word in words)
    assert {w for w in words if w.startswith(("buffer_load", "global_load"))} == {
        "buffer_load_dwordx4"
    }
