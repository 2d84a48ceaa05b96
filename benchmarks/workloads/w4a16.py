"""A GEMM with 4-bit weights and 16-bit activations: C = A @ ((W - zeros) * scales).T

Each int32 of W holds eight weights along K, the first in its low bits. Every `group` weights along
K share a zero point and a scale. The weights are dequantized in registers.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def w4a16(
    M,
    N,
    K,
    dtype="float16",
    group=128,
    block_M=64,
    block_N=128,
    block_K=128,
    num_stages=2,
    threads=256,
):
    if group % block_K or K % group:
        raise ValueError(f"block_K={block_K} must divide group={group}, which must divide K={K}")

    @T.prim_func
    def w4a16(
        A: T.Tensor((M, K), dtype),
        W: T.Tensor((N, K // 8), "int32"),
        Zeros: T.Tensor((K // group, N), "uint8"),
        Scales: T.Tensor((K // group, N), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            words = T.alloc_fragment((block_N, block_K // 8), "int32")
            zeros = T.alloc_fragment((block_N,), "uint8")
            scales = T.alloc_fragment((block_N,), dtype)
            w = T.alloc_fragment((block_N, block_K), dtype)
            c = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(c)
            for k in T.Pipelined(K // block_K, num_stages=num_stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(W[bx * block_N, k * block_K // 8], words)
                T.copy(Zeros[k * block_K // group, bx * block_N], zeros)
                T.copy(Scales[k * block_K // group, bx * block_N], scales)
                for n, j in T.Parallel(block_N, block_K):
                    q = (words[n, j // 8] >> (j % 8 * 4)) & 15
                    w[n, j] = (T.cast(q, dtype) - T.cast(zeros[n], dtype)) * scales[n]
                T.gemm(a, w, c, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
            T.copy(c, C[by * block_M, bx * block_N])

    return w4a16


def reference(a, words, zeros, scales):
    q = (words[..., None] >> torch.arange(0, 32, 4, device=a.device) & 15).to(a.dtype)
    q = q.reshape(len(words), len(zeros), -1)
    w = (q - zeros.T[..., None].to(a.dtype)) * scales.T[..., None]
    return (a.float() @ w.flatten(1).float().T).to(a.dtype)


def main(M=48, N=256, K=512, dtype="float16", group=128, target="auto", **tile):
    tilelang_mfma.enable()
    kernel = tilelang.compile(w4a16(M, N, K, dtype, group, **tile), out_idx=[4], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a = torch.randn(M, K, dtype=getattr(torch, dtype))
        words = torch.randint(-(2**31), 2**31, (N, K // 8), dtype=torch.int32)
        zeros = torch.randint(16, (K // group, N), dtype=torch.uint8)
        scales = torch.rand(K // group, N, dtype=a.dtype) / 8
    c = kernel(a, words, zeros, scales)
    rounding = torch.finfo(a.dtype).eps
    torch.testing.assert_close(c, reference(a, words, zeros, scales), rtol=rounding, atol=1e-3)
    print(f"W4A16 in {dtype} matches torch")
    return kernel


if __name__ == "__main__":
    main()
