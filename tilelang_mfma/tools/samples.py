"""Runs a few workgroups of a call's launches, to time them and to check one of each kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilelang_mfma import sim
from tilelang_mfma.runtime import Launch
from tilelang_mfma.sim import timing

WorkgroupIndex = tuple[int, ...]
"""A workgroup's place in the grid."""
Faults = dict[str, str | None]
"""The user's line, by each one's text."""

_MOST_TIMED = 8
"""Launches of one kernel. If more than this many differ, the rest are interpolated."""


@dataclass(frozen=True)
class TimedLaunch:
    launches: float
    """How many it stands for."""
    time: timing.LaunchTime
    probes: Mapping[WorkgroupIndex, int]
    """The instructions of each workgroup that ran, the traced one first."""


@dataclass(frozen=True)
class TracedWorkgroup:
    """One workgroup that ran to its end."""

    run: sim.Run
    """It is the traced one of this run."""
    estimate: timing.Estimate
    conflicts: Mapping[int, int]


@dataclass
class KernelSample:
    """What the simulator showed of one kernel. All but `times` is of its first launch."""

    workgroup: WorkgroupIndex
    times: list[TimedLaunch] = field(default_factory=list)
    faults: Faults = field(default_factory=dict)
    traced: TracedWorkgroup | None = None


def sample_launches(
    checked: Sequence[Launch], timed: Sequence[Launch], workgroup: Sequence[int] | None
) -> dict[str, KernelSample]:
    """Samples a call, given its launches twice. They run in order: each may read the last's."""
    samples: dict[str, KernelSample] = {}
    chosen = None if workgroup is None else (*workgroup, 0, 0)[:3]
    for index, count in sorted(_representatives(timed).items()):
        launch = timed[index]
        places, time, faults = _time(launch)
        if launch.symbol not in samples:
            sample = samples[launch.symbol] = KernelSample(chosen or places[0])
            known = time if sample.workgroup == places[0] and not faults else None
            _check(sample, checked[index], known)
        sample = samples[launch.symbol]
        sample.faults = sample.faults or faults
        if time:
            sample.times.append(
                TimedLaunch(count, time, dict(zip(places, time.run.work, strict=False)))
            )
    return samples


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


def _time(launch: Launch) -> tuple[list[WorkgroupIndex], timing.LaunchTime | None, Faults]:
    """Returns the workgroups that ran (the traced one first), the time, and any faults."""
    places: list[WorkgroupIndex] = []

    def sample(workgroups: Sequence[WorkgroupIndex], **options: Any) -> sim.Run:
        places[:] = workgroups
        return launch.sample(workgroups, **options)

    def sample_first(workgroups: Sequence[WorkgroupIndex], **options: Any) -> sim.Run:
        return launch.sample(places[:1] * len(workgroups), **options)

    try:
        return places, timing.time_launch(sample, launch.grid), {}
    except sim.SimulationError as error:
        faults = _described(error)
    try:  # The first may be sound, and then it has to stand for the rest.
        return places[:1], timing.time_launch(sample_first, launch.grid), faults
    except sim.SimulationError:
        return places[:1], None, faults


def _check(sample: KernelSample, launch: Launch, known: timing.LaunchTime | None) -> None:
    """Runs the sample's workgroup under the sanitizer. `known` has its trace already."""
    for sanitize in (True, False):
        try:
            run = launch.sample([sample.workgroup], sanitize=sanitize, trace=known is None)
        except sim.SimulationError as error:
            sample.faults |= _described(error)
            if not isinstance(error, sim.SanitizerError):
                return
        else:
            traced = (known.run, known.estimate) if known else (run, timing.estimate(run))
            sample.traced = TracedWorkgroup(*traced, run.conflicts)
            return


def _described(error: sim.SimulationError) -> Faults:
    if isinstance(error, sim.SanitizerError):
        return {str(finding): finding.source or None for finding in error.findings}
    return {str(error): None}
