"""Takes the loads that a loop does not feed out of its elementwise statements, to go ahead.

Each becomes a copy into a fragment that lies as the statement needs it. That copy is prefetched,
or made before the loop if every iteration would load the same:

    c[i, j] += p[i, j] * S[k, j // 32]    ->    s[q] = S[k, q]    (an iteration ahead)
                                                c[i, j] += p[i, j] * s[j // 32]
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan.budget import FOR_VALUES, Budget, registers
from tilelang_mfma.plan.pipelines import Pipeline, Remainder, Verdict, why_in_order
from tilelang_mfma.plan.pressure import Pressure
from tilelang_mfma.plan.routes import served
from tilelang_mfma.plan.subscripts import Subscript, Term, wanted
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.copies import Copy, as_copy
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.feeding import Feeding, pipelined_loops
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Branch, Map, Node, expand, replaced

Conditions = tuple[tirx.PrimExpr, ...]


@dataclass(frozen=True, eq=False)
class _Load:
    """A statement's load, the fragment that can take its place, and the loop that fills that."""

    user: Map
    old: tirx.BufferLoad
    new: tirx.BufferLoad
    fill: Map
    moves: bool
    """Whether it changes with the iteration."""

    @property
    def registers(self) -> int:
        assert self.fill.layout is not None
        return registers([self.fill.layout.registers], ir.element_size(self.new.buffer))


