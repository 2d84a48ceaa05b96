"""AITER's GEMMs on gfx942: D[m, n] in bf16 = A[m, k] · B[n, k]ᵀ in int8, scaled, plus a bias.

Each row of A and of B has a scale. With K split, the workgroups of a tile each clear a share of it
and later add to all of it, so the host launches nothing else.
"""

from __future__ import annotations

from benchmarks.aiter import wheel
from benchmarks.aiter.calls import Buffer, Call, blocks, padded, require_positive

_BLOCK_K = 128


def _catalogue() -> dict[str, dict[str, str]]:
    rows = wheel.kernel_list("gfx942/i8gemm/i8gemm_bf16_perTokenI8.csv")
    return {row["knl_name"]: row for row in rows}


def int8_kernels() -> list[str]:
    """The names that AITER's table of tuned shapes uses."""
    return list(_catalogue())


def int8_tile(name: str) -> tuple[int, int]:
    kernels = _catalogue()
    if name not in kernels:
        raise ValueError(f"AITER has no int8 GEMM named {name!r}: int8_kernels() lists them")
    return int(kernels[name]["tile_m"]), int(kernels[name]["tile_n"])


def int8_gemm(name: str, m: int, n: int, k: int, splits: int = 1) -> Call:
    """A split takes whole blocks of 128 along K, and the host drops those that are left none."""
    require_positive(m=m, n=n, k=k, splits=splits)
    tile = int8_tile(name)
    if n % tile[1] or k % _BLOCK_K:
        raise ValueError(f"n={n} and k={k} must be multiples of {tile[1]} and {_BLOCK_K}: pad them")
    splits = blocks(k, padded(blocks(k, splits), _BLOCK_K))
    fields = (
        *(Buffer("D", 2 * m * n), Buffer("A", m * k), Buffer("B", n * k)),
        *(Buffer("A_scale", 4 * padded(m, tile[0])), Buffer("B_scale", 4 * n)),
        Buffer("Bias", 4 * n),
        *(m, n, k),
        *(k, k, 2 * n),  # The strides of A, B and D, in bytes
        splits,
    )
    grid = n // tile[1] * splits, blocks(m, tile[0]), 1
    return Call(f"gfx942/i8gemm/{_catalogue()[name]['co_name']}", grid, 256, fields, m * n * k)
