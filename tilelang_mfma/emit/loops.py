"""Writes a pipeline in the user's order: each tile is stored where the user's copy stood."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import SCHED_BARRIER, WAIT_VMCNT
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.copies import in_halves, now
from tilelang_mfma.emit.items import Barrier, Item, Nested, Work
from tilelang_mfma.emit.loads import Loads
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.plan.pipelines import Pipeline, Remainder
from tilelang_mfma.plan.schedules import LoopSchedule
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.nodes import Node, effects_of

Emit = Callable[[Node], list[Item]]


def in_written_order(
    storage: Storage, pipeline: Pipeline, schedule: LoopSchedule, emit: Emit
) -> list[Item]:
    if isinstance(pipeline, Remainder):
        return [Nested(pipeline.header, (tuple(_loads_first(storage, pipeline, emit)),))]
    loads, kernel = Loads(storage, pipeline), storage.kernel
    ahead = dict(zip(pipeline.copies, schedule.distances, strict=True))
    depth = max(map(ahead.__getitem__, loads.staged), default=0)
    start = loads.declarations()
    for number in range(depth):
        queued = (copy for copy in loads.staged if number < ahead[copy])
        code = [load for copy in queued for load in loads.into_registers(copy, number)]
        start += [*(code if number else loads.first(code)), *[SCHED_BARRIER()] * (depth > 1)]
    for number in range(pipeline.buffers - 1):
        code = [load for copy in loads.direct for load in loads.into_lds(copy, number)]
        start += code if number else loads.first(code)
    first = [a for c in pipeline.copies for a in c.effects.accesses if c.direct or not a.writes]

    is_entered = not kernel.facts.unproved(loads.header.extent > 0)
    body = tuple(_iteration(pipeline, loads, ahead, emit))
    loop = Nested(loads.header, (body,), False, is_entered, schedule.unroll)
    landed = [*loads.landing(), Barrier()] if loads.direct else []
    if pipeline.place.repeat:  # Or LLVM would wait for its loads in the usual loop.
        landed = [Work(WAIT_VMCNT[0]())]
    return [
        Work(speculative(kernel, ir.sequence(start)), first),
        *loads.tables_landing(),
        loop,
        *landed,
        *loads.for_the_successor(),
    ]


def _loads_first(storage: Storage, loop: Remainder, emit: Emit) -> Iterator[Item]:
    stores: dict[Node, Item] = {}
    for copy in loop.copies:
        halves, accesses = in_halves(storage, copy), copy.effects.accesses
        load, store = ir.written_at(copy.place.source, *halves)
        stores[copy] = Work(store, accesses)
        yield Work(load, [access for access in accesses if not access.writes])
    yield from (Work(WAIT_VMCNT[0]()), Barrier())  # For the pipeline's last direct loads too.
    for node in loop.bodies[0]:
        yield from [stores[node]] if node in stores else emit(node)


def _iteration(
    pipeline: Pipeline, loads: Loads, ahead: Mapping[Copy, int], emit: Emit
) -> Iterator[Item]:
    def if_needed(number: Index, code: list[tirx.Stmt]) -> tirx.Stmt:
        """Leaves out the loads for an iteration beyond the last, which is free once unrolled."""
        return ir.when(loads.exists(number) if pipeline.is_short else [], ir.sequence(code))

    if loads.direct:
        distance = max(map(ahead.__getitem__, loads.direct))
        later, each = loads.done + distance, sum(direct.count for direct in loads.direct.values())
        pieces = [piece for copy in loads.direct for piece in loads.into_lds(copy, later)]
        prefetches = if_needed(later, pieces) if distance == 1 else ir.sequence(pieces)
        yield from (Work(WAIT_VMCNT[(distance - 1) * each]()), Barrier())
        yield Work(ir.sequence([prefetches, SCHED_BARRIER()]))
    for node in pipeline.bodies[0]:
        if not (isinstance(node, Copy) and node.prefetched):
            yield from emit(node)
        elif not node.direct:
            later = loads.done + ahead[node]
            next_ones = if_needed(later, loads.into_registers(node, later))
            code = ir.sequence([*loads.staged[node].store(now), next_ones, SCHED_BARRIER()])
            yield Work(code, node.effects.accesses)
    if effects_of(loads.staged).fragments:
        # LLVM copies the loaded registers into the fragment at the end of the iteration. Unless
        # stopped, it moves that copy up, and the wait for the loads with it.
        yield Work(SCHED_BARRIER())
