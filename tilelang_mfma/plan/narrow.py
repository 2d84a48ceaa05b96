"""Loads a tile with rows of a few bytes, such as MX scales, for several iterations at once.

A load costs by the cache lines that it touches, one for each row. So where `n` iterations' columns
make a whole vector, each iteration loads those of all `n` for one in `n` of the rows. A wave's load
lands in one piece, so the tile's buffers take turns in LDS by bands of that many rows.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import arith, tirx

from tilelang_mfma.arch import BANK_BYTES, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.copies import Copy, TileRead
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, walk

BAND_ROWS = WAVE * BANK_BYTES // WIDEST


def iterations_per_load(program: Program, header: tirx.For, copy: Copy) -> int:
    """Counts those that a direct load can serve: 1 unless the tile moves along the same rows."""
    (read,), facts, tile = copy.reads, program.kernel.facts, copy.target.buffer
    size, columns = ir.element_size(tile), copy.extents[1]
    *rows, start = map(as_expr, read.origin)
    linear = arith.detect_linear_equation(start, [header.loop_var])
    moves_along = linear and ir.is_zero(facts.simplify(linear[0] - columns))
    is_upright = len(rows) > 0 and all(map(ir.same, read.relative[-2:], copy.variables))
    leaves = (node for node in walk(program.nodes) if not isinstance(node, Block))
    if (
        columns * size not in (BANK_BYTES, 2 * BANK_BYTES)
        or not (moves_along and is_upright and max(read.extents[:-2], default=1) == 1)
        or any(ir.mentions(row, [header.loop_var]) for row in rows)
        or copy.conditions
        or facts.unproved(read.room * size % BANK_BYTES == 0)
        or sum(tile.data in node.effects.writes for node in leaves) > 1
    ):
        return 1
    return WIDEST // (columns * size)


def buffer_count(buffers: int, iterations: int) -> int:
    """Adds a spare buffer, which puts each band in the banks that a lone tile would use."""
    return buffers * iterations + (iterations > 1)


def share(copy: Copy, header: tirx.For, turn: tirx.Var) -> TileRead:
    """Finds what a turn loads. Iteration `t` has its tile after turn `t + copy.iterations - 1`."""
    (read,) = copy.reads
    rows, columns = copy.extents[0] // copy.iterations, copy.extents[1] * copy.iterations
    *outer, top, left = (
        ir.substitute(as_expr(o), {header.loop_var: header.min}) for o in read.origin
    )
    origin = (*outer, top + turn % copy.iterations * rows, left + turn // copy.iterations * columns)
    extents = (*read.extents[:-2], rows, columns)
    return replace(read, origin=origin, extents=extents, within_rows=False)
