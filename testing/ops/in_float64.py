"""The operators in plain torch, for any floats. Like ours, they take a shard for the whole."""

import torch
from torch.nn import functional

linear = lambda x, weight, bias=None: functional.linear(x, weight, bias)  # noqa: E731


def _softmax_of(scores, v, sinks, return_lse):
    """Takes scores of (..., heads, queries, keys)."""
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks[:, None])
    out = (scores - lse[..., None]).exp() @ v
    return (out, lse) if return_lse else out


def attention(
    q, k, v, *, attn_mask=None, is_causal=False, enable_gqa=False, cu_seqlens_q=None, sinks=None,
    return_lse=False,
):  # fmt: skip
    if cu_seqlens_q is not None:
        sequence = torch.bucketize(torch.arange(len(q)), cu_seqlens_q, right=True)
        mask = (sequence[:, None] == sequence).double().log()
        options = {"attn_mask": mask, "enable_gqa": enable_gqa, "sinks": sinks}
        results = attention(*(x.transpose(0, 1) for x in (q, k, v)), **options, return_lse=True)
        out, lse = (x.transpose(0, 1) for x in results)
        return (out, lse) if return_lse else out
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if attn_mask is None else attn_mask)
    if is_causal:
        scores = scores + torch.ones(scores.shape[-2:]).tril().log()
    return _softmax_of(scores, v, sinks, return_lse)


def paged_attention(
    q, k_cache, v_cache, block_table, lengths, *, scale=None, sinks=None, return_lse=False
):
    k, v = (
        cache[block_table].flatten(1, 2).repeat_interleave(q.shape[-2] // cache.shape[2], 2)
        for cache in (k_cache, v_cache)
    )
    queries = q if q.ndim == 4 else q[:, None]
    scores = torch.einsum("bqhd,bthd->bhqt", queries, k) * (scale or q.shape[-1] ** -0.5)
    last = lengths[:, None] + torch.arange(-queries.shape[1], 0)
    seen = torch.arange(k.shape[1]) <= last[:, None, :, None]
    results = _softmax_of(scores + seen.double().log(), v.transpose(1, 2), sinks, True)
    out, lse = (x.transpose(1, 2) if q.ndim == 4 else x[:, :, 0] for x in results)
    return (out, lse) if return_lse else out


def mla_decode(q, cache, block_table, lengths, *, scale, value_size):
    keys = cache[:, :, None]
    return paged_attention(q, keys, keys[..., :value_size], block_table, lengths, scale=scale)


def moe(x, gate, up, down, topk_ids, topk_weights, *, gate_bias=0, up_bias=0, down_bias=0):
    hidden = functional.silu(torch.einsum("...k,eik->...ei", x, gate) + gate_bias)
    hidden = hidden * (torch.einsum("...k,eik->...ei", x, up) + up_bias)
    each = torch.einsum("...ei,eoi->...eo", hidden, down) + down_bias
    shares = ((topk_ids[..., None] == torch.arange(len(gate))) * topk_weights[..., None]).sum(-2)
    return (shares[..., None] * each).sum(-2)


def chunk_kkt(k, beta, g, *, chunk_size):
    """For just one chunk."""
    k = k.repeat_interleave(beta.shape[2] // k.shape[2], 2)
    products = torch.einsum("bihd,bjhd->bhij", k, k) * beta.mT[..., None]
    a = (products * (g.mT[..., None] - g.mT[:, :, None]).exp()).tril(-1).transpose(1, 2)
    return functional.pad(a, (0, chunk_size - k.shape[1]))
