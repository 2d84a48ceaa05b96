"""TileLang's ROCm pipeline, with our passes at four points in it.

1. Before its software pipelining, which our kernels are kept out of.
2. Around its layout inference: we plan and lower first, and it sees only what we left to it.
3. Before it places barriers, to tell it which bytes of LDS our helpers touch.
4. At the end, to mend its barriers, attach the C++ helpers and check the chip's limits.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable
from math import prod
from typing import Any

import tilelang
from tilelang.rocm.pipeline import ROCMPassPipelineBody
from tvm import IRModule, tirx
from tvm.target import Target

from tilelang_mfma.arch import Arch, find_arch
from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.formats import OPERAND_FORMATS
from tilelang_mfma.intrinsics.tiling import Problem
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.tir import to_fragment, to_layout
from tilelang_mfma.tileop.call import GEMM, SCALED_GEMM, is_shared
from tilelang_mfma.tileop.gemm_mfma import check_target, chip_of
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.arithmetic import use_fast_arithmetic
from tilelang_mfma.transform.barriers import mend_barriers
from tilelang_mfma.transform.early_exit import exit_early
from tilelang_mfma.transform.footprint import check_lds, lds_in_use
from tilelang_mfma.transform.kernel import (
    LAYOUTS,
    ROOT,
    Kernel,
    flatten_threads,
    is_launch,
    with_block,
)
from tilelang_mfma.transform.lowering import LOWERED, Lowering
from tilelang_mfma.transform.planning import KernelPlan
from tilelang_mfma.transform.prefetch import STAGES
from tilelang_mfma.transform.summary import summarize
from tilelang_mfma.transform.workgroup_order import order_for_xcds

PLAN = "mfma.plan"
"""The attribute of a device function that holds its `summary`."""

_RECORD = device.template("record")
_MARKS = (device.TOUCH, device.ANOTHER_TRIP)
_STAGE_KEYS = ("num_stages", "tl_pipeline_order", "tl_pipeline_stage")

Pass = Callable[[IRModule], IRModule]


class WideningWarning(UserWarning):
    """Operands are converted before each multiplication, because the chip lacks their format."""


class _Overriding:
    """A module, but for some of its attributes."""

    def __init__(self, module: Any, **overrides: Any) -> None:
        self.__dict__.update(overrides, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def run_stock_pipeline(mod: IRModule, target: Target, **passes: Pass) -> IRModule:
    """With these functions in place of TileLang's passes of the same names."""
    stock = ROCMPassPipelineBody
    if missing := [name for name in passes if name not in stock.__code__.co_names]:
        raise RuntimeError(
            f"TileLang's ROCm pipeline no longer runs {missing[0]}: install tilelang==0.1.16"
        )
    factories = {name: lambda run=run: run for name, run in passes.items()}
    module = _Overriding(tilelang, transform=_Overriding(tilelang.transform, **factories))
    return types.FunctionType(stock.__code__, {**stock.__globals__, "tilelang": module})(
        mod, target
    )


def lower_module(mod: IRModule, target: Target) -> IRModule:
    """The pass pipeline of every HIP target. Kernels without MFMA work get TileLang's own."""
    arch = find_arch(chip_of(target))
    calls = [call for function in mod.functions.values() for call in _mfma_calls(function.body)]
    for call in calls:
        check_target(target, call.annotations or {})
    if arch is None or not calls:
        return ROCMPassPipelineBody(mod, target)
    passes = _Passes(arch)
    mod = run_stock_pipeline(
        mod,
        target,
        IfStmtBinding=lambda m: prepare(m, arch),
        LayoutInference=passes.lower,
        AnnotateDeviceRegions=_size_marks,
    )
    return use_fast_arithmetic(_each_function(mod, passes.finish), arch)


def _mfma_calls(body: tirx.Stmt) -> list[tirx.Call]:
    calls = (stmt.value for stmt in ir.nodes(body, tirx.Evaluate))
    return [
        c
        for c in calls
        if ir.op_name(c) in (GEMM, SCALED_GEMM) or ir.extern_name(c).startswith(device.NAMESPACE)
    ]


