"""The chunked K·Kᵀ step of gated linear attention, autotuned over its block of K.

For `k` of [B, T, H, K], and `beta` and `g` of [B, T, HV], each chunk of BT rows gives

    A[i, j] = beta[i] * (k[i] · k[j]) * exp(g[i] - g[j])   where i > j, and 0 elsewhere

as [B, T, HV, BT] in float32. `g` is optional, and already summed within its chunk. With
`cu_seqlens`, the sequences are packed along T (varlen), and each starts a new chunk.

`ops.chunk_kkt` runs the same kernel, untuned. Its module is private, so copy it to build on it.
"""

import itertools

import tilelang
import torch
from tilelang.autotuner import set_autotune_inputs

import tilelang_mfma
from tilelang_mfma.ops.kernels.kkt import chunk_kkt


def kkt(H, HV, K, BT=64, varlen=False, gated=True, dtype="bfloat16", BK=64, num_stages=2):
    if HV % H:
        raise ValueError(f"HV={HV} must be a multiple of H={H}")
    return chunk_kkt(H, HV, K, BT, varlen, gated, dtype, dtype, depth=BK, num_stages=num_stages)


def tuner(target="auto"):
    """Returns the autotuned `kkt`, which tunes once for each H, HV, K, BT and `varlen`."""
    named = tilelang_mfma.named_by("BK")(tilelang.jit(kkt, out_idx=[4], target=target))
    return tilelang.autotune(configs=[{"BK": size} for size in (32, 64, 128)])(named)


def spans_of(cu_seqlens, BT):
    """Returns each chunk's first row, and the row after its last."""
    sequences = itertools.pairwise(cu_seqlens)
    return [(row, min(row + BT, end)) for first, end in sequences for row in range(first, end, BT)]


def chunked_kkt(tuned, k, beta, g=None, cu_seqlens=None, BT=64):
    varlen, dtype = cu_seqlens is not None, str(k.dtype).removeprefix("torch.")
    starts = cu_seqlens.int() if varlen else None
    with set_autotune_inputs(k, beta, g, starts):
        kernel = tuned(k.shape[2], beta.shape[2], k.shape[3], BT, varlen, g is not None, dtype)
    return kernel(k, beta, g, starts)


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
