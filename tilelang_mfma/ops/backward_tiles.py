"""Picks the passes of attention's gradients, by formula: nothing is compiled or timed.

Large tiles keep the matrix cores busier, and small ones fill the chip sooner. Atomics save two
GEMMs in seven, but send each query's dQ to memory once for every block of keys. So they win
only where there are too few queries for a pass of their own to fill the chip. Elsewhere even 192
keys with atomics, the most that the registers hold, are estimated slower than two passes.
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
from tilelang_mfma.ops.kernels.backward.arguments import BackwardTile, Passes, adds_mask
from tilelang_mfma.ops.kernels.backward.blocks import BackwardSpec
from tilelang_mfma.ops.kernels.variants import Variant
from tilelang_mfma.runtime.tuning.sketch import peak_rate
from tilelang_mfma.sim import timing

_OUTSIDE, _OUTSIDE_FOR_EACH_ROW = 4000, 35
"""A workgroup's cycles outside its loop, which atomics double. Fitted to the cycle model's for 64
to 256 rows, at head_dim 128."""
_INSTRUCTIONS = 1500
"""A round figure for a pass's code."""
_COPY_CYCLES = 4000
"""The least for a launch with no GEMM. The time model gives one 3 to 4 µs in all."""


class _PricedTile(NamedTuple):
    """A tile, and what the cycle model says of it in bfloat16, with no variant."""

    tile: BackwardTile
    busy: float
    """The share of its loop in which the matrix cores work."""
    sharing: float = 1
    """The workgroups that must share a compute unit for that. One alone runs no faster."""


_Option = tuple[_PricedTile, _PricedTile | None]
"""A pass by keys, and one by queries or else None for atomics."""

_SMALL, _WIDE, _MEDIUM = (
    BackwardTile(64, 32, 256),
    BackwardTile(64, 64, 256),
    BackwardTile(128, 32, 256),
)
_LARGE, _NARROW = BackwardTile(256, 32, 512), BackwardTile(64, 16, 256)

# By the head_dim that they were estimated at, and serve up to. These are gfx942's.
_WITHOUT_TRANSPOSED_READS: dict[int, list[_Option]] = {
    64: [
        (_PricedTile(_SMALL, 0.62, 2), _PricedTile(_SMALL, 0.82, 2)),
        (_PricedTile(_MEDIUM, 0.74, 2), _PricedTile(_MEDIUM, 0.79, 2)),
    ],
    128: [
        (_PricedTile(_SMALL, 0.44), _PricedTile(_SMALL, 0.52)),
        (
            _PricedTile(BackwardTile(128, 32, 512, fetches_twice=True), 0.55),
            _PricedTile(_LARGE, 0.77),
        ),
    ],
}
# And these gfx950's.
_WITH_TRANSPOSED_READS: dict[int, list[_Option]] = {
    64: [
        (_PricedTile(_WIDE, 0.41, 2), _PricedTile(_WIDE, 0.58, 2)),
        (_PricedTile(_MEDIUM, 0.55, 2), _PricedTile(_MEDIUM, 0.62, 2)),
    ],
    128: [
        (_PricedTile(_SMALL, 0.38), _PricedTile(_SMALL, 0.38)),
        (_PricedTile(BackwardTile(192, 32, 256, is_alone=True), 0.56), _PricedTile(_LARGE, 0.65)),
    ],
}


def _options(problem: BackwardCall) -> Iterator[_Option]:
    """Lists what fits the registers. Masks, softcaps and larger heads leave room for one tile."""
    size = max(problem.spec.head_dim, problem.spec.value_size)
    table = _WITH_TRANSPOSED_READS if problem.arch.transposed_reads else _WITHOUT_TRANSPOSED_READS
    fitting = [options for most, options in table.items() if size <= most]
    smallest = _PricedTile(_SMALL if fitting else _NARROW, 0.4)
    if fitting and not problem.variant.changes_logits:
        yield from fitting[0]
    else:
        yield smallest, smallest
    if not adds_mask(problem.variant):
        yield smallest, None


@dataclass(frozen=True)
class BackwardCall:
    """All that the choice knows of a call. Packed sequences are taken to be of one length."""

    arch: Arch
    spec: BackwardSpec
    variant: Variant
    sequences: int
    queries: int
    keys: int
    behind: int
    ahead: int

    def microseconds(
        self, by_keys: _PricedTile, by_queries: _PricedTile | None, parts: int
    ) -> float:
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
        return (
            total
            + self._copy(2 * dq * BF16.size, dq * F32.size)
            + self._copy(dq * F32.size, dq * BF16.size)
        )

    def _walk(self, way: _PricedTile, parts: int | None, has_atomics: bool, stored: int) -> float:
        """Prices a pass by keys in so many `parts`, or for None one by queries."""
        arch, spec, rows = self.arch, self.spec, way.tile.own
        own, other = (self.keys, self.queries) if parts else (self.queries, self.keys)
        width = spec.kv_heads * parts if parts else spec.heads
        both = spec.head_dim + spec.value_size
        depth = both + (both if parts else spec.head_dim) + spec.head_dim * has_atomics
        reaches = min(self.behind, other), min(self.ahead, other)
        mean = min(rows + sum(reach * (1 - reach / other / 2) for reach in reaches), other)
        mean *= spec.heads / width
        most = min(rows + sum(reaches), other) * spec.heads / width

        workgroups = self.sequences * width * ceil_div(own, rows)
        share, each = workgroups / arch.compute_units, rows * depth / peak_rate(arch, BF16, BF16)
        outside = (_OUTSIDE + rows * _OUTSIDE_FOR_EACH_ROW) * (1 + has_atomics) / way.sharing
        typical, longest = (n * each / way.busy + outside for n in (mean, most))
        # The longest start first, so the last round holds the shortest.
        last = (math.ceil(share) - share) * max(2 * typical - longest, 0)
        walked = workgroups * mean
        work = timing.Work(
            arch.name,
            arch.compute_units,
            flops=2 * walked * rows * depth,
            matrix_cycles=share * mean * each,
            mean_cycles=share * typical,
            cycles=max(longest * way.sharing, share * typical + last),
            requested_bytes=walked * both * BF16.size * (1 + way.tile.fetches_twice),
            stored_bytes=stored,
            atomic_bytes=walked * spec.head_dim * F32.size * has_atomics,
            instructions=_INSTRUCTIONS,
        )
        return timing.price(work)

    def _copy(self, loaded: int, stored: int) -> float:
        chip = self.arch.name, self.arch.compute_units
        work = timing.Work(*chip, cycles=_COPY_CYCLES, loaded_bytes=loaded, stored_bytes=stored)
        return timing.price(work)


@lru_cache(maxsize=1 << 12)
def choose(problem: BackwardCall, may_use_atomics: bool) -> Passes:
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
