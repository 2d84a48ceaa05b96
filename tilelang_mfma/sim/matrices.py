"""MFMA operands as float64 matrices, decoded once for all the waves and MFMAs that share them.

In a tiled kernel, the waves of a batch hold only a few different A and B matrices, and each feeds
several MFMAs. Both kinds of sharing are found by comparing bits, so neither changes a result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

Array = np.ndarray
Decode = Callable[[Array], Array]
"""Converts dwords (n, registers × lanes) to matrices (n, blocks, rows, K)."""

_CACHED_OPERANDS = 16
"""A and B for 8×8 MFMAs of 16×16, whose accumulators fill 256 registers."""
_MERGED_PAIRS = 64
"""With fewer pairs, the proof of exactness costs more than merging their BLAS calls saves. On an
AMD EPYC, merging changed the 1024³ f16 GEMM's time for gfx942 by +7%, +3%, 0% and -10% in batches
of 16, 32, 64 and 128 waves."""
_MERGED_SPEEDUP = 1.7
"""So a merged call can afford pairs that no wave needs. On that machine, 128 pairs of 16×16×32 took
49 µs in one call, and 83 µs in a call each."""
_EXACT_BELOW = 2.0**53 * (1 - 2.0**-40)
"""Float64 holds every integer up to 2⁵³. The margin covers the rounding of the norms."""
_SAFE_EXPONENT = 450
"""Within it, two rows' units and norms multiply to normal float64s: 2 × (450 + 51) < 1022."""


@dataclass(frozen=True, eq=False)
class _Sharing:
    """Which waves hold the same matrix."""

    first: Array
    """The first wave that holds each distinct matrix."""
    index: Array
    """For each wave, the number of its matrix."""
    source: Array
    """For each wave, the first wave that holds its matrix."""


@lru_cache(maxsize=256)
def _sharing(source: tuple[int, ...]) -> _Sharing:
    first, index = np.unique(source, return_inverse=True)
    return _Sharing(first, index, first[index])


def _find_sharing(words: Array, bits: bytes, guess: _Sharing | None) -> _Sharing:
    """Groups the waves as `guess` does, or else by a checksum, or else not at all."""
    waves = words.shape[1]

    def holds(sharing: _Sharing) -> bool:
        return words.take(sharing.source, axis=1).tobytes() == bits

    if guess is not None and len(guess.first) < len(guess.index) == waves and holds(guess):
        return guess
    checksums = np.frombuffer(bits, np.uint64).reshape(len(words), waves, -1).sum(axis=(0, 2))
    seen: dict[int, int] = {}
    found = _sharing(tuple(map(seen.setdefault, checksums.tolist(), range(waves))))
    return found if len(seen) == waves or holds(found) else _sharing(tuple(range(waves)))


class Matrices:
    """One operand of every wave of a cohort."""

    def __init__(self, words: Array, bits: bytes, sharing: _Sharing, decode: Decode) -> None:
        self.bits, self.sharing = bits, sharing
        self.distinct = decode(words.swapaxes(0, 1)[sharing.first].reshape(len(sharing.first), -1))

    @cached_property
    def by_wave(self) -> Array:
        index = self.sharing.index
        return self.distinct if len(self.distinct) == len(index) else self.distinct.take(index, 0)

    @cached_property
    def dynamic_range(self) -> float:
        """The largest norm of a row, over the largest power of two that divides every element.

        It is infinite if that cannot be told, as for an infinity or a NaN.
        """
        rows = self.distinct.reshape(-1, self.distinct.shape[-1])
        norm = math.sqrt((np.square(rows) @ np.ones(rows.shape[1])).max())
        exponent = math.frexp(norm)[1]
        if not math.isfinite(norm) or abs(exponent) > _SAFE_EXPONENT:
            return math.inf
        # Adding this puts each element in the significand, as a multiple of 2 ** (exponent - 51).
        bias = math.ldexp(3, exponent)
        fixed = rows + bias
        bits = int(np.bitwise_or.reduce(fixed.view(np.uint64), axis=None))
        fixed -= bias
        return (
            math.ldexp(norm, 51 - exponent) / (bits & -bits) if (fixed == rows).all() else math.inf
        )


class OperandCache:
    """The most recently used operands, each valid while its registers hold the same bits."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, Decode], Matrices] = {}
        self._latest: dict[int, _Sharing] = {}

    def get(self, position: int, operand: str, words: Array, decode: Decode) -> Matrices:
        """Decodes A (position 0) or B (1) from its `words`, which are (registers, waves, lanes)."""
        key, bits = (operand, decode), words.tobytes()
        entry = self._entries.pop(key, None)
        if entry is None or entry.bits != bits:
            if len(self._entries) == _CACHED_OPERANDS:
                del self._entries[next(iter(self._entries))]
            self._latest[position] = _find_sharing(words, bits, self._latest.get(position))
            entry = Matrices(words, bits, self._latest[position], decode)
        self._entries[key] = entry
        return entry


def multiply(a: Matrices, b: Matrices, order: tuple[tuple[int, ...], ...]) -> Array:
    """Computes A·Bᵀ for every wave, as (len(order), waves, len(order[0]), columns).

    `order` picks the result's rows, which are counted through all of its blocks.

    The order in which BLAS sums along K may depend on the shape of the call. So each wave's
    result comes from a call of the instruction's own shape, unless no partial sum can be rounded.
    By Cauchy-Schwarz, none exceeds the two rows' norms multiplied.
    """
    count, blocks, size, k = b.distinct.shape
    pairs, waves = len(a.distinct) * count, len(a.sharing.index)
    worth_merging = blocks == 1 and _MERGED_PAIRS <= pairs <= _MERGED_SPEEDUP * waves
    strides: tuple[int, int, int] | None
    if worth_merging and a.dynamic_range * b.dynamic_range < _EXACT_BELOW:
        results = a.distinct.reshape(-1, k) @ b.distinct.reshape(-1, k).T
        strides = size * count, 1, count
    elif pairs <= waves:
        results = a.distinct[:, None] @ b.distinct.swapaxes(2, 3)
        strides = blocks * size * count, blocks * size, 1
    else:
        results, strides = a.by_wave @ b.by_wave.swapaxes(2, 3), None
    return results.reshape(-1, size).take(_rows(a.sharing, b.sharing, strides, order), axis=0)


@lru_cache(maxsize=256)
def _rows(
    a: _Sharing,
    b: _Sharing,
    strides: tuple[int, int, int] | None,
    order: tuple[tuple[int, ...], ...],
) -> Array:
    """Finds each wave's rows among the results.

    `strides` are those of A's number, B's number and the row. None means one result for each wave.
    """
    rows = np.array(order)[:, None]
    if strides is None:
        return rows + np.arange(len(a.index))[:, None] * rows.size
    return rows * strides[2] + (a.index * strides[0] + b.index * strides[1])[:, None]
