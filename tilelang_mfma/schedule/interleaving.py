"""Spreads LDS reads, barriers and prefetches among the computing steps of the steady state.

A tile is published by a barrier, read, released by another barrier, and filled again. Tiles that
are read at different times use each other's barriers. Where none comes soon enough, the reads are
moved up to make room for the prefetch, which costs registers.

Times are in ticks, and the steady state repeats with a period. An iteration starts at 0, so what is
done for it earlier has a negative time. Whatever must be ordered is at least a tick apart.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from tilelang_mfma.schedule.dependences import Dependences
from tilelang_mfma.schedule.overlap import Timeline
from tilelang_mfma.schedule.steps import Cell, Do, Event, Step, Unit

_TICKS, _APART = 1 << 12, 16
"""Ticks in a cycle, and the fewest between computing steps. They only keep times distinct."""

TimedEvent = tuple[int, Event]


@dataclass(frozen=True)
class Spacing:
    latency: float
    """Cycles by which a read goes ahead of its use."""
    flight: float
    """And by which a load should go ahead of the wait for it."""
    gap: float
    """The share of a period for which no wave reads a tile."""
    reach: float = 0.25
    """The share of a period by which a tile may be published early, to save a barrier. At 0,
    `gfx950/256x128-unscaled` is estimated 2% slower; doubled, `gfx950/256x128-scaled` 5%."""


@dataclass
class _ReadTime:
    time: int
    earliest: int
    """After the last use of what it overwrites, and after what it reads is written."""


@dataclass
class _TileTimes:
    prefetches: list[int] = field(default_factory=list)
    reads: list[_ReadTime] = field(default_factory=list)
    uses: list[int] = field(default_factory=list)
    """When computing steps read it themselves."""
    published: int = 0

    @property
    def times(self) -> list[int]:
        return [*self.uses, *(read.time for read in self.reads)]

    @property
    def held_until(self) -> int:
        """Gives the time of its last use, however soon its reads are made."""
        return max([*self.uses, *(read.earliest for read in self.reads)])


class Interleaver:
    """Makes one order from a timeline, with one spacing."""

    def __init__(
        self, steps: Sequence[Step], graph: Dependences, timeline: Timeline, spacing: Spacing
    ) -> None:
        self._steps, self._graph, self._timeline, self._spacing = steps, graph, timeline, spacing
        self._period = period = int(timeline.length * _TICKS) + _APART * (len(timeline.events) + 1)
        self._at = {
            event.number: int(time * _TICKS) + _APART * place - event.lead * period
            for place, (event, time) in enumerate(zip(timeline.events, timeline.times, strict=True))
        }
        units = [
            steps[event.number].unit for event in timeline.events if steps[event.number].cycles
        ]
        times = [self._at[event.number] for event in timeline.events if steps[event.number].cycles]
        after = zip(times, units, [*units[1:], units[0]], strict=True)
        mfmas = [(time % period, then) for time, unit, then in after if unit is Unit.MATRIX]
        idle = [time for time, then in mfmas if then is Unit.MATRIX]
        self._mfmas = idle if 2 * len(idle) > len(mfmas) else [time for time, _ in mfmas]
        """The times of those after which the wave has time to spare."""
        self._latency = min(int(spacing.latency * _TICKS), period // 3)
        self._barriers: list[int] = []
        self._reads = self._just_in_time()
        self._tiles = self._find_tiles()
        self._taken: set[int] = set()
        """The MFMAs that a prefetch follows."""

    def events(self) -> list[Event]:
        tiles, gap, timed = self._tiles, self._spacing.gap, list[TimedEvent]()
        if (
            not self._timeline.multiplying
        ):  # In phases, to share a barrier is not worth the registers.
            self._separate_exchanges()
        # Start with the tile that is read after the longest pause: later tiles reuse its barrier.
        for tile in sorted(tiles, key=self._pause_before, reverse=True):
            self._publish(tile)
        for tile in sorted(tiles, key=lambda tile: tile.published - max(tile.times)):
            timed += self._prefetches(tile, self._release(tile, gap), tile.published)
        return self._in_order(timed)

    def _in_order(self, prefetches: Sequence[TimedEvent]) -> list[Event]:
        timed = [(self._at[event.number], event) for event in self._timeline.events]
        timed += [(read.time, Event(Do.STEP, number)) for number, read in self._reads.items()]
        timed = [
            (t, event._replace(lead=-(t // self._period))) for t, event in (*timed, *prefetches)
        ]
        timed += [*((time, Event(Do.BARRIER)) for time in self._barriers), *self._priorities()]
        return [event for _, event in sorted(timed, key=lambda entry: entry[0] % self._period)]

    def _priorities(self) -> Iterator[TimedEvent]:
        """Ranks MFMAs over vector work, and the second half of a phase over the first."""
        timeline, period = self._timeline, self._period
        times = [self._at[event.number] for event in timeline.events]
        changes = [
            (times[place] - 1 if now else times[place - 1] + 1, now)
            for place, now in enumerate(timeline.multiplying)
            if now != timeline.multiplying[place - 1]
        ]
        for (start, multiplying), (end, _) in pairwise([*changes, *changes[:1]]):
            yield start, Event(Do.PRIORITY, 2 * multiplying)
            yield start + (end - start) % period // 2, Event(Do.PRIORITY, 2 * multiplying + 1)

    def _just_in_time(self) -> dict[int, _ReadTime]:
        """Times each read as late as it can be, given that LDS serves one at a time."""
        steps, writers = self._steps, defaultdict(list)
        users = {read: [self._at[i] for i in found] for read, found in self._graph.users.items()}
        for number, time in self._at.items():
            for cell in steps[number].writes:
                writers[cell].append(time)
        reads, following = {}, self._period
        for number in sorted(users, key=lambda read: (min(users[read]), read), reverse=True):
            due, last = min(users[number]), max(users[number])
            written = (time for cell in steps[number].reads for time in writers[cell])
            before = (due - (due - time) % self._period for time in written)
            earliest = max([last - self._period, *before]) + 2
            following = min(due - self._latency, following - int(steps[number].cycles * _TICKS))
            following = max(following, due - self._period // 2)
            reads[number] = _ReadTime(max(following, earliest), earliest)
        return dict(reversed(reads.items()))

    def _find_tiles(self) -> list[_TileTimes]:
        tiles: dict[Cell, _TileTimes] = {cell: _TileTimes() for cell in self._graph.tiles}
        for number, step in enumerate(self._steps):
            for cell in tiles.keys() & (step.reads | step.writes):
                if step.unit is Unit.MEMORY:
                    tiles[cell].prefetches.append(number)
                elif step.computes:
                    tiles[cell].uses.append(self._at[number])
                elif number in self._reads:
                    tiles[cell].reads.append(self._reads[number])
        for tile in tiles.values():
            tile.uses += [0] * (not tile.times)
        return list(tiles.values())

    def _separate_exchanges(self) -> None:
        """Puts a barrier between each write of memory and its next read. Tiles may use it too."""
        steps, period, spans = self._steps, self._period, []
        times = self._at | {number: read.time for number, read in self._reads.items()}
        for writer in (number for number in self._at if steps[number].shares):
            readers = (i for i in times if i != writer and steps[i].reads & steps[writer].shares)
            if waits := [(times[reader] - times[writer]) % period for reader in readers]:
                spans.append((times[writer] + min(waits) - 1, times[writer]))
        for end, start in sorted(spans, key=lambda span: span[0] % period):
            found = self._barrier_from(start)
            self._barriers += [end] * (found is None or found > end)

    def _pause_before(self, tile: _TileTimes) -> int:
        first = min(tile.times)
        return min((first - min(other.times) - 1) % self._period for other in self._tiles)

    def _barrier_from(self, time: int) -> int | None:
        """Finds the first barrier at this time or later."""
        return min((time + (b - time) % self._period for b in self._barriers), default=None)

    def _publish(self, tile: _TileTimes) -> None:
        """Puts a barrier just before the tile's first read, unless one comes a little earlier."""
        soonest = tile.held_until - self._period + 4
        latest = max(min(tile.times) - 1, soonest)
        found = self._barrier_from(max(latest - int(self._spacing.reach * self._period), soonest))
        if found is None or found > latest:
            self._barriers.append(found := latest)
        tile.published = found
        for read in tile.reads:
            read.time = max(read.time, found + 1)

    def _release(self, tile: _TileTimes, gap: float) -> int:
        """Places the barrier after the tile's reads, and moves up those that it would wait for."""
        period, latency, first = self._period, self._latency, min(tile.times)
        in_place = self._steps[tile.prefetches[0]].buffers < 2
        most = period - 2 * in_place
        soonest, last = max(tile.held_until, first) + 1, max(tile.times)
        latest = max(tile.published + min(int((1 - gap) * period), most), soonest)
        found = self._barrier_from(max(min(last, latest) - latency, soonest))
        if found is None or found > latest:
            self._barriers.append(found := min(last + latency, latest))
        self._squeeze(tile, first, last, found - latency)
        return found

    def _squeeze(self, tile: _TileTimes, first: int, last: int, end: int) -> None:
        """Moves its reads up, so that one at `last` would be at `end` and one at `first` stays."""
        for read in tile.reads if last > max(end, first) else ():
            sooner = first + (read.time - first) * max(end - first, 0) // (last - first)
            read.time = max(sooner, read.earliest)

    def _prefetches(self, tile: _TileTimes, released: int, published: int) -> Iterator[TimedEvent]:
        """Spreads a tile's prefetches between an earlier release of it and its publishing."""
        step, period = self._steps[tile.prefetches[-1]], self._period
        start = released - max(step.buffers, 1) * period + 1
        margin = int(self._spacing.flight * _TICKS) if step.is_direct else self._latency
        end = max(start, min(published - margin, start + period - 1))
        # Computing addresses need not wait for the tile, but just for the previous loads.
        addressing = len(
            [*takewhile(lambda number: not self._steps[number].cycles, tile.prefetches)]
        )
        times = self._spare(end - period + 1, start, addressing)[-addressing:] if addressing else []
        times = times if len(times) == addressing else []
        left = len(tile.prefetches) - len(times)
        holds_up_mfmas = self._timeline.multiplying and step.buffers < 2
        spare = [] if holds_up_mfmas else self._spare(start, end, left)
        for rank in range(left):
            even = start + rank * (end - start) // left
            times.append(spare[rank * len(spare) // left] if spare else even)
        for time, number in zip(times, tile.prefetches, strict=True):
            self._taken.add(time % period)
            yield time, Event(Do.STEP, number)
        if step.is_direct:
            yield published - 1, Event(Do.WAIT_VMCNT, tile.prefetches[-1])

    def _spare(self, start: int, end: int, wanted: int) -> list[int]:
        """Lists the times just after MFMAs: only those with no prefetch, if there are enough."""
        period = self._period
        repeats = range(start // period, end // period + 1)
        every = [time + n * period + 1 for n in repeats for time in self._mfmas]
        spare = every[bisect_left(every, start) : bisect_left(every, end)]
        free = [time for time in spare if time % period not in self._taken]
        return free if len(free) >= wanted else spare
