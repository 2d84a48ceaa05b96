"""Finds the single stores that are the workgroup's and not each thread's.

`total[0] += part[0]`, with `part` a fragment, happens once, as a `T.Parallel` loop of one iteration
would. A store that depends on the thread is that thread's own. The kind of loop around it does not
matter.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Effects

_NOT_SERIAL = (tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED)


@dataclass(frozen=True)
class _Statement:
    stmt: tirx.Stmt
    conditions: tuple[tirx.PrimExpr, ...]
    """What decides whether it runs."""


def with_single_stores(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Wraps each such store in a `T.Parallel` loop of one iteration."""
    statements = list(_statements(function.body, ()))
    stores = [s for s in statements if isinstance(s.stmt, tirx.BufferStore)]
    if not (stores := [s for s in stores if Effects.of(s.stmt).fragments]):
        return function
    axes = (s.node for s in ir.nodes(function.body, tirx.AttrStmt) if ir.is_launch(s))
    threads = {axis.var for axis in axes if axis.thread_tag.startswith("threadIdx")}
    indices, varying = _varying(statements, threads)

    def is_single(store: _Statement) -> bool:
        stmt, tests = store.stmt, (t for c in store.conditions for t in ir.conjuncts(c))
        # A test of the thread's index alone picks a team, whose first thread can do the store.
        picks_at_run_time = any(uses & varying and uses - indices for uses in map(_uses, tests))
        deciding = stmt.indices if ir.in_memory(stmt.buffer) else [stmt]
        return not picks_at_run_time and not _uses(*deciding) & varying

    single = {ir.id_of(store.stmt) for store in stores if is_single(store)}

    def wrap(store: tirx.BufferStore) -> tirx.Stmt | None:
        once = tirx.For(tirx.Var("_", "int32"), 0, 1, tirx.ForKind.PARALLEL, store)
        return ir.written_like(store, once) if ir.id_of(store) in single else None

    return function.with_body(ir.rewrite(function.body, wrap, "BufferStore", outermost=True))


def _uses(*roots: tirx.Stmt | tirx.PrimExpr) -> frozenset[tirx.Var]:
    effects = Effects.of(*roots)
    return effects.variables | effects.touches


def _statements(stmt: tirx.Stmt, conditions: tuple[tirx.PrimExpr, ...]) -> Iterator[_Statement]:
    """Those outside parallel and vectorised loops, each of which counts as one."""
    if isinstance(stmt, tirx.SeqStmt):
        parts = list(stmt.seq)
    elif isinstance(stmt, tirx.SBlockRealize):
        parts = [stmt.block.body]
    elif isinstance(stmt, tirx.IfThenElse):
        parts = [side for side in (stmt.then_case, stmt.else_case) if side is not None]
        conditions += (stmt.condition,)
    elif isinstance(stmt, tirx.While):
        parts, conditions = [stmt.body], (*conditions, stmt.condition)
    elif isinstance(stmt, tirx.For) and stmt.kind not in _NOT_SERIAL:
        yield _Statement(tirx.Bind(stmt.loop_var, stmt.min), conditions)
        parts, conditions = [stmt.body], (*conditions, stmt.loop_var < stmt.extent)
    elif isinstance(stmt, tirx.AttrStmt):
        parts = [stmt.body]
    else:
        yield _Statement(stmt, conditions)
        return
    for part in parts:
        yield from _statements(part, conditions)


def _varying(
    statements: list[_Statement], threads: set[tirx.Var]
) -> tuple[set[tirx.Var], set[tirx.Var]]:
    """The names that only the thread's index decides, and all that may differ between threads."""
    indices, varying, flows = set(threads), set(threads), []
    for each in statements:
        stmt, effects = each.stmt, Effects.of(each.stmt)
        uses = effects.variables | effects.reads
        if isinstance(stmt, tirx.Bind):
            flows.append((uses, stmt.var))
            if uses <= indices and not effects.calls:
                indices.add(stmt.var)
        is_parallel = isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.PARALLEL
        by_tile = is_parallel or ir.op_name(stmt).startswith("tl.tileop.")
        for access in (a for a in effects.accesses if a.writes and not a.in_memory):
            if access.is_private:
                sources = threads if by_tile else uses | _uses(*each.conditions)
                flows.append((frozenset(sources), access.storage))
            elif not by_tile:  # A fragment that threads use as an array of their own.
                sources = threads if access.indices is None else uses
                flows.append((frozenset(sources), access.storage))
    while found := {name for uses, name in flows if uses & varying} - varying:
        varying |= found
    return indices, varying
