"""The chunked K·Kᵀ step of gated linear attention, tuned over its block of K.

For `k` of [B, T, H, K], and `beta` and `g` of [B, T, HV], each chunk of BT rows gives

    A[i, j] = beta[i] * (k[i] · k[j]) * exp(g[i] - g[j])   where i > j, and 0 elsewhere

as [B, T, HV, BT] in float32. `g` is optional, and already summed within its chunk. With
`cu_seqlens`, the sequences lie end to end along T, and each starts a new chunk.
"""

import itertools
import math

import tilelang
import tilelang.language as T
import torch
from tilelang.autotuner import set_autotune_inputs

import tilelang_mfma


def kkt(
    H, HV, K, BT=64, varlen=False, gated=True, dtype="bfloat16", BK=64, num_stages=2, threads=256
):
    if HV % H:
        raise ValueError(f"HV={HV} must be a multiple of H={H}")
    batch, tokens, chunks = T.dynamic("batch"), T.dynamic("tokens"), T.dynamic("chunks")

    @T.prim_func
    def kkt(
        Keys: T.Tensor((batch, tokens, H, K), dtype),
        Beta: T.Tensor((batch, tokens, HV), dtype),
        G: T.Tensor((batch, tokens, HV), "float32"),  # None unless gated.
        Spans: T.Tensor((chunks, 2), "int32"),  # None unless varlen.
        A: T.Tensor((batch, tokens, HV, BT), "float32"),
    ):
        blocks = chunks if varlen else T.ceildiv(tokens, BT)
        with T.Kernel(blocks, HV, batch, threads=threads) as (chunk, h, b):
            k = T.alloc_shared((BT, BK), dtype)
            g = T.alloc_shared((BT,), "float32")
            beta = T.alloc_fragment((BT,), "float32")
            a = T.alloc_fragment((BT, BT), "float32")
            start = Spans[chunk, 0] if varlen else chunk * BT
            end = Spans[chunk, 1] if varlen else tokens

            T.copy(Beta[b, start : start + BT, h], beta)
            if gated:
                T.copy(G[b, start : start + BT, h], g)
            T.clear(a)
            for step in T.Pipelined(T.ceildiv(K, BK), num_stages=num_stages):
                T.copy(Keys[b, start : start + BT, h // (HV // H), step * BK : (step + 1) * BK], k)
                T.gemm_v2(k, k, a, transpose_B=True)
            for i, j in T.Parallel(BT, BT):
                gate = T.exp2((g[i] - g[j]) * math.log2(math.e)) if gated else 1
                # Above the diagonal the gate may be infinite, and 0 times that would be NaN.
                a[i, j] = T.if_then_else(i > j, beta[i] * a[i, j] * gate, 0)
            for i, j in T.Parallel(BT, BT):
                if start + i < end:
                    A[b, start + i, h, j] = a[i, j]

    return kkt


def tuner(target="auto"):
    """B and T are dynamic, so a kernel is tuned once for its H, HV, K, BT and `varlen`."""
    named = tilelang_mfma.named_by("BK")(tilelang.jit(kkt, out_idx=[4], target=target))
    return tilelang.autotune(configs=[{"BK": size} for size in (32, 64, 128)])(named)


def spans_of(cu_seqlens, BT):
    """Each chunk's first row, and the row after its last."""
    sequences = itertools.pairwise(cu_seqlens)
    return [(row, min(row + BT, end)) for first, end in sequences for row in range(first, end, BT)]


def chunked_kkt(tuned, k, beta, g=None, cu_seqlens=None, BT=64):
    varlen, dtype = cu_seqlens is not None, str(k.dtype).removeprefix("torch.")
    spans = cu_seqlens.new_tensor(spans_of(cu_seqlens.tolist(), BT)).int() if varlen else None
    with set_autotune_inputs(k, beta, g, spans):
        kernel = tuned(k.shape[2], beta.shape[2], k.shape[3], BT, varlen, g is not None, dtype)
    return kernel(k, beta, g, spans)


def reference(k, beta, g=None, cu_seqlens=None, BT=64):
    k = k.float().repeat_interleave(beta.shape[2] // k.shape[2], dim=2)
    out = k.new_zeros(*beta.shape, BT)
    for start, end in spans_of([0, k.shape[1]] if cu_seqlens is None else cu_seqlens.tolist(), BT):
        rows = slice(start, end)
        a = torch.einsum("bihk,bjhk,bih->bhij", k[:, rows], k[:, rows], beta[:, rows].float())
        if g is not None:
            gate = g[:, rows].transpose(1, 2)
            a *= torch.exp(gate[..., :, None] - gate[..., None, :])
        out[:, rows, :, : end - start] = a.tril(-1).transpose(1, 2)
    return out


def main(lengths=(100, 64, 7), H=2, HV=4, K=128, target="auto"):
    tilelang_mfma.enable()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)])
        k = torch.randn(1, sum(lengths), H, K, dtype=torch.bfloat16)
        beta = torch.rand(1, sum(lengths), HV, dtype=torch.bfloat16)
        g = -torch.rand(1, sum(lengths), HV).cumsum(dim=1)
    a = chunked_kkt(tuner(target), k, beta, g, cu_seqlens)
    torch.testing.assert_close(a, reference(k, beta, g, cu_seqlens), rtol=1e-4, atol=1e-4)
    print("KKT matches torch")


if __name__ == "__main__":
    main()
