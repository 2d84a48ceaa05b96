"""Picks the tiles and schedules of forward attention from shapes alone: lengths stay on the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilelang_mfma.arch import Arch
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.checks import MOST_INT32
from tilelang_mfma.ops.kernels import grids, shares
from tilelang_mfma.ops.kernels.attention_spec import (
    TALL,
    THREADS,
    ForwardSpec,
    Pass,
    QueryTile,
    Schedule,
)
from tilelang_mfma.ops.kernels.key_sources import Packed, Paged
from tilelang_mfma.plan.budget import Budget
from tilelang_mfma.runtime.tuning.tiles import BLOCK

_DRAFT = 4
"""The queries of a sequence that the short tile of a packed batch is sized for."""
_UNSHARED_BLOCKS = 16
"""Sharing costs about 6 µs, which unequal lengths cannot repay if no loop is longer than this."""
_LIKE_TILES = 128
"""Up to so many queries, a sequence's tiles see about as many keys, as sharing takes them to."""


class Sizes(NamedTuple):
    sequences: int
    queries: int
    """Of each sequence or, if packed, of all."""
    keys: int
    """The most that a sequence's queries can see."""
    has_context: bool
    """Whether a sequence may have many keys for few queries."""


class Launch(NamedTuple):
    each: Pass
    ways: int = 1
    """The parts of a tile, or the shares."""
    slots: int = 0
    """For partial results, of each tile across the heads."""


def launches_for(arch: Arch, problem: ForwardSpec, sizes: Sizes) -> list[Launch]:
    """Lists the passes. A packed batch may mix prefill and decoding, which each get their tile."""
    sequences, tokens = sizes.sequences, sizes.queries
    if not problem.is_packed:
        tile = _tile(arch, problem, tokens)
        tiles = sequences * ceil_div(tokens, tile.queries)
        return [_launch(arch, problem, sizes, tile, tiles, tokens)]
    short, tall = _tile(arch, problem, _DRAFT), _tile(arch, problem, MOST_INT32)
    few = 2 * max(short.queries, _DRAFT)
    if not sizes.has_context:
        return [_whole(problem, sizes, tall)]
    decoding = _launch(arch, problem, sizes, short, max(sequences, tokens // few), few)
    if tokens <= few:
        return [decoding]
    # Were all sequences but one decoding, the prefill would have this many tiles.
    tiles = ceil_div(max(tokens - sequences, few) + 1, tall.queries)
    prefill = _launch(arch, problem, sizes, tall, tiles, MOST_INT32)
    return [
        prefill._replace(each=prefill.each._replace(fewest=few + 1)),
        decoding._replace(each=decoding.each._replace(most=few)),
    ]


def _widest(problem: ForwardSpec) -> int:
    return max(problem.q.size, problem.value_size)


def _tile(arch: Arch, problem: ForwardSpec, queries: int) -> QueryTile:
    """Picks the fewest rows that hold these queries, as far as the registers allow."""
    size = _widest(problem)
    tallest, keys = (128, 64) if size <= 128 else (64, 32) if size <= 256 else (32, 32)
    rows = min(max(1 << (queries * problem.group - 1).bit_length(), BLOCK), tallest)
    heads = ceil_div(problem.group, ceil_div(problem.group, rows))
    # Each wave of a short tile has keys of its own. They skip LDS if two workgroups need its room.
    tile_bytes = 2 * keys * (problem.k.size + problem.value_size + rows)
    is_tight = tile_bytes > Budget(arch, THREADS, occupancy=2).lds_bytes
    return QueryTile(
        rows, heads, keys, rows < TALL and size <= 128 and is_tight and bool(problem.v)
    )


def _occupancy(problem: ForwardSpec, tile: QueryTile) -> int:
    """Counts the workgroups that should share a compute unit, and whose registers fit it.

    An fp8 block has half of the bytes to keep in flight, so its loop needs more company.
    """
    if _widest(problem) > 256:
        return 1
    is_light = problem.k.dtype != problem.q.dtype and tile.rows == BLOCK and _widest(problem) <= 128
    return 3 if is_light else 2


def _launch(
    arch: Arch, problem: ForwardSpec, sizes: Sizes, tile: QueryTile, tiles: int, queries: int
) -> Launch:
    """Picks the schedule for about so many tiles, of sequences with up to so many queries."""
    slots = max(arch.compute_units * _occupancy(problem, tile) // problem.tiles_across(tile), 1)
    blocks, cost = ceil_div(sizes.keys, tile.keys), problem.part_cost(tile)
    least = max(int(math.sqrt(tiles * blocks * cost)), shares.LEAST_PART)
    parts = max(min(slots // tiles, blocks // least), 1)
    if ceil_div(blocks, parts) + shares.MERGE_BLOCKS + cost * tiles * parts >= blocks:
        parts = 1

    is_ragged = problem.source in (Packed, Paged) and sizes.sequences > 1
    could_lag = is_ragged and queries <= _LIKE_TILES and ceil_div(blocks, parts) > _UNSHARED_BLOCKS
    most_tiles = sizes.queries if problem.is_packed else tiles
    can_share = most_tiles * (blocks + shares.OVERHEAD) <= MOST_INT32 // 4
    # Packed sequences have spare tiles, whose parts would each need a workgroup and a slot.
    if can_share and (could_lag or (problem.is_packed and parts > 1)):
        count = min(slots, most_tiles * ceil_div(blocks, shares.LEAST_PART))
        return Launch(Pass(tile, Schedule.SHARED), count, 2 * count)
    if parts > 1 and not problem.is_packed:
        is_long = grids.is_long(tiles)
        return Launch(Pass(tile, Schedule.SPLIT, is_long), parts, parts * tiles)
    return _whole(problem, sizes, tile)


def _whole(problem: ForwardSpec, sizes: Sizes, tile: QueryTile) -> Launch:
    spare = sizes.sequences if problem.is_packed else 1
    is_long = grids.is_long(sizes.sequences, sizes.queries // tile.queries + spare)
    return Launch(Pass(tile, Schedule.WHOLE, is_long))
