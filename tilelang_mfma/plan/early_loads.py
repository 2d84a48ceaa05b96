"""Sends ahead what a pipelined loop's elementwise statements load, and the loop does not feed.

Each load is split off, and prefetched with the conditions around it. One that is the same in every
iteration is made before the loop.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan.budget import FOR_VALUES, Budget
from tilelang_mfma.plan.pipelines import Pipeline, Verdict, why_in_order
from tilelang_mfma.plan.pressure import Pressure
from tilelang_mfma.plan.routes import served
from tilelang_mfma.plan.splitting import Split, splits_of, without_loads
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.copies import Copy, as_copy
from tilelang_mfma.program.feeding import Feeding, may_speculate, pipelined_loops
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Branch, Map, Node, replaced

Conditions = tuple[tirx.PrimExpr, ...]


@dataclass(frozen=True, eq=False)
class _Early:
    split: Split
    statement: Node
    """The node of the loop's own body that has the load."""
    conditions: Conditions
    moves: bool
    """Whether it changes with the iteration."""


@dataclass(frozen=True)
class EarlyLoads:
    """Rewrites the loops, and adds to `fragments` and `verdicts`."""

    program: Program
    budget: Budget
    transposed: Collection[tirx.Var]
    """The tiles that only a `Copy` fills well."""
    fragments: MutableMapping[tirx.Buffer, Distribution]
    verdicts: MutableMapping[tirx.Var, list[Verdict]]

    def block(self, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        kernel, made = self.program.kernel, dict[Node, list[Node]]()
        for feeding in pipelined_loops(kernel, nodes):
            loop = feeding.loop
            if loop.place.repeat or kernel.facts.bounds(loop.header.extent)[1] <= 1:
                continue
            if found := [
                x for node in loop.bodies[0] for x in self._found(feeding, node, node, ())
            ]:
                held = Pressure(nodes, self.budget, self.fragments).held(loop)
                notes = self.verdicts[loop.header.loop_var]
                made[loop] = self._rewritten(feeding, list(self._chosen(found, held, notes)))
        return replaced(nodes, made)

    def _found(
        self, feeding: Feeding, statement: Node, node: Node, conditions: Conditions | None
    ) -> Iterator[_Early]:
        """Finds the loads in a node. `conditions` are those around it, if they are known."""
        if isinstance(node, Branch):
            test = node.header.condition
            is_known = feeding.is_known(test) and not node.effects.fragments
            for body, holds in zip(node.bodies, (test, tirx.Not(test)), strict=True):
                known = (*conditions, holds) if is_known and conditions is not None else None
                yield from (x for n in body for x in self._found(feeding, statement, n, known))
        if not (type(node) is Map or (isinstance(node, Copy) and not node.prefetched)):
            return
        variable = feeding.loop.header.loop_var

        def can_move(load: tirx.BufferLoad) -> bool:
            is_sure = conditions is not None and ir.mentions(load, [variable])
            is_safe = is_sure or may_speculate(feeding.kernel, load)
            return is_safe and feeding.is_known(load, node.variables)

        if node.effects.writes.isdisjoint(self.transposed):
            for split in splits_of(self.program, node, can_move):
                yield _Early(split, statement, conditions or (), ir.mentions(split.old, [variable]))

    def _chosen(self, found: Sequence[_Early], held: int, notes: list[Verdict]) -> Iterator[_Early]:
        """Hands out the loop's spare registers, to the smallest loads first."""
        room = max(self.budget.spare(held), FOR_VALUES)
        for early in sorted(found, key=lambda early: early.split.registers):
            count, stores = early.split.registers, early.split.user.effects.accesses
            names = [a.storage.name for a in stores if a.writes and a.in_lds]
            names = names or [early.split.old.buffer.name]
            route, reason = None, f"it would take {count} registers, and about {room} are free"
            if count <= room:
                when = "one iteration ahead" if early.moves else "before the loop"
                route, reason, room = "registers", f"{when}, in {count} registers", room - count
                yield early
            notes[:] = [note for note in notes if note.buffer not in names]
            notes += [Verdict(name, route, reason) for name in dict.fromkeys(names)]

    def _rewritten(self, feeding: Feeding, chosen: Sequence[_Early]) -> list[Node]:
        loop, splits = feeding.loop, [early.split for early in chosen]
        self.fragments.update((split.new.buffer, split.layout) for split in splits)
        users = {
            s.user: [without_loads(s.user, [t for t in splits if t.user is s.user])] for s in splits
        }
        body: list[Node] = []
        for node in loop.bodies[0]:
            body += [self._copy(loop.header, x) for x in chosen if x.moves and x.statement is node]
            body += replaced([node], users)
        result = replace(loop, bodies=(tuple(body),))
        if any(early.moves for early in chosen) and not isinstance(result, Pipeline):
            result = replace(Pipeline.of(result), obstacle=why_in_order(Pipeline.of(result)))
        before = (early.split.fill for early in chosen if not early.moves)
        return [*(fill.placed(depth=loop.place.depth) for fill in before), result]

    def _copy(self, header: tirx.For, early: _Early) -> Copy:
        """Makes a copy of buffer loads if they serve every iteration, and else a gather."""
        fill, facts = early.split.fill, self.program.kernel.facts
        target, value = fill.body.buffer, fill.body.value
        for condition in reversed(early.conditions):
            value = ir.provided([condition], value)
        fill = replace(fill, body=ir.store(target, fill.variables, value))
        loop = fill.place, fill.variables, fill.extents, fill.body
        copy = Copy(*loop, Region.of(target), value, (), ())
        if (known := as_copy(self.program, fill)) and known.reads:
            route, count = served(facts, header, known, False, True) or (copy, 0)
            copy = route if ir.is_zero(facts.simplify(header.extent - count)) else copy
        return replace(copy, layout=fill.layout, ahead=1)
