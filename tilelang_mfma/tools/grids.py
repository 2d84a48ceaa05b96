"""Gives each cell of a view its colour and its labels."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array

from tilelang_mfma.arch import BANK_BYTES, WAVE
from tilelang_mfma.layout.drawing import ALARM, CellGrid
from tilelang_mfma.layout.swizzle import CHUNK_BYTES
from tilelang_mfma.tools.views import Holders, LdsMap, View, counted, spans, times

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
_HUES = to_rgba_array(
    ["#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00", "#999999"]
)[:, :3]
_HUES = np.vstack([_HUES, 0.7 * np.roll(_HUES, 3, axis=0)])  # Darker, for waves 8 to 15.
_LANE_GROUP = 16
_TINTS = np.array([0.72, 0.55, 0.38, 0.22])
"""How much of a wave's hue each group of its lanes gets."""
_MOST_STRIPES = 4
_SEVERITIES = to_rgba_array(["#f4f4f4", "#a8d8f3", "#f3e96b", "#e8925a"])[:, :3]


def grid_of(view: View) -> CellGrid:
    if view.holders:
        return _holders_grid(view, view.holders)
    assert view.memory
    return _memory_grid(view, view.memory)


def _tinted(colours: np.ndarray, strength: np.ndarray | float) -> np.ndarray:
    return 1 - (1 - colours) * np.asarray(strength)[..., None]


def _brief(values: np.ndarray) -> str:
    """Shortens a cell's list of replicas to what it has room for."""
    found = sorted(set(values.tolist()))
    if len(found) <= 2:
        return ",".join(map(str, found))
    return spans(found) if found[-1] - found[0] < len(found) else f"{found[0]}…"


