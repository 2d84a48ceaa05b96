"""Where each fragment lives, and in which threads.

A fragment that only plain statements touch is an array in each thread. One that the registers of
a single team cannot serve is a tile in LDS, which is right for any use. All others stay fragments,
and every node that touches one is run by the team that holds it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, Distribution
from tilelang_mfma.layout.tir import DIGITS, fragment_tables, from_fragment
from tilelang_mfma.program.effects import BARRIER, BREAKS, RETURN, Effects, carried
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import (
    Block,
    Branch,
    Gemm,
    Map,
    Node,
    Opaque,
    Reduce,
    effects_of,
    expand,
    is_tile_level,
    walk,
)
from tilelang_mfma.program.operators import loops
from tilelang_mfma.program.thread_group import ThreadGroup
from tilelang_mfma.program.uniformity import Uniformity

_MOST_REPLICATED = 256
"""Elements in a fragment that plain statements index, up to which every thread holds them all."""

Users = Mapping[tirx.Var, Sequence[Node]]


def only_asked_threads(kernel: Kernel, nodes: Iterable[Node], known: Uniformity) -> Iterator[Node]:
    """Threads that were added to fill a wave follow the others, but do no thread's own work."""
    asked = kernel.thread < kernel.asked_threads
    for node in nodes:
        group, effects = node.place.group.keeping(range(kernel.asked_threads)), node.effects
        if isinstance(node, Map):
            own = Effects(variables=effects.variables | carried(node.body))
            yield node.placed(group=group) if known.varies(own) else node
        elif isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
            value = ir.provided([asked] * known.varies(effects), node.stmt.value)
            yield replace(node, stmt=tirx.Bind(node.stmt.var, value))
        elif isinstance(node, Block) and (not known.varies(effects) or _has_joint_work(node)):
            bodies = (only_asked_threads(kernel, body, known) for body in node.bodies)
            yield replace(node, bodies=tuple(map(tuple, bodies)))
        elif (effects.is_seen or known.varies(effects)) and not _has_joint_work(node):
            header = tirx.IfThenElse(asked, tirx.Evaluate(0), tirx.Evaluate(0))
            yield Branch(node.place, header, ((node.placed(group=group),), ()))
        else:
            yield node


def _has_joint_work(node: Node) -> bool:
    jointly = {BARRIER, RETURN, *BREAKS} if isinstance(node, Opaque) else {BARRIER}
    return any(is_tile_level(n) or n.effects.calls & jointly for n in walk([node]))


