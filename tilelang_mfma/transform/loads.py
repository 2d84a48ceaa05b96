"""The code of a fill: range-checked buffer loads, into registers or straight into LDS.

A buffer load's descriptor is aimed at the tile's corner on every trip, with scalar arithmetic in 64
bits. So a lane's offset never changes, and tensors may be of any size. Rows beyond the tensor's end
are cut off by the descriptor's length; a lane that is outside it otherwise gets an offset that no
length reaches. Either way it reads zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from math import prod

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.transfer import Transfer, element_size
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST, Move, Pattern, find_moves
from tilelang_mfma.layout.tir import as_expr, evaluate
from tilelang_mfma.tileop.call import is_shared
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fills import LARGEST_OFFSET, Fill, TileRead
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.vectors import Vectors

_NOWHERE = LARGEST_OFFSET + (1 << 15)

Trip = Callable[[tirx.Stmt], tirx.Stmt]
"""Turns a statement about the loop's current trip into one about some other trip."""


def _int32(value: Index) -> tirx.PrimExpr:
    return as_expr(value).astype("int32")


def _if_all(conditions: Sequence[tirx.PrimExpr], value: Index, otherwise: int) -> tirx.PrimExpr:
    if not conditions:
        return as_expr(value)
    return device.call(device.template("if_all"), value, otherwise, *conditions, dtype="int32")


