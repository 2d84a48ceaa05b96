"""Workgroups that overwrite each other in global memory.

Workgroups run in any order, so the result is undefined if two of them leave different values in one
place. These are harmless:

- stores after which both leave the same value;
- atomics, and atomic or volatile stores;
- any store of a kernel that can hear from other workgroups, and so may make them take turns. That
  needs an atomic that returns a value, or an atomic or volatile load.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.batch import Waves
from tilelang_mfma.sim.errors import Fault, Finding, SanitizerError
from tilelang_mfma.sim.memory import GlobalMemory, Span
from tilelang_mfma.sim.program import Instruction, Kernel
from tilelang_mfma.sim.sanitizer.global_races import WIDEST_ACCESS, WIDEST_VALUE, is_coherent

OVERWRITES = "leaves another value there"
"""The words that tell this kind of race from the others."""

_LOGGED_LANES = 1 << 19
"""Beyond this the logs are examined and emptied. At 8 bytes of address and up to 16 of data for
each lane, that bounds them to 12 MiB."""


@dataclass(slots=True, eq=False)
class _Store:
    """One instruction's stores, for some waves."""

    name: str
    base: int
    addresses: np.ndarray
    """Of each active lane, in the host's memory, as the tensor's `base` is."""
    values: np.ndarray
    """By [active lane, byte]."""
    lanes: np.ndarray
    """How many are active in each wave."""
    workgroups: np.ndarray
    """Each wave's (x, y, z)."""
    waves: np.ndarray
    """Each wave's number within its workgroup."""
    instruction: Instruction

    def cells(self, unit: int) -> np.ndarray:
        return (self.addresses[:, None] // unit + np.arange(self.values.shape[1] // unit)).ravel()

    def rows(self, unit: int) -> np.ndarray:
        """Gives the row in `waves` of each of the `cells`."""
        return np.arange(len(self.waves)).repeat(self.lanes * (self.values.shape[1] // unit))

    def only(self, entry: int, unit: int) -> _Store:
        """Cuts it down to one of its `cells`."""
        row = self.rows(unit)[[entry]]
        return replace(
            self,
            addresses=self.cells(unit)[[entry]] * unit,
            values=self.values.reshape(-1, unit)[[entry]],
            lanes=np.ones(1, int),
            workgroups=self.workgroups[row],
            waves=self.waves[row],
        )


def may_take_turns(kernel: Kernel) -> bool:
    """Whether it has an atomic or volatile load, or an atomic that returns a value."""
    return any(
        not each.modifiers.keys().isdisjoint({"glc", "sc0"})
        if "_atomic" in each.mnemonic
        else "_load" in each.mnemonic and is_coherent(each)
        for each in kernel.instructions
    )


class OverwriteCheck:
    """Logs a launch's stores, and compares the last value that each workgroup leaves in a place."""

    def __init__(self, kernel: Kernel, grid: tuple[int, int, int], memory: GlobalMemory) -> None:
        self._kernel, self._alias_sets = kernel, memory.alias_sets()
        self._steps = np.cumprod([1, *grid[:2]])
        self._logs: defaultdict[int, list[_Store]] = defaultdict(list)
        self._lanes = 0
        self._suspects = False
        """Whether two workgroups disagreed before they had ended."""

    def record(self, c: Waves, span: Span, values: np.ndarray) -> None:
        if is_coherent(c.instruction):
            return
        groups, waves = np.divmod(c.waves, c.batch.launch.waves_per_group)
        store = _Store(
            span.name,
            span.bytes.address,
            span.offsets.ravel() + span.bytes.address,
            values.copy().reshape(-1, values.shape[-1]),
            np.full(c.size, span.offsets.shape[1])
            if span.lanes is None
            else span.lanes.sum(axis=1),
            c.batch.workgroups[groups],
            waves,
            c.instruction,
        )
        self._logs[self._alias_sets[span.bytes]].append(store)
        self._lanes += max(span.offsets.size, WAVE)
        if self._lanes > _LOGGED_LANES:
            self._examine()

    def end_batch(self, is_last: bool) -> None:
        if is_last or self._suspects:
            self._examine()
        if not self._suspects:
            return
        rival, store = next(iter(self._logs.values()))
        alias = "" if rival.name == store.name else f" through {rival.name}"
        detail = (
            f"it writes byte {store.addresses[0] - store.base} of {store.name} in global memory, "
            f"and workgroup {tuple(rival.workgroups[0].tolist())} {OVERWRITES}"
            f"{alias} at {rival.instruction}. Workgroups run in any order, so check the "
            "offset, or use an atomic"
        )
        (x, y, z), wave = store.workgroups[0].tolist(), int(store.waves[0])
        finding = Finding(Fault.RACE, store.name, (x, y, z), wave, store.instruction, detail)
        raise SanitizerError(self._kernel.name, [finding])

    def _examine(self) -> None:
        """Empties each log, but for two stores that disagree. Later ones may yet mend that."""
        found = {aliases: self._disagreeing(log) for aliases, log in self._logs.items()}
        self._logs = defaultdict(list, {aliases: pair for aliases, pair in found.items() if pair})
        self._lanes, self._suspects = 0, bool(self._logs)

    def _disagreeing(self, log: list[_Store]) -> list[_Store]:
        bits = WIDEST_ACCESS
        for store in log:
            bits |= int(np.bitwise_or.reduce(store.addresses)) | store.values.shape[1]
        cell = np.concatenate([store.cells(bits & -bits) for store in log])
        cell.sort()
        if not (cell[1:] == cell[:-1]).any():  # Most launches write each place once.
            return []

        unit = min(bits & -bits, WIDEST_VALUE)
        cell = np.concatenate([store.cells(unit) for store in log])
        value = np.concatenate([store.values.view(f"u{unit}").ravel() for store in log])
        group = np.concatenate([(s.workgroups @ self._steps)[s.rows(unit)] for s in log])
        order = np.lexsort((group, cell))
        last = order[np.append((np.diff(cell[order]) != 0) | (np.diff(group[order]) != 0), True)]
        differ = (np.diff(cell[last]) == 0) & (np.diff(value[last]) != 0)
        if not differ.any():
            return []
        starts = np.cumsum([0, *(store.values.size // unit for store in log)])
        entries = last[differ.argmax() :][:2]
        places = starts.searchsorted(entries, side="right") - 1
        return [log[at].only(n - starts[at], unit) for at, n in zip(places, entries, strict=True)]
