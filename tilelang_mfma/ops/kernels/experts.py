"""Runs a gated MLP over routed experts, in four launches.

A slot is one choice of one token: `token * top_k + choice`. `Slots` lists them expert by expert,
and `Starts` says where each expert's begin. A tile is up to `tile.m` neighbours in that list.
"""

from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.readers import Reader
from tilelang_mfma.runtime.tuning.tiles import GemmTile

_SUMMED = 4 * 256
"""Elements in a workgroup of the last launch: four for each thread."""


@T.macro
def _list_tiles(Starts: Any, Tiles: Any, rows: int) -> None:
    """Lists each tile's expert and first place. A spare tile starts past the end."""
    experts = Starts.shape[0] - 1
    with T.Kernel(1, threads=256):
        ends = T.alloc_shared((experts,), "int32")
        for e in T.Parallel(experts):
            ends[e] = T.ceildiv(Starts[e + 1] - Starts[e], rows)
        T.cumsum(ends, dim=0)
        for e in T.Parallel(experts):
            count = T.ceildiv(Starts[e + 1] - Starts[e], rows)
            for t in T.serial(count):
                Tiles[ends[e] - count + t, 0] = e
                Tiles[ends[e] - count + t, 1] = Starts[e] + t * rows
        for step in T.serial(T.ceildiv(Tiles.shape[0] - ends[experts - 1], 256)):
            for t in T.Parallel(256):
                Tiles[ends[experts - 1] + step * 256 + t, 0] = 0
                Tiles[ends[experts - 1] + step * 256 + t, 1] = Starts[experts]


@T.macro
def _rows(
    X: Any, row_of: Any, weight: Reader, Order: Any, expert: Any, step: Any, tile: GemmTile
) -> Any:
    x = T.alloc_shared((tile.m, tile.k), X.dtype)
    for i, j in T.Parallel(tile.m, tile.k):
        at = step * tile.k + j
        if weight.is_ordered:
            x[i, j] = T.if_then_else(at < weight.k, X[row_of(i), Order[expert, at]], 0)
        else:
            x[i, j] = X[row_of(i), at]
    return x


def moe(
    gate: Reader, up: Reader, down: Reader, dtype: str, top_k: int, tile: GemmTile, is_long: bool
) -> Any:
    tokens, slots, tiles = map(T.dynamic, ("tokens", "slots", "tiles"))
    experts, inner, outer = gate.experts, gate.n, down.n
    g, u, d = gate.tensors(), up.tensors(), down.tensors()
    shape = (tile.m, tile.n)

    def token_of(Slots: Any, first: Any) -> Any:
        return lambda i: Slots[first + i] // top_k

    def counting_from(first: Any) -> Any:
        return lambda i: first + i

    @T.prim_func
    def moe(
        X: T.Tensor((tokens, gate.k), dtype),
        Gate: g[0],
        GateScales: g[1],
        GateZeros: g[2],
        GateOrder: g[3],
        Up: u[0],
        UpScales: u[1],
        UpZeros: u[2],
        UpOrder: u[3],
        Down: d[0],
        DownScales: d[1],
        DownZeros: d[2],
        DownOrder: d[3],
        Choices: T.Tensor((tokens, top_k), "int32"),
        Shares: T.Tensor((tokens, top_k), "float32"),
        Slots: T.Tensor((slots,), "int32"),
        Starts: T.Tensor((experts + 1,), "int32"),
        Tiles: T.Tensor((tiles, 2), "int32"),
        Hidden: T.Tensor((slots, inner), dtype),
        Results: T.Tensor((slots, outer), dtype),
        Y: T.Tensor((tokens, outer), dtype),
    ) -> None:
        _list_tiles(Starts, Tiles, tile.m)

        grid = PiecewiseGrid(T.ceildiv(inner, tile.n), tiles, threads=tile.threads, is_long=is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            bx, t, _ = grid.indices(piece, numbers)
            expert, first = T.max(Tiles[t, 0], 0), T.max(Tiles[t, 1], 0)
            end, column = Starts[expert + 1], bx * tile.n
            if first < end:
                gated, raised = (
                    T.alloc_fragment(shape, "float32"),
                    T.alloc_fragment(shape, "float32"),
                )
                T.clear(gated)
                T.clear(raised)
                for step in T.Pipelined(T.ceildiv(gate.k, tile.k), num_stages=tile.stages):
                    x = _rows(X, token_of(Slots, first), gate, GateOrder, expert, step, tile)
                    gate.multiply(x, gated, (Gate, GateScales, GateZeros), expert, column, step)
                    if gate.is_ordered or up.is_ordered:
                        x = _rows(X, token_of(Slots, first), up, UpOrder, expert, step, tile)
                    up.multiply(x, raised, (Up, UpScales, UpZeros), expert, column, step)
                for i, j in T.Parallel(*shape):
                    raised[i, j] *= gated[i, j] / (1 + T.exp(-gated[i, j]))
                for i, j in T.Parallel(*shape):
                    if first + i < end:
                        Hidden[first + i, column + j] = raised[i, j]

        grid = PiecewiseGrid(T.ceildiv(outer, tile.n), tiles, threads=tile.threads, is_long=is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            bx, t, _ = grid.indices(piece, numbers)
            expert, first = T.max(Tiles[t, 0], 0), T.max(Tiles[t, 1], 0)
            end, column = Starts[expert + 1], bx * tile.n
            if first < end:
                y = T.alloc_fragment(shape, "float32")
                T.clear(y)
                for step in T.Pipelined(T.ceildiv(inner, tile.k), num_stages=tile.stages):
                    x = _rows(Hidden, counting_from(first), down, DownOrder, expert, step, tile)
                    down.multiply(x, y, (Down, DownScales, DownZeros), expert, column, step)
                for i, j in T.Parallel(*shape):
                    if first + i < end:
                        Results[Slots[first + i], column + j] = y[i, j]

        grid = PiecewiseGrid(tokens, T.ceildiv(outer, _SUMMED), threads=256, is_long=is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            token, by, _ = grid.indices(piece, numbers)
            total = T.alloc_fragment((_SUMMED,), "float32")
            T.clear(total)
            for choice in T.unroll(top_k):
                for j in T.Parallel(_SUMMED):
                    chosen = Choices[token, choice]
                    result = T.cast(Results[token * top_k + choice, by * _SUMMED + j], "float32")
                    is_here = chosen >= 0 and chosen < experts
                    total[j] += T.Select(is_here, result * Shares[token, choice], T.float32(0))
            T.copy(total, Y[token, by * _SUMMED])

    return moe
