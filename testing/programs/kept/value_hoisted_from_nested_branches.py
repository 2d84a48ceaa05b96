"""Nested branches in which LLVM hoisted the thread's index, and lost it on one path."""

import tilelang.language as T

CHIP = "gfx950"
VALUES = {"n0": 24, "M0": 69, "Table0": [0, 0, 0, 0, 0, 1]}
BY_ROWS = True
M0 = T.dynamic("M0")


@T.prim_func
def main(
    n0: T.int32,
    In0: T.Tensor((M0, 16), "float16"),
    Table0: T.Tensor((6,), "int32"),
    In1: T.Tensor((88, 16), "float16"),
    In2: T.Tensor((29,), "float16"),
    Out0: T.Tensor((192,), "float32"),
):
    with T.Kernel(T.ceildiv(n0, 8), threads=(128, 2)) as bx:
        ty = T.get_thread_binding(1)
        f0 = T.alloc_fragment((64, 16), "float16")
        f1 = T.alloc_fragment((32, 16), "float16")
        f2 = T.alloc_fragment((64, 32), "float32")
        f3 = T.alloc_fragment((32,), "float16")
        v0 = T.alloc_var("float32", init=0)
        if Table0[bx * 2 + ty] > 0:
            T.copy(In0[bx * 2 + ty : bx * 2 + ty + 64, 0:16], f0)
        else:
            for i, j in T.Parallel(64, 16):
                f0[i, j] = In0[0, j]
        T.copy(In1[(bx + ty) * 32, 0], f1)
        T.gemm(f0, f1, f2, clear_accum=True, transpose_B=True)
        T.copy(In2[T.cast(bx * 2 + ty, "uint32") : T.cast(bx * 2 + ty, "uint32") + 32], f3)
        for i in T.Parallel(32):
            t0 = T.cast(f3[i], "float32")
            v0 = f2[i, i]
            v0 += t0
            Out0[(bx * 2 + ty) * 32 + i] = Out0[(bx * 2 + ty) * 32 + i] + 1
