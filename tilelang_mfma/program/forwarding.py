"""Makes a pipelined loop's fills depend on global memory alone, so that they can be prefetched.

A gather takes its row numbers from where the same iteration copied them, and a branch whose sides
fill the same tiles becomes one fill of each.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import Access, Effects
from tilelang_mfma.program.facts import Facts, within
from tilelang_mfma.program.fills import Fill, divides_under_a_choice
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Branch, Loop, Map, Node, Opaque, effects_of, expand
from tilelang_mfma.program.uniformity import Uniformity

Fills = Mapping[tirx.Buffer, Fill]


def with_plain_fills(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    uniformity, read = Uniformity.of(kernel, nodes), effects_of(nodes).reads

    def plain(node: Node) -> list[Node]:
        if not (isinstance(node, Loop) and node.stages):
            return [node]
        body = _LoopBody(kernel.facts, uniformity, kernel.changed_by(node.inner_effects))
        return [replace(node, bodies=(tuple(body.rewritten(node.bodies[0])),))]

    nodes = expand(nodes, plain)
    while unread := read - (still := effects_of(nodes).reads):
        nodes, read = _without_fills(nodes, unread), still
    return nodes


def _without_fills(nodes: Sequence[Node], tiles: frozenset[tirx.Var]) -> tuple[Node, ...]:
    return expand(nodes, lambda n: [] if n.effects.writes & tiles and Fill.of(n) else [n])


@dataclass(frozen=True)
class _LoopBody:
    facts: Facts
    uniformity: Uniformity
    changed: frozenset[tirx.Var]
    """The storage that the loop may write."""

    def rewritten(self, nodes: Sequence[Node]) -> Iterator[Node]:
        known: dict[tirx.Buffer, Fill] = {}
        for node in nodes:
            effects = effects_of([node])
            known = {tile: fill for tile, fill in known.items() if tile.data not in effects.writes}
            merged = self._merged(node) if isinstance(node, Branch) else {}
            maps: list[Node] = [fill.node(node.place) for fill in merged.values()]
            parts = [self._forwarded(part, known) for part in maps or [node]]
            if not all(map(self._is_hoistable, parts)):
                yield node
                continue
            pays = _gathers(effects, known) or (merged and _loads(effects))
            yield from parts if pays and not (merged and _is_risky(parts)) else [node]
            known |= {fill.tile: fill for fill in map(Fill.of, parts) if fill}

    def _is_hoistable(self, node: Node) -> bool:
        """Whether it would compute the same anywhere in the iteration, and in any thread."""
        effects = node.effects
        scopes = {access.scope for access in effects.accesses if access.reads}
        if type(node) is not Map or not scopes <= {"global", "local.var"}:
            return False
        return not effects.reads & self.changed and not self.uniformity.varies(effects)

    def _forwarded(self, node: Node, known: Fills) -> Node:
        def value(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
            if load.buffer not in known or load.dtype.lanes > 1:
                return None
            outside = facts.unproved(*within(load.indices, load.buffer.shape))
            return None if outside else known[load.buffer].at(load.indices)

        effects = node.effects
        if type(node) is not Map or effects.calls or known.keys().isdisjoint(effects.buffers):
            return node
        facts = self.facts.with_nodes([node])
        return node.rewritten(lambda code: ir.rewrite(code, value, "BufferLoad"))

    def _merged(self, branch: Branch) -> Fills:
        """Merges a uniform branch whose sides only fill the same tiles. Else it gives nothing."""
        yes, no = map(self._side, branch.bodies)
        if self.uniformity.varies(branch.effects) or yes.keys() != no.keys():
            return {}

        def either(tile: tirx.Buffer, at: Sequence[Index]) -> tirx.PrimExpr:
            inside = replace(self, facts=self.facts.with_loops(at, tile.shape))
            return inside._choice(branch.header.condition, yes[tile].at(at), no[tile].at(at))

        return {tile: Fill(tile, partial(either, tile)) for tile in yes}

    def _side(self, nodes: Sequence[Node]) -> Fills:
        fills: dict[tirx.Buffer, Fill] = {}
        names: dict[tirx.Var, Index] = {}
        for node in nodes:
            if isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
                if not node.effects.is_pure or str(node.stmt.var.dtype) == "handle":
                    return {}
                names[node.stmt.var] = ir.substitute(node.stmt.value, names)
            elif isinstance(node, Branch):
                if not (inner := self._merged(_with_values([node], names)[0])):
                    return {}
                fills |= inner
            elif fill := Fill.of(_with_values([node], names)[0], fills):
                fills[fill.tile] = fill
            else:
                return {}
        return fills

    def _choice(self, test: tirx.PrimExpr, yes: tirx.PrimExpr, no: tirx.PrimExpr) -> tirx.PrimExpr:
        """Selects between two values, with one load where one side only masks the other's."""
        for holds, whole, other in ((test, yes, no), (tirx.Not(test), no, yes)):
            if self._same(whole, other):
                return whole
            if ir.op_name(other) == ir.CHOICE and self._same(whole, other.args[1]):
                return tirx.if_then_else(tirx.any(holds, other.args[0]), whole, other.args[2])
            if ir.is_zero(other):
                return tirx.if_then_else(holds, whole, other)
        return tirx.if_then_else(test, yes, no)

    def _same(self, first: tirx.PrimExpr, second: tirx.PrimExpr) -> bool:
        if isinstance(first, tirx.Cast) and isinstance(second, tirx.Cast):
            return first.dtype == second.dtype and self._same(first.value, second.value)
        if not (isinstance(first, tirx.BufferLoad) and isinstance(second, tirx.BufferLoad)):
            return ir.same(first, second)
        pairs = zip(first.indices, second.indices, strict=False)
        equal = (a == b for a, b in pairs if not ir.same(a, b))
        return first.buffer.same_as(second.buffer) and not self.facts.unproved(*equal)


def _with_values(nodes: Sequence[Node], names: Mapping[tirx.Var, Index]) -> tuple[Any, ...]:
    def change(node: Node) -> list[Node]:
        named = not node.effects.variables.isdisjoint(names)
        return [node.rewritten(lambda code: ir.substitute(code, names)) if named else node]

    return expand(nodes, change)


def _loads(effects: Effects) -> list[Access]:
    return [access for access in effects.accesses if access.scope == "global" and access.reads]


def _gathers(effects: Effects, known: Fills) -> bool:
    subscripts = Effects.of(*(index for load in _loads(effects) for index in load.indices or ()))
    return not known.keys().isdisjoint(subscripts.buffers)


def _is_risky(nodes: Sequence[Node]) -> bool:
    return any(isinstance(node, Map) and divides_under_a_choice(node.body) for node in nodes)
