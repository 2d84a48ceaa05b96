"""Brings every GEMM to the form that `GemmMFMA` lowers, by copying through new fragments.

Afterwards an operand is a matrix in LDS or a whole fragment, and C is a whole fragment of the
instruction's accumulator type. Where layouts agree, a copy between fragments costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import F32, SCALE_BLOCK, Format
from tilelang_mfma.intrinsics.preshuffle import blocked
from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.program.call import GemmCall, Region
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Branch, Gemm, Loop, Map, Node, Place, redirected, walk
from tilelang_mfma.program.operators import fill

_FRAGMENT = "local.fragment"


def cleared(region: Region, condition: Index, place: Place) -> list[Node]:
    """Zeroes the region if the condition holds."""
    zeros = fill(region, 0, place)
    if isinstance(condition, int):
        return [zeros] if condition else []
    return [Branch.when(condition.astype("bool"), zeros, place)]


@dataclass(frozen=True)
class GemmLegalizer:
    """Rewrites GEMMs. `bases` has the view of each fragment that its layout is for."""

    kernel: Kernel
    bases: Mapping[tirx.Var, tirx.Buffer]

    def around_loop(self, node: Node) -> list[Node]:
        """Keeps C in an accumulator of its own throughout a loop in which only GEMMs touch it."""
        inside = list(walk([node])) if isinstance(node, Loop) else []
        for gemm in (n for n in inside if isinstance(n, Gemm)):
            c, accumulator = gemm.call.c.buffer, self._accumulator(gemm)
            users = [n for n in inside if c.data in n.effects.touches]
            is_copied = ir.is_shared(c) or str(c.dtype) not in accumulator.dtypes
            pays = _holds(accumulator, c) and (is_copied or c.data in self.kernel.layouts)
            if pays and all(_only_accumulates(user, gemm) for user in users):
                whole, place = Region.of(c), replace(node.place, group=gemm.place.group)
                own = temporary(c, whole.extents, accumulator.dtypes[0])
                (loop,) = redirected([node], {c: ir.onto(own.buffer)})
                before, after = _assignment(own, whole, place), _assignment(whole, own, place)
                return [before, *self.around_loop(loop), after]
        return [node]

    def around_gemm(self, node: Node) -> list[Node]:
        """Copies the operands and C of one GEMM through new tiles, where they need it."""
        if not isinstance(node, Gemm):
            return [node]
        call, place, accumulator = node.call, node.place, self._accumulator(node)
        operands, before, after = list(call.operands), list[Node](), list[Node]()
        for index in range(len(operands)):
            if copy := (self._scales if index >= 2 else self._operand)(call, index, place):
                operands[index] = Region.of(copy.body.buffer)
                before.append(copy)

        c, clear = call.c, call.clear
        if not (str(c.buffer.dtype) in accumulator.dtypes and c.in_registers and self._usable(c)):
            c = temporary(c.buffer, c.extents[-2:], accumulator.dtypes[0])
            adds = not _holds(accumulator, call.c.buffer)  # So the result is added to C afterwards.
            if adds:
                before, clear = before + cleared(call.c, clear, place), True
            elif call.c.buffer.data in node.effects.reads:
                before.append(_assignment(c, call.c, place))
            after.append(_assignment(call.c, c, place, add=adds))
        if not before and not after:
            return [node]
        call = replace(
            call.replacing(operands, c),
            clear=clear,
            transposed=(not call.k_last(0), call.k_last(1)),
            preshuffled=(False, False),
            scales_preshuffled=(False, False),
            granularities=(SCALE_BLOCK, SCALE_BLOCK),
            k_start=0,
        )
        return [*before, Gemm(place, call), *after]

    def _accumulator(self, node: Gemm) -> Format:
        c = node.call.c.buffer
        with blaming(node.place.source, node.effects.buffers):
            found = node.call.problem(self.kernel.arch).accumulator
            if "float" not in str(c.dtype) and "float" in found.dtypes[0]:
                raise ValueError(
                    f"C is {c.name}, of dtype {c.dtype}, but these operands give "
                    f"{found.dtypes[0]}: make C a float fragment, and convert it afterwards"
                )
        return found

    def _usable(self, region: Region) -> bool:
        """Whether it is in LDS, or is a whole fragment in the view that has the layout."""
        buffer = region.buffer
        is_base = buffer.same_as(self.bases.get(buffer.data, buffer))
        is_matrix = region.in_registers and region.whole and len(region.extents) == 2
        return ir.is_shared(buffer) or (is_matrix and is_base)

    def _operand(self, call: GemmCall, side: int, place: Place) -> Map | None:
        region = call.operands[side]
        if call.preshuffled[side]:
            return staged(region, call.stored_shape(side), place, _unshuffling(region))
        return None if self._usable(region) else staged(region, region.extents[-2:], place)

    def _scales(self, call: GemmCall, index: int, place: Place) -> Map | None:
        """Copies scales into one byte for each block of K, unless the user's are so already."""
        region, side = call.operands[index], call.scaled[index - 2]
        granularity = call.granularities[side]
        shape = (call.shape()[side], ceil_div(call.shape()[2], SCALE_BLOCK))
        if call.scales_preshuffled[side]:
            # Each scale serves several waves, which share it through LDS.
            scope = "shared.dyn" if ir.is_global(region.buffer) else _FRAGMENT
            return staged(region, shape, place, _unshuffling(region), scope)
        size = ir.element_size(region.buffer)
        as_given = (size, granularity, region.extents[-2:]) == (1, SCALE_BLOCK, shape)
        if as_given and ir.is_zero(call.k_start) and self._usable(region):
            return None
        tile = temporary(region.buffer, shape, "uint8" if size > 1 else region.buffer.dtype)
        row, block = ir.variables(2)
        number = self.kernel.facts.simplify((call.k_start + block * SCALE_BLOCK) // granularity)
        value = region.load([row, number // size])
        if size > 1:
            value = value >> (number % size * 8).astype(value.dtype)
        return Map(place, (row, block), shape, tile.store([row, block], value))


def _holds(accumulator: Format, c: tirx.Buffer) -> bool:
    """Whether the accumulator's type can hold every value of C's."""
    dtype = str(c.dtype)
    return dtype in accumulator.dtypes or (dtype in ("float16", "bfloat16") and accumulator is F32)


def _only_accumulates(node: Node, like: Gemm) -> bool:
    c = like.call.c.buffer
    return (
        isinstance(node, Gemm)
        and node.place.group == like.place.group
        and node.call.c.buffer.same_as(c)
        and not any(region.buffer.data.same_as(c.data) for region in node.call.operands)
    )


def temporary(of: tirx.Buffer, shape: Sequence[int], dtype: Any, scope: str = _FRAGMENT) -> Region:
    return Region.of(tirx.decl_buffer(shape, dtype, f"{of.name}_tile", scope=scope))


def staged(
    region: Region, shape: tuple[int, ...], place: Place, order: Any = list, scope: str = _FRAGMENT
) -> Map:
    """Copies a matrix into a new tile. `order` maps the tile's indices to the region's."""
    at, tile = ir.variables(2), temporary(region.buffer, shape, region.buffer.dtype, scope)
    return Map(place, tuple(at), shape, tile.store(at, region.load(order(at))))


def _unshuffling(region: Region) -> Callable[[Sequence[Index]], Sequence[Index]]:
    return lambda at: blocked(at, region.extents[-2:])


def _assignment(target: Region, source: Region, place: Place, *, add: bool = False) -> Map:
    shape = min(target.extents, source.extents, key=len)
    at = ir.variables(len(shape))
    value = source.load(at).astype(target.buffer.dtype)
    return Map(place, tuple(at), shape, target.store(at, value + target.load(at) if add else value))
