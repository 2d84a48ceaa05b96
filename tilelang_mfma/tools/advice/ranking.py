"""Turns each kernel's causes into advice, and keeps what is worth following and agrees."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import Any

from tilelang_mfma.sim.sanitizer.overwrites import OVERWRITES
from tilelang_mfma.tools.advice import cures, grid, tiles
from tilelang_mfma.tools.advice.case import TILE, Advice, Case, Cure, at, where
from tilelang_mfma.tools.advice.occupancy import lost_occupancy
from tilelang_mfma.tools.advice.trials import Trials
from tilelang_mfma.tools.causes import TOPICS, Cause
from tilelang_mfma.tools.compiled import Compiled, CompiledKernel, Record
from tilelang_mfma.tools.facts import Study
from tilelang_mfma.tools.quoting import statement_at

# Choices, not fits.
_WORTH_SAYING, _WORTH_DOING = 0.04, 0.02
"""The least shares of a call, less its launches, that a cause with a cure of its own costs and that
a change saves."""
_LARGE = 0.15
"""The least share of a call that any other cause costs, unless it is the largest."""

_SHAPES = grid.rows, grid.blocks, grid.ordering, grid.splitting
_HIDDEN_BY_A_TILE = {"prefetch", "latency", "lds", "barrier", "control", "vector"}
_SOUND_BOUNDS, _IDLE = ("matrix cores", "launch"), "idle compute units"


def advise(study: Study, compiled: Compiled) -> list[dict[str, Any]]:
    """Lists the advice, the largest cause first. With none to give, one entry says so."""
    facts, ranked = study.facts, list[tuple[Advice, str | None]]()
    trials, whole = Trials(compiled, study), facts["microseconds"]
    for kernel, built in zip(facts["kernels"], compiled.kernels, strict=True):
        found = list(_blockers(facts, kernel)) or _Adviser(study, kernel, built, trials).advice()
        if kernel["uncounted"]:
            found = _without_times(kernel, found, facts["inputs"] == "zeros")
        ranked += [(advice, built.symbol) for advice in found]
    ranked.sort(key=lambda pair: -max(pair[0].costs or inf, pair[0].saves or 0))
    nothing = Advice("none", "Nothing here stands out. Time it on a GPU before tuning further.")
    return [
        {
            "kernel": symbol,
            "topic": advice.topic,
            "text": advice.text,
            "source": advice.source or None,
            "statement": statement_at(advice.source),
            "buffers": list(dict.fromkeys(advice.buffers)),
            "share": advice.costs and whole and advice.costs / whole,
            "saves": advice.saves,
        }
        for advice, symbol in ranked or [(nothing, None)]
    ]


def _blockers(facts: Record, kernel: Record) -> Iterator[Advice]:
    """Yields what makes the kernel's figures mean little, so that it gets no other advice."""
    sample, source, made_up = kernel["sample"], kernel["source"], facts["inputs"] == "zeros"
    if not sample:
        text = f"These sizes never launch the T.Kernel{at(source)}: give others to see it run."
        yield Advice("not-run", text, source=source)
    elif sample["faults"]:
        doubt = " The tensors held zeros: if that is the cause, give real inputs."
        doubt *= made_up and OVERWRITES not in sample["faults"][0]  # That is found on noise.
        text = f"Mend what stopped the simulator: {sample['faults'][0]}.{doubt}"
        yield Advice("fault", text, source=sample["fault_sources"][0] or source)
    elif kernel["resources"]["mfma"] and not sample["counted"]["kernel_macs"]:
        way = "give real inputs in place of zeros" if made_up else "try other inputs or workgroups"
        text = f"The T.Kernel{at(source)} ran no MFMA in the sampled workgroup"
        yield Advice("not-run", f"{text}, so its figures say little: {way}.", source=source)


def _without_times(kernel: Record, found: list[Advice], made_up: bool) -> list[Advice]:
    """Keeps the advice for a kernel whose work is not known, but with no share of the time."""
    if any(advice.costs is None for advice in found):
        return found
    way = "give real inputs in place of zeros" if made_up else "time it on a GPU"
    source = kernel["source"]
    text = (
        f"The work of the T.Kernel{at(source)} cannot be counted, as {kernel['uncounted']}: {way}."
    )
    best_first = sorted(found, key=lambda advice: -(advice.costs or 0))
    return [Advice("uncounted", text, source=source), *(replace(a, costs=None) for a in best_first)]


