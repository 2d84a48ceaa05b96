"""The whole compiler, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilelang import transform as tl
from tilelang.backend.pass_pipeline import pipeline_utils as options
from tilelang.rocm.pipeline import ROCMPassPipelineBody
from tvm import IRModule, s_tir, tirx
from tvm.target import Target

from tilelang_mfma.arch import Arch, find_arch
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.arithmetic import use_our_arithmetic
from tilelang_mfma.device.assertions import with_traps
from tilelang_mfma.device.atomics import use_our_atomics
from tilelang_mfma.device.constants import with_printable_constants, with_rounded_constants
from tilelang_mfma.device.divisions import with_opaque_divisors
from tilelang_mfma.device.functions import ALL_FAST, asks_for_fast_math
from tilelang_mfma.device.names import with_legal_names
from tilelang_mfma.emit.bodies import LoopBodies
from tilelang_mfma.emit.bounds import UNCHECKED, check_bounds, without_certain_guards
from tilelang_mfma.emit.invariants import with_invariants_hoisted
from tilelang_mfma.emit.kernel import emit_kernel
from tilelang_mfma.emit.storage import fold_lds_addresses
from tilelang_mfma.plan.occupancy import make_plan
from tilelang_mfma.plan.planner import Plan, with_schedules
from tilelang_mfma.plan.record import PLAN
from tilelang_mfma.program.call import GEMMS
from tilelang_mfma.program.canonical import with_signed_limits
from tilelang_mfma.program.dialect import check_packed_types, in_our_dialect
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import read_kernel, source_of
from tilelang_mfma.program.launch import launches_of, with_roots
from tilelang_mfma.program.model import Program, read_program
from tilelang_mfma.program.nibbles import with_byte_pointers
from tilelang_mfma.program.reducers import with_idle_reducers_plain
from tilelang_mfma.program.scalars import with_single_stores
from tilelang_mfma.runtime.arguments import (
    fit_launcher,
    name_tensors_apart,
    only_reading,
    with_wide_floats,
)
from tilelang_mfma.runtime.tuning.survey import PlanSummary, survey_of
from tilelang_mfma.seams.pictures import draw_layouts
from tilelang_mfma.seams.simplifying import (
    flatten_buffers,
    simplify,
    with_floats_hidden,
    with_hidden_counts,
    with_single_allocations,
)
from tilelang_mfma.seams.stages import reached
from tilelang_mfma.tileop.gemm_mfma import check_target, chip_of

Pass = Callable[[IRModule], IRModule]


def _front(target: Target) -> list[Pass]:
    """Lists TileLang's own checks, on the kernel as the user wrote it."""
    return [
        tirx.transform.BindTarget(target),
        tl.MaterializeKernelLaunch(
            lower_grid_binding=True,
            lower_thread_binding=True,
            default_threads=128,
            unsupported_annotations=["cluster_dims"],
        ),
        s_tir.transform.LowerMatchBuffer(),
        each(with_roots),
        *[tl.LetInline()] * options.should_force_let_inline(),
        each(with_signed_limits),
        each(_hidden_from_simplifier),
        each(with_single_stores),
        tl.LegalizeNegativeIndex(),
        *[tl.VerifyParallelLoop()] * options.should_enable_race_check(),
        tl.InjectAssumes(),
        each(simplify),
        each(with_idle_reducers_plain),
        tl.CanonicalizeLegacyReducer(),
        tl.VerifyReducerEpoch(),
        tl.VerifyBufferInit(),
    ]


def _middle(target: Target) -> list[Pass]:
    """Lists ours, which end in TIR for one thread, with its barriers and bounds checks."""
    return [
        each(partial(_lowered, target)),
        each(_hidden_from_simplifier),
        tirx.transform.ConvertSSA(),
        tl.DecoupleTypeCast(),
        tl.LegalizeVectorizedLoop(),
        *[each(check_bounds)] * (not _settings().get(UNCHECKED)),
        each(without_certain_guards),
    ]


def _back() -> list[Pass]:
    """Lists TileLang's last passes. None places a barrier, or moves a branch across one."""
    return [
        tl.LowerAccessPtr(),
        tl.HoistNonRestrictParams(),
        tl.PlanAndUpdateBufferAllocationLocation(),
        tl.HoistGlobalBufferAllocations(),
        tl.LowerOpaqueBlock(),
        tirx.transform.NarrowDataType(32),
        each(flatten_buffers),
        each(simplify),
        tl.VectorizeLoop(enable_vectorize=options.allow_vectorize()),
        tl.StorageRewrite(),
        each(with_single_allocations),
        tl.UnrollLoop(),
        tirx.transform.VerifyMemory(),
        tirx.transform.AnnotateEntryFunc(),
        tl.AnnotateDeviceRegions(),
        tl.SplitHostDevice(),
        tl.AnnotateReadOnlyParams(),
        tl.MakePackedAPI(),
        _on_the_host(tl.Simplify()),
        tl.LowerDeviceKernelLaunch(),
    ]


