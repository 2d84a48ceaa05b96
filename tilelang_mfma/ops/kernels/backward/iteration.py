"""Recomputes one block of weights, and accumulates its part of the gradients."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.backward.arguments import Arguments, BackwardTile
from tilelang_mfma.ops.kernels.backward.blocks import (
    BY_ROWS,
    Visible,
    fetch,
)
from tilelang_mfma.ops.kernels.backward.lines import LSE, MINUS_DELTA, OFFSET, fetch_lines
from tilelang_mfma.ops.kernels.softmax import LOG2_E
from tilelang_mfma.ops.kernels.variants import first_masked_key


@dataclass(frozen=True)
class Sums:
    """What a walk adds to."""

    own: Any
    """dQ or dK."""
    dv: Any = None
    total: Any = None
    """Each query's sum of weights."""
    keys: Any = None
    """If it adds to `QSums`: K, in a fragment of its own for that GEMM's layout."""


@T.macro
def accumulate(
    call: Arguments,
    tile: BackwardTile,
    b: Any,
    h: Any,
    visible: Visible,
    own: Any,
    sums: Sums,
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
    lines = fetch_lines(call, b, h, visible, number) if by_keys else own_lines
    block = _Block(call, b, h, visible, first, by_keys, lines)

    T.gemm(own[0], scored, s, transpose_B=True, clear_accum=True, policy=BY_ROWS)
    for i, j in T.Parallel(*shape):
        dp[i, j] = block.line(MINUS_DELTA, i, j)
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

    call: Arguments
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
            lse = block.line(LSE, i, j) if call.renormalizes else 0
            s[i, j] = (block.masked(capped, i, j) - lse) * LOG2_E + block.line(OFFSET, i, j)
        else:
            s[i, j] = s[i, j] * (call.scale * LOG2_E) + block.line(OFFSET, i, j)
    for i, j in T.Parallel(*s.shape):  # The compiler skips this where it hides nothing.
        s[i, j] = T.if_then_else(visible.sees(i, block.first + j), s[i, j], -T.infinity("float32"))
    # With huge scores, rounding alone could overflow a weight. A clamp to [0, 1] costs no
    # instruction, and in a loop of its own it leaves the others their packed arithmetic. It also
    # makes 0 of the NaN that a query gets if a mask hides all of its keys.
    for i, j in T.Parallel(*s.shape):
        s[i, j] = T.min(T.max(T.exp2(s[i, j]), 0), 1)


@T.macro
def _narrowed(call: Arguments, x: Any) -> Any:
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
