"""A software-pipelined GEMM: C = A @ B.T in float16, accumulated in float32.

It runs on the local AMD GPU or, where there is none, on the simulator.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def matmul(M, N, K, block_M=128, block_N=128, block_K=64, num_stages=2, threads=256):
    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_N, block_K), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")  # The accumulator, in registers.

            T.clear(c)
            # Software pipelining: the next tiles of A and B load while these are multiplied.
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=num_stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm_v2(a, b, c, transpose_B=True)
            T.copy(c, C[by * block_M, bx * block_N])  # Epilogue: round to float16, and store.

    return matmul


def main(M=512, N=512, K=512, target="auto"):
    tilelang_mfma.enable()
    kernel = tilelang.compile(matmul(M, N, K), out_idx=[2], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, b = torch.randn(M, K).half(), torch.randn(N, K).half()
    expected = (a.float() @ b.float().T).half()
    torch.testing.assert_close(kernel(a, b), expected, rtol=1e-3, atol=1e-3)
    print(f"The {M}×{N}×{K} GEMM matches torch")
    return kernel


if __name__ == "__main__":
    main()
