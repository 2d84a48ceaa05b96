"""Configurations worth trying for a GEMM."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from tilelang.backend.target import determine_target
from tilelang.language import dtype as tile_dtype
from tilelang.rocm.target import target_get_mcpu

from tilelang_mfma.arch import WAVE, Arch, get_arch

_SIDES = (16, 32, 64, 128, 256)
_ROW_BYTES = (128, 64, 256)
"""Of a tile's row along K, best first: one cache line, then a half, then two."""
_WAVES = (4, 8, 2, 1)
_ACCUMULATORS = range(4, 257)
"""Elements of C that one lane can hold."""
_MACS_PER_LOAD = 64
"""Roughly what loading one element costs, in multiply-adds. It only orders the tiles."""
_TILES = 6


def gemm_configs(
    M: int, N: int, K: int, dtype: Any = "float16", arch: str | None = None
) -> list[dict[str, int]]:
    """Candidates for `tilelang.autotune`, likeliest first.

    Each has `block_M`, `block_N`, `block_K`, `threads` and `num_stages`. `dtype` is the type of
    the operands, and `arch` defaults to the chip that the target `"hip"` means.
    """
    for name, size in zip("MNK", (M, N, K), strict=True):
        if not hasattr(size, "__index__") or operator.index(size) < 1:
            raise ValueError(f"{name} is {size!r}: give a positive int, a typical one if it varies")
    chip = get_arch(arch or target_get_mcpu(determine_target("hip", return_object=True)))
    bits = tile_dtype(dtype).bits
    depths = dict.fromkeys(min(row * 8 // bits, _covering(K)) for row in _ROW_BYTES)
    tiles = sorted(itertools.product(_sides(M), _sides(N)), key=lambda t: _cost(M, N, t, chip))
    return [
        {"block_M": m, "block_N": n, "block_K": k, "threads": waves * WAVE, "num_stages": 2}
        for m, n in tiles[:_TILES]
        for waves in [w for w in _WAVES if m * n // (w * WAVE) in _ACCUMULATORS][:2]
        for k in depths
        if (m + n) * k * bits // 8 <= chip.lds_bytes
    ]


def _covering(size: int) -> int:
    """The smallest power of two that holds `size`, and one instruction."""
    return max(_SIDES[0], 1 << (int(size) - 1).bit_length())


def _sides(size: int) -> list[int]:
    return [side for side in _SIDES if side <= _covering(size)]


def _cost(M: int, N: int, tile: tuple[int, int], chip: Arch) -> int:
    """The work of the busiest compute unit, for each step along K."""
    m, n = tile
    workgroups = -(-M // m) * -(-N // n)
    return -(-workgroups // chip.compute_units) * (m * n + _MACS_PER_LOAD * (m + n))
