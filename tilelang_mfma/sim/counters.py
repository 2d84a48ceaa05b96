"""The queues behind `s_waitcnt`. An access takes effect at the wait that retires it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilelang_mfma.sim.batch import Waves
from tilelang_mfma.sim.program import Instruction

Rows = slice | np.ndarray
"""Some of a cohort's waves: `ALL`, or a flag for each."""

ALL = slice(None)
MAX_VMCNT, MAX_LGKMCNT = 63, 15
UNORDERED = 1 << 62
"""The depth for scalar loads: a stall does not say which of them has returned."""


@dataclass(slots=True, eq=False)
class PendingAccess:
    """An access that a cohort issued and that some of its waves have yet to wait for."""

    cohort: Waves
    instruction: Instruction
    tickets: np.ndarray
    """Its place in each wave's order of issue."""
    registers: int
    """The registers that it will write, as a bit set."""
    retire: Callable[[Rows], None]
    left: np.ndarray | None = None
    """The rows still waiting, once some have retired without the others."""

    def rows_in(self, c: Waves) -> np.ndarray:
        rows = c.members[self.cohort.waves]
        return rows if self.left is None else rows & self.left


class WaitCounter:
    """Accesses that retire in the order of issue, for every wave of a batch.

    A wave with `depth` accesses in flight stalls until the oldest retires. Compilers rely on that,
    and leave out the wait.
    """

    def __init__(self, name: str, waves: int, depth: int) -> None:
        self._depth = depth
        self.name = name
        self.queue: list[PendingAccess] = []
        self.registers = 0
        self._issued = np.zeros(waves, np.int64)
        self._full_at = self._issued + depth

    def issue(
        self, c: Waves, registers: int = 0, retire: Callable[[Rows], None] | None = None
    ) -> None:
        tickets = self._issued[c.sel] + 1
        self._issued[c.sel] = tickets
        if retire:
            self.queue.append(PendingAccess(c, c.instruction, tickets, registers, retire))
            self.registers |= registers
            c.batch.watched |= registers
        if (tickets > self._full_at[c.sel]).any():
            self.wait(c, self._depth)

    def wait(self, c: Waves, allowed: int) -> None:
        """Retires all but the `allowed` newest accesses of each of the cohort's waves."""
        due = self._issued - allowed
        self._full_at[c.sel] = np.maximum(self._full_at, due + self._depth)[c.sel]
        first_due = due.item(c.waves[0])
        kept = []
        for entry in self.queue:
            if entry.cohort is c and entry.left is None:
                if entry.tickets.item(0) > first_due:
                    kept.append(entry)
                else:
                    entry.retire(ALL)
                continue
            rows = entry.rows_in(c) & (entry.tickets <= due[entry.cohort.waves])
            if rows.any():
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
