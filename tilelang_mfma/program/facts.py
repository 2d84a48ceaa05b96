"""Proves things about a kernel's integers, from its assumptions and its variables' ranges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm import arith, tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.nodes import Block, Map, Node, Opaque, walk

Ends = tuple[Index, Index]
"""A variable's first and last value, which may be written in the variables before it."""


class Facts:
    """Simplifies and bounds expressions. It never changes: each `with_` method returns a copy."""

    def __init__(self, assumed: Iterable[Any] = (), ranges: Mapping[tirx.Var, Ends] = {}) -> None:
        self._assumed = tirx.all(tirx.const(True), *assumed)
        self._analyzer, self._ranges = arith.Analyzer(), dict[tirx.Var, tuple[int, int]]()
        for variable, (first, last) in ranges.items():
            low, high = self._ranges[variable] = self.bounds(first)[0], self.bounds(last)[1]
            self._analyzer.update(variable, arith.ConstIntBound(low, max(low, high)), True)

    def with_loops(self, variables: Sequence[Index], extents: Sequence[Index]) -> Facts:
        """Adds that each variable counts from 0 to its extent. It skips other expressions."""
        return self._with(_counting(variables, extents))

    def with_code(self, code: tirx.Stmt) -> Facts:
        """Adds the ranges of the code's loop variables and named integers."""
        return self._with(_defined_in(code))

    def with_nodes(self, nodes: Iterable[Node]) -> Facts:
        """Adds the variables that the nodes define, but none within a per-thread statement."""
        ranges: dict[tirx.Var, Ends] = {}
        for node in walk(nodes):
            if isinstance(node, Map):
                ranges |= _counting(node.variables, node.extents) | _defined_in(node.body)
            elif isinstance(node, Block):
                ranges |= _defined_in(node.header)
            elif isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
                ranges |= _defined_in(node.stmt)
        return self._with(ranges)

    def _with(self, ranges: Mapping[tirx.Var, Ends]) -> Facts:
        """Adds the new variables. Each is defined once, so one that is known keeps its range."""
        new = {variable: ends for variable, ends in ranges.items() if variable not in self._ranges}
        return Facts([self._assumed], self._ranges | new) if new else self

    def bounds(self, value: Index) -> tuple[int, int]:
        if isinstance(value, int):
            return value, value
        found = self._analyzer.const_int_bound(as_expr(value))
        return int(found.min_value), int(found.max_value)

    def simplify(self, value: Index) -> Index:
        if isinstance(value, int):
            return value
        with self._analyzer.constraint_scope(self._assumed):
            simple = self._analyzer.simplify(ir.hidden_from_simplifier(value))
        return simple.value if isinstance(simple, tirx.IntImm) else simple

    def unproved(self, *conditions: Any) -> list[tirx.PrimExpr]:
        """Lists the conditions that may fail, simplified."""
        simple = (self.simplify(c if isinstance(c, int) else tirx.convert(c)) for c in conditions)
        undecided = (c for c in simple if not (isinstance(c, int) and c))
        return [tirx.const(False) if isinstance(c, int) else c for c in undecided]


def _counting(variables: Sequence[Index], extents: Sequence[Index]) -> dict[tirx.Var, Ends]:
    loops = zip(variables, extents, strict=True)
    return {v: (0, extent - 1) for v, extent in loops if isinstance(v, tirx.Var)}


def _defined_in(code: tirx.Stmt) -> dict[tirx.Var, Ends]:
    ranges = {}

    def note(stmt: Any) -> None:
        if isinstance(stmt, tirx.For):
            ranges[stmt.loop_var] = stmt.min, stmt.min + stmt.extent - 1
        elif str(stmt.var.dtype) in ("int32", "int64"):
            ranges[stmt.var] = stmt.value, stmt.value

    ir.rewrite(code, note, "For", "Bind", outermost=True)
    return ranges


def within(indices: Sequence[Index], shape: Sequence[Index]) -> list[Any]:
    """Lists the conditions for the indices to lie inside the shape."""
    return [c for i, n in zip(indices, shape, strict=False) for c in (as_expr(i) >= 0, i < n)]
