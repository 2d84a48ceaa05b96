"""Attention for one new token a sequence, on a paged cache of (pages, tokens, heads, size).

The query heads that share a key head are the rows of a tile. Several workgroups may share a
sequence, and a second launch then weighs their results by their top scores and totals.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import softmax
from tilelang_mfma.ops.kernels.grids import Grid
from tilelang_mfma.ops.kernels.strides import strided

MOST_PARTS = 256


@dataclass(frozen=True)
class Cache:
    dtype: str
    shape: tuple[int, ...]
    """Without the number of pages."""
    strides: tuple[int, ...]
    is_scaled: bool

    def tensor(self, pages: Any) -> Any:
        return strided((pages, *self.shape), self.strides, self.dtype)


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
    is_long: bool


def decode(form: Form) -> Any:
    batch, pages, width, parts = map(T.dynamic, ("batch", "pages", "width", "parts"))
    (page, kv_heads, key_size), value_size = form.keys.shape, form.value_size
    heads, group, rows, block = form.heads, form.heads // kv_heads, form.rows, form.block
    tiles, values = T.ceildiv(group, rows), form.values or form.keys
    per_entry = 1 if form.is_sparse else page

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
        Tops: T.Tensor((batch, heads, parts), "float32"),
        Totals: T.Tensor((batch, heads, parts), "float32"),
        Out: T.Tensor((batch, heads, value_size), form.dtype),
    ) -> None:
        sharers = parts if form.is_split else 1
        grid = Grid(kv_heads * tiles, sharers, batch, threads=256, is_long=form.is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            bx, part, b = grid.place(piece, numbers)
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
            factor = scale * (KScale[0] if form.keys.is_scaled else 1)

            T.copy(Q[b, head, 0], q)
            softmax.start(out, top, total)
            for step in T.Pipelined(T.min(share, blocks - part * share), num_stages=2):
                first = (part * share + step) * block
                k = gather(K, Table, b, kv_head, first, length)
                v = gather(V, Table, b, kv_head, first, length) if form.values is not None else k
                for j in T.Parallel(block):
                    listed[j] = Table[b, T.min(first + j, length - 1) // per_entry]
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, block):
                    number = listed[j] // page if form.is_sparse else listed[j]
                    exists = T.cast(number, "uint32") < T.cast(pages, "uint32")  # Not if negative.
                    seen = exists and first + j < length
                    s[i, j] = T.if_then_else(seen, s[i, j] * factor, -T.infinity("float32"))
                softmax.take_in(s, out, top, total)
                T.copy(s, p)
                T.gemm(p, v[:, :value_size], out, policy=T.GemmWarpPolicy.FullCol)
            softmax.finish(out, total)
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
                        Tops[b, head + i, part] = top[i]
                        Totals[b, head + i, part] = total[i]
        if form.is_split:
            _join(Parts, Tops, Totals, Out, form.is_long)

    return decode


_AT_ONCE, _COLUMNS = 64, 64


@T.macro
def _join(Parts: Any, Tops: Any, Totals: Any, Out: Any, is_long: bool) -> None:
    """A log-sum-exp for each part would not do: a huge top rounds its total away."""
    batch, heads, parts, size = Parts.shape
    grid = Grid(T.ceildiv(size, _COLUMNS), heads, batch, threads=256, is_long=is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, h, b = grid.place(piece, numbers)
        tops = T.alloc_fragment((1, MOST_PARTS), "float32")
        totals = T.alloc_fragment((1, MOST_PARTS), "float32")
        weights = T.alloc_shared((MOST_PARTS,), "float32")
        top = T.alloc_fragment((1,), "float32")
        total = T.alloc_fragment((1,), "float32")
        sums = T.alloc_fragment((_AT_ONCE, _COLUMNS), "float32")
        out = T.alloc_fragment((_COLUMNS,), "float32")
        for i, j in T.Parallel(1, MOST_PARTS):
            tops[i, j] = T.if_then_else(j < parts, Tops[b, h, j], -T.infinity("float32"))
            totals[i, j] = T.if_then_else(j < parts, Totals[b, h, j], 0)
        T.reduce_max(tops, top, dim=1)
        for i, j in T.Parallel(1, MOST_PARTS):
            totals[i, j] *= T.__exp(tops[i, j] - top[i])
        T.reduce_sum(totals, total, dim=1)
        for i, j in T.Parallel(1, MOST_PARTS):
            weights[j] = T.if_then_else(total[i] == 0, 0, totals[i, j] / total[i])
        T.clear(sums)
        for step in T.serial(T.ceildiv(parts, _AT_ONCE)):
            for j, d in T.Parallel(_AT_ONCE, _COLUMNS):
                at = step * _AT_ONCE + j
                sums[j, d] += weights[at] * Parts[b, h, at, bx * _COLUMNS + d]
        T.reduce_sum(sums, out, dim=0)
        T.copy(out, Out[b, h, bx * _COLUMNS])
