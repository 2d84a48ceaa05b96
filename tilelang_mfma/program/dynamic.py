"""Tiles whose shape only the launch tells. Each becomes a line that the planner leaves alone."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.gemms import assignment, temporary
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Gemm, Node, effects_of, expand, redirected

_LONGEST = 1 << 20
"""The length that a line is declared with. No loop sets that many elements of LDS."""


def with_flat_tiles(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    allocated = kernel.root.alloc_buffers
    tiles = [*filter(ir.is_shared, dict.fromkeys([*allocated, *effects_of(nodes).buffers]))]
    dynamic = {tile.data for tile in tiles if not ir.is_static(tile)}
    lines = {tile: ir.alias(tile, [_LONGEST]) for tile in tiles if tile.data in dynamic}
    if not lines:
        return kernel, nodes
    sizes = {}
    for tile in (tile for tile in allocated if tile in lines):
        sizes[tile.data] = ir.as_expr(prod(tile.shape) * ir.element_size(tile)).astype("int32")
        known = not ir.mentions(sizes[tile.data], [*kernel.positions, *ir.defined(kernel.launch)])
        if not known or ir.nodes(sizes[tile.data], tirx.BufferLoad):
            raise ValueError(
                f"{tile.name} has the shape {list(tile.shape)}, but a tile's shape must follow "
                "from the arguments' sizes and scalars: give it the largest that it needs"
            )

    def staged(node: Node) -> list[Node]:
        """A GEMM reads such a tile through a fragment."""
        if not isinstance(node, Gemm):
            return [node]
        call = node.call
        own: dict[Region, Region] = {
            region: temporary(region.buffer, region.extents[-2:], region.buffer.dtype)
            for region in (*call.operands, call.c)
            if region.buffer in lines
        }
        *operands, c = (own.get(region, region) for region in (*call.operands, call.c))
        before = [assignment(copy, region, node.place) for region, copy in own.items()]
        after = [assignment(call.c, c, node.place)] if call.c in own else []
        return [*before, replace(node, call=call.replacing(operands, c)), *after]

    def flat(tile: tirx.Buffer) -> ir.Redirect:
        return lambda at: (lines[tile], [ir.offset_of(tile, at)])

    nodes = redirected(expand(nodes, staged), {tile: flat(tile) for tile in lines})
    root = ir.with_block(kernel.root, alloc_buffers=[lines.get(b, b) for b in allocated])
    return replace(kernel, root=root, dynamic_tiles=sizes), nodes
