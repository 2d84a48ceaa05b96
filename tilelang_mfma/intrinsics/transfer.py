"""TIR that moves a distributed tile between LDS and registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np
from tvm import arith, tirx

from tilelang_mfma.intrinsics import device
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import Move, Pattern, find_moves
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tir import as_expr

_MOST_ADDRESSES = 1 << 23
"""A slice that could start in so many places that this is exceeded moves element by element."""


@dataclass(frozen=True, eq=False)
class Window:
    """The part of an LDS buffer that starts at `origin` and runs along the last two axes."""

    buffer: tirx.Buffer
    origin: tuple[Index, ...]
    offset: Callable[..., Index]
    """The buffer's layout: from indices to the offset in elements."""

    def moved(self, dim: int, distance: Index) -> Window:
        """Along the rows (0) or the columns (1)."""
        origin = list(self.origin)
        origin[dim - 2] = origin[dim - 2] + distance
        return replace(self, origin=tuple(origin))

    def at(self, origin: Sequence[Index], row: Index, column: Index) -> Index:
        return self.offset(*origin[:-2], origin[-2] + row, origin[-1] + column)

    def starts(self, shape: Sequence[int]) -> list[range]:
        """For each axis, every value that the origin of a part of this `shape` could have."""
        extents = [1] * (len(self.origin) - 2) + list(shape)
        return [
            possible_values(start, int(whole) - extent)
            for start, whole, extent in zip(self.origin, self.buffer.shape, extents, strict=True)
        ]


def possible_values(start: Index, highest: int) -> range:
    if isinstance(start, int | tirx.IntImm):
        return range(int(start), int(start) + 1)
    known = arith.Analyzer().modular_set(start)
    step = int(known.coeff) or highest + 1
    return range(int(known.base), max(highest, int(known.base)) + 1, step)


def stacked(buffer: tirx.Buffer, tile: TileLayout | None = None) -> Callable[..., Index]:
    """The offsets in a buffer that is a stack of such tiles, or is row-major if none is given."""
    *leading, rows, columns = (int(n) for n in buffer.shape)
    inner = tile or TileLayout((rows, columns), 1)
    strides = [prod(leading[i + 1 :]) * rows * columns for i in range(len(leading))]
    return lambda *at: sum(map(lambda i, s: i * s, at, strides)) + inner.offset(*at[-2:])


def element_size(buffer: tirx.Buffer) -> int:
    return int(buffer.dtype.bits * buffer.dtype.lanes + 7) // 8


class Transfer:
    """The moves between a window and registers, and their addresses.

    Moves whose addresses differ by a constant in every thread share one address register, and the
    constant becomes the instruction's offset.
    """

    def __init__(
        self, pattern: Pattern, window: Window, thread: Index, *, transposed_reads: bool = False
    ) -> None:
        self._pattern, self._window, self._thread = pattern, window, thread
        self.buffer, self._size = window.buffer, element_size(window.buffer)
        distribution = pattern.distribution
        starts = window.starts(pattern.shape)
        cases = prod(map(len, starts))
        self._anchor: list[int] | None = None
        """An origin whose addresses differ from any other's by the same amount in all threads."""
        if cases * distribution.threads * distribution.registers > _MOST_ADDRESSES:
            self.moves = tuple(Move(r, 1, 1) for r in range(distribution.registers))
            self._leaders = list(self.moves)
            self._addresses = {move: (i, 0) for i, move in enumerate(self.moves)}
        else:
            origins = np.array(list(product(*starts)), np.int32).T[..., None, None]
            offsets = window.at(list(origins), *pattern.table())
            self.moves = find_moves(
                distribution, offsets, self._size, transposed_reads=transposed_reads
            )
            self._share_addresses(offsets)
            if cases > 1 and not np.ptp(offsets - offsets[:1], axis=(1, 2)).any():
                self._anchor = [start[0] for start in starts]
        self._bases = device.array(f"{window.buffer.name}_at", len(self._leaders), "int32")

    def _share_addresses(self, offsets: np.ndarray) -> None:
        classes: dict[bytes, tuple[int, int]] = {}
        self._leaders, self._addresses = [], {}
        tables = {move: move.addresses(offsets) for move in self.moves}
        for move in sorted(self.moves, key=lambda m: tables[m].flat[0]):
            first = int(tables[move].flat[0])
            key = (tables[move] - first).tobytes()
            if key not in classes:
                classes[key] = (len(self._leaders), first)
                self._leaders.append(move)
            self._addresses[move] = (classes[key][0], first - classes[key][1])

    def declare(self) -> tirx.Stmt:
        return tirx.AllocBuffer(self._bases)

    def aim(self) -> tirx.Stmt:
        """Work out the addresses. It must come before the moves."""
        window = self._window
        origin = [tirx.Cast("int32", as_expr(start)) for start in window.origin]
        places = (self._pattern.element(*move.source(self._thread)) for move in self._leaders)
        start = device.lds_address(window.buffer)

        def address(place: Sequence[Index]) -> tirx.PrimExpr:
            if self._anchor is None:
                return start + window.at(origin, *place) * self._size
            # The thread's part is then the same on every trip of a loop, and is worked out once.
            shift = window.at(origin, 0, 0) - window.at(self._anchor, 0, 0)
            own = start + window.at(self._anchor, *place) * self._size
            return device.call(device.template("moved"), own, shift * self._size, dtype="int32")

        return device.sequence(
            tirx.BufferStore(self._bases, address(place), [i]) for i, place in enumerate(places)
        )

    def conceal(self) -> tirx.Stmt:
        """Keep the compiler from redoing the last addition of `aim` on every trip of a loop."""
        bases = self._bases
        return device.loop(
            len(self._leaders), lambda i: tirx.BufferStore(bases, device.concealed(bases[i]), [i])
        )

    def advance(self, distance: Index) -> tirx.Stmt:
        """Move the addresses on by `distance` bytes."""
        bases = self._bases
        return device.loop(
            len(self._leaders), lambda i: tirx.BufferStore(bases, bases[i] + distance, [i])
        )

    def slice(self, move: Move) -> str:
        return device.register_slice(self._size, move.count, move.stride)

    def read(self, move: Move, registers: tirx.Buffer) -> tirx.Stmt:
        return self._call("lds_read_transposed" if move.transposed else "lds_read", move, registers)

    def write(self, move: Move, registers: tirx.Buffer) -> tirx.Stmt:
        return self._call("lds_write", move, registers)

    def _call(self, helper: str, move: Move, registers: tirx.Buffer) -> tirx.Stmt:
        base, distance = self._addresses[move]
        name = device.template(helper, self.slice(move))
        return device.run(name, registers, move.register, self._bases[base], distance * self._size)
