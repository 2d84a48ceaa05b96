"""Prologues and epilogues: division by a row's value, and accesses of whole cache lines."""

import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assembly_of, assert_exact, compiled, integers, plan_of

from tilelang_mfma.runtime import executable_of

ROWS, COLUMNS = 256, 64
SPECIAL = [0.0, np.inf, np.nan, 1.0, 3.0, 1e-45, 7e-42, 2.0**-127, 2.0**-126, 2.0**127, 3.4e38]


def dividing(chip, quotient, dtype="float32"):
    """C[i, j] = quotient(a, b, B, i, j), where each thread has eight elements of a row."""

    @T.prim_func
    def main(
        A: T.Tensor((ROWS, COLUMNS), dtype),
        B: T.Tensor((ROWS,), dtype),
        C: T.Tensor((ROWS, COLUMNS), dtype),
    ):
        with T.Kernel(ROWS // 32, threads=64) as bx:
            a = T.alloc_fragment((32, COLUMNS), dtype)
            b = T.alloc_fragment((32,), dtype)
            T.copy(A[bx * 32, 0], a)
            T.copy(B[bx * 32], b)
            for i, j in T.Parallel(32, COLUMNS):
                a[i, j] = quotient(a[i, j], b[i], B[bx * 32 + i], j)
            T.copy(a, C[bx * 32, 0])

    return compiled(main, chip)


def any_floats(*shape):
    """Of every magnitude. Each row starts with the special ones, of both signs."""
    values = np.random.default_rng(len(shape)).integers(1 << 32, size=shape, dtype=np.uint32)
    values = values.view(np.float32)
    values[..., : 2 * len(SPECIAL)] = [*SPECIAL, *np.negative(SPECIAL)]
    return values


def assert_same_bits(result, expected):
    assert torch.equal(result.isnan(), expected.isnan())
    result, expected = (torch.where(x.isnan(), 0, x) for x in (result, expected))
    assert torch.equal(result.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("chip", CHIPS)
def test_division_by_a_row_is_ieee_division(chip):
    kernel = dividing(chip, lambda a, b, *_: a / b)
    assert "v_div_fixup_f32" not in assembly_of(kernel)
    whole = np.random.default_rng(0).integers(1, 4096, (ROWS, 1 + COLUMNS)).astype(np.float32)
    exact = whole[:, 1:] * whole[:, :1]
    cases = [
        (any_floats(ROWS, COLUMNS), any_floats(ROWS)),
        (np.abs(exact + 1), whole[:, 0]),
        (exact, whole[:, 0]),
        (np.ldexp(exact, -149), whole[:, 0]),
        (np.ldexp(exact, -33), np.ldexp(whole[:, 0], 116)),
        (np.ldexp(exact, -40), np.ldexp(whole[:, 0], -149)),
    ]
    for a, b in cases:
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(a / b[:, None])
        assert_same_bits(kernel(torch.from_numpy(a), torch.from_numpy(b.copy())), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_divisors_in_memory_under_a_mask_and_constant(dtype):
    kernel = dividing(
        "gfx942",
        lambda a, b, B, j: T.if_then_else(j < 50, a / B, a / T.cast(3, dtype)) / (b * b),
        dtype,
    )
    a, b = (torch.randn(n).to(getattr(torch, dtype)) for n in ((ROWS, COLUMNS), (ROWS, 1)))
    expected = torch.where(torch.arange(COLUMNS) < 50, a / b, a / torch.full_like(a, 3)) / (b * b)
    assert_same_bits(kernel(a, b.flatten()), expected)
    assert "v_div_fixup_f32" not in assembly_of(kernel)


def test_a_division_that_shares_no_divisor_stays_plain():
    kernel = dividing("gfx942", lambda a, b, *_: b / a + a * (1 / b) + a / 4)
    assert "f64" not in assembly_of(kernel)


SIZE = 128


def gemm_with_epilogue(chip, store, shape=(SIZE, SIZE), dtype="float16"):
    """`store(c, C, Rows, count)` for c = A·Bᵀ, of which a lane holds a part of just one row."""

    @T.prim_func
    def main(
        A: T.Tensor((SIZE - 3, SIZE), "float16"),
        B: T.Tensor((SIZE, SIZE), "float16"),
        Rows: T.Tensor((SIZE,), "int32"),
        count: T.int32,
        C: T.Tensor(shape, dtype),
    ):
        with T.Kernel(1, threads=256):
            a = T.alloc_fragment((SIZE, SIZE), "float16")
            b = T.alloc_shared((SIZE, SIZE), "float16")
            c = T.alloc_fragment((SIZE, SIZE), "float32")
            T.copy(A[0, 0], a)
            T.copy(B, b)
            T.gemm_v2(
                a,
                b,
                c,
                transpose_B=True,
                clear_accum=True,
                policy=T.GemmWarpPolicy.FullRow,
                instruction="32x32x8",
            )
            store(c, C, Rows, count)

    kernel = compiled(main, chip, out_idx=None)
    a, b, rows = integers((SIZE - 3, SIZE)), integers((SIZE, SIZE), seed=1), torch.randperm(SIZE)
    result = torch.ones(shape, dtype=getattr(torch, dtype))
    kernel(a, b, rows.int(), 77, result)
    return kernel, result, torch.cat([a, torch.zeros(3, SIZE)]) @ b.float().T, rows


def in_lines(kernel):
    names = (fragment["name"] for fragment in plan_of(kernel)["fragments"])
    return {name.removesuffix("_lines") for name in names if name.endswith("_lines")}


@T.macro
def whole(c, C, Rows, count):
    T.copy(c, C[0, 0])


@pytest.mark.parametrize("chip", CHIPS)
def test_a_fragment_is_loaded_and_stored_in_whole_lines(chip):
    kernel, result, c, _ = gemm_with_epilogue(chip, whole)
    assert_exact(result, c)
    assert in_lines(kernel) == {"a", "C"} and not plan_of(kernel)["conversions"]
    trace = executable_of(kernel).launches(count=0)[0].sample().trace
    assert max(len(step.lines) for wave in trace for step in wave) <= 1024 // 128


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_lines_end_with_the_tensor(dtype):
    kernel, result, c, _ = gemm_with_epilogue("gfx942", whole, (101, 123), dtype)
    assert_exact(result, c[:101, :123].int().to(result.dtype))
    assert "C" in in_lines(kernel)


def test_lines_keep_masks_scattered_rows_and_what_the_tensor_held():
    @T.macro
    def store(c, C, Rows, count):
        for i, j in T.Parallel(SIZE, SIZE):
            if Rows[i] < count and j < count:
                C[Rows[i], j] = C[Rows[i], j] + c[i, j] * 2

    kernel, result, c, rows = gemm_with_epilogue("gfx950", store)
    expected = torch.ones(SIZE, SIZE)
    expected[:77, :77] += 2 * c[rows.argsort()][:77, :77]
    assert_exact(result, expected)
    assert "C" in in_lines(kernel)


def test_a_transposed_store():
    @T.macro
    def store(c, C, Rows, count):
        for i, j in T.Parallel(SIZE, SIZE):
            C[j, i] = c[i, j]

    _, result, c, _ = gemm_with_epilogue("gfx942", store)
    assert_exact(result, c.T)


def test_a_mask_that_only_the_holder_knows_keeps_the_plain_store():
    @T.macro
    def store(c, C, Rows, count):
        for i, j in T.Parallel(SIZE, SIZE):
            if c[i, j] > 0:
                C[i, j] = c[i, j]

    kernel, result, c, _ = gemm_with_epilogue("gfx942", store)
    assert_exact(result, torch.where(c > 0, c, 1))
    assert "C" not in in_lines(kernel)
