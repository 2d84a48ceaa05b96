"""Gives each node its layout, and brings it each fragment as it needs it.

A fragment that lies otherwise is converted, outside every loop that does not change it. Where no
layout would do, as for a subscript that is looked up, the node works on an LDS copy of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

from tvm import tirx

from tilelang_mfma.arch import LDS_LATENCY, WAVE, Arch
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, Distribution, Index
from tilelang_mfma.plan.budget import Budget, Concession
from tilelang_mfma.plan.chunks import Chunks, inner_loops, known_beforehand, only_element
from tilelang_mfma.plan.graph import Graph, subscripts_of
from tilelang_mfma.plan.layouts import WHOLE_ROW, Layouts, Use, walks_rows
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import ATOMICS, carried, gives_a_value
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Convert,
    Exchange,
    Gemm,
    Loop,
    Map,
    Node,
    Place,
    Reduce,
    Scan,
    effects_of,
)
from tilelang_mfma.tileop.tilings import reasons

_FEW_PARTS = 8
"""Reading so many from LDS takes less time than combining them by shuffles that use LDS too. At 0,
`gfx942/mla-decode` is estimated 2% slower."""
_MOST_GROWTH = 4
"""A fragment is copied to LDS rather than converted, if its registers would grow more. At 1,
`gfx950/ops/attention-backward-80` is estimated only 0.4% slower."""


@dataclass(frozen=True)
class Conversion:
    """For the plan's record."""

    buffer: str
    reason: str
    bytes: int
    depth: int
    copy: tirx.Buffer


@dataclass
class _Level:
    """A body that is being built, and the copies of fragments that are current at its end."""

    block: Block | None
    nodes: list[Node] = field(default_factory=list)
    copies: dict[tuple[tirx.Buffer, Distribution | None], tirx.Buffer] = field(default_factory=dict)


