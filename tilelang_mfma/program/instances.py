"""Whether two runs of statements can touch one element, as a question for the Z3 solver.

Integers are taken not to overflow. Whatever has no translation may have any value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import z3
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Access
from tilelang_mfma.program.statements import Statement, Statements

_MOST_STEPS = 2_000_000
"""Bounds Z3's work, in its own units, so that the answer is the same on any machine."""
_WIDE = ("int32", "int64")


def _floor_quotient(a: Any, b: Any) -> Any:
    """Z3's leaves a remainder that is never negative."""
    return z3.If(b > 0, a / b, -a / -b)


def _quotient(a: Any, b: Any) -> Any:
    """As in C."""
    return z3.If(a >= 0, a / b, -(-a / b))


_BINARY: Mapping[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul")},
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
    "FloorDiv": _floor_quotient,
    "FloorMod": lambda a, b: a - b * _floor_quotient(a, b),
    "Div": _quotient,
    "Mod": lambda a, b: a - b * _quotient(a, b),
    "Min": lambda a, b: z3.If(a < b, a, b),
    "Max": lambda a, b: z3.If(a > b, a, b),
}


class Instance:
    """One run of a statement: a value for each variable of its nest."""

    def __init__(self, question: Question, statement: Statement) -> None:
        self._question, self._context = question, question.context
        own = (level.variable for level in statement.nest if level.variable is not None)
        self._values = {variable: z3.FreshInt(ctx=self._context) for variable in own}
        for level in statement.nest:
            if level.variable is None:
                question.facts.append(self.truth(level.bound))
                continue
            question.facts.append(self.number(level.variable) >= 0)
            if level.bound is not None:
                question.facts.append(self.number(level.variable) < self.number(level.bound))

    def element(self, access: Access) -> list[Any]:
        """An index that is always negative counts from the end, as in TileLang."""
        indices = map(self.number, access.indices or ())
        return [
            index if self._question.is_possible(index >= 0) else index + self.number(size)
            for index, size in zip(indices, access.buffer.shape, strict=True)
        ]

    def number(self, node: Any) -> Any:
        question, kind = self._question, type(node).__name__
        if isinstance(node, tirx.IntImm):
            return z3.IntVal(node.value, self._context)
        if isinstance(node, tirx.Var):
            return self._named(node)
        if isinstance(node, tirx.Ramp):
            lane = z3.FreshInt(ctx=self._context)
            question.facts += [lane >= 0, lane < self.number(node.lanes)]
            return self.number(node.base) + lane * self.number(node.stride)
        if str(node.dtype) in _WIDE:
            if kind in _BINARY:
                return _BINARY[kind](self.number(node.a), self.number(node.b))
            if isinstance(node, tirx.Cast) and str(node.value.dtype) in _WIDE:
                return self.number(node.value)
            if isinstance(node, tirx.BufferLoad) and node.buffer.data in question.constant:
                sorts = [z3.IntSort(self._context)] * (len(node.indices) + 1)
                table = z3.Function(f"table{ir.id_of(node.buffer)}", *sorts)
                return table(*map(self.number, node.indices))
        return z3.FreshInt(ctx=self._context)

    def truth(self, node: Any) -> Any:
        if isinstance(node, tirx.Not):
            return z3.Not(self.truth(node.a))
        if isinstance(node, tirx.And | tirx.Or):
            both = z3.And if isinstance(node, tirx.And) else z3.Or
            return both(self.truth(node.a), self.truth(node.b))
        if (kind := type(node).__name__) in _BINARY and str(node.a.dtype) in _WIDE:
            return _BINARY[kind](self.number(node.a), self.number(node.b))
        return z3.FreshBool(ctx=self._context)

    def _named(self, variable: tirx.Var) -> Any:
        question = self._question
        if variable not in self._values:
            if variable in question.statements.loaded:
                self._values[variable] = self.number(question.statements.loaded[variable])
            elif variable in question.arguments:
                self._values[variable] = z3.Int(f"argument{ir.id_of(variable)}", self._context)
            else:
                self._values[variable] = z3.FreshInt(ctx=self._context)
        return self._values[variable]


class Question:
    def __init__(
        self,
        statements: Statements,
        arguments: Collection[tirx.Var],
        constant: Collection[tirx.Var],
    ) -> None:
        """All instances see the same `arguments`, and the same contents of `constant` storage."""
        self.statements, self.arguments, self.constant = statements, arguments, constant
        self.context = z3.Context()
        self.facts: list[Any] = []

    def is_possible(self, *conditions: Any) -> bool:
        """False only where that is proved."""
        solver = z3.SimpleSolver(ctx=self.context)
        solver.set(rlimit=_MOST_STEPS)
        solver.add(*self.facts, *conditions)
        return bool(solver.check() != z3.unsat)
