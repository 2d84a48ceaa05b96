"""Plans a tile's conversion between distributions: by lane shuffles, or else through LDS."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from tilelang_mfma.arch import BANK_BYTES, WAVE, Arch
from tilelang_mfma.layout.distribution import Distribution, Index, ceil_div
from tilelang_mfma.layout.moves import Pattern
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tiles import TileUse, accesses, plan_tile

Bit = tuple[int, int]
"""One bit of a coordinate: the axis, and the bit's value."""


@dataclass(frozen=True)
class Swap:
    """Makes the thread bit worth `stride` select the coordinate bit `new` in place of `old`.

    `new` selected a register until now. With no `old`, the two threads held the same elements, and
    each keeps half. With no `new`, each also gets the other's elements.
    """

    stride: int
    old: Bit | None
    new: Bit | None


@dataclass(frozen=True)
class Shuffle:
    swaps: tuple[Swap, ...]
    lanes: tuple[tuple[int, int], ...]
    """After the swaps, each lane reads from another: for each (a, b), its bit a is that one's b."""


@dataclass(frozen=True)
class Boxed(Pattern):
    """Places elements within a box that repeats over the tile, with leading axes as rows."""

    box: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return prod(self.box[:-1]), self.box[-1]

    def element(self, thread: Index, register: Index) -> tuple[Index, ...]:
        *rows, column = self.distribution.coordinates(thread, register)
        row = 0 * column
        for index, extent in zip(rows, self.box, strict=False):
            row = row * extent + index % extent
        return row, column % self.box[-1]


@dataclass(frozen=True)
class Rounds:
    """Sends the tile through LDS, one box in each round."""

    box: tuple[int, ...]
    layout: TileLayout
    cycles: int
    """How long all rounds together keep LDS busy."""


def shuffle(source: Distribution, target: Distribution) -> Shuffle | None:
    """Plans lane shuffles, or gives None unless each wave already holds all that it needs."""
    have, want = _bits(source), _bits(target)
    if have is None or want is None:
        return None
    swaps = []
    lanes = [1 << n for n in range(min(source.threads, WAVE).bit_length() - 1)]
    waves = [s for s in sorted({*have, *want} - {*lanes}) if have.get(s) != want.get(s)]
    if any(stride in have for stride in waves):
        return None
    wanted = {want[stride]: stride for stride in lanes if stride in want}
    for bit, home in wanted.items():
        if bit not in have.values():
            stride = next(s for s in (home, *lanes) if have.get(s) not in wanted)
            swaps.append(Swap(stride, have.get(stride), bit))
            have[stride] = bit
    swaps += [Swap(s, have.pop(s), None) for s in lanes if s in have and have[s] not in wanted]
    swaps += [Swap(stride, None, want[stride]) for stride in waves]
    moves = ((wanted[have[stride]], stride) for stride in lanes if stride in have)
    return Shuffle(tuple(swaps), tuple((a, b) for a, b in moves if a != b))


def _bits(distribution: Distribution) -> dict[int, Bit] | None:
    """Maps each thread bit to the coordinate bit that it selects; None unless digits are 2ⁿ."""
    bits = {}
    for dim, axis in enumerate(distribution.axes):
        place = 1
        for digit in axis.digits:
            if any(n & (n - 1) for n in (digit.size, digit.stride)):
                return None
            for n in range(digit.size.bit_length() - 1) if digit.stride else ():
                bits[digit.stride << n] = (dim, place << n)
            place *= digit.size
    return bits


@lru_cache(maxsize=256)
def rounds(source: Distribution, target: Distribution, size: int, room: int, arch: Arch) -> Rounds:
    """Plans rounds in `room` bytes: free of bank conflicts if possible, and then few and quick."""
    options, arch = [], replace(arch, transposed_reads=False)  # Not all lanes share every round.
    # A box that fills the room leaves none for padding, so a second one keeps a quarter free.
    for box in dict.fromkeys(_box(source, target, part // size) for part in (room, room * 3 // 4)):
        uses = TileUse(Boxed(source, box), write=True), TileUse(Boxed(target, box))
        for layout in _layouts(uses, size, arch):
            if prod(layout.shape) * size <= room:
                found = list(accesses(layout, uses, arch))
                conflicts = sum(access.conflicts(arch) for access in found)
                cycles = conflicts + sum(len(access.dwords(arch)) for access in found)
                route = Rounds(box, layout, cycles * prod(map(ceil_div, source.shape, box)))
                options.append(((conflicts > 0, -prod(box), cycles), route))
    return min(options, key=lambda option: option[0])[1]


def _box(source: Distribution, target: Distribution, elements: int) -> tuple[int, ...]:
    """Halves the tile to fit `elements`: in whole periods first, so all threads share a round."""
    box = list(map(max, source.padded_shape, target.padded_shape))
    periods = [max(a.period, b.period) for a, b in zip(source.axes, target.axes, strict=True)]
    while prod(box) > max(elements, 1):
        dim = max(range(len(box)), key=lambda i: (box[i] > periods[i], box[i] > 1, -i))
        whole = ceil_div(box[dim], 2 * periods[dim]) * periods[dim]
        box[dim] = whole if box[dim] > periods[dim] else 1 << (box[dim] - 1).bit_length() - 1
    return tuple(box)


def _layouts(uses: tuple[TileUse, ...], size: int, arch: Arch) -> Iterator[TileLayout]:
    """Yields the layouts to try: by rows or by columns, and swizzled or padded."""
    rows, columns = uses[0].pattern.shape
    for transposed in (False, True):
        yield plan_tile(TileLayout((rows, columns), size, transposed), uses, arch)
    for pad in (max(banks * BANK_BYTES // size, 1) for banks in (1, 2)):
        yield TileLayout((rows, columns + pad), size)
        yield TileLayout((rows + pad, columns), size, True)
