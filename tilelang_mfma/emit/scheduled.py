"""A pipelined loop in the order that the scheduler gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import starmap

from tvm import tirx

from tilelang_mfma.arch import REGISTERS_PER_LANE, SIMDS_PER_CU, WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.helpers import BARE_BARRIER, KEEP_ORDER, SET_PRIORITY, WAIT_FOR_LOADS
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.loads import Loads
from tilelang_mfma.emit.loops import in_rounds
from tilelang_mfma.emit.steps import Barrier, Nested, Step, Work
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.emit.trips import Body, Emit, Multiply
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.plan import budget
from tilelang_mfma.plan.prefetch import Pipeline
from tilelang_mfma.program.nodes import Gemm, Node
from tilelang_mfma.schedule.orders import schedule
from tilelang_mfma.schedule.rounds import Rounds, write_out
from tilelang_mfma.schedule.steps import Do, Event, Machine, Schedule, Unit, peak_registers

_MOST_UNROLLED = 3
_SHORT_LOOP = 1 << 15
"""Cycles of MFMA. Beside more, the last trip's idle refills do not pay for a copy of its code."""


def can_schedule(pipeline: Pipeline) -> bool:
    tilings = (node.tiling for node in pipeline.bodies[0] if isinstance(node, Gemm))
    is_long = any(tiling is None or tiling.is_long for tiling in tilings)
    return pipeline.reorderable and not pipeline.is_short and not is_long


