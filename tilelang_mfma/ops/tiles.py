"""Picks a GEMM's tile from its shape and the chip, by formula: nothing is compiled or timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from tilelang_mfma.arch import Arch
from tilelang_mfma.device.formats import BF16, F32
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.runtime.tuning.sketch import Sketch, peak_rate
from tilelang_mfma.runtime.tuning.tiles import BLOCK, SPLITS, STAGES, GemmTile, TileRanges
from tilelang_mfma.sim import timing

_MOST_TILES = 8
"""For one weight, up to the most of the usual rows. All more share one further tile.

By the formula, that loses 1.7% to the best tile for each number of rows, and four would lose 6%:
the mean over the chips, on weights of 4096×4096, 7168×2048, 2112×7168 and 28672×8192.
"""

_SIDES = (4, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256)
_USUAL_ROWS = sorted({*(1 << i for i in range(13)), *(3 << i for i in range(3, 11))})
_MANY_ROWS = 4 * _USUAL_ROWS[-1]
"""Stands for any number of rows beyond the usual ones."""
_ITERATION_BYTES = 24 * 1024
"""The most that a small tile loads in an iteration. By the time model, half is 5% slower and twice
2%: the mean for 1, 16 and 128 rows, on weights of 4096×4096 and 512×7168, on gfx942 and gfx950."""
_QUANTIZED_K = 128
"""The largest group of scales that a loader gives, so an iteration has whole groups."""
_INSTRUCTIONS, _REDUCTION_INSTRUCTIONS = 500, 100
"""Round figures for the code of a GEMM, and of the launch that adds up a split K."""
_REDUCTION_CYCLES = 2000
"""Of the launch that adds up a split K. The cycle model gives 1,600 to 3,200 for most shapes."""


@dataclass(frozen=True)
class _Weight:
    """All that the choice of a tile knows of a weight."""

    arch: Arch
    n: int
    k: int
    bytes_each: float

    @property
    def is_dense(self) -> bool:
        return self.bytes_each == BF16.size

    def tiles(self) -> list[GemmTile]:
        across = _SIDES if self.is_dense else (64, 128)
        ranges = TileRanges(
            m=_SIDES if self.is_dense else (16, 32, 64, 128),
            n=[side for side in across if side <= max(2 * self.n - 1, BLOCK, across[0])],
            k=self._dense_k if self.is_dense else [_QUANTIZED_K],
            threads=lambda tile: 512 if tile.m * tile.n > 128 * 128 else 256,
            stages=self._dense_stages if self.is_dense else lambda tile: _quantized_stages(tile.m),
            split_k=SPLITS,
        )
        return list(self._sketch(_MANY_ROWS).tiles(ranges))

    def _dense_k(self, tile: GemmTile) -> int:
        fitting = 1 << (_ITERATION_BYTES // ((tile.m + tile.n) * BF16.size)).bit_length() - 1
        return max(64, min(fitting, 1024, 1 << (ceil_div(self.k, tile.split_k) - 1).bit_length()))

    def _dense_stages(self, tile: GemmTile) -> int:
        """Takes a stage for each buffer that direct loads can have, and else the fewest."""
        space, deepest = self._sketch(_MANY_ROWS), tile._replace(stages=max(STAGES))
        return space.most_buffers(deepest) if space.is_direct(deepest) else min(STAGES)

    def _sketch(self, m: int, split_k: int = 1) -> Sketch:
        """Treats a split K as a batch of GEMMs, since each stores its result without atomics."""
        sizes = m, self.n, ceil_div(self.k, split_k)
        loaded, in_lds = (BF16.size, self.bytes_each), (BF16.size, BF16.size * self.is_dense)
        return Sketch(self.arch, sizes, loaded, in_lds, _rate(self.arch), split_k, shares_k=True)

    def microseconds(self, m: int, tile: GemmTile) -> float:
        n, k = self.n, self.k
        sketch, unsplit = self._sketch(m, tile.split_k), tile._replace(split_k=1)
        each, share = sketch.cycles(unsplit), sketch.workgroups(unsplit) / self.arch.compute_units
        cycles = share * each, sketch.rounds(unsplit) * each
        flops = 2 * m * n * k / sketch.useful(unsplit)
        requested = (
            sketch.workgroups(unsplit) * sketch.iterations(unsplit) * sketch.fetched(unsplit)
        )
        read, result = k * (m * BF16.size + n * self.bytes_each), m * n * BF16.size
        partials = F32.size * m * n * tile.split_k
        if tile.split_k == 1:
            return self._price(cycles, flops, requested, read, result)
        reduction = self._price((_REDUCTION_CYCLES,) * 2, 0, partials, partials, result)
        return self._price(cycles, flops, requested, read, partials) + reduction

    def _price(
        self, cycles: Sequence[float], flops: float, requested: float, read: float, written: float
    ) -> float:
        """Prices a launch, from the `cycles` of the mean compute unit and of the last."""
        arch = self.arch
        work = timing.Work(
            arch.name,
            arch.compute_units,
            flops,
            matrix_cycles=flops / 2 / _rate(arch) / arch.compute_units,
            mean_cycles=cycles[0],
            cycles=cycles[1],
            requested_bytes=requested,
            missed_bytes=read,
            loaded_bytes=read,
            stored_bytes=written,
            instructions=_INSTRUCTIONS if flops else _REDUCTION_INSTRUCTIONS,
        )
        return timing.price(work)

    def ranked(self, m: int, tiles: Sequence[GemmTile]) -> list[GemmTile]:
        """Sorts the tiles by time, without those that are plainly too small or too large."""
        units, fit = self.arch.compute_units, []
        for tile in tiles:
            count = ceil_div(m, tile.m) * ceil_div(self.n, tile.n) * tile.split_k
            is_snug = tile.m <= max(2 * m, BLOCK) and (tile.split_k == 1 or count <= 4 * units)
            if is_snug and (count <= 8 * units or tile.n >= min(128, self.n / 2)):
                fit.append(tile)
        return sorted(fit, key=lambda tile: self.microseconds(m, tile))


def _quantized_stages(rows: int) -> int:
    """Keeps as many tiles in flight as the budget allows, where few rows make an iteration short.

    By the time model, that saves 1% on gfx942 and 8% on gfx950, for 16 rows by 28672×8192 in fp8.
    """
    return 8 if rows <= 32 else 2


@cache
def _rate(arch: Arch) -> int:
    return peak_rate(arch, BF16, BF16)


@cache
def _menu(weight: _Weight) -> list[GemmTile]:
    """Picks the few tiles that together serve the usual numbers of rows best."""
    every = weight.tiles()
    tiles = list(dict.fromkeys(t for m in _USUAL_ROWS for t in weight.ranked(m, every)[:3]))
    costs = np.log([[weight.microseconds(m, tile) for m in _USUAL_ROWS] for tile in tiles])
    chosen = list(range(len(tiles)))
    while len(chosen) > _MOST_TILES:
        chosen.remove(min(chosen, key=lambda i: costs[[j for j in chosen if j != i]].min(0).sum()))
    return [tiles[i] for i in chosen]


@lru_cache(maxsize=1 << 16)
def for_linear(arch: Arch, x: Activations, w: Weights, rows: int) -> GemmTile:
    weight = _Weight(arch, w.n, w.k, min(w.bits, 8 if x.is_quantized else 16) / 8)
    if rows > _USUAL_ROWS[-1]:
        return _best(weight, _MANY_ROWS)
    return min(_menu(weight), key=lambda tile: weight.microseconds(rows, tile))


def for_gradient(arch: Arch, n: int, k: int, rows: int) -> GemmTile:
    """Picks the tile of dW. The rows are that GEMM's K, and are rounded up to a power of four."""
    depth = 4 ** ceil_div((max(rows, 64) - 1).bit_length(), 2)
    return _best(_Weight(arch, k, depth, BF16.size), n)


@cache
def _best(weight: _Weight, m: int) -> GemmTile:
    return weight.ranked(m, [t for t in weight.tiles() if t.m % BLOCK == t.n % BLOCK == 0])[0]


def for_experts(
    arch: Arch, x: Activations, hidden: Activations, weights: Sequence[Weights], slots: int
) -> tuple[GemmTile, GemmTile]:
    """Picks tiles with room for twice an expert's fair share of the rows."""
    share = 2 * slots / weights[0].experts
    m = next((side for side in (16, 32, 64) if share <= side), 128)
    if not any(each.is_quantized for each in (x, *weights)):
        return (GemmTile(m, 64, 128, 256, 2) if m < 64 else GemmTile(m, 128, 64, 256, 2),) * 2
    n = max(64, hidden.group)
    return (GemmTile(min(m, 64 * 128 // n), n, _QUANTIZED_K, 256, _quantized_stages(m)),) * 2
