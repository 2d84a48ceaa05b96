"""Flash attention, forward: causal or not, with grouped queries and sequences of any length.

The sequences of a batch lie end to end: sequence b is rows `starts[b]` to `starts[b + 1]` of Q,
K, V and Out. Each key head serves `heads // kv_heads` query heads.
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
    def attend(q, K, V, out, top, total, kv_head, start, length, row, step, masked):
        """Takes in one block of keys, keeping each row's top score and its total so far."""
        k = T.alloc_shared((block_N, dim), dtype)
        v = T.alloc_shared((block_N, dim), dtype)
        s = T.alloc_fragment((block_M, block_N), "float32")
        p = T.alloc_fragment((block_M, block_N), dtype)
        factor = T.alloc_fragment((block_M,), "float32")
        decay = T.alloc_fragment((block_M,), "float32")
        added = T.alloc_fragment((block_M,), "float32")
        key = step * block_N

        T.copy(K[start + key : start + key + block_N, kv_head, :], k)
        if masked:  # A weight of 0 would not hide a NaN in the next sequence.
            for j, d in T.Parallel(block_N, dim):
                v[j, d] = T.if_then_else(key + j < length, V[start + key + j, kv_head, d], 0)
        else:
            T.copy(V[start + key : start + key + block_N, kv_head, :], v)
        T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
        if masked:
            for i, j in T.Parallel(block_M, block_N):
                seen = key + j <= row + i if causal else key + j < length
                s[i, j] = T.if_then_else(seen, s[i, j], -T.infinity("float32"))
        T.copy(top, decay)
        T.reduce_max(s, top, dim=1, clear=False)
        for i in T.Parallel(block_M):
            # A weight's exponent is a fused multiply-add. It keeps the rounding error of
            # `top * scale`, which would overflow the weight if the top were huge. Such a top
            # outweighs every lower score anyway, so its row takes a factor that has no error.
            factor[i] = T.if_then_else(T.abs(top[i]) < 2**27 / scale, scale, 1)
            decay[i] = T.exp2((decay[i] - top[i]) * factor[i])
        for i, j in T.Parallel(block_M, block_N):
            s[i, j] = T.exp2(s[i, j] * factor[i] - top[i] * factor[i])
        T.reduce_sum(s, added, dim=1)
        for i in T.Parallel(block_M):
            total[i] = total[i] * decay[i] + added[i]
        for i, d in T.Parallel(block_M, dim):
            out[i, d] *= decay[i]
        T.copy(s, p)
        T.gemm(p, v, out, policy=T.GemmWarpPolicy.FullRow)

    @T.prim_func
    def flash_attention(
        Q: T.Tensor((tokens, heads, dim), dtype),
        K: T.Tensor((tokens, kv_heads, dim), dtype),
        V: T.Tensor((tokens, kv_heads, dim), dtype),
        Starts: T.Tensor((bounds,), "int32"),
        longest: T.int32,
        Out: T.Tensor((tokens, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(longest, block_M), heads, bounds - 1, threads=threads) as (
            bx,
            h,
            b,
        ):
            q = T.alloc_fragment((block_M, dim), dtype)
            out = T.alloc_fragment((block_M, dim), "float32")
            top = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")
            start, row = Starts[b], bx * block_M
            length = Starts[b + 1] - start
            T.assume(start >= 0)
            state = (q, K, V, out, top, total, h // (heads // kv_heads), start, length, row)

            if row < length:
                T.copy(Q[start + row : start + row + block_M, h, :], q)
                T.clear(out)
                T.clear(total)
                T.fill(top, -T.infinity("float32"))
                # Only the last few blocks of keys need a mask.
                whole = (row if causal else length) // block_N
                steps = T.ceildiv(T.min(row + block_M, length) if causal else length, block_N)
                for step in T.Pipelined(whole, num_stages=num_stages):
                    attend(*state, step, False)
                for step in T.serial(whole, steps):
                    attend(*state, step, True)
                for i, d in T.Parallel(block_M, dim):
                    if row + i < length:
                        Out[start + row + i, h, d] = out[i, d] / total[i]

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
