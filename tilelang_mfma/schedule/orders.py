"""Orders everything in a loop's steady state, by the first of these kinds that suits it and fits.

- Ping-pong, for eight waves: clusters of memory instructions and of computing take turns, with a
  barrier after each. Half of the waves run a cluster behind, so one on each SIMD is computing.
- Alternating, for two workgroups on a compute unit: one issues MFMAs while the other does all else.
  They have no barrier in common, so wave priorities keep them in step.
- Interleaved, for any loop: memory instructions and vector work are spread among the MFMAs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilelang_mfma.arch import ISSUE_CYCLES, LDS_LATENCY, MEMORY_LATENCY, SIMDS_PER_CU, WAVE
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.schedule.dependences import Dependences, dependences
from tilelang_mfma.schedule.interleaving import Interleaver, Spacing
from tilelang_mfma.schedule.overlap import in_phases, overlap
from tilelang_mfma.schedule.ping_pong import Clusters, branching_later, ping_pong
from tilelang_mfma.schedule.steps import (
    Do,
    Event,
    Simd,
    Step,
    Unit,
    cycles_in,
    has_vector_work,
    peak_registers,
)

KINDS = PING_PONG, ALTERNATING, INTERLEAVED = "ping-pong", "alternating", "interleaved"

_HALVES, _QUARTERS = (0.5, 1.0), (0.25, 0.5, 0.75, 1.0)
"""Where clusters end. Halves are for vector work: `gfx950/attention-8-waves-usual` is estimated 2%
slower with quarters."""
_SHORTEST_CLUSTER = 2 * LDS_LATENCY
"""Cycles of MFMA that hide a cluster of memory instructions. Halved, `gfx950/256x128-scaled` is
estimated 1% slower; doubled, `gfx950/gemm-f16-nt-256-4096` 2%."""
_MOST_VECTOR_WORK = 1.05
"""An iteration's cycles over its MFMAs', for ping-pong with prefetch through registers. At 1,
`gfx942/256x128-scaled` is estimated 1% slower; at 2.1, `gfx942/attention-8-waves-usual` 2%."""
_SPACINGS = ((1, 0.4), (0.5, 0.4), (0.5, 0.25), (0.5, 0))
"""From the quickest to the leanest: a read's share of the latency, and `gap`.
`gfx950/256x128-unscaled` is estimated 10% slower with only the last."""
_ALTERNATING_GAP, _ALTERNATING_REACH = 0.2, 0.5
"""Of its `Spacing`. `gfx942/attention-128` is estimated 1% slower with twice the gap, and 30% with
half the reach. With no gap, `gfx950/mla-decode` is estimated 1% slower."""
_SLOTS_PER_READ = 1.5
"""A read takes an issue slot, and about every other one has a wait that does too.
`gfx950/256x128-scaled` is estimated 1% slower with half, and 4% with double."""

Options = Iterable[list[Event]] | str
"""One kind's orders from the quickest to the leanest, or why it has none."""


class Order(NamedTuple):
    kind: str | None
    """None if the kind that was asked for cannot be had."""
    events: Sequence[Event]
    passed_over: dict[str, str]
    """The reason against each other kind that was tried."""


def best_order(steps: Sequence[Step], simd: Simd, asked: str | None = None) -> Order:
    """Finds the first order that fits the registers, or else the leanest.

    A kind that is `asked` for is taken wherever it is possible, even if it is expected to be slow.
    """
    graph, tried, passed_over = dependences(steps), [], dict[str, str]()
    makers = dict(zip(KINDS, (_ping_pongs, _alternations, _interleavings), strict=True))
    for kind in [asked] if asked else KINDS:
        options = makers[kind](steps, graph, simd, bool(asked))
        for events in () if isinstance(options, str) else options:
            tried.append((peak_registers(steps, events), kind, events))
            if tried[-1][0] <= simd.registers:
                return Order(kind, events, passed_over)
        passed_over[kind] = options if isinstance(options, str) else "it needs too many registers"
    if not tried:
        return Order(None, (), passed_over)
    _, kind, events = min(tried, key=lambda entry: entry[0])
    return Order(kind, events, {other: why for other, why in passed_over.items() if other != kind})


def _is_multi_buffered(steps: Sequence[Step]) -> bool:
    return all(step.buffers for step in steps if step.unit is Unit.MEMORY)


