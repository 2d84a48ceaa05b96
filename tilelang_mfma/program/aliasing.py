"""Decides which parameters of a function may be given the same memory.

Lowering assumes that none are: it marks them `__restrict__`, prefetches one past a store to
another, and puts no barrier between them. This finds the calls that are right all the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from itertools import takewhile
from typing import Any

import z3
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Access, Effects
from tilelang_mfma.program.instances import Instance, Question
from tilelang_mfma.program.statements import Level, Levels, Statement, Statements

AccessSite = tuple[Statement, Access]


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
    """Answers for one function. It takes parameters by their positions."""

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
        reads, sites = map(self._sites, pair)
        writes = [site for site in sites if site[1].writes]
        if source in self.written:
            return Sharing.NONE if _in_one_launch(reads, sites) else Sharing.ANY
        if not _in_one_launch(reads, writes):
            return Sharing.ANY
        if any(self._may_follow(read, write) for read in reads for write in writes):
            return Sharing.NONE
        is_pointwise = len(writes) == 1 and self._is_pointwise(pair[0], writes[0])
        return Sharing.IN_PLACE if is_pointwise and not self._repeats(writes[0]) else Sharing.COPY

    def _sites(self, storage: tirx.Var) -> list[AccessSite]:
        return [(s, access) for s in self._statements.all for access in s.effects.on(storage)]

    def _on_one_element(
        self, first: AccessSite, second: AccessSite
    ) -> tuple[Question, Instance, Instance]:
        """Sets up an instance of each statement, such that both touch the same element."""
        buffers = self._function.buffer_map.values()
        sizes = Effects.of(*(n for buffer in buffers for n in (*buffer.shape, *buffer.strides)))
        arguments = {*self._function.params, *sizes.variables}
        question = Question(self._statements, arguments, {*self._storage} - self._changed)
        a, b = Instance(question, first[0]), Instance(question, second[0])
        if self._index_alike(first[1], second[1]):
            pairs = zip(a.element(first[1]), b.element(second[1]), strict=True)
            question.constraints += [i == j for i, j in pairs]
        return question, a, b

    def _index_alike(self, a: Access, b: Access) -> bool:
        """Whether the accesses touch the same element exactly when their subscripts are equal."""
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
        return self._index_alike(a, b) and all(map(_equal, a.indices or (), b.indices or ()))

    def _may_follow(self, read: AccessSite, write: AccessSite) -> bool:
        """Whether the read may come after a write of its element, or in another workgroup.

        Workgroups that write the very subscripts that they read have a race already if they share
        an element, unless one waits for another. So rows from a table need not be known to differ.
        """
        question, reader, writer = self._on_one_element(read, write)
        waits = any(level.bound is None for s in self._statements.all for level in s.nest)
        is_first = read[0].position <= write[0].position
        is_own = is_first and not waits and self._have_one_subscript(read[1], write[1])
        precedes = z3.BoolVal(is_first, question.context)
        shared = list(takewhile(write[0].nest.__contains__, read[0].nest))
        for level in reversed(shared):
            if level.kind in ("serial", "workgroup"):
                a, b = reader.number(level.variable), writer.number(level.variable)
                precedes = z3.If(a == b, precedes, a < b if level.kind == "serial" else is_own)
        if _are_opposite(read[0].nest[len(shared) :], write[0].nest[len(shared) :]):
            question.constraints.append(_differ(reader, writer, shared, read[1], write[1]))
        return question.is_possible(z3.Not(precedes))

    def _repeats(self, write: AccessSite) -> bool:
        """Whether two instances of the statement may write the same element."""
        question, a, b = self._on_one_element(write, write)
        return question.is_possible(_differ(a, b, write[0].nest, write[1]))

    def _is_pointwise(self, source: tirx.Var, write: AccessSite) -> bool:
        """Whether an element of the source reaches no memory but the same element of the target.

        A load that the store does not wait for is then never used, in whatever thread it is.
        """
        last, stored = write
        body = [s for s in self._statements.all if s.launch is last.launch]
        in_loop = bool(last.levels("serial"))
        if in_loop and any(statement.effects.calls for statement in body):
            return False
        tainted = {source: last}
        """Each tile or name with values from the source, and the first statement to set it."""
        for statement in body:
            effects = statement.effects
            bounds = Effects.of(*(x.bound for x in statement.nest if x.bound is not None))
            if tainted.keys().isdisjoint(effects.reads | effects.variables | bounds.variables):
                continue
            if effects.calls or not _run_alike(statement, last):
                return False
            for access in effects.accesses:
                if access.storage.same_as(source):
                    is_plain = self._have_one_subscript(access, stored)
                elif access is not stored and (access.writes or access.storage in tainted):
                    is_plain = _is_elementwise(statement, access)
                    tainted.setdefault(access.storage, statement)
                else:
                    continue
                if not is_plain:
                    return False
            if statement.defines is not None:
                tainted[statement.defines] = statement
        del tainted[source]
        tiles = [{a.buffer for _, a in self._sites(data)} for data in tainted]
        is_loop_carried = in_loop and any(
            statement.position <= first.position
            or not {*first.levels("branch")} <= {*statement.nest}
            for statement in body
            for data, first in tainted.items()
            if data in statement.effects.reads
        )
        return not is_loop_carried and all(len(views) <= 1 for views in tiles)


def _in_one_launch(first: list[AccessSite], second: list[AccessSite]) -> bool:
    """Whether one launch makes accesses of both lists. Host code's pointers count for any."""
    a, b = ({statement.launch for statement, _ in sites} for sites in (first, second))
    return bool(a and b and (a & b or None in a | b))


