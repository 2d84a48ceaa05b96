"""Gathers all that a report says about a kernel, as plain data. `docs/tools.md` has the format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from tilelang_mfma import sim
from tilelang_mfma.arch import MAX_WAVES_PER_SIMD, SIMDS_PER_CU, WAVE, Arch
from tilelang_mfma.runtime import Launch
from tilelang_mfma.runtime.executable import Executable
from tilelang_mfma.runtime.expressions import Scope
from tilelang_mfma.runtime.memories import SANDBOX_DEVICES
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.timing.accuracy import MEASURED
from tilelang_mfma.tools.causes import Cause, causes_of
from tilelang_mfma.tools.compiled import Compiled, CompiledKernel, Record
from tilelang_mfma.tools.out_of_range import OutOfRange, count_reads
from tilelang_mfma.tools.quoting import statement_at
from tilelang_mfma.tools.samples import KernelSample, Timed, sample_launches, usual_sizes
from tilelang_mfma.tools.views import View

VERSION = 1

_LISTED = 8
"""Lines that are named for their conflicts, and for their stalls."""
_LEAST_CAUSE = 0.002
"""A cause with less of its kernel's time is not listed."""
_SEEN = 0.5
"""Fewer cycles than this are not listed."""
_GEMM_FIELDS = ("m", "n", "k", "a_type", "b_type", "multiplied_as", "instructions", "waves")


@dataclass(frozen=True)
class Study:
    facts: dict[str, Any]
    samples: Mapping[str, KernelSample]
    """By symbol, for each kernel that is launched."""
    causes: Mapping[str, Sequence[Cause]]
    """Likewise, for each that has a time."""
    inputs: Sequence[Any]
    scope: Scope
    """The call's dynamic sizes and scalars."""


def gather(
    compiled: Compiled,
    inputs: Sequence[Any] | None,
    sizes: Mapping[str, float],
    workgroup: Sequence[int] | None,
) -> Study:
    executable, signature = compiled.executable, compiled.executable.signature
    assumed = usual_sizes(signature, sizes) if inputs is None else {}
    values = signature.made_up_inputs({**assumed, **sizes}, "meta") if inputs is None else inputs
    launches = executable.sandboxed_launches(values)
    samples = sample_launches(executable, values, inputs is None, workgroup)
    compiled.runs = {symbol: each.traced.run for symbol, each in samples.items() if each.traced}
    causes = {
        built.symbol: causes_of(sample.times, executable.source_lines(), built.outline.syncs)
        for built in compiled.kernels
        if (sample := samples.get(built.symbol)) and sample.times
    }
    beyond = count_reads(compiled, values) if compiled.is_users else [None] * len(compiled.kernels)
    doubts = {symbol: _doubt(sample, inputs is None) for symbol, sample in samples.items()}
    firsts = {launch.symbol: launch for launch in reversed(launches)}
    times = Counter(launch.symbol for launch in launches)
    timed = [each for sample in samples.values() for each in sample.times]
    whole = None if any(doubts.values()) else _time(timed)
    facts = {
        "version": VERSION,
        "name": signature.name,
        "arch": compiled.arch.name,
        "product": compiled.arch.product,
        "compute_units": compiled.arch.compute_units,
        "microseconds": whole and whole["microseconds"],
        "time": whole,
        "inputs": "zeros" if inputs is None else "given",
        "steering": sorted({tensor for _, time in timed for tensor in time.census.steering}),
        "sizes": dict(sizes),
        "assumed_sizes": assumed,
        "kernels": [
            {
                "symbol": built.symbol,
                "source": built.outline.source or None,
                "launches": times[built.symbol],
                "uncounted": (doubt := doubts.get(built.symbol)),
                "time": (sample := samples.get(built.symbol))
                and _time([] if doubt else sample.times),
                "causes": []
                if doubt or not sample
                else _causes(causes.get(built.symbol, ()), sample),
                "out_of_range": sample and _out_of_range(beyond[built.index]),
                **_decisions(built),
                **_resources(built, firsts.get(built.symbol)),
                "sample": sample and _sampled(sample, executable),
            }
            for built in compiled.kernels
        ],
    }
    return Study(facts, samples, causes, values, signature.check(values, SANDBOX_DEVICES))


