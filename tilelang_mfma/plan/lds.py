"""How a tile is filled from global memory, and how it lies in LDS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, WAVE, Arch
from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.layout.banks import Access
from tilelang_mfma.layout.distribution import Axis, Distribution, Index, threads
from tilelang_mfma.layout.moves import WIDEST, Pattern, find_moves
from tilelang_mfma.layout.swizzle import TileLayout, solve_swizzle

_CACHE_LINE = 128


@dataclass(frozen=True)
class FillPattern(Pattern):
    """Threads take turns at blocks of a tile; the distribution is of (block, row, column).

    A block is one vector of global memory wide. It is several rows high only where the tile is
    stored transposed, so that each of its columns is a vector in LDS.
    """

    tile: tuple[int, int]
    across: int
    """Neighbouring threads take this many blocks side by side before going down."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile

    def element(self, thread: Index, register: Index) -> tuple[Index, ...]:
        block, row, column = super().element(thread, register)
        _, height, width = self.distribution.shape
        down = self.tile[0] // height
        left = block % self.across
        if self.across * width < self.tile[1]:
            left, block = (
                left + block // (self.across * down) * self.across,
                block % (self.across * down),
            )
        return block // self.across * height + row, left * width + column


@dataclass(frozen=True)
class DirectPattern(Pattern):
    """Threads take turns at the vectors of LDS in order, and fetch what the swizzle puts there."""

    layout: TileLayout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def element(self, thread: Index, register: Index) -> tuple[Index, ...]:
        vector, _, column = super().element(thread, register)
        row, first = self.layout.element(vector * self.distribution.shape[2])
        return row, first + column


def _blocks(count: int, height: int, width: int, team: int) -> Distribution:
    return Distribution((count, height, width), (Axis.of(threads(team, 1)), Axis(), Axis()), team)


def fill_pattern(
    shape: tuple[int, int], size: int, team: int, transposed: bool, gathered: bool
) -> FillPattern:
    """In a `gathered` tile each row costs a look-up, so a thread keeps to few rows."""
    rows, columns = shape
    width = gcd(columns, WIDEST // size)
    height, across = 1, columns // width
    if gathered:
        across = gcd(across, max(_CACHE_LINE // (width * size), team // rows))
    if transposed:
        height, across = gcd(rows, WIDEST // size), gcd(across, _CACHE_LINE // (width * size))
        while rows * columns < height * width * team and height * size > max(size, BANK_BYTES):
            height //= 2
    while rows * columns < height * width * team and width * size > max(size, BANK_BYTES):
        width, across = width // 2, across * 2
    return FillPattern(
        _blocks(rows * columns // (height * width), height, width, team), shape, across
    )


def direct_width(shape: tuple[int, int], size: int, arch: Arch) -> int | None:
    """Bytes per lane with which whole waves can load this tile straight into LDS, if that pays."""
    if WIDEST not in arch.direct_to_lds_bytes:
        return None
    row = shape[1] * size
    fitting = (w for w in arch.direct_to_lds_bytes if w >= size and row % w == 0)
    return max((w for w in fitting if shape[0] * row % (w * WAVE) == 0), default=None)


def direct_pattern(layout: TileLayout, team: int, arch: Arch) -> DirectPattern:
    width = (direct_width(layout.shape, layout.size, arch) or 0) // layout.size
    return DirectPattern(
        _blocks(layout.shape[0] * layout.shape[1] // width, 1, width, team), layout
    )


def worth_transposing(shape: tuple[int, int], size: int, arch: Arch) -> bool:
    """Whether a tile whose K runs down its columns should be stored by columns."""
    by_hardware = arch.transposed_reads and size <= 2
    return not by_hardware and size < 8 and shape[0] * size % BANK_BYTES == 0


@dataclass(frozen=True)
class TileUse:
    pattern: Pattern
    origin: tuple[int, int] = (0, 0)
    write: bool = False


def operand_uses(tiling: Tiling, operand: int, origin: tuple[int, int]) -> Iterator[TileUse]:
    problem = tiling.problem
    for index, segment in enumerate(tiling.segments):
        start = problem.stored(operand, segment.start)
        row, column = (0, start) if problem.k_dim(operand) else (start, 0)
        yield TileUse(
            Pattern(tiling.operand(operand, index)), (origin[0] + row, origin[1] + column)
        )


def accesses(layout: TileLayout, uses: Sequence[TileUse], arch: Arch) -> Iterator[Access]:
    """The LDS instructions behind these uses, in every whole wave."""
    for use in uses:
        rows, columns = use.pattern.table()
        offsets = layout.offset(rows + use.origin[0], columns + use.origin[1])[None]
        transposed_reads = arch.transposed_reads and not use.write
        moves = find_moves(
            use.pattern.distribution, offsets, layout.size, transposed_reads=transposed_reads
        )
        lanes = offsets.shape[1] // WAVE * WAVE
        for count in {move.count for move in moves}:
            found = np.array([m.addresses(offsets)[0, :lanes] for m in moves if m.count == count])
            addresses = np.unique(found.reshape(-1, WAVE), axis=0) * layout.size
            yield Access(addresses, count * layout.size, use.write)


@lru_cache(maxsize=256)
def plan_tile(plain: TileLayout, uses: tuple[TileUse, ...], arch: Arch) -> TileLayout:
    return solve_swizzle(plain, accesses(plain, uses, arch), arch)
