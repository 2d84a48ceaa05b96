"""Brings a launch to one form: a single root block, and one row of threads where possible."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Range

from tilelang_mfma.arch import MAX_THREADS, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import IMPORT
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.call import GEMMS, text_of

ROOT = "tilelang_root"
AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


class LaunchAxis(NamedTuple):
    tag: str
    variable: tirx.Var
    extent: Any

    def around(self, body: tirx.Stmt) -> tirx.AttrStmt:
        tag, variable, extent = self
        axis = tirx.IterVar(Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
        return tirx.AttrStmt(axis, "thread_extent", as_expr(extent), body)


def _axis(stmt: Any) -> LaunchAxis | None:
    if ir.is_launch(stmt):
        return LaunchAxis(stmt.node.thread_tag, stmt.node.var, stmt.value)
    binds = isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.THREAD_BINDING
    return LaunchAxis(stmt.thread_binding.thread_tag, stmt.loop_var, stmt.extent) if binds else None


def launches_of(function: tirx.PrimFunc) -> list[tirx.AttrStmt]:
    """Lists each launch by its outermost axis."""
    found: list[tirx.AttrStmt] = []

    def note(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        if not ir.is_launch(stmt):
            return None
        found.append(stmt)
        return stmt

    ir.rewrite(function.body, note, "AttrStmt", outermost=True)
    return found


def axes_of(launch: tirx.Stmt) -> dict[str, LaunchAxis]:
    return {axis.tag: axis for s in ir.nodes(launch, tirx.AttrStmt) if (axis := _axis(s))}


def imported_by(code: tirx.Stmt) -> str:
    """Gathers the C++ that the code imports."""
    found = ir.nodes(code, tirx.SBlock | tirx.AttrStmt)
    in_blocks = (s.annotations.get(IMPORT, "") for s in found if isinstance(s, tirx.SBlock))
    in_notes = (s.value for s in found if isinstance(s, tirx.AttrStmt) and s.attr_key == IMPORT)
    return "".join(map(text_of, (*in_blocks, *in_notes)))


def with_roots(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives each launch the form that `T.Kernel` makes: its axes, each once, around a root block.

    `T.launch_thread` and `T.thread_binding` can name an axis anywhere, and more than once.
    """

    def rooted(launch: tirx.Stmt) -> tirx.Stmt | None:
        if _axis(launch) is None:
            return None
        every = [axis for s in reversed(ir.nodes(launch, tirx.Stmt)) if (axis := _axis(s))]
        axes, tiles = dict[str, LaunchAxis](), list[tirx.Buffer]()
        for axis in every:
            if not ir.same((first := axes.setdefault(axis.tag, axis)).extent, axis.extent):
                raise ValueError(
                    f"{axis.tag} is bound with the extents {first.extent} and {axis.extent}: give "
                    "T.Kernel the one that it needs, and use that in each binding"
                )

        def unwrap(stmt: Any) -> tirx.Stmt | None:
            if isinstance(stmt, tirx.AllocBuffer) and ir.is_shared(stmt.buffer):
                tiles.append(stmt.buffer)
                return tirx.Evaluate(0)
            return stmt.body if _axis(stmt) else None

        body = ir.rewrite(launch, unwrap, "AttrStmt", "For", "AllocBuffer")
        aliases = (axis for axis in every if axis is not axes[axis.tag])
        body = ir.substitute(body, {axis.variable: axes[axis.tag].variable for axis in aliases})
        is_root = isinstance(body, tirx.SBlockRealize) and body.block.name_hint == ROOT
        root = body.block if is_root else tirx.SBlock([], [], [], ROOT, body)
        root = ir.with_block(root, alloc_buffers=[*root.alloc_buffers, *tiles])
        body = tirx.SBlockRealize([], True, root)
        axes.setdefault(AXES[0], LaunchAxis(AXES[0], tirx.Var("tx", "int32"), 1))
        for axis in reversed(axes.values()):
            body = axis.around(body)
        return ir.written_like(launch, body)

    return ir.rewrite(function, rooted, "AttrStmt", "For", outermost=True)


