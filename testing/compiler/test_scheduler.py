"""Schedules of made-up trips, played on a model of registers and LDS, with no kernel."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

import pytest
from tilelang_mfma.schedule.rounds import write_out

from tilelang_mfma.arch import get_arch
from tilelang_mfma.schedule.orders import schedule
from tilelang_mfma.schedule.steps import Cell, Do, Machine, Step, Unit, peak_registers

PLENTY = 10_000


class Trip:
    """The steps of one wave, in the order that a user would write them."""

    def __init__(self, cycles=16, refills=2, slots=0):
        self.steps, self._stores = [], itertools.count()
        self._cycles, self._refills, self._slots = cycles, refills, slots

    def _add(self, unit, reads, writes, cycles, **more):
        self.steps.append(Step(unit, frozenset(reads), frozenset(writes), cycles, **more))

    def fragment(self, rows, columns):
        store = next(self._stores)
        return [[Cell(store, i * columns + j, 4) for j in range(columns)] for i in range(rows)]

    def loaded(self, rows, slices):
        tile, operand = Cell(next(self._stores)), self.fragment(rows, slices)
        if self._slots:  # This only aims the loads.
            self._add(Unit.MEMORY, [], [tile], 0, slots=self._slots)
        for _ in range(self._refills):
            self._add(Unit.MEMORY, [], [tile], 32, slots=self._slots, is_direct=self._slots > 0)
        for cell in itertools.chain(*operand):
            self._add(Unit.LDS, [tile], [cell], 8)
        return operand

    def gemm(self, a, b, fresh=False):
        c = self.fragment(len(a), len(b))
        for cell in itertools.chain(*c) if fresh else ():
            self._add(Unit.VECTOR, [], [cell], 0)
        for k, i, j in itertools.product(range(len(a[0])), range(len(a)), range(len(b))):
            cell = c[i][j]
            self._add(Unit.MATRIX, [a[i][k], b[j][k], cell], [cell], self._cycles, result=cell)
        return c

    def mapped(self, source, accumulating=False):
        """Each row also goes into a running value, on which all of its results depend."""
        target, running = self.fragment(len(source), len(source[0])), self.fragment(len(source), 1)
        for old, new, (value,) in zip(source, target, running, strict=True):
            self._add(Unit.VECTOR, [*old, value], [value], 16)
            for x, y in zip(old, new, strict=True):
                self._add(Unit.VECTOR, [x, value] + [y] * accumulating, [y], 16, saving=8)
        return target

    def exchanged(self, source):
        """Through LDS, as between waves."""
        scratch, target = Cell(next(self._stores)), self.fragment(len(source), len(source[0]))
        shares = frozenset([scratch])
        self._add(Unit.VECTOR, itertools.chain(*source), shares, 4, latency=64, shares=shares)
        self._add(Unit.VECTOR, shares, itertools.chain(*target), 4, latency=64)
        return target


def plain(trip, rows, columns, slices):
    trip.gemm(trip.loaded(rows, slices), trip.loaded(columns, slices))
    return trip.steps


def gated(trip, rows, columns, slices):
    a = trip.loaded(rows, slices)
    for _ in range(2):
        trip.gemm(a, trip.loaded(columns, slices))
    return trip.steps


def scaled(trip, rows, columns, slices):
    part = trip.gemm(trip.loaded(rows, slices), trip.loaded(columns, slices), fresh=True)
    trip.mapped(part, accumulating=True)
    return trip.steps


def attention(trip, rows, columns, slices):
    scores = trip.gemm(trip.fragment(rows, slices), trip.loaded(columns, slices), fresh=True)
    trip.gemm(trip.mapped(scores), trip.loaded(slices, columns))
    return trip.steps


def split_rows(trip, rows, columns, slices):
    scores = trip.gemm(trip.fragment(rows, slices), trip.loaded(columns, slices), fresh=True)
    weights = trip.exchanged(trip.mapped(trip.exchanged(scores)))
    trip.gemm(weights, trip.loaded(slices, columns))
    return trip.steps


def machine(waves, has_neighbour=False, registers=PLENTY, arch="gfx950"):
    return Machine(get_arch(arch).pace, waves, has_neighbour, registers)


def unrolled(rounds, trips):
    """Each event with its trip, and whether the loop has begun."""
    yield from ((event, event.lead, False) for event in rounds.first)
    bodies = [rounds.steady] * (trips - 1) + [rounds.last or rounds.steady]
    for number, body in enumerate(bodies):
        yield from ((event, number + event.lead, True) for event in body)


def sources(steps, instances):
    """For each computing step of each trip, the steps whose results it finds in registers."""
    writers, found = {}, {}
    for number, trip in instances:
        if steps[number].computes:
            assert (number, trip) not in found, "a step is done twice"
            found[number, trip] = {cell: writers.get(cell) for cell in steps[number].reads}
        writers |= dict.fromkeys(steps[number].writes, (number, trip))
    return found


def check_lds(steps, events, staggered):
    """Notes, for each use of a tile, the first barrier after which every wave is done with it."""
    barriers, flying, arrived, read = 0, [], {}, defaultdict(int)
    for event, trip, in_loop in events:
        step, known = steps[event.number] if event.is_step else None, barriers + 1
        known += staggered and in_loop
        if event.do in (Do.BARRIER, Do.TURN):
            barriers += 1
        elif event.do is Do.WAIT_VMCNT:
            while len(flying) > event.number:
                arrived[flying.pop(0)] = known
        elif step and step.unit is Unit.MEMORY and step.cycles:
            (tile,), earlier = step.writes, trip - max(step.slots, 1)
            assert read[tile, earlier] <= barriers, "a tile is refilled while a wave may read it"
            read[tile, earlier] = -1
            if step.is_direct:
                flying.append((event.number, trip))
            else:
                arrived[event.number, trip] = known
        elif step and step.unit is Unit.LDS:
            (tile,) = step.reads
            assert read[tile, trip] >= 0, "a tile is read after it is refilled"
            read[tile, trip] = known
            for refill in (i for i, s in enumerate(steps) if tile in s.writes and s.cycles):
                assert arrived.get((refill, trip), PLENTY) <= barriers, "a tile is read too soon"


def check_refills(steps, events):
    """A tile's loads share a descriptor, so they keep their order, trip after trip."""
    last = {}
    for event, trip, _ in events:
        if event.is_step and steps[event.number].unit is Unit.MEMORY:
            (tile,) = steps[event.number].writes
            assert last.get(tile, (-1,)) < (trip, event.number)
            last[tile] = trip, event.number


