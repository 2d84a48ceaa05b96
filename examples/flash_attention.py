"""Flash attention, forward: causal or not, with grouped queries and sequences of any length.

A workgroup takes `block_M` queries of one head, and loops over blocks of `block_N` keys with an
online softmax, so the scores never leave the registers.

The batch is packed (varlen): sequence b is rows `starts[b]` to `starts[b + 1]` of Q, K, V and Out,
which are [tokens, heads, dim], with `dim` the head_dim.
Each KV head serves `heads // kv_heads` query heads (GQA).
"""

import itertools
import math

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def flash_attention(
    heads,
    kv_heads,
    dim,
    causal=True,
    dtype="float16",
    block_M=128,
    block_N=64,
    num_stages=2,
    threads=256,
):
    if heads % kv_heads:
        raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}")
    tokens, bounds = T.dynamic("tokens"), T.dynamic("bounds")
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.macro
    def attend(q, K, V, acc, row_max, row_sum, kv_head, start, length, row, block, masked):
        """Adds one block of keys to the accumulator, and updates each row's maximum and sum."""
        k = T.alloc_shared((block_N, dim), dtype)
        v = T.alloc_shared((block_N, dim), dtype)
        s = T.alloc_fragment((block_M, block_N), "float32")
        p = T.alloc_fragment((block_M, block_N), dtype)
        row_scale = T.alloc_fragment((block_M,), "float32")
        rescale = T.alloc_fragment((block_M,), "float32")
        block_sum = T.alloc_fragment((block_M,), "float32")
        key = block * block_N

        T.copy(K[start + key : start + key + block_N, kv_head, :], k)
        if masked:  # A weight of 0 would not hide a NaN in the next sequence.
            for j, d in T.Parallel(block_N, dim):
                v[j, d] = T.if_then_else(key + j < length, V[start + key + j, kv_head, d], 0)
        else:
            T.copy(V[start + key : start + key + block_N, kv_head, :], v)
        T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
        if masked:
            for i, j in T.Parallel(block_M, block_N):
                visible = key + j <= row + i if causal else key + j < length
                s[i, j] = T.if_then_else(visible, s[i, j], -T.infinity("float32"))
        # Online softmax: what was accumulated under the old maximum is rescaled to the new one.
        T.copy(row_max, rescale)
        T.reduce_max(s, row_max, dim=1, clear=False)
        for i in T.Parallel(block_M):
            # The exponent below is one FMA, so the rounding error of `row_max * scale` stays in
            # it, and a huge maximum would overflow exp2. Such a maximum outweighs every lower
            # score anyway, so its row is scaled by 1, which is exact.
            row_scale[i] = T.if_then_else(T.abs(row_max[i]) < 2**27 / scale, scale, 1)
            rescale[i] = T.exp2((rescale[i] - row_max[i]) * row_scale[i])
        for i, j in T.Parallel(block_M, block_N):
            s[i, j] = T.exp2(s[i, j] * row_scale[i] - row_max[i] * row_scale[i])
        T.reduce_sum(s, block_sum, dim=1)
        for i in T.Parallel(block_M):
            row_sum[i] = row_sum[i] * rescale[i] + block_sum[i]
        for i, d in T.Parallel(block_M, dim):
            acc[i, d] *= rescale[i]
        T.copy(s, p)
        T.gemm(p, v, acc, policy=T.GemmWarpPolicy.FullRow)

    @T.prim_func
    def flash_attention(
        Q: T.Tensor((tokens, heads, dim), dtype),
        K: T.Tensor((tokens, kv_heads, dim), dtype),
        V: T.Tensor((tokens, kv_heads, dim), dtype),
        Starts: T.Tensor((bounds,), "int32"),
        longest: T.int32,  # The longest sequence's length.
        Out: T.Tensor((tokens, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(longest, block_M), heads, bounds - 1, threads=threads) as (
            bx,
            h,
            b,
        ):
            q = T.alloc_fragment((block_M, dim), dtype)
            acc = T.alloc_fragment((block_M, dim), "float32")
            row_max = T.alloc_fragment((block_M,), "float32")
            row_sum = T.alloc_fragment((block_M,), "float32")
            start, row = Starts[b], bx * block_M
            length = Starts[b + 1] - start
            T.assume(start >= 0)
            state = (q, K, V, acc, row_max, row_sum, h // (heads // kv_heads), start, length, row)

            if row < length:
                T.copy(Q[start + row : start + row + block_M, h, :], q)
                T.clear(acc)
                T.clear(row_sum)
                T.fill(row_max, -T.infinity("float32"))
                # Only the last few blocks of keys need a mask. The others are software pipelined.
                unmasked_blocks = (row if causal else length) // block_N
                blocks = T.ceildiv(T.min(row + block_M, length) if causal else length, block_N)
                for block in T.Pipelined(unmasked_blocks, num_stages=num_stages):
                    attend(*state, block, False)
                for block in T.serial(unmasked_blocks, blocks):
                    attend(*state, block, True)
                # Epilogue: divide by the softmax's denominator, and store.
                for i, d in T.Parallel(block_M, dim):
                    if row + i < length:
                        Out[start + row + i, h, d] = acc[i, d] / row_sum[i]

    return flash_attention


def reference(q, k, v, starts, causal):
    def attention(first, end):
        inputs = (x[first:end].transpose(0, 1).float() for x in (q, k, v))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(*inputs, is_causal=causal, enable_gqa=True).transpose(0, 1)

    return torch.cat([attention(*ends) for ends in itertools.pairwise(starts)]).to(q.dtype)


def main(
    lengths=(200, 1, 77),
    heads=4,
    kv_heads=2,
    dim=64,
    causal=True,
    dtype="float16",
    target="auto",
    **tile,
):
    tilelang_mfma.enable()
    func = flash_attention(heads, kv_heads, dim, causal, dtype, **tile)
    kernel = tilelang.compile(func, out_idx=[5], target=target)
    starts = [0, *itertools.accumulate(lengths)]
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = (
            torch.randn(starts[-1], count, dim, dtype=getattr(torch, dtype))
            for count in (heads, kv_heads, kv_heads)
        )
        out = kernel(q, k, v, torch.tensor(starts, dtype=torch.int32), max(lengths))
    error = 2 * torch.finfo(q.dtype).eps
    torch.testing.assert_close(out, reference(q, k, v, starts, causal), rtol=error, atol=error)
    print(f"Attention in {dtype} matches torch")
    return kernel


if __name__ == "__main__":
    main()
