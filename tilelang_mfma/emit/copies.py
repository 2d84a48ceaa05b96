"""The code of a copy: range-checked buffer loads, into registers or straight into LDS.

A buffer load's descriptor points at the tile's corner on every iteration, by scalar arithmetic in
64 bits. So a lane's offset never changes, and tensors may be of any size. Rows beyond the tensor's
end are cut off by the descriptor's length; a lane that is outside it otherwise gets an offset that
no length reaches. Either way it reads zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise, starmap

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.ir import element_size
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.elements import unshared
from tilelang_mfma.emit.gathers import Retime, RowLoads
from tilelang_mfma.emit.maps import emit_map
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.emit.vectors import vector_loop
from tilelang_mfma.intrinsics.transfer import Transfer
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import Move, Pattern
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan import budget
from tilelang_mfma.plan.sources import find_source
from tilelang_mfma.plan.tiles import copy_pattern
from tilelang_mfma.program.copies import LARGEST_OFFSET, Copy, TileRead
from tilelang_mfma.program.kernel import Kernel

_NOWHERE = (LARGEST_OFFSET + (1 << 31)) // 2
"""An offset beyond every descriptor, halfway to where an int32 overflows."""
_WORD = "int32"


def _int32(value: Index) -> tirx.PrimExpr:
    return as_expr(value).astype("int32")


def _if_all(conditions: Sequence[tirx.PrimExpr], value: Index, otherwise: int) -> tirx.PrimExpr:
    if not conditions:
        return as_expr(value)
    return helpers.IF_ALL.value("int32", value, otherwise, *conditions)


class BufferLoads:
    """The loads of one `TileRead`, by threads arranged in `pattern`."""

    def __init__(
        self, kernel: Kernel, copy: Copy, read: TileRead, pattern: Pattern, thread: Index
    ) -> None:
        self._kernel, self._facts, self._copy, self._read = kernel, kernel.facts, copy, read
        self._thread = thread
        self._size = element_size(read.buffer)
        self._descriptor = ir.array(f"{read.buffer.name}_descriptor", 4, "int32")
        self._length = ir.array(f"{read.buffer.name}_length", 3, "int32")
        """In bytes; the tile's rows; and those of them that are within the tensor."""
        self._limits = ir.array(f"{read.buffer.name}_limits", 2 * len(read.origin), "int32")

        self.source = find_source(copy, read, pattern)
        self.moves = self.source.moves

        self._whole_tile: list[tirx.PrimExpr] = []
        self._lane_limits: list[tuple[int, bool]] = []
        """(axis, whether it is the upper limit) for each limit that lanes must check."""
        self._rows: int | None = None
        """The axis whose upper limit the descriptor's length enforces."""
        for dim in range(len(read.origin)):
            self._guard(dim)

    def _guard(self, dim: int) -> None:
        facts, read = self._facts, self._read
        start, extent, size = as_expr(read.origin[dim]), read.extents[dim], read.buffer.shape[dim]
        on_grid = not facts.unproved(start % extent == 0)
        if below := facts.unproved(start >= 0):
            if on_grid:
                self._whole_tile += below
            else:
                self._lane_limits.append((dim, False))
        known = read.within_rows and dim == len(read.origin) - 1
        if not known and facts.unproved(start + extent <= size):
            if not facts.unproved((size - start) % extent == 0):
                self._whole_tile += facts.unproved(start < size)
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
        return not self._facts.unproved(
            *nested, *(read.origin[d] >= 0 for d in inner if read.extents[d] > 1)
        )

    def declarations(self) -> list[tirx.Stmt]:
        arrays = [*map(tirx.AllocBuffer, (self._descriptor, self._length, self._limits))]
        if self._rows is None:
            return arrays
        most = self._read.extents[self._rows]
        if self._copy.prefetched:  # Between two constants, LLVM clamps in the vector unit.
            most = helpers.UNIFORM.value("int32", helpers.OPAQUE_VGPR.value("int32", most))
        return [*arrays, ir.store(self._length, [1], most)]

    def compute_addresses(self, retime: Retime, active: Sequence[tirx.PrimExpr]) -> tirx.Stmt:
        """Describes an iteration's tile. Unless `active` holds, its loads only give zero."""
        read = self._read
        corner = sum(
            as_expr(o).astype("int64") * as_expr(s).astype("int64")
            for o, s in zip(read.origin, read.strides, strict=True)
        )
        # Each statement is short enough for the shadow of one MFMA. Direct loads keep them there.
        body, length, live = [], as_expr(LARGEST_OFFSET), tirx.Var("live", "bool")
        scalar = partial(helpers.OPAQUE_SGPR.value, "int32") if self._copy.direct else as_expr
        if (dim := self._rows) is not None:
            left = as_expr(read.buffer.shape[dim] - read.origin[dim])
            rows = tirx.max(tirx.min(left, self._length[1].astype(left.dtype)), 0)
            body.append(ir.store(self._length, [2], scalar(_int32(rows))))
            length = self._length[2] * _int32(read.strides[dim]) * self._size
        describe = helpers.DESCRIBE[self._copy.direct]
        body += [
            ir.store(self._length, [0], scalar(_if_all([live, *self._whole_tile], length, 0))),
            describe(self._descriptor, read.buffer, corner * self._size, self._length[0]),
        ]
        for dim, upper in self._lane_limits:
            limit = as_expr((read.buffer.shape[dim] if upper else 0) - read.origin[dim])
            if limit.dtype.bits > 32:
                limit = tirx.max(tirx.min(limit, read.extents[dim]), 0)
            body.append(ir.store(self._limits, [2 * dim + upper], limit))
        code = retime(ir.sequence(body))
        if ir.CHOICE in map(ir.op_name, ir.nodes(self._copy.body)):
            code = speculative(self._kernel, code)
        return ir.substitute(code, {live: tirx.all(*active) if active else tirx.const(True)})

    def _offset(self, move: Move) -> tirx.PrimExpr:
        read = self._read
        place = self.source.element(self._thread, move.register)
        element = dict(zip(self._copy.variables, place, strict=True))
        steps = [_int32(ir.substitute(step, element)) for step in read.relative]
        offset = sum(
            step * _int32(stride)
            for step, stride, n in zip(steps, read.strides, read.extents, strict=True)
            if n > 1
        )
        inside = [ir.substitute(condition, element) for condition in self._copy.conditions]
        for dim, upper in self._lane_limits:
            limit = self._limits[2 * dim + upper]
            inside.append(steps[dim] < limit if upper else steps[dim] >= limit)
        offset = as_expr(offset * self._size)
        return _if_all(inside, offset, _NOWHERE)

    def load(self, move: Move, registers: tirx.Buffer, retime: Retime) -> tirx.Stmt:
        helper = helpers.BUFFER_LOAD[helpers.register_slice(self._size, move.count, move.stride)]
        return retime(helper(registers, move.register, self._descriptor, self._offset(move)))

    def load_to_lds(self, move: Move, address: Index, distance: int, retime: Retime) -> tirx.Stmt:
        helper = helpers.BUFFER_LOAD_TO_LDS[
            move.count * self._size, distance, move is self.moves[0]
        ]
        place = tirx.Var("place", "int32")
        return ir.substitute(
            retime(helper(place, self._descriptor, self._offset(move))), {place: address}
        )


