"""The text forms of a `Program` and of a `Plan`: the buffers, then a line for each node."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.exchange import Shuffle
from tilelang_mfma.plan.budget import Concession, registers
from tilelang_mfma.plan.pipelines import Pipeline, Remainder
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.copies import Copy, Fetch
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.launch import AXES, axes_of
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Convert,
    Exchange,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    Reduce,
    Scan,
    effects_of,
)


def program_text(program: Program) -> str:
    buffers = (b for b in effects_of(program.nodes).buffers if not ir.is_global(b))
    declared = [
        f"{b.scope().removesuffix('.dyn').removeprefix('local.')} {_declaration(b)}"
        for b in buffers
    ]
    return "\n".join([_launch(program.kernel), *declared, *_lines(program.nodes, lambda _: ())])


def plan_text(plan: Plan) -> str:
    budget, shared_by = plan.budget, plan.budget.occupancy or plan.budget.target
    names = {layout: buffer.name for buffer, layout in reversed([*plan.fragments.items()])}
    lines = [
        _launch(plan.program.kernel),
        f"budget: {budget.registers} registers, and {budget.lds_bytes} bytes of LDS"
        + f", for {shared_by} workgroups" * bool(budget.occupancy or shared_by > 1),
        *(f"concession: {c.value}" for c in Concession if c in budget.concessions),
    ]
    for buffer, layout in plan.fragments.items():
        count = registers([layout.registers], ir.element_size(buffer))
        lines.append(f"fragment {_declaration(buffer)} in {count} registers: {_layout(layout)}")
    for data, space in sorted(plan.spaces.items(), key=lambda item: item[1].bytes.start):
        line = f"LDS {space.bytes.start}:{space.bytes.stop} {data.name}"
        if (tile := plan.tiles.get(data)) is not None:
            line += f": {tile.dtype}{list(tile.shape)}"
            line += ", by columns" * bool(tile.layout and tile.layout.transposed)
            if tile.layout and any(tile.layout.masks):
                line += f", swizzle {list(tile.layout.masks)}"
        lines.append(line)
    return "\n".join([*lines, *_lines(plan.nodes, lambda node: _decisions(node, names))])


def brief(code: Any) -> str:
    """Writes an expression or a statement on one line, much as the user would."""
    if isinstance(code, tirx.SeqStmt):
        return "; ".join(map(brief, code.seq))
    if isinstance(code, tirx.BufferStore):
        return f"{brief(ir.load(code.buffer, code.indices))} = {brief(code.value)}"
    if isinstance(code, tirx.Bind):
        return f"{code.var.name} = {brief(code.value)}"
    if isinstance(code, tirx.IfThenElse):
        other = "" if code.else_case is None else f" else ({brief(code.else_case)})"
        return f"{header(code)} ({brief(code.then_case)}){other}"
    if isinstance(code, tirx.For | tirx.While | tirx.AttrStmt):
        return f"{header(code)} ({brief(code.body)})"
    text = str(code.value if isinstance(code, tirx.Evaluate) else code)
    text = re.sub(r"\bT\.float\d+\(([^()]*)\)", r"\1", text)
    text = re.sub(r'\bT\.Cast\("(\w+)", ', r"\1(", text)
    return " ".join(re.sub(r"\bT\.", "", text).split())


def header(stmt: tirx.Stmt) -> str:
    if isinstance(stmt, tirx.For):
        start = "" if ir.is_zero(stmt.min) else f"{brief(stmt.min)} + "
        return f"for {stmt.loop_var.name} in {start}range({brief(stmt.extent)})"
    if isinstance(stmt, tirx.AttrStmt):
        return f"with {stmt.attr_key}"
    return f"{'while' if isinstance(stmt, tirx.While) else 'if'} {brief(stmt.condition)}"


def _launch(kernel: Kernel) -> str:
    axes = (axis for tag, axis in sorted(axes_of(kernel.launch).items()) if tag not in AXES)
    grid = ", ".join(f"{axis.variable.name} < {brief(axis.extent)}" for axis in axes)
    return f"kernel on {kernel.arch.name}: {grid}, {kernel.threads * kernel.row_count} threads"


def _declaration(buffer: tirx.Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{', '.join(map(brief, buffer.shape))}]"


def _layout(layout: Distribution) -> str:
    """Lists each axis's digits upwards: `r4` is 4 registers, `t4/16` is thread // 16 % 4."""
    axes = (
        " ".join(f"t{d.size}/{d.stride}" if d.stride else f"r{d.size}" for d in axis.digits)
        for axis in layout.axes
    )
    return " × ".join(f"({axis})" for axis in axes) or "()"


