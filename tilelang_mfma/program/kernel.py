"""One `T.Kernel`: its threads, its buffers and its annotations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import tilelang
from tilelang.ir import get_stmt_span
from tilelang.layout import Layout
from tvm import tirx
from tvm.ir import Range

from tilelang_mfma.arch import ALIGNMENT, MAX_THREADS, WAVE, Arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import FLOAT4
from tilelang_mfma.device.helpers import IMPORT
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.call import GEMMS
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.errors import Foreign
from tilelang_mfma.program.facts import Facts

ROOT = "tilelang_root"
LAYOUTS, SAFE_VALUES, REDUCERS = "layout_map", "safe_value_map", "reducer_info_v2"
_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
_SCOPES = (
    "global",
    "shared",
    "shared.dyn",
    "local",
    "local.var",
    "local.fragment",
    "local.reducer",
)
_LIBRARY = Path(tilelang.__file__).parent


@dataclass(frozen=True, eq=False)
class Kernel:
    arch: Arch
    launch: tirx.AttrStmt
    root: tirx.SBlock
    """With the buffers and the annotations of the blocks within it."""
    thread: tirx.Var
    threads: int
    asked_threads: int
    """Fewer than `threads` where a GEMM has the user's made up to a wave."""
    rows: tuple[tirx.Var, ...]
    """`threadIdx.y` and `.z`, where they pick tiles. Each row of threads is then a team."""
    positions: tuple[tirx.Var, ...]
    """The workgroup's and the thread's indices."""
    most_workgroups: int
    tensors: tuple[tirx.Var, ...]
    """The arguments that it uses."""
    overlapping: frozenset[tirx.Var]
    """Global storage of which any two may be the same memory."""
    realigned: tuple[tirx.Var, ...]
    """Arguments that it cannot change, and which the host copies if they start within a dword."""
    aligned: frozenset[tirx.Var]
    """Global storage that is known to start at a whole dword."""
    layouts: Mapping[tirx.Var, Layout]
    safe_values: Mapping[tirx.Var, Any]
    facts: Facts
    settings: Mapping[str, Any]
    """TileLang's pass configuration."""

    def changed_by(self, effects: Effects) -> frozenset[tirx.Var]:
        """The storage that may hold something else afterwards."""
        return _changed(effects, self.overlapping)

    def layout_of(self, buffer: tirx.Buffer) -> Layout | None:
        """The user's, which may have been given for another shape of the same storage."""
        layout = self.layouts.get(buffer.data)
        if layout is None or list(map(int, layout.get_input_shape())) == [*ir.shape_of(buffer)]:
            return layout
        if prod(map(int, layout.get_input_shape())) != prod(ir.shape_of(buffer)):
            raise Foreign(f"{buffer.name} has the layout of a view of another dtype")
        return layout.reshape(buffer.shape)

    def is_plain_tensor(self, buffer: tirx.Buffer) -> bool:
        """Whether our helpers can address it, and give what a read beyond it should."""
        simple = buffer.data not in self.safe_values and ir.is_zero(buffer.elem_offset)
        return bool(ir.is_global(buffer) and simple and buffer.shape)


def _changed(effects: Effects, overlapping: frozenset[tirx.Var]) -> frozenset[tirx.Var]:
    return effects.writes | overlapping if effects.writes & overlapping else effects.writes


def source_of(stmt: tirx.Stmt) -> str:
    """`file:line`, if the statement is known to come from the user's own source."""
    span = get_stmt_span(stmt)
    ours = span is not None and not Path(span.source_name.name).is_relative_to(_LIBRARY)
    return f"{span.source_name.name}:{span.line}" if ours else ""


