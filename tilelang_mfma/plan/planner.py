"""`Plan`, and the way to it from a `Program`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import dropwhile
from typing import Any

from tvm import tirx
from tvm.ir import structural_hash

from tilelang_mfma.arch import SIMDS_PER_CU, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution, ceil_div
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import lds
from tilelang_mfma.plan.balance import longest_first
from tilelang_mfma.plan.budget import (
    IN_ONE_PROGRAM,
    Budget,
    Concession,
    check_fragment,
    held_by,
    registers,
)
from tilelang_mfma.plan.coalescing import Coalescer
from tilelang_mfma.plan.conversions import Conversion, Converter
from tilelang_mfma.plan.early_loads import EarlyLoads
from tilelang_mfma.plan.fetching import Fetcher
from tilelang_mfma.plan.graph import Graph
from tilelang_mfma.plan.layouts import plan_layouts
from tilelang_mfma.plan.partial_sums import runs_per_sum, with_sums
from tilelang_mfma.plan.pipelines import Pipeline, Verdict
from tilelang_mfma.plan.prefetch import Prefetcher
from tilelang_mfma.plan.pressure import Pressure
from tilelang_mfma.plan.schedules import Describe, LoopSchedule, schedule_loop
from tilelang_mfma.plan.successors import with_successors
from tilelang_mfma.plan.tiles import LdsTile, plan_tiles, to_transpose, with_copies
from tilelang_mfma.program.call import GEMMS
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Gemm, Loop, Map, Node, walk
from tilelang_mfma.program.parse import SCHEDULE

_POLICY_SLOT = 8
"""Among the arguments of TileLang's GEMM operator."""
_USEFUL_WAVES = 3
"""On each SIMD. At 2, the corpus's `fla/attention-gated-window` is estimated 25% slower on
gfx950."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Every decision about one launch. Equal plans give equal code."""

    program: Program
    budget: Budget
    nodes: tuple[Node, ...]
    """The program's, with their layouts, and with pipelines and conversions."""
    fragments: Mapping[tirx.Buffer, Distribution]
    tiles: Mapping[tirx.Var, LdsTile]
    spaces: Mapping[tirx.Var, lds.Space]
    verdicts: Mapping[tirx.Var, Sequence[Verdict]]
    conversions: Sequence[Conversion]
    longest_first: tuple[tirx.Var, bool] | None
    """The grid's axis to renumber the workgroups along, and whether their work rises along it."""
    schedules: Mapping[Loop, LoopSchedule] = field(default_factory=dict)
    """Of each `T.Pipelined` loop, once `with_schedules` has chosen them."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        kernel = self.program.kernel
        context = kernel.arch, str(kernel.settings), kernel.imported, len(kernel.overlapping)
        layouts = *self.fragments.values(), *(tile.layout for tile in self.tiles.values())
        decisions = (
            self.budget.waves_per_simd,
            *layouts,
            *self.spaces.values(),
            *_decisions(self.nodes),
        )
        return hash_without_hints(kernel.launch), *context, *decisions, *self.schedules.values()

    @property
    def lds_bytes(self) -> int:
        return lds.total(self.spaces)

    @cached_property
    def pressure(self) -> Pressure:
        return Pressure(self.nodes, self.budget, self.fragments)

    @property
    def workgroups(self) -> int:
        """Estimates how many a compute unit has room for, if LLVM is held to a near bound."""
        needed = max(map(self.pressure.needed, self.nodes), default=0)
        return max(self.budget.workgroups(self.lds_bytes, min(needed, self.budget.registers)), 1)

    @property
    def preferred_waves(self) -> int:
        """Counts the useful waves on each SIMD that LDS and the grid allow."""
        waves = self.program.kernel.resident(self.workgroups) * (self.budget.threads // WAVE)
        return min(ceil_div(waves, SIMDS_PER_CU), _USEFUL_WAVES)

    @cached_property
    def has_prologue(self) -> bool:
        """Whether a matrix is moved ahead of a loop of GEMMs that is too long to be unrolled."""
        later = dropwhile(
            lambda n: not (isinstance(n, Map) and n.moves_a_matrix and not n.place.depth),
            walk(self.nodes),
        )
        loops = (node for node in later if isinstance(node, Loop))
        rolled = [loop for loop in loops if not (isinstance(loop, Pipeline) and loop.is_short)]
        return any(isinstance(node, Gemm) for node in walk(rolled))

    @cached_property
    def pipeline_depth(self) -> int:
        """Counts the loops around the innermost pipeline of GEMMs."""
        loops = (node for node in walk(self.nodes) if isinstance(node, Pipeline))
        multiplying = (n for n in loops if any(isinstance(inner, Gemm) for inner in walk([n])))
        return max((loop.place.depth for loop in multiplying), default=0)

    def needs_lds_after(self, loop: Pipeline) -> bool:
        """Whether anything uses LDS after the loop, but for its remainder, which waits for it."""
        nodes = list(walk(self.nodes))
        own = (i for i, n in enumerate(nodes) if isinstance(n, Block) and n.header is loop.header)
        later = [n for n in nodes[max(own) + len([*walk([loop])]) :] if not n.place.repeat]
        in_lds = any(access.in_lds for node in later for access in node.effects.accesses)
        return in_lds or loop.place.depth > 0 or any(getattr(n, "exchange", None) for n in later)


def check_registers(plan: Plan) -> None:
    for node in walk(plan.nodes):
        with blaming(node.place.source, node.effects.fragments):
            held = held_by(node.effects.fragments, plan.fragments)
            plan.budget.check_registers(
                plan.budget.needed(held) if isinstance(node, Gemm) else held
            )


def with_schedules(plan: Plan, describe: Describe) -> Plan:
    """Chooses each pipelined loop's schedule, from the steps that `describe` finds in it."""
    kernel, schedules = plan.program.kernel, {}
    for loop in (node for node in walk(plan.nodes) if isinstance(node, Loop)):
        if isinstance(loop, Pipeline) or loop.stages or loop.asked:
            verdicts = plan.verdicts.get(getattr(loop.header, "loop_var", None), ())
            with blaming(loop.place.source):
                found = schedule_loop(loop, kernel, plan.budget, plan.lds_bytes, verdicts, describe)
            schedules[loop] = found
    return replace(plan, schedules=schedules)


