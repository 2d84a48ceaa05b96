"""Finds the single stores that are the workgroup's and not each thread's.

`total[0] += part[0]`, with `part` a fragment, happens once, as a `T.Parallel` loop of one iteration
would. A store that depends on the thread is that thread's own. The kind of loop around it does not
matter.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.launch import AXES
from tilelang_mfma.program.nodes import bodies_of

_NOT_SERIAL = (tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED)
Guarded = tuple[tirx.Stmt, tuple[tirx.PrimExpr, ...]]
"""A statement, and the conditions that decide whether it runs."""


def with_single_stores(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Wraps each such store in a `T.Parallel` loop of one iteration."""
    statements = list(_flattened(function.body, ()))
    stores = [(s, tests) for s, tests in statements if isinstance(s, tirx.BufferStore)]
    if not (stores := [(s, tests) for s, tests in stores if Effects.of(s).fragments]):
        return function
    axes = (s.node for s in ir.nodes(function.body, tirx.AttrStmt) if ir.is_launch(s))
    indices, varying = _varying(statements, {axis.var for axis in axes if axis.thread_tag in AXES})

    def is_single(store: tirx.BufferStore, tests: tuple[tirx.PrimExpr, ...]) -> bool:
        # A test of the thread's index alone picks a thread group, whose first thread can store.
        picks_at_run_time = any(uses & varying and uses - indices for uses in map(_uses, tests))
        deciding = store.indices if ir.in_memory(store.buffer) else [store]
        # Each thread has its own variable to update, which a single iteration would do for one.
        updates_own = ir.is_private(store.buffer) and store.buffer.data in Effects.of(store).reads
        return not (picks_at_run_time or updates_own) and not _uses(*deciding) & varying

    single = {ir.id_of(store) for store, tests in stores if is_single(store, tests)}

    def wrap(store: tirx.BufferStore) -> tirx.Stmt | None:
        once = tirx.For(tirx.Var("_", "int32"), 0, 1, tirx.ForKind.PARALLEL, store)
        return ir.written_like(store, once) if ir.id_of(store) in single else None

    return ir.rewrite(function, wrap, "BufferStore", outermost=True)


def _uses(*roots: tirx.Stmt | tirx.PrimExpr) -> frozenset[tirx.Var]:
    effects = Effects.of(*roots)
    return effects.variables | effects.touches


def _flattened(body: tirx.Stmt | None, tests: tuple[tirx.PrimExpr, ...]) -> Iterator[Guarded]:
    """Lists the body's statements. A parallel or vectorised loop counts as one."""
    for stmt in ir.statements(body):
        if isinstance(stmt, tirx.SBlockRealize):
            yield from _flattened(stmt.block.body, tests)
        elif isinstance(stmt, tirx.AttrStmt):
            yield from _flattened(stmt.body, tests)
        elif isinstance(stmt, tirx.IfThenElse | tirx.While):
            for side in bodies_of(stmt):
                yield from _flattened(side, (*tests, *ir.conjuncts(stmt.condition)))
        elif isinstance(stmt, tirx.For) and stmt.kind not in _NOT_SERIAL:
            yield tirx.Bind(stmt.loop_var, stmt.min), tests
            yield from _flattened(stmt.body, (*tests, stmt.loop_var < stmt.extent))
        else:
            yield stmt, tests


def _varying(statements: list[Guarded], threads: set[tirx.Var]) -> tuple[set[tirx.Var], ...]:
    """Finds the names that only the thread's index decides, and all that differ by thread."""
    indices, varying, flows = set(threads), set(threads), list[tuple[Any, tirx.Var]]()
    for stmt, tests in statements:
        effects = Effects.of(stmt)
        uses = effects.variables | effects.reads
        if isinstance(stmt, tirx.Bind):
            flows.append((uses, stmt.var))
            if uses <= indices and not effects.calls:
                indices.add(stmt.var)
        is_parallel = isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.PARALLEL
        by_tile = is_parallel or ir.op_name(stmt).startswith("tl.tileop.")
        for access in (a for a in effects.accesses if a.writes and not a.in_memory):
            if access.is_private:
                flows.append((threads if by_tile else uses | _uses(*tests), access.storage))
            elif not by_tile:  # A fragment that threads use as an array of their own.
                flows.append((threads if access.indices is None else uses, access.storage))
    while found := {name for uses, name in flows if uses & varying} - varying:
        varying |= found
    return indices, varying
