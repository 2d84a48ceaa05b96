"""Attention for one new token a sequence, on a paged cache of (pages, tokens, heads, size).

The query heads that share a key head are the rows of a tile. Several workgroups may share a
sequence, and a second launch then weighs their results by their log-sum-exps.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import softmax

MOST_PARTS = 256


@dataclass(frozen=True)
class Cache:
    dtype: str
    shape: tuple[int, ...]
    """Without the number of pages."""
    strides: tuple[int, ...]
    is_scaled: bool

    def tensor(self, pages: Any) -> Any:
        return T.StridedTensor((pages, *self.shape), self.strides, self.dtype)


@dataclass(frozen=True)
class Form:
    dtype: str
    heads: int
    keys: Cache
    values: Cache | None
    """None where each key starts with its value."""
    value_size: int
    is_sparse: bool
    """The table then lists rows of the cache, not pages, and there are no lengths."""
    rows: int
    block: int
    is_split: bool


def decode(form: Form) -> Any:
    batch, pages, width, parts = map(T.dynamic, ("batch", "pages", "width", "parts"))
    (page, kv_heads, key_size), value_size = form.keys.shape, form.value_size
    heads, group, rows, block = form.heads, form.heads // kv_heads, form.rows, form.block
    tiles, values = T.ceildiv(group, rows), form.values or form.keys

    @T.macro
    def gather(X: Any, Table: Any, b: Any, head: Any, first: Any, length: Any) -> Any:
        x = T.alloc_shared((block, X.shape[3]), form.dtype)
        for j, d in T.Parallel(*x.shape):
            t = T.min(first + j, length - 1)  # What follows the last token may be NaN.
            if form.is_sparse:
                x[j, d] = X[Table[b, t] // page, Table[b, t] % page, head, d]
            else:
                x[j, d] = X[Table[b, t // page], t % page, head, d]
        return x

    @T.prim_func
    def decode(
        Q: T.Tensor((batch, heads, key_size), form.dtype),
        K: form.keys.tensor(pages),
        V: values.tensor(pages),
        Table: T.Tensor((batch, width), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        KScale: T.Tensor((1,), "float32"),
        VScale: T.Tensor((1,), "float32"),
        scale: T.float32,
        Parts: T.Tensor((batch, heads, parts, value_size), "float32"),
        Lses: T.Tensor((batch, heads, parts), "float32"),
        Out: T.Tensor((batch, heads, value_size), form.dtype),
    ) -> None:
        sharers = parts if form.is_split else 1
        with T.Kernel(kv_heads * tiles, sharers, batch, threads=256) as (bx, part, b):
            q = T.alloc_fragment((rows, key_size), form.dtype)
            s = T.alloc_fragment((rows, block), "float32")
            p = T.alloc_shared((rows, block), form.dtype)
            listed = T.alloc_fragment((block,), "int32")
            out = T.alloc_fragment((rows, value_size), "float32")
            top = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            kv_head, member = bx // tiles, bx % tiles * rows
            head = kv_head * group + member
            length = width if form.is_sparse else T.max(T.min(Lengths[b], width * page), 0)
            blocks = T.ceildiv(length, block)
            share = T.ceildiv(blocks, sharers)
            factor = scale * softmax.LOG2_E * (KScale[0] if form.keys.is_scaled else 1)

            T.copy(Q[b, head, 0], q)
            softmax.start(out, top, total)
            for step in T.Pipelined(T.min(share, blocks - part * share), num_stages=2):
                first = (part * share + step) * block
                k = gather(K, Table, b, kv_head, first, length)
                v = gather(V, Table, b, kv_head, first, length) if form.values else k
                if form.is_sparse:
                    T.copy(Table[b, first], listed)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, block):
                    exists = not form.is_sparse or (listed[j] >= 0 and listed[j] // page < pages)
                    seen = exists and first + j < length
                    s[i, j] = T.if_then_else(seen, s[i, j] * factor, -T.infinity("float32"))
                softmax.take_in(s, out, top, total, 1)
                T.copy(s, p)
                T.gemm(p, v[:, :value_size], out, policy=T.GemmWarpPolicy.FullCol)
            softmax.finish(out, top, total, 1)
            if values.is_scaled:
                for i, d in T.Parallel(rows, value_size):
                    out[i, d] *= VScale[0]
            for i, d in T.Parallel(rows, value_size):
                if member + i < group:
                    if form.is_split:
                        Parts[b, head + i, part, d] = out[i, d]
                    else:
                        Out[b, head + i, d] = out[i, d]
            if form.is_split:
                for i in T.Parallel(rows):
                    if member + i < group:
                        Lses[b, head + i, part] = top[i]
        if form.is_split:
            _join(Parts, Lses, Out)

    return decode


_AT_ONCE, _COLUMNS = 64, 64


@T.macro
def _join(Parts: Any, Lses: Any, Out: Any) -> None:
    batch, heads, parts, size = Parts.shape
    with T.Kernel(T.ceildiv(size, _COLUMNS), heads, batch, threads=256) as (bx, h, b):
        lses = T.alloc_fragment((1, MOST_PARTS), "float32")
        weights = T.alloc_shared((MOST_PARTS,), "float32")
        top = T.alloc_fragment((1,), "float32")
        total = T.alloc_fragment((1,), "float32")
        sums = T.alloc_fragment((_AT_ONCE, _COLUMNS), "float32")
        out = T.alloc_fragment((_COLUMNS,), "float32")
        for i, j in T.Parallel(1, MOST_PARTS):
            lses[i, j] = T.if_then_else(j < parts, Lses[b, h, j], -T.infinity("float32"))
        T.fill(top, softmax.LOWEST)
        T.reduce_max(lses, top, dim=1, clear=False)
        for i, j in T.Parallel(1, MOST_PARTS):
            lses[i, j] = T.exp(lses[i, j] - top[i])
        T.reduce_sum(lses, total, dim=1)
        for i, j in T.Parallel(1, MOST_PARTS):
            weights[j] = T.if_then_else(total[i] == 0, 0, lses[i, j] / total[i])
        T.clear(sums)
        for step in T.serial(T.ceildiv(parts, _AT_ONCE)):
            for j, d in T.Parallel(_AT_ONCE, _COLUMNS):
                at = step * _AT_ONCE + j
                sums[j, d] += weights[at] * Parts[b, h, at, bx * _COLUMNS + d]
        T.reduce_sum(sums, out, dim=0)
        T.copy(out, Out[b, h, bx * _COLUMNS])
