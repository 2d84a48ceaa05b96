"""Solves for the XOR swizzle that keeps the accesses to a tile in LDS free of bank conflicts.

A tile is cut into lines, and each line into 16-byte chunks. A chunk's number within its line is
XORed with a linear function f of the line's number. Two chunks wanted at the same moment then
share a bank exactly when they agree in the bank bits that f cannot reach, and

    f(line₁ ^ line₂) == chunk₁ ^ chunk₂

in the bits that it can. So every pair of lanes in one lane group forbids one value of f, and the
solver picks f bit by bit to avoid them all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from operator import mul

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, Arch, LdsPhases
from tilelang_mfma.layout.banks import BankAccess
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST

CHUNK_BYTES = WIDEST
_BEAM = 48
"""Guards compile time. On 95 tiles from the tests, 1, 4, 16, 48 and 192 left the same conflicts."""


@dataclass(frozen=True)
class TileLayout:
    """Stores a matrix of `size`-byte elements by rows or, if `transposed`, by columns.

    `masks[i]` is XORed into the chunk number where bit i of the line number is set.
    """

    shape: tuple[int, int]
    size: int
    transposed: bool = False
    line_bytes: int = CHUNK_BYTES
    masks: tuple[int, ...] = ()
    chunk_bytes: int = CHUNK_BYTES
    """The unit that is swizzled. No access may be wider."""
    band: int = 0
    """If not zero, the tiles of a stack are interleaved in LDS, this many elements at a time."""

    def offset(self, row: Index, column: Index) -> Index:
        """Gives the element's offset, in elements."""
        rows, columns = self.shape
        return self.permute(column * rows + row if self.transposed else row * columns + column)

    def element(self, offset: Index) -> tuple[Index, Index]:
        """Inverts `offset`."""
        plain, length = self.permute(offset), self.shape[not self.transposed]
        # The outer index needs no XOR if none crosses it, and comparisons then simplify quickly.
        outer = (plain if length % self._reach else offset) // length
        return (plain % length, outer) if self.transposed else (outer, plain % length)

    @property
    def _reach(self) -> int:
        """The swizzle moves an element within an aligned run of so many."""
        return self.chunk_bytes // self.size << max(self.masks, default=0).bit_length()

    def permute(self, offset: Index) -> Index:
        """Applies the swizzle, which is its own inverse."""
        if not any(self.masks):
            return offset
        chunk = self.chunk_bytes // self.size
        span = self._reach // chunk
        line, low = offset // (self.line_bytes // self.size), offset // chunk % span
        for bit, mask in enumerate(self.masks):
            if mask:
                low = low ^ (line // (1 << bit) % 2 * mask)
        return offset // self._reach * self._reach + low % span * chunk + offset % chunk


def stacked(shape: Sequence[int], tile: TileLayout | None = None) -> Callable[..., Index]:
    """Makes the offset function of a stack of such tiles, or of a row-major array with none."""
    stack = shape[:-2] if tile else shape
    strides = [prod(stack[dim + 1 :]) for dim in range(len(stack))]

    def offset(*at: Index) -> Index:
        number = sum(map(mul, at, strides))
        if tile is None:
            return number
        own = tile.offset(*at[-2:])
        if tile.band:
            return (own // tile.band * prod(stack) + number) * tile.band + own % tile.band
        return sum(i * (n * prod(tile.shape)) for i, n in zip(at, strides, strict=False)) + own

    return offset


def solve_swizzle(
    plain: TileLayout, accesses: Iterable[BankAccess], arch: Arch, for_writes: bool = False
) -> TileLayout:
    """Swizzles `plain` for these accesses to it, with as few conflicts as can be found.

    Short rows are joined into lines that span all the banks: those of reads, or `for_writes`.
    """
    chunk = plain.chunk_bytes
    line_bytes = _line_bytes(plain, _bank_bytes(arch.lds_writes if for_writes else arch.lds_reads))
    if line_bytes % (2 * chunk):
        return plain
    chunks = line_bytes // chunk
    span = min(chunks & -chunks, _bank_bytes(arch.lds_reads) // chunk)
    forbidden: Counter[tuple[int, int, int]] = Counter()
    for access in accesses:
        forbidden.update(_collisions(access.cut(chunk), arch, chunk, chunks, span))
    return replace(plain, line_bytes=line_bytes, masks=_search(frozenset(forbidden.items()), span))


def _bank_bytes(by_width: Mapping[int, LdsPhases]) -> int:
    return max(phases.banks for phases in by_width.values()) * BANK_BYTES


def _line_bytes(plain: TileLayout, bank_bytes: int) -> int:
    """Sizes a line: one row, or as many rows of a power-of-two length as span the banks."""
    rows, columns = plain.shape[::-1] if plain.transposed else plain.shape
    line = columns * plain.size
    while line & (line - 1) == 0 and line < bank_bytes and rows % 2 == 0:
        line, rows = line * 2, rows // 2
    return line


def _collisions(
    access: BankAccess, arch: Arch, size: int, chunks: int, span: int
) -> Counter[tuple[int, int, int]]:
    """Counts the lane pairs that may conflict, by (line₁ ^ line₂, chunk₁ ^ chunk₂, bank bits)."""
    phases = access.phases(arch)
    bank_chunks = phases.banks * BANK_BYTES // size
    reach = min(span, bank_chunks) - 1
    groups = access.addresses[:, np.array(phases.groups)].reshape(-1, len(phases.groups[0]))
    line, chunk = groups // (chunks * size), groups // size
    fixed = (chunk % bank_chunks & ~reach) * size + groups % size // BANK_BYTES
    first, second = np.triu_indices(groups.shape[1], 1)
    lines = line[:, first] ^ line[:, second]
    keys = lines * span + ((chunk[:, first] ^ chunk[:, second]) & reach)
    values, counts = np.unique(
        keys[(fixed[:, first] == fixed[:, second]) & (lines != 0)], return_counts=True
    )
    return Counter(
        {(*divmod(int(key), span), reach): int(n) for key, n in zip(values, counts, strict=True)}
    )


@lru_cache(maxsize=1024)
def _search(forbidden: frozenset[tuple[tuple[int, int, int], int]], span: int) -> tuple[int, ...]:
    """Runs a beam search over the masks. Among equally good ones, the fewest non-zero wins."""
    if not forbidden:
        return ()
    lines, values, reach, weight = np.array([(*key, n) for key, n in sorted(forbidden)]).T
    masks = np.zeros((1, 0), int)
    images = np.zeros((1, len(lines)), int)
    for bit in range(int(lines.max()).bit_length()):
        choice = np.tile(np.arange(span), len(masks))[:, None]
        masks = np.hstack([masks.repeat(span, axis=0), choice])
        images = images.repeat(span, axis=0) ^ (choice * (lines >> bit & 1))
        cost = (((images & reach) == values) & (lines >> bit <= 1)) @ weight
        best = np.lexsort(((masks != 0).sum(axis=1), cost))[: _BEAM * span]
        masks, images = masks[best], images[best]
    return tuple(int(mask) for mask in masks[0])
