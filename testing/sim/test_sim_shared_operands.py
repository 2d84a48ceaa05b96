"""Sharing decoded MFMA operands among waves and instructions changes no bit of any result."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim_kit import kernels, run

from tilelang_mfma.sim.matrices import OperandCache

# Each iteration loads new operands into the same registers.
SOURCE = """
#define GEMM(name, T, D, mfma, ...) KERNEL name(T* A, T* B, D* C, int* S, int iterations) { \\
    int x = blockIdx.x, y = blockIdx.y; auto& out = C[(y * 8 + x) * 64 + LANE]; D c = out; \\
    _Pragma("nounroll") for (int k = 0; k < iterations; k++) { \\
        int i = (k * 8 + y) * 64 + LANE, j = (k * 8 + x) * 64 + LANE; \\
        c = BUILTIN(mfma)(A[i], B[j], c, __VA_ARGS__); } \\
    out = c; }
using f16x8 = vec<f16, 8>; using bf16x8 = vec<bf16, 8>; using f16x4 = vec<f16, 4>;
using i32x8 = vec<int, 8>; using f32x4 = vec<f32, 4>; using f32x16 = vec<f32, 16>;
GEMM(with_f16, f16x8, f32x4, mfma_f32_16x16x32_f16, 0, 0, 0)
GEMM(with_bf16, bf16x8, f32x16, mfma_f32_32x32x16_bf16, 0, 0, 0)
GEMM(blocks, f16x4, f32x4, mfma_f32_4x4x4f16, 0, 0, 0)
GEMM(mx, i32x8, f32x4, mfma_scale_f32_16x16x128_f8f6f4, 0, 0, 0, S[i], 0, S[j])
"""
# The operands' type, and each lane's elements of an operand and of the accumulator.
FORMS = {
    "with_f16": (np.float16, 8, 4),
    "with_bf16": (ml_dtypes.bfloat16, 8, 16),
    "blocks": (np.float16, 4, 4),
    "mx": (ml_dtypes.float8_e4m3fn, 32, 4),
}
SPECIAL = [np.inf, -np.inf, np.nan, -np.nan, 0.0, -0.0, 6e-8]
DRAWS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "cancelling": lambda rng, shape: rng.choice([2.0**15, -(2.0**15), 2.0**-14, 1.001], shape),
    "zeros": lambda rng, shape: rng.choice([0.0, -0.0], shape),
    "special": lambda rng, shape: np.where(rng.random(shape) < 0.02, rng.choice(SPECIAL, shape), 1),
    # The same dwords in other lanes have the same checksum.
    "permuted": lambda rng, shape: (
        np.eye(64)[rng.integers(0, 32, shape[:-2]) * 2][..., None] * np.ones(shape)
    ),
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("name", FORMS)
def test_a_batch_equals_its_waves_and_iterations_run_alone(name, draw):
    kernel, (dtype, elements, accumulators) = kernels(SOURCE, "gfx950")[name], FORMS[name]
    rng = np.random.default_rng(0)
    a, b = (DRAWS[draw](rng, (2, 8, 64, elements)).astype(dtype) for _ in "ab")
    scales = rng.integers(126, 129, (2, 8, 64), np.int32)
    together = DRAWS[draw](rng, (64, 64, accumulators)).astype(np.float32)
    alone = together.copy()
    run(kernel, (8, 8), A=a, B=b, C=together, S=scales, iterations=2)
    checked = list(range(0, 64, 11))
    for k in range(2):
        for workgroup in checked:
            options = {"workgroups": [workgroup]}
            run(kernel, (8, 8), 64, options, A=a[k], B=b[k], C=alone, S=scales[k], iterations=1)
    np.testing.assert_array_equal(together[checked].view(np.uint32), alone[checked].view(np.uint32))


def dynamic_range(rows):
    matrix = np.array(rows, np.float64)[None, None]
    with np.errstate(all="ignore"):
        words = np.zeros((1, 1, 64), np.uint32)
        return OperandCache().get(0, "v0", words, lambda _: matrix).dynamic_range


@pytest.mark.parametrize("scale", [2.0**-100, 1.0, 2.0**100])
def test_dynamic_range_is_the_largest_norm_over_the_lowest_set_bit(scale):
    rows = np.random.default_rng(0).standard_normal((16, 32)).astype(np.float16).astype(float)
    lowest = max(Fraction(value).denominator for value in rows.flat)
    expected = np.linalg.norm(rows, axis=1).max() * lowest
    assert dynamic_range(rows * scale) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(
    "row", [[1, np.inf], [1, np.nan], [1, 2.0**-60], [2.0**-600, 0], [2.0**600, 0], [2.0**-500, 0]]
)
def test_dynamic_range_is_infinite_where_a_sum_might_round(row):
    assert dynamic_range([row]) == math.inf
