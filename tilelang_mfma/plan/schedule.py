"""The order of one trip of a loop that only loads tiles and multiplies them.

Every schedule has the same three parts. The tile is read out of LDS; a barrier (RELEASE) says that
all waves are done with it, so the refills may overwrite it; another (PUBLISH) says that the next
tile is there. Schedules differ in where the MFMAs go, and all keep some of them for the stretch
between the two barriers, when nothing can be read.

- Interleaved: memory instructions are spread among the MFMAs. The first reads of the next tile
  are issued at the end of this trip, so no trip starts by waiting.
- Ping-pong: bursts of memory instructions and of MFMAs alternate, with a barrier (TURN) after
  each. Half of the waves run one burst behind, so each SIMD always has one wave multiplying.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tilelang_mfma.layout.distribution import ceil_div

_LDS_LATENCY = 128
"""Cycles from issuing a read to using it, with the queue busy."""
_REFILL = 64
"""Cycles that a wave should leave between one refill and the next."""


class Do(Enum):
    MULTIPLY = auto()
    READ = auto()
    READ_NEXT = auto()
    """A read of the next trip's tile."""
    REFILL = auto()
    RELEASE = auto()
    PUBLISH = auto()
    TURN = auto()


Event = tuple[Do, int]


@dataclass(frozen=True)
class ReadSpan:
    """The products from `due` to `last` need this read's `registers`."""

    due: int
    last: int
    registers: float


@dataclass(frozen=True)
class Trip:
    products: int
    cycles: int
    """Of the matrix core, for each product, counting the other waves of the SIMD."""
    reads: Sequence[ReadSpan]
    refills: int
    spare_registers: int
    """For operands that have been read and not yet used."""


def interleaved(trip: Trip) -> list[Event]:
    """Keep back as many products as the refills can use and the registers allow."""
    latency = ceil_div(_LDS_LATENCY, trip.cycles)
    head = 2 * latency
    useful = ceil_div(trip.refills * _REFILL * 2, trip.cycles) + latency + head
    events: list[Event] = []
    for eighths in (4, 3, 2, 1):
        tail = min(useful, trip.products * eighths // 8)
        events = _interleave(trip, tail, min(head, tail // 2), latency)
        if peak_registers(trip, events) <= trip.spare_registers:
            break
    return events


def _interleave(trip: Trip, tail: int, head: int, latency: int) -> list[Event]:
    """RELEASE comes `tail` products before the end of the trip, and PUBLISH `head` before it."""
    total = trip.products
    release, publish = total - tail, total - head
    timed: list[tuple[float, Event]] = [(i + 0.9, (Do.MULTIPLY, i)) for i in range(total)]
    reading = max(release - latency, 0) + head
    for i, read in enumerate(trip.reads):
        time = max(min(i * reading // len(trip.reads) - head, read.due - latency), -head)
        timed.append(
            (time + 0.1, (Do.READ, i)) if time >= 0 else (total + time + 0.5, (Do.READ_NEXT, i))
        )
    window = max(publish - release - latency // 2, 0)
    for i in range(trip.refills):
        timed.append((release + i * window // trip.refills + 0.3, (Do.REFILL, i)))
    timed += [(release + 0.2, (Do.RELEASE, 0)), (publish + 0.4, (Do.PUBLISH, 0))]
    return [event for _, event in sorted(timed, key=lambda entry: entry[0])]


def ping_pong(trip: Trip, bursts: int = 4) -> list[Event]:
    """Each burst of reads serves the products that follow it, and the last burst refills."""
    ends = [trip.products * (i + 1) // bursts for i in range(bursts)]
    events: list[Event] = []
    read = 0
    for burst, end in enumerate(ends):
        if burst < bursts - 1:
            share = ceil_div(len(trip.reads) * (burst + 1), bursts - 1)
            until = max(share, sum(span.due < end for span in trip.reads))
            events += [(Do.READ, i) for i in range(read, until)]
            events.append((Do.RELEASE if burst == bursts - 2 else Do.TURN, 0))
            read = max(read, until)
        else:
            events += [*((Do.REFILL, i) for i in range(trip.refills)), (Do.PUBLISH, 0)]
        events += [(Do.MULTIPLY, i) for i in range(ends[burst - 1] if burst else 0, end)]
        events.append((Do.TURN, 0))
    return events


def peak_registers(trip: Trip, events: Sequence[Event]) -> float:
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


def choose(trip: Trip, waves: int) -> tuple[str, list[Event]]:
    import os

    if waves == 8 and os.environ.get("PP"):
        return "ping-pong", ping_pong(trip, int(os.environ["PP"]))
    return "interleaved", interleaved(trip)
