"""`GemmMFMA`: infers a GEMM's layouts from its tiling, and lowers it to MFMA TIR."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tilelang.layout import Fragment, Layout
from tilelang.rocm.op.gemm.gemm_mfma import GemmMFMA as StockGemmMFMA
from tvm import tirx
from tvm.ir import Op, Range
from tvm.target import Target

from tilelang_mfma.arch import ARCHS, Arch, find_arch
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.formats import FLOAT8_FORMATS
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter
from tilelang_mfma.intrinsics.nest import Arrangement, InRegisters, Nest, Source
from tilelang_mfma.intrinsics.tiling import Problem, Tiling
from tilelang_mfma.intrinsics.transfer import Window
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.swizzle import TileLayout, stacked
from tilelang_mfma.layout.tiles import plan_tile
from tilelang_mfma.layout.tir import (
    fragment_tables,
    from_fragment,
    offset_function,
    to_fragment,
    to_layout,
)
from tilelang_mfma.program.call import GEMM, OPTIONS, GemmCall, Region
from tilelang_mfma.program.thread_group import ThreadGroup
from tilelang_mfma.tileop.inst import GemmInst
from tilelang_mfma.tileop.tilings import candidates, following, operand_uses, request_for

_PLAN = "mfma.plan"
_OLDER_MATRIX_CORES = ("gfx908", "gfx940", "gfx941")
"""Chips with MFMA that are left to TileLang's own class."""


class WideningWarning(UserWarning):
    """Operands are converted before each multiplication, because the chip lacks their format."""


@dataclass(frozen=True, eq=False)
class GemmPlan:
    """One GEMM's part of a kernel's plan."""

    call: GemmCall
    tiling: Tiling
    group: ThreadGroup
    registers: Mapping[tirx.Buffer, tirx.Buffer] = field(default_factory=dict)
    """The arrays that hold the fragments, where they have any yet."""
    arrange: Arrangement = Nest.in_order

    def implementation(self, target: Target) -> Any:
        """Gives a `tl.Gemm` that carries this plan to the class that `GemmInst` picks for it."""
        arguments = self.call.unscaled().to_tir().args  # Its scales and options are in the plan.
        node = Op.get(GEMM).get_attr("TLOpBuilder")(arguments, {_PLAN: self})
        return GemmInst.select(node, self.group.size, target).implementation(target)(node)


def chip_of(target: Target) -> str:
    return str(target.attrs.get("mcpu", "")).partition(":")[0]


def check_target(target: Target, annotations: Mapping[str, Any]) -> None:
    """Refuses a GEMM that another backend would compile into something else."""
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


class GemmMFMA:
    """TileLang's GEMM operator on gfx90a, gfx942 and gfx950, for a `tl.Gemm` node.

    The node normally carries its part of the kernel's plan. One without gets the planner's first
    choice among those that take its fragments as they are, and a barrier on either side.
    """

    def __init__(self, gemm_node: Any) -> None:
        self.gemm_node = gemm_node

    def infer_layout(self, target: Target, thread_nums: int) -> dict[tirx.Buffer, Layout]:
        """Infers the layouts of A, B and C.

        In a kernel's plan the LDS tiles are left out, as each is swizzled for all of its uses.
        """
        arch = self._arch(target)
        if arch is None:
            return dict(StockGemmMFMA(self.gemm_node).infer_layout(target, thread_nums))
        plan = self._plan(arch, ThreadGroup.of(0, int(thread_nums)))
        emitter, c = MatrixCoreIntrinEmitter.for_tiling(plan.tiling), plan.call.c.buffer
        layouts = {c: emitter.make_mfma_store_layout(c)}
        (a, b, *_), is_alone = plan.call.operands, _PLAN not in self.gemm_node.annotations
        for side, buffer in enumerate(region.buffer for region in plan.call.operands):
            if ir.is_fragment(buffer):
                role = plan.call.roles[side]
                layouts.setdefault(buffer, emitter.make_mfma_load_layout(buffer, role))
            elif is_alone and not a.buffer.same_as(b.buffer):
                *stack, rows, columns = ir.shape_of(buffer)
                plain = TileLayout((rows, columns), ir.element_size(buffer))
                tile = plan_tile(plain, tuple(operand_uses(plan.tiling, side, (0, 0))), arch)
                layouts[buffer] = to_layout(tile, tuple(stack))
        return layouts

    def lower(
        self,
        layout_map: Mapping[tirx.Buffer, Layout],
        target: Target,
        thread_bounds: Range,
        thread_index: tirx.PrimExpr,
        mbar_phase_expr: tirx.PrimExpr | None = None,
    ) -> tirx.PrimFunc:
        """Lowers the GEMM on the layouts in `layout_map`, with A and B in LDS or in registers."""
        arch = self._arch(target)
        if arch is None:
            stock = StockGemmMFMA(self.gemm_node)
            return stock.lower(layout_map, target, thread_bounds, thread_index, mbar_phase_expr)
        plan = self._plan(arch, ThreadGroup.of(int(thread_bounds.min), int(thread_bounds.extent)))
        call, tiling = plan.call, _tiling_for(plan, layout_map)
        _warn_of_widening(tiling.problem)

        def source(index: int, region: Region) -> Source:
            buffer = region.buffer
            if region.in_registers:
                return InRegisters(plan.registers.get(buffer, buffer), tiling.operand(index))
            layout = layout_map.get(buffer)
            offset = stacked(ir.shape_of(buffer)) if layout is None else offset_function(layout)
            return Window(buffer, region.origin, offset)

        emitter = MatrixCoreIntrinEmitter.for_tiling(tiling, plan.group.rank(thread_index))
        c = plan.registers.get(call.c.buffer, call.c.buffer)
        body = emitter.multiply([source(*o) for o in enumerate(call.operands)], c, plan.arrange)
        if not ir.is_zero(clear := self.gemm_node.clearAccum):
            zeros = helpers.CLEAR[tiling.c.registers * ir.element_size(c)](c)
            always = isinstance(clear, tirx.IntImm)
            body = ir.sequence([ir.when([] if always else [clear.astype("bool")], zeros), body])
        if _PLAN not in self.gemm_node.annotations:
            body = ir.when(plan.group.has(thread_index), body)
            body = ir.sequence([helpers.BARRIER(), body, helpers.BARRIER()])
        return tirx.PrimFunc([], body).with_attr("global_symbol", "gemm_mfma")

    def _arch(self, target: Target) -> Arch | None:
        check_target(target, self.gemm_node.annotations)
        return find_arch(chip_of(target))

    def _plan(self, arch: Arch, group: ThreadGroup) -> GemmPlan:
        node = self.gemm_node
        if _PLAN in node.annotations:
            planned: GemmPlan = node.annotations[_PLAN]
            return planned
        a, b, c = map(Region.of, (node.aRegion, node.bRegion, node.cRegion))
        transposed, policy = (bool(node.transA), bool(node.transB)), int(node.policy.policy_type)
        call = GemmCall((a, b), c, transposed, policy, node.clearAccum)
        call = call.with_annotations(node.annotations)
        call.check_for_mfma()
        group.check_for_mfma()
        options = candidates(request_for(call, arch, len(group.waves)))
        tiling = next((tiling for _, tiling in options if _takes_as_it_is(call, tiling)), None)
        if tiling is None:
            raise ValueError(
                "this GEMM needs padding, slicing or conversion of its fragments, which only a "
                "whole kernel's plan can do: use whole fragments, in multiples of 16"
            )
        return GemmPlan(call, tiling, group.workers)


