"""Advises on where data lies and when it is fetched: scratch, prefetch, banks and layouts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from math import prod

from tvm import tirx

from tilelang_mfma.arch import BANK_BYTES, SIMDS_PER_CU, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.program.kernel import source_of
from tilelang_mfma.runtime.tuning.sketch import load_cycles
from tilelang_mfma.tools.advice.case import (
    LDS_STALLS,
    MEMORY_STALLS,
    TILE,
    Advice,
    Case,
    at,
    named,
)
from tilelang_mfma.tools.views import times

# Choices, not fits. testing/tools/test_advice.py follows the advice and sees the estimate fall.
_SHORT_LOOP = 8
"""Iterations. With fewer, other workgroups hide about as much latency as a prefetch would."""
_COST_OF_PREFETCH = 0.05
"""Of an iteration: it takes registers or LDS, and so may leave room for fewer workgroups."""


def _scratch_saving(case: Case) -> float:
    """Estimates the saving without scratch. Outside the main loop it is too rare to matter."""
    return case.saving(
        (1 - case.estimate["mfma_busy"]) * case.in_loop / 2 * bool(case.counts["scratch"])
    )


def _bytes(buffer: tirx.Buffer) -> int:
    return prod(ir.shape_of(buffer)) * ir.element_size(buffer)


def spills(case: Case) -> Iterator[Advice]:
    fragments = [buffer for buffer in case.outline.buffers if ir.is_fragment(buffer)]
    if not (spilled := case.kernel["resources"]["spilled_vgprs"]) or not fragments:
        return
    largest, source = max(fragments, key=_bytes), case.outline.source
    cure = f"halve `{largest.name}` along its longer axis, with the tiles that feed it"
    # Beyond a wave on each SIMD, more threads bring no more registers.
    if case.kernel["threads"] < SIMDS_PER_CU * WAVE and not case.outline.counts_threads:
        cure = f"share it among threads={SIMDS_PER_CU * WAVE}"
    text = (
        f"The T.Kernel{at(source)} spills {spilled} registers, and its largest fragment is "
        f"`{largest.name}`, {times(ir.shape_of(largest))}: {cure}."
    )
    yield Advice("scratch", text, _scratch_saving(case), source, [largest.name], [TILE])


def arrays_in_scratch(case: Case) -> Iterator[Advice]:
    used, threads = case.kernel["resources"], case.kernel["threads"]
    arrays = [buffer for buffer in case.outline.buffers if buffer.scope() == "local"]
    if used["spilled_vgprs"] or not used["scratch_bytes"] or not arrays:
        return
    array, source = max(arrays, key=_bytes), case.outline.source
    cure = "index it only by constants and the variables of T.unroll loops"
    if used["lds_bytes"] + _bytes(array) * threads <= case.arch.lds_bytes:
        shape = (*ir.shape_of(array), threads)
        cure += f", or make it T.alloc_shared({shape}) with the thread as its last index"
    text = f"The local array `{array.name}` of the T.Kernel{at(source)} lives in memory: {cure}."
    yield Advice("scratch", text, _scratch_saving(case), source, [array.name])


def _prefetch_saving(case: Case, loop: tirx.For) -> float:
    """Estimates the saving from prefetching, which hides loads behind the rest of an iteration."""
    iterations, estimate = case.value(loop.extent) or case.counts["trips"], case.estimate
    iteration = estimate["workgroup_cycles"] * case.in_loop / iterations
    tiles = [each.tile.buffer for each in case.outline.copies_in(loop) if each.loads]
    if tiles and ir.is_fragment(max(tiles, key=_bytes)):
        return 0.0  # Its next load cannot leave until the GEMM is done with the registers.
    if iterations < _SHORT_LOOP and estimate["workgroups_per_cu"] > 1:
        return 0.0
    least = load_cycles(case.chip, sum(map(_bytes, tiles)), estimate["workgroups_per_cu"])
    hidden = min(case.lost_to(*MEMORY_STALLS), 1 - least / iteration) - _COST_OF_PREFETCH
    return case.saving(hidden * case.in_loop * (1 - 1 / iterations))


def plain_loops(case: Case) -> Iterator[Advice]:
    outline = case.outline
    if outline.pipelined:
        return
    for loop in outline.loops:
        loads = (each for each in outline.copies_in(loop) if each.loads)
        tiles = [t.tile.buffer.name for t in loads if t.tensor.buffer.name not in outline.written]
        if tiles:
            source = source_of(loop)
            text = (
                f"The loop over {loop.loop_var.name}{at(source)} waits for {named(tiles)} on every "
                "iteration: make it T.Pipelined(..., num_stages=2)."
            )
            yield Advice("prefetch", text, _prefetch_saving(case, loop), source, tiles, ["stages"])


def obstacles(case: Case) -> Iterator[Advice]:
    late: dict[tuple[str, str], list[str]] = {}
    for planned in case.kernel["loops"]:
        for fill in (fill for fill in planned["fills"] if fill["route"] is None):
            late.setdefault((planned["variable"], fill["reason"]), []).append(fill["buffer"])
    loops = {n.loop_var.name: n for n in case.outline.pipelined}
    for (variable, reason), tiles in late.items():
        if (cure := _cure(case, reason)) and (loop := loops.get(variable)) is not None:
            source = source_of(loop)
            text = (
                f"The loop over {variable}{at(source)} does not prefetch {named(tiles)}, because "
                f"{reason}: {cure}."
            )
            yield Advice("prefetch", text, _prefetch_saving(case, loop), source, tiles)


def _cure(case: Case, reason: str) -> str | None:
    """Says how to remove the planner's reason not to prefetch a tile, if the user can."""
    if written := re.fullmatch(r"the loop writes (.+), which this load depends on", reason):
        if written[1] in case.outline.written:
            return (
                "if no iteration reads what an earlier one wrote, write to another tensor instead"
            )
        return "work it out in the copy itself, from the loop's variable and from tensors"
    if "inside a branch" in reason:
        return (
            "move its T.copy straight into the loop's body. Reads beyond a tensor give zeros, so "
            "they need no guard"
        )
    if "may leave early" in reason:
        return "if it has a T.loop_break, compute the trip count before the loop instead"
    return None


