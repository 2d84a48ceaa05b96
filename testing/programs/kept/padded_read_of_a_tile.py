"""Lanes of padding read elements of a tile that another wave has just written."""

import tilelang.language as T

CHIP = "gfx950"
VALUES = {"M0": 28, "n0": -6755399441055745.0}
COMPUTE_UNITS = 1
BITWISE = ["Out0", "Out1"]
M0 = T.dynamic("M0")


@T.prim_func
def main(
    In0: T.Tensor((32, 28), "float32"),
    Out0: T.Tensor((M0, 32), "float64"),
    n0: T.float64,
    Out1: T.Tensor((32,), "float64"),
    Out2: T.Tensor((32,), "float32"),
):
    with T.Kernel(2, threads=192) as bx:
        s0 = T.alloc_shared((16, 28), "float32")
        f0 = T.alloc_fragment((16,), "float32")
        s1 = T.alloc_shared((28, 16), "float64")
        f1 = T.alloc_fragment((16,), "float64")
        T.copy(In0[bx * 16, 0], s0)
        T.reduce_sum(s0, f0, dim=1)
        for i, g in T.Parallel(8, 2):
            if (i * 2 + g) % 3 == 0:
                continue
            f0[i * 2 + g] = f0[i * 2 + g] + s0[i * 2 + g, i * 2 + g]
        T.fill(s1, n0)
        T.copy(s1, Out0[0, bx * 16])
        T.fill(f1, T.float64(18.424375720453362))
        T.copy(f1, Out1[bx * 16])
        T.copy(f0, Out2[bx * 16])
