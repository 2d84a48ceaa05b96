"""Shares out attention's work by its length, on the device and without atomics, as in Stream-K.

Lay the tiles of queries end to end, each as long as its blocks of keys plus an overhead. A small
launch cuts that line into equal shares. A workgroup of the next takes one, so it may finish a tile,
do several whole, and start another:

    tiles    |-----------------|---|--|---|--------|
    shares   |-------|-------|-------|-------|-----|

Each part of a tile that is cut leaves a partial result, for `merging.py` to join.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.sequences import unsimplified

OVERHEAD = 2
"""What starting and finishing a tile costs, in blocks."""
MERGE_BLOCKS = 3
"""The iterations that take as long as a launch to merge parts: about 4 µs against 1.3."""
LEAST_PART = 2
"""In blocks, so that its loop has something to prefetch."""
_THREADS = 256

FIELDS = 8
_SEQUENCE, _TILE, _BLOCK, _FIRST_SHARE, _PARTS = range(5)
"""The columns of `Cuts`. Row w says where share w starts, and which shares hold that tile."""


@dataclass(frozen=True)
class Part:
    """The blocks of one tile that lie in a share, counted from the first that its sequence sees."""

    sequence: Any
    tile: Any
    begin: Any
    end: Any
    is_whole: Any
    slot: Any
    """For its partial result. A share has two: for a tile that it starts, and for another."""

    def select(self, origin: Any, low: Any, high: Any) -> tuple[Any, Any]:
        return T.max(low, origin + self.begin), T.min(high, origin + self.end)


@dataclass(frozen=True)
class Cut:
    """A tile that lies in `parts` shares."""

    sequence: Any
    tile: Any
    first_share: Any
    parts: Any

    def slot_of(self, part: Any) -> Any:
        return 2 * (self.first_share + part) + T.min(part, 1)


@dataclass(frozen=True)
class _Line:
    """The running sums of tiles and of blocks, by runs of sequences, and the length of each."""

    sums: Any
    per_tile: Any
    per_block: Any

    def length(self, tiles: Any, blocks: Any) -> Any:
        return tiles * self.per_tile + blocks * self.per_block

    def end_of(self, run: Any) -> Any:
        return self.length(self.sums[0, run], self.sums[1, run])


@T.macro
def _add_up(sequences: Any, run: Any, work_of: Any) -> Any:
    """Gives the running sums for `_Line`, and the most blocks in a tile."""
    sums = T.alloc_shared((2, _THREADS), "int32")
    longest = T.alloc_shared((1,), "int32")
    run_tiles = T.alloc_fragment((_THREADS,), "int32")
    run_blocks = T.alloc_fragment((_THREADS,), "int32")
    run_longest = T.alloc_fragment((_THREADS,), "int32")
    reduced = T.alloc_fragment((1,), "int32")
    T.clear(run_tiles)
    T.clear(run_blocks)
    T.clear(run_longest)
    for step in T.serial(run, annotations={"schedule": "compiler"}):
        for t in T.Parallel(_THREADS):
            if t * run + step < sequences:
                tiles, blocks = work_of(t * run + step)
                run_tiles[t] += tiles
                run_blocks[t] += tiles * blocks
                run_longest[t] = T.max(run_longest[t], T.min(tiles, 1) * blocks)
    for t in T.Parallel(_THREADS):
        sums[0, t] = run_tiles[t]
        sums[1, t] = run_blocks[t]
    T.reduce_max(run_longest, reduced, dim=0)
    T.copy(reduced, longest)
    T.cumsum(sums, dim=1)
    return sums, longest[0]


def quotient(a: Any, b: Any) -> Any:
    """Divides numbers that are not negative, in fewer instructions than `//` takes."""
    return T.cast(T.cast(a, "uint32") // T.cast(b, "uint32"), "int32")


@T.macro
def _measure(sums: Any, longest: Any, shares: Any, part_cost: float) -> Any:
    """Gives the line, and the size of a share.

    Tiles of about one length do better if padded to the longest, so that shares align with them.
    Either a share then has several whole tiles, or a tile has several equal parts.
    """
    tiles, blocks = T.max(sums[0, _THREADS - 1], 1), sums[1, _THREADS - 1]
    # This size minimises size + part_cost * blocks / size, as `attention_passes.py` does too.
    least = T.max(T.cast(T.sqrt(T.cast(blocks, "float32") * part_cost), "int32"), LEAST_PART)
    size = unsimplified(T.max(quotient(blocks + tiles * OVERHEAD + shares - 1, shares), least))
    tiles_each = unsimplified(quotient(tiles + shares - 1, shares))
    parts = unsimplified(T.max(quotient(shares, tiles), 1))
    part = unsimplified(T.max(quotient(longest + parts - 1, parts), least))

    fewer_parts = T.min(tiles, shares) + shares - T.Select(part < longest, tiles * parts, 0)
    saved = T.cast(T.cast(fewer_parts, "float32") * part_cost, "int32")
    idle_merge = T.Select(part < longest, 0, MERGE_BLOCKS - 1)  # An idle launch still takes one.
    is_aligned = (part + OVERHEAD) * tiles_each <= size + OVERHEAD + saved + idle_merge
    per_tile = unsimplified(T.Select(is_aligned, part * parts, OVERHEAD))
    line = _Line(sums, per_tile, unsimplified(T.Select(is_aligned, 0, 1)))
    return line, unsimplified(T.Select(is_aligned, part * tiles_each, size))


@T.macro
def _find(line: _Line, place: Any, sequences: Any, run: Any, work_of: Any) -> Any:
    """Gives the sequence at a place on the line, where it starts, and the blocks of its tiles."""
    low, high = T.alloc_var("int32", init=0), T.alloc_var("int32")
    high = T.min(sequences, _THREADS) - 1
    while low < high:
        middle = (low + high) // 2 % _THREADS
        if line.end_of(middle) <= place:
            low = middle + 1
        else:
            high = middle
    sequence, start, end = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    blocks = T.alloc_var("int32", init=0)
    sequence = low * run - 1
    start = T.Select(low > 0, line.end_of((low - 1) % _THREADS), 0)
    end = start
    while end <= place and sequence < T.min(low * run + run, sequences) - 1:
        sequence += 1
        tiles, blocks = work_of(T.max(sequence, 0))
        start = end
        end += line.length(tiles, tiles * blocks)
    return sequence + 0, start + 0, blocks + 0


@T.macro
def cut(Cuts: Any, shares: Any, sequences: Any, work_of: Any, part_cost: float) -> None:
    """Fills `shares + 1` rows of `Cuts`, in a launch with a thread for each.

    Args:
        work_of: Gives a sequence's number of tiles, and the blocks of each.
        part_cost: By how many blocks' time one more partial result delays the whole launch.
    """
    with T.Kernel(shares // _THREADS + 1, threads=_THREADS) as bx:
        run = T.ceildiv(sequences, _THREADS)
        sums, longest = _add_up(sequences, run, work_of)
        line, size = _measure(sums, longest, shares, part_cost)
        share, total = bx * _THREADS + T.get_thread_binding(), line.end_of(_THREADS - 1)
        place = unsimplified(T.max(T.min(share * size, total - 1), 0))
        sequence, start, blocks = _find(line, place, sequences, run, work_of)
        tile = unsimplified(quotient(place - start, line.length(1, blocks)))
        begin = unsimplified(start + tile * line.length(1, blocks))
        first_share = unsimplified(quotient(begin, size))
        # A cut in the overhead, which follows the blocks, moves on to the next tile.
        is_past = place - begin >= T.max(blocks, 1) or share * size >= total
        if share <= shares:
            Cuts[share, _SEQUENCE] = sequence
            Cuts[share, _TILE] = tile + T.Select(is_past, 1, 0)
            Cuts[share, _BLOCK] = T.Select(is_past, 0, place - begin)
            Cuts[share, _FIRST_SHARE] = first_share
            Cuts[share, _PARTS] = quotient(begin + blocks - 1, size) - first_share + 1


@T.macro
def for_each_part(Cuts: Any, share: Any, work_of: Any, visit: Any) -> None:
    """Calls `visit` with each `Part` of a share."""
    T.assume(share + 1 < Cuts.shape[0])
    first, last = unsimplified(Cuts[share, _SEQUENCE]), unsimplified(Cuts[share + 1, _SEQUENCE])
    first_tile, last_tile = unsimplified(Cuts[share, _TILE]), unsimplified(Cuts[share + 1, _TILE])
    first_block = unsimplified(Cuts[share, _BLOCK])
    last_block = unsimplified(Cuts[share + 1, _BLOCK])
    for passed in T.serial(last - first + 1):
        sequence = T.max(first + passed, 0)
        tiles, blocks = work_of(sequence)
        low = unsimplified(T.Select(passed == 0, first_tile, 0))
        high = unsimplified(T.Select(sequence == last, last_tile + T.min(last_block, 1), tiles))
        for step in T.serial(high - low):
            tile = T.max(low + step, 0)
            begin = unsimplified(T.Select(passed + step == 0, first_block, 0))
            stops = sequence == last and tile == last_tile
            end = unsimplified(T.Select(stops, last_block, blocks))
            is_whole = begin == 0 and not stops
            visit(Part(sequence, tile, begin, end, is_whole, 2 * share + T.min(begin, 1)))


@T.macro
def at_cut(Cuts: Any, share: Any, visit: Any) -> None:
    """Calls `visit` with the `Cut`, if the share starts inside a tile."""
    T.assume(share < Cuts.shape[0])
    sequence, tile = T.max(Cuts[share, _SEQUENCE], 0), T.max(Cuts[share, _TILE], 0)
    first_share, parts = unsimplified(Cuts[share, _FIRST_SHARE]), unsimplified(Cuts[share, _PARTS])
    if Cuts[share, _BLOCK] > 0:
        visit(Cut(sequence, tile, first_share, parts))
