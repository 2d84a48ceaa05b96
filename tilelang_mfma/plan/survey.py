"""What a function would need and become, found by planning alone. Tuning prunes with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.ir import structural_hash

from tilelang_mfma.device import ir
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.call import GEMMS
from tilelang_mfma.program.nodes import Gemm, walk

_POLICY_SLOT = 8


@dataclass(frozen=True)
class Survey:
    """Each figure is the largest among the function's kernels."""

    registers: int
    """The fewest that a thread can do with: those of the largest GEMM's fragments."""
    threads: int
    fingerprint: tuple[object, ...]
    """The function and its whole plan. Tuning compares the code of those that share one."""


def survey_of(function: tirx.PrimFunc, plans: Sequence[Plan]) -> Survey:
    essence = function.with_body(ir.rewrite(function.body, _without_preferences, "For", "Call"))
    gemms = ((plan, node) for plan in plans for node in walk(plan.nodes) if isinstance(node, Gemm))
    return Survey(
        max((sum(map(plan.registers, node.effects.fragments)) for plan, node in gemms), default=0),
        max((plan.program.kernel.threads for plan in plans), default=1),
        (structural_hash(essence, map_free_vars=True), *plans),
    )


def _without_preferences(node: Any) -> Any:
    """The policy, `k_pack` and `num_stages` matter only through the decisions that they lead to."""
    notes = {k: v for k, v in (node.annotations or {}).items() if k not in ("num_stages", "k_pack")}
    if isinstance(node, tirx.For):
        return ir.with_loop(node, annotations=notes)
    if ir.op_name(node) not in GEMMS:
        return None
    arguments = [as_expr(0) if i == _POLICY_SLOT else a for i, a in enumerate(node.args)]
    return tirx.Call(node.dtype, node.op, arguments, notes)