def lower_module(mod: IRModule, target: Target) -> IRModule:
    """Runs the pass pipeline of every HIP target."""
    calls = (call for f in mod.functions.values() for call in ir.nodes(f.body, tirx.Call))
    for call in (call for call in calls if ir.op_name(call) in GEMMS):
        check_target(target, call.annotations or {})
    for function in mod.functions.values():
        name_tensors_apart(function)
    mod = each(lambda function: _prepared(with_wide_floats(function)))(mod)
    if (arch := find_arch(chip_of(target))) is None:
        lowered = fit_launcher(ROCMPassPipelineBody(mod, target))
        return each(lambda function: helpers.attach(with_traps(function)))(lowered)
    lowered = _run(mod, [*_front(target), *_middle(target), *_back()])
    return each(lambda function: _finished(function, arch))(fit_launcher(lowered))


def for_printing(mod: IRModule) -> IRModule:
    """Runs last, on the host's code and the device's. Nothing may simplify them again."""
    return each(lambda function: with_legal_names(with_printable_constants(function)))(mod)


def plans_of(function: tirx.PrimFunc, target: Target) -> tuple[tirx.PrimFunc, list[Plan]]:
    """Plans each launch without lowering it, and gives the function as the planner saw it."""
    function = _run(IRModule({"main": _prepared(function)}), _front(target))["main"]
    return function, [_planned(launch, function, target)[0] for launch in launches_of(function)]


def survey(function: tirx.PrimFunc, target: Target) -> PlanSummary:
    """Sums up the plans for the tuner, and raises the `ValueError` that lowering would."""
    return survey_of(*plans_of(function, target))


def _prepared(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return with_rounded_constants(in_our_dialect(function))


def _settings() -> Mapping[str, Any]:
    return dict(tl.get_pass_context().config)


def _run(mod: IRModule, passes: list[Pass]) -> IRModule:
    for run in passes:
        mod = run(mod)
    return mod


def each(change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> Pass:
    def run(mod: IRModule) -> IRModule:
        result = mod.clone()
        for name, function in mod.functions.items():
            result[name] = change(function)
        return result

    return run


def _on_the_host(run: Pass) -> Pass:
    """Skips the device's functions, which printing simplifies again anyway."""
    return each(lambda f: f if is_kernel(f) else run(IRModule({"main": f}))["main"])


def is_kernel(function: tirx.PrimFunc) -> bool:
    return bool(function.attrs.get("target").kind.name == "hip")


def _hidden_from_simplifier(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return with_floats_hidden(function.with_body(ir.hidden_from_simplifier(function.body)))


def _planned(
    launch: tirx.AttrStmt, function: tirx.PrimFunc, target: Target
) -> tuple[Plan, LoopBodies]:
    with blaming(source_of(reached("tir", launch))):

        def read(threads: int) -> Program:
            return read_program(read_kernel(launch, function, target, _settings(), threads))

        plan = reached("plan", make_plan(reached("program", read(0)), read))
        bodies = LoopBodies(plan)
        return reached("schedule", with_schedules(plan, bodies.describe)), bodies


def _lowered(target: Target, function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Takes each launch through the stages: tir → program → plan → schedule → thread."""
    done = {}
    for launch in launches_of(function):
        plan, bodies = _planned(launch, function, target)
        with blaming(source_of(launch)):
            code = with_invariants_hoisted(plan.program.kernel, emit_kernel(plan, bodies))
            code = reached("thread", code)
        draw_layouts(plan)
        done[ir.id_of(launch)] = only_reading(plan.program.kernel.realigned, code)
    return ir.rewrite(function, lambda s: done.get(ir.id_of(s)), "AttrStmt", outermost=True)


def _finished(function: tirx.PrimFunc, arch: Arch) -> tirx.PrimFunc:
    """Gives a device function our casts and our C++, and its plan as an attribute."""
    if not is_kernel(function):
        return function
    for note in (s for s in ir.nodes(function.body, tirx.AttrStmt) if s.attr_key == PLAN):
        bare = ir.rewrite(function, lambda s: s.body if s.attr_key == PLAN else None, "AttrStmt")
        function = bare.with_attr(PLAN, note.value.value)
    if asks_for_fast_math(_settings()):
        fast = list(ALL_FAST)
    else:  # Beside matrix work, exp2 is a softmax's, whose denormal results count for nothing.
        used = map(helpers.called, ir.nodes(function.body, tirx.Evaluate))
        fast = ["tirx.exp2"] * any(helper and helper.definition for helper in used)
    check_packed_types(function := with_byte_pointers(function))
    function = use_our_arithmetic(with_hidden_counts(fold_lds_addresses(function)), arch, fast)
    return helpers.attach(with_traps(use_our_atomics(with_opaque_divisors(function))))