def _lines(nodes: Sequence[Node], notes: Callable[[Node], Sequence[str]]) -> Iterator[str]:
    for node in nodes:
        group = node.place.group
        threads = [f"threads {run.start}:{run.stop}" for run in group.runs] * (not group.everyone)
        remarks = ", ".join([*threads, *notes(node)])
        yield _statement(node) + f"  # {remarks}" * bool(remarks)
        for side, body in enumerate(node.bodies if isinstance(node, Block) else ()):
            yield from ["else:"] * bool(side and body)
            yield from (f"  {line}" for line in _lines(body, notes))


def _statement(node: Node) -> str:
    if isinstance(node, Block):
        stages = node.stages if isinstance(node, Loop) else 0
        is_asked = isinstance(node, Loop) and stages and not node.is_implied
        return header(node.header) + f", num_stages={stages}" * bool(is_asked) + ":"
    if isinstance(node, Opaque):
        return brief(node.stmt)
    if isinstance(node, Fetch):
        return f"start the loads of {node.copy.target.buffer.name}"
    if isinstance(node, Convert):
        return f"convert {node.target.name} = {node.source.name}"
    if isinstance(node, Gemm):
        call = node.call
        a, b, *scales = map(_region, call.operands)
        sign = "=" if isinstance(call.clear, int) and call.clear else "+="
        text = f"{a}{'.T' * call.transposed[0]} @ {b}{'.T' * call.transposed[1]}"
        return f"gemm {_region(call.c)} {sign} {text}" + "".join(f", by {s}" for s in scales)
    assert isinstance(node, Map)
    spans = zip(node.variables, node.extents, strict=True)
    over = ", ".join(f"{variable.name} < {brief(extent)}" for variable, extent in spans)
    if isinstance(node, Reduce):
        kind = "cum" * isinstance(node, Scan) + node.kind
        return f"{kind} over {node.variables[node.dim].name}, {over}: {brief(node.body)}"
    return f"{'copy' if isinstance(node, Copy) else 'map'} {over}: {brief(node.body)}"


def _region(region: Region) -> str:
    start = f"[{', '.join(map(brief, region.origin))}]"
    return str(region.buffer.name) + start * (not region.whole)


def _decisions(node: Node, names: dict[Distribution, str]) -> list[str]:
    if isinstance(node, Gemm) and (tiling := node.tiling):
        waves = "×".join(map(str, (*tiling.waves, tiling.waves_along_k))).removesuffix("×1")
        return [f"{len(tiling.mfmas())} of {tiling.k_steps[0].instruction.name}", f"{waves} waves"]
    if isinstance(node, Remainder):
        return ["the iterations that are not prefetched"]
    if isinstance(node, Pipeline):
        return [f"{node.buffers} buffers" if node.buffers > 1 else "1 buffer"] + [
            "starts its next run's loads"
        ] * bool(node.successor)
    if isinstance(node, Copy) and node.prefetched:
        return ["prefetched directly" if node.direct else "prefetched in registers"]
    found = [_route(node.exchange)] if isinstance(node, Convert | Reduce) and node.exchange else []
    if isinstance(node, Map) and not isinstance(node, Copy) and (layout := node.layout):
        found.insert(0, f"as {names.get(layout) or _layout(layout)}")
    return found


def _route(exchange: Exchange) -> str:
    return "between lanes" if isinstance(exchange.route, Shuffle) else "through LDS"
