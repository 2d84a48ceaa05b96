"""Says how a GEMM's activations and weights are stored, plain or quantised."""

import math
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from tilelang_mfma.device.formats import FLOAT4, SCALE_BLOCK
from tilelang_mfma.intrinsics.preshuffle import BLOCK_ROWS, BLOCK_SCALES, blocked
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.ops.kernels.strides import contiguous, strided

BITS = {
    **dict.fromkeys(["float16", "bfloat16"], 16),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "int8"], 8),
    **dict.fromkeys([FLOAT4, "uint4"], 4),
}
"""The types of number that an operand may hold."""
WHOLE_ROW = 0
"""The group of a matrix with one scale for each row, or with none."""
FP8_BLOCK = 128
"""The side of a block of fp8 weights that share a scale, and the largest group."""


def absent() -> Any:
    """Gives the type of a parameter that is passed as None."""
    return T.Tensor((1,), "uint8")


@dataclass(frozen=True)
class _Numbers:
    k: int
    numbers: str
    """Their type. Those of under 16 bits have scales."""
    group: int
    """Numbers along K that share a scale."""

    @property
    def bits(self) -> int:
        return BITS[self.numbers]

    @property
    def is_quantized(self) -> bool:
        return self.bits < 16

    @property
    def is_integer(self) -> bool:
        return "int" in self.numbers

    @property
    def is_mx(self) -> bool:
        """Whether its scales are preshuffled E8M0 bytes, which the GEMM itself applies."""
        return self.group == SCALE_BLOCK and not self.is_integer

    @property
    def has_row_scales(self) -> bool:
        return self.is_quantized and self.group == WHOLE_ROW

    @property
    def has_group_scales(self) -> bool:
        """Whether each group's product must be scaled before it joins the accumulator."""
        return self.group != WHOLE_ROW and not self.is_mx

    def _scales_shape(self, rows: Any) -> tuple[Any, ...]:
        groups = ceil_div(self.k, self.group) if self.group else 1
        if self.is_mx:
            blocks = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS, ceil_div(groups, BLOCK_SCALES)
            return *blocks, BLOCK_ROWS, BLOCK_SCALES
        return groups, rows


@dataclass(frozen=True)
class Activations(_Numbers):
    """Rows of K numbers. Quantised ones are bytes, and padded with zeros to whole vectors."""

    dtype: str
    """The 16-bit type that they stand for."""

    @property
    def padded_k(self) -> int:
        return ceil_div(self.k, SCALE_BLOCK) * SCALE_BLOCK if self.is_quantized else self.k

    @property
    def scaled_k(self) -> int:
        """Gives the columns that have a scale. MX scales come in whole blocks."""
        step = SCALE_BLOCK * BLOCK_SCALES if self.is_mx else 1
        return ceil_div(self.padded_k, step) * step

    def scaled_rows(self, rows: Any) -> Any:
        """Gives the rows that have a scale. A whole vector of them can then always be loaded."""
        return (rows + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS

    def scale_at(self, row: Any, group: Any) -> tuple[Any, ...]:
        """Gives the indices of a scale."""
        return (
            tuple(blocked((row, group), (BLOCK_ROWS, BLOCK_SCALES))) if self.is_mx else (group, row)
        )

    @property
    def element(self) -> str:
        """Gives the type of the tensor's elements in a kernel."""
        return "uint8" if self.is_quantized and not self.is_integer else self.numbers

    def stored(self, count: Any) -> Any:
        """Counts the elements that so many numbers take."""
        return count // 2 if self.bits == 4 else count

    def arrays(self, *batch: Any) -> list[tuple[tuple[Any, ...], str] | None]:
        """Gives the shape and type of the numbers and of any scales, for these leading axes."""
        rows = self.scaled_rows(math.prod(batch))
        scales = self._scales_shape(rows), "uint8" if self.is_mx else "float32"
        numbers = (*batch, self.stored(self.padded_k)), self.element
        return [numbers, scales if self.is_quantized else None]

    def tensors(self, rows: Any) -> tuple[Any, ...]:
        """Gives their types in a kernel."""
        return tuple(contiguous(*array) if array else absent() for array in self.arrays(rows))


@dataclass(frozen=True)
class Weights(_Numbers):
    """A matrix of N by K for each expert. Quantised numbers are preshuffled."""

    experts: int
    n: int
    scales: str | None = None
    """Their type, and so is `zeros` that of the zero points."""
    zeros: str | None = None
    is_ordered: bool = False
    """Whether column j of the numbers goes with column `Order[j]` of the activations."""
    strides: tuple[int, ...] = ()
    """Of plain numbers, which lie as K by N if `is_transposed`."""
    is_transposed: bool = False

    @property
    def per_vector(self) -> int:
        """Counts the numbers along K in a preshuffled block."""
        return WIDEST * 8 // self.bits

    @property
    def columns_per_scale(self) -> int:
        return FP8_BLOCK if self.has_group_scales and not self.is_integer else 1

    @property
    def element(self) -> str:
        """Gives the type of a quantised tensor's elements in a kernel."""
        return {"uint4": "int32", "int8": "int8"}.get(self.numbers, "uint8")

    @property
    def numbers_shape(self) -> tuple[int, ...]:
        """Of quantised numbers, in which a row of a block is one vector."""
        blocks = ceil_div(self.n, BLOCK_ROWS), ceil_div(self.k, self.per_vector)
        return self.experts, *blocks, BLOCK_ROWS, WIDEST // (4 if self.element == "int32" else 1)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """Of the zero points too."""
        return self.experts, *self._scales_shape(self.n)

    def transposed(self) -> "Weights":
        """Describes the transpose of a plain matrix, in the same tensor."""
        return replace(self, n=self.k, k=self.n, is_transposed=not self.is_transposed)

    def tensors(self) -> tuple[Any, Any, Any, Any]:
        """Gives the types of the numbers, scales, zero points and order of columns."""
        if not self.is_quantized:
            shape = (self.k, self.n) if self.is_transposed else (self.n, self.k)
            numbers = strided((self.experts, *shape), self.strides, self.numbers)
            return numbers, absent(), absent(), absent()
        return (
            contiguous(self.numbers_shape, self.element),
            contiguous(self.scales_shape, str(self.scales)),
            contiguous(self.scales_shape, self.zeros) if self.zeros else absent(),
            T.Tensor((self.experts, self.k), "int32"),
        )
