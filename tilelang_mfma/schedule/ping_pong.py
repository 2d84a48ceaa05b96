"""Ping-pong: two waves on a SIMD take turns at clusters of memory instructions and of computing.

One wave then has the matrix core and the vector unit to itself, and issues nothing else. Its reads
are all made in the cluster before, so fewer clusters take more registers.

Clusters are numbered on across iterations. A tile's prefetch starts in the cluster after its last
read, and has arrived by the end of the cluster before its first. Either is two barriers away, which
holds although half of the waves are one barrier behind.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from tilelang_mfma.arch import MEMORY_LATENCY
from tilelang_mfma.schedule.dependences import Dependences
from tilelang_mfma.schedule.overlap import Timeline
from tilelang_mfma.schedule.steps import Cell, Do, Event, Step, Unit

Placed = tuple[int, Do, int]
"""A cluster, and what it does to which step."""


@dataclass(frozen=True)
class Clusters:
    ends: Sequence[float]
    """As shares of the MFMAs."""
    hurried: int
    """All tiles but the one with most reads are read in so many clusters, to be free sooner."""
    is_starved: bool
    """Memory cannot keep up, so that loads queue."""


def ping_pong(
    steps: Sequence[Step], graph: Dependences, timeline: Timeline, shape: Clusters
) -> list[Event]:
    """Orders the steady state. The list is empty if some tile would be read in every cluster."""
    count = len(shape.ends)
    mfmas = [
        i for i, event in enumerate(timeline.events) if steps[event.number].unit is Unit.MATRIX
    ]
    cuts = [0, *(mfmas[int(len(mfmas) * end)] for end in shape.ends[:-1]), len(timeline.events)]
    computing = [timeline.events[start:end] for start, end in pairwise(cuts)]
    at = {e.number: i - e.lead * count for i, events in enumerate(computing) for e in events}
    first = {tile: min((at[i] for i in users), default=0) for tile, users in graph.tiles.items()}

    windows = _windows(steps, graph, at, first, shape)
    if not all(windows.values()):
        return []
    placed = list(_reads(windows, graph, timeline))
    # What reads a tile while computing is done with it only by the next cluster's barrier.
    uses = [*((at[i] + 1, i) for i in at), *((cluster, read) for cluster, _, read in placed)]
    last = {
        tile: max([start, *(cluster for cluster, i in uses if tile in steps[i].reads)])
        for tile, start in first.items()
    }
    if any(last[tile] - first[tile] > count - 2 for tile in first):
        return []
    # Each cluster of the other wave's takes as long again.
    flight = ceil(MEMORY_LATENCY * count / (2 * timeline.length) - 0.25) + shape.is_starved
    placed += _prefetches(steps, first, last, count, flight)

    events: list[Event] = []
    for number, cluster in enumerate(computing):
        own = [Event(do, i, -(when // count)) for when, do, i in placed if when % count == number]
        events += [*(event for event in own if event.is_step), Event(Do.PRIORITY, 1)]
        events += [*(event for event in own if not event.is_step), Event(Do.BARRIER)]
        events += [*cluster, Event(Do.HANDOVER), Event(Do.PRIORITY, 0)]
    return branching_later(steps, events)


def branching_later(steps: Sequence[Step], events: Sequence[Event]) -> list[Event]:
    """Rotates the first reads to the end, so that the loop's branch is taken while they arrive.

    Reads of under a word stay, as LLVM would have to widen them beyond the branch.
    """
    start = next(i for i, e in enumerate(events) if not e.is_step or steps[e.number].computes)
    early = [
        e for e in events[:start] if not any(0 < c.registers < 1 for c in steps[e.number].writes)
    ]
    kept = [event for event in events[:start] if event not in early]
    return [*kept, *events[start:], *(event._replace(lead=event.lead + 1) for event in early)]


def _windows(
    steps: Sequence[Step],
    graph: Dependences,
    at: Mapping[int, int],
    first: Mapping[Cell, int],
    shape: Clusters,
) -> dict[int, range]:
    """Finds the clusters in which each read can be."""
    count, windows = len(shape.ends), {}
    reads = Counter(tile for read in graph.users for tile in steps[read].reads)
    for read, users in graph.users.items():
        (tile,), uses = steps[read].reads, [at[user] for user in users]
        start = first.get(tile, min(uses))
        length = count - 1 if tile == reads.most_common(1)[0][0] else shape.hurried
        windows[read] = range(max(start, max(uses) - count + 1), min(start + length, min(uses) + 1))
    return windows


def _reads(
    windows: Mapping[int, range], graph: Dependences, timeline: Timeline
) -> Iterator[Placed]:
    """Puts each read in the last cluster that it can be in, unless an earlier one has too few."""
    order = {event.number: (-event.lead, place) for place, event in enumerate(timeline.events)}
    unread = sorted(windows, key=lambda read: (min(order[i] for i in graph.users[read]), read))
    cluster = min((window.start for window in windows.values()), default=0)
    while unread:
        possible = [read for read in unread if cluster in windows[read]]
        due = [read for read in possible if cluster == windows[read][-1]]
        share = len(possible) // max((windows[read].stop - cluster for read in possible), default=1)
        taken = {*due, *[read for read in possible if read not in due][: max(share - len(due), 0)]}
        yield from ((cluster, Do.STEP, read) for read in possible if read in taken)
        unread, cluster = [read for read in unread if read not in taken], cluster + 1


def _prefetches(
    steps: Sequence[Step],
    first: Mapping[Cell, int],
    last: Mapping[Cell, int],
    count: int,
    flight: int,
) -> Iterator[Placed]:
    """Spreads the prefetches evenly, since a compute unit can have only so many loads in flight."""
    share = sum(step.cycles for step in steps if step.unit is Unit.MEMORY) / count
    issued = [0.0] * count
    for tile in sorted(first, key=last.__getitem__):
        prefetches = [number for number, step in enumerate(steps) if tile in step.writes]
        final = steps[prefetches[-1]]
        cluster = last[tile] + 1 - max(final.buffers, 1) * count
        end = min(first[tile] - 1 - flight * final.is_direct, cluster + count - 1)
        for number in prefetches:
            while cluster < end and issued[cluster % count] + steps[number].cycles / 2 > share:
                cluster += 1
            yield cluster, Do.STEP, number
            issued[cluster % count] += steps[number].cycles
        if final.is_direct:
            yield first[tile] - 1, Do.WAIT_VMCNT, prefetches[-1]
