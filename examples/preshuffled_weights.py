"""C = A @ W.T, with weights that were reordered once so that they skip shared memory.

`preshuffle` turns float16 [N, K] into [N / 16, K / 8, 16, 8], which a wave reads straight into
registers, 16 bytes a lane. A tile is a slice of the first two axes.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def preshuffled(M, N, K, block_M=64, block_N=128, block_K=64):
    rows, columns = block_N // 16, block_K // 8

    @T.prim_func
    def preshuffled(
        A: T.Tensor((M, K), "float16"),
        W: T.Tensor((T.ceildiv(N, 16), T.ceildiv(K, 8), 16, 8), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=256) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[by * block_M, k * block_K], a)
                w = W[bx * rows : (bx + 1) * rows, k * columns : (k + 1) * columns, :, :]
                T.gemm_v2(a, w, c, policy=T.GemmWarpPolicy.FullCol, b_preshuffled=True)
            T.copy(c, C[by * block_M, bx * block_N])

    return preshuffled


def main(M=64, N=256, K=512, target="auto"):
    tilelang_mfma.enable()
    kernel = tilelang.compile(preshuffled(M, N, K), out_idx=[2], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, w = torch.randn(M, K).half(), torch.randn(N, K).half()
    c = kernel(a, tilelang_mfma.preshuffle(w))
    torch.testing.assert_close(c, (a.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)
    print("Preshuffled weights match torch")
    return kernel


if __name__ == "__main__":
    main()
