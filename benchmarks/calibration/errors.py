"""Sets estimates against measurements, and fits the prices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from benchmarks.calibration import choice
from benchmarks.calibration.runs import Job, outcomes_of
from benchmarks.calibration.tables import Row
from tilelang_mfma.sim.timing import Work, accuracy, price
from tilelang_mfma.sim.timing.accuracy import Accuracy
from tilelang_mfma.sim.timing.parameters import PRICES, Prices

PriceList = Mapping[str, Prices]

_NOISE = 0.05
"""An error beyond this weighs by its size, not its square: the tables have stray measurements."""
_NORMS = ("queueing", "throttling", "overlap")
_LEAST = Prices(*(name in ("store", "atomic", *_NORMS) for name in Prices._fields))
_OWN = ("load_cycles", "miss_cycles", "matrix_cycle", "multiply_adds", "l2_kib")
"""The prices in which gfx950 may differ from gfx942."""
_STEP_INSTRUCTIONS = 100
"""Taken for a launch that only streams through memory."""


@dataclass(frozen=True)
class Case:
    """A measurement, with the work that the model finds in each of its launches."""

    row: Row
    works: Sequence[Work]
    workgroups_per_cu: int

    def estimated_us(self, prices: PriceList = PRICES) -> float:
        return sum(price(work, prices[work.chip]) for work in self.works)

    @property
    def kinds(self) -> list[str]:
        """The groups that it is judged in. The last is the one that it is weighed in."""
        row = self.row
        if row.kind.startswith("attention"):
            return [row.kind]
        if choice.is_outdated(row):
            return ["compiled GEMMs of an outdated build"]
        *others, own = accuracy.kinds_of(self.works[0], self.workgroups_per_cu, row.measured_us)
        return [*others, own if row.is_compiled else "assembly GEMMs"]


def cases_of(rows: Sequence[Row], processes: int) -> list[Case]:
    jobs = {row: [Job(call, row.arch.compute_units) for call in row.calls] for row in rows}
    outcomes = outcomes_of((job for each in jobs.values() for job in each), processes)

    def case(row: Row) -> Case:
        works = [outcomes[job].work for job in jobs[row]]
        works += [
            Work(
                row.arch.name,
                row.arch.compute_units,
                loaded_bytes=step.read,
                stored_bytes=step.written,
                instructions=_STEP_INSTRUCTIONS,
            )
            for step in row.steps
        ]
        return Case(row, works, outcomes[jobs[row][0]].workgroups_per_cu)

    return [case(row) for row in rows if row.calls]


def _ratios(cases: Sequence[Case], prices: PriceList) -> np.ndarray:
    return np.array([case.estimated_us(prices) / case.row.measured_us for case in cases])


def _weights(cases: Sequence[Case]) -> np.ndarray:
    """Weighs each product's each kind by the square root of its rows, so that none drowns."""
    groups = [(case.row.arch, case.kinds[-1]) for case in cases]
    counts = Counter(groups)
    weights = np.array([counts[group] ** -0.5 for group in groups])
    return weights / weights.mean()


def _half(cases: Sequence[Case], fitted: bool) -> list[Case]:
    current = (case for case in cases if not choice.is_outdated(case.row))
    return [case for case in current if choice.is_fitted(case.row) == fitted]


def fit(cases: Sequence[Case], without: str | None = None) -> PriceList:
    """Finds the prices that suit the fitted half best. The one named `without` is held at 0."""
    if not (cases := _half(cases, fitted=True)):
        raise ValueError("no row has a weight shape of the fitted half: use the wheel's tables")
    count, scales = len(Prices._fields), np.sqrt(_weights(cases))

    def unpacked(values: Sequence[float]) -> PriceList:
        first, own = Prices(*values[:count]), dict(zip(_OWN, values[count:], strict=True))
        chips = {"gfx942": first, "gfx950": first._replace(**own)}
        return {
            chip: each._replace(**{without: 0} if without else {}) for chip, each in chips.items()
        }

    least = [*_LEAST, *(getattr(_LEAST, name) for name in _OWN)]
    found = least_squares(
        lambda values: scales * np.log(_ratios(cases, unpacked(values))),
        np.add(least, 1),
        bounds=(least, np.inf),
        loss="soft_l1",
        f_scale=_NOISE,
        x_scale="jac",
    )
    return unpacked(found.x.round(2).tolist())


def terms(cases: Sequence[Case]) -> Iterator[str]:
    """Lists the best prices, and the held-back error if the rest are fitted without each one."""
    best, held = fit(cases), _half(cases, fitted=False)

    def error(prices: PriceList) -> str:
        return f"{np.average(abs(_ratios(held, prices) - 1), weights=_weights(held)):.2%}"

    yield f"| Price | {' | '.join(best)} | Held-back error without it; {error(best)} with all |"
    yield "|---|--:|--:|--:|"
    for name in Prices._fields:
        values = " | ".join(f"{getattr(prices, name):g}" for prices in best.values())
        yield f"| `{name}` | {values} | {'' if name in _NORMS else error(fit(cases, name))} |"


def accuracies(
    cases: Sequence[Case], groups: Callable[[Case], Sequence[str]] = lambda case: case.kinds
) -> dict[tuple[str, str], Accuracy]:
    """Gives the errors on the held-back rows, by chip and group."""
    grouped = defaultdict(list)
    for case in cases:
        for group in groups(case) if not choice.is_fitted(case.row) else ():
            grouped[case.row.arch.name, group].append(case)
    found = {}
    for key, members in sorted(grouped.items()):
        errors = _ratios(members, PRICES) - 1
        figures = *np.percentile(abs(errors), [50, 90]), np.median(errors)
        found[key] = Accuracy(len(members), *np.round(figures, 3).tolist())
    return found


def table(found: Mapping[tuple[str, str], Accuracy]) -> Iterator[str]:
    yield "| Chip | Kernels | Rows | Median error | 90th percentile | Median, signed |"
    yield "|---|---|--:|--:|--:|--:|"
    for (chip, kind), (rows, median, tail, bias) in found.items():
        yield f"| {chip} | {kind} | {rows} | {median:.1%} | {tail:.1%} | {bias:+.1%} |"
