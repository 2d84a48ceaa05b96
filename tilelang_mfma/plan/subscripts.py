"""How a loop's subscripts tie a fragment's axes to its own, in both directions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tilelang_mfma.layout.distribution import Axis, Distribution, registers, unused_digits


@dataclass(frozen=True, order=True)
class Term:
    """`scale * (variable // divisor % modulus)`, with no remainder taken if `modulus` is 0."""

    scale: int
    variable: int
    divisor: int = 1
    modulus: int = 0


@dataclass(frozen=True)
class Subscript:
    """A sum of terms, each below the next one's scale, and of a multiple of `alignment`.

    Something below the first scale may be added as well.
    """

    terms: tuple[Term, ...]
    alignment: int = 0

    def axis(self, loop: Distribution) -> Axis | None:
        """Finds the fragment's axis with which each thread holds what its iterations touch."""
        parts = ((t.scale, loop.axes[t.variable].part(t.divisor, t.modulus)) for t in self.terms)
        axis = _joined(parts)
        return None if axis is None or self.alignment % axis.period else axis

    def parts(self, axis: Axis) -> dict[Term, Axis] | None:
        """Splits an axis into each term's share. None if the terms cannot follow it."""
        scales = [1, *(term.scale for term in self.terms), 0]
        below, *parts = (axis.part(low, high // low) for low, high in pairwise(scales))
        if below != Axis() or self.alignment % axis.period:
            return None
        found = {t: part for t, part in zip(self.terms, parts, strict=True) if part is not None}
        return found if len(found) == len(parts) else None


def _joined(parts: Iterable[tuple[int, Axis | None]]) -> Axis | None:
    """Makes the axis of a sum of numbers with these scales and axes. Registers fill the gaps."""
    digits, place = [], 1
    for scale, part in parts:
        if part is None or scale % place:
            return None
        if part.digits:
            digits += [registers(scale // place), *part.digits]
            place = scale * part.period
    return Axis.of(*digits)


Subscripts = Sequence[Subscript] | None
"""Those of one access. None if any takes some other form."""


def wanted(
    subscripts: Subscripts, shape: tuple[int, ...], loop: Distribution
) -> Distribution | None:
    """Finds the layout, if any, in which each thread holds just what its iterations touch."""
    axes = tuple(axis for s in subscripts or () if (axis := s.axis(loop)) is not None)
    if subscripts is None or len(axes) < len(shape) or unused_digits(axes, loop.threads) is None:
        return None
    return Distribution(shape, axes, loop.threads)


def loop_axes(subscripts: Subscripts, held: Distribution) -> tuple[dict[int, Axis], bool]:
    """Finds the loop's axes that follow from the fragment's, and whether that can serve it."""
    shares = [s.parts(axis) for s, axis in zip(subscripts or (), held.axes, strict=False)]
    by_variable = defaultdict(list)
    for term, part in (item for share in shares for item in (share or {}).items()):
        by_variable[term.variable].append((term.divisor, term.modulus, part))
    known = {}
    for variable, pieces in by_variable.items():
        pieces.sort(key=lambda piece: piece[0])
        ends = [divisor * modulus for divisor, modulus, _ in pieces]
        if [1, *ends] == [*(divisor for divisor, _, _ in pieces), 0]:
            known[variable] = _joined((divisor, part) for divisor, _, part in pieces)
    return {v: axis for v, axis in known.items() if axis is not None}, None not in shares
