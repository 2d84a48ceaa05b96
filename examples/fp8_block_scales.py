"""An fp8 GEMM, C = A @ B.T, with float32 scales for each 1×128 of A and each 128×128 of B.

Each block of K is multiplied unscaled, then scaled into a second accumulator. "float8_e4m3" is the
native encoding: `torch.float8_e4m3fnuz` on gfx942, and `torch.float8_e4m3fn` on gfx950.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma

BLOCK = 128


def fp8_block_scales(M, N, K, dtype="float8_e4m3", block_M=128):
    @T.prim_func
    def fp8_block_scales(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScaleA: T.Tensor((T.ceildiv(K, BLOCK), M), "float32"),
        ScaleB: T.Tensor((T.ceildiv(K, BLOCK), T.ceildiv(N, BLOCK)), "float32"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, BLOCK), T.ceildiv(M, block_M), threads=256) as (bx, by):
            a = T.alloc_shared((block_M, BLOCK), dtype)
            b = T.alloc_shared((BLOCK, BLOCK), dtype)
            scale = T.alloc_fragment((block_M,), "float32")
            unscaled = T.alloc_fragment((block_M, BLOCK), "float32")
            c = T.alloc_fragment((block_M, BLOCK), "float32")

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, BLOCK), num_stages=2):
                T.copy(ScaleA[k, by * block_M], scale)
                T.copy(A[by * block_M, k * BLOCK], a)
                T.copy(B[bx * BLOCK, k * BLOCK], b)
                T.gemm_v2(a, b, unscaled, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_M, BLOCK):
                    c[i, j] += unscaled[i, j] * (scale[i] * ScaleB[k, bx])
            T.copy(c, C[by * block_M, bx * BLOCK])

    return fp8_block_scales


def dequantize(x, scales, rows_per_scale):
    spread = scales.T.repeat_interleave(rows_per_scale, 0).repeat_interleave(BLOCK, 1)
    return x.float() * spread[: x.shape[0], : x.shape[1]]


def main(M=128, N=256, K=1024, target="auto"):
    tilelang_mfma.enable()
    kernel = tilelang.compile(fp8_block_scales(M, N, K), out_idx=[4], target=target)
    fp8, blocks = kernel.params[0].torch_dtype(), -(-K // BLOCK)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, b = torch.randn(M, K).to(fp8), torch.randn(N, K).to(fp8)
        scale_a, scale_b = torch.rand(blocks, M), torch.rand(blocks, -(-N // BLOCK))
    expected = (dequantize(a, scale_a, 1) @ dequantize(b, scale_b, BLOCK).T).bfloat16()
    torch.testing.assert_close(kernel(a, b, scale_a, scale_b), expected, rtol=1e-2, atol=1e-2)
    print(f"Block-scaled {fp8} matches torch")
    return kernel


if __name__ == "__main__":
    main()
