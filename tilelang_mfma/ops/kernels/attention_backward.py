"""Computes the gradients of flash attention."""

from functools import partial
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import softmax
from tilelang_mfma.ops.kernels.blocks import (
    BY_ROWS,
    AttentionSpec,
    Blocks,
    aligned,
    count_blocks,
    fetch,
    find_visible,
    load_own,
    store,
    store_line,
    walk,
)
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.strides import contiguous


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
        scored = fetch(others[0], *at, first, blocks.other, masked)
        valued = fetch(others[1], *at, first, blocks.other, masked)
        if by_keys:
            lse = _line(lines[0], *at[:2], at[2].other_start + first, blocks.other)
            delta = _line(lines[1], *at[:2], at[2].other_start + first, blocks.other)
        else:
            lse, delta = lines
        T.gemm(own[0], scored, s, transpose_B=True, clear_accum=True, policy=BY_ROWS)
        T.gemm(own[1], valued, dp, transpose_B=True, clear_accum=True, policy=BY_ROWS)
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
        T.gemm(ds, scored, gradients[0], policy=BY_ROWS)
        if by_keys:
            T.copy(s, p)
            T.gemm(p, valued, gradients[1], policy=BY_ROWS)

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
        count = count_blocks(QStarts, queries, rows, spec.is_packed)
        grid = PiecewiseGrid(heads, count, batch, threads=blocks.threads, is_long=spec.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.indices(piece, numbers)
            T.assume(aligned(Q, K, V))
            visible = find_visible(spec, count - 1 - by, rows, *sides, reach, False)
            if visible.row < visible.length:
                dq = T.alloc_fragment((rows, spec.head_dim), "float32")
                terms = T.alloc_fragment((rows, spec.value_size), "float32")
                delta = T.alloc_fragment((rows,), "float32")
                own = load_own(Q, b, h, visible, rows), load_own(dOut, b, h, visible, rows)
                out = load_own(Out, b, h, visible, rows)
                lse = _line(Lse, b, h, visible.start + visible.row, rows)
                for i, d in T.Parallel(*terms.shape):
                    terms[i, d] = T.cast(out[i, d], "float32") * T.cast(own[1][i, d], "float32")
                T.reduce_sum(terms, delta, dim=1)
                for i in T.Parallel(rows):
                    delta[i] -= dLse[b, h, visible.start + visible.row + i]
                store_line(delta, Delta, b, h, visible)
                T.clear(dq)
                at = (b, h // group, visible)
                walk(partial(visit, own, (K, V), (lse, delta), (dq,), at, scale), visible, blocks)
                _scale(dq, scale)
                store(dq, dQ, b, h, visible)

        key_count = count_blocks(KStarts, keys, rows, spec.is_packed)
        grid = PiecewiseGrid(
            spec.kv_heads, key_count, batch, threads=blocks.threads, is_long=spec.is_long
        )
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.indices(piece, numbers)
            T.assume(aligned(Q, K, V))
            visible = find_visible(spec, by, rows, *sides[::-1], reach, True)
            if visible.row < visible.length:
                dk = T.alloc_fragment((rows, spec.head_dim), "float32")
                dv = T.alloc_fragment((rows, spec.value_size), "float32")
                own = load_own(K, b, h, visible, rows), load_own(V, b, h, visible, rows)
                T.clear(dk)
                T.clear(dv)
                for member in T.serial(group):
                    at = (b, h * group + member, visible)
                    each = partial(visit, own, (Q, dOut), (Lse, Delta), (dk, dv), at, scale)
                    walk(each, visible, blocks)
                for i, d in T.Parallel(*dv.shape):  # The clamp hid a NaN from dV, but not from dK.
                    dv[i, d] = T.if_then_else(T.isnan(dk[i, 0]), dk[i, 0], dv[i, d])
                _scale(dk, scale)
                store(dk, dK, b, h, visible)
                store(dv, dV, b, h, visible)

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
