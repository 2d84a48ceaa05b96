"""Picks the tiles of `moe`'s two GEMMs, and says whether its slots are worth sorting."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, sqrt

from tilelang_mfma.arch import CACHE_LINE_BYTES, Arch
from tilelang_mfma.ops.kernels.operands import Activations, Weights
from tilelang_mfma.ops.tiles import WIDENED_K, Gemm, streaming_stages
from tilelang_mfma.runtime.tuning.tiles import BLOCK, GemmTile

_SORTING = 4e-6
"""Seconds for the launch that sorts a few slots, by the time model."""
_TILE_OVERHEAD = 64
"""Loading a tile's weights takes about as long as multiplying so many more rows."""


def needs_sorting(arch: Arch, weights: Sequence[Weights], tokens: int, slots: int) -> bool:
    """Whether tokens are likely to share experts so often that reading those once repays it."""
    repeats = slots * (slots - slots / tokens) / (2 * weights[0].experts)
    each = sum(w.n * w.k * w.bits for w in weights) / 8
    return (
        tokens > BLOCK
        or slots > 64 * BLOCK
        or repeats * each > _SORTING * arch.memory_tb_per_s * 1e12
    )


def for_experts(
    arch: Arch, x: Activations, hidden: Activations, weights: Sequence[Weights], share: float
) -> tuple[GemmTile, GemmTile]:
    """Picks tiles for experts that get `share` rows on average. Both have the same rows.

    A share of 0 stands for slots that are not sorted.
    """
    gemms = map(Gemm.of, [arch] * 3, (x, x, hidden), weights)
    if all(gemm.is_narrow for gemm in gemms):
        return _narrow(x, hidden, share)
    m = _rows(share, (16, 32, 64, 128))
    if any(each.is_quantized for each in (x, *weights)):
        n = max(64, hidden.group)
        tile = GemmTile(m, n, WIDENED_K, 512 if m * n > 64 * 128 else 256, streaming_stages(m))
    else:
        tile = GemmTile(m, 64, 128, 256, 2) if m < 64 else GemmTile(m, 128, 64, 256, 2)
    return tile, tile


def _rows(share: float, sides: Sequence[int]) -> int:
    """Picks the tile that best covers the rows of an expert that is rather busier than most."""
    return min(sides, key=lambda m: max(ceil((share + sqrt(share)) / m), 1) * (m + _TILE_OVERHEAD))


def _narrow(x: Activations, hidden: Activations, share: float) -> tuple[GemmTile, GemmTile]:
    """Picks tiles for 8 or 4 bits. The first GEMM's has whole groups of the hidden values."""
    line = CACHE_LINE_BYTES * 8 // x.bits
    m = _rows(share, (16, 32, 64, 96, 128) + (192, 256) * x.is_mx)
    if not share:  # So few workgroups must each keep many loads in flight.
        n = max(hidden.group, 2 * BLOCK)
        first = GemmTile(m, n, line * 256 // n, 256 if x.is_mx else 512, 8)
    elif m <= 32:
        n = max(hidden.group, 4 * BLOCK)
        first = GemmTile(m, n, line * 128 // n, 256, 8)
    else:
        first = GemmTile(m, 128, line, 256, 2) if m == 64 else GemmTile(m, 128, line, 512, 3)
    n, threads = (128, 256) if m <= 128 else (256, 512)
    return first, GemmTile(m, n, line, threads, streaming_stages(m))
