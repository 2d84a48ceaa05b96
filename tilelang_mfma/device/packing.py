"""Computes neighbouring narrow elements together, so that packed instructions do the work.

A vector store is a group already. An unrolled loop over registers becomes one:

    for i in unroll(32):                     for i in unroll(16):
        p[i] = bf16(s[i] * c)        ->          store(&p[2i], narrow_bf16(lanes(
                                                     s[2i] * c, s[2i + 1] * c)))

The calls pass native C++ vectors to one another. TIR cannot name those, and sees handles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import arith, tirx
from tvm.tirx.stmt_functor import substitute

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import Helper, called, define, is_pure
from tilelang_mfma.device.integers import (
    Field,
    as_field,
    element,
    is_byte,
    is_integer,
    uncast,
    values,
    within,
)
from tilelang_mfma.layout.moves import WIDEST

UNPACK_FLOAT8 = define("num::unpack_float8", "float8", pure=True, lanes=4)
"""Widens the chip's own float8, whose values arrive as float32."""
_EXACT_F16 = define("num::exact_f16", "float16", pure=True)
_LANES, _AS, _TO = (define(f"num::{name}", "lanes", pure=True) for name in ("lanes", "as", "to"))
_BYTES_TO_F16, _FIELDS_TO_F16, _FIELDS_TO_F32 = (
    define(f"num::{name}", "integers", pure=True)
    for name in ("bytes_to_f16", "fields_to_f16", "fields_to_f32")
)
_STORE = define("num::store", "lanes", writes=(0,))
_OPERATORS = {
    kind: define(f"num::{kind.__name__.lower()}", "lanes", pure=True)
    for kind in (tirx.Add, tirx.Sub, tirx.Mul)
}
_LANE_TYPES = {"float16": "_Float16", "float32": "float"}
_INTEGER_TYPES = {8: "char", 16: "short", 32: "int", 64: "long long"}


