"""One shape and one type for a tile in LDS, so that it may be swizzled and loaded ahead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import Access
from tilelang_mfma.program.fills import Fill
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Gemm, Loop, Map, Node, expand, redirected, walk

Tiles = Mapping[tirx.Var, tirx.Buffer]


def as_they_are_read(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    """A tile that is read through one view, and only filled through others, becomes that view."""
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
            old = ir.unravel(ir.ravel(at, ir.shape_of(view)), ir.shape_of(fill.tile))
            found = fill.at(list(map(kernel.facts.with_loops(at, view.shape).simplify, old)))
            return found if found.dtype == view.dtype else tirx.reinterpret(view.dtype, found)

        return [Fill(view, value).node(kernel.facts, node.place)]

    return _allocating(kernel, tiles), expand(nodes, through_view)


def lines_as_rows(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    """A tile of one axis that a pipelined loop loads becomes a matrix of one row."""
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
    return _allocating(kernel, {row.data: row for row in rows.values()}), nodes


def _uses(
    kernel: Kernel, nodes: Sequence[Node]
) -> Iterator[tuple[tirx.Buffer, list[tuple[Node, Access]]]]:
    """Of each tile that has no layout of the user's, and whose address is never taken."""
    uses = defaultdict(list)
    for node in walk(nodes):
        for access in node.effects.accesses:
            uses[access.storage].append((node, access))
    for tile in filter(ir.is_shared, kernel.root.alloc_buffers):
        plain = all(a.indices is not None or isinstance(n, Gemm) for n, a in uses[tile.data])
        if plain and tile.data not in {*kernel.layouts, *kernel.dynamic_tiles}:
            yield tile, uses[tile.data]


def _are_alike(*views: tirx.Buffer) -> bool:
    """Whether each has the same elements, row by row."""
    sizes = {
        (b.dtype.bits * b.dtype.lanes, prod(ir.shape_of(b)), str(b.dtype) == "bool") for b in views
    }
    dense = (ir.strides_of(b) == ir.strides_of(ir.alias(b, b.shape)) for b in views)
    return len(sizes) == 1 and all(dense) and all(ir.is_zero(b.elem_offset) for b in views)


def _allocating(kernel: Kernel, tiles: Tiles) -> Kernel:
    buffers = [tiles.get(buffer.data, buffer) for buffer in kernel.root.alloc_buffers]
    return replace(kernel, root=ir.with_block(kernel.root, alloc_buffers=buffers))
