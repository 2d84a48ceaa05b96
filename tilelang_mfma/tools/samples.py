"""Runs a few workgroups of a call's launches, to time them and to check one of each kernel."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tilelang_mfma import sim
from tilelang_mfma.runtime import Executable, Launch
from tilelang_mfma.runtime.call_time import prepared, time_call
from tilelang_mfma.runtime.expressions import variables
from tilelang_mfma.runtime.signature import Signature
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.sanitizer.overwrites import OVERWRITES
from tilelang_mfma.sim.timing.queues import Latencies

WorkgroupIndex = tuple[int, ...]
"""A workgroup's place in the grid."""
Faults = dict[str, str | None]
"""The user's line, by each one's text."""

_PROBES = 7
_USUAL_SIZE, _LEAST_SIZE = 4096, 16
_MOST_ELEMENTS = 1 << 28

Timed = tuple[float, timing.LaunchTime]
"""A launch's time, after how many launches it stands for."""


@dataclass(frozen=True)
class TracedWorkgroup:
    """One workgroup that ran to its end."""

    run: sim.Run
    """It is the traced one of this run."""
    estimate: timing.Estimate
    conflicts: Mapping[int, int]
    latencies: Latencies


@dataclass
class KernelSample:
    """What the simulator showed of a kernel. All but `times` and `cost` is of its first launch."""

    workgroup: WorkgroupIndex
    times: list[Timed] = field(default_factory=list)
    cost: int = 0
    """The instructions that the simulator ran for those."""
    faults: Faults = field(default_factory=dict)
    traced: TracedWorkgroup | None = None


def usual_sizes(signature: Signature, given: Collection[str]) -> dict[str, int]:
    """Picks a value for each dynamic size and integer scalar not given, with no huge tensor."""
    sizes = {p.var: _USUAL_SIZE for p in signature.inputs if p.shape is None and "int" in p.dtype}
    for shape in (p.shape for p in signature.parameters if p.shape):
        dynamic = [var for size in shape for var in variables(size)]
        fixed = prod(int(size) for size in shape if not list(variables(size)))
        size = _USUAL_SIZE
        while size > _LEAST_SIZE and fixed * size ** len(dynamic) > _MOST_ELEMENTS:
            size //= 2
        sizes.update({var: min(size, sizes.get(var, size)) for var in dynamic})
    named = ((signature.names_of(var), size) for var, size in sizes.items())
    return {names[0]: size for names, size in named if set(names).isdisjoint(given)}


def first_workgroups(executable: Executable) -> dict[str, sim.Run]:
    """Traces each kernel's first workgroup on zeros, if it runs to its end."""
    signature, runs = executable.signature, {}
    with suppress(ValueError):  # The usual sizes may not suit it.
        inputs = signature.made_up_inputs(usual_sizes(signature, ()), "meta")
        firsts = {each.symbol: each for each in reversed(executable.sandboxed_launches(inputs))}
        for symbol, launch in firsts.items():
            with suppress(sim.SimulationError):
                runs[symbol] = launch.sample(sanitize=False)
    return runs


def sample_launches(
    executable: Executable, inputs: Sequence[Any], made_up: bool, workgroup: Sequence[int] | None
) -> dict[str, KernelSample]:
    """Samples a call. Its launches run in order, as each may read what an earlier one wrote."""
    samples: dict[str, KernelSample] = {}
    sandboxed, written = partial(executable.sandboxed_launches, inputs), set[str]()
    # Workgroups that overwrite each other's zeros with zeros would not show.
    noisy = sandboxed(noise=True) if made_up else None
    chosen = None if workgroup is None else (*workgroup, 0, 0)[:3]
    # The checked runs get a sandbox of their own, so that they start as a call would.
    checked: Sequence[Launch] = sandboxed()
    whole = frozenset[int]()
    for timed in time_call(sandboxed):
        symbol, time = timed.launch.symbol, timed.time
        if symbol not in samples:
            if timed.after != whole:
                checked, whole = prepared(sandboxed, timed.after), timed.after
            samples[symbol] = KernelSample(chosen or (time.workgroup if time else (0, 0, 0)))
            _check(samples[symbol], checked[timed.index], time)
        sample = samples[symbol]
        sample.faults = sample.faults or _described(timed.error)
        if not sample.faults:
            sample.faults = _probe(timed.launch, noisy[timed.index] if noisy else None, written)
        written |= time.written if time else set()
        sample.cost += timed.cost
        sample.times += [(timed.launches, time)] if time else []
    return samples


def _check(sample: KernelSample, launch: Launch, time: timing.LaunchTime | None) -> None:
    """Runs the sample's workgroup under the sanitizer, and traces it unless `time` has done so."""
    known = time if time and time.workgroup == sample.workgroup else None
    latencies = time.latencies if time else {}
    for sanitize in (True, False):
        try:
            run = launch.sample([sample.workgroup], sanitize=sanitize, trace=known is None)
        except sim.SimulationError as error:
            sample.faults |= _described(error)
            if not isinstance(error, sim.SanitizerError):
                return
        else:
            estimate = known.estimate if known else timing.estimate(run, latencies=latencies)
            sample.traced = TracedWorkgroup(
                known.run if known else run, estimate, run.conflicts, latencies
            )
            return


def _probe(launch: Launch, noisy: Launch | None, unfinished: Collection[str]) -> Faults:
    """Runs some workgroups from end to end of the grid, for the faults that only an edge has.

    The first one's neighbours run too, to show overwrites, unless made-up or `unfinished` tensors
    decide where they write.
    """
    if (count := prod(launch.grid)) == 1:
        return {}
    neighbours = (n for n in np.cumprod([1, *launch.grid[:2]]).tolist() if n < count)
    places = sorted({*np.linspace(0, count - 1, _PROBES).astype(int).tolist(), *neighbours})

    def faults(launch: Launch, overwrites: bool) -> Faults:
        try:
            launch.sample(places, trace=False, sanitize=False, overwrites=overwrites)
        except sim.SimulationError as error:
            return _described(error)
        return {}

    try:
        steering = launch.sample(places, only=sim.Criterion.ADDRESSES).traffic.steering
    except sim.SimulationError:
        return faults(launch, overwrites=False)
    if noisy is None or steering:
        return faults(launch, overwrites=noisy is None and steering.isdisjoint(unfinished))
    found = faults(noisy, overwrites=True)
    is_sure = all(OVERWRITES in fault for fault in found)  # Noise may also fail an assertion.
    return found if is_sure else faults(launch, overwrites=False)


def _described(error: sim.SimulationError | None) -> Faults:
    if isinstance(error, sim.SanitizerError):
        return {str(finding): finding.source or None for finding in error.findings}
    return {str(error): None} if error else {}
