"""Hoists a GEMM's A out of a pipelined loop that leaves it alone, from LDS into registers.

That saves its reads on every iteration, and frees its LDS for the loop's own tiles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.plan.budget import Budget, registers
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.fills import Fill
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Gemm, Loop, Node
from tilelang_mfma.tileop.tilings import SMALLEST_MFMA, Policy


def with_hoisted_operands(program: Program, budget: Budget) -> Program:
    def block(nodes: Sequence[Node], filled: frozenset[tirx.Buffer]) -> Iterator[Node]:
        for node in nodes:
            if isinstance(node, Loop) and node.stages and node.place.group.everyone:
                yield from _hoisted(program, budget, node, filled)
            elif isinstance(node, Block):
                yield replace(node, bodies=tuple(tuple(block(b, filled)) for b in node.bodies))
            else:
                filled |= {fill.tile} if (fill := Fill.of(node)) else set()
                yield node

    return replace(program, nodes=tuple(block(program.nodes, frozenset())))


def _hoisted(
    program: Program, budget: Budget, loop: Loop, filled: frozenset[tirx.Buffer]
) -> Iterator[Node]:
    """Hoists only tiles that are `filled`, which can be read even if the loop is empty."""
    threads, effects = program.kernel.threads, loop.inner_effects

    def share(tile: tirx.Buffer) -> int:
        return registers(ir.shape_of(tile), ir.element_size(tile), threads)

    changed = program.kernel.changed_by(effects)
    staged = (tile for tile in effects.buffers if ir.is_shared(tile) and tile.data in changed)
    held = sum(map(share, (*effects.fragments, *staged)))
    body, copies = list(loop.bodies[0]), dict[tirx.Buffer, Region]()
    for number, gemm in enumerate(body):
        if not (isinstance(gemm, Gemm) and _has_rows_for_each_wave(gemm, threads)):
            continue
        a, b = gemm.call.operands
        is_free = a.buffer in filled.difference(copies) and a.buffer.data not in changed
        fits = not budget.spilled(budget.needed(held + share(a.buffer)))
        if is_free and fits and a.buffer.data not in program.fixed_tiles:
            held += share(a.buffer)
            own = tirx.decl_buffer(a.extents, a.buffer.dtype, a.buffer.name, scope="local.fragment")
            copies[a.buffer] = Region.of(own)
            yield Fill(own, partial(ir.load, a.buffer)).node(loop.place)
        if a.buffer in copies:
            body[number] = replace(
                gemm, call=gemm.call.replacing([copies[a.buffer], b], gemm.call.c)
            )
    yield replace(loop, bodies=(tuple(body),)) if copies else loop


def _has_rows_for_each_wave(gemm: Gemm, threads: int) -> bool:
    """Whether its A is a whole tile in LDS, of which no two waves need the same part."""
    call, a = gemm.call, gemm.call.operands[0]
    is_plain = len(call.operands) == 2 and not any(call.formats) and gemm.place.group.everyone
    is_tile = ir.is_shared(a.buffer) and a.whole and len(a.extents) == 2
    is_even = call.shape()[0] % (SMALLEST_MFMA * threads // WAVE) == 0
    return is_plain and is_tile and is_even and call.policy == Policy.FULL_ROW
