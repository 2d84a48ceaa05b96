"""Flattens LDS tiles of a run-time shape, into arrays that the planner leaves alone."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.gemms import staged
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Gemm, Node, effects_of, expand, redirected

_LONGEST = 1 << 20
"""The length that such an array is declared with: more than the bytes of any chip's LDS."""


def with_flat_tiles(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    allocated = kernel.root.alloc_buffers
    tiles = [*filter(ir.is_shared, dict.fromkeys([*allocated, *effects_of(nodes).buffers]))]
    dynamic = {tile.data for tile in tiles if not ir.is_static(tile)}
    arrays = {tile: ir.alias(tile, [_LONGEST]) for tile in tiles if tile.data in dynamic}
    if not arrays:
        return kernel, nodes
    sizes = {}
    for tile in (tile for tile in allocated if tile in arrays):
        sizes[tile.data] = ir.as_expr(prod(tile.shape) * ir.element_size(tile)).astype("int32")
        known = not ir.mentions(sizes[tile.data], [*kernel.positions, *ir.defined(kernel.launch)])
        if not known or ir.nodes(sizes[tile.data], tirx.BufferLoad):
            raise ValueError(
                f"{tile.name} has the shape {list(tile.shape)}, but a tile's shape must follow "
                "from the arguments' sizes and scalars: give it the largest that it needs"
            )

    def through_fragments(node: Node) -> list[Node]:
        """Copies a GEMM's operands out of such tiles, as it needs a constant layout."""
        if not isinstance(node, Gemm):
            return [node]
        inside = (region for region in node.call.operands if region.buffer in arrays)
        copies = {region: staged(region, region.extents[-2:], node.place) for region in inside}
        own = {region: Region.of(copy.body.buffer) for region, copy in copies.items()}
        call = node.call.with_regions(lambda region: own.get(region, region))
        return [*copies.values(), replace(node, call=call)]

    def flat(tile: tirx.Buffer) -> ir.Redirect:
        return lambda at: (arrays[tile], [ir.offset_of(tile, at)])

    nodes = redirected(expand(nodes, through_fragments), {tile: flat(tile) for tile in arrays})
    return replace(kernel.reallocating(arrays), dynamic_tiles=sizes), nodes
