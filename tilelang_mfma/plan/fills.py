"""Which thread brings which part of a tile from global memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import gcd, prod

from tilelang_mfma.arch import BANK_BYTES, CACHE_LINE_BYTES, WAVE, Arch
from tilelang_mfma.layout.distribution import Axis, Distribution, Index, threads
from tilelang_mfma.layout.moves import WIDEST, Pattern
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.plan.narrow import BAND_ROWS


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
            left = left + block // (self.across * down) * self.across
            block = block % (self.across * down)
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


@dataclass(frozen=True)
class BandPattern(Pattern):
    """Waves take turns at bands of rows. Each loads its band of several tiles that lie abreast."""

    tile: tuple[int, int]
    """What one of those has of the rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile[0], prod(self.distribution.shape) // self.tile[0]

    def element(self, thread: Index, register: Index) -> tuple[Index, ...]:
        vector, _, column = super().element(thread, register)
        width, columns = self.distribution.shape[2], self.tile[1]
        line, first = vector % WAVE * width // columns, vector * width % columns
        row = vector // WAVE * BAND_ROWS + line % BAND_ROWS
        return row, line // BAND_ROWS * columns + first + column


def _blocks(count: int, height: int, width: int, group_size: int) -> Distribution:
    return Distribution(
        (count, height, width), (Axis.of(threads(group_size, 1)), Axis(), Axis()), group_size
    )


def fill_pattern(
    shape: tuple[int, int], size: int, group_size: int, transposed: bool, gathered: bool
) -> FillPattern:
    """Deals a tile out to threads. A `gathered` row costs a look-up, so each keeps to few."""
    rows, columns = shape
    width = gcd(columns, WIDEST // size)
    height, across = 1, columns // width
    if gathered:
        across = gcd(across, max(CACHE_LINE_BYTES // (width * size), group_size // rows))
    if transposed:
        height, across = gcd(rows, WIDEST // size), gcd(across, CACHE_LINE_BYTES // (width * size))
        while rows * columns < height * width * group_size and height * size > max(
            size, BANK_BYTES
        ):
            height //= 2
    while rows * columns < height * width * group_size and width * size > max(size, BANK_BYTES):
        width, across = width // 2, across * 2
    return FillPattern(
        _blocks(rows * columns // (height * width), height, width, group_size), shape, across
    )


def variants(usual: FillPattern, heights: Iterable[int]) -> Iterator[FillPattern]:
    """Yields the pattern, then others whose threads go down sooner, or whose blocks are higher."""
    (rows, columns), (_, least, width) = usual.tile, usual.distribution.shape
    count = usual.distribution.threads
    for height in sorted({least, *(gcd(rows, height) for height in heights if height > least)}):
        blocks = rows * columns // (height * width)
        for across in (n for n in range(usual.across, 0, -1) if usual.across % n == 0):
            if height == least or blocks >= count:
                yield FillPattern(_blocks(blocks, height, width, count), usual.tile, across)


def direct_width(shape: tuple[int, int], size: int, arch: Arch) -> int | None:
    """Bytes per lane with which whole waves can load this tile straight into LDS, if that pays."""
    if WIDEST not in arch.direct_to_lds_bytes:
        return None
    row = shape[1] * size
    fitting = (w for w in arch.direct_to_lds_bytes if w >= size and row % w == 0)
    return max((w for w in fitting if shape[0] * row % (w * WAVE) == 0), default=None)


def direct_pattern(layout: TileLayout, iterations: int, group_size: int, arch: Arch) -> Pattern:
    rows, columns = layout.shape
    width = (direct_width(layout.shape, layout.size, arch) or 0) // layout.size
    vectors = _blocks(rows * columns // width, 1, width, group_size)
    if iterations > 1:
        return BandPattern(vectors, (rows // iterations, columns))
    return DirectPattern(vectors, layout)


def worth_transposing(shape: tuple[int, int], size: int, arch: Arch) -> bool:
    """Whether a tile whose K runs down its columns should be stored by columns."""
    by_hardware = arch.transposed_reads and size <= 2
    return not by_hardware and size < 8 and shape[0] * size % BANK_BYTES == 0