def play(steps, rounds, staggered, trips):
    events = list(unrolled(rounds, trips))
    check_lds(steps, events, staggered)
    check_refills(steps, events)
    in_order = ((number, trip) for trip in range(trips) for number in range(len(steps)))
    scheduled = ((event.number, trip) for event, trip, _ in events if event.is_step)
    assert sources(steps, scheduled) == sources(steps, in_order)


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_gives_each_step_what_the_users_order_would(seed):
    rng = random.Random(seed)
    trip = Trip(rng.choice([8, 16, 32, 64]), rng.randint(1, 3), rng.choice([0, 0, 1, 2, 3]))
    sizes = [rng.choice([1, 2, 3, 4]) for _ in range(3)]
    steps = rng.choice([plain, gated, scaled, attention, split_rows])(trip, *sizes)
    waves, registers = rng.choice([1, 2, 4, 4, 8, 8, 16]), rng.choice([0, 100, PLENTY, PLENTY])
    arch = rng.choice(["gfx942", "gfx950"])
    found = schedule(steps, machine(waves, rng.random() < 0.5, registers, arch))
    for trips, peel in itertools.product((1, 2, 5), (False, True)):
        play(steps, write_out(steps, found.events, peel), found.staggered, trips)


def test_a_peeled_last_trip_multiplies_and_refills_nothing():
    steps = plain(Trip(), 4, 4, 4)
    last = write_out(steps, schedule(steps, machine(4, True)).events, peel=True).last
    assert {steps[event.number].unit for event in last if event.is_step} == {Unit.LDS, Unit.MATRIX}


