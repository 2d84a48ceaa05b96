"""Computes the gradients of flash attention, by recomputing its weights a block at a time.

    p = exp(logit - lse)    dp = dOut · v    delta = out · dOut - dLse    ds = p * (dp - delta)
    dV = pᵀ dOut            dK = dsᵀ Q       dQ = ds K

One pass walks by blocks of keys, and sums dK and dV. It holds the scores transposed, so that they
feed those GEMMs from registers. dQ then comes from a fifth GEMM there, through atomics, or from a
pass by blocks of queries, which repeats two GEMMs. `_visit` is the loop's body in all three.

The query heads of a group may be dealt out in `parts`, to fill the chip. Each part stores its dK
and dV in float32, and a last launch adds them up in order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.ops.kernels.blocks import (
    BY_ROWS,
    BackwardSpec,
    Visible,
    aligned,
    count_blocks,
    fetch,
    find_visible,
    load_own,
    seen_blocks,
    store,
    store_line,
)
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.sequences import unsimplified
from tilelang_mfma.ops.kernels.softmax import LOG2_E
from tilelang_mfma.ops.kernels.strides import contiguous
from tilelang_mfma.ops.kernels.variants import Variant, first_masked_key


class BackwardTile(NamedTuple):
    """How a pass is cut into workgroups, and where they keep their operands."""

    own: int
    """The rows that a workgroup owns."""
    other: int
    """The other side's rows in an iteration."""
    threads: int
    is_alone: bool = False
    """It takes all of a compute unit's registers, so the planner is not to add threads."""
    fetches_twice: bool = False
    """A block that GEMMs read along both axes has a copy in LDS for each."""


class Passes(NamedTuple):
    """`by_keys.other` must divide the rows of whichever workgroups store the queries' lines."""

    by_keys: BackwardTile
    by_queries: BackwardTile | None
    """None if dQ is summed by atomics."""
    parts: int = 1
    """The workgroups among which a block of keys deals out its query heads."""


_OFFSET, _MINUS_DELTA, _LSE = range(3)
"""The lines: numbers that each query has. The offset is added to its exponents, in base 2."""
_WITHOUT_GEMMS = BackwardTile(32, 0, 256)


