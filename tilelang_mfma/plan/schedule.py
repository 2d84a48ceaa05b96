"""The order of one trip of a loop that only loads tiles and multiplies them.

A tile is read out of LDS; a barrier (RELEASE) says that all waves are done with it, so that its
refills may overwrite it; and at the end of the trip another (PUBLISH) says that the next tiles are
there. The tile with the fewest reads is read first and released early. That spreads the refills
over the trip, which matters because a compute unit can have only so many loads in flight.

- Interleaved: memory instructions are spread among the MFMAs. The first reads of the next tiles
  are issued at the end of this trip, so no trip starts by waiting.
- Ping-pong: bursts of memory instructions and of MFMAs alternate, with a barrier after each. Half
  of the waves run one burst behind, so each SIMD always has one wave multiplying.
- Alternating: the same, between the waves of two workgroups that share a compute unit. They have no
  barrier in common, so the one that is multiplying takes priority, and the two fall into step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tilelang_mfma.arch import SIMDS_PER_CU
from tilelang_mfma.intrinsics.nest import LDS_LATENCY
from tilelang_mfma.layout.distribution import ceil_div

_BURSTS = (0.3, 0.5, 0.7, 1.0)
"""Where a ping-pong's bursts of MFMAs end. The first and the last have most reads to hide."""
_SHORTEST_BURST = 256
"""Cycles of MFMA that it takes to hide a burst of memory instructions."""


class Do(Enum):
    MULTIPLY = auto()
    READ = auto()
    READ_NEXT = auto()
    """A read of the next trip's tile."""
    REFILL = auto()
    RELEASE = auto()
    PUBLISH = auto()
    TURN = auto()
    """A barrier that only keeps the two halves of a ping-pong in step."""
    PRIORITY = auto()


Event = tuple[Do, int]


@dataclass(frozen=True)
class ReadSpan:
    """The products from `due` to `last` need this read's `registers`."""

    tile: Hashable
    due: int
    last: int
    registers: float


@dataclass(frozen=True)
class Trip:
    waves: int
    products: int
    cycles: int
    """Of the matrix core, for one product."""
    reads: Sequence[ReadSpan]
    refills: Sequence[Hashable]
    """The tile of each."""
    spare_registers: int
    """For operands that have been read and not yet used."""
    has_neighbour: bool = False
    """Whether a second workgroup will share the compute unit."""

    def early_tiles(self) -> set[Hashable]:
        """All but the one with the most reads."""
        counts = Counter(read.tile for read in self.reads)
        return set(self.refills) - {tile for tile, _ in counts.most_common(1)}


PING_PONG = "ping-pong"


@dataclass(frozen=True)
class Schedule:
    name: str
    events: Sequence[Event]


def schedule(trip: Trip) -> Schedule:
    """The best of the schedules that the registers allow, or else the one that needs fewest."""
    options, early = [], trip.early_tiles()
    cycles = trip.products * trip.cycles
    if trip.waves == 2 * SIMDS_PER_CU and cycles >= len(_BURSTS) * _SHORTEST_BURST:
        options += [Schedule(PING_PONG, _ping_pong(trip, tiles)) for tiles in (early, set())]
    if trip.waves == SIMDS_PER_CU and trip.has_neighbour and cycles >= 2 * _SHORTEST_BURST:
        options.append(Schedule("alternating", _alternating(trip)))
    for tiles, share in ((early, 0.6), (set(), 0.5), (set(), 0.75), (set(), 1.0)):
        options.append(Schedule("interleaved", _interleaved(trip, tiles, share)))
    return min(options, key=lambda s: max(_peak_registers(trip, s.events), trip.spare_registers))


