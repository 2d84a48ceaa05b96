"""Emits the TIR that moves a distributed tile between LDS and registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np
from tvm import arith, tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import Move, Pattern, find_moves
from tilelang_mfma.layout.tir import as_expr

_MOST_ADDRESSES = 1 << 23
"""Guards compile time: with more offsets to tabulate (32 MiB of int32), elements move singly."""


@dataclass(frozen=True, eq=False)
class Window:
    """Views the part of an LDS buffer that starts at `origin` and runs along the last two axes."""

    buffer: tirx.Buffer
    origin: tuple[Index, ...]
    offset: Callable[..., Index]
    """The buffer's layout: from indices to the offset in elements."""

    def moved(self, dim: int, distance: Index) -> Window:
        """Shifts the origin along the rows (0) or the columns (1)."""
        origin = list(self.origin)
        origin[dim - 2] = origin[dim - 2] + distance
        return replace(self, origin=tuple(origin))

    def at(self, origin: Sequence[Index], row: Index, column: Index) -> Index:
        return self.offset(*origin[:-2], origin[-2] + row, origin[-1] + column)

    def starts(self, shape: Sequence[int]) -> list[range]:
        """Lists, for each axis, every value that the origin of a part of this shape could have."""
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


class Transfer:
    """Plans the moves between a window and registers, and their addresses.

    Moves whose addresses differ by a constant in every thread share one address register, and the
    constant becomes the instruction's offset.
    """

    def __init__(
        self, pattern: Pattern, window: Window, thread: Index, *, transposed_reads: bool = False
    ) -> None:
        self._pattern, self._window, self._thread = pattern, window, thread
        self.buffer, self._size = window.buffer, ir.element_size(window.buffer)
        distribution = pattern.distribution
        starts = window.starts(pattern.shape)
        cases = prod(map(len, starts))
        self._reference: list[int] | None = None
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
                self._reference = [start[0] for start in starts]
        self._bases = ir.array(f"{window.buffer.name}_at", len(self._leaders), "int32")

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

    def compute_addresses(self) -> tirx.Stmt:
        """Sets the address registers. This must come before the moves."""
        window = self._window
        origin = [tirx.Cast("int32", as_expr(start)) for start in window.origin]
        places = (self._pattern.element(*move.source(self._thread)) for move in self._leaders)
        start = helpers.LDS_ADDRESS.value("int32", window.buffer)

        def address(place: Sequence[Index]) -> tirx.PrimExpr:
            if self._reference is None:
                return start + window.at(origin, *place) * self._size
            # The thread's part is then loop-invariant, and is computed once.
            shift = window.at(origin, 0, 0) - window.at(self._reference, 0, 0)
            own = start + window.at(self._reference, *place) * self._size
            return helpers.MOVED.value("int32", own, shift * self._size)

        return ir.sequence(
            tirx.BufferStore(self._bases, address(place), [i]) for i, place in enumerate(places)
        )

    def make_opaque(self) -> tirx.Stmt:
        """Makes the addresses opaque VGPRs, or LLVM redoes their last addition in the loop."""
        bases = self._bases
        return ir.loop(
            len(self._leaders),
            lambda i: ir.store(bases, [i], helpers.OPAQUE_VGPR.value("int32", bases[i])),
        )

    def is_like(self, other: Transfer) -> bool:
        """Tells whether both move the same elements of a tile to the same threads and registers."""
        return bool(
            self.buffer.same_as(other.buffer)
            and self._pattern == other._pattern
            and all(map(ir.same, self._window.origin, other._window.origin))
            and ir.same(self._thread, other._thread)
        )

    def read(self, move: Move, registers: tirx.Buffer, shift: Index = 0) -> tirx.Stmt:
        """Reads one move, `shift` bytes beyond its computed address."""
        helper = helpers.LDS_READ_TRANSPOSED if move.transposed else helpers.LDS_READ
        return self._call(helper, move, registers, shift)

    def write(self, move: Move, registers: tirx.Buffer) -> tirx.Stmt:
        return self._call(helpers.LDS_WRITE, move, registers, 0)

    def _call(
        self, helper: helpers.Helper, move: Move, registers: tirx.Buffer, shift: Index
    ) -> tirx.Stmt:
        base, distance = self._addresses[move]
        part = helpers.register_slice(self._size, move.count, move.stride)
        address = (self._bases[base] + shift, distance * self._size)
        return helper[part](registers, move.register, *address)
