"""Estimates the time of one call of a compiled kernel, over all of its launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang_mfma
from tilelang_mfma.runtime import devices, executable_of
from tilelang_mfma.runtime.call_time import TimedLaunch, time_call
from tilelang_mfma.sim.timing import Work


@contextmanager
def operators_for(chip: str) -> Iterator[None]:
    """Makes operators pick their kernels for this chip, whatever GPU the machine has."""
    tilelang_mfma.enable(chip)
    with devices.assuming(()):
        yield


@dataclass(frozen=True)
class CallTime:
    timed: Sequence[TimedLaunch]
    """Each may stand for several launches."""

    @property
    def microseconds(self) -> float:
        return sum(each.launches * each.time.microseconds for each in self.timed)

    @property
    def launches(self) -> int:
        return round(sum(each.launches for each in self.timed))

    @property
    def work(self) -> tuple[Work, ...]:
        """One for each launch."""
        return tuple(each.time.work for each in self.timed for _ in range(round(each.launches)))


def call_time(kernel: Any, arguments: Sequence[Any]) -> CallTime:
    """Estimates a call, and changes no argument. A fault in any workgroup that runs is raised."""
    timed = list(time_call(partial(executable_of(kernel).sandboxed_launches, arguments)))
    for each in timed:
        if each.error:
            raise each.error
    return CallTime(timed)
