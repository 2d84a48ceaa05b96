"""Quantises activations. A scale comes from the largest magnitude among the numbers that share it.

Magnitudes are compared as integers, so a NaN or an infinity wins, and makes its scale NaN.
"""

import math
from typing import Any

import tilelang.language as T

from tilelang_mfma.device.formats import FLOAT4
from tilelang_mfma.intrinsics.preshuffle import BLOCK_ROWS
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.kernels.grids import PiecewiseGrid
from tilelang_mfma.ops.kernels.operands import Activations

_LARGEST = {"float8_e4m3fn": 448, "float8_e4m3fnuz": 240, "int8": 127, FLOAT4: 6}
_OVERFLOW = {"float8_e4m3fn": 464, FLOAT4: 7}
"""Half a unit in the last place above the largest."""
_MANTISSA, _MAGNITUDE, _INFINITY = 23, 0x7FFFFFFF, 0x7F800000
_LEAST_SCALE = 2.0**-126
_THREADS, _ELEMENTS = 256, 4096
"""Of a workgroup, and in its tile: two vectors for each thread."""


def tile_of(spec: Activations) -> tuple[int, int]:
    """Gives the rows and columns that a workgroup takes at a time."""
    widest = _ELEMENTS // BLOCK_ROWS if spec.group else _ELEMENTS
    columns = min(widest, max(spec.group, 1 << (spec.scaled_k - 1).bit_length()))
    return _ELEMENTS // columns, columns


def quantize(spec: Activations, is_long: bool) -> Any:
    m, (rows, columns) = T.dynamic("rows"), tile_of(spec)
    numbers_type, scales_type = spec.tensors(m)
    steps = ceil_div(spec.scaled_k, columns)

    @T.prim_func
    def quantize(
        X: T.Tensor((m, spec.k), spec.dtype), Numbers: numbers_type, Scales: scales_type
    ) -> None:
        across = steps if spec.group else 1
        grid = PiecewiseGrid(
            across, T.ceildiv(spec.scaled_rows(m), rows), threads=_THREADS, is_long=is_long
        )
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            bx, by, _ = grid.indices(piece, numbers)
            if spec.group:
                shape = rows, columns // spec.group, spec.group
                x = _grouped(_from(X, by * rows, bx * columns), shape)
                _store_groups(x, spec, Numbers, Scales, by * rows, bx * columns)
            else:
                magnitudes = T.alloc_fragment((rows, 1, columns), "int32")
                T.clear(magnitudes)
                for step in T.serial(steps):
                    for i, g, j in T.Parallel(rows, 1, columns):
                        magnitude = _magnitude(X[by * rows + i, step * columns + j])
                        magnitudes[i, g, j] = T.max(magnitudes[i, g, j], magnitude)
                divisors = _store_scales(magnitudes, spec, Scales, by * rows, 0)
                for step in T.serial(steps):
                    x = _grouped(_from(X, by * rows, step * columns), (rows, 1, columns))
                    _store_numbers(x, divisors, spec, Numbers, by * rows, step * columns)

    return quantize


def store(x: Any, spec: Activations, Numbers: Any, Scales: Any, row: Any, column: Any) -> None:
    """Quantises a fragment of whole groups, and stores it at that place."""
    shape = x.shape[0], x.shape[1] // spec.group, spec.group
    _store_groups(_grouped(_from(x, 0, 0), shape), spec, Numbers, Scales, row, column)


def _from(X: Any, row: Any, column: Any) -> Any:
    return lambda i, j: X[row + i, column + j]


@T.macro
def _grouped(value: Any, shape: tuple[int, int, int]) -> Any:
    """Makes a fragment of (rows, groups, the numbers of a group)."""
    x = T.alloc_fragment(shape, "float32")
    for i, g, j in T.Parallel(*shape):
        x[i, g, j] = value(i, g * shape[2] + j)
    return x


@T.macro
def _store_groups(
    x: Any, spec: Activations, Numbers: Any, Scales: Any, row: Any, column: Any
) -> None:
    magnitudes = T.alloc_fragment(x.shape, "int32")
    for i, g, j in T.Parallel(*x.shape):
        magnitudes[i, g, j] = _magnitude(x[i, g, j])
    factors = _store_scales(magnitudes, spec, Scales, row, column // spec.group)
    _store_numbers(x, factors, spec, Numbers, row, column)


def _magnitude(value: Any) -> Any:
    return T.reinterpret(T.cast(value, "float32"), "int32") & _MAGNITUDE


def _exponent(largest: Any, numbers: str) -> Any:
    """Gives the least E8M0 scale at which the largest magnitude does not round past the range."""
    fraction, power = math.frexp(_OVERFLOW[numbers])
    carry = round((2 - 2 * fraction) * 2**_MANTISSA)
    return T.max(((T.min(largest, _INFINITY) + carry) >> _MANTISSA) - (power - 1), 0)


@T.macro
def _store_scales(magnitudes: Any, spec: Activations, Scales: Any, row: Any, first: Any) -> Any:
    """Stores the scales, and gives them as float32. MX scales are given as their reciprocals."""
    largest = T.alloc_fragment(magnitudes.shape[:2], "int32")
    factors = T.alloc_fragment(largest.shape, "float32")
    T.reduce_max(magnitudes, largest, dim=2)
    for i, g in T.Parallel(*largest.shape):
        is_finite, place = largest[i, g] < _INFINITY, spec.scale_at(row + i, first + g)
        if spec.is_mx:
            exponent = _exponent(largest[i, g], spec.numbers)
            factors[i, g] = T.reinterpret((254 - exponent) << _MANTISSA, "float32")
            Scales[place] = T.cast(T.Select(is_finite, exponent, 255), "uint8")
        else:
            nan = T.reinterpret(T.int32(_MAGNITUDE), "float32")
            scale = T.reinterpret(largest[i, g], "float32") / _LARGEST[spec.numbers]
            factors[i, g] = T.Select(is_finite, T.max(scale, _LEAST_SCALE), nan)
            Scales[place] = factors[i, g]
    return factors


@T.macro
def _store_numbers(
    x: Any, factors: Any, spec: Activations, Numbers: Any, row: Any, column: Any
) -> None:
    numbers = T.alloc_fragment(x.shape, spec.numbers)
    for i, g, j in T.Parallel(*x.shape):
        numbers[i, g, j] = _number(x[i, g, j], factors[i, g], spec)
    elements = T.view(numbers, (*x.shape[:2], spec.stored(x.shape[2])), spec.element)
    for i, g, j in T.Parallel(*elements.shape):
        Numbers[row + i, spec.stored(column) + g * elements.shape[2] + j] = elements[i, g, j]


def _number(value: Any, factor: Any, spec: Activations) -> Any:
    scaled = value * factor if spec.is_mx else value / factor
    return T.cast(T.nearbyint(scaled) if spec.is_integer else scaled, spec.numbers)
