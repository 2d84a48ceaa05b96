"""The four dataflows: A and B may each be in shared memory (S) or in registers (R).

Only the allocation differs. Shared memory (LDS) suits an operand that several waves read. Registers
suit one that a single wave reads, so the policy gives each wave its own rows of such an operand.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma

ALLOCATE = {"S": T.alloc_shared, "R": T.alloc_fragment}
POLICIES = {
    "SS": T.GemmWarpPolicy.Square,
    "SR": T.GemmWarpPolicy.FullCol,
    "RS": T.GemmWarpPolicy.FullRow,
    "RR": T.GemmWarpPolicy.Square,
}


def matmul(M, N, K, flow, block_M=64, block_N=64, block_K=64):
    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=256) as (bx, by):
            a = ALLOCATE[flow[0]]((block_M, block_K), "float16")
            b = ALLOCATE[flow[1]]((block_N, block_K), "float16")
            c = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm_v2(a, b, c, transpose_B=True, policy=POLICIES[flow])
            T.copy(c, C[by * block_M, bx * block_N])

    return matmul


def main(M=128, N=128, K=512, target="auto"):
    tilelang_mfma.enable()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        a, b = torch.randn(M, K).half(), torch.randn(N, K).half()
    expected = (a.float() @ b.float().T).half()
    kernels = {}
    for flow in POLICIES:
        kernels[flow] = tilelang.compile(matmul(M, N, K, flow), out_idx=[2], target=target)
        torch.testing.assert_close(kernels[flow](a, b), expected, rtol=1e-3, atol=1e-3)
        print(f"{flow} matches torch")
    return kernels


if __name__ == "__main__":
    main()
