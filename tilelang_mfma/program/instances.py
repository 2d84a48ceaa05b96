"""Asks the Z3 solver whether two instances of statements can touch the same element.

Integers are taken not to overflow. Whatever has no translation may have any value. Questions are
kept linear, since Z3 is slow and erratic on others: a product of two unknowns is one more unknown.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import z3
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Access
from tilelang_mfma.program.statements import Statement, Statements

_MOST_STEPS = 2_000_000
"""A guard on compile time, in Z3's own units, so that the answer is the same on any machine."""
_WIDE = ("int32", "int64")


_BINARY: Mapping[str, Callable[[Any, Any], Any]] = {
    **{k: getattr(operator, k.lower()) for k in ("Add", "Sub", "EQ", "NE", "LT", "LE", "GT", "GE")},
    "Min": lambda a, b: z3.If(a < b, a, b),
    "Max": lambda a, b: z3.If(a > b, a, b),
}
_DIVISIONS = {"FloorDiv": 0, "FloorMod": 1, "Div": 0, "Mod": 1}
"""Which result of `divmod` each is."""
_BITWISE: Mapping[str, Callable[[Any, int], Any]] = {
    "tirx.shift_left": lambda a, bits: a * (1 << bits),
    "tirx.shift_right": lambda a, bits: a / (1 << bits),
    "tirx.bitwise_and": lambda a, mask: (
        a % (mask + 1) if mask > 0 and not mask & mask + 1 else None
    ),
}


class Instance:
    """One execution of a statement: an unknown for each variable of its loop nest."""

    def __init__(self, question: Question, statement: Statement) -> None:
        self._question, self.context = question, question.context
        own = (level.variable for level in statement.nest if level.variable is not None)
        self._values = {variable: question.unknown() for variable in own}
        for level in statement.nest:
            if level.variable is None:
                question.constraints.append(self.truth(level.bound))
                continue
            question.constraints.append(self.number(level.variable) >= 0)
            if level.bound is not None:
                question.constraints.append(self.number(level.variable) < self.number(level.bound))

    def element(self, access: Access) -> list[Any]:
        """Translates the subscripts, assumed in bounds. One that is always negative wraps."""
        question, element = self._question, []
        for index, size in zip(access.indices or (), access.buffer.shape, strict=True):
            at, end = self.number(index), self.number(size)
            element.append(at if question.is_possible(at >= 0) else at + end)
            question.constraints += [element[-1] >= 0, element[-1] < end]
        return element

    def number(self, node: Any) -> Any:
        question, kind = self._question, type(node).__name__
        if isinstance(node, tirx.IntImm):
            return z3.IntVal(node.value, self.context)
        if isinstance(node, tirx.Var):
            return self._named(node)
        if isinstance(node, tirx.Ramp):
            lane = question.unknown()
            question.constraints += [lane >= 0, lane < self.number(node.lanes)]
            return self.number(node.base) + lane * self.number(node.stride)
        if str(node.dtype) in _WIDE:
            if kind in _BINARY:
                return _BINARY[kind](self.number(node.a), self.number(node.b))
            if kind == "Mul":
                return question.product(self.number(node.a), self.number(node.b))
            if kind in _DIVISIONS:
                a, b, part = self.number(node.a), self.number(node.b), _DIVISIONS[kind]
                floored = question.divmod(a, b)[part]
                return floored if "Floor" in kind else z3.If(a >= 0, floored, question.unknown())
            if ir.op_name(node) in _BITWISE and isinstance(node.args[1], tirx.IntImm):
                meaning = _BITWISE[ir.op_name(node)](self.number(node.args[0]), node.args[1].value)
                return question.unknown() if meaning is None else meaning
            if isinstance(node, tirx.Cast) and str(node.value.dtype) in _WIDE:
                return self.number(node.value)
            if isinstance(node, tirx.BufferLoad) and node.buffer.data in question.constant:
                return question.shared(node.buffer, *map(self.number, node.indices))
        return question.unknown()

    def truth(self, node: Any) -> Any:
        if isinstance(node, tirx.Not):
            return z3.Not(self.truth(node.a))
        if isinstance(node, tirx.And | tirx.Or):
            both = z3.And if isinstance(node, tirx.And) else z3.Or
            return both(self.truth(node.a), self.truth(node.b))
        if (kind := type(node).__name__) in _BINARY and str(node.a.dtype) in _WIDE:
            return _BINARY[kind](self.number(node.a), self.number(node.b))
        return z3.FreshBool(ctx=self.context)

    def _named(self, variable: tirx.Var) -> Any:
        question = self._question
        if variable not in self._values:
            if variable in question.statements.loaded:
                self._values[variable] = self.number(question.statements.loaded[variable])
            elif variable in question.arguments:
                self._values[variable] = question.shared(variable)
            else:
                self._values[variable] = question.unknown()
        return self._values[variable]


class Question:
    """The constraints on some instances, with the unknowns that they share."""

    def __init__(
        self, statements: Statements, arguments: Set[tirx.Var], constant: Set[tirx.Var]
    ) -> None:
        """All instances see the same `arguments`, and the same contents of `constant` storage."""
        self.statements, self.arguments, self.constant = statements, arguments, constant
        self.context = z3.Context()
        self.constraints: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._products: dict[tuple[int, int], tuple[Any, Any, Any]] = {}

    def unknown(self) -> Any:
        return z3.FreshInt(ctx=self.context)

    def shared(self, source: Any, *indices: Any) -> Any:
        """Makes an unknown number, or element of a table, that all instances share."""
        number = self._numbers.setdefault(source, len(self._numbers))
        sorts = [z3.IntSort(self.context)] * (len(indices) + 1)
        return z3.Function(f"shared{number}", *sorts)(*indices)

    def product(self, a: Any, b: Any) -> Any:
        """Multiplies. A product of unknowns is only ordered among those that share a factor."""
        a, b = z3.simplify(a), z3.simplify(b)
        if z3.is_int_value(a) or z3.is_int_value(b):
            return a * b
        if (a.get_id(), b.get_id()) not in self._products:
            result, others = self.unknown(), list(self._products.values())
            for x, n in (a, b), (b, a):
                for y, m, other in (0, n, 0), *others:
                    apart = z3.If(x < y, result + n <= other, other + n <= result)
                    order = z3.If(x == y, result == other, apart)
                    self.constraints.append(z3.Implies(z3.And(n == m, n >= 0), order))
                self._products[x.get_id(), n.get_id()] = x, n, result
        return self._products[a.get_id(), b.get_id()][2]

    def divmod(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Gives the quotient and remainder, which are unconstrained unless `b` is positive."""
        a, b = z3.simplify(a), z3.simplify(b)
        quotient, rest = self.shared("quotient", a, b), self.shared("remainder", a, b)
        exact = a == self.product(quotient, b) + rest
        self.constraints.append(z3.Implies(b > 0, z3.And(exact, rest >= 0, rest < b)))
        return quotient, rest

    def is_possible(self, *conditions: Any) -> bool:
        """Whether the conditions can hold. It is true unless Z3 proves otherwise."""
        solver = z3.SimpleSolver(ctx=self.context)
        solver.set(rlimit=_MOST_STEPS)
        solver.add(*self.constraints, *conditions)
        return bool(solver.check() != z3.unsat)