@dataclass(frozen=True)
class _Arguments:
    """What the function is compiled for, and its arguments."""

    spec: BackwardSpec
    variant: Variant
    passes: Passes
    rounds_by_adding: bool
    Q: Any
    K: Any
    V: Any
    Mask: Any
    Sinks: Any
    Out: Any
    Lse: Any
    dOut: Any
    dLse: Any
    Lines: Any
    """(batch, heads, block, line, query). No load of a block's lines straddles a row's end."""
    dQ: Any
    dK: Any
    dV: Any
    dMask: Any
    """None if it is not wanted."""
    dSinks: Any
    QSums: Any
    """dQ in float32, in whole blocks like `Lines`, so that no atomic needs a guard."""
    KSums: Any
    VSums: Any
    scale: Any
    softcap: Any
    sides: Any
    reach: Any

    @property
    def group(self) -> int:
        return self.spec.heads // self.spec.kv_heads

    @property
    def parts(self) -> int:
        return self.passes.parts

    @property
    def renormalizes(self) -> bool:
        return adds_mask(self.variant)

    def padded_block(self, start: Any, visible: Visible, number: Any) -> Any:
        """Numbers a sequence's block of queries in `Lines` and `QSums`."""
        block = self.passes.by_keys.other
        return T.min(start // block + visible.sequence + number, self.Lines.shape[2] - 1)


def adds_mask(variant: Variant) -> bool:
    """Whether a mask is added, in which case dQ needs a pass of its own.

    Such a mask may put a whole row so far from zero that its lse has lost the log of the sum, as
    `finfo.min` does to padding. So that pass sums each row's weights again, and divides by that.
    """
    return variant.mask_dtype not in (None, "bool")


def count_lines(variant: Variant) -> int:
    return 3 if adds_mask(variant) else 2


def backward(
    spec: BackwardSpec,
    variant: Variant,
    passes: Passes,
    mask_needs_grad: bool,
    rounds_by_adding: bool,
) -> Any:
    batch, queries, keys, bounds = spec.sizes()
    q_type, k_type, v_type = spec.input_types(batch, queries, keys)
    heads, kv_heads, size, value_size = spec.heads, spec.kv_heads, spec.head_dim, spec.value_size
    line_type, stacked = (
        partial(contiguous, (batch, heads, queries), "float32"),
        T.dynamic("stacked"),
    )
    padded, block = T.dynamic("padded"), passes.by_keys.other

    @T.prim_func
    def attention_backward(
        Q: q_type,
        K: k_type,
        V: v_type,
        QStarts: T.Tensor((bounds,), "int32"),
        KStarts: T.Tensor((bounds,), "int32"),
        Mask: variant.mask_type(heads),
        Sinks: variant.sinks_type(heads),
        softcap: T.float32,
        scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        aligns_ends: T.int32,
        Out: spec.output_type(batch, heads, queries, value_size),
        Lse: line_type(),
        dOut: spec.output_type(batch, heads, queries, value_size),
        dLse: line_type(),
        Lines: contiguous((batch, heads, padded, count_lines(variant), block), "float32"),
        QSums: contiguous((batch, heads, padded, block, size), "float32"),
        KSums: contiguous((stacked, kv_heads, keys, size), "float32"),
        VSums: contiguous((stacked, kv_heads, keys, value_size), "float32"),
        dQ: spec.output_type(batch, heads, queries, size),
        dK: spec.output_type(batch, kv_heads, keys, size),
        dV: spec.output_type(batch, kv_heads, keys, value_size),
        dMask: contiguous((batch, heads, queries, T.dynamic("columns")), "float32"),
        dSinks: line_type(),
    ) -> None:
        call = _Arguments(
            *(spec, variant, passes, rounds_by_adding),
            *(Q, K, V, Mask, Sinks, Out, Lse, dOut, dLse, Lines),
            *(dQ, dK, dV, dMask if mask_needs_grad else None, dSinks, QSums, KSums, VSums),
            *(scale, softcap),
            sides=((QStarts, queries), (KStarts, keys)),
            reach=(behind, ahead, aligns_ends),
        )
        if passes.by_queries is None:
            _launch(_start_dq, call, _WITHOUT_GEMMS, heads, by_keys=False)
        else:
            _launch(
                partial(_by_queries, passes.by_queries),
                call,
                passes.by_queries,
                heads,
                by_keys=False,
            )
        _launch(_by_keys, call, passes.by_keys, kv_heads * passes.parts, by_keys=True)
        if passes.by_queries is None:
            _launch(_finish_dq, call, _WITHOUT_GEMMS, heads, by_keys=False)
        if passes.parts > 1:
            _launch(_add_up_parts, call, _WITHOUT_GEMMS, kv_heads, by_keys=True)

    return attention_backward


@T.macro
def _launch(
    body: Callable[..., None], call: _Arguments, tile: BackwardTile, width: Any, by_keys: bool
) -> None:
    """Runs `body(call, b, x, visible)` for each block of one side, and each x below `width`."""
    spec, sides = call.spec, call.sides[::-1] if by_keys else call.sides
    count = count_blocks(sides[0][0], sides[0][1], tile.own, spec.is_packed)
    grid = PiecewiseGrid(width, call.Q.shape[0], count, threads=tile.threads, is_long=spec.is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        x, b, turn = grid.indices(piece, numbers)
        if tile.is_alone:
            T.annotate_occupancy(1)
        T.assume(aligned(call.Q, call.K, call.V))
        # Under a causal mask the first keys and the last queries take longest, so they start first.
        number = turn if by_keys else T.max(unsimplified(count - 1 - turn), 0)
        visible = find_visible(spec, number, tile.own, *sides, call.reach, by_keys)
        if visible.row < visible.length:
            body(call, b, x, visible)


@T.macro
def _by_queries(tile: BackwardTile, call: _Arguments, b: Any, x: Any, visible: Visible) -> None:
    """Finds dQ, and leaves each query's lines for the pass by keys."""
    kv_heads = call.spec.kv_heads
    h = x % kv_heads * call.group + x // kv_heads  # A group then tends to share an XCD's cache.
    dq = T.alloc_fragment((tile.own, call.spec.head_dim), "float32")
    own = load_own(call.Q, b, h, visible, tile.own), load_own(call.dOut, b, h, visible, tile.own)
    lines = _find_lines(call, b, h, visible, own[1])
    total = _sinks_weight(call, h, lines[_LSE]) if call.renormalizes else None
    T.clear(dq)
    start, count = seen_blocks(visible, tile.own, tile.other)
    for step in T.Pipelined(count, num_stages=2):
        _visit(call, tile, b, h, visible, own, _Sums(dq, total=total), lines, start + step)
    if call.renormalizes:
        for i in T.Parallel(tile.own):
            total[i] = T.if_then_else(total[i] > 0, 1 / total[i], 1)
            lines[_OFFSET][i] = T.log2(total[i])
        for i, d in T.Parallel(*dq.shape):
            dq[i, d] *= total[i]
        _store_line(call, b, h, visible, lines, _OFFSET)
    _scale(dq, call.scale)
    store(dq, call.dQ, b, h, visible)


@T.macro
def _by_keys(call: _Arguments, b: Any, x: Any, visible: Visible) -> None:
    """Finds dK and dV over a part of a group's heads, and adds to dQ if no other pass finds it."""
    tile, kv_head, part = call.passes.by_keys, x % call.spec.kv_heads, x // call.spec.kv_heads
    has_atomics, members = call.passes.by_queries is None, call.group // call.parts
    load = partial(load_own, b=b, head=kv_head, visible=visible, rows=tile.own, masked=has_atomics)
    dk = T.alloc_fragment((tile.own, call.spec.head_dim), "float32")
    dv = T.alloc_fragment((tile.own, call.spec.value_size), "float32")
    own = load(call.K), load(call.V)
    sums = _Sums(dk, dv, keys=load(call.K) if has_atomics else None)
    T.clear(dk)
    T.clear(dv)
    start, count = seen_blocks(visible, tile.own, tile.other)
    for step in T.Pipelined(count * members, num_stages=2):
        h = kv_head * call.group + part * members + step % members
        _visit(call, tile, b, h, visible, own, sums, None, start + step // members)
    sample = T.alloc_fragment((tile.own,), "float32")
    for i in T.Parallel(tile.own):
        sample[i] = dk[i, 0]
    dK, dV = (call.KSums, call.VSums) if call.parts > 1 else (call.dK, call.dV)
    _scale(dk, call.scale)
    store(dk, dK, b * call.parts + part, kv_head, visible)
    for i, d in T.Parallel(*dv.shape):  # The clamp hid a NaN from dV, but not from dK.
        dv[i, d] = T.if_then_else(T.isnan(sample[i]), sample[i], dv[i, d])
    store(dv, dV, b * call.parts + part, kv_head, visible)


@dataclass(frozen=True)
class _Sums:
    """What a walk adds to."""

    own: Any
    """dQ or dK."""
    dv: Any = None
    total: Any = None
    """Each query's sum of weights."""
    keys: Any = None
    """If it adds to `QSums`: K, in a fragment of its own for that GEMM's layout."""


@T.macro
def _visit(
    call: _Arguments,
    tile: BackwardTile,
    b: Any,
    h: Any,
    visible: Visible,
    own: Any,
    sums: _Sums,
    own_lines: Any,
    number: Any,
) -> None:
    """Accumulates one block of query head `h`. `own` has Q and dOut, or K and V."""
    by_keys, shape, first = own_lines is None, (tile.own, tile.other), number * tile.other
    at = (b, h if by_keys else h // call.group, visible, first, tile.other, call.spec.is_packed)
    Scored, Valued = (call.Q, call.dOut) if by_keys else (call.K, call.V)
    s, dp = T.alloc_fragment(shape, "float32"), T.alloc_fragment(shape, "float32")
    slope = T.alloc_fragment(shape, "float32") if call.variant.is_capped else None
    scored, valued = fetch(Scored, *at), fetch(Valued, *at)
    scored_again = fetch(Scored, *at) if tile.fetches_twice else scored
    valued_again = fetch(Valued, *at) if tile.fetches_twice and by_keys else valued
    lines = _fetch_lines(call, b, h, visible, number) if by_keys else own_lines
    block = _Block(call, b, h, visible, first, by_keys, lines)

    T.gemm(own[0], scored, s, transpose_B=True, clear_accum=True, policy=BY_ROWS)
    for i, j in T.Parallel(*shape):
        dp[i, j] = block.line(_MINUS_DELTA, i, j)
    T.gemm(own[1], valued, dp, transpose_B=True, policy=BY_ROWS)
    _weigh(block, s, slope)
    for i, j in T.Parallel(*shape):
        dp[i, j] *= s[i, j]
    if sums.total is not None:
        T.reduce_sum(s, sums.total, dim=1, clear=False)
    if call.dMask is not None and by_keys:
        for i, j in T.Parallel(*shape):
            row, column = block.in_mask(i, j)
            if visible.sees(i, first + j) and column >= 0:
                call.dMask[b, h, row, column] = dp[i, j]
    if slope is not None:
        for i, j in T.Parallel(*shape):
            dp[i, j] *= slope[i, j]

    ds = _narrowed(call, dp)
    if sums.keys is not None:  # dQ sums over the keys, which are split among the waves.
        ds_in_lds = T.alloc_shared(shape, ds.dtype)
        T.copy(ds, ds_in_lds)
    if by_keys:
        T.gemm(_narrowed(call, s), valued_again, sums.dv, policy=BY_ROWS)
    T.gemm(ds, scored_again, sums.own, policy=BY_ROWS)
    if sums.keys is not None:  # Transposed, so that a wave's lanes add to neighbouring numbers.
        dq = T.alloc_fragment((call.spec.head_dim, tile.other), "float32")
        T.gemm(sums.keys, ds_in_lds, dq, transpose_A=True, clear_accum=True, policy=BY_ROWS)
        for d, j in T.Parallel(*dq.shape):
            padded = call.padded_block(visible.other_start, visible, number)
            T.atomic_add(call.QSums[b, h, padded, j, d], dq[d, j])


@dataclass(frozen=True)
class _Block:
    """Finds what belongs to the score of own row `i` and other row `j`, whichever is the query."""

    call: _Arguments
    b: Any
    h: Any
    visible: Visible
    first: Any
    by_keys: bool
    lines: Any

    def line(self, kind: int, i: Any, j: Any) -> Any:
        return self.lines[kind, j] if self.by_keys else self.lines[kind][i]

    def in_mask(self, i: Any, j: Any) -> tuple[Any, Any]:
        """Gives a score's row and column. A key that the mask does not cover is below 0."""
        seen = self.visible
        own = seen.start, seen.row + i, seen.length
        other = seen.other_start, self.first + j, seen.other_length
        (start, query, _), (_, key, keys) = (other, own) if self.by_keys else (own, other)
        is_packed = self.call.spec.is_packed
        return start + query, key - first_masked_key(self.call.Mask, keys) if is_packed else key

    def masked(self, logit: Any, i: Any, j: Any) -> Any:
        if self.call.variant.mask_dtype is None:
            return logit
        row, column = self.in_mask(i, j)
        masked = self.call.variant.masked(logit, self.call.Mask[self.b, self.h, row, column])
        return T.if_then_else(column < 0, logit, masked) if self.call.spec.is_packed else masked


@T.macro
def _weigh(block: _Block, s: Any, slope: Any) -> None:
    """Makes weights of the scores. Under a softcap it also gives that function's `slope`."""
    call, visible = block.call, block.visible
    for i, j in T.Parallel(*s.shape):
        if call.variant.changes_logits:
            capped = call.variant.capped(s[i, j] * call.scale, call.softcap)
            if slope is not None:
                tanh = capped * (1 / call.softcap)
                slope[i, j] = 1 - tanh * tanh
            lse = block.line(_LSE, i, j) if call.renormalizes else 0
            s[i, j] = (block.masked(capped, i, j) - lse) * LOG2_E + block.line(_OFFSET, i, j)
        else:
            s[i, j] = s[i, j] * (call.scale * LOG2_E) + block.line(_OFFSET, i, j)
    for i, j in T.Parallel(*s.shape):  # The compiler skips this where it hides nothing.
        s[i, j] = T.if_then_else(visible.sees(i, block.first + j), s[i, j], -T.infinity("float32"))
    # With huge scores, rounding alone could overflow a weight. A clamp to [0, 1] costs no
    # instruction, and in a loop of its own it leaves the others their packed arithmetic. It also
    # makes 0 of the NaN that a query gets if a mask hides all of its keys.
    for i, j in T.Parallel(*s.shape):
        s[i, j] = T.min(T.max(T.exp2(s[i, j]), 0), 1)


@T.macro
def _narrowed(call: _Arguments, x: Any) -> Any:
    """Rounds to the operands' type.

    Adding half of the last place rounds ties away from zero. A NaN stays one if its low half is
    clear, as in those that the chip makes or that come from bfloat16.
    """
    narrow = T.alloc_fragment(x.shape, call.spec.dtype)
    if call.rounds_by_adding:
        for i, j in T.Parallel(*x.shape):
            bits = (T.reinterpret(x[i, j], "uint32") + 0x8000) >> 16
            narrow[i, j] = T.reinterpret(T.cast(bits, "uint16"), "bfloat16")
    else:
        T.copy(x, narrow)
    return narrow


@T.macro
def _find_lines(call: _Arguments, b: Any, h: Any, visible: Visible, dout: Any) -> Any:
    """Works out and stores the lines of a workgroup's own queries, and their part of dSinks."""
    rows, first = dout.shape[0], visible.start + visible.row
    terms = T.alloc_fragment(dout.shape, "float32")
    lse = T.alloc_fragment((rows,), "float32")
    offset = T.alloc_fragment((rows,), "float32")
    minus_delta = T.alloc_fragment((rows,), "float32")
    out = load_own(call.Out, b, h, visible, rows)
    for i, d in T.Parallel(*terms.shape):
        terms[i, d] = T.cast(out[i, d], "float32") * T.cast(dout[i, d], "float32")
    T.reduce_sum(terms, minus_delta, dim=1)
    for i in T.Parallel(rows):
        given = call.dLse[b, h, first + i]  # It alone could bring in a NaN with low bits set.
        minus_delta[i] = T.if_then_else(T.isnan(given), float("nan"), given) - minus_delta[i]
        lse[i] = call.Lse[b, h, first + i]
        offset[i] = 0 if call.renormalizes else lse[i] * -LOG2_E
    lines = offset, minus_delta, lse
    _store_line(call, b, h, visible, lines, _MINUS_DELTA)
    _store_line(call, b, h, visible, lines, _LSE if call.renormalizes else _OFFSET)
    if call.variant.sinks_dtype is not None:  # As a score's, where the value is zero.
        dsinks = _sinks_weight(call, h, lse)
        for i in T.Parallel(rows):
            dsinks[i] *= minus_delta[i]
        store_line(dsinks, call.dSinks, b, h, visible)
    return lines


@T.macro
def _store_line(call: _Arguments, b: Any, h: Any, visible: Visible, lines: Any, kind: int) -> None:
    """Stores one of the lines, with zeros to the end of a sequence's last block."""
    block = call.passes.by_keys.other
    for i in T.Parallel(lines[kind].shape[0]):
        query = visible.row + i
        if query // block * block < visible.length:
            number = call.padded_block(visible.start, visible, query // block)
            value = T.if_then_else(query < visible.length, lines[kind][i], 0)
            call.Lines[b, h, number, kind, i % block] = value


@T.macro
def _fetch_lines(call: _Arguments, b: Any, h: Any, visible: Visible, number: Any) -> Any:
    lines = T.alloc_shared(call.Lines.shape[3:], "float32")
    T.copy(call.Lines[b, h, call.padded_block(visible.other_start, visible, number), 0, 0], lines)
    return lines


@T.macro
def _sinks_weight(call: _Arguments, h: Any, lse: Any) -> Any:
    weight = T.alloc_fragment(lse.shape, "float32")
    if call.variant.sinks_dtype is None:
        T.clear(weight)
    else:
        for i in T.Parallel(lse.shape[0]):
            share = T.exp2((T.cast(call.Sinks[h], "float32") - lse[i]) * LOG2_E)
            weight[i] = T.if_then_else(lse[i] == -T.infinity("float32"), 0, share)
    return weight


@T.macro
def _start_dq(call: _Arguments, b: Any, h: Any, visible: Visible) -> None:
    rows, block = _WITHOUT_GEMMS.own, call.passes.by_keys.other
    _ = _find_lines(call, b, h, visible, load_own(call.dOut, b, h, visible, rows))
    for i, d in T.Parallel(rows, call.spec.head_dim):
        if visible.row + i < visible.length:
            number = call.padded_block(visible.start, visible, (visible.row + i) // block)
            call.QSums[b, h, number, i % block, d] = 0


@T.macro
def _finish_dq(call: _Arguments, b: Any, h: Any, visible: Visible) -> None:
    rows, block = _WITHOUT_GEMMS.own, call.passes.by_keys.other
    dq = T.alloc_fragment((rows, call.spec.head_dim), "float32")
    for i, d in T.Parallel(*dq.shape):
        number = call.padded_block(visible.start, visible, (visible.row + i) // block)
        dq[i, d] = call.QSums[b, h, number, i % block, d] * call.scale
    store(dq, call.dQ, b, h, visible)


@T.macro
def _add_up_parts(call: _Arguments, b: Any, h: Any, visible: Visible) -> None:
    dk = T.alloc_fragment((_WITHOUT_GEMMS.own, call.spec.head_dim), "float32")
    dv = T.alloc_fragment((_WITHOUT_GEMMS.own, call.spec.value_size), "float32")
    T.clear(dk)
    T.clear(dv)
    for part in T.serial(call.parts):
        for i, d in T.Parallel(*dk.shape):
            dk[i, d] += call.KSums[b * call.parts + part, h, visible.start + visible.row + i, d]
        for i, d in T.Parallel(*dv.shape):
            dv[i, d] += call.VSums[b * call.parts + part, h, visible.start + visible.row + i, d]
    store(dk, call.dK, b, h, visible)
    store(dv, call.dV, b, h, visible)


@T.macro
def _scale(x: Any, factor: Any) -> None:
    for i, d in T.Parallel(*x.shape):
        x[i, d] *= factor
