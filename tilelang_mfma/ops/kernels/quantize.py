"""Quantises activations. A scale comes from the largest magnitude among the numbers that share it.

Magnitudes are compared as integers, so a NaN or an infinity wins, and makes its scale NaN.
"""

import math
from typing import Any

import tilelang.language as T

from tilelang_mfma.device.formats import FLOAT4
from tilelang_mfma.intrinsics.preshuffle import BLOCK_ROWS, BLOCK_SCALES, blocked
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
        grid = PiecewiseGrid(across, T.ceildiv(m, rows), threads=_THREADS, is_long=is_long)
        with grid.pieces() as piece, grid.kernel(piece) as numbers:
            bx, by, _ = grid.indices(piece, numbers)
            x = T.alloc_fragment((rows, columns), "float32")
            if spec.group:
                T.copy(X[by * rows, bx * columns], x)
                store(x, spec, Numbers, Scales, by * rows, bx * columns)
            else:
                magnitudes = T.alloc_fragment((rows, 1, columns), "int32")
                largest = T.alloc_fragment((rows, 1), "int32")
                T.clear(magnitudes)
                for step in T.serial(steps):
                    for i, j in T.Parallel(rows, columns):
                        magnitude = _magnitude(X[by * rows + i, step * columns + j])
                        magnitudes[i, 0, j] = T.max(magnitudes[i, 0, j], magnitude)
                T.reduce_max(magnitudes, largest, dim=2)
                divisors = _store_scales(largest, spec, Scales, by * rows, 0)
                for step in T.serial(steps):
                    T.copy(X[by * rows, step * columns], x)
                    _store_numbers(x, divisors, spec, Numbers, by * rows, step * columns)

    return quantize


@T.macro
def store(x: Any, spec: Activations, Numbers: Any, Scales: Any, row: Any, column: Any) -> None:
    """Quantises a float32 fragment of whole groups, and stores it at that place."""
    rows, groups = x.shape[0], x.shape[1] // spec.group
    magnitudes = T.alloc_fragment((rows, groups, spec.group), "int32")
    largest = T.alloc_fragment((rows, groups), "int32")
    for i, j in T.Parallel(*x.shape):
        magnitudes[i, j // spec.group, j % spec.group] = _magnitude(x[i, j])
    T.reduce_max(magnitudes, largest, dim=2)
    factors = _store_scales(largest, spec, Scales, row, column // spec.group)
    _store_numbers(x, factors, spec, Numbers, row, column)


def _magnitude(value: Any) -> Any:
    return T.reinterpret(T.cast(value, "float32"), "int32") & _MAGNITUDE


def _exponent(largest: Any, numbers: str) -> Any:
    """Gives the least E8M0 scale at which the largest magnitude does not round past the range."""
    fraction, power = math.frexp(_OVERFLOW[numbers])
    carry = round((2 - 2 * fraction) * 2**_MANTISSA)
    return T.max(((T.min(largest, _INFINITY) + carry) >> _MANTISSA) - (power - 1), 0)


@T.macro
def _store_scales(largest: Any, spec: Activations, Scales: Any, row: Any, first: Any) -> Any:
    """Stores the scales, and gives them as float32. MX scales are given as their reciprocals."""
    factors = T.alloc_fragment(largest.shape, "float32")
    for i, g in T.Parallel(*largest.shape):
        is_finite = largest[i, g] < _INFINITY
        if spec.is_mx:
            exponent = _exponent(largest[i, g], spec.numbers)
            factors[i, g] = T.reinterpret((254 - exponent) << _MANTISSA, "float32")
            place = blocked((row + i, first + g), (BLOCK_ROWS, BLOCK_SCALES))
            Scales[tuple(place)] = T.cast(T.Select(is_finite, exponent, 255), "uint8")
        else:
            nan = T.reinterpret(T.int32(_MAGNITUDE), "float32")
            scale = T.reinterpret(largest[i, g], "float32") / _LARGEST[spec.numbers]
            factors[i, g] = T.Select(is_finite, T.max(scale, _LEAST_SCALE), nan)
            Scales[first + g, row + i] = factors[i, g]
    return factors


@T.macro
def _store_numbers(
    x: Any, factors: Any, spec: Activations, Numbers: Any, row: Any, column: Any
) -> None:
    group = x.shape[1] // factors.shape[1]
    for i, j in T.Parallel(*x.shape):
        factor = factors[i, j // group]
        scaled = x[i, j] * factor if spec.is_mx else x[i, j] / factor
        number = T.cast(T.nearbyint(scaled) if spec.is_integer else scaled, spec.numbers)
        Numbers[row + i, column + j] = _as_element(number, spec)


def _as_element(number: Any, spec: Activations) -> Any:
    return number if spec.element == spec.numbers else T.reinterpret(number, spec.element)
