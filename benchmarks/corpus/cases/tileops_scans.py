"""Calls TileOPs' linear attention, Mamba and scans."""

from __future__ import annotations

import math

import torch

from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import (
    BF16,
    F32,
    normal,
    positive,
)
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add

_SMALL_MAMBA, _MAMBA = {"batch": 1, "chunks": 1, "heads": 1}, {"batch": 4, "chunks": 8, "heads": 80}
_CHUNK, _HEAD_DIM, _STATE = 256, 64, 128
"""Those of Mamba-2 2.7B."""


def _steps(batch: int, chunks: int, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives Mamba's time steps, and the logarithm of the decay from the start of each chunk."""
    dt = positive(batch, heads, chunks, _CHUNK, dtype=BF16, scale=0.05)
    return dt, (-0.2 * dt.float()).cumsum(-1)


@case("tileops/mamba-chunk-scan", "linear attention", _SMALL_MAMBA, _MAMBA)
def _chunk_scan(arch: Arch, batch: int, chunks: int, heads: int) -> Outcome:
    from tileops.mamba import SSDChunkScanFwdOp

    x, c = normal(batch, chunks, _CHUNK, heads, _HEAD_DIM), normal(batch, chunks, _CHUNK, 1, _STATE)
    cb, (dt, decay) = normal(batch, chunks, 1, _CHUNK, _CHUNK).tril(), _steps(batch, chunks, heads)
    states = normal(batch, chunks, heads, _HEAD_DIM, _STATE, dtype=F32, scale=0.1)

    def reference() -> torch.Tensor:
        history = torch.einsum("bcln,bchpn,bhcl->bclhp", c[..., 0, :].float(), states, decay.exp())
        mixing = (
            (decay[..., None] - decay[..., None, :]).exp() * dt[..., None, :] * cb.transpose(1, 2)
        )
        return (history + torch.einsum("bhcls,bcshp->bclhp", mixing, x.float())).flatten(1, 2)

    return SSDChunkScanFwdOp()(x.flatten(1, 2), cb, decay, c.flatten(1, 2), states, dt), reference


@case("tileops/cumsum", "scan", {"M": 128, "N": 200}, {"M": 4096, "N": 4000})
def _cumsum(arch: Arch, M: int, N: int) -> Outcome:
    """Rows that are no multiple of 256 long get the general kernel, which scans fragments."""
    from tileops.reduction import CumsumFwdOp

    x = normal(M, N)
    return CumsumFwdOp(dim=-1)(x), lambda: x.float().cumsum(-1)


@case("tileops/mamba-chunk-state", "linear attention", _SMALL_MAMBA, _MAMBA | {"batch": 1})
def _chunk_state(arch: Arch, batch: int, chunks: int, heads: int) -> Outcome:
    from tileops.mamba import SSDChunkStateFwdOp

    x, b = normal(batch, chunks, _CHUNK, heads, _HEAD_DIM), normal(batch, chunks, _CHUNK, 1, _STATE)
    dt, decay = _steps(batch, chunks, heads)

    def reference() -> torch.Tensor:
        weight = (decay[..., -1:] - decay).exp() * dt
        return torch.einsum("bclhp,bcln,bhcl->bchpn", x.float(), b[..., 0, :].float(), weight)

    return SSDChunkStateFwdOp()(x.flatten(1, 2), b.flatten(1, 2), dt, decay), reference


@case("tileops/mamba-state-passing", "scan", {"batch": 1, "chunks": 3, "heads": 1}, _MAMBA)
def _state_passing(arch: Arch, batch: int, chunks: int, heads: int) -> Outcome:
    from tileops.mamba import SSDStatePassingFwdOp

    added = normal(batch, chunks, heads, _HEAD_DIM * _STATE, dtype=F32)
    decay = -positive(batch, heads, chunks)

    def reference() -> tuple[torch.Tensor, ...]:
        states = [torch.zeros_like(added[:, 0])]
        for chunk in range(chunks):
            states.append(decay[..., chunk, None].exp() * states[-1] + added[:, chunk])
        return torch.stack(states[:-1], 1), states[-1]

    return SSDStatePassingFwdOp()(added, decay), reference


_SMALL_LINEAR = {"batch": 1, "tokens": 128, "heads": 1}
_LINEAR = {"batch": 8, "tokens": 2048, "heads": 32, "head_dim": 64}


@case("tileops/gla-output", "linear attention", _SMALL_LINEAR, _LINEAR, index=-1)
def _gla(arch: Arch, batch: int, tokens: int, heads: int, head_dim: int) -> Outcome:
    from tileops.linear_attention import GLAChunkFwdOp

    shape = batch, tokens, heads, head_dim
    q, k, v, g = (
        normal(*shape),
        normal(*shape),
        normal(*shape),
        -positive(*shape, dtype=BF16, scale=0.03),
    )

    def reference() -> torch.Tensor:
        decay = g.float().cumsum(1).exp()
        scores = torch.einsum("bqhd,bkhd->bhqk", q * decay, k / decay).tril()
        return torch.einsum("bhqk,bkhd->bqhd", scores, v.float()) / math.sqrt(head_dim)

    return GLAChunkFwdOp()(q, k, v, g)[0], reference


@case(
    "tileops/deltanet-states", "linear attention", _SMALL_LINEAR, _LINEAR, index=1, tolerance=0.02
)
@case("tileops/deltanet-prepare", "linear attention", _SMALL_LINEAR, _LINEAR, tolerance=0.02)
def _deltanet(arch: Arch, batch: int, tokens: int, heads: int, head_dim: int) -> Outcome:
    from tileops.linear_attention import DeltaNetChunkFwdOp

    q, k, v = (normal(batch, heads, tokens, head_dim, scale=head_dim**-0.5) for _ in range(3))
    beta = positive(batch, heads, tokens, dtype=BF16, scale=0.5)

    def reference() -> torch.Tensor:
        state, outputs = torch.zeros(batch, heads, head_dim, head_dim), []
        for at in range(tokens):
            query, key, value = (each[:, :, at, None].float() for each in (q, k, v))
            state = state + beta[:, :, at, None, None] * key.mT @ (value - key @ state)
            outputs.append(query @ state)
        return torch.cat(outputs, 2)

    return DeltaNetChunkFwdOp()(q, k, v, beta)[0], reference
