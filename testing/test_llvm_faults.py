"""Integer arithmetic that LLVM miscompiles unless it is kept from its shortcuts."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import assert_exact, compiled

CASES = {
    "24 bits": ("int32", lambda a, b: (a & 0xFFFFFF) // (b & 0xFFFF | 1), 0xDFFFBB, 3),
    "24 bits, remainder": ("int32", lambda a, b: (a & 0xFFFFFF) % (b & 0xFFFF | 1), 0xECC267, 3),
    "24 bits of 64": ("int64", lambda a, b: (a & 0xFFFFFF) // (b & 0xFFFF | 1), 0xDFFFBB, 3),
}


@pytest.mark.parametrize("threads", [64, 256], ids=["vectors", "scalars"])
@pytest.mark.parametrize("case", CASES)
def test_division_of_operands_with_known_ranges(case, threads):
    dtype, divide, dividend, divisor = CASES[case]

    @T.prim_func
    def main(A: T.Tensor((256,), dtype), B: T.Tensor((256,), dtype), C: T.Tensor((256,), dtype)):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(256):
                C[i] = divide(A[i], B[i])

    a = dividend + torch.arange(256, dtype=getattr(torch, dtype))
    b = torch.full_like(a, divisor)
    assert_exact(compiled(main)(a, b), divide(a, b))


def test_a_divisor_that_all_lanes_read_from_lds():
    @T.prim_func
    def main(A: T.Tensor((64,), "int32"), C: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "int32")
            T.copy(A, tile)
            for i in T.Parallel(64):
                C[i] = (tile[i] & 0xFFFFFF) // (tile[0] & 0xFF)

    a = 0xDFFF03 + torch.arange(64).int() * 4
    assert_exact(compiled(main)(a), a // 3)
