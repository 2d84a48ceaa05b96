"""Flash attention, backward: the gradients of Q, K and V, all [batch, heads, length, dim].

A workgroup takes one block of keys and loops over the queries, with five GEMMs an iteration. It
recomputes the scores transposed, keys by queries, so that they feed dV and dK from registers. dQ is
accumulated across workgroups with atomics, so it is float32 and must start at zero.
"""

import math

import tilelang
import tilelang.language as T
import torch

import tilelang_mfma


def attention_backward(heads, dim, causal=True, dtype="float16", block_M=32, block_N=64):
    batch, length = T.dynamic("batch"), T.dynamic("length")
    shape, scale = (batch, heads, length, dim), 1 / math.sqrt(dim)
    by_keys = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention_backward(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        dOut: T.Tensor(shape, dtype),
        Lse: T.Tensor(shape[:3], "float32"),  # Each query's log-sum-exp of its scores.
        Delta: T.Tensor(shape[:3], "float32"),  # Each query's Out · dOut.
        dQ: T.Tensor(shape, "float32"),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(length, block_N), heads, batch, threads=256) as (bx, h, b):
            q = T.alloc_shared((block_M, dim), dtype)
            dout = T.alloc_shared((block_M, dim), dtype)
            k = T.alloc_shared((block_N, dim), dtype)
            v = T.alloc_fragment((block_N, dim), dtype)
            lse = T.alloc_fragment((block_M,), "float32")
            delta = T.alloc_fragment((block_M,), "float32")
            s = T.alloc_fragment((block_N, block_M), "float32")
            dp = T.alloc_fragment((block_N, block_M), "float32")
            p = T.alloc_fragment((block_N, block_M), dtype)
            ds = T.alloc_fragment((block_N, block_M), dtype)
            ds_shared = T.alloc_shared((block_N, block_M), dtype)
            dq = T.alloc_fragment((block_M, dim), "float32")
            dk = T.alloc_fragment((block_N, dim), "float32")
            dv = T.alloc_fragment((block_N, dim), "float32")
            key = bx * block_N

            T.copy(K[b, h, key, 0], k)
            T.copy(V[b, h, key, 0], v)
            T.clear(dk)
            T.clear(dv)
            first = key // block_M if causal else 0
            for block in T.Pipelined(first, T.ceildiv(length, block_M), num_stages=2):
                row = block * block_M
                T.copy(Q[b, h, row, 0], q)
                T.copy(dOut[b, h, row, 0], dout)
                T.copy(Lse[b, h, row], lse)
                T.copy(Delta[b, h, row], delta)
                T.gemm_v2(k, q, s, transpose_B=True, clear_accum=True, policy=by_keys)
                T.gemm_v2(v, dout, dp, transpose_B=True, clear_accum=True, policy=by_keys)
                for j, i in T.Parallel(block_N, block_M):
                    visible = key + j <= row + i if causal else key + j < length
                    log_p = s[j, i] * scale - lse[i]
                    # Clamp at 0: with huge scores, rounding alone could overflow exp.
                    s[j, i] = T.if_then_else(visible, T.exp(T.if_then_else(log_p > 0, 0, log_p)), 0)
                    p[j, i] = s[j, i]
                    ds[j, i] = s[j, i] * (dp[j, i] - delta[i]) * scale
                T.gemm_v2(p, dout, dv, policy=by_keys)
                T.gemm_v2(ds, q, dk, policy=by_keys)
                T.copy(ds, ds_shared)  # dQ reduces over the keys, which are split among the waves.
                T.gemm_v2(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ[b, h, row, 0], dq)
            T.copy(dk, dK[b, h, key, 0])
            T.copy(dv, dV[b, h, key, 0])

    return attention_backward


def forward(q, k, v, causal):
    """Returns the output and `Lse`, which a forward kernel would save."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def main(batch=1, heads=2, length=200, dim=64, causal=True, dtype="float16", target="auto", **tile):
    tilelang_mfma.enable()
    func = attention_backward(heads, dim, causal, dtype, **tile)
    kernel = tilelang.compile(func, out_idx=[7, 8], target=target)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v, dout = torch.randn(4, batch, heads, length, dim, dtype=getattr(torch, dtype))
        dq = torch.zeros(q.shape)
    inputs = [x.float().requires_grad_() for x in (q, k, v)]
    out, lse = forward(*inputs, causal)
    dk, dv = kernel(q, k, v, dout, lse.detach(), (out.detach() * dout).sum(-1), dq)
    expected = torch.autograd.grad(out, inputs, dout.float())
    error = 2 * torch.finfo(q.dtype).eps
    torch.testing.assert_close((dq, dk.float(), dv.float()), expected, rtol=error, atol=error)
    print("dQ, dK and dV match torch")
    return kernel


if __name__ == "__main__":
    main()
