"""A loop whose copies are loaded ahead, with its statements in the user's order; and unrolling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import KEEP_ORDER, WAIT_FOR_LOADS
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.copies import in_halves, now
from tilelang_mfma.emit.loads import Loads
from tilelang_mfma.emit.steps import Barrier, Nested, Step, Work
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.plan.prefetch import Pipeline, Remainder
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.nodes import Node, effects_of


def _trip_of(loop: tirx.For, number: Index) -> tirx.Stmt:
    return ir.sequence([tirx.Bind(loop.loop_var, loop.min + number), loop.body])


def in_rounds(length: int, loop: tirx.For) -> tirx.Stmt:
    """Whole rounds of `length` trips with no branch among them, and then the trips left over."""
    rounds = tirx.max(loop.extent, 0) // length

    def part(leftover: tirx.Var) -> tirx.Stmt:
        def trip(turn: tirx.Var, step: tirx.Var) -> tirx.Stmt:
            number = (leftover * rounds + turn) * length + step
            exists = tirx.all(step < length - 1, number < loop.extent)
            return ir.when([tirx.any(leftover == 0, exists)], _trip_of(loop, number))

        turns = tirx.Select(leftover == 0, rounds, rounds * 0 + 1)
        return ir.loop(turns, lambda turn: ir.loop(length, partial(trip, turn)), loop.kind)

    return ir.loop(2, part)


def in_written_order(
    storage: Storage, pipeline: Pipeline, emit: Callable[[Node], list[Step]]
) -> list[Step]:
    """The plain way: each copy's tile is stored where the user's copy stood."""
    if isinstance(pipeline, Remainder):
        return [Nested(pipeline.header, (tuple(_loads_first(storage, pipeline, emit)),))]
    loads, slots, kernel = Loads(storage, pipeline), pipeline.slots, storage.kernel
    depth = max((copy.ahead for copy in loads.staged), default=0)
    start = loads.declarations()
    for number in range(depth):
        start += [load for copy in loads.staged for load in loads.into_registers(copy, number)]
        start += [KEEP_ORDER()] * (depth > 1)
    for number, copy in product(range(slots - 1), loads.direct):
        start += loads.into_ring(copy, number)
    first = [a for c in pipeline.copies for a in c.effects.accesses if c.direct or not a.writes]

    header, unroll = loads.header, None
    if pipeline.is_short:
        header = ir.with_loop(header, kind=tirx.ForKind.UNROLLED)
    if depth > 1:
        unroll = partial(in_rounds, depth + 1)
    makes_a_trip = not kernel.facts.unproved(header.extent > 0)
    body = (tuple(_trip(pipeline, loads, emit)),)
    loop = Nested(header, body, makes_a_trip=makes_a_trip, unroll=unroll)
    landed = [*loads.landing(), Barrier()] if loads.direct else []
    if pipeline.place.repeat:  # Or the compiler would wait for its loads in the usual loop.
        landed = [Work(WAIT_FOR_LOADS[0]())]
    return [Work(speculative(kernel, ir.sequence(start)), first), loop, *landed]


def _loads_first(
    storage: Storage, loop: Remainder, emit: Callable[[Node], list[Step]]
) -> Iterator[Step]:
    stores: dict[Node, Step] = {}
    for copy in loop.copies:
        halves, accesses = in_halves(storage, copy), copy.effects.accesses
        load, store = ir.written_at(copy.place.source, *halves)
        stores[copy] = Work(store, accesses)
        yield Work(load, [access for access in accesses if not access.writes])
    yield from (Work(WAIT_FOR_LOADS[0]()), Barrier())  # For the pipeline's last direct loads too.
    for node in loop.bodies[0]:
        yield from [stores[node]] if node in stores else emit(node)


def _trip(pipeline: Pipeline, loads: Loads, emit: Callable[[Node], list[Step]]) -> Iterator[Step]:
    def if_needed(number: Index, code: list[tirx.Stmt]) -> tirx.Stmt:
        """An unrolled loop can leave out the loads for a trip beyond the last, at no cost."""
        return ir.when(loads.exists(number) if pipeline.is_short else [], ir.sequence(code))

    if loads.direct:
        slots, each = pipeline.slots, sum(direct.count for direct in loads.direct.values())
        ahead = loads.done + (slots - 1)
        pieces = [piece for copy in loads.direct for piece in loads.into_ring(copy, ahead)]
        refills = if_needed(ahead, pieces) if slots == 2 else ir.sequence(pieces)
        yield from (Work(WAIT_FOR_LOADS[(slots - 2) * each]()), Barrier())
        yield Work(ir.sequence([refills, KEEP_ORDER()]))
    for node in pipeline.bodies[0]:
        if not (isinstance(node, Copy) and node.prefetched):
            yield from emit(node)
        elif not node.direct:
            later = loads.done + node.ahead
            next_ones = if_needed(later, loads.into_registers(node, later))
            code = ir.sequence([*loads.staged[node].store(now), next_ones, KEEP_ORDER()])
            yield Work(code, node.effects.accesses)
    if effects_of(loads.staged).fragments:
        # LLVM copies the loaded registers into the fragment at the end of the trip. Unless it is
        # stopped, it moves that copy up, and the wait for the loads with it.
        yield Work(KEEP_ORDER())
