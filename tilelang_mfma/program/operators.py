"""TileLang's tile operators, written out as loops over their elements."""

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
from tilelang_mfma.program.facts import within
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Map, Node, Opaque, Place, Reduce

_LEVELS = {"local.fragment": 2, "local": 2, "shared": 1, "shared.dyn": 1}
_OPERATORS = (
    *("copy", "async_copy", "fill", "transpose", "im2col", "reduce", "cumsum", "cummax"),
    *("atomicadd", "atomicmax", "atomicmin"),
)
_INSTEAD = {
    "sp": "we do not use the sparse MFMAs, so expand A to a dense tile and call T.gemm",
    "copy": "use T.copy, which T.Pipelined loads ahead",
    "gemm": "use T.gemm",
    "blockscaled": "use T.gemm_v2 with scale_a and scale_b",
}
"""For TileLang's other operators, by the last word of the name."""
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
    name, notes = ir.op_name(call).removeprefix("tl.tileop."), call.annotations or {}
    if name not in _OPERATORS:
        advice = _INSTEAD.get(name.split("_")[-1], "write it with T.copy, T.gemm and T.Parallel")
        raise ValueError(f"T.{name} has no form on AMD GPUs here: {advice}")
    args: list[Any] = [Region.of(a) if ir.op_name(a) == "tl.region" else a for a in call.args]
    first, second, *rest = args
    if name in ("copy", "async_copy"):
        return copy(kernel, first, second, place)
    if name == "fill":
        return fill(first, second, place)
    if name == "transpose":
        return _transpose(kernel, first, second, place)
    if name == "im2col":
        return _im2col(first, second, place, *rest)
    if name == "reduce":
        keeps_nan = bool(notes.get("nan_propagate"))
        return reduction(
            first, second, rest[0].value, int(rest[1]), bool(rest[2]), place, keeps_nan
        )
    if name in ("cumsum", "cummax"):
        return _scan(first, second, name.removeprefix("cum"), int(rest[0]), bool(rest[1]), place)
    op = Op.get(f"tl.atomic_{name.removeprefix('atomic')}_elem_op")
    order = [value for key, value in notes.items() if key == "memory_order"]

    def atomic(buffer: tirx.Buffer, at: Sequence[Index], value: tirx.PrimExpr) -> tirx.Stmt:
        pointer = tirx.call_intrin("handle", Op.get("tl.access_ptr"), ir.load(buffer, at), 1, 3)
        return tirx.Evaluate(tirx.Call("handle", op, [pointer, value.astype(buffer.dtype), *order]))

    if isinstance(first, Region) and first.spanned:
        sizes = [[r.extents[dim] for dim in r.spanned] for r in (first, second)]
        if all(isinstance(n, int) for n in chain(*sizes)) and sizes[0] != sizes[1]:
            raise ValueError(
                f"an atomic takes a region of shape {sizes[0]} into one of shape {sizes[1]}: give "
                "both the same shape"
            )
        return copy(kernel, first, second, place, atomic)
    value = ir.load(first.buffer, first.origin) if isinstance(first, Region) else first
    return fill(second, value, place, atomic)


def loops(variables: Sequence[tirx.Var], extents: Sequence[Index], body: tirx.Stmt) -> tirx.Stmt:
    """One thread's own loops."""
    for variable, extent in reversed(list(zip(variables, extents, strict=True))):
        kind = tirx.ForKind.UNROLLED if isinstance(extent, int) else tirx.ForKind.SERIAL
        body = tirx.For(variable, 0, as_expr(extent).astype("int32"), kind, body)
    return body


def copy(
    kernel: Kernel, source: Region, target: Region, place: Place, write: Any = ir.store
) -> Node:
    """As in TileLang, the side nearer the registers sets the extents, and zeros pad the source."""
    if len(source.spanned) != len(target.spanned):
        raise ValueError(
            f"a region of shape {list(source.extents)} is copied to one of shape "
            f"{list(target.extents)}: give both the same number of axes longer than 1"
        )
    lead = max(source, target, key=lambda region: _LEVELS.get(region.buffer.scope(), 0))
    extents = tuple(lead.extents[dim] for dim in lead.spanned)
    at = ir.variables(len(extents))
    return _moving(
        kernel, place, at, extents, (source, source.at(at)), (target, target.at(at)), write
    )


def _moving(
    kernel: Kernel,
    place: Place,
    variables: Sequence[tirx.Var],
    extents: tuple[Index, ...],
    source: tuple[Region, list[Index]],
    target: tuple[Region, list[Index]],
    write: Any = ir.store,
) -> Node:
    facts = kernel.facts.with_loops(variables, extents)

    def inside(region: Region, at: list[Index]) -> list[tirx.PrimExpr]:
        """Tensors have their bounds checked wherever they are touched."""
        dims = () if ir.is_global(region.buffer) else region.spanned
        shape = [region.buffer.shape[dim] for dim in dims]
        return facts.unproved(*within([at[dim] for dim in dims], shape))

    origin, into = source[0].buffer, target[0].buffer
    padding = converted(kernel.safe_values.get(origin.data, 0), origin.dtype).astype(into.dtype)
    value = ir.provided(inside(*source), ir.load(origin, source[1]).astype(into.dtype), padding)
    body = ir.when(inside(*target), write(into, target[1], value))
    if not (ir.is_private(origin) or ir.is_private(into)):
        return Map(place, tuple(variables), extents, body)
    if variables and isinstance(extents[-1], int) and write is ir.store:
        body = tirx.For(variables[-1], 0, extents[-1], tirx.ForKind.VECTORIZED, body)
        variables, extents = variables[:-1], extents[:-1]
    return Opaque(place, loops(variables, extents, body))


