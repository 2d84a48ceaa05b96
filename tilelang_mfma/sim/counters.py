"""The queues behind `s_waitcnt`. An access takes effect at the wait that retires it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilelang_mfma.sim.program import Instruction

if TYPE_CHECKING:
    from tilelang_mfma.sim.machine import Cohort

Rows = slice | np.ndarray
"""Some of a cohort's waves: `ALL`, or a flag for each."""

ALL = slice(None)
_DEPTH = 64
"""No counter holds this many, so a wave that issues more has stalled for the oldest."""


@dataclass(slots=True, eq=False)
class Pending:
    """An access that a cohort issued and that some of its waves have yet to wait for."""

    cohort: Cohort
    instruction: Instruction
    tickets: np.ndarray
    """Its place in each wave's order of issue."""
    registers: int
    """The registers that it will write, as a bit set."""
    retire: Callable[[Rows], None] | None
    left: np.ndarray | None = None
    """The rows still waiting, once some have retired without the others."""

    def rows_in(self, c: Cohort) -> np.ndarray:
        rows = c.members[self.cohort.waves]
        return rows if self.left is None else rows & self.left


class Counter:
    """Accesses that retire in the order of issue, for every wave of a batch."""

    def __init__(self, name: str, waves: int) -> None:
        self.name = name
        self.queue: list[Pending] = []
        self.registers = 0
        self._issued = np.zeros(waves, np.int64)

    def issue(
        self, c: Cohort, registers: int = 0, retire: Callable[[Rows], None] | None = None
    ) -> None:
        tickets = self._issued[c.sel] + 1
        self._issued[c.sel] = tickets
        self.queue.append(Pending(c, c.instruction, tickets, registers, retire))
        self.registers |= registers
        c.machine.watched |= registers
        if len(self.queue) % (2 * _DEPTH) == 0:
            self.wait(c, _DEPTH)

    def wait(self, c: Cohort, allowed: int) -> None:
        """Retires all but the `allowed` newest accesses of each of the cohort's waves."""
        if not self.queue:
            return
        due = self._issued - allowed
        first_due = int(due[c.waves[0]])
        kept = []
        for entry in self.queue:
            if entry.cohort is c and entry.left is None:
                if entry.tickets.item(0) > first_due:
                    kept.append(entry)
                elif entry.retire:
                    entry.retire(ALL)
                continue
            rows = entry.rows_in(c) & (entry.tickets <= due[entry.cohort.waves])
            if rows.any():
                if entry.retire:
                    entry.retire(rows)
                left = ~rows if entry.left is None else entry.left & ~rows
                if not left.any():
                    continue
                entry.left = left
            kept.append(entry)
        self.queue = kept
        self.registers = 0
        for entry in kept:
            self.registers |= entry.registers
