"""Small kernels that the runtime's tests share."""

import tilelang.language as T
import torch


def hip(chip="gfx942"):
    return {"kind": "hip", "mcpu": chip}


def integers(*shape, dtype=torch.float16):
    return torch.randint(-3, 4, shape).to(dtype)


def add_constant(constant, n=64, dtype="float32"):
    @T.prim_func
    def add(A: T.Tensor((n,), dtype), B: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(n):
                B[i] = A[i] + constant

    return add


def matmul(M=64, N=64, K=64, block_M=32, block_N=32, block_K=32, threads=64, name=None, unused=0):
    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float32"),
    ):
        grid = T.ceildiv(N, block_N), T.ceildiv(M, block_M)
        with T.Kernel(*grid, threads=threads, name=name) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_N, block_K), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[by * block_M, bx * block_N])

    return matmul


def product(a, b):
    return a.float() @ b.float().T


def scaled_on_one_side():
    """A GEMM with MX scales for A alone, so that B's is one constant for all lanes."""
    fp8 = "float8_e4m3fn"

    @T.prim_func
    def scaled(
        A: T.Tensor((32, 256), fp8),
        B: T.Tensor((32, 256), fp8),
        S: T.Tensor((32, 8), "uint8"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_shared((32, 256), fp8), T.alloc_shared((32, 256), fp8)
            c = T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm_v2(a, b, c, transpose_B=True, clear_accum=True, scale_a=S)
            T.copy(c, C)

    return scaled
