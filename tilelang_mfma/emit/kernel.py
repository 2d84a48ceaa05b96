"""A whole launch: each node's steps, then barriers among them, then declarations."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tvm import tirx
from tvm.ir import Range
from tvm.target import Target

from tilelang_mfma.device import ir
from tilelang_mfma.emit.barriers import Masker, Placer, as_one
from tilelang_mfma.emit.copies import emit_copy
from tilelang_mfma.emit.exchanges import emit_exchange
from tilelang_mfma.emit.hazards import Hazards
from tilelang_mfma.emit.loops import in_written_order
from tilelang_mfma.emit.maps import emit_map
from tilelang_mfma.emit.reductions import emit_reduction
from tilelang_mfma.emit.scheduled import Expander, can_schedule
from tilelang_mfma.emit.steps import Barrier, Nested, Step, Work, barriers, leaves, under
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.intrinsics.nest import Arrangement, Nest
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.plan.prefetch import Pipeline
from tilelang_mfma.plan.record import PLAN, record
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.effects import BARRIER, Access
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import LAYOUTS, REDUCERS
from tilelang_mfma.program.launch import ROOT
from tilelang_mfma.program.nodes import (
    Block,
    Branch,
    Convert,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    Reduce,
    is_tile_level,
    walk,
)
from tilelang_mfma.tileop import GemmInst
from tilelang_mfma.tileop.gemm_mfma import GemmPlan


def emit_kernel(plan: Plan, target: Target) -> tirx.Stmt:
    kernel, emitter = plan.program.kernel, _Emitter(plan, target)
    steps, _ = emitter.placer.block(emitter.block(plan.nodes), frozenset(), set())
    body = emitter.storage.around(Masker(plan.program.uniformity).block(steps))
    root = ir.with_block(
        kernel.root,
        body=tirx.AttrStmt(0, PLAN, tirx.StringImm(record(plan, emitter.schedules)), body),
        alloc_buffers=[b for b in kernel.root.alloc_buffers if ir.is_private(b) or ir.is_global(b)],
        annotations={
            k: v for k, v in kernel.root.annotations.items() if k not in (LAYOUTS, REDUCERS)
        },
    )
    return ir.rewrite(
        kernel.launch, lambda b: root if b.name_hint == ROOT else None, "SBlock", outermost=True
    )


class _Emitter:
    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._kernel, self._target = plan, plan.program.kernel, target
        self.storage, self.placer = Storage(plan), Placer(Hazards(plan).between)
        self.schedules: dict[Node, str] = {}

    def block(self, nodes: Iterable[Node]) -> tuple[Step, ...]:
        return tuple(step for node in nodes for step in self._node(node))

    def _node(self, node: Node) -> list[Step]:
        steps = self._steps(node)
        ir.written_at(node.place.source, *(s.code for s in leaves(steps) if isinstance(s, Work)))
        return steps

    def _steps(self, node: Node) -> list[Step]:
        if isinstance(node, Pipeline):
            if can_schedule(node):
                expander = Expander(self.storage, node, self._node, self._multiply)
                if order := expander.schedule():
                    self.schedules[node] = order.name
                    return expander.steps(order)
            self.schedules[node] = "compiler"
            return in_written_order(self.storage, node, self._node)
        if isinstance(node, Block):
            return self._control(node)
        if isinstance(node, Opaque):
            if ir.op_name(node.stmt) == BARRIER and node.stmt.value.args[0].value != "warp":
                return [Barrier()]
            return [Work(self._own(node, node.stmt), node.effects.accesses, node.place.team)]
        members = node.place.team.has(self._kernel.thread)
        with blaming(node.place.source, node.effects.buffers):
            return [
                replace(work, code=under(members, work.code)) for work in self._tile_level(node)
            ]

    def _own(self, node: Node, code: tirx.Stmt) -> tirx.Stmt:
        uses_fragments = any(access.in_fragment for access in node.effects.accesses)
        return self.storage.in_own_registers(code) if uses_fragments else code

    def _control(self, node: Block) -> list[Step]:
        header, facts = self._own(node, node.header), self._kernel.facts
        diverges = self._plan.program.uniformity.diverges(node)
        certain = isinstance(header, tirx.For) and not facts.unproved(header.extent > 0)
        step = Nested(header, tuple(map(self.block, node.bodies)), diverges, certain)
        test = Work(tirx.Evaluate(0), node.effects.accesses, node.place.team)
        if diverges and isinstance(node, Loop):
            # Threads that make trips of their own, and nothing together, are not kept in step.
            together = barriers([step]) or any(map(is_tile_level, walk([node])))
            return [step if together else as_one(step)]
        if diverges and isinstance(node, Branch) and node.sides_meet:
            with blaming(node.place.source, node.inner_effects.buffers):
                return [test, self.placer.users_own(step)]
        return [test, step] if any(access.in_memory for access in test.touches) else [step]

    def _tile_level(self, node: Node) -> list[Work]:
        storage, touches = self.storage, node.effects.accesses
        if isinstance(node, Gemm):
            return [Work(self._multiply(node), touches)]
        if isinstance(node, Convert):
            ends = storage.arrays[node.source], storage.arrays[node.target]
            return emit_exchange(node.exchange, *ends, node.place.team.rank(self._kernel.thread))
        if isinstance(node, Reduce):
            return emit_reduction(storage, node)
        assert isinstance(node, Map)
        code = emit_copy(storage, node) if isinstance(node, Copy) else emit_map(storage, node)
        return [Work(code, (*touches, *self._in_place_reads(node)))]

    def _in_place_reads(self, node: Map) -> Iterator[Access]:
        """Keeps the loads of a fragment's replicas ahead of the stores of an in-place call.

        A store waits only for the loads of its own thread. No kernel with a GEMM is called so.
        """
        is_replicated = node.effects.fragments and node.layout and node.layout.replicas > 1
        if is_replicated and not any(isinstance(n, Gemm) for n in walk(self._plan.nodes)):
            read = [b for b in node.effects.buffers if b.data in node.effects.reads]
            forms = {(len(b.shape), ir.element_size(b)) for b in filter(ir.is_global, read)}
            for tensor in filter(ir.is_global, self._kernel.buffers):
                if (len(tensor.shape), ir.element_size(tensor)) in forms:
                    yield Access.to(tensor, True, False)

    def _multiply(self, node: Gemm, arrange: Arrangement = Nest.in_order) -> tirx.Stmt:
        assert node.tiling is not None
        kernel, target, team = self._kernel, self._target, node.place.team
        operands = node.call.operands
        tiles = tuple(self.storage.tile_layout(region.buffer) for region in operands)
        carrier = GemmPlan(node.call, node.tiling, team, tiles, self.storage.arrays, arrange).node()
        gemm = GemmInst.select(carrier, team.size, target).implementation(target)(carrier)
        laid_out = (region.buffer for region in operands if region.buffer.data in kernel.layouts)
        users = {buffer: kernel.layout_of(buffer) for buffer in laid_out}
        layouts = users | gemm.infer_layout(target, team.size)
        return gemm.lower(layouts, target, Range(0, kernel.threads), kernel.thread).body
