"""Prints and verifies the compiler's stages. `docs/architecture.md` walks through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tilelang_mfma.tools.stages import checks, nodes, schedules, thread


class Stage(NamedTuple):
    text: Callable[[Any], str]
    verify: Callable[[Any], None]


STAGES = {
    "tir": Stage(thread.script, checks.check_tir),
    "program": Stage(nodes.program_text, checks.check_program),
    "plan": Stage(nodes.plan_text, checks.check_plan),
    "schedule": Stage(schedules.schedules_text, checks.check_schedules),
    "thread": Stage(thread.outline, checks.check_thread),
}
"""What each launch goes through. Clang then checks the HIP, and the sanitizer the assembly."""


def verify(stage: str, value: Any) -> None:
    """Raises `BrokenStage` unless the value keeps the stage's rules. It suits `watching`."""
    STAGES[stage].verify(value)
