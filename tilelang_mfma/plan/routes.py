"""Finds the iterations of a copy that whole-vector buffer loads can serve."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from tvm import arith, tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr, evaluate
from tilelang_mfma.plan.fills import direct_width
from tilelang_mfma.program.copies import Copy, TileRead
from tilelang_mfma.program.facts import Facts
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Opaque, effects_of, walk


def served(
    facts: Facts, header: tirx.For, copy: Copy, direct: bool, to_the_edge: bool
) -> tuple[Copy, Index] | None:
    """Makes the copy whole-vector buffer loads, and counts the leading iterations they serve.

    With `to_the_edge`, that includes a last one in which each vector is in its row or beyond.
    """
    count, reads = header.extent, []
    for read in copy.reads:
        conditions = read.reachable(facts) + (read.dword_aligned(facts) if direct else [])
        edge = read.edge_is_clean(facts)
        if not any(ir.mentions(condition, [header.loop_var]) for condition in edge):
            conditions += edge
        elif (until_edge := _count_inside(facts, header, read)) is not None:
            inside = tirx.min(count, until_edge.astype(count.dtype))
            room = ir.substitute(as_expr(read.room), {header.loop_var: header.min})
            whole = facts.unproved(to_the_edge and room % read.width == 0)
            count = tirx.Select(whole[0], count, inside) if whole else count
            read = replace(read, within_rows=any(map(ir.is_zero, whole)))
        else:
            return None
        if any(ir.mentions(condition, [header.loop_var]) for condition in conditions):
            return None
        count = tirx.Select(tirx.all(*conditions), count, count * 0) if conditions else count
        reads.append(read)
    count = facts.simplify(count)
    return None if ir.is_zero(count) else (replace(copy, reads=tuple(reads)), count)


def _count_inside(facts: Facts, header: tirx.For, read: TileRead) -> tirx.PrimExpr | None:
    """Counts the iterations until a tile that moves along the rows meets their end."""
    linear = arith.detect_linear_equation(as_expr(read.origin[-1]), [header.loop_var])
    step = facts.simplify(linear[0]) if linear else None
    if not isinstance(step, int) or step <= 0 or step % read.width:
        return None
    room = ir.substitute(read.room, {header.loop_var: header.min})
    return tirx.max((room - read.extents[-1] + step) // step, 0)


def served_directly(
    program: Program, header: tirx.For, copy: Copy, to_the_edge: bool
) -> tuple[Copy, Index] | None:
    """Does the same for loads straight into LDS, where they can fill the tile."""
    kernel, facts = program.kernel, program.kernel.facts
    tile, (rows, columns) = copy.target.buffer, copy.extents
    size = ir.element_size(tile)
    width = direct_width((rows, columns), size, kernel.arch)
    if not (copy.is_verbatim and width and len(tile.shape) == 2) or kernel.threads % WAVE:
        return None
    read = copy.reads[0]
    if read.buffer.data not in kernel.aligned:
        return None
    by_threads = effects_of(n for n in walk(program.nodes) if isinstance(n, Opaque))
    if tile.data in program.fixed_tiles | by_threads.touches:
        return None
    if width < WIDEST and read.dword_aligned(facts):
        return None  # So little is not worth losing the loop to a row of odd length.
    by_rows = read.width * size >= width and _moves_whole(copy, width // size)
    return served(facts, header, copy, True, to_the_edge) if by_rows else None


def _moves_whole(copy: Copy, count: int) -> bool:
    """Whether each vector of so many elements in the tile's rows is one in the tensor's too."""
    rows, columns = copy.extents
    row, vector, lane = np.indices((rows, columns // count, count))
    grid = dict(zip(copy.variables, (row, vector * count + lane), strict=True))
    *outer, last = (evaluate(as_expr(step), grid) + 0 * row for step in copy.reads[0].relative)
    is_in_one_row = all((index == index[..., :1]).all() for index in outer)
    return is_in_one_row and bool((last == last[..., :1] // count * count + lane).all())