def _interleaved(trip: Trip, early: set[Hashable], share: float) -> list[Event]:
    """All reads are over after `share` of the products. Times count products."""
    total = trip.products
    latency = ceil_div(LDS_LATENCY, trip.cycles * ceil_div(trip.waves, SIMDS_PER_CU))
    late = int(total * share)
    head = min(2 * latency, (total - late) // 2)
    publish = total - head

    def urgency(i: int) -> int:
        read = trip.reads[i]
        return min(read.due, 2 * latency) if read.tile in early else read.due

    order = sorted(range(len(trip.reads)), key=urgency)
    reading = max(late - latency, 0) + head
    times = {
        i: max(min(rank * reading // len(order) - head, urgency(i) - latency), -head)
        for rank, i in enumerate(order)
    }
    last_early = max((times[i] for i in order if trip.reads[i].tile in early), default=-head)
    soon = min(max(last_early + latency, 0), late) if early else late
    for i, time in times.items():
        if last_early < time < soon:  # The barrier would wait for this read.
            times[i] = soon if trip.reads[i].due >= soon + latency else last_early

    timed: list[tuple[float, Event]] = [(i + 0.9, (Do.MULTIPLY, i)) for i in range(total)]
    for i, time in times.items():
        if time < 0:
            timed.append((total + time + 0.5, (Do.READ_NEXT, i)))
        else:
            timed.append((time + (0.35 if last_early < time == soon < late else 0.1), (Do.READ, i)))
    end = max(publish - latency // 2, late)
    for start, stop, is_early in ((soon, late, True), (late, end, False)):
        refills = [i for i, tile in enumerate(trip.refills) if (tile in early) == is_early]
        timed += [(start + 0.2, (Do.RELEASE, 0))] * bool(refills)
        for rank, i in enumerate(refills):
            timed.append((start + rank * (stop - start) // len(refills) + 0.3, (Do.REFILL, i)))
    return _in_time([*timed, (publish + 0.4, (Do.PUBLISH, 0))])


def _ping_pong(trip: Trip, early: set[Hashable]) -> list[Event]:
    """Each burst of reads serves the products after it. The last burst only refills."""
    bursts, ends = len(_BURSTS), [round(trip.products * share) for share in _BURSTS]
    unread = list(range(len(trip.reads)))
    events: list[Event] = []
    for burst, end in enumerate(ends):
        last = burst == bursts - 1
        share = len(unread) // max(bursts - 1 - burst, 1)
        needed = [i for i in unread if trip.reads[i].due < end or trip.reads[i].tile in early]
        reads = sorted(
            [*needed, *[i for i in unread if i not in needed][: max(share - len(needed), 0)]]
        )
        unread = [i for i in unread if i not in reads]
        events += [(Do.READ, i) for i in reads]
        for i, tile in enumerate(trip.refills):
            if burst == (1 if tile in early else bursts - 1):
                events.append((Do.REFILL, i))
        events += [(Do.PRIORITY, 1), (Do.PUBLISH if last else Do.RELEASE, 0)]
        events += [(Do.MULTIPLY, i) for i in range(ends[burst - 1] if burst else 0, end)]
        events += [(Do.TURN, 0), (Do.PRIORITY, 0)]
    return events


def _alternating(trip: Trip) -> list[Event]:
    """Only the first reads come before the products, which keeps the wait between bursts short."""
    latency = ceil_div(LDS_LATENCY, trip.cycles)
    first = sum(read.due <= latency for read in trip.reads)
    timed: list[tuple[float, Event]] = [(i + 0.5, (Do.MULTIPLY, i)) for i in range(trip.products)]
    for i, read in enumerate(trip.reads):
        timed.append((min(2 * (i - first), read.due - latency), (Do.READ, i)))
    timed.append((0.75, (Do.PRIORITY, 1)))
    refills = [(Do.REFILL, i) for i in range(len(trip.refills))]
    return [*_in_time(timed), (Do.PRIORITY, 0), (Do.RELEASE, 0), *refills, (Do.PUBLISH, 0)]


def _in_time(timed: Sequence[tuple[float, Event]]) -> list[Event]:
    return [event for _, event in sorted(timed, key=lambda entry: entry[0])]


def _peak_registers(trip: Trip, events: Sequence[Event]) -> float:
    freed = [0.0] * trip.products
    for read in trip.reads:
        freed[read.last] += read.registers
    live = peak = sum(trip.reads[i].registers for do, i in events if do is Do.READ_NEXT)
    for do, i in events:
        if do in (Do.READ, Do.READ_NEXT):
            live += trip.reads[i].registers
        elif do is Do.MULTIPLY:
            live -= freed[i]
        peak = max(peak, live)
    return peak
