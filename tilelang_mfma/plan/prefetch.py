"""Decides, for each `T.Pipelined` loop, which tiles are prefetched, and how.

A copy can be prefetched if nothing in the loop writes what it reads. Through registers, the tile is
then stored just where the user's copy stood, so the rest of the loop sees no difference. Loading
straight into LDS, or filling a tile while its GEMM is still running, changes what the tile holds
when; that needs a tile which the loop owns (see `_owns`).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from tvm import arith, tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import narrow
from tilelang_mfma.plan.budget import Budget, Concession, registers
from tilelang_mfma.plan.fills import direct_width
from tilelang_mfma.plan.lds_staging import through_lds
from tilelang_mfma.program.copies import Copy, TileRead, as_copy
from tilelang_mfma.program.effects import ATOMICS, BREAKS, RETURN, Effects
from tilelang_mfma.program.gemms import cleared
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Branch,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    effects_of,
    expand,
    redirected,
    walk,
)

COMPILER = "compiler"
"""The schedule that keeps the statements in the user's order, and leaves the rest to LLVM."""

_SHORT_LOOP = 2
"""Iterations. A schedule works so many ahead, so such a loop would be all prologue. At 0,
`gfx950/kkt` is estimated 2% slower. At 4, `gfx950/ops/linear-bf16-1` is estimated 6% slower."""
_FOR_MASKS = 12
"""Registers that a copy may need to mask vectors beyond its rows' ends.
`gfx950/gemm-f16-nt-256-ragged` is the same at 0 and 24, and is estimated 2% slower at 1000."""
_INTERRUPTIONS = {*BREAKS, RETURN, "tl.sync_grid", "tl.atomic_load_elem_op"}


@dataclass(frozen=True)
class Verdict:
    """What became of one copy in a pipelined loop."""

    buffer: str
    route: str | None
    reason: str


@dataclass(frozen=True, eq=False)
class Pipeline(Loop):
    """A loop with prefetched copies among the nodes of its body."""

    buffers: int = 1
    """Of each tile that is loaded straight into LDS: 2 for double buffering."""
    obstacle: str | None = "it is a fallback for iterations that the main loop cannot serve"
    """Why its statements must keep their order, if they must."""

    @property
    def copies(self) -> list[Copy]:
        return [node for node in self.bodies[0] if isinstance(node, Copy) and node.prefetched]

    @property
    def is_short(self) -> bool:
        """Whether it is unrolled completely, and not scheduled."""
        count, is_free = self.header.extent, self.asked in (None, COMPILER)
        return is_free and isinstance(count, tirx.IntImm) and count.value <= _SHORT_LOOP


@dataclass(frozen=True, eq=False)
class Remainder(Pipeline):
    """The iterations that a pipeline cannot serve. Each makes all of its loads before it waits."""


