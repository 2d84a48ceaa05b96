"""Advises on how work is shared among workgroups, where no one GEMM's tile decides it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.program.kernel import source_of
from tilelang_mfma.runtime.tuning.tiles import BLOCK, SPLITS
from tilelang_mfma.sim import timing
from tilelang_mfma.tools.advice.case import TILE, Advice, Case, listed, named, where
from tilelang_mfma.tools.views import counted

# Choices, not fits. testing/tools/test_advice.py follows the advice and sees the estimate fall.
_FEWEST_ITERATIONS = 4
"""To leave in each part of a loop that is split."""
_MOST_PARTS = max(SPLITS)
_UNEQUAL, _STEADY = 1.5, 0.9
"""The least ratio of the longest workgroup to the shortest, and correlation with an index."""
_LEFT_UNEVEN = 1.05
"""The last compute unit's time over the mean one's, once the longest workgroups start first."""
_ORDINALS = ("first", "second", "third")
_LEAST_LATENCIES = 3
"""Latencies of global memory that even the smallest workgroup takes."""


def _sparse(case: Case) -> str:
    count, units = counted(case.workgroups, "workgroup"), case.arch.compute_units
    return f"The kernel{where(case.outline.source)} has {count} for {units} compute units"


def idling(
    case: Case, topic: str, text: str, source: str, guess: float = inf, names: Sequence[str] = ()
) -> Advice:
    """Makes advice on compute units that idle."""
    costs = case.part("idle compute units")
    text = f"Idle compute units take {case.share(costs)}. {text}"
    return Advice(topic, text, costs, source, names, [TILE] * (topic != "order"), guess=guess)


def padding(
    case: Case, useful: float, text: str, source: str, guess: float, names: Sequence[str]
) -> Advice:
    """Makes advice on a kernel in which only the share `useful` of the work counts."""
    costs = (1 - useful) * (case.microseconds - case.part("launch") - case.part("memory"))
    return Advice("padding", text, costs, source, names, [TILE], guess=guess)


def any_grid(case: Case) -> Advice:
    """Advises on idle compute units, where no other rule does."""
    slots = case.time.estimate.workgroups_per_cu * case.arch.compute_units
    if case.workgroups < case.arch.compute_units:
        cure = "launch more, each with less of the work"
    else:
        cure = f"make them smaller or more even, or their number a multiple of {slots}"
    return idling(case, "grid", f"{_sparse(case)}: {cure}.", case.outline.source)


def _parts(case: Case, most: int) -> int:
    """Counts the parts, a power of two, into which idle compute units let a workgroup be cut."""
    room = min(case.arch.compute_units // case.workgroups, most, _MOST_PARTS)
    return 1 << max(room.bit_length() - 1, 0)


def rows(case: Case) -> Iterator[Advice]:
    """Advises on the rows of a chain of GEMMs, such as attention. A wave wants 16 or more."""
    gemms = case.gemms
    if len(gemms) < 2 or len({gemm["m"] for gemm, _ in gemms}) > 1:
        return
    if any(case.outline.is_chunked(written.call) for _, written in gemms):
        return
    reaches = [r for _, written in gemms if (r := case.outline.reach(written.call, 0))]
    if not reaches or any(reach.by_loop or not reach.by_grid for reach in reaches):
        return
    now, least = gemms[0][0]["m"], BLOCK * ceil_div(case.kernel["threads"], WAVE)
    names = [written.call.c.buffer.name for _, written in gemms]
    source, busy = case.outline.source, case.estimate["mfma_busy"] * case.in_loop

    def resized(cause: str, new: int) -> str:
        return (
            f"{cause}: give each workgroup {new} rows in place of {now}, in {named(names)} and "
            "every buffer that shares them."
        )

    if (parts := _parts(case, now // least)) > 1:
        text = resized(_sparse(case), now // parts)
        yield idling(case, "grid", text, source, case.saving(busy * (1 - 1 / parts)), names)
    rounds = case.workgroups // case.arch.compute_units
    size = min(case.value(reach.size) or least for reach in reaches)
    if least % now == 0 and 1 < least // now <= rounds and size >= least:
        cause = (
            f"The waves of the kernel{where(source)} have too few rows to share, and repeat work"
        )
        guess = case.saving((1 - now / least) / 2)
        yield padding(case, now / least, resized(cause, least), source, guess, names)


def blocks(case: Case) -> Iterator[Advice]:
    """Advises smaller blocks for a kernel with no MFMA and no loop of its own to split."""
    parts = _parts(case, _MOST_PARTS)
    if parts > 1 and not case.kernel["resources"]["mfma"] and _longest_loop(case) is None:
        least = _LEAST_LATENCIES * case.chip.memory_latency
        share = (1 - least / case.estimate["workgroup_cycles"]) * (1 - 1 / parts)
        text = (
            f"{_sparse(case)}: if its elements do not depend on each other, launch {parts} times "
            f"as many, each with 1/{parts} of the block."
        )
        yield idling(case, "grid", text, case.outline.source, case.saving(share))


def ordering(case: Case) -> Iterator[Advice]:
    """Advises starting the longest workgroups first, where they differ as under a causal mask."""
    places, work = case.time.census.places, case.time.census.work
    if work.max() < _UNEQUAL * work.min():
        return
    axes = [axis for axis, size in enumerate(case.kernel["grid"]) if size > 1]
    trends = {axis: float(np.corrcoef(places[:, axis], work)[0, 1]) for axis in axes}
    axis = max(axes, key=lambda axis: abs(trends[axis]))
    rising = trends[axis] > 0
    steps = ["make that its last axis"] * (axis != axes[-1])
    steps += ["count that index down, as `extent - 1 - index`"] * rising
    if abs(trends[axis]) < _STEADY or not steps:
        return
    lone = replace(case.time.run, grid=(1, 1, 1))
    alone = timing.estimate(lone, latencies=case.time.latencies).workgroup_cycles
    longest = float(alone * work.max() / work[case.time.census.typical])
    cycles = max(case.time.work.mean_cycles * _LEFT_UNEVEN, longest)
    source = case.outline.source
    text = (
        f"The workgroups of the kernel{where(source)} get {'longer' if rising else 'shorter'} "
        f"along its {_ORDINALS[axis]} axis, so long ones start late: {listed(steps)}."
    )
    yield idling(case, "order", text, source, case.saving(0, cycles=cycles))


def splitting(case: Case) -> Iterator[Advice]:
    if (loop := _longest_loop(case)) is None:
        return
    iterations = case.value(loop.extent) or case.counts["trips"]
    if (parts := _parts(case, iterations // _FEWEST_ITERATIONS)) == 1:
        return
    # Each part stores a result, and clearing or combining those takes another launch.
    stored = case.time.work.stored_bytes * parts
    saves = case.saving(case.in_loop * (1 - 1 / parts), stored_bytes=stored)
    saves -= case.time.parts["launch"] * case.kernel["launches"]
    source, units = source_of(loop), case.arch.compute_units
    text = (
        f"The loop over {loop.loop_var.name}{where(source)} has {iterations} iterations, in "
        f"{counted(case.workgroups, 'workgroup')} for {units} compute units: share them among "
        f"{parts} times as many workgroups, if no iteration needs an earlier one's result. Add "
        "partial sums into zeroed float32 with T.atomic_add, or combine them in a second kernel. "
        "Their last bits may change."
    )
    yield idling(case, "split", text, source, saves)


def _longest_loop(case: Case) -> tirx.For | None:
    """Finds the user's longest loop that reads a tensor, if the machine code has a main loop."""
    reading = [
        loop
        for loop in case.outline.loops
        if any(ir.is_global(load.buffer) for load in ir.nodes(loop.body, tirx.BufferLoad))
    ]
    iterations = case.counts["trips"]
    longest = max(reading, key=lambda loop: case.value(loop.extent) or iterations, default=None)
    return longest if iterations > 1 else None