class Expander:
    def __init__(
        self, storage: Storage, pipeline: Pipeline, emit: Emit, multiply: Multiply
    ) -> None:
        # A fragment is loaded into spare registers, and leaves them before the next load.
        spared: dict[Node, Node] = {
            copy: replace(copy, ahead=2) for copy in pipeline.copies if copy.target.in_registers
        }
        pipeline = replace(pipeline, bodies=(tuple(spared.get(n, n) for n in pipeline.bodies[0]),))
        self._kernel, self._plan, self._pipeline = storage.kernel, storage.plan, pipeline
        self._loads = loads = Loads(storage, pipeline)
        self._aims = [aim for staging in loads.staged.values() for aim in staging.aim_once()]
        self._body = Body(storage, pipeline, loads)
        for node in pipeline.bodies[0]:
            self._body.add(node, emit, multiply)
        self._body.unpack_interleaved_sums()
        self._steps = self._body.steps()
        self._staging = sum(staging.registers for staging in loads.staged.values())
        computing = (Event(Do.STEP, i) for i, step in enumerate(self._steps) if step.computes)
        self._held = self._staging + int(peak_registers(self._steps, computing))

    def schedule(self) -> Schedule | None:
        """None if the loop lives in scratch memory, where an order would only lengthen its code."""
        kernel, held = self._kernel, self._held
        if held > REGISTERS_PER_LANE:
            return None
        has_neighbour = (
            kernel.most_workgroups >= 2 * kernel.arch.compute_units
            and 2 * self._plan.lds_bytes <= kernel.arch.lds_bytes
            and budget.leaves_half(held)
        )
        registers = budget.for_operands(kernel.threads, held) + held - self._staging
        machine = Machine(kernel.arch.pace, kernel.threads // WAVE, has_neighbour, registers)
        return schedule(self._steps, machine)

    def steps(self, order: Schedule) -> list[Step]:
        kernel, header = self._kernel, self._loads.header
        rounds = write_out(self._steps, order.events, self._peels)
        trips = header.extent - int(rounds.last is not None)
        body = tuple(self._round(rounds.steady, self._loads.done, not order.in_phases))
        certain = not kernel.facts.unproved(trips > 0)
        steps: list[Step] = [
            Nested(ir.with_loop(header, extent=trips), (body,), False, certain, self._unrolling())
        ]
        if order.staggered:
            wave = helpers.UNIFORM.value("int32", kernel.thread // WAVE)
            half = kernel.threads // WAVE // 2
            steps.insert(
                0, Work(ir.sequence([ir.when([wave >= half], BARE_BARRIER()), KEEP_ORDER()]))
            )
            steps += self._round(rounds.last or (), trips)
            steps.append(Work(ir.when([wave < half], BARE_BARRIER())))
        else:
            steps += self._round(rounds.last or (), trips)
        steps[:0] = self._filling(rounds.first)
        if rounds.last is not None and (unknown := kernel.facts.unproved(header.extent > 0)):
            branch = tirx.IfThenElse(unknown[0], tirx.Evaluate(0), tirx.Evaluate(0))
            steps = [Nested(branch, (tuple(steps), ()))]
        held = [self._held_sums()] * self._uses_agprs
        return [self._entry(rounds), *steps, *held, *self._loads.landing(), Barrier(after_lds=True)]

    def _filling(self, events: Sequence[Event]) -> Iterator[Step]:
        """The sums get their first values while the first trip's tiles are on their way."""
        loading = (e.is_step and not e.lead and self._steps[e.number].is_direct for e in events)
        cut = max((place + 1 for place, loads in enumerate(loading) if loads), default=0)
        early, late = (self._round(part, 0) for part in (events[:cut], events[cut:]))
        for step in (*early, self._held_sums(), *late):
            if isinstance(step, Work):
                step = replace(step, code=speculative(self._kernel, step.code))
            yield step

    def _entry(self, rounds: Rounds) -> Work:
        loads, body, header = self._loads, self._body, self._loads.header
        start = [*loads.declarations(), *body.before]
        # The compiler counts its waits exactly only if these loads are in the loop's own order.
        in_order = (body.parts[e.number].copy for e in rounds.first + rounds.steady if e.is_step)
        for copy in dict.fromkeys(copy for copy in in_order if copy in loads.staged):
            start += [*loads.into_registers(copy, 0), KEEP_ORDER()]
        start += [ir.substitute(t.aim(), {header.loop_var: header.min}) for t in body.staged]
        start += [*self._aims, *(transfer.conceal() for transfer in body.staged)]
        start += map(helpers.FETCH_ARGUMENT, self._kernel.tensors)
        code = speculative(self._kernel, ir.sequence(start))
        return Work(code, self._pipeline.inner_effects.accesses)

    @property
    def _has_vector_work(self) -> bool:
        return any(step.unit is Unit.VECTOR for step in self._steps)

    @property
    def _peels(self) -> bool:
        """A loop that may make no trip then needs a branch, which can double its registers."""
        fewest, _ = self._kernel.facts.bounds(self._loads.header.extent)
        cycles = fewest * sum(step.cycles for step in self._steps if step.unit is Unit.MATRIX)
        has_room = fewest > 0 or (not self._staging and budget.leaves_half(2 * self._held))
        return cycles <= _SHORT_LOOP and has_room and not self._has_vector_work

    @property
    def _uses_agprs(self) -> bool:
        """Whether a wave has a SIMD to itself, and needs more than its VGPRs."""
        return not budget.leaves_half(self._held) and self._kernel.threads <= SIMDS_PER_CU * WAVE

    def _held_sums(self) -> Work:
        def held(c: tirx.Buffer, at: range) -> tirx.Stmt:
            block = helpers.register_slice(ir.element_size(c), len(at), at.step)
            return helpers.HOLD_SUMS[block, self._uses_agprs](c, at[0])

        whole = (block for block in self._body.sums() if len(block[1]).bit_count() == 1)
        return Work(ir.sequence([*starmap(held, whole), KEEP_ORDER()]))

    def _unrolling(self) -> Callable[[tirx.For], tirx.Stmt] | None:
        """Moving on to a ring's next tile takes the vector unit, which may have better to do."""
        slots = self._pipeline.slots
        pays = self._has_vector_work and 1 < slots <= _MOST_UNROLLED
        return partial(in_rounds, slots) if pays else None

    def _round(self, events: Sequence[Event], done: Index, exact: bool = False) -> Iterator[Step]:
        """Leads count from `done` trips. Unless `exact`, the compiler mixes vector work."""
        loads, header, after_lds, is_open = self._loads, self._loads.header, False, False
        pinned = exact and self._has_vector_work
        refills = cache(lambda copy, lead: loads.refills(copy, done + lead))
        for event in events:
            part = self._body.parts[event.number] if event.is_step else None
            mixes = bool(part and part.step.unit is Unit.VECTOR and not exact)
            if is_open and not mixes:
                yield Work(KEEP_ORDER())
            if event.do is Do.BARRIER:
                yield Barrier(after_lds)
            elif part is None:
                yield Work(_control(event))
            else:
                if part.piece is None:
                    code = refills(part.copy, event.lead)[part.rank]
                else:
                    code = part.piece.written(event.do is Do.PACKED, pinned)
                    if event.lead or done is not loads.done:
                        code = ir.substitute(
                            code, {header.loop_var: header.min + done + event.lead}
                        )
                yield Work(ir.written_at(part.source, code)[0], part.shared)
                after_lds |= part.step.unit is Unit.LDS
            if not (is_open := mixes):
                yield Work(KEEP_ORDER())
        if is_open:
            yield Work(KEEP_ORDER())


def _control(event: Event) -> tirx.Stmt:
    if event.do is Do.TURN:
        return BARE_BARRIER()
    return (WAIT_FOR_LOADS if event.do is Do.LAND else SET_PRIORITY)[event.number]()
