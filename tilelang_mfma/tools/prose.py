"""Puts a report's facts in words, as sections that the text and the page both show."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from tilelang_mfma.arch import ARCHS, WAVE, Arch
from tilelang_mfma.schedule.orders import KINDS
from tilelang_mfma.tools.causes import TOPICS
from tilelang_mfma.tools.compiled import Record
from tilelang_mfma.tools.quoting import quoted
from tilelang_mfma.tools.views import counted, times

LabelledLine = tuple[str, str]
"""A label and its text. One with no label continues the one above."""

_WIDTH, _LABEL = 100, 16
_SHOWN_LINES, _SHOWN_CAUSES, _LEAST_SHOWN = 3, 8, 0.01


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[LabelledLine]


def heading(facts: Record) -> str:
    return f"{facts['name']} on {facts['arch']} ({_arch(facts).product})"


def _arch(facts: Record) -> Arch:
    return ARCHS[facts["arch"]].with_compute_units(facts.get("compute_units"))


def preamble(facts: Record) -> str:
    """Says what was run to get the figures."""
    text = "A few workgroups of each kernel ran on the simulator, "
    text += "on the given inputs." if facts["inputs"] == "given" else "on tensors of zeros."
    for verb, key in (("given", "sizes"), ("assumed", "assumed_sizes")):
        if facts[key]:
            text += f" Sizes {verb}: {', '.join(f'{n}={v}' for n, v in facts[key].items())}."
    return text


def cause_sections(kernel: Record) -> list[Section]:
    """Lists a kernel's largest causes, if it has a time."""
    rows = [
        (
            f"{cause['share']:.0%}",
            f"{TOPICS[cause['topic']]}: {quoted(cause['source'], cause['statement'])}, most in "
            f"{cause['text'].split()[0]} at assembly line {cause['line']}",
        )
        for cause in kernel["causes"][:_SHOWN_CAUSES]
        if cause["share"] >= _LEAST_SHOWN
    ]
    return [Section("Where its time goes, estimated", rows)] * bool(rows)


def _out_of_range(kernel: Record, found: Record) -> list[Section]:
    total = prod(kernel["grid"]) * kernel["launches"]
    ran = found["workgroups"] or total
    scope = f"{ran:,} of {total:,} workgroups" if ran < total else "all workgroups"
    rows = [
        (
            read["tensor"] + " ",
            f"{read['elements']:,} beyond it at {quoted(read['source'], read['statement'])}",
        )
        for read in found["reads"]
    ]
    rows += [("", "Each gives zero. That suits a ragged edge, but can hide a wrong offset.")]
    title = f"Reads out of range, counted in {scope}"
    return [Section(title, rows if found["reads"] else [("Elements", "none")])]


def gemm_sections(kernel: Record) -> list[Section]:
    return [
        Section(
            f"GEMM {number}: {times(gemm[size] for size in 'mnk')}, "
            f"{gemm['a_type']} × {gemm['b_type']}",
            list(_gemm(gemm)),
        )
        for number, gemm in enumerate(kernel["gemms"])
    ]


def kernel_sections(facts: Record, kernel: Record) -> list[Section]:
    """Lists what follows a kernel's GEMMs: its pipelined loops, its resources and its figures."""
    sections = [
        Section(
            f"Loop {number}: over {loop['variable']}, with {counted(loop['stages'], 'stage')}",
            list(_loop(loop)),
        )
        for number, loop in enumerate(kernel["loops"])
    ]
    if kernel["gemms"]:
        rows = _listed("Conversions", [_conversion(c) for c in kernel["conversions"]] or ["none"])
    elif kernel["resources"]["mfma"]:
        rows = [("GEMMs", "none was planned: its MFMAs come from an emitter, or stock TileLang")]
    else:
        rows = [("GEMMs", "none")]
    rows += _listed("Concessions", kernel["concessions"])
    sections.append(Section("Resources", [*_resources(kernel, _arch(facts)), *rows]))
    sample = kernel["sample"] or {}
    if sample.get("faults"):
        sections.append(Section("Faults", _listed("Found", sample["faults"])))
    if beyond := kernel["out_of_range"]:
        sections += _out_of_range(kernel, beyond)
    if sample.get("counted"):
        title = f"Counted in workgroup ({', '.join(map(str, sample['workgroup']))})"
        sections.append(Section(title, list(_counts(sample))))
        rows = list(_estimate(sample))
        if len(facts["kernels"]) > 1 and (time := kernel["time"]):
            rows.insert(0, ("Time", f"{figure(time['microseconds'])} µs a call: {_parts(time)}"))
        sections.append(Section("Estimated by the cycle model, not measured", rows))
    return sections


