"""Proves things about a kernel's integers, from its assumptions and its variables' ranges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvm import arith, tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.effects import is_arithmetic
from tilelang_mfma.program.nodes import Block, Map, Node, Opaque, walk

Ends = tuple[Index, Index]
"""A variable's first and last value, which may be written in the variables before it."""
Term = tuple[tirx.PrimExpr, int]
"""A part of a sum, and its factor."""


class Facts:
    """Simplifies and bounds expressions. It never changes: each `with_` method returns a copy."""

    def __init__(self, assumed: Iterable[Any] = (), ranges: Mapping[tirx.Var, Ends] = {}) -> None:
        self._assumed, self._analyzer = tirx.all(tirx.const(True), *assumed), arith.Analyzer()
        self._bounds: dict[tirx.Var, tuple[int, int]] = {}
        self._ends: dict[tirx.Var, Ends] = {}
        """Those that are written in other variables."""
        self._add(ranges)

    def _add(self, ranges: Mapping[tirx.Var, Ends]) -> None:
        for variable, ends in ranges.items():
            low, high = self._bounds[variable] = self.bounds(ends[0])[0], self.bounds(ends[1])[1]
            self._analyzer.update(variable, arith.ConstIntBound(low, max(low, high)), True)
            if not all(isinstance(n, int | tirx.IntImm) for n in ends):
                self._ends |= {variable: ends} if all(map(is_arithmetic, ends)) else {}

    def with_loops(self, variables: Sequence[Index], extents: Sequence[Index]) -> Facts:
        """Adds that each variable counts from 0 to its extent. It skips other expressions."""
        return self.with_ranges(_counting(variables, extents))

    def with_code(self, code: tirx.Stmt) -> Facts:
        """Adds the ranges of the code's loop variables and named integers."""
        return self.with_ranges(_defined_in(code))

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
        return self.with_ranges(ranges)

    def with_ranges(self, ranges: Mapping[tirx.Var, Ends]) -> Facts:
        """Adds the new variables. Each is defined once, so one that is known keeps its range."""
        new = {variable: ends for variable, ends in ranges.items() if variable not in self._bounds}
        if not new:
            return self
        facts = Facts([self._assumed], self._bounds)
        facts._ends |= self._ends
        facts._add(new)
        return facts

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
        given = (c if isinstance(c, int) else tirx.convert(c) for c in conditions)
        simple = (self.simplify(self.without_certain_tests(c)) for c in given)
        undecided = (c for c in simple if not (isinstance(c, int) and c))
        return [tirx.const(False) if isinstance(c, int) else c for c in undecided]

    def without_certain_tests(self, code: Any) -> Any:
        """Replaces each comparison that holds at its variables' worst values with True.

        So with `x` below `n // 64`, `x * 64 + 63 < n` goes. The simplifier misses that, as it
        knows only constant bounds.
        """

        def decided(test: Any) -> tirx.PrimExpr | None:
            is_index = str(test.a.dtype) in ("int32", "int64") and is_arithmetic(test)
            if not (is_index and ir.mentions(test, self._ends)):
                return None
            low, high = (test.a, test.b)[:: 1 if isinstance(test, tirx.LT | tirx.LE) else -1]
            room = self._least(high - low - int(isinstance(test, tirx.LT | tirx.GT)))
            return tirx.const(True) if room >= 0 else None

        return ir.rewrite(code, decided, "LT", "LE", "GT", "GE") if self._ends else code

    def _least(self, value: Index) -> int:
        """Bounds a sum from below, moving its variables to their ends from the innermost out."""
        terms = _collected(ir.summands(value))
        for variable in reversed(self._ends):
            if scale := sum(factor for part, factor in terms if part.same_as(variable)):
                others = (term for term in terms if not term[0].same_as(variable))
                end = _without_quotients(self._ends[variable][scale < 0], scale)
                terms = _collected([*others, *end])
        return sum(self.bounds(self.simplify(part))[n < 0] * n for part, n in terms)


def _collected(terms: Iterable[Term]) -> list[Term]:
    """Adds up the factors of equal terms."""
    found: list[Term] = []
    for part, factor in terms:
        factor += sum(n for other, n in found if ir.same(part, other))
        found = [term for term in found if not ir.same(part, term[0])] + [(part, factor)]
    return [(part, factor) for part, factor in found if factor]


def _without_quotients(value: Index, scale: int) -> Iterator[Term]:
    """Lists the terms of `value * scale`, with `a // n * n` as `a - a % n`."""
    for part, factor in ir.summands(value, scale):
        by_constant = isinstance(part, tirx.FloorDiv) and isinstance(part.b, tirx.IntImm)
        if by_constant and part.b.value > 0 and factor % part.b.value == 0:
            yield from ir.summands(part.a, factor // part.b.value)
            yield part.a % part.b, -factor // part.b.value
        else:
            yield part, factor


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
