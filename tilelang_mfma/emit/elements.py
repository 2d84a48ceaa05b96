"""Loops over the elements that one thread holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import gcd

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.distribution import Distribution, Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.program.effects import Effects


@dataclass(frozen=True)
class Element:
    """One iteration's element."""

    coordinates: tuple[Index, ...]
    first: tuple[Index, ...]
    """The coordinates that thread 0 has in the same register."""
    positions: tuple[Index, ...]
    """Of the register, along each axis."""


def unshared(number: Index, limit: int) -> tuple[list[tirx.Stmt], Index]:
    """Gives a thread's or a workgroup's number a name of its own, in an opaque VGPR.

    Addresses that a prologue shared with an epilogue would hold registers throughout the main loop.
    """
    name = tirx.Var("number", "int32")
    bind = tirx.Bind(name, helpers.OPAQUE_VGPR.value("int32", number.astype("int32")))
    return [bind], name & (1 << (limit - 1).bit_length()) - 1


def for_each(
    distribution: Distribution,
    thread: Index,
    limits: Sequence[Index],
    body: Callable[[Element], tirx.Stmt],
    lanes: Callable[[int, Callable[[Index], tirx.Stmt]], tirx.Stmt],
    rolled: Collection[int] = (),
) -> tirx.Stmt:
    """Runs `body` on each element of `thread` that is inside `limits`.

    `lanes` makes the innermost loop, over elements that are neighbours in the tile. The `rolled`
    axes are not unrolled, and go on to their limits even beyond the distribution's shape.
    """
    axes, order = distribution.axes, distribution.order
    positions: list[Index] = [0] * len(axes)
    if not axes:
        return lanes(1, lambda _: body(Element((), (), ())))
    minor = order[-1]
    static = isinstance(limits[minor], int)
    run = gcd(axes[minor].run(distribution.shape[minor]), WIDEST, limits[minor] if static else 0)

    def inside(axis: int, coordinate: Index) -> list[tirx.PrimExpr]:
        limit = limits[axis]
        whole = isinstance(limit, int) and limit == distribution.padded_shape[axis]
        return [] if whole else [tirx.convert(coordinate < limit)]

    def shifted(values: list[Index], lane: Index) -> tuple[Index, ...]:
        return tuple(value + lane if i == minor else value for i, value in enumerate(values))

    def vector() -> tirx.Stmt:
        at, first = (
            [a.coordinate(t, p) for a, p in zip(axes, positions, strict=True)] for t in (thread, 0)
        )

        def element(lane: Index) -> tirx.Stmt:
            found = Element(shifted(at, lane), shifted(first, lane), shifted(positions, lane))
            return ir.when([] if static else inside(minor, at[minor] + lane), body(found))

        guards = [g for i in order if static or i != minor for g in inside(i, at[i])]
        return ir.when(guards, lanes(run, element))

    def nest(level: int) -> tirx.Stmt:
        if level == len(order):
            return vector()
        dim = order[level]
        step = run if dim == minor else 1

        def iteration(index: Index) -> tirx.Stmt:
            positions[dim] = index * step
            return nest(level + 1)

        if dim not in rolled:
            count = ceil_div(axes[dim].used(distribution.shape[dim]), step)
            return _unswitched(ir.loop(count, iteration))
        period = axes[dim].period
        held = (limits[dim] + period - 1) // period * (period // axes[dim].width)
        return ir.loop((held + step - 1) // step, iteration, tirx.ForKind.SERIAL)

    return nest(0)


def _unswitched(loop: tirx.Stmt) -> tirx.Stmt:
    """Unswitches the loop, on a condition that is the same in every iteration."""
    branch = loop.body if isinstance(loop, tirx.For) else None
    if not isinstance(branch, tirx.IfThenElse) or branch.else_case is not None:
        return loop
    needs = Effects.of(branch.condition)
    if needs.accesses or needs.calls or loop.loop_var in needs.variables:
        return loop
    return ir.when([branch.condition], _unswitched(ir.with_loop(loop, body=branch.then_case)))
