"""Calls flash-linear-attention's TileLang backends through its own host functions."""

from __future__ import annotations

import math

import torch

from benchmarks.corpus import references
from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import F32, normal, offsets, positive
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add

_SMALL_HEADS = {"tokens": 200, "heads": 2, "kv_heads": 1}
_HEADS = {"tokens": 4096, "heads": 32, "kv_heads": 8, "head_dim": 128}


@case("fla/attention", "attention", _SMALL_HEADS, _HEADS)
def _attention(arch: Arch, tokens: int, heads: int, kv_heads: int, head_dim: int) -> Outcome:
    from fla.ops.attn.backends.tilelang import parallel_attn_fwd_tilelang

    q, k, v = (normal(1, tokens, each, head_dim) for each in (heads, kv_heads, kv_heads))

    def reference() -> tuple[torch.Tensor, ...]:
        logits = references.scores(q, k, references.visible(tokens, tokens))
        return references.weighted(logits, v), references.log2_sum_exp(logits).mT

    return parallel_attn_fwd_tilelang(q, k, v, None, None, head_dim**-0.5), reference


@case(
    "fla/attention-gated-window",
    "packed attention",
    {"lengths": [150, 41], "heads": 2, "kv_heads": 1, "window": 100},
    {
        "lengths": [4096, 1500, 2300, 296],
        "heads": 64,
        "kv_heads": 8,
        "head_dim": 64,
        "window": 1024,
    },
)
def _gated(
    arch: Arch, lengths: list[int], heads: int, kv_heads: int, head_dim: int, window: int
) -> Outcome:
    """Packed sequences with a forget gate, whose cumulative sum is in base 2, and a window."""
    from fla.ops.attn.backends.tilelang import parallel_attn_fwd_tilelang

    tokens, starts = sum(lengths), offsets(lengths)
    q, k, v = (normal(1, tokens, each, head_dim) for each in (heads, kv_heads, kv_heads))
    gate = -positive(1, tokens, heads, scale=0.02).cumsum(1)
    chunks = torch.tensor([(i, at) for i, n in enumerate(lengths) for at in range(-(-n // 128))])

    def reference() -> torch.Tensor:
        owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        mask = references.visible(tokens, tokens, window) & (owner[:, None] == owner)
        decay = (gate.mT[..., None] - gate.mT[..., None, :]) * math.log(2)
        return references.weighted(references.scores(q, k, mask) + decay, v)

    found = parallel_attn_fwd_tilelang(q, k, v, gate, None, head_dim**-0.5, window, starts, chunks)
    return found[0], reference


@case(
    "fla/attention-backward",
    "attention backward",
    _SMALL_HEADS | {"tokens": 136, "exact": True},
    _HEADS,
)
def _backward(
    arch: Arch, tokens: int, heads: int, kv_heads: int, head_dim: int, exact: bool = False
) -> Outcome:
    """Only a checked run needs the `exact` results of the forward pass."""
    from fla.ops.attn.backends import tilelang as library

    q, k, v, do = (normal(1, tokens, each, head_dim) for each in (heads, kv_heads, kv_heads, heads))
    o, lse = do, positive(1, tokens, heads, scale=12)
    if exact:
        logits = references.scores(q, k, references.visible(tokens, tokens))
        o, lse = references.weighted(logits, v), references.log2_sum_exp(logits).mT.contiguous()
    library.parallel_attn_bwd_preprocess = lambda o, do: (o.float() * do).sum(-1)  # In Triton.
    found = library.parallel_attn_bwd_tilelang(q, k, v, o, None, lse, do)
    return found[:3], lambda: references.gradients(references.causal, (q, k, v), do)


def _chunked(x: torch.Tensor, size: int) -> torch.Tensor:
    """Turns (batch, tokens, heads, ...) into (batch, chunks, heads, size, ...)."""
    return x.float().unflatten(1, (-1, size)).transpose(2, 3)


def _whole(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(2, 3).flatten(1, 2)


def _gates(*shape: int, size: int) -> torch.Tensor:
    """Draws the decay from the start of each chunk, as a logarithm in base 2."""
    return _whole(-_chunked(positive(*shape, scale=0.03), size).cumsum(3)).contiguous()


@case(
    "fla/gated-delta-backward",
    "linear attention",
    {"tokens": 64, "heads": 1},
    {"tokens": 8192, "heads": 32, "head_dim": 128},
)
def _gated_delta_backward(arch: Arch, tokens: int, heads: int, head_dim: int) -> Outcome:
    """Gives dq, dk, dw and dg of the gated delta rule, from each chunk's state and its gradient."""
    from fla.ops.common.backends.tilelang import chunk_bwd_dqkwg_tilelang

    q, k, v, w, do, dv = (normal(1, tokens, heads, head_dim) for _ in range(6))
    h, dh = (normal(1, tokens // 64, heads, head_dim, head_dim) for _ in range(2))
    g = _gates(1, tokens, heads, size=64)

    def objective(*leaves: torch.Tensor) -> torch.Tensor:
        """The gate is in base 2, but fla gives the gradient of its natural logarithm."""
        (qc, kc, wc, gc), vc = (_chunked(each, 64) for each in leaves), _chunked(v, 64)
        gc, last = gc[..., None], gc[..., -1:, None]
        within = (qc @ kc.mT * (gc - gc.mT).exp()).tril()
        out = (qc * gc.exp() @ h.float() + within @ vc) / math.sqrt(head_dim)
        state = last.exp() * h + (kc * (last - gc).exp()).mT @ vc
        terms = out * _chunked(do, 64), state * dh, -wc @ h.float() * _chunked(dv, 64)
        return sum(term.sum() for term in terms)

    found = chunk_bwd_dqkwg_tilelang(q, k, v, do, h, dh, w, g, dv=dv)
    return found, lambda: references.gradients(
        objective, (q, k, w, g * math.log(2)), torch.ones(())
    )


_RWKV = {"batch": 4, "tokens": 4096, "heads": 32, "head_dim": 64, "chunk": 32}
_SMALL_RWKV = {"batch": 1, "tokens": 96, "heads": 1}


@case("fla/dplr-cumsum", "scan", _SMALL_RWKV, _RWKV, tolerance=1e-5)
def _dplr_cumsum(
    arch: Arch, batch: int, tokens: int, heads: int, head_dim: int, chunk: int
) -> Outcome:
    from fla.ops.generalized_delta_rule.dplr.backends.tilelang.cumsum import chunk_local_cumsum

    g = normal(batch, tokens, heads, head_dim)

    def reference() -> tuple[torch.Tensor, ...]:
        inclusive = _whole(_chunked(g, chunk).cumsum(3))
        return inclusive, inclusive - g

    return chunk_local_cumsum(g, chunk), reference


@case("fla/dplr-scores", "linear attention", _SMALL_RWKV | {"tokens": 32}, _RWKV)
def _dplr_scores(
    arch: Arch, batch: int, tokens: int, heads: int, head_dim: int, chunk: int
) -> Outcome:
    """RWKV-7's four matrices of scores within a chunk, and its decayed operands."""
    from fla.ops.generalized_delta_rule.dplr.backends.tilelang import chunk_A_fwd

    shape = batch, tokens, heads, head_dim
    inputs = [normal(*shape) for _ in range(4)]
    inputs += [gi := _gates(*shape, size=chunk), gi + 0.03]

    def reference() -> list[torch.Tensor]:
        q, k, a, b, gi, ge = (_chunked(each, chunk) for each in inputs)
        q, a, k, b = q * gi.exp2() / 8, a * ge.exp2(), k / gi.exp2(), b / gi.exp2()
        scores = (a @ b.mT).tril(-1), (q @ k.mT).tril(), (a @ k.mT).tril(-1), (q @ b.mT).tril()
        last = gi[..., -1:, :].exp2()
        return [_whole(each) for each in (*scores, q, k * last, a, b * last)]

    return chunk_A_fwd.chunk_dplr_fwd_intra(*inputs, 1 / 8, chunk), reference


@case(
    "fla/hyper-connection-backward",
    "elementwise",
    {"tokens": 2, "width": 512},
    {"tokens": 4096, "width": 4096},
)
def _hyper_connection_backward(arch: Arch, tokens: int, width: int) -> Outcome:
    from fla.ops.hc.tilelang import hc_bwd_tilelang

    inputs = (
        normal(tokens, 4, width),
        positive(tokens, 4),
        normal(tokens, width),
        normal(tokens, 4, 4, dtype=F32),
    )
    do = normal(tokens, 4, width)

    def forward(
        x: torch.Tensor, post: torch.Tensor, branch: torch.Tensor, mixing: torch.Tensor
    ) -> torch.Tensor:
        return mixing @ x + post[..., None] * branch[:, None]

    return hc_bwd_tilelang(*inputs, do, True), lambda: references.gradients(forward, inputs, do)
