"""Layout inference: chooses the layouts of all of a kernel's fragments together.

A kernel is a graph: GEMMs and elementwise loops, joined by the fragments that they share. Tiling a
GEMM fixes its fragments; a fixed fragment fixes the loops that run over it, and those fix their
other fragments. Where two demands meet and differ, the fragment will be converted,
which is a cost and never an error.

GEMMs are tiled one after another, each at the least cost to itself and to the GEMMs that its
layouts reach. So the work grows linearly with their number. Trials are priced on tilings alone. The
layouts that stay are those that `GemmMFMA.infer_layout` gives for the winner.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from math import gcd, prod
from typing import Any

from tilelang_mfma.arch import MAX_VGPRS
from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.layout.distribution import (
    Axis,
    Distribution,
    ceil_div,
    registers,
    threads,
    unused_digits,
)
from tilelang_mfma.plan import subscripts
from tilelang_mfma.plan.subscripts import Subscripts
from tilelang_mfma.tileop import tilings
from tilelang_mfma.tileop.tilings import Request

_FEWEST_LANES = 8
"""An axis is padded unless this divides it. Unproven: `gfx950/ops/attention-72` is the same at
1."""
_TRIALS = 64
"""Bounds compile time: tilings of one GEMM whose effect on the rest of the kernel is worked out."""
_CONVERSION, _LDS_BYTES_A_CYCLE = 2000, 16
"""A conversion's cycles for barriers, and its rate through LDS. With no cost,
`gfx950/ops/attention-72` is estimated 18% slower, and the same with just the first at 0."""

_ELEMENT = 16
"""Cycles that a loop spends on each of a thread's elements. Unproven."""
WHOLE_ROW = MAX_VGPRS // 2
"""The most registers of a fragment whose rows an inner loop walks along, as a serial scan does."""


@dataclass(frozen=True, eq=False)
class Fragment:
    key: Any
    shape: tuple[int, ...]
    size: int
    given: Distribution | None = None
    """A layout that is not ours to choose."""


@dataclass(frozen=True, eq=False)
class Use:
    fragment: Fragment
    subscripts: Subscripts
    writes: bool = False

    def wanted(self, loop: Distribution) -> Distribution | None:
        return subscripts.wanted(self.subscripts, self.fragment.shape, loop)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Elementwise work or a reduction, over `shape`. It runs `weight` times as often as others."""

    shape: tuple[int, ...]
    uses: tuple[Use, ...]
    threads: int
    weight: float = 1.0
    given: Mapping[int, Axis] = field(default_factory=dict)
    run: int = 1
    """Neighbours along the last axis that a thread should have, if nothing else decides."""


@dataclass(frozen=True, eq=False)
class GemmUse:
    request: Request
    operands: tuple[Fragment | None, ...]
    """None for those in LDS."""
    c: Fragment
    infer: Callable[[Tiling], Mapping[Fragment, Distribution]]
    """Gives the layouts of its fragments for a tiling, C's first."""
    weight: float = 1.0


@dataclass
class Layouts:
    """The planner's answer."""

    of: MutableMapping[Fragment | Sweep, Distribution] = field(default_factory=dict)
    tilings: dict[GemmUse, Tiling] = field(default_factory=dict)
    cost: float = 0.0
    conversions: int = 0


def plan_layouts(
    gemms: Sequence[GemmUse], loops: Sequence[Sweep], fragments: Iterable[Fragment]
) -> Layouts:
    """Lays out every fragment and every loop."""
    planner = _Planner(gemms, loops, list(fragments))
    best = planner.plan(gemms)
    if best.conversions and len(gemms) > 1:
        best = min(best, planner.plan(gemms[::-1]), key=lambda layouts: layouts.cost)
    planner.finish(best)
    return best


def walks_rows(uses: Sequence[Use]) -> bool:
    """Whether the loop picks the rows of some matrix, and something else goes along them."""
    forms = (use.subscripts or () for use in uses)
    return any(
        any(s.terms for s in form) and any(s.alignment == 1 and not s.terms for s in form)
        for form in forms
    )


