"""The GEMM of token-by-token decoding: C = A @ W.T, where A has 1 to 16 rows.

The tile has exactly M rows, however many the MFMA has: the compiler pads and masks it. The kernel
is memory-bound on W, and no wave needs another's rows of W, so it skips shared memory. An iteration
is much shorter than a load's latency, so `num_stages=4` prefetches several tiles.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def decode_gemm(M, N, K, dtype="float16", block_N=64, block_K=128, num_stages=4, threads=256):
    @T.prim_func
    def decode_gemm(
        A: T.Tensor((M, K), dtype), W: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(N, block_N), threads=threads) as bx:
            a = T.alloc_shared((M, block_K), dtype)
            w = T.alloc_fragment((block_N, block_K), dtype)
            c = T.alloc_fragment((M, block_N), "float32")

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=num_stages):
                T.copy(A[0, k * block_K], a)
                T.copy(W[bx * block_N, k * block_K], w)
                T.gemm_v2(a, w, c, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
            T.copy(c, C[0, bx * block_N])

    return decode_gemm


def reference(a, w):
    return (a.float() @ w.float().T).to(a.dtype)


def main(M=4, N=256, K=1024, dtype="float16", target="auto", **tile):
    tilelang_mfma.enable()
    kernel = tilelang.compile(decode_gemm(M, N, K, dtype, **tile), out_idx=[2], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, w = (torch.randn(rows, K, dtype=getattr(torch, dtype)) for rows in (M, N))
    torch.testing.assert_close(kernel(a, w), reference(a, w), rtol=1e-2, atol=1e-3)
    print(f"Decoding {M} rows matches torch")
    return kernel


if __name__ == "__main__":
    main()
