"""Elementwise loops and reductions over planned fragments, and conversions between layouts.

Each fragment stays a TileLang fragment, grown to its padded shape. A thread indexes it with the
coordinates that thread 0 has in the same register, which its layout turns into a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.elementwise import Element, for_each, is_original
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.distribution import Distribution, Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.plan.team import Team
from tilelang_mfma.tileop.call import is_fragment
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.planning import KernelPlan
from tilelang_mfma.transform.tree import Node
from tilelang_mfma.transform.vectors import Vectors, mark

_PRIVATE = ("local", "local.var", "local.fragment")
_SMALLEST_SCRATCH = 256


@dataclass(frozen=True, eq=False)
class Stored:
    """A fragment as it is allocated."""

    buffer: tirx.Buffer
    distribution: Distribution
    original: tirx.Buffer
    """The user's fragment that this is, or is a copy of."""


@dataclass(frozen=True)
class Conversion:
    """A trip through LDS, for the plan's record."""

    buffer: str
    reason: str
    bytes: int
    depth: int


class Fragments:
    def __init__(self, plan: KernelPlan) -> None:
        self._plan, self._kernel = plan, plan.kernel
        self.allocated: list[Stored] = []
        self.stored = {
            buffer: self.allocate(buffer, found, True) for buffer, found in plan.fragments.items()
        }
        self.vectors = Vectors(plan.kernel, plan.tiles)
        self.conversions: list[Conversion] = []
        self.lds_room = 0
        """Bytes that a conversion may take at the statement being lowered."""
        self._scratch: dict[object, tirx.Buffer] = {}

    def allocate(
        self, like: tirx.Buffer, distribution: Distribution, reuse: bool = False
    ) -> Stored:
        buffer = like
        if not reuse or distribution.padded_shape != distribution.shape:
            name = like.name if reuse else f"{like.name}_converted"
            buffer = self._kernel.allocate(
                name, distribution.padded_shape, like.dtype, like.scope()
            )
        self.allocated.append(Stored(buffer, distribution, like))
        return self.allocated[-1]

    def scratch(
        self, node: Node, shape: Sequence[int], dtype: object, slot: object = None
    ) -> tirx.Buffer:
        """LDS for one statement's own use. Statements of one team take turns with it."""
        if self._kernel.rows_of_threads:
            raise ValueError(
                "this kernel picks tiles by threadIdx.y or .z and also needs to pass a fragment "
                "through LDS: use one-dimensional `threads`, and pick waves with `if tx < ...`"
            )
        key = (tuple(shape), str(dtype), node.place.team, slot, node.place.depth or id(node))
        if key not in self._scratch:
            self._scratch[key] = self._kernel.allocate("exchange", shape, dtype, "shared.dyn")
        return self._scratch[key]

    def holders(
        self, node: Node, fragment: tirx.Buffer, count: int
    ) -> Iterator[tuple[Index, list[tirx.PrimExpr]]]:
        """Who does a statement's work for a layout over `count` threads: (their rank, guards)."""
        here, thread = node.place.team, self._kernel.thread
        if count == here.block and not any(
            axis.digits for axis in self._plan.fragments[fragment].axes
        ):
            yield thread, []
            return
        teams = [here] if here.threads == count else self._plan.teams[fragment]
        for waves in (team.waves[: count // WAVE] for team in teams):
            if (
                here.members is None
                or not set(waves) <= set(here.waves)
                or len(waves) * WAVE < count
            ):
                raise ValueError(
                    f"{fragment.name} is spread over {count} threads, but is used under a "
                    "condition that leaves some out: copy it to shared memory outside the `if`"
                )
            team = Team(
                frozenset(t for w in waves for t in range(w * WAVE, (w + 1) * WAVE)), here.block
            )
            inside = tirx.any(*(tirx.EQ(thread // WAVE, wave) for wave in waves))
            yield team.rank(thread), [] if team.members == here.members else [inside]

    def over(
        self,
        node: Node,
        fragment: tirx.Buffer,
        distribution: Distribution,
        body: Callable[[Element, Index], tirx.Stmt],
        extents: Sequence[Index] | None = None,
    ) -> tirx.Stmt:
        """`for_each`, in the threads that hold the fragment. `body` also gets the thread's rank."""

        elements: list[tirx.Stmt] = []

        def element(rank: Index, found: Element) -> tirx.Stmt:
            elements.append(body(found, rank))
            return elements[-1]

        lanes = self.vectors.loop
        work = [
            device.when(
                guards,
                for_each(distribution, rank, partial(element, rank), lanes=lanes, extents=extents),
            )
            for rank, guards in self.holders(node, fragment, distribution.threads)
        ]
        return device.sequence([mark(*elements), *work])

    def loop(
        self,
        node: Node,
        distribution: Distribution,
        variables: Sequence[tirx.Var],
        extents: Sequence[Index],
        body: tirx.Stmt,
        held: Mapping[tirx.Buffer, tuple[Stored, bool]],
        register: tirx.Var | None = None,
    ) -> tirx.Stmt:
        """An elementwise body, with each fragment and whether its layout is exactly the loop's.

        If it is not, every thread holds all of it. `register` stands for the register's number.
        """
        firsts = {v: tirx.Var(v.name, v.dtype) for v in variables}

        def to(stored: Stored, exact: bool) -> ir.Redirect:
            return lambda at: (
                stored.buffer,
                [ir.substitute(i, firsts) for i in at] if exact else at,
            )

        body = ir.redirect(body, {buffer: to(*found) for buffer, found in held.items()})
        in_memory = any(b.scope() not in _PRIVATE for b in ir.Effects.of(body).buffers)

        def iteration(element: Element, rank: Index) -> tirx.Stmt:
            values = dict(
                zip(
                    (*variables, *firsts.values()),
                    (*element.coordinates, *element.first),
                    strict=True,
                )
            )
            if register is not None:
                values[register] = distribution.register(element.positions)
            once = is_original(distribution, rank) if in_memory else []
            return ir.substitute(_only_in(once, ir.renewed(body)), values)

        anchor = self._plan.graph.loops[node].uses[0].fragment.key
        return self.over(node, anchor, distribution, iteration, extents)

    def note(self, node: Node, fragment: Stored, reason: str) -> None:
        if not node.place.repeat:
            size = prod(fragment.distribution.shape) * element_size(fragment.buffer)
            self.conversions.append(
                Conversion(fragment.original.name, reason, size, node.place.depth)
            )

    def move(
        self,
        node: Node,
        fragment: Stored,
        place: Callable[
            [Sequence[Index]], tuple[tirx.Buffer, Sequence[Index], list[tirx.PrimExpr]]
        ],
        *,
        out: bool,
    ) -> tirx.Stmt:
        """Write a fragment out to LDS, or read it in. `place` gives a home and guards."""

        def element(found: Element, rank: Index) -> tirx.Stmt:
            buffer, at, guards = place(found.coordinates)
            if out:
                copy = ir.store(buffer, at, ir.load(fragment.buffer, found.first))
                return device.when(guards + is_original(fragment.distribution, rank), copy)
            return device.when(guards, ir.store(fragment.buffer, found.first, ir.load(buffer, at)))

        return self.over(node, fragment.original, fragment.distribution, element)

    def mirror(self, node: Node, fragment: Stored) -> tuple[tirx.Buffer, tirx.Stmt, tirx.Stmt]:
        """A copy in LDS, the statement that fills it, and the one that reads it back."""
        buffer = self.scratch(
            node, fragment.distribution.shape, fragment.buffer.dtype, fragment.original.name
        )
        out, back = (
            self.move(node, fragment, lambda at: (buffer, at, []), out=way) for way in (True, False)
        )
        return buffer, device.sequence([_in_turn(out), device.barrier()]), _in_turn(back)

    def convert(self, node: Node, source: Stored, target: Stored) -> tirx.Stmt:
        """Through LDS, in several rounds if there is no room for the whole fragment."""
        *rows, columns = source.distribution.shape
        size = element_size(source.buffer)
        pitch = columns + (WIDEST // size if rows and columns * size % (2 * WIDEST) == 0 else 0)
        total, capacity = (
            prod(rows) * pitch,
            max(self.lds_room, _SMALLEST_SCRATCH) // WIDEST * WIDEST // size,
        )
        rounds = ceil_div(total, capacity)
        buffer = self.scratch(node, [min(total, capacity)], source.buffer.dtype)

        def one_round(number: Index) -> tirx.Stmt:
            def place(
                at: Sequence[Index],
            ) -> tuple[tirx.Buffer, Sequence[Index], list[tirx.PrimExpr]]:
                flat: Index = 0
                for index, extent in zip(at, (*rows, pitch), strict=True):
                    flat = flat * extent + index
                if rounds == 1:
                    return buffer, [flat], []
                return buffer, [flat % capacity], [tirx.EQ(number, flat // capacity)]

            out, back = (
                self.move(node, source, place, out=True),
                self.move(node, target, place, out=False),
            )
            return _in_turn(out, back)

        return device.loop(rounds, one_round, tirx.ForKind.SERIAL)


def _in_turn(*steps: tirx.Stmt) -> tirx.Stmt:
    """A barrier before each, so that every wave has finished the one before."""
    return device.sequence(part for step in steps for part in (device.barrier(), step))


def _only_in(once: list[tirx.PrimExpr], body: tirx.Stmt) -> tirx.Stmt:
    """Replicas must all update their registers, but only one of them may write memory."""

    def guard(stmt: tirx.Stmt) -> tirx.Stmt | None:
        effects = ir.Effects.of(stmt)
        shared = [a.buffer for a in effects.accesses if a.buffer.data in effects.writes]
        return (
            device.when(once, stmt)
            if any(b.scope() not in _PRIVATE for b in shared)
            and not (isinstance(stmt, tirx.BufferStore) and is_fragment(stmt.buffer))
            else None
        )

    return ir.rewrite(body, guard, "BufferStore", "Evaluate") if once else body