def _each_function(mod: IRModule, change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> IRModule:
    result = mod.clone()
    for name, function in mod.functions.items():
        result[name] = change(function)
    return result


def each_kernel(function: tirx.PrimFunc, change: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.PrimFunc:
    """Apply `change` to each launch that has MFMA work."""

    def visit(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        if not is_launch(stmt):
            return None
        return change(stmt) if _mfma_calls(stmt) else stmt

    return function.with_body(
        tirx.stmt_functor.ir_transform(function.body, visit, None, ["tirx.AttrStmt"])
    )


def prepare(mod: IRModule, arch: Arch) -> IRModule:
    def unpipelined(loop: tirx.For) -> tirx.Stmt | None:
        given = dict(loop.annotations)
        if not any(key in given for key in _STAGE_KEYS):
            return None
        stages = max(
            [
                int(given.get("num_stages", 0)),
                *(int(s) + 1 for s in given.get("tl_pipeline_stage", ())),
            ]
        )
        others = {key: value for key, value in given.items() if key not in _STAGE_KEYS}
        return ir.with_loop(loop, annotations={**others, STAGES: stages})

    def kernel(stmt: tirx.Stmt) -> tirx.Stmt:
        return ir.rewrite(exit_early(flatten_threads(stmt)), unpipelined, "For")

    mod = _each_function(mod, lambda function: order_for_xcds(each_kernel(function, kernel), arch))
    return tilelang.transform.IfStmtBinding()(mod) if _has_other_pipelines(mod) else mod


def _has_other_pipelines(mod: IRModule) -> bool:
    loops = (
        loop for function in mod.functions.values() for loop in ir.nodes(function.body, tirx.For)
    )
    return any(key in loop.annotations for loop in loops for key in _STAGE_KEYS)


class _Passes:
    def __init__(self, arch: Arch) -> None:
        self._arch = arch
        self._finished: list[tirx.Stmt] = []
        self._layouts: dict[tirx.Buffer, Any] = {}
        """Those that TileLang has only to apply."""
        self._records: list[str] = []

    def lower(self, mod: IRModule) -> IRModule:
        mod = _each_function(
            mod, lambda f: each_kernel(f, lambda stmt: self._lower_kernel(stmt, f))
        )
        return _each_function(tilelang.transform.LayoutInference()(mod), self._restore)

    def _lower_kernel(self, stmt: tirx.Stmt, function: tirx.PrimFunc) -> tirx.Stmt:
        has_gemm = any(ir.op_name(call) in (GEMM, SCALED_GEMM) for call in _mfma_calls(stmt))
        if not has_gemm and not any(f.annotations.get(STAGES) for f in ir.nodes(stmt, tirx.For)):
            return stmt
        kernel = Kernel(stmt, self._arch, function)
        plan = KernelPlan(kernel)
        check_lds(self._arch, max(lds_in_use(kernel, plan.nodes)))
        for problem in {tiling.problem for tiling in plan.layouts.tilings.values()}:
            _warn_of_widening(problem)
        lowering = Lowering(plan, self._finished)
        self._records.append(summarize(plan, lowering))

        given = {
            data: layout
            for data, layout in kernel.layouts.items()
            if data not in {b.data for b in plan.fragments}
        }
        for stored in lowering.fragments.allocated:
            if stored.buffer not in lowering.gemm_buffers:
                given[stored.buffer.data] = to_fragment(
                    stored.distribution, stored.distribution.padded_shape
                )
        for tile, layout in plan.tiles.items():
            if tile not in lowering.gemm_buffers:
                self._layouts[tile] = to_layout(layout, tuple(map(int, tile.shape))[:-2])

        def rebuilt(block: tirx.SBlock) -> tirx.SBlock:
            annotations = {key: value for key, value in block.annotations.items() if key != LAYOUTS}
            if block.name_hint != ROOT:
                return with_block(block, annotations=annotations)
            return with_block(
                block,
                annotations={**annotations, LAYOUTS: given},
                alloc_buffers=[*block.alloc_buffers, *kernel.added],
            )

        body = device.sequence([device.run(_RECORD, len(self._records) - 1), lowering.body])
        stmt = ir.rewrite(
            stmt, lambda b: with_block(b, body=body) if b.name_hint == ROOT else None, "SBlock"
        )
        return ir.rewrite(stmt, rebuilt, "SBlock")

    def _restore(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        def change(stmt: tirx.Stmt) -> tirx.Stmt | None:
            if isinstance(stmt, tirx.SBlock):
                layouts = {**stmt.annotations.get(LAYOUTS, {}), **self._layouts}
                return with_block(stmt, annotations={**stmt.annotations, LAYOUTS: layouts})
            if isinstance(stmt, tirx.SeqStmt):
                return device.sequence(stmt.seq)
            return self._finished[int(stmt.value)] if stmt.attr_key == LOWERED else None

        return function.with_body(
            ir.rewrite(function.body, change, "AttrStmt", "SBlock", "SeqStmt")
        )

    def finish(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        numbers = []

        def unrecorded(stmt: tirx.Evaluate) -> tirx.Stmt | None:
            if ir.extern_name(stmt) != _RECORD:
                return None
            numbers.append(int(stmt.value.args[1]))
            return tirx.Evaluate(0)

        function = function.with_body(ir.rewrite(function.body, unrecorded, "Evaluate"))
        check_lds(self._arch, sum(_lds_allocations(function.body).values()))
        function = attach_helpers(function)
        return function.with_attr(PLAN, self._records[numbers[0]]) if numbers else function


def _lds_allocations(body: tirx.Stmt) -> dict[tirx.Var, int]:
    buffers = (allocation.buffer for allocation in ir.nodes(body, tirx.AllocBuffer))
    return {
        b.data: ceil_div(prod(shape) * b.dtype.bits * b.dtype.lanes, 8)
        for b in buffers
        if is_shared(b) and (shape := ir.static_shape(b))
    }


def _size_marks(mod: IRModule) -> IRModule:
    """Restate each mark in bytes: TileLang compares ranges in elements of any size."""

    def in_bytes(function: tirx.PrimFunc) -> tirx.PrimFunc:
        sizes = _lds_allocations(function.body)

        def restate(stmt: tirx.Evaluate) -> tirx.Stmt | None:
            if ir.extern_name(stmt) != device.TOUCH:
                return None
            byte, pointers = (
                tirx.type_annotation("uint8"),
                (p.args for p in list(stmt.value.args)[1:]),
            )
            return device.run(
                device.TOUCH,
                *(
                    tirx.tvm_access_ptr(byte, data, 0, sizes[data], mask)
                    for _, data, _, _, mask in pointers
                ),
            )

        return function.with_body(ir.rewrite(function.body, restate, "Evaluate"))

    return tilelang.transform.AnnotateDeviceRegions()(_each_function(mod, in_bytes))


def attach_helpers(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give a lowered function the C++ that it calls, and drop its marks."""
    names = {ir.extern_name(call) for call in ir.nodes(function.body, tirx.Call)}
    if not any(name.startswith(device.NAMESPACE) for name in names):
        return function

    def unmarked(stmt: tirx.Evaluate) -> tirx.Stmt | None:
        return tirx.Evaluate(0) if ir.extern_name(stmt) in _MARKS else None

    body = _fold_lds_addresses(ir.rewrite(mend_barriers(function.body), unmarked, "Evaluate"))
    source = tirx.StringImm(device.helper_source(names))
    return function.with_body(tirx.AttrStmt(0, "pragma_import_c", source, body))


def _fold_lds_addresses(body: tirx.Stmt) -> tirx.Stmt:
    """Add a buffer's offset to the address of all LDS, not to a pointer.

    The compiler does not fold the latter, and would convert the pointer anew on every trip.
    """
    aliases = {bind.var: bind.value for bind in ir.nodes(body, tirx.Bind)}

    def fold(call: tirx.Call) -> tirx.PrimExpr | None:
        if ir.extern_name(call) != device.LDS_ADDRESS:
            return None
        pointer = aliases.get(call.args[1], call.args[1])
        if ir.op_name(pointer) != "tirx.handle_add_byte_offset":
            return None
        return device.lds_address(pointer.args[0]) + pointer.args[1].astype("int32")

    return ir.rewrite(body, fold, "Call")


def _warn_of_widening(problem: Problem) -> None:
    arch = problem.arch
    foreign = [
        f.name
        for f, used in zip(problem.formats, problem.multiplied_as, strict=True)
        if f.minifloat and used is not f
    ]
    if foreign:
        native = [
            f.dtypes[0]
            for f in OPERAND_FORMATS
            if f.minifloat and f.bits == 8 and f.native_on(arch)
        ]
        remedy = (
            f"its native types are {' and '.join(native)}"
            if native
            else "it has no fp8, so its narrowest native float types are float16 and bfloat16"
        )
        warnings.warn(
            f"{arch.name} cannot multiply {' by '.join(foreign)}, so both operands are widened "
            "exactly to bfloat16. That costs about ten VALU instructions for each element read, "
            f"and runs at the 16-bit rate; {remedy}",
            WideningWarning,
            stacklevel=2,
        )
