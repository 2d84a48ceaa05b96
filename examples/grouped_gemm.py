"""The grouped GEMM of a mixture of experts (MoE): Y[t, c] = X[t] @ W[choices[t, c]].T

Each token t has chosen `top_k` experts. `route` sorts those choices by expert into tiles of
`block_M`, and each workgroup gathers a tile's tokens and multiplies them by its expert's weights.
"""

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def grouped_gemm(experts, top_k, N, K, dtype="bfloat16", block_M=64, block_N=128, block_K=64):
    tokens, tiles = T.dynamic("tokens"), T.dynamic("tiles")

    @T.prim_func
    def grouped_gemm(
        X: T.Tensor((tokens, K), dtype),
        W: T.Tensor((experts, N, K), dtype),
        Experts: T.Tensor((tiles,), "int32"),
        Slots: T.Tensor((tiles, block_M), "int32"),  # t * top_k + c, or -1 for padding.
        Y: T.Tensor((tokens, top_k, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), tiles, threads=256) as (bx, tile):
            x = T.alloc_shared((block_M, block_K), dtype)
            w = T.alloc_shared((block_N, block_K), dtype)
            y = T.alloc_fragment((block_M, block_N), "float32")
            expert = Experts[tile]

            T.clear(y)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                for i, j in T.Parallel(block_M, block_K):
                    x[i, j] = X[Slots[tile, i] // top_k, k * block_K + j]
                T.copy(W[expert, bx * block_N, k * block_K], w)
                T.gemm_v2(x, w, y, transpose_B=True)
            # Epilogue: scatter each row of the accumulator to its token.
            for i, j in T.Parallel(block_M, block_N):
                slot = Slots[tile, i]
                if slot >= 0:
                    Y[slot // top_k, slot % top_k, bx * block_N + j] = y[i, j]

    return grouped_gemm


def route(choices, block_M=64):
    """Builds the kernel's `Experts` and `Slots`. An expert that no token chose gets no tile."""
    chosen, order = choices.flatten().sort(stable=True)
    experts, counts = chosen.unique_consecutive(return_counts=True)
    tiles = -(-counts // block_M)
    padding = tiles * block_M - counts
    shift = (padding.cumsum(0) - padding).repeat_interleave(counts)
    slots = order.new_full((int(tiles.sum()) * block_M,), -1)
    slots[torch.arange(len(order), device=order.device) + shift] = order
    return experts.repeat_interleave(tiles).int(), slots.view(-1, block_M).int()


def reference(x, w, choices):
    every_expert = torch.einsum("tk,enk->ten", x.float(), w.float())
    return every_expert.take_along_dim(choices[..., None], dim=1).to(x.dtype)


def main(tokens=150, experts=4, top_k=2, N=128, K=512, target="auto"):
    tilelang_mfma.enable()
    kernel = tilelang.compile(grouped_gemm(experts, top_k, N, K), out_idx=[4], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, w = torch.randn(tokens, K).bfloat16(), torch.randn(experts, N, K).bfloat16()
        choices = torch.rand(tokens, experts).topk(top_k).indices
    y = kernel(x, w, *route(choices))
    torch.testing.assert_close(y, reference(x, w, choices), rtol=1e-2, atol=1e-3)
    print(f"{experts} experts match torch")
    return kernel


if __name__ == "__main__":
    main()
