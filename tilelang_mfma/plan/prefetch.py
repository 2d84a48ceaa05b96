"""Decides, for each `T.Pipelined` loop, which tiles are prefetched, and how.

A copy can be prefetched if nothing in the loop writes what it reads. Through registers, the tile is
then stored just where the user's copy stood, so the rest of the loop sees no difference. Loading
straight into LDS, or filling a tile while its GEMM is still running, changes what the tile holds
when; that needs a tile which the loop owns (see `_owns`).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import narrow
from tilelang_mfma.plan.budget import Budget, Concession, registers
from tilelang_mfma.plan.lds_staging import mostly_skip_lds, through_lds
from tilelang_mfma.plan.pipelines import COMPILER, Pipeline, Remainder, Verdict, why_in_order
from tilelang_mfma.plan.routes import served, served_directly
from tilelang_mfma.program.copies import Copy, as_copy
from tilelang_mfma.program.effects import BREAKS
from tilelang_mfma.program.feeding import Feeding
from tilelang_mfma.program.gemms import cleared
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Branch,
    Gemm,
    Loop,
    Map,
    Node,
    effects_of,
    expand,
    redirected,
    walk,
)

_FOR_MASKS = 12
"""Registers that a copy may need to mask vectors beyond its rows' ends.
`gfx950/gemm-f16-nt-256-ragged` is the same at 0 and 24, and is estimated 2% slower at 1000."""


class Prefetcher:
    def __init__(self, program: Program, budget: Budget, room: int) -> None:
        """`room` is the LDS that the user's tiles leave."""
        self._program, self._kernel, self._facts = program, program.kernel, program.kernel.facts
        self._budget, self._buffers = budget, dict[tirx.Var, int]()
        self._room = 0 if Concession.SINGLE_BUFFERING in budget.concessions else room
        self.verdicts: dict[tirx.Var, list[Verdict]] = {}
        """By loop variable."""

    def block(self, nodes: Sequence[Node], apart: bool = False) -> tuple[Node, ...]:
        """Makes pipelines of the loops. `apart` says that only some threads may run the nodes."""
        result = []
        for node in nodes:
            inside = apart or (isinstance(node, Block) and self._program.uniformity.diverges(node))
            parts = [node]
            if type(node) is Loop and node.stages and not node.place.repeat:
                parts = self._loop(node, inside)
            for new in parts:
                if isinstance(new, Block):
                    new = replace(new, bodies=tuple(self.block(b, inside) for b in new.bodies))
                result.append(new)
        return tuple(result)

    def _loop(self, loop: Loop, apart: bool) -> list[Node]:
        verdicts = self.verdicts[loop.header.loop_var] = []
        if self._facts.bounds(loop.header.extent)[1] <= 1:
            return [loop]
        copies: dict[Node, Copy] = {}
        feeding = Feeding(self._kernel, self._program.uniformity, loop, apart)
        for node in loop.bodies[0]:
            if (copy := as_copy(self._program, node)) is None:
                verdicts += _unrecognised(node, apart)
            elif reason := feeding.why_fed(copy.body.value, copy.variables) or feeding.obstacle:
                verdicts.append(Verdict(copy.target.buffer.name, None, reason))
            else:
                copies[node] = copy
        staged, tiles = through_lds(self._program, loop, copies) or (loop, {})
        added = sum(copy.bytes for node, copy in tiles.items() if node not in copies)
        if tiles and self._is_all_direct(staged, tiles, self._room - added):
            loop, copies, self._room = staged, tiles, self._room - added
        return (copies and self._pipeline(loop, copies, verdicts)) or [loop]

    def _is_all_direct(self, loop: Loop, copies: dict[Node, Copy], room: int) -> bool:
        """Whether every copy would go straight into LDS, and be multi-buffered."""
        fits = loop.stages > 1 and sum(copy.bytes for copy in copies.values()) <= room
        return fits and all(
            self._owns(loop, node, copy) and served_directly(self._program, loop.header, copy, True)
            for node, copy in copies.items()
        )

    def _pipeline(
        self, loop: Loop, copies: dict[Node, Copy], verdicts: list[Verdict]
    ) -> list[Node]:
        header, threads = loop.header, self._kernel.threads
        gemms = [node for node in walk([loop]) if isinstance(node, Gemm)]
        results = {gemm.call.c.buffer for gemm in gemms}
        held = sum(registers(ir.shape_of(c), ir.element_size(c), threads) for c in results)
        spare = self._budget.registers - self._budget.needed(held)
        left = spare - sum(registers([copy.bytes], 1, threads) for copy in copies.values())
        fits, to_the_edge = left >= 0, left >= _FOR_MASKS * len(copies)
        routes = self._routes(header, copies, to_the_edge)
        staged = [copy for copy, _ in routes.values()]
        in_order = Concession.WRITTEN_ORDER in self._budget.concessions
        owned = {n for n, copy in copies.items() if not in_order and self._owns(loop, n, copy)}
        ways = {
            n: served_directly(self._program, header, c, to_the_edge)
            for n, c in copies.items()
            if n in owned
        }
        direct = {node: way for node, way in ways.items() if way}
        tiles = {node: copy for node, copy in copies.items() if not copy.target.in_registers}
        if fits and (direct.keys() != tiles.keys() or mostly_skip_lds(staged)):
            direct = {}  # LLVM's wait for a load into registers would wait for these too.
        depth = 1 if len(direct) == len(routes) else self._depth(loop, gemms, staged, held)
        buffered = [copy for copy, _ in direct.values() if depth == 1]
        buffers = self._reserve_buffers(loop.stages, buffered)

        chosen: dict[Node, Copy] = {}
        counts, multi_buffered = [], {}
        for node, (copy, clean) in routes.items():
            tile, count = copy.target.buffer, depth * registers([copy.bytes], 1, threads)
            if node in direct and buffers > 1:
                copy, clean = direct[node]
                verdict = "direct", f"straight into LDS, in {buffers} buffers"
                span = self._reserve_span(header, copy, buffers)
                stack = ir.alias(tile, (narrow.buffer_count(buffers, span), *tile.shape))
                current = (header.loop_var - header.min).astype("int32") % (buffers * span)
                multi_buffered[tile] = ir.onto(stack, current)
                chosen[node] = replace(copy, direct=True, iterations=span)
            elif count <= spare:
                ahead = "one iteration" if depth == 1 else f"{depth} iterations"
                verdict = "registers", f"{ahead} ahead, in {count} registers"
                chosen[node] = replace(copy.with_sources(self._kernel), ahead=depth)
                spare -= count
            else:
                reason = f"it would take {count} registers, and about {max(spare, 0)} are free"
                verdicts.append(Verdict(tile.name, None, reason))
                continue
            verdicts.append(Verdict(tile.name, *verdict))
            counts.append(clean)
        if not chosen:
            return []

        body = redirected((chosen.get(node, node) for node in loop.bodies[0]), multi_buffered)
        shorter = self._shortened(header, counts)
        main = replace(Pipeline.of(loop), header=shorter, bodies=(body,), buffers=buffers)
        shared = [tiles[node].target.buffer.name for node in tiles if node in chosen.keys() - owned]
        obstacle = f"it keeps {depth} tiles in flight in registers" if depth > 1 else None
        if shared:
            obstacle = f"{shared[0]} is used beyond the iteration that loads it, or only in part"
        obstacle = (
            "its tiles share bytes, to fit LDS" if in_order else obstacle or why_in_order(main)
        )
        nodes: list[Node]
        nodes = [replace(main, obstacle=obstacle)] if obstacle else self._reorderable(main)
        reads = (read for copy in main.copies if copy.direct for read in copy.reads)
        done = shorter.extent
        if fits and (aligned := [c for read in reads for c in read.dword_aligned(self._facts)]):
            routes = self._routes(header, copies, to_the_edge=False)
            second = self._shortened(header, [clean for _, clean in routes.values()])
            nodes = [
                _either(aligned, nodes, _through_registers(replace(loop, header=second), routes))
            ]
            done = tirx.Select(tirx.all(*aligned), done, second.extent)
        return [*nodes, *self._remainder(loop, done, tiles if fits else {})]

    def _routes(
        self, header: tirx.For, copies: dict[Node, Copy], to_the_edge: bool
    ) -> dict[Node, tuple[Copy, Index]]:
        return {
            node: served(self._facts, header, copy, False, to_the_edge)
            or (copy.gathering(), header.extent)
            for node, copy in copies.items()
        }

    def _shortened(self, header: tirx.For, counts: Sequence[Index]) -> tirx.For:
        count = header.extent
        for most in counts:
            count = as_expr(self._facts.simplify(tirx.min(count, most))).astype(count.dtype)
        return ir.with_loop(header, extent=count)

    def _remainder(
        self, loop: Loop, done: tirx.PrimExpr, copies: dict[Node, Copy]
    ) -> Sequence[Node]:
        if ir.is_zero(rest := self._facts.simplify(loop.header.extent - done)):
            return []
        start, extent = loop.header.min + done, as_expr(rest).astype(done.dtype)
        header = ir.with_loop(loop.header, min=start, extent=extent, annotations={})
        body = tuple(replace(copies[n], ahead=1) if n in copies else n for n in loop.bodies[0])
        return expand([Remainder(loop.place, header, (body,))], lambda n: [n.placed(repeat=True)])

    def _depth(self, loop: Loop, gemms: Sequence[Gemm], copies: Collection[Copy], held: int) -> int:
        """Counts the tiles in flight in registers: 1 for a schedule, or for a long iteration."""
        streams = len(gemms) == 1 or (bool(gemms) and mostly_skip_lds(copies))
        is_plain = streams and all(copy.reads for copy in copies)
        if loop.asked not in (None, COMPILER) or not is_plain:
            return 1
        each = sum(registers([copy.bytes], 1, self._kernel.threads) for copy in copies)
        count = self._facts.bounds(loop.header.extent)[1]
        work = sum(map(self._multiply_adds, loop.bodies[0]))
        return self._budget.prefetch_distance(loop.stages, held, each, count, work)

    def _multiply_adds(self, node: Node) -> int:
        """Counts the most that a node can do, with every iteration of its loops."""
        if isinstance(node, Gemm):
            return prod(node.call.shape())
        bodies = node.bodies if isinstance(node, Block) else ()
        count = self._facts.bounds(node.header.extent)[1] if isinstance(node, Loop) else 1
        return count * sum(self._multiply_adds(inner) for body in bodies for inner in body)

    def _reserve_buffers(self, stages: int, copies: Sequence[Copy]) -> int:
        """Reserves as many buffers as `num_stages` asks for and LDS has room for."""
        tiles = {copy.target.buffer.data: copy.bytes for copy in copies}

        def extra(count: int) -> int:
            return sum(max(count - self._buffers.get(t, 1), 0) * size for t, size in tiles.items())

        used = self._budget.lds_bytes - self._room
        buffers = self._budget.buffers(stages if copies else 1, lambda count: used + extra(count))
        self._room -= extra(buffers)
        self._buffers |= {tile: max(buffers, self._buffers.get(tile, 1)) for tile in tiles}
        return buffers

    def _reserve_span(self, header: tirx.For, copy: Copy, buffers: int) -> int:
        """Reserves the buffers for one load to serve several iterations, if occupancy stays."""
        span, budget = narrow.iterations_per_load(self._program, header, copy), self._budget
        used = budget.lds_bytes - self._room
        extra = (narrow.buffer_count(buffers, span) - buffers) * copy.bytes
        resident = partial(budget.workgroups, registers=0)
        wanted = ceil_div(self._kernel.most_workgroups, budget.arch.compute_units)
        if extra > self._room or resident(used + extra) < min(resident(used), wanted):
            return 1
        self._room -= extra
        return span

    def _reorderable(self, loop: Pipeline) -> list[Node]:
        """Marks a loop as free to schedule, and hoists a first iteration's `clear_accum`."""
        header, facts, body = loop.header, self._facts, list(loop.bodies[0])
        before, is_first = [], facts.simplify(tirx.EQ(header.loop_var, header.min))
        for at, gemm in ((at, node) for at, node in enumerate(body) if isinstance(node, Gemm)):
            untouched = gemm.call.c.buffer.data not in effects_of(body[:at]).touches
            if untouched and ir.same(facts.simplify(gemm.call.clear), is_first):
                body[at] = replace(gemm, call=replace(gemm.call, clear=False))
                before += cleared(gemm.call.c, facts.simplify(header.extent > 0), loop.place)
        return [*before, replace(loop, bodies=(tuple(body),), obstacle=None)]

    def _owns(self, loop: Loop, node: Node, copy: Copy) -> bool:
        """Whether the tile holds nothing but what this copy puts there, for one iteration."""
        tile, body = copy.target.buffer, loop.bodies[0]
        hidden = tile.data in self._program.fixed_tiles and tile.data not in self._kernel.layouts
        at = body.index(node)
        return (
            ir.is_shared(tile)
            and copy.target.whole
            and not hidden
            and tile.data not in effects_of(body[:at]).touches | effects_of(body[at + 1 :]).writes
            and _stale_after(self._program.nodes, loop.header.loop_var, tile, False) is not None
        )


