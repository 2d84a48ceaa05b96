"""Estimates each launch of a call, where one may read what an earlier one wrote."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilelang_mfma import sim
from tilelang_mfma.sim import timing

from .executable import Launch

_MOST_TIMED = 8
"""Launches of one kernel. If more than this many differ, the rest are interpolated."""
_MOST_PREPARATION = 20_000_000
"""Instructions of earlier launches that may run whole, for a later one's sake: about 10 s."""

Sandboxed = Callable[[], Sequence[Launch]]
"""Lists a call's launches, each time on tensors that are as the call would find them."""


@dataclass(frozen=True)
class TimedLaunch:
    index: int
    launch: Launch
    launches: float
    """How many it stands for."""
    time: timing.LaunchTime | None
    error: sim.SimulationError | None
    """A workgroup's fault. The first may be sound, and then it stands for all in `time`."""
    after: frozenset[int]
    """The earlier launches that had to run whole."""
    cost: int
    """The instructions that the simulator ran to time it."""


def time_call(sandboxed: Sandboxed) -> Iterator[TimedLaunch]:
    """Times a call's launches in order, or some of them if a kernel has many."""
    launches, whole = sandboxed(), frozenset[int]()
    accesses: dict[str, timing.LaunchTime] = {}
    for index, count in sorted(_representatives(launches).items()):
        time, fault, cost = _time(launches[index])
        while time:
            writers = _writers(launches[:index], accesses, time.census.steering)
            if writers <= whole:
                break
            try:
                launches, whole = prepared(sandboxed, whole | writers), whole | writers
            except sim.SimulationError as error:
                is_large = isinstance(error, sim.LaunchTooLarge)
                cause = "is too large to simulate" if is_large else "does not run to its end"
                time = replace(time, doubt=f"it depends on an earlier launch, which {cause}")
                break
            time, fault, cost = _time(launches[index])
        if time:
            accesses[launches[index].symbol] = time
        yield TimedLaunch(index, launches[index], count, time, fault, whole, cost)


def prepared(sandboxed: Sandboxed, whole: Collection[int]) -> Sequence[Launch]:
    """Lists the launches, once those with these indices have run whole."""
    launches, left = sandboxed(), _MOST_PREPARATION
    for index in sorted(whole):
        left -= launches[index].sample(None, trace=False, sanitize=False, work_limit=left).cost
        if left < 0:
            raise sim.LaunchTooLarge(f"{launches[index].symbol} is too large to simulate")
    return launches


def _time(launch: Launch) -> tuple[timing.LaunchTime | None, sim.SimulationError | None, int]:
    costs = []

    def sample_each(workgroups: Sequence[int], **options: Any) -> sim.Run:
        costs.append((run := launch.sample(workgroups, **options)).cost)
        return run

    def sample_first(workgroups: Sequence[int], **options: Any) -> sim.Run:
        return sample_each([0] * len(workgroups), **options)

    fault = None
    for sample in (sample_each, sample_first):
        try:
            return timing.time_launch(sample, launch.grid), fault, sum(costs)
        except sim.SimulationError as error:
            fault = fault or error
    return None, fault, sum(costs)


def _writers(
    earlier: Sequence[Launch], accesses: Mapping[str, timing.LaunchTime], tensors: Collection[str]
) -> frozenset[int]:
    """Finds the launches whose results reach these tensors, directly or through others.

    Only some workgroups were seen, so any tensor that those did not read may be one that it writes.
    """
    found, wanted = set[int](), set(tensors)
    for index, launch in reversed(list(enumerate(earlier))):
        if (time := accesses.get(launch.symbol)) is None:
            continue
        given = {arg.name for arg in launch.args if isinstance(arg, sim.Tensor)}
        if (time.written | given - time.read) & wanted:
            found.add(index)
            wanted |= time.read
    return frozenset(found)


def _representatives(launches: Sequence[Launch]) -> dict[int, float]:
    """Picks the launches to time, by index, and counts how many each stands for."""
    kernels: dict[str, dict[Any, list[int]]] = {}
    for index, launch in enumerate(launches):
        scalars = tuple(arg for arg in launch.args if isinstance(arg, np.generic))
        kernels.setdefault(launch.symbol, {}).setdefault((launch.grid, scalars), []).append(index)
    chosen = {}
    for kinds in (list(kinds.values()) for kinds in kernels.values()):
        picks = np.linspace(0, len(kinds) - 1, min(len(kinds), _MOST_TIMED)).round().astype(int)
        for pick in picks:
            shares = np.interp(range(len(kinds)), picks, picks == pick)
            chosen[kinds[pick][0]] = float(shares @ [len(alike) for alike in kinds])
    return chosen
