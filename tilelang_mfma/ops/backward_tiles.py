"""Picks the passes of attention's gradients, by formula: nothing is compiled or timed.

Large tiles keep the matrix cores busier, and small ones fill the chip sooner. Atomics save two
GEMMs in seven, but send each query's dQ to memory once for every block of keys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilelang_mfma.arch import Arch
from tilelang_mfma.device.formats import BF16, F32
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels.attention_backward import Passes, Tile, adds_mask
from tilelang_mfma.ops.kernels.blocks import AttentionSpec
from tilelang_mfma.ops.kernels.variants import Variant
from tilelang_mfma.runtime.tuning.sketch import peak_rate
from tilelang_mfma.sim import timing

_LARGE_HEAD = 128
"""Beyond this, only the small tile's accumulators fit the registers."""
_CYCLES_FOR_EACH_ROW = 70
"""Of a workgroup, outside its loop. The cycle model gives 60 to 130 at head_dim 128."""
_INSTRUCTIONS = 1500
"""A round figure for a pass's code."""


class _Pass(NamedTuple):
    tile: Tile
    busy: float
    """The share of its loop in which the matrix cores work, by the cycle model: in bfloat16, at
    head_dim 128, with no variant, on gfx950 if the chip has transposing reads and else gfx942."""


def _options(problem: Problem) -> Iterator[tuple[_Pass, _Pass | None]]:
    """Lists pairs of a pass by keys and one by queries, which is None for atomics."""
    arch, variant = problem.arch, problem.variant
    size = max(problem.spec.head_dim, problem.spec.value_size)
    small = Tile(64, 32 if size <= _LARGE_HEAD else 16, 256)
    yield _Pass(small, 0.4), _Pass(small, 0.45)
    if not adds_mask(variant):
        yield _Pass(small, 0.35), None
    if size > _LARGE_HEAD or variant.changes_logits:
        return
    by_queries = Tile(256, 32, 512)
    if arch.transposed_reads:
        by_keys = Tile(192, 32, 256, is_alone=True)
        yield _Pass(by_keys, 0.54), _Pass(by_queries, 0.65)
        yield _Pass(by_keys._replace(keys_in_lds=True), 0.45), None
    else:
        by_keys = Tile(192, 16, 256, is_alone=True, fetches_twice=True)
        yield _Pass(by_keys, 0.54), _Pass(by_queries, 0.77)
        yield _Pass(by_keys, 0.53), None


@dataclass(frozen=True)
class Problem:
    """All that the choice knows of a call. Packed sequences are taken to be of one length."""

    arch: Arch
    spec: AttentionSpec
    variant: Variant
    sequences: int
    queries: int
    keys: int
    behind: int
    ahead: int

    def microseconds(self, by_keys: _Pass, by_queries: _Pass | None, parts: int) -> float:
        spec = self.spec
        size, both = spec.head_dim, spec.head_dim + spec.value_size
        dq = self.sequences * spec.heads * self.queries * size
        dk_dv = self.sequences * spec.kv_heads * self.keys * both
        stored = dk_dv * (BF16.size if parts == 1 else parts * F32.size)
        total = self._walk(by_keys, parts, by_queries is None, stored)
        if parts > 1:
            total += self._copy(stored, dk_dv * BF16.size)
        if by_queries is not None:
            return total + self._walk(by_queries, None, False, dq * BF16.size)
        return total + self._copy(dq * F32.size, dq * F32.size) + self._copy(dq * F32.size, dq * 2)

    def _walk(self, way: _Pass, parts: int | None, has_atomics: bool, stored: int) -> float:
        """Prices a pass by keys in so many `parts`, or for None one by queries."""
        arch, spec, rows = self.arch, self.spec, way.tile.own
        own, other = (self.keys, self.queries) if parts else (self.queries, self.keys)
        width = spec.kv_heads * parts if parts else spec.heads
        both = spec.head_dim + spec.value_size
        depth = both + (both if parts else spec.head_dim) + spec.head_dim * has_atomics
        reaches = min(self.behind, other), min(self.ahead, other)
        mean = min(rows + sum(reach * (1 - reach / other / 2) for reach in reaches), other)
        most = min(rows + sum(reaches), other)
        mean, most = (seen * spec.heads / width for seen in (mean, most))

        workgroups = self.sequences * width * ceil_div(own, rows)
        share, each = workgroups / arch.compute_units, rows * depth / peak_rate(arch, BF16, BF16)
        typical, longest = (n * each / way.busy + rows * _CYCLES_FOR_EACH_ROW for n in (mean, most))
        # The longest start first, so the last round holds the shortest.
        last = (math.ceil(share) - share) * max(2 * typical - longest, 0)
        walked = workgroups * mean
        work = timing.Work(
            arch.name,
            arch.compute_units,
            flops=2 * walked * rows * depth,
            matrix_cycles=share * mean * each,
            mean_cycles=share * typical,
            cycles=max(longest, share * typical + last),
            requested_bytes=walked * both * BF16.size,
            stored_bytes=stored,
            atomic_bytes=walked * spec.head_dim * F32.size * has_atomics,
            instructions=_INSTRUCTIONS,
        )
        return timing.price(work)

    def _copy(self, loaded: int, stored: int) -> float:
        units = self.arch.compute_units
        return timing.price(
            timing.Work(self.arch.name, units, loaded_bytes=loaded, stored_bytes=stored)
        )


@lru_cache(maxsize=1 << 12)
def choose(problem: Problem, may_use_atomics: bool) -> Passes:
    spec = problem.spec
    group = spec.heads // spec.kv_heads
    ways = [
        (by_keys, by_queries, parts)
        for by_keys, by_queries in _options(problem)
        for parts in range(1, group + 1)
        if group % parts == 0 and (by_queries or may_use_atomics)
    ]
    by_keys, by_queries, parts = min(ways, key=lambda way: problem.microseconds(*way))
    return Passes(by_keys.tile, by_queries.tile if by_queries else None, parts)
