"""A constant keeps every bit, in every type, on the host and the device."""

import math

import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import compiled

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(result, expected):
    bits = BITS[expected.element_size()]
    assert result.view(bits).tolist() == expected.view(bits).tolist()


def storing(values, dtype, spelled):
    @T.prim_func
    def main(Y: T.Tensor((len(values),), dtype)):
        with T.Kernel(1, threads=1):
            [store(Y, i, spelled(value)) for i, value in enumerate(values)]

    return main


@T.macro
def store(Y, i, value):
    Y[i] = value


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fnuz"])
@pytest.mark.parametrize("typed", [True, False])
def test_floats(dtype, typed):
    kind = getattr(torch, dtype)
    limits = torch.finfo(kind)
    drawn = np.random.default_rng(0).normal(size=12).tolist()
    # The last two lie just beside a tie between two float16, and two bfloat16.
    values = [
        *drawn,
        math.pi,
        1 + limits.eps,
        -0.0,
        limits.tiny,
        1 + 2**-11 + 2**-23,
        1 + 2**-8 + 2**-23,
    ]
    values += [limits.max, limits.tiny * limits.eps] if typed else []
    result = compiled(storing(values, dtype, T.dtype(dtype) if typed else float))()
    assert_same_bits(result, torch.tensor(values, dtype=torch.float64).to(kind))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_the_ends_of_the_integers(dtype):
    limits = torch.iinfo(getattr(torch, dtype))
    values = [limits.min, limits.min + 1, limits.max - 1, limits.max]
    assert compiled(storing(values, dtype, T.dtype(dtype)))().tolist() == values


def test_a_constant_is_rounded_to_its_type_before_it_is_widened():
    @T.prim_func
    def main(X: T.Tensor((1,), "float64"), Y: T.Tensor((8,), "float64")):
        with T.Kernel(1, threads=1):
            named = T.float32(0.1)
            Y[0] = T.float64(T.float32(0.1))
            Y[1] = T.float64(T.float16(0.1))
            Y[2] = T.Cast("bfloat16", named)
            Y[3] = T.Cast("float32", T.int32(2**24 + 1))
            Y[4] = X[0] * 0.1
            Y[5] = T.cast(0.1, "float16")
            T.fill(Y[6:8], 0.1)

    tenth = torch.tensor(0.1, dtype=torch.float64)
    narrow = [x.item() for x in (tenth.float(), tenth.half(), tenth.bfloat16())]
    result = compiled(main)(torch.ones(1, dtype=torch.float64))
    assert result.tolist() == [*narrow, 2**24, 0.1, narrow[1], 0.1, 0.1]


def test_constants_that_only_unrolling_makes():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                for j in T.unroll(8, explicit=True):
                    Y[j, i] = X[i] * (T.float32(j + 1) / 7.0)

    x = torch.randn(64, generator=torch.Generator().manual_seed(0))
    assert_same_bits(compiled(main)(x), x * (torch.arange(1.0, 9)[:, None] / torch.tensor(7.0)))


def test_rounding_by_a_magic_number_and_dividing_by_a_constant():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((2, 64), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Y[0, i] = X[i] + 12582912.0 - 12582912.0
                Y[1, i] = X[i] / 3.0

    x = torch.arange(64) * 0.37
    assert_same_bits(compiled(main)(x), torch.stack([x.round(), x / torch.full((64,), 3.0)]))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_nan_is_not_simplified_away(dtype):
    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Y: T.Tensor((3, 64), "bool")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Y[0, i] = X[i] != X[i]
                Y[1, i] = not X[i] < 1
                Y[2, i] = X[i] - X[i] == 0

    x = torch.tensor([math.nan, math.inf, 0, 2], dtype=getattr(torch, dtype)).repeat(16)
    assert torch.equal(compiled(main)(x), torch.stack([x != x, ~(x < 1), x - x == 0]))


def test_minus_zero_is_not_taken_for_the_zero_beyond_a_tensor():
    @T.prim_func
    def main(X: T.Tensor((1,), "float32"), n: T.int32, Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            Y[T.get_thread_binding()] = T.if_then_else(T.get_thread_binding() < 32, X[n], -0.0)

    assert compiled(main)(torch.ones(1), 5).signbit().tolist() == [False] * 32 + [True] * 32


def test_a_constant_in_host_code():
    n = T.dynamic("n")

    @T.prim_func
    def main(Y: T.Tensor((n,), "int32"), scale: T.float64):
        with T.Kernel(T.int32((scale * T.float64(math.pi) - 3.14159265) * 1e9), threads=1) as block:
            Y[block] = 1

    compiled(main, out_idx=None)(y := torch.zeros(400).int(), 1.0)
    assert y.sum() == 3
