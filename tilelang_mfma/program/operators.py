"""Writes out TileLang's tile operators as loops over their elements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from typing import Any

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.constants import converted
from tilelang_mfma.layout.distribution import Axis, Index, threads
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import pointer_to
from tilelang_mfma.program.facts import within
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Map, Node, Opaque, Place, Reduce

_NEARNESS = {"local.fragment": 2, "local": 2, "shared": 1, "shared.dyn": 1}
"""How near each scope is to the registers. Global memory is 0."""
_INSTEAD = {
    "sp": "we do not use the sparse MFMAs, so expand A to a dense tile and call T.gemm",
    "copy": "use T.copy, which T.Pipelined loads ahead",
    "gemm": "use T.gemm",
    "blockscaled": "use T.gemm_v2 with scale_a and scale_b",
}
"""Advice for the operators that are refused, by the last word of the name."""
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "max": tirx.max,
    "min": tirx.min,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
}


def combiner(kind: str, keeps_nan: bool = False) -> Callable[[Any, Any], Any]:
    combine = _COMBINE[kind.removeprefix("abs")]
    if not keeps_nan:
        return combine
    return lambda a, b: tirx.Select(tirx.isnan(a), a, tirx.Select(tirx.isnan(b), b, combine(a, b)))


def identity(kind: str, dtype: Any) -> tirx.PrimExpr:
    if "float" in str(dtype):  # Adding +0 would change a -0, so the addition would be kept.
        return tirx.const({"max": -inf, "min": inf}.get(kind, -0.0), "float32").astype(dtype)
    if kind in ("max", "min"):
        return tirx.max_value(dtype) if kind == "min" else tirx.min_value(dtype)
    return ~ir.zero(dtype) if kind == "bitand" else ir.zero(dtype)


def tile_operator(kernel: Kernel, call: tirx.Call, place: Place) -> Node:
    """Writes out any tile operator but a GEMM or a reducer's."""
    name, notes = ir.op_name(call).removeprefix("tl.tileop."), call.annotations or {}
    args: list[Any] = [Region.of(a) if ir.op_name(a) == "tl.region" else a for a in call.args]
    match name, args:
        case "copy" | "async_copy" | "transpose", [source, target, *_]:
            return _copy(kernel, source, target, place, ir.store, swap=name == "transpose")
        case "fill", [target, value, *_]:
            return fill(target, value, place)
        case "im2col", [image, target, *rest]:
            return _im2col(kernel, image, target, place, *rest)
        case "reduce", [source, target, kind, dim, clear, *_]:
            keeps_nan = bool(notes.get("nan_propagate"))
            return reduction(source, target, place, kind.value, int(dim), bool(clear), keeps_nan)
        case "cumsum" | "cummax", [source, target, dim, reverse, *_]:
            return _scan(source, target, name.removeprefix("cum"), int(dim), bool(reverse), place)
        case "atomicadd" | "atomicmax" | "atomicmin", [source, target, *_]:
            return _atomic(kernel, source, target, place, call)
    advice = _INSTEAD.get(name.split("_")[-1], "write it with T.copy, T.gemm and T.Parallel")
    raise ValueError(f"T.{name} has no form on AMD GPUs here: {advice}")


def _atomic(kernel: Kernel, source: Any, target: Region, place: Place, call: tirx.Call) -> Node:
    """Writes out a copy or a fill whose stores are atomic."""
    op = Op.get(f"tl.atomic_{ir.op_name(call).removeprefix('tl.tileop.atomic')}_elem_op")
    order = [value for key, value in (call.annotations or {}).items() if key == "memory_order"]

    def write(buffer: tirx.Buffer, at: Sequence[Index], value: tirx.PrimExpr) -> tirx.Stmt:
        arguments = [pointer_to(ir.load(buffer, at)), value.astype(buffer.dtype), *order]
        return tirx.Evaluate(tirx.Call("handle", op, arguments))

    if not (isinstance(source, Region) and source.spanned):
        return fill(target, source.load([]) if isinstance(source, Region) else source, place, write)
    sizes = list(source.shape), list(target.shape)
    if all(isinstance(n, int) for n in chain(*sizes)) and sizes[0] != sizes[1]:
        raise ValueError(
            f"an atomic takes a region of shape {sizes[0]} into one of shape {sizes[1]}: give "
            "both the same shape"
        )
    return _copy(kernel, source, target, place, write)


def loops(variables: Sequence[tirx.Var], extents: Sequence[Index], body: tirx.Stmt) -> tirx.Stmt:
    """Wraps the body in per-thread loops, unrolled where the extent is constant."""
    for variable, extent in reversed(list(zip(variables, extents, strict=True))):
        kind = tirx.ForKind.UNROLLED if isinstance(extent, int) else tirx.ForKind.SERIAL
        body = tirx.For(variable, 0, as_expr(extent).astype("int32"), kind, body)
    return body