def summary(facts: Record) -> Section:
    """Gives what the report leads with: the time and the advice."""
    best, *others = map(_advice, facts["advice"])
    rows = [("Time", "unknown, as nothing ran to its end")]
    if facts["time"]:
        rows = list(_time(facts))
    elif doubts := [kernel["uncounted"] for kernel in facts["kernels"] if kernel["uncounted"]]:
        rows = [("Time", f"unknown, as the work cannot be counted: {doubts[0]}")]
    rows += [("Next", best), *_listed("Later", others)]
    beyond = (kernel["out_of_range"] for kernel in facts["kernels"] if kernel["out_of_range"])
    if names := dict.fromkeys(read["tensor"] for found in beyond for read in found["reads"]):
        rows.append(("Out of range", f"reads beyond {', '.join(names)} give zeros: see below"))
    return Section("Estimated, not measured", rows)


def as_text(facts: Record) -> str:
    blocks = [heading(facts), _block(summary(facts)), textwrap.fill(preamble(facts), _WIDTH)]
    for kernel in facts["kernels"]:
        blocks.append(f"Kernel {kernel['symbol']}\n{'=' * min(len(kernel['symbol']) + 7, _WIDTH)}")
        blocks += map(_block, cause_sections(kernel))
        blocks += map(_block, [*gemm_sections(kernel), *kernel_sections(facts, kernel)])
    return "\n\n".join(blocks)


def figure(number: float) -> str:
    """Writes three significant digits, or a whole number."""
    return (
        f"{number:,.0f}" if number >= 100 else f"{float(f'{number:.3g}'):f}".rstrip("0").rstrip(".")
    )


def _advice(advice: Record) -> str:
    if not advice["saves"]:
        return advice["text"]
    return f"{advice['text']} Compiled so, it is estimated {figure(advice['saves'])} µs faster."


def _time(facts: Record) -> Iterator[LabelledLine]:
    time, kernels = facts["time"], facts["kernels"]
    launches = sum(kernel["launches"] for kernel in kernels if kernel["time"])
    scope = f", in {launches} launches" * (launches > 1)
    if missing := [k["symbol"] for k in kernels if k["launches"] and not k["time"]]:
        scope += f", without {' and '.join(missing)}, which could not run"
    if facts["steering"] and facts["inputs"] == "zeros":
        scope += f", but only with zeros in {', '.join(facts['steering'])}: give real inputs"
    yield "Time", f"{figure(time['microseconds'])} µs a call{scope}"
    rates = [("tflops", "TFLOPS")] * bool(time["flops"]) + [("tb_per_s", "TB/s")]
    yield (
        "Rates",
        "; ".join(
            f"{figure(time[key])} {unit}, {time[key] / time[f'peak_{key}']:.0%} of the peak"
            for key, unit in rates
        )
        + ". Padding counts as work." * bool(time["flops"]),
    )
    yield "Bound by", _parts(time)
    yield "Trust", _trust(time["error"])


def _trust(error: Record | None) -> str:
    if error is None:
        return "The model's error was measured on no kernel like this one, on this chip."
    return (
        f"On {error['rows']} {error['kind']}, the model was off by {error['median']:.0%} at the "
        f"median, and by under {error['percentile_90']:.0%} on nine in ten."
    )


def _parts(time: Record) -> str:
    parts = sorted(time["parts"].items(), key=lambda part: -part[1])
    shares = ((cause, part / time["microseconds"]) for cause, part in parts)
    bound, *others = (f"{cause} ({share:.0%})" for cause, share in shares if share >= 0.005)
    return bound + f"; then {', '.join(others)}" * bool(others)


