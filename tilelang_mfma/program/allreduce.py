"""Writes out `T.tvm_thread_allreduce`: shuffles within a wave, then LDS between waves."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.launch import LaunchAxis, thread_axes

_ALLREDUCE, _SCOPE = "tirx.tvm_thread_allreduce", "reduce_scope"


def without_allreduces(launch: tirx.AttrStmt) -> tirx.AttrStmt:
    def lowered(scope: tirx.AttrStmt) -> tirx.Stmt | None:
        def statement(stmt: tirx.Evaluate) -> tirx.Stmt | None:
            if ir.op_name(stmt) != _ALLREDUCE:
                return None
            return ir.written_like(stmt, _allreduce(stmt.value, scope.node, thread_axes(launch)))

        return ir.rewrite(scope.body, statement, "Evaluate") if scope.attr_key == _SCOPE else None

    return ir.rewrite(launch, lowered, "AttrStmt")


def _allreduce(call: tirx.Call, reducer: Any, axes: Sequence[LaunchAxis]) -> tirx.Stmt:
    """Expands a call. It takes a count, that many values, a condition, the results and the axes."""
    size, *rest = call.args
    count = int(size)
    values, takes_part = rest[:count], rest[count].astype("bool")
    results, over = rest[count + 1 : 2 * count + 1], rest[2 * count + 1 :]
    sizes = [int(axis.extent) for axis in axes]
    thread = sum(axis.variable * prod(sizes[:dim]) for dim, axis in enumerate(axes))
    masks, digits = _split(sizes, [dim for dim, a in enumerate(axes) if a.variable in {*over}])
    own, other = ([ir.array(name, 1, v.dtype) for v in values] for name in ("total", "other"))

    def assigned(arrays: Sequence[tirx.Buffer], new: Sequence[tirx.PrimExpr]) -> list[tirx.Stmt]:
        names = [tirx.Var("value", value.dtype) for value in new]
        stores = (ir.store(array, [0], name) for array, name in zip(arrays, names, strict=True))
        return [*map(tirx.Bind, names, new), *stores]

    def combined(theirs: Sequence[tirx.PrimExpr]) -> list[tirx.Stmt]:
        operands = dict(zip([*reducer.lhs, *reducer.rhs], [a[0] for a in own + other], strict=True))
        totals = [ir.substitute(result, operands) for result in reducer.result]
        return [*assigned(other, theirs), *assigned(own, totals)]

    neutral = list(reducer.identity_element)
    code = assigned(own, [ir.provided([takes_part], *p) for p in zip(values, neutral, strict=True)])
    for mask in masks:
        code += combined([helpers.FROM_LANE.value(a.dtype, a[0], mask) for a in own])
    scratch = [tirx.decl_buffer([prod(sizes)], a.dtype, "parts", scope="shared.dyn") for a in own]
    if digits:
        first = thread - sum(thread // stride % n * stride for stride, n in digits)

        def member(number: Index) -> tirx.Stmt:
            steps = ir.unravel(number, [n for _, n in digits])
            at = first + sum(step * stride for step, (stride, _) in zip(steps, digits, strict=True))
            return ir.sequence(combined([tile[at] for tile in scratch]))

        code += [ir.store(tile, [thread], a[0]) for tile, a in zip(scratch, own, strict=True)]
        code += assigned(own, neutral)
        code.append(ir.loop(prod(n for _, n in digits), member, tirx.ForKind.SERIAL))
    code += [ir.store(r.buffer, r.indices, a[0]) for r, a in zip(results, own, strict=True)]
    allocated = [*own, *other, *(scratch if digits else ())]
    block = tirx.SBlock([], [], [], "allreduce", ir.sequence(code), None, allocated)
    return tirx.SBlockRealize([], True, block)


def _split(sizes: Sequence[int], dims: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Splits the reduced axes into shuffle masks, and the (stride, size) parts that need LDS."""
    masks, digits = [], []
    for dim in dims:
        stride, size = prod(sizes[:dim]), sizes[dim]
        while stride.bit_count() == 1 and stride < WAVE and size % 2 == 0:
            masks.append(stride)
            stride, size = stride * 2, size // 2
        digits += [(stride, size)] * (size > 1)
    return masks, digits
