"""Runs a gated MLP over routed experts, and its backward pass.

Each deals the slots into tiles, runs two grouped GEMMs on those, and adds up each token's results.
The hidden values between the GEMMs lie in the order of the tiles.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels import quantize
from tilelang_mfma.ops.kernels.dispatch import ByExpert, BySlot, ExpertTile
from tilelang_mfma.ops.kernels.gating import Gating
from tilelang_mfma.ops.kernels.gemm import multiply
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.ops.kernels.routing import Routes, route
from tilelang_mfma.runtime.tuning.tiles import GemmTile

_SUMMED = 4 * 256
"""Elements in a workgroup of the last launch: four for each thread."""


@dataclass(frozen=True)
class ExpertsSpec:
    """All that a kernel is compiled for."""

    x: Activations
    hidden: Activations
    gate: Weights
    up: Weights
    down: Weights
    has_biases: tuple[bool, ...]
    gating: Gating
    top_k: int
    choice_dtype: str
    share_dtype: str
    tiles: tuple[GemmTile, GemmTile]
    """Of the two GEMMs, with the same rows."""
    chunks: int
    """The workgroups that sort the slots, or 0 if each slot has a tile of its own."""
    xcds: int
    is_long: bool

    def bias(self, weights: Weights) -> Any:
        return T.Tensor((weights.experts, weights.n), self.x.dtype)

    def biases(self, *tensors: Any) -> list[Any]:
        return [
            tensor if given else None
            for tensor, given in zip(tensors, self.has_biases, strict=True)
        ]


@T.macro
def _scatter(value: Any, Results: Any, at: ExpertTile, tile: GemmTile) -> None:
    for i, j in T.Parallel(tile.m, tile.n):
        if at.has_slot(i):
            Results[at.slot(i), at.column + j] = value(i, j)


@T.macro
def _add_up(Results: Any, Choices: Any, Shares: Any, Y: Any, spec: ExpertsSpec) -> None:
    """Gives each token the weighted sum of its slots' results."""
    tokens, n = Y.shape
    grid = PiecewiseGrid(tokens, T.ceildiv(n, _SUMMED), threads=256, is_long=spec.is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        token, by, _ = grid.indices(piece, numbers)
        total = T.alloc_fragment((_SUMMED,), "float32")
        T.clear(total)
        for choice in T.unroll(spec.top_k):
            for j in T.Parallel(_SUMMED):
                slot = token * spec.top_k + choice
                term = T.cast(Results[slot, by * _SUMMED + j], "float32") * T.cast(
                    Shares[slot], "float32"
                )
                is_here = Choices[slot] >= 0 and Choices[slot] < spec.gate.experts
                total[j] += T.Select(is_here, term, T.float32(0))
        T.copy(total, Y[token, by * _SUMMED])


def _dispatched(
    spec: ExpertsSpec, Choices: Any, Counts: Any, routes: Routes, inputs: Any, room: Any
) -> tuple[BySlot | ByExpert, Any]:
    """Does any sorting. Gives how the slots are dealt out, and the activations to multiply."""
    if not spec.chunks:
        return BySlot(Choices, spec.top_k, spec.gate.experts), inputs
    dispatch, rows = ByExpert(routes, spec.top_k, spec.xcds, spec.is_long), spec.tiles[0].m
    route(Choices, Counts, routes, rows)
    if not spec.x.is_quantized:
        return dispatch, inputs
    dispatch.sort_rows(spec.x, inputs, room, rows)
    return dispatch, room


def moe(spec: ExpertsSpec) -> Any:
    tokens, slots, tiles = map(T.dynamic, ("tokens", "slots", "tiles"))
    first, second = spec.tiles
    x, h = spec.x.tensors(tokens), spec.hidden.tensors(places := T.dynamic("places"))
    s = spec.x.tensors(places)
    g, u, d = spec.gate.tensors(), spec.up.tensors(), spec.down.tensors()

    @T.macro
    def project(inputs: Any, gate: Any, up: Any, biases: Any, Hidden: Any, at: ExpertTile) -> None:
        weights = at.columns(spec.gate, gate), at.columns(spec.up, up)
        gated, raised = multiply(at.tokens(spec.x, inputs), weights, first)
        for i, j in T.Parallel(first.m, first.n):
            projections = at.biased(gated, biases[0], i, j), at.biased(raised, biases[1], i, j)
            raised[i, j] = spec.gating.hidden(*projections)
        if spec.hidden.is_quantized:
            quantize.store(raised, spec.hidden, Hidden[0], Hidden[1], at.first, at.column)
        else:
            T.copy(raised, Hidden[0][at.first, at.column])

    def project_down(Hidden: Any, down: Any, Bias: Any, Results: Any, at: ExpertTile) -> None:
        (y,) = multiply(at.rows(spec.hidden, Hidden), [at.columns(spec.down, down)], second)
        _scatter(partial(at.biased, y, Bias), Results, at, second)

    @T.prim_func
    def moe(
        X: x[0],
        XScales: x[1],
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
        GateBias: spec.bias(spec.gate),
        UpBias: spec.bias(spec.up),
        DownBias: spec.bias(spec.down),
        Choices: T.Tensor((slots,), spec.choice_dtype),
        Shares: T.Tensor((slots,), spec.share_dtype),
        Counts: T.Tensor((max(spec.chunks, 1), spec.gate.experts), "int32"),
        Slots: T.Tensor((places,), "int32"),
        Tiles: T.Tensor((tiles, 2), "int32"),
        Used: T.Tensor((1,), "int32"),
        Sorted: s[0],
        SortedScales: s[1],
        Hidden: h[0],
        HiddenScales: h[1],
        Results: T.Tensor((slots, spec.down.n), spec.x.dtype),
        Y: T.Tensor((tokens, spec.down.n), spec.x.dtype),
    ) -> None:
        routes, hidden = Routes(Slots, Tiles, Used), (Hidden, HiddenScales)
        gate, up = (Gate, GateScales, GateZeros, GateOrder), (Up, UpScales, UpZeros, UpOrder)
        down, biases = (
            (Down, DownScales, DownZeros, DownOrder),
            spec.biases(GateBias, UpBias, DownBias),
        )
        dispatch, inputs = _dispatched(
            spec, Choices, Counts, routes, (X, XScales), (Sorted, SortedScales)
        )
        body = partial(project, inputs, gate, up, biases, hidden)
        dispatch.each_tile(body, spec.hidden.scaled_k, first)
        dispatch.each_tile(
            partial(project_down, hidden, down, biases[2], Results), spec.down.n, second
        )
        _add_up(Results, Choices, Shares, Y, spec)

    return moe


def moe_backward(spec: ExpertsSpec) -> Any:
    """Finds the gradient of X, and each column tile's part of that of the shares.

    The operands are plain. The hidden values are computed again, and their gradients are those for
    a share of 1, so that the last launch applies the shares as it does in the forward pass.
    """
    tokens, slots, tiles, places = map(T.dynamic, ("tokens", "slots", "tiles", "places"))
    first, second = spec.tiles
    dy, dtype, inner = replace(spec.x, k=spec.down.n), spec.x.dtype, spec.gate.n

    @T.macro
    def differentiate(inputs: Any, weights: Any, biases: Any, outputs: Any, at: ExpertTile) -> None:
        (X, dY), (dGate, dUp, dShares) = inputs, outputs
        gate, up = at.columns(spec.gate, weights[:1]), at.columns(spec.up, weights[1:2])
        down = at.columns(spec.down.transposed(), weights[2:])
        gated, raised = multiply(at.tokens(spec.x, (X, None)), [gate, up], first)
        dh = multiply(at.tokens(dy, (dY, None)), [down], first)[0]
        sums = T.alloc_fragment((first.m,), "float32")
        for i, j in T.Parallel(first.m, first.n):
            projections = at.biased(gated, biases[0], i, j), at.biased(raised, biases[1], i, j)
            by_gate, by_up = spec.gating.derivatives(*projections)
            dGate[at.first + i, at.column + j] = dh[i, j] * by_gate
            dUp[at.first + i, at.column + j] = dh[i, j] * by_up
            dh[i, j] *= spec.gating.hidden(*projections)
        T.reduce_sum(dh, sums, dim=1)
        for i in T.Parallel(first.m):
            if at.has_slot(i):
                dShares[at.slot(i), at.column // first.n] = sums[i]

    def project_back(gradients: Any, weights: Any, Results: Any, at: ExpertTile) -> None:
        by_gate, by_up = (
            multiply(
                at.rows(spec.hidden, (Gradient, None)),
                [at.columns(matrix.transposed(), [W])],
                second,
            )[0]
            for Gradient, matrix, W in zip(gradients, (spec.gate, spec.up), weights, strict=True)
        )
        _scatter(lambda i, j: by_gate[i, j] + by_up[i, j], Results, at, second)

    @T.prim_func
    def moe_backward(
        X: T.Tensor((tokens, spec.x.k), dtype),
        dY: T.Tensor((tokens, dy.k), dtype),
        Gate: spec.gate.tensors()[0],
        Up: spec.up.tensors()[0],
        Down: spec.down.tensors()[0],
        GateBias: spec.bias(spec.gate),
        UpBias: spec.bias(spec.up),
        Choices: T.Tensor((slots,), spec.choice_dtype),
        Shares: T.Tensor((slots,), spec.share_dtype),
        Counts: T.Tensor((max(spec.chunks, 1), spec.gate.experts), "int32"),
        Slots: T.Tensor((places,), "int32"),
        Tiles: T.Tensor((tiles, 2), "int32"),
        Used: T.Tensor((1,), "int32"),
        dGate: T.Tensor((places, inner), dtype),
        dUp: T.Tensor((places, inner), dtype),
        Results: T.Tensor((slots, spec.x.k), dtype),
        dX: T.Tensor((tokens, spec.x.k), dtype),
        dShares: T.Tensor((slots, T.ceildiv(inner, first.n)), "float32"),
    ) -> None:
        routes, biases = Routes(Slots, Tiles, Used), spec.biases(GateBias, UpBias, None)
        dispatch = _dispatched(spec, Choices, Counts, routes, None, None)[0]
        body = partial(differentiate, (X, dY), (Gate, Up, Down), biases, (dGate, dUp, dShares))
        dispatch.each_tile(body, inner, first)
        body = partial(project_back, (dGate, dUp), (Gate, Up), Results)
        dispatch.each_tile(body, spec.x.k, second)
        _add_up(Results, Choices, Shares, dX, spec)

    return moe_backward
