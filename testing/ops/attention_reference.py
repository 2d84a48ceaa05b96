"""Forward attention in float64, written out in full."""

import math
from unittest import mock

import torch
from ops_kit import assert_near

from tilelang_mfma.ops import attention_forward, launching


def reference(
    q, k, v, *, is_causal=False, scale=None, window=None, align_ends=False, attn_mask=None,
    softcap=None, sinks=None, present=None,
):  # fmt: skip
    """The result and the log-sum-exp, for (..., heads, tokens, size). `present` marks the keys."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    logits = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf)
        covered = keys if attn_mask.shape[-1] == 1 else min(attn_mask.shape[-1], keys)
        logits[..., keys - covered :] += attn_mask[..., :covered]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * align_ends
    seen = (ahead.abs() < (window or math.inf)) & ((ahead <= 0) | (not is_causal))
    logits = logits.masked_fill(~seen if present is None else ~(seen & present), -math.inf)
    sink = torch.tensor(-math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([logits, sink.double().expand(*logits.shape[:-1], 1)], -1)
    return logits.softmax(-1).nan_to_num()[..., :-1] @ v, logits.logsumexp(-1)


def check(results, expected):
    assert_near(results[0], expected[0], 2)
    torch.testing.assert_close(results[1].double(), expected[1], rtol=1e-5, atol=1e-5)


def schedules(operator, *inputs, **options):
    """Names the schedule of each pass that a call would launch."""
    with mock.patch.object(attention_forward, "launch", wraps=launching.launch) as launch:
        launching.call_of(lambda: operator(*inputs, **options), ())
    return [each.schedule.name for each in launch.call_args.args[1][1]]
