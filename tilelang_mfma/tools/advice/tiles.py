"""Advises on the tile, threads and stages of a kernel with one GEMM, all at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.intrinsics.catalogue import BY_NAME
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.runtime.tuning.sketch import Sketch, peak_rate
from tilelang_mfma.runtime.tuning.tiles import (
    BLOCK,
    SIDES,
    STAGES,
    THREADS,
    GemmTile,
    TileRanges,
    depths,
)
from tilelang_mfma.tools.advice.case import FORMATS, TILE, Advice, Case, at, listed, where
from tilelang_mfma.tools.advice.grid import idling, padding, splitting
from tilelang_mfma.tools.compiled import Record
from tilelang_mfma.tools.outline import SourceGemm
from tilelang_mfma.tools.views import counted, times

STALL = "stall"
"""The topic of a tile that is the cure for another cause."""

# Choices, not fits. testing/tools/test_advice.py follows the advice and sees the estimate fall.
_SURE = 0.18
"""The sketch is rough, so it must find this share of the cycles to spare."""
_BOTHER = 1.03
"""Each thing that the user would have to change counts as this much more time."""
_OUTDONE = 3
"""A split changes the last bits of a sum, so it must save this many times as much as a tile."""


def retiling(case: Case) -> Iterator[Advice]:
    if len(case.gemms) != 1:
        return
    ((gemm, written),) = case.gemms
    iterations = case.value(written.loop.extent) if written.loop is not None else 1
    if iterations is None or iterations < 1 or case.outline.is_chunked(written.call):
        return
    loop = {} if gemm["loop"] is None else case.kernel["loops"][gemm["loop"]]
    routes = [fill["route"] for fill in loop.get("fills", ())]
    stages = loop["stages"] if any(routes) else 0
    now = GemmTile(gemm["m"], gemm["n"], gemm["k"], case.kernel["threads"], stages)
    sizes = [_size(case, written, now, axis) for axis in (0, 1)]
    copied = [_is_copied(case, written, side) for side in (0, 1)]
    sketch = _sketch(case, gemm, sizes, iterations, copied)
    # What the sketch does not account for is put down to the operands that are not plain LDS tiles.
    actual = case.estimate["workgroup_cycles"]
    unexplained = max(0.0, actual - sketch.cycles(now))
    computed = [side for side in (0, 1) if not (copied[side] and sketch.in_lds[side])] or [0, 1]

    def cycles(tile: GemmTile) -> float:
        rest = unexplained * max(tile[side] / now[side] for side in computed)
        rest *= 1 if all(copied) else max(1, now.waves / tile.waves)
        return sketch.rounds(tile) * (sketch.cycles(tile) + rest)

    plain = all(copied) and _only_multiplies(case, written)
    options = (
        tile
        for tile in sketch.tiles(_ranges(case, written, now, sizes, plain))
        if sketch.needs_its_waves(tile)
        and (tile.stages == now.stages or sketch.needs_its_stages(tile))
    )
    best = min(options, key=lambda t: cycles(t) * _BOTHER ** len(_changes(now, t)), default=now)
    # Where the sketch is too gloomy about this tile, it is likely to be about the next one too.
    share = 1 - cycles(best) / fmean([actual * sketch.rounds(now), cycles(now)])
    only_prefetch = best._replace(stages=0) == now  # Another rule judges that.
    if share >= _SURE and not only_prefetch:
        topic, cause = _cause(case, sketch, now, best)
        names = [buffer.name for buffer in written.buffers]
        subject = f"GEMM{(at if topic == STALL else where)(written.source)}"
        text = f"The {subject} {cause}: {_cure(written, now, best)}."
        if best[:2] != now[:2] and not (plain and len(gemm["operands"]) == 3):
            text += " Whatever else follows the tile, such as scales, must keep in step."
        if any(
            n and n % new and not n % old for n, old, new in zip(sizes, now, best, strict=False)
        ):
            text += " The new tile does not divide the tensors, so count tiles with T.ceildiv."
        matrix = case.time.work.matrix_cycles * sketch.useful(now) / sketch.useful(best)
        saves = case.saving(share, matrix_cycles=min(matrix, case.time.work.cycles * (1 - share)))
        if any(split.guess >= _OUTDONE * saves for split in splitting(case)):
            return
        if topic == "grid":
            yield idling(case, topic, text, written.source, saves, names)
        elif topic == "padding":
            yield padding(case, sketch.useful(now), text, written.source, saves, names)
        else:
            yield Advice(topic, text, None, written.source, names, [TILE], guess=saves)


def _size(case: Case, written: SourceGemm, now: GemmTile, axis: int) -> int | None:
    """Finds the tensor's M or N, if the grid covers it a tile at a time."""
    reach = case.outline.reach(written.call, axis)
    if not reach or reach.by_loop or not (size := case.value(reach.size)):
        return None
    tiles = ceil_div(size, now[axis])
    return size if (reach.by_grid or size < now[axis]) and case.workgroups % tiles == 0 else None


