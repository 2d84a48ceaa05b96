"""What a kernel would need and become, found by planning alone. Tuning prunes with it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from tilelang.backend.target import determine_target
from tvm import IRModule, tirx
from tvm.ir import structural_hash

from tilelang_mfma.arch import get_arch
from tilelang_mfma.intrinsics.transfer import element_size
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.tileop.call import GEMM, SCALED_GEMM
from tilelang_mfma.tileop.gemm_mfma import chip_of
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fills import Fill
from tilelang_mfma.transform.footprint import check_lds, lds_in_use
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.pipeline import each_kernel, prepare, run_stock_pipeline
from tilelang_mfma.transform.planning import KernelPlan
from tilelang_mfma.transform.prefetch import STAGES, Pipeline
from tilelang_mfma.transform.tree import Gemm, walk

_POLICY_SLOT = 8


@dataclass(frozen=True)
class Survey:
    """Each figure is the largest among the function's kernels that have MFMA work."""

    lds_bytes: int
    registers: int
    """The fewest that a thread can do with: those of the largest GEMM's fragments."""
    threads: int
    fingerprint: str
    """Functions with the same one compile to the same code."""


class _Prepared(Exception):
    """Stops the pipeline once its front passes have run."""


def survey(function: tirx.PrimFunc, target: Any) -> Survey:
    """Raises the `ValueError` that lowering would, if the kernel cannot fit."""
    target = determine_target(target, return_object=True)
    arch = get_arch(chip_of(target))

    def stop(mod: IRModule) -> IRModule:
        raise _Prepared(prepare(mod, arch))

    try:
        with target:
            run_stock_pipeline(IRModule({"main": function}), target, IfStmtBinding=stop)
    except _Prepared as prepared:
        function = prepared.args[0]["main"]

    plans: list[KernelPlan] = []

    def plan(stmt: tirx.Stmt) -> tirx.Stmt:
        plans.append(KernelPlan(Kernel(stmt, arch, function)))
        return ir.rewrite(stmt, _without_preferences, "For", "Call")

    essence = each_kernel(function, plan)
    lds = max((max(lds_in_use(p.kernel, p.nodes)) for p in plans), default=0)
    check_lds(arch, lds)
    text = repr((structural_hash(essence, map_free_vars=True), [_decisions(p) for p in plans]))
    return Survey(
        lds,
        max((_registers(p, node) for p in plans for node in p.graph.gemms), default=0),
        max((p.kernel.threads for p in plans), default=0),
        hashlib.sha256(text.encode()).hexdigest(),
    )


def _without_preferences(node: Any) -> Any:
    """The policy, `k_pack` and `num_stages` matter only through the decisions that they lead to."""
    if isinstance(node, tirx.For):
        return ir.with_loop(
            node, annotations={k: v for k, v in node.annotations.items() if k != STAGES}
        )
    if ir.op_name(node) not in (GEMM, SCALED_GEMM):
        return None
    arguments = [as_expr(0) if i == _POLICY_SLOT else a for i, a in enumerate(node.args)]
    annotations = {k: v for k, v in (node.annotations or {}).items() if k != "k_pack"}
    return tirx.Call(node.dtype, node.op, arguments, annotations)


def _decisions(plan: KernelPlan) -> list[object]:
    found: list[object] = [list(plan.fragments.values()), list(plan.tiles.values())]
    for node in walk(plan.nodes):
        if isinstance(node, Gemm):
            found.append(plan.layouts.tilings[plan.graph.gemms[node]])
        elif isinstance(node, Pipeline):
            found.append((node.slots, node.gemm is not None))
        elif isinstance(node, Fill):
            found.append((node.prefetched, node.direct))
    return found


def _registers(plan: KernelPlan, node: Gemm) -> int:
    held = {buffer for buffer in node.effects.buffers if buffer in plan.fragments}
    return sum(plan.fragments[buffer].registers * element_size(buffer) for buffer in held) // 4