def _through_registers(loop: Loop, routes: dict[Node, tuple[Copy, Index]]) -> Pipeline:
    body = (replace(routes[n][0], ahead=1) if n in routes else n for n in loop.bodies[0])
    return Pipeline(loop.place, loop.header, (tuple(body),))


def _either(conditions: Sequence[tirx.PrimExpr], usual: Sequence[Node], rare: Loop) -> Branch:
    header = tirx.IfThenElse(tirx.all(*conditions), tirx.Evaluate(0), tirx.Evaluate(0))
    repeat = expand([rare], lambda node: [node.placed(repeat=True)])
    return Branch(rare.place, header, (tuple(usual), repeat))


def _stale_after(
    nodes: Sequence[Node], loop: tirx.Var, tile: tirx.Buffer, stale: bool
) -> bool | None:
    """Whether the tile may hold this loop's leftovers afterwards; None if they may be read."""
    for node in nodes:
        if isinstance(node, Loop) and loop.same_as(getattr(node.header, "loop_var", None)):
            stale = True
        elif stale and (tile.data in node.effects.reads or node.effects.calls & {*BREAKS}):
            return None
        elif isinstance(node, Block):
            for _ in range(2 if isinstance(node, Loop) else 1):
                after = [_stale_after(body, loop, tile, stale) for body in node.bodies]
                if None in after:
                    return None
                stale = stale or any(after)
        elif isinstance(node, Map) and node.overwrites(tile):
            stale = False
    return stale


def _unrecognised(statement: Node, apart: bool) -> Iterator[Verdict]:
    """Yields verdicts on whatever else brings global memory into LDS."""
    for node in walk([statement]):
        if isinstance(node, Loop) and node.stages:
            break
        accesses = node.effects.accesses
        if any(a.scope == "global" and not a.writes for a in accesses):
            reason = "it does not set a tile of fixed shape from global memory alone"
            if apart or node is not statement:
                reason = "it is inside a branch or an inner loop"
            tiles = (access.storage for access in accesses if access.writes and access.in_lds)
            yield from (Verdict(tile.name, None, reason) for tile in dict.fromkeys(tiles))
