"""An MXFP4 GEMM: C = A @ B.T, where each byte holds two E2M1 numbers, the first in its low bits.

Every 32 numbers along K share an E8M0 scale: a byte e that stands for 2 ** (e - 127). Only
gfx950 has the scaled MFMA that applies them, so other chips are correct but far slower.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma

GFX950 = {"kind": "hip", "mcpu": "gfx950"}


def mxfp4(M, N, K, block_M=128, block_N=128, block_K=256):
    if K % 32:
        raise ValueError(f"K={K} must be a multiple of 32, the numbers that share a scale")
    formats = {"a_format": "e2m1", "b_format": "e2m1"}

    @T.prim_func
    def mxfp4(
        A: T.Tensor((M, K // 2), "uint8"),
        B: T.Tensor((N, K // 2), "uint8"),
        ScaleA: T.Tensor((M, K // 32), "uint8"),
        ScaleB: T.Tensor((N, K // 32), "uint8"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=256) as (bx, by):
            a = T.alloc_shared((block_M, block_K // 2), "uint8")
            b = T.alloc_shared((block_N, block_K // 2), "uint8")
            sa = T.alloc_shared((block_M, block_K // 32), "uint8")
            sb = T.alloc_shared((block_N, block_K // 32), "uint8")
            c = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[by * block_M, k * block_K // 2], a)
                T.copy(B[bx * block_N, k * block_K // 2], b)
                T.copy(ScaleA[by * block_M, k * block_K // 32], sa)
                T.copy(ScaleB[bx * block_N, k * block_K // 32], sb)
                T.gemm_v2(a, b, c, transpose_B=True, scale_a=sa, scale_b=sb, **formats)
            T.copy(c, C[by * block_M, bx * block_N])

    return mxfp4


def dequantize(packed, scales):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).int()
    values = torch.cat([magnitudes, -magnitudes])[codes]
    return values * torch.exp2(scales - 127.0).repeat_interleave(32, dim=1)


def main(M=128, N=128, K=2048, target=GFX950, **tile):
    tilelang_mfma.enable()
    kernel = tilelang.compile(mxfp4(M, N, K, **tile), out_idx=[4], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, b = (torch.randint(256, (rows, K // 2), dtype=torch.uint8) for rows in (M, N))
        sa, sb = (torch.randint(124, 128, (rows, K // 32), dtype=torch.uint8) for rows in (M, N))
    expected = (dequantize(a, sa) @ dequantize(b, sb).T).bfloat16()
    torch.testing.assert_close(kernel(a, b, sa, sb), expected, rtol=1e-2, atol=1e-2)
    print("MXFP4 matches torch")
    return kernel


if __name__ == "__main__":
    main()
