"""LLVM pairs the writes of an LDS copy wrongly, where some of them are of AGPRs."""

import tilelang.language as T

CHIP = "gfx90a"
VALUES = {"Table0": [1, 0, 2, -1, 1], "Table1": [3, 2, 2, 3]}


@T.prim_func
def main(
    In0: T.Tensor((96, 16), "int32"),
    Table0: T.Tensor((5,), "int32"),
    In1: T.Tensor((8, 10), "float16"),
    Table1: T.Tensor((4,), "int32"),
    In2: T.Tensor((8, 19), "float16"),
    In3: T.Tensor((8,), "float32"),
    Out1: T.Tensor((32,), "float32"),
):
    with T.Kernel(2, threads=192) as bx:
        s0 = T.alloc_shared((48, 16), "float16")
        s1 = T.alloc_shared((8, 16), "float16")
        f0 = T.alloc_fragment((48, 8), "float32")
        s2 = T.alloc_shared((8, 16), "float16")
        f1 = T.alloc_fragment((48, 8), "float32")
        f2 = T.alloc_fragment((8,), "float32")
        s3 = T.alloc_shared((16,), "float32")
        T.clear(f0)
        for k0 in T.serial(1):
            T.clear(f1)
            for k2 in T.Pipelined(5, num_stages=2):
                T.copy(In0[0, 0], s0)
                x1 = Table0[k2]
                T.copy(In1[0, x1], s1)
                T.gemm(s0, s1, f0, transpose_B=True)
                x2 = Table1[k0]
                for i, j in T.Parallel(8, 16):
                    s2[i, j] = T.if_then_else(f0[0, j // 2] > 0, In2[i, x2], 0)
                T.gemm(s0, s2, f1, transpose_B=True)
            T.reduce_sum(f1, f2, dim=0)
        T.copy(In3[0:16], s3)
        for i, _j in T.Parallel(48, 8):
            T.atomic_add(s3[0], T.cast(T.cast(f0[i, 0], "int32"), "float32"))
        for i in T.Parallel(16):
            Out1[bx * 16 + i] += s3[i]
