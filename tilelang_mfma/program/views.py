"""Gives each fragment one shape, and fits the variables of loops to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.facts import Facts
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Gemm, Map, Node, effects_of, walk


def grown(kernel: Kernel, nodes: Sequence[Node]) -> dict[tirx.Buffer, ir.Redirect]:
    """Redirects each fragment that a parallel loop stores past the end of to one that is as large.

    TileLang does not check these subscripts, and its layouts can hide the overrun.
    """
    shapes: dict[tirx.Buffer, list[int]] = {}
    for node in walk(nodes):
        for buffer, dim, extent in _overruns(node):
            if buffer.data in kernel.layouts or not _is_only_subscripted(buffer, nodes):
                with blaming(node.place.source, [buffer]):
                    raise ValueError(
                        f"a loop of {extent} stores along axis {dim} of {buffer.name}, whose shape "
                        f"is {list(ir.shape_of(buffer))}: shorten the loop, or allocate it larger"
                    )
            shape = shapes.setdefault(buffer, list(ir.shape_of(buffer)))
            shape[dim] = max(shape[dim], extent)
    return {
        old: ir.onto(tirx.decl_buffer(shape, old.dtype, old.name, scope=old.scope()))
        for old, shape in shapes.items()
    }


def _overruns(node: Node) -> Iterator[tuple[tirx.Buffer, int, int]]:
    """Yields the fragment, axis and loop extent of each unguarded store that surely overruns."""
    if isinstance(node, Map):
        spans = dict(zip(node.variables, map(ir.plain, node.extents), strict=True))
        for store in ir.statements(node.body):
            if isinstance(store, tirx.BufferStore) and ir.is_fragment(store.buffer):
                for dim, size in enumerate(ir.shape_of(store.buffer)):
                    if isinstance(extent := spans.get(store.indices[dim]), int) and extent > size:
                        yield store.buffer, dim, extent


def _is_only_subscripted(buffer: tirx.Buffer, nodes: Iterable[Node]) -> bool:
    """Whether no GEMM, pointer or other view depends on its shape."""
    accesses = effects_of(nodes).on(buffer.data)
    return all(access.indices is not None and access.buffer.same_as(buffer) for access in accesses)


def bases(kernel: Kernel, nodes: Iterable[Node]) -> dict[tirx.Var, tirx.Buffer]:
    """Picks each fragment's base: the view in whose shape it is laid out."""
    gemms = effects_of(node for node in walk(nodes) if isinstance(node, Gemm)).fragments
    allocated = list(filter(ir.is_fragment, kernel.root.alloc_buffers))
    laid_out = [buffer for buffer in allocated if buffer.data in kernel.layouts]
    return {buffer.data: buffer for buffer in (*allocated, *reversed(gemms), *laid_out)}


def onto_bases(
    base_of: Mapping[tirx.Var, tirx.Buffer], kernel: Kernel, views: Iterable[tirx.Buffer]
) -> dict[tirx.Buffer, ir.Redirect]:
    """Redirects every other view of a fragment to its base."""

    def onto(view: tirx.Buffer, base: tirx.Buffer) -> ir.Redirect:
        return lambda at: (base, reshaped(kernel.facts, at, view, base))

    return {v: onto(v, base) for v in views if not v.same_as(base := base_of.get(v.data, v))}


def reshaped(facts: Facts, at: Sequence[Index], old: tirx.Buffer, new: tirx.Buffer) -> list[Index]:
    """Converts an element's indices from one view to another."""
    indices = ir.unravel(ir.ravel(at, ir.shape_of(old)), ir.shape_of(new))
    return [facts.simplify(index) for index in indices]


def fit_loop_to_fragments(node: Node) -> list[Node]:
    """Changes a parallel loop's variables to suit the fragments that it touches.

    A variable that a fragment is accumulated over becomes serial, and one of extent 1 is dropped.
    Each fragment axis of extent 1 gets a variable: it may be padded across lanes, and a constant
    subscript could not say which lane holds it.
    """
    if type(node) is not Map or node.given:
        return [node]
    effects, spans = node.effects, dict(zip(node.variables, node.extents, strict=True))
    body = ir.substitute(node.body, {v: 0 for v, n in spans.items() if ir.same(n, 1)})
    spans = {v: n for v, n in spans.items() if not ir.same(n, 1)}
    stores = (access for access in effects.accesses if access.in_fragment and access.writes)
    accumulators = [store for store in stores if store.storage in effects.reads]
    for variable in reversed(list(spans)):
        if any(variable not in Effects.of(*a.indices or ()).variables for a in accumulators):
            body = tirx.For(variable, 0, spans.pop(variable), tirx.ForKind.SERIAL, body)
    units: list[tirx.Var] = []

    def with_units(buffer: tirx.Buffer) -> ir.Redirect:
        dims = [dim for dim, extent in enumerate(ir.shape_of(buffer)) if extent == 1]
        units.extend(tirx.Var("u", "int32") for _ in dims[len(units) :])
        named = dict(zip(dims, units, strict=False))
        return lambda indices: (buffer, [named.get(dim, i) for dim, i in enumerate(indices)])

    body = ir.redirect(body, {b: with_units(b) for b in effects.fragments if 1 in ir.shape_of(b)})
    return [Map(node.place, (*units, *spans), (*[1] * len(units), *spans.values()), body)]
