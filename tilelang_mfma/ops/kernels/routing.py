"""Sorts tokens by their experts into tiles, with a counting sort.

A slot is one choice of one token: `token * top_k + choice`. Each expert's slots get neighbouring
places in `Slots`, from the start of a tile. Their order there is that of atomics in LDS, which no
result depends on.
"""

from typing import Any, NamedTuple

import tilelang.language as T

_THREADS = 1024
_FEW_SLOTS = 2 * _THREADS
"""Up to so many, one workgroup sorts them all, in one launch. On gfx950 that is estimated at 8 µs
for twice as many, and two launches at 7 µs."""
_CHUNKS = 32
"""The workgroups that share any more."""


class Routes(NamedTuple):
    Slots: Any
    Tiles: Any
    """Each tile's expert, and its number of slots."""
    Used: Any
    """The number of tiles that have any."""


def chunks_for(slots: int) -> int:
    return 1 if slots <= _FEW_SLOTS else _CHUNKS


def most_tiles(slots: int, experts: int, rows: int) -> int:
    return min(slots, (slots + experts * (rows - 1)) // rows)


@T.macro
def route(Choices: Any, Counts: Any, routes: Routes, rows: int) -> None:
    """Fills the routes. `Counts` has a row for each workgroup, and a column for each expert."""
    chunks, experts = map(int, Counts.shape)
    if chunks > 1:
        with T.Kernel(chunks, threads=_THREADS) as chunk:
            T.copy(_histogram(Choices, chunk, chunks, experts), Counts[chunk, :])
    with T.Kernel(chunks, threads=_THREADS) as chunk:
        ends = T.alloc_shared((experts,), "int32")
        cursors = T.alloc_shared((experts,), "int32")
        if chunks > 1:
            totals = _summed(Counts, chunk, cursors)
        else:
            totals = _histogram(Choices, chunk, chunks, experts)
            T.clear(cursors)
        for e in T.Parallel(experts):
            ends[e] = T.ceildiv(totals[e], rows)
        T.cumsum(ends, dim=0)
        for e in T.Parallel(experts):
            first = (ends[e] - T.ceildiv(totals[e], rows)) * rows
            cursors[e] += first
            totals[e] += first
        if chunk == 0:
            for _ in T.Parallel(1):
                routes.Used[0] = ends[experts - 1]
        _each_choice(_place, Choices, chunk, chunks, experts, cursors, totals, routes, rows)


@T.macro
def _each_choice(
    visit: Any, Choices: Any, chunk: Any, chunks: int, experts: int, *more: Any
) -> None:
    """Calls `visit(slot, expert, *more)` for each of the workgroup's slots that names an expert."""
    slots = Choices.shape[0]
    for step in T.serial(T.ceildiv(slots, chunks * _THREADS)):
        chosen = T.alloc_fragment((_THREADS,), Choices.dtype)
        first = (step * chunks + chunk) * _THREADS
        T.copy(Choices[first], chosen)
        for i in T.Parallel(_THREADS):
            if first + i < slots and chosen[i] >= 0 and chosen[i] < experts:
                visit(first + i, T.cast(chosen[i], "int32"), *more)


@T.macro
def _count(slot: Any, expert: Any, counts: Any) -> None:
    T.atomic_add(counts[expert], 1)


@T.macro
def _place(slot: Any, expert: Any, cursors: Any, ends: Any, routes: Routes, rows: int) -> None:
    place = T.atomic_add(cursors[expert], 1, return_prev=True)
    routes.Slots[place] = slot
    if place % rows == 0:
        routes.Tiles[place // rows, 0] = expert
        routes.Tiles[place // rows, 1] = T.min(ends[expert] - place, rows)


@T.macro
def _histogram(Choices: Any, chunk: Any, chunks: int, experts: int) -> Any:
    counts = T.alloc_shared((experts,), "int32")
    T.clear(counts)
    _each_choice(_count, Choices, chunk, chunks, experts, counts)
    return counts


@T.macro
def _summed(Counts: Any, chunk: Any, before: Any) -> Any:
    """Gives each expert's total, and puts that of the earlier workgroups in `before`."""
    chunks, experts = Counts.shape
    totals = T.alloc_shared((experts,), "int32")
    for e in T.Parallel(experts):
        counts = [Counts[c, e] for c in range(int(chunks))]
        totals[e] = sum(counts)
        before[e] = sum([T.Select(c < chunk, count, 0) for c, count in enumerate(counts)])
    return totals
