"""Finds whether some workgroups have more iterations than others, as under a causal mask.

The chip starts workgroups in order as compute units come free. If the longest come last, the other
units idle while they finish, so such a grid is renumbered to start with them.
"""

from __future__ import annotations

from collections.abc import Mapping

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import ATOMICS
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Gemm, Loop, Opaque, effects_of, walk


def longest_first(program: Program) -> tuple[tirx.Var, bool] | None:
    """Finds the grid's axis along which the first GEMM's trip count changes, and if it rises."""
    kernel, nodes = program.kernel, list(walk(program.nodes))
    loops = [node for node in nodes if isinstance(node, Loop)]
    # Workgroups that wait for one another may count on their order, and imported C++ may wait.
    waits = effects_of(program.nodes).calls & {*ATOMICS, "tl.sync_grid"}
    if waits or kernel.imported or kernel.most_workgroups <= kernel.arch.compute_units:
        return None
    if any(isinstance(loop.header, tirx.While) for loop in loops):
        return None
    binds = (n.stmt for n in nodes if isinstance(n, Opaque) and isinstance(n.stmt, tirx.Bind))
    names = {bind.var: bind.value for bind in binds}
    axes = [axis for axis in kernel.positions if axis not in (kernel.thread, *kernel.rows)]
    for loop in (loop for loop in loops if any(isinstance(n, Gemm) for n in walk([loop]))):
        trends = {axis: _trends(loop.header.extent, axis, names) for axis in axes}
        return next(((axis, 1 in found) for axis, found in trends.items() if len(found) == 1), None)
    return None


def _trends(
    value: tirx.PrimExpr, axis: tirx.Var, names: Mapping[tirx.Var, tirx.PrimExpr]
) -> set[int]:
    """Collects 1 if the value may rise along the axis, and -1 if it may fall."""
    if isinstance(value, tirx.Var):
        own = {1} if value.same_as(axis) else set()
        return _trends(names[value], axis, names) if value in names else own
    found: set[int] = set()
    for part, scale in ir.summands(value):
        if isinstance(part, tirx.Var):
            inner = _trends(part, axis, names)
        elif isinstance(part, tirx.Min | tirx.Max):
            inner = _trends(part.a, axis, names) | _trends(part.b, axis, names)
        elif isinstance(part, tirx.FloorDiv) and isinstance(part.b, tirx.IntImm):
            inner = _trends(part.a * part.b, axis, names)
        else:
            varies = any(_trends(name, axis, names) for name in ir.nodes(part, tirx.Var))
            inner = {1, -1} if varies else set()
        found |= {trend if scale > 0 else -trend for trend in inner}
    return found
