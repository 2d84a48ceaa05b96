"""The code of a `Map`: each thread's iterations, on the registers that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.emit.bounds import speculative
from tilelang_mfma.emit.broadcasts import Lines
from tilelang_mfma.emit.elements import Element, for_each, unshared
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.emit.vectors import vector_loop
from tilelang_mfma.intrinsics.transfer import Transfer
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.moves import Pattern
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import Effects, may_divide_by_zero
from tilelang_mfma.program.nodes import Map

_MOST_UNROLLED = 256
"""Bounds the code's size, and so compile time."""


def emit_map(storage: Storage, node: Map, register: tirx.Var | None = None) -> tirx.Stmt:
    """Lowers the loop. `register` stands for the iteration's register in the loop's own layout."""
    loop = node.layout
    assert loop is not None
    if register is None and (code := _whole_tile_read(storage, node, loop)) is not None:
        return code
    if rolled := _rolled(storage, node, loop) if register is None else ():
        return sweep(storage, node, None, rolled)
    if _padding_is_harmless(storage, node):
        node = replace(node, extents=loop.padded_shape)
    register = tirx.Var("register", "int32") if register is None else register
    lines = Lines(storage.kernel, node, register)
    steps = []
    for line in lines.found:
        read = speculative(storage.kernel, sweep(storage, line, register))
        steps += [tirx.AllocBuffer(line.body.buffer), read]
    return ir.sequence([*steps, sweep(storage, replace(node, body=lines.body), register)])


def sweep(
    storage: Storage, node: Map, register: tirx.Var | None = None, rolled: Sequence[int] = ()
) -> tirx.Stmt:
    """Writes the plain loop, for any body whose fragments lie as its layout needs them."""
    loop, variables, effects = node.layout, node.variables, node.effects
    assert loop is not None
    rank = node.place.group.rank(storage.kernel.thread)
    firsts, positions = ([tirx.Var(v.name, v.dtype) for v in variables] for _ in range(2))
    position_of = dict(zip(variables, positions, strict=True))
    in_thread_0 = dict(zip(variables, firsts, strict=True))

    def in_registers(buffer: tirx.Buffer) -> ir.Redirect:
        held, array = storage.plan.fragments[buffer], storage.arrays[buffer]

        def along(axis: int, index: Index) -> Index:
            if index in position_of:
                return position_of[index]
            return held.axes[axis].locate(ir.substitute(index, in_thread_0))[1]

        return lambda at: (array, [held.register([along(*i) for i in enumerate(at)])])

    body = _unrolled_over_registers(node)
    body = ir.redirect(body, {buffer: in_registers(buffer) for buffer in effects.fragments})
    original = loop.is_original(rank) if effects.is_seen or node.once else []
    keeps = any(access.writes and not access.in_memory for access in effects.accesses)
    if original and keeps and not node.once:
        body, original = _effects_only_in(original, body), []

    def iteration(element: Element) -> tirx.Stmt:
        found = (*element.coordinates, *element.first, *element.positions)
        values = dict(zip((*variables, *firsts, *positions), found, strict=True))
        if register is not None:
            values[register] = loop.register(element.positions)
        return ir.substitute(body, values)

    # One element is cheaper to read in a branch than through a choice of addresses, but the branch
    # waits for it. A fill of a fragment may have been made early so as not to.
    is_fill = isinstance(node.body, tirx.BufferStore) and isinstance(
        node.body.value, tirx.BufferLoad
    )
    is_fill = is_fill and not effects.is_seen and bool(effects.fragments)
    lanes = partial(vector_loop, storage) if loop.registers > 1 or rolled or is_fill else ir.loop
    is_around = 0 < node.place.depth <= storage.plan.pipeline_depth
    could_share = node.moves_a_matrix and (
        is_around or (not node.place.depth and storage.plan.has_prologue)
    )
    named, rank = unshared(rank, loop.threads) if could_share else ([], rank)
    code = ir.when(original, for_each(loop, rank, node.extents, iteration, lanes, rolled))
    return ir.sequence([*named, code])


