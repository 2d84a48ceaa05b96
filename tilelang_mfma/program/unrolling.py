"""Writes out the short plain loops that would keep loads from being in flight together.

Those are the ones with no GEMM that load tiles, and in a pipelined loop the ones with a GEMM that
load none.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import BREAKS
from tilelang_mfma.program.loops import loads_tiles
from tilelang_mfma.program.nodes import Block, Branch, Gemm, Loop, Map, Node, Opaque, expand, walk

_SHORT_LOOP, _MOST_UNROLLED = 4, 48
"""Bound the code's size: a loop's iterations, and the statements of all of them."""


def with_short_loops_unrolled(nodes: Sequence[Node], pipelined: bool = False) -> tuple[Node, ...]:
    found: list[Node] = []
    for node in nodes:
        if isinstance(node, Block):
            is_staged = isinstance(node, Loop) and (node.stages > 0 or loads_tiles(node))
            bodies = (with_short_loops_unrolled(b, pipelined or is_staged) for b in node.bodies)
            node = replace(node, bodies=tuple(bodies))
        if isinstance(node, Loop) and _is_short(node) and _holds_up_loads(node, pipelined):
            found += _unrolled(node)
        else:
            found.append(node)
    return tuple(found)


def _holds_up_loads(loop: Loop, pipelined: bool) -> bool:
    multiplies = any(isinstance(node, Gemm) for node in walk([loop]))
    return (pipelined and not loads_tiles(loop)) if multiplies else loads_tiles(loop)


def _is_short(loop: Loop) -> bool:
    """Whether it has a few iterations, whose nodes can each be written out for itself."""
    count, inside = getattr(loop.header, "extent", None), list(walk(loop.bodies[0]))
    named = (v for node in inside if isinstance(node, Opaque) for v in ir.defined(node.stmt))
    extents = (n for node in inside if isinstance(node, Map) for n in node.extents)
    return (
        isinstance(count, tirx.IntImm)
        and count.value <= _SHORT_LOOP
        and count.value * sum(map(_statements, inside)) <= _MOST_UNROLLED
        and not (loop.stages or loop.asked or loop.inner_effects.calls & {*BREAKS})
        and not any(isinstance(node, Loop) and node.stages for node in inside)
        and not any(str(variable.dtype) == "handle" for variable in named)
        and all(isinstance(extent, int) for extent in extents)
    )


def _statements(node: Node) -> int:
    """Counts what a node is written out as. Its own loops over registers will be unrolled."""
    loops = (
        ir.nodes(node.body, tirx.For) if isinstance(node, Map) and node.effects.fragments else ()
    )
    return max((n.extent.value for n in loops if isinstance(n.extent, tirx.IntImm)), default=1)


def _unrolled(loop: Loop) -> Iterator[Node]:
    """Yields each iteration's nodes. What they define gets new names, as each is defined once."""
    header, inside = loop.header, list(walk(loop.bodies[0]))
    named = [n.stmt.var for n in inside if isinstance(n, Opaque) and isinstance(n.stmt, tirx.Bind)]
    headers = (node.header for node in inside if isinstance(node, Loop))
    counters = [inner.loop_var for inner in headers if isinstance(inner, tirx.For)]
    for number in range(int(header.extent)):
        values = {v: tirx.Var(v.name, v.type_annotation) for v in (*named, *counters)}
        values[header.loop_var] = ir.plain(header.min + number)
        yield from expand(loop.bodies[0], partial(_in_iteration, values))


def _in_iteration(values: Mapping[tirx.Var, Index], node: Node) -> list[Node]:
    change = partial(ir.substitute, values=values)
    holds = ir.plain(change(node.header.condition)) if isinstance(node, Branch) else None
    if isinstance(node, Branch) and isinstance(holds, int):
        return [part for inner in node.bodies[not holds] for part in _in_iteration(values, inner)]
    node = node.rewritten(change).placed(depth=node.place.depth - 1)
    if isinstance(node, Opaque) and isinstance(bind := node.stmt, tirx.Bind):
        return [replace(node, stmt=tirx.Bind(values[bind.var], bind.value))]
    if isinstance(node, Block) and isinstance(header := node.header, tirx.For):
        return [replace(node, header=ir.with_loop(header, loop_var=values[header.loop_var]))]
    if isinstance(node, Gemm):
        clear, start = (ir.plain(change(value)) for value in (node.call.clear, node.call.k_start))
        return [replace(node, call=replace(node.call, clear=clear, k_start=start))]
    return [node]
