"""Finds out from a few workgroups how much work each one of a grid has."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from statistics import fmean

import numpy as np

from tilelang_mfma.sim.results import Run, Traffic

Sample = Callable[..., Run]
"""`sample(workgroups, trace=, sanitize=)` runs those workgroups of a launch."""

_FEW, _MANY = 7, 31
"""How many workgroups are probed: first, and if their work follows no line.

Both are prime, and large enough for three axes to step through them in unlike orders.
"""
_TOLERANCE = 0.05
"""Work within this share counts as equal. It was not fitted."""
_LAST_ROUNDS = 16
"""Rounds of dispatch that are simulated. Before them, the compute units are taken to have had
equal shares. It bounds the model's own time, and was not fitted."""


@dataclass(frozen=True)
class Survey:
    run: Run
    """The probes, of which a typical one is traced."""
    shares: np.ndarray
    """Each workgroup's instructions over the traced one's, in the order of dispatch."""
    probed: float
    """The sum of the probes' shares."""

    @cached_property
    def total(self) -> float:
        return float(self.shares.sum())

    @property
    def scale(self) -> float:
        """The whole grid's work over the probes'."""
        return self.total / self.probed

    def memory_bytes(self, traffic: Traffic) -> float:
        """Scales a tensor's traffic to the grid. The caches serve loads beyond its size.

        The probes favour a grid's edges, which may be ragged, so the traced one sets a floor.
        """
        moved = max(self.scale * traffic.moved, min(traffic.size, self.total * traffic.traced))
        return moved if traffic.stores else min(traffic.size, moved)

    def fullest(self, units: int) -> float:
        """The share of the unit that ends last, if each workgroup goes to the first one free."""
        early = max(0, len(self.shares) // units - _LAST_ROUNDS) * units
        loads = [float(self.shares[:early].sum()) / units] * units
        for share in self.shares[early:].tolist():
            heapq.heapreplace(loads, loads[0] + share)
        return max(loads)


def survey(sample: Sample, grid: Sequence[int]) -> Survey:
    grid = (*grid, 1, 1)[:3]
    for count in (_FEW, _MANY):
        places = _spread(grid, count)
        run = sample(places, trace=True, sanitize=False)
        if len(places) == prod(grid) or _follows_a_line(np.array(places), np.array(run.work)):
            break
    if min(run.work) >= (1 - _TOLERANCE) * max(run.work):
        return Survey(run, np.ones(prod(grid)), len(places))
    work = _everywhere(grid, np.array(places), np.array(run.work))
    if run.work[0] < fmean(run.work) / 2:
        heaviest = places[run.work.index(max(run.work))]
        run = sample(list(dict.fromkeys([heaviest, *places])), trace=True, sanitize=False)
    return Survey(run, work / run.work[0], run.instructions / run.work[0])


def _spread(grid: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """Places that step evenly along each axis, in another order on each. The middle is first."""
    if prod(grid) <= count:
        return sorted(np.ndindex(*grid), key=lambda place: place != _at(grid, [0.5] * 3))
    middle, strides = count // 2, (1, int(count**0.5), int(count**0.5) ** 2 - 1)
    steps = [[(middle + i * stride) % count for stride in strides] for i in range(count)]
    return list(dict.fromkeys(_at(grid, np.divide(step, count - 1).tolist()) for step in steps))


def _at(grid: Sequence[int], fractions: Sequence[float]) -> tuple[int, ...]:
    return tuple(ceil((n - 1) * part - 0.5) for n, part in zip(grid, fractions, strict=True))


def _follows_a_line(places: np.ndarray, work: np.ndarray) -> bool:
    """Whether the work is equal, or rises evenly along one axis as causal attention's does."""
    for along in places.T:
        terms = np.stack([along, np.ones(len(along))], axis=1)
        line = terms @ np.linalg.lstsq(terms, work, rcond=None)[0]
        if np.abs(line - work).max() <= _TOLERANCE * work.max():
            return True
    return False


def _everywhere(grid: Sequence[int], places: np.ndarray, work: np.ndarray) -> np.ndarray:
    """The work, interpolated along the axis on which it is smoothest."""

    def roughness(axis: int) -> float:
        return np.abs(np.diff(work[np.lexsort((-work, places[:, axis]))])).sum()

    axis = min((axis for axis in range(3) if grid[axis] > 1), key=roughness, default=0)
    probed, which = np.unique(places[:, axis], return_inverse=True)
    means = np.bincount(which, work) / np.bincount(which)
    line = np.interp(np.arange(grid[axis]), probed, means)
    everywhere = np.broadcast_to(line.reshape(-1, *[1] * axis), grid[::-1]).copy()
    if len(places) == prod(grid):
        everywhere[tuple(places.T[::-1])] = work
    return everywhere.ravel()