def _is_spread(distribution: Distribution) -> bool:
    """Whether some thread lacks some element."""
    return any(axis.digits for axis in distribution.axes)


def _conversion_cost(shape: Sequence[int], size: int) -> float:
    """Prices two barriers that drain the matrix cores, and a pass through LDS."""
    return _CONVERSION + prod(shape) * size / _LDS_BYTES_A_CYCLE


@lru_cache(maxsize=4096)
def _ranked(
    request: Request, operands: tuple[Distribution | None, ...], c: Distribution | None
) -> tuple[tuple[float, Tiling], ...]:
    """Lists the cheapest tilings, counting the conversion of fragments already laid out."""
    options = list(tilings.candidates(request))
    if c is not None:
        options += [(tilings.cost(request, t), t) for t in tilings.with_result(request, c)]
    problem, priced = request.problem, []
    for price, first in options:
        tiling = tilings.with_operands(first, operands) if any(operands) else first
        if tiling is not first:
            price = tilings.cost(request, tiling)
        if c is not None and c != tiling.c:
            price += 2 * _conversion_cost(c.shape, 4)
        for index, held in enumerate(operands):
            if held is not None and not _takes(tiling, index, held):
                price += _conversion_cost(held.shape, problem.size(index))
        priced.append((price, tiling))
    return tuple(sorted(priced, key=lambda option: option[0])[:_TRIALS])


def _takes(tiling: Tiling, operand: int, held: Distribution) -> bool:
    outer = held.axes[1 - tiling.problem.k_dim(operand)]
    return outer == tiling.outer_axis(operand) and held == tiling.operand(operand)


