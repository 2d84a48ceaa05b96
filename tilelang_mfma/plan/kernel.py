"""The layouts of all of a kernel's fragments, chosen together.

A kernel is a graph: GEMMs and elementwise loops, joined by the fragments that they share. Tiling a
GEMM fixes its fragments; a fixed fragment fixes the loops that run over it, and those fix their
other fragments. Where two demands meet and differ, the fragment will be converted through LDS,
which is a cost and never an error.

GEMMs are tiled one after another, each at the least cost to itself and to the GEMMs that its
layouts reach. So the work grows linearly with their number.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from math import gcd, prod

from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.layout.distribution import Axis, Distribution, threads, unused_digits
from tilelang_mfma.plan import gemm
from tilelang_mfma.plan.gemm import Request

_TRIALS = 64
"""Tilings of one GEMM whose effect on the rest of the kernel is worked out."""


@dataclass(frozen=True, eq=False)
class Fragment:
    key: Hashable
    shape: tuple[int, ...]
    size: int
    given: Distribution | None = None
    """A layout that is not ours to choose."""


@dataclass(frozen=True)
class Subscript:
    """`offset + variable // divisor`, where the offset is some multiple of `alignment`.

    With no variable, the subscript is the same in every iteration.
    """

    variable: int | None
    divisor: int = 1
    alignment: int = 0


@dataclass(frozen=True, eq=False)
class Use:
    fragment: Fragment
    subscripts: tuple[Subscript, ...] | None
    """None if they take some other form."""
    writes: bool = False

    def wanted(self, loop: Distribution) -> Distribution | None:
        """The layout in which each thread holds just what its iterations touch."""
        if self.subscripts is None:
            return None
        axes = []
        for subscript in self.subscripts:
            axis: Axis | None = Axis()
            if subscript.variable is not None:
                axis = loop.axes[subscript.variable].coarsened(subscript.divisor)
            if axis is None or subscript.alignment % axis.period:
                return None
            axes.append(axis)
        return Distribution(self.fragment.shape, tuple(axes), loop.threads)

    def served_by(self, held: Distribution, loop: Distribution) -> bool:
        if not self.writes and not _is_spread(held):
            return held.threads >= loop.threads
        return held == self.wanted(loop)

    def known_axes(self, held: Distribution) -> dict[int, Axis]:
        """The loop's axes that follow from the fragment's."""
        pairs = list(zip(self.subscripts or (), held.axes, strict=False))
        if any(s.variable is None and axis.digits for s, axis in pairs):
            return {}
        return {s.variable: axis for s, axis in pairs if s.variable is not None and s.divisor == 1}


@dataclass(frozen=True, eq=False)
class Loop:
    """Elementwise work or a reduction, over `shape`. It runs `weight` times as often as others."""

    shape: tuple[int, ...]
    uses: tuple[Use, ...]
    threads: int
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class Gemm:
    request: Request
    operands: tuple[Fragment | None, ...]
    """None for those in LDS."""
    c: Fragment
    weight: float = 1.0

    def demands(self, tiling: Tiling) -> Iterator[tuple[Fragment, Distribution]]:
        yield self.c, tiling.c
        for index, fragment in enumerate(self.operands):
            if fragment is not None:
                yield fragment, tiling.operand(index)


@dataclass
class Layouts:
    """The planner's answer."""

    of: MutableMapping[Fragment | Loop, Distribution] = field(default_factory=dict)
    tilings: dict[Gemm, Tiling] = field(default_factory=dict)
    cost: float = 0.0
    conversions: int = 0


def plan_layouts(gemms: Sequence[Gemm], loops: Sequence[Loop]) -> Layouts:
    """Lay out every fragment that a GEMM reaches, and the loops that touch one."""
    planner = _Planner(gemms, loops)
    best = planner.plan(gemms)
    if best.conversions and len(gemms) > 1:
        best = min(best, planner.plan(gemms[::-1]), key=lambda layouts: layouts.cost)
    planner.finish(best)
    return best


def _is_spread(distribution: Distribution) -> bool:
    """False if every thread holds every element."""
    return any(axis.digits for axis in distribution.axes)


def _conversion_cost(shape: Sequence[int], size: int) -> float:
    """Two barriers that drain the matrix cores, and a trip through LDS."""
    return 2000 + prod(shape) * size / 16


