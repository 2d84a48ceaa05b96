"""Checks a saving, by making the change in the user's function, compiling it and estimating it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.kernel import LAYOUTS
from tilelang_mfma.runtime.call_time import time_call
from tilelang_mfma.tools.compiled import Compiled
from tilelang_mfma.tools.facts import Study

_MOST_TRIALS = 3
"""For one report. Each costs a compile and an estimate."""
_BUDGET = 10_000_000
"""Instructions that the estimates may take the simulator, or about 5 s. One is always made."""


@dataclass(frozen=True)
class Change:
    """An edit that can be made without the user."""

    edit: Callable[[tirx.PrimFunc], tirx.PrimFunc] = lambda function: function
    pass_configs: Mapping[str, Any] = field(default_factory=dict)


def with_stages(loop: tirx.For, stages: int) -> Change:
    def edit(found: tirx.For) -> tirx.For | None:
        if not found.loop_var.same_as(loop.loop_var):
            return None
        return ir.with_loop(found, annotations={**found.annotations, "num_stages": stages})

    return Change(lambda function: ir.rewrite(function, edit, "For"))


def with_annotation(root: tirx.SBlock, key: str, value: Any) -> Change:
    """Sets an annotation of a `T.Kernel`."""
    new = ir.with_block(root, annotations={**root.annotations, key: value})
    return Change(partial(_replaced, root, new))


def with_layouts(
    root: tirx.SBlock, given: Mapping[tirx.Var, Any], dropped: Collection[str] = ()
) -> Change:
    """Adds layouts to a `T.Kernel`'s, and drops others by their buffers' names."""
    kept = {k: v for k, v in root.annotations.get(LAYOUTS, {}).items() if k.name not in dropped}
    return with_annotation(root, LAYOUTS, {**kept, **given})


def _replaced(old: tirx.SBlock, new: tirx.SBlock, function: tirx.PrimFunc) -> tirx.PrimFunc:
    return ir.rewrite(function, lambda b: new if b.same_as(old) else None, "SBlock", outermost=True)


class Trials:
    """The few changes that one report may try."""

    def __init__(self, compiled: Compiled, study: Study) -> None:
        self._compiled, self._inputs = compiled, study.inputs
        self._microseconds, self.left = study.facts["microseconds"], 0
        # Source lines show that the function still lowers to the code that was estimated.
        if self._microseconds and compiled.is_users and compiled.executable.source_lines():
            cost = sum(sample.cost for sample in study.samples.values())
            self.left = min(max(_BUDGET // cost, 1), _MOST_TRIALS)

    def saving(self, change: Change) -> float:
        """Gives the microseconds that a call gains. 0 if the changed kernel is refused or fails."""
        self.left -= 1
        compiled = self._compiled
        changed = compiled.changed(change.edit(compiled.function), **change.pass_configs)
        if changed is None:
            return 0.0
        if changed.lowered.source == compiled.executable.lowered.source:
            return 0.0
        left = self._microseconds
        for timed in time_call(partial(changed.sandboxed_launches, self._inputs)):
            if timed.error or not timed.time or timed.time.doubt:
                return 0.0
            left -= timed.launches * timed.time.microseconds
        return left
