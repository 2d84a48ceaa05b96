"""Multiplies a tile of activations by tiles of weights, in any pair of formats.

Activations go through LDS. Quantised weights may go straight into the registers of the wave that
has their columns. The numbers are multiplied exactly, in 8 or 4 bits if both sides have so few.
Scales apply where they cost least: MX scales in the GEMM, a group's after it, and a row's once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilelang.language as T

from tilelang_mfma.device.formats import E2M1, E4M3, E4M3_FNUZ, FLOAT4, SCALE_BLOCK
from tilelang_mfma.intrinsics.preshuffle import BLOCK_ROWS, BLOCK_SCALES
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.runtime.tuning.tiles import GemmTile

FORMATS = {"float8_e4m3fn": E4M3, "float8_e4m3fnuz": E4M3_FNUZ, FLOAT4: E2M1}
_FEW_ROWS = 32
"""In fp8 on gfx950, weights through LDS are estimated 27% slower for 2 rows by 6144×5120, on tiles
of 16 rows, and 9% faster for 256 rows by 7168×8192, on tiles of 64."""
_MOST_INT8_TERMS = 2**17 - 1
"""Their products sum within int32."""


class ActivationTile(NamedTuple):
    """The activations of one workgroup."""

    spec: Activations
    Numbers: Any
    Scales: Any
    first: Any
    """A multiple of the tile's rows."""
    count: Any = None
    """Of the rows that matter, if the others may as well be zeros."""
    gather: Callable[[Any], Any] | None = None
    """Gives the row of plain activations for each place in the tile, in place of `first`."""

    def row(self, i: Any) -> Any:
        return self.gather(i) if self.gather else self.first + i


class WeightTile(NamedTuple):
    """The weights of one workgroup."""

    spec: Weights
    expert: Any
    first: Any
    """A multiple of the tile's columns."""
    Numbers: Any
    Scales: Any = None
    Zeros: Any = None
    Order: Any = None


def multiplies_integers(x: Activations, w: Weights) -> bool:
    """Whether the weights less their zero points fit int8 too, and the sums int32."""
    fits = w.numbers == "uint4" or (w.numbers == "int8" and not w.zeros)
    return x.is_integer and fits and bool(x.group or w.group or w.k <= _MOST_INT8_TERMS)


def stages_weights(x: Activations, rows: int) -> bool:
    """Whether quantised weights go through LDS, where waves with other rows can share them."""
    return x.is_quantized and rows > _FEW_ROWS


@T.macro
def multiply(
    x: ActivationTile, weights: Sequence[WeightTile], tile: GemmTile, part: Any = 0
) -> list[Any]:
    """Gives `x @ w.T` for each weight as a float32 fragment, over that part of a split K."""
    steps = T.ceildiv(x.spec.k, tile.k * tile.split_k)
    sums = [_accumulator(x.spec, w.spec, tile) for w in weights]
    for step in T.Pipelined(steps, num_stages=tile.stages):
        _iteration(x, weights, sums, part * steps + step, tile)
    return [_finished(x, w, y) for w, y in zip(weights, sums, strict=True)]


def is_grouped(x: Activations, w: Weights) -> bool:
    """Whether each group along K has a product of its own, which is then scaled."""
    return x.has_group_scales or w.has_group_scales


def _product_type(x: Activations, w: Weights) -> str:
    return "int32" if multiplies_integers(x, w) else "float32"


@T.macro
def _accumulator(x: Activations, w: Weights, tile: GemmTile) -> Any:
    y = T.alloc_fragment((tile.m, tile.n), "float32" if is_grouped(x, w) else _product_type(x, w))
    T.clear(y)
    return y


