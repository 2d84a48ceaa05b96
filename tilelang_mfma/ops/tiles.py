"""Picks a GEMM's tile from its shape and the chip, by formula: nothing is compiled or timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np

from tilelang_mfma.arch import CACHE_LINE_BYTES, WAVE, Arch
from tilelang_mfma.device.formats import BF16, F32, I8
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels.gemm import FORMATS, is_grouped, multiplies_integers, stages_weights
from tilelang_mfma.ops.kernels.operands import WHOLE_ROW, Activations, Weights
from tilelang_mfma.runtime.tuning.sketch import Sketch, peak_rate
from tilelang_mfma.runtime.tuning.tiles import BLOCK, SPLITS, STAGES, GemmTile, TileRanges
from tilelang_mfma.sim import timing

_MOST_TILES = 8
"""For one weight, up to the most of the usual rows. All more share one further tile.

By the formula, that loses 1.7% to the best tile for each number of rows, and four would lose 6%:
the mean over the chips, on weights of 4096×4096, 7168×2048, 2112×7168 and 28672×8192.
"""

_SIDES: Sequence[int] = (4, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256)
_USUAL_ROWS = sorted({*(1 << i for i in range(13)), *(3 << i for i in range(3, 11))})
_MANY_ROWS = 4 * _USUAL_ROWS[-1]
"""Stands for any number of rows beyond the usual ones."""
_ITERATION_BYTES = 24 * 1024
"""The most that a small tile loads in an iteration. By the time model, half is 5% slower and twice
2%: the mean for 1, 16 and 128 rows, on weights of 4096×4096 and 512×7168, on gfx942 and gfx950."""
WIDENED_K = 128
"""The largest group of scales that a loader gives, so an iteration has whole groups."""
_MOST_LINES, _MOST_STAGED_LINES = 16, 4
"""Cache lines of each row in an iteration. A direct load of preshuffled weights uses less of each
line that it touches as their rows in LDS grow: in fp8 on gfx950, 2 rows by 6144×5120 are estimated
37% slower with eight than with four."""
_INSTRUCTIONS, _REDUCTION_INSTRUCTIONS = 500, 100
"""Round figures for the code of a GEMM, and of the launch that adds up a split K."""
_NARROW_INSTRUCTIONS = 900, 350
"""The same in 8 or 4 bits, with weights through LDS and without."""
_REDUCTION_CYCLES = 2000
"""Of the launch that adds up a split K. The cycle model gives 1,600 to 3,200 for most shapes."""


@dataclass(frozen=True)
class Gemm:
    """All that the choice of a tile knows: the operands, but for the number of rows."""

    arch: Arch
    x: Activations
    w: Weights

    @staticmethod
    def of(arch: Arch, x: Activations, w: Weights) -> Gemm:
        return Gemm(arch, x, replace(w, strides=(), is_transposed=False))

    @property
    def is_narrow(self) -> bool:
        """Whether the chip multiplies both operands as they are, in 8 bits or fewer."""
        return self._rate > peak_rate(self.arch, BF16, BF16)

    @property
    def _is_widened(self) -> bool:
        return (self.x.is_quantized or self.w.is_quantized) and not self.is_narrow

    @cached_property
    def _rate(self) -> int:
        x, w, rate = self.x, self.w, 0
        if multiplies_integers(x, w) and not w.zeros:
            rate = peak_rate(self.arch, I8, I8)
        elif x.numbers in FORMATS and w.numbers in FORMATS:
            rate = peak_rate(self.arch, FORMATS[x.numbers], FORMATS[w.numbers])
        return rate or peak_rate(self.arch, BF16, BF16)

    @property
    def _is_grouped(self) -> bool:
        return is_grouped(self.x, self.w)

    def tiles(self) -> list[GemmTile]:
        down = across = _SIDES
        if self._is_widened:
            down, across = (16, 32, 64, 128), (64, 128)
        elif self.is_narrow:
            step = BLOCK * (1 + self._is_grouped)
            down = across = tuple(side for side in _SIDES if side == BLOCK or side % step == 0)
        ranges = TileRanges(
            m=down,
            n=[side for side in across if side <= max(2 * self.w.n - 1, BLOCK, across[0])],
            k=[WIDENED_K] if self._is_widened else self._depth,
            threads=self._threads,
            stages=self._stages,
            split_k=SPLITS,
        )
        # A group's product takes as many registers as the accumulator.
        most = _SIDES[-1] ** 2 // (1 + self._is_grouped)
        return [t for t in self._sketch(_MANY_ROWS, _SIDES[-1]).tiles(ranges) if t.m * t.n <= most]

    def _depth(self, tile: GemmTile) -> int:
        """Takes as much of K as makes a small iteration, and whole cache lines of each row."""
        fitting = _ITERATION_BYTES * 8 // (tile.m * self.x.bits + tile.n * self.w.bits)
        whole = 1 << (ceil_div(self.w.k, tile.split_k) - 1).bit_length()
        line = CACHE_LINE_BYTES * 8 // max(self.x.bits, self.w.bits)
        is_staged = self.is_narrow and not self._skips_lds(tile.m)
        most = line * (_MOST_STAGED_LINES if is_staged or self._is_grouped else _MOST_LINES)
        return max(line, min(1 << fitting.bit_length() - 1, most, whole))

    def _threads(self, tile: GemmTile) -> int:
        """Gives a group's GEMM no more waves than blocks, as its waves cannot share K."""
        if self._is_grouped and tile.blocks < 4:
            return WAVE * min(tile.blocks, 2)
        return 512 if tile.m * tile.n > 128 * 128 else 256

    def _stages(self, tile: GemmTile) -> int:
        """Takes a stage for each buffer that direct loads can have, and else the fewest."""
        if self._skips_lds(tile.m):
            return streaming_stages(tile.m)
        space, deepest = self._sketch(_MANY_ROWS, tile.m), tile._replace(stages=max(STAGES))
        return max(space.most_buffers(deepest), 2) if space.is_direct(deepest) else min(STAGES)

    def _skips_lds(self, rows: int) -> bool:
        is_decoded = self.w.is_integer and not self.is_narrow
        return self.w.is_quantized and (is_decoded or not stages_weights(self.x, rows))

    def _sketch(self, m: int, rows: int, split_k: int = 1) -> Sketch:
        """Treats a split K as a batch of GEMMs, since each stores its result without atomics."""
        sizes = m, self.w.n, ceil_div(self.w.k, split_k)
        loaded = self.x.bits / 8, self.w.bits / 8
        in_lds = loaded[0], 0 if self._skips_lds(rows) else loaded[1]
        depth = min(self._rate // 32, 128) if self.is_narrow else BLOCK
        shares_k = not (self._is_grouped and self.is_narrow)
        return Sketch(self.arch, sizes, loaded, in_lds, self._rate, split_k, depth, shares_k)

    def microseconds(self, m: int, tile: GemmTile) -> float:
        n, k = self.w.n, self.w.k
        sketch, unsplit = self._sketch(m, tile.m, tile.split_k), tile._replace(split_k=1)
        each, share = sketch.cycles(unsplit), sketch.workgroups(unsplit) / self.arch.compute_units
        cycles = share * each, sketch.rounds(unsplit) * each
        flops = 2 * m * n * k / sketch.useful(unsplit)
        requested = (
            sketch.workgroups(unsplit) * sketch.iterations(unsplit) * sketch.fetched(unsplit)
        )
        read, result = k * (m * self.x.bits + n * self.w.bits) / 8, m * n * BF16.size
        partials = F32.size * m * n * tile.split_k
        code = _NARROW_INSTRUCTIONS[self._skips_lds(tile.m)] if self.is_narrow else _INSTRUCTIONS
        if tile.split_k == 1:
            return self._price(cycles, flops, requested, read, result, code)
        reduction = self._price(
            (_REDUCTION_CYCLES,) * 2, 0, partials, partials, result, _REDUCTION_INSTRUCTIONS
        )
        return self._price(cycles, flops, requested, read, partials, code) + reduction

    def _price(
        self,
        cycles: Sequence[float],
        flops: float,
        requested: float,
        read: float,
        written: float,
        instructions: int,
    ) -> float:
        """Prices a launch, from the `cycles` of the mean compute unit and of the last."""
        arch = self.arch
        work = timing.Work(
            arch.name,
            arch.compute_units,
            flops,
            matrix_cycles=flops / 2 / self._rate / arch.compute_units,
            mean_cycles=cycles[0],
            cycles=cycles[1],
            requested_bytes=requested,
            missed_bytes=read,
            loaded_bytes=read,
            stored_bytes=written,
            instructions=instructions,
        )
        return timing.price(work)

    def ranked(self, m: int, tiles: Sequence[GemmTile]) -> list[GemmTile]:
        """Sorts the tiles by time, without those that are plainly too small or too large."""
        units, fit = self.arch.compute_units, []
        for tile in tiles:
            count = ceil_div(m, tile.m) * ceil_div(self.w.n, tile.n) * tile.split_k
            is_snug = tile.m <= max(2 * m, BLOCK) and (tile.split_k == 1 or count <= 4 * units)
            if is_snug and (count <= 8 * units or tile.n >= min(128, self.w.n / 2)):
                fit.append(tile)
        return sorted(fit, key=lambda tile: self.microseconds(m, tile))


def streaming_stages(rows: int) -> int:
    """Keeps as many tiles in flight as the budget allows, where few rows make an iteration short.

    By the time model, that saves 1% on gfx942 and 8% on gfx950, for 16 rows by 28672×8192 in fp8.
    """
    return 8 if rows <= 32 else 2


@cache
def _menu(gemm: Gemm) -> list[GemmTile]:
    """Picks the few tiles that together serve the usual numbers of rows best."""
    every = gemm.tiles()
    tiles = list(dict.fromkeys(t for m in _USUAL_ROWS for t in gemm.ranked(m, every)[:3]))
    costs = np.log([[gemm.microseconds(m, tile) for m in _USUAL_ROWS] for tile in tiles])
    chosen = list(range(len(tiles)))
    while len(chosen) > _MOST_TILES:
        chosen.remove(min(chosen, key=lambda i: costs[[j for j in chosen if j != i]].min(0).sum()))
    return [tiles[i] for i in chosen]


@lru_cache(maxsize=1 << 16)
def for_linear(arch: Arch, x: Activations, w: Weights, rows: int) -> GemmTile:
    gemm = Gemm.of(arch, x, w)
    if rows > _USUAL_ROWS[-1]:
        return _best(gemm, _MANY_ROWS)
    return min(_menu(gemm), key=lambda tile: gemm.microseconds(rows, tile))


def for_gradient(arch: Arch, n: int, k: int, rows: int) -> GemmTile:
    """Picks the tile of dW. The rows are that GEMM's K, and are rounded up to a power of four."""
    depth = 4 ** ceil_div((max(rows, 64) - 1).bit_length(), 2)
    plain = depth, "bfloat16", WHOLE_ROW
    return _best(Gemm(arch, Activations(*plain, "bfloat16"), Weights(*plain, 1, k)), n)


@cache
def _best(gemm: Gemm, m: int) -> GemmTile:
    return gemm.ranked(m, [t for t in gemm.tiles() if t.m % BLOCK == t.n % BLOCK == 0])[0]
