"""Holds any layout as plain tables, for pictures and the report's page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, WAVE, Arch
from tilelang_mfma.layout import tiles
from tilelang_mfma.layout.banks import BankAccess
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.swizzle import TileLayout

UNNAMED = ("row", "column")
AXES = {"A": ("M", "K"), "B": ("K", "N"), "C": ("M", "N")}


def as_matrix(table: np.ndarray, leading: int = 0) -> np.ndarray:
    """Folds the axes after the `leading` ones into rows and columns."""
    return table.reshape(*table.shape[:leading], -1, table.shape[-1] if table.ndim > leading else 1)


@dataclass(frozen=True, eq=False)
class Holders:
    """The thread and the register of each [replica, row, column]."""

    thread: np.ndarray
    register: np.ndarray

    @staticmethod
    def of(distribution: Distribution, waves: Sequence[int] | None = None) -> Holders:
        """Tabulates a distribution. Its threads are those of `waves`, or else the first ones."""
        shape = (distribution.replicas, *distribution.shape)
        replica, *coordinates = np.indices(shape, sparse=True)
        thread, register = (
            np.broadcast_to(table, shape) for table in distribution.locate(coordinates, replica)
        )
        if waves and len(waves) * WAVE >= distribution.threads:
            thread = np.array(waves)[thread // WAVE] * WAVE + thread % WAVE
        return Holders(as_matrix(thread, 1), as_matrix(register, 1))

    @property
    def replicas(self) -> int:
        return len(self.thread)


@dataclass(frozen=True)
class Phase:
    """Lanes that the LDS serves together, and the cycles that they take."""

    lanes: tuple[int, ...]
    dwords: tuple[int, ...]
    cycles: int
    width: int
    write: bool


@dataclass(frozen=True, eq=False)
class LdsMap:
    """The offset, in elements, of each [row, column] of a tile in LDS."""

    offsets: np.ndarray
    bits: int
    arch: Arch
    base: int = 0
    """The tile's address in bytes."""
    uses: tuple[tiles.TileUse, ...] = ()
    """Empty where it is not known how the tile is accessed."""
    whole: LdsMap | None = None
    """The tile that `uses` are of, if this is only a part of it."""

    @property
    def size(self) -> int:
        return self.bits // 8

    def offset(self, row: Index, column: Index) -> Index:
        return self.offsets[row, column]

    @property
    def bank_count(self) -> int:
        return max(phases.banks for phases in self.arch.lds_reads.values())

    @property
    def dwords(self) -> np.ndarray:
        return self.offsets * self.bits // (8 * BANK_BYTES)

    @property
    def banks(self) -> np.ndarray:
        return (self.dwords + self.base // BANK_BYTES) % self.bank_count

    @property
    def ways(self) -> np.ndarray:
        """Gives each element's worst conflict: the most dwords wanted from its bank at once."""
        whole = self.whole or self
        ways = np.ones(whole.dwords.max() + 1 + self.bank_count, int)
        for _, dwords, sharing in whole._phases:
            np.maximum.at(ways, dwords.ravel(), sharing.ravel())
        return ways[self.dwords]

    @property
    def worst_phase(self) -> Phase | None:
        """Finds the first of the slowest phases, and prefers a read."""
        if not self._phases:
            return None
        access, dwords, sharing = max(self._phases, key=lambda p: (p[2].max(), not p[0].write))
        row, groups = int(sharing.max(axis=1).argmax()), access.phases(self.arch).groups
        lanes, wanted = groups[row % len(groups)], tuple(dwords[row])
        return Phase(lanes, wanted, int(sharing.max()), access.width, access.write)

    @cached_property
    def _phases(self) -> list[tuple[BankAccess, np.ndarray, np.ndarray]]:
        """Lists each access, its dwords of [lane group, lane], and how many share their bank."""
        found = []
        for access in tiles.accesses(cast(TileLayout, self), self.uses, self.arch):
            dwords, banks = np.sort(access.dwords(self.arch)), access.phases(self.arch).banks
            bins = dwords % banks + np.arange(len(dwords))[:, None] * banks
            distinct = np.diff(dwords, prepend=-1) != 0
            if dwords.size:
                found.append((access, dwords, np.bincount(bins[distinct])[bins]))
        return found


@dataclass(frozen=True, eq=False)
class View:
    """A tile in registers, in LDS, or on its way from one to the other."""

    name: str
    shape: tuple[int, ...]
    dtype: str | None = None
    axes: tuple[str, str] = UNNAMED
    holders: Holders | None = None
    memory: LdsMap | None = None
    notes: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.name}: {times(self.shape) or 'scalar'} {self.dtype or ''}".rstrip()

    @property
    def cells(self) -> tuple[int, ...]:
        """Counts the rows and columns of its tables."""
        if self.holders:
            return self.holders.thread.shape[1:]
        assert self.memory
        return self.memory.offsets.shape

    def noting(self, note: str) -> View:
        return replace(self, notes=(*self.notes, note))


def default_axes(rank: int) -> tuple[str, str]:
    if rank < 2:
        return "", "index"
    return UNNAMED if rank == 2 else ("leading axes, flattened", "last axis")


def times(sizes: Iterable[int]) -> str:
    return "×".join(map(str, sizes))


def counted(number: float, noun: str) -> str:
    return f"{number:.10g} {noun}{'' if number == 1 else 's'}"


def spans(numbers: Iterable[int]) -> str:
    """Writes numbers as ranges, such as `0–3, 20–23`."""
    values = np.unique(list(numbers))
    runs = np.split(values, np.flatnonzero(np.diff(values) != 1) + 1)
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
