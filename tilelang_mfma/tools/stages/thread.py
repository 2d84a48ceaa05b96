"""The text forms of TIR: the user's in full, and an outline of one thread's."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.tools.stages.checks import is_barrier
from tilelang_mfma.tools.stages.nodes import header

_WIDTH = 100
_UNSEEN = (helpers.SCHED_BARRIER, helpers.KEEP_ALIVE, helpers.KEEP_MFMA_ALIVE)
"""They only hold LLVM to the order, and leave no instruction."""


def script(launch: tirx.Stmt) -> str:
    return str(launch.script())


def outline(code: tirx.Stmt) -> str:
    """Keeps the barriers and the control flow around them, and counts what lies between."""
    return "\n".join(_lines(code, ""))


def _lines(code: tirx.Stmt, indent: str) -> Iterator[str]:
    for meets, run in groupby(_flat(code), _has_barrier):
        if not meets:
            if text := ", ".join(
                f"{n} {name}" for name, n in sum(map(_tally, run), Counter()).items()
            ):
                yield textwrap.fill(
                    text, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  "
                )
            continue
        for stmt in run:
            if is_barrier(stmt):
                yield f"{indent}barrier"
                continue
            yield f"{indent}{header(stmt)}:"
            is_branch = isinstance(stmt, tirx.IfThenElse)
            yield from _lines(stmt.then_case if is_branch else stmt.body, indent + "  ")
            if is_branch and (other := [*_lines(stmt.else_case, indent + "  ")]):
                yield from (f"{indent}else:", *other)


def _flat(code: tirx.Stmt | None) -> Iterator[tirx.Stmt]:
    for stmt in ir.statements(code):
        if isinstance(stmt, tirx.AttrStmt | tirx.SBlockRealize):
            yield from _flat(stmt.body if isinstance(stmt, tirx.AttrStmt) else stmt.block.body)
        else:
            yield stmt


def _has_barrier(stmt: tirx.Stmt) -> bool:
    return any(map(is_barrier, ir.nodes(stmt, tirx.Evaluate)))


def _tally(stmt: tirx.Stmt) -> Counter[str]:
    """Counts helpers' calls and stores to memory. An unrolled loop's count once for each pass."""
    if isinstance(stmt, tirx.BufferStore):
        return Counter([f"store to {stmt.buffer.name}"] * ir.in_memory(stmt.buffer))
    if (helper := helpers.called(stmt)) is not None:
        return Counter([helper.name] * all(helper.name != other.name for other in _UNSEEN))
    bodies = (getattr(stmt, field, None) for field in ("body", "then_case", "else_case"))
    total = sum((_tally(part) for body in bodies for part in _flat(body)), Counter[str]())
    is_fixed = isinstance(stmt, tirx.For) and isinstance(stmt.extent, tirx.IntImm)
    return Counter({name: n * int(stmt.extent) for name, n in total.items()}) if is_fixed else total
