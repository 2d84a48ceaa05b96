"""Describes a statement that sets a whole tile, by the value that it gives each element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import inline_bindings, may_divide_by_zero
from tilelang_mfma.program.nodes import Map, Node, Place, walk


@dataclass(frozen=True, eq=False)
class Fill:
    tile: tirx.Buffer
    at: Callable[[Sequence[Index]], tirx.PrimExpr]
    """The value of an element."""

    @staticmethod
    def of(node: Node, earlier: Mapping[tirx.Buffer, Fill] = {}) -> Fill | None:
        """Recognises a node as a fill. Elements that it skips keep an `earlier` fill's values."""
        if type(node) is not Map or node.given or not node.place.group.everyone:
            return None
        body = inline_bindings(node.body)
        if isinstance(body, tirx.IfThenElse) and body.else_case is None:
            if (some := one_store(body.then_case)) is None or some.buffer not in earlier:
                return None
            rest = ir.store(some.buffer, some.indices, earlier[some.buffer].at(some.indices))
            body = tirx.IfThenElse(body.condition, some, rest)
        store = one_store(body)
        if store is None or node.effects.calls:
            return None
        dims = {i: dim for dim, i in enumerate(store.indices) if isinstance(i, tirx.Var)}
        is_tile = ir.is_shared(store.buffer) or ir.is_fragment(store.buffer)
        if not (is_tile and dims.keys() == {*node.variables}):
            return None
        if not replace(node, body=store).overwrites(store.buffer):
            return None
        return Fill(
            store.buffer, lambda at: ir.substitute(store.value, {v: at[d] for v, d in dims.items()})
        )

    def node(self, place: Place) -> Map:
        shape = ir.shape_of(self.tile)
        spans = dict(zip(ir.variables(len(shape)), shape, strict=True))
        at = [v if n > 1 or ir.is_fragment(self.tile) else 0 for v, n in spans.items()]
        spans = {v: spans[v] for v in at if isinstance(v, tirx.Var)}
        return Map(place, tuple(spans), tuple(spans.values()), ir.store(self.tile, at, self.at(at)))


def one_store(body: tirx.Stmt | None) -> tirx.BufferStore | None:
    """Gives the body as one store, merging branches that store to the same element."""
    if isinstance(body, tirx.IfThenElse):
        yes, no = one_store(body.then_case), one_store(body.else_case)
        if yes is None or no is None or not yes.buffer.same_as(no.buffer):
            return None
        if not all(map(tirx.analysis.expr_deep_equal, yes.indices, no.indices)):
            return None
        value = tirx.if_then_else(body.condition, yes.value, no.value)
        return ir.store(yes.buffer, yes.indices, value)
    return body if isinstance(body, tirx.BufferStore) else None


def loops_on_tensors(nodes: Sequence[Node]) -> list[Map]:
    maps = (node for node in walk(nodes) if isinstance(node, Map))
    return [node for node in maps if any(map(ir.is_global, node.effects.buffers))]


def divides_under_a_choice(root: object) -> bool:
    """Whether it may divide an integer by zero if both sides of its choices are evaluated."""
    choices = (call for call in ir.nodes(root, tirx.Call) if ir.op_name(call) == ir.CHOICE)
    return any(map(may_divide_by_zero, choices))