class Converter:
    def __init__(
        self, program: Program, graph: Graph, layouts: Layouts, budget: Budget, room: int
    ) -> None:
        """`room` is the LDS that the user's tiles leave, for copies that go in chunks."""
        self._program, self._graph, self._layouts = program, graph, layouts
        self._room = room if Concession.CHUNKED_COPIES in budget.concessions else None
        self._nests = Concession.NESTED_CHUNKS in budget.concessions
        self._levels: list[_Level] = []
        self.fragments = {b: layouts.of[fragment] for b, fragment in graph.fragments.items()}
        self.conversions: list[Conversion] = []

    def block(self, nodes: Sequence[Node], parent: Block | None = None) -> tuple[Node, ...]:
        self._levels.append(level := _Level(parent))
        for node in nodes:
            parts = self._converted(node)  # This adds the copies that it needs to the levels.
            level.nodes += parts
            written = effects_of([node]).writes
            level.copies = {k: v for k, v in level.copies.items() if k[0].data not in written}
        return tuple(self._levels.pop().nodes)

    def _converted(self, node: Node) -> Sequence[Node]:
        if isinstance(node, Block):
            return [replace(node, bodies=tuple(self.block(body, node) for body in node.bodies))]
        if isinstance(node, Gemm):
            return self._gemm(node)
        return self._map(node) if isinstance(node, Map) else [node]

    def _gemm(self, node: Gemm) -> list[Node]:
        use, after = self._graph.gemms[node], list[Node]()
        tiling = self._layouts.tilings[use]

        def fitted(region: Region, wanted: Distribution, role: str) -> Region:
            buffer, reason = region.buffer, f"a GEMM needs it as {role} in another layout"
            if self.fragments[buffer] == wanted:
                return region
            if role != "C":
                return Region.of(self._current(node, buffer, wanted, reason))
            return Region.of(self._borrowed(node, buffer, wanted, reason, after))

        operands = [
            fitted(region, tiling.operand(index), "AB"[index % 2])
            if region.in_registers
            else region
            for index, region in enumerate(node.call.operands)
        ]
        call = node.call.replacing(operands, fitted(node.call.c, tiling.c, "C"))
        return [Gemm(node.place, call, tiling, reasons(use.request, tiling)), *after]

    def _map(self, node: Map) -> list[Node]:
        sweep, after = self._graph.sweeps[node], list[Node]()
        loop = self._layouts.of[sweep]
        places: dict[tuple[tirx.Buffer, object], ir.Redirect] = {}
        chunks: list[Chunks] = []
        for use in (use for use in sweep.uses if (use.fragment.key, use.subscripts) not in places):
            buffer = use.fragment.key
            writes = buffer.data in node.effects.writes
            together = [
                u for u in sweep.uses if u.fragment is use.fragment and (writes or u is use)
            ]
            wanted = self._wanted(node, loop, together)
            reason = "an elementwise loop needs it in another layout"
            if wanted is None:
                reason = "a loop reads elements that other threads hold"
            chunked = wanted is None and self._chunk_length(node, buffer)
            if wanted == self.fragments[buffer]:
                place = ir.onto(buffer)
            elif (
                writes
                and chunked
                and (self._nests or not chunks)
                and (at := only_element(node, buffer))
            ):
                chunks.append(self._chunks(node, buffer, at, reason))
                place = chunks[-1].redirect
            elif writes:
                place = ir.onto(self._borrowed(node, buffer, wanted, reason, after))
            elif chunked and all(isinstance(n, int) for n in node.extents):
                place = self._gather(node, loop, buffer, reason)
            else:
                place = ir.onto(self._current(node, buffer, wanted, reason))
            places |= {(buffer, u.subscripts): place for u in together}

        def sent(buffer: tirx.Buffer) -> ir.Redirect:
            return lambda at: places[buffer, subscripts_of(self._program, node, at)](at)

        targets = {b: sent(b) for b in node.effects.fragments} if places else {}
        result = replace(node.rewritten(lambda code: ir.redirect(code, targets)), layout=loop)
        if isinstance(result, Scan):
            return [replace(result, exchange=result.gathering()), *after]
        if isinstance(result, Reduce):
            exchange = _across_waves(result, loop, self._program.kernel.arch)
            return [replace(result, exchange=exchange), *after]
        if loop.replicas > 1 and self._happens_once(result):
            written = (b for b in result.effects.fragments if b.data in result.effects.writes)
            after[:0] = [self._convert(node.place, buffer, buffer) for buffer in written]
            result = replace(result, once=True)
        return [chunks[0].around(result, *chunks[1:]) if chunks else result, *after]

    def _wanted(self, node: Map, loop: Distribution, uses: Sequence[Use]) -> Distribution | None:
        """Finds one layout for all these uses. Every holder of an element must see a write."""
        wanted, *others = {use.wanted(loop) for use in uses}
        held = self.fragments[uses[0].fragment.key]
        if wanted is None or others:
            return None
        stores = any(use.writes for use in uses) and not isinstance(node, Reduce)
        if stores and wanted.replicas != loop.replicas:
            return None
        most = max(_MOST_GROWTH * held.registers, loop.registers, WHOLE_ROW * walks_rows(uses))
        return wanted if wanted.registers <= most else None

    def _happens_once(self, node: Map) -> bool:
        """Whether replicas would not all compute the same, if just one of them wrote memory."""
        effects = node.effects
        changed = self._program.kernel.changed_by(effects)
        read = {a.storage for a in effects.accesses if a.in_memory and a.reads and not a.atomic}
        calls = ir.nodes(node.body, tirx.Call) if effects.calls & ATOMICS else ()
        answers = any(ir.op_name(call) in ATOMICS and gives_a_value(call) for call in calls)
        return answers or bool((read | carried(node.body)) & changed)

    def _current(
        self, node: Node, buffer: tirx.Buffer, wanted: Distribution | None, reason: str
    ) -> tirx.Buffer:
        """Gives a copy to read, made as far out as the loops around the node allow."""
        home, place = self._levels[-1], node.place
        if wanted is None and self._room is not None:
            return self._copy(home, place, buffer, wanted, reason)
        for outer, level in reversed(list(zip([home, *self._levels], self._levels, strict=False))):
            if (buffer, wanted) in level.copies:
                return level.copies[buffer, wanted]
            if level.block is None or buffer.data in level.block.inner_effects.writes:
                break
            if isinstance(level.block, Loop):
                home, place = outer, replace(place, depth=level.block.place.depth)
        home.copies[buffer, wanted] = self._copy(home, place, buffer, wanted, reason)
        return home.copies[buffer, wanted]

    def _borrowed(
        self,
        node: Node,
        buffer: tirx.Buffer,
        wanted: Distribution | None,
        reason: str,
        after: list[Node],
    ) -> tirx.Buffer:
        """Makes a copy to change, which is copied back `after` the node."""
        unread = buffer.data not in node.effects.reads
        fresh = node.overwrites(buffer) if isinstance(node, Map) else unread
        copy = self._copy(None if fresh else self._levels[-1], node.place, buffer, wanted, reason)
        after.append(self._convert(node.place, copy, buffer))
        return copy

    def _copy(
        self,
        level: _Level | None,
        place: Place,
        buffer: tirx.Buffer,
        wanted: Distribution | None,
        reason: str,
    ) -> tirx.Buffer:
        """Makes a fragment in this layout, or else an LDS copy, filled at the end of `level`."""
        copy = self._like(buffer, ir.shape_of(buffer), wanted)
        self._note(place, buffer, reason, copy)
        if level is not None:
            level.nodes.append(self._convert(place, buffer, copy))
        return copy

    def _like(
        self, buffer: tirx.Buffer, shape: Sequence[int], layout: Distribution | None
    ) -> tirx.Buffer:
        name, scope = ("converted", "local.fragment") if layout else ("in_lds", "shared.dyn")
        copy = tirx.decl_buffer(shape, buffer.dtype, f"{buffer.name}_{name}", scope=scope)
        if layout is not None:
            self.fragments[copy] = layout
        return copy

    def _note(self, place: Place, buffer: tirx.Buffer, reason: str, copy: tirx.Buffer) -> None:
        if not place.repeat:
            size = prod(ir.shape_of(buffer)) * ir.element_size(buffer)
            self.conversions.append(Conversion(buffer.name, reason, size, place.depth, copy))

    def _convert(self, place: Place, source: tirx.Buffer, target: tirx.Buffer) -> Node:
        have, want = self.fragments.get(source), self.fragments.get(target)
        if have and want:
            return Convert(place, source, target, Exchange(have, want, str(source.dtype)))
        at = ir.variables(len(source.shape))
        body = ir.store(target, at, ir.load(source, at))
        return Map(place, tuple(at), ir.shape_of(source), body, layout=have or want)

    def _chunk_length(self, node: Map, buffer: tirx.Buffer) -> int:
        """Sizes the chunks of an LDS copy that would not fit. 0 if it cannot go in chunks."""
        length = (self._room or 0) // len(node.effects.fragments) // ir.element_size(buffer)
        too_large = length < prod(ir.shape_of(buffer))
        return length if too_large and known_beforehand(node, buffer) else 0

    def _chunks(self, node: Map, buffer: tirx.Buffer, at: Sequence[Index], reason: str) -> Chunks:
        chunk = self._like(buffer, [self._chunk_length(node, buffer)], None)
        self._note(node.place, buffer, reason, chunk)
        return Chunks(buffer, self.fragments[buffer], chunk, at)

    def _gather(
        self, node: Map, loop: Distribution, buffer: tirx.Buffer, reason: str
    ) -> ir.Redirect:
        """Fetches each iteration's elements first: one for each step of its inner loops."""

        def fetched(at: list[Index]) -> tuple[tirx.Buffer, Sequence[Index]]:
            chunks, inner = self._chunks(node, buffer, at, reason), inner_loops(node, at)
            variables, extents = (*node.variables, *inner), (*node.extents, *inner.values())
            axes = (*loop.axes, *[Axis()] * len(inner))
            layout = Distribution((*loop.shape, *inner.values()), axes, loop.threads)
            own = self._like(buffer, layout.shape, layout)
            body = ir.store(own, variables, ir.load(*chunks.redirect(at)))
            fetch = Map(node.place, variables, extents, body, layout=layout)
            self._levels[-1].nodes.append(chunks.around(fetch))
            return own, variables

        return fetched


def _across_waves(node: Reduce, loop: Distribution, arch: Arch) -> Exchange | None:
    """Makes the exchange that gives every wave each wave's result, or each of a few lanes'."""
    digits, kept = [*loop.axes[node.dim].split(WAVE)], loop.without([node.dim])
    waves, sharers = (Axis.of(*(d for d in digits if d.stride >= least)) for least in (WAVE, 1))
    are_few = sharers.width * kept.registers <= _FEW_PARTS
    parts = sharers if are_few and arch.pace.across_lanes >= LDS_LATENCY else waves
    return Exchange.gathering(parts, kept, node.dtype) if waves.digits else None
