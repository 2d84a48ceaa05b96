"""Computes Y = X @ W.T + Bias and W's gradient. A second launch reduces a split K, in order."""

from functools import partial
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.gemm import ActivationTile, WeightTile, multiply
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.ops.kernels.strides import contiguous
from tilelang_mfma.runtime.tuning.tiles import GemmTile

_PANEL = 8
"""Tiles across a panel of `T.use_swizzle`. Not measured: no model here sees the L2 cache."""
_SUMMED = 4 * 256
"""Elements in a workgroup of the reduction: four for each thread."""


@T.macro
def _tiled(product: Any, Bias: Any, Parts: Any, Y: Any, tile: GemmTile, is_long: bool) -> None:
    """Stores `product(row, column, part of K)` for each tile. `Bias` may be None."""
    m, n = Y.shape
    grid = PiecewiseGrid(
        T.ceildiv(n, tile.n),
        T.ceildiv(m, tile.m),
        tile.split_k,
        threads=tile.threads,
        is_long=is_long,
    )
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, part = grid.indices(piece, numbers)
        T.use_swizzle(_PANEL, enable=tile.m >= 128)
        y = product(by * tile.m, bx * tile.n, part)
        if tile.split_k > 1:
            T.copy(y, Parts[part, by * tile.m, bx * tile.n])
        else:
            if Bias is not None:
                for i, j in T.Parallel(tile.m, tile.n):
                    y[i, j] += T.cast(Bias[bx * tile.n + j], "float32")
            T.copy(y, Y[by * tile.m, bx * tile.n])
    if tile.split_k > 1:
        _reduce(Bias, Parts, Y, tile.split_k, min(_SUMMED, 1 << (int(n) - 1).bit_length()), is_long)


@T.macro
def _reduce(Bias: Any, Parts: Any, Y: Any, parts: int, columns: int, is_long: bool) -> None:
    rows = _SUMMED // columns
    m, n = Y.shape
    grid = PiecewiseGrid(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=256, is_long=is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, _ = grid.indices(piece, numbers)
        for i, j in T.Parallel(rows, columns):
            Y[by * rows + i, bx * columns + j] = _total(
                Bias, Parts, parts, by * rows + i, bx * columns + j
            )


def _total(Bias: Any, Parts: Any, parts: int, row: Any, column: Any) -> Any:
    terms = [Parts[part, row, column] for part in range(parts)]
    terms += [] if Bias is None else [T.cast(Bias[column], "float32")]
    return sum(terms[1:], terms[0])


def linear(x: Activations, weight: Weights, has_bias: bool, tile: GemmTile, is_long: bool) -> Any:
    m, n = T.dynamic("rows"), weight.n
    x_types, w_types = x.tensors(m), weight.tensors()

    def product(inputs: Any, weights: Any, row: Any, column: Any, part: Any) -> Any:
        columns = WeightTile(weight, 0, column, *weights)
        return multiply(ActivationTile(x, inputs[0], inputs[1], row), [columns], tile, part)[0]

    @T.prim_func
    def linear(
        X: x_types[0],
        XScales: x_types[1],
        W: w_types[0],
        WScales: w_types[1],
        Zeros: w_types[2],
        Bias: T.Tensor((n,), x.dtype),
        Parts: contiguous((tile.split_k, m, n), "float32"),
        Y: T.Tensor((m, n), x.dtype),
    ) -> None:
        of_tile = partial(product, (X, XScales), (W, WScales, Zeros))
        _tiled(of_tile, Bias if has_bias else None, Parts, Y, tile, is_long)

    return linear


def weight_gradient(n: int, k: int, dtype: str, tile: GemmTile) -> Any:
    """Makes the kernel for dW = dY.T @ X."""
    m = T.dynamic("rows")

    @T.macro
    def product(dY: Any, X: Any, row: Any, column: Any, part: Any) -> Any:
        steps = T.ceildiv(m, tile.k * tile.split_k)
        dy = T.alloc_shared((tile.k, tile.m), dtype)
        x = T.alloc_shared((tile.k, tile.n), dtype)
        dw = T.alloc_fragment((tile.m, tile.n), "float32")
        T.clear(dw)
        for step in T.Pipelined(steps, num_stages=tile.stages):
            T.copy(dY[(part * steps + step) * tile.k, row], dy)
            T.copy(X[(part * steps + step) * tile.k, column], x)
            T.gemm(dy, x, dw, transpose_A=True)
        return dw

    @T.prim_func
    def weight_gradient(
        dY: T.Tensor((m, n), dtype),
        X: T.Tensor((m, k), dtype),
        Parts: contiguous((tile.split_k, n, k), "float32"),
        dW: T.Tensor((n, k), dtype),
    ) -> None:
        _tiled(partial(product, dY, X), None, Parts, dW, tile, False)

    return weight_gradient
