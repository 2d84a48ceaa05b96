"""Moves costly maths ahead of the outermost of a thread's loops that does not change it.

    for j in serial(n):                         r = inverse(s[0])
        if x[j] > 0:                  ->        e = exp(t)
            y[j] = x[j] / s[0] * exp(t)         for j in serial(n):
                                                    if x[j] > 0:
                                                        y[j] = quotient(x[j], r) * e

A constant divisor is inverted where it stands, and the C++ compiler folds that. `broadcasts.py` has
already inverted those that belong to a tile's rows and columns, which no one loop need leave alone.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.functions import (
    COSTLY,
    asks_for_fast_math,
    gains_from_an_inverse,
    inverse,
    quotient,
)
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.broadcasts import is_harmless, named_values
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.facts import Facts, within
from tilelang_mfma.program.kernel import Kernel

_PLAIN_ACCESSES = (
    *(helpers.GLOBAL_LOAD, helpers.GLOBAL_LOAD_PART, helpers.LDS_READ),
    *(helpers.GLOBAL_STORE, helpers.GLOBAL_STORE_PART),
)
"""The calls that order nothing between threads, and whose writes `Effects` sees."""
_UNSURE = tirx.IfThenElse | tirx.While | tirx.And | tirx.Or | tirx.Select


def with_invariants_hoisted(kernel: Kernel, code: tirx.Stmt) -> tirx.Stmt:
    """Rewrites the code that was emitted for this kernel."""
    return _Hoister(kernel).visit(code, kernel.facts)


def _is_costly(node: Any) -> bool:
    return gains_from_an_inverse(node) if isinstance(node, tirx.Div) else ir.op_name(node) in COSTLY


def _costly_in(root: tirx.Stmt, *kinds: str) -> list[tirx.PrimExpr]:
    found: list[tirx.PrimExpr] = []
    ir.rewrite(root, found.append, *kinds)
    return list(filter(_is_costly, found))


class _Hoister:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.fast = kernel, asks_for_fast_math(kernel.settings)
        self.kinds = ["Div", "Call"] if _costly_in(kernel.root.body, "Call") else ["Div"]
        """Emitted code has many calls, which take long to look through."""

    def visit(self, root: Any, facts: Facts) -> Any:
        def enter(node: Any) -> Any:
            if isinstance(node, tirx.Div):
                if gains_from_an_inverse(node) and isinstance(node.b, tirx.FloatImm):
                    return quotient(self.visit(node.a, facts), inverse(node.b, self.fast))
                return None
            if not _costly_in(node, *self.kinds):
                return node
            if isinstance(node, tirx.For) and ir.is_one(node.extent):
                return None
            ahead, body = _Loop(self, node, facts).split()
            ahead = [self.visit(speculative(self.kernel, bind), facts) for bind in ahead]
            if isinstance(node, tirx.While):
                return ir.sequence([*ahead, tirx.While(node.condition, self.visit(body, facts))])
            inner = facts.with_loops([node.loop_var], [node.extent]) if _counts_up(node) else facts
            return ir.sequence([*ahead, ir.with_loop(node, body=self.visit(body, inner))])

        return ir.rewrite(root, enter, "For", "While", "Div", outermost=True)


def _counts_up(loop: tirx.For) -> bool:
    """Tells whether its variable runs from zero up to a positive constant."""
    is_fixed = isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 0
    return is_fixed and ir.is_zero(loop.min) and (loop.step is None or ir.is_one(loop.step))


class _Loop:
    """Takes the invariants out of one loop."""

    def __init__(self, hoister: _Hoister, loop: tirx.For | tirx.While, facts: Facts) -> None:
        self._hoister, self._loop, self._facts = hoister, loop, facts
        allocated = {stmt.buffer.data for stmt in ir.nodes(loop, tirx.AllocBuffer)}
        self._changed = hoister.kernel.changed_by(Effects.of(loop)) | allocated
        self._inner, self._values = set(ir.defined(loop)), named_values(loop.body)
        self._ahead: list[tirx.Bind] = []

    def split(self) -> tuple[list[tirx.Bind], tirx.Stmt]:
        """Gives the bindings that go before the loop, and its new body."""
        return self._ahead, self._visit(self._loop.body)

    def _visit(self, root: Any) -> Any:
        def enter(node: Any) -> tirx.PrimExpr | None:
            if not _is_costly(node) or node.dtype.lanes > 1:
                return None
            if (whole := self._before("invariant", node, node)) is not None:
                return whole
            if not isinstance(node, tirx.Div) or isinstance(node.b, tirx.FloatImm):
                return None
            inverted = self._before("inverse", inverse(node.b, self._hoister.fast), node)
            return None if inverted is None else quotient(self._visit(node.a), inverted)

        return ir.rewrite(root, enter, *self._hoister.kinds, outermost=True)

    def _before(self, name: str, value: tirx.PrimExpr, user: tirx.PrimExpr) -> tirx.Var | None:
        """Computes the value before the loop, if it is the same there and can safely be read."""
        value, loop = ir.substitute(value, self._values), self._loop
        effects = Effects.of(value)
        if effects.variables & self._inner or effects.reads & self._changed:
            return None
        in_memory = any(access.in_memory for access in effects.accesses)
        if not is_harmless(value) or (in_memory and not self._is_plain):
            return None
        if not all(map(self._is_safe, ir.nodes(value, tirx.BufferLoad))):
            if isinstance(loop, tirx.While) or not self._is_plain or ir.id_of(user) in self._unsure:
                return None
            value = ir.provided([loop.extent > 0], value)
        bind = next((b for b in self._ahead if ir.same(b.value, value)), None)
        if bind is None:
            self._ahead.append(bind := tirx.Bind(tirx.Var(name, value.dtype), value))
        return bind.var

    def _is_safe(self, load: tirx.BufferLoad) -> bool:
        """Whether it may be read where the user would not. A tensor's bounds will be checked."""
        buffer = load.buffer
        if ir.is_global(buffer):
            return (
                not Effects.of(*load.indices).accesses
                and buffer.data not in self._hoister.kernel.changed
            )
        inside = within(load.indices, buffer.shape)
        return not ir.in_memory(buffer) and not self._facts.unproved(*inside)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether it has no jump, and nothing that could show it another thread's writes."""
        calls = (call for call in ir.nodes(self._loop, tirx.Call) if not helpers.is_pure(call))
        return all(any(h.is_called_by(call) for h in _PLAIN_ACCESSES) for call in calls)

    @cached_property
    def _unsure(self) -> set[int]:
        """Finds, by `ir.id_of`, the nodes that an iteration may not evaluate."""

        def may_skip(node: Any) -> bool:
            if isinstance(node, tirx.For):
                return not _counts_up(node)
            return isinstance(node, _UNSURE) or ir.op_name(node) == ir.CHOICE

        parents = filter(may_skip, ir.nodes(self._loop.body))
        return {ir.id_of(node) for parent in parents for node in ir.nodes(parent)}
