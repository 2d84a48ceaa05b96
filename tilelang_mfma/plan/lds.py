"""Allocates LDS. Tiles that are never needed at once may share their bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod

from tvm import DataType, tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.exchange import Rounds, rounds, shuffle
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.plan.budget import Budget
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import (
    Block,
    Branch,
    Convert,
    Exchange,
    Loop,
    Map,
    Node,
    Reduce,
    effects_of,
    expand,
    scratch_of,
    walk,
)

_USUAL_SCRATCH = 16 << 10
"""Bytes by which a conversion may grow the kernel's LDS. More could cost it a workgroup. At 0,
`gfx950/mla-decode` is estimated 36% slower."""


@dataclass(frozen=True)
class Space:
    """Bytes of LDS, taken for these positions in the order of `walk`."""

    bytes: range
    life: range

    def meets(self, other: Space) -> bool:
        """Whether they have a byte in common, at whatever times."""
        return self.bytes.start < other.bytes.stop and other.bytes.start < self.bytes.stop


def pack(kernel: Kernel, nodes: Sequence[Node], sharing: bool) -> dict[tirx.Var, Space]:
    """Places tiles as low as they fit, largest first. With `sharing`, a loop's may overlap."""
    sizes: dict[tirx.Var, int] = defaultdict(int)
    lives = _lives(kernel, nodes, sharing)
    lives = {data: life for data, life in lives.items() if data not in kernel.dynamic_tiles}
    for tile in (*kernel.root.alloc_buffers, *effects_of(nodes).buffers):
        if tile.data in lives:
            layout = kernel.layouts.get(tile.data)
            size = prod(ir.shape_of(tile)) * ir.element_size(tile)
            if layout is not None:
                ends = layout.get_output_shape(), layout.get_input_shape()
                size = ceil_div(size * prod(map(int, ends[0])), prod(map(int, ends[1])))
            size = ceil_div(size, WIDEST) * WIDEST * kernel.copies_of(tile.data)
            sizes[tile.data] = max(sizes[tile.data], size)
    spaces: dict[tirx.Var, Space] = {}
    for data in sorted(lives, key=lambda data: -sizes[data]):
        spaces[data] = _lowest(spaces, lives[data], sizes[data])
    return spaces


def _lowest(spaces: Mapping[tirx.Var, Space], life: range, size: int) -> Space:
    return Space(next(g[:size] for g in _gaps(spaces, life, 1 << 62) if len(g) >= size), life)


def total(spaces: Mapping[tirx.Var, Space]) -> int:
    return max((space.bytes.stop for space in spaces.values()), default=0)


def _gaps(spaces: Mapping[tirx.Var, Space], life: range, end: int) -> Iterator[range]:
    busy = (s for s in spaces.values() if s.life.start < life.stop and life.start < s.life.stop)
    start = 0
    for taken in sorted((space.bytes for space in busy), key=lambda taken: taken.start):
        yield range(start, taken.start)
        start = max(start, taken.stop)
    yield range(start, end)


def _share(kernel: Kernel, size: int) -> int:
    """Gives the part of so many bytes that each row of threads gets."""
    return size // kernel.row_count // WIDEST * WIDEST if kernel.rows else size


def spare(
    kernel: Kernel, budget: Budget, spaces: Mapping[tirx.Var, Space], life: range, registers: int
) -> int:
    """Counts the bytes that each row of threads can have at these positions, at equal occupancy."""
    used = total(spaces)
    end = used if kernel.dynamic_tiles else budget.lds_at_same_occupancy(used, registers)
    return _share(kernel, max(map(len, _gaps(spaces, life, end))))


@dataclass(frozen=True)
class _Use:
    position: int
    node: Node
    path: tuple[tuple[Block, int], ...]
    """The blocks around it, each with the number of the body that it is in."""