def _holders_grid(view: View, holders: Holders) -> CellGrid:
    thread, register = holders.thread, holders.register
    axes = view.axes
    if len(view.shape) < 2 and holders.replicas > 1:  # A vector has room for a row to a replica.
        thread, register = thread.swapaxes(0, 1), register.swapaxes(0, 1)
        axes = ("replica", axes[1])
    wave, lane = np.divmod(thread, WAVE)
    waves, group = np.unique(wave), lane // _LANE_GROUP
    several = waves.max() > 0
    key = np.sort(wave if several else group, axis=0)
    kinds = int((np.diff(key, axis=0) != 0).sum(axis=0).max()) + 1
    stripes = min(kinds, _MOST_STRIPES)
    hue = _HUES[key[np.arange(stripes) * len(key) // stripes] % len(_HUES)]
    colours = _tinted(hue, _TINTS[group[0]] if several else _TINTS[1])

    def label(row: int, column: int) -> tuple[str, ...]:
        at = (slice(None), row, column)
        lines = _brief(lane[at]), f"r{register[at][0]}"
        return (f"w{_brief(wave[at])}", *lines) if several else lines

    if several:
        legend = [(_tinted(_HUES[w % len(_HUES)], _TINTS[0]), f"wave {w}") for w in waves]
    else:
        legend = [
            (_tinted(_HUES[g], _TINTS[1]), f"lanes {spans(lane[group == g])}")
            for g in np.unique(group)
        ]
    notes = [
        f"Each cell: {'wave (w), ' if several else ''}lane and register (r), which counts "
        f"elements. Outlined: all that thread {thread.min()} holds."
        + (" Higher lanes are paler." if several else "")
    ]
    if holders.replicas > 1:
        first = sorted(holders.thread[:, 0, 0].tolist())
        shown = first if len(first) <= 4 else [*first[:3], "…", first[-1]]
        notes.append(
            f"Each element has {holders.replicas} replicas{', in stripes' * (stripes > 1)}. The "
            f"first element's are in threads {', '.join(map(str, shown))}."
        )
    return CellGrid(
        view.title,
        [*notes, *view.notes],
        axes,
        np.moveaxis(colours, 0, 2),
        label,
        groups=thread[0],
        legend=legend,
        outlined=(thread == thread.min()).any(axis=0),
        regions=wave[0] if several and stripes == 1 else None,
    )


def bank_colours(memory: LdsMap, banks: np.ndarray) -> np.ndarray:
    """Gives one colour to each 16 bytes of banks, along a scale whose lightness only rises."""
    step = CHUNK_BYTES // BANK_BYTES
    position = banks // step / (memory.bank_count // step - 1)
    return _tinted(colormaps["viridis"](0.08 + 0.92 * position)[..., :3], 0.52)


def describe_conflicts(memory: LdsMap) -> str:
    if (phase := memory.worst_phase) is None:
        return "No access to it is known, so conflicts are not marked."
    return (
        f"Bank conflicts, up to {phase.cycles}-way." if phase.cycles > 1 else "No bank conflicts."
    )


def _memory_grid(view: View, memory: LdsMap) -> CellGrid:
    banks, phase, conflicted = memory.banks, memory.worst_phase, memory.ways > 1
    firsts = np.arange(0, memory.bank_count, CHUNK_BYTES // BANK_BYTES)
    legend: list = [
        (colour, "banks " * int(not first) + spans(range(first, first + firsts[1])))
        for first, colour in zip(firsts, bank_colours(memory, firsts), strict=True)
    ]
    notes = [
        f"Each cell: bank, and offset in elements. {memory.arch.name} has {memory.bank_count} "
        f"banks of {BANK_BYTES} bytes.",
        describe_conflicts(memory),
    ]
    if phase:
        notes[-1] += (
            f" Outlined: what lanes {spans(phase.lanes)} {'write' if phase.write else 'read'} "
            f"together, {phase.width} bytes each, in {counted(phase.cycles, 'cycle')}."
        )
    return CellGrid(
        f"{view.title} in LDS",
        [*notes, *view.notes],
        view.axes,
        bank_colours(memory, banks)[:, :, None],
        lambda row, column: (str(banks[row, column]), str(memory.offsets[row, column])),
        groups=memory.dwords * BANK_BYTES // CHUNK_BYTES,
        legend=legend + [(ALARM, "conflict")] * bool(conflicted.any()),
        outlined=np.isin(memory.dwords, phase.dwords) if phase else None,
        flagged=conflicted,
    )


def difference(first: View, second: View) -> CellGrid:
    """Draws how far each element would have to move. `groups` is 0 where it need not."""
    if first.cells != second.cells:
        raise ValueError(
            f"{first.name} is {times(first.shape)} and {second.name} is {times(second.shape)}, but "
            "only layouts of one shape can be compared"
        )
    if first.holders and second.holders:
        names = ["same", "other register", "other lane", "other wave"]
        severity, changes = _moves(first.holders, second.holders)
        note = (
            "Another register costs nothing, another lane an exchange within the wave, and another "
            "wave an exchange through LDS."
        )
    elif first.memory and second.memory:
        names = ["same", "other offset", "other bank"]
        a, b = first.memory, second.memory
        severity = np.where(a.banks != b.banks, 2, a.offsets != b.offsets)
        changes = [("", a.offsets, b.offsets), ("b", a.banks, b.banks)]
        note = "Each cell: the first layout's bank (b) or offset, over the second's."
    else:
        raise ValueError(
            f"one of {first.name} and {second.name} is in registers and the other in LDS: compare "
            "two fragments, or two shared tiles"
        )

    def label(row: int, column: int) -> tuple[str, str]:
        if not severity[row, column]:
            return "=", ""
        prefix, before, after = changes[severity[row, column] - 1]
        return f"{prefix}{before[row, column]}", f"→{prefix}{after[row, column]}"

    counts, moved = np.bincount(severity.ravel(), minlength=len(names)), np.count_nonzero(severity)
    return CellGrid(
        f"{moved} of {counted(severity.size, 'element')} differ" if moved else "The layouts agree",
        [note],
        first.axes,
        _SEVERITIES[severity][:, :, None],
        label,
        groups=severity,
        legend=[(_SEVERITIES[i], f"{name}: {counts[i]}") for i, name in enumerate(names)],
    )


def _moves(
    first: Holders, second: Holders
) -> tuple[np.ndarray, list[tuple[str, np.ndarray, np.ndarray]]]:
    """Finds the farthest that any replica of an element is from all of the other layout's."""
    registers = int(max(first.register.max(), second.register.max())) + 1
    cell = np.arange(first.thread[0].size).reshape(first.thread.shape[1:])
    keys = [
        (h.thread * registers + h.register, h.thread, h.thread // WAVE) for h in (first, second)
    ]
    severity = np.zeros(cell.shape, int)
    changes = []
    for level, (a, b) in enumerate(zip(*keys, strict=True), 1):
        tagged = a * cell.size + cell, b * cell.size + cell
        lone = ~np.isin(*tagged), ~np.isin(*tagged[::-1])
        severity[lone[0].any(axis=0) | lone[1].any(axis=0)] = level
        before, after = (
            np.take_along_axis(table, unmatched.argmax(axis=0)[None], 0)[0]
            for table, unmatched in zip((a, b), lone, strict=True)
        )
        prefix, radix = (("r", registers), ("", WAVE), ("w", WAVE))[level - 1]
        changes.append((prefix, before % radix, after % radix))
    return severity, changes
