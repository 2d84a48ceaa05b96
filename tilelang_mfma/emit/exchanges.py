"""The code that takes a tile from one distribution to another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.elements import unshared
from tilelang_mfma.emit.items import Work
from tilelang_mfma.intrinsics.transfer import Transfer, Window
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.exchange import Bit, Boxed, Rounds, Shuffle
from tilelang_mfma.layout.moves import Move
from tilelang_mfma.plan.coalescing import Passage
from tilelang_mfma.program.effects import Access
from tilelang_mfma.program.nodes import Exchange

Coordinates = tuple[int, ...]


def emit_exchange(
    exchange: Exchange, source: tirx.Buffer, target: tirx.Buffer, rank: Index
) -> list[Work]:
    if isinstance(exchange.route, Shuffle):
        return [Work(ir.sequence(_shuffled(exchange, exchange.route, source, target, rank)))]
    assert isinstance(exchange.route, Rounds)
    return list(_in_rounds(exchange, exchange.route, source, target, rank))


def _shuffled(
    exchange: Exchange, route: Shuffle, source: tirx.Buffer, target: tirx.Buffer, rank: Index
) -> Iterator[tirx.Stmt]:
    """Swaps between lanes. A value is known by the coordinates that it has in thread 0."""
    code: list[tirx.Stmt] = []

    def kept(value: tirx.PrimExpr) -> tirx.PrimExpr:
        register = ir.array("swapped", 1, value.dtype)
        code.extend([tirx.AllocBuffer(register), ir.store(register, [0], value)])
        return register[0]

    def plus(place: Coordinates, bit: Bit | None) -> Coordinates:
        return tuple(n | bit[1] if bit and dim == bit[0] else n for dim, n in enumerate(place))

    held = exchange.source
    values = {held.coordinates(0, r): source[r] for r in range(held.registers)}
    for swap in route.swaps:
        upper, before, values = rank // swap.stride % 2 == 1, values, {}
        for place, low in before.items():
            if swap.new is None or plus(place, swap.new) != place:
                high = before.get(plus(place, swap.new), low)
                if swap.old is None:
                    values[place] = kept(tirx.Select(upper, high, low))
                    continue
                sent = tirx.Select(upper, low, high)
                got = kept(helpers.FROM_LANE.value(low.dtype, sent, swap.stride))
                values[place] = kept(tirx.Select(upper, got, low))
                values[plus(place, swap.old)] = kept(tirx.Select(upper, high, got))
    yield from code
    mask = sum((rank // own + rank // other) % 2 * other for own, other in route.lanes)
    for register in range(exchange.target.registers):
        if (value := values.get(exchange.target.coordinates(0, register))) is not None:
            value = helpers.FROM_LANE.value(value.dtype, value, mask) if route.lanes else value
            yield ir.store(target, [register], value)


def _in_rounds(
    exchange: Exchange, route: Rounds, source: tirx.Buffer, target: tirx.Buffer, rank: Index
) -> Iterator[Work]:
    if isinstance(exchange, Passage):
        named, rank = unshared(rank, exchange.source.threads)
        yield from map(Work, named)
    window = Window(exchange.scratch, (0, 0), route.layout.offset)
    out, back = (
        Transfer(Boxed(d, route.box), window, rank) for d in (exchange.source, exchange.target)
    )
    writes = _by_round(exchange.source, out, route, rank)
    reads = _by_round(exchange.target, back, route, rank)
    original = exchange.source.is_original(rank)
    yield Work(
        ir.sequence(
            [out.declare(), back.declare(), out.compute_addresses(), back.compute_addresses()]
        )
    )
    for number in sorted(writes.keys() & reads.keys()):
        stores = (ir.when(guards, out.write(move, source)) for move, guards in writes[number])
        loads = (ir.when(guards, back.read(move, target)) for move, guards in reads[number])
        yield Work(ir.when(original, ir.sequence(stores)), [Access.to(window.buffer, False, True)])
        yield Work(ir.sequence(loads), [Access.to(window.buffer, True, False)])


def _by_round(
    held: Distribution, transfer: Transfer, route: Rounds, rank: Index
) -> dict[int, list[tuple[Move, list[tirx.PrimExpr]]]]:
    """Lists each round's moves, with a condition where only some threads make them then."""

    def round_of(thread: Index, move: Move) -> Index:
        at = held.coordinates(thread, move.register)
        boxes = [index // n for index, n in zip(at, route.box, strict=True)]
        return ir.ravel(boxes, [1 << 10] * len(boxes))

    found = defaultdict(list)
    for move in transfer.moves:
        numbers = np.unique(round_of(np.arange(held.threads), move)).tolist()
        for number in numbers:
            found[number].append((move, [round_of(rank, move) == number] * (len(numbers) > 1)))
    return found
