"""`GemmMFMA`: a plan in, layouts and TIR out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilelang.layout import Layout
from tilelang.rocm.op.gemm.gemm_mfma import GemmMFMA as StockGemmMFMA
from tvm import tirx
from tvm.ir import Range
from tvm.target import Target

from tilelang_mfma.arch import ARCHS, Arch, find_arch
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter, device
from tilelang_mfma.intrinsics.nest import Held, Source
from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.intrinsics.transfer import Window, element_size, stacked
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tir import offset_function, to_layout
from tilelang_mfma.plan.gemm import candidates
from tilelang_mfma.plan.lds import operand_uses, plan_tile
from tilelang_mfma.plan.team import Team
from tilelang_mfma.tileop.call import OPTIONS, GemmCall, Region

PLAN = "mfma.plan"
"""The annotation in which the whole-kernel planner leaves a `GemmPlan`."""

_OLDER_MATRIX_CORES = ("gfx908", "gfx940", "gfx941")
"""Chips with MFMA that are left to TileLang's own class."""


@dataclass(frozen=True, eq=False)
class GemmPlan:
    call: GemmCall
    tiling: Tiling
    team: Team
    tiles: tuple[TileLayout | None, ...]
    """For each operand, its layout in LDS if that is ours to choose."""


def chip_of(target: Target) -> str:
    return str(target.attrs.get("mcpu", "")).partition(":")[0]


def check_target(target: Target, annotations: Mapping[str, Any]) -> None:
    """Refuse a GEMM that another backend would compile into something else."""
    chip = chip_of(target) if target.kind.name == "hip" else target.kind.name
    if chip.startswith("gfx9") and chip not in (*ARCHS, *_OLDER_MATRIX_CORES):
        raise ValueError(
            f"{chip} has no matrix cores to run a GEMM on: compile for {', '.join(ARCHS)}"
        )
    if OPTIONS in annotations and chip not in ARCHS:
        raise ValueError(
            f"gemm_v2 was given {annotations[OPTIONS]}, which {chip} does not take: compile for "
            f"{', '.join(ARCHS)}, or leave these arguments out"
        )


def window(region: Region, tile: TileLayout | None, layout: Layout | None) -> Window:
    """A region of LDS, laid out by us, or else by TileLang or the user, or else row by row."""
    if tile is None and layout is not None:
        return Window(region.buffer, region.origin, offset_function(layout))
    return Window(region.buffer, region.origin, stacked(region.buffer, tile))


def sources(plan: GemmPlan, layouts: Mapping[tirx.Buffer, Layout]) -> list[Source]:
    return [
        Held(region.buffer, plan.tiling.operand(index))
        if region.in_registers
        else window(region, tile, layouts.get(region.buffer))
        for index, (region, tile) in enumerate(zip(plan.call.operands, plan.tiles, strict=True))
    ]


