"""Orders an iteration's MFMAs and vector work, as a modulo schedule in two stages.

The start of an iteration, up to some cut, runs beside the rest of the iteration before. Both parts
are list-scheduled as one, so that vector work falls in the shadows of MFMAs that do not wait for
it. Several cuts are tried, and the shortest steady state that fits the registers wins.

No value is renamed: each is overwritten only after its last use. So the loop needs no copies, and
leaves everything as the user's would.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, product
from math import inf

from tilelang_mfma.arch import ISSUE_CYCLES, Pace
from tilelang_mfma.schedule.dependences import Dependences, Edges
from tilelang_mfma.schedule.steps import Cell, Do, Event, Simd, Step, Unit, peak_registers

_CUTS = 16
_CHOICES = 4
"""The cuts that are tried, and the most urgent steps among which one may fit an MFMA's shadow.
`gfx942/256x128-scaled` is estimated 4% slower with 2 cuts (8 do as well), and 1% with 1 choice."""
_WORTHWHILE = 1.03
"""Computing ahead needs a prologue and an epilogue, so it must save more than this.
`gfx942/256x128-scaled` is the same at 1, and is estimated 4% slower at 2."""
_FOR_READS = 16
"""Registers. Unproven: `gfx950/attention-8-waves-usual` is the same at 0 and 32."""


@dataclass(frozen=True)
class Timeline:
    """The computing events of the steady state, and when a wave alone would issue each."""

    events: Sequence[Event]
    times: Sequence[float]
    length: float
    multiplying: Sequence[bool] = ()
    """If it is in phases: whether each event belongs to a phase of MFMAs."""


def overlap(steps: Sequence[Step], graph: Dependences, simd: Simd, hold: float) -> Timeline:
    """Finds the best timeline, if no vector work is issued for `hold` cycles after an MFMA."""

    def score(found: Timeline) -> tuple[float, float]:
        needed = peak_registers(steps, found.events) + _FOR_READS
        ahead = any(event.lead for event in found.events)
        return max(needed, simd.registers), found.length * (_WORTHWHILE if ahead else 1)

    plain = _on_demand(steps, graph, by_result=False)
    ways = [(plain, set[int](), False)]
    if any(step.unit is Unit.VECTOR and step.cycles for step in steps):
        for flat in dict.fromkeys([plain, _on_demand(steps, graph, by_result=True)]):
            ways += product([flat], _cuts(steps, graph, flat), (True, False))
    return min((_ListScheduler(steps, graph, *way).run(hold) for way in ways), key=score)


def in_phases(steps: Sequence[Step], graph: Dependences, pace: Pace) -> Timeline:
    """Issues MFMAs for as long as any is ready, and then vector work likewise.

    Where packed instructions keep MFMAs out, they go among the MFMAs that they feed, for as
    long as the vector work would not fit the shadows of another wave's.
    """
    flat = _on_demand(steps, graph, by_result=False)
    mfmas = [number for number in flat if steps[number].unit is Unit.MATRIX]
    excess = sum(steps[number].cycles for number in flat)
    excess -= sum(2 * steps[number].cycles - pace.mfma_hold for number in mfmas)
    needed = {i for n in flat if steps[n].unit is Unit.VECTOR for i in graph.within[n]}
    among: set[int] = set()
    for number in dict.fromkeys(i for n in mfmas for i in graph.within[n] if i not in needed):
        step = steps[number]
        if excess > 0 and not pace.packs_beside_mfma and 2 * step.saving >= step.cycles > 0:
            among.add(number)
            excess -= 2 * step.cycles - step.saving  # It lengthens the other phase, too.

    phases: dict[int, int] = {}
    for number in flat:
        first = max((phases[earlier] for earlier in graph.within[number]), default=0)
        is_vector = steps[number].unit is Unit.VECTOR and number not in among
        phases[number] = first + (first + is_vector) % 2 * bool(steps[number].cycles)
    order = sorted(flat, key=phases.__getitem__)
    packed = set(flat) if pace.packs_beside_mfma else among
    spent = (steps[i].cycles - steps[i].saving * (i in packed) for i in order)
    *times, length = accumulate(spent, initial=0)
    events = [Event(Do.PACKED if number in packed else Do.STEP, number) for number in order]
    return Timeline(events, times, length, [phases[number] % 2 == 0 for number in order])


def _on_demand(steps: Sequence[Step], graph: Dependences, by_result: bool) -> tuple[int, ...]:
    """Lists the MFMAs in turn, each after just the steps that it needs.

    An MFMA goes with the last of an earlier GEMM's that shares a read with it. If `by_result`, a
    GEMM that starts afresh finishes one block before it begins the next. A step that no MFMA
    needs follows its inputs at once.
    """
    rank: dict[int, tuple[int, int]] = {}
    last_user: dict[int, int] = {}
    group: dict[int, object] = {}
    running, starts = set[object](), dict[Cell, int]()
    for number in (i for i in graph.within if steps[i].unit is Unit.MATRIX):
        block = steps[number].result or Cell(number)
        result = block.store
        reads = graph.operands[number]
        shared = [last_user[read] for read in reads if group.setdefault(read, result) != result]
        last_user |= {read: number for read in reads if group[read] == result}
        if number in graph.accumulates:
            running.add(result)
        place = number
        if by_result and result not in running:
            place = starts.setdefault(block, number)
        rank[number] = max(shared, default=place), number
    due = dict.fromkeys(graph.within, (len(steps), 0)) | rank
    for number in reversed(graph.within):
        for earlier in graph.within[number]:
            due[earlier] = min(due[earlier], due[number])
    for number, earlier_steps in graph.within.items():
        if due[number][0] == len(steps):
            due[number] = max((due[i] for i in earlier_steps), default=(0, 0))
    return tuple(sorted(graph.within, key=lambda number: (due[number], number)))


def _cuts(steps: Sequence[Step], graph: Dependences, flat: Sequence[int]) -> Iterator[set[int]]:
    """Yields ever longer starts of the work that needs no MFMA of the iteration before."""
    bound = set(graph.accumulates)
    for number, earlier in graph.within.items():
        if not bound.isdisjoint(earlier):
            bound.add(number)
    free = [number for number in flat if number not in bound]
    spent = list(accumulate(steps[number].cycles for number in free))
    if free:
        shares = (spent[-1] * part / _CUTS for part in range(1, _CUTS + 1))
        for count in dict.fromkeys(sum(cycles <= share for cycles in spent) for share in shares):
            yield set(free[:count])


class _ListScheduler:
    """Issues each MFMA as soon as it can, and in its shadow the most urgent work that fits."""

    def __init__(
        self,
        steps: Sequence[Step],
        graph: Dependences,
        flat: Sequence[int],
        ahead: set[int],
        ahead_first: bool,
    ) -> None:
        self._steps, self._ahead = steps, ahead
        order = sorted(flat, key=ahead.__contains__)
        self._before: dict[int, Edges] = {}
        for number in order:
            early = number in ahead
            edges = {i: w for i, w in graph.within[number].items() if (i in ahead) == early}
            if early:
                edges |= {i: w for i, w in graph.carried[number].items() if i not in ahead}
            self._before[number] = edges
        # A wave is done with one iteration's tile, or operand, before it starts on the next one's.
        for users in (*graph.tiles.values(), *graph.users.values()) if ahead else ():
            behind = dict.fromkeys((i for i in users if i not in ahead), 0.0)
            for number in ahead.intersection(users):
                self._before[number] = behind | self._before[number]

        self._after: dict[int, list[int]] = defaultdict(list)
        self._urgency: dict[int, tuple[float, bool, int]] = {}
        for place, number in reversed(list(enumerate(order))):
            step = steps[number]
            due = min((self._urgency[i][0] for i in self._after[number]), default=inf)
            if step.unit is Unit.MATRIX:
                due = min(due, place - len(order) * (ahead_first and number in ahead))
            # What is left over when an MFMA has to wait should be what packs best.
            packs = 2 * step.saving >= step.cycles
            self._urgency[number] = -inf if step.loads else due, packs, place
            for earlier in self._before[number]:
                self._after[earlier].append(number)

        self._waits = {number: len(edges) for number, edges in self._before.items()}
        self._start = dict.fromkeys(order, 0.0)
        self._soon: list[tuple[float, int]] = []
        self._names: dict[int, None] = {}
        """Steps that take no time, and are put off until something needs them."""
        self._events: list[Event] = []
        self._times: list[float] = []

    def run(self, hold: float) -> Timeline:
        steps, urgency = self._steps, self._urgency.__getitem__
        for number in [number for number, count in self._waits.items() if not count]:
            self._release(number)
        mfmas = sorted((i for i in self._waits if steps[i].unit is Unit.MATRIX), key=urgency)
        mfmas, ready = mfmas[::-1], list[int]()
        now = free = 0.0
        while mfmas or ready or self._soon:
            while self._soon and self._soon[0][0] <= now:
                insort(ready, heappop(self._soon)[1], key=urgency)
            due = inf
            if mfmas and not self._waits[mfmas[-1]]:
                due = max(free, self._start[mfmas[-1]])
            packed = now >= free  # LLVM unpacks what is in the shadow of an MFMA.
            costs = [steps[i].cycles - steps[i].saving * packed for i in ready[:_CHOICES]]
            fitting = (i for i, cycles in enumerate(costs) if now + cycles / 2 < due)
            if (rank := next(fitting, None)) is not None:
                self._issue(ready.pop(rank), now, now + costs[rank], packed)
                now += costs[rank]
            elif self._soon and self._soon[0][0] < due:
                now = self._soon[0][0]
            else:
                now, number = max(now, due), mfmas.pop()
                free = now + steps[number].cycles
                self._issue(number, now, free, False)
                now = min(now + hold, free)
        for number in list(self._names):
            self._write(number, now, False)
        return Timeline(self._events, self._times, max(now, free))

    def _release(self, number: int) -> None:
        step = self._steps[number]
        if step.unit is Unit.VECTOR and step.cycles:
            heappush(self._soon, (self._start[number], number))
        elif step.unit is Unit.VECTOR:
            self._names[number] = None
            self._finish(number, self._start[number])

    def _issue(self, number: int, start: float, end: float, packed: bool) -> None:
        self._write(number, start, packed)
        self._finish(number, end + ISSUE_CYCLES * bool(packed and self._steps[number].saving))

    def _write(self, number: int, time: float, packed: bool) -> None:
        self._names.pop(number, None)
        for name in self._before[number]:
            if name in self._names:
                self._write(name, time, False)
        do = Do.PACKED if packed else Do.STEP
        self._events.append(Event(do, number, int(number in self._ahead)))
        self._times.append(time)

    def _finish(self, number: int, end: float) -> None:
        for later in self._after[number]:
            self._start[later] = max(self._start[later], end + self._before[later][number])
            self._waits[later] -= 1
            if not self._waits[later]:
                self._release(later)