@lru_cache(maxsize=4096)
def _ranked(
    request: Request, operands: tuple[Distribution | None, ...], c: Distribution | None
) -> tuple[tuple[float, Tiling], ...]:
    """The cheapest tilings, counting the conversion of fragments that are laid out already."""
    options = list(gemm.candidates(request))
    if c is not None:
        options += [(gemm.cost(request, t), t) for t in gemm.with_result(request, c)]
    problem, priced = request.problem, []
    for price, first in options:
        tiling = gemm.with_operands(first, operands) if any(operands) else first
        if tiling is not first:
            price = gemm.cost(request, tiling)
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
    def __init__(self, gemms: Sequence[Gemm], loops: Sequence[Loop]) -> None:
        self._loops: Mapping[Fragment, list[tuple[Loop, Use]]] = defaultdict(list)
        self._gemms: Mapping[Fragment, list[Gemm]] = defaultdict(list)
        for loop in loops:
            for use in loop.uses:
                self._loops[use.fragment].append((loop, use))
        for one in gemms:
            for fragment in filter(None, (*one.operands, one.c)):
                self._gemms[fragment].append(one)
        self._reached = self._reach(self._gemms)

    def _reach(self, start: Iterable[Fragment]) -> list[Fragment]:
        found = dict.fromkeys(start)
        queue = deque(found)
        while queue:
            for loop, _ in self._loops[queue.popleft()]:
                fresh = [use.fragment for use in loop.uses if use.fragment not in found]
                found.update(dict.fromkeys(fresh))
                queue += fresh
        return list(found)

    def plan(self, gemms: Sequence[Gemm]) -> Layouts:
        layouts = Layouts({f: f.given for f in self._reached if f.given is not None})
        self._spread(layouts, [f for f in self._reached if f.given and _is_spread(f.given)])
        for one in gemms:
            best: tuple[float, Layouts] | None = None
            for floor, tiling in islice(self._options(one, layouts), _TRIALS):
                if best is not None and floor * one.weight >= best[0]:
                    break
                trial = self._try(one, tiling, layouts)
                score = trial.cost + self._burden(one, trial, layouts)
                if best is None or score < best[0]:
                    best = (score, trial)
            assert best is not None
            chosen = best[1]
            layouts.of.update(_added(chosen))
            layouts.tilings.update(chosen.tilings)
            layouts.cost += chosen.cost
            layouts.conversions += chosen.conversions
        return layouts

    def _options(self, one: Gemm, layouts: Layouts) -> Sequence[tuple[float, Tiling]]:
        operands = tuple(layouts.of.get(f) if f else None for f in one.operands)
        return _ranked(one.request, operands, layouts.of.get(one.c))

    def _try(self, one: Gemm, tiling: Tiling, layouts: Layouts) -> Layouts:
        """What tiling one GEMM this way adds. C goes first, as it may come round as an operand."""
        trial = Layouts(ChainMap({}, layouts.of))
        self._demand(trial, one.c, tiling.c, 2 * one.weight)
        tiling = gemm.with_operands(tiling, [trial.of.get(f) if f else None for f in one.operands])
        for fragment, wanted in islice(one.demands(tiling), 1, None):
            self._demand(trial, fragment, wanted, one.weight)
        trial.tilings[one] = tiling
        trial.cost += gemm.cost(one.request, tiling) * one.weight
        return trial

    def _burden(self, one: Gemm, trial: Layouts, layouts: Layouts) -> float:
        """How much dearer the trial makes the GEMMs that are still to be tiled."""
        reached = {g for f in _added(trial) if isinstance(f, Fragment) for g in self._gemms[f]}
        return sum(
            (self._options(g, trial)[0][0] - self._options(g, layouts)[0][0]) * g.weight
            for g in reached
            if g is not one and g not in layouts.tilings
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
            held = layouts.of[fragment]
            for loop, use in self._loops[fragment]:
                if loop in layouts.of or not (known := use.known_axes(held)):
                    continue
                if all(i in known or extent == 1 for i, extent in enumerate(loop.shape)):
                    queue += self._fix(layouts, loop, _deal(loop.shape, known, held.threads))

    def _fix(self, layouts: Layouts, loop: Loop, distribution: Distribution) -> list[Fragment]:
        """Lay out a loop, and return the fragments that this lays out."""
        layouts.of[loop] = distribution
        fresh = []
        for use in loop.uses:
            held, wanted = layouts.of.get(use.fragment), use.wanted(distribution)
            if held is not None:
                if not use.served_by(held, distribution):
                    _convert(layouts, use.fragment, loop.weight)
            elif wanted is not None and not (
                # A GEMM's own fragment is not spread by a loop that sees only a row of it.
                self._gemms[use.fragment] and any(s.variable is None for s in use.subscripts or ())
            ):
                layouts.of[use.fragment] = wanted
                fresh.append(use.fragment)
        return fresh

    def finish(self, layouts: Layouts) -> None:
        """Lay out what no GEMM decides: wider loops first, since narrower ones follow from them."""
        loops = dict.fromkeys(loop for f in self._reached for loop, _ in self._loops[f])
        for loop in sorted(loops, key=lambda loop: -len(loop.shape)):
            if loop not in layouts.of:
                self._spread(layouts, self._fix(layouts, loop, _complete(loop, layouts)))
        for fragment in self._reached:
            if fragment not in layouts.of:
                count = layouts.of[self._loops[fragment][0][0]].threads
                layouts.of[fragment] = _deal(fragment.shape, {}, count)


def _added(trial: Layouts) -> Mapping[Fragment | Loop, Distribution]:
    assert isinstance(trial.of, ChainMap)
    return trial.of.maps[0]


def _convert(layouts: Layouts, fragment: Fragment, weight: float) -> None:
    layouts.cost += _conversion_cost(fragment.shape, fragment.size) * weight
    layouts.conversions += 1


def _complete(loop: Loop, layouts: Layouts) -> Distribution:
    """Agree with as much as is known of the loop's fragments, written ones first."""
    known: dict[int, Axis] = {}
    count = loop.threads
    for use in sorted(loop.uses, key=lambda use: not use.writes):
        held = layouts.of.get(use.fragment)
        if held is not None and (use.writes or _is_spread(held)):
            merged = use.known_axes(held) | known
            if not known:
                count = held.threads
            if unused_digits(list(merged.values()), count) is not None:
                known = merged
    return _deal(loop.shape, known, count)


def _deal(shape: tuple[int, ...], known: Mapping[int, Axis], count: int) -> Distribution:
    """Give the threads that the known axes leave free to the other axes, the last one first."""
    free = list(unused_digits(list(known.values()), count) or ())
    axes = dict(known)
    for i in reversed([i for i in range(len(shape)) if i not in known]):
        digits, room = [], 1 << (shape[i] - 1).bit_length()
        while free and (size := gcd(free[0].size, room)) > 1:
            digits.append(threads(size, free[0].stride))
            rest = threads(free[0].size // size, free[0].stride * size)
            free[:1] = [rest] * (rest.size > 1)
            room //= size
        axes[i] = Axis.of(*digits)
    return Distribution(shape, tuple(axes[i] for i in range(len(shape))), count)
