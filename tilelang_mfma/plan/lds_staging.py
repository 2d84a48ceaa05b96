"""Stages small fragments through LDS, in a loop whose tiles are loaded straight into it.

LLVM does not count those loads. So its wait for a load into registers would wait for all of them
too, on every iteration.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import gcd

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.arch import BANK_BYTES, WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.copies import Copy, as_copy
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Loop, Map, Node

_SMALLEST_LOAD = WAVE * BANK_BYTES
_READ = 1


def mostly_skip_lds(copies: Collection[Copy]) -> bool:
    """Whether at least half of their bytes go into fragments, as preshuffled weights do."""
    in_fragments = sum(copy.bytes for copy in copies if copy.target.in_registers)
    return 2 * in_fragments >= sum(copy.bytes for copy in copies)


def through_lds(
    program: Program, loop: Loop, copies: Mapping[Node, Copy]
) -> tuple[Loop, dict[Node, Copy]] | None:
    """Gives the new loop and its copies, or None unless the fragments are the smaller part."""
    small = {node: copy for node, copy in copies.items() if copy.target.in_registers}
    # With none staged, `gfx950/w4a16-f16` is estimated 11% slower.
    if not small or mostly_skip_lds(copies.values()):
        return None
    body: list[Node] = []
    found = {node: copy for node, copy in copies.items() if node not in small}
    for node in loop.bodies[0]:
        parts = _in_two(small[node]) if node in small else [node]
        if node in small:
            if not parts or (copy := as_copy(program, parts[0])) is None:
                return None
            found[parts[0]] = copy
        body += parts
    return replace(loop, bodies=(tuple(body),)), found


def _in_two(copy: Copy) -> list[Node]:
    """Splits a copy at LDS. A line becomes a row, repeated until it fills whole waves' loads."""
    target, at, extents = copy.target.buffer, copy.variables, copy.extents
    if len(at) > 2 or len(at) != len(target.shape):
        return []
    rows = _SMALLEST_LOAD // gcd(_SMALLEST_LOAD, copy.bytes)
    variables, shape = (
        (at, extents) if len(at) == 2 else ((*ir.variables(1), *at), (rows, *extents))
    )
    tile = tirx.decl_buffer(shape, target.dtype, target.name, scope="shared.dyn")
    load = Map(copy.place, variables, shape, ir.store(tile, variables, copy.body.value))
    return [load, *(Map(copy.place, at, extents, step) for step in _read_back(copy, tile))]


def _read_back(copy: Copy, tile: tirx.Buffer) -> list[tirx.Stmt]:
    """Reads the fragment back. A narrow element leaves its dword in a statement that can wait.

    Where rows are long, a thread has runs of elements, and reads those whole.
    """
    target, at, bits = copy.target.buffer, copy.body.indices, tile.dtype.bits
    row, column = [0, *copy.variables][-2:]
    has_runs = len(at) == 2 and copy.extents[1] * bits >= 8 * WIDEST
    if (count := 8 * BANK_BYTES // bits) <= 1 or has_runs:
        return [ir.store(target, at, ir.load(tile, [row, column]))]
    words = tirx.decl_buffer(target.shape, "uint32", target.name, scope=target.scope())
    first = ir.load(tile, [row, column // count * count])
    first = tirx.call_intrin("handle", Op.get("tl.access_ptr"), first, count, _READ)
    own = ir.load(words, at) >> as_expr(column % count * bits).astype("uint32")
    return [
        ir.store(words, at, helpers.LDS_WORD.value("uint32", first)),
        ir.store(target, at, tirx.reinterpret(tile.dtype, own.astype(f"uint{bits}"))),
    ]
