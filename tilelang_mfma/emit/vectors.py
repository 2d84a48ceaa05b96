"""Memory accesses of an elementwise body, a vector at a time.

A thread's neighbouring elements form a vector. Iterations are independent, so a load can go ahead
of them all unless its own iteration may have written there first, and a store can follow them all
unless its own iteration comes back to it. A vector that straddles the end of a tensor's row is cut
short, so rows may have any length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import gcd
from operator import or_
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.copies import LARGEST_OFFSET
from tilelang_mfma.program.effects import Effects, may_divide_by_zero
from tilelang_mfma.program.facts import within


def vector_loop(storage: Storage, count: int, element: Callable[[Index], tirx.Stmt]) -> tirx.Stmt:
    """Runs `element(lane)` for each of a vector's `count` lanes."""
    lane = tirx.Var("lane", "int32")
    return _Vector(storage, lane, count, _within_blocks(element(lane), lane, count)).build()


def _within_blocks(body: tirx.Stmt, lane: tirx.Var, count: int) -> tirx.Stmt:
    """Takes the lane out of `i // n` and `i % n` in a tensor's subscripts, as in a blocked order.

    That holds where a vector starts at a multiple of its length, and n is one too.
    """

    def split(e: Any) -> tirx.PrimExpr | None:
        if not (isinstance(e.b, tirx.IntImm) and e.b.value > 0 and ir.mentions(e.a, [lane])):
            return None
        start = as_expr(ir.plain(e.a - lane.astype(e.dtype))).astype(e.dtype)
        if e.b.value % count or ir.mentions(start, [lane]) or ir.multiple_of(start) % count:
            return None
        return start // e.b if isinstance(e, tirx.FloorDiv) else start % e.b + lane.astype(e.dtype)

    def subscripts(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
        if not (ir.is_global(load.buffer) and ir.nodes(load, tirx.FloorDiv | tirx.FloorMod)):
            return None
        quotients = (ir.rewrite(index, split, "FloorDiv") for index in load.indices)
        return ir.load(load.buffer, [ir.rewrite(index, split, "FloorMod") for index in quotients])

    return ir.rewrite(body, subscripts, "BufferLoad") if count > 1 else body


class _Vector:
    """The rewriting of one body."""

    def __init__(self, storage: Storage, lane: tirx.Var, count: int, body: tirx.Stmt) -> None:
        self._storage, self._kernel, self._lane, self._count = storage, storage.kernel, lane, count
        self._body, self._effects = body, Effects.of(body)
        self._changed, self._inner = self._kernel.changed_by(self._effects), ir.defined(body)
        pointed = (a.storage for a in self._effects.accesses if a.indices is None or a.atomic)
        self._pointed = set(pointed)
        self._before: list[tirx.Stmt] = []
        self._after: list[tirx.Stmt] = []
        self._loaded: list[tuple[tirx.BufferLoad, tirx.PrimExpr]] = []

    def build(self) -> tirx.Stmt:
        conditions, body = self._peeled(self._body)
        if isinstance(body, tirx.IfThenElse) and body.else_case and self._is_shared(body.condition):
            sides = body.then_case, body.else_case
            built = (_Vector(self._storage, self._lane, self._count, s).build() for s in sides)
            return ir.when(conditions, tirx.IfThenElse(body.condition, *built))
        parts = ir.statements(body)
        if any(map(self._reaches, self._effects.buffers)):
            effects = [Effects.of(part) for part in parts]
            for number, part in enumerate(parts):
                earlier = reduce(or_, effects[:number], Effects())
                later = reduce(or_, effects[number + 1 :], Effects())
                written = earlier if _is_one_store(part) else earlier | effects[number]
                part = self._with_loads_ahead(part, self._kernel.changed_by(written))
                parts[number] = self._with_store_behind(part, earlier.writes | later.touches)
            parts = [ir.rewrite(part, self._by_address, "BufferStore") for part in parts]
        lanes = ir.loop(self._count, lambda i: ir.substitute(ir.sequence(parts), {self._lane: i}))
        return ir.when(conditions, ir.sequence([*self._before, lanes, *self._after]))

    def _reaches(self, buffer: tirx.Buffer) -> bool:
        usable = ir.is_shared(buffer) or self._kernel.is_plain_tensor(buffer)
        return (
            bool(usable and buffer.shape and ir.is_movable(buffer))
            and buffer.data not in self._pointed
        )

    def _is_steady(self, *values: tirx.PrimExpr) -> bool:
        """Whether they are the same before and after the body as within it."""
        effects = Effects.of(*values)
        known = effects.variables.isdisjoint(self._inner) and not effects.reads & self._changed
        return known and effects.is_pure and all(value.dtype.lanes == 1 for value in values)

    def _is_shared(self, condition: tirx.PrimExpr) -> bool:
        return self._is_steady(condition) and not ir.mentions(condition, [self._lane])

    def _peeled(self, body: tirx.Stmt) -> tuple[list[tirx.PrimExpr], tirx.Stmt]:
        """Splits off the outer conditions that hold for all of a vector or for none of it."""
        conditions = []
        while isinstance(body, tirx.IfThenElse) and body.else_case is None:
            if not self._is_shared(body.condition):
                break
            conditions.append(body.condition)
            body = body.then_case
        return conditions, body

    def _with_loads_ahead(self, statement: tirx.Stmt, written: frozenset[tirx.Var]) -> tirx.Stmt:
        certain = _certain_loads(statement)

        def hoist(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
            buffer, steady = load.buffer, self._is_steady(*load.indices)
            if not (steady and self._reaches(buffer)) or buffer.data in written:
                return None
            # One that the user may not make must be checked, and must race with nothing.
            looks_up = any(map(ir.is_shared, Effects.of(load).buffers))
            risky = looks_up or buffer.data in self._changed or may_divide_by_zero(load)
            return None if risky and ir.id_of(buffer) not in certain else self._hoisted(load)

        return ir.rewrite(statement, hoist, "BufferLoad")

    def _hoisted(self, load: tirx.BufferLoad) -> tirx.PrimExpr:
        for earlier, value in self._loaded:
            if ir.same(earlier, load):
                return value
        varies = ir.mentions(load, [self._lane])
        array = self._array(load.buffer, self._count if varies else 1)
        self._before.append(self._moves(False, load, array))
        self._loaded.append((load, ir.load(array, [self._lane if varies else 0])))
        return self._loaded[-1][1]

    def _with_store_behind(self, statement: tirx.Stmt, busy: frozenset[tirx.Var]) -> tirx.Stmt:
        conditions, store = self._peeled(statement)
        if not isinstance(store, tirx.BufferStore) or not self._reaches(store.buffer):
            return statement
        clashes = busy & self._kernel.changed_by(Effects.of(store))
        if clashes or not self._is_steady(*store.indices) or self._start(store) is None:
            return statement
        array = self._array(store.buffer, self._count)
        self._after.append(ir.when(conditions, self._moves(True, store, array)))
        return ir.when(conditions, ir.store(array, [self._lane], store.value))

    def _by_address(self, store: tirx.BufferStore) -> tirx.Stmt | None:
        """Stores to LDS by address, as clang 22 can wrongly take a pointer to be uniform."""
        is_one_element = store.value.dtype == store.buffer.dtype and ir.is_movable(store.buffer)
        if not (ir.is_shared(store.buffer) and is_one_element):
            return None
        array = self._array(store.buffer, 1)
        write = self._move(True, store.buffer, store.indices, 1, (array, 0))
        return ir.sequence([ir.store(array, [0], store.value), write])

    def _array(self, buffer: tirx.Buffer, count: int) -> tirx.Buffer:
        array = ir.array(f"{buffer.name}_vector", count, buffer.dtype)
        self._before.insert(0, tirx.AllocBuffer(array))
        return array

    def _start(self, access: Any) -> Index | None:
        """Finds the last index of lane 0, if the other lanes follow it along a row."""
        *rows, last = access.indices
        start = ir.plain(last - self._lane.astype(last.dtype)) if self._count > 1 else last
        moving = (*rows, start) if self._count > 1 else ()
        return None if any(ir.mentions(index, [self._lane]) for index in moving) else start

    def _moves(self, write: bool, access: Any, array: tirx.Buffer) -> tirx.Stmt:
        start = self._start(access)
        width = 1 if start is None else self._width(access.buffer, start)
        is_gather = start is None and int(array.shape[0]) > 1
        near = is_gather and self._is_near(access.buffer)

        def move(number: Index) -> tirx.Stmt:
            at = [ir.substitute(index, {self._lane: number * width}) for index in access.indices]
            return self._move(write, access.buffer, at, width, (array, number * width), near)

        return ir.loop(int(array.shape[0]) // width, move)

    def _width(self, buffer: tirx.Buffer, start: Index) -> int:
        """Counts the elements from `start` in a row that can go in one instruction."""
        width = gcd(self._count, WIDEST // ir.element_size(buffer))
        if not ir.is_shared(buffer):
            return width if ir.same(ir.strides_of(buffer)[-1], 1) else 1
        tile = self._storage.tile_layout(buffer)
        if tile is not None and tile.transposed:
            return 1
        if buffer.data in self._kernel.layouts:
            width = gcd(width, self._storage.run(buffer))
        if tile is not None:
            width = gcd(width, tile.chunk_bytes // tile.size)
        return gcd(width, ir.multiple_of(start), int(buffer.shape[-1]) * (len(buffer.shape) > 1))

    def _move(
        self,
        write: bool,
        buffer: tirx.Buffer,
        at: Sequence[Index],
        width: int,
        registers: tuple,
        near: bool = False,
    ) -> tirx.Stmt:
        """Moves `width` elements of a row, between `buffer[at]` and registers."""
        size = ir.element_size(buffer)
        part = helpers.register_slice(size, width)
        if ir.is_shared(buffer):
            offset = self._storage.offset(buffer)(*(as_expr(i).astype("int32") for i in at))
            address = helpers.LDS_ADDRESS.value("int32", buffer) + offset * size
            return (helpers.LDS_WRITE if write else helpers.LDS_READ)[part](*registers, address)

        *rows, start = map(as_expr, at)
        length, in_rows = buffer.shape[-1], within(rows, buffer.shape)
        if isinstance(start, tirx.Select) and ir.same(start.false_value, -width):  # It is a mask.
            in_rows, at = [*in_rows, start.condition], [*rows, start := start.true_value]
        in_row = [start >= 0, start + width <= length]
        offset = sum(
            as_expr(i).astype("int64") * as_expr(s).astype("int64")
            for i, s in zip(at, ir.strides_of(buffer), strict=True)
        )
        whole = helpers.GLOBAL_STORE if write else helpers.GLOBAL_LOAD
        whole = helpers.NEAR_LOAD if near else whole
        body = [whole[part](*registers, buffer, offset, _all(*in_rows, *in_row))]
        if ir.multiple_of(start) % width or ir.multiple_of(length) % width:
            cut = _all(*in_rows, start > -width, start < length, tirx.Not(_all(*in_row)))
            rest = helpers.GLOBAL_STORE_PART if write else helpers.GLOBAL_LOAD_PART
            body.append(rest[part](*registers, buffer, offset, start, length, cut))
        return ir.sequence(body)

    def _is_near(self, tensor: tirx.Buffer) -> bool:
        """Whether one descriptor spans it, and its loads have no store to a tensor to pass.

        LLVM cannot tell which tensor a buffer load reads.
        """
        stores = any(
            access.writes and access.scope == "global" for access in self._effects.accesses
        )
        axes = list(zip(map(ir.plain, tensor.shape), ir.strides_of(tensor), strict=True))
        is_small = all(isinstance(n, int) for axis in axes for n in axis) and (
            sum(size * stride for size, stride in axes) * ir.element_size(tensor) < LARGEST_OFFSET
        )
        return is_small and tensor.data in self._kernel.tensors and not stores


def _all(*conditions: tirx.PrimExpr) -> tirx.PrimExpr:
    return helpers.ALL.value("bool", *conditions)


def _is_one_store(stmt: tirx.Stmt) -> bool:
    """Whether all of its loads come before anything that it writes."""
    while isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None:
        stmt = stmt.then_case
    return isinstance(stmt, tirx.BufferStore)


def _certain_loads(statement: tirx.Stmt) -> set[int]:
    """Finds the buffers that it reads only where it is sure to."""
    if not isinstance(statement, tirx.BufferStore | tirx.Evaluate | tirx.Bind):
        return set()
    choices = [c for c in ir.nodes(statement, tirx.Call) if ir.op_name(c) == ir.CHOICE]
    arms = [arm for choice in choices for arm in list(choice.args)[1:]]
    arms += ir.nodes(statement, tirx.And | tirx.Or | tirx.Select | tirx.Let)
    doubtful = {*map(ir.id_of, Effects.of(*arms).buffers)}
    return {*map(ir.id_of, Effects.of(statement).buffers)} - doubtful