def _is_copied(case: Case, written: SourceGemm, side: int) -> bool:
    """Whether the loop loads this operand as it is."""
    buffer = written.call.operands[side].buffer
    loaded = (each.tile.buffer for each in case.outline.copies_in(written.loop))
    return ir.is_global(buffer) or buffer in loaded


def _only_multiplies(case: Case, written: SourceGemm) -> bool:
    """Whether the loop is just loads and the GEMM, so that nothing else is tied to the tile."""
    if written.loop is None:
        return False
    body = [each for each in ir.statements(written.loop.body) if not isinstance(each, tirx.Bind)]
    loads = [each.statement for each in case.outline.copies if each.loads]
    return sum(not any(map(each.same_as, loads)) for each in body) == 1


def _sketch(
    case: Case, gemm: Record, sizes: Sequence[int | None], iterations: int, copied: Sequence[bool]
) -> Sketch:
    m, n = sizes[0] or gemm["m"], sizes[1] or gemm["n"]
    a, b = (FORMATS[gemm[key]].bits / 8 for key in ("a_type", "b_type"))
    in_lds = [bool(operand["lds"]) for operand in gemm["operands"]]
    return Sketch(
        case.arch,
        sizes=(m, n, iterations * gemm["k"]),
        batches=ceil_div(case.workgroups, ceil_div(m, gemm["m"]) * ceil_div(n, gemm["n"])),
        rate=peak_rate(case.arch, *(FORMATS[name] for name in gemm["multiplied_as"])),
        mfma_k=BY_NAME[gemm["instructions"][0]].k,
        shares_k=gemm["waves_along_k"] > 1,
        loaded=(a * copied[0], b * copied[1]),
        in_lds=(a * in_lds[0], b * in_lds[1]),
    )


def _ranges(
    case: Case, written: SourceGemm, now: GemmTile, sizes: Sequence[int | None], plain: bool
) -> TileRanges:
    """Gives the values that leave the kernel's results as they are."""
    m, n = (_sides(case, written, axis, now[axis], sizes[axis], plain) for axis in (0, 1))
    along_k, stages = {now.k}, {now.stages}
    reach = case.outline.reach(written.call, 2)
    if plain and reach and reach.by_loop and (now.stages or not case.kernel["loops"]):
        bits = max(FORMATS[case.kernel["gemms"][0][key]].bits for key in ("a_type", "b_type"))
        whole = now.k * (case.value(written.loop and written.loop.extent) or 1)
        along_k |= {k for k in depths(bits) if whole % k == 0}
        # A plain loop is told to take two stages, and this must not say otherwise.
        stages = {now.stages, *STAGES} if now.stages else {STAGES[0]}
    threads = {now.threads} if case.outline.counts_threads else {now.threads, *THREADS}
    return TileRanges(m, n, along_k, threads, stages)


def _sides(
    case: Case, written: SourceGemm, axis: int, old: int, size: int | None, plain: bool
) -> set[int]:
    """Lists the sides to try. A loop that is not plain gets divisors, which suit its scales."""
    if not size or not (reach := case.outline.reach(written.call, axis)):
        return {old}
    useful = range(1 if reach.by_grid else size, 2 * max(size, BLOCK))
    return {n for n in (old, *SIDES) if n in useful and (plain or old % n == 0)}


def _changes(now: GemmTile, new: GemmTile) -> list[str]:
    return [name for name, a, b in zip(GemmTile._fields, now, new, strict=True) if a != b]


def _cause(case: Case, sketch: Sketch, now: GemmTile, new: GemmTile) -> tuple[str, str]:
    units = case.arch.compute_units
    was, will_be = (sketch.workgroups(tile) / sketch.rounds(tile) / units for tile in (now, new))
    gains = {"padding": sketch.useful(new) / sketch.useful(now), "grid": will_be / was}
    topic = max(gains, key=gains.__getitem__)
    if gains[topic] < 1 + _SURE:
        return STALL, "does too little at a time to hide that"
    if topic == "padding":
        return topic, f"spends {1 - sketch.useful(now):.0%} of its tiles on padding and repeats"
    uneven = f", in {sketch.rounds(now)} uneven rounds" * (sketch.rounds(now) > 1)
    return topic, f"has {counted(case.workgroups, 'workgroup')} for {units} compute units{uneven}"


def _cure(written: SourceGemm, now: GemmTile, new: GemmTile) -> str:
    changes, steps = _changes(now, new), []
    resized = [
        f"{'the slice of ' * ir.is_global(buffer)}`{buffer.name}`"
        for buffer, axes in zip(written.buffers, ("mk", "nk", "mn"), strict=True)
        if {*axes} & {*changes}
    ]
    if resized:
        shapes = f"{times(new[:3])} in place of {times(now[:3])}"
        steps.append(f"make its M×N×K {shapes}, by resizing {listed(resized)}")
    settings = {"threads": f"threads={new.threads}", "stages": f"num_stages={new.stages}"}
    if not now.stages:
        settings["stages"] = f"T.Pipelined(..., {settings['stages']})"
    if chosen := [text for name, text in settings.items() if name in changes]:
        steps.append(f"use {listed(chosen)}")
    return ", and ".join(steps)
