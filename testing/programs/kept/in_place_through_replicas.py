"""Half of the waves load elements that the other half store, in the same memory."""

import tilelang.language as T

CHIP = "gfx942"
OVERLAP = ("In0", "Out0", 0)


@T.prim_func
def main(In0: T.Tensor((22, 8), "float16"), Out0: T.Tensor((22, 8), "float16")):
    with T.Kernel(2, threads=256) as bx:
        f0 = T.alloc_fragment((16, 8), "float16")
        for i, j in T.Parallel(16, 8):
            f0[i, j] = In0[bx * 16 + i, j] + 1
        T.copy(f0, Out0[bx * 16, 0])
