"""Computes flash attention and its gradients, on tensors of (batch, heads, length, head_dim).

Packed sequences are a batch of one, with `Starts`. The causal mask and the sliding window are one
rule: query i sees key j if j - i, less the shift that aligns their ends, is `-behind` to `ahead`.

A workgroup owns a block of queries, or of keys, and walks over the other side's blocks that it
sees. Only those at the edges of what it sees are masked.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.ops.kernels import sequences, softmax
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.sequences import unsimplified
from tilelang_mfma.ops.kernels.strides import contiguous, strided

ALIGNMENT = 8
"""Every stride but the last is a multiple of this."""
_BY_ROWS = T.GemmWarpPolicy.FullRow


class Blocks(NamedTuple):
    """The rows that a workgroup owns, those of the other side in an iteration, and its threads."""

    own: int
    other: int
    threads: int


@dataclass(frozen=True)
class AttentionSpec:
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


def _aligned(*tensors: Any) -> Any:
    return reduce(T.And, (step % ALIGNMENT == 0 for x in tensors for step in x.strides[:2]))


@dataclass(frozen=True)
class _Visible:
    """What a block sees: rows of the other side from `low` to `high` beyond each of its own."""

    row: Any
    start: Any
    length: Any
    other_start: Any
    other_length: Any
    low: Any
    high: Any

    def sees(self, i: Any, other: Any) -> Any:
        distance = other - self.row - i
        return T.And(T.And(self.low <= distance, distance <= self.high), other < self.other_length)


def _count(Starts: Any, rows: Any, block: int, is_packed: bool) -> Any:
    return sequences.most_blocks(rows, Starts, block) if is_packed else T.ceildiv(rows, block)


@T.macro
def _visible(
    spec: AttentionSpec, number: Any, block: int, own: Any, other: Any, reach: Any, by_keys: bool
) -> Any:
    """Finds what a block sees. `own` and `other` are each a side's `Starts` and rows."""
    behind, ahead, aligns_ends = reach
    if spec.is_packed:
        sequence, row = sequences.find_block(own[0], number, block)
        start, length = sequences.extent(own[0], sequence, own[1])
        other_start, other_length = sequences.extent(other[0], sequence, other[1])
    else:
        row, start, length, other_start, other_length = number * block, 0, own[1], 0, other[1]
    shift = (other_length - length) * aligns_ends
    low, high = shift - (ahead if by_keys else behind), shift + (behind if by_keys else ahead)
    return _Visible(row, start, length, other_start, other_length, low, high)