def pack_stores(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def visit(stmt: tirx.Stmt) -> tirx.Stmt | None:
        return _pack_loop(stmt) if isinstance(stmt, tirx.For) else _pack_vector(stmt)

    return ir.rewrite(function, visit, "For", "BufferStore", outermost=True)


def _group_size(expr: tirx.PrimExpr) -> int:
    """Counts the lanes of `expr` that are best computed together."""
    dtype = element(expr)
    if (helper := called(expr)) and helper.lanes:
        return max(helper.lanes, *map(_group_size, expr.args[1:]))
    if dtype not in _LANE_TYPES:
        return 1
    own = 2 if dtype == "float16" else 1
    if type(expr) in _OPERATORS:
        return max(2, _group_size(expr.a), _group_size(expr.b))
    if isinstance(expr, tirx.Cast):
        source = uncast(expr)
        if dtype == "float16" and isinstance(source, tirx.BufferLoad) and is_byte(source):
            return 4
        if is_byte(source) or _is_difference(source):
            return 2 if as_field(source) or _is_difference(source) else own
        if element(expr.value) in _LANE_TYPES:
            return max(own, _group_size(expr.value))
    return 1


def _is_difference(expr: tirx.PrimExpr) -> bool:
    """Tells whether `expr` is a byte less a whole zero point, with no rounding or wrapping."""
    if not isinstance(expr, tirx.Sub) or not is_byte(uncast(expr.a)):
        return False
    a, b = values(expr.a), values(expr.b)
    if not (a and b):
        return False
    return not is_integer(expr) or values(expr) == range(a[0] - b[-1], a[-1] - b[0] + 1)


def _is_too_wide(expr: tirx.PrimExpr) -> bool:
    """Spots float32 work on over 4 lanes, which TileLang prints by pointer casts, if at all."""
    if isinstance(expr, tirx.Cast):
        is_plain = is_integer(expr.value) or element(expr.value) in _LANE_TYPES
    else:
        is_plain = type(expr) in _OPERATORS
    return is_plain and expr.dtype.lanes > 4 and element(expr) == "float32"


@dataclass(frozen=True)
class _Group:
    """Turns an expression into a vector of `size` of its values."""

    size: int
    leaf: Callable[[tirx.PrimExpr], tirx.PrimExpr]
    """Gathers the vector of an expression that packed instructions cannot speed up."""

    def vector(self, expr: tirx.PrimExpr) -> tirx.PrimExpr:
        if isinstance(expr, tirx.Broadcast):
            return _lanes([expr.value] * self.size)
        if isinstance(expr, tirx.Ramp):
            steps = (tirx.const(i, element(expr)) for i in range(self.size))
            return _lanes([expr.base + expr.stride * step for step in steps])
        if (helper := called(expr)) and helper.lanes:
            return helper.value("handle", *map(self.vector, expr.args[1:]))
        if _group_size(expr) == 1 and not _is_too_wide(expr):
            return self.leaf(expr)
        source = uncast(expr)
        if element(expr) == "float16" and (is_byte(source) or _is_difference(source)):
            return self._half_of_integer(source)
        if element(expr) == "float32" and (field := as_field(source)):
            return self._fields(_FIELDS_TO_F32, field)
        if is_integer(source) and _is_difference(source):
            a, b = (self.vector(tirx.Cast(expr.dtype, side)) for side in (source.a, source.b))
            return _OPERATORS[tirx.Sub].value("handle", a, b)
        if isinstance(expr, tirx.Cast):
            is_exact = UNPACK_FLOAT8.is_called_by(expr.value)
            helper = _EXACT_F16 if is_exact else _TO[_LANE_TYPES[element(expr)]]
            return helper.value("handle", self.vector(expr.value))
        return _OPERATORS[type(expr)].value("handle", self.vector(expr.a), self.vector(expr.b))

    def _half_of_integer(self, expr: tirx.PrimExpr) -> tirx.PrimExpr:
        if _is_difference(expr):
            expr, zero = uncast(expr.a), self.vector(uncast(expr.b))
        else:
            zero = _lanes([tirx.const(0)] * self.size)
        zero = _TO["_Float16"].value("handle", zero)
        if field := as_field(expr):
            return self._fields(_FIELDS_TO_F16, field, zero)
        is_signed = not within(values(expr), range(256))
        return _BYTES_TO_F16[is_signed].value("handle", self.vector(expr), zero)

    def _fields(self, helper: Helper, field: Field, *more: tirx.PrimExpr) -> tirx.PrimExpr:
        word, shift = self.vector(field.word), self.vector(field.shift)
        return helper[field.bits].value("handle", word, shift, *more)

    def store(self, store: tirx.BufferStore, first: tirx.PrimExpr) -> tirx.Stmt:
        size = self.size * store.value.dtype.bits // 8
        alignment = 1 if store.buffer.scope() == "local" else min(size, WIDEST)
        address = tirx.address_of(tirx.BufferLoad(store.buffer, [first]))
        return _STORE[alignment](address, self.vector(store.value))


def _lanes(scalars: Sequence[tirx.PrimExpr]) -> tirx.PrimExpr:
    return _LANES.value("handle", *scalars)


def _pack_vector(store: tirx.BufferStore) -> tirx.Stmt | None:
    size, (index,) = store.value.dtype.lanes, store.indices
    if size not in (2, 4, 8, 16) or store.predicate is not None or _group_size(store.value) == 1:
        return None
    if isinstance(index, tirx.Ramp) and ir.is_one(index.stride):
        index = index.base
    return _Group(size, _carried).store(store, index) if index.dtype.lanes == 1 else None


def _carried(expr: tirx.PrimExpr) -> tirx.PrimExpr:
    """Takes a TIR vector out of the struct that TileLang carries it in."""
    dtype = element(expr)
    sign = "signed" if dtype.startswith("int") else "unsigned"
    lane = _LANE_TYPES.get(dtype) or f"{sign} {_INTEGER_TYPES[expr.dtype.bits]}"
    return _AS[lane, expr.dtype.lanes].value("handle", expr)


def _pack_loop(loop: tirx.For) -> tirx.Stmt | None:
    if loop.kind != tirx.ForKind.UNROLLED or not isinstance(loop.extent, tirx.IntImm):
        return None
    if not ir.is_zero(loop.min) or not (loop.step is None or ir.is_one(loop.step)):
        return None
    statements = ir.statements(loop.body)
    declarations = [stmt for stmt in statements if isinstance(stmt, tirx.DeclBuffer)]
    stores = _register_stores(statements)
    best = max((_group_size(store.value) for store in stores), default=1)
    if best == 1 or not _are_independent(stores):
        return None

    for size in range(best, 0, -2):
        if loop.extent.value % size == 0 and (packed := _packed_body(loop.loop_var, stores, size)):
            extent = tirx.const(loop.extent.value // size, loop.extent.dtype)
            return ir.with_loop(loop, extent=extent, body=ir.sequence([*declarations, *packed]))
    return None


def _packed_body(var: tirx.Var, stores: list[tirx.BufferStore], size: int) -> list[tirx.Stmt]:
    """Writes `size` iterations at once, or nothing unless they store neighbouring elements."""

    def by_lane(node: tirx.PrimExpr | tirx.Stmt) -> list[tirx.PrimExpr]:
        copies = (substitute(node, {var: var * size + lane}) for lane in range(size))
        return [ir.rewrite(copy, _with_a_new_name, "Let") for copy in copies]

    group, analyzer = _Group(size, lambda expr: _lanes(by_lane(expr))), arith.Analyzer()
    body = []
    for store in stores:
        places = by_lane(store.indices[0])
        if not all(analyzer.can_prove_equal(at, places[0] + i) for i, at in enumerate(places)):
            return []
        body += [group.store(store, places[0])] if _group_size(store.value) > 1 else by_lane(store)
    return body


def _with_a_new_name(let: tirx.Let) -> tirx.Let:
    """Gives a copy of a `Let` its own variable, since one variable cannot take two values."""
    name = tirx.Var(let.var.name, let.var.dtype)
    return tirx.Let(name, let.value, substitute(let.body, {let.var: name}))


def _register_stores(statements: list[tirx.Stmt]) -> list[tirx.BufferStore]:
    """Inlines the bindings into the stores. Gives none unless all store scalars to registers."""
    stores: list[tirx.BufferStore] = []
    bound: dict[tirx.Var, tirx.PrimExpr] = {}
    for stmt in statements:
        if isinstance(stmt, tirx.Bind) and not stores:
            bound[stmt.var] = substitute(stmt.value, bound)
        elif isinstance(stmt, tirx.BufferStore) and stmt.buffer.scope() == "local":
            stores.append(substitute(stmt, bound) if bound else stmt)
        elif not isinstance(stmt, tirx.DeclBuffer):
            return []
    if any(store.value.dtype.lanes > 1 or store.predicate is not None for store in stores):
        return []
    if bound:  # A binding holds what was read before any store, and is evaluated once.
        read = [_loads(value) for value in bound.values()]
        earlier = {store.buffer.data for store in stores[:-1]}
        if any(loads is None or earlier & {load.buffer.data for load in loads} for loads in read):
            return []
    return stores


def _are_independent(stores: list[tirx.BufferStore]) -> bool:
    """Tells whether an iteration touches just one element of each buffer that the loop writes."""
    written = {store.buffer.data: store for store in stores}
    for store in stores:
        loads = _loads(store)
        if loads is None:
            return False
        for access in (store, *loads):
            own = written.get(access.buffer.data, access)
            if own.buffer.dtype != access.buffer.dtype:
                return False
            if not ir.same(own.indices[0], access.indices[0]):
                return False
    return True


def _loads(root: tirx.PrimExpr | tirx.Stmt) -> list[tirx.BufferLoad] | None:
    """Lists the loads in `root`, or gives None if it has effects or pointers."""
    calls = ir.nodes(root, tirx.Call)
    pure = all(is_pure(call) and element(call) != "handle" for call in calls)
    return ir.nodes(root, tirx.BufferLoad) if pure else None
