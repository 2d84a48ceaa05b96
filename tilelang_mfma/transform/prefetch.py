"""Decide, for each `T.Pipelined` loop, which tiles are loaded ahead, and how.

A fill can be loaded ahead if nothing in the loop writes what it reads. Through registers, the tile
is then stored just where the user's copy stood, so the rest of the loop sees no difference. Loading
straight into LDS, or refilling a tile while its GEMM is still running, changes what the tile holds
when; that needs a tile which the loop owns (see `_owns`).
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import prod

from tvm import arith, tirx

from tilelang_mfma.arch import MAX_VGPRS, WAVE
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan.gemm import register_budget
from tilelang_mfma.plan.lds import direct_width
from tilelang_mfma.tileop.call import is_fragment, is_shared
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fills import Fill, TileRead, as_fill
from tilelang_mfma.transform.footprint import lds_in_use
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.normalize import cleared, gemm_node, is_ours
from tilelang_mfma.transform.parse import parse
from tilelang_mfma.transform.tree import Elementwise, Gemm, Node, Scope, replace_nodes, to_tir, walk

STAGES = "mfma.stages"
"""The loop annotation that stands for `num_stages`, which TileLang's own pipelining would take."""

_WORKING_REGISTERS = 48
_SHORT_TRIP = 1 << 19
"""Multiply-adds that a compute unit gets through in about half the latency of global memory."""
_JUMPS = ("break", "continue", "return", "sync_grid", "atomic_load")


@dataclass(eq=False)
class Pipeline(Scope):
    """A loop with prefetched fills, which are among the nodes of its body."""

    slots: int = 1
    """Tiles in each ring."""
    gemm: Gemm | None = None
    """The GEMM, if the loop does nothing else, so that its every instruction can be scheduled."""

    @property
    def fills(self) -> list[Fill]:
        return [node for node in self.bodies[0] if isinstance(node, Fill) and node.prefetched]


@dataclass(frozen=True)
class Verdict:
    """What became of one fill of a pipelined loop."""

    buffer: str
    route: str | None
    reason: str


def stages_of(node: Node) -> int:
    return int(node.stmt.annotations.get(STAGES, 0)) if isinstance(node.stmt, tirx.For) else 0