def _block(section: Section) -> str:
    lines = (
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=f"  {label:<{_LABEL}}",
            subsequent_indent=" " * (_LABEL + 4),
            break_on_hyphens=False,
            break_long_words=False,
        )
        for label, text in section.rows
    )
    return "\n".join([section.title, *lines])


def _listed(label: str, lines: list[str]) -> list[LabelledLine]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _gemm(gemm: Record) -> Iterator[LabelledLine]:
    names = " and ".join(gemm["instructions"])
    yield "Instruction", f"{names}; {gemm['mfma_cycles']} matrix-core cycles in each wave"
    if [gemm["a_type"], gemm["b_type"]] != gemm["multiplied_as"]:
        yield "Widened to", " × ".join(gemm["multiplied_as"])
    parts, repeats = gemm["waves_along_k"], gemm["replicas"] // gemm["waves_along_k"]
    shared = f" and {parts} along K, whose accumulators are added through LDS" * (parts > 1)
    repeated = f", repeated by {repeats} sets of waves" * (repeats > 1)
    yield "Wave grid", f"{times(gemm['waves'])} along M×N{shared}{repeated}"
    yield from _listed("Why", gemm["why"])
    for operand in gemm["operands"]:
        yield operand["role"], _operand(operand)
    waste = f"{gemm['waste']:.1%} of the multiply-adds go to padding"
    yield "Padding", waste + " and replicas" * (repeats > 1) if gemm["waste"] else "none"
    if gemm["loop"] is None:
        yield "Pipelined", "no: it is not in a loop whose loads can go ahead"
    else:
        yield "Pipelined", f"in loop {gemm['loop']}"


def _loop(loop: Record) -> Iterator[LabelledLine]:
    """Gives the schedule and its reason, which a library from an older release lacks."""
    schedule, why = loop["schedule"], loop["why"]
    yield "Schedule", (schedule or "none") + f": {why}" * bool(why)
    if schedule in KINDS:
        yield "", 'to time another, give T.Pipelined annotations={"schedule": NAME}'
    if schedule or not why:  # The reason for having no schedule already names each tile.
        fills = [
            f"{fill['buffer']}: {'not prefetched, because ' * (not fill['route'])}{fill['reason']}"
            for fill in loop["fills"]
        ]
        yield from _listed("Prefetch", fills or ["it loads no tile from global memory"])


def _operand(operand: Record) -> str:
    place = "in registers"
    if tile := operand["lds"]:
        kind = "in your layout" if tile["layout"] == "annotated" else tile["layout"]
        ways = tile["conflict_ways"]
        conflicts = f"{ways}-way bank conflicts" if ways > 1 else "no bank conflicts"
        place = f"in LDS, {'transposed and ' * tile['transposed']}{kind}, {conflicts}"
    runs = f", in runs of {operand['run']} along {operand['run_axis']}" * (operand["run"] > 1)
    return (
        f"{operand['buffer']}, {times(operand['shape'])} {place}; {operand['elements_per_lane']} "
        f"a lane{runs}"
    )


def _conversion(conversion: Record) -> str:
    where = "in a loop" if conversion["depth"] else "once"
    size = _size(conversion["bytes"])
    way = {"lds": "through LDS", "lanes": "between lanes"}[conversion["route"]]
    return f"{conversion['buffer']}, {size} {way} {where}: {conversion['reason']}"


def _size(count: int) -> str:
    return f"{count / 1024:.4g} KiB" if count >= 1024 else counted(count, "byte")