def _lives(kernel: Kernel, nodes: Sequence[Node], sharing: bool) -> dict[tirx.Var, range]:
    """Finds live ranges: from first use to last, and throughout any block without that order."""
    positions, spans = count(), dict[Block, range]()
    uses: dict[tirx.Var, list[_Use]] = defaultdict(list)

    def visit(body: Sequence[Node], path: tuple[tuple[Block, int], ...]) -> None:
        for node in body:
            use = _Use(next(positions), node, path)
            for data in dict.fromkeys(a.storage for a in node.effects.accesses if a.in_lds):
                uses[data].append(use)
            if isinstance(node, Block):
                for side, inner in enumerate(node.bodies):
                    visit(inner, (*path, (node, side)))
                spans[node] = range(use.position, use.position + len([*walk([node])]))

    visit(nodes, ())
    if kernel.settings.get("tl.disable_shared_memory_reuse"):
        return dict.fromkeys(uses, range(next(positions)))
    users = {buffer.data for buffer in kernel.root.alloc_buffers}
    lives = {}
    for data, found in uses.items():
        anew = (sharing or data not in users) and _is_set_first(data, found)
        taken = [range(use.position, use.position + 1) for use in found]
        for use in found:
            for depth, (block, _) in enumerate(use.path):
                carried = isinstance(block, Loop) and not (anew and depth < len(found[0].path))
                ahead = isinstance(block, Pipeline) and block.touches_early(use.node, data)
                if carried or ahead or (isinstance(block, Branch) and block.sides_meet):
                    taken.append(spans[block])
        lives[data] = range(min(span.start for span in taken), max(span.stop for span in taken))
    return lives


def _is_set_first(data: tirx.Var, uses: Sequence[_Use]) -> bool:
    """Whether every way to any use leads through a first one that sets all of the tile."""
    first, buffers = uses[0], effects_of(use.node for use in uses).buffers
    views = [buffer for buffer in buffers if buffer.data.same_as(data)]
    dominates = all(use.path[: len(first.path)] == first.path for use in uses)
    sets_all = len(views) == 1 and isinstance(first.node, Map) and first.node.overwrites(*views)
    return dominates and sets_all


def route_exchanges(
    kernel: Kernel, budget: Budget, nodes: Sequence[Node], spaces: dict[tirx.Var, Space]
) -> tuple[Node, ...]:
    """Routes each between lanes if possible, and else through a gap, which it adds to `spaces`."""
    positions, used = count(), total(spaces)

    def routed(node: Node) -> list[Node]:
        at = next(positions)
        if not isinstance(node, Convert | Reduce) or (exchange := node.exchange) is None:
            return [node]
        source, target, life = exchange.source, exchange.target, range(at, at + 1)
        if isinstance(exchange.route, Rounds):
            return [through(node, exchange, exchange.route, life)]
        if source != target and (route := shuffle(source, target)):
            return [replace(node, exchange=replace(exchange, route=route))]
        gap = max(_gaps(spaces, life, budget.lds_bytes), key=len)
        # Without a gap it goes beyond the budget, and the plan makes a concession.
        room = _share(kernel, min(len(gap), max(used - gap.start, _USUAL_SCRATCH))) or WIDEST
        size = DataType(exchange.dtype).itemsize
        return [through(node, exchange, rounds(source, target, size, room, kernel.arch), life)]

    def through(node: Convert | Reduce, exchange: Exchange, route: Rounds, life: range) -> Node:
        shape = route.layout.shape
        scratch = tirx.decl_buffer(shape, exchange.dtype, "exchange", scope="shared.dyn")
        size = prod(shape) * route.layout.size
        size = ceil_div(size, WIDEST) * WIDEST * kernel.row_count if kernel.rows else size
        spaces[scratch.data] = _lowest(spaces, life, size)
        return replace(node, exchange=replace(exchange, route=route, scratch=scratch))

    return expand(nodes, routed)


def spread(
    kernel: Kernel, budget: Budget, nodes: Sequence[Node], spaces: Mapping[tirx.Var, Space]
) -> dict[tirx.Var, Space]:
    """Gives spare bytes to a pipeline's exchanges, so that none waits for another's reads."""
    spaces = dict(spaces)
    for at, loop in ((at, n) for at, n in enumerate(walk(nodes)) if isinstance(n, Pipeline)):
        life = range(at, at + len([*walk([loop])]))
        for data in (s.data for s in map(scratch_of, loop.bodies[0]) if s is not None):
            others = {key: space for key, space in spaces.items() if not key.same_as(data)}
            if (size := len(spaces[data].bytes)) <= spare(
                kernel, budget, others, life, registers=0
            ):
                spaces[data] = _lowest(others, life, size)
    return spaces
