"""Looks up, ahead of a pipelined loop, which iterations it runs and each one's own numbers.

Each lane of a wave does that for one iteration, so a register holds a table of 64. An entry then
costs one instruction for any iteration, and a tile's loads wait for no other load:

    for k in range(n):                  live = the k whose Flags[k] is set
        if Flags[k]:             ->     pages = Pages[live]
            copy X[Pages[k]]            for t in range(len(live)):
                                            copy X[pages[t]]

A longer loop goes in strips of 64 iterations. A number that no iteration changes is loaded once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.program.feeding import Feeding, may_speculate, pipelined_loops, without_names
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.loops import loads_tiles
from tilelang_mfma.program.nodes import (
    NOTHING,
    Branch,
    Loop,
    Map,
    Node,
    Opaque,
    Table,
    expand,
    replaced,
    walk,
)

_COUNT = helpers.define("count_lanes", "tables")
_LIST = helpers.define("list_lanes", "tables")


def with_tables(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    loops = pipelined_loops(kernel, nodes) if kernel.threads % WAVE == 0 else ()
    made = {feeding.loop: parts for feeding in loops if (parts := _looked_up(feeding))}
    facts = kernel.facts.with_nodes(node for parts in made.values() for node in parts)
    return replace(kernel, facts=facts), replaced(nodes, made)


def _looked_up(feeding: Feeding) -> list[Node]:
    loop, variable = feeding.loop, feeding.loop.header.loop_var
    is_repeated = feeding.kernel.facts.bounds(loop.header.extent)[1] > 1
    if not (is_repeated and loads_tiles(loop)):
        return []
    body, conditions = _unconditional(feeding, loop.bodies[0])
    if not ((loads := _uniform_loads(feeding, body)) or conditions):
        return []
    fixed = [load for load in loads if not ir.mentions(load, [variable])]
    ahead = [Table.of(loop.place, load.buffer.name, load) for load in fixed]
    loop = replace(
        loop,
        bodies=(_with_values(body, zip(fixed, (table.value for table in ahead), strict=True)),),
    )
    if not conditions and len(fixed) == len(loads):
        return [*ahead, loop]
    return [*ahead, *_in_strips(replace(feeding, loop=loop), conditions)]


def _in_strips(feeding: Feeding, conditions: Sequence[tirx.PrimExpr]) -> list[Node]:
    kernel, loop, header = feeding.kernel, feeding.loop, feeding.loop.header
    variable, lane = header.loop_var, kernel.thread % WAVE
    is_long = kernel.facts.bounds(header.extent)[1] > WAVE
    deeper = expand(loop.bodies[0], lambda node: [node.placed(depth=node.place.depth + is_long)])
    loop = replace(loop, bodies=(deeper,)).placed(depth=loop.place.depth + is_long)
    strip, number = tirx.Var("strip", variable.dtype), tirx.Var(variable.name, "int32")
    first = strip * WAVE if is_long else ir.zero(variable.dtype)
    length = tirx.min(header.extent - first, WAVE).astype("int32")
    nodes: list[Node] = []

    def kept(name: str, value: tirx.PrimExpr) -> tirx.PrimExpr:
        nodes.append(table := Table.of(loop.place, name, value))
        return table.value

    def iteration(position: tirx.PrimExpr) -> tirx.PrimExpr:
        return header.min + first + position.astype(variable.dtype)

    def at(position: tirx.PrimExpr, value: tirx.PrimExpr) -> tirx.PrimExpr:
        own = ir.substitute(value, {variable: iteration(position)})
        return ir.provided([position < length], own)

    position, own, count = number, lane, length
    if conditions:
        holds = reduce(lambda inner, outer: ir.provided([outer], inner), reversed(conditions))
        runs, count = kept("runs", at(lane, holds)), tirx.Var("count", "int32")
        own = kept("live", _LIST.value("int32", runs, lane))
        total = _clamped(kept("total", _COUNT.value("int32", runs)), length)
        nodes.append(Opaque(loop.place, tirx.Bind(count, total)))
        position = _clamped(helpers.TABLE_ENTRY.value("int32", own, number), length - 1)
    entries = [
        (load, helpers.TABLE_ENTRY.value(load.dtype, kept(load.buffer.name, at(own, load)), number))
        for load in _uniform_loads(feeding, loop.bodies[0])
    ]
    name = Opaque(loop.bodies[0][0].place, tirx.Bind(variable, iteration(position)))
    body = without_names(feeding, [name, *_with_values(loop.bodies[0], entries)])
    inner = ir.with_loop(header, loop_var=number, min=ir.zero("int32"), extent=count)
    nodes.append(replace(loop, header=inner, bodies=(body,)))
    strips = tirx.For(strip, 0, (header.extent + WAVE - 1) // WAVE, tirx.ForKind.SERIAL, NOTHING)
    return [Loop(feeding.loop.place, strips, (tuple(nodes),))] if is_long else nodes


def _clamped(value: tirx.PrimExpr, most: tirx.PrimExpr) -> tirx.PrimExpr:
    """Spells out a range that the value has anyway, for `Facts` to see."""
    return tirx.max(tirx.min(value, most), 0)


def _with_values(nodes: Sequence[Node], pairs: Iterable[tuple[Any, Any]]) -> tuple[Node, ...]:
    """Puts values in the place of these loads."""
    known = list(pairs)
    tensors = {load.buffer.data for load, _ in known}

    def value(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
        return next((new for old, new in known if ir.same(old, load)), None)

    def change(node: Node) -> list[Node]:
        if not (isinstance(node, Map | Opaque | Branch) and node.effects.reads & tensors):
            return [node]
        return [node.rewritten(lambda code: ir.rewrite(code, value, "BufferLoad", outermost=True))]

    return expand(nodes, change)


def _unconditional(
    feeding: Feeding, body: tuple[Node, ...]
) -> tuple[tuple[Node, ...], list[tirx.PrimExpr]]:
    """Takes the body out of any branches around all of its work, and lists their conditions."""
    *names, last = body
    if isinstance(last, Branch) and any(last.bodies) and not all(last.bodies):
        (yes, no), test = last.bodies, last.header.condition
        only_name = all(isinstance(n, Opaque) and n.effects.is_pure for n in names)
        if only_name and feeding.is_known(test) and not last.effects.fragments:
            body, inner = _unconditional(feeding, (*names, *(yes or no)))
            return body, [test if yes else tirx.Not(test), *inner]
    return body, []


def _uniform_loads(feeding: Feeding, nodes: Sequence[Node]) -> list[tirx.BufferLoad]:
    """Finds the loads of one number from a tensor that can be made before the loop."""
    found: list[tirx.BufferLoad] = []
    for node in (node for node in walk(nodes) if isinstance(node, Map | Branch)):
        for load in ir.nodes(node.body if isinstance(node, Map) else node.header, tirx.BufferLoad):
            is_number = ir.is_global(load.buffer) and load.dtype.lanes == 1
            is_new = is_number and not any(ir.same(load, other) for other in found)
            if is_new and feeding.is_known(load) and may_speculate(feeding.kernel, load):
                found.append(load)
    pointed = {a.storage for a in feeding.loop.inner_effects.accesses if a.indices is None}
    return [load for load in found if load.buffer.data not in pointed]
