"""Writes out the statements that would reach LDS through a pointer that no analysis follows."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import POINTERS, Effects, address_loads
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import Kernel, source_of
from tilelang_mfma.program.nodes import Node, Opaque, effects_of, walk

_IN_ELEMENTS, _IN_BYTES = "tl.ptx_cp_async", "tirx.ptx_cp_async"
_BY_OFFSET = "tirx.tvm_access_ptr"


def with_visible_lds(body: tirx.Stmt, buffers: list[tirx.Buffer]) -> tirx.Stmt:
    """Turns `T.ptx_cp_async` into a copy, and inlines each named address into its uses."""
    addresses: dict[tirx.Var, tirx.PrimExpr] = {}

    def plain(stmt: Any) -> tirx.Stmt | None:
        if ir.op_name(stmt) in (_IN_ELEMENTS, _IN_BYTES):
            with blaming(source_of(stmt), Effects.of(stmt).buffers):
                return ir.written_like(stmt, _copy(ir.substitute(stmt.value, addresses), buffers))
        if not (isinstance(stmt, tirx.Bind) and str(stmt.var.dtype) == "handle"):
            return None
        value = ir.substitute(stmt.value, addresses)
        if not _is_on_chip(value):
            return None
        binds, address = _with_loads_named(value)
        if any(buffer.data.same_as(stmt.var) for buffer in Effects.of(body).buffers):
            return ir.written_like(stmt, ir.sequence([*binds, tirx.Bind(stmt.var, address)]))
        addresses[stmt.var] = address
        return ir.sequence(binds)

    return ir.substitute(ir.rewrite(body, plain, "Evaluate", "Bind"), addresses)


def tensors_in_lds(kernel: Kernel, nodes: Sequence[Node]) -> dict[tirx.Buffer, ir.Redirect]:
    """Redirects a tensor that is made of a tile's address to that tile."""
    targets: dict[tirx.Buffer, ir.Redirect] = {}
    for node in (node for node in walk(nodes) if isinstance(node, Opaque)):
        if isinstance(node.stmt, tirx.Bind) and _is_on_chip(node.stmt.value):
            made = (b for b in effects_of(nodes).buffers if b.data.same_as(node.stmt.var))
            with blaming(node.place.source, node.effects.buffers):
                targets |= {tensor: _onto_tile(kernel, tensor, node.stmt.value) for tensor in made}
    return targets


def _is_on_chip(address: tirx.PrimExpr) -> bool:
    """Whether it is computed from a pointer into LDS or registers."""
    return any(a.indices is None and a.scope != "global" for a in Effects.of(address).accesses)


def _onto_tile(kernel: Kernel, tensor: tirx.Buffer, address: tirx.PrimExpr) -> ir.Redirect:
    while ir.op_name(address) == "tirx.reinterpret":
        address = address.args[0]
    tile = address.args[0].buffer if ir.op_name(address) in POINTERS else None
    if tile is None or not ir.is_shared(tile) or tile.data in kernel.layouts:
        raise ValueError(
            f"{tensor.name} is made of an address that is worked out, in registers, or in a tile "
            "with a layout, so we cannot tell what it touches: use T.view, or T.address_of a tile"
        )
    old, new = ir.element_size(tile), ir.element_size(tensor)
    start = ir.ravel(list(address.args[0].indices), ir.shape_of(tile)) * old // new
    shape = [prod(ir.shape_of(tile)) * old // new]
    line = tirx.decl_buffer(shape, tensor.dtype, tile.name, tile.data, scope=tile.scope())
    return lambda at: (line, [start + ir.offset_of(tensor, at)])


def _with_loads_named(address: tirx.PrimExpr) -> tuple[list[tirx.Stmt], tirx.PrimExpr]:
    """Binds the loads that an address depends on, as memory may change before it is used."""
    targets, binds = address_loads(address), list[tirx.Stmt]()

    def name(load: tirx.BufferLoad) -> tirx.Var | None:
        if ir.id_of(load) in targets:
            return None
        binds.append(bind := tirx.Bind(tirx.Var("at", load.dtype), load))
        return bind.var

    return binds, ir.rewrite(address, name, "BufferLoad", outermost=True)


def _copy(call: tirx.Call, buffers: list[tirx.Buffer]) -> tirx.Stmt:
    """Writes one thread's copy of a few adjacent elements, or of zeros if its predicate fails."""
    (target, to), (source, at) = (_pointee(pointer, buffers) for pointer in list(call.args)[:2])
    count = ir.plain(call.args[2])
    sizes = {buffer.dtype.bits * buffer.dtype.lanes for buffer in (source, target)}
    if len(sizes) > 1 or not isinstance(count, int):
        raise ValueError(
            "T.ptx_cp_async needs a constant count, and elements of one size at both ends: take a "
            "T.view of one end, or use T.copy"
        )
    count //= ir.element_size(target) if ir.op_name(call) == _IN_BYTES else 1

    def element(step: Index) -> tirx.Stmt:
        value = ir.load(source, _after(source, at, step, count))
        value = value if value.dtype == target.dtype else tirx.reinterpret(target.dtype, value)
        value = ir.provided([p.astype("bool") for p in list(call.args)[3:]], value)
        return ir.store(target, _after(target, to, step, count), value)

    return ir.loop(count, element, tirx.ForKind.VECTORIZED)


def _pointee(pointer: tirx.PrimExpr, buffers: list[tirx.Buffer]) -> tuple[tirx.Buffer, list[Index]]:
    if ir.op_name(pointer) in POINTERS:
        return pointer.args[0].buffer, list(pointer.args[0].indices)
    if ir.op_name(pointer) == _BY_OFFSET:
        element, data, offset, *_ = pointer.args
        for buffer in (b for b in buffers if b.data.same_as(data) and b.dtype == element.dtype):
            return buffer, ir.unravel(offset, list(buffer.shape))
    raise ValueError(
        f"T.ptx_cp_async is given {pointer}, which names no element of a buffer: use T.access_ptr "
        "or T.address_of"
    )


def _after(buffer: tirx.Buffer, at: list[Index], step: Index, count: int) -> list[Index]:
    """Gives the indices `step` elements further on. Rows of whole copies need no carry."""
    shape = list(buffer.shape)
    if ir.multiple_of(shape[-1]) % count == 0 or len(shape) == 1 or buffer.strides:
        return [*at[:-1], at[-1] + step]
    return ir.unravel(ir.ravel(at, shape) + step, shape)
