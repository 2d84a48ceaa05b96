"""Lowers one node that has no body, in the layouts that the plan gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx
from tvm.ir import Range

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.copies import emit_copy
from tilelang_mfma.emit.exchanges import emit_exchange
from tilelang_mfma.emit.items import Work, under
from tilelang_mfma.emit.maps import emit_map
from tilelang_mfma.emit.reductions import emit_reduction
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.intrinsics.nest import Arrangement, Nest
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.effects import Access
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.nodes import Convert, Gemm, Map, Node, Opaque, Reduce, Table, walk
from tilelang_mfma.tileop.gemm_mfma import GemmPlan


def emit_leaf(storage: Storage, node: Node) -> list[Work]:
    place = node.place
    if isinstance(node, Opaque):
        code = storage.in_own_registers(node, node.stmt)
        code = speculative(storage.kernel, code) if isinstance(node, Table) else code
        works = [Work(code, node.effects.accesses, node)]
    else:
        members = place.group.has(storage.kernel.thread)
        with blaming(place.source, node.effects.buffers):
            works = [replace(w, code=under(members, w.code)) for w in _tile_level(storage, node)]
    ir.written_at(place.source, *(work.code for work in works))
    return works


def emit_gemm(storage: Storage, node: Gemm, arrange: Arrangement = Nest.in_order) -> tirx.Stmt:
    """Has the GEMM's class lower it, on the layouts that the plan gives its buffers."""
    assert node.tiling is not None
    kernel = storage.kernel
    plan = GemmPlan(node.call, node.tiling, node.place.group, storage.arrays, arrange)
    buffers = (region.buffer for region in (*node.call.operands, node.call.c))
    layout_map = {b: layout for b in buffers if (layout := storage.layout(b)) is not None}
    gemm = plan.implementation(kernel.target)
    return gemm.lower(layout_map, kernel.target, Range(0, kernel.threads), kernel.thread).body


def _tile_level(storage: Storage, node: Node) -> list[Work]:
    if isinstance(node, Gemm):
        return [Work(emit_gemm(storage, node), node.effects.accesses)]
    if isinstance(node, Convert):
        ends = storage.arrays[node.source], storage.arrays[node.target]
        return emit_exchange(node.exchange, *ends, node.place.group.rank(storage.kernel.thread))
    if isinstance(node, Reduce):
        return emit_reduction(storage, node)
    assert isinstance(node, Map)
    touches = *node.effects.accesses, *_in_place_reads(storage, node)
    if isinstance(node, Copy):
        return [Work(emit_copy(storage, node), touches)]
    code, is_static = emit_map(storage, node), all(isinstance(n, int) for n in node.extents)
    for_others = any(map(helpers.LDS_READ_TRANSPOSED.is_called_by, ir.statements(code)))
    return [Work(code, touches, node if is_static and not for_others else None)]


def _in_place_reads(storage: Storage, node: Map) -> Iterator[Access]:
    """Keeps the loads of a fragment's replicas ahead of the stores of an in-place call.

    A store waits only for the loads of its own thread. No kernel with a GEMM is called so.
    """
    is_replicated = node.effects.fragments and node.layout and node.layout.replicas > 1
    if is_replicated and not any(isinstance(n, Gemm) for n in walk(storage.plan.nodes)):
        read = [b for b in node.effects.buffers if b.data in node.effects.reads]
        forms = {(len(b.shape), ir.element_size(b)) for b in filter(ir.is_global, read)}
        for tensor in filter(ir.is_global, storage.kernel.buffers):
            if (len(tensor.shape), ir.element_size(tensor)) in forms:
                yield Access.to(tensor, True, False)
