"""Loops over the elements that one thread holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd

from tvm import tirx

from tilelang_mfma.intrinsics import device
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.moves import WIDEST


@dataclass(frozen=True)
class Element:
    """One iteration's element."""

    coordinates: tuple[Index, ...]
    first: tuple[Index, ...]
    """The coordinates that thread 0 has in the same register. They index a fragment statically."""
    positions: tuple[Index, ...]
    """Of the register, along each axis."""


def for_each(
    distribution: Distribution,
    thread: Index,
    body: Callable[[Element], tirx.Stmt],
    *,
    lanes: Callable[[int, Callable[[Index], tirx.Stmt]], tirx.Stmt] = device.loop,
    extents: Sequence[Index] | None = None,
) -> tirx.Stmt:
    """Run `body` on each element of `thread` that is inside `extents`, by default the shape.

    `lanes` makes the innermost loop, over elements that are neighbours in the tile.
    """
    axes, order = distribution.axes, distribution.order
    limits = distribution.shape if extents is None else extents
    positions: list[Index] = [0] * len(axes)
    if not axes:
        return body(Element((), (), ()))
    minor = order[-1]
    run = gcd(axes[minor].run(distribution.shape[minor]), WIDEST)
    if isinstance(limits[minor], int):
        run = gcd(run, limits[minor])

    def inside(axis: int, coordinate: Index) -> list[tirx.PrimExpr]:
        limit = limits[axis]
        whole = not axes[axis].digits or limit == distribution.padded_shape[axis]
        return [] if isinstance(limit, int) and whole else [coordinate < limit]

    def shifted(values: list[Index], lane: Index) -> tuple[Index, ...]:
        return tuple(value + lane if i == minor else value for i, value in enumerate(values))

    def vector() -> tirx.Stmt:
        at, first = (
            [a.coordinate(t, p) for a, p in zip(axes, positions, strict=True)] for t in (thread, 0)
        )
        static = isinstance(limits[minor], int)

        def element(lane: Index) -> tirx.Stmt:
            found = Element(shifted(at, lane), shifted(first, lane), shifted(positions, lane))
            return device.when([] if static else inside(minor, at[minor] + lane), body(found))

        guards = [g for i in order if static or i != minor for g in inside(i, at[i])]
        return device.when(guards, lanes(run, element))

    def nest(level: int) -> tirx.Stmt:
        if level == len(order):
            return vector()
        axis = order[level]
        step = run if axis == minor else 1

        def iteration(index: Index) -> tirx.Stmt:
            positions[axis] = index * step
            return nest(level + 1)

        return device.loop(-(-axes[axis].used(distribution.shape[axis]) // step), iteration)

    return nest(0)


def is_original(distribution: Distribution, thread: Index) -> list[tirx.PrimExpr]:
    """Conditions that hold in just one of each set of replicas."""
    return [digit.of(thread) == 0 for digit in distribution.replica_digits]
