"""C = A @ B.T, written one level below `T.gemm_v2`, with `MatrixCoreIntrinEmitter`.

The kernel chooses the wave grid, the layout of shared memory and the order of reads and MFMAs.
The emitter knows which lane and register each element belongs in.
"""

import tilelang
import tilelang.language as T
import torch
from tilelang.layout import make_swizzled_layout

import tilelang_mfma
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter


def emitter_gemm(M, N, K, target="auto", block_M=128, block_N=128, block_K=64):
    mma = MatrixCoreIntrinEmitter(
        a_dtype="float16",
        b_dtype="float16",
        accum_dtype="float32",
        b_transposed=True,
        block_row_warps=2,
        block_col_warps=2,
        warp_row_tiles=block_M // 2,
        warp_col_tiles=block_N // 2,
        chunk=block_K,
        k_pack=2,  # Eight elements a lane: one 128-bit read.
        target=target,
    )
    grid = (T.ceildiv(N, block_N), T.ceildiv(M, block_M))

    @T.prim_func
    def emitter_gemm(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(*grid, threads=mma.threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "float16")
            b = T.alloc_shared((block_N, block_K), "float16")
            a_local = T.alloc_local(mma.warp_rows * mma.k_pack * mma.local_size_a, "float16")
            b_local = T.alloc_local(mma.warp_cols * mma.k_pack * mma.local_size_b, "float16")
            c_local = T.alloc_local(mma.warp_rows * mma.warp_cols * mma.local_size_out, "float32")
            T.annotate_layout({a: make_swizzled_layout(a), b: make_swizzled_layout(b)})

            T.clear(c_local)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                for ki in T.unroll(block_K // (mma.k_pack * mma.micro_size_k)):
                    mma.ldmatrix_a(a_local, a, ki)
                    mma.ldmatrix_b(b_local, b, ki)
                    mma.mfma(a_local, b_local, c_local)
            mma.stmatrix(c_local, C, pid_m=by, pid_n=bx)

    return emitter_gemm


def main(M=256, N=256, K=512, target="auto"):
    tilelang_mfma.enable()
    kernel = tilelang.compile(emitter_gemm(M, N, K, target), out_idx=[2], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, b = torch.randn(M, K).half(), torch.randn(N, K).half()
    expected = (a.float() @ b.float().T).half()
    torch.testing.assert_close(kernel(a, b), expected, rtol=1e-3, atol=1e-3)
    print("The emitter's GEMM matches torch")
    return kernel


if __name__ == "__main__":
    main()
