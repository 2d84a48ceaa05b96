"""The code around and inside a loop whose fills are loaded ahead.

Nothing is peeled. A load for a trip beyond the last gets an empty descriptor, so it reads no
memory, and a loop may have fewer trips than stages, or none.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvm import tirx

from tilelang_mfma.arch import MAX_VGPRS, WAVE
from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.nest import Nest
from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import schedule
from tilelang_mfma.plan.gemm import register_budget
from tilelang_mfma.plan.schedule import Do
from tilelang_mfma.tileop.call import is_shared
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fills import Fill
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.loads import Direct, Staging, Trip
from tilelang_mfma.transform.prefetch import Pipeline
from tilelang_mfma.transform.tree import Gemm, Node

_ADDRESS_REGISTERS = 24
_FEWEST_TRIPS = 2


def _wait(in_flight: int) -> tirx.Stmt:
    return device.run(device.template("wait_for_loads", in_flight))


def _trip_of(loop: tirx.For, number: Index) -> tirx.Stmt:
    mark = device.run(device.ANOTHER_TRIP)
    return device.sequence([mark, tirx.Bind(loop.loop_var, loop.min + number), loop.body])


def _unrolled(loop: tirx.For, slots: int) -> tirx.For:
    """A trip for each slot of a ring, so that no LDS address changes from one round to the next."""
    turn = tirx.Var("turn", loop.loop_var.dtype)

    def trip(slot: tirx.Var) -> tirx.Stmt:
        number = turn * slots + slot
        return device.when([tirx.any(slot == 0, number < loop.extent)], _trip_of(loop, number))

    turns, first = (loop.extent + slots - 1) // slots, tirx.const(0, turn.dtype)
    return tirx.For(turn, first, turns, loop.kind, device.loop(slots, trip))


def _in_rounds(loop: tirx.For, length: int) -> tirx.Stmt:
    """Whole rounds of `length` trips with no branch among them, and then the trips left over."""
    rounds = loop.extent // length

    def part(leftover: tirx.Var) -> tirx.Stmt:
        def trip(turn: tirx.Var, step: tirx.Var) -> tirx.Stmt:
            number = (leftover * rounds + turn) * length + step
            exists = tirx.all(step < length - 1, number < loop.extent)
            return device.when([tirx.any(leftover == 0, exists)], _trip_of(loop, number))

        turns = tirx.Select(leftover == 0, rounds, rounds * 0 + 1)
        return device.loop(turns, lambda turn: device.loop(length, partial(trip, turn)), loop.kind)

    return device.loop(2, part)


class MainLoop:
    def __init__(
        self,
        kernel: Kernel,
        pipeline: Pipeline,
        staged: Mapping[Fill, Staging],
        direct: Mapping[Fill, Direct],
        lds_bytes: int,
    ) -> None:
        arch = kernel.arch
        crowded = kernel.most_workgroups >= 2 * arch.compute_units
        self._shares_unit = crowded and 2 * lds_bytes <= arch.lds_bytes
        self._kernel, self._pipeline, self._staged, self._direct = kernel, pipeline, staged, direct
        self._depth = max((fill.ahead for fill in staged), default=0)
        self._rings = [fill.target.buffer for fill in direct]
        self._header: tirx.For = pipeline.stmt
        self._counting: list[tirx.Stmt] = []
        if ir.nodes(self._header.extent, tirx.Select):  # Too long to spell out at every use.
            trips = device.array("trips", 1, self._header.extent.dtype)
            self._counting = [tirx.AllocBuffer(trips), ir.store(trips, [0], self._header.extent)]
            self._header = ir.with_loop(self._header, extent=trips[0])
        self._now = self._header.loop_var - self._header.min
        """Trips done so far."""
        self.schedule = "compiler"
        trips = self._header.extent
        self.is_short = isinstance(trips, tirx.IntImm) and trips.value <= _FEWEST_TRIPS
        """Whether it is over before a schedule that works two trips ahead could pay."""

    def _trip(self, number: Index, fill: Fill) -> Trip:
        """Beyond the last trip, a fill whose loads are not all guarded repeats the last."""
        header = self._header
        tables = len(ir.nodes(fill.body.value, tirx.BufferLoad)) > len(fill.reads)
        if tables:
            number = tirx.min(as_expr(number).astype(header.extent.dtype), header.extent - 1)
        return lambda stmt: ir.substitute(stmt, {header.loop_var: header.min + number})

    def _exists(self, number: Index) -> list[tirx.PrimExpr]:
        return self._kernel.unproved(number < self._header.extent)

    def _if_needed(self, number: Index, loads: list[tirx.Stmt]) -> tirx.Stmt:
        """An unrolled loop can leave out the loads for a trip beyond the last, at no cost."""
        return device.when(self._exists(number) if self.is_short else [], device.sequence(loads))

    def _load(self, fill: Fill, number: Index) -> list[tirx.Stmt]:
        staging = self._staged[fill]
        loads = staging.load(self._trip(number, fill), self._exists(number))
        return staging.shift() + loads + staging.look_up(self._trip(number + 1, fill))

    def _direct_loads(self, number: Index, slot: Index) -> list[tuple[Fill, tirx.Stmt]]:
        return [
            (fill, piece)
            for fill, direct in self._direct.items()
            for piece in direct.refills(slot, self._trip(number, fill), self._exists(number))
        ]

    def _slot(self, number: Index) -> Index:
        return as_expr(number).astype("int32") % self._pipeline.slots

    def _start(self, tiles_ahead: int) -> list[tirx.Stmt]:
        """Declare the registers, and issue the first loads."""
        parts: list[Staging | Direct] = [*self._staged.values(), *self._direct.values()]
        body = self._counting + [
            declaration for part in parts for declaration in part.declarations()
        ]
        for fill, staging in self._staged.items():
            body += staging.look_up(self._trip(0, fill), first=True)
        for number in range(self._depth):
            body += [load for fill in self._staged for load in self._load(fill, number)]
            body += [device.keep_order()] * (self._depth > 1)
        body.append(device.touch(writes=self._rings))
        for number in range(tiles_ahead):
            body += [piece for _, piece in self._direct_loads(number, number)]
        return body

    def _in_flight(self, tiles: int) -> int:
        return tiles * sum(direct.count for direct in self._direct.values())

    def _finish(self) -> list[tirx.Stmt]:
        """Loads into LDS must land before anything else may use its space."""
        return [_wait(0), device.touch(self._rings), device.barrier()] if self._rings else []

    def in_place(
        self, lower: Callable[[Node], tirx.Stmt], ours: Callable[[Sequence[tirx.Stmt]], tirx.Stmt]
    ) -> tirx.Stmt:
        """The user's statements in the user's order. `ours` marks code as already lowered."""
        slots, nodes, body = self._pipeline.slots, self._pipeline.bodies[0], []
        is_chain = sum(isinstance(node, Gemm) for node in nodes) > 1
        if self._direct:
            ahead = self._now + (slots - 1)
            pieces = [piece for _, piece in self._direct_loads(ahead, self._slot(ahead))]
            refills = self._if_needed(ahead, pieces) if slots == 2 else device.sequence(pieces)
            top = [_wait(self._in_flight(slots - 2)), device.barrier(), refills]
            # In a chain, the compiler is free to mix the loads into the first GEMM.
            body.append(ours(top if is_chain else [*top, device.keep_order()]))
        for node in nodes:
            if is_chain and not self._direct and isinstance(node, Gemm):
                # Waves that multiply go ahead of those in the vector work between the GEMMs.
                high, low = (device.run(device.template("set_priority", n)) for n in (1, 0))
                body += [ours([high]), lower(node), ours([low])]
            elif not (isinstance(node, Fill) and node.prefetched):
                body.append(lower(node))
            elif not node.direct:
                tile = node.target.buffer
                mark = [device.touch(writes=[tile])] if is_shared(tile) else []
                stores = self._staged[node].store(lambda stmt: stmt)
                later = self._now + node.ahead
                loads = self._if_needed(later, self._load(node, later))
                body.append(ours([*mark, *stores, loads, device.keep_order()]))
        if any(not is_shared(fill.target.buffer) for fill in self._staged):
            # LLVM copies the loaded registers into the fragment at the end of the trip. Unless it
            # is stopped, it moves that copy up, and the wait for the loads with it.
            body.append(ours([device.keep_order()]))
        kind = tirx.ForKind.UNROLLED if self.is_short else self._header.kind
        loop = ir.with_loop(self._header, body=device.sequence(body), annotations={}, kind=kind)
        if is_chain and self._direct and slots == 2 and not self.is_short:
            loop = _unrolled(loop, slots)
        elif self._depth > 1:
            loop = _in_rounds(loop, self._depth + 1)
        return device.sequence([ours(self._start(slots - 1)), loop, ours(self._finish())])

    def scheduled(
        self, nest: Nest, tiling: Tiling, rings: Mapping[int, int], mark: tirx.Stmt
    ) -> tirx.Stmt:
        """A loop of fills and one GEMM.

        `rings` has the bytes in a slot, by operand; `mark` tells TileLang what the GEMM reads.
        """
        slots, now = self._pipeline.slots, self._now
        aims = [aim for staging in self._staged.values() for aim in staging.aim_once()]
        refills = [
            (fill, piece)
            for fill, staging in self._staged.items()
            for piece in staging.refills(
                self._trip(now + 1, fill),
                self._trip(now + 2, fill),
                self._trip(now + 3, fill),
                self._exists(now + 2),
            )
        ]
        refills += self._direct_loads(now + slots, self._slot(now))
        waves = self._kernel.threads // WAVE
        order = self._order(nest, tiling, [fill.target.buffer for fill, _ in refills])
        self.schedule, events = order.name, order.events

        early = {i: nest.reads[i] for do, i in events if do is Do.READ_NEXT}
        spare = {
            r.registers: device.array(
                f"{r.registers.name}_next", int(r.registers.shape[0]), r.registers.dtype
            )
            for r in early.values()
        }
        landed = [_wait(self._in_flight(slots - 1))] if self._direct else []
        wrap = tirx.EQ(self._slot(now), slots - 1)
        turn_rings = [
            transfer.advance(tirx.Select(wrap, (1 - slots) * rings[operand], rings[operand]))
            for (operand, _), transfer in nest.transfers.items()
            if operand in rings
        ]
        bare_barrier = device.run(device.template("bare_barrier"))

        body = [
            device.run(
                device.template("copy", r.transfer.slice(r.move)),
                r.registers,
                spare[r.registers],
                r.move.register,
            )
            for r in early.values()
        ]
        for do, i in events:
            if do is Do.MULTIPLY:
                body.append(nest.products[i])
            elif do is Do.READ:
                body.append(nest.reads[i].issue())
            elif do is Do.READ_NEXT:
                body.append(early[i].issue(spare[early[i].registers]))
            elif do is Do.REFILL:
                body.append(refills[i][1])
            elif do is Do.RELEASE:
                body.append(device.barrier())
            elif do is Do.PUBLISH:
                body += [*turn_rings, *landed, device.barrier()]
            elif do is Do.PRIORITY:
                body.append(device.run(device.template("set_priority", i)))
            else:
                body.append(bare_barrier)
            body.append(device.keep_order())

        start = (
            self._start(slots) + nest.declarations() + [tirx.AllocBuffer(a) for a in spare.values()]
        )
        start += aims
        start += [device.run(device.template("fetch_argument"), t) for t in self._kernel.tensors]
        # The compiler counts its waits exactly only if these loads are in the loop's own order.
        in_order = dict.fromkeys(refills[i][0] for do, i in events if do is Do.REFILL)
        for fill in (fill for fill in in_order if not fill.direct):
            staging = self._staged[fill]
            start += [
                device.touch(writes=[fill.target.buffer]),
                *staging.store(self._trip(0, fill)),
            ]
            start += [*self._load(fill, 1), device.keep_order()]
        first_slot = {self._header.loop_var: self._header.min}
        start += [ir.substitute(transfer.aim(), first_slot) for transfer in nest.transfers.values()]
        start += [transfer.conceal() for transfer in nest.transfers.values()]
        start += [*landed, device.barrier(), *(r.issue(spare[r.registers]) for r in early.values())]
        end = [mark, *(self._finish() or [device.barrier()])]
        if order.name == schedule.PING_PONG:
            wave = device.call(
                device.template("uniform"), self._kernel.thread // WAVE, dtype="int32"
            )
            start.append(device.when([wave >= waves // 2], bare_barrier))
            end.insert(0, device.when([wave < waves // 2], bare_barrier))
        loop = ir.with_loop(self._header, body=device.sequence(body), annotations={})
        return device.sequence([*start, device.keep_order(), loop, *end])

    def _order(self, nest: Nest, tiling: Tiling, refills: list[tirx.Buffer]) -> schedule.Schedule:
        waves = self._kernel.threads // WAVE
        taken = tiling.c.registers * tiling.instructions[0].accumulator.size // 4
        taken += sum(staging.registers for staging in self._staged.values()) + _ADDRESS_REGISTERS
        budget = register_budget(waves)
        trip = schedule.Trip(
            waves=waves,
            products=len(nest.products),
            cycles=tiling.cycles // len(nest.products),
            reads=[
                schedule.ReadSpan(
                    r.transfer.buffer, r.due, r.last, r.move.count * element_size(r.registers) / 4
                )
                for r in nest.reads
            ],
            refills=refills,
            spare_registers=(budget if taken > MAX_VGPRS else min(budget, MAX_VGPRS)) - taken,
            has_neighbour=self._shares_unit
            and taken <= MAX_VGPRS
            and not (self._direct and self._staged),
        )
        return schedule.schedule(trip)