def _copy(
    kernel: Kernel, source: Region, target: Region, place: Place, write: Any, swap: bool = False
) -> Node:
    """Copies a region, or with `swap` transposes its last two axes.

    As in TileLang, the side nearer the registers sets a copy's extents, and a source that ends
    early is padded with its safe value.
    """
    lead = max(source, target, key=lambda region: _NEARNESS.get(region.buffer.scope(), 0))
    extents = source.extents if swap else lead.shape
    at = ir.variables(len(extents))
    if swap:
        read, written = source.offset(at), target.offset([*at[:-2], at[-1], at[-2]])
    elif len(source.spanned) == len(target.spanned):
        read, written = source.at(at), target.at(at)
    else:
        raise ValueError(
            f"a region of shape {list(source.extents)} is copied to one of shape "
            f"{list(target.extents)}: give both the same number of axes longer than 1"
        )
    facts = kernel.facts.with_loops(at, extents)

    def inside(region: Region, indices: list[Index]) -> list[tirx.PrimExpr]:
        """Lists a tile's bounds checks. Tensors get theirs later, wherever they are touched."""
        dims = () if ir.is_global(region.buffer) else region.spanned
        shape = [region.buffer.shape[dim] for dim in dims]
        return facts.unproved(*within([indices[dim] for dim in dims], shape))

    origin, into = source.buffer, target.buffer
    padding = converted(kernel.safe_values.get(origin.data, 0), origin.dtype).astype(into.dtype)
    value = ir.provided(inside(source, read), ir.load(origin, read).astype(into.dtype), padding)
    body = ir.when(inside(target, written), write(into, written, value))
    if not (ir.is_private(origin) or ir.is_private(into)):
        return Map(place, tuple(at), extents, body)
    if at and isinstance(extents[-1], int) and write is ir.store:
        body = tirx.For(at[-1], 0, extents[-1], tirx.ForKind.VECTORIZED, body)
        at, extents = at[:-1], extents[:-1]
    return Opaque(place, loops(at, extents, body))


def fill(target: Region, value: Index, place: Place, write: Any = ir.store) -> Node:
    at = ir.variables(len(target.shape))
    body = write(target.buffer, target.at(at), converted(value, target.buffer.dtype))
    if ir.is_private(target.buffer):
        return Opaque(place, loops(at, target.shape, body))
    return Map(place, tuple(at), target.shape, body)


def _im2col(
    kernel: Kernel, image: Region, target: Region, place: Place, *arguments: tirx.PrimExpr
) -> Node:
    """Fills a tile whose rows are the output's pixels, and whose columns are a window's values."""
    down, across, window, stride, dilation, pad = arguments
    _, *sides, channels = image.buffer.shape
    height, width = ((n + 2 * pad - (window - 1) * dilation - 1) // stride + 1 for n in sides)
    at, extents = ir.variables(2), target.extents[-2:]
    pixel, number = down * extents[0] + at[0], across * extents[1] + at[1]
    y = pixel % (height * width) // width * stride + number // (window * channels) * dilation
    x = pixel % width * stride + number // channels % window * dilation
    indices = pixel // (height * width), y - pad, x - pad, number % channels
    value = ir.load(image.buffer, list(map(kernel.facts.with_loops(at, extents).simplify, indices)))
    return Map(place, tuple(at), extents, target.store(at, value))


def reduction(
    source: Region, target: Region, place: Place, kind: str, dim: int, clear: bool, nan: bool
) -> Node:
    """Reduces along `dim`. With `nan`, a NaN among the elements is the result."""
    at = ir.variables(len(source.extents))
    kept: list[Index] = [0 if i == dim else v for i, v in enumerate(at)]
    if len(target.extents) < len(at):
        del kept[dim]
    body = target.store(kept, source.load(at))
    if not ir.is_private(source.buffer):
        return Reduce(place, tuple(at), source.extents, body, kind, dim, clear, nan)
    term = tirx.abs(body.value) if kind.startswith("abs") else body.value
    step = target.store(kept, combiner(kind, nan)(target.load(kept), term))
    line = [target.store(kept, identity(kind, target.buffer.dtype))] * clear
    line.append(loops([at.pop(dim)], [source.extents[dim]], step))
    others = [n for i, n in enumerate(source.extents) if i != dim]
    return Opaque(place, loops(at, others, ir.sequence(line)))


def _scan(source: Region, target: Region, kind: str, dim: int, reverse: bool, place: Place) -> Node:
    """Writes out a prefix scan. One wave takes each line, in chunks of an element for each lane."""
    width, length = min(place.group.workers.size, WAVE), source.extents[dim]
    *at, lane = ir.variables(len(source.extents))
    combine, neutral = combiner(kind), identity(kind, dtype := target.buffer.dtype)
    carry, own, total, other = (ir.array(n, 1, dtype) for n in ("carry", "own", "total", "other"))

    def chunk(number: Index) -> tirx.Stmt:
        step = number * width + lane
        element = [*at[:dim], length - 1 - step if reverse else step, *at[dim:]]
        value = source.load(element).astype(own.dtype)
        body = [ir.store(own, [0], ir.provided([step < length], value, neutral))]
        body.append(ir.store(total, [0], own[0]))
        for mask in (1 << bit for bit in range(width.bit_length() - 1)):
            longer = tirx.Select(lane // mask % 2 == 1, combine(other[0], own[0]), own[0])
            body += [
                ir.store(other, [0], helpers.FROM_LANE.value(own.dtype, total[0], mask)),
                ir.store(own, [0], longer),
                ir.store(total, [0], combine(total[0], other[0])),
            ]
        body.append(ir.when([step < length], target.store(element, combine(carry[0], own[0]))))
        return ir.sequence([*body, ir.store(carry, [0], combine(carry[0], total[0]))])

    chunks = ir.loop((length + width - 1) // width, chunk, tirx.ForKind.SERIAL)
    body = ir.sequence([ir.store(carry, [0], neutral), chunks])
    extents = (*(n for i, n in enumerate(source.extents) if i != dim), width)
    place = replace(place, group=place.group.workers)
    return Map(place, (*at, lane), extents, body, given={lane: Axis.of(threads(width, 1))})
