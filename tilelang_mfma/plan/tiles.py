"""How each tile lies in LDS, from all the ways in which the kernel reads and writes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.intrinsics.transfer import possible_values
from tilelang_mfma.layout.moves import WIDEST, Pattern
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tiles import TileUse, plan_any_tile, plan_tile
from tilelang_mfma.layout.tir import NotConstant, evaluate
from tilelang_mfma.plan import fills
from tilelang_mfma.plan.narrow import BAND_ROWS
from tilelang_mfma.plan.sources import find_source, is_upright
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.copies import Copy, as_copy
from tilelang_mfma.program.effects import Access
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Gemm, Map, Node, Opaque, effects_of, expand, walk
from tilelang_mfma.tileop.tilings import operand_uses

_MOST_COPY_BYTES = 512
"""For each thread. A larger tile that is not prefetched is filled by a plain loop. At 0,
`gfx950/ops/attention-72` is estimated 2% slower."""
_MOST_ELEMENTS = 1 << 16
"""Bounds compile time: the largest loop whose accesses are looked at one by one."""


@dataclass(frozen=True)
class LdsTile:
    name: str
    dtype: str
    shape: tuple[int, ...]
    uses: tuple[TileUse, ...]
    layout: TileLayout | None
    """None if it lies in the user's layout, or else row by row."""


@dataclass(frozen=True)
class Tabled(Pattern):
    """Any other subscripts, by their values in each thread and register."""

    values: bytes

    def table(self) -> tuple[np.ndarray, ...]:
        found = self.distribution
        return tuple(np.frombuffer(self.values, np.int32).reshape(2, found.threads, -1))


def _operands(nodes: Sequence[Node]) -> Iterator[tuple[Gemm, int, Region]]:
    for node in (node for node in walk(nodes) if isinstance(node, Gemm)):
        yield from ((node, i, r) for i, r in enumerate(node.call.operands) if not r.in_registers)


