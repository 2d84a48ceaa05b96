"""Splits a tile in LDS that serves two purposes in turn, so that each has its own live range.

Attention often loads Q into a tile, and at the end passes its output through the same one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import (
    Block,
    Loop,
    Map,
    Node,
    address_taken,
    replaced,
    walk,
)
from tilelang_mfma.program.uniformity import Uniformity


def with_one_purpose_each(
    kernel: Kernel, nodes: tuple[Node, ...]
) -> tuple[Kernel, tuple[Node, ...]]:
    if kernel.rows or kernel.settings.get("tl.disable_shared_memory_reuse"):
        return kernel, nodes
    kept = {*kernel.layouts, *kernel.dynamic_tiles, *address_taken(nodes)}
    tiles = [b for b in kernel.root.alloc_buffers if ir.is_shared(b) and b.data not in kept]
    for tile in tiles:
        if later := _second_purpose(kernel, nodes, tile):
            tiles.append(
                new := tirx.decl_buffer(tile.shape, tile.dtype, tile.name, scope=tile.scope())
            )
            change = partial(ir.redirect, targets={tile: ir.onto(new)})
            nodes = replaced(nodes, {node: [node.rewritten(change)] for node in later})
            root = ir.with_block(kernel.root, alloc_buffers=[*kernel.root.alloc_buffers, new])
            kernel = replace(kernel, root=root)
    return kernel, nodes


def _second_purpose(kernel: Kernel, nodes: Sequence[Node], tile: tirx.Buffer) -> list[Node]:
    """Finds the users from some later statement on, if it sets the tile on every way to them."""
    users = [node for node in walk(nodes) if tile.data in node.effects.touches]
    setters = [node for node in users[1:] if _sets(node, tile)]
    accesses = (access for node in users for access in node.effects.on(tile.data))
    if not setters or not all(access.buffer.same_as(tile) for access in accesses):
        return []
    for rest in _outside_loops(Uniformity.of(kernel, nodes), nodes):
        later = users[users.index(rest[0]) :] if rest[0] in setters else []
        if later and {*later} <= {*walk(rest)}:
            return later
    return []


def _sets(node: Node, tile: tirx.Buffer) -> bool:
    return type(node) is Map and node.place.group.everyone and node.overwrites(tile)


def _outside_loops(uniformity: Uniformity, nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Yields each node that all threads run at most once, with those after it in its body."""
    for at, node in enumerate(nodes):
        yield nodes[at:]
        if isinstance(node, Block) and not (isinstance(node, Loop) or uniformity.diverges(node)):
            for body in node.bodies:
                yield from _outside_loops(uniformity, body)
