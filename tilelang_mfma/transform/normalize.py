"""Bring every GEMM to the form that `GemmMFMA` lowers, by copying through new fragments.

Afterwards an operand is a matrix in LDS or a whole fragment of ours, and C is a whole fragment of
the instruction's accumulator type. Where layouts agree, a copy between fragments costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilelang.layout import Fragment
from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.intrinsics.formats import F32, SCALE_BLOCK, Format
from tilelang_mfma.intrinsics.preshuffle import blocked
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.distribution import Distribution, Index, ceil_div
from tilelang_mfma.layout.tir import from_fragment
from tilelang_mfma.plan.gemm import candidates
from tilelang_mfma.tileop.call import GemmCall, Region, is_shared
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.parse import elementwise, fill, parse
from tilelang_mfma.transform.tree import Elementwise, Gemm, Node, Place, Scope, replace_nodes, walk

_NARROW = ("float16", "bfloat16")


def normalize(kernel: Kernel, nodes: list[Node]) -> list[Node]:
    for node in walk(nodes):
        if isinstance(node, Gemm):
            node.call.check_for_mfma()
    nodes = replace_nodes(nodes, lambda node: _widen_around(kernel, node))
    return replace_nodes(
        nodes, lambda node: _gemm(kernel, node) if isinstance(node, Gemm) else None
    )


def is_ours(kernel: Kernel, fragment: tirx.Buffer) -> bool:
    """Whether our layouts can describe it. Otherwise it is TileLang's, and reached through LDS."""
    given = kernel.layouts.get(fragment.data)
    return kernel.movable(fragment) and (given is None or given_layout(given) is not None)


def given_layout(fragment: Fragment) -> Distribution | None:
    return from_fragment(fragment, ceil_div(int(fragment.get_thread_size()), WAVE) * WAVE)


def gemm_node(call: GemmCall, place: Place) -> Gemm:
    return Gemm(tirx.Evaluate(call.to_tir()), place, call)


def _accumulator(kernel: Kernel, node: Gemm) -> Format:
    request = node.call.request(kernel.arch, node.place.team.wave_count())
    usable = request.problem.instructions(False)
    return (usable or candidates(request)[0][1].instructions)[0].accumulator


def _widen_around(kernel: Kernel, node: Node) -> list[Node] | None:
    """Keep a 16-bit C in f32 throughout a loop in which only GEMMs touch it."""
    if not isinstance(node, Scope) or not isinstance(node.stmt, tirx.For | tirx.While):
        return None
    inside = list(walk([node]))
    for gemm in (n for n in inside if isinstance(n, Gemm)):
        c = gemm.call.c.buffer
        if str(c.dtype) not in _NARROW or _accumulator(kernel, gemm) is not F32:
            continue
        users = (n for n in inside if c.data in n.effects.reads | n.effects.writes)
        if gemm.place.team == node.place.team and all(_only_accumulates(n, c) for n in users):
            whole = Region.of(c)
            wide = _temporary(kernel, c, whole.extents, F32.dtypes[0])
            loop = parse(kernel, ir.redirect(node.stmt, {c: ir.onto(wide.buffer)}), node.place)
            loop = replace_nodes(loop, lambda inner: _widen_around(kernel, inner))
            return [_assign(wide, whole, node.place), *loop, _assign(whole, wide, node.place)]
    return None


def _only_accumulates(node: Node, c: tirx.Buffer) -> bool:
    return (
        isinstance(node, Gemm)
        and node.call.c.buffer.same_as(c)
        and not any(region.buffer.data.same_as(c.data) for region in node.call.operands)
    )


def _temporary(kernel: Kernel, like: tirx.Buffer, shape: Sequence[int], dtype: object) -> Region:
    return Region.of(kernel.allocate(f"{like.name}_tile", shape, dtype, "local.fragment"))


def _at(region: Region, indices: Sequence[Index]) -> list[Index]:
    """The indices in the buffer of an element of the region's last axes."""
    padded = [0] * (len(region.origin) - len(indices)) + list(indices)
    return [start + index for start, index in zip(region.origin, padded, strict=True)]


def _assign(target: Region, source: Region, place: Place, *, add: bool = False) -> Elementwise:
    shape = min(target.extents, source.extents, key=len)
    variables = [tirx.Var(f"i{dim}", "int32") for dim in range(len(shape))]
    value = ir.load(source.buffer, _at(source, variables)).astype(target.buffer.dtype)
    if add:
        value = value + ir.load(target.buffer, _at(target, variables))
    body = ir.store(target.buffer, _at(target, variables), value)
    return elementwise(None, place, variables, shape, body)


