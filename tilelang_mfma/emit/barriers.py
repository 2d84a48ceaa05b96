"""Puts a barrier wherever some way through the kernel leads from work to work that clashes with it.

`s_barrier` counts every wave, so one in a branch that only some threads enter would pair with
whichever the others reach next. All threads therefore go through such a branch, masked:

    if c: a; barrier; b    becomes    m = c; (if m: a); barrier; (if m: b)

A loop that threads leave at different times goes on, in the same way, until a vote ends it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.device import ir
from tilelang_mfma.emit.items import (
    Barrier,
    Item,
    Nested,
    Work,
    as_written,
    barriers,
    leaves,
    under,
)
from tilelang_mfma.program.uniformity import Uniformity

Pending = frozenset[Work]
"""What may have run since the last barrier."""


@dataclass(frozen=True)
class Placer:
    clashes: Callable[[Work, Work], bool]
    _carried: dict[Nested, Pending] = field(default_factory=dict)
    """For each loop that has its own barriers already: what one iteration leaves to the next."""

    def block(
        self, items: Sequence[Item], pending: Pending, at_breaks: set[Work]
    ) -> tuple[tuple[Item, ...], Pending]:
        placed: list[Item] = []
        for item in items:
            if isinstance(item, Nested):
                place = self._loop if item.is_loop else self._branch
                parts, pending = place(item, pending, at_breaks)
                placed += parts
                continue
            if isinstance(item, Work) and any(self.clashes(work, item) for work in pending):
                placed.append(Barrier())
                pending = frozenset()
            placed.append(item)
            if isinstance(item, Barrier):
                pending = frozenset()
            elif item.breaks:
                at_breaks |= pending
            elif any(access.in_memory for access in item.touches):
                pending |= {item}
        return tuple(placed), pending

    def _branch(
        self, item: Nested, pending: Pending, at_breaks: set[Work]
    ) -> tuple[list[Item], Pending]:
        bodies, after = [], Pending()
        for body in item.bodies:
            placed, left = self.block(body, pending, at_breaks)
            bodies.append(placed)
            # Where threads part, both sides run, one after the other.
            pending, after = (left, left) if item.diverges else (pending, after | left)
        return [replace(item, bodies=tuple(bodies))], after

    def _loop(self, item: Nested, pending: Pending, _: set[Work]) -> tuple[list[Item], Pending]:
        """Places barriers for one iteration, then the next. Earlier work is settled before it."""
        body, carried = item.bodies[0], self._carried.get(item)
        if carried is None:
            body, carried = self.block(body, frozenset(), set())
            body, carried = self.block(body, carried, set())
        entered, after = self.block(body, pending | carried, at_breaks := set[Work]())
        ahead: list[Item] = []
        if barriers(entered) > barriers(body):
            ahead, pending = [Barrier()], frozenset()
            body, after = self.block(body, carried, at_breaks := set())
        skipped = frozenset() if item.is_entered else pending
        self._carried[placed := replace(item, bodies=(body,))] = carried
        return [*ahead, placed], after | at_breaks | skipped

    def users_own(self, branch: Nested) -> Work:
        """Leaves two sides that meet at the user's barriers to run side by side, as written."""
        if any(barriers(self.block(s, frozenset(), set())[0]) > barriers(s) for s in branch.bodies):
            raise ValueError(
                "both sides of a branch on the thread index call T.sync_threads, so they run side "
                "by side, but one needs a barrier that it lacks: add a T.sync_threads to both "
                "sides there, or remove those in the branch and we place them all"
            )
        return as_one(branch)


def as_one(item: Nested) -> Work:
    touches = [a for work in leaves([item]) if isinstance(work, Work) for a in work.touches]
    return Work(as_written([item]), touches)


@dataclass(frozen=True)
class Masker:
    """Writes items so that every thread meets every barrier."""

    uniformity: Uniformity
    mask: tuple[tirx.PrimExpr, ...] = ()
    alive: tirx.Buffer | None = None
    """What a `break` clears, in a loop that is ended by a vote."""

    def block(self, items: Sequence[Item]) -> tirx.Stmt:
        return ir.sequence(part for item in items for part in self._item(item))

    def _item(self, item: Item) -> Iterator[tirx.Stmt]:
        if isinstance(item, Barrier):
            yield as_written([item])
        elif isinstance(item, Work):
            yield self._work(item)
        elif not barriers([item]) and not (self.alive is not None and _breaks([item])):
            yield ir.when(self.mask, as_written([item]))
        elif item.is_loop and (item.diverges or (self.mask and _breaks(item.bodies[0]))):
            yield from self._voted(item)
        elif not item.diverges:
            inner = replace(self, alive=None) if item.is_loop else self
            yield item.around(*map(inner.block, item.bodies))
        else:
            taken = ir.array("taken", 1, "bool")
            yield tirx.AllocBuffer(taken)
            yield ir.store(taken, [0], ir.provided(self.mask, item.header.condition))
            for body, test in zip(item.bodies, (taken[0], tirx.Not(taken[0])), strict=True):
                yield replace(self, mask=(*self.mask, test)).block(body)

    def _work(self, work: Work) -> tirx.Stmt:
        code = work.code
        if work.breaks and self.alive is not None:
            code = ir.store(self.alive, [0], 0)
        if not isinstance(code, tirx.Bind):
            return under(self.mask, code)
        # The masked threads need the uniform values, to follow the others.
        varies = code.var in self.uniformity.varying and str(code.var.dtype) != "handle"
        return tirx.Bind(code.var, ir.provided(self.mask, code.value)) if varies else code

    def _voted(self, loop: Nested) -> Iterator[tirx.Stmt]:
        header, alive = loop.header, ir.array("alive", 1, "bool")
        yield tirx.AllocBuffer(alive)
        yield ir.store(alive, [0], tirx.all(tirx.const(True), *self.mask))
        body = [Masker(self.uniformity, (alive[0],), alive).block(loop.bodies[0])]
        if isinstance(header, tirx.For):
            count = ir.array("count", 1, header.loop_var.dtype)
            yield from (tirx.AllocBuffer(count), ir.store(count, [0], 0))
            condition = count[0] < header.extent
            start = tirx.Bind(header.loop_var, header.min + count[0])
            body = [start, *body, ir.store(count, [0], count[0] + 1)]
        else:
            condition = header.condition
        anyone = tirx.call_intrin("int32", Op.get("tl.syncthreads_or"), alive[0].astype("int32"))
        vote = [
            ir.store(alive, [0], ir.provided([alive[0]], condition)),
            ir.when([anyone == 0], tirx.Evaluate(tirx.call_intrin("void", "tirx.break_loop"))),
        ]
        yield tirx.While(tirx.const(True), ir.sequence([*vote, *body]))


def _breaks(items: Sequence[Item]) -> bool:
    """Whether they may leave the loop around them."""
    return any(isinstance(item, Work) and item.breaks for item in leaves(items, into_loops=False))
