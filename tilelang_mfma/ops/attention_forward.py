"""Describes a call of forward attention to its kernels, and launches them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilelang_mfma.ops import variants
from tilelang_mfma.ops.attention_passes import Sizes, launches_for
from tilelang_mfma.ops.kernels import merging, shares
from tilelang_mfma.ops.kernels.attention_launches import forward
from tilelang_mfma.ops.kernels.attention_spec import ForwardSpec, Schedule, TensorForm
from tilelang_mfma.ops.kernels.key_sources import Dense, Sparse
from tilelang_mfma.ops.launching import arch_for, dtype_of, launch, preset

_VECTOR = 8
"""The 16-bit numbers in the widest load."""


class KeysAndValues(NamedTuple):
    """The keys and values, as (batch or pages, heads, tokens, size), and how to find them."""

    source: type[Dense]
    k: Tensor
    v: Tensor | None
    extents: Tensor | None = None
    table: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @property
    def most(self) -> int:
        """That one sequence can have."""
        if self.table is None:
            return self.k.shape[2]
        return self.table.shape[1] * (1 if self.source is Sparse else self.k.shape[2])


class Logits(NamedTuple):
    """What turns scores into logits."""

    scale: float
    behind: int
    ahead: int
    aligns_ends: bool
    mask: Tensor | None
    softcap: float | None
    sinks: Tensor | None


def attend(
    q: Tensor,
    q_starts: Tensor | None,
    keys: KeysAndValues,
    logits: Logits,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Fills `out` and `lse`, whose axes start with (batch, heads, tokens) as those of `q` do.

    `out` lies token by token in memory. With a table so do `q` and `lse`, which is else contiguous.
    """
    sequences = len(q) if q_starts is None else len(q_starts) - 1
    is_empty = not (q.numel() and keys.k.numel() and keys.most and sequences > 0)
    if q_starts is not None or is_empty:  # Some rows may be in no sequence.
        preset(out, 0)
        preset(lse, -math.inf)
    if is_empty:
        if logits.sinks is not None:
            lse.copy_(logits.sinks[:, None])
        return

    mask = variants.expanded_mask(logits.mask, q, keys.most)
    sinks = None if logits.sinks is None else logits.sinks.contiguous()
    problem = ForwardSpec(
        *_operands(q, keys),
        out.shape[-1],
        q_starts is not None,
        keys.source,
        variants.variant_of(mask, logits.softcap, sinks),
        logits.scale >= variants.LEAST_SCALE and keys.k_scale is None,
    )
    queries = q.shape[2]
    seen = min(keys.most, queries + logits.behind + logits.ahead)
    sizes = Sizes(sequences, queries, seen, keys.source.has_table or keys.most > queries)
    launches = launches_for(arch_for(q), problem, sizes)

    rows = max(x.slots * problem.tiles_across(x.each.tile) * x.each.tile.rows for x in launches)
    parts = (
        q.new_empty(rows, merging.row_size(out.shape[-1]), dtype=torch.float32) if rows else None
    )
    counts = [x.ways for x in launches if x.each.schedule is Schedule.SHARED]
    cuts = q.new_empty(max(counts) + 1, shares.FIELDS, dtype=torch.int32) if counts else None
    parameters: tuple[Any, ...] = problem, tuple(x.each for x in launches)
    launch(
        forward,
        parameters,
        *(q, keys.k, keys.v, q_starts, keys.extents, keys.table, mask, sinks),
        *(keys.k_scale, keys.v_scale, logits.scale, logits.softcap or 0.0),
        *(logits.behind, logits.ahead, int(logits.aligns_ends)),
        *(launches[0].ways, launches[-1].ways, cuts, parts, lse, out),
    )


def _operands(q: Tensor, keys: KeysAndValues) -> tuple[TensorForm, TensorForm, TensorForm | None]:
    """Leaves to the call each size and stride that changes with a length."""
    k, v = keys.k, keys.v
    if not keys.source.has_table:
        return _dense(q), _dense(k), None if v is None else _dense(v)
    strides = None, q.stride(1), q.stride(2)
    return (
        _dense(q)._replace(strides=strides, alignment=math.gcd(_VECTOR, q.stride(2))),
        _cache(k, keys.k_scale),
        None if v is None else _cache(v, keys.v_scale),
    )


def _dense(x: Tensor) -> TensorForm:
    alignment = math.gcd(_VECTOR, *x.stride()[:2])
    return TensorForm(
        dtype_of(x), x.shape[1], None, x.shape[3], (None, None, x.stride(2)), alignment
    )


def _cache(x: Tensor, scale: Tensor | None) -> TensorForm:
    strides = x.stride(0), x.stride(1), x.stride(2)
    sizes = x.shape[1], x.shape[2], x.shape[3]
    return TensorForm(dtype_of(x), *sizes, strides, is_scaled=scale is not None)
