"""A value goes one iteration ahead, in a loop whose tiles go two."""

import tilelang.language as T

CHIP = "gfx90a"
VALUES = {
    "n0": 13,
    "Table0": [0, 1, 6],
    "M0": 128,
    "Table1": [0, 2, 1, 2, 2, 0],
    "n1": 120,
    "M1": 129,
    "M2": 136,
    "M3": 256,
}
M0 = T.dynamic("M0")
M1 = T.dynamic("M1")
M2 = T.dynamic("M2")
M3 = T.dynamic("M3")


@T.prim_func
def main(
    n0: T.int32,
    Table0: T.Tensor((3,), "int32"),
    In0: T.Tensor((M0, 96), "float16"),
    In1: T.Tensor((64, 760), "float16"),
    In2: T.Tensor((128, 256), "float32"),
    Table1: T.Tensor((6,), "int32"),
    In3: T.Tensor((74,), "float32"),
    In4: T.Tensor((6,), "float32"),
    n1: T.int32,
    In5: T.Tensor((256,), "float32"),
    In6: T.Tensor((M1,), "float32"),
    In7: T.Tensor((M2,), "float32"),
    Out0: T.Tensor((M3, 81), "float32"),
):
    with T.Kernel(T.ceildiv(n0, 8), threads=256) as bx:
        s0 = T.alloc_shared((128, 32), "float16")
        s1 = T.alloc_shared((32, 128), "float16")
        f0 = T.alloc_fragment((128, 128), "float32")
        f1 = T.alloc_fragment((128, 128), "float32")
        T.copy(In2[0:128, bx * 128 : bx * 128 + 128], f1)
        for k0 in T.Pipelined(Table0[bx], Table0[bx + 1], num_stages=3):
            x0 = k0 % 3
            T.copy(In0[0, x0 * 32], s0)
            T.copy(In1[bx * 32 : bx * 32 + 32, k0 * 128 : k0 * 128 + 128], s1)
            T.gemm(s0, s1, f0, clear_accum=True)
            for i, j in T.Parallel(128, 128):
                f1[i, j] += f0[i, j] * (In3[Table1[k0] * 8 + i] * In4[k0])
        for i, j, g in T.Parallel(128, 32, 4):
            if i < n1:
                continue
            f1[i, j * 4 + g] = In7[bx * 8 + j * 4 + g] + 2
        T.copy(f1, Out0[bx * 128, 0])
