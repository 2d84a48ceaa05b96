"""Finds the loops worth pipelining, and brings their statements to one form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import BARRIER, Access, inline_bindings
from tilelang_mfma.program.feeding import pipelined_loops, without_names
from tilelang_mfma.program.fills import Fill
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import (
    Branch,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    effects_of,
    expand,
    replaced,
    walk,
)


def with_implied_stages(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Gives stages to each innermost plain `for` that loads tiles, unless it names a schedule."""

    def staged(node: Node) -> list[Node]:
        if not (isinstance(node, Loop) and loads_tiles(node)) or node.stages or node.asked:
            return [node]
        inner = (n for n in walk(node.bodies[0]) if isinstance(n, Loop))
        is_serial = getattr(node.header, "kind", None) == tirx.ForKind.SERIAL
        if not is_serial or any(loop.stages or loads_tiles(loop) for loop in inner):
            return [node]
        # A second stage allows double buffering, which only MFMAs keep busy enough to pay for.
        multiplies = any(isinstance(inner, Gemm) for inner in walk([node]))
        return [replace(node, stages=1 + multiplies, is_implied=True)]

    return expand(nodes, staged)


def loads_tiles(loop: Loop) -> bool:
    maps = (node for node in walk([loop]) if isinstance(node, Map))
    return any(a.scope == "global" and not a.writes for n in maps for a in n.effects.accesses)


def with_plain_bodies(kernel: Kernel, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Writes out a pipelined loop's names, and gives each tile that it loads its own statement.

    It also drops the user's barriers from a loop of GEMMs, if they can order only what `Effects`
    shows. We place those anyway.
    """
    meet = any(isinstance(node, Branch) and node.sides_meet for node in walk(nodes))
    are_idle, made = effects_of(nodes).calls == {BARRIER} and not meet, dict[Node, list[Node]]()
    for feeding in pipelined_loops(kernel, nodes):
        body = expand(without_names(feeding, feeding.loop.bodies[0]), _one_tile_each)
        if are_idle and any(isinstance(node, Gemm) for node in walk(body)):
            body = expand(body, lambda node: [] if _is_barrier(node) else [node])
        made[feeding.loop] = [replace(feeding.loop, bodies=(body,))]
    return replaced(nodes, made)


def _is_barrier(node: Node) -> bool:
    return isinstance(node, Opaque) and ir.op_name(node.stmt) == BARRIER


def _one_tile_each(node: Node) -> list[Node]:
    """Splits a loop by the tile that it stores to, unless two parts would load the same matrix."""
    effects = node.effects
    if type(node) is not Map or node.given or effects.calls or effects.reads & effects.writes:
        return [node]
    stores = [access for access in effects.accesses if access.writes]
    if not _loads(node) or not all(access.in_lds or access.in_fragment for access in stores):
        return [node]
    body = inline_bindings(node.body)
    slices = [_only(body, tile) for tile in dict.fromkeys(access.storage for access in stores)]
    if not slices or ir.nodes(body, tirx.Bind):
        return [node]
    parts = [replace(node, body=body) for body in slices] if len(slices) > 1 else [node]
    matrices = [[load for load in _loads(part) if _is_matrix(node, load)] for part in parts]
    pairs = ((a, b) for first, second in combinations(matrices, 2) for a in first for b in second)
    if any(
        a.buffer.same_as(b.buffer) and all(map(ir.same, a.indices or (), b.indices or ()))
        for a, b in pairs
    ):
        return [node]
    return list(map(_in_the_tiles_order, parts))


def _loads(node: Node) -> list[Access]:
    return [access for access in node.effects.accesses if access.scope == "global"]


def _is_matrix(node: Map, load: Access) -> bool:
    return sum(any(ir.mentions(i, [v]) for i in load.indices or ()) for v in node.variables) > 1


def _only(code: tirx.Stmt, tile: tirx.Var) -> tirx.Stmt:
    """Keeps the stores to one tile, and what decides whether they are made."""

    def kept(stmt: tirx.Stmt) -> tirx.Stmt | None:
        if not any(store.buffer.data.same_as(tile) for store in ir.nodes(stmt, tirx.BufferStore)):
            return tirx.Evaluate(0)
        if isinstance(stmt, tirx.SeqStmt):
            return ir.sequence(s for s in stmt.seq if not isinstance(s, tirx.Evaluate))
        if isinstance(stmt, tirx.IfThenElse) and isinstance(stmt.else_case, tirx.Evaluate):
            return tirx.IfThenElse(stmt.condition, stmt.then_case, None)
        return None

    return ir.rewrite(code, kept, "BufferStore", "SeqStmt", "IfThenElse", "For")


def _in_the_tiles_order(node: Map) -> Map:
    """Makes a fill of LDS run over the tile's own axes, if the user's runs over them transposed."""
    fill = Fill.of(node)
    if fill is None or not ir.is_shared(fill.tile):
        return node
    at = next(access.indices or () for access in node.effects.accesses if access.writes)
    in_order = [index for index in at if isinstance(index, tirx.Var)]
    return node if all(map(ir.same, in_order, node.variables)) else fill.node(node.place)
