"""Writes out a loop's schedule: the prologue, the steady state and the epilogue of its pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.helpers import BARE_BARRIER, SCHED_BARRIER, SET_PRIORITY, WAIT_VMCNT
from tilelang_mfma.emit.bodies import Body
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.items import Barrier, Item, Nested, Work, as_written
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.plan.schedules import LoopSchedule
from tilelang_mfma.schedule.orders import ALTERNATING, PING_PONG
from tilelang_mfma.schedule.steps import Do, Event, Unit, has_vector_work


class Expander:
    def __init__(self, body: Body, schedule: LoopSchedule) -> None:
        self._body, self._schedule = body, schedule
        self._kernel, self._loads, self._steps = body.kernel, body.loads, schedule.steps

    def items(self) -> list[Item]:
        kernel, header, schedule = self._kernel, self._loads.header, self._schedule
        assert schedule.order is not None
        prologue, steady, epilogue = schedule.order
        count = header.extent - int(epilogue is not None)
        # An alternating loop's vector work runs in long phases, whose inner order matters little.
        body = tuple(self._written(steady, self._loads.done, exact=schedule.kind != ALTERNATING))
        certain = not kernel.facts.unproved(count > 0)
        loop = Nested(ir.with_loop(header, extent=count), (body,), False, certain, schedule.unroll)
        items: list[Item] = [loop, *self._written(epilogue or (), count)]
        if schedule.kind == PING_PONG:  # The second half of the waves runs one barrier behind.
            wave = helpers.UNIFORM.value("int32", kernel.thread // WAVE)
            half = kernel.threads // WAVE // 2
            behind = Work(ir.sequence([ir.when([wave >= half], BARE_BARRIER()), SCHED_BARRIER()]))
            items = [behind, *items, Work(ir.when([wave < half], BARE_BARRIER()))]
        items[:0] = *self._prologue(prologue), *self._loads.tables_landing()
        if epilogue is not None and (unknown := kernel.facts.unproved(header.extent > 0)):
            branch = tirx.IfThenElse(unknown[0], tirx.Evaluate(0), tirx.Evaluate(0))
            items = [Nested(branch, (tuple(items), ()))]
        items += [self._keep_accumulators()] * schedule.in_agprs
        entry = self._entry(prologue, steady)
        return [
            entry,
            *items,
            *self._loads.landing(),
            Barrier(after_lds=True),
            *self._loads.for_the_successor(),
        ]

    def _prologue(self, events: Sequence[Event]) -> Iterator[Item]:
        """Writes the prologue. The accumulators are set while the first tiles are on their way."""
        loading = (e.is_step and not e.lead and self._steps[e.number].is_direct for e in events)
        cut = max((place + 1 for place, loads in enumerate(loading) if loads), default=0)
        early, late = (list(self._written(part, 0)) for part in (events[:cut], events[cut:]))
        if self._body.loop.successor:
            early = list(self._written([e for e in events[:cut] if not self._is_first_load(e)], 0))
        for item in (*early, self._keep_accumulators(), *late):
            if isinstance(item, Work):
                item = replace(item, code=speculative(self._kernel, item.code))
            yield item

    def _is_first_load(self, event: Event) -> bool:
        """Whether it is part of a load straight into LDS, for the first iteration."""
        copy = self._body.codes[event.number].copy if event.is_step and not event.lead else None
        return bool(copy and copy.direct)

    def _entry(self, prologue: Sequence[Event], steady: Sequence[Event]) -> Work:
        """Declares the loop's arrays, loads its first tiles to registers, and finds addresses."""
        loads, body, header = self._loads, self._body, self._loads.header
        start = [*loads.declarations(), *body.before]
        # LLVM counts its waits exactly only if these loads are in the loop's own order.
        in_order = (
            body.codes[event.number].copy for event in (*prologue, *steady) if event.is_step
        )
        staged = dict.fromkeys(copy for copy in in_order if copy in loads.staged)
        code = [stmt for c in staged for stmt in (*loads.into_registers(c, 0), SCHED_BARRIER())]
        if body.loop.successor:
            code.append(as_written(self._written([*filter(self._is_first_load, prologue)], 0)))
        start += loads.first(code)
        first = {header.loop_var: header.min}
        start += [ir.substitute(transfer.compute_addresses(), first) for transfer in body.staged]
        start += [*body.addresses, *(transfer.make_opaque() for transfer in body.staged)]
        start += map(helpers.FETCH_ARGUMENT, self._kernel.tensors)
        return Work(speculative(self._kernel, ir.sequence(start)), body.loop.inner_effects.accesses)

    def _keep_accumulators(self) -> Work:
        def keep(c: tirx.Buffer, at: range) -> tirx.Stmt:
            block = helpers.register_slice(ir.element_size(c), len(at), at.step)
            return helpers.KEEP_ACCUMULATOR[block, self._schedule.in_agprs](c, at[0])

        whole = (block for block in self._body.accumulators() if len(block[1]).bit_count() == 1)
        return Work(ir.sequence([*starmap(keep, whole), SCHED_BARRIER()]))

    def _written(self, events: Sequence[Event], done: Index, exact: bool = False) -> Iterator[Item]:
        """Writes events, with leads from `done`. Unless `exact`, LLVM may mix vector work."""
        loads, header, after_lds, is_open = self._loads, self._loads.header, False, False
        keep_alive = exact and has_vector_work(self._steps)
        prefetches = cache(lambda copy, lead: loads.prefetches(copy, done + lead))
        for event in events:
            own = self._body.codes[event.number] if event.is_step else None
            mixes = bool(own and own.step.unit is Unit.VECTOR and not exact)
            if is_open and not mixes:
                yield Work(SCHED_BARRIER())
            if event.do is Do.BARRIER:
                yield Barrier(after_lds)
            elif own is None:
                yield Work(_control(event))
            else:
                if own.piece is None:
                    code = prefetches(own.copy, event.lead)[own.rank]
                else:
                    code = own.piece.written(event.do is Do.PACKED, keep_alive)
                    if event.lead or done is not loads.done:
                        code = ir.substitute(
                            code, {header.loop_var: header.min + done + event.lead}
                        )
                yield Work(ir.written_at(own.source, code)[0], own.shared)
                after_lds |= own.step.unit is Unit.LDS
            if not (is_open := mixes):
                yield Work(SCHED_BARRIER())
        if is_open:
            yield Work(SCHED_BARRIER())


def _control(event: Event) -> tirx.Stmt:
    if event.do is Do.HANDOVER:
        return BARE_BARRIER()
    return (WAIT_VMCNT if event.do is Do.WAIT_VMCNT else SET_PRIORITY)[event.number]()