def thread_axes(launch: tirx.Stmt) -> list[LaunchAxis]:
    """Lists the launch's x, y and z axes, and checks that their extents are constant."""
    axes = [axis for tag in AXES if (axis := axes_of(launch).get(tag)) is not None]
    if not all(isinstance(axis.extent, tirx.IntImm) for axis in axes):
        raise ValueError(
            f"the kernel has {[axis.extent for axis in axes]} threads, which is not a constant: "
            "compile it once for each number"
        )
    return axes


def one_row(launch: tirx.AttrStmt, least: int = 0) -> tuple[tirx.AttrStmt, int]:
    """Flattens the threads into one row that shares tiles, padded to `least` or a GEMM's wave.

    Rows that pick tiles of their own stay, each padded so that it straddles no waves. Also returns
    how many of a row's threads the user asked for.
    """
    axes = thread_axes(launch)
    sizes = [int(axis.extent) for axis in axes]
    total, row = prod(sizes), sizes[0]
    calls = ir.nodes(launch, tirx.Call)
    tile_level = [region for call in calls for region in _shared_regions(call)]
    tile_level += [f for f in ir.nodes(launch, tirx.For) if f.kind == tirx.ForKind.PARALLEL]
    if total > row and any(ir.mentions(n, [a.variable for a in axes[1:]]) for n in tile_level):
        aligned = ceil_div(row, WAVE) * WAVE if row > WAVE else 1 << (row - 1).bit_length()
        joined, count = 1, aligned
    elif tile_level:
        multiplies = any(ir.op_name(call) in GEMMS for call in calls)
        joined, count = len(axes), max(total, least, WAVE * multiplies)
    else:
        joined, count = 1, row
    if (launched := count * prod(sizes[joined:])) > MAX_THREADS:
        padded = f" once each row is made up to {count}" if launched > total else ""
        raise ValueError(
            f"the kernel has {launched} threads{padded}, but a workgroup has at most "
            f"{MAX_THREADS}: lower `threads` in T.Kernel"
        )
    relaunched = launch if count == row else _joined(launch, axes, joined, count)
    return relaunched, prod(sizes[:joined])


def _shared_regions(call: tirx.Call) -> list[tirx.Call]:
    """Lists a tile operator's regions, or none if it touches an array of one thread's."""
    regions = [argument for argument in call.args if ir.op_name(argument) == "tl.region"]
    return [] if any(ir.is_private(region.args[0].buffer) for region in regions) else regions


def _joined(launch: tirx.Stmt, axes: Sequence[LaunchAxis], joined: int, count: int) -> tirx.Stmt:
    """Relaunches with `count` threads along x, in place of the first `joined` axes."""
    flat, place, values = tirx.Var("tx", "int32"), 1, {}
    in_cpp = [f"__builtin_amdgcn_workitem_id_{name}()" for name in "xyz"]
    own_x = in_cpp[0]
    for dim, axis in enumerate(axes[:joined]):
        values[axis.variable] = flat // place % axis.extent
        in_cpp[dim] = f"{own_x} / {place} % {axis.extent}"
        place *= int(axis.extent)
    as_asked = {"threadIdx": in_cpp, "blockDim": [str(axis.extent) for axis in axes]}

    def seeing_asked(source: Any) -> str:
        """Wraps imported C++ in macros, so that it sees the threads that the user asked for."""
        text = text_of(source)
        for name in (name for name in as_asked if re.search(name, text, re.IGNORECASE)):
            text = (
                f'#pragma push_macro("{name}")\n#undef {name}\n'
                f"#define {name} dim3({', '.join(as_asked[name])})\n"
                f'{text}\n#pragma pop_macro("{name}")\n'
            )
        return text

    def relaunch(stmt: Any) -> tirx.Stmt | None:
        if isinstance(stmt, tirx.SBlock):
            notes = {k: seeing_asked(v) if k == IMPORT else v for k, v in stmt.annotations.items()}
            return ir.with_block(stmt, annotations=notes) if IMPORT in notes else None
        if stmt.attr_key == IMPORT:
            return tirx.AttrStmt(0, IMPORT, tirx.StringImm(seeing_asked(stmt.value)), stmt.body)
        if (axis := _axis(stmt)) is None or axis.variable not in values:
            return None
        if axis.tag == AXES[0]:
            return LaunchAxis(AXES[0], flat, count).around(ir.substitute(stmt.body, values))
        return axis._replace(extent=1).around(stmt.body)

    return ir.rewrite(launch, relaunch, "AttrStmt", "SBlock")