def _has_mfma(code: sim.Kernel) -> bool:
    return any(each.mnemonic.startswith("v_mfma") for each in code.instructions)


def _doubt(sample: KernelSample, on_zeros: bool) -> str | None:
    """Says why a kernel's work could not be counted, if it could not."""
    for _, time in sample.times:
        if on_zeros and time.census.steering and not time.flops and _has_mfma(time.run.kernel):
            return f"it depends on {min(time.census.steering)}, and no inputs were given"
        if time.doubt:
            return time.doubt
    return None


def _time(launches: Sequence[Timed]) -> dict[str, Any] | None:
    if not launches:
        return None
    _, first = launches[0]
    _, longest = max(launches, key=lambda pair: pair[0] * pair[1].microseconds)
    kind = longest.nearest_kind
    parts = {cause: sum(n * time.parts[cause] for n, time in launches) for cause in first.parts}
    total = sum(parts.values())
    flops = sum(count * time.flops for count, time in launches)
    moved = sum(count * time.memory_bytes for count, time in launches)
    at_peak = sum(count * time.flops / time.peak_tflops for count, time in launches if time.flops)
    return {
        "microseconds": total,
        "tflops": flops / total / 1e6,
        "tb_per_s": moved / total / 1e6,
        "peak_tflops": flops and flops / at_peak,
        "peak_tb_per_s": first.peak_tb_per_s,
        "flops": round(flops),
        "memory_bytes": round(moved),
        "bound": max(parts, key=parts.__getitem__),
        "parts": parts,
        "error": kind and {"kind": kind, **MEASURED[longest.work.chip, kind]._asdict()},
    }


def _causes(causes: Sequence[Cause], sample: KernelSample) -> list[Record]:
    whole = sum(count * time.microseconds for count, time in sample.times)
    return [
        {
            "topic": cause.topic,
            "source": cause.source or None,
            "statement": statement_at(cause.source),
            "microseconds": cause.microseconds,
            "share": cause.microseconds / whole,
            "line": cause.instruction.line,
            "text": cause.instruction.text,
        }
        for cause in causes
        if cause.microseconds >= _LEAST_CAUSE * whole
    ]


def _out_of_range(found: OutOfRange | None) -> Record | None:
    if found is None:
        return None
    reads = [
        {"tensor": name, "source": at or None, "statement": statement_at(at), "elements": count}
        for (name, at), count in Counter(found.elements).most_common()
    ]
    return {"workgroups": found.workgroups, "reads": reads}


def _decisions(built: CompiledKernel) -> dict[str, Any]:
    plan = built.plan
    return {
        "gemms": [_gemm(built, gemm) for gemm in plan["gemms"]],
        "loops": [
            {key: loop.get(key) for key in ("variable", "stages", "schedule", "why", "fills")}
            for loop in plan["loops"]
        ],
        "concessions": plan.get("concessions", []),
        "asked_occupancy": plan.get("occupancy"),
        "added_threads": plan.get("added_threads", 0),
        "conversions": [
            {key: conversion[key] for key in ("buffer", "reason", "bytes", "depth", "route")}
            for conversion in plan["conversions"]
        ],
    }


def _gemm(built: CompiledKernel, gemm: Record) -> dict[str, Any]:
    operands = [*gemm["operands"], {"role": "C", **gemm["c"]}]
    return {
        **{key: gemm[key] for key in (*_GEMM_FIELDS, "waves_along_k", "replicas", "why", "loop")},
        "mfma_cycles": gemm["cycles"],
        "waste": round(1 - gemm["m"] * gemm["n"] * gemm["k"] / gemm["multiply_adds"], 6),
        "operands": [
            _operand(built, operand, view)
            for operand, view in zip(operands, built.operands(gemm), strict=True)
        ],
    }