@T.macro
def _walk(visit: Any, visible: _Visible, blocks: Blocks) -> None:
    """Calls `visit(first row, masked)` for each of the other side's blocks that it sees."""
    size, length = blocks.other, visible.other_length
    nearest = unsimplified(visible.row + visible.low)
    farthest = unsimplified(visible.row + visible.high)
    first = unsimplified(T.max(nearest, 0) // size)
    last = unsimplified(T.ceildiv(T.min(farthest + blocks.own, length), size))
    inner = unsimplified(T.ceildiv(nearest + blocks.own - 1, size))
    whole = unsimplified(T.max(T.min(farthest + 1, length) // size - T.max(inner, 0), 0))
    for step in T.Pipelined(whole, num_stages=2):
        visit((T.max(inner, 0) + step) * size, False)
    for step in T.serial(last - first - whole):
        number = unsimplified(first + step + T.if_then_else(first + step < inner, 0, whole))
        visit(T.max(number, 0) * size, True)


@T.macro
def _fetch(
    X: Any, b: Any, head: Any, visible: _Visible, first: Any, rows: int, masked: bool
) -> Any:
    x = T.alloc_shared((rows, X.shape[3]), X.dtype)
    if masked:  # A weight of 0 would not hide a NaN in the next sequence.
        for j, d in T.Parallel(*x.shape):
            inside = first + j < visible.other_length
            x[j, d] = T.if_then_else(inside, X[b, head, visible.other_start + first + j, d], 0)
    else:
        T.copy(X[b, head, visible.other_start + first, 0], x)
    return x


@T.macro
def _own(X: Any, b: Any, head: Any, visible: _Visible, rows: int) -> Any:
    x = T.alloc_fragment((rows, X.shape[3]), X.dtype)
    T.copy(X[b, head, visible.start + visible.row, 0], x)
    return x


@T.macro
def _store(x: Any, X: Any, b: Any, head: Any, visible: _Visible) -> None:
    for i, d in T.Parallel(*x.shape):
        if visible.row + i < visible.length:
            X[b, head, visible.start + visible.row + i, d] = x[i, d]


@T.macro
def _store_line(x: Any, X: Any, b: Any, head: Any, visible: _Visible) -> None:
    for i in T.Parallel(x.shape[0]):
        if visible.row + i < visible.length:
            X[b, head, visible.start + visible.row + i] = x[i]


def forward(spec: AttentionSpec, blocks: Blocks) -> Any:
    batch, queries, keys, bounds = spec.sizes()
    q_type, k_type, v_type = spec.input_types(batch, queries, keys)
    heads, group, rows = spec.heads, spec.heads // spec.kv_heads, blocks.own

    @T.macro
    def visit(q: Any, K: Any, V: Any, at: Any, state: Any, first: Any, masked: bool) -> None:
        s = T.alloc_fragment((rows, blocks.other), "float32")
        p = T.alloc_fragment((rows, blocks.other), spec.dtype)
        k = _fetch(K, *at, first, blocks.other, False)
        v = _fetch(V, *at, first, blocks.other, masked)
        T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=_BY_ROWS)
        if masked:
            for i, j in T.Parallel(*s.shape):
                s[i, j] = T.if_then_else(at[2].sees(i, first + j), s[i, j], -T.infinity("float32"))
        softmax.update(s, *state)
        T.copy(s, p)
        T.gemm(p, v, state[0], policy=_BY_ROWS)

    @T.prim_func
    def attention(
        Q: q_type,
        K: k_type,
        V: v_type,
        QStarts: T.Tensor((bounds,), "int32"),
        KStarts: T.Tensor((bounds,), "int32"),
        scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        aligns_ends: T.int32,
        Out: spec.output_type(batch, heads, queries, spec.value_size),
        Lse: contiguous((batch, heads, queries), "float32"),
    ) -> None:
        count = _count(QStarts, queries, rows, spec.is_packed)
        grid = PiecewiseGrid(heads, count, batch, threads=blocks.threads, is_long=spec.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.indices(piece, numbers)
            T.assume(_aligned(Q, K, V))
            # Under a causal mask the last blocks take longest, so they start first.
            sides, reach = ((QStarts, queries), (KStarts, keys)), (behind, ahead, aligns_ends)
            visible = _visible(spec, count - 1 - by, rows, *sides, reach, False)
            if visible.row < visible.length:
                out = T.alloc_fragment((rows, spec.value_size), "float32")
                row_max = T.alloc_fragment((rows,), "float32")
                row_sum = T.alloc_fragment((rows,), "float32")
                state = (out, row_max, row_sum, scale)
                q = _own(Q, b, h, visible, rows)
                softmax.initialize(*state)
                _walk(partial(visit, q, K, V, (b, h // group, visible), state), visible, blocks)
                softmax.normalize(out, row_sum)
                for i in T.Parallel(rows):
                    row_max[i] = softmax.log_sum_exp(row_max[i], row_sum[i], scale)
                _store(out, Out, b, h, visible)
                _store_line(row_max, Lse, b, h, visible)

    return attention


def backward(spec: AttentionSpec, blocks: Blocks) -> Any:
    """Finds dQ by blocks of queries, then dK and dV by blocks of keys, with no atomics."""
    batch, queries, keys, bounds = spec.sizes()
    q_type, k_type, v_type = spec.input_types(batch, queries, keys)
    heads, group, rows = spec.heads, spec.heads // spec.kv_heads, blocks.own

    @T.macro
    def visit(
        own: Any,
        others: Any,
        lines: Any,
        gradients: Any,
        at: Any,
        scale: Any,
        first: Any,
        masked: bool,
    ) -> None:
        """Accumulates one block. `own` has Q and dOut, and `others` K and V, or the reverse."""
        by_keys = len(gradients) == 2
        s = T.alloc_fragment((rows, blocks.other), "float32")
        dp = T.alloc_fragment((rows, blocks.other), "float32")
        p = T.alloc_fragment((rows, blocks.other), spec.dtype)
        ds = T.alloc_fragment((rows, blocks.other), spec.dtype)
        scored = _fetch(others[0], *at, first, blocks.other, masked)
        valued = _fetch(others[1], *at, first, blocks.other, masked)
        if by_keys:
            lse = _line(lines[0], *at[:2], at[2].other_start + first, blocks.other)
            delta = _line(lines[1], *at[:2], at[2].other_start + first, blocks.other)
        else:
            lse, delta = lines
        T.gemm(own[0], scored, s, transpose_B=True, clear_accum=True, policy=_BY_ROWS)
        T.gemm(own[1], valued, dp, transpose_B=True, clear_accum=True, policy=_BY_ROWS)
        for i, j in T.Parallel(*s.shape):
            query = j if by_keys else i
            s[i, j] = s[i, j] * (scale * softmax.LOG2_E) - lse[query] * softmax.LOG2_E
        # With huge scores, rounding alone could overflow a weight. A clamp to [0, 1] costs no
        # instruction, and in a loop of its own it leaves the others their packed arithmetic.
        for i, j in T.Parallel(*s.shape):
            s[i, j] = T.min(T.max(T.exp2(s[i, j]), 0), 1)
        for i, j in T.Parallel(*s.shape):
            dp[i, j] = s[i, j] * (dp[i, j] - delta[j if by_keys else i])
            if masked:
                s[i, j] = T.if_then_else(at[2].sees(i, first + j), s[i, j], 0)
                dp[i, j] = T.if_then_else(at[2].sees(i, first + j), dp[i, j], 0)
        T.copy(dp, ds)
        T.gemm(ds, scored, gradients[0], policy=_BY_ROWS)
        if by_keys:
            T.copy(s, p)
            T.gemm(p, valued, gradients[1], policy=_BY_ROWS)

    @T.prim_func
    def attention_backward(
        Q: q_type,
        K: k_type,
        V: v_type,
        QStarts: T.Tensor((bounds,), "int32"),
        KStarts: T.Tensor((bounds,), "int32"),
        scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        aligns_ends: T.int32,
        Out: spec.output_type(batch, heads, queries, spec.value_size),
        Lse: contiguous((batch, heads, queries), "float32"),
        dOut: spec.output_type(batch, heads, queries, spec.value_size),
        dLse: contiguous((batch, heads, queries), "float32"),
        Delta: contiguous((batch, heads, queries), "float32"),
        dQ: spec.output_type(batch, heads, queries, spec.head_dim),
        dK: spec.output_type(batch, spec.kv_heads, keys, spec.head_dim),
        dV: spec.output_type(batch, spec.kv_heads, keys, spec.value_size),
    ) -> None:
        sides, reach = ((QStarts, queries), (KStarts, keys)), (behind, ahead, aligns_ends)
        count = _count(QStarts, queries, rows, spec.is_packed)
        grid = PiecewiseGrid(heads, count, batch, threads=blocks.threads, is_long=spec.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.indices(piece, numbers)
            T.assume(_aligned(Q, K, V))
            visible = _visible(spec, count - 1 - by, rows, *sides, reach, False)
            if visible.row < visible.length:
                dq = T.alloc_fragment((rows, spec.head_dim), "float32")
                terms = T.alloc_fragment((rows, spec.value_size), "float32")
                delta = T.alloc_fragment((rows,), "float32")
                own = _own(Q, b, h, visible, rows), _own(dOut, b, h, visible, rows)
                out = _own(Out, b, h, visible, rows)
                lse = _line(Lse, b, h, visible.start + visible.row, rows)
                for i, d in T.Parallel(*terms.shape):
                    terms[i, d] = T.cast(out[i, d], "float32") * T.cast(own[1][i, d], "float32")
                T.reduce_sum(terms, delta, dim=1)
                for i in T.Parallel(rows):
                    delta[i] -= dLse[b, h, visible.start + visible.row + i]
                _store_line(delta, Delta, b, h, visible)
                T.clear(dq)
                at = (b, h // group, visible)
                _walk(partial(visit, own, (K, V), (lse, delta), (dq,), at, scale), visible, blocks)
                _scale(dq, scale)
                _store(dq, dQ, b, h, visible)

        key_count = _count(KStarts, keys, rows, spec.is_packed)
        grid = PiecewiseGrid(
            spec.kv_heads, key_count, batch, threads=blocks.threads, is_long=spec.is_long
        )
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.indices(piece, numbers)
            T.assume(_aligned(Q, K, V))
            visible = _visible(spec, by, rows, *sides[::-1], reach, True)
            if visible.row < visible.length:
                dk = T.alloc_fragment((rows, spec.head_dim), "float32")
                dv = T.alloc_fragment((rows, spec.value_size), "float32")
                own = _own(K, b, h, visible, rows), _own(V, b, h, visible, rows)
                T.clear(dk)
                T.clear(dv)
                for member in T.serial(group):
                    at = (b, h * group + member, visible)
                    walk = partial(visit, own, (Q, dOut), (Lse, Delta), (dk, dv), at, scale)
                    _walk(walk, visible, blocks)
                for i, d in T.Parallel(*dv.shape):  # The clamp hid a NaN from dV, but not from dK.
                    dv[i, d] = T.if_then_else(T.isnan(dk[i, 0]), dk[i, 0], dv[i, d])
                _scale(dk, scale)
                _store(dk, dK, b, h, visible)
                _store(dv, dV, b, h, visible)

    return attention_backward


@T.macro
def _line(X: Any, b: Any, head: Any, first: Any, rows: int) -> Any:
    x = T.alloc_fragment((rows,), "float32")
    T.copy(X[b, head, first], x)
    return x


@T.macro
def _scale(x: Any, factor: Any) -> None:
    for i, d in T.Parallel(*x.shape):
        x[i, d] *= factor
