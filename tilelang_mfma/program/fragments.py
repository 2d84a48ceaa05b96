"""Decides where each fragment lives, and in which threads.

A fragment that only per-thread statements touch becomes an array in each thread. One that no
single thread group's registers can serve becomes a tile in LDS, which is right for any use. All
others stay fragments, and every node that touches one is run by the thread group that owns it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import MAX_VGPRS
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, Distribution
from tilelang_mfma.layout.tir import DIGITS, fragment_tables, from_fragment
from tilelang_mfma.program.effects import BARRIER, BREAKS, RETURN, Access, Effects, carried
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

_MOST_REPLICATED = MAX_VGPRS
"""The most elements of a fragment that every thread can hold, at a VGPR for each."""

Users = Mapping[tirx.Var, Sequence[Node]]


def only_asked_threads(kernel: Kernel, nodes: Iterable[Node], known: Uniformity) -> Iterator[Node]:
    """Masks the threads that pad a wave out of per-thread work. They still join tile operators."""
    asked = kernel.thread < kernel.asked_threads
    for node in nodes:
        group, effects = node.place.group.keeping(range(kernel.asked_threads)), node.effects
        if isinstance(node, Map):
            own = Effects(variables=effects.variables | carried(node.body))
            yield node.placed(group=group) if known.varies(own) else node
        elif isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
            value = ir.provided([asked] * known.varies(effects), node.stmt.value)
            yield replace(node, stmt=tirx.Bind(node.stmt.var, value))
        elif isinstance(node, Block) and (not known.varies(effects) or _is_collective(node)):
            bodies = (only_asked_threads(kernel, body, known) for body in node.bodies)
            yield replace(node, bodies=tuple(map(tuple, bodies)))
        elif (effects.is_seen or known.varies(effects)) and not _is_collective(node):
            yield Branch.when(asked, node.placed(group=group), node.place)
        else:
            yield node


def _is_collective(node: Node) -> bool:
    together = {BARRIER, RETURN, *BREAKS} if isinstance(node, Opaque) else {BARRIER}
    return any(is_tile_level(n) or n.effects.calls & together for n in walk([node]))


def assign_storage(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Moves fragments to arrays or LDS where they need it, and gives each node its thread group."""
    nodes = expand(nodes, lambda node: [_one_threads_read(kernel, node)])
    users, known = _users(nodes), Uniformity.of(kernel, nodes)
    free = [data for data in users if data not in kernel.layouts]
    scopes = {data: "local" for data in free if _is_an_array(data, users[data])}
    divergent = list(_divergent_stores(nodes, known, False))
    diverged = effects_of(divergent).writes
    for data in (data for data in users if data not in scopes):
        if _needs_lds(data, users[data], data not in free, data in diverged):
            scopes[data] = "shared.dyn"
    while True:
        owners, clashes = _owners({data: users[data] for data in users if data not in scopes})
        if not clashes:
            break
        scopes |= dict.fromkeys(clashes, "shared.dyn")

    handles, targets = dict[tirx.Var, tirx.Var](), dict[tirx.Buffer, ir.Redirect]()
    for old in (buffer for buffer in effects_of(nodes).fragments if buffer.data in scopes):
        data, scope = handles.get(old.data), scopes[old.data]
        new = tirx.decl_buffer(old.shape, old.dtype, old.name, data, scope=scope)
        handles[old.data], targets[old] = new.data, ir.onto(new)

    def rescope(code: Any) -> Any:
        return ir.substitute(ir.redirect(code, targets), handles)

    def placed(node: Node) -> list[Node]:
        touched = {scopes[data] for data in node.effects.touches if data in scopes}
        owner = owners.get(node)
        to_lds = any(scopes.get(data) == "shared.dyn" for data in node.effects.writes)
        if to_lds and isinstance(node, Opaque) and node not in divergent and not node.effects.calls:
            node = Map(node.place, (), (), node.stmt)  # One copy is left, so one thread sets it.
        node = node.rewritten(rescope) if touched else node
        if isinstance(node, Map) and "local" in touched:
            return [Opaque(node.place, loops(node.variables, node.extents, node.body))]
        if owner is None and isinstance(node, Map):
            group, shuffles = node.place.group, isinstance(node, Reduce)
            owner = group.workers if shuffles or len(group.runs) > 1 else group
        return [node if owner is None else node.placed(group=owner)]

    return expand(nodes, placed)


def _one_threads_read(kernel: Kernel, node: Node) -> Node:
    """Makes `if tx == 0: Out[0] = total[0]` per-thread, so thread 0 need not own `total`."""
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


def _divergent_stores(nodes: Iterable[Node], known: Uniformity, masked: bool) -> Iterator[Node]:
    """Finds the per-thread statements that may set a fragment's element in only some threads."""
    for node in nodes:
        if isinstance(node, Block):
            for body in node.bodies:
                yield from _divergent_stores(body, known, masked or known.diverges(node))
        elif isinstance(node, Opaque):
            stores = (a for a in node.effects.accesses if a.writes and a.in_fragment)
            if any(masked or known.varies(Effects.of(*a.indices or ())) for a in stores):
                yield node


def _needs_lds(data: tirx.Var, users: Sequence[Node], laid_out: bool, divergent: bool) -> bool:
    """Whether registers cannot serve the fragment, even within one thread group."""

    def accesses(nodes: Iterable[Node]) -> list[Access]:
        return [access for node in nodes for access in node.effects.on(data)]

    buffers = [a.buffer for a in accesses(users) if a.buffer is not None]
    if len({str(buffer.dtype) for buffer in buffers}) > 1 or not all(map(ir.is_movable, buffers)):
        return True
    if any(a.indices is None for a in accesses(n for n in users if isinstance(n, Map))):
        return True
    plain = accesses(node for node in users if not is_tile_level(node))
    if laid_out or not plain:
        return False
    large = prod(ir.shape_of(buffers[0])) > _MOST_REPLICATED
    return divergent or large or any(access.indices is None for access in plain)


def _owners(users: Users) -> tuple[dict[Node, ThreadGroup], set[tirx.Var]]:
    """Picks the thread group of each tile-level node, and finds the fragments that none can own."""
    owners: dict[Node, ThreadGroup] = {}
    clashes: set[tirx.Var] = set()
    left = dict.fromkeys(users)
    while left:
        joined, members = [left.popitem()[0]], list[Node]()
        for data in joined:
            members += (tile_level := list(filter(is_tile_level, users[data])))
            reached = [buffer.data for buffer in effects_of(tile_level).fragments]
            joined += [other for other in reached if left.pop(other, True) is None]
        if not members:
            continue
        owner = min((node.place.group.workers for node in members), key=lambda group: group.size)
        fits = all(owner.members <= node.place.group.members for node in members)
        fits &= all(owner == node.place.group for node in members if isinstance(node, Gemm))
        for data in joined:
            groups = {n.place.group.workers for n in users[data] if is_tile_level(n)}
            plain = (n.place.group for n in users[data] if not is_tile_level(n))
            if (len(groups) > 1 and not fits) or any(g.members - owner.members for g in plain):
                clashes.add(data)
        owners |= dict.fromkeys(members, owner)
    return owners, clashes


def given_layouts(kernel: Kernel, nodes: Sequence[Node]) -> dict[tirx.Buffer, Distribution]:
    """Finds the fixed layouts: the user's, and full replication where threads index a fragment.

    A user's layout that digits cannot describe is dropped, if the kernel could not tell.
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
