"""Bring every GEMM to the form that `GemmMFMA` lowers, by copying through new fragments.

Afterwards an operand is a matrix in LDS or a whole fragment, and C is a whole fragment of the
instruction's accumulator type. Where layouts agree, a copy between fragments costs nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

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
_NARROW = ("float16", "bfloat16")


def cleared(region: Region, condition: Index, place: Place) -> list[Node]:
    """Zero the region if the condition holds."""
    zeros = fill(region, 0, place)
    if isinstance(condition, int):
        return [zeros] if condition else []
    header = tirx.IfThenElse(condition.astype("bool"), tirx.Evaluate(0), tirx.Evaluate(0))
    return [Branch(place, header, ((zeros,), ()))]


@dataclass(frozen=True)
class Staging:
    kernel: Kernel
    bases: Mapping[tirx.Var, tirx.Buffer]

    def around_loop(self, node: Node) -> list[Node]:
        """Keep C in a fragment of its own throughout a loop in which only GEMMs touch it."""
        inside = list(walk([node])) if isinstance(node, Loop) else []
        for gemm in (n for n in inside if isinstance(n, Gemm)):
            c, accumulator = gemm.call.c.buffer, self._accumulator(gemm)
            users = [n for n in inside if c.data in n.effects.touches]
            if str(c.dtype) in accumulator.dtypes:
                pays = ir.is_shared(c) or c.data in self.kernel.layouts
            else:
                pays = str(c.dtype) in _NARROW and accumulator is F32
            if pays and all(_only_accumulates(user, gemm) for user in users):
                whole, place = Region.of(c), replace(node.place, group=gemm.place.group)
                own = temporary(c, whole.extents, accumulator.dtypes[0])
                (loop,) = redirected([node], {c: ir.onto(own.buffer)})
                return [
                    assignment(own, whole, place),
                    *self.around_loop(loop),
                    assignment(whole, own, place),
                ]
        return [node]

    def around_gemm(self, node: Node) -> list[Node]:
        if not isinstance(node, Gemm):
            return [node]
        call, place, accumulator = node.call, node.place, self._accumulator(node)
        operands = list(call.operands)
        before: list[Node] = []
        after: list[Node] = []
        for index in range(len(operands)):
            if staged := (self._scales if index >= 2 else self._operand)(call, index, place):
                operands[index] = Region.of(staged.body.buffer)
                before.append(staged)

        c, clear, dtype = call.c, call.clear, str(call.c.buffer.dtype)
        if dtype not in accumulator.dtypes or not (c.in_registers and self._usable(c)):
            c = temporary(c.buffer, c.extents[-2:], accumulator.dtypes[0])
            if dtype in accumulator.dtypes or (dtype in _NARROW and accumulator is F32):
                before += [assignment(c, call.c, place)] * (
                    call.c.buffer.data in node.effects.reads
                )
                after.append(assignment(call.c, c, place))
            else:  # The accumulator cannot hold C's values, so the product is added to them.
                before += cleared(call.c, clear, place)
                after.append(assignment(call.c, c, place, add=True))
                clear = True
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
        buffer = region.buffer
        matrix = region.in_registers and region.whole and len(region.extents) == 2
        return ir.is_shared(buffer) or (
            matrix and buffer.same_as(self.bases.get(buffer.data, buffer))
        )

    def _operand(self, call: GemmCall, side: int, place: Place) -> Map | None:
        region = call.operands[side]
        if call.preshuffled[side]:
            return _unshuffled(region, call.stored_shape(side), place)
        if self._usable(region):
            return None
        return assignment(
            temporary(region.buffer, region.extents[-2:], region.buffer.dtype), region, place
        )

    def _scales(self, call: GemmCall, index: int, place: Place) -> Map | None:
        """One byte for each block of K, whatever the granularity and packing of the user's."""
        region, side = call.operands[index], call.scaled[index - 2]
        granularity = call.granularities[side]
        shape = (call.shape()[side], ceil_div(call.shape()[2], SCALE_BLOCK))
        if call.scales_preshuffled[side]:
            # Each scale serves several waves, which share it through LDS.
            scope = "shared.dyn" if ir.is_global(region.buffer) else _FRAGMENT
            return _unshuffled(region, shape, place, scope)
        size = ir.element_size(region.buffer)
        as_given = (size, granularity, region.extents[-2:]) == (1, SCALE_BLOCK, shape)
        if as_given and ir.is_zero(call.k_start) and self._usable(region):
            return None
        tile = temporary(region.buffer, shape, "uint8" if size > 1 else region.buffer.dtype)
        row, block = ir.variables(2)
        number = self.kernel.facts.simplify((call.k_start + block * SCALE_BLOCK) // granularity)
        value = ir.load(region.buffer, region.offset([row, number // size]))
        if size > 1:
            value = value >> (number % size * 8).astype(value.dtype)
        return Map(place, (row, block), shape, ir.store(tile.buffer, [row, block], value))


def _only_accumulates(node: Node, like: Gemm) -> bool:
    c = like.call.c.buffer
    return (
        isinstance(node, Gemm)
        and node.place.group == like.place.group
        and node.call.c.buffer.same_as(c)
        and not any(region.buffer.data.same_as(c.data) for region in node.call.operands)
    )


def temporary(
    like: tirx.Buffer, shape: Sequence[int], dtype: object, scope: str = _FRAGMENT
) -> Region:
    return Region.of(tirx.decl_buffer(shape, dtype, f"{like.name}_tile", scope=scope))


def _unshuffled(
    region: Region, shape: tuple[int, int], place: Place, scope: str = _FRAGMENT
) -> Map:
    at = ir.variables(2)
    value = ir.load(region.buffer, region.offset(blocked(at, region.extents[-2:])))
    tile = temporary(region.buffer, shape, value.dtype, scope)
    return Map(place, tuple(at), shape, ir.store(tile.buffer, at, value))


def assignment(target: Region, source: Region, place: Place, *, add: bool = False) -> Map:
    shape = min(target.extents, source.extents, key=len)
    at = ir.variables(len(shape))
    value = ir.load(source.buffer, source.offset(at)).astype(target.buffer.dtype)
    if add:
        value = value + ir.load(target.buffer, target.offset(at))
    return Map(place, tuple(at), shape, ir.store(target.buffer, target.offset(at), value))
