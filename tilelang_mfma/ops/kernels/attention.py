"""Computes flash attention."""

from functools import partial
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import softmax
from tilelang_mfma.ops.kernels.blocks import (
    BY_ROWS,
    AttentionSpec,
    Blocks,
    Visible,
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
from tilelang_mfma.ops.kernels.variants import Variant, first_masked_key


def forward(spec: AttentionSpec, blocks: Blocks, variant: Variant) -> Any:
    batch, queries, keys, bounds = spec.sizes()
    q_type, k_type, v_type = spec.input_types(batch, queries, keys)
    heads, group, rows = spec.heads, spec.heads // spec.kv_heads, blocks.own

    @T.macro
    def visit(
        q: Any, K: Any, V: Any, at: Any, logit: Any, state: Any, first: Any, masked: bool
    ) -> None:
        s = T.alloc_fragment((rows, blocks.other), "float32")
        p = T.alloc_fragment((rows, blocks.other), spec.dtype)
        k = fetch(K, *at, first, blocks.other, False)
        v = fetch(V, *at, first, blocks.other, masked)
        T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=BY_ROWS)
        if variant.changes_logits:
            for i, j in T.Parallel(*s.shape):
                s[i, j] = logit(s[i, j], i, first + j)
        if masked:
            for i, j in T.Parallel(*s.shape):
                s[i, j] = T.if_then_else(at[2].sees(i, first + j), s[i, j], -T.infinity("float32"))
        softmax.update(s, *state)
        T.copy(s, p)
        T.gemm(p, v, state[0], policy=BY_ROWS)

    def hooks(Mask: Any, b: Any, h: Any, visible: Visible, scale: Any, softcap: Any) -> Any:
        def logit(score: Any, i: Any, key: Any) -> Any:
            column = key - first_masked_key(Mask, visible.other_length) if spec.is_packed else key
            capped = variant.capped(score * scale, softcap)
            masked = variant.masked(capped, Mask[b, h, visible.start + visible.row + i, column])
            is_partial = spec.is_packed and variant.mask_dtype is not None
            return T.if_then_else(column < 0, capped, masked) if is_partial else masked

        return logit

    @T.prim_func
    def attention(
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
        Out: spec.output_type(batch, heads, queries, spec.value_size),
        Lse: contiguous((batch, heads, queries), "float32"),
    ) -> None:
        count = count_blocks(QStarts, queries, rows, spec.is_packed)
        grid = PiecewiseGrid(heads, count, batch, threads=blocks.threads, is_long=spec.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            h, by, b = grid.indices(piece, numbers)
            T.assume(aligned(Q, K, V))
            # Under a causal mask the last blocks take longest, so they start first.
            sides, reach = ((QStarts, queries), (KStarts, keys)), (behind, ahead, aligns_ends)
            visible = find_visible(spec, count - 1 - by, rows, *sides, reach, False)
            if visible.row < visible.length:
                out = T.alloc_fragment((rows, spec.value_size), "float32")
                row_max = T.alloc_fragment((rows,), "float32")
                row_sum = T.alloc_fragment((rows,), "float32")
                state = (out, row_max, row_sum, None if variant.changes_logits else scale)
                q = load_own(Q, b, h, visible, rows)
                softmax.initialize(*state)
                at, logit = (b, h // group, visible), hooks(Mask, b, h, visible, scale, softcap)
                walk(partial(visit, q, K, V, at, logit, state), visible, blocks)
                if not variant.changes_logits:
                    for i in T.Parallel(rows):
                        row_max[i] *= scale
                if variant.sinks_dtype is not None:
                    softmax.add_sinks(out, row_max, row_sum, lambda _: Sinks[h])
                softmax.normalize(out, row_sum)
                for i in T.Parallel(rows):
                    row_max[i] = softmax.log_sum_exp(row_max[i], row_sum[i])
                store(out, Out, b, h, visible)
                store_line(row_max, Lse, b, h, visible)

    return attention
