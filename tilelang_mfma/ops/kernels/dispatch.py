"""Gives each workgroup of a grouped GEMM its expert, and its rows of the tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels.gemm import ActivationTile, WeightTile
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.ops.kernels.routing import Routes
from tilelang_mfma.runtime.tuning.tiles import GemmTile

_SORTED = 16, 2048
"""The rows and columns that a workgroup copies into the order of the tiles."""
_NEIGHBOURS = 2
"""Tiles in a row that go to one XCD, where they are likely to share their expert's weights."""
_TALL = 64
"""Rows from which a tile's activations are worth keeping in one XCD's cache too."""


class ExpertTile(NamedTuple):
    """One workgroup's share of a grouped GEMM."""

    expert: Any
    column: Any
    first: Any
    """Its first row among the hidden values."""
    count: Any
    """Its later rows have no slot."""
    has_slot: Callable[[Any], Any]
    slot: Callable[[Any], Any]
    tokens: Callable[[Activations, Any], ActivationTile]
    """Gives its rows of the first GEMM's activations."""

    def rows(self, spec: Activations, tensors: Any) -> ActivationTile:
        """Gives its rows of the hidden values."""
        return ActivationTile(spec, tensors[0], tensors[1], self.first, self.count)

    def columns(self, spec: Weights, tensors: Any) -> WeightTile:
        return WeightTile(spec, self.expert, self.column, *tensors)

    def biased(self, y: Any, Bias: Any, i: Any, j: Any) -> Any:
        if Bias is None:
            return y[i, j]
        return y[i, j] + T.cast(Bias[self.expert, self.column + j], "float32")


@dataclass(frozen=True)
class BySlot:
    """Gives each slot a tile that has all of the few tokens, and keeps its token's row.

    Nothing is sorted, but two tokens that choose one expert both read its weights.
    """

    Choices: Any
    top_k: int
    experts: int

    def each_tile(self, body: Callable[[ExpertTile], None], n: int, tile: GemmTile) -> None:
        _each_slot(self, body, n, tile)

    def tile(self, slot: Any, column: Any, rows: int) -> ExpertTile:
        expert, token = T.max(T.cast(self.Choices[slot], "int32"), 0), slot // self.top_k

        def tokens(spec: Activations, tensors: Any) -> ActivationTile:
            return ActivationTile(spec, tensors[0], tensors[1], 0)

        return ExpertTile(
            expert, column, slot * rows, token + 1, lambda i: i == token, lambda _: slot, tokens
        )


@T.macro
def _each_slot(slots: BySlot, body: Any, n: int, tile: GemmTile) -> None:
    with T.Kernel(T.ceildiv(n, tile.n), slots.Choices.shape[0], threads=tile.threads) as (bx, t):
        if slots.Choices[t] >= 0 and slots.Choices[t] < slots.experts:
            body(slots.tile(t, bx * tile.n, tile.m))


@dataclass(frozen=True)
class ByExpert:
    """Gives each tile of the sorted slots its workgroups.

    Plain activations are gathered as they are multiplied. Quantised ones are first copied into the
    order of the tiles, since a gather would touch a cache line for each scale.
    """

    routes: Routes
    top_k: int
    xcds: int
    is_long: bool

    def each_tile(self, body: Callable[[ExpertTile], None], n: int, tile: GemmTile) -> None:
        _each_sorted_tile(self, body, n, tile)

    def sort_rows(self, x: Activations, inputs: Any, outputs: Any, rows: int) -> None:
        _sort_rows(self, x, inputs, outputs, rows)

    def tile(self, expert: Any, column: Any, first: Any, count: Any) -> ExpertTile:
        def slot(i: Any) -> Any:
            return self.routes.Slots[first + i]

        def token(i: Any) -> Any:
            """Spare rows repeat the last, which costs no further cache line."""
            return slot(T.min(i, count - 1)) // self.top_k

        def tokens(spec: Activations, tensors: Any) -> ActivationTile:
            if spec.is_quantized:
                return ActivationTile(spec, tensors[0], tensors[1], first, count)
            return ActivationTile(spec, tensors[0], None, 0, gather=token)

        return ExpertTile(expert, column, first, count, lambda i: i < count, slot, tokens)


@T.macro
def _each_sorted_tile(slots: ByExpert, body: Any, n: int, tile: GemmTile) -> None:
    """Runs the grid. Workgroups go to the XCDs in turn, so a tile's are that many apart."""
    xcds, together = (slots.xcds, _NEIGHBOURS) if tile.m >= _TALL else (1, 1)
    Tiles, band = slots.routes.Tiles, xcds * together
    sizes = band * ceil_div(n, tile.n), T.ceildiv(Tiles.shape[0], band)
    grid = PiecewiseGrid(*sizes, threads=tile.threads, is_long=slots.is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, _ = grid.indices(piece, numbers)
        t = by * band + bx % xcds * together + bx // xcds % together
        if t < slots.routes.Used[0]:
            expert, count = T.max(Tiles[t, 0], 0), T.max(Tiles[t, 1], 1)
            body(slots.tile(expert, bx // band * tile.n, t * tile.m, count))


@T.macro
def _sort_rows(slots: ByExpert, x: Activations, inputs: Any, outputs: Any, m: int) -> None:
    (Slots, Tiles, Used), (rows, widest) = slots.routes, _SORTED
    columns = min(widest, 1 << (x.scaled_k - 1).bit_length())
    groups, across = ceil_div(columns, x.group) if x.group else 1, ceil_div(x.scaled_k, columns)
    grid = PiecewiseGrid(across * m // rows, Tiles.shape[0], threads=256, is_long=slots.is_long)
    with grid.pieces() as piece, grid.kernel(piece) as indices:
        bx, t, _ = grid.indices(piece, indices)
        left, first = Tiles[t, 1] - bx // across * rows, t * m + bx // across * rows
        if t < Used[0] and left > 0:
            tokens = T.alloc_shared((rows,), "int32")
            for i in T.Parallel(rows):
                tokens[i] = Slots[first + T.min(i, left - 1)] // slots.top_k
            scales = T.alloc_fragment((rows, groups), inputs[1].dtype)
            numbers = T.alloc_fragment((rows, x.stored(columns)), x.element)
            for i, g in T.Parallel(rows, groups):
                scales[i, g] = inputs[1][x.scale_at(tokens[i], bx % across * groups + g)]
            for i, j in T.Parallel(*numbers.shape):
                numbers[i, j] = inputs[0][tokens[i], bx % across * x.stored(columns) + j]
            for i, g in T.Parallel(rows, groups):
                outputs[1][x.scale_at(first + i, bx % across * groups + g)] = scales[i, g]
            for i, j in T.Parallel(*numbers.shape):
                if i < left:
                    outputs[0][first + i, bx % across * x.stored(columns) + j] = numbers[i, j]
