"""Writes out `T.alloc_reducer`, as partial results that are combined when it is finalised.

An update `r[i] += x` in a loop over i and j gets a fragment over both, which is then reduced. Any
other update goes to an array in each thread, and all threads' arrays are combined.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import MAX_VGPRS
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, threads
from tilelang_mfma.program.call import Region, text_of
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.kernel import REDUCERS, Kernel
from tilelang_mfma.program.nodes import NOTHING, Map, Node, Opaque, Place, expand, walk
from tilelang_mfma.program.operators import combiner, fill, identity, reduction

REDUCER_OPS = _INIT, _FINISH = "tl.tileop.reducer_init", "tl.tileop.finalize_reducer_v2"
_UPDATE, _FILL, _LEGACY = "tl.reducer_update", "tl.tileop.fill", "reducer_info"
_MOST_PARTIALS = MAX_VGPRS // 2
"""Partial results in a thread: they may take half of its VGPRs."""


def with_idle_reducers_plain(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Demotes a legacy reducer that is only filled, which TileLang would want finalised."""

    def without_fill(stmt: tirx.Evaluate) -> tirx.Stmt | None:
        return NOTHING if ir.op_name(stmt) == _FILL else None

    def plain(block: tirx.SBlock) -> tirx.SBlock | None:
        if (reducers := block.annotations.get(_LEGACY)) is None:
            return None
        touched = Effects.of(ir.rewrite(block.body, without_fill, "Evaluate")).touches
        used = {data: kind for data, kind in reducers.items() if data in touched}
        return ir.with_block(block, annotations={**block.annotations, _LEGACY: used})

    return ir.rewrite(function, plain, "SBlock")


def without_reducers(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    kinds = kernel.root.annotations.get(REDUCERS, {})
    for buffer in (b for b in kernel.root.alloc_buffers if b.data in kinds):
        nodes = _Reducer(kernel, buffer, text_of(kinds[buffer.data]["op"])).lower(nodes)
    return nodes


class _Reducer:
    def __init__(self, kernel: Kernel, buffer: tirx.Buffer, kind: str) -> None:
        self._kernel, self._buffer, self._kind = kernel, buffer, kind
        self._shape, self._identity = ir.shape_of(buffer), identity(kind, buffer.dtype)
        self._seed = ir.array(f"{buffer.name}_seed", 1, buffer.dtype)
        self._own = self._new(self._shape, "local")
        self._partials: dict[tirx.Buffer, list[int | None]] = {}
        """For each axis of the result, the partial's axis; None for an axis of extent 1."""

    def _new(self, shape: Sequence[int], scope: str = "local.fragment") -> tirx.Buffer:
        return tirx.decl_buffer(shape, self._buffer.dtype, f"{self._buffer.name}_part", scope=scope)

    def lower(self, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        nodes = expand(nodes, lambda node: [node.rewritten(lambda code: self._updates(node, code))])
        in_threads = any(self._own.data in node.effects.writes for node in walk(nodes))
        return expand(nodes, lambda node: list(self._ends(node, in_threads)))

    def _updates(self, node: Node, code: tirx.Stmt) -> tirx.Stmt:
        def update(stmt: tirx.Evaluate) -> tirx.Stmt | None:
            if ir.op_name(stmt) != _UPDATE or not stmt.value.args[0].buffer.same_as(self._buffer):
                return None
            target, value = stmt.value.args
            place = self._partial(node, target) or (self._own, list(target.indices))
            step = ir.store(*place, combiner(self._kind)(ir.load(*place), value))
            first = self._kernel.thread == min(node.place.group.members)
            return step if isinstance(node, Map) else ir.when([first], step)

        return ir.rewrite(code, update, "Evaluate")

    def _partial(self, node: Node, target: tirx.BufferLoad) -> tuple[tirx.Buffer, Sequence] | None:
        if not isinstance(node, Map) or not all(isinstance(n, int) for n in node.extents):
            return None
        free, dims = dict(zip(node.variables, range(len(node.extents)), strict=True)), []
        for index, size in zip(target.indices, self._shape, strict=True):
            dims.append(dim := free.pop(index, None))
            if size != (1 if dim is None else node.extents[dim]):
                return None
        if prod(node.extents) > _MOST_PARTIALS * node.place.group.size:
            return None
        self._partials[partial := self._new(node.extents)] = dims
        return partial, node.variables

    def _ends(self, node: Node, in_threads: bool) -> Iterator[Node]:
        """Writes out this reducer's initialisation and finalisation."""
        stmt: Any = node.stmt if isinstance(node, Opaque) else None
        call: Any = stmt.value if ir.op_name(stmt) in REDUCER_OPS else None
        if call is None or not Region.of(call.args[0]).buffer.same_as(self._buffer):
            yield node
        elif ir.op_name(call) == _INIT:
            yield Opaque(node.place, ir.store(self._seed, [0], [*call.args, self._identity][1]))
            for partial in [*self._partials, *[self._own] * in_threads]:
                yield fill(Region.of(partial), self._identity, node.place)
        else:
            yield from self._finish(Region.of(call.args[1]), node.place, in_threads)

    def _finish(self, target: Region, place: Place, in_threads: bool) -> Iterator[Node]:
        partials, (thread, *at) = dict(self._partials), ir.variables(1 + len(self._shape))
        if in_threads:
            everyone = place.group.size
            scope = "local.fragment" if place.group == place.group.workers else "shared.dyn"
            each = self._new((everyone, *self._shape), scope)
            given = {thread: Axis.of(threads(everyone, 1)), **dict.fromkeys(at, Axis())}
            body = ir.store(each, [thread, *at], ir.load(self._own, at))
            yield Map(place, (thread, *at), ir.shape_of(each), body, given=given)
            partials[each] = list(range(1, 1 + len(at)))
        total = self._seed[0]
        for partial, dims in partials.items():
            shape = list(ir.shape_of(partial))
            for dim in (d for d in reversed(range(len(shape))) if d not in dims):
                shape[dim] = 1
                source, partial = Region.of(partial), self._new(shape)
                yield reduction(source, Region.of(partial), place, self._kind, dim, True, False)
            indices = [at[dims.index(d)] if d in dims else 0 for d in range(len(shape))]
            total = combiner(self._kind)(total, ir.load(partial, indices))
        yield Map(place, tuple(at), self._shape, target.store(at, total))
