"""Reads one `T.Kernel`: its threads, its buffers and its annotations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import tilelang
from tilelang.ir import get_stmt_span
from tilelang.layout import Layout
from tvm import tirx
from tvm.target import Target

from tilelang_mfma.arch import ALIGNMENT, Arch, target_arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import IMPORT
from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.layout.tir import as_view
from tilelang_mfma.program.allreduce import without_allreduces
from tilelang_mfma.program.effects import Effects, is_arithmetic
from tilelang_mfma.program.facts import Facts
from tilelang_mfma.program.launch import AXES, axes_of, imported_by, one_row

LAYOUTS, SAFE_VALUES, REDUCERS = "layout_map", "safe_value_map", "reducer_info_v2"
OCCUPANCY = "mfma.occupancy"
"""The annotation with the workgroups that the user wants on a compute unit."""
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
    target: Target
    launch: tirx.AttrStmt
    root: tirx.SBlock
    """The root block, with the buffers and the annotations of the blocks within it."""
    thread: tirx.Var
    threads: int
    asked_threads: int
    """The user's count. `threads` is more where it is padded, as to a wave for a GEMM."""
    rows: tuple[tirx.Var, ...]
    """`threadIdx.y` and `.z`, where they pick tiles. Each row is then a thread group."""
    positions: tuple[tirx.Var, ...]
    """The workgroup's and the thread's indices."""
    most_workgroups: int
    buffers: list[tirx.Buffer]
    """The function's parameters, and all that the launch allocates."""
    tensors: tuple[tirx.Var, ...]
    """The arguments that it uses."""
    overlapping: frozenset[tirx.Var]
    """Global storage of which any two may be the same memory."""
    changed: frozenset[tirx.Var]
    """The storage that it may write."""
    realigned: tuple[tirx.Var, ...]
    """Arguments that it cannot change, and which the host copies if they start within a dword."""
    aligned: frozenset[tirx.Var]
    """Global storage that is known to start at a whole dword."""
    layouts: Mapping[tirx.Var, Layout]
    safe_values: Mapping[tirx.Var, Any]
    imported: str
    """The user's C++, from this launch and from the others that share its source file."""
    facts: Facts
    settings: Mapping[str, Any]
    """TileLang's pass configuration."""
    dynamic_tiles: Mapping[tirx.Var, tirx.PrimExpr] = field(default_factory=dict)
    """The bytes of each tile whose size only the launch tells. They follow all others in LDS."""

    @property
    def has_known_grid(self) -> bool:
        return all(isinstance(axis.extent, tirx.IntImm) for axis in axes_of(self.launch).values())

    def resident(self, room: int) -> int:
        """Counts the workgroups that a compute unit runs at a time, if it has room for so many."""
        return max(1, min(room, ceil_div(self.most_workgroups, self.arch.compute_units)))

    def changed_by(self, effects: Effects) -> frozenset[tirx.Var]:
        """Finds the storage that these effects may write, through overlapping tensors too."""
        return _changed(effects, self.overlapping)

    def reallocating(self, new: Mapping[tirx.Buffer, tirx.Buffer]) -> Kernel:
        """Allocates the `new` buffers in place of the old."""
        buffers = [new.get(buffer, buffer) for buffer in self.root.alloc_buffers]
        return replace(self, root=ir.with_block(self.root, alloc_buffers=buffers))

    def layout_of(self, buffer: tirx.Buffer) -> Layout | None:
        """Gives the user's layout, reshaped if it was given for another view of the storage."""
        layout = self.layouts.get(buffer.data)
        if layout is None or list(map(int, layout.get_input_shape())) == [*ir.shape_of(buffer)]:
            return layout
        if prod(map(int, layout.get_input_shape())) == prod(ir.shape_of(buffer)):
            return layout.reshape(buffer.shape)
        if (found := as_view(layout, ir.shape_of(buffer))) is None:
            raise ValueError(
                f"{buffer.name} is a view with wider elements than its layout keeps together: "
                "give the layout to this view, or leave it to us"
            )
        return found

    def copies_of(self, tile: tirx.Var) -> int:
        """Counts a tile's copies. LDS that we add stands in for registers, so each row has one."""
        is_users = any(buffer.data.same_as(tile) for buffer in self.root.alloc_buffers)
        return 1 if is_users else self.row_count

    @property
    def row_count(self) -> int:
        return prod(self._row_counts)

    @property
    def row(self) -> Index:
        """The number of the thread's row."""
        return ir.ravel(self.rows, self._row_counts)

    @property
    def _row_counts(self) -> list[int]:
        return [self.facts.bounds(row)[1] + 1 for row in self.rows]

    def is_plain_tensor(self, buffer: tirx.Buffer) -> bool:
        """Whether our helpers can address it, and give what a read beyond it should."""
        simple = buffer.data not in self.safe_values and ir.is_zero(buffer.elem_offset)
        return bool(ir.is_global(buffer) and simple and buffer.shape)


