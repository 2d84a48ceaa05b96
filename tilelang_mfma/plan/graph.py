"""The solver's view of a kernel: which loops touch which fragments, and with what subscripts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import gcd

from tvm import tirx

from tilelang_mfma.arch import MAX_VGPRS
from tilelang_mfma.device import ir
from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.layout.distribution import Distribution, Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import DIGITS, from_fragment
from tilelang_mfma.plan.budget import Budget
from tilelang_mfma.plan.layouts import Fragment, GemmUse, Sweep, Use
from tilelang_mfma.plan.subscripts import Subscript, Subscripts, Term
from tilelang_mfma.program.effects import Effects, carried
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Gemm, Map, Node, Reduce, effects_of, walk
from tilelang_mfma.tileop.gemm_mfma import GemmPlan
from tilelang_mfma.tileop.tilings import candidates, request_for

_LONGEST = 1024
"""Bounds the layout of an extent that is not known while compiling."""


class Graph:
    def __init__(
        self,
        program: Program,
        budget: Budget,
        nodes: Sequence[Node],
        k_major: set[tirx.Var],
        runs_per_sum: Mapping[Gemm, int],
    ) -> None:
        """`k_major` holds the LDS tiles that will be stored with K along their rows regardless."""
        self._program, self._maps = program, [n for n in walk(nodes) if isinstance(n, Map)]
        self._budget, self._runs_per_sum = budget, runs_per_sum
        self.fragments = {
            b: Fragment(b, ir.shape_of(b), ir.element_size(b), program.given.get(b))
            for b in (*program.given, *effects_of(nodes).fragments)
        }
        self.sweeps = {node: self._sweep(node) for node in self._maps}
        self._users: dict[tirx.Buffer, list[Map]] = {buffer: [] for buffer in self.fragments}
        for node in self._maps:
            for buffer in node.effects.fragments:
                self._users[buffer].append(node)
        narrowest = self._narrowest_descendants()
        self.gemms = {
            node: self._gemm(node, k_major, narrowest[node.call.c.buffer])
            for node in walk(nodes)
            if isinstance(node, Gemm)
        }

    def _sweep(self, node: Map) -> Sweep:
        forms: dict[tuple[Fragment, Subscripts], bool] = {}
        for access in (a for a in node.effects.accesses if a.in_fragment):
            key = self.fragments[access.buffer], subscripts_of(self._program, node, access.indices)
            forms[key] = forms.get(key, False) or access.writes
        uses = tuple(Use(*key, writes) for key, writes in forms.items())
        shape = tuple(self._length(extent, n, uses) for n, extent in enumerate(node.extents))
        given = {node.variables.index(variable): axis for variable, axis in node.given.items()}
        return Sweep(shape, uses, node.place.group.size, node.place.weight, given, _run(node))

    def _length(self, extent: Index, variable: int, uses: Sequence[Use]) -> int:
        """Bounds an extent. One that only the run knows ends with the fragments that it indexes."""
        if isinstance(extent, int):
            return max(extent, 1)
        ends = [
            ceil_div(size, term.scale) * term.divisor
            for use in uses
            for subscript, size in zip(use.subscripts or (), use.fragment.shape, strict=False)
            for term in subscript.terms
            if term.variable == variable and not term.modulus
        ]
        most = self._program.kernel.facts.bounds(extent)[1]
        return max(1, min(most, max(ends, default=_LONGEST)))

    def _narrowest_descendants(self) -> dict[tirx.Buffer, int]:
        """Finds the smallest element that each fragment's values are stored as, tile for tile."""
        sizes = {buffer: fragment.size for buffer, fragment in self.fragments.items()}
        for node in reversed([n for n in self._maps if len(n.variables) > 1]):
            stores = (access for access in node.effects.accesses if access.writes)
            written = [store.buffer for store in stores if len(store.indices or ()) > 1]
            smallest = min((sizes.get(b) or ir.element_size(b) for b in written), default=8)
            for buffer in node.effects.fragments:
                sizes[buffer] = min(sizes[buffer], smallest)
        return sizes

    def _unpacked(self, operand: tirx.Buffer) -> int:
        """Counts the elements of `operand[.., k] = f(words[.., k // n])` in 128 bits of words."""
        most = 1
        for node in (n for n in self._users.get(operand, ()) if operand.data in n.effects.writes):
            for access in (a for a in node.effects.accesses if a.indices and not a.writes):
                size, last = ir.element_size(access.buffer), (access.indices or ())[-1:]
                for subscript in subscripts_of(self._program, node, last) or ():
                    along_k = (t for t in subscript.terms if t.variable == len(node.variables) - 1)
                    fields = (t.divisor for t in along_k if 1 < t.divisor <= 8 * size)
                    most = max(most, max(fields, default=0) * WIDEST // size)
        return most

    def _gemm(self, node: Gemm, k_major: set[tirx.Var], result_size: int) -> GemmUse:
        call = node.call
        a, b = (call.k_last(side) or call.operands[side].buffer.data in k_major for side in (0, 1))
        # Reductions that read the result as often as it is made.
        users = (n for n in self._users[call.c.buffer] if n.place.depth >= node.place.depth)
        dims = [user.dim for user in users if isinstance(user, Reduce)]
        k_last = (call.operands[side].buffer for side in (0, 1) if call.k_last(side))
        with blaming(node.place.source, node.effects.buffers):
            request = replace(
                request_for(call, self._program.kernel.arch, len(node.place.group.waves)),
                k_major=(a, b),
                result_size=result_size,
                unpacked=max(map(self._unpacked, k_last), default=1),
                reductions=(dims.count(0), dims.count(1)),
                runs_per_sum=self._runs_per_sum.get(node, 0),
                vgprs=min(self._budget.registers, MAX_VGPRS),
            )
            candidates(request)
        operands = tuple(self.fragments.get(region.buffer) for region in call.operands)
        c, infer = self.fragments[call.c.buffer], partial(self._inferred, node)
        return GemmUse(request, operands, c, infer, node.place.weight)

    def _inferred(self, node: Gemm, tiling: Tiling) -> dict[Fragment, Distribution]:
        """Asks the GEMM's class for the layouts of its fragments."""
        target, group, found = self._program.kernel.target, node.place.group, {}
        gemm = GemmPlan(node.call, tiling, group).implementation(target)
        for buffer, fragment in gemm.infer_layout(target, group.size).items():
            if (layout := from_fragment(fragment, group.size)) is None:
                raise ValueError(f"the layout inferred for {buffer.name} is not made of {DIGITS}")
            found[self.fragments[buffer]] = layout
        return found


def _run(node: Map) -> int:
    """Counts the neighbours along the last axis that make a widest access of the loop's memory."""
    if not node.variables or not isinstance(node.extents[-1], int) or node.effects.calls:
        return 1
    rows = (a for a in node.effects.accesses if a.in_memory and a.indices)
    last = [a for a in rows if ir.mentions((a.indices or ())[-1], node.variables[-1:])]
    size = max((ir.element_size(access.buffer) for access in last), default=WIDEST)
    return (
        1
        if carried(node.body) & node.effects.writes
        else gcd(WIDEST // size or 1, node.extents[-1])
    )


def subscripts_of(
    program: Program, node: Map, indices: Sequence[tirx.PrimExpr] | None
) -> Subscripts:
    found = tuple(s for index in indices or () if (s := _subscript(program, node, index)))
    return found if indices is not None and len(found) == len(indices) else None


def _subscript(program: Program, node: Map, index: tirx.PrimExpr) -> Subscript | None:
    """Parses an index. None if it has another form, or its register differs between threads."""
    numbers, facts = {v: n for n, v in enumerate(node.variables)}, program.kernel.facts
    if index in numbers:
        return Subscript((Term(1, numbers[index]),))
    terms, offsets = {}, []
    named = [*node.variables, *(bind.var for bind in ir.nodes(node.body, tirx.Bind))]
    for part, scale in ir.summands(index):
        effects = Effects.of(part)
        if (term := _term(part, scale, numbers)) is not None:
            terms[term] = facts.bounds(part)[1] * scale
        elif effects.variables & {*named} or program.uniformity.varies(effects):
            return None
        else:
            offsets.append(part * scale)
    ordered = sorted(terms)
    gap = ordered[0].scale if ordered else 1
    alignment, slack = 0, 0
    for offset in offsets:
        low, high = facts.bounds(offset)
        if low == high:
            alignment, slack = gcd(alignment, low // gap * gap), slack + low % gap
        elif low >= 0 and high < gap:
            slack += high
        else:
            alignment = gcd(alignment, ir.multiple_of(offset))
    apart = all(
        terms[a] + a.scale <= b.scale and b.scale % a.scale == 0 for a, b in pairwise(ordered)
    )
    return Subscript(tuple(ordered), alignment) if apart and slack < gap else None


def _term(part: tirx.PrimExpr, scale: int, numbers: dict[tirx.Var, int]) -> Term | None:
    if part in numbers:
        return Term(scale, numbers[part]) if scale > 0 else None
    if not isinstance(part, tirx.FloorDiv | tirx.FloorMod) or not isinstance(part.b, tirx.IntImm):
        return None
    inner, n = _term(part.a, scale, numbers), part.b.value
    if inner is None or n <= 0 or inner.modulus % n:
        return None
    if isinstance(part, tirx.FloorMod):
        return replace(inner, modulus=n)
    if inner.modulus == n:
        return None
    return replace(inner, divisor=inner.divisor * n, modulus=inner.modulus // n)