def _differ(a: Instance, b: Instance, nest: Sequence[Level], *by: Access) -> Any:
    """States that the instances are different iterations of the nest.

    Threads share a parallel loop, so their indices count only if the accesses `by` name them.
    """
    threads = [level.variable for level in nest if level.kind == "thread"]
    named = [index for access in by for index in access.indices or ()]
    is_shared = any(level.kind == "parallel" for level in nest)
    ignored = {*threads} if is_shared and not any(ir.mentions(x, threads) for x in named) else set()
    variables = (x.variable for x in nest if x.variable is not None and x.variable not in ignored)
    return z3.Or(z3.BoolVal(False, a.context), *(a.number(v) != b.number(v) for v in variables))


def _are_opposite(first: Levels, second: Levels) -> bool:
    """Whether `first` starts in the `else` of the `if` whose `then` starts `second`."""
    if not (first and second and first[0].kind == second[0].kind == "branch"):
        return False
    return isinstance(first[0].bound, tirx.Not) and bool(first[0].bound.a.same_as(second[0].bound))


def _equal(a: Any, b: Any) -> bool:
    is_scalar = a.dtype.lanes == b.dtype.lanes == 1
    return ir.same(a, b) or (is_scalar and ir.is_zero(ir.plain(a - b)))


def _run_alike(a: Statement, b: Statement) -> bool:
    """Whether they are in the same serial loops, and have parallel axes of the same lengths."""
    first, second = ([level.bound for level in s.levels("parallel")] for s in (a, b))
    same_axes = len(first) == len(second) and all(map(_equal, first, second))
    return same_axes and a.levels("serial") == b.levels("serial")


def _is_elementwise(statement: Statement, access: Access) -> bool:
    """Whether the access is to a tile, and its subscripts are the statement's parallel axes."""
    if access.indices is None or not (access.in_lds or access.in_fragment):
        return False
    axes = [level.variable for level in statement.levels("parallel")]
    sizes = zip(access.indices, access.buffer.shape, strict=True)
    indices = [index for index, size in sizes if not ir.same(size, 1)]
    return len(indices) == len(axes) and all(map(_equal, indices, axes))
