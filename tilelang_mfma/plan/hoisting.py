"""Hoists a GEMM's operand out of the loops that leave it alone, from LDS into registers.

That saves its reads on every iteration, and frees its LDS for the loop's own tiles.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.plan.budget import Budget, registers
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.fills import Fill
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Branch, Gemm, Loop, Node, effects_of, expand, walk
from tilelang_mfma.tileop.tilings import SMALLEST_MFMA, Policy


@dataclass(frozen=True)
class Operand:
    """A whole tile in LDS that a GEMM reads, and the first loop from which on it is unchanged."""

    gemm: Gemm
    side: int
    loop: Loop

    @property
    def tile(self) -> tirx.Buffer:
        return self.gemm.call.operands[self.side].buffer


def steady_operands(program: Program) -> list[Operand]:
    """Finds those that can be hoisted. A tile must have been filled, in case its loop is empty."""
    found: dict[tuple[Gemm, int], Operand] = {}

    def visit(nodes: Sequence[Node], filled: frozenset[tirx.Buffer]) -> frozenset[tirx.Buffer]:
        first: dict[tirx.Buffer, Loop] = {}
        for node in nodes:
            written = effects_of([node]).writes
            first = {tile: loop for tile, loop in first.items() if tile.data not in written}
            if isinstance(node, Loop) and node.place.group.everyone:
                for operand in _left_alone(program, node, filled):
                    earliest = replace(operand, loop=first.setdefault(operand.tile, node))
                    found.setdefault((operand.gemm, operand.side), earliest)
            if isinstance(node, Block):
                after = [visit(body, filled) for body in node.bodies]
                is_even = isinstance(node, Branch) and not program.uniformity.diverges(node)
                filled = frozenset.intersection(*after) if is_even else filled
            elif fill := Fill.of(node):
                filled |= {fill.tile}
        return filled

    visit(program.nodes, frozenset())
    return list(found.values())


def _left_alone(program: Program, loop: Loop, filled: Collection[tirx.Buffer]) -> Iterator[Operand]:
    kernel = program.kernel
    kept = kernel.changed_by(loop.inner_effects) | (program.fixed_tiles - {*kernel.layouts})
    for gemm in (node for node in walk([loop]) if isinstance(node, Gemm)):
        call = gemm.call
        is_plain = len(call.operands) == 2 and not any((*call.formats, *call.preshuffled))
        operands = call.operands if is_plain and gemm.place.group.everyone else ()
        for side, region in enumerate(operands):
            is_tile = ir.is_shared(region.buffer) and region.whole and len(region.extents) == 2
            if is_tile and region.buffer in filled and region.buffer.data not in kept:
                yield Operand(gemm, side, loop)


def worth_hoisting(program: Program, budget: Budget, operands: Sequence[Operand]) -> list[Operand]:
    """Picks each A of which no two waves need the same part, while registers last."""
    threads, chosen = program.kernel.threads, list[Operand]()

    def share(tile: tirx.Buffer) -> int:
        return registers(ir.shape_of(tile), ir.element_size(tile), threads)

    for operand in operands:
        call, effects = operand.gemm.call, operand.loop.inner_effects
        staged = (b for b in effects.buffers if ir.is_shared(b) and b.data in effects.writes)
        tiles = {other.tile for other in (*chosen, operand) if other.loop is operand.loop}
        needed = budget.needed(sum(map(share, (*effects.fragments, *staged, *tiles))))
        is_even = call.shape()[0] % (SMALLEST_MFMA * threads // WAVE) == 0
        has_own_rows = is_even and not operand.side and call.policy == Policy.FULL_ROW
        is_pipelined = any(isinstance(node, Loop) and node.stages for node in walk([operand.loop]))
        if has_own_rows and is_pipelined and not budget.spilled(needed):
            chosen.append(operand)
    return chosen


def hoisted(program: Program, operands: Collection[Operand]) -> Program:
    """Reads each operand into a fragment before its loop. GEMMs that take it alike share one."""
    copies: dict[tuple[object, ...], tirx.Buffer] = {}
    before: dict[Node, list[Node]] = {}
    gemms: dict[Node, Gemm] = {}
    for operand in operands:
        tile, side, gemm = operand.tile, operand.side, gemms.get(operand.gemm, operand.gemm)
        if (key := (operand.loop, tile, side, gemm.call.k_last(side))) not in copies:
            own = tirx.decl_buffer(tile.shape, tile.dtype, tile.name, scope="local.fragment")
            copies[key], read = own, Fill(own, partial(ir.load, tile)).node(operand.loop.place)
            before.setdefault(operand.loop, []).append(read)
        regions = list(gemm.call.operands)
        regions[side] = Region.of(copies[key])
        gemms[operand.gemm] = replace(gemm, call=gemm.call.replacing(regions, gemm.call.c))
    if not operands:
        return program
    nodes = expand(program.nodes, lambda node: [*before.get(node, ()), gemms.get(node, node)])
    return replace(program, nodes=nodes)
