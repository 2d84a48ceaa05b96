"""The kernels that `doctor --bench` times. The package is installed without `examples/`."""

# mypy: disable-error-code="valid-type, index"

import math
from typing import Any

import tilelang.language as T

_ROWS, _KEYS = 128, 64


def linear(m: int, n: int, k: int, dtype: str, tile: tuple[int, int, int], threads: int) -> Any:
    rows, columns, depth = tile
    x_type, w_type, y_type = (T.Tensor(shape, dtype) for shape in ((m, k), (n, k), (m, n)))

    @T.prim_func
    def linear(X: x_type, W: w_type, Y: y_type) -> None:
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=threads) as (bx, by):
            x, w = T.alloc_shared((rows, depth), dtype), T.alloc_shared((columns, depth), dtype)
            y = T.alloc_fragment((rows, columns), "float32")
            T.clear(y)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
                T.copy(X[by * rows, step * depth], x)
                T.copy(W[bx * columns, step * depth], w)
                T.gemm(x, w, y, transpose_B=True)
            T.copy(y, Y[by * rows, bx * columns])

    return linear


def attention(heads: int, tokens: int, head_dim: int) -> Any:
    """Makes attention with an online softmax. `tokens` is a multiple of 128."""
    dtype, scale = "bfloat16", math.log2(math.e) / math.sqrt(head_dim)
    q_type, k_type, v_type, out_type = (
        T.Tensor((1, heads, tokens, head_dim), dtype) for _ in range(4)
    )

    @T.prim_func
    def attention(Q: q_type, K: k_type, V: v_type, Out: out_type) -> None:
        with T.Kernel(tokens // _ROWS, heads, threads=256) as (block, head):
            q = T.alloc_fragment((_ROWS, head_dim), dtype)
            k = T.alloc_shared((_KEYS, head_dim), dtype)
            v = T.alloc_shared((_KEYS, head_dim), dtype)
            scores = T.alloc_fragment((_ROWS, _KEYS), "float32")
            weights = T.alloc_fragment((_ROWS, _KEYS), dtype)
            out = T.alloc_fragment((_ROWS, head_dim), "float32")
            row_max = T.alloc_fragment((_ROWS,), "float32")
            decay = T.alloc_fragment((_ROWS,), "float32")
            part = T.alloc_fragment((_ROWS,), "float32")
            row_sum = T.alloc_fragment((_ROWS,), "float32")
            T.copy(Q[0, head, block * _ROWS : (block + 1) * _ROWS, :], q)
            T.fill(row_max, -T.infinity("float32"))
            T.clear(row_sum)
            T.clear(out)
            for step in T.Pipelined(tokens // _KEYS, num_stages=2):
                T.copy(K[0, head, step * _KEYS : (step + 1) * _KEYS, :], k)
                T.copy(V[0, head, step * _KEYS : (step + 1) * _KEYS, :], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.copy(row_max, decay)
                T.reduce_max(scores, row_max, clear=False)
                for i, j in T.Parallel(_ROWS, _KEYS):
                    scores[i, j] = T.exp2(scores[i, j] * scale - row_max[i] * scale)
                T.reduce_sum(scores, part)
                for i in T.Parallel(_ROWS):
                    decay[i] = T.exp2((decay[i] - row_max[i]) * scale)
                    row_sum[i] = row_sum[i] * decay[i] + part[i]
                for i, j in T.Parallel(_ROWS, head_dim):
                    out[i, j] *= decay[i]
                T.copy(scores, weights)
                T.gemm(weights, v, out)
            for i, j in T.Parallel(_ROWS, head_dim):
                Out[0, head, block * _ROWS + i, j] = out[i, j] / row_sum[i]

    return attention
