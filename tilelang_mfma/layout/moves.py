"""Finds the fewest instructions that move a distributed tile between memory and registers.

Widths are found by looking at every thread's addresses, so they hold for any layout, swizzle and
slice, and nothing has to be proved symbolically.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilelang_mfma.layout.distribution import Distribution, Index

WIDEST = 16
"""Bytes that one lane moves in the widest instruction."""

_TRANSPOSED_BYTES, _TRANSPOSED_LANES = 8, 16
"""gfx950's `ds_read_b64_tr` gives a lane so many bytes, transposed within so many lanes."""


@dataclass(frozen=True)
class Pattern:
    """Maps each register of each thread to an element of a matrix in memory.

    Padding wraps around to elements that exist, so nothing outside the matrix is ever touched.
    """

    distribution: Distribution

    @property
    def shape(self) -> tuple[int, ...]:
        return self.distribution.shape

    def element(self, thread: Index, register: Index) -> tuple[Index, ...]:
        found = self.distribution
        at = zip(found.coordinates(thread, register), found.shape, found.padded_shape, strict=True)
        return tuple(c % extent if padded > extent else c for c, extent, padded in at)

    def table(self) -> tuple[np.ndarray, ...]:
        """Evaluates `element` for every [thread, register]."""
        extents = (self.distribution.threads, self.distribution.registers)
        at = self.element(*np.indices(extents, np.int32, sparse=True))
        return tuple(np.broadcast_to(c, extents) for c in at)


@dataclass(frozen=True)
class Move:
    """Moves `count` elements that are neighbours in memory and lie `stride` apart in registers.

    In a transposed read they are neighbours across lanes instead: see `source`.
    """

    register: int
    stride: int
    count: int
    transposed: bool = False

    @property
    def registers(self) -> range:
        return range(self.register, self.register + self.count * self.stride, self.stride)

    def source(self, thread: Index) -> tuple[Index, Index]:
        """Gives the thread and register of the element whose address `thread` must supply."""
        if not self.transposed:
            return thread, self.register
        lane = thread % _TRANSPOSED_LANES
        position = lane * self.count
        return (
            thread - lane + position % _TRANSPOSED_LANES,
            self.register + position // _TRANSPOSED_LANES * self.stride,
        )

    def addresses(self, offsets: np.ndarray) -> np.ndarray:
        """Picks the offset that each thread supplies, out of those of [..., thread, register]."""
        thread, register = self.source(np.arange(offsets.shape[-2]))
        return offsets[..., thread, register]


def find_moves(
    distribution: Distribution, offsets: np.ndarray, size: int, *, transposed_reads: bool = False
) -> tuple[Move, ...]:
    """Finds the fewest moves of `size`-byte elements at `offsets`, by [case, thread, register].

    Each move is aligned to its width in every case. Registers that are all padding are skipped.
    """
    options = []
    for axis in reversed(distribution.order):
        lines = _lines(distribution, axis)
        stride = distribution.strides[axis]
        options.append(tuple(_plain(lines, stride, offsets, WIDEST // size)))
        if transposed_reads and size <= 2:
            options.append(_transposed(lines, stride, offsets, _TRANSPOSED_BYTES // size))
    return min((moves for moves in options if moves), key=len)


def _lines(distribution: Distribution, axis: int) -> np.ndarray:
    """Lists the register numbers, with a row for each line of them along `axis`."""
    used = [a.used(n) for a, n in zip(distribution.axes, distribution.shape, strict=True)]
    numbers = distribution.register(list(np.indices(used)))
    return np.moveaxis(numbers, axis, -1).reshape(-1, used[axis])


def _plain(lines: np.ndarray, stride: int, offsets: np.ndarray, count: int) -> Iterator[Move]:
    whole = lines.shape[1] // count * count
    vectors = lines[:, :whole].reshape(-1, count)
    fits = are_contiguous(offsets[..., vectors]).all(axis=(0, 1))
    yield from (Move(int(first), stride, count) for first in vectors[fits, 0])
    for rest in (vectors[~fits], lines[:, whole:]):
        if rest.size:
            yield from _plain(rest, stride, offsets, count // 2)


def _transposed(
    lines: np.ndarray, stride: int, offsets: np.ndarray, count: int
) -> tuple[Move, ...]:
    if lines.shape[1] % count or offsets.shape[1] % _TRANSPOSED_LANES:
        return ()
    across_lanes = np.moveaxis(offsets[..., lines.ravel()], 1, -1)
    if not are_contiguous(across_lanes.reshape(-1, count)).all():
        return ()
    return tuple(Move(int(first), stride, count, True) for first in lines[:, ::count].ravel())


def are_contiguous(vectors: np.ndarray) -> np.ndarray:
    """Tells of each vector of offsets whether they count up from a multiple of its length."""
    count = vectors.shape[-1]
    return (vectors == vectors[..., :1] // count * count + np.arange(count)).all(axis=-1)
