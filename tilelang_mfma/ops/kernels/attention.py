"""Computes one tile of flash attention, for prefill and decoding and for every source of keys.

Tensors are (batch, heads, tokens, size), and packed sequences are a batch of one. The causal mask
and the sliding window are one rule: query i sees key j if j - i, less the shift that aligns their
ends, is `-behind` to `ahead`. `attention_launches.py` deals the tiles to workgroups.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import softmax
from tilelang_mfma.ops.kernels.attention_spec import THREADS, ForwardSpec, QueryTile
from tilelang_mfma.ops.kernels.key_sources import Dense, Keys
from tilelang_mfma.ops.kernels.sequences import packed_extent, unsimplified
from tilelang_mfma.ops.kernels.variants import first_masked_key


@dataclass(frozen=True)
class Arguments:
    """A kernel's arguments."""

    problem: ForwardSpec
    Q: Any
    K: Any
    V: Any
    QStarts: Any
    source: Any
    Mask: Any
    Sinks: Any
    KScale: Any
    VScale: Any
    scale: Any
    softcap: Any
    behind: Any
    ahead: Any
    aligns_ends: Any
    Cuts: Any
    Parts: Any
    Lse: Any
    Out: Any

    def queries_of(self, sequence: Any) -> tuple[Any, Any]:
        """Gives a sequence's first token in Q, and its number of queries."""
        if self.problem.is_packed:
            return packed_extent(self.QStarts, sequence, self.Q.shape[2])
        return 0, self.Q.shape[2]

    def keys_seen(self, queries: Any, keys: Any, first: Any, last: Any) -> tuple[Any, Any]:
        """Gives where the keys that query `first` sees begin, and where those of `last` end."""
        shift = (keys - queries) * self.aligns_ends
        begin = T.max(first + shift, self.behind) - self.behind
        return begin, T.min(last + shift + 1, keys - self.ahead) + self.ahead

    def fuses_scale(self, tile: QueryTile) -> bool:
        """Whether the softmax applies the scale. That costs more by row, and less by score."""
        is_possible = self.problem.has_positive_scale and not self.problem.variant.changes_logits
        return is_possible and tile.is_tall


@dataclass(frozen=True)
class Rows:
    """Where a tile lies among the queries and heads."""

    tile: QueryTile
    sequence: Any
    batch: Any
    start: Any
    queries: Any
    """Of the whole sequence."""
    first_query: Any
    count: Any
    """The rows up to the sequence's last query."""
    kv_head: Any
    first_member: Any
    """Among the `group` query heads of `kv_head`."""
    group: int

    def query(self, i: Any) -> Any:
        return self.first_query + i // self.tile.heads

    def head(self, i: Any) -> Any:
        return self.kv_head * self.group + self.first_member + i % self.tile.heads

    def place(self, i: Any, *rest: Any) -> tuple[Any, ...]:
        return self.batch, self.head(i), self.start + self.query(i), *rest

    def exists(self, i: Any) -> Any:
        if self.group % self.tile.heads == 0:
            return i < self.count
        return T.And(i < self.count, self.first_member + i % self.tile.heads < self.group)


@dataclass(frozen=True)
class State:
    """A tile's queries and its online softmax."""

    q: Any
    out: Any
    row_max: Any
    row_sum: Any
    scale: Any


@T.macro
def find_rows(
    call: Arguments, tile: QueryTile, sequence: Any, first_query: Any, across: Any
) -> Any:
    """Describes the tile that starts at this query, and is number `across` among the heads."""
    problem = call.problem
    per_group = problem.tiles_across(tile) // problem.k.heads
    start, queries = call.queries_of(sequence)
    if problem.is_packed:
        extent = 0, T.max(unsimplified(start), 0), unsimplified(queries)
    else:
        extent = sequence, 0, queries
    count = unsimplified(T.min(extent[2] - first_query, tile.queries) * tile.heads)
    heads = across // per_group, across % per_group * tile.heads, problem.group
    return Rows(tile, sequence, *extent, first_query, count, *heads)


