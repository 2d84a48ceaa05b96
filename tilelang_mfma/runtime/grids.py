"""The largest grid that every release of HIP launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm_ffi

CHECK_GRID = "tilelang_mfma.check_grid"
"""What host code calls for a grid that is too large. Saved libraries hold this name."""

_MOST_THREADS_ALONG_X = 2**32 - 1
_MOST_ALONG_X = 2**31 - 1
_MOST_ALONG_Y_OR_Z = 2**16


def grid_limits(threads_along_x: int) -> tuple[int, int, int]:
    """Returns the most workgroups on each axis, as `hipModuleLaunchKernel` checks them.

    The source is ROCm's `hip_module.cpp`.
    """
    along_x = min(_MOST_THREADS_ALONG_X // threads_along_x, _MOST_ALONG_X)
    return along_x, _MOST_ALONG_Y_OR_Z, _MOST_ALONG_Y_OR_Z


def check_grid(symbol: str, grid: Sequence[int], threads_along_x: int) -> None:
    for axis, size, most in zip("xyz", grid, grid_limits(threads_along_x), strict=True):
        if size > most:
            way = "give each workgroup more work" if axis == "x" else "make that the first axis"
            raise ValueError(
                f"{symbol} has a grid of {tuple(grid)}, but HIP launches at most {most} workgroups "
                f"along {axis}: {way}, or put T.Kernel in a loop over parts of the grid"
            )


@tvm_ffi.register_global_func(CHECK_GRID, override=True)
def _check_grid(symbol: str, threads_along_x: int, *grid: Any) -> None:
    check_grid(symbol, grid, threads_along_x)
