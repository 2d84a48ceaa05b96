"""Schedules of made-up loops, played on a model of registers and LDS, with no kernel."""

import itertools
import random

import pytest

from tilelang_mfma.arch import get_arch
from tilelang_mfma.schedule.expansion import expanded
from tilelang_mfma.schedule.orders import best_order
from tilelang_mfma.schedule.steps import Cell, Do, Simd, Step, Unit, peak_registers
from tilelang_mfma.tools.stages.playing import BrokenStage, play

PLENTY = 10_000


class Body:
    """The steps of one wave, in the order that a user would write them."""

    def __init__(self, cycles=16, loads=2, buffers=0):
        self.steps, self._stores = [], itertools.count()
        self._cycles, self._loads, self._buffers = cycles, loads, buffers

    def _add(self, unit, reads, writes, cycles, **more):
        self.steps.append(Step(unit, frozenset(reads), frozenset(writes), cycles, **more))

    def fragment(self, rows, columns):
        store = next(self._stores)
        return [[Cell(store, i * columns + j, 4) for j in range(columns)] for i in range(rows)]

    def loaded(self, rows, slices):
        tile, operand = Cell(next(self._stores)), self.fragment(rows, slices)
        if self._buffers:  # This only computes addresses.
            self._add(Unit.MEMORY, [], [tile], 0, buffers=self._buffers)
        for _ in range(self._loads):
            self._add(
                Unit.MEMORY, [], [tile], 32, buffers=self._buffers, is_direct=self._buffers > 0
            )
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


def plain(body, rows, columns, slices):
    body.gemm(body.loaded(rows, slices), body.loaded(columns, slices))
    return body.steps


def gated(body, rows, columns, slices):
    a = body.loaded(rows, slices)
    for _ in range(2):
        body.gemm(a, body.loaded(columns, slices))
    return body.steps


def scaled(body, rows, columns, slices):
    part = body.gemm(body.loaded(rows, slices), body.loaded(columns, slices), fresh=True)
    body.mapped(part, accumulating=True)
    return body.steps


def attention(body, rows, columns, slices):
    scores = body.gemm(body.fragment(rows, slices), body.loaded(columns, slices), fresh=True)
    body.gemm(body.mapped(scores), body.loaded(slices, columns))
    return body.steps


def split_rows(body, rows, columns, slices):
    scores = body.gemm(body.fragment(rows, slices), body.loaded(columns, slices), fresh=True)
    weights = body.exchanged(body.mapped(body.exchanged(scores)))
    body.gemm(weights, body.loaded(slices, columns))
    return body.steps


def simd(waves, has_neighbour=False, registers=PLENTY, arch="gfx950"):
    return Simd(get_arch(arch).pace, waves, has_neighbour, registers)


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_gives_each_step_what_the_users_order_would(seed):
    rng = random.Random(seed)
    body = Body(rng.choice([8, 16, 32, 64]), rng.randint(1, 3), rng.choice([0, 0, 1, 2, 3]))
    sizes = [rng.choice([1, 2, 3, 4]) for _ in range(3)]
    steps = rng.choice([plain, gated, scaled, attention, split_rows])(body, *sizes)
    waves, registers = rng.choice([1, 2, 4, 4, 8, 8, 16]), rng.choice([0, 100, PLENTY, PLENTY])
    arch = rng.choice(["gfx942", "gfx950"])
    runs_on = simd(waves, rng.random() < 0.5, registers, arch)
    orders = [best_order(steps, runs_on, asked) for asked in (None, "ping-pong", "alternating")]
    for found, count, peel in itertools.product(orders, (1, 2, 5), (False, True)):
        if found is orders[0] or found.kind not in (None, orders[0].kind):
            play(steps, expanded(steps, found.events, peel), found.kind == "ping-pong", count)


def test_a_peeled_last_iteration_multiplies_and_prefetches_nothing():
    steps = plain(Body(), 4, 4, 4)
    last = expanded(steps, best_order(steps, simd(4, True)).events, peel=True).epilogue
    assert {steps[event.number].unit for event in last if event.is_step} == {Unit.LDS, Unit.MATRIX}


def test_addresses_are_computed_before_their_tile_is_free():
    steps = attention(Body(cycles=32, buffers=2), 1, 4, 4)
    events = best_order(steps, simd(4, True)).events
    addressing = [i for i, step in enumerate(steps) if step.unit is Unit.MEMORY and not step.cycles]
    place = {e.number: i - e.lead * len(events) for i, e in enumerate(events) if e.is_step}
    for number in addressing:
        between = (events[i % len(events)].do for i in range(place[number], place[number + 1]))
        assert Do.BARRIER in between


@pytest.mark.parametrize("missing", [Do.BARRIER, Do.WAIT_VMCNT])
def test_the_model_notices_a_missing_wait(missing):
    steps = plain(Body(buffers=2), 4, 4, 2)
    order = expanded(steps, best_order(steps, simd(4)).events)
    broken = order._replace(steady=[event for event in order.steady if event.do is not missing])
    with pytest.raises(BrokenStage, match="a tile is"):
        play(steps, broken, False, 4)


def test_the_model_notices_steps_out_of_order():
    steps = attention(Body(), 2, 2, 2)
    order = expanded(steps, best_order(steps, simd(4)).events)
    steady = sorted(order.steady, key=lambda event: event.is_step and steps[event.number].computes)
    with pytest.raises(BrokenStage):
        play(steps, order._replace(steady=steady), False, 3)


@pytest.mark.parametrize(
    ("make", "size", "waves", "has_neighbour", "name"),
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
def test_the_kind_follows_from_the_waves_and_the_work(make, size, waves, has_neighbour, name):
    found = best_order(make(Body(buffers=2), size, 4, 4), simd(waves, has_neighbour))
    assert found.kind == name


@pytest.mark.parametrize(("buffers", "name"), [(0, "interleaved"), (2, "ping-pong")])
def test_eight_waves_with_much_vector_work_take_turns_only_if_multi_buffered(buffers, name):
    assert best_order(attention(Body(buffers=buffers), 4, 4, 4), simd(8)).kind == name


def test_a_barrier_parts_each_exchanges_write_from_its_read():
    steps = split_rows(Body(), 2, 4, 4)
    events = best_order(steps, simd(4)).events
    written = set()
    for event in events * 2:
        if event.do is Do.BARRIER:
            written.clear()
        elif event.is_step:
            assert not written & steps[event.number].reads
            written |= steps[event.number].shares


def test_fewer_registers_give_a_leaner_order():
    steps = plain(Body(), 8, 4, 2)
    roomy, lean = (best_order(steps, simd(8, registers=count)).events for count in (PLENTY, 0))
    assert peak_registers(steps, lean) < peak_registers(steps, roomy)


@pytest.mark.parametrize("make", [scaled, attention])
def test_vector_work_is_spread_among_the_mfmas(make):
    steps = make(Body(cycles=32), 2, 4, 4)
    done = (steps[event.number] for event in best_order(steps, simd(4)).events if event.is_step)
    units = [step.unit for step in done if step.computes and step.cycles]
    runs = [len(list(run)) for unit, run in itertools.groupby(units) if unit is Unit.VECTOR]
    assert max(runs) <= 2 < len(runs)