@T.macro
def attend(call: Arguments, rows: Rows, select: Any) -> Any:
    """Runs a tile's online softmax, and gives its `State` with `row_max` as a logit.

    `select(origin, low, high)` may narrow the range of blocks that the tile sees. `origin` is the
    first that its sequence sees.
    """
    problem, tile, size = call.problem, rows.tile, rows.tile.keys
    keys = call.source.keys(rows.sequence, rows.kv_head)
    last_query = unsimplified(T.min(rows.first_query + tile.queries, rows.queries) - 1)
    begin, end = call.keys_seen(rows.queries, keys.length, rows.first_query, last_query)
    origin = call.keys_seen(rows.queries, keys.length, 0, 0)[0] // size
    low, high = select(origin, unsimplified(begin // size), unsimplified(T.ceildiv(end, size)))
    first, last = unsimplified(low), unsimplified(high)

    q = T.alloc_fragment((tile.rows, problem.q.size), problem.q.dtype)
    out = T.alloc_fragment((tile.rows, problem.value_size), "float32")
    row_max = T.alloc_fragment((tile.rows,), "float32")
    row_sum = T.alloc_fragment((tile.rows,), "float32")
    scale = call.scale * call.KScale[0] if problem.k.is_scaled else call.scale
    state = State(q, out, row_max, row_sum, scale)
    for i, d in T.Parallel(*q.shape):
        q[i, d] = call.Q[rows.place(i, d)]
    softmax.initialize(out, row_max, row_sum, scale if call.fuses_scale(tile) else None)

    if tile.is_tall:  # Masks would slow it, so the blocks that every row sees have a loop apart.
        common = call.keys_seen(rows.queries, keys.length, last_query, rows.first_query)
        inner = unsimplified(T.max(T.ceildiv(common[0], size), first))
        clear = unsimplified(T.max(T.min(common[1] // size, last) - inner, 0))
        whole = _unless_missing(call, keys, inner, clear, size) if call.source.has_table else clear
        for step in T.Pipelined(whole, num_stages=2):
            _accumulate(call, rows, keys, state, (T.max(inner, 0) + step) * size, False)
        for step in T.serial(last - first - whole):
            number = unsimplified(first + step + T.if_then_else(first + step < inner, 0, whole))
            _accumulate(call, rows, keys, state, T.max(number, 0) * size, True)
    else:
        # Overlapping iterations would hold a second block of keys, and make the code longer.
        order = {"schedule": "compiler"} if tile.keys_in_registers else {}
        for step in T.Pipelined(last - first, num_stages=2, annotations=order):
            _accumulate(call, rows, keys, state, (T.max(first, 0) + step) * size, True)
    if call.fuses_scale(tile):
        for i in T.Parallel(tile.rows):
            row_max[i] *= scale
    return state


@T.macro
def _unless_missing(call: Arguments, keys: Keys, first: Any, blocks: Any, size: int) -> Any:
    """Gives `blocks`, or 0 if the cache lacks a page of any of them."""
    source, step = call.source, call.source.keys_per_entry
    begin = unsimplified(first * size // step)
    end = unsimplified(T.ceildiv((first + blocks) * size, step))
    missing = T.alloc_fragment((THREADS,), "int32")
    reduced = T.alloc_fragment((1,), "int32")
    found = T.alloc_shared((1,), "int32")
    T.clear(missing)
    for turn in T.serial(T.ceildiv(end - begin, THREADS)):
        for t in T.Parallel(THREADS):
            entry = T.max(T.min(begin + turn * THREADS + t, end - 1), 0)
            exists = source.has_page(source.page(keys, entry * step, False))
            missing[t] = T.if_then_else(exists, missing[t], 1)
    T.reduce_max(missing, reduced, dim=0)
    T.copy(reduced, found)
    return unsimplified(T.Select(found[0] > 0, 0, blocks))


@T.macro
def _accumulate(
    call: Arguments, rows: Rows, keys: Keys, state: State, first: Any, masks: bool
) -> None:
    """Takes one block of keys into the softmax. Unless it `masks`, every row sees all of them."""
    problem, source, tile, dtype = call.problem, call.source, rows.tile, call.problem.q.dtype
    allocate_k = T.alloc_fragment if tile.keys_in_registers else T.alloc_shared
    allocate_p = T.alloc_fragment if tile.is_tall else T.alloc_shared
    k = allocate_k((tile.keys, problem.k.size), dtype)
    v = k if problem.v is None else T.alloc_shared((tile.keys, problem.v.size), dtype)
    s = T.alloc_fragment((tile.rows, tile.keys), "float32")
    p = allocate_p(s.shape, dtype)

    # The values stop at the sequence's end, as a weight of 0 would not hide a NaN beyond it.
    for j, d in T.Parallel(*k.shape):
        k[j, d] = source.element(call.K, keys, first + j, d, masks and source.has_table)
    if problem.v is not None:
        for j, d in T.Parallel(*v.shape):
            v[j, d] = source.element(call.V, keys, first + j, d, masks)
    if masks and source.has_table:
        pages = T.alloc_fragment((tile.keys,), "int32")
        for j in T.Parallel(tile.keys):
            pages[j] = source.page(keys, first + j, True)

    T.gemm(state.q, k, s, transpose_B=True, clear_accum=True, policy=tile.scoring)
    if not call.fuses_scale(tile):
        for i, j in T.Parallel(*s.shape):
            s[i, j] = _logit(call, rows, keys, s[i, j] * state.scale, i, first + j)
    if masks:
        begins = T.alloc_fragment((tile.rows,), "int32")
        counts = T.alloc_fragment((tile.rows,), "uint32")
        for i in T.Parallel(tile.rows):
            begin, end = call.keys_seen(rows.queries, keys.length, rows.query(i), rows.query(i))
            begins[i], counts[i] = begin - first, T.cast(T.max(end - begin, 0), "uint32")
        for i, j in T.Parallel(*s.shape):
            in_range = T.cast(j - begins[i], "uint32") < counts[i]  # Not if negative.
            seen = T.And(in_range, source.has_page(pages[j])) if source.has_table else in_range
            s[i, j] = T.if_then_else(seen, s[i, j], -T.infinity("float32"))
    scale = state.scale if call.fuses_scale(tile) else None
    softmax.update(s, state.out, state.row_max, state.row_sum, scale)
    T.copy(s, p)
    T.gemm(p, v[:, : problem.value_size], state.out, policy=tile.summing)


def _logit(call: Arguments, rows: Rows, keys: Keys, scaled: Any, i: Any, key: Any) -> Any:
    """Applies the variant's hooks to a scaled score."""
    variant = call.problem.variant
    capped = variant.capped(scaled, call.softcap)
    if variant.mask_dtype is None or call.problem.source is Dense:
        return variant.masked(capped, call.Mask[rows.place(i, key)])
    column = key - first_masked_key(call.Mask, keys.length)
    return T.Select(column < 0, capped, variant.masked(capped, call.Mask[rows.place(i, column)]))


def _finished(call: Arguments, head: Any, top: Any, total: Any) -> tuple[Any, Any]:
    """Gives what to multiply a row's weighted sum of values by, and its log-sum-exp."""
    problem = call.problem
    sink = None if problem.variant.sinks_dtype is None else T.cast(call.Sinks[head], "float32")
    factor, lse = softmax.finish(top, total, sink)
    return factor * call.VScale[0] if (problem.v or problem.k).is_scaled else factor, lse


@T.macro
def write_tile(call: Arguments, rows: Rows, state: State) -> None:
    Out, Lse, out = call.Out, call.Lse, state.out
    factors = T.alloc_fragment((rows.tile.rows,), "float32")
    for i in T.Parallel(rows.tile.rows):
        factor, lse = _finished(call, rows.head(i), state.row_max[i], state.row_sum[i])
        factors[i] = factor
        if rows.exists(i):
            Lse[rows.place(i)] = lse
    for i, d in T.Parallel(*out.shape):
        out[i, d] *= factors[i]
    for i, d in T.Parallel(*out.shape):
        if rows.exists(i):
            Out[rows.place(i, d)] = out[i, d]


@T.macro
def write_columns(
    call: Arguments, rows: Rows, i: Any, column: Any, sums: Any, top: Any, total: Any
) -> None:
    """Does for one thread's few columns of a row what `write_tile` does for a tile."""
    Out, Lse = call.Out, call.Lse
    if rows.exists(i):
        factor, lse = _finished(call, rows.head(i), top, total)
        for d in T.vectorized(sums.shape[0]):
            Out[rows.place(i, column + d)] = sums[d] * factor
        if column == 0:
            Lse[rows.place(i)] = lse
