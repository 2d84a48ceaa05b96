"""Calls TileOPs' attention operators."""

from __future__ import annotations

import math

import torch

from benchmarks.corpus import references
from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import (
    BF16,
    normal,
    offsets,
    page_table,
    positive,
)
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add


@case(
    "tileops/attention-packed",
    "packed attention",
    {"lengths": [200, 41], "heads": 2, "kv_heads": 1},
    {"lengths": [4096, 1500, 2300, 296], "heads": 32, "kv_heads": 8, "head_dim": 128},
)
def _packed(arch: Arch, lengths: list[int], heads: int, kv_heads: int, head_dim: int) -> Outcome:
    from tileops.attention import GQAVarlenFwdOp

    q, k, v = (normal(sum(lengths), each, head_dim) for each in (heads, kv_heads, kv_heads))
    found = GQAVarlenFwdOp(is_causal=True)(q, k, v, offsets(lengths), offsets(lengths))
    return found, lambda: references.packed(references.causal, lengths, q, k, v)


@case(
    "tileops/attention-softcap",
    "packed attention",
    {"lengths": [200, 41], "heads": 1, "kv_heads": 1},
    {"lengths": [1024, 400, 624], "heads": 32, "kv_heads": 16, "head_dim": 128},
)
def _softcap(arch: Arch, lengths: list[int], heads: int, kv_heads: int, head_dim: int) -> Outcome:
    """Gemma 2's global layers."""
    from tileops.attention import GQAVarlenFwdOp

    q = normal(sum(lengths), heads, head_dim, scale=8)
    k, v = (normal(sum(lengths), kv_heads, head_dim) for _ in range(2))

    def one(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        logits = 50 * torch.tanh(references.scores(q, k) / 50)
        return references.weighted(logits.where(references.visible(len(q), len(k)), -math.inf), v)

    operator = GQAVarlenFwdOp(is_causal=True, softcap=50.0)
    found = operator(q, k, v, offsets(lengths), offsets(lengths))
    return found, lambda: references.packed(one, lengths, q, k, v)


@case(
    "tileops/attention-backward",
    "attention backward",
    {"batch": 1, "tokens": 128, "heads": 2, "kv_heads": 1, "exact": True},
    {"batch": 2, "tokens": 2048, "heads": 32, "kv_heads": 8, "head_dim": 128},
    index=1,
)
def _backward(
    arch: Arch,
    batch: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    exact: bool = False,
) -> Outcome:
    """Only a checked run needs the `exact` results of the forward pass."""
    from tileops.attention import GQADenseBwdOp

    q, k, v, do, o = (
        normal(batch, tokens, n, head_dim) for n in (heads, kv_heads, kv_heads, heads, heads)
    )
    lse = positive(batch, heads, tokens, scale=8)
    if exact:
        logits = references.scores(q, k, references.visible(tokens, tokens))
        o, lse = references.weighted(logits, v).to(BF16).contiguous(), logits.logsumexp(-1)
    found = GQADenseBwdOp(is_causal=True)(do, q, k, v, o, lse)
    return found, lambda: references.gradients(references.causal, (q, k, v), do)


_SMALL_PAGED = {"lengths": [300, 130], "copies": 1, "heads": 4, "kv_heads": 1}
_PAGED = {"lengths": [4096, 1500, 2300, 3000], "heads": 32, "kv_heads": 8}


@case(
    "tileops/paged-decode", "paged attention", _SMALL_PAGED, _PAGED | {"copies": 16, "queries": 1}
)
@case(
    "tileops/paged-prefill",
    "paged attention",
    _SMALL_PAGED | {"queries": 24},
    _PAGED | {"copies": 2, "queries": 512},
)
def _paged(
    arch: Arch, lengths: list[int], copies: int, queries: int, heads: int, kv_heads: int
) -> Outcome:
    from tileops.attention import GQAPagedFwdOp

    lengths = lengths * copies
    table, q = page_table(lengths, 64), normal(len(lengths) * queries, heads, 128)
    k, v = (normal(table.numel(), 64, kv_heads, 128) for _ in range(2))

    def reference() -> torch.Tensor:
        keys, values = (references.unpaged(each, table, lengths) for each in (k, v))
        return torch.cat(list(map(references.causal, q.split(queries), keys, values)))

    counts = torch.tensor(lengths).int(), offsets([queries] * len(lengths))
    return GQAPagedFwdOp(is_causal=True)(q, k, v, table, *counts), reference


@case(
    "tileops/mla-prefill",
    "packed attention",
    {"lengths": [200, 41], "heads": 1},
    {"lengths": [4096, 1500, 2300, 296], "heads": 16},
    chips=("gfx950",),
)
def _mla_prefill(arch: Arch, lengths: list[int], heads: int) -> Outcome:
    """TileOPs has no tile of this kernel for 64 KiB of LDS."""
    from tileops.attention import MLAVarlenFwdOp

    tokens = sum(lengths)
    (q, k, v), rope = (normal(tokens, heads, n) for n in (192, 128, 128)), normal(tokens, 64)

    def reference() -> torch.Tensor:
        keys = torch.cat([k, rope[:, None].expand(-1, heads, -1)], -1)
        return references.packed(references.causal, lengths, q, keys, v)

    return MLAVarlenFwdOp(is_causal=True)(q, k, rope, v, offsets(lengths))[0], reference


@case(
    "tileops/mla-paged",
    "paged attention",
    {"lengths": [200], "copies": 1},
    {"lengths": [4096, 1500, 2300, 3000], "copies": 16, "heads": 16},
)
def _mla_paged(arch: Arch, lengths: list[int], copies: int, heads: int) -> Outcome:
    from tileops.attention import MLAPagedFwdOp

    lengths = lengths * copies
    table, q = page_table(lengths, 64), normal(len(lengths), 1, heads, 576)
    cache = normal(table.numel(), 64, 576)

    def reference() -> torch.Tensor:
        pairs = zip(q, references.unpaged(cache[:, :, None], table, lengths), strict=True)
        return torch.stack([references.attention(one, k, k[..., :512]) for one, k in pairs])

    return MLAPagedFwdOp(512, is_causal=True)(q, cache, table, torch.tensor(lengths).int())[
        0
    ], reference


@case(
    "tileops/native-sparse",
    "sparse attention",
    {"tokens": 40, "kv_heads": 1, "chosen": 2},
    {"tokens": 4096, "kv_heads": 2, "chosen": 8},
)
def _native_sparse(arch: Arch, tokens: int, kv_heads: int, chosen: int) -> Outcome:
    """Each token sees up to `chosen` of the blocks of 32 keys that start no later than it."""
    from tileops.attention import NSAVarlenFwdOp

    q, k, v = (normal(tokens, n, 128) for n in (16 * kv_heads, kv_heads, kv_heads))
    at, blocks = torch.arange(tokens), torch.arange(-(-tokens // 32))
    ranks = torch.rand(tokens, kv_heads, len(blocks)) + (blocks * 32 > at[:, None, None])
    picked = ranks.argsort()[..., :chosen].sort().values
    counts = (at // 32 + 1).clamp(max=chosen)[:, None].repeat(1, kv_heads)

    def reference() -> torch.Tensor:
        seen = (picked[..., None] == at // 32).any(2).transpose(0, 1).repeat_interleave(16, 0)
        return references.attention(q, k, v, seen & references.visible(tokens, tokens))

    tables = picked, counts, offsets([tokens]), torch.stack([0 * at, at], 1)
    return NSAVarlenFwdOp(block_size=32)(q, k, v, *(each.int() for each in tables)), reference
