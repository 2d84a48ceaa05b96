"""Parses canonical TIR into nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import DIGITS, NotConstant, evaluate, from_fragment
from tilelang_mfma.program.call import GEMMS, GemmCall
from tilelang_mfma.program.canonical import has_jump, signed
from tilelang_mfma.program.effects import BREAKS, Effects, inline_bindings, is_arithmetic
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import Kernel, source_of
from tilelang_mfma.program.nodes import (
    NOTHING,
    Block,
    Branch,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    Place,
    with_bodies,
)
from tilelang_mfma.program.operators import tile_operator
from tilelang_mfma.program.reducers import REDUCER_OPS
from tilelang_mfma.program.thread_group import ThreadGroup

SCHEDULE = "schedule"
_PIPELINE_KEYS = ("num_stages", "tl_pipeline_order", "tl_pipeline_stage", SCHEDULE)
_LOOP_LAYOUT = "parallel_loop_layout"


def parse(kernel: Kernel, body: tirx.Stmt) -> tuple[Kernel, tuple[Node, ...]]:
    """Turns a canonical body into nodes, and adds their variables to the kernel's facts."""
    parser = _Parser(replace(kernel, facts=kernel.facts.with_code(body)))
    place = Place(ThreadGroup.of(0, kernel.threads), 0, source_of(kernel.launch))
    nodes = parser.block(body, place)
    loops = ir.sequence(node.stmt for node in parser.operators if isinstance(node, Opaque))
    return replace(kernel, facts=kernel.facts.with_nodes(nodes).with_code(loops)), nodes


