"""Everything that a report says about a kernel, as plain data. `docs/tools.md` has the format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from math import prod
from typing import Any

from tilelang_mfma import sim
from tilelang_mfma.arch import MAX_WAVES_PER_SIMD, SIMDS_PER_CU, WAVE, Arch
from tilelang_mfma.runtime import Launch
from tilelang_mfma.runtime.devices import copies
from tilelang_mfma.runtime.expressions import variables
from tilelang_mfma.runtime.signature import Signature
from tilelang_mfma.sim import timing
from tilelang_mfma.tools.compiled import Compiled, Part, Record
from tilelang_mfma.tools.views import View

VERSION = 1

_USUAL_SIZE, _LEAST_SIZE = 4096, 16
_MOST_ELEMENTS = 1 << 28
_LISTED = 8
"""Lines of assembly that are named for their conflicts, and for their stalls."""
_GEMM_FIELDS = ("m", "n", "k", "a_type", "b_type", "multiplied_as", "instructions", "waves")


def gather(
    compiled: Compiled,
    inputs: Sequence[Any] | None,
    sizes: Mapping[str, float],
    workgroup: Sequence[int] | None,
) -> dict[str, Any]:
    executable, assumed = compiled.executable, {}
    if inputs is None:
        assumed = {
            n: size for n, size in _usual_sizes(executable.signature).items() if n not in sizes
        }
        launches = executable.launches(None, **assumed, **sizes)
    else:
        launches = executable.launches(copies(inputs, "cpu"))
    # In the order of launching, since a kernel may read what the one before it wrote.
    firsts = {launch.symbol: launch for launch in reversed(launches)}
    samples = {
        launch.symbol: _sample(launch, workgroup)
        for launch in launches
        if firsts[launch.symbol] is launch
    }
    times = Counter(launch.symbol for launch in launches)
    return {
        "version": VERSION,
        "name": executable.signature.name,
        "arch": compiled.arch.name,
        "inputs": "zeros" if inputs is None else "given",
        "sizes": dict(sizes),
        "assumed_sizes": assumed,
        "kernels": [
            {
                "symbol": part.symbol,
                "launches": times[part.symbol],
                **_decisions(part),
                **_occupation(part, firsts.get(part.symbol)),
                "sample": samples.get(part.symbol),
            }
            for part in compiled.parts
        ],
    }


def _usual_sizes(signature: Signature) -> dict[str, int]:
    """A value for each dynamic size and integer scalar that leaves every tensor a bearable size."""
    sizes = {p.name: _USUAL_SIZE for p in signature.inputs if p.shape is None and "int" in p.dtype}
    for shape in (p.shape for p in signature.parameters if p.shape):
        names = [var.name for size in shape for var in variables(size)]
        fixed = prod(int(size) for size in shape if not list(variables(size)))
        size = _USUAL_SIZE
        while size > _LEAST_SIZE and fixed * size ** len(names) > _MOST_ELEMENTS:
            size //= 2
        sizes.update({name: min(size, sizes.get(name, size)) for name in names})
    return sizes


def _decisions(part: Part) -> dict[str, Any]:
    plan = part.plan
    return {
        "gemms": [_gemm(part, gemm) for gemm in plan["gemms"]],
        "loops": [
            {key: loop[key] for key in ("variable", "stages", "schedule", "fills")}
            for loop in plan["loops"]
        ],
        "conversions": [
            {key: conversion[key] for key in ("buffer", "reason", "bytes", "depth")}
            for conversion in plan["conversions"]
        ],
    }


def _gemm(part: Part, gemm: Record) -> dict[str, Any]:
    operands = [*gemm["operands"], {"role": "C", **gemm["c"]}]
    return {
        **{key: gemm[key] for key in (*_GEMM_FIELDS, "replicas", "why", "loop")},
        "mfma_cycles": gemm["cycles"],
        "waste": round(1 - gemm["m"] * gemm["n"] * gemm["k"] / gemm["multiply_adds"], 6),
        "operands": [
            _operand(part, operand, view)
            for operand, view in zip(operands, part.operands(gemm), strict=True)
        ],
    }


def _operand(part: Part, operand: Record, view: View) -> dict[str, Any]:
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
        tile, memory = part.plan["tiles"][index], part.planned[index].memory
        assert memory
        layout, worst = tile.get("layout", {}), memory.worst_phase
        plain = "swizzled" if any(layout.get("masks", ())) else "plain"
        record["lds"] = {
            "layout": "annotated" if "offsets" in tile else plain,
            "transposed": layout.get("transposed", False),
            "conflict_ways": worst.cycles if worst else 1,
        }
    return record


def _occupation(part: Part, launch: Launch | None) -> dict[str, Any]:
    code, arch = part.whole.executable.program.kernels[part.symbol], part.whole.arch
    used = asdict(code.resources)
    used["mfma"] = any(each.mnemonic.startswith("v_mfma") for each in code.instructions)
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


def _sample(launch: Launch, workgroup: Sequence[int] | None) -> dict[str, Any]:
    """The middle workgroup is typical even of causal work. The first is tried if that one idles."""
    choices = [tuple((n - 1) // 2 for n in launch.grid), (0, 0, 0)]
    if workgroup is not None:
        choices = [(*workgroup, 0, 0)[:3]]
    for choice in dict.fromkeys(choices):
        record = _run(launch, choice)
        if record["faults"] or record["counted"]["kernel_macs"] or launch.plan is None:
            break
    return record


def _run(launch: Launch, workgroup: tuple[int, ...]) -> dict[str, Any]:
    record: dict[str, Any] = {"workgroup": workgroup, "faults": []}
    record |= dict.fromkeys(("counted", "bank_conflicts", "estimated"))
    for sanitize in (True, False):
        try:
            run = launch.sample([workgroup], sanitize=sanitize)
        except sim.SanitizerError as error:
            record["faults"] = record["faults"] or list(map(str, error.findings))
        except sim.SimulationError as error:
            record["faults"].append(str(error))
            break
        else:
            return record | {
                "counted": asdict(timing.count(run)),
                "bank_conflicts": _conflicts(run),
                "estimated": _estimated(timing.estimate(run)),
            }
    return record


def _conflicts(run: sim.Run) -> dict[str, Any]:
    worst = Counter(run.conflicts).most_common(_LISTED)
    return {
        "cycles": run.bank_conflict_cycles,
        "instructions": [_line(run.kernel.instructions[i], cycles) for i, cycles in worst],
    }


def _estimated(estimate: timing.Estimate) -> dict[str, Any]:
    fields = ("loop_cycles", "mfma_busy", "workgroup_cycles", "kernel_cycles", "workgroups_per_cu")
    return {
        **{name: round(getattr(estimate, name), 4) for name in fields},
        "idle_cycles": {why: round(n, 1) for why, n in estimate.idle_cycles.items() if n >= 0.5},
        "stalls": [
            {**_line(stall.instruction, stall.cycles), "reason": stall.reason}
            for stall in estimate.stalls[:_LISTED]
            if stall.cycles >= 0.5
        ],
    }


def _line(instruction: sim.Instruction, cycles: float) -> dict[str, Any]:
    return {"line": instruction.line, "text": instruction.text, "cycles": round(cycles, 1)}
