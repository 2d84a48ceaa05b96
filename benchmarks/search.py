"""Finds a compiler's best knobs without trying them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any


def best_knobs(
    knobs: Mapping[str, Sequence[Any]],
    cost: Callable[[dict[str, Any]], float],
    exhaustive: bool = False,
) -> dict[str, Any]:
    """From each knob's first value, turns one knob at a time until no turn lowers the cost.

    The first knob turns last, so that it is judged with the others set well for it.
    """

    @cache
    def cost_of(point: tuple[Any, ...]) -> float:
        return cost(dict(zip(knobs, point, strict=True)))

    axes = list(knobs.values())
    best, before = tuple(values[0] for values in axes), None
    if exhaustive:
        best = min(product(*axes), key=cost_of)
    while best != before:
        before = best
        for axis, values in reversed(list(enumerate(axes))):
            turns = ((*best[:axis], value, *best[axis + 1 :]) for value in values)
            best = min(best, *turns, key=cost_of)
    return dict(zip(knobs, best, strict=True))
