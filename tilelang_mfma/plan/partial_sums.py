"""Split-K among a workgroup's waves: where it is allowed, and where partial sums are added up.

The waves along K are C's replicas. While nothing but their GEMMs touches C, its value is the sum of
the replicas. So all but the first start from zero, and afterwards each gets the total.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TypeGuard

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, Distribution
from tilelang_mfma.plan import lds
from tilelang_mfma.plan.budget import Budget, Concession
from tilelang_mfma.program.effects import BREAKS, RETURN
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Exchange,
    Gemm,
    Loop,
    Map,
    Node,
    Reduce,
    effects_of,
    walk,
)

_USUAL_TRIP_COUNT = 8
"""Of a loop of unknown length. Unproven: `gfx942/ops/mla_decode` is the same at 1."""


def runs_per_sum(program: Program, budget: Budget, nodes: Sequence[Node]) -> Mapping[Gemm, int]:
    """Finds the GEMMs that may have waves along K, and how often each would run for one sum.

    A sum beside the GEMM needs free LDS. After a loop, it can have the bytes of the loop's tiles.
    """
    kernel, uniformity, found = program.kernel, program.uniformity, {}
    sharing = Concession.SHARED_BYTES in budget.concessions
    room = budget.lds_bytes - lds.total(lds.pack(kernel, nodes, sharing))

    def visit(body: Sequence[Node], loops: tuple[Loop, ...]) -> None:
        for node in body:
            if isinstance(node, Block) and not uniformity.diverges(node):
                for inner in node.bodies:
                    visit(inner, (*loops, node) if isinstance(node, Loop) else loops)
            elif isinstance(node, Gemm) and not uniformity.varies(node.effects):
                around = [loop for loop in loops if _are_alike(_users(loop, node), node)]
                c = node.call.c.buffer
                size = len(node.place.group.waves) * prod(ir.shape_of(c)) * ir.element_size(c)
                if around or size <= room:
                    found[node] = prod(_trip_count(program, loop) for loop in around)

    is_allowed = Concession.NO_WAVES_ALONG_K not in budget.concessions
    if is_allowed and not kernel.rows and RETURN not in effects_of(nodes).calls:
        visit(nodes, ())
    return found


def _trip_count(program: Program, loop: Loop) -> int:
    if not isinstance(loop.header, tirx.For):
        return _USUAL_TRIP_COUNT
    fewest, most = program.kernel.facts.bounds(loop.header.extent)
    return max(1, fewest, min(most, _USUAL_TRIP_COUNT))


def _users(node: Node, gemm: Gemm) -> list[Node]:
    """Lists what touches the GEMM's C, within the node."""
    return [each for each in walk([node]) if gemm.call.c.buffer.data in each.effects.touches]


def _adds_to(node: Node, gemm: Gemm) -> TypeGuard[Gemm]:
    """Whether it is a GEMM of the same threads, with the same C."""
    same_c = isinstance(node, Gemm) and node.call.c.buffer.same_as(gemm.call.c.buffer)
    return same_c and node.place.group == gemm.place.group


def _are_alike(users: Sequence[Node], gemm: Gemm) -> bool:
    """Whether they can all be expected to get its tiling."""
    return all(_adds_to(user, gemm) and user.call.shape() == gemm.call.shape() for user in users)


def with_sums(nodes: Sequence[Node], apart: Collection[tirx.Buffer] = ()) -> tuple[Node, ...]:
    """Adds the zeroing and the summing around tiled GEMMs. Those of `apart` have them already."""
    result: list[Node] = []
    ends: dict[tirx.Buffer, tuple[Node, Gemm]] = {}
    for at, node in enumerate(nodes):
        for gemm in filter(_is_split, walk([node]) if isinstance(node, Gemm | Loop) else ()):
            c = gemm.call.c.buffer
            if c not in apart and c not in ends and (span := list(_span(nodes[at:], gemm))):
                ends[c] = span[-1], gemm
                result += [_zeroed(gemm, node)] * (node is not gemm or c.data in gemm.effects.reads)
        if isinstance(node, Block):
            bodies = tuple(with_sums(body, {*apart, *ends}) for body in node.bodies)
            result.append(replace(node, bodies=bodies))
        else:
            result.append(node)
        result += [_summed(ends.pop(c)[1], node) for c in [*ends] if ends[c][0] is node]
    return tuple(result)


def _is_split(node: Node) -> TypeGuard[Gemm]:
    return isinstance(node, Gemm) and node.tiling is not None and node.tiling.waves_along_k > 1


def _span(nodes: Sequence[Node], gemm: Gemm) -> Iterator[Node]:
    """Yields the leading nodes that use the GEMM's C, as long as it can stay in partial sums."""
    for node in nodes:
        users = _users(node, gemm)
        if _leaves(node) or not all(_adds_to(u, gemm) and _is_split(u) for u in users):
            return
        if users:
            yield node


def _leaves(node: Node) -> bool:
    """Whether it may break out of the loop around it."""
    if isinstance(node, Block):
        return not isinstance(node, Loop) and any(_leaves(n) for body in node.bodies for n in body)
    return not node.effects.calls.isdisjoint(BREAKS)


def _by_part(gemm: Gemm) -> Distribution:
    """Gives C a leading axis that numbers its replicas."""
    assert gemm.tiling is not None
    c = gemm.tiling.c
    return Distribution((c.replicas, *c.shape), (Axis.of(*c.replica_digits), *c.axes), c.threads)


def _zeroed(gemm: Gemm, beside: Node) -> Map:
    c, layout, (part, *at) = gemm.call.c.buffer, _by_part(gemm), ir.variables(3)
    body = ir.store(c, at, tirx.Select(part == 0, ir.load(c, at), ir.zero(c.dtype)))
    place = replace(beside.place, group=gemm.place.group)
    return Map(place, (part, *at), layout.shape, body, layout=layout)


def _summed(gemm: Gemm, beside: Node) -> Reduce:
    c, layout, (part, *at) = gemm.call.c.buffer, _by_part(gemm), ir.variables(3)
    return Reduce(
        replace(beside.place, group=gemm.place.group),
        (part, *at),
        layout.shape,
        ir.store(c, at, ir.load(c, at)),
        kind="sum",
        dim=0,
        clear=True,
        exchange=Exchange.gathering(layout.axes[0], layout.without([0]), str(c.dtype)),
        layout=layout,
    )