def _ping_pongs(steps: Sequence[Step], graph: Dependences, simd: Simd, asked: bool) -> Options:
    if simd.waves != 2 * SIMDS_PER_CU:
        return f"it needs two waves on each SIMD, which is threads={2 * SIMDS_PER_CU * WAVE}"
    if any(step.shares for step in steps):
        return "the waves write to memory within an iteration, so they cannot run apart"
    matrix = cycles_in(Unit.MATRIX, steps)
    # Without this, `gfx950/gemm-mxfp4-nt-256-4096` is estimated 1% slower.
    is_starved = cycles_in(Unit.MEMORY, steps) > 2 * matrix
    # A spare buffer can be filled at leisure, so the reads need less hurry.
    relaxed = not is_starved and _is_multi_buffered(steps)
    shapes = [Clusters(_QUARTERS, hurried, is_starved) for hurried in (1, 2, 3)[relaxed:]]
    halves = Clusters(_HALVES, 1, is_starved)
    if cycles_in(Unit.VECTOR, steps):
        shapes = [halves, *(Clusters(_QUARTERS, hurried, is_starved) for hurried in (2, 3))]
    long_enough = [shape for shape in shapes if matrix >= len(shape.ends) * _SHORTEST_CLUSTER]
    if not (long_enough or asked):
        return "an iteration has too few MFMAs to hide a cluster of memory instructions"
    timeline = overlap(steps, graph, simd, simd.pace.mfma_hold)
    if timeline.length > _MOST_VECTOR_WORK * matrix and not (_is_multi_buffered(steps) or asked):
        return "an iteration has more vector work than its MFMAs hide"
    found = [ping_pong(steps, graph, timeline, shape) for shape in long_enough or [halves, *shapes]]
    return [*filter(None, found)] or "a tile is read in every cluster, so it is never free to fill"


def _alternations(steps: Sequence[Step], graph: Dependences, simd: Simd, asked: bool) -> Options:
    if simd.waves > SIMDS_PER_CU:
        return f"it needs at most one wave on each SIMD, which is threads={SIMDS_PER_CU * WAVE}"
    if not simd.has_neighbour:
        return "it needs two workgroups on a compute unit"
    if not (simd.pace.packs_beside_mfma or asked) and any(step.always_packed for step in steps):
        return "each packed instruction would wait for one of the other workgroup's MFMAs"
    if has_vector_work(steps):
        timeline = in_phases(steps, graph, simd.pace)
        gap, reach = 0 if _is_multi_buffered(steps) else _ALTERNATING_GAP, _ALTERNATING_REACH
        spacings = (Spacing(share * LDS_LATENCY, MEMORY_LATENCY, gap, reach) for share in (1, 0.5))
        return (Interleaver(steps, graph, timeline, spacing).events() for spacing in spacings)
    is_long = simd.waves == SIMDS_PER_CU and cycles_in(Unit.MATRIX, steps) >= 2 * _SHORTEST_CLUSTER
    if not (is_long or asked):
        return "an iteration has too few MFMAs to hide the other workgroup's memory instructions"
    return [_in_one_cluster(steps, graph, simd)]


def _in_one_cluster(steps: Sequence[Step], graph: Dependences, simd: Simd) -> list[Event]:
    """Puts all MFMAs and reads ahead of all prefetches. Only the first reads precede the MFMAs."""
    timeline = overlap(steps, graph, simd, simd.pace.mfma_hold)
    latency = ceil_div(LDS_LATENCY * len(timeline.events), int(timeline.length))
    dues: dict[int, int] = {}
    for rank, event in enumerate(timeline.events):
        dues |= {read: rank for read in graph.operands[event.number] if read not in dues}
    first = sum(due <= latency for due in dues.values())
    timed = [(rank + 0.5, event) for rank, event in enumerate(timeline.events)]
    for rank, (read, due) in enumerate(dues.items()):
        timed.append((min(2 * (rank - first), due - latency), Event(Do.STEP, read)))
    timed.append((0.75, Event(Do.PRIORITY, 1)))
    events = [event for _, event in sorted(timed, key=lambda entry: entry[0])]
    loads = {i: step for i, step in enumerate(steps) if step.unit is Unit.MEMORY}
    events += [Event(Do.PRIORITY, 0), Event(Do.BARRIER)]
    events += [Event(Do.STEP, number, max(step.buffers, 1)) for number, step in loads.items()]
    events += [Event(Do.WAIT_VMCNT, number, 1) for number, step in loads.items() if step.is_direct]
    events.append(Event(Do.BARRIER))
    # Writing LDS from registers can make the other cluster the longer one. With several buffers,
    # reads on both sides of the branch would take two sets of addresses.
    return events if any(s.buffers for s in loads.values()) else branching_later(steps, events)


def _interleavings(steps: Sequence[Step], graph: Dependences, simd: Simd, _: bool) -> Options:
    slots = _SLOTS_PER_READ * sum(not step.computes for step in steps)
    others = slots / sum(step.unit is Unit.MATRIX for step in steps)
    timeline = overlap(steps, graph, simd, max(simd.pace.mfma_hold, ISSUE_CYCLES * (1 + others)))
    flight = MEMORY_LATENCY / (ceil_div(simd.waves, SIMDS_PER_CU) * (1 + simd.has_neighbour))
    spacings = (Spacing(s * LDS_LATENCY, flight, gap) for s, gap in _SPACINGS)
    return (Interleaver(steps, graph, timeline, spacing).events() for spacing in spacings)