def _effects_only_in(original: list[tirx.PrimExpr], body: tirx.Stmt) -> tirx.Stmt:
    """Lets all replicas update their registers, but only one of them do anything else."""

    def guard(stmt: tirx.Stmt) -> tirx.Stmt:
        effects = Effects.of(stmt)
        own = any(access.writes and not access.in_memory for access in effects.accesses)
        return ir.when(original, stmt) if effects.is_seen and not own else stmt

    return ir.rewrite(body, guard, "BufferStore", "Evaluate")


def _unrolled_over_registers(node: Map) -> tirx.Stmt:
    """Unrolls each inner loop that picks registers, which would otherwise be kept in memory."""
    indices = (i for a in node.effects.accesses if a.in_fragment for i in a.indices or ())
    picking = Effects.of(*indices).variables - {*node.variables}

    def unroll(loop: tirx.For) -> tirx.For | None:
        short = isinstance(loop.extent, tirx.IntImm) and loop.extent.value <= _MOST_UNROLLED
        wanted = short and loop.loop_var in picking
        return ir.with_loop(loop, kind=tirx.ForKind.UNROLLED) if wanted else None

    return ir.rewrite(node.body, unroll, "For") if picking else node.body


def _rolled(storage: Storage, node: Map, loop: Distribution) -> list[int]:
    """Lists the axes of unknown length, and a long loop's outer ones, that pick no registers."""
    indices = (i for a in node.effects.accesses if a.in_fragment for i in a.indices or ())
    picking = {part for index in indices for part, _ in ir.summands(index)}
    rolled: list[int] = []
    for dim in (d for d in loop.order if node.variables[d] not in picking):
        left = prod(count for d, count in enumerate(loop.counts) if d not in rolled)
        longest = storage.kernel.facts.bounds(node.extents[dim])[1]
        if left > _MOST_UNROLLED or longest > loop.shape[dim]:
            rolled.append(dim)
    return rolled


def _padding_is_harmless(storage: Storage, node: Map) -> bool:
    """Whether iterations beyond the loop's extents would only fill fragments' own padding."""
    effects, spans = node.effects, dict(zip(node.variables, node.extents, strict=True))
    if effects.is_seen or node.once or may_divide_by_zero(node.body):
        return False
    for access in effects.accesses:
        if access.in_fragment:
            whole = zip(access.indices or (), ir.shape_of(access.buffer), strict=True)
            harmless = all(index in spans and ir.same(spans[index], size) for index, size in whole)
            harmless &= not access.writes or len(access.buffer.shape) == len(spans)
        else:  # Tensors are checked, but a fragment's padding is no index.
            checked = access.scope == "global" and not Effects.of(*access.indices or ()).accesses
            harmless = not access.writes and (checked or access.scope == "local.var")
        if not harmless:
            return False
    static = all(isinstance(n, int) for n in node.extents)
    return static and not ir.nodes(node.body, tirx.For | tirx.While)


def _whole_tile_read(storage: Storage, node: Map, loop: Distribution) -> tirx.Stmt | None:
    """Sets a whole fragment to a part of a tile in the fewest reads, if the node does that."""
    store = node.body
    if len(node.variables) != 2 or not isinstance(store, tirx.BufferStore):
        return None
    load, target = store.value, store.buffer
    from_lds = isinstance(load, tirx.BufferLoad) and ir.is_shared(load.buffer)
    if not from_lds or len(load.indices) < 2:
        return None
    steps = [0] * (len(load.indices) - 2) + list(node.variables)
    origin = tuple(ir.plain(index - step) for index, step in zip(load.indices, steps, strict=True))
    corner = Effects.of(*origin)
    if (
        not (ir.is_fragment(target) and node.overwrites(target))
        or not all(map(ir.same, store.indices, node.variables))
        or storage.plan.fragments[target] != loop
        or corner.accesses
        or corner.variables & {*node.variables}
        or storage.plan.program.uniformity.varies(corner)
    ):
        return None
    window = storage.window(Region(load.buffer, origin, (*[1] * (len(origin) - 2), *node.extents)))
    by_hardware = storage.kernel.arch.transposed_reads and loop.threads % WAVE == 0
    rank = node.place.group.rank(storage.kernel.thread)
    transfer = Transfer(Pattern(loop), window, rank, transposed_reads=by_hardware)
    reads = [transfer.read(move, storage.arrays[target]) for move in transfer.moves]
    return ir.sequence([transfer.declare(), transfer.compute_addresses(), *reads])