def _tiling_for(plan: GemmPlan, layout_map: Mapping[tirx.Buffer, Layout]) -> Tiling:
    """Finds the tiling that takes the fragments as they are laid out."""
    call, tiling = plan.call, plan.tiling

    def layout_of(region: Region, planned: Distribution) -> Distribution | None:
        if not region.in_registers or (given := layout_map.get(region.buffer)) is None:
            return planned if region.in_registers else None
        return planned if _is_same(given, planned) else from_fragment(given, planned.threads)

    operands = [layout_of(region, tiling.operand(i)) for i, region in enumerate(call.operands)]
    request = request_for(call, tiling.problem.arch, len(plan.group.waves))
    tiling = following(request, tiling, layout_of(call.c, tiling.c) or tiling.c, operands)
    for region, taken in _fragments(call, tiling):
        if region.buffer in layout_map and not _is_same(layout_map[region.buffer], taken):
            raise ValueError(
                f"no MFMA takes {region.buffer.name} as layout_map lays it out, beside the GEMM's "
                "other fragments: use the layouts that infer_layout gives"
            )
    return tiling


def _is_same(given: Fragment, layout: Distribution) -> bool:
    """Whether both put each element in the same threads and register."""
    own = to_fragment(layout, tuple(map(int, given.get_input_shape())))
    return own is given or all(map(np.array_equal, fragment_tables(own), fragment_tables(given)))


def _fragments(call: GemmCall, tiling: Tiling) -> list[tuple[Region, Distribution]]:
    held = [(r, tiling.operand(i)) for i, r in enumerate(call.operands) if r.in_registers]
    return [*held, (call.c, tiling.c)]


def _takes_as_it_is(call: GemmCall, tiling: Tiling) -> bool:
    return str(call.c.buffer.dtype) in tiling.problem.accumulator.dtypes and all(
        region.whole and region.extents == found.padded_shape
        for region, found in _fragments(call, tiling)
    )


def _warn_of_widening(problem: Problem) -> None:
    arch = problem.arch
    pairs = zip(problem.formats, problem.multiplied_as, strict=True)
    foreign = [stored.name for stored, used in pairs if stored.minifloat and used is not stored]
    if len(foreign) == 2:  # Beside a 16-bit operand, widening is what was asked for.
        native = " and ".join(f.dtypes[0] for f in FLOAT8_FORMATS if f.native_on(arch))
        remedy = "it has no fp8, so its narrowest native float types are float16 and bfloat16"
        remedy = f"its native types are {native}" if native else remedy
        warnings.warn(
            f"{arch.name} cannot multiply {' by '.join(foreign)}, so both operands are widened "
            "exactly to bfloat16. That costs up to ten VALU instructions for each element read, "
            f"and runs at the 16-bit rate; {remedy}",
            WideningWarning,
            stacklevel=2,
        )