def _usable(kernel: Kernel, region: Region) -> bool:
    if is_shared(region.buffer):
        return ir.static_shape(region.buffer) is not None
    whole_matrix = region.in_registers and region.whole and len(region.extents) == 2
    return whole_matrix and is_ours(kernel, region.buffer)


def _gemm(kernel: Kernel, node: Gemm) -> list[Node]:
    call, place = node.call, node.place
    accumulator = _accumulator(kernel, node)
    before: list[Node] = []
    after: list[Node] = []
    operands = []
    for index, region in enumerate(call.operands):
        staged = (
            _scales(kernel, call, index, place)
            if index >= 2
            else _operand(kernel, call, index, place)
        )
        operands.append(staged[0] if staged else region)
        before += staged[1:] if staged else []

    c, clear, dtype = call.c, call.clear, str(call.c.buffer.dtype)
    if dtype not in accumulator.dtypes or not _usable(kernel, c):
        if "float" not in dtype and "float" in accumulator.dtypes[0]:
            raise ValueError(
                f"C is {c.buffer.name}, of dtype {dtype}, but these operands give "
                f"{accumulator.dtypes[0]}: make C a float fragment, and convert it afterwards"
            )
        c = _temporary(kernel, c.buffer, c.extents[-2:], accumulator.dtypes[0])
        if dtype in accumulator.dtypes or (dtype in _NARROW and accumulator is F32):
            before.append(_assign(c, call.c, place))
            after.append(_assign(call.c, c, place))
        else:  # The accumulator cannot hold C's values, so the product is added to them.
            before += cleared(kernel, call.c, clear, place)
            after.append(_assign(call.c, c, place, add=True))
            clear = True
    if not before and not after:
        return [node]
    transposed = tuple(call.k_last(side) == bool(side) for side in (0, 1))
    call = replace(
        call.replacing(operands, c),
        clear=clear,
        transposed=(transposed[0], transposed[1]),
        preshuffled=(False, False),
        granularities=(SCALE_BLOCK, SCALE_BLOCK),
        k_start=0,
    )
    return [*before, gemm_node(call, place), *after]


def cleared(kernel: Kernel, region: Region, condition: Index, place: Place) -> list[Node]:
    """Zero the region if the condition holds."""
    zeros = fill(region, 0, place)
    if isinstance(condition, int):
        return [zeros] if condition else []
    return parse(kernel, tirx.IfThenElse(condition.astype("bool"), zeros.stmt, None), place)


def _operand(kernel: Kernel, call: GemmCall, side: int, place: Place) -> tuple[Region, Node] | None:
    region = call.operands[side]
    if call.preshuffled[side]:
        shape = call.stored_shape(side)
        tile = _temporary(kernel, region.buffer, shape, region.buffer.dtype)
        variables = [tirx.Var(name, "int32") for name in ("row", "k")]
        value = ir.load(region.buffer, _at(region, blocked(variables, region.extents[-2:])))
        return tile, elementwise(
            None, place, variables, shape, ir.store(tile.buffer, variables, value)
        )
    if _usable(kernel, region):
        return None
    tile = _temporary(kernel, region.buffer, region.extents[-2:], region.buffer.dtype)
    return tile, _assign(tile, region, place)


def _scales(kernel: Kernel, call: GemmCall, index: int, place: Place) -> tuple[Region, Node] | None:
    """One byte for each block of K, whatever the granularity and packing of the user's scales."""
    region, granularity = call.operands[index], call.granularities[index - 2]
    shape = (region.extents[-2], ceil_div(call.shape()[2], SCALE_BLOCK))
    size, from_start = (
        element_size(region.buffer),
        isinstance(call.k_start, int) and not call.k_start,
    )
    if (
        from_start
        and (size, granularity, region.extents[-2:]) == (1, SCALE_BLOCK, shape)
        and _usable(kernel, region)
    ):
        return None
    tile = _temporary(kernel, region.buffer, shape, "uint8" if size > 1 else region.buffer.dtype)
    row, block = tirx.Var("row", "int32"), tirx.Var("block", "int32")
    number = kernel.simplify((call.k_start + block * SCALE_BLOCK) // granularity)
    value = ir.load(region.buffer, _at(region, [row, number // size]))
    if size > 1:
        value = value >> (number % size * 8).astype(value.dtype)
    return tile, elementwise(
        None, place, [row, block], shape, ir.store(tile.buffer, [row, block], value)
    )
