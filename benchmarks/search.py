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

    The best of the others depends on the first knob, so each of its values is a start of its own.
    """

    @cache
    def cost_of(point: tuple[Any, ...]) -> float:
        return cost(dict(zip(knobs, point, strict=True)))

    def descend(start: Any) -> tuple[Any, ...]:
        best, before = (start, *(values[0] for values in others)), None
        while best != before:
            before = best
            for axis, values in enumerate(others, 1):
                turns = ((*best[:axis], value, *best[axis + 1 :]) for value in values)
                best = min(best, *turns, key=cost_of)
        return best

    first, *others = knobs.values()
    found = product(first, *others) if exhaustive else map(descend, first)
    return dict(zip(knobs, min(found, key=cost_of), strict=True))