class _Planner:
    def __init__(
        self, gemms: Sequence[GemmUse], loops: Sequence[Sweep], fragments: list[Fragment]
    ) -> None:
        self._fragments, self._every_loop = fragments, loops
        self._loops: Mapping[Fragment, list[tuple[Sweep, Use]]] = defaultdict(list)
        self._gemms: Mapping[Fragment, list[GemmUse]] = defaultdict(list)
        for loop in loops:
            for use in loop.uses:
                self._loops[use.fragment].append((loop, use))
        for gemm in gemms:
            for fragment in filter(None, (*gemm.operands, gemm.c)):
                self._gemms[fragment].append(gemm)

    def plan(self, gemms: Sequence[GemmUse]) -> Layouts:
        layouts = Layouts({f: f.given for f in self._fragments if f.given is not None})
        fixed = [f for f in self._fragments if f.given and _is_spread(f.given)]
        for loop in (loop for loop in self._every_loop if loop.given):
            fixed += self._fix(layouts, loop, _deal(loop, loop.given))
        self._spread(layouts, fixed)
        for gemm in gemms:
            best: tuple[float, Layouts] | None = None
            for floor, tiling in islice(self._options(gemm, layouts), _TRIALS):
                if best is not None and floor * gemm.weight >= best[0]:
                    break
                trial = self._try(gemm, tiling, layouts)
                score = trial.cost + self._burden(gemm, trial, layouts)
                if best is None or score < best[0]:
                    best = (score, trial)
            assert best is not None
            self._adopt(gemm, best[1], layouts)
        return layouts

    def _adopt(self, gemm: GemmUse, trial: Layouts, layouts: Layouts) -> None:
        """Gives the GEMM's fragments their inferred layouts, which its tiling then follows."""
        tiling, final = trial.tilings[gemm], Layouts(ChainMap({}, layouts.of))
        inferred = gemm.infer(tiling)
        for fragment, layout in inferred.items():
            self._demand(final, fragment, layout, gemm.weight)
        operands = [inferred[fragment] if fragment else None for fragment in gemm.operands]
        layouts.of.update(_added(final))
        layouts.tilings[gemm] = tilings.following(gemm.request, tiling, inferred[gemm.c], operands)
        layouts.cost += trial.cost
        layouts.conversions += trial.conversions

    def _options(self, gemm: GemmUse, layouts: Layouts) -> Sequence[tuple[float, Tiling]]:
        operands = tuple(layouts.of.get(f) if f else None for f in gemm.operands)
        return _ranked(gemm.request, operands, layouts.of.get(gemm.c))

    def _try(self, gemm: GemmUse, tiling: Tiling, layouts: Layouts) -> Layouts:
        """Finds what this tiling would add. C goes first, as it may come round as an operand."""
        trial = Layouts(ChainMap({}, layouts.of))
        self._demand(trial, gemm.c, tiling.c, 2 * gemm.weight)
        tiling = tilings.with_operands(
            tiling, [trial.of.get(f) if f else None for f in gemm.operands]
        )
        for index, fragment in enumerate(gemm.operands):
            if fragment is not None:
                self._demand(trial, fragment, tiling.operand(index), gemm.weight)
        trial.tilings[gemm] = tiling
        trial.cost += tilings.cost(gemm.request, tiling) * gemm.weight
        return trial

    def _burden(self, gemm: GemmUse, trial: Layouts, layouts: Layouts) -> float:
        """Finds how much dearer the trial makes the GEMMs that are still to be tiled."""
        reached = {g for f in _added(trial) if isinstance(f, Fragment) for g in self._gemms[f]}
        return sum(
            (self._options(g, trial)[0][0] - self._options(g, layouts)[0][0]) * g.weight
            for g in reached
            if g is not gemm and g not in layouts.tilings
        )

    def _demand(
        self, layouts: Layouts, fragment: Fragment, wanted: Distribution, weight: float
    ) -> None:
        if fragment not in layouts.of:
            layouts.of[fragment] = wanted
            self._spread(layouts, [fragment])
        elif layouts.of[fragment] != wanted:
            _convert(layouts, fragment, weight)

    def _spread(self, layouts: Layouts, start: Iterable[Fragment]) -> None:
        queue = deque(start)
        while queue:
            fragment = queue.popleft()
            for loop, use in self._loops[fragment]:
                if loop in layouts.of:
                    continue
                known, serves = subscripts.loop_axes(use.subscripts, layouts.of[fragment])
                if not serves:
                    _convert(layouts, fragment, loop.weight)
                elif known and all(i in known or n == 1 for i, n in enumerate(loop.shape)):
                    queue += self._fix(layouts, loop, _deal(loop, known))

    def _fix(self, layouts: Layouts, loop: Sweep, distribution: Distribution) -> list[Fragment]:
        """Lays out a loop, and returns the fragments that this lays out."""
        layouts.of[loop] = distribution
        fresh = []
        for use in loop.uses:
            fragment, wanted = use.fragment, use.wanted(distribution)
            if (held := layouts.of.get(fragment)) is not None:
                if held != wanted and _is_spread(held):
                    _convert(layouts, fragment, loop.weight)
            elif wanted is not None and self._may_decide(use, wanted, distribution):
                layouts.of[fragment] = wanted
                fresh.append(fragment)
        return fresh

    def _may_decide(self, use: Use, wanted: Distribution, loop: Distribution) -> bool:
        """Whether a loop may lay a fragment out: not from one row of a GEMM's, nor bloated."""
        if self._gemms[use.fragment] and not all(s.terms for s in use.subscripts or ()):
            return False
        even = prod(wanted.shape) // wanted.threads
        return wanted.registers <= max(loop.registers, 2 * even, 16, WHOLE_ROW * walks_rows([use]))

    def finish(self, layouts: Layouts) -> None:
        """Lays out what no GEMM decides: wider loops first, since narrower ones follow from them.

        If that needs a conversion, another of the loops may be the better one to start from.
        """
        loops = sorted(self._every_loop, key=_precedence)
        for loop in (loop for loop in loops if loop not in layouts.of):
            joined = self._joined(loop, layouts)
            group = [other for other in loops if other in joined]
            best = self._starting_from(group, layouts)
            for other in islice(group[1:], _TRIALS if best.conversions else 0):
                trial = self._starting_from([other, *group], layouts)
                best = trial if trial.cost < best.cost else best
            layouts.of.update(_added(best))
        for fragment in (f for f in self._fragments if f not in layouts.of):
            first, _ = self._loops[fragment][0]
            layouts.of[fragment] = _deal(Sweep(fragment.shape, (), first.threads), {})

    def _joined(self, loop: Sweep, layouts: Layouts) -> set[Sweep]:
        """Finds the loops that this one reaches, through fragments that have no layout yet."""
        found, queue = {loop}, [loop]
        while queue:
            free = (use.fragment for use in queue.pop().uses if use.fragment not in layouts.of)
            new = {other for f in free for other, _ in self._loops[f] if other not in layouts.of}
            queue += new - found
            found |= new
        return found

    def _starting_from(self, loops: Sequence[Sweep], layouts: Layouts) -> Layouts:
        """Lays out the loops in turn. Where one walks along rows, their lengths are priced too."""
        trial = Layouts(ChainMap({}, layouts.of))
        for loop in (loop for loop in loops if loop not in trial.of):
            self._spread(trial, self._fix(trial, loop, _complete(loop, trial)))
        if any(walks_rows(loop.uses) for loop in loops):
            trial.cost += _ELEMENT * sum(
                trial.of[loop].registers * loop.weight for loop in {*loops}
            )
        return trial