@dataclass(frozen=True)
class _Parser:
    kernel: Kernel
    by_thread: Mapping[tirx.Var, tirx.PrimExpr] = field(default_factory=dict)
    """The names in scope whose values depend on the thread's index."""
    unknown_group: bool = False
    operators: list[Node] = field(default_factory=list)
    """The tile operators that it has written out, in any scope."""

    def block(self, body: tirx.Stmt | None, place: Place) -> tuple[Node, ...]:
        parser, nodes = self, list[Node]()
        for stmt in ir.statements(body) if place.group.members else ():
            place = replace(place, source=source_of(stmt) or place.source)
            with blaming(place.source, _buffers(stmt)):
                nodes += parser._statement(stmt, place)
            if isinstance(stmt, tirx.Bind):
                value = ir.substitute(stmt.value, parser.by_thread)
                if ir.mentions(value, [self.kernel.thread]):
                    parser = replace(parser, by_thread={**parser.by_thread, stmt.var: value})
        return tuple(nodes)

    def _statement(self, stmt: tirx.Stmt, place: Place) -> list[Node]:
        ahead: list[Node] = []

        def named(value: Index) -> Index:
            """Binds a value that is not plain arithmetic to a name, to evaluate it once."""
            if is_arithmetic(value):
                return value
            name = tirx.Var("bound", value.dtype)
            ahead.append(Opaque(place, tirx.Bind(name, value)))
            return name

        node: Node | None = self._node(stmt, place, named)
        if isinstance(node, Map):
            extents = (n if isinstance(n, int) else named(signed(n)) for n in node.extents)
            node = self._finished(replace(node, extents=tuple(extents)), stmt)
        return ahead if node is None else [*ahead, node]

    def _node(self, stmt: tirx.Stmt, place: Place, named: Any) -> Node | None:
        name = ir.op_name(stmt)
        if isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.PARALLEL:
            return self._parallel(stmt, place)
        if isinstance(stmt, tirx.For) and stmt.kind != tirx.ForKind.VECTORIZED:
            loop = ir.with_loop(stmt, min=named(stmt.min), extent=named(stmt.extent))
            return self._for(loop, place)
        if isinstance(stmt, tirx.While):
            body = self.block(stmt.body, replace(place, depth=place.depth + 1))
            return Loop(place, with_bodies(stmt, NOTHING), (body,))
        if isinstance(stmt, tirx.IfThenElse):
            sides = (stmt.then_case, True), (stmt.else_case, False)
            bodies = tuple(self._side(stmt.condition, *side, place) for side in sides)
            return Branch(place, with_bodies(stmt, NOTHING, NOTHING), bodies)
        if isinstance(stmt, tirx.AttrStmt):
            return Block(place, with_bodies(stmt, NOTHING), (self.block(stmt.body, place),))
        if name in GEMMS:
            return self._gemm(GemmCall.of(stmt.value), place, named)
        if name.startswith("tl.tileop.") and name not in REDUCER_OPS:
            self.operators.append(tile_operator(self.kernel, stmt.value, place))
            return self.operators[-1]
        return None if isinstance(stmt, tirx.Evaluate) and not name else Opaque(place, stmt)

    def _for(self, loop: tirx.For, place: Place) -> Loop:
        notes = dict(loop.annotations)
        by_hand = (int(stage) + 1 for stage in notes.get("tl_pipeline_stage", ()))
        stages = max([int(notes.get("num_stages", 0)), *by_hand])
        others = {key: value for key, value in notes.items() if key not in _PIPELINE_KEYS}
        body = self.block(loop.body, replace(place, depth=place.depth + 1))
        header, asked = ir.with_loop(loop, body=NOTHING, annotations=others), notes.get(SCHEDULE)
        return Loop(place, header, (body,), stages, asked=getattr(asked, "value", asked))

    def _side(self, condition: Any, body: Any, holds: bool, place: Place) -> tuple[Node, ...]:
        """Parses one side of an `if`, for the threads in which the condition equals `holds`."""
        parser, group, thread = self, place.group, self.kernel.thread
        for test in _implied(ir.substitute(condition, self.by_thread), holds):
            if ir.mentions(test, [thread]):
                try:
                    truth = evaluate(test, {thread: np.arange(group.block)})
                    group = group.keeping(np.flatnonzero((truth != 0) == holds).tolist())
                except NotConstant:
                    parser = replace(self, unknown_group=True)
        return parser.block(body, replace(place, group=group))

    def _gemm(self, call: GemmCall, place: Place, named: Any) -> Gemm:
        if self.unknown_group:
            raise ValueError(
                "a GEMM is under a condition on both the thread index and a run-time value, but "
                "the waves that share it must be known: test the two in separate `if`s"
            )
        place.group.check_for_mfma()
        call.check_for_mfma()
        call = call.with_regions(lambda r: replace(r, origin=tuple(map(named, r.origin))))
        call = replace(call, clear=named(call.clear), k_start=named(call.k_start))
        return Gemm(replace(place, group=place.group.workers), call)

    def _parallel(self, loop: tirx.For, place: Place) -> Map:
        extents: dict[tirx.Var, Index] = {}
        values, body = dict[tirx.Var, Index](), loop
        while isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL:
            if any(ir.mentions(bound, values) for bound in (body.min, body.extent)):
                break
            variable = tirx.Var(body.loop_var.name, "int32")
            extents[variable], values[body.loop_var] = ir.plain(body.extent), variable + body.min
            body = body.body
        if has_jump(body, BREAKS):
            raise ValueError(
                "a T.Parallel loop has a `break`, but its iterations have no order: put the rest "
                "of its body under an `if`, or use `continue`"
            )

        def serial(inner: tirx.For) -> tirx.For | None:
            parallel = inner.kind == tirx.ForKind.PARALLEL
            return ir.with_loop(inner, kind=tirx.ForKind.SERIAL) if parallel else None

        body = ir.rewrite(ir.substitute(body, values), serial, "For")
        return Map(place, tuple(extents), tuple(extents.values()), body)

    def _finished(self, node: Map, stmt: tirx.Stmt) -> Map | None:
        if any(isinstance(extent, int) and extent <= 0 for extent in node.extents):
            return None
        node = replace(node, body=inline_bindings(node.body, ("int", "uint", "bool")))
        notes = (stmt if isinstance(stmt, tirx.For) else stmt.value).annotations or {}
        if _LOOP_LAYOUT not in notes:
            return node
        layout = from_fragment(notes[_LOOP_LAYOUT], node.place.group.workers.size)
        if layout is None or layout.shape != node.extents:
            by_thread = node.effects.variables & {self.kernel.thread, *self.by_thread}
            if by_thread or any(access.is_private for access in node.effects.accesses):
                raise ValueError(
                    "a loop depends on which thread runs each iteration, but its layout does not "
                    f"split each axis into {DIGITS}: give it such a layout, or write it for threads"
                )
            return node  # The kernel cannot tell that another layout is used.
        given = dict(zip(node.variables, layout.axes, strict=True))
        return replace(node, given=given).placed(group=node.place.group.workers)


def _implied(condition: tirx.PrimExpr, holds: bool) -> Iterator[tirx.PrimExpr]:
    """Lists parts of the condition that are all true if it `holds`, or else all false."""
    if isinstance(condition, tirx.And if holds else tirx.Or):
        yield from _implied(condition.a, holds)
        yield from _implied(condition.b, holds)
    else:
        yield condition


def _buffers(stmt: tirx.Stmt) -> Iterator[tirx.Buffer]:
    """Lists the statement's buffers lazily, since only a refusal needs them."""
    yield from Effects.of(stmt).buffers
