"""A schedule written out: the rounds that fill the pipeline, the loop's own, and the last."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilelang_mfma.schedule.steps import Do, Event, Step


@dataclass(frozen=True)
class Rounds:
    """Here the number of a LAND is how many of the wave's direct loads may stay in flight."""

    first: list[Event]
    """Their leads are the numbers of their trips."""
    steady: list[Event]
    last: list[Event] | None
    """The rest of the last trip, as where steps compute ahead. The loop then has a round less, and
    all of it needs a trip to exist. Loads and reads may always be made for trips that do not."""


def write_out(steps: Sequence[Step], events: Sequence[Event], peel: bool = False) -> Rounds:
    """With `peel`, the last trip stands apart in any case, and so refills nothing."""
    lead = max(event.lead for event in events)
    filling = [
        event._replace(lead=trip)
        for number in range(-lead, 0)
        for event in events
        if event.do not in (Do.TURN, Do.PRIORITY)
        and (trip := max(number + event.lead, 0 if event.do is Do.BARRIER else -1)) >= 0
    ]
    first = _without_idle_barriers(filling)
    pasts = [first]
    for number in range(lead):
        pasts.append([*pasts[-1], *_in_round(events, number)])

    def after_any_past(these: Sequence[Event]) -> list[Event]:
        counted = (
            _counted(steps, [*past, *_in_round(these, number)])[len(past) :]
            for number, past in enumerate(pasts)
        )
        return _merged(
            event._replace(number=min(each.number for each in found))
            for event, *found in zip(these, *counted, strict=True)
        )

    ahead = any(event.is_step and event.lead and steps[event.number].computes for event in events)
    last = after_any_past([event for event in events if not event.lead]) if ahead or peel else None
    return Rounds(_merged(_counted(steps, first)), after_any_past(events), last)


def _in_round(events: Iterable[Event], number: int) -> list[Event]:
    return [event._replace(lead=event.lead + number) for event in events]


def _without_idle_barriers(events: Sequence[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in events:
        if event.do is not Do.BARRIER or (kept and kept[-1].do is not Do.BARRIER):
            kept.append(event)
    return kept


def _counted(steps: Sequence[Step], events: Iterable[Event]) -> list[Event]:
    """Loads arrive in order, so waiting for one leaves those issued after it."""
    issued: dict[tuple[int, int], int] = {}
    found = []
    for event in events:
        if event.is_step and steps[event.number].is_direct:
            issued[event.number, event.lead] = len(issued) + 1
        if event.do is Do.LAND:
            event = event._replace(number=len(issued) - issued[event.number, event.lead])
        found.append(event)
    return found


def _merged(events: Iterable[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in events:
        if event.do is Do.LAND and kept and kept[-1].do is Do.LAND:
            event = min(event, kept.pop(), key=lambda land: land.number)
        kept.append(event)
    return kept
