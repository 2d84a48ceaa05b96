"""`Plan`, and the way to it from a `Program`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan import budget, lds
from tilelang_mfma.plan.coalescing import coalesced
from tilelang_mfma.plan.conversions import Conversion, Converter
from tilelang_mfma.plan.graph import Graph
from tilelang_mfma.plan.hoisting import with_held_operands
from tilelang_mfma.plan.layouts import plan_layouts
from tilelang_mfma.plan.partial_sums import runs_per_sum, with_sums
from tilelang_mfma.plan.prefetch import Pipeline, Prefetcher, Verdict
from tilelang_mfma.plan.tiles import Tile, plan_tiles, to_transpose, with_copies
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import source_of
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Gemm, Loop, Map, Node, effects_of, walk


@dataclass(frozen=True)
class Plan:
    """Two plans are equal if they decide the same. `record` has one as JSON."""

    decisions: tuple[object, ...]
    program: Program = field(compare=False)
    nodes: tuple[Node, ...] = field(compare=False)
    """The program's, with their layouts, and with pipelines and conversions."""
    fragments: Mapping[tirx.Buffer, Distribution] = field(compare=False)
    tiles: Mapping[tirx.Var, Tile] = field(compare=False)
    spaces: Mapping[tirx.Var, lds.Space] = field(compare=False)
    verdicts: Mapping[tirx.Var, Sequence[Verdict]] = field(compare=False)
    conversions: Sequence[Conversion] = field(compare=False)

    @property
    def lds_bytes(self) -> int:
        return lds.total(self.spaces)

    @cached_property
    def has_prologue(self) -> bool:
        """Whether a matrix is moved ahead of a loop of GEMMs that is too long to be unrolled."""
        later = dropwhile(lambda n: not (isinstance(n, Map) and n.moves_once), walk(self.nodes))
        loops = (node for node in later if isinstance(node, Loop))
        rolled = [loop for loop in loops if not (isinstance(loop, Pipeline) and loop.is_short)]
        return any(isinstance(node, Gemm) for node in walk(rolled))

    def needs_lds_after(self, loop: Pipeline) -> bool:
        """Not counting the loop's remainder, which waits for it."""
        nodes = list(walk(self.nodes))
        own = (i for i, n in enumerate(nodes) if isinstance(n, Block) and n.header is loop.header)
        later = [n for n in nodes[max(own) + len([*walk([loop])]) :] if not n.place.repeat]
        in_lds = any(access.in_lds for node in later for access in node.effects.accesses)
        return in_lds or loop.place.depth > 0 or any(getattr(n, "exchange", None) for n in later)

    def registers(self, buffer: tirx.Buffer) -> int:
        return budget.registers([self.fragments[buffer].registers], ir.element_size(buffer))


def make_plan(program: Program) -> Plan:
    """The quickest plan that fits LDS."""
    _check_registers(program.nodes, {})
    program = with_held_operands(program)
    tiles = filter(ir.is_shared, effects_of(program.nodes).buffers)
    with blaming(source_of(program.kernel.launch), tiles):
        # Tiles of a run-time size may need all the LDS that is left.
        for frugal in (True,) if program.kernel.dynamic_tiles else (False, True):
            with suppress(lds.Overfull):
                return _plan(program, frugal)
        return _plan(program, frugal=True, nests=True)


def _plan(program: Program, frugal: bool, nests: bool = False) -> Plan:
    """A `frugal` plan has no rings and no waves along K, and keeps nothing in LDS for long."""
    kernel = program.kernel
    lds.check(kernel, used := lds.total(lds.pack(kernel, program.nodes, frugal)))
    room = kernel.arch.lds_bytes - used
    prefetcher = Prefetcher(program, 0 if frugal else room)
    nodes = with_copies(program, prefetcher.block(program.nodes))

    transposed = to_transpose(program, nodes)
    graph = Graph(program, nodes, transposed, {} if frugal else runs_per_sum(program, nodes))
    gemms, sweeps = list(graph.gemms.values()), list(graph.sweeps.values())
    layouts = plan_layouts(gemms, sweeps, graph.fragments.values())
    converter = Converter(program, graph, layouts, room if frugal else None, nests)
    nodes = with_sums(converter.block(nodes))
    _check_registers(nodes, converter.fragments)
    nodes = coalesced(program, nodes, converter.fragments, lds.pack(kernel, nodes, frugal))

    tiles = plan_tiles(program, nodes, transposed)
    spaces = lds.pack(kernel, nodes, frugal)
    lds.check(kernel, lds.total(spaces))
    nodes = lds.route_exchanges(kernel, nodes, spaces)
    decisions = (
        *converter.fragments.values(),
        *(t.layout for t in tiles.values()),
        *_decisions(nodes),
    )
    return Plan(
        decisions,
        program,
        nodes,
        converter.fragments,
        tiles,
        lds.spread(kernel, nodes, spaces),
        prefetcher.verdicts,
        converter.conversions,
    )


def _decisions(nodes: Sequence[Node]) -> Iterator[object]:
    for node in walk(nodes):
        if isinstance(node, Gemm):
            yield node.tiling
        elif isinstance(node, Pipeline):
            yield node.slots, node.reorderable
        elif isinstance(node, Map):
            yield node.layout, isinstance(node, Copy) and (node.ahead, node.direct, node.trips)


def _check_registers(nodes: Sequence[Node], layouts: Mapping[tirx.Buffer, Distribution]) -> None:
    """A fragment with no layout yet takes at least an even share."""
    for node in walk(nodes):
        for buffer in node.effects.fragments:
            size = ir.element_size(buffer)
            count = budget.registers(ir.shape_of(buffer), size, node.place.team.size)
            if buffer in layouts:
                count = budget.registers([layouts[buffer].registers], size)
            with blaming(node.place.source, [buffer]):
                budget.check_fragment(buffer.name, count)
