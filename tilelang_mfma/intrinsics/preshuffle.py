"""Reorders weights once, so that a wave reads them straight into registers.

Format version 1 stores a matrix of R rows (M of A, or N of B) by K as

    [ceil(R / 16), ceil(K / V), 16, V],  out[r // 16, k // V, r % 16, k % V] = matrix[r, k]

where V elements are 16 bytes, and the padding is zero. It is the same on every chip: the 16 lanes
that hold 16 rows read 256 bytes in a row, and the next 16 lanes the 256 that follow.

MX scales have an order of their own, also at version 1: the same with V = 8, so that the scales of
16 rows by 256 numbers are one cache line.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST

if TYPE_CHECKING:
    import torch

VERSION = 1
BLOCK_ROWS = 16
BLOCK_SCALES = 8
_SWAPPED = -3, -2
"""The axes that trade places: a block's rows, and the blocks along K."""


def preshuffle(
    weight: torch.Tensor, *, k_dim: int = -1, version: int = 1, scales: bool = False
) -> torch.Tensor:
    """Reorders the last two axes of `weight` for `a_preshuffled` or `b_preshuffled`.

    `k_dim` says which of the two is K: -1 for A of [M, K] or B of [N, K], and -2 for their
    transposes. Leading axes, such as experts, are kept. `version` is the stored format's.
    With `scales`, they are MX scales, for `scale_a_preshuffled` or `scale_b_preshuffled`.
    """
    if version != VERSION:
        raise ValueError(f"preshuffle format version {version!r} is unknown: use {VERSION}")
    if weight.dim() < 2 or k_dim not in (-1, -2, weight.dim() - 1, weight.dim() - 2):
        raise ValueError(
            f"cannot preshuffle a tensor of shape {tuple(weight.shape)} with k_dim={k_dim}: it "
            "needs two axes or more, and K must be one of the last two (k_dim=-1 or -2)"
        )
    if scales and weight.element_size() != 1:
        raise ValueError(
            f"cannot preshuffle scales of {weight.dtype}: MX scales are E8M0 bytes, so pass a "
            "tensor of torch.uint8 or torch.float8_e8m0fnu"
        )
    matrix = weight.detach().movedim(k_dim, -1)
    *leading, rows, k = matrix.shape
    width = BLOCK_SCALES if scales else WIDEST // matrix.element_size()
    blocks = (ceil_div(rows, BLOCK_ROWS), BLOCK_ROWS, ceil_div(k, width), width)
    padded = matrix.new_zeros((*leading, blocks[0] * BLOCK_ROWS, blocks[2] * width))
    padded[..., :rows, :k] = matrix
    return padded.view(*leading, *blocks).transpose(*_SWAPPED).contiguous()


def unshuffled(blocks: torch.Tensor) -> torch.Tensor:
    """Undoes `preshuffle`, but keeps the padding."""
    return blocks.transpose(*_SWAPPED).flatten(-2).flatten(-3, -2)


def blocked(indices: Sequence[Index], block: Sequence[int]) -> list[Index]:
    """Gives the four indices of a matrix's element, when it is stored in blocks of this shape."""
    (row, column), (rows, columns) = indices, block
    return [row // rows, column // columns, row % rows, column % columns]
