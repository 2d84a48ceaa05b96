"""Attends from one new token a sequence to a paged cache of (pages, tokens, heads, head_dim).

The query heads that share a key head are the rows of a tile. Several workgroups may share a
sequence, as in flash decoding. A second launch then weighs their results by their row maxima,
`Tops`, and their row sums, `Totals`.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import softmax
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.strides import strided

THREADS = 256
MOST_PARTS = THREADS
"""Of one sequence. The second launch has a thread for each."""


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
class DecodeSpec:
    """All that a kernel is compiled for."""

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


def decode(spec: DecodeSpec) -> Any:
    batch, pages, width, parts = map(T.dynamic, ("batch", "pages", "width", "parts"))
    (page, kv_heads, head_dim), value_size = spec.keys.shape, spec.value_size
    heads, group, rows, block = spec.heads, spec.heads // kv_heads, spec.rows, spec.block
    tiles, values = T.ceildiv(group, rows), spec.values or spec.keys
    per_entry = 1 if spec.is_sparse else page

    @T.macro
    def gather(X: Any, Table: Any, b: Any, head: Any, first: Any, length: Any) -> Any:
        x = T.alloc_shared((block, X.shape[3]), spec.dtype)
        for j, d in T.Parallel(*x.shape):
            t = T.min(first + j, length - 1)  # What follows the last token may be NaN.
            if spec.is_sparse:
                x[j, d] = X[Table[b, t] // page, Table[b, t] % page, head, d]
            else:
                x[j, d] = X[Table[b, t // page], t % page, head, d]
        return x

    @T.prim_func
    def decode(
        Q: T.Tensor((batch, heads, head_dim), spec.dtype),
        K: spec.keys.tensor(pages),
        V: values.tensor(pages),
        Table: T.Tensor((batch, width), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        KScale: T.Tensor((1,), "float32"),
        VScale: T.Tensor((1,), "float32"),
        scale: T.float32,
        Parts: T.Tensor((batch, heads, parts, value_size), "float32"),
        Tops: T.Tensor((batch, heads, parts), "float32"),
        Totals: T.Tensor((batch, heads, parts), "float32"),
        Out: T.Tensor((batch, heads, value_size), spec.dtype),
    ) -> None:
        sharers = parts if spec.is_split else 1
        grid = PiecewiseGrid(
            kv_heads * tiles, sharers, batch, threads=THREADS, is_long=spec.is_long
        )
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            bx, part, b = grid.indices(piece, numbers)
            q = T.alloc_fragment((rows, head_dim), spec.dtype)
            s = T.alloc_fragment((rows, block), "float32")
            p = T.alloc_shared((rows, block), spec.dtype)
            listed = T.alloc_fragment((block,), "int32")
            out = T.alloc_fragment((rows, value_size), "float32")
            row_max = T.alloc_fragment((rows,), "float32")
            row_sum = T.alloc_fragment((rows,), "float32")
            kv_head, member = bx // tiles, bx % tiles * rows
            head = kv_head * group + member
            length = width if spec.is_sparse else T.max(T.min(Lengths[b], width * page), 0)
            blocks = T.ceildiv(length, block)
            share = T.ceildiv(blocks, sharers)
            factor = scale * (KScale[0] if spec.keys.is_scaled else 1)

            T.copy(Q[b, head, 0], q)
            softmax.initialize(out, row_max, row_sum)
            for step in T.Pipelined(T.min(share, blocks - part * share), num_stages=2):
                first = (part * share + step) * block
                k = gather(K, Table, b, kv_head, first, length)
                v = gather(V, Table, b, kv_head, first, length) if spec.values is not None else k
                for j in T.Parallel(block):
                    listed[j] = Table[b, T.min(first + j, length - 1) // per_entry]
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, block):
                    number = listed[j] // page if spec.is_sparse else listed[j]
                    exists = T.cast(number, "uint32") < T.cast(pages, "uint32")  # Not if negative.
                    seen = exists and first + j < length
                    s[i, j] = T.if_then_else(seen, s[i, j] * factor, -T.infinity("float32"))
                softmax.update(s, out, row_max, row_sum)
                T.copy(s, p)
                T.gemm(p, v[:, :value_size], out, policy=T.GemmWarpPolicy.FullCol)
            softmax.normalize(out, row_sum)
            if values.is_scaled:
                for i, d in T.Parallel(rows, value_size):
                    out[i, d] *= VScale[0]
            for i, d in T.Parallel(rows, value_size):
                if member + i < group:
                    if spec.is_split:
                        Parts[b, head + i, part, d] = out[i, d]
                    else:
                        Out[b, head + i, d] = out[i, d]
            if spec.is_split:
                for i in T.Parallel(rows):
                    if member + i < group:
                        Tops[b, head + i, part] = row_max[i]
                        Totals[b, head + i, part] = row_sum[i]
        if spec.is_split:
            _combine(Parts, Tops, Totals, Out, spec.is_long)

    return decode


_AT_ONCE, _COLUMNS = 64, 64


@T.macro
def _combine(Parts: Any, Tops: Any, Totals: Any, Out: Any, is_long: bool) -> None:
    """Combines the parts. A log-sum-exp for each would let a huge maximum round its sum away."""
    batch, heads, parts, size = Parts.shape
    grid = PiecewiseGrid(T.ceildiv(size, _COLUMNS), heads, batch, threads=THREADS, is_long=is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, h, b = grid.indices(piece, numbers)
        maxima = T.alloc_fragment((1, MOST_PARTS), "float32")
        sums = T.alloc_fragment((1, MOST_PARTS), "float32")
        weights = T.alloc_shared((MOST_PARTS,), "float32")
        row_max = T.alloc_fragment((1,), "float32")
        row_sum = T.alloc_fragment((1,), "float32")
        accumulator = T.alloc_fragment((_AT_ONCE, _COLUMNS), "float32")
        out = T.alloc_fragment((_COLUMNS,), "float32")
        for i, j in T.Parallel(1, MOST_PARTS):
            maxima[i, j] = T.if_then_else(j < parts, Tops[b, h, j], -T.infinity("float32"))
            sums[i, j] = T.if_then_else(j < parts, Totals[b, h, j], 0)
        T.reduce_max(maxima, row_max, dim=1)
        for i, j in T.Parallel(1, MOST_PARTS):
            sums[i, j] *= T.__exp(maxima[i, j] - row_max[i])
        T.reduce_sum(sums, row_sum, dim=1)
        for i, j in T.Parallel(1, MOST_PARTS):
            weights[j] = T.if_then_else(row_sum[i] == 0, 0, sums[i, j] / row_sum[i])
        T.clear(accumulator)
        for step in T.serial(T.ceildiv(parts, _AT_ONCE)):
            for j, d in T.Parallel(_AT_ONCE, _COLUMNS):
                at = step * _AT_ONCE + j
                accumulator[j, d] += weights[at] * Parts[b, h, at, bx * _COLUMNS + d]
        T.reduce_sum(accumulator, out, dim=0)
        T.copy(out, Out[b, h, bx * _COLUMNS])
