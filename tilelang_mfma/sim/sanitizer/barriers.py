"""Divergent barriers.

The hardware counts waves, not threads or places: waves may meet at different `s_barrier`s, as in
ping-pong, and a wave that has ended is not waited for. So missing a barrier is a fault only for
threads that go on using LDS: masked lanes that come back, and a wave that races with others and
then ends while they wait for it.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.batch import Batch, Waves
from tilelang_mfma.sim.errors import Fault, Finding
from tilelang_mfma.sim.lds import Lds, LdsAccess
from tilelang_mfma.sim.memory import first_lane
from tilelang_mfma.sim.program import Instruction
from tilelang_mfma.sim.sanitizer.races import LdsRaceCheck


class BarrierCheck:
    def __init__(self, batch: Batch, lds: Lds, races: LdsRaceCheck) -> None:
        self._lds, self._races = lds, races
        self._batch = batch
        self._missed: dict[Instruction, np.ndarray] = {}
        """The lanes that were masked off at each barrier."""
        self._latest: dict[bytes, LdsAccess] = {}
        """The newest LDS access of each cohort, since the last barrier."""

    def arrive(self, c: Waves) -> None:
        if c.mask is not None:
            nobody = np.zeros((self._batch.size, WAVE), bool)
            self._missed.setdefault(c.instruction, nobody)[c.sel] |= ~c.mask

    def note_access(self, c: Waves, access: LdsAccess) -> None:
        self._latest[c.key] = access
        for barrier, missed in self._missed.items():
            if (late := missed[c.sel] & c.active).any():
                row, lane = first_lane(late)
                finding = self._finding(access, row, barrier, f"lane {lane} is masked off here")
                raise self._batch.error(finding)

    def release(self, waiting: Iterable[Waves], ended: np.ndarray) -> None:
        latest, self._latest = self._latest, {}
        if not ended.any() or not self._races.examine():
            return
        per_group = self._batch.launch.waves_per_group
        for c in waiting:
            in_group = np.repeat(c.members.reshape(-1, per_group).any(axis=1), per_group)
            for access in latest.values():
                absent = (ended & in_group)[access.pattern.waves]
                if access.pattern.active is not None:
                    absent &= access.pattern.active.any(axis=1)
                if absent.any():
                    barrier = self._batch.kernel.instructions[c.pc - 1]
                    why = "the wave ends while others wait here"
                    raise self._batch.error(
                        self._finding(access, int(absent.argmax()), barrier, why)
                    )

    def _finding(self, access: LdsAccess, row: int, barrier: Instruction, why: str) -> Finding:
        buffer, _ = self._lds.describe(access.pattern.low + access.offset)
        detail = f"{why}, yet it {access.kind.value} LDS at {access.instruction}"
        wave = access.pattern.waves[row]
        return self._batch.finding(Fault.DIVERGENT_BARRIER, buffer, wave, barrier, detail)
