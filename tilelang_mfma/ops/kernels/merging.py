"""Joins the partial results of a tile of attention that several workgroups shared.

A row of `Parts` holds the weighted sum of values, the largest logit and the sum of weights. A
log-sum-exp in place of the last two would let a huge logit round the sum away.
"""

from typing import Any

import tilelang.language as T

from tilelang_mfma.arch import WAVE
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels import softmax
from tilelang_mfma.ops.kernels.attention_spec import THREADS
from tilelang_mfma.ops.kernels.sequences import unsimplified
from tilelang_mfma.ops.kernels.shares import quotient

COLUMNS = 4
"""Of one row, that a thread adds up."""
_AT_ONCE = 2
"""Parts that a thread has in flight."""
_TURNS = 4
"""The most that a thread takes, if a tile has two parts."""


def row_size(value_size: int) -> int:
    """Counts the floats in a row of `Parts`, which keeps every row aligned."""
    return (ceil_div(value_size, COLUMNS) + 1) * COLUMNS


def helpers(rows: int, value_size: int) -> int:
    """Counts the workgroups that merge for each part after the first."""
    return ceil_div(rows * value_size, COLUMNS * THREADS * _TURNS)


@T.macro
def write_part(Parts: Any, first_row: Any, rows: Any, out: Any, row_max: Any, row_sum: Any) -> None:
    for i, d in T.Parallel(*out.shape):
        if i < rows:
            Parts[first_row + i, d] = out[i, d]
    for i in T.Parallel(out.shape[0]):
        if i < rows:
            Parts[first_row + i, Parts.shape[1] - 2] = row_max[i]
            Parts[first_row + i, Parts.shape[1] - 1] = row_sum[i]


@T.macro
def merge(
    Parts: Any, first_row_of: Any, parts: Any, rows: Any, worker: Any, workers: Any, write: Any
) -> None:
    """Does one worker's part of the rows, and calls `write(row, column, sums, top, total)`.

    A thread takes a few columns of a row. If that leaves threads over, lanes split the parts too.
    """
    width, thread = Parts.shape[1], T.get_thread_binding()
    per_row = width // COLUMNS - 1
    each = unsimplified(quotient(rows * per_row + workers - 1, workers))
    count = unsimplified(T.min(each, rows * per_row - worker * each))
    lanes, own = T.alloc_var("int32", init=1), T.alloc_var("int32", init=thread)
    while lanes < WAVE and each * lanes * 2 <= THREADS and lanes * _AT_ONCE < parts:
        lanes, own = lanes * 2, own // 2
    lane = T.alloc_var("int32", init=thread & (lanes - 1))

    for _ in T.serial(T.ceildiv(count, THREADS)):
        sums = T.alloc_local((COLUMNS,), "float32")
        loaded = T.alloc_local((_AT_ONCE, COLUMNS), "float32")
        tops = T.alloc_local((_AT_ONCE,), "float32")
        totals = T.alloc_local((_AT_ONCE,), "float32")
        top, total = T.alloc_var("float32"), T.alloc_var("float32")
        done, apart = T.alloc_var("int32"), T.alloc_var("int32")
        item = T.max(unsimplified(worker * each + T.min(own, count - 1)), 0)
        row, column = T.max(unsimplified(item // per_row), 0), item % per_row * COLUMNS
        top, total = -softmax.LARGEST, 0.0
        for d in T.unroll(COLUMNS):
            sums[d] = 0.0
        done = 0
        while done < parts:
            for j in T.unroll(_AT_ONCE):
                at = unsimplified(first_row_of(T.min(done + j * lanes + lane, parts - 1)) + row)
                T.assume(at >= 0 and at < Parts.shape[0])
                tops[j], totals[j] = Parts[at, width - 2], Parts[at, width - 1]
                for d in T.vectorized(COLUMNS):
                    loaded[j, d] = Parts[at, column + d]
            for j in T.unroll(_AT_ONCE):
                higher = T.max(top, tops[j])
                decay = softmax.weight(top, higher)
                weight = softmax.weight(tops[j], higher) * T.cast(done + lane < parts, "float32")
                top, total = higher, total * decay + totals[j] * weight
                for d in T.unroll(COLUMNS):
                    sums[d] = sums[d] * decay + loaded[j, d] * weight
                done += lanes
        apart = 1
        while apart < lanes:
            higher = T.max(top, T.shfl_xor(top, apart, width=WAVE))
            decay = softmax.weight(top, higher)
            top, total = higher, total * decay + T.shfl_xor(total * decay, apart, width=WAVE)
            for d in T.unroll(COLUMNS):
                sums[d] = sums[d] * decay + T.shfl_xor(sums[d] * decay, apart, width=WAVE)
            apart *= 2
        if lane == 0 and own < count:
            write(row, column, sums, top, total)
        own += THREADS  # With several lanes to an item, one turn has covered all.
