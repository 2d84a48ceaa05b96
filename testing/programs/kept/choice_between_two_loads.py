"""A choice between a register and a tensor, under a guard, in which LLVM picked one address."""

import tilelang.language as T

CHIP = "gfx90a"
VALUES = {"n0": 3, "n1": -3, "n5": 3, "M1": 32}
M1 = T.dynamic("M1")


@T.prim_func
def main(
    n0: T.int32,
    n1: T.int32,
    Out1: T.Tensor((32, 29), "float32"),
    n5: T.int32,
    In3: T.Tensor((M1, 6), "float32"),
):
    with T.Kernel(T.ceildiv(n0, 8), threads=96):
        s0 = T.alloc_shared((32, 32), "bfloat16")
        s1 = T.alloc_shared((32, 32), "bfloat16")
        f0 = T.alloc_fragment((32, 32), "float32")
        T.clear(s0)
        T.clear(s1)
        T.fill(f0, 1)
        for _ in T.serial(n1):
            T.gemm(s0, s1, f0, transpose_A=True, transpose_B=True)
        for j, i in T.Parallel(32, 32):
            for r in T.serial(n5):
                Out1[i, j] -= T.if_then_else(In3[i, r] != 0, f0[i, j], Out1[i, j])
