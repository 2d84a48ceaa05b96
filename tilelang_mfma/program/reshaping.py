"""Gives a tile in LDS one shape and one type, so that it can be swizzled and prefetched."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.fills import Fill
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Loop, Map, Node, address_taken, expand, redirected, walk
from tilelang_mfma.program.views import reshaped


def as_they_are_read(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    """Allocates a tile as the one view that reads it, if its other views only fill it."""
    tiles = {}
    for tile, uses in _uses(kernel, nodes):
        view, *more = dict.fromkeys(access.buffer for _, access in uses if access.reads) or [tile]
        others = [(node, a.buffer) for node, a in uses if not a.buffer.same_as(view)]
        alike = _are_alike(tile, view, *(other for _, other in others))
        if not more and alike and all(Fill.of(n) and not n.effects.fragments for n, _ in others):
            tiles[tile.data] = view

    def through_view(node: Node) -> list[Node]:
        stores = (a for a in node.effects.accesses if a.writes and a.storage in tiles)
        if all(a.buffer.same_as(tiles[a.storage]) for a in stores) or not (fill := Fill.of(node)):
            return [node]
        view = tiles[fill.tile.data]

        def value(at: Sequence[Index]) -> tirx.PrimExpr:
            found = fill.at(reshaped(kernel.facts.with_loops(at, view.shape), at, view, fill.tile))
            return found if found.dtype == view.dtype else tirx.reinterpret(view.dtype, found)

        return [Fill(view, value).node(node.place)]

    views = {b: tiles[b.data] for b in kernel.root.alloc_buffers if b.data in tiles}
    return kernel.reallocating(views), expand(nodes, through_view)


def lines_as_rows(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    """Makes a matrix of one row out of each tile of one axis that a pipelined loop loads."""
    loops = (node for node in walk(nodes) if isinstance(node, Loop) and node.stages)
    maps = (node.effects for node in walk(loops) if type(node) is Map)
    loaded = {t for e in maps if any(a.scope == "global" for a in e.accesses) for t in e.writes}
    rows = {
        tile: ir.alias(tile, (1, *tile.shape))
        for tile, uses in _uses(kernel, nodes)
        if len(tile.shape) == 1 and tile.data in loaded
        if all(access.buffer.same_as(tile) for _, access in uses)
    }
    nodes = redirected(nodes, {tile: ir.onto(row, 0) for tile, row in rows.items()})
    return kernel.reallocating(rows), nodes


def _uses(kernel: Kernel, nodes: Sequence[Node]) -> Iterator[tuple[tirx.Buffer, list[Any]]]:
    """Lists the uses of each tile that has no user's layout, and whose address is never taken."""
    fixed = {*kernel.layouts, *kernel.dynamic_tiles, *address_taken(nodes)}
    for tile in kernel.root.alloc_buffers:
        if ir.is_shared(tile) and tile.data not in fixed:
            yield tile, [(node, a) for node in walk(nodes) for a in node.effects.on(tile.data)]


def _are_alike(*views: tirx.Buffer) -> bool:
    """Whether the views have the same elements, in row-major order."""
    sizes = {
        (b.dtype.bits * b.dtype.lanes, prod(ir.shape_of(b)), str(b.dtype) == "bool") for b in views
    }
    dense = (ir.strides_of(b) == ir.strides_of(ir.alias(b, b.shape)) for b in views)
    return len(sizes) == 1 and all(dense) and all(ir.is_zero(b.elem_offset) for b in views)
