"""Makes a pipelined loop's fills depend on nothing that it feeds, so that they can be prefetched.

A load takes its row numbers or scales from where the same iteration copied them. A fill leaves the
branch around it, and takes the condition along:

    if c: a = X; use(a)    ->    a = X if c else 0; if c: use(a)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.facts import Facts, within
from tilelang_mfma.program.feeding import Feeding, pipelined_loops
from tilelang_mfma.program.fills import Fill, divides_under_a_choice
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Block, Branch, Map, Node, effects_of, expand, replaced, walk
from tilelang_mfma.program.uniformity import Uniformity

Fills = Mapping[tirx.Buffer, Fill]


def with_plain_fills(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    made: dict[Node, list[Node]] = {}
    for feeding in pipelined_loops(kernel, nodes):
        body = _LoopBody(kernel.facts, feeding, nodes)
        plain = body.forwarded(body.unbranched(feeding.loop.bodies[0]))
        made[feeding.loop] = [replace(feeding.loop, bodies=(tuple(plain),))]
    return _without_unread(nodes, replaced(nodes, made))


def without_lds_copies(
    kernel: Kernel, uniformity: Uniformity, nodes: tuple[Node, ...]
) -> tuple[Node, ...]:
    """Has elementwise loops read tensors, in place of the tiles that only hold their values."""
    made: dict[Node, Node] = {}
    for body in chain([nodes], *(node.bodies for node in walk(nodes) if isinstance(node, Block))):
        for at, node in enumerate(body):
            fill, later = Fill.of(node) if _loads(node) else None, body[at + 1 :]
            if not (fill and ir.is_shared(fill.tile) and _is_steady(kernel, node, later)):
                continue
            users = {n for n in walk(nodes) if fill.tile.data in n.effects.touches} - {node}
            direct = {n: forwarded(kernel.facts, made.get(n, n), {fill.tile: fill}) for n in users}
            if (
                users <= {*walk(later)}
                and not uniformity.varies(node.effects)
                and all(_reads_along_rows(user, fill.tile) for user in users)
                and fill.tile.data not in effects_of(direct.values()).touches
            ):
                made |= direct
    changes = {old: [new] for old, new in made.items()}
    return _without_unread(nodes, replaced(nodes, changes)) if made else nodes


def _is_steady(kernel: Kernel, node: Node, later: Sequence[Node]) -> bool:
    """Whether it reads only tensors and variables, which stay the same throughout later nodes."""
    written = effects_of(later).writes
    return all(
        a.storage not in kernel.changed
        if a.scope == "global"
        else a.is_scalar and a.storage not in written
        for a in node.effects.accesses
        if a.reads
    )


def _reads_along_rows(node: Node, tile: tirx.Buffer) -> bool:
    """Whether a loop takes a line, or a matrix as it lies. LDS is the best way to transpose one."""
    if not isinstance(node, Map) or sum(n > 1 for n in ir.shape_of(tile)) < 2:
        return isinstance(node, Map)
    lasts = ((access.indices or [0])[-1] for access in node.effects.on(tile.data))
    return all(ir.mentions(last, node.variables[-1:]) for last in lasts)


def _without_unread(old: Sequence[Node], new: tuple[Node, ...]) -> tuple[Node, ...]:
    """Drops the fills of each tile that the old nodes read, and the new ones do not."""
    read = effects_of(old).reads
    while unread := read - (still := effects_of(new).reads):
        new, read = expand(new, partial(_unless_filling, unread)), still
    return new


def _unless_filling(tiles: frozenset[tirx.Var], node: Node) -> list[Node]:
    return [] if node.effects.writes & tiles and Fill.of(node) else [node]


def forwarded(facts: Facts, node: Node, known: Fills) -> Node:
    """Replaces a loop's reads of these tiles with the values that they were filled with."""

    def value(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
        if load.buffer not in known or load.dtype.lanes > 1:
            return None
        outside = inside.unproved(*within(load.indices, load.buffer.shape))
        return None if outside else known[load.buffer].at(load.indices)

    if type(node) is not Map or node.effects.calls or known.keys().isdisjoint(node.effects.buffers):
        return node
    inside = facts.with_nodes([node])
    return node.rewritten(lambda code: ir.rewrite(code, value, "BufferLoad"))


@dataclass(frozen=True)
class _LoopBody:
    facts: Facts
    feeding: Feeding
    kernel_nodes: Sequence[Node]

    def forwarded(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Forwards earlier fills into each fill that loads, if it then needs nothing else."""
        known: dict[tirx.Buffer, Fill] = {}
        for node in nodes:
            written = effects_of([node]).writes
            known = {tile: fill for tile, fill in known.items() if tile.data not in written}
            if fill := self._unfed(plain := forwarded(self.facts, node, known)):
                known[fill.tile] = fill
            yield plain if fill and _loads(node) else node

    def _unfed(self, node: Node, earlier: Mapping[tirx.Buffer, Fill] = {}) -> Fill | None:
        """Gives the node as a fill, if it would compute the same anywhere and in any thread."""
        if (fill := Fill.of(node, earlier)) is None:
            return None
        at = ir.variables(len(fill.tile.shape))
        in_registers = any(map(ir.is_fragment, Effects.of(fill.at(at)).buffers))
        return fill if not in_registers and self.feeding.is_known(fill.at(at)) else None

    def unbranched(self, nodes: Sequence[Node]) -> list[Node]:
        return [part for n in nodes for part in (self._split(n) if isinstance(n, Branch) else [n])]

    def _split(self, branch: Branch) -> list[Node]:
        """Moves ahead of a branch each fill that both sides make, or that one makes for itself."""
        test = branch.header.condition
        if not self.feeding.is_known(test) or branch.effects.fragments:
            return [branch]
        sides = list(map(self.unbranched, branch.bodies))
        (yes, first), (no, second) = map(self._leading_fills, sides)

        def either(tile: tirx.Buffer, at: Sequence[Index]) -> tirx.PrimExpr:
            inside = replace(self, facts=self.facts.with_loops(at, tile.shape))
            values = (
                side[tile].at(at) if tile in side else ir.zero(tile.dtype) for side in (yes, no)
            )
            return inside._choice(test, *values)

        moved: dict[tirx.Var, Node] = {}
        for tile in {**yes, **no}:
            is_set = (tile in yes and tile in no) or self._is_local(tile, branch, tile in no)
            if is_set and _loads(node := Fill(tile, partial(either, tile)).node(branch.place)):
                moved |= {} if divides_under_a_choice(node.body) else {tile.data: node}
        if not moved:
            return [branch]
        gone = {node for node in (*first, *second) if node.effects.writes <= {*moved}}
        bodies = tuple(tuple(node for node in side if node not in gone) for side in sides)
        return [*moved.values(), *[replace(branch, bodies=bodies)] * any(bodies)]

    def _leading_fills(self, nodes: Sequence[Node]) -> tuple[Fills, list[Node]]:
        """Finds what the tiles hold when they are first used, and the nodes that put it there."""
        fills, making, used = dict[tirx.Buffer, Fill](), list[Node](), set[tirx.Var]()
        for node in nodes:
            fill = self._unfed(node, fills)
            viewed = {tile.data for tile in fills if fill and not tile.same_as(fill.tile)}
            if fill and fill.tile.data not in used | viewed:
                fills[fill.tile] = fill
                making.append(node)
            else:
                used |= effects_of([node]).touches
        return fills, making

    def _is_local(self, tile: tirx.Buffer, branch: Branch, side: int) -> bool:
        """Whether nothing touches the tile but that side of the branch."""
        own = {*walk(branch.bodies[side])}
        return all(n in own or tile.data not in n.effects.touches for n in walk(self.kernel_nodes))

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


def _loads(node: Node) -> bool:
    return any(access.scope == "global" and access.reads for access in node.effects.accesses)
