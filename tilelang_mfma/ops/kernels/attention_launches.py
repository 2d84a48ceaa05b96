"""Deals the tiles of forward attention to workgroups, by one of the three `Schedule`s."""

from functools import partial, reduce
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import merging, sequences, shares
from tilelang_mfma.ops.kernels.attention import (
    Arguments,
    Rows,
    State,
    attend,
    find_rows,
    write_columns,
    write_tile,
)
from tilelang_mfma.ops.kernels.attention_spec import THREADS, ForwardSpec, Pass, QueryTile, Schedule
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.key_sources import Dense
from tilelang_mfma.ops.kernels.sequences import unsimplified


def forward(problem: ForwardSpec, passes: tuple[Pass, ...]) -> Any:
    """Makes the function of one or two passes. A pass's `count` is its parts, or its shares."""
    batch, queries, keys = map(T.dynamic, ("batch", "queries", "keys"))
    key_batch = batch if problem.source is Dense else T.dynamic("key_batch")
    lists = T.dynamic("lists") if problem.is_packed else batch
    heads, size, length = problem.q.heads, problem.value_size, T.cast(queries, "int64")
    lse_strides = length * heads, *((1, heads) if problem.source.has_table else (length, 1))
    out_strides = length * heads * size, size, heads * size, 1

    @T.prim_func
    def attention(
        Q: problem.q.tensor("q", batch, queries),
        K: problem.k.tensor("k", key_batch, keys),
        V: (problem.v or problem.k).tensor("v", key_batch, keys),
        QStarts: T.Tensor((T.dynamic("bounds"),), "int32"),
        Extents: T.Tensor((lists,), "int32"),
        Table: T.Tensor((lists, T.dynamic("width")), "int32"),
        Mask: problem.variant.mask_type(heads),
        Sinks: problem.variant.sinks_type(heads),
        KScale: T.Tensor((1,), "float32"),
        VScale: T.Tensor((1,), "float32"),
        scale: T.float32,
        softcap: T.float32,
        behind: T.int32,
        ahead: T.int32,
        aligns_ends: T.int32,
        first_count: T.int32,
        last_count: T.int32,
        Cuts: T.Tensor((T.dynamic("cuts"), shares.FIELDS), "int32"),
        Parts: T.Tensor((T.dynamic("part_rows"), merging.row_size(size)), "float32"),
        Lse: T.StridedTensor((batch, heads, queries), lse_strides, "float32"),
        Out: T.StridedTensor((batch, heads, queries, size), out_strides, problem.q.dtype),
    ) -> None:
        inputs = Q, K, V, QStarts, problem.source(K, Extents, Table), Mask, Sinks, KScale, VScale
        numbers = scale, softcap, behind, ahead, aligns_ends
        call = Arguments(problem, *inputs, *numbers, Cuts, Parts, Lse, Out)
        _LAUNCHES[passes[0].schedule](call, passes[0], first_count)
        if len(passes) > 1:
            _LAUNCHES[passes[1].schedule](call, passes[1], last_count)

    return attention


def _launch_whole(call: Arguments, each: Pass, _: Any) -> None:
    def visit(rows: Rows, *_: Any) -> None:
        write_tile(call, rows, attend(call, rows, lambda _, low, high: (low, high)))

    _for_each_tile(call, each, 1, visit)


def _launch_split(call: Arguments, each: Pass, parts: Any) -> None:
    workers = (parts - 1) * merging.helpers(each.tile.rows, call.problem.value_size)

    def visit(rows: Rows, across: Any, number: Any, part: Any) -> None:
        def select(_: Any, low: Any, high: Any) -> tuple[Any, Any]:
            size = unsimplified(shares.quotient(T.max(high - low, 0) + parts - 1, parts))
            return low + part * size, T.min(low + part * size + size, high)

        _write_part(call, rows, attend(call, rows, select), across, number * parts + part)

    def merge(rows: Rows, across: Any, number: Any, worker: Any) -> None:
        _merge(call, rows, across, lambda part: number * parts + part, parts, worker, workers)

    _for_each_tile(call, each, parts, visit)
    _for_each_tile(call, each, workers, merge)


