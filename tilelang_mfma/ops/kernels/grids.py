"""Launches grids of any size. One that HIP would refuse goes a piece at a time.

    grid = PiecewiseGrid(x, y, z, threads=256, is_long=is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, bz = grid.indices(piece, numbers)

A piece's offsets cost scalar registers and bounds checks. So only a function that is compiled with
`is_long` cuts the axes whose sizes are not constants.
"""

from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.sequences import unsimplified

MOST_THREADS_ALONG_X = 2**32 - 1
MOST_ALONG_Y_OR_Z = 2**16 - 1


def is_long(*sizes: int) -> bool:
    """Whether a call needs pieces, given its sizes of those axes or upper bounds on them."""
    return max(sizes) > MOST_ALONG_Y_OR_Z


class PiecewiseGrid:
    def __init__(self, x: Any, y: Any, z: Any = 1, *, threads: int, is_long: bool) -> None:
        limits = MOST_THREADS_ALONG_X // threads, MOST_ALONG_Y_OR_Z, MOST_ALONG_Y_OR_Z
        self._threads = threads
        self._axes = [_GridAxis(*axis, is_long) for axis in zip((x, y, z), limits, strict=True)]

    def pieces(self) -> Any:
        """Makes the host's loop over the launches."""
        return T.grid(*(axis.pieces for axis in self._axes))

    def kernel(self, piece: Any) -> Any:
        """Makes the `T.Kernel` of one piece."""
        return T.Kernel(*map(_GridAxis.size_of, self._axes, piece), threads=self._threads)

    def indices(self, piece: Any, numbers: Any) -> tuple[Any, ...]:
        """Gives a workgroup's indices in the whole grid, from those in its piece."""
        return tuple(map(_GridAxis.index, self._axes, piece, numbers))


class _GridAxis:
    def __init__(self, size: Any, most: int, is_long: bool) -> None:
        constant = getattr(size, "value", size)
        self._is_cut = constant > most if isinstance(constant, int) else is_long
        self._size, self._most = size, most
        self.pieces = T.ceildiv(size, most) if self._is_cut else 1

    def size_of(self, piece: Any) -> Any:
        return T.min(self._size - piece * self._most, self._most) if self._is_cut else self._size

    def index(self, piece: Any, number: Any) -> Any:
        """Adds the offset, hidden from the simplifier, which would overflow it times a stride."""
        return T.max(unsimplified(piece * self._most + number), 0) if self._is_cut else number
