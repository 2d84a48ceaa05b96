"""Computes the chunked K·Kᵀ step of gated linear attention."""

from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import sequences
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.softmax import LOG2_E
from tilelang_mfma.ops.kernels.strides import contiguous


def chunk_kkt(
    heads: int,
    value_heads: int,
    size: int,
    chunk: int = 64,
    is_packed: bool = False,
    is_gated: bool = True,
    dtype: str = "bfloat16",
    beta_dtype: str = "bfloat16",
    is_long: bool = False,
    depth: int = 64,
    num_stages: int = 2,
) -> Any:
    """Makes the kernel. `G` is None unless it is gated, and `Starts` unless it is packed."""
    batch, tokens, bounds = map(T.dynamic, ("batch", "tokens", "bounds"))

    @T.prim_func
    def chunk_kkt(
        Keys: contiguous((batch, tokens, heads, size), dtype),
        Beta: contiguous((batch, tokens, value_heads), beta_dtype),
        G: contiguous((batch, tokens, value_heads), "float32"),
        Starts: T.Tensor((bounds,), "int32"),
        A: contiguous((batch, tokens, value_heads, chunk), "float32"),
    ) -> None:
        count = (
            sequences.most_blocks(tokens, Starts, chunk) if is_packed else T.ceildiv(tokens, chunk)
        )
        grid = PiecewiseGrid(count, value_heads, batch, threads=256, is_long=is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            number, h, b = grid.indices(piece, numbers)
            k = T.alloc_shared((chunk, depth), dtype)
            g = T.alloc_shared((chunk,), "float32")
            beta = T.alloc_fragment((chunk,), "float32")
            a = T.alloc_fragment((chunk, chunk), "float32")
            if is_packed:
                sequence, row = sequences.find_block(Starts, number, chunk)
                start, length = sequences.extent(Starts, sequence, tokens)
            else:
                row, start, length = number * chunk, 0, tokens
            first, head = start + row, h // (value_heads // heads)

            if row < length:
                T.copy(Beta[b, first : first + chunk, h], beta)
                if is_gated:
                    T.copy(G[b, first : first + chunk, h], g)
                T.clear(a)
                for step in T.Pipelined(T.ceildiv(size, depth), num_stages=num_stages):
                    at = step * depth
                    T.copy(Keys[b, first : first + chunk, head, at : at + depth], k)
                    T.gemm(k, k, a, transpose_B=True)
                for i, j in T.Parallel(chunk, chunk):
                    gate = T.exp2((g[i] - g[j]) * LOG2_E) if is_gated else 1
                    # Above the diagonal the gate may be infinite, and 0 times that would be NaN.
                    a[i, j] = T.if_then_else(i > j, beta[i] * a[i, j] * gate, 0)
                for i, j in T.Parallel(chunk, chunk):
                    if row + i < length:
                        A[b, first + i, h, j] = a[i, j]

    return chunk_kkt
