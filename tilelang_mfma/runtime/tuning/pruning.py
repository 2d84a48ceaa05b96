"""Drops the configurations that are not worth compiling, by their plans alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilelang_mfma.runtime.lowered import lowering
from tilelang_mfma.runtime.naming import PARAMETERS
from tilelang_mfma.runtime.tuning.survey import PlanSummary

from .records import Config, summary


def prune(
    configs: Sequence[Config],
    funcs: Mapping[int, Any],
    plan: Callable[[Any], PlanSummary],
    context: Any,
    pass_configs: Config,
) -> dict[int, str]:
    """Gives the reason for each drop, by index into `configs`."""
    reasons: dict[int, str] = {}
    first: dict[object, int] = {}
    excess: dict[int, int] = {}
    funcs = {index: func.without_attr(PARAMETERS) for index, func in funcs.items()}
    for index, func in funcs.items():
        options = {**pass_configs, **(configs[index].get("pass_configs") or {})}
        try:
            with lowering(context, options):
                survey = plan(func)
        except (ValueError, RuntimeError) as error:
            reasons[index] = summary(error)
            continue
        twin = first.setdefault((survey.fingerprint, str(sorted(options.items()))), index)
        if twin != index:
            reasons[index] = _same_code(configs[index], configs[twin])
        elif spill := survey.spill:
            excess[index] = spill.excess
            reasons[index] = (
                f"needs about {spill.registers} registers a lane, and {spill.budget.threads} "
                f"threads leave each {spill.budget.registers}: it would spill"
            )
    if excess and len(reasons) == len(funcs):  # A kernel that spills is better than none.
        del reasons[min(excess, key=excess.__getitem__)]
    return reasons


def _same_code(config: Config, twin: Config) -> str:
    knobs = [name for name in {**twin, **config} if config.get(name) != twin.get(name)]
    if not knobs:
        return "is listed twice"
    other = ", ".join(f"{name}={twin.get(name, 'its default')}" for name in knobs)
    return f"gives the same code as with {other}"