def _resources(kernel: Record, arch: Arch) -> Iterator[LabelledLine]:
    used, occupancy = kernel["resources"], kernel["occupancy"]
    if kernel["grid"]:
        waves = counted(-(-kernel["threads"] // WAVE), "wave")
        again = f", launched {kernel['launches']} times" * (kernel["launches"] > 1)
        total = counted(prod(kernel["grid"]), "workgroup")
        yield (
            "Grid",
            f"{times(kernel['grid'])}: {total} of {waves}, on {arch.compute_units} compute "
            f"units{again}",
        )
        if added := kernel["added_threads"]:
            yield "", f"the planner added {added} threads to each, which share its tiles' work"
    else:
        yield "Grid", "not launched at these sizes"
    yield "Registers", f"{used['vgprs']} VGPRs, {used['agprs']} AGPRs, {used['sgprs']} SGPRs"
    spills = (
        f"{used['spilled_vgprs']} VGPRs and {used['spilled_sgprs']} SGPRs; "
        f"{used['scratch_bytes']} bytes of scratch a lane"
    )
    spilled = any(used[key] for key in ("spilled_vgprs", "spilled_sgprs", "scratch_bytes"))
    yield "Spills", spills if spilled else "none"
    if occupancy:
        sizes = [*used["lds_buffers"].items()]
        if sizes and (rest := used["lds_bytes"] - sum(size for _, size in sizes)) > 0:
            sizes.append(("the rest", rest))
        parts = ", ".join(f"{name} {_size(size)}" for name, size in sizes)
        yield (
            "LDS",
            f"{_size(used['lds_bytes'])} of {_size(arch.lds_bytes)}" + f": {parts}" * bool(parts),
        )
        yield (
            "Occupancy",
            f"{counted(occupancy['workgroups_per_cu'], 'workgroup')} a compute unit, "
            f"{counted(occupancy['waves_per_simd'], 'wave')} a SIMD; limited by "
            f"{' and '.join(occupancy['limited_by'])}",
        )
        if asked := kernel["asked_occupancy"]:
            yield "", f"T.annotate_occupancy asked for {counted(asked, 'workgroup')}"


def _blamed(lines: list[Record]) -> list[str]:
    """Names each of the user's lines, with the instruction of it that loses most."""
    return [
        f"{line['cycles']:,.0f} at {line['source'] or 'no known line'}, most in "
        f"{line['text'].split()[0]} at assembly line {line['line']}"
        + (f" ({line['reason']})" if "reason" in line else "")
        for line in lines[:_SHOWN_LINES]
    ]


def _counts(sample: Record) -> Iterator[LabelledLine]:
    counts, conflicts = sample["counted"], sample["bank_conflicts"]
    first, last = counts["lines"]
    looped = counts["trips"] > 1
    extent = f"{counts['trips']} iterations, at lines {first} to {last} of the assembly"
    yield "Main loop", extent if looped else "none, so the whole kernel counts as one iteration"
    kinds = {"lds": "LDS", "valu": "VALU", "salu": "scalar", "global_loads": "load"}
    kinds |= {"barriers": "barrier", "scratch": "scratch"}
    amounts = ", ".join(
        f"{round(counts[key], 1):g} {kind}" for key, kind in kinds.items() if counts[key]
    )
    yield (
        "Per iteration",
        f"{counts['mfma_cycles']:g} MFMA cycles; {amounts or 'no other'} instructions a wave",
    )
    if counts["least_in_flight"] is not None and counts["macs"] and looped:
        least = counts["least_in_flight"]
        hidden = f"for {least} MFMA cycles or more"
        yield "Loads in flight", hidden if least else "one is waited for with no MFMA in between"
    lost = (
        f"{conflicts['cycles']} LDS cycles in the whole workgroup"
        if conflicts["cycles"]
        else "none"
    )
    yield from _listed("Bank conflicts", [lost, *_blamed(conflicts["sources"])])


def _estimate(sample: Record) -> Iterator[LabelledLine]:
    estimate, counts = sample["estimated"], sample["counted"]
    busy = f", matrix cores {estimate['mfma_busy']:.1%} busy" * bool(counts["macs"])
    yield "An iteration", f"{estimate['loop_cycles']:,.0f} cycles{busy}"
    yield (
        "The launch",
        f"{estimate['kernel_cycles']:,.0f} cycles: {estimate['workgroup_cycles']:,.0f} a "
        f"workgroup, with {estimate['workgroups_per_cu']} on a compute unit",
    )
    if counts["macs"]:
        idle = ", ".join(f"{why} {n:.0f}" for why, n in estimate["idle_cycles"].items())
        yield from _listed("Idle cycles", [idle or "none", *_blamed(estimate["sources"])])
