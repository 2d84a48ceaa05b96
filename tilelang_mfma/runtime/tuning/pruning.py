"""Which configurations are not worth compiling."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilelang_mfma.arch import get_arch
from tilelang_mfma.runtime.lowered import lowering
from tilelang_mfma.runtime.naming import PARAMETERS
from tilelang_mfma.runtime.tuning.survey import Survey

from .records import Config, summary


def prune(
    configs: Sequence[Config],
    funcs: Mapping[int, Any],
    plan: Callable[[Any], Survey],
    context: Any,
    pass_configs: Config,
) -> dict[int, str]:
    """The reason for each drop, by index into `configs`."""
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
        budget = get_arch(str(context.target.attrs["mcpu"])).registers_per_lane(survey.threads)
        if twin != index:
            reasons[index] = _same_code(configs[index], configs[twin])
        elif survey.registers > budget:
            excess[index] = survey.registers - budget
            reasons[index] = (
                f"needs about {survey.registers} registers a lane, and {survey.threads} threads "
                f"leave each {budget}: it would spill"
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
