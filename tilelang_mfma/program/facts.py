"""What is known about a kernel's integers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tvm import arith, tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr


class Facts:
    def __init__(self, assumptions: Iterable[tirx.PrimExpr] = ()) -> None:
        self._analyzer = arith.Analyzer()
        self._assumed = tirx.all(tirx.const(True), *assumptions)

    def limit(self, variable: tirx.Var, low: int, high: int) -> None:
        self._analyzer.update(variable, arith.ConstIntBound(low, max(low, high)), True)

    def declare(self, variable: tirx.Var, start: Index, extent: Index) -> None:
        """Make a loop's range known."""
        self.limit(variable, self.bounds(start)[0], self.bounds(as_expr(start) + extent - 1)[1])

    def bounds(self, value: Index) -> tuple[int, int]:
        found = self._analyzer.const_int_bound(as_expr(value))
        return int(found.min_value), int(found.max_value)

    def simplify(self, value: Index) -> Index:
        if isinstance(value, int):
            return value
        with self._analyzer.constraint_scope(self._assumed):
            simple = self._analyzer.simplify(ir.hidden_from_simplifier(value))
        return simple.value if isinstance(simple, tirx.IntImm) else simple

    def unproved(self, *conditions: Any) -> list[tirx.PrimExpr]:
        """The conditions that may fail."""
        simple = (self.simplify(c if isinstance(c, int) else tirx.convert(c)) for c in conditions)
        return [
            tirx.const(False) if isinstance(c, int) else c
            for c in simple
            if not isinstance(c, int) or not c
        ]


def within(indices: Sequence[Index], shape: Sequence[Index]) -> list[Any]:
    """The conditions for an element to exist."""
    return [c for i, n in zip(indices, shape, strict=False) for c in (as_expr(i) >= 0, i < n)]
