"""Memory accesses of an elementwise body, a vector at a time.

A thread's neighbouring elements form a vector. What the body reads along it is loaded first, the
body runs on registers, and what it wrote is stored afterwards. Global accesses check their own
bounds, and a vector that straddles the end of a row is cut short, so rows may have any length.

Accesses to LDS become helper calls. TileLang then sees only the `mark` ahead of the whole loop,
and cannot put a barrier inside it, where not every thread goes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd
from typing import TypeAlias

from tvm import arith, tirx

from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.transfer import Window, element_size
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.tileop.call import Region, is_shared, plain
from tilelang_mfma.tileop.gemm_mfma import window
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import Kernel

Access: TypeAlias = tirx.BufferLoad | tirx.BufferStore


def mark(*bodies: tirx.Stmt) -> tirx.Stmt:
    shared = [a for a in ir.Effects.of(*bodies).accesses if is_shared(a.buffer)]
    reads, writes = (
        dict.fromkeys(a.buffer for a in shared if a.writes == kind) for kind in (False, True)
    )
    return device.touch(reads, writes)


def _multiple_of(value: Index) -> int:
    """A number that divides the value; 0 if the value is 0."""
    known = arith.Analyzer().modular_set(as_expr(value))
    return gcd(int(known.coeff), int(known.base))


def _all(*conditions: tirx.PrimExpr) -> tirx.PrimExpr:
    return device.call(device.template("all"), *conditions, dtype="bool")


class Vectors:
    def __init__(self, kernel: Kernel, tiles: Mapping[tirx.Buffer, TileLayout]) -> None:
        self._kernel, self._tiles = kernel, tiles

    def window(self, region: Region) -> Window:
        return window(region, self._tiles.get(region.buffer), self._kernel.layout_of(region.buffer))

    def loop(self, count: int, element: Callable[[Index], tirx.Stmt]) -> tirx.Stmt:
        """`element(lane)` for each of a vector's `count` lanes."""
        lane = tirx.Var("lane", "int32")
        conditions, body = _peeled(element(lane), lane)
        effects = ir.Effects.of(body)
        if not any(map(self.reaches, effects.buffers)):
            return device.when(conditions, _over(lane, count, body))
        if not any(
            effects.writes & ir.Effects.of(b.value).reads for b in ir.nodes(body, tirx.Bind)
        ):
            body = ir.inline_bindings(body)
        return device.when(conditions, _Vector(self, lane, count, body).build())

    def reaches(self, buffer: tirx.Buffer) -> bool:
        """Whether our helpers can address it."""
        if is_shared(buffer):
            return self._kernel.movable(buffer)
        whole_bytes = ir.has_whole_bytes(buffer)
        plain_tensor = ir.is_zero(buffer.elem_offset) and not self._kernel.has_safe_values
        return bool(buffer.scope() == "global" and whole_bytes and plain_tensor and buffer.shape)

    def width(self, buffer: tirx.Buffer, start: Index, count: int) -> int:
        """How many of the `count` elements from `start` in a row can go in one instruction."""
        width = gcd(count, WIDEST // element_size(buffer))
        if not is_shared(buffer):
            return width if ir.is_zero(plain(ir.strides_of(buffer)[-1] - 1)) else 1
        tile = self._tiles.get(buffer)
        if buffer.data in self._kernel.layouts or (tile is not None and tile.transposed):
            return 1
        pitch = int(buffer.shape[-1]) if len(buffer.shape) > 1 else 0
        return gcd(width, _multiple_of(start), pitch)

    def move(
        self,
        write: bool,
        buffer: tirx.Buffer,
        at: Sequence[Index],
        width: int,
        registers: tirx.Buffer,
        register: Index,
    ) -> tirx.Stmt:
        """`width` elements of a row, between `buffer[at]` and registers."""
        size = element_size(buffer)
        part = device.register_slice(size, width)
        if is_shared(buffer):
            indices = [as_expr(index).astype("int32") for index in at]
            offset = (
                indices[0]
                if len(at) == 1 and buffer.data not in self._kernel.layouts
                else self.window(Region.of(buffer)).offset(*indices)
            )
            name = device.template("lds_write" if write else "lds_read", part)
            return device.run(name, registers, register, device.lds_address(buffer) + offset * size)

        *rows, start = map(as_expr, at)
        *_, length = buffer.shape
        in_rows = [
            c for index, n in zip(rows, buffer.shape, strict=False) for c in (index >= 0, index < n)
        ]
        in_row = [start >= 0, start + width <= length]
        whole = _all(*in_rows, *in_row)
        offset = sum(
            as_expr(i).astype("int64") * as_expr(s).astype("int64")
            for i, s in zip(at, ir.strides_of(buffer), strict=True)
        )
        name = "global_store" if write else "global_load"
        body = [device.run(device.template(name, part), registers, register, buffer, offset, whole)]
        if _multiple_of(start) % width or _multiple_of(length) % width:
            cut = _all(*in_rows, start > -width, start < length, tirx.Not(_all(*in_row)))
            rest = device.template(f"{name}_part", part)
            body.append(device.run(rest, registers, register, buffer, offset, start, length, cut))
        return device.sequence(body)


class _Vector:
    """The rewriting of one body."""

    def __init__(self, vectors: Vectors, lane: tirx.Var, count: int, body: tirx.Stmt) -> None:
        self._vectors, self._lane, self._count, self._body = vectors, lane, count, body
        self._effects = ir.Effects.of(body)
        self._inner = [
            s.loop_var if isinstance(s, tirx.For) else s.var
            for s in ir.nodes(body, tirx.For | tirx.Bind)
        ]
        self._arrays: list[tirx.Buffer] = []
        self._before: list[tirx.Stmt] = []
        self._after: list[tirx.Stmt] = []
        self._loaded: list[tuple[tirx.BufferLoad, tirx.PrimExpr]] = []

    def build(self) -> tirx.Stmt:
        always = list(_unconditional_loads(self._body))
        deferred = [self._deferred(statement) for statement in ir.statements(self._body)]

        def load(node: tirx.BufferLoad) -> tirx.PrimExpr | None:
            safe = not is_shared(node.buffer) or any(node.same_as(other) for other in always)
            return self._hoisted(node) if safe and self._is_steady(node) else None

        body = ir.rewrite(device.sequence(deferred), load, "BufferLoad")
        body = ir.rewrite(body, self._in_place, "BufferStore")
        declarations = [tirx.AllocBuffer(array) for array in self._arrays]
        return device.sequence(
            [*declarations, *self._before, _over(self._lane, self._count, body), *self._after]
        )

    def _array(self, buffer: tirx.Buffer, count: int) -> tirx.Buffer:
        self._arrays.append(device.array(f"{buffer.name}_vector", count, buffer.dtype))
        return self._arrays[-1]

    def _is_steady(self, access: Access) -> bool:
        """Whether it can leave the loop: its place is known outside, and is its alone."""
        data, effects = access.buffer.data, self._effects
        if not self._vectors.reaches(access.buffer) or data in effects.pointers:
            return False
        if any(ir.mentions(index, self._inner) for index in access.indices):
            return False
        if ir.Effects.of(*access.indices).reads & effects.writes:
            return False
        stores = [a for a in effects.accesses if a.buffer.data.same_as(data) and a.writes]
        loads = [a for a in effects.accesses if a.buffer.data.same_as(data) and not a.writes]
        if not stores:
            return True
        alone = len(stores) == 1 and not (loads and len(ir.statements(self._body)) > 1)
        same = all(
            all(map(tirx.analysis.expr_deep_equal, a.indices, stores[0].indices)) for a in loads
        )
        return alone and same and self._start(access) is not None

    def _start(self, access: Access) -> list[Index] | None:
        """The indices of lane 0, if the lanes follow it along a row."""
        *rows, last = access.indices
        start = plain(last - self._lane.astype(last.dtype))
        return None if any(ir.mentions(i, [self._lane]) for i in (*rows, start)) else [*rows, start]

    def _moves(self, write: bool, access: Access, array: tirx.Buffer) -> tirx.Stmt:
        vectors, buffer, start = self._vectors, access.buffer, self._start(access)
        width = 1 if start is None else vectors.width(buffer, start[-1], self._count)

        def move(number: Index) -> tirx.Stmt:
            at = [ir.substitute(index, {self._lane: number * width}) for index in access.indices]
            return vectors.move(write, buffer, at, width, array, number * width)

        return device.loop(int(array.shape[0]) // width, move)

    def _hoisted(self, load: tirx.BufferLoad) -> tirx.PrimExpr:
        for earlier, value in self._loaded:
            if tirx.analysis.expr_deep_equal(earlier, load):
                return value
        varies = ir.mentions(load, [self._lane])
        array = self._array(load.buffer, self._count if varies else 1)
        self._before.append(self._moves(False, load, array))
        self._loaded.append((load, ir.load(array, [self._lane if varies else 0])))
        return self._loaded[-1][1]

    def _deferred(self, statement: tirx.Stmt) -> tirx.Stmt:
        conditions, store = _peeled(statement, self._lane)
        if not isinstance(store, tirx.BufferStore) or not self._is_steady(store):
            return statement
        if ir.Effects.of(*conditions).reads & self._effects.writes or any(
            ir.mentions(c, self._inner) for c in conditions
        ):
            return statement
        array = self._array(store.buffer, self._count)
        self._after.append(device.when(conditions, self._moves(True, store, array)))
        return device.when(conditions, ir.store(array, [self._lane], store.value))

    def _in_place(self, store: tirx.BufferStore) -> tirx.Stmt | None:
        if not is_shared(store.buffer) or not self._vectors.reaches(store.buffer):
            return None
        array = self._array(store.buffer, 1)
        write = self._vectors.move(True, store.buffer, store.indices, 1, array, 0)
        return device.sequence([ir.store(array, [0], store.value), write])


def _over(lane: tirx.Var, count: int, body: tirx.Stmt) -> tirx.Stmt:
    return device.loop(count, lambda index: ir.substitute(body, {lane: index}))


def _peeled(body: tirx.Stmt, lane: tirx.Var) -> tuple[list[tirx.PrimExpr], tirx.Stmt]:
    """The outer conditions that hold for a whole vector or not at all, and what is under them."""
    conditions = []
    while isinstance(body, tirx.IfThenElse) and body.else_case is None:
        changing = ir.Effects.of(body.condition).reads & ir.Effects.of(body).writes
        if changing or ir.mentions(body.condition, [lane]):
            break
        conditions.append(body.condition)
        body = body.then_case
    return conditions, body


def _unconditional_loads(body: tirx.Stmt) -> Iterator[tirx.BufferLoad]:
    for statement in ir.statements(body):
        if isinstance(statement, tirx.BufferStore | tirx.Evaluate):
            choices = (
                c for c in ir.nodes(statement, tirx.Call) if ir.op_name(c) == "tirx.if_then_else"
            )
            arms = {
                ir.id_of(x)
                for c in choices
                for arm in list(c.args)[1:]
                for x in ir.nodes(arm, tirx.BufferLoad)
            }
            yield from (x for x in ir.nodes(statement, tirx.BufferLoad) if ir.id_of(x) not in arms)
