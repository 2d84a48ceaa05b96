"""What a function would need and become, found by planning alone. Tuning prunes with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilelang_mfma.plan.planner import Plan, hash_without_hints
from tilelang_mfma.program.nodes import Gemm, walk


@dataclass(frozen=True)
class Survey:
    """Each figure is the largest among the function's kernels."""

    registers: int
    """The fewest that a thread can do with: those of the largest GEMM's fragments."""
    threads: int
    fingerprint: tuple[object, ...]
    """The function and its plans. Functions that share one have the same code."""


def survey_of(function: tirx.PrimFunc, plans: Sequence[Plan]) -> Survey:
    gemms = ((plan, node) for plan in plans for node in walk(plan.nodes) if isinstance(node, Gemm))
    return Survey(
        max((plan.registers(node) for plan, node in gemms), default=0),
        max((plan.program.kernel.threads for plan in plans), default=1),
        (hash_without_hints(function.body), *plans),
    )
