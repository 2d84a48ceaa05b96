"""Says how each kind of weight is stored, and does `y += x @ w.T` for one iteration along K.

A reader's `tensors` are its numbers, scales, zero points and order of columns, each with a first
axis of experts. One that it lacks is passed as None. Quantised numbers are preshuffled, and go
straight into the registers of the wave that has their columns.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.strides import strided

_BY_COLUMNS = T.GemmWarpPolicy.FullCol


def _absent() -> Any:
    return T.Tensor((1,), "uint8")


@dataclass(frozen=True)
class Dense:
    experts: int
    n: int
    k: int
    dtype: str
    strides: tuple[int, ...]
    is_transposed: bool

    is_ordered = False
    bytes_each = 2.0

    def tensors(self) -> tuple[Any, ...]:
        shape = (self.k, self.n) if self.is_transposed else (self.n, self.k)
        numbers = strided((self.experts, *shape), self.strides, self.dtype)
        return numbers, _absent(), _absent(), _absent()

    def multiply(self, x: Any, y: Any, tensors: Any, expert: Any, column: Any, step: Any) -> None:
        _dense(x, y, tensors[0], expert, column, step, self.is_transposed)


@T.macro
def _dense(x: Any, y: Any, W: Any, expert: Any, column: Any, step: Any, transposed: bool) -> None:
    columns, depth = y.shape[1], x.shape[1]
    w = T.alloc_shared((depth, columns) if transposed else (columns, depth), W.dtype)
    T.copy(W[expert, step * depth, column] if transposed else W[expert, column, step * depth], w)
    T.gemm(x, w, y, transpose_B=not transposed)


@dataclass(frozen=True)
class _Quantized:
    experts: int
    n: int
    k: int
    group: int
    dtype: str
    scale_dtype: str
    is_ordered: bool
    """Whether column j of the numbers goes with column `Order[j]` of x."""

    def _blocks(self, across: int, width: int, dtype: str) -> Any:
        shape = (self.experts, T.ceildiv(self.n, 16), T.ceildiv(self.k, across), 16, width)
        return T.Tensor(shape, dtype)

    def _by_group(self, dtype: str) -> Any:
        return T.Tensor((self.experts, T.ceildiv(self.k, self.group), self.n), dtype)

    def multiply(self, x: Any, y: Any, tensors: Any, expert: Any, column: Any, step: Any) -> None:
        groups = int(x.shape[1]) // self.group
        for i in range(groups):
            stretch = x[:, i * self.group : (i + 1) * self.group]
            self._add(stretch, y, tensors, expert, column, step * groups + i)

    def _add(self, *arguments: Any) -> None:
        """Accumulates one group. Its numbers are exact, and its scales apply in float32."""
        raise NotImplementedError


class Int4(_Quantized):
    bytes_each = 0.5

    def tensors(self) -> tuple[Any, ...]:
        scales, zeros = (self._by_group(dtype) for dtype in (self.scale_dtype, "uint8"))
        return (
            self._blocks(32, 4, "int32"),
            scales,
            zeros,
            T.Tensor((self.experts, self.k), "int32"),
        )

    def _add(self, *arguments: Any) -> None:
        _int4(*arguments, self.group)


@T.macro
def _int4(x: Any, y: Any, tensors: Any, expert: Any, column: Any, at: Any, group: int) -> None:
    W, Scales, Zeros = tensors
    rows, columns = y.shape
    dtype = x.buffer.dtype
    words = T.alloc_fragment((columns, group // 8), "int32")
    zeros = T.alloc_fragment((columns,), "uint8")
    scales = T.alloc_fragment((columns,), Scales.dtype)
    w = T.alloc_fragment((columns, group), dtype)
    part = T.alloc_fragment((rows, columns), "float32")
    for n, j in T.Parallel(columns, group // 8):
        words[n, j] = W[expert, column // 16 + n // 16, at * (group // 32) + j // 4, n % 16, j % 4]
    T.copy(Zeros[expert, at, column], zeros)
    T.copy(Scales[expert, at, column], scales)
    for n, j in T.Parallel(columns, group):
        code = (words[n, j // 8] >> (j % 8 * 4)) & 15
        w[n, j] = T.cast(code - T.cast(zeros[n] & 15, "int32"), dtype)
    T.gemm(x, w, part, transpose_B=True, clear_accum=True, policy=_BY_COLUMNS)
    for i, n in T.Parallel(rows, columns):
        y[i, n] += part[i, n] * T.cast(scales[n], "float32")


class Fp8(_Quantized):
    bytes_each = 1.0

    def tensors(self) -> tuple[Any, ...]:
        scales = self._by_group(self.scale_dtype)
        return self._blocks(16, 16, "uint8"), scales, _absent(), _absent()

    def _add(self, *arguments: Any) -> None:
        _fp8(*arguments, self.group, self.dtype.removeprefix("float8_").removesuffix("fn"))


@T.macro
def _fp8(
    x: Any, y: Any, tensors: Any, expert: Any, column: Any, at: Any, group: int, kind: str
) -> None:
    W, Scales = tensors[:2]
    rows, columns = y.shape
    scales = T.alloc_fragment((columns,), "float32")
    part = T.alloc_fragment((rows, columns), "float32")
    T.copy(Scales[expert, at, column], scales)
    w = _blocks_of(W, expert, column, columns, at, group // 16)
    T.gemm_v2(x, w, part, policy=_BY_COLUMNS, clear_accum=True, b_format=kind, b_preshuffled=True)
    for i, n in T.Parallel(rows, columns):
        y[i, n] += part[i, n] * scales[n]


class Mxfp4(_Quantized):
    bytes_each = 0.5

    def tensors(self) -> tuple[Any, ...]:
        return self._blocks(32, 16, "uint8"), self._blocks(256, 8, "uint8"), _absent(), _absent()

    def multiply(self, x: Any, y: Any, tensors: Any, expert: Any, column: Any, step: Any) -> None:
        _mxfp4(x, y, *tensors[:2], expert, column, step)


@T.macro
def _mxfp4(x: Any, y: Any, W: Any, Scales: Any, expert: Any, column: Any, step: Any) -> None:
    columns, groups = y.shape[1], x.shape[1] // 32
    scales = T.alloc_fragment((columns, groups), "uint8")
    for n, j in T.Parallel(columns, groups):
        at = step * groups + j
        scales[n, j] = Scales[expert, column // 16 + n // 16, at // 8, n % 16, at % 8]
    w = _blocks_of(W, expert, column, columns, step, groups)
    T.gemm_v2(x, w, y, policy=_BY_COLUMNS, b_format="e2m1", scale_b=scales, b_preshuffled=True)


def _blocks_of(W: Any, expert: Any, column: Any, columns: int, step: Any, across: int) -> Any:
    down = column // 16
    return W[expert, down : down + columns // 16, step * across : (step + 1) * across, :, :]


Reader = Dense | Int4 | Fp8 | Mxfp4
