"""Races in global memory, between the waves of one workgroup.

A workgroup's waves share one L1, so a barrier orders every access issued before it, waited for or
not. Clang's `__syncthreads` relies on that.

Accesses are logged from one barrier to the next, with one log for each tensor or set of
overlapping tensors. Nothing is kept for each byte, and a log without a write is dropped unread.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.batch import Batch, Waves
from tilelang_mfma.sim.errors import Fault, Finding
from tilelang_mfma.sim.memory import GlobalMemory, Span
from tilelang_mfma.sim.program import Instruction
from tilelang_mfma.sim.sanitizer.overlaps import Cells, find_race
from tilelang_mfma.sim.traffic import AccessKind

_LOGGED_LANES = 1 << 20
"""Beyond this the longest log is examined early. At 8 bytes of offset and up to 16 of data for
each lane, that bounds the logs to 24 MiB."""
WIDEST_ACCESS, WIDEST_VALUE = 16, 8


def is_coherent(instruction: Instruction) -> bool:
    """Whether a load or a store is atomic or volatile. gfx90a's atomic stores do not show it."""
    return not instruction.modifiers.keys().isdisjoint({"glc", "sc0", "sc1"})


@dataclass(slots=True, eq=False)
class _GlobalAccess:
    span: Span
    width: int
    kind: AccessKind
    instruction: Instruction
    waves: np.ndarray
    values: np.ndarray | None
    live: np.ndarray | None = None
    """Its waves that have passed no barrier since, if some have."""

    def addresses(self) -> np.ndarray:
        """Where each active lane points, in the host's memory."""
        return self.span.offsets.ravel() + self.span.bytes.address

    def cells(self, order: int, unit: int) -> Cells:
        lanes, count = self.span.lanes, self.width // unit
        per_wave = self.span.offsets.shape[1] if lanes is None else lanes.sum(axis=1)
        row = np.repeat(np.arange(len(self.waves)), per_wave * count)
        cell = (self.addresses()[:, None] // unit + np.arange(count)).ravel()
        value = np.zeros(cell.size, f"u{min(unit, WIDEST_VALUE)}")
        if self.values is not None and unit <= WIDEST_VALUE:
            value = self.values.reshape(-1).view(value.dtype)
        cells = Cells(cell, self.waves[row], np.full(cell.size, order, np.int32), value)
        return cells if self.live is None else cells.where(self.live[row])


@dataclass
class _Log:
    accesses: list[_GlobalAccess] = field(default_factory=list)
    kinds: set[AccessKind] = field(default_factory=set)
    lanes: int = 0

    def add(self, access: _GlobalAccess) -> None:
        self.accesses.append(access)
        self.kinds.add(access.kind)
        self.lanes += len(access.waves) * WAVE

    @property
    def harmless(self) -> bool:
        return self.kinds <= {AccessKind.READ} or self.kinds <= {
            AccessKind.ATOMIC,
            AccessKind.COMPARE,
        }

    def unit(self) -> int:
        """The largest cell that none of the accesses splits."""
        bits = WIDEST_ACCESS
        for access in self.accesses:
            bits |= int(np.bitwise_or.reduce(access.addresses())) | access.width
        return bits & -bits


class GlobalRaceCheck:
    def __init__(self, batch: Batch, memory: GlobalMemory) -> None:
        self._batch = batch
        self._per_group = batch.launch.waves_per_group
        self._enabled = batch.launch.sanitize and self._per_group > 1
        self._alias_sets = memory.alias_sets()
        self._logs: defaultdict[int, _Log] = defaultdict(_Log)

    def record(
        self, c: Waves, span: Span, width: int, kind: AccessKind, values: np.ndarray | None = None
    ) -> None:
        """Logs an access. `values` has the bytes that a store's active lanes write."""
        if not self._enabled:
            return
        if is_coherent(c.instruction):
            if kind is AccessKind.READ:
                return  # The store that it pairs with may look plain, as on gfx90a.
            if kind is AccessKind.WRITE:
                kind = AccessKind.ATOMIC
        kept = None if values is None else values.copy()
        access = _GlobalAccess(span, width, kind, c.instruction, c.waves, kept)
        self._logs[self._alias_sets[span.bytes]].add(access)
        if sum(log.lanes for log in self._logs.values()) > _LOGGED_LANES:
            longest = max(self._logs, key=lambda aliases: self._logs[aliases].lanes)
            if finding := self._examine(self._logs.pop(longest)):
                raise self._batch.error(finding)

    def end_epoch(self, released: np.ndarray | None) -> None:
        """Examines the logs, then drops the accesses of the `released` waves (None: all)."""
        finding = self.examine()
        logs, self._logs = self._logs, defaultdict(_Log)
        if finding:
            raise self._batch.error(finding)
        if released is None:
            return
        for aliases, log in logs.items():
            for access in log.accesses:
                waiting = ~released[access.waves]
                access.live = waiting if access.live is None else waiting & access.live
                if access.live.any():
                    self._logs[aliases].add(access)

    def examine(self) -> Finding | None:
        """The first race among the accesses logged so far."""
        return next(filter(None, map(self._examine, self._logs.values())), None)

    def _examine(self, log: _Log) -> Finding | None:
        if log.harmless:
            return None
        unit = log.unit()
        if not self._shares_a_cell(log, unit):
            return None
        unit = min(unit, WIDEST_VALUE)
        cells = Cells.join(access.cells(order, unit) for order, access in enumerate(log.accesses))
        kinds = [access.kind for access in log.accesses]
        cells, numbers = self._contested(cells, kinds)
        race = find_race(kinds, cells._replace(cell=numbers)) if numbers.size else None
        if race is None:
            return None
        at, other = race
        access, rival = (log.accesses[cells.order[entry]] for entry in race)
        name, byte = access.span.name, cells.cell[at] * unit - access.span.bytes.address
        alias = "" if rival.span.name == name else f" through {rival.span.name}"
        detail = (
            f"it {access.kind.value} byte {byte} of {name} in global memory, and wave "
            f"{cells.wave[other] % self._per_group} {rival.kind.value} it{alias} at "
            f"{rival.instruction}, with no barrier between the two"
        )
        return self._batch.finding(Fault.RACE, name, cells.wave[at], access.instruction, detail)

    def _shares_a_cell(self, log: _Log, unit: int) -> bool:
        """Tells whether two waves of a workgroup touch one cell. Most logs need no more."""
        size = self._batch.size
        parts = (access.cells(0, unit) for access in log.accesses)
        keys = np.concatenate([part.cell * size + part.wave for part in parts])
        keys.sort()
        another_wave = keys[1:] != keys[:-1]
        keys //= self._per_group
        return bool((another_wave & (keys[1:] == keys[:-1])).any())

    def _contested(self, cells: Cells, kinds: list[AccessKind]) -> tuple[Cells, np.ndarray]:
        """The entries for cells that one wave writes and another of its workgroup touches.

        With them comes a small number for each cell, which differs from workgroup to workgroup.
        """
        groups = len(self._batch.workgroups)
        keys = cells.cell * groups + cells.wave // self._per_group
        distinct, numbers = np.unique(keys, return_inverse=True)
        writes = np.array([kind is not AccessKind.READ for kind in kinds])[cells.order]
        writer = np.full(distinct.size, -1)
        writer[numbers[writes]] = cells.wave[writes]
        contested = np.zeros(distinct.size, bool)
        contested[numbers[(writer[numbers] >= 0) & (writer[numbers] != cells.wave)]] = True
        keep = contested[numbers]
        return cells.where(keep), numbers[keep]
