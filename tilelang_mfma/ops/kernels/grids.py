"""Grids of any size. One that HIP would refuse is launched a piece at a time.

    grid = Grid(x, y, z, threads=256, is_long=is_long)
    with grid.pieces() as piece, grid.kernel(piece) as numbers:
        bx, by, bz = grid.place(piece, numbers)

A piece's offsets cost scalar registers and bounds checks. So only a function that is compiled with
`is_long` cuts the axes whose sizes are not constants.
"""

from typing import Any

import tilelang.language as T

from tilelang_mfma.ops.kernels.sequences import settled

MOST_THREADS_ALONG_X = 2**32 - 1
MOST_ALONG_Y_OR_Z = 2**16 - 1


def is_long(*sizes: int) -> bool:
    """Takes a call's sizes of those axes, or upper bounds on them."""
    return max(sizes) > MOST_ALONG_Y_OR_Z


class Grid:
    def __init__(self, x: Any, y: Any, z: Any = 1, *, threads: int, is_long: bool) -> None:
        limits = MOST_THREADS_ALONG_X // threads, MOST_ALONG_Y_OR_Z, MOST_ALONG_Y_OR_Z
        self._threads = threads
        self._axes = [_Axis(*axis, is_long) for axis in zip((x, y, z), limits, strict=True)]

    def pieces(self) -> Any:
        """The host's loop over the launches."""
        return T.grid(*(axis.pieces for axis in self._axes))

    def kernel(self, piece: Any) -> Any:
        """The `T.Kernel` of one piece."""
        return T.Kernel(*map(_Axis.size_of, self._axes, piece), threads=self._threads)

    def place(self, piece: Any, numbers: Any) -> tuple[Any, ...]:
        """A workgroup's numbers in the whole grid, from those in its piece."""
        return tuple(map(_Axis.place, self._axes, piece, numbers))


class _Axis:
    def __init__(self, size: Any, most: int, is_long: bool) -> None:
        constant = getattr(size, "value", size)
        self._is_cut = constant > most if isinstance(constant, int) else is_long
        self._size, self._most = size, most
        self.pieces = T.ceildiv(size, most) if self._is_cut else 1

    def size_of(self, piece: Any) -> Any:
        return T.min(self._size - piece * self._most, self._most) if self._is_cut else self._size

    def place(self, piece: Any, number: Any) -> Any:
        """The sum is hidden from the simplifier, which would overflow `most` times a stride."""
        return T.max(settled(piece * self._most + number), 0) if self._is_cut else number
