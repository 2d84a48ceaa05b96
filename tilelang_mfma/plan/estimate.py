"""Estimates a plan's cycles from its nodes alone, to weigh one plan against another.

A wave's time is its MFMAs, its other instructions and its waits. The waves on a compute unit fill
each other's waits, until a SIMD, the LDS or the way to memory is full. It is far rougher than the
time model, which needs machine code and arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from math import prod, sqrt

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import (
    BANK_BYTES,
    BYTES_IN_FLIGHT,
    ISSUE_CYCLES,
    LDS_LATENCY,
    MEMORY_LATENCY,
    SIMDS_PER_CU,
    WAVE,
)
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.plan.budget import registers
from tilelang_mfma.plan.costs import cost_of
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.copies import Copy, Fetch
from tilelang_mfma.program.effects import Access, Effects
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import (
    Block,
    Convert,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    Reduce,
    scratch_of,
)

_USUAL_TRIP_COUNT = 16
_USUAL_ROUNDS = 8
"""What a loop or a grid is taken for if only the run knows it: iterations, and workgroups for each
compute unit. A grid is also tried with one. Unproven."""
_LDS_BYTES_A_CYCLE = 32 * BANK_BYTES
_MOVE_CYCLES = 4 * ISSUE_CYCLES
"""To move a vector to memory or from it, with its address and its wait."""
_MISSES = 0.5
"""The share of bytes that come from beyond L2, unless a workgroup streams its own. Without that
exception, `gfx950/decode` gets more threads and is estimated 2% slower."""
_SOFTNESS = 2.5
"""Limits that are near each other add up as a norm of this order. Unproven."""


@dataclass(frozen=True)
class _Cycles:
    """One wave's. The first four hold a unit, and the wave only waits in the last."""

    matrix: float = 0
    vector: float = 0
    lds: float = 0
    memory: float = 0
    waiting: float = 0

    def __add__(self, other: _Cycles) -> _Cycles:
        return _Cycles(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> _Cycles:
        return _Cycles(*(cycles * times for cycles in astuple(self)))

    @property
    def alone(self) -> float:
        return self.matrix + self.vector + self.waiting


def launch_cycles(plan: Plan, workgroups: int) -> float:
    """Estimates a compute unit's cycles, if it has room for so many workgroups at a time."""
    kernel = plan.program.kernel
    wave, waves = _block(plan, plan.nodes), ceil_div(plan.budget.threads, WAVE)

    def together(count: int) -> float:
        sharing = ceil_div(count * waves, SIMDS_PER_CU)
        issue = _norm(wave.matrix, wave.vector) * sharing
        return _norm(
            wave.alone, issue * (sharing > 1), wave.lds * waves * count, wave.memory * waves * count
        )

    def grid(each: int) -> float:
        rounds, rest = divmod(each, workgroups)
        return rounds * together(workgroups) + (together(rest) if rest else 0)

    if kernel.has_known_grid:
        return grid(ceil_div(kernel.most_workgroups, kernel.arch.compute_units))
    return sqrt(grid(1) * grid(_USUAL_ROUNDS * workgroups) / workgroups)


def _norm(*limits: float) -> float:
    return float(np.linalg.norm(limits, _SOFTNESS))


def _block(plan: Plan, nodes: Sequence[Node]) -> _Cycles:
    """Adds up the nodes. Loads that follow each other, or that are made early, wait once."""
    found, fetched, is_loading = _Cycles(), set[Node](), False
    for node in (node for node in nodes if not node.place.repeat):
        is_early = node in fetched or (isinstance(node, Copy) and node.prefetched)
        reads = (a for a in node.effects.accesses if a.scope == "global" and not a.writes)
        was_loading, is_loading = is_loading, any(reads) and not is_early
        waits = is_loading and (isinstance(node, Opaque) or not was_loading)
        found += _node(plan, node) + _Cycles(waiting=MEMORY_LATENCY * waits)
        fetched |= {node.copy} if isinstance(node, Fetch) else set()
    return found


def _node(plan: Plan, node: Node) -> _Cycles:
    if isinstance(node, Loop):
        return _iteration(plan, node) * _trip_count(plan, node)
    if isinstance(node, Block):
        # Of two sides, the slower is most likely for a rare case.
        sides = (
            _block(plan, body) for body in node.bodies if any(not n.place.repeat for n in body)
        )
        return min(sides, key=lambda cycles: cycles.alone, default=_Cycles())
    if isinstance(node, Gemm):
        return _gemm(node)
    found = _elementwise(plan, node) if isinstance(node, Map) else _Cycles()
    if isinstance(node, Convert):
        size = node.exchange.source.registers * ir.element_size(node.source)
        found += _moving(2 * size, in_lds=True)
    if scratch_of(node) is not None or any(a.in_lds and a.writes for a in node.effects.accesses):
        found += _Cycles(waiting=LDS_LATENCY * (1 if isinstance(node, Copy) else 2))
    return found


def _trip_count(plan: Plan, loop: Loop) -> int:
    if not isinstance(loop.header, tirx.For):
        return _USUAL_TRIP_COUNT
    fewest, most = plan.program.kernel.facts.bounds(loop.header.extent)
    return max(1, fewest, min(most, _USUAL_TRIP_COUNT))


def _iteration(plan: Plan, loop: Loop) -> _Cycles:
    found = _block(plan, loop.bodies[0])
    needed, body = plan.pressure.needed(loop), loop.bodies[0]
    # Only MFMAs can use AGPRs, so other work pays for them much as for spills.
    computes = any(type(node) is Map for node in body)
    spilled = plan.budget.spilled(needed) if computes else max(needed - plan.budget.registers, 0)
    if not any(isinstance(node, Loop) for node in body):
        found += _Cycles(vector=_MOVE_CYCLES, waiting=_MOVE_CYCLES) * spilled
    if not isinstance(loop, Pipeline):
        return found
    if not loop.obstacle:  # A schedule puts about half of the lesser work beside the other.
        found = replace(found, waiting=found.waiting - min(found.matrix, found.vector) / 2)
    else:
        found += _Cycles(waiting=LDS_LATENCY * sum(isinstance(n, Gemm) for n in loop.bodies[0]))
    distance = max(loop.buffers - 1, *(copy.ahead for copy in loop.copies))
    return found + _Cycles(waiting=max(MEMORY_LATENCY / distance - found.alone, 0))


def _moving(size: float, in_lds: bool) -> _Cycles:
    """Prices so many bytes in each lane."""
    issue = _Cycles(vector=size / WIDEST * _MOVE_CYCLES)
    if in_lds:
        return issue + _Cycles(lds=size * WAVE / _LDS_BYTES_A_CYCLE)
    return issue + _Cycles(memory=size * WAVE * MEMORY_LATENCY / BYTES_IN_FLIGHT * _MISSES)


def _gemm(node: Gemm) -> _Cycles:
    assert node.tiling is not None
    found = _Cycles(matrix=node.tiling.cycles)
    for side, region in enumerate(node.call.operands):
        if not region.in_registers:
            size = node.tiling.operand(side).registers * ir.element_size(region.buffer)
            found += _Cycles(
                vector=size / WIDEST * 2 * ISSUE_CYCLES, lds=size * WAVE / _LDS_BYTES_A_CYCLE
            )
    return found


def _elementwise(plan: Plan, node: Map) -> _Cycles:
    loop, kernel = node.layout, plan.program.kernel
    assert loop is not None
    if isinstance(node, Copy) and node.direct:
        return _moving(registers([node.bytes], 1, kernel.threads) * BANK_BYTES, in_lds=False)
    grid = dict(zip(node.variables, np.indices(loop.counts, sparse=True), strict=True))
    inner = prod(
        kernel.facts.bounds(n.extent)[1] if isinstance(n.extent, tirx.IntImm) else 1
        for n in ir.nodes(node.body, tirx.For)[:1]
    )
    held = ir.rewrite(node.body, _as_if_held, "BufferLoad", outermost=True)
    found = _Cycles(vector=cost_of(held, grid, kernel.arch.pace).cycles * inner)
    for access in (
        access for access in node.effects.accesses if access.in_memory and access.indices
    ):
        along = [
            v for v in node.variables if any(ir.mentions(i, [v]) for i in access.indices or ())
        ]
        size = prod(grid[v].size for v in along) * ir.element_size(access.buffer) * inner
        moved = _moving(size, access.in_lds)
        is_streamed = isinstance(node, Copy) and node.ahead > 1 and _is_unshared(kernel, access)
        found += replace(moved, memory=moved.memory / _MISSES) if is_streamed else moved
    if isinstance(node, Reduce):
        lanes = prod(d.size for d in loop.axes[node.dim].split(WAVE) if 0 < d.stride < WAVE)
        steps = (lanes - 1).bit_length()
        found += _Cycles(
            vector=loop.registers * ISSUE_CYCLES / 2,
            waiting=steps * kernel.arch.pace.across_lanes / 2,
        )
    return found


def _is_unshared(kernel: Kernel, access: Access) -> bool:
    """Whether its subscripts move with each axis of the grid."""
    axes = (v for v in kernel.positions if v not in {kernel.thread, *kernel.rows})
    moving = Effects.of(*access.indices or ()).variables
    return all(axis in moving or kernel.facts.bounds(axis)[1] == 0 for axis in axes)


def _as_if_held(load: tirx.BufferLoad) -> tirx.BufferLoad | None:
    """Makes a load from memory one from registers, as moves are priced apart."""
    if not ir.in_memory(load.buffer):
        return None
    axes = [*Effects.of(*load.indices).variables] or [0]
    return ir.load(tirx.decl_buffer([1] * len(axes), load.dtype, scope="local"), axes)