def _operand(built: CompiledKernel, operand: Record, view: View) -> dict[str, Any]:
    assert view.holders
    thread, runs = view.holders.thread[0], []
    for edge in (thread[:, 0], thread[0]):
        runs.append(next((i for i, other in enumerate(edge) if other != edge[0]), len(edge)))
    record = {
        "role": operand["role"],
        "buffer": operand["name"],
        "shape": view.shape,
        "elements_per_lane": int(view.holders.register.max()) + 1,
        "run": max(runs),
        "run_axis": view.axes[runs.index(max(runs))],
        "lds": None,
    }
    if (index := operand["tile"]) is not None:
        tile, memory = built.plan["tiles"][index], built.planned[index].memory
        assert memory
        layout, worst = tile.get("layout", {}), memory.worst_phase
        plain = "swizzled" if any(layout.get("masks", ())) else "plain"
        record["lds"] = {
            "layout": "annotated" if "offsets" in tile else plain,
            "transposed": layout.get("transposed", False),
            "conflict_ways": worst.cycles if worst else 1,
        }
    return record


def _resources(built: CompiledKernel, launch: Launch | None) -> dict[str, Any]:
    code, arch = built.whole.executable.program.kernels[built.symbol], built.whole.arch
    used = asdict(code.resources)
    used["mfma"] = _has_mfma(code)
    if launch is None:
        return {"grid": None, "threads": None, "resources": used, "occupancy": None}
    threads = prod(launch.block)
    used["lds_bytes"] += launch.dynamic_lds
    used["lds_buffers"] = {name: size for name, (_, size) in launch.lds_names.items()}
    occupancy = _occupancy(arch, threads, used["lds_bytes"], code.resources)
    return {"grid": launch.grid, "threads": threads, "resources": used, "occupancy": occupancy}


def _occupancy(arch: Arch, threads: int, lds_bytes: int, used: sim.Resources) -> dict[str, Any]:
    waves = -(-threads // WAVE)
    fit = arch.workgroups_per_cu(threads, lds_bytes, used.vgprs, used.agprs)
    bounds = {
        "registers": arch.workgroups_per_cu(threads, 0, used.vgprs, used.agprs),
        "LDS": arch.workgroups_per_cu(threads, lds_bytes, 0),
    }
    full = fit == MAX_WAVES_PER_SIMD * SIMDS_PER_CU // waves
    return {
        "workgroups_per_cu": fit,
        "waves_per_simd": fit * waves / SIMDS_PER_CU,
        "limited_by": ["wave slots"] if full else [why for why, n in bounds.items() if n == fit],
    }


def _sampled(sample: KernelSample, executable: Executable) -> dict[str, Any]:
    record: dict[str, Any] = {"workgroup": sample.workgroup, "faults": [*sample.faults]}
    record["fault_sources"] = [*sample.faults.values()]
    if (traced := sample.traced) is None:
        return record | dict.fromkeys(("counted", "bank_conflicts", "estimated"))

    def line(instruction: sim.Instruction, cycles: float) -> dict[str, Any]:
        return {
            "line": instruction.line,
            "text": instruction.text,
            "cycles": round(cycles, 1),
            "source": executable.source_lines().get(instruction.line),
        }

    conflicts = [
        line(traced.run.kernel.instructions[index], cycles)
        for index, cycles in Counter(traced.conflicts).most_common()
    ]
    estimate = traced.estimate
    stalls = [line(s.instruction, s.cycles) | {"reason": s.reason} for s in estimate.stalls]
    fields = ("loop_cycles", "mfma_busy", "workgroup_cycles", "kernel_cycles", "workgroups_per_cu")
    return record | {
        "counted": asdict(timing.count(traced.run)),
        "bank_conflicts": {
            "cycles": sum(traced.conflicts.values()),
            "instructions": _worst(conflicts),
            "sources": _by_source(conflicts),
        },
        "estimated": {
            **{name: round(getattr(estimate, name), 4) for name in fields},
            "idle_cycles": {k: round(n, 1) for k, n in estimate.idle_cycles.items() if n >= _SEEN},
            "stalls": _worst(stalls),
            "sources": _by_source(stalls),
        },
    }


def _by_source(instructions: Sequence[Record]) -> list[Record]:
    """Sums the cycles by the user's line, and lists each line's worst instruction."""
    lines: dict[str | None, dict[str, Any]] = {}
    for each in instructions:
        line = lines.setdefault(each["source"], {**each, "cycles": 0})
        line["cycles"] = round(line["cycles"] + each["cycles"], 1)
    return _worst(lines.values())


def _worst(lines: Iterable[Record]) -> list[Record]:
    worst = sorted(lines, key=lambda line: -line["cycles"])
    return [line for line in worst[:_LISTED] if line["cycles"] >= _SEEN]
