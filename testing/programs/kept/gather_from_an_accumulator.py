import tilelang.language as T

CHIP = "gfx950"
VALUES = {
    "n0": 5,
    "n1": 8,
    "Table0": [1, 2, 4, 1, 1, 4, 1, 0],
    "Table1": [6, 9, 3, 4, 14, 15, 0, 2, 7, 12, 5, 8, 10, 11, 1, 13],
    "n2": 16,
    "M0": 16,
}
M0 = T.dynamic("M0")


@T.prim_func
def main(
    n0: T.int32,
    n1: T.int32,
    Table0: T.Tensor((8,), "int64"),
    In0: T.Tensor((16, 80), "float32"),
    In1: T.Tensor((32, 16), "float32"),
    Table1: T.Tensor((16,), "int32"),
    In2: T.Tensor((8, 32), "float32"),
    n2: T.int64,
    Out0: T.Tensor((16, 32), "float32"),
    Out1: T.Tensor((M0, 32), "float32"),
    Out2: T.Tensor((16, 32), "int32"),
):
    with T.Kernel(T.ceildiv(n0, 8), threads=256) as bx:
        s0 = T.alloc_shared((16, 16), "float32")
        s1 = T.alloc_shared((32, 16), "float32")
        f0 = T.alloc_fragment((16, 32), "float32")
        s2 = T.alloc_shared((16, 32), "float32")
        f1 = T.alloc_fragment((16, 32), "int32")
        T.clear(f0)
        for k0 in T.Pipelined(n1, num_stages=3):
            T.copy(In0[0, Table0[k0] * 16], s0)
            T.copy(In1[bx * 32, bx * 16], s1)
            T.gemm(s0, s1, f0, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
        for i, j in T.Parallel(16, 32):
            s2[i, j] = T.cast((T.cast((f0[i, j] - 1), "int32") % 7 - 3), "float32")
        for j, i in T.Parallel(32, 16):
            f1[i, j] = T.cast(f0[Table1[i], j], "int32") % 7 - 3
        for i, j in T.Parallel(16, 32):
            f0[i, j] = T.if_then_else(j < n2, In2[bx * 16 + i, (T.cast(bx, "uint32")) * 32 + j], 1)
        T.copy(f0, Out0[0, 0])
        T.copy(s2, Out1[0, 0])
        T.copy(f1, Out2[0, 0])