def fitted(program: Program, budget: Budget) -> Plan:
    """Makes concessions in order until the plan fits LDS, then takes back those that it can."""
    kernel, forced = program.kernel, budget.concessions
    if lds.total(lds.pack(kernel, program.nodes, sharing=False)) > budget.lds_bytes:
        forced |= {Concession.SHARED_BYTES}
    if kernel.dynamic_tiles:  # They may need all the LDS that is left.
        forced |= {*IN_ONE_PROGRAM} - {Concession.NESTED_CHUNKS, Concession.WRITTEN_ORDER}
    plan: Callable[[frozenset[Concession]], Plan]
    plan, made = cache(lambda made: _plan(program, replace(budget, concessions=made))), forced
    for concession in IN_ONE_PROGRAM:
        if plan(made).lds_bytes > budget.lds_bytes:
            made |= {concession}
    for concession in reversed(IN_ONE_PROGRAM) if plan(made).lds_bytes <= budget.lds_bytes else ():
        if concession not in forced and plan(made - {concession}).lds_bytes <= budget.lds_bytes:
            made -= {concession}
    return plan(made)


def _plan(program: Program, budget: Budget) -> Plan:
    kernel, sharing = program.kernel, Concession.SHARED_BYTES in budget.concessions
    room = budget.lds_bytes - lds.total(lds.pack(kernel, program.nodes, sharing))
    prefetcher = Prefetcher(program, budget, room)
    nodes = with_copies(program, prefetcher.block(program.nodes))

    transposed = to_transpose(program, nodes)
    graph = Graph(program, budget, nodes, transposed, runs_per_sum(program, budget, nodes))
    gemms, sweeps = list(graph.gemms.values()), list(graph.sweeps.values())
    layouts = plan_layouts(gemms, sweeps, graph.fragments.values())
    converter = Converter(program, graph, layouts, budget, room)
    nodes, fragments = with_sums(converter.block(nodes)), converter.fragments
    check_fragments(nodes, fragments)
    nodes = EarlyLoads(program, budget, transposed, fragments, prefetcher.verdicts).block(nodes)
    spaces = lds.pack(kernel, nodes, sharing)
    nodes = Coalescer(program, budget, nodes, fragments, spaces).block(nodes)
    nodes = with_successors(program, budget, nodes, fragments)
    nodes = Fetcher(program, budget, nodes, fragments, lds.total(spaces)).block(nodes)

    tiles, spaces = plan_tiles(program, nodes, transposed), lds.pack(kernel, nodes, sharing)
    nodes = lds.route_exchanges(kernel, budget, nodes, spaces)
    spaces = lds.spread(kernel, budget, nodes, spaces)
    notes = prefetcher.verdicts, converter.conversions
    return Plan(program, budget, nodes, fragments, tiles, spaces, *notes, longest_first(program))


def _decisions(nodes: Sequence[Node]) -> Iterator[object]:
    for node in walk(nodes):
        if isinstance(node, Gemm):
            yield node.tiling
        elif isinstance(node, Pipeline):
            yield (
                node.buffers,
                bool(node.obstacle),
                bool(node.successor),
                hash_without_hints(node.header),
            )
        elif isinstance(node, Map):
            yield node.layout
        if isinstance(node, Copy):
            yield node.ahead, node.direct, node.iterations, *(r.within_rows for r in node.reads)
        elif exchange := getattr(node, "exchange", None):
            yield exchange.route


def hash_without_hints(root: Any) -> int:
    """Hashes TIR without what matters only through the decisions that it leads to."""

    def plain(node: Any) -> Any:
        notes = {k: v for k, v in (node.annotations or {}).items() if k not in ("k_pack", SCHEDULE)}
        if isinstance(node, tirx.For):
            is_pipelined = int(notes.get("num_stages", 0)) > 0
            return ir.with_loop(node, annotations=notes | {"num_stages": is_pipelined})
        if ir.op_name(node) not in GEMMS:
            return None
        arguments = [as_expr(0) if i == _POLICY_SLOT else a for i, a in enumerate(node.args)]
        return tirx.Call(node.dtype, node.op, arguments, notes)

    return int(structural_hash(ir.rewrite(root, plain, "For", "Call"), map_free_vars=True))


def check_fragments(nodes: Sequence[Node], layouts: Mapping[tirx.Buffer, Distribution]) -> None:
    """Refuses a fragment that is far too large. One with no layout yet takes an even share."""
    for node in walk(nodes):
        for buffer in node.effects.fragments:
            even = registers(ir.shape_of(buffer), ir.element_size(buffer), node.place.group.size)
            count = held_by([buffer], layouts) if layouts else even
            with blaming(node.place.source, [buffer]):
                check_fragment(buffer.name, count)
