"""Canonicalises a kernel's TIR, so that the rest of the compiler has fewer cases to meet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.helpers import IMPORT
from tilelang_mfma.layout.tir import as_expr, offset_function
from tilelang_mfma.program.effects import BREAKS, CONTINUE, Effects
from tilelang_mfma.program.facts import within
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.lookups import with_lookups_as_selects
from tilelang_mfma.program.nodes import bodies_of, with_bodies
from tilelang_mfma.program.pointers import with_visible_lds

_INDEX_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)


def canonical(kernel: Kernel) -> tirx.Stmt:
    """Gives the body with no blocks and no `continue`, and with signed indices and bounds."""
    body = ir.rewrite(kernel.root.body, _unblocked, "SBlockRealize")
    body = ir.rewrite(body, _plain_call, "Call")
    body = ir.rewrite(with_visible_lds(body, kernel.buffers), _plain_loop, "For", "While")
    body = ir.rewrite(body, lambda access: _signed(kernel, access), "BufferLoad", "BufferStore")
    return with_lookups_as_selects(body)


def _plain_call(call: tirx.Call) -> tirx.PrimExpr | None:
    """Drops a cache hint, and the constants that `&` and `|` keep from the simplifier.

    It also negates a condition with `not`, as C++ makes a true value of `~` on either.
    """
    name = ir.op_name(call)
    if name == "tirx.bitwise_not" and str(call.dtype).startswith("bool"):
        return tirx.Not(call.args[0])
    if name == ir.CHOICE and isinstance(call.args[0], tirx.IntImm):
        return call.args[1 if call.args[0].value else 2]
    if name in ir.LOGICAL and str(call.dtype) == "bool":
        for known, other in (call.args, list(call.args)[::-1]):
            if isinstance(known, tirx.IntImm) and bool(known.value) == (name == ir.LOGICAL[0]):
                return other
    return call.args[0] if name == "tl.__ldg" else None


def _unblocked(realize: tirx.SBlockRealize) -> tirx.Stmt:
    values = {a.var: v for a, v in zip(realize.block.iter_vars, realize.iter_values, strict=True)}
    always = isinstance(realize.predicate, tirx.IntImm) and realize.predicate.value
    body = ir.substitute(realize.block.body, values)
    if (source := realize.block.annotations.get(IMPORT)) is not None:
        body = tirx.AttrStmt(0, IMPORT, tirx.StringImm(str(source)), body)
    return ir.when([] if always else [realize.predicate], body)


def signed(value: tirx.PrimExpr) -> tirx.PrimExpr:
    """Casts an integer to the int32 or int64 that holds it."""
    if value.dtype.lanes > 1 or str(value.dtype) in ("int32", "int64"):
        return value
    return value.astype("int64" if value.dtype.bits >= 32 else "int32")


def with_signed_limits(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Compares unsigned variables as signed numbers. TVM aborts on a branch where one is < 0."""

    def compare(test: Any) -> tirx.PrimExpr | None:
        named = isinstance(test.a, tirx.Var) or isinstance(test.b, tirx.Var)
        narrow = str(test.a.dtype) in ("uint8", "uint16", "uint32")
        return type(test)(signed(test.a), signed(test.b)) if named and narrow else None

    return ir.rewrite(function, compare, "LT", "LE", "GT", "GE")


def _in_64_bits(value: tirx.PrimExpr) -> tirx.PrimExpr:
    if isinstance(value, _INDEX_ARITHMETIC) and str(value.dtype) == "int32":
        return type(value)(_in_64_bits(value.a), _in_64_bits(value.b))
    return value.astype("int64")


def _wrapped(difference: tirx.Sub) -> tirx.PrimExpr | None:
    wraps = str(difference.dtype) in ("uint32", "uint64")
    return helpers.WRAPPED.value(difference.dtype, difference.a, difference.b) if wraps else None


def _signed(kernel: Kernel, access: Any) -> Any:
    buffer, indices = access.buffer, []
    wide = kernel.settings.get("tl.config_index_bitwidth") == 64
    for index, size in zip(access.indices, buffer.shape, strict=True):
        index = ir.rewrite(index, _wrapped, "Sub")
        if index.dtype.lanes == 1 and not ir.is_global(buffer):
            index = index.astype("int32")
        elif index.dtype.lanes == 1 and (wide or size.dtype.bits > 32):
            index = _in_64_bits(index)
        indices.append(signed(index))
    unchanged = all(new.same_as(old) for new, old in zip(indices, access.indices, strict=True))
    return None if unchanged else ir.moved(access, buffer, indices)


