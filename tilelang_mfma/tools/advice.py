"""What is worth changing in a kernel, the most promising first.

Each rule reads one kernel's facts and yields a topic, a rough share of the kernel's time that is
at stake, and a sentence. Shares only rank the advice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf, prod
from typing import Any

from tilelang_mfma.arch import ARCHS, WAVE, Arch
from tilelang_mfma.intrinsics.catalogue import BY_NAME
from tilelang_mfma.intrinsics.formats import OPERAND_FORMATS
from tilelang_mfma.tools.compiled import Record
from tilelang_mfma.tools.views import counted, times

Hint = tuple[str, float, str]

_WORTH_SAYING = 0.04
_SYMPTOM = 0.5
"""A stall counts for less than a known cause of it."""
_MEMORY_STALLS = ("global memory wait", "global load issue")
_LDS_STALLS = ("LDS wait", "LDS read issue", "LDS write issue")
_CURES = {
    _MEMORY_STALLS: (
        "global memory",
        "use a larger tile, which loads fewer bytes for each multiply-add",
    ),
    _LDS_STALLS: (
        "LDS traffic",
        "give each wave a larger, squarer part of C, so that it reads less",
    ),
    ("VALU",): (
        "vector arithmetic",
        "move scaling, masks and casts out of the loop, or fit two waves on each SIMD so that one "
        "multiplies meanwhile",
    ),
    ("barrier", "branch", "scalar"): ("barriers and loop control", "take more of K in each trip"),
    ("global store issue",): ("stores", "write the result along its rows, or in a narrower type"),
}


@dataclass(frozen=True)
class _Case:
    facts: Record
    kernel: Record
    arch: Arch

    @property
    def sample(self) -> Record:
        return self.kernel["sample"] or {}

    @property
    def counts(self) -> Record:
        return self.sample.get("counted") or {}

    @property
    def estimate(self) -> Record:
        """Empty unless the sampled workgroup did the kernel's work."""
        idle = self.kernel["resources"]["mfma"] and not self.counts.get("kernel_macs")
        return {} if idle else self.sample.get("estimated") or {}

    @property
    def busy(self) -> float:
        return self.estimate.get("mfma_busy", 0.5)

    def lost_to(self, *reasons: str) -> float:
        if not self.estimate:
            return 0.0
        idle = self.estimate["idle_cycles"]
        return sum(idle.get(reason, 0) for reason in reasons) / self.estimate["loop_cycles"]


def advise(facts: Record) -> list[dict[str, Any]]:
    """Never empty. A kernel's advice is weighted by its part in the estimated time."""
    cases = [_Case(facts, kernel, ARCHS[facts["arch"]]) for kernel in facts["kernels"]]
    spent = [case.estimate.get("kernel_cycles", 0) * case.kernel["launches"] for case in cases]
    ranked = [
        (share * (time / max(spent) if time else 1), case.kernel["symbol"], topic, text)
        for case, time in zip(cases, spent, strict=True)
        for rule in _RULES
        for topic, share, text in rule(case)
        if share >= _WORTH_SAYING
    ]
    ranked.sort(key=lambda hint: -hint[0])
    nothing = "Nothing here stands out. Time it on a GPU, where caches and clock speed also count."
    return [
        {"kernel": symbol, "topic": topic, "text": text}
        for _, symbol, topic, text in ranked or [(0, None, "none", nothing)]
    ]


def _faults(case: _Case) -> Iterator[Hint]:
    made_up = case.facts["inputs"] == "zeros"
    for fault in case.sample.get("faults", ())[:1]:
        doubt = " The tensors held zeros: if that is the cause, give real inputs." * made_up
        yield "fault", inf, f"Mend what stopped the simulator: {fault}.{doubt}"
    if not case.sample:
        yield "not-run", 2, "These sizes never launch this kernel: give others to see it run."
    elif case.counts and not case.estimate:
        way = "give real inputs in place of zeros" if made_up else "choose another workgroup"
        yield "not-run", 2, f"The sampled workgroup ran no MFMA, so its counts say little: {way}."


def _scratch(case: _Case) -> Iterator[Hint]:
    used = case.kernel["resources"]
    if used["scratch_bytes"] and used["spilled_vgprs"]:
        cause, cure = f"{used['spilled_vgprs']} registers spill", "a smaller tile or more threads"
    else:
        cause, cure = "A local array lives in memory", "constant indices, or unroll its loop"
    if used["scratch_bytes"]:
        where = "in the main loop" if case.counts.get("scratch", 1) else "outside the main loop"
        yield (
            "scratch",
            1.5 if case.counts.get("scratch", 1) else 0.1,
            f"{cause}, taking {used['scratch_bytes']} bytes of scratch a lane, {where}: "
            f"use {cure}.",
        )