def test_loads_are_aimed_before_their_tile_is_free():
    steps = attention(Trip(cycles=32, slots=2), 1, 4, 4)
    events = schedule(steps, machine(4, True)).events
    aims = [i for i, step in enumerate(steps) if step.unit is Unit.MEMORY and not step.cycles]
    place = {e.number: i - e.lead * len(events) for i, e in enumerate(events) if e.is_step}
    for aim in aims:
        between = (events[i % len(events)].do for i in range(place[aim], place[aim + 1]))
        assert Do.BARRIER in between


@pytest.mark.parametrize("missing", [Do.BARRIER, Do.WAIT_VMCNT])
def test_the_model_notices_a_missing_wait(missing):
    steps = plain(Trip(slots=2), 4, 4, 2)
    rounds = write_out(steps, schedule(steps, machine(4)).events)
    broken = replace(rounds, steady=[event for event in rounds.steady if event.do is not missing])
    with pytest.raises(AssertionError, match="a tile is"):
        play(steps, broken, False, 4)


def test_the_model_notices_steps_out_of_order():
    steps = attention(Trip(), 2, 2, 2)
    rounds = write_out(steps, schedule(steps, machine(4)).events)
    steady = sorted(rounds.steady, key=lambda event: event.is_step and steps[event.number].computes)
    with pytest.raises(AssertionError):
        play(steps, replace(rounds, steady=steady), False, 3)


@pytest.mark.parametrize(
    ("body", "size", "waves", "has_neighbour", "name"),
    [
        (plain, 8, 8, False, "ping-pong"),
        (attention, 4, 8, False, "ping-pong"),
        (plain, 2, 8, False, "interleaved"),
        (plain, 4, 4, True, "alternating"),
        (attention, 2, 4, True, "alternating"),
        (plain, 4, 4, False, "interleaved"),
        (plain, 1, 4, True, "interleaved"),
    ],
)
def test_the_kind_follows_from_the_waves_and_the_work(body, size, waves, has_neighbour, name):
    found = schedule(body(Trip(slots=2), size, 4, 4), machine(waves, has_neighbour))
    assert (found.name, found.staggered) == (name, name == "ping-pong")


@pytest.mark.parametrize(("slots", "name"), [(0, "interleaved"), (2, "ping-pong")])
def test_eight_waves_with_much_vector_work_take_turns_only_with_rings(slots, name):
    assert schedule(attention(Trip(slots=slots), 4, 4, 4), machine(8)).name == name


def test_a_barrier_parts_each_exchanges_write_from_its_read():
    steps = split_rows(Trip(), 2, 4, 4)
    events = schedule(steps, machine(4)).events
    written = set()
    for event in events * 2:
        if event.do is Do.BARRIER:
            written.clear()
        elif event.is_step:
            assert not written & steps[event.number].reads
            written |= steps[event.number].shares


def test_fewer_registers_give_a_leaner_order():
    steps = plain(Trip(), 8, 4, 2)
    roomy, lean = (schedule(steps, machine(8, registers=count)).events for count in (PLENTY, 0))
    assert peak_registers(steps, lean) < peak_registers(steps, roomy)


@pytest.mark.parametrize("body", [scaled, attention])
def test_vector_work_is_spread_among_the_products(body):
    steps = body(Trip(cycles=32), 2, 4, 4)
    done = (steps[event.number] for event in schedule(steps, machine(4)).events if event.is_step)
    units = [step.unit for step in done if step.computes and step.cycles]
    runs = [len(list(run)) for unit, run in itertools.groupby(units) if unit is Unit.VECTOR]
    assert max(runs) <= 2 < len(runs)