class Staging:
    """A copy in two halves, with registers between them: `load`, and later `store`."""

    def __init__(self, storage: Storage, copy: Copy) -> None:
        kernel, layout = storage.kernel, storage.tile_layout(copy.target.buffer)
        self._storage, self._copy = storage, copy
        self._pattern = pattern = copy_pattern(copy, layout, storage.plan.program)
        self._thread = thread = kernel.thread % pattern.distribution.threads
        window = storage.window(copy.target) if ir.is_shared(copy.target.buffer) else None
        target, count = copy.target.buffer, pattern.distribution.registers
        self._loads: list[BufferLoads | RowLoads] = [
            *(BufferLoads(kernel, copy, read, pattern, thread) for read in copy.reads),
            *(RowLoads(storage, copy, x, pattern, thread, self._looked_up) for x in copy.rows),
        ]
        dtypes = [_WORD if self._gets_a_word(x) else x.dtype for x in copy.sources or [copy.value]]
        sources = [loads.source for loads in self._loads if isinstance(loads, BufferLoads)]
        counts = [source.registers for source in sources] or [count] * len(dtypes)
        self._queue = [
            [ir.array(f"{target.name}_next", *kind) for kind in zip(counts, dtypes, strict=True)]
            for _ in range(max(copy.ahead, 1))
        ]
        """Loads go in at the end, and `store` takes from the front."""
        self._staged, self._spreading = list(self._queue[0]), list[tirx.Stmt]()
        """Each source, with a register for each of the pattern's, and what puts it there."""
        for number, source in ((n, source) for n, source in enumerate(sources) if source.places):
            loaded = self._queue[0][number]
            self._staged[number] = spread = ir.array(f"{target.name}_spread", count, loaded.dtype)
            self._spreading += [
                ir.store(spread, [r], loaded[at]) for r, at in enumerate(source.places)
            ]
        self._transfer = None if window is None else Transfer(pattern, window, thread)
        self._rolled = False
        self._ready = self._staged[0]
        if window is not None and (copy.gathers or (copy.sources and not copy.is_verbatim)):
            self._ready = ir.array(f"{target.name}_ready", count, copy.value.dtype)
        self._tables: list[tuple[tirx.BufferLoad, tirx.Buffer]] = []
        for entry in copy.table_entries() if copy.prefetched and window and not copy.reads else ():
            if not any(ir.same(entry, known) for known, _ in self._tables):
                array = ir.array(f"{entry.buffer.name}_next", count, entry.dtype)
                self._tables.append((entry, array))

    @property
    def registers(self) -> int:
        counts = [ir.shape_of(array)[0] for array in self._queue[0]]
        if self._copy.rows:
            counts = [sum(move.count for move in loads.moves) for loads in self._loads]
        sizes = map(element_size, self._staged)
        return sum(budget.registers([n], size) for n, size in zip(counts, sizes, strict=True))

    def declarations(self) -> list[tirx.Stmt]:
        arrays = [
            tirx.AllocBuffer(array)
            for array in dict.fromkeys([*chain(*self._queue), *self._staged, self._ready])
        ]
        arrays += [tirx.AllocBuffer(array) for _, array in self._tables]
        arrays += [self._transfer.declare()] if self._transfer else []
        return arrays + [d for loads in self._loads for d in loads.declarations()]

    def hoist_addresses(self) -> list[tirx.Stmt]:
        """Computes the LDS addresses ahead of a rolled loop. It must precede all other code."""
        self._rolled = True
        return (
            [self._transfer.compute_addresses(), self._transfer.make_opaque()]
            if self._transfer
            else []
        )

    def look_up(self, retime: Retime, *, first: bool = False) -> list[tirx.Stmt]:
        """Reads the table entries that a later `load` needs, so that it does not wait for them."""

        def entries(entry: tirx.BufferLoad, array: tirx.Buffer) -> tirx.Stmt:
            lanes = None if ir.mentions(entry, self._copy.variables[1:]) else 1
            return self._each(lambda register, _: ir.store(array, [register], entry), lanes)

        reads = (entries(*table) for table in self._tables)
        return [moved for read in reads if not (moved := retime(read)).same_as(read) or first]

    def clear(self) -> list[tirx.Stmt]:
        arrays = chain(*self._queue)
        return [
            helpers.CLEAR[ir.shape_of(array)[0] * element_size(array)](array) for array in arrays
        ]

    def shift(self) -> list[tirx.Stmt]:
        """Moves the queue up. In a loop unrolled far enough, that only renames registers."""
        counts = [min(move.count for move in loads.moves) for loads in self._loads]
        counts = counts or [1] * len(self._staged)

        def copy(array: tirx.Buffer, count: int) -> helpers.Helper:
            size = int(array.shape[0]) * element_size(array)
            loaded = count * element_size(array)
            return helpers.COPY_NOW[size, loaded] if self._rolled else helpers.COPY_ALL[size]

        return [
            copy(to, count)(to, source)
            for near, far in pairwise(self._queue)
            for to, source, count in zip(near, far, counts, strict=True)
        ]

    def load(
        self, retime: Retime, following: Retime, active: Sequence[tirx.PrimExpr] = ()
    ) -> list[tirx.Stmt]:
        """Lists the address arithmetic, then each load. It looks up the `following` tile's rows."""
        if not self._loads:
            staged = zip(self._copy.gathers or [self._copy.value], self._queue[-1], strict=True)
            gathers = ir.sequence(starmap(self._gather, staged))
            return [speculative(self._storage.kernel, retime(gathers)), *self.look_up(following)]
        addresses = [loads.compute_addresses(retime, active) for loads in self._loads]
        if entries := self.look_up(following):
            addresses += [helpers.SCHED_BARRIER(), *entries]
        body = [ir.sequence(addresses)]
        for loads, registers in zip(self._loads, self._queue[-1], strict=True):
            body += [loads.load(move, registers, retime) for move in loads.moves]
        return body

    def store(self, retime: Retime) -> list[tirx.Stmt]:
        copy, transfer = self._copy, self._transfer
        if transfer is None:
            into = copy.body.buffer, copy.body.indices
            values = self._each(lambda r, first: ir.store(*into, self._value(r, first)))
            return [*self._spreading, retime(values)]
        body = [*self._spreading, *([] if self._rolled else [retime(transfer.compute_addresses())])]
        if self._ready is not self._staged[0]:
            values = self._each(lambda r, first: ir.store(self._ready, [r], self._value(r, first)))
            body.append(retime(values))
        body += [transfer.write(move, self._ready) for move in transfer.moves]
        return ir.written_at(copy.place.source, *body)

    def prefetches(
        self, stored: Retime, loaded: Retime, following: Retime, active: Sequence[tirx.PrimExpr]
    ) -> list[tirx.Stmt]:
        """Interleaves `store` and `load`, in as many pieces as have registers of their own."""
        stores, loads = self.store(stored), self.load(loaded, following, active)
        if not (self._copy.is_verbatim and self._loads and self._transfer) or self._spreading:
            return [ir.sequence(stores + loads)]
        waiting = dict(zip(self._loads[0].moves, loads[1:], strict=True))
        pieces, piece = [], [loads[0]]
        free: set[int] = set()
        for move, store in zip(self._transfer.moves, stores, strict=True):
            free.update(move.registers)
            issued = [waiting.pop(m) for m in list(waiting) if free.issuperset(m.registers)]
            piece += [store, *issued]
            if issued:
                pieces.append(ir.sequence(piece))
                piece = []
        return pieces

    def _gets_a_word(self, load: tirx.PrimExpr) -> bool:
        """Whether each narrow element waits in its own register, as packing would wait for it."""
        copy = self._copy
        return bool(copy.gathers) and load.dtype.bits < 32 and copy.is_scattered(load)

    def _place(self, load: tirx.BufferLoad, register: Index, first: Index) -> Index:
        """Finds a gathered load's register. A vector's elements share one that picks a row."""
        return register if ir.mentions(load, self._copy.variables[1:]) else first

    def _looked_up(self, value: tirx.PrimExpr, register: Index, first: Index) -> tirx.PrimExpr:
        def entry(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
            arrays = (array for known, array in self._tables if ir.same(known, load))
            return next((ir.load(a, [self._place(load, register, first)]) for a in arrays), None)

        return ir.rewrite(value, entry, "BufferLoad", outermost=True)

    def _gather(self, value: tirx.PrimExpr, array: tirx.Buffer) -> tirx.Stmt:
        def element(register: Index, first: Index) -> tirx.Stmt:
            loaded = self._looked_up(value, register, first)
            if self._gets_a_word(value):
                loaded = tirx.reinterpret(f"uint{value.dtype.bits}", loaded).astype(_WORD)
            return ir.store(array, [register], loaded)

        is_by_row = self._copy.gathers and not ir.mentions(value, self._copy.variables[1:])
        return self._each(element, 1 if is_by_row else None)

    def _value(self, register: Index, first: Index) -> tirx.PrimExpr:
        copy = self._copy
        if not copy.sources:
            return ir.load(self._staged[0], [register])
        staged = {}
        for load, array in zip(copy.sources, self._staged, strict=True):
            held = ir.load(array, [register if copy.reads else self._place(load, register, first)])
            if self._gets_a_word(load):
                word = helpers.OPAQUE_VGPR.value(_WORD, held)
                held = tirx.reinterpret(load.dtype, word.astype(f"uint{load.dtype.bits}"))
            staged[ir.id_of(load)] = held
        return ir.rewrite(
            copy.value, lambda load: staged.get(ir.id_of(load)), "BufferLoad", outermost=True
        )

    def _each(
        self, body: Callable[[Index, Index], tirx.Stmt], lanes: int | None = None
    ) -> tirx.Stmt:
        """Runs `body(register, first)` for each element, or the first `lanes` of each vector.

        It is a statement about the copy's variables; `first` is the vector's first register.
        """
        if self._transfer is None:
            register = tirx.Var("register", "int32")
            return emit_map(
                self._storage, replace(self._copy, body=body(register, register)), register
            )
        found = self._pattern.distribution
        blocks, height, width = found.counts

        def vector(block: Index, row: Index) -> tirx.Stmt:
            first = found.register((block, row, 0))
            top, left = self._pattern.element(self._thread, first)

            def element(lane: Index) -> tirx.Stmt:
                place = dict(zip(self._copy.variables, (top, left + lane), strict=True))
                return ir.substitute(body(first + lane * found.strides[2], first), place)

            return vector_loop(self._storage, lanes or width, element)

        return ir.loop(blocks, lambda block: ir.loop(height, partial(vector, block)))


def now(statement: tirx.Stmt) -> tirx.Stmt:
    return statement


def in_halves(storage: Storage, copy: Copy) -> tuple[tirx.Stmt, tirx.Stmt]:
    """Gives a copy's loads and its stores, for this iteration."""
    kernel = storage.kernel
    if any(read.reachable(kernel.facts) or read.edge_is_clean(kernel.facts) for read in copy.reads):
        copy = copy.gathering()  # Buffer loads cannot serve it on every run.
    staging = Staging(storage, replace(copy, ahead=0))
    loads, stores = map(ir.sequence, (staging.load(now, now), staging.store(now)))
    if copy.place.repeat:
        loads, stores = _on_its_own(kernel, loads), _on_its_own(kernel, stores)
    return ir.sequence([*staging.declarations(), loads]), stores


def _on_its_own(kernel: Kernel, code: tirx.Stmt) -> tirx.Stmt:
    """Gives a rare iteration addresses of its own. Shared ones would hold registers throughout
    the main loop, and can even make LLVM copy the accumulators."""
    binds, own = [], {}
    for position in (i for i in kernel.positions if ir.mentions(code, [i])):
        named, own[position] = unshared(position, 1 << 31)
        binds += named
    return ir.sequence([*binds, ir.substitute(code, own)])
