"""Where a plan's buffers are: fragments in arrays of registers, and tiles in one stretch of LDS."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import gcd
from typing import Any

import numpy as np
from tilelang.layout import Layout
from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.intrinsics.transfer import Window
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST, are_contiguous
from tilelang_mfma.layout.swizzle import TileLayout, stacked
from tilelang_mfma.layout.tir import offset_function, to_fragment, to_layout
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.nodes import Node, effects_of

_LDS_AT = helpers.define("lds_at")
"""Stands for a tile's address until the end, since TileLang would inline one that it understood."""


class Storage:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.kernel = plan, plan.program.kernel
        self.arrays = {b: ir.array(b.name, d.registers, b.dtype) for b, d in plan.fragments.items()}
        self.run = cache(self._run)
        self.lasting: list[tirx.Stmt] = []
        """Declarations of arrays that stay throughout the kernel."""
        self.fetched: dict[Node, tirx.Stmt] = {}
        """For each copy whose loads have been written out: the stores that finish it."""

    def tile_layout(self, buffer: tirx.Buffer) -> TileLayout | None:
        tile = self.plan.tiles.get(buffer.data)
        return None if tile is None else tile.layout

    def layout(self, buffer: tirx.Buffer) -> Layout | None:
        """Gives the buffer's layout in TileLang's form, or None if it lies row by row."""
        if buffer in self.arrays:
            return to_fragment(self.plan.fragments[buffer], ir.shape_of(buffer))
        tile = self.tile_layout(buffer)
        return to_layout(tile, ir.shape_of(buffer)[:-2]) if tile else self.kernel.layout_of(buffer)

    def offset(self, tile: tirx.Buffer) -> Callable[..., Index]:
        """Gives the function from indices to the offset in elements."""
        if (layout := self.kernel.layout_of(tile)) is not None:
            return offset_function(layout)
        return stacked(ir.shape_of(tile), self.tile_layout(tile))

    def _run(self, tile: tirx.Buffer) -> int:
        """Counts the neighbours in a row that the user's layout keeps together, and aligned."""
        shape = ir.shape_of(tile)
        offsets = np.broadcast_to(self.offset(tile)(*np.indices(shape, sparse=True)), shape)
        run = gcd(shape[-1], WIDEST)
        while not are_contiguous(offsets.reshape(-1, run)).all():
            run //= 2
        return run

    def window(self, region: Region) -> Window:
        return Window(region.buffer, region.origin, self.offset(region.buffer))

    def in_own_registers(self, node: Node, code: Any) -> Any:
        """Makes a plain statement's subscripts name registers, whichever thread has the element."""
        if not any(access.in_fragment for access in node.effects.accesses):
            return code

        def register(buffer: tirx.Buffer) -> ir.Redirect:
            return lambda at: (self.arrays[buffer], [self.plan.fragments[buffer].locate(at)[1]])

        code = ir.redirect(code, {buffer: register(buffer) for buffer in self.arrays})
        return ir.substitute(code, {b.data: array.data for b, array in self.arrays.items()})

    def _start(self, tile: tirx.Var) -> Index:
        taken, copies = self.plan.spaces[tile].bytes, self.kernel.copies_of(tile)
        return taken.start + (self.kernel.row * (len(taken) // copies) if copies > 1 else 0)

    def around(self, body: tirx.Stmt) -> tirx.Stmt:
        """Declares everything, and lays out the accesses to LDS that are not helpers' already."""
        plan, allocated = self.plan, {buffer.data for buffer in self.kernel.root.alloc_buffers}
        buffers = effects_of(plan.nodes).buffers

        def flat(tile: tirx.Buffer) -> ir.Redirect:
            line = ir.alias(tile, [len(plan.spaces[tile.data].bytes) // ir.element_size(tile)])
            return lambda at: (line, [self.offset(tile)(*at)])

        tiles = (b for b in buffers if ir.is_shared(b))
        laid_out = (t for t in tiles if t.data in self.kernel.layouts or self.tile_layout(t))
        body = ir.redirect(body, {tile: flat(tile) for tile in laid_out})
        declared = {s.buffer.data for s in ir.nodes(body, tirx.AllocBuffer)} | allocated
        private = {b.data: b for b in buffers if ir.is_private(b) and b.data not in declared}
        head = [tirx.AllocBuffer(array) for array in (*self.arrays.values(), *private.values())]
        head += self.lasting
        starts = {data: self._start(data) for data in plan.spaces}
        occupancy = plan.budget.occupancy  # With its whole share of LDS, no further workgroup fits.
        end: Index = plan.budget.lds_bytes if occupancy else plan.lds_bytes
        for data, size in self.kernel.dynamic_tiles.items():
            starts[data], end = end, end + (size + WIDEST - 1) // WIDEST * WIDEST
        if starts or occupancy:
            lds = tirx.decl_buffer([end], "uint8", "buf_dyn_shmem", scope="shared.dyn")
            head.append(tirx.AllocBuffer(lds))
            head += [
                tirx.Bind(data, _LDS_AT.value("handle", lds, at)) for data, at in starts.items()
            ]
        if occupancy:
            head.append(helpers.WAVES_PER_SIMD[plan.budget.waves_per_simd](lds))
        elif plan.preferred_waves > 1:
            head.append(helpers.PREFERS_WAVES[plan.preferred_waves]())
        return ir.sequence([*head, body])


def fold_lds_addresses(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Adds a tile's offset to the address of all LDS, not to a pointer.

    LLVM does not fold the latter, and would convert the pointer anew on every iteration.
    """
    binds = ir.nodes(function.body, tirx.Bind)
    tiles = {b.var: list(b.value.args)[1:] for b in binds if _LDS_AT.is_called_by(b.value)}

    def fold(call: tirx.Call) -> tirx.PrimExpr | None:
        if _LDS_AT.is_called_by(call):
            return tirx.call_intrin("handle", "tirx.handle_add_byte_offset", *call.args[1:])
        if not helpers.LDS_ADDRESS.is_called_by(call) or call.args[1] not in tiles:
            return None
        lds, offset = tiles[call.args[1]]
        return helpers.LDS_ADDRESS.value("int32", lds) + offset.astype("int32")

    return ir.rewrite(function, fold, "Call") if tiles else function
