"""The rules that each stage's result keeps. A kernel that breaks one shows a fault of ours."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.plan.pipelines import Pipeline, Remainder
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.launch import AXES, ROOT, axes_of
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Gemm,
    Map,
    Node,
    Opaque,
    is_tile_level,
    scratch_of,
    walk,
)
from tilelang_mfma.program.thread_group import ThreadGroup
from tilelang_mfma.schedule.orders import PING_PONG
from tilelang_mfma.tools.stages.playing import BrokenStage, play, require


def check_tir(launch: tirx.Stmt) -> None:
    blocks = ir.nodes(launch, tirx.SBlock)
    require(any(block.name_hint == ROOT for block in blocks), "the launch has no root block")
    require(not any(block.match_buffers for block in blocks), "a T.match_buffer is left")


def check_program(program: Program) -> None:
    kernel = program.kernel
    sizes = Effects.of(*(n for b in kernel.buffers for n in (*b.shape, *b.strides))).variables
    outside = {*tirx.analysis.undefined_vars(kernel.launch), *kernel.positions, *sizes}
    _check_nodes(program.nodes, ThreadGroup.of(0, kernel.threads), outside)


def _check_nodes(nodes: Sequence[Node], group: ThreadGroup, known: set[tirx.Var]) -> None:
    """Checks that threads and variables come from the enclosing scope, and no operator is left."""
    for node in nodes:
        members, code = node.place.group.members, _code_of(node)
        is_within = members <= group.members or not is_tile_level(node)  # Else it is only a bound.
        _require(node, members and is_within, "its threads are not its block's")
        _require(node, not any(map(_is_operator, ir.nodes(code))), "it holds a tile operator")
        own = {*ir.defined(code), *(node.variables if isinstance(node, Map) else ())}
        for variable in node.effects.variables - known - own:
            _require(node, str(variable.dtype) == "handle", f"{variable.name} is not defined")
        if isinstance(node, Gemm):
            held = [r for r in node.call.operands if not ir.is_shared(r.buffer)] + [node.call.c]
            _require(
                node, all(r.in_registers and r.whole for r in held), "an operand is not staged"
            )
        for body in node.bodies if isinstance(node, Block) else ():
            _check_nodes(body, node.place.group, known | own)
        known = known | own if isinstance(node, Opaque) else known


def check_plan(plan: Plan) -> None:
    check_program(Program(**{**vars(plan.program), "nodes": plan.nodes}))
    kernel = plan.program.kernel
    require(plan.lds_bytes <= plan.budget.lds_bytes, "the plan's LDS exceeds its budget")
    for (a, first), (b, second) in combinations(plan.spaces.items(), 2):
        together = first.life.start < second.life.stop and second.life.start < first.life.stop
        require(not (together and first.meets(second)), f"{a.name} and {b.name} overlap in LDS")
    for at, node in enumerate(walk(plan.nodes)):
        tiles = {a.storage for a in node.effects.accesses if a.in_lds} - {*kernel.dynamic_tiles}
        for data in tiles | {b.data for b in [scratch_of(node)] if b is not None}:
            is_live = data in plan.spaces and at in plan.spaces[data].life
            _require(node, is_live, f"{data.name} has no LDS here")
        _require(node, {*node.effects.fragments} <= {*plan.fragments}, "a fragment has no layout")
        if isinstance(node, Map):
            _require(node, node.layout is not None, "it has no layout")
        elif isinstance(node, Gemm):
            tiling, call = node.tiling, node.call
            if tiling is None:
                raise BrokenStage("a GEMM has no tiling")
            needs = [(r, tiling.operand(i)) for i, r in enumerate(call.operands) if r.in_registers]
            for region, layout in (*needs, (call.c, tiling.c)):
                fits = plan.fragments[region.buffer] == layout
                _require(node, fits, f"its tiling needs {region.buffer.name} in another layout")
        elif isinstance(node, Pipeline) and not isinstance(node, Remainder):
            read = Effects.of(*(copy.body.value for copy in node.copies)).reads
            changed = kernel.changed_by(node.inner_effects)
            _require(node, not read & changed, "it prefetches what it may write")


def check_schedules(plan: Plan) -> None:
    for loop in (node for node in walk(plan.nodes) if isinstance(node, Pipeline)):
        _require(loop, loop in plan.schedules, "it has no schedule")
        schedule = plan.schedules[loop]
        _require(loop, schedule.reason, "its schedule has no reason")
        if schedule.order:
            _require(loop, not loop.obstacle, f"it is reordered, although {loop.obstacle}")
            for count in (1, loop.buffers + 2):
                play(schedule.steps, schedule.order, schedule.kind == PING_PONG, count)


def check_thread(launch: tirx.Stmt) -> None:
    found, thread = ir.nodes(launch), axes_of(launch)[AXES[0]].variable
    require(not any(map(_is_operator, found)), "a tile operator is left")
    accesses = (n for n in found if isinstance(n, tirx.BufferLoad | tirx.BufferStore))
    require(not any(ir.is_fragment(access.buffer) for access in accesses), "a fragment is left")
    for branch in (n for n in found if isinstance(n, tirx.IfThenElse)):
        if ir.mentions(branch.condition, [thread]):
            sides = (branch.then_case, branch.else_case or tirx.Evaluate(0))
            first, second = (any(map(is_barrier, ir.nodes(s, tirx.Evaluate))) for s in sides)
            require(first == second, f"only some threads meet a barrier, under {branch.condition}")


def is_barrier(stmt: tirx.Stmt) -> bool:
    return helpers.BARRIER.is_called_by(stmt) or helpers.BARRIER_AFTER_LDS.is_called_by(stmt)


def _is_operator(code: Any) -> bool:
    if isinstance(code, tirx.For):
        return bool(code.kind == tirx.ForKind.PARALLEL)
    return isinstance(code, tirx.Evaluate) and ir.op_name(code).startswith("tl.tileop.")


def _code_of(node: Node) -> tirx.Stmt:
    fields = (getattr(node, name, None) for name in ("stmt", "body", "header"))
    return next((code for code in fields if code is not None), tirx.Evaluate(0))


def _require(node: Node, holds: object, fault: str) -> None:
    require(holds, f"a {type(node).__name__} at {node.place.source or 'an unknown line'}: {fault}")
