"""Derives a software pipeline's prologue and epilogue from its steady state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilelang_mfma.schedule.steps import Do, Event, Step


class Expansion(NamedTuple):
    """Here the number of a WAIT_VMCNT is how many of the wave's direct loads may stay in flight."""

    prologue: tuple[Event, ...]
    """Their leads are the numbers of their iterations."""
    steady: tuple[Event, ...]
    epilogue: tuple[Event, ...] | None
    """The rest of the last iteration, if that is peeled. The steady state then runs once less, and
    the loop must not be empty. Loads and reads may be made for iterations that do not exist."""


def expanded(steps: Sequence[Step], events: Sequence[Event], peel: bool = False) -> Expansion:
    """Expands a steady state. The last iteration is peeled if steps compute ahead, or on `peel`."""
    lead = max(event.lead for event in events)
    filling = [
        event._replace(lead=own)
        for number in range(-lead, 0)
        for event in events
        if event.do not in (Do.HANDOVER, Do.PRIORITY)
        and (own := max(number + event.lead, 0 if event.do is Do.BARRIER else -1)) >= 0
    ]
    prologue = _without_idle_barriers(filling)
    pasts = [prologue]
    for number in range(lead):
        pasts.append([*pasts[-1], *_later(events, number)])

    def after_any_past(these: Sequence[Event]) -> tuple[Event, ...]:
        counted = (
            _counted(steps, [*past, *_later(these, number)])[len(past) :]
            for number, past in enumerate(pasts)
        )
        return _merged(
            event._replace(number=min(each.number for each in found))
            for event, *found in zip(these, *counted, strict=True)
        )

    peel |= any(event.is_step and event.lead and steps[event.number].computes for event in events)
    epilogue = after_any_past([event for event in events if not event.lead]) if peel else None
    return Expansion(_merged(_counted(steps, prologue)), after_any_past(events), epilogue)


def _later(events: Iterable[Event], iterations: int) -> list[Event]:
    return [event._replace(lead=event.lead + iterations) for event in events]


def _without_idle_barriers(events: Sequence[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in events:
        if event.do is not Do.BARRIER or (kept and kept[-1].do is not Do.BARRIER):
            kept.append(event)
    return kept


def _counted(steps: Sequence[Step], events: Iterable[Event]) -> list[Event]:
    """Gives each wait its count. Loads arrive in order, so it leaves those issued later."""
    issued: dict[tuple[int, int], int] = {}
    found = []
    for event in events:
        if event.is_step and steps[event.number].is_direct:
            issued[event.number, event.lead] = len(issued) + 1
        if event.do is Do.WAIT_VMCNT:
            event = event._replace(number=len(issued) - issued[event.number, event.lead])
        found.append(event)
    return found


def _merged(events: Iterable[Event]) -> tuple[Event, ...]:
    kept: list[Event] = []
    for event in events:
        if event.do is Do.WAIT_VMCNT and kept and kept[-1].do is Do.WAIT_VMCNT:
            event = min(event, kept.pop(), key=lambda wait: wait.number)
        kept.append(event)
    return tuple(kept)
