"""Lists the tiles of a GEMM that fit the planner's budget, with nothing compiled.

Tuning, the report's advice and the operators all list theirs here, each with its own ranges.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tilelang_mfma.arch import BANK_BYTES, WAVE, Arch
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.plan.budget import Budget, registers
from tilelang_mfma.plan.fills import direct_width
from tilelang_mfma.tileop.tilings import SMALLEST_MFMA

BLOCK = SMALLEST_MFMA
"""The rows and columns of a block of C."""
SIDES = (*range(BLOCK, 128, BLOCK), *range(128, 257, 2 * BLOCK))
THREADS = (WAVE, 2 * WAVE, 4 * WAVE, 8 * WAVE)
STAGES = (2, 3, 4)
SPLITS = (1, 2, 4, 8, 16)
_ROW_BYTES = (64, 128, 256, 512, 1024)


class GemmTile(NamedTuple):
    """One workgroup's share of a GEMM, and how it is pipelined."""

    m: int
    n: int
    k: int
    threads: int
    stages: int
    """0 if the operands are not prefetched."""
    split_k: int = 1
    """Workgroups that share K."""

    @property
    def waves(self) -> int:
        return ceil_div(self.threads, WAVE)

    @property
    def blocks(self) -> int:
        """Counts its 16×16 blocks of C."""
        return ceil_div(self.m, BLOCK) * ceil_div(self.n, BLOCK)

    @property
    def per_wave(self) -> tuple[int, int]:
        """Gives a wave's rows and columns, in the grid of waves with the least padding."""
        return _per_wave(self.m, self.n, self.waves)


Values = Collection[int] | Callable[[GemmTile], int]


class TileRanges(NamedTuple):
    """The values of each field: a list, or a function of the listed fields and the earlier ones."""

    m: Values
    n: Values
    k: Values
    threads: Values
    stages: Values
    split_k: Values = (1,)


class Footprint(NamedTuple):
    """What the budget grants a tile."""

    is_direct: bool
    """Its loads go straight into LDS, which then has a buffer for each stage."""
    distance: int
    """The iterations by which loads run ahead."""
    occupancy: int
    """Workgroups on a compute unit. 0 if even one does not fit."""


@dataclass(frozen=True)
class TileSpace:
    """A GEMM on a chip, as far as it decides which tiles fit."""

    arch: Arch
    sizes: tuple[int, int, int]
    """M, N and K."""
    loaded: tuple[float, float]
    """The bytes that are loaded for an element of A, and of B."""
    in_lds: tuple[float, float]
    """The bytes of LDS that one takes."""

    def tiles(self, ranges: TileRanges) -> Iterator[GemmTile]:
        """Yields each tile that fits. A split of K must leave two iterations to pipeline."""
        rules = {name: each for name, each in ranges._asdict().items() if callable(each)}
        listed = ([0] if callable(values) else sorted(values) for values in ranges)
        for tile in map(GemmTile._make, itertools.product(*listed)):
            for name, rule in rules.items():
                tile = tile._replace(**{name: rule(tile)})
            is_long = tile.split_k == 1 or self.sizes[2] >= 2 * tile.split_k * tile.k
            if is_long and self.footprint(tile).occupancy:
                yield tile

    def iterations(self, tile: GemmTile) -> int:
        return ceil_div(self.sizes[2], tile.k * tile.split_k)

    def most_buffers(self, tile: GemmTile) -> int:
        """Counts the buffers that LDS has room for, up to the tile's stages."""
        each = operand_bytes(tile, tile.k, self.in_lds)
        return Budget(self.arch, tile.threads).buffers(tile.stages, lambda count: count * each)

    def is_direct(self, tile: GemmTile) -> bool:
        """Whether both operands would be loaded straight into LDS, and not through registers."""
        shapes = ((side, int(tile.k * size)) for side, size in zip(tile, self.loaded, strict=False))
        is_copied = tile.stages > 1 and self.loaded == self.in_lds
        return is_copied and all(direct_width(shape, 1, self.arch) for shape in shapes)

    def footprint(self, tile: GemmTile) -> Footprint:
        """Asks the budget what the prefetcher would. Tiles in flight take LDS or registers."""
        budget = Budget(self.arch, tile.threads)
        lds_bytes = operand_bytes(tile, tile.k, self.in_lds)
        accumulators = registers(tile.per_wave, int(max(BANK_BYTES, *self.loaded)), WAVE)
        if is_direct := self.is_direct(tile):
            distance, lds_bytes, in_flight = tile.stages - 1, tile.stages * lds_bytes, 0
        else:
            each = registers([operand_bytes(tile, tile.k, self.loaded)], 1, tile.threads)
            loop = self.iterations(tile), prod(tile[:3])
            distance = budget.prefetch_distance(tile.stages, accumulators, each, *loop)
            in_flight = distance * each
        occupancy = budget.workgroups(lds_bytes, budget.needed(accumulators + in_flight))
        return Footprint(
            is_direct, min(distance, tile.stages), 0 if budget.spilled(accumulators) else occupancy
        )


def depths(bits: int) -> set[int]:
    """Lists a tile's choices of K for operands of this width, as powers of two."""
    return {max(BLOCK, row * 8 >> (bits - 1).bit_length()) for row in _ROW_BYTES}


def operand_bytes(rows: Sequence[int], k: int, sizes: tuple[float, float]) -> int:
    """Counts the bytes of so many rows of A and of B, whose elements have these sizes."""
    return int(k * (rows[0] * sizes[0] + rows[1] * sizes[1]))


@functools.cache
def _per_wave(m: int, n: int, waves: int) -> tuple[int, int]:
    grids = ((down, waves // down) for down in range(1, waves + 1) if waves % down == 0)
    shares = ((ceil_div(m, BLOCK * a) * BLOCK, ceil_div(n, BLOCK * b) * BLOCK) for a, b in grids)
    return min(shares, key=lambda share: (prod(share), sum(share)))
