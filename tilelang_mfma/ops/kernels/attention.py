"""Flash attention and its gradients, on tensors of (batch, heads, length, size).

Packed sequences are a batch of one, with `Starts`. Query i sees key j if j - i, less the shift that
aligns their ends, is from `-behind` to `ahead`.

A workgroup owns a block of queries, or of keys, and walks over the other side's blocks that it
sees. Only those at the edges of what it sees are masked.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.ops.kernels import sequences, softmax
from tilelang_mfma.ops.kernels.grids import Grid
from tilelang_mfma.ops.kernels.sequences import settled
from tilelang_mfma.ops.kernels.strides import contiguous, strided

ALIGNMENT = 8
"""Every stride but the last is a multiple of this."""
_BY_ROWS = T.GemmWarpPolicy.FullRow


class Blocks(NamedTuple):
    own: int
    other: int
    threads: int


@dataclass(frozen=True)
class Form:
    """All that a kernel is compiled for."""

    dtype: str
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    is_packed: bool
    pitches: tuple[int, int, int]
    """From one token to the next in Q, K and V."""
    is_long: bool

    def sizes(self) -> tuple[Any, ...]:
        return tuple(T.dynamic(name) for name in ("batch", "queries", "keys", "bounds"))

    def given(self, batch: Any, queries: Any, keys: Any) -> list[Any]:
        """The types of Q, K and V."""
        shapes = {
            "q": (batch, self.heads, queries, self.key_size),
            "k": (batch, self.kv_heads, keys, self.key_size),
            "v": (batch, self.kv_heads, keys, self.value_size),
        }
        return [
            strided(shape, (*_strides(name), pitch, 1), self.dtype)
            for (name, shape), pitch in zip(shapes.items(), self.pitches, strict=True)
        ]

    def made(self, batch: Any, heads: int, length: Any, size: int) -> Any:
        """The type of a tensor that lies token by token."""
        strides = (T.cast(length, "int64") * heads * size, size, heads * size, 1)
        return T.StridedTensor((batch, heads, length, size), strides, self.dtype)


def _strides(name: str) -> list[Any]:
    return [T.dynamic(f"{name}_{axis}_stride", "int64") for axis in ("batch", "head")]


def _aligned(*tensors: Any) -> Any:
    return reduce(T.And, (step % ALIGNMENT == 0 for x in tensors for step in x.strides[:2]))


@dataclass(frozen=True)
class _View:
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
def _view(
    form: Form, number: Any, block: int, own: Any, other: Any, reach: Any, by_keys: bool
) -> Any:
    """`own` and `other` are each a side's `Starts` and rows."""
    behind, ahead, aligns_ends = reach
    if form.is_packed:
        sequence, row = sequences.find_block(own[0], number, block)
        start, length = sequences.extent(own[0], sequence, own[1])
        other_start, other_length = sequences.extent(other[0], sequence, other[1])
    else:
        row, start, length, other_start, other_length = number * block, 0, own[1], 0, other[1]
    shift = (other_length - length) * aligns_ends
    low, high = shift - (ahead if by_keys else behind), shift + (behind if by_keys else ahead)
    return _View(row, start, length, other_start, other_length, low, high)


