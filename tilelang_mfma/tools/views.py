"""Holds any layout as plain tables, for pictures and the report's page."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, WAVE, Arch
from tilelang_mfma.layout import tiles
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.sim.banks import serve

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


class Service(NamedTuple):
    """How the banks serve one access to a tile, with a row for each wave and group of lanes."""

    groups: Sequence[tuple[int, ...]]
    width: int
    write: bool
    dwords: np.ndarray
    """From the tile's start, or -1 for a lane that takes none of it."""
    ways: np.ndarray


@dataclass(frozen=True, eq=False)
class LdsMap:
    """The offset, in elements, of each [row, column] of a tile in LDS."""

    offsets: np.ndarray
    bits: int
    arch: Arch
    base: int = 0
    """The tile's address in bytes."""
    uses: tuple[tiles.TileUse, ...] = ()
    """The planned accesses, if any are known."""
    simulated: Callable[[], Sequence[Service]] = tuple
    """Lists the accesses of a workgroup that ran."""
    whole: LdsMap | None = None
    """The tile that those accesses are to, if this is only a part of it."""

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
        ways = np.ones(whole.dwords.max() + 2 + self.bank_count, int)
        for service in whole._services:
            np.maximum.at(ways, service.dwords.ravel(), service.ways.ravel())
        return ways[self.dwords]

    @property
    def worst_phase(self) -> Phase | None:
        """Finds the first of the slowest phases, and prefers a read."""
        if not (services := (self.whole or self)._services):
            return None
        groups, width, write, dwords, ways = max(
            services, key=lambda s: (s.ways.max(), not s.write)
        )
        row = int(ways.max(axis=1).argmax())
        return Phase(groups[row % len(groups)], tuple(dwords[row]), int(ways.max()), width, write)

    @cached_property
    def _services(self) -> Sequence[Service]:
        """Lists the accesses that the simulator saw, or else those that were planned."""
        if seen := self.simulated():
            return seen
        planned = tiles.accesses(cast(TileLayout, self), self.uses, self.arch)
        return [
            Service(phases.groups, each.width, each.write, dwords, ways)
            for each in planned
            if each.addresses.size
            for phases, dwords, ways in [
                serve(self.arch, each.addresses, None, each.width, each.write)
            ]
        ]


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
