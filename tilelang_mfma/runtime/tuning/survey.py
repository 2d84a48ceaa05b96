"""Sums up a function's plans, so that tuning can prune with nothing compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilelang_mfma.plan.budget import Budget, held_by
from tilelang_mfma.plan.planner import Plan, hash_without_hints
from tilelang_mfma.program.nodes import Gemm, walk


@dataclass(frozen=True)
class Spill:
    """A GEMM whose fragments alone take more registers than the budget has."""

    registers: int
    budget: Budget

    @property
    def excess(self) -> int:
        return self.registers - self.budget.registers


@dataclass(frozen=True)
class PlanSummary:
    fingerprint: tuple[object, ...]
    """The function and its plans. Functions that share one have the same code."""
    spill: Spill | None
    """The worst among its GEMMs."""


def survey_of(function: tirx.PrimFunc, plans: Sequence[Plan]) -> PlanSummary:
    gemms = ((plan, node) for plan in plans for node in walk(plan.nodes) if isinstance(node, Gemm))
    needs = (Spill(held_by(n.effects.fragments, plan.fragments), plan.budget) for plan, n in gemms)
    spill = max((need for need in needs if need.excess > 0), key=lambda s: s.excess, default=None)
    return PlanSummary((hash_without_hints(function), *plans), spill)