class EarlyLoads:
    """Rewrites the pipelined loops, and adds the new fragments to `fragments`."""

    def __init__(
        self,
        program: Program,
        budget: Budget,
        fragments: MutableMapping[tirx.Buffer, Distribution],
        verdicts: MutableMapping[tirx.Var, list[Verdict]],
    ) -> None:
        self._program, self._kernel, self._budget = program, program.kernel, budget
        self._fragments, self._verdicts = fragments, verdicts

    def block(self, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        made: dict[Node, list[Node]] = {}
        for feeding in pipelined_loops(self._kernel, nodes):
            loop, facts = feeding.loop, self._kernel.facts
            is_rare = loop.place.repeat or isinstance(loop, Remainder)
            if is_rare or facts.bounds(loop.header.extent)[1] <= 1:
                continue
            found = [(n, x) for n in loop.bodies[0] for x in self._loads(feeding, n, ())]
            held = Pressure(nodes, self._budget, self._fragments).held(loop) if found else 0
            if chosen := self._chosen(feeding, found, held):
                made[loop] = self._rewritten(feeding, chosen)
        return replaced(nodes, made)

    def _chosen(
        self, feeding: Feeding, found: Sequence[tuple[Node, _Load]], held: int
    ) -> list[tuple[Node, _Load]]:
        """Hands out the loop's spare registers, to the smallest loads first."""
        loop, chosen = feeding.loop, []
        room, notes = (
            max(self._budget.spare(held), FOR_VALUES),
            self._verdicts[loop.header.loop_var],
        )
        for node, load in sorted(found, key=lambda entry: entry[1].registers):
            name, count = load.old.buffer.name, load.registers
            if count > room:
                reason = f"it would take {count} registers, and about {room} are free"
                notes.append(Verdict(name, None, reason))
                continue
            when = "one iteration ahead" if load.moves else "before the loop"
            written = {a.storage.name for a in load.user.effects.accesses if a.writes and a.in_lds}
            notes[:] = [note for note in notes if note.route or note.buffer not in written]
            notes += [
                Verdict(n, "registers", f"{when}, in {count} registers") for n in written or [name]
            ]
            chosen.append((node, load))
            room -= count
        notes[:] = dict.fromkeys(notes)
        return chosen

    def _rewritten(self, feeding: Feeding, chosen: Sequence[tuple[Node, _Load]]) -> list[Node]:
        loop = feeding.loop

        def reading(node: Node) -> list[Node]:
            if not (own := [load for _, load in chosen if load.user is node]):
                return [node]

            def held(old: tirx.BufferLoad) -> tirx.BufferLoad | None:
                return next((load.new for load in own if ir.same(load.old, old)), None)

            user = own[0].user
            body = ir.rewrite(user.body, held, "BufferLoad", outermost=True)
            plain = Map(user.place, user.variables, user.extents, body)
            return [replace(plain, given=user.given, layout=user.layout, once=user.once)]

        before, body = list[Node](), list[Node]()
        for node in loop.bodies[0]:
            for load in (load for holder, load in chosen if holder is node):
                assert load.fill.layout is not None
                self._fragments[load.new.buffer] = load.fill.layout
                if load.moves:
                    body.append(self._prefetched(loop.header, load.fill))
                else:
                    before.append(load.fill.placed(depth=loop.place.depth))
            body += expand([node], reading)
        result = replace(loop, bodies=(tuple(body),))
        if len(before) < len(chosen) and not isinstance(result, Pipeline):
            result = Pipeline.of(result)
            result = replace(result, obstacle=why_in_order(result))
        return [*before, result]

    def _prefetched(self, header: tirx.For, fill: Map) -> Copy:
        """Makes a copy of buffer loads if they serve every iteration, and else a gather."""
        value = fill.body.value
        copy = Copy(
            fill.place,
            fill.variables,
            fill.extents,
            fill.body,
            Region.of(fill.body.buffer),
            value,
            (),
            (),
        )
        if (known := as_copy(self._program, fill)) and known.reads:
            route, count = served(self._kernel.facts, header, known, False, True) or (copy, 0)
            copy = route if ir.is_zero(self._kernel.facts.simplify(header.extent - count)) else copy
        return replace(copy, layout=fill.layout, ahead=1)

    def _loads(
        self, feeding: Feeding, node: Node, conditions: Conditions | None
    ) -> Iterator[_Load]:
        """Finds the loads in a statement. `conditions` are those around it, if they are known."""
        if isinstance(node, Branch):
            test = node.header.condition
            is_known = feeding.is_known(test) and not node.effects.fragments
            for body, holds in zip(node.bodies, (test, tirx.Not(test)), strict=True):
                within = (*conditions, holds) if is_known and conditions is not None else None
                yield from (x for inner in body for x in self._loads(feeding, inner, within))
        elif isinstance(node, Map) and self._is_plain(node):
            found: list[tirx.BufferLoad] = []
            pointed = {a.storage for a in node.effects.accesses if a.indices is None or a.writes}
            is_certain = conditions is not None and not ir.nodes(node.body, _BRANCHES)
            is_certain &= ir.CHOICE not in map(ir.op_name, ir.nodes(node.body, tirx.Call))

            def note(load: tirx.BufferLoad) -> tirx.BufferLoad | None:
                is_tensor = self._kernel.is_plain_tensor(load.buffer) and load.dtype.lanes == 1
                if not (is_tensor and ir.is_movable(load.buffer)) or load.buffer.data in pointed:
                    return None
                if not feeding.is_known(load, node.variables) or Effects.of(load).fragments:
                    return None
                if not (is_certain or feeding.may_speculate(load)):
                    return None
                found.extend([load] * (not any(ir.same(load, other) for other in found)))
                return load

            ir.rewrite(node.body, note, "BufferLoad", outermost=True)
            yield from filter(
                None, (self._split(feeding, node, x, conditions or ()) for x in found)
            )

    def _is_plain(self, node: Map) -> bool:
        is_static = all(isinstance(extent, int) for extent in node.extents)
        is_late = type(node) is Map or (isinstance(node, Copy) and not node.prefetched)
        return is_late and is_static and node.place.group.everyone and node.layout is not None

    def _split(
        self, feeding: Feeding, node: Map, load: tirx.BufferLoad, conditions: Conditions
    ) -> _Load | None:
        assert node.layout is not None
        terms, spans, at, value = [], dict[tirx.Var, int](), [], load
        for number, (variable, extent) in enumerate(zip(node.variables, node.extents, strict=True)):
            if ir.mentions(load, [variable]):
                divisor, own = (
                    self._divisor(node, load, variable, extent),
                    tirx.Var(variable.name, "int32"),
                )
                terms.append(Subscript((Term(1, number, divisor),)))
                at.append(variable // divisor if divisor > 1 else variable)
                spans[own], value = (
                    extent // divisor,
                    ir.substitute(value, {variable: own * divisor}),
                )
        if not spans or (layout := wanted(terms, tuple(spans.values()), node.layout)) is None:
            return None
        facts = self._kernel.facts.with_loops([*spans], [*spans.values()])
        value = ir.load(load.buffer, [facts.simplify(index) for index in value.indices])
        fragment = tirx.decl_buffer(
            layout.shape, load.dtype, load.buffer.name, scope="local.fragment"
        )
        moves = ir.mentions(value, [feeding.loop.header.loop_var])
        if not (moves or feeding.may_speculate(load)):
            return None
        for condition in reversed(conditions) if moves else ():
            value = ir.provided([condition], value)
        body = ir.store(fragment, [*spans], value)
        fill = Map(node.place, tuple(spans), tuple(spans.values()), body, layout=layout)
        return _Load(node, load, ir.load(fragment, at), fill, moves)

    def _divisor(self, node: Map, load: tirx.BufferLoad, variable: tirx.Var, extent: int) -> int:
        """Counts the neighbours along an axis that load the same element."""
        divisor, group, member = 1, *ir.variables(2)
        facts = self._kernel.facts.with_loops(node.variables, node.extents)
        while extent % (2 * divisor) == 0:
            inside = facts.with_loops([group, member], [extent // (2 * divisor), 2 * divisor])
            moved = {variable: group * (2 * divisor) + member}
            indices = (inside.simplify(ir.substitute(index, moved)) for index in load.indices)
            if any(ir.mentions(index, [member]) for index in indices):
                break
            divisor *= 2
        return divisor


_BRANCHES = tirx.IfThenElse | tirx.For | tirx.While | tirx.And | tirx.Or | tirx.Select
