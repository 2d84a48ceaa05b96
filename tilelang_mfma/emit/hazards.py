"""Whether two pieces of work need a barrier between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from math import gcd, prod

import numpy as np
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.emit.items import Work
from tilelang_mfma.layout.tir import NotConstant, evaluate
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.effects import Access, Effects, is_arithmetic
from tilelang_mfma.program.nodes import Map, Node, Opaque, walk

_MOST_VALUES = 1024
_MOST_POINTS = 1 << 18
"""Bound compile time: one variable's values that are enumerated, and all variables' together."""

Terms = list[tuple[tirx.PrimExpr, int]]


class MemoryHazards:
    def __init__(self, plan: Plan) -> None:
        self._spaces, self._kernel = plan.spaces, plan.program.kernel
        self._threads = (self._kernel.thread, *self._kernel.rows)
        self._facts = self._kernel.facts.with_nodes(plan.nodes)
        self._values: dict[tirx.Var, tirx.PrimExpr] = {}
        """Of the names that are mere arithmetic."""
        changing = {*ir.defined(self._kernel.launch), *self._threads}
        self._steady = {*Effects.of(self._kernel.launch).variables} - changing
        """The variables that keep one value throughout a workgroup."""
        for node in (node for node in walk(plan.nodes) if isinstance(node, Opaque)):
            if not isinstance(node.stmt, tirx.Bind):
                self._facts = self._facts.with_code(node.stmt)
            elif not (node.place.depth or plan.program.uniformity.varies(node.effects)):
                self._steady.add(node.stmt.var)
            elif is_arithmetic(node.stmt.value):
                self._values[node.stmt.var] = ir.substitute(node.stmt.value, self._values)
        self.between = cache(self._between)

    def _between(self, first: Work, second: Work) -> bool:
        nodes = first.exactly, second.exactly
        return any(
            (a.writes or b.writes)
            and self._share_bytes(a, b)
            and not (a.atomic and a.atomic == b.atomic)
            and not (nodes[0] and nodes[1] and self._one_thread_each((a, b), (nodes[0], nodes[1])))
            for a in first.touches
            if a.in_memory
            for b in second.touches
        )

    def _share_bytes(self, a: Access, b: Access) -> bool:
        if a.storage in self._spaces and b.storage in self._spaces:
            return self._spaces[a.storage].meets(self._spaces[b.storage])
        return a.storage.same_as(b.storage) or {a.storage, b.storage} <= self._kernel.overlapping

    def _one_thread_each(self, accesses: Sequence[Access], nodes: Sequence[Node]) -> bool:
        """Whether any element that both may touch, in any iterations, is one thread's.

        What is known of an index is enumerated, modulo a divisor of all that is not.
        """
        a, b = accesses
        if a.indices is None or b.indices is None or not a.buffer.same_as(b.buffer):
            return False
        layouts = (
            getattr(n, "layout", None) for x, n in zip(accesses, nodes, strict=True) if x.reads
        )
        if any(layout and layout.padded_shape != layout.shape for layout in layouts):
            return False  # A lane of padding may read any element.
        dealt = [self._dealt(node) for node in nodes]
        axes = [self._known(pair, dealt) for pair in zip(a.indices, b.indices, strict=True)]
        found = []
        for side, own in enumerate(dealt):
            used = Effects.of(*(part for known, _ in axes for part, _ in known[side])).variables
            spans = {v: self._span(v) for v in (*self._kernel.rows, *used) if v not in own}
            counts = [len(own[self._kernel.thread]), *map(len, spans.values())]
            if prod(counts) > _MOST_POINTS:
                return False
            point, *others = np.indices(counts)
            grid = {v: values[point] for v, values in own.items()}
            grid |= {v: spans[v].start + step for v, step in zip(spans, others, strict=True)}
            owner = ir.ravel([grid[t] for t in self._threads], [1 << 10] * len(self._threads))
            element = np.zeros_like(owner)
            for known, modulus in axes:
                try:
                    index = sum(evaluate(part, grid) * scale for part, scale in known[side])
                except NotConstant:
                    return False
                element = element * 1_000_003 + (index % modulus if modulus else index)
            found.append((element.ravel(), owner.ravel()))
        elements, owners = map(np.concatenate, zip(*found, strict=True))
        distinct, number = np.unique(elements, return_inverse=True)
        some_owner = np.empty_like(distinct)
        some_owner[number] = owners
        shared = elements[some_owner[number] != owners]
        return not (np.isin(shared, found[0][0]) & np.isin(shared, found[1][0])).any()

    def _dealt(self, node: Node) -> dict[tirx.Var, np.ndarray]:
        """Lists the threads that run the node, or a loop's iterations with each one's thread."""
        group = node.place.group
        threads = np.array(sorted(group.members))
        if not isinstance(node, Map) or node.layout is None:
            return {self._kernel.thread: threads}
        threads, registers = map(np.ravel, np.meshgrid(threads, range(node.layout.registers)))
        at = node.layout.coordinates(group.rank(threads), registers)
        return {self._kernel.thread: threads, **dict(zip(node.variables, at, strict=True))}

    def _known(
        self, indices: Sequence[tirx.PrimExpr], dealt: Sequence[Mapping[tirx.Var, np.ndarray]]
    ) -> tuple[Sequence[Terms], int]:
        """Splits two indices into the terms that can be enumerated, and a divisor of the others."""
        sides = [list(ir.summands(ir.substitute(index, self._values))) for index in indices]
        known: tuple[Terms, Terms] = ([], [])
        modulus = 0
        for own, other, kept, listed in zip(sides, sides[::-1], known, dealt, strict=True):
            for part, scale in own:
                effects = Effects.of(part)
                pure = not effects.accesses and not effects.calls and part.dtype.lanes == 1
                steady = pure and effects.variables and effects.variables <= self._steady
                if steady and _count(part, scale, own) == _count(part, scale, other):
                    continue
                spans = (self._span(v) for v in effects.variables if v not in listed)
                if pure and all(len(span) <= _MOST_VALUES for span in spans):
                    kept.append((part, scale))
                else:
                    modulus = gcd(modulus, scale * (ir.multiple_of(part) if pure else 1))
        return known, modulus

    def _span(self, variable: tirx.Var) -> range:
        low, high = self._facts.bounds(variable)
        return range(max(low, -1 << 40), min(high, 1 << 40) + 1)


def _count(part: tirx.PrimExpr, scale: int, terms: Terms) -> int:
    return sum(ir.same(part, other) and scale == factor for other, factor in terms)