def read_kernel(
    launch: tirx.AttrStmt, function: tirx.PrimFunc, arch: Arch, settings: Mapping[str, Any]
) -> Kernel:
    launch, asked = _one_row(launch)
    axes = _axes(launch)
    blocks = ir.nodes(launch, tirx.SBlock)
    if not blocks or blocks[-1].name_hint != ROOT or any(b.match_buffers for b in blocks):
        raise Foreign("it is not made of plain blocks")
    allocated = [buffer for block in blocks for buffer in block.alloc_buffers]
    annotations: dict[str, Any] = {}
    for key, value in (item for block in blocks for item in block.annotations.items()):
        merges = isinstance(value, Mapping)
        if key != IMPORT or IMPORT in blocks[-1].annotations:  # Inner imports stay where they are.
            annotations[key] = {**annotations.get(key, {}), **value} if merges else value
    effects = Effects.of(launch)
    for buffer in (*allocated, *effects.buffers):
        static = ir.is_global(buffer) or all(isinstance(n, tirx.IntImm) for n in buffer.shape)
        whole_bytes = buffer.dtype.lanes == 1 and buffer.dtype.bits % 8 == 0
        if not (
            static and (whole_bytes or str(buffer.dtype) == FLOAT4) and buffer.scope() in _SCOPES
        ):
            raise Foreign(f"{buffer.name} is no array of whole bytes of a fixed size")

    facts = Facts(_assumptions(blocks[-1].body))
    for buffer in function.buffer_map.values():
        for size in (*buffer.shape, *buffer.strides):
            if isinstance(size, tirx.Var):
                facts.limit(size, 0, (1 << size.dtype.bits - 1) - 1)
    for axis in axes.values():
        facts.declare(axis.node.var, 0, axis.value)

    every_block = ir.nodes(function.body, tirx.SBlock)
    everywhere = [block.annotations for block in every_block]
    parameters = {buffer.data for buffer in function.buffer_map.values()}
    tensors = dict.fromkeys(a.storage for a in effects.accesses if a.scope == "global")
    restricted = not any("tl.non_restrict_params" in a for a in everywhere)
    workspaces = {buffer.data for block in every_block for buffer in block.alloc_buffers}
    overlapping = frozenset(() if restricted and parameters | workspaces >= {*tensors} else tensors)
    changed = _changed(effects, overlapping)
    narrow = {b.data for b in function.buffer_map.values() if ir.element_size(b) < ALIGNMENT}
    realigned = tuple(data for data in tensors if data in narrow - changed)
    return Kernel(
        arch=arch,
        launch=launch,
        root=ir.with_block(blocks[-1], alloc_buffers=allocated, annotations=annotations),
        thread=axes[_AXES[0]].node.var,
        threads=int(axes[_AXES[0]].value),
        asked_threads=asked,
        rows=tuple(axes[t].node.var for t in _AXES[1:] if t in axes and int(axes[t].value) > 1),
        positions=tuple(axis.node.var for axis in axes.values()),
        most_workgroups=prod(facts.bounds(a.value)[1] for t, a in axes.items() if t not in _AXES),
        tensors=tuple(data for data in tensors if data in parameters),
        overlapping=overlapping,
        realigned=realigned,
        aligned=frozenset(parameters - narrow | workspaces | {*realigned}),
        layouts={k: v for a in everywhere for k, v in a.get(LAYOUTS, {}).items()},
        safe_values=safe_values(function),
        facts=facts,
        settings=settings,
    )


def safe_values(function: tirx.PrimFunc) -> dict[tirx.Var, Any]:
    """What a read beyond a buffer gives, where that is not zero."""
    blocks = ir.nodes(function.body, tirx.SBlock)
    return {k: v for block in blocks for k, v in block.annotations.get(SAFE_VALUES, {}).items()}


def _axes(launch: tirx.Stmt) -> dict[str, tirx.AttrStmt]:
    return {s.node.thread_tag: s for s in ir.nodes(launch, tirx.AttrStmt) if ir.is_launch(s)}


def _one_row(launch: tirx.AttrStmt) -> tuple[tirx.AttrStmt, int]:
    """Make the threads one row, so that all share a tile, and at least a wave if they multiply.

    Also returns how many of that row's threads the user asked for.
    """
    axes = [axis for tag in _AXES if (axis := _axes(launch).get(tag)) is not None]
    if not axes or not all(isinstance(axis.value, tirx.IntImm) for axis in axes):
        raise Foreign("its number of threads is not a constant")
    total, row = prod(int(axis.value) for axis in axes), int(axes[0].value)
    if total > MAX_THREADS:
        raise ValueError(
            f"the kernel has {total} threads, but a workgroup has at most {MAX_THREADS}: lower "
            "`threads` in T.Kernel"
        )
    calls = ir.nodes(launch, tirx.Call)
    tile_level = [call for call in calls if ir.op_name(call) == "tl.region"]
    tile_level += [f for f in ir.nodes(launch, tirx.For) if f.kind == tirx.ForKind.PARALLEL]
    count = max(total, WAVE) if any(ir.op_name(call) in GEMMS for call in calls) else total
    if total > row and any(ir.mentions(n, [a.node.var for a in axes[1:]]) for n in tile_level):
        if row % WAVE and WAVE % row:
            raise Foreign("its rows of threads straddle waves")
        return launch, row
    if count == row or not tile_level:
        return launch, row
    flat, place, values = tirx.Var("tx", "int32"), 1, {}
    for axis in axes:
        values[axis.node.var] = flat // place % axis.value
        place *= int(axis.value)

    def relaunch(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        if not ir.is_launch(stmt) or stmt.node.thread_tag not in _AXES:
            return None
        first = stmt.node.thread_tag == _AXES[0]
        variable, extent = (flat, count) if first else (stmt.node.var, 1)
        axis = tirx.IterVar(Range(0, extent), variable, stmt.node.iter_type, stmt.node.thread_tag)
        body = ir.substitute(stmt.body, values) if first else stmt.body
        return tirx.AttrStmt(axis, stmt.attr_key, as_expr(extent), body)

    return ir.rewrite(launch, relaunch, "AttrStmt"), total


def _assumptions(body: tirx.Stmt) -> Iterator[tirx.PrimExpr]:
    """What holds for all of the kernel's work: a `T.assume` ahead of it, or an `if` around it."""
    stmt, *rest = [s for s in ir.statements(body) if not isinstance(s, tirx.Bind)] or [body]
    if isinstance(stmt, tirx.AttrStmt):
        if stmt.attr_key == "tl.assume" and not Effects.of(stmt.node).accesses:
            yield stmt.node
        yield from _assumptions(stmt.body)
    elif isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None and not rest:
        effects = Effects.of(stmt.condition)
        if not effects.accesses and not effects.calls:
            yield stmt.condition
        yield from _assumptions(stmt.then_case)
