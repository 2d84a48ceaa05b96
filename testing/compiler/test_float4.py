"""TileLang's `float4_e2m1fn` and `float8_e8m0fnu` as types of buffers, casts and operands."""

import ml_dtypes
import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assembly_of, assert_exact, compiled, integers, plan_of
from minifloats import packed, scaled

pytestmark = pytest.mark.filterwarnings("ignore::tilelang_mfma.tileop.gemm_mfma.WideningWarning")
FP4, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"


def codes_of(values):
    codes = torch.from_numpy(values.float().numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    return codes[..., ::2] | codes[..., 1::2] << 4


def converting(source, target, through=None):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, 72), source), B: T.Tensor((rows, 72), target)):
        with T.Kernel(T.ceildiv(rows, 8), 2, threads=128) as (by, bx):
            if through:
                tile = through((8, 64), FP4 if FP4 in (source, target) else E8M0)
                T.copy(A[by * 8, bx * 64], tile)
                T.copy(tile, B[by * 8, bx * 64])
            else:
                for i, j in T.Parallel(8, 64):
                    B[by * 8 + i, bx * 64 + j] = A[by * 8 + i, bx * 64 + j]

    return main


ROUTES = [
    ("gfx90a", "float16", T.alloc_fragment),
    ("gfx942", "float32", None),
    ("gfx950", "bfloat16", T.alloc_shared),
]


@pytest.mark.parametrize(("chip", "wide", "through"), ROUTES)
def test_casts_to_float4_round_to_even_and_saturate(chip, wide, through):
    values = (torch.arange(11 * 72) % 129 / 8 - 8).view(11, 72).to(getattr(torch, wide))
    result = compiled(converting(wide, FP4, through), chip)(values)
    assert torch.equal(result.view(torch.uint8), codes_of(values))


@pytest.mark.parametrize(("chip", "wide", "through"), ROUTES)
def test_casts_from_float4(chip, wide, through):
    data, values = packed("e2m1", 11, 72, 0)
    assert_exact(compiled(converting(FP4, wide, through), chip)(data), values)


@pytest.mark.parametrize(("chip", "wide", "through"), ROUTES)
def test_casts_of_e8m0(chip, wide, through):
    reach = 14 if wide == "float16" else 126
    exponents = integers((11, 72), "int32", -reach, reach)
    values = torch.exp2(exponents.double()).to(getattr(torch, wide))
    codes = compiled(converting(wide, E8M0, through), chip)(values)
    assert torch.equal(codes.view(torch.uint8).int() - 127, exponents)
    assert_exact(compiled(converting(E8M0, wide, through), chip)(codes), values)


def test_a_tile_that_is_not_set_in_pairs_gets_a_byte_for_each_number():
    @T.prim_func
    def main(A: T.Tensor((16, 32), FP4), B: T.Tensor((16, 32), FP4)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), FP4)
            T.clear(tile)
            for i, j in T.Parallel(16, 31):
                number = A[i, j + 1]
                tile[i, 31 - j] = number
            T.copy(tile, B)

    data, values = packed("e2m1", 16, 32, 0)
    expected = torch.cat([torch.zeros(16, 1), values[:, 1:].flip(1)], 1)
    assert torch.equal(compiled(main)(data).view(torch.uint8), codes_of(expected))


@pytest.mark.parametrize("chip", CHIPS)
def test_threads_set_the_halves_of_a_byte_apart(chip):
    @T.prim_func
    def main(A: T.Tensor((254,), "float32"), B: T.Tensor((254,), FP4)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(254):
                B[(255 - i) % 254] = A[i]

    values = packed("e2m1", 1, 254, 0)[1]
    result = compiled(main, chip)(values[0].float())
    assert torch.equal(result.view(torch.uint8), codes_of(values.flip(1).roll(2))[0])


def test_arithmetic_on_float4_rounds_at_each_step():
    @T.prim_func
    def main(A: T.Tensor((2, 64), FP4), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                B[i] = T.if_then_else(A[0, i] < A[1, i], A[0, i] + A[1, i], A[0, i])

    data, (a, b) = packed("e2m1", 2, 64, 0)
    total = (a + b).numpy().astype(ml_dtypes.float4_e2m1fn).astype("float64")
    assert_exact(compiled(main)(data), torch.where(a < b, torch.from_numpy(total), a))


def test_a_tile_of_float4_is_seen_as_bytes_through_a_view_and_a_pointer():
    @T.prim_func
    def main(A: T.Tensor((4, 64), FP4), B: T.Tensor((2, 4, 32), "uint8")):
        with T.Kernel(1, threads=128):
            T.import_source("__device__ int peek(void *p) { return *(unsigned char *)p; }")
            tile = T.alloc_shared((4, 64), FP4)
            T.copy(A, tile)
            T.copy(T.view(tile, (4, 32), "uint8"), B[0, :, :])
            for i, j in T.Parallel(4, 32):
                B[1, i, j] = T.call_extern("int32", "peek", T.address_of(tile[i, 2 * j]))

    data, _ = packed("e2m1", 4, 64, 0)
    assert torch.equal(compiled(main)(data), data.view(torch.uint8).expand(2, 4, 32))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("k_last", [True, False])
def test_operands_of_float4(chip, k_last):
    m, n, k, iterations = 32, 64, 128, 4

    @T.prim_func
    def main(
        A: T.Tensor((m, iterations * k), FP4),
        B: T.Tensor((n, iterations * k) if k_last else (iterations * k, n), FP4),
        S: T.Tensor((n, iterations * 4), E8M0),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((m, k), FP4), T.alloc_shared((n, k) if k_last else (k, n), FP4)
            s, c = T.alloc_shared((n, 4), E8M0), T.alloc_fragment((m, n), "float32")
            T.clear(c)
            for i in T.Pipelined(iterations, num_stages=2):
                T.copy(A[0, i * k], a)
                T.copy(B[0, i * k] if k_last else B[i * k, 0], b)
                T.copy(S[0, i * 4], s)
                T.gemm_v2(a, b, c, transpose_B=k_last, scale_b=s)
            T.copy(c, C)

    (a, x), (b, y) = packed("e2m1", m, iterations * k, 0), packed("e2m1", n, iterations * k, 1)
    s, kernel = integers((n, iterations * 4), "uint8", 126, 128), compiled(main, chip)
    result = kernel(a, b if k_last else codes_of(y.T).contiguous(), s.view(torch.float8_e8m0fnu))
    assert_exact(result, x @ scaled(y, s).T)
    assert ("f8f6f4" in assembly_of(kernel)) == (chip == "gfx950")
    assert plan_of(kernel)["loops"][0]["schedule"] is not None