def flat_tensors(kernel: Kernel, buffers: Sequence[tirx.Buffer]) -> dict[tirx.Buffer, ir.Redirect]:
    """Redirects each tensor that has a user's layout to its flat storage, through that layout."""

    def flat(buffer: tirx.Buffer) -> ir.Redirect:
        if not ir.is_static(buffer):
            raise ValueError(
                f"{buffer.name} has a layout, but its shape {list(buffer.shape)} is not constant: "
                "give it a constant shape, or work the layout into its subscripts"
            )
        layout: Any = kernel.layout_of(buffer)
        storage = ir.alias(buffer, [prod(layout.get_output_shape())])
        offset = offset_function(layout)
        return lambda at: (storage, [ir.provided(within(at, buffer.shape), offset(*at), -1)])

    return {b: flat(b) for b in buffers if ir.is_global(b) and b.data in kernel.layouts}


def _plain_loop(loop: Any) -> tirx.Stmt | None:
    """Removes `continue`, makes a `for` signed with step 1, and has a `while` test a register."""
    # TileLang drops a loop of one iteration, which would leave its `break` to the outer loop.
    once = isinstance(loop, tirx.For) and ir.same(ir.plain(loop.extent), 1)
    jumps = (CONTINUE, *BREAKS) if once else (CONTINUE,)
    body = _structured(ir.statements(loop.body), jumps) if has_jump(loop.body, jumps) else loop.body
    if isinstance(loop, tirx.While):
        if not any(access.in_memory for access in Effects.of(loop.condition).accesses):
            return tirx.While(loop.condition, body)
        again = ir.array("again", 1, "bool")
        test = ir.store(again, [0], loop.condition)
        return ir.sequence([test, tirx.While(again[0], ir.sequence([body, test]))])
    start, count, variable = signed(loop.min), signed(loop.extent), loop.loop_var
    if str(loop.extent.dtype).startswith("uint"):  # An end before the start has wrapped around.
        count = signed(ir.plain(loop.min + loop.extent) + ir.zero(loop.extent.dtype)) - start
    if loop.step is not None and not ir.same(ir.plain(loop.step), 1):
        step, number = signed(loop.step), tirx.Var(variable.name, count.dtype)
        body = ir.substitute(body, {variable: start + number * step})
        start, count, variable = ir.zero(count.dtype), tirx.ceildiv(count, step), number
    elif count.dtype != variable.dtype:
        variable = tirx.Var(variable.name, count.dtype)
        body = ir.substitute(body, {loop.loop_var: variable})
    if body.same_as(loop.body) and variable.same_as(loop.loop_var):
        return None
    bounds = {"min": as_expr(start).astype(count.dtype), "extent": count, "step": None}
    return ir.with_loop(loop, loop_var=variable, body=body, **bounds)


def _each_jump(body: tirx.Stmt, jumps: Sequence[str], change: Callable[[Any], Any]) -> tirx.Stmt:
    """Replaces the jumps out of this body, but not those out of a loop within it."""

    def visit(stmt: tirx.Stmt) -> tirx.Stmt:
        return change(stmt) if ir.op_name(stmt) in jumps else stmt

    return ir.rewrite(body, visit, "For", "While", "Evaluate", outermost=True)


def has_jump(body: tirx.Stmt, jumps: Sequence[str]) -> bool:
    return not _each_jump(body, jumps, lambda _: tirx.Evaluate(0)).same_as(body)


def _structured(stmts: list[tirx.Stmt], jumps: Sequence[str]) -> tirx.Stmt:
    """Removes jumps from a loop's body: `if c: continue; a` becomes `if c: pass; else: a`."""
    at = next((i for i, stmt in enumerate(stmts) if has_jump(stmt, jumps)), None)
    if at is None or ir.op_name(stmts[at]) in jumps:
        return ir.sequence(stmts[:at])
    head, stmt, rest = stmts[:at], stmts[at], stmts[at + 1 :]
    sides = [ir.statements(part) for part in bodies_of(stmt)]
    goes_on = [not any(ir.op_name(s) in jumps for s in side) for side in sides]
    if rest and sum(goes_on) > 1:  # A flag saves writing the rest out twice.
        stays = ir.array("stays", 1, "bool")
        noted = _each_jump(stmt, jumps, lambda jump: ir.sequence([ir.store(stays, [0], 0), jump]))
        tail = [_structured([noted], jumps), ir.when([stays[0]], _structured(rest, jumps))]
        return ir.sequence([*head, ir.store(stays, [0], 1), *tail])
    return ir.sequence([*head, with_bodies(stmt, *(_structured(s + rest, jumps) for s in sides))])