class _Adviser:
    """Advises on one kernel. Each cause gets the first of its cures that holds."""

    def __init__(self, study: Study, kernel: Record, built: CompiledKernel, trials: Trials) -> None:
        times = study.samples[built.symbol].times
        every = [timed for each in study.samples.values() for timed in each.times]
        own, whole = (sum(n * time.microseconds for n, time in each) for each in (times, every))
        self._case = Case(built, kernel, study.scope, times[0][1], own, whole)
        self._busy = whole - sum(n * time.parts["launch"] for n, time in every)
        self._trials, self._causes = trials, study.causes[built.symbol]
        self._doubt = " That holds for the assumed sizes." * bool(study.facts["assumed_sizes"])
        self._turned = set[str]()
        self._retiling = cache(lambda: self._promising(tiles.retiling(self._case)))
        parts = {name: sum(n * time.parts[name] for n, time in every) for name in times[0][1].parts}
        self._bound = times[0][1].bound
        self._must_name = max(parts, key=parts.__getitem__) not in _SOUND_BOUNDS
        self._must_name &= own >= max(
            sum(n * time.microseconds for n, time in each.times) for each in study.samples.values()
        )
        """Whether its largest cause is named however small: it is the longest of a slow call."""

    def advice(self) -> list[Advice]:
        case, topics = self._case, dict[str, list[Cause]]()
        skipped = {"mfma"} if self._bound == "memory" else {"mfma", "memory"}
        for cause in (cause for cause in self._causes if cause.topic not in skipped):
            topics.setdefault(cause.topic, []).append(cause)
        costs = {topic: sum(c.microseconds for c in found) for topic, found in topics.items()}
        order = sorted(costs, key=lambda topic: -costs[topic])
        idle, large = case.part(_IDLE), _LARGE * case.whole_call
        if self._must_name:
            large = min(large, idle if self._bound == _IDLE else max(costs.values(), default=large))
        worth = min(large, _WORTH_SAYING * self._busy)

        # A knob goes to the first that takes it: cures of a cause, then tiles, and split-K last.
        by_topic = {}
        for topic in (t for t in order if t in cures.SPECIFIC and costs[t] >= worth):
            by_topic[topic] = self._cured(topics[topic], cures.SPECIFIC[topic](case, topics[topic]))
        found = [self._first([each]) for each in self._shapes() if (each.costs or 0) >= worth]
        if idle >= large and not any(each and each.topic != "padding" for each in found):
            found.append(grid.any_grid(case))
        for topic in (t for t in order if not by_topic.get(t) and costs[t] >= large):
            by_topic[topic] = self._cured(topics[topic], self._general(topics[topic]))
        if case.part("stalls") >= worth:
            found.append(self._first(a for a in lost_occupancy(case) if (a.costs or 0) >= worth))
        return list(filter(None, [*by_topic.values(), *found]))

    def _promising(self, found: Iterator[Advice]) -> list[Advice]:
        return [advice for advice in found if advice.guess >= _WORTH_SAYING * self._busy]

    def _shapes(self) -> list[Advice]:
        tile = [advice for advice in self._retiling() if advice.topic != tiles.STALL]
        return tile + self._promising(advice for rule in _SHAPES for advice in rule(self._case))

    def _general(self, causes: Sequence[Cause]) -> Iterator[Cure]:
        topic = causes[0].topic
        for advice in self._retiling() if topic in _HIDDEN_BY_A_TILE else ():
            if advice.topic == tiles.STALL:
                yield Cure(advice.text, advice.buffers, advice.knobs, topic=advice.topic)
        yield from cures.more_stages(self._case, causes)
        yield Cure(cures.GENERAL[topic])

    def _cured(self, causes: Sequence[Cause], offered: Iterator[Cure]) -> Advice | None:
        """Puts a topic's causes in words, ahead of the first cure that holds."""
        case, worst, costs = self._case, causes[0], sum(cause.microseconds for cause in causes)
        source, subject = worst.source or case.outline.source, TOPICS[worst.topic]
        there = f"{worst.microseconds / case.whole_call:.0%}"
        there = "" if case.share(costs).startswith(there) else f". The largest part, {there}, is"
        text = (
            f"{subject[0].upper()}{subject[1:]} take {case.share(costs)}{there}{where(source)}, "
            f"{cures.detail(worst)}."
        )
        touched = [buffer.name for buffer in case.outline.buffers_at(worst.source)]
        return self._first(
            Advice(
                cure.topic or worst.topic,
                f"{text} {cure.text}",
                costs,
                source,
                cure.buffers or touched,
                cure.knobs,
                cure.change,
            )
            for cure in offered
        )

    def _first(self, offered: Iterable[Advice]) -> Advice | None:
        """Picks the first whose knobs are free and whose change, if it has one, is seen to pay."""
        for advice in (each for each in offered if self._turned.isdisjoint(each.knobs)):
            if advice.change:
                saves = self._trials.saving(advice.change) if self._trials.left else 0
                if saves < _WORTH_DOING * self._busy:
                    continue
                advice = replace(advice, saves=saves)
            self._turned.update(advice.knobs)
            return replace(advice, text=advice.text + self._doubt * (TILE in advice.knobs))
        return None
