"""The targets that the corpus is held to, and whether one chip's results meet them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.corpus.results import Result

_SPEED_UP, _SLACK = 1.5, 1.02
_YARDSTICKS = "copy/"
"""Plain copies are there to be compared with, and do not count in the mean."""


@dataclass(frozen=True)
class Row:
    now: Result | None
    recorded: Result | None
    stock: Result | None


Rows = Mapping[str, Row]
"""One chip's, by kernel."""


@dataclass(frozen=True)
class Verdict:
    what: str
    target: str
    found: str
    met: bool


@dataclass(frozen=True)
class Pair:
    """Holds if `kernel` takes at most `limit` times `share` of the time of `other`."""

    kernel: str
    other: str
    limit: Mapping[str, float] | float
    share: float = 1.0

    def verdict(self, chip: str, rows: Rows) -> Verdict:
        limit = self.limit[chip] if isinstance(self.limit, Mapping) else self.limit
        what = f"`{self.kernel}` over {f'{self.share:g} of ' * (self.share != 1)}`{self.other}`"
        ours, other = (_time(rows[name].now) for name in (self.kernel, self.other))
        if not (ours and other):
            return Verdict(what, f"at most {limit:g}×", "no time", False)
        ratio = ours / other / self.share
        return Verdict(what, f"at most {limit:g}×", f"{ratio:.2f}×", ratio <= limit)


PAIRS = (
    Pair("drafts/fp8-gemm-shared-scales", "drafts/fp8-gemm-direct-scales", 1.1),
    Pair("drafts/fp8-gemm-copied-scales", "drafts/fp8-gemm-direct-scales", 1.1),
    Pair("drafts/conv2d-im2col", "drafts/conv2d-gather", 1.1),
    Pair("drafts/attention-skip-if", "drafts/attention", 1.25, share=0.5),
    Pair("drafts/attention-skip-list", "drafts/attention", 1.25, share=0.5),
    Pair("drafts/attention-softcap-alibi-mask", "drafts/attention", {"gfx942": 2.2, "gfx950": 3}),
    Pair("drafts/softmax", "copy/512-mib", 1.5),
    Pair("drafts/rmsnorm-quant", "copy/336-mib", 1.5),
    Pair("drafts/cast", "copy/336-mib", 1.5),
    Pair("sglang/act-quant", "copy/336-mib", 1.5),
    Pair("drafts/transpose", "copy/256-mib", 1.5),
    Pair("drafts/transpose-threads", "copy/256-mib", 1.5),
    Pair("drafts/transpose-rotated", "copy/256-mib", 1.5),
)


def verdicts(chip: str, rows: Rows) -> Iterator[Verdict]:
    """Judges the kernels that were run with our compiler. A target with none is left out."""
    rows = {name: row for name, row in rows.items() if row.now}
    if not rows:
        return
    recorded, stock = _ratios(rows, "recorded"), _ratios(rows, "stock")
    if counted := [ratio for name, ratio in recorded.items() if not name.startswith(_YARDSTICKS)]:
        gain = 1 / geometric_mean(counted)
        found = f"{gain:.2f}× on {len(counted)} kernels"
        what = "Speed over the recorded, as a geometric mean"
        yield Verdict(what, f"at least {_SPEED_UP}×", found, gain >= _SPEED_UP)
    if recorded:
        yield _worst("Time over the recorded", recorded)
    if stock:
        yield _worst("Time over stock's, where that is right", stock)
    yield _none("Refused", [name for name, row in rows.items() if row.now.refusal])
    if checked := {name: row.now for name, row in rows.items() if row.now.correct is not None}:
        yield _none("Wrong", [name for name, result in checked.items() if not result.correct])
    yield from (pair.verdict(chip, rows) for pair in PAIRS if {pair.kernel, pair.other} <= {*rows})


def _time(result: Result | None) -> float | None:
    return result and result.microseconds


def _ratios(rows: Rows, other: str) -> dict[str, float]:
    times = {name: (_time(row.now), _time(getattr(row, other))) for name, row in rows.items()}
    return {name: now / then for name, (now, then) in times.items() if now and then}


def _worst(what: str, ratios: Mapping[str, float]) -> Verdict:
    ranked = sorted(ratios, key=ratios.__getitem__, reverse=True)
    missed = [name for name in ranked if ratios[name] > _SLACK]
    found = ", ".join(f"{ratios[name]:.2f}× `{name}`" for name in missed or ranked[:1])
    return Verdict(f"{what}, of {len(ratios)} kernels", f"at most {_SLACK}×", found, not missed)


def _none(what: str, names: list[str]) -> Verdict:
    return Verdict(what, "none", ", ".join(f"`{name}`" for name in names) or "none", not names)
