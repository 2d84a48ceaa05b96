"""Bytes that are preshuffled, masked or scaled from a table keep the fastest route."""

import re

import pytest
import tilelang.language as T
import torch
from gemm_kit import assert_exact, compiled, integers

import tilelang_mfma
from tilelang_mfma.runtime import executable_of

SIDE, DEPTH = 64, 128


def blocked_gemm(iterations, route, stages=3):
    """C = the sum over k of Scale[k] * A @ W.T, for the first `count` rows of A."""

    @T.prim_func
    def main(
        A: T.Tensor((SIDE, iterations * DEPTH), "int8"),
        W: T.Tensor((SIDE // 16, iterations * DEPTH // 16, 16, 16), "int8"),
        Scale: T.Tensor((iterations,), "float32"),
        count: T.int32,
        C: T.Tensor((SIDE, SIDE), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, w = (T.alloc_shared((SIDE, DEPTH), "int8") for _ in range(2))
            part = T.alloc_fragment((SIDE, SIDE), "int32")
            c = T.alloc_fragment((SIDE, SIDE), "float32")
            T.clear(c)
            for k in T.Pipelined(iterations, num_stages=stages):
                for i, j in T.Parallel(SIDE, DEPTH):
                    a[i, j] = T.if_then_else(i < count, A[i, k * DEPTH + j], 0)
                if route == "registers":
                    T.gemm_v2(
                        a, W[:, k * 8 : k * 8 + 8, :, :], part, b_preshuffled=True, clear_accum=True
                    )
                else:
                    for n, j in T.Parallel(SIDE, DEPTH):
                        column = j if route == "lds" else j ^ 1
                        w[n, j] = W[n // 16, k * 8 + column // 16, n % 16, column % 16]
                    T.gemm_v2(a, w, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(SIDE, SIDE):
                    c[i, j] += T.cast(part[i, j], "float32") * Scale[k]
            T.copy(c, C)

    return main


def checked_assembly(iterations, route):
    kernel = compiled(blocked_gemm(iterations, route), "gfx950")
    a, w = (integers((SIDE, iterations * DEPTH), "int8", -9, 9, seed) for seed in range(2))
    scale = torch.arange(1.0, iterations + 1)
    read = w[:, torch.arange(w.shape[1]) ^ 1] if route == "swapped pairs" else w
    expected = (a.double() * scale.repeat_interleave(DEPTH)) @ read.double().T
    expected[50:] = 0
    assert_exact(kernel(a, tilelang_mfma.preshuffle(w), scale, 50), expected.float())
    return executable_of(kernel).build.assembly


def loads(assembly):
    return re.findall(r"(?:buffer|global)_load_.*", assembly)


def test_both_tiles_go_straight_into_lds_and_stay_in_flight():
    assembly = checked_assembly(12, "lds")
    assert sum(not load.endswith("lds") for load in loads(assembly)) == 1  # The table of scales.
    loop = re.search(r"(\.LBB0_\d+):.*Loop Header(?s:.*)s_cbranch_\w+ \1\b", assembly)[0]
    assert "v_mfma" in loop and "vmcnt(0)" not in loop


def test_vectors_that_are_not_the_tensors_own_go_through_registers():
    assert not any(load.endswith("lds") for load in loads(checked_assembly(3, "swapped pairs")))


@pytest.mark.parametrize("iterations", [1, 12])
def test_weights_reach_registers_in_whole_vectors(iterations):
    found = loads(checked_assembly(iterations, "registers"))
    assert not any(load.endswith("lds") or "byte" in load for load in found)