@T.macro
def _walk(visit: Any, view: _View, blocks: Blocks) -> None:
    """`visit(first, masked)` takes the other side's block that starts at row `first`."""
    size, length = blocks.other, view.other_length
    nearest, farthest = settled(view.row + view.low), settled(view.row + view.high)
    first = settled(T.max(nearest, 0) // size)
    last = settled(T.ceildiv(T.min(farthest + blocks.own, length), size))
    inner = settled(T.ceildiv(nearest + blocks.own - 1, size))
    whole = settled(T.max(T.min(farthest + 1, length) // size - T.max(inner, 0), 0))
    for step in T.Pipelined(whole, num_stages=2):
        visit((T.max(inner, 0) + step) * size, False)
    for step in T.serial(last - first - whole):
        number = settled(first + step + T.if_then_else(first + step < inner, 0, whole))
        visit(T.max(number, 0) * size, True)


@T.macro
def _fetch(X: Any, b: Any, head: Any, view: _View, first: Any, rows: int, masked: bool) -> Any:
    x = T.alloc_shared((rows, X.shape[3]), X.dtype)
    if masked:  # A weight of 0 would not hide a NaN in the next sequence.
        for j, d in T.Parallel(*x.shape):
            inside = first + j < view.other_length
            x[j, d] = T.if_then_else(inside, X[b, head, view.other_start + first + j, d], 0)
    else:
        T.copy(X[b, head, view.other_start + first, 0], x)
    return x


@T.macro
def _own(X: Any, b: Any, head: Any, view: _View, rows: int) -> Any:
    x = T.alloc_fragment((rows, X.shape[3]), X.dtype)
    T.copy(X[b, head, view.start + view.row, 0], x)
    return x


@T.macro
def _store(x: Any, X: Any, b: Any, head: Any, view: _View) -> None:
    for i, d in T.Parallel(*x.shape):
        if view.row + i < view.length:
            X[b, head, view.start + view.row + i, d] = x[i, d]


@T.macro
def _store_line(x: Any, X: Any, b: Any, head: Any, view: _View) -> None:
    for i in T.Parallel(x.shape[0]):
        if view.row + i < view.length:
            X[b, head, view.start + view.row + i] = x[i]


def forward(form: Form, blocks: Blocks) -> Any:
    batch, queries, keys, bounds = form.sizes()
    q_type, k_type, v_type = form.given(batch, queries, keys)
    heads, group, rows = form.heads, form.heads // form.kv_heads, blocks.own

    @T.macro
    def visit(q: Any, K: Any, V: Any, at: Any, state: Any, first: Any, masked: bool) -> None:
        s = T.alloc_fragment((rows, blocks.other), "float32")
        p = T.alloc_fragment((rows, blocks.other), form.dtype)
        k = _fetch(K, *at, first, blocks.other, False)
        v = _fetch(V, *at, first, blocks.other, masked)
        T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=_BY_ROWS)
        if masked:
            for i, j in T.Parallel(*s.shape):
                s[i, j] = T.if_then_else(at[2].sees(i, first + j), s[i, j], -T.infinity("float32"))
        softmax.take_in(s, *state)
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
        Out: form.made(batch, heads, queries, form.value_size),
        Lse: contiguous((batch, heads, queries), "float32"),
    ) -> None:
        count = _count(QStarts, queries, rows, form.is_packed)
        grid = Grid(heads, count, batch, threads=blocks.threads, is_long=form.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.place(piece, numbers)
            T.assume(_aligned(Q, K, V))
            # Under a causal mask the last blocks take longest, so they start first.
            sides, reach = ((QStarts, queries), (KStarts, keys)), (behind, ahead, aligns_ends)
            view = _view(form, count - 1 - by, rows, *sides, reach, False)
            if view.row < view.length:
                out = T.alloc_fragment((rows, form.value_size), "float32")
                top = T.alloc_fragment((rows,), "float32")
                total = T.alloc_fragment((rows,), "float32")
                state = (out, top, total, scale)
                q = _own(Q, b, h, view, rows)
                softmax.start(*state)
                _walk(partial(visit, q, K, V, (b, h // group, view), state), view, blocks)
                softmax.finish(out, total)
                for i in T.Parallel(rows):
                    top[i] = softmax.log_sum_exp(top[i], total[i], scale)
                _store(out, Out, b, h, view)
                _store_line(top, Lse, b, h, view)

    return attention


def backward(form: Form, blocks: Blocks) -> Any:
    """Blocks of queries find dQ, and then blocks of keys dK and dV, so no sum needs atomics."""
    batch, queries, keys, bounds = form.sizes()
    q_type, k_type, v_type = form.given(batch, queries, keys)
    heads, group, rows = form.heads, form.heads // form.kv_heads, blocks.own

    @T.macro
    def visit(
        own: Any, others: Any, lines: Any, sums: Any, at: Any, scale: Any, first: Any, masked: bool
    ) -> None:
        """`own` has Q and dOut, and `others` K and V, or the other way round."""
        by_keys = len(sums) == 2
        s = T.alloc_fragment((rows, blocks.other), "float32")
        dp = T.alloc_fragment((rows, blocks.other), "float32")
        p = T.alloc_fragment((rows, blocks.other), form.dtype)
        ds = T.alloc_fragment((rows, blocks.other), form.dtype)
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
        T.gemm(ds, scored, sums[0], policy=_BY_ROWS)
        if by_keys:
            T.copy(s, p)
            T.gemm(p, valued, sums[1], policy=_BY_ROWS)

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
        Out: form.made(batch, heads, queries, form.value_size),
        Lse: contiguous((batch, heads, queries), "float32"),
        dOut: form.made(batch, heads, queries, form.value_size),
        dLse: contiguous((batch, heads, queries), "float32"),
        Delta: contiguous((batch, heads, queries), "float32"),
        dQ: form.made(batch, heads, queries, form.key_size),
        dK: form.made(batch, form.kv_heads, keys, form.key_size),
        dV: form.made(batch, form.kv_heads, keys, form.value_size),
    ) -> None:
        sides, reach = ((QStarts, queries), (KStarts, keys)), (behind, ahead, aligns_ends)
        count = _count(QStarts, queries, rows, form.is_packed)
        grid = Grid(heads, count, batch, threads=blocks.threads, is_long=form.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.place(piece, numbers)
            T.assume(_aligned(Q, K, V))
            view = _view(form, count - 1 - by, rows, *sides, reach, False)
            if view.row < view.length:
                dq = T.alloc_fragment((rows, form.key_size), "float32")
                terms = T.alloc_fragment((rows, form.value_size), "float32")
                delta = T.alloc_fragment((rows,), "float32")
                own = _own(Q, b, h, view, rows), _own(dOut, b, h, view, rows)
                out = _own(Out, b, h, view, rows)
                lse = _line(Lse, b, h, view.start + view.row, rows)
                for i, d in T.Parallel(*terms.shape):
                    terms[i, d] = T.cast(out[i, d], "float32") * T.cast(own[1][i, d], "float32")
                T.reduce_sum(terms, delta, dim=1)
                for i in T.Parallel(rows):
                    delta[i] -= dLse[b, h, view.start + view.row + i]
                _store_line(delta, Delta, b, h, view)
                T.clear(dq)
                at = (b, h // group, view)
                _walk(partial(visit, own, (K, V), (lse, delta), (dq,), at, scale), view, blocks)
                _scale(dq, scale)
                _store(dq, dQ, b, h, view)

        key_count = _count(KStarts, keys, rows, form.is_packed)
        grid = Grid(form.kv_heads, key_count, batch, threads=blocks.threads, is_long=form.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.place(piece, numbers)
            T.assume(_aligned(Q, K, V))
            view = _view(form, by, rows, *sides[::-1], reach, True)
            if view.row < view.length:
                dk = T.alloc_fragment((rows, form.key_size), "float32")
                dv = T.alloc_fragment((rows, form.value_size), "float32")
                own = _own(K, b, h, view, rows), _own(V, b, h, view, rows)
                T.clear(dk)
                T.clear(dv)
                for member in T.serial(group):
                    at = (b, h * group + member, view)
                    walk = partial(visit, own, (Q, dOut), (Lse, Delta), (dk, dv), at, scale)
                    _walk(walk, view, blocks)
                for i, d in T.Parallel(*dv.shape):  # The clamp hid a NaN from dV, but not from dK.
                    dv[i, d] = T.if_then_else(T.isnan(dk[i, 0]), dk[i, 0], dv[i, d])
                _scale(dk, scale)
                _store(dk, dK, b, h, view)
                _store(dv, dV, b, h, view)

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
