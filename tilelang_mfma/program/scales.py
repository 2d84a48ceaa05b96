"""Applies the MX scales that neither an MFMA nor the widening of an operand takes as they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.formats import F32, SCALE_BLOCK
from tilelang_mfma.intrinsics.tiling import Problem
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.gemms import GemmLegalizer, cleared, temporary
from tilelang_mfma.program.nodes import Gemm, Map, Node
from tilelang_mfma.program.operators import fill

_ONE = 127
"""The E8M0 byte for a scale of 1: the format's exponent bias."""


def with_usable_scales(legalizer: GemmLegalizer, node: Node) -> list[Node]:
    """Rewrites a legalised GEMM, so that the chip can apply its scales."""
    if not isinstance(node, Gemm) or not node.call.scaled:
        return [node]
    problem = node.call.problem(legalizer.kernel.arch)
    if problem.has_scaled_instruction:
        return _with_both(node)
    if problem.scales_while_widening:
        return [node]
    if problem.accumulator is not F32:
        with blaming(node.place.source, node.effects.buffers):
            raise ValueError(
                f"MX scales are given for {' × '.join(f.name for f in problem.formats)}, but they "
                "need a float32 accumulator: use floats of at most 32 bits, or scale the result"
            )
    return [part for each in _by_blocks(node, problem) for part in legalizer.around_gemm(each)]


def _with_both(node: Gemm) -> list[Node]:
    """Gives the side that has no scales a tile of ones, as the instruction takes two."""
    call = node.call
    if len(call.scaled) == 2:
        return [node]
    *operands, given = call.operands
    side = 1 - call.scaled[0]
    ones = temporary(given.buffer, (call.shape()[side], given.extents[-1]), "uint8")
    scales = (given, ones) if side else (ones, given)
    both = replace(call, operands=(*operands, *scales), scaled=(0, 1))
    return [fill(ones, _ONE, node.place), replace(node, call=both)]


def _by_blocks(node: Gemm, problem: Problem) -> Iterator[Node]:
    """Runs a GEMM for each block of K, and scales its result as that is added to C."""
    call, place = node.call, node.place
    part = temporary(call.c.buffer, call.c.extents, "float32")

    def k_block(side: int, start: int) -> Region:
        whole, dim = call.operands[side], problem.k_dim(side) - 2
        origin, extents = list(whole.origin), list(whole.extents)
        origin[dim] += problem.stored(side, start)
        extents[dim] = problem.stored(side, min(SCALE_BLOCK, problem.k - start))
        return Region(whole.buffer, tuple(origin), tuple(extents))

    def exponent(side: int, row: tirx.Var, block: int) -> tirx.PrimExpr:
        if side not in call.scaled:
            return tirx.const(_ONE)
        scales, _ = call.scales(side)
        byte = scales.load([row, block])
        return (byte if byte.dtype == "uint8" else tirx.reinterpret("uint8", byte)).astype("int32")

    yield from cleared(call.c, call.clear, place)
    for block, start in enumerate(range(0, problem.k, SCALE_BLOCK)):
        operands, at = [k_block(side, start) for side in (0, 1)], ir.variables(2)
        yield Gemm(place, replace(call.unscaled().replacing(operands, part), clear=True))
        exponents = (exponent(side, at[side], block) for side in (0, 1))
        added = helpers.SCALED.value("float32", part.load(at), *exponents)
        yield Map(place, tuple(at), call.c.extents, call.c.store(at, call.c.load(at) + added))