class Prefetcher:
    def __init__(self, kernel: Kernel, nodes: list[Node]) -> None:
        self._kernel, self._everything = kernel, nodes
        self._lds_room = kernel.arch.lds_bytes - max(lds_in_use(kernel, nodes), default=0)
        self._rings: dict[tuple[tirx.Buffer, int], tirx.Buffer] = {}
        self.verdicts: dict[tirx.Var, list[Verdict]] = {}
        """By loop variable."""

    def run(self) -> list[Node]:
        return replace_nodes(self._everything, self._visit)

    def _visit(self, node: Node) -> list[Node] | None:
        if not isinstance(node, Scope) or not stages_of(node) or node.place.repeat:
            return None
        verdicts = self.verdicts[node.stmt.loop_var] = []
        if self._kernel.bounds(node.stmt.extent)[1] <= 1:
            return None
        fills = self._choose(node, verdicts)
        if not fills:
            return None
        nodes = self._pipeline(node, fills, verdicts)
        for loop in (n for n in nodes if isinstance(n, Pipeline)):
            loop.bodies = [replace_nodes(loop.bodies[0], self._visit)]
        return nodes

    def _choose(self, loop: Scope, verdicts: list[Verdict]) -> dict[int, Fill]:
        """The fills that can be loaded ahead, by their position in the body."""
        inside = list(walk(loop.bodies[0]))
        written = {data for node in inside for data in node.effects.writes}
        bindings: dict[tirx.Var, Index] = {}
        chosen = {}
        for position, node in enumerate(loop.bodies[0]):
            if isinstance(node.stmt, tirx.Bind):
                bindings[node.stmt.var] = ir.substitute(node.stmt.value, bindings)
            fill = as_fill(self._kernel, node, bindings)
            if fill is not None and (reason := self._obstacle(loop, inside, written, fill)):
                verdicts.append(Verdict(fill.target.buffer.name, None, reason))
            elif fill is not None:
                chosen[position] = fill
            else:
                verdicts += _unrecognised(node)
        return chosen

    def _obstacle(
        self, loop: Scope, inside: Sequence[Node], written: set[tirx.Var], fill: Fill
    ) -> str | None:
        kernel, target = self._kernel, fill.target.buffer
        sources = ir.Effects.of(fill.body.value).buffers
        if clash := [buffer.name for buffer in sources if buffer.data in written]:
            return f"the loop writes {clash[0]}, which this load depends on"
        stored = (
            a.buffer for node in inside for a in node.effects.accesses if a.buffer.data in written
        )
        if kernel.tensors_may_overlap and any(buffer.scope() == "global" for buffer in stored):
            return "the loop writes a tensor, and tensors are annotated as possibly overlapping"
        calls = (name for node in inside for name in node.effects.calls)
        if any(isinstance(node.stmt, tirx.While) for node in inside) or any(
            j in name for name in calls for j in _JUMPS
        ):
            return "the loop may leave early, or wait for another workgroup"
        if loop.stmt.step is not None and not ir.is_zero(kernel.simplify(loop.stmt.step - 1)):
            return "the loop's step is not 1"
        if not fill.place.team.everyone or kernel.rows_of_threads:
            return "only some of the workgroup's threads run the loop"
        if not is_shared(target) and not _feeds_gemm(kernel, target, inside):
            return "the fragment's layout does not come from a GEMM of this loop"
        return None

    def _pipeline(self, loop: Scope, fills: dict[int, Fill], verdicts: list[Verdict]) -> list[Node]:
        kernel, header = self._kernel, loop.stmt
        fills = {at: self._for_loop(header, fill) for at, fill in fills.items()}
        owned = {at for at, fill in fills.items() if self._owns(loop, at, fill)}
        direct = {at for at in owned if self._can_go_direct(header, fills[at])}
        gemms = [node for node in walk(loop.bodies[0]) if isinstance(node, Gemm)]
        results = {gemm.call.c.buffer for gemm in gemms}
        spare = register_budget(ceil_div(kernel.threads, WAVE)) - _WORKING_REGISTERS
        spare -= sum(self._registers(prod(map(int, c.shape)) * element_size(c)) for c in results)
        depth = 1 if direct == set(fills) else self._depth(loop, gemms, fills.values(), spare)
        slots = self._reserve_rings(loop, [fills[at] for at in direct if depth == 1])
        if slots < 2:
            direct = set()

        ahead = "one trip" if depth == 1 else f"{depth} trips"
        trips: Index = kernel.simplify(header.extent)
        for at, fill in list(fills.items()):
            name, registers = fill.target.buffer.name, depth * self._registers(fill.bytes)
            if at in direct:
                verdicts.append(
                    Verdict(name, "direct", f"straight into a ring of {slots} tiles in LDS")
                )
            elif registers > spare:
                verdicts.append(
                    Verdict(
                        name,
                        None,
                        f"it would take {registers} registers, and about {max(spare, 0)} are free",
                    )
                )
                del fills[at]
                continue
            else:
                spare -= registers
                verdicts.append(
                    Verdict(name, "registers", f"{ahead} ahead, in {registers} registers")
                )
            trips = kernel.simplify(
                tirx.min(as_expr(trips), self._clean_trips(header, fill, at in direct))
            )
        if not fills:
            return [loop]

        tiles = [fills[at].target.buffer for at in sorted(direct)]
        rings = {tile: self._ring(tile, slots) for tile in tiles}
        slot = (header.loop_var - header.min).astype("int32") % slots
        onto_rings = {tile: ir.onto(ring, slot) for tile, ring in rings.items()}
        body = list(loop.bodies[0])
        if rings:
            body = parse(
                kernel,
                ir.redirect(to_tir(body), onto_rings),
                body[0].place,
            )
        for at, fill in fills.items():
            target = fill.target
            if at in direct:
                target = replace(
                    target,
                    buffer=rings[target.buffer],
                    origin=(slot, 0, 0),
                    extents=(1, *target.extents),
                )
            body[at] = replace(
                fill,
                target=target,
                ahead=0 if at in direct else depth,
                direct=at in direct,
                body=ir.redirect(fill.body, onto_rings),
            )

        main = ir.with_loop(header, extent=as_expr(trips).astype(header.loop_var.dtype))
        pipeline = Pipeline(
            main,
            loop.place,
            [body],
            lambda built: ir.with_loop(main, body=built[0]),
            (main.min, main.extent),
            slots,
        )
        nodes = [*self._schedule_whole(pipeline, depth == 1 and owned >= set(fills)), pipeline]
        if not ir.is_zero(rest := kernel.simplify(header.extent - trips)):
            remainder = ir.with_loop(
                header,
                min=header.min + main.extent,
                extent=as_expr(rest).astype(main.extent.dtype),
                body=to_tir(loop.bodies[0]),
                annotations={},
            )
            remainder = ir.renewed(
                ir.redirect(remainder, {t: ir.onto(r, 0) for t, r in rings.items()})
            )
            kernel.declare(remainder.loop_var, header.min, header.extent)
            nodes += parse(kernel, remainder, replace(loop.place, repeat=True))
        return nodes

    def _registers(self, size: int) -> int:
        return ceil_div(size, 4 * self._kernel.threads)

    def _depth(
        self, loop: Scope, gemms: Sequence[Gemm], fills: Collection[Fill], spare: int
    ) -> int:
        """Tiles to keep in flight in registers. One is enough if a trip outlasts a load."""
        work = sum(prod(gemm.call.shape()) for gemm in gemms)
        if len(gemms) != 1 or work > _SHORT_TRIP or not all(fill.reads for fill in fills):
            return 1
        fitting = (
            min(spare, MAX_VGPRS // 2) // sum(self._registers(fill.bytes) for fill in fills) - 1
        )
        trips = self._kernel.bounds(loop.stmt.extent)[1]
        return max(1, min(stages_of(loop) - 1, fitting, trips // 4))

    def _for_loop(self, header: tirx.For, fill: Fill) -> Fill:
        """The fill as the trips that `_clean_trips` counts will do it."""
        if self._clean_trips(header, fill) is None:
            return fill.gathering()
        edges = ((read, read.edge_is_clean(self._kernel)) for read in fill.reads)
        reads = (
            replace(
                read,
                within_rows=any(ir.mentions(c, [header.loop_var]) for c in edge)
                and self._trips_inside(header, read) is not None,
            )
            for read, edge in edges
        )
        return replace(fill, reads=tuple(reads))

    def _reserve_rings(self, loop: Scope, fills: Sequence[Fill]) -> int:
        """The most slots that `num_stages` asks for and LDS has room for."""
        inside = set(walk([loop]))
        outside = [node.effects for node in walk(self._everything) if node not in inside]
        for slots in range(stages_of(loop) if fills else 1, 1, -1):
            extra = 0
            for fill in (f for f in fills if (f.target.buffer, slots) not in self._rings):
                replaces_tile = not any(
                    fill.target.buffer.data in e.reads | e.writes for e in outside
                )
                extra += (slots - replaces_tile) * fill.bytes
            if extra <= self._lds_room:
                self._lds_room -= extra
                return slots
        return 1

    def _ring(self, tile: tirx.Buffer, slots: int) -> tirx.Buffer:
        if (tile, slots) not in self._rings:
            shape = (slots, *map(int, tile.shape))
            self._rings[tile, slots] = self._kernel.allocate(
                tile.name, shape, tile.dtype, tile.scope()
            )
        return self._rings[tile, slots]

    def _schedule_whole(self, pipeline: Pipeline, owns_tiles: bool) -> list[Node]:
        """Mark a loop that is just fills and a GEMM. Returns what then has to come before it."""
        kernel, header, body = self._kernel, pipeline.stmt, pipeline.bodies[0]
        rest = [n for n in body if n not in pipeline.fills and not isinstance(n.stmt, tirx.Bind)]
        if (
            not owns_tiles
            or len(rest) != 1
            or not isinstance(gemm := rest[0], Gemm)
            or kernel.threads % WAVE
        ):
            return []
        rings = {fill.target.buffer for fill in pipeline.fills if fill.direct}
        moving = [header.loop_var, *(n.stmt.var for n in body if isinstance(n.stmt, tirx.Bind))]
        for region in gemm.call.operands:
            if any(ir.mentions(start, moving) for start in region.origin[region.buffer in rings :]):
                return []
        before: list[Node] = []
        if not ir.is_zero(clear := gemm.call.clear):
            first_trip = kernel.simplify(tirx.EQ(header.loop_var, header.min))
            if (
                isinstance(clear, int)
                or isinstance(first_trip, int)
                or not tirx.analysis.expr_deep_equal(kernel.simplify(clear), first_trip)
            ):
                return []
            before = cleared(
                kernel, gemm.call.c, kernel.simplify(header.extent > 0), pipeline.place
            )
            body[body.index(gemm)] = gemm = gemm_node(replace(gemm.call, clear=False), gemm.place)
        pipeline.gemm = gemm
        return before

    def _clean_trips(self, header: tirx.For, fill: Fill, direct: bool = False) -> Index | None:
        """How many leading trips whole-vector buffer loads can serve; None if that is not known."""
        kernel, trips = self._kernel, header.extent
        for read in fill.reads:
            conditions = read.reachable(kernel) + (read.dword_aligned(kernel) if direct else [])
            edge = read.edge_is_clean(kernel)
            if not any(ir.mentions(condition, [header.loop_var]) for condition in edge):
                conditions += edge
            elif (until_edge := self._trips_inside(header, read)) is not None:
                trips = tirx.min(trips, until_edge.astype(trips.dtype))
            else:
                return None
            if any(ir.mentions(condition, [header.loop_var]) for condition in conditions):
                return None
            if conditions:
                trips = tirx.Select(tirx.all(*conditions), trips, trips * 0)
        trips = kernel.simplify(trips)
        return None if ir.is_zero(trips) and not ir.is_zero(header.extent) else trips

    def _trips_inside(self, header: tirx.For, read: TileRead) -> tirx.PrimExpr | None:
        """For a tile that moves along the tensor's rows: the trips before it meets their end."""
        linear = arith.detect_linear_equation(as_expr(read.origin[-1]), [header.loop_var])
        step = self._kernel.simplify(linear[0]) if linear else None
        if not isinstance(step, int) or step <= 0 or step % read.width:
            return None
        room = ir.substitute(read.room, {header.loop_var: header.min})
        return tirx.max((room - read.extents[-1] + step) // step, 0)

    def _owns(self, loop: Scope, position: int, fill: Fill) -> bool:
        """Whether the tile holds nothing but what this fill puts there, for this trip alone."""
        tile, body = fill.target.buffer, loop.bodies[0]
        if not (is_shared(tile) and fill.target.whole and self._kernel.movable(tile)):
            return False
        if any(tile.data in n.effects.reads | n.effects.writes for n in walk(body[:position])):
            return False
        if any(tile.data in n.effects.writes for n in walk(body[position + 1 :])):
            return False
        return self._stale_after(self._everything, loop, tile, False) is not None

    def _stale_after(
        self, nodes: Sequence[Node], loop: Scope, tile: tirx.Buffer, stale: bool
    ) -> bool | None:
        """Whether the tile may hold the loop's leftovers afterwards; None if they are read."""
        for node in nodes:
            if isinstance(node.stmt, tirx.For) and node.stmt.loop_var.same_as(loop.stmt.loop_var):
                stale = True
            elif stale and tile.data in node.effects.reads:
                return None
            elif isinstance(node, Scope):
                for _ in range(2 if isinstance(node.stmt, tirx.For | tirx.While) else 1):
                    after = [self._stale_after(body, loop, tile, stale) for body in node.bodies]
                    if None in after:
                        return None
                    stale = stale or any(after)
            elif stale and tile.data in node.effects.writes:
                refill = as_fill(self._kernel, node)
                stale = refill is None or not refill.target.whole
        return stale

    def _can_go_direct(self, header: tirx.For, fill: Fill) -> bool:
        kernel, tile = self._kernel, fill.target.buffer
        width = direct_width((fill.shape[0], fill.shape[1]), element_size(tile), kernel.arch)
        if (
            not (fill.is_copy and width and len(tile.shape) == 2)
            or tile.data in kernel.layouts
            or kernel.threads % WAVE
        ):
            return False
        read, column = fill.reads[0], fill.variables[1]
        if width < WIDEST and read.dword_aligned(kernel):
            return False  # So little is not worth losing the loop to a row of odd length.
        by_rows = column.same_as(read.relative[-1]) and not any(
            ir.mentions(step, [column]) for step in read.relative[:-1]
        )
        return (
            by_rows
            and read.width * element_size(tile) >= width
            and self._clean_trips(header, fill, True) is not None
        )


def _feeds_gemm(kernel: Kernel, fragment: tirx.Buffer, inside: Sequence[Node]) -> bool:
    """Whether elementwise work on our own fragments joins this one to a GEMM's."""
    joined = {fragment.data}
    for _ in range(2):
        for node in (n for n in inside if isinstance(n, Elementwise | Gemm)):
            fragments = [b for b in node.effects.buffers if is_fragment(b)]
            touched = {b.data for b in fragments}
            if touched & joined and all(is_ours(kernel, b) for b in fragments):
                if isinstance(node, Gemm):
                    return True
                joined |= touched
    return False


def _unrecognised(statement: Node) -> list[Verdict]:
    """Verdicts on whatever else brings global memory into LDS."""
    found = []
    for node in walk([statement]):
        if isinstance(node, Scope) and stages_of(node):
            break
        accesses = node.effects.accesses
        if any(a.buffer.scope() == "global" and not a.writes for a in accesses):
            nested = "it is inside a branch or an inner loop"
            form = "it does not set a two-dimensional tile of fixed shape from global memory alone"
            stores = dict.fromkeys(
                a.buffer.name for a in accesses if a.writes and is_shared(a.buffer)
            )
            found += [Verdict(name, None, form if node is statement else nested) for name in stores]
    return found
