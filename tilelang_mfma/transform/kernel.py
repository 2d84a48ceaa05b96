"""One `T.Kernel`: its threads, its buffers, and what is known about its variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from tilelang.layout import Layout
from tvm import arith, tirx
from tvm.ir import Range

from tilelang_mfma.arch import MAX_THREADS, Arch
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.tileop.call import is_fragment
from tilelang_mfma.transform import ir

ROOT = "tilelang_root"
LAYOUTS = "layout_map"
_BY_INDEX = {
    f"tl.tileop.{name}"
    for name in ("copy", "async_copy", "fill", "gemm", "gemm_blockscaled", "atomicadd", "transpose")
}
"""The tile operators that are known to go through a buffer's layout, unlike a scan."""
_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


def is_launch(stmt: Any) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent"


def _launches(kernel: tirx.Stmt) -> dict[str, tirx.AttrStmt]:
    return {s.node.thread_tag: s for s in ir.nodes(kernel, tirx.AttrStmt) if is_launch(s)}


def thread_indices(kernel: tirx.Stmt) -> set[tirx.Var]:
    launches = filter(is_launch, ir.nodes(kernel, tirx.AttrStmt))
    return {s.node.var for s in launches if s.node.thread_tag in _AXES}


def with_block(block: tirx.SBlock, **changes: Any) -> tirx.SBlock:
    names = ("iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers")
    fields = {name: getattr(block, name) for name in (*names, "match_buffers", "annotations")}
    return tirx.SBlock(**fields | changes)