def _precedence(loop: Sweep) -> tuple[int, ...]:
    """Ranks loops by size, and then by the width of the elements that they move as vectors."""
    return -len(loop.shape), -prod(loop.shape), loop.run == 1, loop.run


def _added(trial: Layouts) -> Mapping[Fragment | Sweep, Distribution]:
    assert isinstance(trial.of, ChainMap)
    return trial.of.maps[0]


def _convert(layouts: Layouts, fragment: Fragment, weight: float) -> None:
    layouts.cost += _conversion_cost(fragment.shape, fragment.size) * weight
    layouts.conversions += 1


def _complete(loop: Sweep, layouts: Layouts) -> Distribution:
    """Lays out a loop to agree with what is known of its fragments, written ones first."""
    known: dict[int, Axis] = {}
    for use in sorted(loop.uses, key=lambda use: not use.writes):
        held = layouts.of.get(use.fragment)
        if held is not None and (use.writes or _is_spread(held)):
            merged = subscripts.loop_axes(use.subscripts, held)[0] | known
            if unused_digits(list(merged.values()), loop.threads) is not None:
                known = merged
    return _deal(loop, known)


def _deal(loop: Sweep, known: Mapping[int, Axis]) -> Distribution:
    """Gives the threads that the known axes leave free to the other axes, the last one first.

    Each takes what divides it evenly, and then what is left, even if that pads it.
    """
    free = list(unused_digits(list(known.values()), loop.threads) or ())
    share = max(prod(loop.shape) // loop.threads, 1)
    run = 1 if known else gcd(loop.run, 1 << share.bit_length() - 1)
    last = len(loop.shape) - 1
    digits = {
        i: [registers(run if i == last else 1)] for i in range(last, -1, -1) if i not in known
    }
    for evenly in (True, False):
        for i, own in digits.items():
            left = ceil_div(loop.shape[i], prod(digit.size for digit in own))
            divides = evenly and left % _FEWEST_LANES == 0
            room = left & -left if divides else 1 << (left - 1).bit_length()
            while free and (size := gcd(free[0].size, room)) > 1:
                own.append(threads(size, free[0].stride))
                rest = threads(free[0].size // size, free[0].stride * size)
                free[:1] = [rest] * (rest.size > 1)
                room //= size
    for digit in free:  # Such as the third of three waves.
        taken = {i: prod(d.size for d in own) for i, own in digits.items()}
        roomy = (digits[i] for i in digits if loop.shape[i] >= digit.size * taken[i])
        next(roomy, []).append(digit)
    axes = {**known, **{i: Axis.of(*own) for i, own in digits.items()}}
    return Distribution(loop.shape, tuple(axes[i] for i in range(last + 1)), loop.threads)
