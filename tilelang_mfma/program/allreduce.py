"""`T.tvm_thread_allreduce`, as shuffles within a wave and a pass through LDS between waves."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.launch import thread_axes

_ALLREDUCE, _SCOPE = "tirx.tvm_thread_allreduce", "reduce_scope"


def without_allreduces(launch: tirx.AttrStmt) -> tirx.AttrStmt:
    def lowered(scope: tirx.AttrStmt) -> tirx.Stmt | None:
        def statement(stmt: tirx.Evaluate) -> tirx.Stmt | None:
            if ir.op_name(stmt) != _ALLREDUCE:
                return None
            return ir.written_like(stmt, _allreduce(stmt.value, scope.node, thread_axes(launch)))

        return ir.rewrite(scope.body, statement, "Evaluate") if scope.attr_key == _SCOPE else None

    return ir.rewrite(launch, lowered, "AttrStmt")


def _allreduce(call: tirx.Call, reducer: Any, axes: Sequence[tirx.AttrStmt]) -> tirx.Stmt:
    """Its arguments are a count, that many values, a condition, as many results, and the axes."""
    size, *rest = call.args
    count = int(size)
    values, takes_part = rest[:count], rest[count].astype("bool")
    results, over = rest[count + 1 : 2 * count + 1], rest[2 * count + 1 :]
    sizes = [int(axis.value) for axis in axes]
    thread = sum(axis.node.var * prod(sizes[:dim]) for dim, axis in enumerate(axes))
    masks, digits = _split(sizes, [any(a.node.var.same_as(v) for v in over) for a in axes])
    own, other = ([ir.array(name, 1, v.dtype) for v in values] for name in ("total", "other"))

    def assigned(arrays: Sequence[tirx.Buffer], new: Sequence[tirx.PrimExpr]) -> list[tirx.Stmt]:
        names = [tirx.Var("value", value.dtype) for value in new]
        stores = (ir.store(array, [0], name) for array, name in zip(arrays, names, strict=True))
        return [*map(tirx.Bind, names, new), *stores]

    def combined(theirs: Sequence[tirx.PrimExpr]) -> list[tirx.Stmt]:
        operands = dict(zip([*reducer.lhs, *reducer.rhs], [a[0] for a in own + other], strict=True))
        totals = [ir.substitute(result, operands) for result in reducer.result]
        return [*assigned(other, theirs), *assigned(own, totals)]

    nothing = list(reducer.identity_element)
    code = assigned(own, [ir.provided([takes_part], *p) for p in zip(values, nothing, strict=True)])
    for mask in masks:
        code += combined([helpers.FROM_LANE.value(a.dtype, a[0], mask) for a in own])
    boards = [tirx.decl_buffer([prod(sizes)], a.dtype, "board", scope="shared.dyn") for a in own]
    if digits:
        first = thread - sum(thread // stride % n * stride for stride, n in digits)

        def member(number: Index) -> tirx.Stmt:
            steps = ir.unravel(number, [n for _, n in digits])
            at = first + sum(step * stride for step, (stride, _) in zip(steps, digits, strict=True))
            return ir.sequence(combined([board[at] for board in boards]))

        code += [ir.store(board, [thread], a[0]) for board, a in zip(boards, own, strict=True)]
        code += assigned(own, nothing)
        code.append(ir.loop(prod(n for _, n in digits), member, tirx.ForKind.SERIAL))
    code += [ir.store(r.buffer, r.indices, a[0]) for r, a in zip(results, own, strict=True)]
    allocated = [*own, *other, *(boards if digits else ())]
    block = tirx.SBlock([], [], [], "allreduce", ir.sequence(code), None, allocated)
    return tirx.SBlockRealize([], True, block)


def _split(
    sizes: Sequence[int], reduced: Sequence[bool]
) -> tuple[list[int], list[tuple[int, int]]]:
    """The bits of a lane's number to reduce over, and the stride and size of each other part."""
    masks, digits = [], []
    for dim in (dim for dim, is_reduced in enumerate(reduced) if is_reduced):
        stride, size = prod(sizes[:dim]), sizes[dim]
        while stride.bit_count() == 1 and stride < WAVE and size % 2 == 0:
            masks.append(stride)
            stride, size = stride * 2, size // 2
        digits += [(stride, size)] * (size > 1)
    return masks, digits
