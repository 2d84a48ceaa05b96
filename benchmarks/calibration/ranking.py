"""How often the model ranks first the fp4 tile that AITER's tuner measured fastest.

Simulating every tile for every shape would take a day. So the tiles are first put in order by a
rough time, from one round of workgroups, and each shape's real calls are simulated in that order
until no other can be the fastest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import inf, prod, sqrt

import numpy as np

from benchmarks import aiter
from benchmarks.aiter.calls import Buffer
from benchmarks.calibration.choice import is_fitted
from benchmarks.calibration.runs import Job, Outcome, outcomes_of
from benchmarks.calibration.tables import Row
from tilelang_mfma.arch import GFX950
from tilelang_mfma.sim.timing import Work, price

_DEPTHS = 2048, 4096
_NEAR = 1.03
_MARGIN = 1.05
"""A rough time is taken to be at most this much over the estimate. It lacks the misses of the
shape's own order of workgroups, so it is mostly under."""
_FEWEST_ROWS = 16
_UNITS = GFX950.compute_units

Times = dict[str, float]
"""Microseconds, by the kernel's name."""


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _one_round(name: str, m: int) -> list[Job]:
    """Makes a problem with a workgroup for each compute unit, and about `m` rows if it can."""
    rows, columns = aiter.fp4_tile(name)
    down = min(_power_of_two(-(-m // rows)), int(sqrt(_UNITS)))
    sizes = down * min(rows, max(_power_of_two(m), _FEWEST_ROWS)), _UNITS // down * columns
    return [Job(aiter.fp4_gemm(name, *sizes, k), _UNITS) for k in _DEPTHS]


def _scaled(name: str, row: Row, outcomes: Mapping[Job, Outcome]) -> Work:
    m, n, k = (int(row.problem[size]) for size in "MNK")
    jobs, call = _one_round(name, m), aiter.fp4_gemm(name, m, n, k)
    workgroups, (short, long) = prod(call.grid), (outcomes[job].work for job in jobs)

    def at_depth(field: str) -> float:
        a, b = getattr(short, field), getattr(long, field)
        return a + (b - a) * (k - _DEPTHS[0]) / (_DEPTHS[1] - _DEPTHS[0])

    inputs = sum(f.size for f in call.fields if isinstance(f, Buffer) and f.name != "D")
    additive = [
        "flops",
        "matrix_cycles",
        "wide_cycles",
        "mean_cycles",
        "requested_bytes",
        "missed_bytes",
    ]
    return Work(
        GFX950.name,
        _UNITS,
        **{field: at_depth(field) * workgroups / prod(jobs[0].call.grid) for field in additive},
        cycles=at_depth("cycles") * -(-workgroups // _UNITS),
        loaded_bytes=inputs,
        stored_bytes=2 * m * n,
        instructions=long.instructions,
    )


def _job(name: str, row: Row) -> Job:
    return Job(aiter.fp4_gemm(name, *(int(row.problem[size]) for size in "MNK")), _UNITS)


def _estimates(rough: Mapping[Row, Times], processes: int) -> dict[Row, Times]:
    """Estimates each row's tiles, roughly fastest first, while another could be the fastest."""
    found: dict[Row, Times] = {row: {} for row in rough}
    while True:
        jobs = {}
        for row, times in found.items():
            bound = _MARGIN * min(times.values(), default=inf)
            left = {n: time for n, time in rough[row].items() if n not in times and time <= bound}
            if left:
                name = min(left, key=left.__getitem__)
                jobs[row, name] = _job(name, row)
        if not jobs:
            return found
        outcomes = outcomes_of(jobs.values(), processes)
        for (row, name), job in jobs.items():
            found[row][name] = price(outcomes[job].work)


def table(rows: Sequence[Row], processes: int) -> Iterator[str]:
    rows = [r for r in rows if r.calls and r.kind == "fp4 assembly" and not r.problem["splitK"]]
    names = [name for name in aiter.fp4_kernels() if aiter.fp4.describe(name).preshuffled]
    heights = {int(row.problem["M"]) for row in rows}
    jobs = (job for name in names for m in heights for job in _one_round(name, m))
    outcomes = outcomes_of(jobs, processes)
    rough = {row: {name: price(_scaled(name, row, outcomes)) for name in names} for row in rows}
    firsts: dict[str, list[list[bool]]] = {}
    for row, times in _estimates(rough, processes).items():
        winner, least = times.get(str(row.problem["kernelName"]), inf), min(times.values())
        for group in ("all", "fitted" if is_fitted(row) else "held back"):
            firsts.setdefault(group, []).append([winner == least, winner <= _NEAR * least])
    yield f"| Shapes | Count | Winner first of {len(names)} tiles | Within {_NEAR - 1:.0%} of it |"
    yield "|---|--:|--:|--:|"
    for group, hits in sorted(firsts.items()):
        first, near = np.mean(hits, axis=0)
        yield f"| {group} | {len(hits)} | {first:.1%} | {near:.1%} |"
