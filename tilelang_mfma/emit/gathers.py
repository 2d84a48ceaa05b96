"""The loads of a tile whose rows lie anywhere in a tensor.

A thread works out one address for each of its rows, and its columns are constant offsets from that.
A row that the tensor lacks, or that is masked, gets the address of a row of zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.emit.vectors import vector_loop
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.moves import WIDEST, Move, Pattern, find_moves
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.facts import within

_REACH = 1 << 12
"""Bytes that an instruction's 12-bit offset reaches. `zero_row` in helpers.h has a vector more."""

Retime = Callable[[tirx.Stmt], tirx.Stmt]
"""Turns a statement about the loop's current iteration into one about another."""


class RowLoads:
    """The loads of one of a copy's `rows`, by threads arranged in `pattern`."""

    def __init__(
        self,
        storage: Storage,
        copy: Copy,
        load: tirx.BufferLoad,
        pattern: Pattern,
        thread: Index,
        looked_up: Callable[[tirx.PrimExpr, Index, Index], tirx.PrimExpr],
    ) -> None:
        """`looked_up` puts in the table entries for a register, given its vector's first."""
        self._storage, self._copy, self._load = storage, copy, load
        self._pattern, self._thread, self._looked_up = pattern, thread, looked_up
        self._size, found = ir.element_size(load.buffer), pattern.distribution
        rows, columns = pattern.table()
        self._width = found.counts[-1]
        if ir.mentions(load, copy.variables[1:]):
            pitch = (copy.extents[1] // WIDEST + 2) * WIDEST
            self.moves = find_moves(found, (rows * pitch + columns)[None], self._size)
        else:
            self.moves = tuple(Move(r, 1, 1) for r in range(0, found.registers, self._width))
            columns = columns * 0

        leaders: dict[tuple[bytes, bytes, int], Move] = {}
        self._places: dict[Move, tuple[int, int]] = {}
        """The number of each move's address, and the bytes from there."""
        for move in sorted(self.moves, key=lambda move: columns[0, move.register]):
            row, at = rows[:, move.register], columns[:, move.register] * self._size
            key = row.tobytes(), (at - at[0]).tobytes(), int(at[0]) // _REACH
            first = columns[0, leaders.setdefault(key, move).register] * self._size
            self._places[move] = [*leaders].index(key), int(at[0] - first)
        self._leaders = list(leaders.values())
        self._addresses = ir.array(f"{load.buffer.name}_rows", len(leaders), "int64")

    def declarations(self) -> list[tirx.Stmt]:
        return [tirx.AllocBuffer(self._addresses)]

    def compute_addresses(self, retime: Retime, active: Sequence[tirx.PrimExpr]) -> tirx.Stmt:
        """Finds an iteration's rows. Unless `active` holds, they are all zero."""
        live = tirx.Var("live", "bool")
        code = ir.sequence(self._address(number, live) for number in range(len(self._leaders)))
        return ir.substitute(retime(code), {live: tirx.all(tirx.const(True), *active)})

    def _address(self, number: int, live: tirx.Var) -> tirx.Stmt:
        register, tensor = self._leaders[number].register, self._load.buffer
        place = self._pattern.element(self._thread, register)
        element = dict(zip(self._copy.variables, place, strict=True))

        def own(value: tirx.PrimExpr) -> tirx.PrimExpr:
            first = register - register % self._width
            return ir.substitute(self._looked_up(value, register, first), element)

        at = list(map(own, self._load.indices))
        checked = at[:-1] if ir.mentions(self._load, self._copy.variables[1:]) else at
        inside = [live, *within(checked, tensor.shape), *map(own, self._copy.conditions)]
        offset = sum(
            index.astype("int64") * as_expr(stride).astype("int64")
            for index, stride in zip(at, ir.strides_of(tensor), strict=True)
        )
        address = helpers.ROW_ADDRESS[self._size].value("int64", tensor, offset, *inside)
        return vector_loop(self._storage, 1, lambda _: ir.store(self._addresses, [number], address))

    def load(self, move: Move, registers: tirx.Buffer, retime: Retime) -> tirx.Stmt:
        number, distance = self._places[move]
        helper = helpers.ROW_LOAD[helpers.register_slice(self._size, move.count, move.stride)]
        return helper(registers, move.register, self._addresses[number], distance)
