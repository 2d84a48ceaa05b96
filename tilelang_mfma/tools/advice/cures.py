"""Says what to do about each topic of cause, in this kernel and in any."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import tilelang.language as T
from tvm import tirx

from tilelang_mfma.arch import BANK_BYTES, CACHE_LINE_BYTES, SIMDS_PER_CU, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.device.functions import asks_for_fast_math
from tilelang_mfma.program.kernel import source_of
from tilelang_mfma.tools.advice.case import TILE, Case, Cure, at, bytes_of, named
from tilelang_mfma.tools.advice.formats import widening
from tilelang_mfma.tools.advice.trials import Change, with_annotation, with_layouts, with_stages
from tilelang_mfma.tools.causes import Cause
from tilelang_mfma.tools.compiled import Record
from tilelang_mfma.tools.views import times

_FAST_MATH, _THREADS = "tl.enable_fast_math", "tl.launch_threads"
_SLOW_FUNCTIONS = {f"tirx.{name}" for name in ("exp", "log", "log2", "tanh", "sigmoid", "sqrt")}
_NARROW = re.compile(r"(?:load|store)_[us]?(byte|short)")
_NARROW_SIZES = {"byte": "one byte", "short": "two bytes"}
_DEEPEST = 4
"""The most stages that are tried."""

GENERAL = {
    "vector": "Compute less for each element: work out once what a loop does not change, "
    "convert less often, and prefer multiplications and T.exp2 to divisions and other functions.",
    "prefetch": "Keep more loads in flight: load for several iterations at once, with addresses "
    "that depend on nothing else that the loop loads or writes.",
    "latency": "Have each workgroup load and store more at once, with no branch between its loads, "
    "so that it waits less often.",
    "coalescing": "Have neighbouring threads take neighbouring elements: run the innermost index "
    "along the tensor's last axis, through a shared tile if need be, or store the tensor "
    "transposed.",
    "atomics": "Add up more within a workgroup before each atomic, and use a plain store where "
    "only one workgroup writes.",
    "memory": "Move fewer bytes: store a narrower type, load each tile for more work, or fuse the "
    "kernel with the one that makes or takes the data.",
    "scratch": "Keep less in each thread at a time.",
    "bank-conflicts": "Have neighbouring threads take neighbouring elements of the tile.",
    "lds": "Keep in fragments what each thread needs only for itself, and reduce across threads "
    "once, after the loop.",
    "barrier": "Do more between barriers, and reduce across waves once, after the loop.",
    "control": "Do more in each iteration and under each branch, or use T.unroll.",
}
"""The cure of each topic, for any kernel."""


def _vector(case: Case, causes: Sequence[Cause]) -> Iterator[Cure]:
    yield from widening(case)
    settings = case.built.whole.settings
    if not (settings.get(_FAST_MATH) or asks_for_fast_math(settings)):
        statements = case.outline.statements(causes[0].source)
        if any(map(_is_slow, (node for each in statements for node in ir.nodes(each)))):
            text = f'Pass pass_configs={{"{_FAST_MATH}": True}}, if the last bits may change.'
            yield Cure(text, change=Change(pass_configs={_FAST_MATH: True}))


def _is_slow(node: object) -> bool:
    is_division = isinstance(node, tirx.Div) and "float" in str(node.dtype)
    return is_division or ir.op_name(node) in _SLOW_FUNCTIONS


def _prefetch(case: Case, causes: Sequence[Cause]) -> Iterator[Cure]:
    if (loop := case.outline.loop_at(causes[0].source)) is None:
        return
    buffers = case.outline.buffers_at(causes[0].source)
    if late := next((fill for fill in _fills(case, loop, buffers) if not fill["route"]), None):
        cure = "Load it in the loop's own body, from addresses that the loop's variable decides."
        if {buffer.name for buffer in buffers} & case.outline.written:
            cure = "If no iteration reads what an earlier one wrote, write to another tensor."
        tile, reason = late["buffer"], late["reason"]
        yield Cure(f"In {_named(loop)}, `{tile}` is not prefetched, as {reason}. {cure}", [tile])


def more_stages(case: Case, causes: Sequence[Cause]) -> Iterator[Cure]:
    """Deepens a prefetch that is still waited for."""
    if causes[0].topic != "prefetch" or (loop := case.outline.loop_at(causes[0].source)) is None:
        return
    fills = _fills(case, loop, case.outline.buffers_at(causes[0].source))
    tiles = [fill["buffer"] for fill in fills if fill["route"]]
    if tiles and int(loop.annotations.get("num_stages", 0)) < _DEEPEST:
        text = f"Make {_named(loop)} T.Pipelined(..., num_stages={_DEEPEST})."
        yield Cure(text, tiles, [TILE], with_stages(loop, _DEEPEST))


def _fills(case: Case, loop: tirx.For, buffers: Sequence[tirx.Buffer]) -> list[Record]:
    """Finds what the planner says of prefetching these buffers in this loop."""
    planned = (each for each in case.kernel["loops"] if each["variable"] == loop.loop_var.name)
    names = {buffer.name for buffer in buffers}
    return [fill for each in planned for fill in each["fills"] if fill["buffer"] in names]


def _named(loop: tirx.For) -> str:
    return f"the loop over {loop.loop_var.name}{at(source_of(loop))}"


def _scratch(case: Case, causes: Sequence[Cause]) -> Iterator[Cure]:
    used, threads, outline = case.kernel["resources"], case.kernel["threads"], case.outline
    fragments = [buffer for buffer in outline.buffers if ir.is_fragment(buffer)]
    arrays = [buffer for buffer in outline.buffers if buffer.scope() == "local"]
    spilled = used["spilled_vgprs"]
    if arrays and used["scratch_bytes"] and not spilled:
        array = max(arrays, key=bytes_of)
        cure = "index it only by constants and the variables of T.unroll loops"
        if used["lds_bytes"] + bytes_of(array) * threads <= case.arch.lds_bytes:
            shape = (*ir.shape_of(array), threads)
            cure += f", or make it T.alloc_shared({shape}) with the thread as its last index"
        yield Cure(f"The local array `{array.name}` lives in memory: {cure}.", [array.name])
    elif fragments:
        largest, most = max(fragments, key=bytes_of), SIMDS_PER_CU * WAVE
        text = f"spills {spilled} registers" if spilled else f"uses {used['agprs']} AGPRs"
        text = (
            f"The kernel {text}, and its largest fragment is `{largest.name}`, "
            f"{times(ir.shape_of(largest))}:"
        )
        # Beyond a wave on each SIMD, more threads bring no more registers.
        if threads < most and not outline.counts_threads:
            change = with_annotation(outline.root, _THREADS, [most, 1, 1])
            yield Cure(f"{text} share it among threads={most}.", [largest.name], [TILE], change)
        if spilled:
            text += f" halve `{largest.name}` along its longer axis, with the tiles that feed it."
            yield Cure(text, [largest.name], [TILE])


def _bank_conflicts(case: Case, causes: Sequence[Cause]) -> Iterator[Cure]:
    outline = case.outline
    memories = {view.name: view.memory for view in case.built.planned if view.memory}
    tiles = [
        tile
        for tile in outline.buffers_at(causes[0].source)
        if tile in outline.buffers and tile.name in memories and memories[tile.name].ways.max() > 1
    ]
    if forced := [tile.name for tile in tiles if tile.name in outline.annotated]:
        text = f"Drop {named(forced)} from T.annotate_layout, to have a swizzle solved."
        yield Cure(text, forced, change=with_layouts(outline.root, {}, forced))
    operands = {o["buffer"] for gemm in case.kernel["gemms"] for o in gemm["operands"]}
    for tile in (t for t in tiles if len(t.shape) == 2 and t.name not in {*operands, *forced}):
        yield _padded(case, tile)


def _padded(case: Case, tile: tirx.Buffer) -> Cure:
    """Starts each row a bank later."""
    shape = ir.shape_of(tile)
    pitch = shape[1] + max(1, BANK_BYTES // ir.element_size(tile))
    change = with_layouts(
        case.outline.root, {tile.data: T.Layout(shape, lambda i, j: i * pitch + j)}
    )
    layout = f"T.Layout({shape}, lambda i, j: i * {pitch} + j)"
    text = f"Pad the rows of `{tile.name}`, with T.annotate_layout({{{tile.name}: {layout}}})."
    return Cure(text, [tile.name], change=change)


def _conversions(case: Case, causes: Sequence[Cause]) -> Iterator[Cure]:
    """Explains why a fragment goes through LDS."""
    users = {gemm["operands"][-1]["buffer"]: p.call.c.buffer.name for gemm, p in case.gemms}
    through_lds = (c for c in case.kernel["conversions"] if c["route"] == "lds")
    moved = {users.get(c["buffer"], c["buffer"]): c["reason"] for c in through_lds}
    names = [name for name in moved if name in case.outline.annotated]
    if names and not case.outline.counts_threads:
        text = (
            f"The kernel moves {named(names)} through LDS, to change the layout that you gave: "
            f"drop {named(names)} from T.annotate_layout."
        )
        change = with_layouts(case.outline.root, {}, names)
        yield Cure(text, names, ["fragments' layouts"], change, "conversion")
    touched = case.outline.buffers_at(causes[0].source)
    name = next((buffer.name for buffer in touched if buffer.name in moved), None)
    if name and not any(map(ir.is_shared, touched)) and causes[0].topic == "lds":
        text = (
            f"`{name}` goes through LDS, as {moved[name]}. Index it in one way everywhere, by "
            "the variables of T.Parallel."
        )
        yield Cure(text, [name], topic="conversion")


def detail(cause: Cause) -> str:
    """Describes a cause's costliest instruction."""
    found, text = cause.footprint, f"most in {cause.instruction.mnemonic}"
    if narrow := _NARROW.search(cause.instruction.mnemonic):
        text += f", which moves {_NARROW_SIZES[narrow[1]]} a lane"
    if cause.topic != "coalescing":
        return text
    lines, filled = found.lines / found.accesses, found.bytes / found.accesses / CACHE_LINE_BYTES
    touches = f"touches {lines:.0f} cache lines where {max(filled, 1):.0f} would do"
    return f"{text} and {touches}" if narrow else f"{text}, which {touches}"


SPECIFIC: dict[str, Callable[[Case, Sequence[Cause]], Iterator[Cure]]] = {
    "vector": _vector,
    "prefetch": _prefetch,
    "scratch": _scratch,
    "bank-conflicts": _bank_conflicts,
    "lds": _conversions,
    "barrier": _conversions,
}
"""Each takes a topic's causes, the largest first."""