def _grid(case: _Case) -> Iterator[Hint]:
    if not case.kernel["grid"] or case.facts["assumed_sizes"]:
        return
    count, units = prod(case.kernel["grid"]), case.arch.compute_units
    rounds = -(-count // units)
    unused = 1 - count / (rounds * units)
    if rounds == 1:
        text = f"The grid has {counted(count, 'workgroup')} for {units} compute units"
        cure = "use smaller tiles, or split K" if case.kernel["gemms"] else "use smaller blocks"
        yield "grid", unused, f"{text}, so {min(unused, 0.99):.0%} of the chip idles: {cure}."
    else:
        text = f"{count} workgroups take {rounds} rounds of {units} compute units"
        yield (
            "grid",
            unused * _SYMPTOM,
            f"{text}, and the last is {count % units / units:.0%} full: try a tile that divides "
            "the work more evenly.",
        )


def _widening(case: _Case) -> Iterator[Hint]:
    formats = {f.name: f for f in OPERAND_FORMATS}
    native = [
        f.dtypes[0]
        for f in OPERAND_FORMATS
        if f.minifloat and f.bits == 8 and f.native_on(case.arch)
    ]
    for number, gemm in enumerate(case.kernel["gemms"]):
        given = [gemm["a_type"], gemm["b_type"]]
        if given != gemm["multiplied_as"] and formats[given[0]].minifloat:
            yield (
                "widening",
                max(0.5, 1 - case.busy / 2),
                f"GEMM {number} widens {' and '.join(dict.fromkeys(given))} to bf16, as "
                f"{case.arch.name} cannot multiply it: store it as "
                f"{' or '.join(native or ['bfloat16'])}.",
            )


def _prefetch(case: _Case) -> Iterator[Hint]:
    fills = [fill for loop in case.kernel["loops"] for fill in loop["fills"]]
    lost = case.lost_to(*_MEMORY_STALLS)
    for fill in (fill for fill in fills if fill["route"] is None):
        text = f"{fill['buffer']} is not loaded ahead, because {fill['reason']}"
        yield "prefetch", lost, f"{text}: remove that obstacle."
    waits = case.counts.get("trips", 1) > 1 and case.counts["least_in_flight"] == 0
    if waits and not fills and case.counts["macs"]:
        cure = "put the loop in T.Pipelined(..., num_stages=2)"
        if not case.kernel["gemms"]:
            cure = "use T.gemm_v2 in T.Pipelined(..., num_stages=2), or load a trip ahead by hand"
        yield "prefetch", lost, f"The main loop waits for each load before it multiplies: {cure}."


def _conflicts(case: _Case) -> Iterator[Hint]:
    if not (case.estimate and case.sample["bank_conflicts"]["cycles"]):
        return
    conflicts = case.sample["bank_conflicts"]
    operands = (operand for gemm in case.kernel["gemms"] for operand in gemm["operands"])
    annotated = dict.fromkeys(
        operand["buffer"]
        for operand in operands
        if (tile := operand["lds"]) and tile["layout"] == "annotated" and tile["conflict_ways"] > 1
    )
    worst = conflicts["instructions"][0]
    cure = f"swizzle or pad the buffer that `{worst['text']}` (line {worst['line']}) touches"
    if annotated:
        cure = f"drop T.annotate_layout from {' and '.join(annotated)}, to have a swizzle solved"
    yield (
        "bank-conflicts",
        min(conflicts["cycles"] / case.estimate["workgroup_cycles"], 1 - case.busy),
        f"Bank conflicts cost a workgroup {conflicts['cycles']} LDS cycles: {cure}.",
    )


def _conversions(case: _Case) -> Iterator[Hint]:
    for conversion in case.kernel["conversions"]:
        every_trip = conversion["depth"] > 0 or case.counts.get("trips") == 1
        yield (
            "conversion",
            max(case.lost_to("barrier", *_LDS_STALLS) * every_trip, _WORTH_SAYING),
            f"{conversion['buffer']} takes a trip through LDS ({conversion['reason']}): use a tile "
            "that each wave can own whole rows of, and the same layout wherever it is used.",
        )


def _padding(case: _Case) -> Iterator[Hint]:
    gemms = case.kernel["gemms"]
    for number, gemm in enumerate(gemms):
        first = BY_NAME[gemm["instructions"][0]]
        spans = (first.m, first.columns) if gemm["m"] <= gemm["n"] else (first.columns, first.m)
        m, n = (span * waves for span, waves in zip(spans, gemm["waves"], strict=True))
        cure = f"make M, N and K multiples of {m}, {n} and {first.k}"
        cause = "padding"
        if gemm["replicas"] > 1:
            cause = "replicas"
            cure = f"use a larger tile, or threads={prod(gemm['waves']) * WAVE}"
        part = gemm["mfma_cycles"] / sum(other["mfma_cycles"] for other in gemms)
        yield (
            "padding",
            max(gemm["waste"] * part * case.busy, _WORTH_SAYING * (gemm["waste"] > 0.1)),
            f"GEMM {number}, {times(gemm[size] for size in 'mnk')}, spends {gemm['waste']:.0%} "
            f"of its multiply-adds on {cause}: {cure}.",
        )


def _stalls(case: _Case) -> Iterator[Hint]:
    if not (case.estimate and case.counts["macs"]):
        return
    looped = case.counts["trips"] > 1
    whole = "main loop" if looped else "kernel"
    for reasons, (what, cure) in _CURES.items():
        if reasons == _MEMORY_STALLS and any(_prefetch(case)):
            continue
        lost = case.lost_to(*reasons)
        if not looped and reasons == _MEMORY_STALLS:
            cure = "give each workgroup several tiles, in T.Pipelined(..., num_stages=2)"
            if case.kernel["loops"]:
                cure = "at these sizes the pipelined loop is too short to hide it, so lengthen it"
        if looped or reasons[0] != "barrier":
            text = f"By the estimate, {lost:.0%} of the {whole} goes to {what}"
            yield "stall", lost * _SYMPTOM, f"{text}: {cure}."
    outside = (
        1 - case.counts["trips"] * case.estimate["loop_cycles"] / case.estimate["workgroup_cycles"]
    )
    if looped and outside > 0.2:
        text = f"By the estimate, {outside:.0%} of a workgroup's time is outside its main loop"
        yield (
            "short-loop",
            outside * _SYMPTOM,
            f"{text}: give it more trips, or less to do around them.",
        )


_RULES: tuple[Callable[[_Case], Iterator[Hint]], ...] = (
    _faults,
    _scratch,
    _grid,
    _widening,
    _prefetch,
    _conflicts,
    _conversions,
    _padding,
    _stalls,
)
