"""Writes a plan out as one thread's TIR: each node's code, then barriers, then declarations."""

from __future__ import annotations

from collections.abc import Iterable

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.workgroup_order import reordered
from tilelang_mfma.emit.barriers import Masker, Placer, as_one
from tilelang_mfma.emit.bodies import LoopBodies
from tilelang_mfma.emit.expander import Expander
from tilelang_mfma.emit.hazards import MemoryHazards
from tilelang_mfma.emit.items import Barrier, Item, Nested, Work, barriers, leaves
from tilelang_mfma.emit.loops import in_written_order
from tilelang_mfma.emit.nodes import emit_leaf
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.plan.record import PLAN, record
from tilelang_mfma.program.effects import BARRIER
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import LAYOUTS, OCCUPANCY, REDUCERS
from tilelang_mfma.program.launch import ROOT
from tilelang_mfma.program.nodes import Block, Branch, Loop, Node, Opaque, is_tile_level, walk


def emit_kernel(plan: Plan, bodies: LoopBodies | None = None) -> tirx.Stmt:
    """Gives the launch. With the `bodies` that it was scheduled from, they are not made again."""
    kernel, emitter = plan.program.kernel, _Emitter(plan, bodies or LoopBodies(plan))
    items, _ = emitter.placer.block(emitter.block(plan.nodes), frozenset(), set())
    body = emitter.storage.around(Masker(plan.program.uniformity).block(items))
    used_up = LAYOUTS, REDUCERS, OCCUPANCY
    root = ir.with_block(
        kernel.root,
        body=tirx.AttrStmt(0, PLAN, tirx.StringImm(record(plan)), body),
        alloc_buffers=[b for b in kernel.root.alloc_buffers if ir.is_private(b) or ir.is_global(b)],
        annotations={k: v for k, v in kernel.root.annotations.items() if k not in used_up},
    )
    launch = ir.rewrite(
        kernel.launch, lambda b: root if b.name_hint == ROOT else None, "SBlock", outermost=True
    )
    return reordered(launch, kernel.arch, plan.longest_first, kernel.imported)


class _Emitter:
    def __init__(self, plan: Plan, bodies: LoopBodies) -> None:
        self._plan, self._bodies = plan, bodies
        self.storage, self.placer = bodies.storage, Placer(MemoryHazards(plan).between)

    def block(self, nodes: Iterable[Node]) -> tuple[Item, ...]:
        return tuple(item for node in nodes for item in self._node(node))

    def _node(self, node: Node) -> list[Item]:
        if isinstance(node, Block):
            items = self._pipeline(node) if isinstance(node, Pipeline) else self._control(node)
            works = (item for item in leaves(items) if isinstance(item, Work))
            ir.written_at(node.place.source, *(work.code for work in works))
            return items
        stmt = node.stmt if isinstance(node, Opaque) else None
        if stmt is not None and ir.op_name(stmt) == BARRIER and stmt.value.args[0].value != "warp":
            return [Barrier(source=node.place.source)]
        return [*emit_leaf(self.storage, node)]

    def _pipeline(self, loop: Pipeline) -> list[Item]:
        schedule = self._plan.schedules[loop]
        if schedule.order is None:
            return in_written_order(self.storage, loop, schedule, self._node)
        return Expander(self._bodies.of(loop), schedule).items()

    def _control(self, node: Block) -> list[Item]:
        header, program = self.storage.in_own_registers(node, node.header), self._plan.program
        diverges, facts = program.uniformity.diverges(node), program.kernel.facts
        certain = isinstance(header, tirx.For) and not facts.unproved(header.extent > 0)
        item = Nested(header, tuple(map(self.block, node.bodies)), diverges, certain)
        test = Work(tirx.Evaluate(0), node.effects.accesses, node)
        if diverges and isinstance(node, Loop):
            # Threads that have trip counts of their own, and do nothing together, may drift apart.
            together = barriers([item]) or any(map(is_tile_level, walk([node])))
            return [item if together else as_one(item)]
        if diverges and isinstance(node, Branch) and node.sides_meet:
            with blaming(node.place.source, node.inner_effects.buffers):
                return [test, self.placer.users_own(item)]
        return [test, item] if any(access.in_memory for access in test.touches) else [item]
