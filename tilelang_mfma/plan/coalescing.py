"""Coalesces the prologue's loads and the epilogue's stores of a fragment, through LDS.

In an MFMA layout, neighbouring lanes hold different rows, so one access touches up to 32 lines and
uses a part of each. Where that costs more than a pass through LDS, the tensor meets a copy of the
fragment in which neighbouring lanes hold neighbouring vectors:

    if i < n: Out[i, j] = out[i, j] * 2    ->    if i < n: values[i, j] = out[i, j] * 2
                                                 lines = values
                                                 if i < n: Out[i, j] = lines[i, j]
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import gcd, prod
from typing import Any

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import CACHE_LINE_BYTES, LDS_LATENCY, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Axis, Distribution, ceil_div, registers, threads
from tilelang_mfma.layout.exchange import Rounds, rounds
from tilelang_mfma.layout.moves import WIDEST, Pattern
from tilelang_mfma.plan import budget, lds
from tilelang_mfma.plan.budget import Budget, held_by
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Convert, Exchange, Loop, Map, Node, expand, walk

_LINE_CYCLES = 2
_BYTES_A_CYCLE = 36
"""L1's time for a line, and the most that global memory moves for a compute unit, as in the cycle
model. Unproven: `gfx950/gemm-mxfp4-nt-128-4096` is the same with either halved."""
_ROUND_CYCLES = LDS_LATENCY
"""For two barriers, and the wait between them."""
_SPARE_REGISTERS = 32
"""What a kernel may hold and lose no wave. Unproven: `gfx942/kkt` is the same at 0 and 64."""


@dataclass(frozen=True, eq=False)
class Passage(Exchange):
    """The way to the layout that meets the tensor, or from it."""


@dataclass(frozen=True)
class _Rows:
    """An access to a tensor, whose rows run along the loop's axis `dim`."""

    dim: int
    size: int
    pitch: int
    """Elements from one row to the next."""

    def cycles(self, loop: Distribution) -> float:
        """Estimates the cycles that a workgroup's accesses take."""
        width = gcd(loop.axes[self.dim].run(loop.shape[self.dim]), WIDEST // self.size)
        width = width if loop.order[-1] == self.dim else 1
        at = [index[:WAVE, 0].astype(np.int64) for index in Pattern(loop).table()]
        offsets = (at[1 - self.dim] * self.pitch + at[self.dim]) * self.size
        lines = np.unique(offsets // CACHE_LINE_BYTES)
        each = max(_LINE_CYCLES * len(lines), WAVE * width * self.size / _BYTES_A_CYCLE, 4)
        return each * loop.registers / width * loop.threads / WAVE

    def in_lines(self, loop: Distribution) -> Distribution | None:
        run, length = WIDEST // self.size, loop.shape[self.dim]
        lanes = gcd(length // run, WAVE)
        if length % run or loop.threads % WAVE or loop.shape[1 - self.dim] * lanes % loop.threads:
            return None
        down, along = threads(loop.threads // lanes, lanes), (registers(run), threads(lanes, 1))
        axes = Axis.of(down), Axis.of(*along)
        return Distribution(loop.shape, axes if self.dim else axes[::-1], loop.threads)


def _once(program: Program, nodes: Sequence[Node]) -> Iterator[Map]:
    """Yields the loops over a matrix that all threads come to, once or around a pipeline."""
    for node in nodes:
        if isinstance(node, Block):
            is_outer = any(isinstance(n, Pipeline) for n in walk(chain(*node.bodies)))
            if not (
                (isinstance(node, Loop) and (node.stages or not is_outer))
                or program.uniformity.diverges(node)
            ):
                yield from (found for body in node.bodies for found in _once(program, body))
        elif (
            type(node) is Map
            and len(node.variables) == 2
            and node.place.group.everyone
            and all(map(ir.is_movable, node.effects.buffers))
        ):
            yield node


def _lives(nodes: Sequence[Node]) -> dict[tirx.Buffer, range]:
    """Finds fragments' live ranges, in positions of `walk`. One in a loop lasts throughout it."""
    lives: dict[tirx.Buffer, range] = {}
    for at, node in enumerate(walk(nodes)):
        within = [*walk([node])] if isinstance(node, Loop) else [node]
        for buffer in (b for inner in within for b in inner.effects.fragments):
            life = lives.get(buffer, range(at, at))
            lives[buffer] = range(life.start, max(life.stop, at + len(within)))
    return lives


class Coalescer:
    """Splits each load or store where that pays, and adds the copies to `fragments`."""

    def __init__(
        self,
        program: Program,
        limits: Budget,
        nodes: Sequence[Node],
        fragments: MutableMapping[tirx.Buffer, Distribution],
        spaces: Mapping[tirx.Var, lds.Space],
    ) -> None:
        self._program, self._kernel, self._limits = program, program.kernel, limits
        self._fragments, self._spaces, self._lives = fragments, spaces, _lives(nodes)
        needs = (held_by(node.effects.fragments, fragments) for node in walk(nodes))
        self._most = max([_SPARE_REGISTERS, *needs])
        """Registers that the kernel takes in any case."""

    def block(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        once = {*_once(self._program, nodes)}
        parts = {n: self._split(n, at) for at, n in enumerate(walk(nodes)) if n in once}
        return expand(nodes, lambda node: parts.get(node) or [node])

    def _split(self, node: Map, at: int) -> list[Node] | None:
        loop, conditions, store = node.layout, [], node.body
        while isinstance(store, tirx.IfThenElse) and store.else_case is None:
            conditions.append(store.condition)
            store = store.then_case
        static = all(isinstance(extent, int) for extent in node.extents)
        if not static or loop is None or loop.shape != node.extents or loop.replicas > 1:
            return None
        if not isinstance(store, tirx.BufferStore) or node.effects.calls or self._kernel.rows:
            return None
        if ir.is_fragment(store.buffer):
            return None if conditions else self._load(node, loop, at)
        return self._store(node, loop, at, conditions, store)

    def _load(self, node: Map, loop: Distribution, at: int) -> list[Node] | None:
        target, value = node.body.buffer, node.body.value
        whole = node.overwrites(target) and all(map(ir.same, node.body.indices, node.variables))
        if not whole or self._fragments[target] != loop or not self._is_anyones(node, value):
            return None
        found = [rows for x in ir.nodes(value, tirx.BufferLoad) if (rows := self._rows(node, x))]
        if not found or (lines := found[0].in_lines(loop)) is None:
            return None
        saving = sum(rows.cycles(loop) - rows.cycles(lines) for rows in found)
        if (route := self._route(lines, loop, ir.element_size(target), at, saving)) is None:
            return None
        copy = self._like(target, lines)
        return [
            replace(node, body=ir.store(copy, node.variables, value), layout=lines),
            Convert(node.place, copy, target, Passage(lines, loop, str(target.dtype), route)),
        ]

    def _store(
        self,
        node: Map,
        loop: Distribution,
        at: int,
        conditions: list[tirx.PrimExpr],
        store: tirx.BufferStore,
    ) -> list[Node] | None:
        rows = self._rows(node, store)
        if rows is None or not self._is_anyones(node, *conditions, *store.indices):
            return None
        if (lines := rows.in_lines(loop)) is None:
            return None
        tensor, saving = store.buffer, rows.cycles(loop) - rows.cycles(lines)
        if (route := self._route(loop, lines, rows.size, at, saving)) is None:
            return None
        values, copy = self._like(tensor, loop), self._like(tensor, lines)
        own, cleared = (ir.store(values, node.variables, v) for v in (store.value, 0))
        stored = ir.store(tensor, store.indices, ir.load(copy, node.variables))
        for condition in reversed(conditions):
            own, stored = (ir.when([condition], body) for body in (own, stored))
        return [
            *[replace(node, body=cleared)] * bool(conditions),
            replace(node, body=own),
            Convert(node.place, values, copy, Passage(loop, lines, str(tensor.dtype), route)),
            replace(node, body=stored, layout=lines),
        ]

    def _rows(self, node: Map, access: Any) -> _Rows | None:
        tensor = access.buffer
        if not self._kernel.is_plain_tensor(tensor) or access.indices[-1].dtype.lanes > 1:
            return None
        strides = ir.strides_of(tensor)

        def step(variable: tirx.Var) -> Any:
            moved = ((ir.substitute(i, {variable: variable + 1}) - i) for i in access.indices)
            return ir.plain(sum(ir.plain(m) * s for m, s in zip(moved, strides, strict=True)))

        for dim, variable in enumerate(node.variables):
            in_one_row = not any(ir.mentions(i, [variable]) for i in list(access.indices)[:-1])
            if in_one_row and ir.same(strides[-1], 1) and ir.same(step(variable), 1):
                pitch = step(node.variables[1 - dim])
                pitch = pitch if isinstance(pitch, int) else CACHE_LINE_BYTES * WAVE
                return _Rows(dim, ir.element_size(tensor), pitch)
        return None

    def _is_anyones(self, node: Map, *values: tirx.PrimExpr) -> bool:
        """Whether any thread can work them out for an iteration, before the loop or after it."""
        effects = Effects.of(*values)
        return (
            not any(access.in_fragment or access.in_lds for access in effects.accesses)
            and not effects.reads & self._kernel.changed_by(node.effects)
            and not self._program.uniformity.varies(effects)
        )

    def _route(
        self, source: Distribution, target: Distribution, size: int, at: int, saving: float
    ) -> Rounds | None:
        """Finds a route that costs fewer cycles than are saved, and no registers or occupancy."""
        whole = prod(source.shape) * size
        room = lds.spare(self._kernel, self._limits, self._spaces, range(at, at + 1), self._most)
        if room * 4 < whole or saving <= _ROUND_CYCLES:
            return None
        route = rounds(source, target, size, room, self._kernel.arch)
        turns = prod(map(ceil_div, source.shape, route.box))
        live = (buffer for buffer, life in self._lives.items() if life[0] < at < life[-1])
        held = held_by(live, self._fragments)
        held += budget.registers([source.registers], size) * min(turns, 2)
        pays = route.cycles + turns * _ROUND_CYCLES < saving
        return route if pays and held <= self._most else None

    def _like(self, buffer: tirx.Buffer, layout: Distribution) -> tirx.Buffer:
        name = f"{buffer.name}_lines"
        copy = tirx.decl_buffer(layout.shape, buffer.dtype, name, scope="local.fragment")
        self._fragments[copy] = layout
        return copy