def _why_fixed(node: Node) -> str | None:
    """Says why a statement cannot move: its accesses must tell all, and its values be scalars."""
    if isinstance(node, Block):
        return "it has a branch or an inner loop"
    if calls := node.effects.calls - ATOMICS:
        return f"it calls {min(calls)}, whose effects are unknown"
    if isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
        is_scalar = str(node.stmt.var.dtype) != "handle" and node.stmt.var.dtype.lanes == 1
        return None if is_scalar else "it names a pointer or a vector"
    return None if node.place.group.everyone else "only some threads run one of its statements"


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
        bindings: dict[tirx.Var, Index] = {}
        copies: dict[Node, Copy] = {}
        for node in loop.bodies[0]:
            if isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
                bindings[node.stmt.var] = ir.substitute(node.stmt.value, bindings)
            if (copy := as_copy(self._program, node, bindings)) is None:
                verdicts += _unrecognised(node, apart)
            elif reason := self._why_not_ahead(loop, copy, apart):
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
            self._owns(loop, node, copy) and self._direct(loop.header, copy, True)
            for node, copy in copies.items()
        )

    def _why_not_ahead(self, loop: Loop, copy: Copy, apart: bool) -> str | None:
        inside = loop.inner_effects
        sources = effects_of([Opaque(copy.place, tirx.Evaluate(copy.body.value))])
        if clash := [buffer.name for buffer in sources.buffers if buffer.data in inside.writes]:
            return f"the loop writes {clash[0]}, which this load depends on"
        if sources.reads & self._kernel.changed_by(inside):
            return "the loop writes a tensor, and tensors may overlap"
        named = {v for n in loop.bodies[0] if isinstance(n, Opaque) for v in ir.defined(n.stmt)}
        if any(access.storage in named for access in sources.accesses):
            return "the loop finds the tensor's address"
        waits = any(isinstance(n, Loop) and isinstance(n.header, tirx.While) for n in walk([loop]))
        if waits or inside.calls & _INTERRUPTIONS:
            return "the loop may leave early, or wait for another workgroup"
        if apart or self._kernel.rows:
            return "only some of the workgroup's threads run the loop"
        return None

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
        owned = {node for node, copy in copies.items() if self._owns(loop, node, copy)}
        ways = {n: self._direct(header, c, to_the_edge) for n, c in copies.items() if n in owned}
        direct = {node: way for node, way in ways.items() if way}
        tiles = {node: copy for node, copy in copies.items() if not copy.target.in_registers}
        if fits and direct.keys() != tiles.keys():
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
                chosen[node] = replace(copy.by_rows(self._kernel), ahead=depth)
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
        main = Pipeline(loop.place, shorter, (body,), loop.stages, buffers, asked=loop.asked)
        shared = [tiles[node].target.buffer.name for node in tiles if node in chosen.keys() - owned]
        obstacle = f"it keeps {depth} tiles in flight in registers" if depth > 1 else None
        if shared:
            obstacle = f"{shared[0]} is used beyond the iteration that loads it, or only in part"
        obstacle = obstacle or self._why_in_order(main)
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
            node: self._served(header, copy, False, to_the_edge)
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
        is_plain = len(gemms) == 1 and all(copy.reads for copy in copies)
        if loop.asked not in (None, COMPILER) or not is_plain:
            return 1
        each = sum(registers([copy.bytes], 1, self._kernel.threads) for copy in copies)
        count, work = self._facts.bounds(loop.header.extent)[1], prod(gemms[0].call.shape())
        return self._budget.prefetch_distance(loop.stages, held, each, count, work)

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

    def _why_in_order(self, loop: Pipeline) -> str | None:
        """Says why the statements of a loop that owns its tiles still cannot be scheduled."""
        gemms = [node for node in loop.bodies[0] if isinstance(node, Gemm)]
        if reason := next(filter(None, map(_why_fixed, loop.bodies[0])), None):
            return reason
        stacks = {copy.target.buffer for copy in loop.copies if copy.direct}
        named = [v for n in loop.bodies[0] if isinstance(n, Opaque) for v in ir.defined(n.stmt)]
        for region in (region for gemm in gemms for region in gemm.call.operands):
            start = Effects.of(*region.origin[region.buffer in stacks :])
            if start.variables & {loop.header.loop_var, *named} or start.accesses:
                return f"a GEMM reads another part of {region.buffer.name} on each iteration"
        return None if gemms else "it has no GEMM"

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

    def _served(
        self, header: tirx.For, copy: Copy, direct: bool, to_the_edge: bool
    ) -> tuple[Copy, Index] | None:
        """Makes the copy whole-vector buffer loads, and counts the leading iterations they serve.

        With `to_the_edge`, that includes a last one in which each vector is in its row or beyond.
        """
        facts, count, reads = self._facts, header.extent, []
        for read in copy.reads:
            conditions = read.reachable(facts) + (read.dword_aligned(facts) if direct else [])
            edge = read.edge_is_clean(facts)
            if not any(ir.mentions(condition, [header.loop_var]) for condition in edge):
                conditions += edge
            elif (until_edge := self._count_inside(header, read)) is not None:
                inside = tirx.min(count, until_edge.astype(count.dtype))
                room = ir.substitute(as_expr(read.room), {header.loop_var: header.min})
                whole = facts.unproved(to_the_edge and room % read.width == 0)
                count = tirx.Select(whole[0], count, inside) if whole else count
                read = replace(read, within_rows=any(map(ir.is_zero, whole)))
            else:
                return None
            if any(ir.mentions(condition, [header.loop_var]) for condition in conditions):
                return None
            count = tirx.Select(tirx.all(*conditions), count, count * 0) if conditions else count
            reads.append(read)
        count = facts.simplify(count)
        return None if ir.is_zero(count) else (replace(copy, reads=tuple(reads)), count)

    def _count_inside(self, header: tirx.For, read: TileRead) -> tirx.PrimExpr | None:
        """Counts the iterations until a tile that moves along the rows meets their end."""
        linear = arith.detect_linear_equation(as_expr(read.origin[-1]), [header.loop_var])
        step = self._facts.simplify(linear[0]) if linear else None
        if not isinstance(step, int) or step <= 0 or step % read.width:
            return None
        room = ir.substitute(read.room, {header.loop_var: header.min})
        return tirx.max((room - read.extents[-1] + step) // step, 0)

    def _direct(self, header: tirx.For, copy: Copy, to_the_edge: bool) -> tuple[Copy, Index] | None:
        tile, (rows, columns) = copy.target.buffer, copy.extents
        size = ir.element_size(tile)
        width = direct_width((rows, columns), size, self._kernel.arch)
        if not (copy.is_verbatim and width and len(tile.shape) == 2) or self._kernel.threads % WAVE:
            return None
        read, column = copy.reads[0], copy.variables[1]
        if read.buffer.data not in self._kernel.aligned:
            return None
        by_threads = effects_of(n for n in walk(self._program.nodes) if isinstance(n, Opaque))
        if tile.data in self._program.fixed_tiles | by_threads.touches:
            return None
        if width < WIDEST and read.dword_aligned(self._facts):
            return None  # So little is not worth losing the loop to a row of odd length.
        start = self._facts.simplify(read.relative[-1] - column)
        down = any(ir.mentions(step, [column]) for step in (*read.relative[:-1], start))
        by_rows = not down and ir.multiple_of(start) * size % width == 0
        by_rows &= read.width * size >= width
        return self._served(header, copy, True, to_the_edge) if by_rows else None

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
