"""`T.cumsum` and `T.cummax` in registers, in whatever layout the elements have.

It goes up the digits of the scanned axis. At each, neighbouring groups of elements join into one,
and every element takes in the totals of the groups before its own. The groups are in one thread's
registers, or in other lanes, or at last in other waves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.exchanges import emit_exchange
from tilelang_mfma.emit.items import Work
from tilelang_mfma.emit.maps import sweep
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Digit, Distribution, Index, registers
from tilelang_mfma.program.nodes import Exchange, Map, Scan
from tilelang_mfma.program.operators import combiner, identity

_DPP_LANES = 16
"""Lanes that are nearer than this swap values within one instruction."""


def emit_scan(storage: Storage, node: Scan) -> list[Work]:
    return list(_Scanner(storage, node).works())


class _Scanner:
    def __init__(self, storage: Storage, node: Scan) -> None:
        assert node.layout is not None
        self._storage, self._node, self._loop = storage, node, node.layout
        self._lines, self._count = node.layout.without([node.dim]), node.layout.counts[node.dim]
        self._rank = node.place.group.rank(storage.kernel.thread)
        self._combine, self._neutral = combiner(node.kind), identity(node.kind, node.dtype)
        self._values, self._totals = (
            ir.array(n, node.layout.registers, node.dtype) for n in ("scan", "totals")
        )
        """A group's total is in the place of its first element."""
        self._before, self._other = (ir.array(name, 1, node.dtype) for name in ("before", "other"))
        self._span = 1
        """A thread's elements in each group."""

    def works(self) -> Iterator[Work]:
        node, loop, register = self._node, self._loop, tirx.Var("register", "int32")
        body, values = node.body, self._values
        over = node.place, node.variables, node.extents
        read = Map(*over, ir.store(values, [register], body.value), layout=loop)
        code = [
            *map(tirx.AllocBuffer, (values, self._totals, self._before, self._other)),
            ir.loop(loop.registers, lambda r: ir.store(values, [r], self._neutral)),
            sweep(self._storage, read, register),
            ir.loop(loop.registers, lambda r: ir.store(self._totals, [r], values[r])),
        ]
        for digit in node.digits_in_a_wave:
            code.append(self._across_lanes(digit) if digit.stride else self._within_thread(digit))
        if node.exchange is None:
            code.append(self._within_thread(registers(self._count // self._span)))
        yield Work(ir.sequence(code), read.effects.accesses)
        if node.exchange is not None:
            yield from self._across_waves(node.exchange)
        write = Map(*over, ir.store(body.buffer, body.indices, values[register]), layout=loop)
        yield Work(sweep(self._storage, write, register), write.effects.accesses)

    def _at(self, held: Distribution, line: Index, position: Index) -> Index:
        """Finds the register of a line's element, in a layout that differs only along the line."""
        lines = self._lines
        place = [line // step % n for step, n in zip(lines.strides, lines.counts, strict=True)]
        place[self._node.dim] = position
        return held.register(place)

    def _each(self, span: int, body: Callable[[Index, Index], Sequence[tirx.Stmt]]) -> tirx.Stmt:
        """Runs `body(line, first)` for each group of `span` elements."""

        def along(line: Index) -> tirx.Stmt:
            return ir.loop(self._count // span, lambda g: ir.sequence(body(line, g * span)))

        return ir.loop(self._lines.registers, along)

    def _taking_in(self, line: Index, first: Index, before: tirx.PrimExpr) -> tirx.Stmt:
        def element(offset: Index) -> tirx.Stmt:
            at = [self._at(self._loop, line, first + offset)]
            return ir.store(self._values, at, self._combine(before, ir.load(self._values, at)))

        return ir.loop(self._span, element)

    def _in_order(self, count: int, number: Index) -> Index:
        return count - 1 - number if self._node.reverse else number

    def _within_thread(self, digit: Digit) -> tirx.Stmt:
        before = self._before

        def joined(line: Index, first: Index) -> list[tirx.Stmt]:
            def group(number: Index) -> tirx.Stmt:
                start = first + self._in_order(digit.size, number) * self._span
                total = ir.load(self._totals, [self._at(self._loop, line, start)])
                later = ir.store(before, [0], self._combine(before[0], total))
                return ir.sequence([self._taking_in(line, start, before[0]), later])

            whole = ir.store(self._totals, [self._at(self._loop, line, first)], before[0])
            return [ir.store(before, [0], self._neutral), ir.loop(digit.size, group), whole]

        code = self._each(self._span * digit.size, joined)
        self._span *= digit.size
        return code

    def _across_lanes(self, digit: Digit) -> tirx.Stmt:
        before, other, combine = self._before, self._other, self._combine

        def joined(line: Index, first: Index) -> list[tirx.Stmt]:
            at = [self._at(self._loop, line, first)]
            total, code = ir.load(self._totals, at), [ir.store(before, [0], self._neutral)]
            for mask in (digit.stride << bit for bit in range(digit.size.bit_length() - 1)):
                theirs = helpers.FROM_LANE.value(total.dtype, total, mask)
                if mask < _DPP_LANES:
                    theirs = helpers.OF_PAIR[mask, 1].value(total.dtype, total)
                is_later = self._rank // mask % 2 == self._in_order(2, 1)
                code += [
                    ir.store(other, [0], theirs),
                    ir.store(
                        before, [0], tirx.Select(is_later, combine(other[0], before[0]), before[0])
                    ),
                    ir.store(self._totals, at, combine(total, other[0])),
                ]
            return [*code, self._taking_in(line, first, before[0])]

        return self._each(self._span, joined)

    def _across_waves(self, exchange: Exchange) -> Iterator[Work]:
        """Gives each thread every group's total, from which it finds what precedes its own."""
        source, target, before = exchange.source, exchange.target, self._before
        axis, count = source.axes[self._node.dim], target.shape[self._node.dim]
        own, board = (ir.array("board", d.registers, exchange.dtype) for d in (source, target))

        def posted(line: Index, first: Index) -> list[tirx.Stmt]:
            total = ir.load(self._totals, [self._at(self._loop, line, first)])
            return [ir.store(own, [self._at(source, line, first // self._span)], total)]

        def scanned(line: Index) -> tirx.Stmt:
            code = [ir.store(before, [0], self._neutral)]
            for at in ([self._at(target, line, self._in_order(count, n))] for n in range(count)):
                code += [
                    ir.store(self._other, [0], ir.load(board, at)),
                    ir.store(board, at, before[0]),
                    ir.store(before, [0], self._combine(before[0], self._other[0])),
                ]
            for group in range(self._count // self._span):
                place, picked = axis.coordinate(self._rank, group), self._neutral
                for number in np.unique(axis.coordinate(np.arange(source.threads), group)).tolist():
                    picked = tirx.Select(
                        place == number, board[self._at(target, line, number)], picked
                    )
                code += [
                    ir.store(before, [0], picked),
                    self._taking_in(line, group * self._span, before[0]),
                ]
            return ir.sequence(code)

        yield Work(
            ir.sequence([*map(tirx.AllocBuffer, (own, board)), self._each(self._span, posted)])
        )
        yield from emit_exchange(exchange, own, board, self._rank)
        yield Work(ir.loop(self._lines.registers, scanned))
