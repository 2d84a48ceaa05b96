import tilelang.language as T

CHIP = "gfx950"
VALUES = {"Table0": [3, 3], "M0": 64}
M0 = T.dynamic("M0")


@T.prim_func
def main(
    In0: T.Tensor((16, 31), "int32"),
    Table0: T.Tensor((2,), "uint32"),
    In1: T.Tensor((M0,), "int32"),
    Out0: T.Tensor((16,), "int32"),
):
    with T.Kernel(2, threads=128) as bx:
        f0 = T.alloc_fragment((8, 40), "int32")
        s0 = T.alloc_shared((16,), "int32")
        s1 = T.alloc_shared((8,), "int32")
        for i, j in T.Parallel(8, 40):
            f0[i, j] = T.if_then_else(i % 4 != 0, In0[bx * 8 + i, j], 0)
        T.copy(In1[Table0[bx] * 16], s0)
        for i, j in T.Parallel(8, 40):
            T.atomic_add(s0[T.cast(f0[i, (j + bx + 1) % 40], "int32") % 16], f0[i, j])
        T.copy(s0[0:8], s1)
        T.copy(s1, Out0[bx * 8])
