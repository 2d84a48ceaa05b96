"""Multi-head latent attention (MLA) decode: one new token a sequence, on a paged KV cache.

All heads share one cached row a token: `dim` latent numbers, which are both key and value, then
`rope_dim` that are only key. Token t of sequence b is row `t % page_size` of page
`Table[b, t // page_size]`. Every sequence has at least one token.

A workgroup takes `block_H` heads of one sequence, and loops over its tokens with an online softmax.
"""

import math

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def mla_decode(
    heads, page_size, scale, dim=512, rope_dim=64, dtype="bfloat16", block_H=16, block_N=32
):
    batch, pages, longest = T.dynamic("batch"), T.dynamic("pages"), T.dynamic("longest")
    scale *= math.log2(math.e)
    # A factor over 1 could overflow a score, so it is applied after subtracting the maximum.
    late_scale = max(abs(scale), 1.0)
    scale /= late_scale

    @T.prim_func
    def mla_decode(
        Q: T.Tensor((batch, heads, dim + rope_dim), dtype),
        Cache: T.Tensor((pages, page_size, dim + rope_dim), dtype),
        Table: T.Tensor((batch, longest), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=256) as (bx, b):
            q = T.alloc_fragment((block_H, dim + rope_dim), dtype)
            kv = T.alloc_shared((block_N, dim + rope_dim), dtype)
            s = T.alloc_fragment((block_H, block_N), "float32")
            p = T.alloc_shared((block_H, block_N), dtype)
            acc = T.alloc_fragment((block_H, dim), "float32")
            row_max = T.alloc_fragment((block_H,), "float32")
            row_sum = T.alloc_fragment((block_H,), "float32")
            rescale = T.alloc_fragment((block_H,), "float32")
            block_sum = T.alloc_fragment((block_H,), "float32")
            length = Lengths[b]

            T.copy(Q[b, bx * block_H, 0], q)
            T.clear(acc)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity("float32"))
            for block in T.Pipelined(T.ceildiv(length, block_N), num_stages=2):
                for j, d in T.Parallel(block_N, dim + rope_dim):
                    # Repeat the last token: what follows it in the cache may be NaN.
                    t = T.min(block * block_N + j, length - 1)
                    kv[j, d] = Cache[Table[b, t // page_size], t % page_size, d]
                T.gemm_v2(q, kv, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block_H, block_N):
                    visible = block * block_N + j < length
                    s[i, j] = T.if_then_else(visible, s[i, j] * scale, -T.infinity("float32"))
                # Online softmax: what was accumulated is rescaled to the new maximum.
                T.copy(row_max, rescale)
                T.reduce_max(s, row_max, dim=1, clear=False)
                for i, j in T.Parallel(block_H, block_N):
                    s[i, j] = T.exp2((s[i, j] - row_max[i]) * late_scale)
                T.reduce_sum(s, block_sum, dim=1)
                for i in T.Parallel(block_H):
                    rescale[i] = T.exp2((rescale[i] - row_max[i]) * late_scale)
                    row_sum[i] = row_sum[i] * rescale[i] + block_sum[i]
                for i, d in T.Parallel(block_H, dim):
                    acc[i, d] *= rescale[i]
                T.copy(s, p)
                T.gemm_v2(p, kv[:, :dim], acc, policy=T.GemmWarpPolicy.FullCol)
            # Epilogue: divide by the softmax's denominator, and store.
            for i, d in T.Parallel(block_H, dim):
                acc[i, d] /= row_sum[i]
            T.copy(acc, Out[b, bx * block_H, 0])

    return mla_decode


def reference(q, cache, table, lengths, scale, dim):
    def attend(query, pages, length):
        kv = cache[pages].flatten(0, 1)[:length].float()
        return (query.float() @ kv.T * scale).softmax(-1) @ kv[:, :dim]

    return torch.stack(list(map(attend, q, table, lengths))).to(q.dtype)


def main(lengths=(200, 1, 45), heads=16, page_size=16, dim=512, rope_dim=64, target="auto"):
    tilelang_mfma.enable()
    batch, longest, scale = len(lengths), -(-max(lengths) // page_size), (dim + rope_dim) ** -0.5
    func = mla_decode(heads, page_size, scale, dim, rope_dim)
    kernel = tilelang.compile(func, out_idx=[4], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q = torch.randn(batch, heads, dim + rope_dim).bfloat16()
        cache = torch.randn(batch * longest, page_size, dim + rope_dim).bfloat16()
        table = torch.randperm(batch * longest, dtype=torch.int32).view(batch, longest)
        inputs = q, cache, table, torch.tensor(lengths, dtype=torch.int32)
    expected = reference(*inputs, scale, dim)
    torch.testing.assert_close(kernel(*inputs), expected, rtol=1e-2, atol=1e-2)
    print("Latent attention matches torch")
    return kernel


if __name__ == "__main__":
    main()
