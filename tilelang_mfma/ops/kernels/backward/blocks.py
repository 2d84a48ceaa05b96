"""Cuts attention's backward pass into blocks, for tensors of (batch, heads, length, head_dim).

Packed sequences are a batch of one, with `Starts`. The causal mask and the sliding window are one
rule: query i sees key j if j - i, less the shift that aligns their ends, is `-behind` to `ahead`.

A workgroup owns a block of queries, or of keys, and walks over the other side's blocks that it
sees.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import sequences
from tilelang_mfma.ops.kernels.sequences import unsimplified
from tilelang_mfma.ops.kernels.strides import strided

ALIGNMENT = 8
"""Every stride but the last is a multiple of this."""
BY_ROWS = T.GemmWarpPolicy.FullRow


@dataclass(frozen=True)
class BackwardSpec:
    """All that a kernel is compiled for."""

    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    value_size: int
    is_packed: bool
    pitches: tuple[int, int, int]
    """From one token to the next in Q, K and V."""
    is_long: bool

    def sizes(self) -> tuple[Any, ...]:
        return tuple(T.dynamic(name) for name in ("batch", "queries", "keys", "bounds"))

    def input_types(self, batch: Any, queries: Any, keys: Any) -> list[Any]:
        """Gives the types of Q, K and V."""
        shapes = {
            "q": (batch, self.heads, queries, self.head_dim),
            "k": (batch, self.kv_heads, keys, self.head_dim),
            "v": (batch, self.kv_heads, keys, self.value_size),
        }
        return [
            strided(shape, (*_strides(name), pitch, 1), self.dtype)
            for (name, shape), pitch in zip(shapes.items(), self.pitches, strict=True)
        ]

    def output_type(self, batch: Any, heads: int, length: Any, size: int) -> Any:
        """Gives the type of a tensor that lies token by token."""
        strides = (T.cast(length, "int64") * heads * size, size, heads * size, 1)
        return T.StridedTensor((batch, heads, length, size), strides, self.dtype)


def _strides(name: str) -> list[Any]:
    return [T.dynamic(f"{name}_{axis}_stride", "int64") for axis in ("batch", "head")]


def aligned(*tensors: Any) -> Any:
    return reduce(T.And, (step % ALIGNMENT == 0 for x in tensors for step in x.strides[:2]))


@dataclass(frozen=True)
class Visible:
    """What a block sees: rows of the other side from `low` to `high` beyond each of its own."""

    row: Any
    start: Any
    length: Any
    other_start: Any
    other_length: Any
    low: Any
    high: Any
    sequence: Any

    def sees(self, i: Any, other: Any) -> Any:
        distance = other - self.row - i
        is_near = T.And(self.low <= distance, distance <= self.high)
        return T.And(is_near, T.And(self.row + i < self.length, other < self.other_length))


def count_blocks(Starts: Any, rows: Any, block: int, is_packed: bool) -> Any:
    return sequences.most_blocks(rows, Starts, block) if is_packed else T.ceildiv(rows, block)


@T.macro
def find_visible(
    spec: BackwardSpec, number: Any, block: int, own: Any, other: Any, reach: Any, by_keys: bool
) -> Any:
    """Finds what a block sees. `own` and `other` are each a side's `Starts` and rows."""
    behind, ahead, aligns_ends = reach
    if spec.is_packed:
        sequence, row = sequences.find_block(own[0], number, block)
        start, length = sequences.extent(own[0], sequence, own[1])
        other_start, other_length = sequences.extent(other[0], sequence, other[1])
    else:
        row, start, length, other_start, other_length = number * block, 0, own[1], 0, other[1]
        sequence = 0
    shift = (other_length - length) * aligns_ends
    low, high = shift - (ahead if by_keys else behind), shift + (behind if by_keys else ahead)
    return Visible(row, start, length, other_start, other_length, low, high, sequence)


@T.macro
def fetch(X: Any, b: Any, head: Any, visible: Visible, first: Any, rows: int, masked: bool) -> Any:
    x = T.alloc_shared((rows, X.shape[3]), X.dtype)
    if masked:  # A weight of 0 would not hide a NaN in the next sequence.
        for j, d in T.Parallel(*x.shape):
            inside = first + j < visible.other_length
            x[j, d] = T.if_then_else(inside, X[b, head, visible.other_start + first + j, d], 0)
    else:
        T.copy(X[b, head, visible.other_start + first, 0], x)
    return x


@T.macro
def seen_blocks(visible: Visible, rows: int, size: int) -> Any:
    """Gives the first of the other side's blocks that so many own rows see, and how many."""
    first = unsimplified(T.max(visible.row + visible.low, 0) // size)
    end = unsimplified(T.min(visible.row + visible.high + rows, visible.other_length))
    return T.max(first, 0), unsimplified(T.ceildiv(end, size) - first)


@T.macro
def load_own(X: Any, b: Any, head: Any, visible: Visible, rows: int, masked: bool = False) -> Any:
    x = T.alloc_fragment((rows, X.shape[3]), X.dtype)
    if masked:
        for i, d in T.Parallel(*x.shape):
            inside = visible.row + i < visible.length
            x[i, d] = T.if_then_else(inside, X[b, head, visible.start + visible.row + i, d], 0)
    else:
        T.copy(X[b, head, visible.start + visible.row, 0], x)
    return x


@T.macro
def store(x: Any, X: Any, b: Any, head: Any, visible: Visible) -> None:
    for i, d in T.Parallel(*x.shape):
        if visible.row + i < visible.length:
            X[b, head, visible.start + visible.row + i, d] = x[i, d]


@T.macro
def store_line(x: Any, X: Any, b: Any, head: Any, visible: Visible) -> None:
    for i in T.Parallel(x.shape[0]):
        if visible.row + i < visible.length:
            X[b, head, visible.start + visible.row + i] = x[i]
