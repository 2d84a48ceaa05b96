"""Finds the loads that bring a copy's source to the threads that fill its tile.

The source need not lie as the tile does. It may be transposed, or hold one word or one scale for
several elements, and a thread loads each of its elements once.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilelang_mfma.arch import CACHE_LINE_BYTES, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, Distribution, Index
from tilelang_mfma.layout.moves import WIDEST, Move, Pattern, find_moves
from tilelang_mfma.layout.tir import as_expr, evaluate
from tilelang_mfma.program.copies import Copy, TileRead

_EACH_LOAD = 2
"""Lines that L1 could serve while it takes in one more instruction. Unproven."""


@dataclass(frozen=True, eq=False)
class Source:
    """One `TileRead`'s loads. Their registers are the pattern's, or else each holds a `first`."""

    pattern: Pattern
    moves: tuple[Move, ...]
    lines: int
    """The cache lines that one wave's loads touch, or that their bytes would fill, added up."""
    firsts: tuple[int, ...] = ()
    """For each register that is loaded, one of the pattern's that needs its element."""
    places: tuple[int, ...] = ()
    """For each of the pattern's registers, the one that is loaded for it."""

    @property
    def registers(self) -> int:
        return len(self.firsts) or self.pattern.distribution.registers

    def element(self, thread: Index, register: int) -> tuple[Index, ...]:
        return self.pattern.element(thread, self.firsts[register] if self.firsts else register)


def find_source(copy: Copy, read: TileRead, pattern: Pattern) -> Source:
    found, size = pattern.distribution, ir.element_size(read.buffer)
    # Only neighbours along the last axis may share a load, so the others get spacious strides.
    grid = dict(zip(copy.variables, pattern.table(), strict=True))
    offsets = np.zeros(pattern.table()[0].shape, np.int64)
    for step, extent in zip(read.relative, read.extents, strict=True):
        pitch = (extent // CACHE_LINE_BYTES + 2) * CACHE_LINE_BYTES
        offsets = offsets * pitch + evaluate(as_expr(step), grid)
    offsets *= 1 if read.width > 1 else WIDEST

    def loaded(own: Distribution, at: np.ndarray, *numbers: np.ndarray) -> Source:
        moves = find_moves(own, at[None], size)
        count = 0
        for move in moves:
            touched = np.unique(at[:WAVE, move.register] * size // CACHE_LINE_BYTES)
            count += max(len(touched), WAVE * move.count * size // CACHE_LINE_BYTES) + _EACH_LOAD
        return Source(pattern, moves, count, *(tuple(each.ravel().tolist()) for each in numbers))

    plain = loaded(found, offsets)
    if is_upright(copy, read) or copy.conditions:
        return plain
    distinct, *numbers = np.unique(offsets, axis=1, return_index=True, return_inverse=True)
    compact = loaded(Distribution(distinct.shape[1:], (Axis(),), found.threads), distinct, *numbers)
    return min(plain, compact, key=lambda source: len(source.moves))


def is_upright(copy: Copy, read: TileRead) -> bool:
    """Whether neighbours in a row of the tile are neighbours in the tensor."""
    *rows, last = read.relative
    column = copy.variables[-1]
    return not any(ir.mentions(step, [column]) for step in (*rows, ir.plain(last - column)))