def bank_conflicts(case: Case) -> Iterator[Advice]:
    operands = {o["buffer"]: o["lds"] for g in case.kernel["gemms"] for o in g["operands"]}
    conflicts, annotated = case.kernel["sample"]["bank_conflicts"], case.outline.annotated

    def advice(cycles: float, source: str, names: Sequence[str], cure: str) -> Advice:
        share = cycles / case.estimate["workgroup_cycles"]
        if case.counts["conflict_cycles"] and case.counts["macs"]:
            share = min(share, case.lost_to(*LDS_STALLS))
        text = f"Bank conflicts in {named(names)}{at(source)} cost a workgroup {cycles:,.0f} cycles"
        knobs = [f"layout of {name}" for name in names]
        return Advice(
            "bank-conflicts", f"{text}: {cure}.", case.saving(share), source, names, knobs
        )

    forced = [
        n for n, tile in operands.items() if n in annotated and tile and tile["conflict_ways"] > 1
    ]
    if forced and conflicts["sources"]:
        cure = f"drop {named(forced)} from T.annotate_layout, to have a swizzle solved"
        yield advice(conflicts["cycles"], conflicts["sources"][0]["source"], forced, cure)
    for line in (line for line in conflicts["sources"] if line["source"]):
        for buffer in {access.buffer for access in case.outline.accesses(line["source"])}:
            if buffer.name not in {*operands, *annotated} and (layout := _padded(case, buffer)):
                cure = f"pad its rows, with T.annotate_layout({{{buffer.name}: {layout}}})"
                yield advice(line["cycles"], line["source"], [buffer.name], cure)


def _padded(case: Case, buffer: tirx.Buffer) -> str | None:
    """Spells a layout whose rows begin one bank apart, if the buffer's begin in the same few."""
    if not ir.is_shared(buffer) or len(buffer.shape) != 2 or buffer not in case.outline.buffers:
        return None
    (rows, columns), size = ir.shape_of(buffer), ir.element_size(buffer)
    pad = max(1, BANK_BYTES // size)
    fits = case.kernel["resources"]["lds_bytes"] + rows * pad * size <= case.arch.lds_bytes
    if columns % (4 * pad) or not fits:
        return None
    return f"T.Layout({(rows, columns)}, lambda i, j: i * {columns + pad} + j)"


def conversions(case: Case) -> Iterator[Advice]:
    """Advises on conversions that annotations force. The planner's own are the cheapest way."""
    users = {gemm["operands"][-1]["buffer"]: p.call.c.buffer.name for gemm, p in case.gemms}
    through_lds = (c for c in case.kernel["conversions"] if c["route"] == "lds" and c["depth"])
    moved = (users.get(conversion["buffer"], conversion["buffer"]) for conversion in through_lds)
    if names := [name for name in moved if name in case.outline.annotated]:
        source = case.outline.source
        text = (
            f"The T.Kernel{at(source)} moves {named(names)} through LDS on every iteration, to "
            f"change the layout that you gave: drop {named(names)} from T.annotate_layout."
        )
        saves = case.saving(case.lost_to(*LDS_STALLS) * case.in_loop)
        yield Advice("conversion", text, saves, source, names)
