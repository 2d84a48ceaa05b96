"""From a planned kernel to TIR in which only GEMM calls and TileLang's own operators are left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.nest import MOST_UNROLLED, Nest
from tilelang_mfma.intrinsics.transfer import Transfer
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.moves import Pattern
from tilelang_mfma.plan.kernel import Use
from tilelang_mfma.tileop.call import GEMM, Region, is_fragment, is_shared
from tilelang_mfma.tileop.gemm_mfma import PLAN, GemmPlan, sources
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.broadcasts import elementwise_loop
from tilelang_mfma.transform.fills import Fill
from tilelang_mfma.transform.footprint import lds_in_use, phases
from tilelang_mfma.transform.fragments import Fragments, Stored
from tilelang_mfma.transform.graph import is_plain_statement
from tilelang_mfma.transform.loads import Direct, Staging
from tilelang_mfma.transform.main_loop import MainLoop
from tilelang_mfma.transform.planning import KernelPlan, TileCopy
from tilelang_mfma.transform.prefetch import Pipeline
from tilelang_mfma.transform.reductions import reduce
from tilelang_mfma.transform.tree import Elementwise, Gemm, Node, Reduction, Scope

LOWERED = "mfma.lowered"
"""The attribute that stands in for finished code while TileLang infers the other layouts."""

_MOST_GROWTH = 4
"""A fragment is read in LDS rather than converted, if its registers would grow more."""

Held = dict[tirx.Buffer, tuple[Stored, bool]]


class Lowering:
    def __init__(self, plan: KernelPlan, finished: list[tirx.Stmt]) -> None:
        """Finished code is appended to `finished`, and stands in the result by its position."""
        self._plan, self._kernel, self._finished = plan, plan.kernel, finished
        self.fragments = Fragments(plan)
        self.gemm_buffers: set[tirx.Buffer] = set()
        """Those whose layouts `GemmMFMA` gives to TileLang."""
        self.schedules: dict[Node, str] = {}
        self._lender: Stored | None = None
        in_use = lds_in_use(plan.kernel, plan.nodes)
        self._lds_bytes = max(in_use)
        self._rooms = {
            node: plan.kernel.arch.lds_bytes - used
            for node, used in zip(phases(plan.nodes), in_use, strict=True)
        }
        self.body = self._block(plan.nodes)

    def _ours(self, body: Sequence[tirx.Stmt], shown: tirx.Stmt | None = None) -> tirx.Stmt:
        self._finished.append(device.sequence(body))
        return tirx.AttrStmt(0, LOWERED, len(self._finished) - 1, shown or device.keep_order())

    def _block(self, nodes: Sequence[Node]) -> tirx.Stmt:
        return device.sequence(map(self._node, nodes))

    def _node(self, node: Node) -> tirx.Stmt:
        if node in self._rooms:
            sharing = max(self._plan.layouts.conversions, 1) if isinstance(node, Scope) else 1
            self.fragments.lds_room = self._rooms[node] // (2 * sharing)
        if isinstance(node, Pipeline):
            return self._pipeline(node)
        if isinstance(node, Scope):
            return node.rebuild([self._block(body) for body in node.bodies])
        if isinstance(node, Gemm):
            before, plan, after = self._gemm(node)
            return device.sequence(
                [self._ours(before), _call(plan), self._ours(after)]
                if before or after
                else [_call(plan)]
            )
        if isinstance(node, Fill):
            return self._ours([self._fill(node)])
        if copy := self._plan.tile_copy(node):
            return self._ours(self._tile_copy(node, copy))
        loop = self._plan.loop_layout(node)
        if (
            isinstance(node, Elementwise)
            and loop
            and not any("reducer" in call for call in node.effects.calls)
        ):
            return self._ours([self._elementwise(node, loop, node.body)])
        return self._left_to_tilelang(node, loop)

    def _gemm(self, node: Gemm) -> tuple[list[tirx.Stmt], GemmPlan, list[tirx.Stmt]]:
        """The plan, with the conversions into and out of the layouts that it needs."""
        call, tiling = node.call, self._plan.layouts.tilings[self._plan.graph.gemms[node]]
        before: list[tirx.Stmt] = []
        after: list[tirx.Stmt] = []

        def fitted(region: Region, wanted: Distribution, role: str) -> Region:
            stored = held = self.fragments.stored[region.buffer]
            if held.distribution != wanted:
                stored = self.fragments.allocate(region.buffer, wanted)
                self.fragments.note(node, held, f"a GEMM needs it as {role} in another layout")
                if role != "C" or not isinstance(call.clear, int) or not call.clear:
                    before.append(self.fragments.convert(node, held, stored))
                if role == "C":
                    after.append(self.fragments.convert(node, stored, held))
            return replace(region, buffer=stored.buffer)

        operands = [
            fitted(region, tiling.operand(index), "AB"[index % 2])
            if region.in_registers
            else region
            for index, region in enumerate(call.operands)
        ]
        call = call.replacing(operands, fitted(call.c, tiling.c, "C"))
        self.gemm_buffers.update(region.buffer for region in (*operands, call.c))
        tiles = tuple(self._plan.tiles.get(region.buffer) for region in operands)
        return before, GemmPlan(call, tiling, node.place.team, tiles), after

    def _elementwise(
        self,
        node: Elementwise,
        loop: Distribution,
        body: tirx.Stmt,
        register: tirx.Var | None = None,
    ) -> tirx.Stmt:
        fragments, touched = self.fragments, set(ir.Effects.of(body).buffers)
        uses: dict[tirx.Buffer, list[Use]] = {}
        for use in self._plan.graph.loops[node].uses:
            if use.fragment.key in touched:
                uses.setdefault(use.fragment.key, []).append(use)
        before, after, mirrors = [], [], {}
        held: Held = {}
        for buffer, (first, *others) in uses.items():
            stored, wanted = fragments.stored[buffer], first.wanted(loop)
            writes = any(use.writes for use in (first, *others))
            if all(use.served_by(stored.distribution, loop) for use in (first, *others)):
                held[buffer] = (
                    stored,
                    all(u.wanted(loop) == stored.distribution for u in (first, *others)),
                )
            elif (
                wanted
                and not others
                and wanted.registers <= _MOST_GROWTH * stored.distribution.registers
            ):
                fragments.note(node, stored, "an elementwise loop needs it in another layout")
                held[buffer] = (converted := fragments.allocate(buffer, wanted), True)
                if not _overwrites(node, first):
                    before.append(fragments.convert(node, stored, converted))
                after += [fragments.convert(node, converted, stored)] if writes else []
            else:
                fragments.note(node, stored, "a loop reads elements that other threads hold")
                mirror, out, back = fragments.mirror(node, stored)
                mirrors[buffer] = ir.onto(mirror)
                before.append(out)
                after += [back] if writes else []
        body = ir.redirect(body, mirrors)
        if isinstance(node, Reduction):
            work = reduce(fragments, node, loop, held, body)
        else:
            exact = all(is_exact for _, is_exact in held.values())
            harmless = exact and _padding_is_harmless(node, self._plan.graph.loops[node].uses, body)
            extents = loop.padded_shape if harmless else node.extents
            work = elementwise_loop(
                self._kernel, fragments, node, loop, extents, body, held, register
            )
        return device.sequence([*before, work, *after])

    def _tile_copy(self, node: Node, copy: TileCopy) -> list[tirx.Stmt]:
        stored, body = self.fragments.stored[copy.target], [device.touch([copy.source.buffer])]
        for rank, guards in self.fragments.holders(node, copy.target, stored.distribution.threads):
            pattern, by_hardware = Pattern(stored.distribution), self._kernel.arch.transposed_reads
            transfer = Transfer(
                pattern,
                self.fragments.vectors.window(copy.source),
                rank,
                transposed_reads=by_hardware and pattern.distribution.threads % 64 == 0,
            )
            reads = [transfer.read(move, stored.buffer) for move in transfer.moves]
            body.append(
                device.when(guards, device.sequence([transfer.declare(), transfer.aim(), *reads]))
            )
        return body

    def _left_to_tilelang(self, node: Node, loop: Distribution | None) -> tirx.Stmt:
        """TileLang can work on our fragments where they lie if they are unpadded and agree."""
        buffers = [buffer for buffer in node.effects.buffers if is_fragment(buffer)]
        ours = [
            self.fragments.stored[buffer] for buffer in buffers if buffer in self.fragments.stored
        ]
        usable = [
            s
            for s in ours
            if s.buffer.same_as(s.original) and s.distribution.threads == self._kernel.threads
        ]
        if is_plain_statement(node):
            usable = [s for s in usable if not any(axis.digits for axis in s.distribution.axes)]
        elif loop is not None:
            uses = self._plan.graph.loops[node].uses
            agree = all(use.served_by(self._plan.fragments[use.fragment.key], loop) for use in uses)
            usable = usable if agree and len(usable) == len(ours) else []
        elif len(buffers) > 1 or not ir.op_name(node.stmt) or node.stmt.value.annotations:
            usable = [s for s in usable if self._lends_layout(node, s, buffers)]
        before, after, targets = [], [], {}
        for stored in (s for s in ours if s not in usable):
            self.fragments.note(node, stored, "it is used by an operator that TileLang lays out")
            mirror, out, back = self.fragments.mirror(node, stored)
            original, into, out_of = stored.original, [], []
            targets[original] = ir.onto(mirror)
            if ir.op_name(node.stmt).startswith("tl.tileop."):  # Some of these take only fragments.
                twin = self._kernel.allocate(
                    original.name, stored.distribution.shape, original.dtype, original.scope()
                )
                targets[original], into, out_of = (
                    ir.onto(twin),
                    [_copy(mirror, twin)],
                    [_copy(twin, mirror)],
                )
            before += [self._ours([out]), *into]
            after += [*out_of, self._ours([back])] if original.data in node.effects.writes else []
        return device.sequence([*before, ir.redirect(node.stmt, targets), *after])

    def _lends_layout(self, node: Node, stored: Stored, fragments: Sequence[tirx.Buffer]) -> bool:
        """Whether a copy to or from a reshaped fragment may pass our layout on to TileLang.

        Only one fragment of a kernel does so, which leaves TileLang no two layouts to reconcile.
        """
        kernel = self._kernel
        others = [b for b in fragments if not b.same_as(stored.original)]
        is_copy = isinstance(node, Elementwise) and stored.original in kernel.added
        if not is_copy or any(kernel.movable(b) or b.data in kernel.layouts for b in others):
            return False
        self._lender = self._lender or stored
        return self._lender is stored

    def _staging(self, fill: Fill) -> Staging:
        pattern = self._plan.fill_pattern(fill)
        return Staging(
            self._kernel,
            self.fragments.vectors,
            fill,
            pattern,
            lambda body, register: self._elementwise(fill, pattern.distribution, body, register),
        )

    def _fill(self, fill: Fill) -> tirx.Stmt:
        """Buffer loads if they can serve it on every run, and else loads that check each vector."""
        kernel = self._kernel
        if any(read.reachable(kernel) or read.edge_is_clean(kernel) for read in fill.reads):
            fill = fill.gathering()
        work = self._staging(fill).at_once()
        if fill.place.repeat:
            # Addresses that a rare trip shared with the code around it would be held in registers
            # throughout the main loop, and can even make the compiler copy the accumulators.
            copies = {
                index: tirx.Var(index.name, "int32")
                for index in kernel.positions
                if ir.mentions(work, [index])
            }
            binds = [
                tirx.Bind(copy, device.concealed(index.astype("int32")))
                for index, copy in copies.items()
            ]
            work = device.sequence(
                [
                    *binds,
                    ir.substitute(
                        work, {index: copy & 0x7FFFFFFF for index, copy in copies.items()}
                    ),
                ]
            )
        return device.sequence([device.touch(writes=[fill.target.buffer]), work])

    def _pipeline(self, node: Pipeline) -> tirx.Stmt:
        kernel, fills = self._kernel, node.fills
        staged = {fill: self._staging(fill) for fill in fills if not fill.direct}
        direct = {f: Direct(kernel, f, self._plan.fill_pattern(f)) for f in fills if f.direct}
        loop = MainLoop(kernel, node, staged, direct, self._lds_bytes)
        if node.gemm is not None and not loop.is_short and self._is_schedulable(node.gemm):
            _, plan, _ = self._gemm(node.gemm)
            layouts = {
                region.buffer: kernel.layout_of(region.buffer) for region in plan.call.operands
            }
            nest = Nest(plan.tiling, sources(plan, layouts), plan.call.c.buffer, kernel.thread)
            slot_bytes = {fill.target.buffer: fill.bytes for fill in fills if fill.direct}
            rings = {
                i: slot_bytes[r.buffer]
                for i, r in enumerate(plan.call.operands)
                if r.buffer in slot_bytes
            }
            mark = device.touch(r.buffer for r in plan.call.operands if is_shared(r.buffer))
            lowered = self._ours([loop.scheduled(nest, plan.tiling, rings, mark)], _call(plan))
        else:
            lowered = loop.in_place(self._node, self._ours)
        self.schedules[node] = loop.schedule
        return lowered

    def _is_schedulable(self, node: Gemm) -> bool:
        gemm = self._plan.graph.gemms[node]
        tiling = self._plan.layouts.tilings[gemm]
        in_place = all(self._plan.layouts.of[f] == wanted for f, wanted in gemm.demands(tiling))
        return in_place and len(tiling.steps) * tiling.blocks[0] * tiling.blocks[1] <= MOST_UNROLLED


def _padding_is_harmless(node: Elementwise, uses: Sequence[Use], body: tirx.Stmt) -> bool:
    """Whether iterations beyond the loop's extents would only fill fragments' own padding."""
    effects = ir.Effects.of(body)
    if effects.pointers or any(a.writes and not is_fragment(a.buffer) for a in effects.accesses):
        return False
    if any(
        buffer.scope() not in ("global", "local.fragment", "local.var")
        for buffer in effects.buffers
    ):
        return False
    if ir.may_divide_by_zero(body):
        return False
    for use in uses:
        if use.subscripts is None or (use.writes and len(use.subscripts) < len(node.extents)):
            return False
        for subscript, size in zip(use.subscripts, use.fragment.shape, strict=True):
            extent = None if subscript.variable is None else node.extents[subscript.variable]
            if (
                not isinstance(extent, int)
                or extent != size
                or subscript.divisor > 1
                or subscript.alignment
            ):
                return False
    return not ir.nodes(body, tirx.Evaluate | tirx.While | tirx.For)


def _overwrites(node: Elementwise, use: Use) -> bool:
    """Whether the loop sets every element of the fragment and reads none."""
    buffer: tirx.Buffer = use.fragment.key
    if not isinstance(node.body, tirx.BufferStore) or buffer.data in node.effects.reads:
        return False
    if isinstance(node, Reduction) and not node.clear:
        return False
    spans = (1 if s.variable is None else node.extents[s.variable] for s in use.subscripts or ())
    return all(
        isinstance(n, int) and n == size for n, size in zip(spans, use.fragment.shape, strict=True)
    ) and all(s.divisor == 1 for s in use.subscripts or ())


def _call(plan: GemmPlan) -> tirx.Stmt:
    """A plain GEMM for TileLang to dispatch. Scales and options are in the plan that it carries."""
    call = replace(plan.call, operands=plan.call.operands[:2]).to_tir()
    return tirx.Evaluate(tirx.Call("handle", Op.get(GEMM), call.args, {PLAN: plan}))


def _copy(source: tirx.Buffer, target: tirx.Buffer) -> tirx.Stmt:
    regions = [Region.of(source).argument(1), Region.of(target).argument(2)]
    return tirx.Evaluate(tirx.Call("handle", Op.get("tl.tileop.copy"), regions))
