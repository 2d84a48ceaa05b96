"""A copy that goes from global memory straight into a multi-buffered tile, a wave at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.copies import BufferLoads
from tilelang_mfma.emit.gathers import Retime
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import narrow
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.tiles import copy_pattern
from tilelang_mfma.program.copies import Copy


class Direct:
    def __init__(self, storage: Storage, pipeline: Pipeline, copy: Copy) -> None:
        kernel, header, stack = storage.kernel, pipeline.header, copy.target.buffer
        self._copy, self._buffers, self._thread = copy, pipeline.buffers, kernel.thread
        self._pattern = copy_pattern(copy, storage.tile_layout(stack), storage.plan.program)
        self._wave, self._turn = ir.array("wave", 1, "int32"), tirx.Var("turn", header.extent.dtype)
        turns = header.extent + copy.iterations - 1
        kernel = replace(kernel, facts=kernel.facts.with_loops([self._turn], [turns]))
        read = narrow.share(copy, header, self._turn) if copy.iterations > 1 else copy.reads[0]
        self._loads = BufferLoads(kernel, copy, read, self._pattern, kernel.thread)
        self.pitch = int(storage.offset(stack)(1, 0, 0)) * ir.element_size(stack)
        """Bytes from one of the tile's buffers to the next."""

    @property
    def count(self) -> int:
        """Instructions in each wave."""
        return len(self._loads.moves)

    def declarations(self) -> list[tirx.Stmt]:
        wave = helpers.UNIFORM.value("int32", self._thread // WAVE)
        once = [tirx.AllocBuffer(self._wave), ir.store(self._wave, [0], wave)]
        return self._loads.declarations() + once

    def prefetches(
        self, number: Index, retime: Retime, active: Sequence[tirx.PrimExpr]
    ) -> list[tirx.Stmt]:
        """Lists the loads that complete that iteration's tile. Shared loads start below zero."""
        found = self._pattern.distribution
        stack, span = self._copy.target.buffer, self._copy.iterations
        vectors, width = found.shape[0], prod(found.shape[1:])
        turn = as_expr(number + (span - 1))
        start = turn.astype("int32") // span % self._buffers * (span * self.pitch)
        stride = WAVE * width * ir.element_size(stack)
        if span > 1:
            stride = int(stack.shape[0]) * self.pitch
            start += turn.astype("int32") % span * (vectors // WAVE * stride)

        def retimed(code: tirx.Stmt) -> tirx.Stmt:
            return ir.substitute(retime(code), {self._turn: turn.astype(self._turn.dtype)})

        pieces = []
        for move in self._loads.moves:
            wave, distance = self._wave[0], move.register // width * found.threads // WAVE
            if distance * WAVE + found.threads > vectors:  # The last waves repeat the first loads.
                wave, distance = tirx.truncmod(wave + distance, vectors // WAVE), 0
            address = helpers.LDS_ADDRESS.value("int32", stack) + start + wave * stride
            pieces.append(self._loads.load_to_lds(move, address, distance * stride, retimed))
        return [
            ir.sequence([self._loads.compute_addresses(retimed, active), pieces[0]]),
            *pieces[1:],
        ]