class BufferLoads:
    """The loads of one `TileRead`, by threads arranged in `pattern`."""

    def __init__(
        self, kernel: Kernel, fill: Fill, read: TileRead, pattern: Pattern, thread: Index
    ) -> None:
        self._kernel, self._fill, self._read, self._pattern, self._thread = (
            kernel,
            fill,
            read,
            pattern,
            thread,
        )
        self._size = element_size(read.buffer)
        self._descriptor = device.array(f"{read.buffer.name}_descriptor", 4, "int32")
        self._limits = device.array(f"{read.buffer.name}_limits", 2 * len(read.origin), "int32")

        # Only neighbours along the last axis may share a load, so the others get spacious strides.
        grid = dict(zip(fill.variables, pattern.table(), strict=True))
        offsets = np.zeros(pattern.table()[0].shape, np.int64)
        for step, extent in zip(read.relative, read.extents, strict=True):
            offsets = offsets * (extent // WIDEST + 2) * WIDEST + evaluate(as_expr(step), grid)
        self.moves = find_moves(
            pattern.distribution, offsets[None] * (1 if read.width > 1 else 2), self._size
        )

        self._whole_tile: list[tirx.PrimExpr] = []
        self._lane_limits: list[tuple[int, bool]] = []
        """(axis, whether it is the upper limit) for each limit that lanes must check."""
        self._rows: int | None = None
        """The axis whose upper limit the descriptor's length enforces."""
        for dim in range(len(read.origin)):
            self._guard(dim)

    def _guard(self, dim: int) -> None:
        kernel, read = self._kernel, self._read
        start, extent, size = as_expr(read.origin[dim]), read.extents[dim], read.buffer.shape[dim]
        on_grid = not kernel.unproved(start % extent == 0)
        if below := kernel.unproved(start >= 0):
            if on_grid:
                self._whole_tile += below
            else:
                self._lane_limits.append((dim, False))
        known = read.within_rows and dim == len(read.origin) - 1
        if not known and kernel.unproved(start + extent <= size):
            if not kernel.unproved((size - start) % extent == 0):
                self._whole_tile += kernel.unproved(start < size)
            elif self._is_outermost(dim):
                self._rows = dim
            else:
                self._lane_limits.append((dim, True))

    def _is_outermost(self, dim: int) -> bool:
        """Whether all that lies beyond this axis's limit comes, in memory, after all within it."""
        read, strides = self._read, self._read.strides
        if any(extent > 1 for extent in read.extents[:dim]) or dim == len(strides) - 1:
            return False
        inner = range(dim + 1, len(strides))
        nested = (strides[d - 1] >= read.buffer.shape[d] * strides[d] for d in inner)
        return not self._kernel.unproved(
            *nested, *(read.origin[d] >= 0 for d in inner if read.extents[d] > 1)
        )

    def declarations(self) -> list[tirx.Stmt]:
        return [tirx.AllocBuffer(self._descriptor), tirx.AllocBuffer(self._limits)]

    def aim(self, trip: Trip, active: Sequence[tirx.PrimExpr]) -> tirx.Stmt:
        """Describe a trip's tile. Unless `active` holds, its loads read nothing and give zero."""
        read = self._read
        corner = sum(
            as_expr(o).astype("int64") * as_expr(s).astype("int64")
            for o, s in zip(read.origin, read.strides, strict=True)
        )
        length, exists = as_expr(LARGEST_OFFSET), list(self._whole_tile)
        if (dim := self._rows) is not None:
            left = read.buffer.shape[dim] - read.origin[dim]
            length = (
                _int32(tirx.min(left, read.extents[dim])) * _int32(read.strides[dim]) * self._size
            )
            exists.append(left > 0)
        live = tirx.Var("live", "bool")
        length = _if_all([live, *exists], length, 0)
        body = [
            device.run(
                device.template("describe"),
                self._descriptor,
                read.buffer,
                corner * self._size,
                length,
            )
        ]
        for dim, upper in self._lane_limits:
            limit = as_expr((read.buffer.shape[dim] if upper else 0) - read.origin[dim])
            if limit.dtype.bits > 32:
                limit = tirx.max(tirx.min(limit, read.extents[dim]), 0)
            body.append(ir.store(self._limits, [2 * dim + upper], limit))
        return ir.substitute(
            trip(device.sequence(body)), {live: tirx.all(*active) if active else tirx.const(True)}
        )

    def _offset(self, move: Move) -> tirx.PrimExpr:
        read = self._read
        element = dict(
            zip(
                self._fill.variables,
                self._pattern.element(self._thread, move.register),
                strict=True,
            )
        )
        steps = [_int32(ir.substitute(step, element)) for step in read.relative]
        offset = sum(
            step * _int32(stride)
            for step, stride, n in zip(steps, read.strides, read.extents, strict=True)
            if n > 1
        )
        inside = [ir.substitute(condition, element) for condition in self._fill.conditions]
        for dim, upper in self._lane_limits:
            limit = self._limits[2 * dim + upper]
            inside.append(steps[dim] < limit if upper else steps[dim] >= limit)
        offset = as_expr(offset * self._size)
        return _if_all(inside, offset, _NOWHERE)

    def load(self, move: Move, registers: tirx.Buffer, trip: Trip) -> tirx.Stmt:
        name = device.template(
            "buffer_load", device.register_slice(self._size, move.count, move.stride)
        )
        return trip(
            device.run(name, registers, move.register, self._descriptor, self._offset(move))
        )

    def load_to_lds(self, move: Move, address: Index, distance: int, trip: Trip) -> tirx.Stmt:
        width, first = move.count * self._size, move is self.moves[0]
        name, place = (
            device.template("buffer_load_to_lds", width, distance, first),
            tirx.Var("place", "int32"),
        )
        return ir.substitute(
            trip(device.run(name, place, self._descriptor, self._offset(move))), {place: address}
        )


class Staging:
    """A fill in two halves, with registers between them: `load`, and later `store`."""

    def __init__(
        self,
        kernel: Kernel,
        vectors: Vectors,
        fill: Fill,
        pattern: Pattern,
        elementwise: Callable[[tirx.Stmt, tirx.Var], tirx.Stmt],
    ) -> None:
        """`elementwise(body, register)` loops over the elements of a fragment's fill."""
        self._vectors, self._fill, self._pattern = vectors, fill, pattern
        self._elementwise = elementwise
        self._thread = thread = kernel.thread % pattern.distribution.threads
        window = vectors.window(fill.target) if is_shared(fill.target.buffer) else None
        target, count = fill.target.buffer, pattern.distribution.registers
        self._loads = [BufferLoads(kernel, fill, read, pattern, thread) for read in fill.reads]
        dtypes = [read.buffer.dtype for read in fill.reads] or [target.dtype]
        self._queue = [
            [device.array(f"{target.name}_next", count, dtype) for dtype in dtypes]
            for _ in range(max(fill.ahead, 1))
        ]
        """Loads go in at the end, and `store` takes from the front."""
        self._staged = self._queue[0]
        self._transfer = None if window is None else Transfer(pattern, window, thread)
        self._aimed = False
        self._ready = self._staged[0]
        if window is not None and fill.reads and not fill.is_copy:
            self._ready = device.array(f"{target.name}_ready", count, target.dtype)
        self._tables = {
            ir.id_of(entry): (entry, device.array(f"{entry.buffer.name}_next", count, entry.dtype))
            for entry in (
                fill.table_entries() if fill.prefetched and window and not fill.reads else ()
            )
        }

    @property
    def registers(self) -> int:
        return sum(int(array.shape[0]) * element_size(array) for array in self._staged) // 4

    def declarations(self) -> list[tirx.Stmt]:
        arrays = [
            tirx.AllocBuffer(array) for array in dict.fromkeys([*chain(*self._queue), self._ready])
        ]
        arrays += [tirx.AllocBuffer(array) for _, array in self._tables.values()]
        arrays += [self._transfer.declare()] if self._transfer else []
        return arrays + [d for loads in self._loads for d in loads.declarations()]

    def aim_once(self) -> list[tirx.Stmt]:
        """For a fill that always goes to the same place. It must come before `store` is built."""
        self._aimed = True
        return [self._transfer.aim(), self._transfer.conceal()] if self._transfer else []

    def at_once(self) -> tirx.Stmt:
        return device.sequence([*self.declarations(), *self.load(_now), *self.store(_now)])

    def look_up(self, trip: Trip, *, first: bool = False) -> list[tirx.Stmt]:
        """Read the table entries that a later `load` needs, so that it does not wait for them."""

        def entries(entry: tirx.BufferLoad, array: tirx.Buffer) -> tirx.Stmt:
            return self._each(lambda register, _: ir.store(array, [register], entry), 1)

        reads = (entries(*table) for table in self._tables.values())
        return [moved for read in reads if not (moved := trip(read)).same_as(read) or first]

    def shift(self) -> list[tirx.Stmt]:
        """Move the queue up. In a loop unrolled far enough, that only renames registers."""
        return [
            device.run(device.template("copy_all", int(to.shape[0]) * element_size(to)), to, source)
            for near, far in pairwise(self._queue)
            for to, source in zip(near, far, strict=True)
        ]

    def load(self, trip: Trip, active: Sequence[tirx.PrimExpr] = ()) -> list[tirx.Stmt]:
        if not self._loads:
            return [trip(self._each(self._gather))]
        body = [loads.aim(trip, active) for loads in self._loads]
        for loads, registers in zip(self._loads, self._queue[-1], strict=True):
            body += [loads.load(move, registers, trip) for move in loads.moves]
        return body

    def store(self, trip: Trip) -> list[tirx.Stmt]:
        fill, transfer = self._fill, self._transfer
        if transfer is None:
            store = fill.body
            return [
                trip(self._each(lambda r, _: ir.store(store.buffer, store.indices, self._value(r))))
            ]
        body = [] if self._aimed else [trip(transfer.aim())]
        if self._ready is not self._staged[0]:
            body.append(trip(self._each(lambda r, _: ir.store(self._ready, [r], self._value(r)))))
        return body + [transfer.write(move, self._ready) for move in transfer.moves]

    def refills(
        self, stored: Trip, loaded: Trip, following: Trip, active: Sequence[tirx.PrimExpr]
    ) -> list[tirx.Stmt]:
        """`store` and then `load`, in as many pieces as there are registers that can go alone."""
        stores, loads = self.store(stored), self.load(loaded, active)
        if not self._fill.is_copy or self._transfer is None:
            return [device.sequence(stores + loads + self.look_up(following))]
        waiting = dict(zip(self._loads[0].moves, loads[1:], strict=True))
        pieces, piece = [], [loads[0]]
        free: set[int] = set()
        for move, store in zip(self._transfer.moves, stores, strict=True):
            free.update(move.registers)
            issued = [waiting.pop(m) for m in list(waiting) if free.issuperset(m.registers)]
            piece += [store, *issued]
            if issued:
                pieces.append(device.sequence(piece))
                piece = []
        return pieces

    def _gather(self, register: Index, first: Index) -> tirx.Stmt:
        def looked_up(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
            found = self._tables.get(ir.id_of(load))
            return None if found is None else ir.load(found[1], [first])

        return ir.store(
            self._staged[0], [register], ir.rewrite(self._fill.value, looked_up, "BufferLoad")
        )

    def _value(self, register: Index) -> tirx.PrimExpr:
        if not self._fill.reads:
            return ir.load(self._staged[0], [register])
        staged = {
            ir.id_of(read.load): array
            for read, array in zip(self._fill.reads, self._staged, strict=True)
        }
        return ir.rewrite(
            self._fill.value,
            lambda load: (
                ir.load(staged[ir.id_of(load)], [register]) if ir.id_of(load) in staged else None
            ),
            "BufferLoad",
        )

    def _each(
        self, body: Callable[[Index, Index], tirx.Stmt], lanes: int | None = None
    ) -> tirx.Stmt:
        """`body(register, first)` for each element, or the first `lanes` of each vector.

        It is a statement about the fill's variables; `first` is the vector's first register.
        """
        if self._transfer is None:
            register = tirx.Var("register", "int32")
            return self._elementwise(body(register, register), register)
        found = self._pattern.distribution
        blocks, height, width = found.counts

        def vector(block: Index, row: Index) -> tirx.Stmt:
            first = found.register((block, row, 0))
            top, left = self._pattern.element(self._thread, first)

            def element(lane: Index) -> tirx.Stmt:
                place = dict(zip(self._fill.variables, (top, left + lane), strict=True))
                return ir.substitute(body(first + lane * found.strides[2], first), place)

            return self._vectors.loop(lanes or width, element)

        return device.loop(blocks, lambda block: device.loop(height, partial(vector, block)))


def _now(statement: tirx.Stmt) -> tirx.Stmt:
    return statement


class Direct:
    """A fill that goes from global memory into one slot of a ring in LDS, a wave at a time."""

    def __init__(self, kernel: Kernel, fill: Fill, pattern: Pattern) -> None:
        self._fill, self._pattern = fill, pattern
        self._loads = BufferLoads(kernel, fill, fill.reads[0], pattern, kernel.thread)
        self._wave = device.array("wave", 1, "int32")
        self._thread = kernel.thread

    @property
    def count(self) -> int:
        """Instructions in each wave."""
        return len(self._loads.moves)

    def declarations(self) -> list[tirx.Stmt]:
        wave = device.call(device.template("uniform"), self._thread // WAVE, dtype="int32")
        once = [tirx.AllocBuffer(self._wave), ir.store(self._wave, [0], wave)]
        return self._loads.declarations() + once

    def refills(self, slot: Index, trip: Trip, active: Sequence[tirx.PrimExpr]) -> list[tirx.Stmt]:
        found, ring = self._pattern.distribution, self._fill.target.buffer
        vectors, width = found.shape[0], prod(found.shape[1:])
        pieces = []
        for move in self._loads.moves:
            first, distance = self._wave[0] * WAVE, move.register // width * found.threads
            if distance + found.threads > vectors:  # The last waves repeat the first vectors.
                first, distance = tirx.truncmod(first + distance, vectors), 0
            size = width * element_size(ring)
            address = device.lds_address(ring) + slot * self._fill.bytes + first * size
            pieces.append(self._loads.load_to_lds(move, address, distance * size, trip))
        return [device.sequence([self._loads.aim(trip, active), pieces[0]]), *pieces[1:]]
