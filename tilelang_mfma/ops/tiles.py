"""Picks a product's tile from its shape and the chip, by formula: nothing is compiled or timed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product

import numpy as np

from tilelang_mfma.arch import WAVE, Arch
from tilelang_mfma.device.formats import BF16
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.ops.kernels.readers import Dense, Reader, Tile
from tilelang_mfma.runtime.tuning import sketch
from tilelang_mfma.sim import timing

_MOST_TILES = 8
"""For one weight, up to the most of the usual rows. All more share one further tile."""

_SIDES = (4, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256)
_SPLITS = (1, 2, 4, 8, 16)
_USUAL_ROWS = sorted({*(1 << i for i in range(13)), *(3 << i for i in range(3, 11))})
_MANY_ROWS = 16384
_TRIP_BYTES = 24 * 1024
_QUANTIZED_DEPTH = 128
_HALF = 2
_SUMMING_CYCLES = 2000


@dataclass(frozen=True)
class _Weight:
    """All that the choice knows of it."""

    arch: Arch
    n: int
    k: int
    bytes_each: float

    @property
    def is_dense(self) -> bool:
        return self.bytes_each == _HALF

    def tiles(self) -> Iterator[Tile]:
        across = _SIDES if self.is_dense else (64, 128)
        down = _SIDES if self.is_dense else (16, 32, 64, 128)
        for rows, columns, parts in product(down, across, _SPLITS):
            tile = self._tile(rows, columns, parts)
            is_long = parts == 1 or self.k >= 2 * parts * tile.depth
            if is_long and columns <= max(2 * self.n - 1, sketch.BLOCK, across[0]):
                yield tile

    def _tile(self, rows: int, columns: int, parts: int) -> Tile:
        threads = 512 if rows * columns > 128 * 128 else 256
        if not self.is_dense:  # A trip of few rows is short, so many are kept in flight.
            return Tile(rows, columns, _QUANTIZED_DEPTH, threads, 8 if rows <= 32 else 2, parts)
        row_bytes = (rows + columns) * _HALF
        fitting = 1 << (_TRIP_BYTES // row_bytes).bit_length() - 1
        depth = max(64, min(fitting, 1024, 1 << (ceil_div(self.k, parts) - 1).bit_length()))
        has_rings = WIDEST in self.arch.direct_to_lds_bytes
        stages = min(4, self.arch.lds_bytes // (row_bytes * depth)) if has_rings else 2
        return Tile(rows, columns, depth, threads, stages, parts)

    def microseconds(self, m: int, tile: Tile) -> float:
        arch, n, k = self.arch, self.n, self.k
        rate = _rate(arch)
        loaded, in_lds = (_HALF, self.bytes_each), (_HALF, _HALF * self.is_dense)
        sizes = m, n, ceil_div(k, tile.parts)
        rough = sketch.Sketch(arch, sizes, rate, loaded, in_lds, tile.parts, shares_k=True)
        own = sketch.Tile(*tile[:3], tile.threads // WAVE, tile.stages)
        cycles = rough.rounds(own) * rough.cycles(own)
        matrix = m * n * k / rough.useful(own) / rate / arch.compute_units
        read, result = k * (m * _HALF + n * self.bytes_each), m * n * _HALF
        if tile.parts == 1:
            return self._price(read, result, matrix, cycles)
        partials = 4 * m * n * tile.parts
        summing = self._price(partials, result, 0, _SUMMING_CYCLES)
        return self._price(read, partials, matrix, cycles) + summing

    def _price(self, read: float, written: float, matrix: float, cycles: float) -> float:
        return timing.price(timing.Work(self.arch.name, 0, read, written, matrix, cycles, cycles))

    def contenders(self, m: int, tiles: Sequence[Tile]) -> list[Tile]:
        """Without those that are plainly too small or too large."""
        units, fit = self.arch.compute_units, []
        for tile in tiles:
            count = ceil_div(m, tile.rows) * ceil_div(self.n, tile.columns) * tile.parts
            is_snug = tile.rows <= max(2 * m, 16) and (tile.parts == 1 or count <= 4 * units)
            if is_snug and (count <= 8 * units or tile.columns >= min(128, self.n / 2)):
                fit.append(tile)
        return sorted(fit, key=lambda tile: self.microseconds(m, tile))


@cache
def _rate(arch: Arch) -> int:
    return sketch.peak_rate(arch, BF16, BF16)


@cache
def _menu(weight: _Weight) -> list[Tile]:
    """The few tiles that together serve the usual numbers of rows best."""
    every = list(weight.tiles())
    tiles = list(dict.fromkeys(t for m in _USUAL_ROWS for t in weight.contenders(m, every)[:3]))
    costs = np.log([[weight.microseconds(m, tile) for m in _USUAL_ROWS] for tile in tiles])
    chosen = list(range(len(tiles)))
    while len(chosen) > _MOST_TILES:
        chosen.remove(min(chosen, key=lambda i: costs[[j for j in chosen if j != i]].min(0).sum()))
    return [tiles[i] for i in chosen]


@lru_cache(maxsize=1 << 16)
def for_linear(arch: Arch, reader: Reader, rows: int) -> Tile:
    weight = _Weight(arch, reader.n, reader.k, reader.bytes_each)
    if rows > _USUAL_ROWS[-1]:
        return _best(weight, _MANY_ROWS)
    return min(_menu(weight), key=lambda tile: weight.microseconds(rows, tile))


def for_gradient(arch: Arch, n: int, k: int, rows: int) -> Tile:
    """The rows are this product's K. They are rounded up to a power of four."""
    depth = 4 ** ceil_div((max(rows, 64) - 1).bit_length(), 2)
    return _best(_Weight(arch, k, depth, _HALF), n)


@cache
def _best(weight: _Weight, m: int) -> Tile:
    whole = [t for t in weight.tiles() if t.rows % sketch.BLOCK == t.columns % sketch.BLOCK == 0]
    return weight.contenders(m, whole)[0]


def for_experts(arch: Arch, readers: Sequence[Reader], slots: int) -> Tile:
    """With room for twice an expert's fair share of the rows."""
    share = 2 * slots / readers[0].experts
    rows = next((side for side in (16, 32, 64) if share <= side), 128)
    if all(isinstance(reader, Dense) for reader in readers):
        return Tile(rows, 64, 128, 256, 2) if rows < 64 else Tile(rows, 128, 64, 256, 2)
    return Tile(rows, 64, _QUANTIZED_DEPTH, 256, 8 if rows <= 32 else 2)
