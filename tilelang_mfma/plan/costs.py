"""Roughly how long a piece of elementwise code holds the vector unit. It only guides schedules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import ISSUE_CYCLES, Pace
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.tir import NotConstant, evaluate

_ONE_INSTRUCTION = {f"tirx.{name}" for name in ("exp2", "log2", "rsqrt", "sqrt")}
_FREE = {"tirx.reinterpret", "tirx.fabs", "tirx.likely", "tl.infinity"}
_SERIES = 10
"""Instructions in a division, or in another function of a float. Unproven: `gfx942/attention-128`
is the same at 1."""
_TABLE_ENTRY = 4
"""Instructions in a read of one lane, with its wait states. At 1, `gfx950/256x128-scaled` is
estimated 3% slower."""
_SUMS = (tirx.Add, tirx.Sub)


@dataclass(frozen=True)
class Cost:
    cycles: float = 0
    saving: float = 0
    """From packed float32 instructions."""
    latency: float = 0
    always_packed: bool = False
    """It has arithmetic on narrow floats, which becomes packed float32 instructions."""

    def __truediv__(self, pieces: int) -> Cost:
        return replace(self, cycles=self.cycles / pieces, saving=self.saving / pieces)


def cost_of(code: tirx.Stmt, grid: Mapping[tirx.Var, np.ndarray], pace: Pace) -> Cost:
    """Estimates the cost of code, whose loops' variables have the values in `grid`.

    An operation is done once for each element of the largest array that goes into it. What reads
    none is taken to be worked out before the loop.
    """
    found = ir.nodes(code)
    indices = {ir.id_of(i) for x in found if isinstance(x, tirx.BufferLoad) for i in x.indices}
    sums = (node for node in found if isinstance(node, _SUMS))
    fused = {ir.id_of(s.a if isinstance(s.a, tirx.Mul) else s.b) for s in sums}
    cycles = saving = latency = 0.0
    for node in found:
        if not isinstance(node, tirx.PrimExpr) or ir.id_of(node) in indices:
            continue
        if isinstance(node, tirx.Mul) and ir.id_of(node) in fused:
            continue
        if each := _cycles(node, pace):
            each *= _times(node, grid)
            cycles += each
            if str(node.dtype) == "float32" and isinstance(node, (*_SUMS, tirx.Mul)):
                saving += each / 2
        if helpers.crosses_lanes(node):
            latency = pace.across_lanes
        elif ir.op_name(node) in _ONE_INSTRUCTION:
            latency = max(latency, ISSUE_CYCLES)
    types = {str(node.dtype) for node in found if isinstance(node, (*_SUMS, tirx.Mul))}
    return Cost(cycles, saving, latency, any(t.startswith(("bfloat", "float8")) for t in types))


def _times(node: tirx.PrimExpr, grid: Mapping[tirx.Var, np.ndarray]) -> int:
    def elements(load: tirx.BufferLoad) -> int:
        try:
            return prod(np.unique(evaluate(index, grid)).size for index in load.indices)
        except NotConstant:
            return 1

    inside = ir.nodes(node)
    loads = [elements(load) for load in inside if isinstance(load, tirx.BufferLoad)]
    if isinstance(node, tirx.Call) and str(node.dtype) == "handle":
        return prod(grid[v].size for v in inside if isinstance(v, tirx.Var) and v in grid)
    return max(loads, default=0)


def _cycles(node: tirx.PrimExpr, pace: Pace) -> float:
    dtype = str(node.dtype)
    if isinstance(node, tirx.Var | tirx.IntImm | tirx.FloatImm | tirx.StringImm):
        return 0
    if isinstance(node, tirx.BufferLoad):
        return ISSUE_CYCLES * ir.in_memory(node.buffer)
    if isinstance(node, tirx.Cast):
        return ISSUE_CYCLES * pace.narrowing.get(dtype, 1)
    if isinstance(node, tirx.Call):
        name, is_ours = ir.op_name(node), helpers.called(node) is not None
        if name in _ONE_INSTRUCTION:
            return pace.transcendental
        if helpers.TABLE_ENTRY.is_called_by(node):
            return _TABLE_ENTRY * ISSUE_CYCLES
        is_function = "float" in dtype and name != ir.CHOICE and not is_ours
        return 0 if name in _FREE else ISSUE_CYCLES * (_SERIES if is_function else 1)
    if isinstance(node, tirx.Div) and "float" in dtype:
        return ISSUE_CYCLES * _SERIES
    if dtype == "bfloat16":
        return ISSUE_CYCLES * (1 + pace.narrowing[dtype])
    in_pairs = dtype == "float16" or isinstance(node, tirx.Min | tirx.Max)
    return ISSUE_CYCLES / (1 + in_pairs)