def housed(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Move the fragments that are none out of their scope, and give each node its team."""
    nodes = expand(nodes, lambda node: [_one_threads_read(kernel, node)])
    users, known = _users(nodes), Uniformity.of(kernel, nodes)
    free = [data for data in users if data not in kernel.layouts]
    scopes = {data: "local" for data in free if _is_an_array(data, users[data])}
    uneven = list(_uneven_stores(nodes, known, False))
    torn = effects_of(uneven).writes
    for data in (data for data in users if data not in scopes):
        if _needs_lds(data, users[data], data not in free, data in torn):
            scopes[data] = "shared.dyn"
    while True:
        homes, clashes = _homes({data: users[data] for data in users if data not in scopes})
        if not clashes:
            break
        scopes |= dict.fromkeys(clashes, "shared.dyn")

    moved = _rescoped(effects_of(nodes).fragments, scopes)
    handles = {old.data: new.data for old, new in moved.items()}
    targets = {old: ir.onto(new) for old, new in moved.items()}

    def rescope(code: Any) -> Any:
        return ir.substitute(ir.redirect(code, targets), handles)

    def settle(node: Node) -> list[Node]:
        touched = {scopes[data] for data in node.effects.touches if data in scopes}
        home = homes.get(node)
        to_lds = any(scopes.get(data) == "shared.dyn" for data in node.effects.writes)
        if to_lds and isinstance(node, Opaque) and node not in uneven and not node.effects.calls:
            node = Map(node.place, (), (), node.stmt)  # One copy is left, so one thread sets it.
        node = node.rewritten(rescope) if touched else node
        if isinstance(node, Map) and "local" in touched:
            return [Opaque(node.place, loops(node.variables, node.extents, node.body))]
        if home is None and isinstance(node, Map):
            group, shuffles = node.place.group, isinstance(node, Reduce)
            home = group.workers if shuffles or len(group.runs) > 1 else group
        return [node if home is None else node.placed(group=home)]

    return expand(nodes, settle)


def _one_threads_read(kernel: Kernel, node: Node) -> Node:
    """`if tx == 0: Out[0] = total[0]` is no reason for that thread alone to hold `total`."""
    group = node.place.group
    if type(node) is not Map or group.everyone or not all(ir.same(n, 1) for n in node.extents):
        return node
    if any(access.writes and not access.in_memory for access in node.effects.accesses):
        return node
    body = ir.substitute(node.body, dict.fromkeys(node.variables, 0))
    first = min(group.members)
    place = replace(node.place, group=group.keeping([first]))
    return Opaque(place, ir.when([kernel.thread == first], body))


def _users(nodes: Iterable[Node]) -> Users:
    users = defaultdict(list)
    for node in walk(nodes):
        for data in dict.fromkeys(a.storage for a in node.effects.accesses if a.in_fragment):
            users[data].append(node)
    return users


def _is_an_array(data: tirx.Var, users: Sequence[Node]) -> bool:
    def is_fill(node: Node) -> bool:
        simple = type(node) is Map and isinstance(node.body, tirx.BufferStore)
        return simple and not node.effects.reads and node.effects.writes == {data}

    tile_level = list(filter(is_tile_level, users))
    return len(tile_level) < len(users) and all(map(is_fill, tile_level))


def _uneven_stores(nodes: Iterable[Node], known: Uniformity, apart: bool) -> Iterator[Node]:
    """The plain statements that may set an element of a fragment in only some threads."""
    for node in nodes:
        if isinstance(node, Block):
            for body in node.bodies:
                yield from _uneven_stores(body, known, apart or known.diverges(node))
        elif isinstance(node, Opaque):
            stores = (a for a in node.effects.accesses if a.writes and a.in_fragment)
            if any(apart or known.varies(Effects.of(*a.indices or ())) for a in stores):
                yield node


def _needs_lds(data: tirx.Var, users: Sequence[Node], laid_out: bool, uneven: bool) -> bool:
    def accesses(nodes: Iterable[Node]) -> list[Any]:
        return [a for node in nodes for a in node.effects.accesses if a.storage.same_as(data)]

    buffers = [a.buffer for a in accesses(users) if a.buffer is not None]
    if len({str(buffer.dtype) for buffer in buffers}) > 1 or not all(map(ir.is_movable, buffers)):
        return True
    if any(a.indices is None for a in accesses(n for n in users if isinstance(n, Map))):
        return True
    plain = accesses(node for node in users if not is_tile_level(node))
    if laid_out or not plain:
        return False
    large = prod(ir.shape_of(buffers[0])) > _MOST_REPLICATED
    return uneven or large or any(access.indices is None for access in plain)


def _homes(users: Users) -> tuple[dict[Node, ThreadGroup], set[tirx.Var]]:
    """The team for each tile-level node, and the fragments for which there is no one team."""
    homes: dict[Node, ThreadGroup] = {}
    clashes: set[tirx.Var] = set()
    left = dict.fromkeys(users)
    while left:
        joined, members = [left.popitem()[0]], list[Node]()
        for data in joined:
            members += filter(is_tile_level, users[data])
            reached = [b.data for b in effects_of(filter(is_tile_level, users[data])).fragments]
            joined += [other for other in reached if left.pop(other, True) is None]
        if not members:
            continue
        home = min((node.place.group.workers for node in members), key=lambda group: group.size)
        fits = all(
            home == n.place.group if isinstance(n, Gemm) else home.members <= n.place.group.members
            for n in members
        )
        for data in joined:
            groups = {n.place.group.workers for n in users[data] if is_tile_level(n)}
            plain = (n.place.group for n in users[data] if not is_tile_level(n))
            if (len(groups) > 1 and not fits) or any(t.members - home.members for t in plain):
                clashes.add(data)
        homes |= dict.fromkeys(members, home)
    return homes, clashes


def _rescoped(
    buffers: Iterable[tirx.Buffer], scopes: Mapping[tirx.Var, str]
) -> dict[tirx.Buffer, tirx.Buffer]:
    moved, storage = {}, dict[tirx.Var, tirx.Var]()
    for old in (buffer for buffer in buffers if buffer.data in scopes):
        data, scope = storage.get(old.data), scopes[old.data]
        moved[old] = tirx.decl_buffer(old.shape, old.dtype, old.name, data, scope=scope)
        storage[old.data] = moved[old].data
    return moved


def given_layouts(kernel: Kernel, nodes: Sequence[Node]) -> dict[tirx.Buffer, Distribution]:
    """The user's layouts, and all in every thread for fragments that plain statements index.

    A layout that digits cannot describe is dropped, if nothing could tell.
    """
    given = {}
    buffers = {b.data: b for b in (*kernel.root.alloc_buffers, *effects_of(nodes).fragments)}
    for data, users in _users(nodes).items():
        plain = [node for node in users if not is_tile_level(node)]
        group = next(filter(is_tile_level, users), users[0]).place.group.size
        shape, layout = ir.shape_of(buffers[data]), kernel.layouts.get(data)
        if layout is None:
            found = Distribution(shape, (Axis(),) * len(shape), group) if plain else None
        else:
            found = from_fragment(layout, group)
            by_address = any(a.indices is None for node in plain for a in node.effects.accesses)
            could_tell = plain or any(kernel.thread in node.effects.variables for node in users)
            if found is None and could_tell:
                raise ValueError(
                    f"threads index {data.name} for themselves, but its layout does not split each "
                    f"axis into {DIGITS}: give it such a layout, or use T.alloc_local"
                )
            if found and by_address:
                registers = found.locate(list(np.indices(found.shape)))[1]
                if not np.array_equal(registers, fragment_tables(layout)[1][0]):
                    raise ValueError(
                        f"the address of {data.name} is taken, but its layout does not number a "
                        "thread's elements row by row: give it one that does, or use T.alloc_local"
                    )
        if found is not None:
            given[buffers[data]] = found
    return given
