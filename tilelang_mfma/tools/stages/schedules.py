"""The text form of a plan's schedules."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.plan.schedules import LoopSchedule
from tilelang_mfma.program.nodes import Loop
from tilelang_mfma.schedule.steps import Do, Event, Step, Unit
from tilelang_mfma.tools.stages.nodes import header

_LETTERS = {Unit.MATRIX: "M", Unit.VECTOR: "V", Unit.LDS: "R", Unit.MEMORY: "P"}
_KEY = "M MFMA, V vector work, R LDS read, P prefetch, | barrier, ' an iteration ahead"
_WIDTH = 100


def schedules_text(plan: Plan) -> str:
    lines = [line for found in plan.schedules.items() for line in _lines(*found)]
    has_events = any(schedule.order for schedule in plan.schedules.values())
    return "\n".join(lines + [f"({_KEY})"] * has_events) or "no loop is pipelined"


def _lines(loop: Loop, schedule: LoopSchedule) -> Iterator[str]:
    yield f"{header(loop.header)}: {schedule.kind or 'no schedule'}"
    fields = {"why": schedule.reason}
    if isinstance(loop, Pipeline):
        distances = zip(loop.copies, schedule.distances, strict=True)
        fields["distances"] = ", ".join(f"{copy.target.buffer.name} {n}" for copy, n in distances)
        fields["unroll"] = str(schedule.unroll or "completely")
    if schedule.order:
        fields["accumulators"] = "AGPRs" if schedule.in_agprs else "VGPRs"
        for name, events in schedule.order._asdict().items():
            fields[name] = _folded([*_words(schedule.steps, events or ())]) or "none"
    for name, value in fields.items():
        start = f"  {name}:".ljust(16)
        yield textwrap.fill(value, _WIDTH, initial_indent=start, subsequent_indent=" " * len(start))


def _words(steps: Sequence[Step], events: Sequence[Event]) -> Iterator[str]:
    """Names each event, but for the steps that take no time."""
    for do, number, lead in events:
        if do in (Do.BARRIER, Do.HANDOVER):
            yield "|"
        elif do in (Do.WAIT_VMCNT, Do.PRIORITY):
            yield f"{'vmcnt' if do is Do.WAIT_VMCNT else 'priority'}={number}"
        elif steps[number].cycles:
            yield _LETTERS[steps[number].unit] + "'" * lead


def _folded(words: Sequence[str]) -> str:
    """Writes `M M M R M M M R` as `2(3M R)`."""
    letters = {word: chr(ord("A") + n) for n, word in enumerate(dict.fromkeys(words))}
    meanings = {letter: word for word, letter in letters.items()}

    def fold(text: str) -> Iterator[str]:
        while text:
            repeats = (re.match(f"(.{{{n}}})\\1*", text) for n in range(1, min(len(text), 16) + 1))
            best = max(filter(None, repeats), key=lambda found: len(found[0]) - len(found[1]))
            unit, count, text = best[1], len(best[0]) // len(best[1]), text[best.end() :]
            inner = meanings[unit] if len(unit) == 1 else f"({' '.join(fold(unit))})"
            yield str(count) * (count > 1) + inner

    return " ".join(fold("".join(map(letters.__getitem__, words))))