def _iteration(
    x: ActivationTile, weights: Sequence[WeightTile], sums: Sequence[Any], step: Any, tile: GemmTile
) -> None:
    """Multiplies one tile along K. Weights that want the same activations share them."""
    tiles: dict[Any, Any] = {}
    for index, (w, y) in enumerate(zip(weights, sums, strict=True)):
        is_widened = x.spec.is_integer and not multiplies_integers(x.spec, w.spec)
        dtype = x.spec.dtype if is_widened else x.spec.element
        if (key := (dtype, index if w.spec.is_ordered else None)) not in tiles:
            tiles[key] = _load(x, w, dtype, step, tile)
        depth = math.gcd(tile.k, *(s.group for s in (x.spec, w.spec) if s.has_group_scales))
        add = _add_group if is_grouped(x.spec, w.spec) else _gemm
        for i in range(count := tile.k // depth):
            add(x, tiles[key][:, _span(i, x.spec.stored(depth))], w, y, step * count + i, depth)


@T.macro
def _load(x: ActivationTile, w: WeightTile, dtype: str, step: Any, tile: GemmTile) -> Any:
    shared = T.alloc_shared((tile.m, x.spec.stored(tile.k)), dtype)
    for i, j in T.Parallel(*shared.shape):
        at = step * shared.shape[1] + j
        if w.spec.is_ordered:
            column = w.Order[w.expert, at]
            shared[i, j] = T.if_then_else(at < w.spec.k, x.Numbers[x.row(i), column], 0)
        elif x.count is not None:
            shared[i, j] = T.if_then_else(i < x.count, x.Numbers[x.row(i), at], 0)
        else:
            shared[i, j] = x.Numbers[x.row(i), at]
    return shared


@T.macro
def _add_group(x: ActivationTile, numbers: Any, w: WeightTile, y: Any, at: Any, depth: int) -> None:
    """Accumulates stretch number `at` of K, within which no scale changes."""
    rows, columns = y.shape
    product = T.alloc_fragment((rows, columns), _product_type(x.spec, w.spec))
    by_row = (
        _row_scales(x, at // (x.spec.group // depth), rows) if x.spec.has_group_scales else None
    )
    by_column = (
        _column_scales(w, at // (w.spec.group // depth), columns)
        if w.spec.has_group_scales
        else None
    )
    _gemm(x, numbers, w, product, at, depth, clear_accum=True)
    for i, n in T.Parallel(rows, columns):
        y[i, n] += T.cast(product[i, n], "float32") * _scale(by_row, by_column, i, n)


@T.macro
def _finished(x: ActivationTile, w: WeightTile, y: Any) -> Any:
    rows, columns = y.shape
    by_row = _row_scales(x, 0, rows) if x.spec.has_row_scales else None
    by_column = _column_scales(w, 0, columns) if w.spec.has_row_scales else None
    scaled = y if y.dtype == "float32" else T.alloc_fragment((rows, columns), "float32")
    if x.spec.has_row_scales or w.spec.has_row_scales:
        for i, n in T.Parallel(rows, columns):
            scaled[i, n] = T.cast(y[i, n], "float32") * _scale(by_row, by_column, i, n)
    return scaled


def _scale(by_row: Any, by_column: Any, i: Any, n: Any) -> Any:
    first, *others = (T.cast(of(at), "float32") for of, at in ((by_row, i), (by_column, n)) if of)
    return math.prod(others, start=first)


@T.macro
def _row_scales(x: ActivationTile, group: Any, rows: int) -> Any:
    scales = T.alloc_fragment((rows,), "float32")
    for i in T.Parallel(rows):
        scales[i] = x.Scales[group, x.first + i]
    return lambda i: scales[i]


@T.macro
def _column_scales(w: WeightTile, group: Any, columns: int) -> Any:
    sharing = math.gcd(int(columns), w.spec.columns_per_scale)
    scales = T.alloc_fragment((columns // sharing,), w.Scales.dtype)
    for n in T.Parallel(columns // sharing):
        scales[n] = w.Scales[w.expert, group, w.first + n * sharing]
    return lambda n: scales[n // sharing]


def _gemm(
    x: ActivationTile, numbers: Any, w: WeightTile, y: Any, at: Any, depth: int, **options: Any
) -> None:
    """Multiplies stretch number `at` of K, with any MX scales and zero points."""
    rows, columns = map(int, y.shape)
    if x.spec.element == "uint8":
        options["a_format"] = FORMATS[x.spec.numbers].name
    if x.spec.is_mx:
        blocks = _exponent_blocks(x.first, rows, at, depth)
        options |= {"scale_a": x.Scales[blocks], "scale_a_preshuffled": True}
    if w.spec.is_mx and not x.spec.is_quantized and rows <= _FEW_ROWS:
        options["scale_b"] = _own_exponents(w, columns, at, depth)
    elif w.spec.is_mx:
        blocks = w.expert, *_exponent_blocks(w.first, columns, at, depth)
        options |= {"scale_b": w.Scales[blocks], "scale_b_preshuffled": True}

    if not w.spec.is_quantized:
        b, options["transpose_B"] = _plain(w, columns, at, depth), not w.spec.is_transposed
    elif w.spec.is_integer and (w.spec.zeros or not multiplies_integers(x.spec, w.spec)):
        dtype = "int8" if multiplies_integers(x.spec, w.spec) else x.spec.dtype
        b, options["transpose_B"] = _decoded(w, columns, at, depth, dtype), True
    elif stages_weights(x.spec, rows):
        b, options["transpose_B"] = _unshuffled(w, columns, at, depth), True
    else:
        along_k = _span(at, depth // w.spec.per_vector)
        b = w.Numbers[w.expert, _row_blocks(w.first, columns), along_k, :, :]
        options["b_preshuffled"] = True
    if w.spec.numbers in FORMATS:
        options["b_format"] = FORMATS[w.spec.numbers].name
    _issue(numbers, b, y, options)


@T.macro
def _issue(a: Any, b: Any, c: Any, options: dict[str, Any]) -> None:
    T.gemm_v2(a, b, c, **options)


def _span(number: Any, size: int) -> slice:
    return slice(number * size, number * size + size)


def _row_blocks(first: Any, rows: int) -> slice:
    return slice(first // BLOCK_ROWS, first // BLOCK_ROWS + rows // BLOCK_ROWS)


def _exponent_blocks(first: Any, rows: int, at: Any, depth: int) -> tuple[slice, ...]:
    """Slices preshuffled MX scales: whole blocks along K, or a part of one."""
    count, down = depth // SCALE_BLOCK, _row_blocks(first, rows)
    if count >= BLOCK_SCALES:
        return down, _span(at, count // BLOCK_SCALES), slice(None), slice(None)
    parts = BLOCK_SCALES // count
    return down, _span(at // parts, 1), slice(None), _span(at % parts, count)


def _in_blocks(w: WeightTile, X: Any, row: Any, along: Any, within: Any) -> Any:
    """Loads from preshuffled numbers or scales: a row of the tile, in a block along K."""
    return X[w.expert, w.first // BLOCK_ROWS + row // BLOCK_ROWS, along, row % BLOCK_ROWS, within]


@T.macro
def _own_exponents(w: WeightTile, columns: int, at: Any, depth: int) -> Any:
    """Loads MX scales into the registers of the wave that widens their weights.

    Through LDS, 16 rows by 4096×4096 are estimated 24% slower on gfx950, and 2,048 rows 6% faster.
    """
    count = depth // SCALE_BLOCK
    exponents = T.alloc_fragment((columns, count), "uint8")
    for n, j in T.Parallel(columns, count):
        group = at * count + j
        exponents[n, j] = _in_blocks(w, w.Scales, n, group // BLOCK_SCALES, group % BLOCK_SCALES)
    return exponents


@T.macro
def _plain(w: WeightTile, columns: int, at: Any, depth: int) -> Any:
    if w.spec.is_transposed:
        shared = T.alloc_shared((depth, columns), w.spec.numbers)
        T.copy(w.Numbers[w.expert, at * depth, w.first], shared)
    else:
        shared = T.alloc_shared((columns, depth), w.spec.numbers)
        T.copy(w.Numbers[w.expert, w.first, at * depth], shared)
    return shared


@T.macro
def _unshuffled(w: WeightTile, columns: int, at: Any, depth: int) -> Any:
    across, width = depth // w.spec.per_vector, int(w.Numbers.shape[-1])
    shared = T.alloc_shared((columns, across * width), w.Numbers.dtype)
    for n, j in T.Parallel(columns, across * width):
        shared[n, j] = _in_blocks(w, w.Numbers, n, at * across + j // width, j % width)
    return shared


@T.macro
def _decoded(w: WeightTile, columns: int, at: Any, depth: int, dtype: str) -> Any:
    """Converts integers, less their zero points. Either 16-bit type holds those exactly."""
    width = int(w.Numbers.shape[-1])
    per_element = w.spec.per_vector // width
    across = depth // w.spec.per_vector
    stored = T.alloc_fragment((columns, across * width), w.Numbers.dtype)
    zeros = T.alloc_fragment((columns,), w.spec.zeros) if w.spec.zeros is not None else None
    numbers = T.alloc_fragment((columns, depth), dtype)
    for n, j in T.Parallel(columns, across * width):
        stored[n, j] = _in_blocks(w, w.Numbers, n, at * across + j // width, j % width)
    if w.spec.zeros is not None:
        T.copy(w.Zeros[w.expert, at // (w.spec.group // depth), w.first], zeros)
    for n, j in T.Parallel(columns, depth):
        if per_element > 1:
            code = (stored[n, j // per_element] >> (j % per_element * 4)) & 15
            numbers[n, j] = T.cast(code - T.cast(zeros[n] & 15, "int32"), dtype)
        else:
            zero = T.cast(zeros[n], "int32") if w.spec.zeros is not None else 0
            numbers[n, j] = T.cast(T.cast(stored[n, j], "int32") - zero, dtype)
    return numbers
