"""Reads an elementwise loop's rows and columns once, and takes the branches out of what is left.

    a[i, j] = if_then_else(i > j, a[i, j] * exp(g[i] - g[j]), 0)

With `g` in memory, that is a branch and two loads for each element. A thread has only a few values
of `i` and of `j`, so it reads `g` at those beforehand. Then both arms need nothing but registers,
and it computes both.

A divisor that belongs to a row or a column is inverted beforehand too, and a table's entry is
read once.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.functions import (
    asks_for_fast_math,
    gains_from_an_inverse,
    inverse,
    quotient,
)
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.program.effects import POINTERS, Effects, may_divide_by_zero
from tilelang_mfma.program.facts import within
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Map

Conditions = tuple[tirx.PrimExpr, ...]

_UNSURE = (tirx.For, tirx.While, tirx.And, tirx.Or, tirx.Select)
"""What these hold may not be evaluated."""
_KINDS = ["BufferLoad", "Call", "Div", "IfThenElse", *(kind.__name__ for kind in _UNSURE)]
_FEWEST_QUOTIENTS = 4
"""That pay for a reciprocal. With no reciprocals, `gfx942/attention-64` is estimated 1% slower."""


def register_without(loop: Distribution, dims: list[int], register: Index) -> Index:
    """Finds the register of `loop.without(dims)` that goes with one of the loop's."""
    every = enumerate(zip(loop.strides, loop.counts, strict=True))
    positions = [0 if dim in dims else register // stride % count for dim, (stride, count) in every]
    return loop.without(dims).register(positions)


class Lines:
    """The loops that read rows and columns into arrays, and the body that is left."""

    def __init__(self, kernel: Kernel, node: Map, register: tirx.Var) -> None:
        assert node.layout is not None
        self._kernel, self._node, self._loop, self._register = kernel, node, node.layout, register
        self._changed = kernel.changed_by(node.effects)
        self._inner = {register, *ir.defined(node.body)}
        self._values = named_values(node.body)
        self.found: list[Map] = []
        self.body = ir.rewrite(self._visit(node.body, ()), self._both_arms, "Call")

    def _visit(self, root: Any, conditions: Conditions) -> Any:
        """Moves loads and reciprocals out of `root`, which is evaluated under `conditions`."""

        def arms(test: tirx.PrimExpr, yes: Any, no: Any) -> list[Any]:
            return [
                self._visit(test, conditions),
                self._visit(yes, (*conditions, *ir.conjuncts(test))),
                no if no is None else self._visit(no, (*conditions, tirx.Not(test))),
            ]

        def enter(node: Any) -> Any:
            if isinstance(node, tirx.BufferLoad):
                return self._read(node, conditions)
            if helpers.TABLE_ENTRY.is_called_by(node):
                return self._entry(node)
            if isinstance(node, tirx.Div):
                return self._quotient(node, conditions)
            if isinstance(node, tirx.IfThenElse):
                return tirx.IfThenElse(*arms(node.condition, node.then_case, node.else_case))
            if ir.op_name(node) == ir.CHOICE:
                return tirx.Call(node.dtype, node.op, arms(*node.args))
            return node if isinstance(node, _UNSURE) or ir.op_name(node) in POINTERS else None

        return ir.rewrite(root, enter, *_KINDS, outermost=True)

    def _read(self, load: tirx.BufferLoad, conditions: Conditions) -> tirx.PrimExpr:
        if not ir.in_memory(load.buffer) or self._count(load) == self._loop.registers:
            return load
        ahead = self._ahead(f"{load.buffer.name}_line", load, conditions)
        return load if ahead is None else ahead

    def _entry(self, entry: tirx.Call) -> tirx.PrimExpr:
        ahead = self._ahead("entry", entry, ()) if self._loop.registers > 1 else None
        return entry if ahead is None else ahead

    def _quotient(self, division: tirx.Div, conditions: Conditions) -> tirx.PrimExpr | None:
        if not gains_from_an_inverse(division) or isinstance(division.b, tirx.FloatImm):
            return None
        whole, divisor = (ir.substitute(x, self._values) for x in (division, division.b))
        if self._count(whole) < _FEWEST_QUOTIENTS * self._count(divisor):
            return None
        inverted = inverse(divisor, asks_for_fast_math(self._kernel.settings))
        if (ahead := self._ahead("reciprocal", inverted, conditions)) is None:
            return None
        return quotient(self._visit(division.a, conditions), ahead)

    def _across(self, value: tirx.PrimExpr) -> list[int]:
        """Lists the axes along which it is the same."""
        return [dim for dim, v in enumerate(self._node.variables) if not ir.mentions(value, [v])]

    def _count(self, value: tirx.PrimExpr) -> int:
        """Counts the values of it that a thread has."""
        return self._loop.without(self._across(value)).registers

    def _ahead(
        self, name: str, value: tirx.PrimExpr, conditions: Conditions
    ) -> tirx.BufferLoad | None:
        """Computes a row or a column beforehand, under the conditions on just its own variables."""
        node, loop, across = self._node, self._loop, self._across(value)
        guards = [c for c in conditions if not ir.mentions(c, [node.variables[d] for d in across])]
        if not any(access.in_memory for access in Effects.of(value).accesses):
            guards = []
        in_memory = all(access.in_memory for access in Effects.of(*guards).accesses)
        if not in_memory or not all(map(self._can_go_ahead, (value, *guards))):
            return None
        value, line = ir.provided(guards, value), loop.without(across)
        array = next((m.body.buffer for m in self.found if ir.same(m.body.value, value)), None)
        if array is None:
            array = ir.array(name, line.registers, value.dtype)
            extents = tuple(1 if dim in across else n for dim, n in enumerate(node.extents))
            body = ir.store(array, [self._register], value)
            self.found.append(Map(node.place, node.variables, extents, body, layout=line))
        return ir.load(array, [register_without(loop, across, self._register)])

    def _can_go_ahead(self, expr: tirx.PrimExpr) -> bool:
        effects = Effects.of(expr)
        if (
            not is_harmless(expr)
            or effects.variables & self._inner
            or effects.reads & self._changed
        ):
            return False
        loads = ir.nodes(expr, tirx.BufferLoad)
        # Registers may hold nothing yet where the user would not look, so they make no address.
        looked_up = Effects.of(*(index for x in loads for index in x.indices)).accesses
        return all(access.in_memory for access in looked_up) and all(
            x.dtype.lanes == 1 and self._is_safe(x) for x in loads
        )

    def _is_safe(self, load: tirx.BufferLoad) -> bool:
        """Whether it may be read where the user would not. A tensor's bounds will be checked."""
        inside = within(load.indices, load.buffer.shape)
        return ir.is_global(load.buffer) or not self._kernel.facts.unproved(*inside)

    def _both_arms(self, call: tirx.Call) -> tirx.Select | None:
        if ir.op_name(call) != ir.CHOICE or not all(map(is_harmless, call.args[1:])):
            return None
        lines = {line.body.buffer for line in self.found}
        loads = (load for arm in call.args[1:] for load in ir.nodes(arm, tirx.BufferLoad))
        held = all(
            x.buffer in lines or (ir.is_fragment(x.buffer) and self._is_safe(x)) for x in loads
        )
        return tirx.Select(*call.args) if held else None


def named_values(body: tirx.Stmt) -> dict[tirx.Var, tirx.PrimExpr]:
    """Gives the value of each name that the body binds once, in terms of no other such name."""
    binds = [bind for bind in ir.nodes(body, tirx.Bind) if str(bind.var.dtype) != "handle"]
    binds += reversed(ir.nodes(body, tirx.Let))  # Outermost first.
    counts = Counter(bind.var for bind in binds)
    values: dict[tirx.Var, tirx.PrimExpr] = {}
    for bind in (bind for bind in binds if counts[bind.var] == 1):
        values[bind.var] = ir.substitute(bind.value, values)
    return values


def is_harmless(expr: tirx.PrimExpr) -> bool:
    """Whether evaluating it where the user did not can do nothing, its loads apart."""
    effects = Effects.of(expr)
    addresses = any(access.indices is None for access in effects.accesses)
    return effects.is_pure and not addresses and not may_divide_by_zero(expr)
