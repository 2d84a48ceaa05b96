"""Works out, stores and fetches the lines: the few numbers that each query has in every block."""

from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.backward.arguments import Arguments, adds_mask
from tilelang_mfma.ops.kernels.backward.blocks import (
    Visible,
    load_own,
    store_line,
)
from tilelang_mfma.ops.kernels.softmax import LOG2_E
from tilelang_mfma.ops.kernels.variants import Variant

OFFSET, MINUS_DELTA, LSE = range(3)
"""The offset is added to a query's exponents, in base 2."""


def count_lines(variant: Variant) -> int:
    return 3 if adds_mask(variant) else 2


@T.macro
def find_lines(call: Arguments, b: Any, h: Any, visible: Visible, dout: Any) -> Any:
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
    keep_line(call, b, h, visible, lines, MINUS_DELTA)
    keep_line(call, b, h, visible, lines, LSE if call.renormalizes else OFFSET)
    if call.variant.sinks_dtype is not None:  # As a score's, where the value is zero.
        dsinks = sinks_weight(call, h, lse)
        for i in T.Parallel(rows):
            dsinks[i] *= minus_delta[i]
        store_line(dsinks, call.dSinks, b, h, visible)
    return lines


@T.macro
def keep_line(call: Arguments, b: Any, h: Any, visible: Visible, lines: Any, kind: int) -> None:
    """Stores one of the lines, with zeros to the end of a sequence's last block."""
    block = call.passes.by_keys.other
    for i in T.Parallel(lines[kind].shape[0]):
        query = visible.row + i
        if query // block * block < visible.length:
            number = call.padded_block(visible.start, visible, query // block)
            value = T.if_then_else(query < visible.length, lines[kind][i], 0)
            call.Lines[b, h, number, kind, i % block] = value


@T.macro
def fetch_lines(call: Arguments, b: Any, h: Any, visible: Visible, number: Any) -> Any:
    lines = T.alloc_shared(call.Lines.shape[3:], "float32")
    T.copy(call.Lines[b, h, call.padded_block(visible.other_start, visible, number), 0, 0], lines)
    return lines


@T.macro
def sinks_weight(call: Arguments, h: Any, lse: Any) -> Any:
    weight = T.alloc_fragment(lse.shape, "float32")
    if call.variant.sinks_dtype is None:
        T.clear(weight)
    else:
        for i in T.Parallel(lse.shape[0]):
            share = T.exp2((T.cast(call.Sinks[h], "float32") - lse[i]) * LOG2_E)
            weight[i] = T.if_then_else(lse[i] == -T.infinity("float32"), 0, share)
    return weight
