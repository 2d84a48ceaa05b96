"""Split-K: C += A @ B.T, with K split among workgroups that add their results atomically.

It keeps every compute unit busy when M and N are small and K is long. The order of the additions
varies, so the last bits of C may differ between runs on a GPU.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


@tilelang_mfma.named_by("splits")
def split_k(M, N, K, splits=4, block_M=64, block_N=64, block_K=64):
    grid = (T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits)
    iterations = T.ceildiv(K, splits * block_K)  # Reads past the end of K give zeros.

    @T.prim_func
    def split_k(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(*grid, threads=256) as (bx, by, split):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_N, block_K), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(c)
            for k in T.Pipelined(iterations, num_stages=2):
                T.copy(A[by * block_M, (split * iterations + k) * block_K], a)
                T.copy(B[bx * block_N, (split * iterations + k) * block_K], b)
                T.gemm_v2(a, b, c, transpose_B=True)
            T.atomic_add(C[by * block_M, bx * block_N], c)  # Epilogue: add this split's result.

    return split_k


def main(M=64, N=128, K=2048, splits=4, target="auto"):
    tilelang_mfma.enable()
    kernel = tilelang.compile(split_k(M, N, K, splits), target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, b, c = torch.randn(M, K).half(), torch.randn(N, K).half(), torch.zeros(M, N)
    kernel(a, b, c)
    torch.testing.assert_close(c, a.float() @ b.float().T, rtol=1e-4, atol=1e-3)
    print(f"K in {splits} parts matches torch")
    return kernel


if __name__ == "__main__":
    main()
