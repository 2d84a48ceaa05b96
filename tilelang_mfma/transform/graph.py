"""The planner's view of a kernel: which loops touch which fragments, and with what subscripts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, prod

from tvm import arith, tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.distribution import Axis, Distribution
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import kernel as planner
from tilelang_mfma.plan.kernel import Fragment, Loop, Subscript, Use
from tilelang_mfma.tileop.call import is_fragment, plain
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.normalize import given_layout, is_ours
from tilelang_mfma.transform.tree import Elementwise, Gemm, Node, Reduction, Scope, walk

_MOST_REPLICATED = 256
"""Elements in a fragment that plain statements index, up to which every thread holds them all."""


def is_plain_statement(node: Node) -> bool:
    tile_level = isinstance(node, Elementwise | Scope | Gemm) or isinstance(node.stmt, tirx.For)
    return not tile_level and not ir.op_name(node.stmt).startswith("tl.tileop.")


class Graph:
    def __init__(self, kernel: Kernel, nodes: Sequence[Node], k_major: set[tirx.Buffer]) -> None:
        """`k_major` holds the LDS tiles that will be stored with K along their rows regardless."""
        self._kernel, self._nodes = kernel, list(walk(nodes))
        self.fragments: dict[tirx.Buffer, Fragment] = {}
        everywhere = set(self._indexed_by_all())
        for buffer in filter(is_fragment, (*kernel.buffers, *kernel.added)):
            if is_ours(kernel, buffer):
                shape, given = tuple(map(int, buffer.shape)), None
                if buffer.data in kernel.layouts:
                    given = given_layout(kernel.layouts[buffer.data])
                elif buffer in everywhere:
                    given = Distribution(shape, (Axis(),) * len(shape), kernel.threads)
                self.fragments[buffer] = Fragment(buffer, shape, element_size(buffer), given)
        loops = ((n, self._loop(n)) for n in self._nodes if isinstance(n, Elementwise))
        self.loops: dict[Node, Loop] = {node: loop for node, loop in loops if loop is not None}
        self._reducers: dict[tirx.Buffer, list[Reduction]] = {}
        for reduction in (n for n in self._nodes if isinstance(n, Reduction)):
            for buffer in reduction.effects.buffers:
                self._reducers.setdefault(buffer, []).append(reduction)
        self._writers: dict[tirx.Buffer, list[Elementwise]] = {}
        for writer in (n for n in self.loops if isinstance(n, Elementwise)):
            for access in (a for a in writer.effects.accesses if a.writes):
                self._writers.setdefault(access.buffer, []).append(writer)
        narrowest = self._narrowest_descendants()
        self.gemms = {
            node: self._gemm(node, k_major, narrowest)
            for node in self._nodes
            if isinstance(node, Gemm)
        }

    def _indexed_by_all(self) -> Iterator[tirx.Buffer]:
        for node in self._nodes:
            if isinstance(node, Scope) or isinstance(node.stmt, tirx.Bind):
                yield from node.effects.buffers
            elif isinstance(node, Gemm):
                starts = [start for region in node.call.operands for start in region.origin]
                yield from ir.Effects.of(*starts, node.call.clear).buffers
            elif is_plain_statement(node):
                shapes = ((b, ir.static_shape(b) or ()) for b in node.effects.buffers)
                yield from (buffer for buffer, shape in shapes if prod(shape) <= _MOST_REPLICATED)

    def _loop(self, node: Elementwise) -> Loop | None:
        accesses = [access for access in node.effects.accesses if is_fragment(access.buffer)]
        if not accesses or any(access.buffer not in self.fragments for access in accesses):
            return None
        forms: dict[tuple[Fragment, tuple[Subscript, ...] | None], bool] = {}
        for access in accesses:
            subscripts = _subscripts(access.indices, node.variables)
            key = (self.fragments[access.buffer], subscripts)
            forms[key] = forms.get(key, False) or access.writes
        uses = tuple(
            Use(fragment, subscripts, writes) for (fragment, subscripts), writes in forms.items()
        )
        shape = []
        for index, extent in enumerate(node.extents):
            bounds = [
                size * subscript.divisor
                for use in uses
                for subscript, size in zip(use.subscripts or (), use.fragment.shape, strict=False)
                if subscript.variable == index
            ]
            if not isinstance(extent, int) and not bounds:
                return None
            shape.append(extent if isinstance(extent, int) else max(bounds))
        team = node.place.team
        return Loop(
            tuple(shape), uses, team.threads or team.block // WAVE * WAVE, node.place.weight
        )

    def _narrowest_descendants(self) -> dict[tirx.Buffer, int]:
        """For each fragment, the smallest element that its values are stored as, tile for tile."""
        sizes = {buffer: element_size(buffer) for buffer in self.fragments}
        for node in reversed([n for n in self.loops if len(self.loops[n].shape) > 1]):
            written = [a.buffer for a in node.effects.accesses if a.writes and len(a.indices) > 1]
            smallest = min((sizes.get(b) or element_size(b) for b in written), default=8)
            for buffer in filter(is_fragment, node.effects.buffers):
                sizes[buffer] = min(sizes[buffer], smallest)
        return sizes

    def _unpacked(self, operand: tirx.Buffer, k_last: bool) -> int:
        """The elements of `operand[.., k] = f(words[.., k // n])` that 128 bits of words give."""
        most = 1
        for node in self._writers.get(operand, ()) if k_last else ():
            for access in (a for a in node.effects.accesses if a.indices and not a.writes):
                last, size = (
                    _subscript(access.indices[-1], node.variables),
                    element_size(access.buffer),
                )
                if (
                    last
                    and last.variable == len(node.variables) - 1
                    and 1 < last.divisor <= 8 * size
                ):
                    most = max(most, last.divisor * WIDEST // size)
        return most

    def _reductions(self, node: Gemm, dim: int) -> int:
        """How many reductions along this axis read the GEMM's result as often as it is made."""
        return sum(
            other.dim == dim and other.place.depth >= node.place.depth
            for other in self._reducers.get(node.call.c.buffer, ())
        )

    def _gemm(
        self, node: Gemm, k_major: set[tirx.Buffer], narrowest: dict[tirx.Buffer, int]
    ) -> planner.Gemm:
        call = node.call
        request = call.request(self._kernel.arch, node.place.team.wave_count())
        a, b = (call.k_last(side) or call.operands[side].buffer in k_major for side in (0, 1))
        rows, columns = (self._reductions(node, dim) for dim in (0, 1))
        request = replace(
            request,
            k_major=(a, b),
            result_size=narrowest[call.c.buffer],
            unpacked=max(self._unpacked(call.operands[s].buffer, call.k_last(s)) for s in (0, 1)),
            reductions=(rows, columns),
        )
        operands = tuple(self.fragments.get(region.buffer) for region in call.operands)
        return planner.Gemm(request, operands, self.fragments[call.c.buffer], node.place.weight)


def _subscripts(
    indices: Sequence[tirx.PrimExpr], variables: Sequence[tirx.Var]
) -> tuple[Subscript, ...] | None:
    found = [_subscript(index, variables) for index in indices]
    used = [s.variable for s in found if s is not None and s.variable is not None]
    if None in found or len(set(used)) < len(used):
        return None
    return tuple(s for s in found if s is not None)


def _subscript(index: tirx.PrimExpr, variables: Sequence[tirx.Var]) -> Subscript | None:
    inside = set(ir.nodes(index, tirx.Var))
    used = [number for number, variable in enumerate(variables) if variable in inside]
    if len(used) != 1:
        return None if used else Subscript(None)
    variable = variables[used[0]]
    if variable.same_as(index):
        return Subscript(used[0])
    divisions = (d.b for d in ir.nodes(index, tirx.FloorDiv) if isinstance(d.b, tirx.IntImm))
    for divisor in (1, *map(int, divisions)):
        offset = as_expr(plain(index - variable // divisor))
        if not ir.mentions(offset, [variable]):
            known = arith.Analyzer().modular_set(offset)
            return Subscript(used[0], divisor, gcd(int(known.coeff), int(known.base)))
    return None
