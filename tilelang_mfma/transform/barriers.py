"""Mend what TileLang assumes when it places barriers.

It puts one in a branch that only some threads enter, meaning a barrier among those alone. CDNA has
none: `s_barrier` counts every wave, so it would pair with whichever the others reach next.

    if c: a; barrier; b    becomes    (if c: a); barrier; (if c: b)

And it lets a barrier in a loop or a branch separate the code before from the code after, though
the loop may make no trip, or jump. So the way around such a barrier gets one too, as does the way
from one trip of a `while` to the next, which TileLang does not look at.
"""

from __future__ import annotations

from itertools import groupby

from tvm import arith, tirx

from tilelang_mfma.intrinsics import device
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import thread_indices

_JUMPS = ("tirx.break_loop", "tirx.continue_loop", "tl.loop_break")


def mend_barriers(body: tirx.Stmt) -> tirx.Stmt:
    varying = thread_indices(body)
    for bind in ir.nodes(body, tirx.Bind):
        if ir.mentions(bind.value, varying):
            varying.add(bind.var)

    def lift(branch: tirx.IfThenElse) -> tirx.Stmt | None:
        condition, then, otherwise = branch.condition, branch.then_case, branch.else_case
        if not ir.mentions(condition, varying) or ir.nodes(condition, tirx.BufferLoad):
            return None
        if _barriers(then) == _barriers(otherwise):  # The two sides meet at theirs.
            return None
        sides = ((condition, then), (tirx.Not(condition), otherwise))
        return device.sequence(_guarded(c, side, varying) for c, side in sides if side is not None)

    body = ir.rewrite(body, lift, "IfThenElse")
    return ir.rewrite(body, _on_every_path, "IfThenElse", "For", "While")


def _on_every_path(stmt: tirx.Stmt) -> tirx.Stmt | None:
    if isinstance(stmt, tirx.IfThenElse):
        sides = (stmt.then_case, stmt.else_case)
        is_trip = device.ANOTHER_TRIP in map(ir.extern_name, ir.statements(stmt.then_case))
        if is_trip or bool(_barriers(sides[0])) == bool(_barriers(sides[1])):
            return None
        return tirx.IfThenElse(stmt.condition, *map(_with_a_barrier, sides))
    if not _barriers(stmt):
        return None
    body = _barrier_before_jumps(stmt.body)
    if isinstance(stmt, tirx.While):
        loop = tirx.While(stmt.condition, device.sequence([body, device.barrier()]))
        return device.sequence([device.barrier(), loop])
    loop = ir.with_loop(stmt, body=body)
    if arith.Analyzer().can_prove(stmt.extent > 0):
        return loop
    return device.sequence([device.when([stmt.extent <= 0], device.barrier()), loop])


def _barrier_before_jumps(body: tirx.Stmt) -> tirx.Stmt:
    """Those out of this body, and not out of a loop within it."""

    def visit(stmt: tirx.Stmt) -> tirx.Stmt:
        return device.sequence([device.barrier(), stmt]) if ir.op_name(stmt) in _JUMPS else stmt

    kinds = ["tirx.For", "tirx.While", "tirx.Evaluate"]
    return tirx.stmt_functor.ir_transform(body, visit, None, kinds)


def _with_a_barrier(side: tirx.Stmt | None) -> tirx.Stmt:
    if side is None:
        return device.barrier()
    return side if _barriers(side) else device.sequence([side, device.barrier()])


def _is_barrier(stmt: tirx.Stmt) -> bool:
    return ir.op_name(stmt) == "tirx.tvm_storage_sync"


def _barriers(stmt: tirx.Stmt | None) -> int:
    return 0 if stmt is None else sum(map(_is_barrier, ir.nodes(stmt, tirx.Evaluate)))


def _guarded(condition: tirx.PrimExpr, stmt: tirx.Stmt, varying: set[tirx.Var]) -> tirx.Stmt:
    """`stmt` under `condition`, but for its barriers, which everyone meets."""

    def inner(part: tirx.Stmt) -> tirx.Stmt:
        return _guarded(condition, part, varying)

    def is_shared_by_all(*header: tirx.PrimExpr) -> bool:
        """Whether the threads outside the branch would take the same way through `stmt`."""
        jumps = any(ir.op_name(call) in _JUMPS for call in ir.nodes(stmt, tirx.Evaluate))
        return not jumps and not any(
            ir.mentions(value, varying) or ir.nodes(value, tirx.BufferLoad) for value in header
        )

    def stands_alone(part: tirx.Stmt) -> bool:
        declares = isinstance(part, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer)
        return declares or _barriers(part) > 0

    if _is_barrier(stmt):
        return device.barrier()
    if isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer):
        return stmt
    if isinstance(stmt, tirx.Bind):  # Later parts need the name, but others must not do its loads.
        loads = ir.nodes(stmt.value, tirx.BufferLoad)
        if loads or ir.mentions(stmt.value, varying):
            varying.add(stmt.var)
        if not loads:
            return stmt
        unused = tirx.const(0, stmt.var.dtype)
        return tirx.Bind(stmt.var, tirx.if_then_else(condition, stmt.value, unused))
    if not _barriers(stmt):
        return device.when([condition], stmt)
    if isinstance(stmt, tirx.SeqStmt):
        parts: list[tirx.Stmt] = []
        for alone, group in groupby(ir.statements(stmt), stands_alone):
            run = list(group)
            parts += map(inner, run) if alone else [inner(device.sequence(run))]
        return device.sequence(parts)
    if isinstance(stmt, tirx.AttrStmt):
        return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, inner(stmt.body))
    if isinstance(stmt, tirx.For) and is_shared_by_all(stmt.extent):
        return ir.with_loop(stmt, body=inner(stmt.body))
    if isinstance(stmt, tirx.IfThenElse) and is_shared_by_all(stmt.condition):
        otherwise = None if stmt.else_case is None else inner(stmt.else_case)
        return tirx.IfThenElse(stmt.condition, inner(stmt.then_case), otherwise)
    return device.when([condition], stmt)