def with_copies(program: Program, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Recognises the loops that fill a GEMM's tiles from global memory."""
    tiles = {region.buffer.data for _, _, region in _operands(nodes)}

    def recognised(node: Node) -> list[Node]:
        copy = as_copy(program, node) if node.effects.writes & tiles else None
        return [copy if copy and copy.bytes <= _MOST_COPY_BYTES * program.kernel.threads else node]

    return expand(nodes, recognised)


def to_transpose(program: Program, nodes: Sequence[Node]) -> set[tirx.Var]:
    """Finds the tiles that every GEMM reads down the columns, and only our own copies write."""
    down, kept = set[tirx.Var](), set(program.fixed_tiles)
    for gemm, operand, region in _operands(nodes):
        tile = region.buffer
        pays = fills.worth_transposing(_matrix(tile), ir.element_size(tile), program.kernel.arch)
        (down if pays and operand < 2 and not gemm.call.k_last(operand) else kept).add(tile.data)
    for node in walk(nodes):
        kept.update(() if isinstance(node, Copy) and not node.direct else node.effects.writes)
    return down - kept


def copy_pattern(copy: Copy, layout: TileLayout | None, program: Program) -> Pattern:
    tile, kernel = copy.target.buffer, program.kernel
    if copy.layout is not None and not ir.is_shared(tile):
        return Pattern(copy.layout)
    if copy.direct and layout is not None:
        return fills.direct_pattern(layout, copy.iterations, kernel.threads, kernel.arch)
    (rows, columns), gathered = copy.extents, bool(not copy.reads and copy.table_entries())
    transposed = layout is not None and layout.transposed
    size = ir.element_size(tile)
    usual = fills.fill_pattern((rows, columns), size, kernel.threads, transposed, gathered)
    return (
        usual if all(is_upright(copy, read) for read in copy.reads) else _fewest_lines(copy, usual)
    )


@lru_cache(maxsize=64)
def _fewest_lines(copy: Copy, usual: fills.FillPattern) -> Pattern:
    """Picks the way to deal a tile out in which the loads of its sources touch the fewest lines."""
    heights = [WIDEST // ir.element_size(read.buffer) for read in copy.reads]
    return min(
        fills.variants(usual, heights),
        key=lambda pattern: sum(find_source(copy, read, pattern).lines for read in copy.reads),
    )


def plan_tiles(
    program: Program, nodes: Sequence[Node], transposed: set[tirx.Var]
) -> Mapping[tirx.Var, LdsTile]:
    uses: dict[tirx.Var, list[TileUse]] = defaultdict(list)
    for gemm, operand, read in _operands(nodes):
        assert gemm.tiling is not None
        uses[read.buffer.data] += operand_uses(gemm.tiling, operand, corner(read))
    # A thread's own statements were written with rows in mind.
    by_threads = effects_of(node for node in walk(nodes) if isinstance(node, Opaque)).touches
    kept = program.fixed_tiles | (by_threads - set(uses))
    buffers = {b.data: b for b in reversed(effects_of(nodes).buffers) if ir.is_shared(b)}
    buffers |= {b.data: b for b in program.kernel.root.alloc_buffers if b.data in buffers}
    plain = {
        data: TileLayout(_matrix(tile), ir.element_size(tile), data in transposed)
        for data, tile in buffers.items()
        if data not in kept and len(tile.shape) > 1
    }
    free = set(uses) - by_threads  # Only GEMMs read these, and only plain loops write them.
    banded = {n.target.buffer.data for n in walk(nodes) if isinstance(n, Copy) and n.iterations > 1}
    for node in walk(nodes):
        if isinstance(node, Map):
            free -= node.effects.touches if isinstance(node, Copy) else node.effects.reads
        if isinstance(node, Copy) and ir.is_shared(tile := node.target.buffer):
            if not node.direct:  # Direct loads write LDS in order, and cannot conflict.
                pattern = copy_pattern(node, plain.get(tile.data), program)
                uses[tile.data].append(TileUse(pattern, corner(node.target), True))
        elif isinstance(node, Map):
            for access in (a for a in node.effects.accesses if a.storage in plain):
                uses[access.storage] += _uses(node, access)
    tiles = {}
    for data in dict.fromkeys([*uses, *reversed(buffers)]):
        found, tile = tuple(dict.fromkeys(uses[data])), buffers[data]
        solve = plan_any_tile if data in free and any(use.write for use in found) else plan_tile
        layout = solve(plain[data], found, program.kernel.arch) if data in plain else None
        if data in banded:
            layout = replace(plain[data], band=BAND_ROWS * plain[data].shape[1])
        if data not in program.kernel.dynamic_tiles:
            tiles[data] = LdsTile(tile.name, str(tile.dtype), ir.shape_of(tile), found, layout)
    return tiles


def _uses(node: Map, access: Access) -> list[TileUse]:
    """Tabulates one of a loop's accesses, with every other variable at zero."""
    loop = node.layout
    if loop is None or access.indices is None or loop.registers * loop.threads > _MOST_ELEMENTS:
        return []
    own = Pattern(loop).table()
    values = dict.fromkeys(node.effects.variables, 0) | dict(zip(node.variables, own, strict=True))
    try:
        at = [evaluate(index, values) for index in access.indices[-2:]]
    except NotConstant:
        return []
    extents = (loop.threads, loop.registers)
    inside = (index % n for index, n in zip(at, _matrix(access.buffer), strict=True))
    table = np.array([np.broadcast_to(index, extents) for index in inside], np.int32)
    row, column = map(int, table[:, 0, 0])
    if len(own) == 2 and np.array_equal(table - table[:, :1, :1], own):
        return [TileUse(Pattern(loop), (row, column), access.writes)]
    return [TileUse(Tabled(loop, table.tobytes()), write=access.writes)] if own else []


def _matrix(buffer: tirx.Buffer) -> tuple[int, int]:
    *_, rows, columns = ir.shape_of(buffer)
    return rows, columns


def corner(region: Region) -> tuple[int, int]:
    """Gives one place where the region can start in its tile."""
    row, column = (possible_values(start, 0).start for start in region.origin[-2:])
    return row, column