def _changed(effects: Effects, overlapping: frozenset[tirx.Var]) -> frozenset[tirx.Var]:
    return effects.writes | overlapping if effects.writes & overlapping else effects.writes


def source_of(stmt: tirx.Stmt) -> str:
    """Gives `file:line`, if the statement is known to come from the user's own source."""
    span = get_stmt_span(stmt)
    ours = span is not None and not Path(span.source_name.name).is_relative_to(_LIBRARY)
    return f"{span.source_name.name}:{span.line}" if ours else ""


def read_kernel(
    launch: tirx.AttrStmt,
    function: tirx.PrimFunc,
    target: Target,
    settings: Mapping[str, Any],
    threads: int = 0,
) -> Kernel:
    """Reads a launch. With `threads`, a kernel that has fewer is padded to so many."""
    launch, asked = one_row(without_allreduces(launch), threads)
    axes = axes_of(launch)
    blocks = ir.nodes(launch, tirx.SBlock)
    allocated = [b for block in blocks for b in block.alloc_buffers if b.scope() in _SCOPES]
    annotations: dict[str, Any] = {}
    for key, value in (item for block in blocks for item in block.annotations.items()):
        merges = isinstance(value, Mapping)
        if key != IMPORT or IMPORT in blocks[-1].annotations:  # Inner imports stay where they are.
            annotations[key] = {**annotations.get(key, {}), **value} if merges else value
    effects = Effects.of(launch)
    for buffer in effects.buffers:
        _check_buffer(buffer)
    allocated = [
        b for b in allocated if ir.is_static(b) or ir.is_global(b) or b.data in effects.touches
    ]

    sizes = (n for buffer in function.buffer_map.values() for n in (*buffer.shape, *buffer.strides))
    ranges = {n: (0, (1 << n.dtype.bits - 1) - 1) for n in sizes if isinstance(n, tirx.Var)}
    ranges |= {axis.variable: (0, axis.extent - 1) for axis in axes.values()}
    facts = Facts(_assumptions(blocks[-1].body), ranges)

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
        arch=target_arch(target.attrs),
        target=target,
        launch=launch,
        root=ir.with_block(blocks[-1], alloc_buffers=allocated, annotations=annotations),
        thread=axes[AXES[0]].variable,
        threads=int(axes[AXES[0]].extent),
        asked_threads=asked,
        rows=tuple(axes[t].variable for t in AXES[1:] if t in axes and int(axes[t].extent) > 1),
        positions=tuple(axis.variable for axis in axes.values()),
        most_workgroups=prod(facts.bounds(a.extent)[1] for t, a in axes.items() if t not in AXES),
        buffers=[*function.buffer_map.values(), *allocated],
        tensors=tuple(data for data in tensors if data in parameters),
        overlapping=overlapping,
        changed=changed,
        realigned=realigned,
        aligned=frozenset(parameters - narrow | workspaces | {*realigned}),
        layouts={k: v for a in everywhere for k, v in a.get(LAYOUTS, {}).items()},
        safe_values=safe_values(launch),
        imported=imported_by(function.body),
        facts=facts,
        settings=settings,
    )


def safe_values(launch: tirx.Stmt) -> dict[tirx.Var, Any]:
    """Finds what an out-of-bounds read of each buffer gives, where that is not zero."""
    blocks = ir.nodes(launch, tirx.SBlock)
    return {k: v for block in blocks for k, v in block.annotations.get(SAFE_VALUES, {}).items()}


def _check_buffer(buffer: tirx.Buffer) -> None:
    if buffer.scope() not in _SCOPES:
        raise ValueError(
            f"{buffer.name} is in {buffer.scope()}, which AMD GPUs do not have: use "
            "T.alloc_shared or T.alloc_fragment, and T.sync_threads for a barrier"
        )
    if not (ir.in_memory(buffer) or ir.is_static(buffer)):
        raise ValueError(
            f"{buffer.name} is in registers, but its shape {list(buffer.shape)} is not constant: "
            "give it the largest shape that it needs, or use T.alloc_shared"
        )


def _assumptions(body: tirx.Stmt) -> Iterator[tirx.PrimExpr]:
    """Finds what holds for the whole body: a `T.assume` ahead of it, or an `if` around it."""
    stmt, *rest = [s for s in ir.statements(body) if not isinstance(s, tirx.Bind)] or [body]
    if rest:
        return
    if isinstance(stmt, tirx.AttrStmt):
        if stmt.attr_key == "tl.assume" and not Effects.of(stmt.node).accesses:
            yield stmt.node
        yield from _assumptions(stmt.body)
    elif isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None:
        if is_arithmetic(stmt.condition):
            yield stmt.condition
        yield from _assumptions(stmt.then_case)