def fill(target: Region, value: Index, place: Place, write: Any = ir.store) -> Node:
    extents = tuple(target.extents[dim] for dim in target.spanned)
    variables = ir.variables(len(extents))
    body = write(target.buffer, target.at(variables), converted(value, target.buffer.dtype))
    if ir.is_private(target.buffer):
        return Opaque(place, loops(variables, extents, body))
    return Map(place, tuple(variables), extents, body)


def _transpose(kernel: Kernel, source: Region, target: Region, place: Place) -> Node:
    at = ir.variables(len(source.extents))
    swapped = [*at[:-2], at[-1], at[-2]]
    ends = (source, source.offset(at)), (target, target.offset(swapped))
    return _moving(kernel, place, at, source.extents, *ends)


def _im2col(image: Region, target: Region, place: Place, *arguments: tirx.PrimExpr) -> Node:
    """A tile whose rows are the output's pixels, and whose columns are a window's numbers."""
    down, across, window, stride, dilation, pad = arguments
    _, *sides, channels = image.buffer.shape
    height, width = ((n + 2 * pad - (window - 1) * dilation - 1) // stride + 1 for n in sides)
    at, extents = ir.variables(2), target.extents[-2:]
    pixel, number = down * extents[0] + at[0], across * extents[1] + at[1]
    y = pixel % (height * width) // width * stride + number // (window * channels) * dilation
    x = pixel % width * stride + number // channels % window * dilation
    value = image.buffer[pixel // (height * width), y - pad, x - pad, number % channels]
    return Map(place, tuple(at), extents, ir.store(target.buffer, target.offset(at), value))


def reduction(
    source: Region,
    target: Region,
    kind: str,
    dim: int,
    clear: bool,
    place: Place,
    nan: bool = False,
) -> Node:
    at = ir.variables(len(source.extents))
    kept: list[Index] = [0 if i == dim else v for i, v in enumerate(at)]
    if len(target.extents) < len(at):
        del kept[dim]
    value = ir.load(source.buffer, source.offset(at))
    body = ir.store(target.buffer, target.offset(kept), value)
    if not ir.is_private(source.buffer):
        return Reduce(place, tuple(at), source.extents, body, kind, dim, clear, nan)
    into, dtype = (target.buffer, body.indices), target.buffer.dtype
    term = tirx.abs(body.value) if kind.startswith("abs") else body.value
    step = ir.store(*into, combiner(kind, nan)(ir.load(*into), term))
    line = [ir.store(*into, identity(kind, dtype))] * clear
    line.append(loops([at.pop(dim)], [source.extents[dim]], step))
    others = [n for i, n in enumerate(source.extents) if i != dim]
    return Opaque(place, loops(at, others, ir.sequence(line)))


def _scan(source: Region, target: Region, kind: str, dim: int, reverse: bool, place: Place) -> Node:
    """A wave takes a line, 64 elements at a time."""
    width, length = min(place.group.workers.size, WAVE), source.extents[dim]
    *at, lane = ir.variables(len(source.extents))
    combine, nothing = combiner(kind), identity(kind, target.buffer.dtype)
    carry, own, total, other = (
        ir.array(name, 1, target.buffer.dtype) for name in ("carry", "own", "total", "other")
    )

    def stretch(number: Index) -> tirx.Stmt:
        step = number * width + lane
        element = [*at[:dim], length - 1 - step if reverse else step, *at[dim:]]
        value = ir.load(source.buffer, source.offset(element)).astype(own.dtype)
        body = [ir.store(own, [0], ir.provided([step < length], value, nothing))]
        body.append(ir.store(total, [0], own[0]))
        for mask in (1 << bit for bit in range(width.bit_length() - 1)):
            longer = tirx.Select(lane // mask % 2 == 1, combine(other[0], own[0]), own[0])
            body += [
                ir.store(other, [0], helpers.FROM_LANE.value(own.dtype, total[0], mask)),
                ir.store(own, [0], longer),
                ir.store(total, [0], combine(total[0], other[0])),
            ]
        result = ir.store(target.buffer, target.offset(element), combine(carry[0], own[0]))
        body += [
            ir.when([step < length], result),
            ir.store(carry, [0], combine(carry[0], total[0])),
        ]
        return ir.sequence(body)

    stretches = ir.loop((length + width - 1) // width, stretch, tirx.ForKind.SERIAL)
    body = ir.sequence([ir.store(carry, [0], nothing), stretches])
    extents = (*(n for i, n in enumerate(source.extents) if i != dim), width)
    place = replace(place, group=place.group.workers)
    return Map(place, (*at, lane), extents, body, given={lane: Axis.of(threads(width, 1))})
