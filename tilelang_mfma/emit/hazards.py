"""Whether two pieces of work need a barrier between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import gcd, prod

import numpy as np
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.emit.items import Work
from tilelang_mfma.layout.tir import NotConstant, evaluate
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.effects import Access, Effects
from tilelang_mfma.program.thread_group import ThreadGroup

_MOST_VALUES = 1024
_MOST_POINTS = 1 << 18
"""Bound compile time: one variable's values that are enumerated, and all variables' together."""

Terms = list[tuple[tirx.PrimExpr, int]]


class MemoryHazards:
    def __init__(self, plan: Plan) -> None:
        self._spaces, self._kernel = plan.spaces, plan.program.kernel
        self._threads = (self._kernel.thread, *self._kernel.rows)
        changing = {*ir.defined(self._kernel.launch), *self._threads}
        self._steady = Effects.of(self._kernel.launch).variables - changing
        self.between = cache(self._between)

    def _between(self, first: Work, second: Work) -> bool:
        groups = first.each_of, second.each_of
        return any(
            (a.writes or b.writes)
            and self._share_bytes(a, b)
            and not (a.atomic and a.atomic == b.atomic)
            and not (groups[0] and groups[1] and self._one_thread_each((a, b), groups))
            for a in first.touches
            if a.in_memory
            for b in second.touches
        )

    def _share_bytes(self, a: Access, b: Access) -> bool:
        if a.storage in self._spaces and b.storage in self._spaces:
            return self._spaces[a.storage].meets(self._spaces[b.storage])
        return a.storage.same_as(b.storage) or {a.storage, b.storage} <= self._kernel.overlapping

    def _one_thread_each(
        self, accesses: Sequence[Access], groups: Sequence[ThreadGroup | None]
    ) -> bool:
        """Whether any element that both may touch, in any iterations, is one thread's.

        What is known of an index is enumerated, modulo a divisor of all that is not.
        """
        a, b = accesses
        if a.indices is None or b.indices is None or not a.buffer.same_as(b.buffer):
            return False
        axes = [self._known(*pair) for pair in zip(a.indices, b.indices, strict=True)]
        found = []
        for side, group in enumerate(groups):
            parts = (part for known, _ in axes for part, _ in known[side])
            variables = (*self._threads, *Effects.of(*parts).variables)
            values = {variable: np.arange(*self._span(variable)) for variable in variables}
            values[self._threads[0]] = np.array(sorted(group.members if group else ()))
            if prod(map(len, values.values())) > _MOST_POINTS:
                return False
            grid = dict(zip(values, np.meshgrid(*values.values(), indexing="ij"), strict=True))
            owner = ir.ravel([grid[t] for t in self._threads], [1 << 10] * len(self._threads))
            element = np.zeros_like(owner)
            for known, modulus in axes:
                try:
                    index = sum(evaluate(part, grid) * scale for part, scale in known[side])
                except NotConstant:
                    return False
                element = element * 1_000_003 + (index % modulus if modulus else index)
            found.append((element.ravel(), owner.ravel()))
        common = np.intersect1d(found[0][0], found[1][0])
        pairs = np.hstack([np.stack(side)[:, np.isin(side[0], common)] for side in found])
        return bool(np.unique(pairs, axis=1).shape[1] == len(common))

    def _known(self, first: tirx.PrimExpr, second: tirx.PrimExpr) -> tuple[Sequence[Terms], int]:
        """Splits two indices into the terms that can be enumerated, and a divisor of the others."""
        sides = list(ir.summands(first)), list(ir.summands(second))
        known: tuple[Terms, Terms] = ([], [])
        modulus = 0
        for own, other, kept in zip(sides, sides[::-1], known, strict=True):
            for part, scale in own:
                effects = Effects.of(part)
                pure = not effects.accesses and not effects.calls and part.dtype.lanes == 1
                steady = pure and effects.variables and effects.variables <= self._steady
                if steady and any(ir.same(part, p) and scale == s for p, s in other):
                    continue
                spans = (range(*self._span(variable)) for variable in effects.variables)
                if pure and all(len(span) <= _MOST_VALUES for span in spans):
                    kept.append((part, scale))
                else:
                    modulus = gcd(modulus, scale * (ir.multiple_of(part) if pure else 1))
        return known, modulus

    def _span(self, variable: tirx.Var) -> tuple[int, int]:
        low, high = self._kernel.facts.bounds(variable)
        return max(low, -1 << 40), min(high, 1 << 40) + 1