@T.macro
def _for_each_tile(call: Arguments, each: Pass, copies: Any, visit: Any) -> None:
    """Launches so many workgroups for each tile, to call `visit(rows, across, number, copy)`."""
    problem, tile, tokens = call.problem, each.tile, call.Q.shape[2]
    if problem.is_packed:
        count = sequences.most_blocks(tokens, call.QStarts, tile.queries)
    else:
        count = T.ceildiv(tokens, tile.queries)
    heads = problem.tiles_across(tile)
    sizes = heads * copies, count, call.Q.shape[0]
    grid = PiecewiseGrid(*sizes, threads=THREADS, is_long=each.is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, batch = grid.indices(piece, numbers)
        T.assume(_is_aligned(call))
        number = count - 1 - by  # Under a causal mask the last tiles take longest, so start first.
        if problem.is_packed:
            sequence, first_query = sequences.find_block(call.QStarts, number, tile.queries)
        else:
            sequence, first_query = batch, number * tile.queries
        rows = find_rows(call, tile, sequence, first_query, bx % heads)
        if not problem.is_packed or (rows.count > 0 and each.takes(rows.queries)):
            visit(rows, bx % heads, batch * count + number, bx // heads)


@T.macro
def _launch_shared(call: Arguments, each: Pass, count: Any) -> None:
    problem, tile, Cuts = call.problem, each.tile, call.Cuts
    heads, work_of = problem.tiles_across(tile), partial(_work_of, call, each)
    batch = call.QStarts.shape[0] - 1 if problem.is_packed else call.Q.shape[0]
    shares.cut(Cuts, count, batch, work_of, problem.part_cost(tile))
    with T.Kernel(count, heads, threads=THREADS) as (share, across):
        T.assume(_is_aligned(call))
        shares.for_each_part(Cuts, share, work_of, partial(_attend_to_part, call, tile, across))
    helpers = merging.helpers(tile.rows, problem.value_size)
    with T.Kernel(count, heads, helpers, threads=THREADS) as (share, across, helper):
        shares.at_cut(Cuts, share, partial(_merge_at_cut, call, tile, across, share, helper))


_LAUNCHES = {
    Schedule.WHOLE: _launch_whole,
    Schedule.SPLIT: _launch_split,
    Schedule.SHARED: _launch_shared,
}


def _work_of(call: Arguments, each: Pass, sequence: Any) -> tuple[Any, Any]:
    """Counts a sequence's tiles in this pass, and the blocks that any of them sees."""
    (_, queries), (_, keys) = call.queries_of(sequence), call.source.extent(sequence)
    begin, end = call.keys_seen(queries, keys, 0, queries - 1)
    blocks = T.max(T.ceildiv(end, each.tile.keys) - begin // each.tile.keys, 0)
    return T.Select(each.takes(queries), T.ceildiv(queries, each.tile.queries), 0), blocks


@T.macro
def _attend_to_part(call: Arguments, tile: QueryTile, across: Any, part: shares.Part) -> None:
    rows = find_rows(call, tile, part.sequence, part.tile * tile.queries, across)
    state = attend(call, rows, part.select)
    if part.is_whole:
        write_tile(call, rows, state)
    else:
        _write_part(call, rows, state, across, part.slot)


def _merge_at_cut(
    call: Arguments, tile: QueryTile, across: Any, share: Any, helper: Any, cut: shares.Cut
) -> None:
    """Does this cut's part of the merging, which all the cuts in a tile divide."""
    rows = find_rows(call, tile, cut.sequence, cut.tile * tile.queries, across)
    helpers = merging.helpers(tile.rows, call.problem.value_size)
    worker, workers = (share - cut.first_share - 1) * helpers + helper, (cut.parts - 1) * helpers
    _merge(call, rows, across, cut.slot_of, cut.parts, worker, workers)


def _is_aligned(call: Arguments) -> Any:
    pairs = (call.problem.q, call.Q), (call.problem.k, call.K), (call.problem.v, call.V)
    return reduce(T.And, (test for x, X in pairs if x for test in x.alignments(X)))


def _first_row(call: Arguments, tile: QueryTile, across: Any, slot: Any) -> Any:
    """Finds a partial result in `Parts`."""
    return (slot * call.problem.tiles_across(tile) + across) * tile.rows


def _write_part(call: Arguments, rows: Rows, state: State, across: Any, slot: Any) -> None:
    row = T.max(unsimplified(_first_row(call, rows.tile, across, slot)), 0)
    merging.write_part(call.Parts, row, rows.count, state.out, state.row_max, state.row_sum)


def _merge(
    call: Arguments, rows: Rows, across: Any, slot_of: Any, parts: Any, worker: Any, workers: Any
) -> None:
    def first_row_of(part: Any) -> Any:
        return _first_row(call, rows.tile, across, slot_of(part))

    write = partial(write_columns, call, rows)
    merging.merge(call.Parts, first_row_of, parts, rows.count, worker, workers, write)
