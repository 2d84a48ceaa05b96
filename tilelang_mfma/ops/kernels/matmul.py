"""Y = X @ W.T + Bias, and the gradient of W. A split K is summed in order, by a second launch."""

from functools import partial
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.grids import Grid
from tilelang_mfma.ops.kernels.readers import Reader, Tile
from tilelang_mfma.ops.kernels.strides import contiguous

_PANEL = 8
_SUMMED = 1024


@T.macro
def _product(add: Any, Bias: Any, Parts: Any, Y: Any, k: Any, tile: Tile, is_long: bool) -> None:
    """`add(y, row, column, step)` makes one trip. `Bias` may be None."""
    m, n = Y.shape
    steps = T.ceildiv(k, tile.depth * tile.parts)
    grid = Grid(
        T.ceildiv(n, tile.columns),
        T.ceildiv(m, tile.rows),
        tile.parts,
        threads=tile.threads,
        is_long=is_long,
    )
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, part = grid.place(piece, numbers)
        y = T.alloc_fragment((tile.rows, tile.columns), "float32")
        T.use_swizzle(_PANEL, enable=tile.rows >= 128)
        T.clear(y)
        for step in T.Pipelined(steps, num_stages=tile.stages):
            add(y, by * tile.rows, bx * tile.columns, part * steps + step)
        if tile.parts > 1:
            T.copy(y, Parts[part, by * tile.rows, bx * tile.columns])
        else:
            if Bias is not None:
                for i, j in T.Parallel(tile.rows, tile.columns):
                    y[i, j] += T.cast(Bias[bx * tile.columns + j], "float32")
            T.copy(y, Y[by * tile.rows, bx * tile.columns])
    if tile.parts > 1:
        _sum(Bias, Parts, Y, tile.parts, min(_SUMMED, 1 << (int(n) - 1).bit_length()), is_long)


@T.macro
def _sum(Bias: Any, Parts: Any, Y: Any, parts: int, columns: int, is_long: bool) -> None:
    rows = _SUMMED // columns
    m, n = Y.shape
    grid = Grid(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=256, is_long=is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, _ = grid.place(piece, numbers)
        for i, j in T.Parallel(rows, columns):
            Y[by * rows + i, bx * columns + j] = _total(
                Bias, Parts, parts, by * rows + i, bx * columns + j
            )


def _total(Bias: Any, Parts: Any, parts: int, row: Any, column: Any) -> Any:
    terms = [Parts[part, row, column] for part in range(parts)]
    terms += [] if Bias is None else [T.cast(Bias[column], "float32")]
    return sum(terms[1:], terms[0])


def linear(weight: Reader, dtype: str, has_bias: bool, tile: Tile, is_long: bool) -> Any:
    m, n, k = T.dynamic("rows"), weight.n, weight.k
    w_type, scales_type, zeros_type, _ = weight.tensors()

    @T.macro
    def add(X: Any, tensors: Any, y: Any, row: Any, column: Any, step: Any) -> None:
        x = T.alloc_shared((tile.rows, tile.depth), dtype)
        T.copy(X[row, step * tile.depth], x)
        weight.multiply(x, y, tensors, 0, column, step)

    @T.prim_func
    def linear(
        X: T.Tensor((m, k), dtype),
        W: w_type,
        Scales: scales_type,
        Zeros: zeros_type,
        Bias: T.Tensor((n,), dtype),
        Parts: contiguous((tile.parts, m, n), "float32"),
        Y: T.Tensor((m, n), dtype),
    ) -> None:
        trip = partial(add, X, (W, Scales, Zeros))
        _product(trip, Bias if has_bias else None, Parts, Y, k, tile, is_long)

    return linear


def weight_gradient(n: int, k: int, dtype: str, tile: Tile) -> Any:
    """dW = dY.T @ X."""
    m = T.dynamic("rows")

    @T.macro
    def add(dY: Any, X: Any, dw: Any, row: Any, column: Any, step: Any) -> None:
        dy = T.alloc_shared((tile.depth, tile.rows), dtype)
        x = T.alloc_shared((tile.depth, tile.columns), dtype)
        T.copy(dY[step * tile.depth, row], dy)
        T.copy(X[step * tile.depth, column], x)
        T.gemm(dy, x, dw, transpose_A=True)

    @T.prim_func
    def weight_gradient(
        dY: T.Tensor((m, n), dtype),
        X: T.Tensor((m, k), dtype),
        Parts: contiguous((tile.parts, n, k), "float32"),
        dW: T.Tensor((n, k), dtype),
    ) -> None:
        _product(partial(add, dY, X), None, Parts, dW, m, tile, False)

    return weight_gradient
