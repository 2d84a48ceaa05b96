"""Which parameters of a function may be given the same memory.

Lowering assumes that none are: it marks them `__restrict__`, prefetches one past a store to
another, and puts no barrier between them. This finds the calls that are right all the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import takewhile
from typing import Any

import z3
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Access, Effects
from tilelang_mfma.program.instances import Instance, Question
from tilelang_mfma.program.statements import Kind, Level, Nest, Statement, Statements

Touch = tuple[Statement, Access]


class Sharing(str, Enum):
    """How a source may share memory with a parameter that is written, its target."""

    ANY = "any"
    """No launch uses both, or the kernel is lowered for their overlap."""
    IN_PLACE = "in place"
    """They may be the same view. Each store depends on the loads of its element."""
    COPY = "copy"
    """They may be the same view, as no element is loaded once it has been stored.

    The machine code may load it later than written, so the kernel needs a copy of the source.
    """
    NONE = "none"


class Aliasing:
    """Parameters are known by their positions."""

    def __init__(self, function: tirx.PrimFunc) -> None:
        self._function, self._statements = function, Statements(function)
        buffers = function.buffer_map
        self._storage = [buffers[p].data if p in buffers else p for p in function.params]
        self._changed = {v for s in self._statements.all for v in s.effects.writes}
        self.written = [i for i, data in enumerate(self._storage) if data in self._changed]

    def sharing(self, source: int, target: int) -> Sharing:
        pair = self._storage[source], self._storage[target]
        notes = (block.annotations for block in ir.nodes(self._function.body, tirx.SBlock))
        if {*pair} <= {data for note in notes for data in note.get("tl.non_restrict_params", ())}:
            return Sharing.ANY
        reads, touches = (list(self._touches(data)) for data in pair)
        writes = [touch for touch in touches if touch[1].writes]
        if source in self.written:
            return Sharing.NONE if _in_one_launch(reads, touches) else Sharing.ANY
        if not _in_one_launch(reads, writes):
            return Sharing.ANY
        if any(self._may_follow(read, write) for read in reads for write in writes):
            return Sharing.NONE
        is_pointwise = len(writes) == 1 and self._is_pointwise(pair[0], writes[0])
        return Sharing.IN_PLACE if is_pointwise and not self._repeats(writes[0]) else Sharing.COPY

    def _touches(self, storage: tirx.Var) -> Iterator[Touch]:
        for statement in self._statements.all:
            accesses = statement.effects.accesses
            yield from ((statement, a) for a in accesses if a.storage.same_as(storage))

    def _meeting(self, first: Touch, second: Touch) -> tuple[Question, Instance, Instance]:
        """Runs of the two statements in which they touch one element."""
        buffers = self._function.buffer_map.values()
        sizes = Effects.of(*(n for buffer in buffers for n in (*buffer.shape, *buffer.strides)))
        arguments = {*self._function.params, *sizes.variables}
        question = Question(self._statements, arguments, {*self._storage} - self._changed)
        a, b = Instance(question, first[0]), Instance(question, second[0])
        if self._are_alike(first[1], second[1]):
            pairs = zip(a.element(first[1]), b.element(second[1]), strict=True)
            question.facts += [i == j for i, j in pairs]
        return question, a, b

    def _are_alike(self, a: Access, b: Access) -> bool:
        """Whether they touch one element just where their subscripts are equal."""
        if a.indices is None or b.indices is None or len(a.indices) != len(b.indices):
            return False
        declared = self._function.buffer_map.values()
        if all(any(x.buffer.same_as(buffer) for buffer in declared) for x in (a, b)):
            return True
        first, second = (
            (x.dtype.bits * x.dtype.lanes, x.elem_offset, *x.shape, *ir.strides_of(x))
            for x in (a.buffer, b.buffer)
        )
        return all(map(ir.same, first, second))

    def _have_one_subscript(self, a: Access, b: Access) -> bool:
        return self._are_alike(a, b) and all(map(_equal, a.indices or (), b.indices or ()))

    def _may_follow(self, read: Touch, write: Touch) -> bool:
        """Whether the read may come after a write of its element, or in another workgroup.

        Workgroups that write the very subscripts that they read have a race already if they share
        an element, unless one waits for another. So rows from a table need not be known to differ.
        """
        question, reader, writer = self._meeting(read, write)
        waits = any(level.bound is None for s in self._statements.all for level in s.nest)
        is_first = read[0].position <= write[0].position
        is_own = is_first and not waits and self._have_one_subscript(read[1], write[1])
        precedes = z3.BoolVal(is_first, question.context)
        shared = list(takewhile(write[0].nest.__contains__, read[0].nest))
        for level in reversed(shared):
            if level.kind in (Kind.SERIAL, Kind.WORKGROUP):
                a, b = reader.number(level.variable), writer.number(level.variable)
                if level.kind is Kind.SERIAL:
                    precedes = z3.If(a == b, precedes, a < b)
                else:
                    precedes = z3.If(a == b, precedes, is_own)
        if _are_opposite(read[0].nest[len(shared) :], write[0].nest[len(shared) :]):
            question.facts.append(_differ(question, reader, writer, shared, read[1], write[1]))
        return question.is_possible(z3.Not(precedes))

    def _repeats(self, write: Touch) -> bool:
        """Whether two runs of the statement may write one element."""
        question, a, b = self._meeting(write, write)
        return question.is_possible(_differ(question, a, b, write[0].nest, write[1]))

    def _is_pointwise(self, source: tirx.Var, write: Touch) -> bool:
        """Whether an element of the source reaches no memory but the same element of the target.

        A load that the store does not wait for is then never used, in whatever thread it is.
        """
        last, stored = write
        body = [s for s in self._statements.all if s.launch is last.launch]
        in_loop = bool(last.levels(Kind.SERIAL))
        if in_loop and any(statement.effects.calls for statement in body):
            return False
        holders = {source: last}
        """Each tile or name that holds its values, and the first statement to set it."""
        for statement in body:
            effects = statement.effects
            bounds = Effects.of(
                *(level.bound for level in statement.nest if level.bound is not None)
            )
            if holders.keys().isdisjoint(effects.reads | effects.variables | bounds.variables):
                continue
            if effects.calls or not _run_alike(statement, last):
                return False
            for access in effects.accesses:
                if access.storage.same_as(source):
                    is_plain = self._have_one_subscript(access, stored)
                elif access is not stored and (access.writes or access.storage in holders):
                    is_plain = _is_at_own_place(statement, access)
                    holders.setdefault(access.storage, statement)
                else:
                    continue
                if not is_plain:
                    return False
            if statement.defines is not None:
                holders[statement.defines] = statement
        del holders[source]
        tiles = [{a.buffer for _, a in self._touches(data)} for data in holders]
        is_carried = in_loop and any(
            statement.position <= first.position
            or not {*first.levels(Kind.BRANCH)} <= {*statement.nest}
            for statement in body
            for data, first in holders.items()
            if data in statement.effects.reads
        )
        return not is_carried and all(len(views) <= 1 for views in tiles)


def _in_one_launch(first: list[Touch], second: list[Touch]) -> bool:
    """A pointer that host code makes may be used in any."""
    a, b = ({statement.launch for statement, _ in touches} for touches in (first, second))
    return bool(a and b and (a & b or None in a | b))


def _differ(
    question: Question, a: Instance, b: Instance, nest: Sequence[Level], *by: Access
) -> Any:
    """That they are two runs of the nest. Threads share a parallel loop, unless it names them."""
    threads = [level.variable for level in nest if level.kind is Kind.THREAD]
    named = [index for access in by for index in access.indices or ()]
    is_shared = any(level.kind is Kind.PARALLEL for level in nest)
    ignored = {*threads} if is_shared and not any(ir.mentions(x, threads) for x in named) else set()
    variables = (x.variable for x in nest if x.variable is not None and x.variable not in ignored)
    return z3.Or(
        z3.BoolVal(False, question.context), *(a.number(v) != b.number(v) for v in variables)
    )


def _are_opposite(first: Nest, second: Nest) -> bool:
    """Whether the first starts with the `else` of the `if` that the second starts with."""
    if not (first and second and first[0].kind is second[0].kind is Kind.BRANCH):
        return False
    return isinstance(first[0].bound, tirx.Not) and bool(first[0].bound.a.same_as(second[0].bound))


def _equal(a: Any, b: Any) -> bool:
    is_scalar = a.dtype.lanes == b.dtype.lanes == 1
    return ir.same(a, b) or (is_scalar and ir.is_zero(ir.plain(a - b)))


def _run_alike(a: Statement, b: Statement) -> bool:
    """Whether they are in the same serial loops, and have parallel axes of the same lengths."""
    first, second = ([level.bound for level in s.levels(Kind.PARALLEL)] for s in (a, b))
    same_axes = len(first) == len(second) and all(map(_equal, first, second))
    return same_axes and a.levels(Kind.SERIAL) == b.levels(Kind.SERIAL)


def _is_at_own_place(statement: Statement, access: Access) -> bool:
    """Whether it is to a tile, and its subscripts are just the statement's parallel axes."""
    if access.indices is None or not (access.in_lds or access.in_fragment):
        return False
    axes = [level.variable for level in statement.levels(Kind.PARALLEL)]
    sizes = zip(access.indices, access.buffer.shape, strict=True)
    indices = [index for index, size in sizes if not ir.same(size, 1)]
    return len(indices) == len(axes) and all(map(_equal, indices, axes))