class GemmMFMA:
    """TileLang's GEMM operator on gfx90a, gfx942 and gfx950, for a `tl.Gemm` node.

    The whole-kernel planner normally leaves its choice on the node. A node without one is planned
    alone, and its fragments must then be whole matrices.
    """

    def __init__(self, gemm_node: Any) -> None:
        self.gemm_node = gemm_node

    def infer_layout(self, target: Target, thread_nums: int) -> dict[tirx.Buffer, Layout]:
        """The layouts of A, B and C, but for LDS tiles whose layout the user has given."""
        arch = self._arch(target)
        if arch is None:
            return dict(StockGemmMFMA(self.gemm_node).infer_layout(target, thread_nums))
        plan = self._plan(arch, Team.of(0, int(thread_nums)))
        emitter, c = MatrixCoreIntrinEmitter._of(plan.tiling), plan.call.c.buffer
        layouts = {c: emitter.make_mfma_store_layout(c)}
        for index, (region, tile) in enumerate(zip(plan.call.operands, plan.tiles, strict=True)):
            if region.in_registers:
                layouts[region.buffer] = emitter._operand_layout(index, region.buffer)
            elif tile is not None:
                layouts[region.buffer] = to_layout(tile, tuple(map(int, region.buffer.shape))[:-2])
        return layouts

    def lower(
        self,
        layout_map: Mapping[tirx.Buffer, Layout],
        target: Target,
        thread_bounds: Range,
        thread_index: tirx.PrimExpr,
        mbar_phase_expr: tirx.PrimExpr | None = None,
    ) -> tirx.PrimFunc:
        """The GEMM as MFMA TIR, whichever of A and B are in LDS or in registers."""
        arch = self._arch(target)
        if arch is None:
            stock = StockGemmMFMA(self.gemm_node)
            return stock.lower(layout_map, target, thread_bounds, thread_index, mbar_phase_expr)
        plan = self._plan(arch, Team.of(int(thread_bounds.min), int(thread_bounds.extent)))
        call, team = plan.call, plan.team
        emitter = MatrixCoreIntrinEmitter._of(plan.tiling, team.rank(thread_index))
        product = emitter._multiply(sources(plan, layout_map), call.c.buffer)
        body = [device.touch(r.buffer for r in call.operands if not r.in_registers)]
        body += _clear(call.c.buffer, plan.tiling.c.registers, self.gemm_node.clearAccum)
        body.append(device.when(team.guard(thread_index), product))
        return tirx.PrimFunc([], device.sequence(body)).with_attr("global_symbol", "gemm_mfma")

    def _arch(self, target: Target) -> Arch | None:
        check_target(target, self.gemm_node.annotations)
        return find_arch(chip_of(target))

    def _plan(self, arch: Arch, team: Team) -> GemmPlan:
        node = self.gemm_node
        if PLAN in node.annotations:
            planned: GemmPlan = node.annotations[PLAN]
            return planned
        operands = (Region.of(node.aRegion), Region.of(node.bRegion))
        transposed = (bool(node.transA), bool(node.transB))
        call = GemmCall(
            operands,
            Region.of(node.cRegion),
            transposed,
            int(node.policy.policy_type),
            node.clearAccum,
        )
        return _plan_alone(call.with_annotations(node.annotations), arch, team)


def _plan_alone(call: GemmCall, arch: Arch, team: Team) -> GemmPlan:
    call.check_for_mfma()
    request = call.request(arch, team.wave_count())
    exact = (t for _, t in candidates(request) if _needs_no_rewriting(call, t))
    tiling = next(exact, None)
    if tiling is None:
        raise ValueError(
            "this GEMM needs padding, slicing or conversion of its fragments, which the "
            "whole-kernel passes do: lower it with tilelang.lower after tilelang_mfma.enable()"
        )
    tiles: list[TileLayout | None] = []
    for side, region in enumerate(call.operands):
        rows, columns = (int(n) for n in list(region.buffer.shape)[-2:])
        plain = TileLayout((rows, columns), element_size(region.buffer))
        ours = not region.in_registers and not call.operands[0].buffer.same_as(
            call.operands[1].buffer
        )
        tiles.append(
            plan_tile(plain, tuple(operand_uses(tiling, side, (0, 0))), arch) if ours else None
        )
    return GemmPlan(call, tiling, team, tuple(tiles))


def _needs_no_rewriting(call: GemmCall, tiling: Tiling) -> bool:
    held = [(r, tiling.operand(i)) for i, r in enumerate(call.operands) if r.in_registers]
    return str(call.c.buffer.dtype) in tiling.instructions[0].accumulator.dtypes and all(
        region.whole and region.extents == found.padded_shape
        for region, found in (*held, (call.c, tiling.c))
    )


def _clear(c: tirx.Buffer, registers: int, condition: Index) -> list[tirx.Stmt]:
    clear = device.run(device.template("clear", registers * element_size(c)), c)
    if isinstance(condition, tirx.IntImm):
        return [clear] if condition.value else []
    return [device.when([condition if str(condition.dtype) == "bool" else condition != 0], clear)]