def flatten_threads(kernel: tirx.Stmt) -> tirx.Stmt:
    """Make a block of several dimensions one row of threads, so that all of them share a tile.

    Where tiles are picked by `threadIdx.y` or `.z`, each row of the block is a team of its own.
    """
    launches = [_launches(kernel).get(tag) for tag in _AXES]
    present = [launch for launch in launches if launch is not None]
    total = 1
    for launch in present:
        total *= int(launch.value)
    if total > MAX_THREADS:
        raise ValueError(
            f"the kernel has {total} threads, but a workgroup has at most {MAX_THREADS}: lower "
            "`threads` in T.Kernel"
        )
    higher = [launch.node.var for launch in present[1:]]
    tile_level = [c for c in ir.nodes(kernel, tirx.Call) if ir.op_name(c) == "tl.region"]
    tile_level += [f for f in ir.nodes(kernel, tirx.For) if f.kind == tirx.ForKind.PARALLEL]
    if total == int(present[0].value) or any(ir.mentions(node, higher) for node in tile_level):
        return kernel
    flat, place, values = tirx.Var("tx", "int32"), 1, {}
    for launch in present:
        values[launch.node.var] = flat // place % launch.value
        place *= int(launch.value)

    def relaunch(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        if not is_launch(stmt) or stmt.node.thread_tag not in _AXES:
            return None
        first = stmt.node.thread_tag == _AXES[0]
        variable, extent = (flat, total) if first else (stmt.node.var, 1)
        axis = tirx.IterVar(Range(0, extent), variable, stmt.node.iter_type, stmt.node.thread_tag)
        body = ir.substitute(stmt.body, values) if first else stmt.body
        return tirx.AttrStmt(axis, stmt.attr_key, as_expr(extent), body)

    return ir.rewrite(kernel, relaunch, "AttrStmt")


def _assumptions(body: tirx.Stmt) -> Iterator[tirx.PrimExpr]:
    """What `T.assume` says ahead of any work, and so of the whole kernel."""
    for stmt in ir.statements(body):
        if isinstance(stmt, tirx.AttrStmt):
            if stmt.attr_key == "tl.assume" and not ir.Effects.of(stmt.node).accesses:
                yield stmt.node
            yield from _assumptions(stmt.body)
        if not isinstance(stmt, tirx.Bind):
            return


class Kernel:
    def __init__(self, stmt: tirx.Stmt, arch: Arch, function: tirx.PrimFunc) -> None:
        self.arch = arch
        launches = _launches(stmt)
        self.thread: tirx.Var = launches[_AXES[0]].node.var
        self.threads = int(launches[_AXES[0]].value)
        self.varying = {self.thread}
        """Variables whose value may differ between threads."""
        self.rows_of_threads = any(int(launches[t].value) > 1 for t in _AXES[1:] if t in launches)
        blocks = ir.nodes(stmt, tirx.SBlock)
        self.root: tirx.SBlock = next(
            block for block in reversed(blocks) if block.name_hint == ROOT
        )
        self.buffers: list[tirx.Buffer] = [b for block in blocks for b in block.alloc_buffers]
        self.added: list[tirx.Buffer] = []
        """What the passes allocate."""

        self.layouts: dict[tirx.Var, Layout] = {}
        """The user's, by storage."""
        for block in blocks:
            self.layouts.update(block.annotations.get(LAYOUTS, {}))
        annotated = {
            key for block in ir.nodes(function.body, tirx.SBlock) for key in block.annotations
        }
        self.has_safe_values = "safe_value_map" in annotated
        self.tensors_may_overlap = "tl.non_restrict_params" in annotated

        effects = ir.Effects.of(stmt)
        parameters = {buffer.data for buffer in function.buffer_map.values()}
        self.tensors = list(dict.fromkeys(b.data for b in effects.buffers if b.data in parameters))
        """The arguments that it uses."""
        views: dict[tirx.Var, set[tirx.Buffer]] = defaultdict(set)
        for buffer in (*self.buffers, *effects.buffers):
            views[buffer.data].add(buffer)
        foreign = (
            c
            for c in ir.nodes(stmt, tirx.Call)
            if ir.op_name(c).startswith("tl.tileop.") and ir.op_name(c) not in _BY_INDEX
        )
        raw = {b.data for b in ir.Effects.of(*foreign).buffers if not is_fragment(b)}
        self._pinned = (
            raw | effects.pointers | {data for data, seen in views.items() if len(seen) > 1}
        )

        self._analyzer = arith.Analyzer()
        for launch in launches.values():
            self.declare(launch.node.var, 0, launch.value)
        for loop in reversed(ir.nodes(stmt, tirx.For)):
            self.declare(loop.loop_var, loop.min, loop.extent)
        for buffer in function.buffer_map.values():
            for size in (*buffer.shape, *buffer.strides):
                if isinstance(size, tirx.Var):
                    self._analyzer.update(
                        size, arith.ConstIntBound(0, (1 << size.dtype.bits - 1) - 1), True
                    )
        self._assumed = tirx.all(tirx.const(True), *_assumptions(self.root.body))

        grid = (launch.value for tag, launch in launches.items() if tag not in _AXES)
        self.positions = [launch.node.var for launch in launches.values()]
        """The workgroup's and the thread's indices."""
        self.most_workgroups = prod(self.bounds(extent)[1] for extent in grid)

    def declare(self, variable: tirx.Var, start: Index, extent: Index) -> None:
        """Make a loop's range known."""
        low = self.bounds(start)[0]
        high = self.bounds(as_expr(start) + extent - 1)[1]
        self._analyzer.update(variable, arith.ConstIntBound(low, max(low, high)), True)

    def bounds(self, value: Index) -> tuple[int, int]:
        found = self._analyzer.const_int_bound(as_expr(value))
        return int(found.min_value), int(found.max_value)

    def simplify(self, value: Index) -> Index:
        if isinstance(value, int):
            return value
        with self._analyzer.constraint_scope(self._assumed):
            simple = self._analyzer.simplify(value)
        return simple.value if isinstance(simple, tirx.IntImm) else simple

    def unproved(self, *conditions: Any) -> list[tirx.PrimExpr]:
        """The conditions that may fail."""
        simple = (self.simplify(c if isinstance(c, int) else tirx.convert(c)) for c in conditions)
        return [
            tirx.const(False) if isinstance(c, int) else c
            for c in simple
            if not isinstance(c, int) or not c
        ]

    def allocate(self, name: str, shape: Sequence[int], dtype: Any, scope: str) -> tirx.Buffer:
        self.added.append(tirx.decl_buffer(tuple(shape), dtype, name, scope=scope))
        return self.added[-1]

    def layout_of(self, buffer: tirx.Buffer) -> Layout | None:
        """The user's, which may have been given for another view of the same storage."""
        layout = self.layouts.get(buffer.data)
        if layout is not None and [*map(int, layout.get_input_shape())] != [
            *map(int, buffer.shape)
        ]:
            return layout.reshape(buffer.shape)
        return layout

    def movable(self, buffer: tirx.Buffer) -> bool:
        """Whether every access to it is in sight, so that we may change how it is stored."""
        sized = ir.static_shape(buffer) is not None
        return (
            buffer.data not in self._pinned
            and sized
            and (ir.has_whole_bytes(buffer) or is_fragment(buffer))
        )
