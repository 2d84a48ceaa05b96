"""The one loop nest of all four dataflows: an operand is in registers, or is read into them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from math import lcm

import numpy as np
from tvm import tirx

from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.catalogue import MIXED
from tilelang_mfma.intrinsics.formats import Format
from tilelang_mfma.intrinsics.tiling import Product, Step, Tiling
from tilelang_mfma.intrinsics.transfer import Transfer, Window
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.moves import Move, Pattern

MOST_UNROLLED = 1024
"""Instructions in a wave beyond which K becomes a loop."""

LDS_LATENCY = 128
"""Cycles from issuing a read to using it, with the queue busy."""
_LOOKAHEAD = 8
"""Instructions by which a read goes ahead of its first use."""


@dataclass(frozen=True, eq=False)
class Held:
    """An operand in registers. Its part of K starts `start` registers along that axis."""

    buffer: tirx.Buffer
    distribution: Distribution
    start: Index = 0


Source = Held | Window


@dataclass(frozen=True, eq=False)
class Read:
    """One LDS instruction, and the numbers of the first and the last product that need it."""

    operand: int
    transfer: Transfer
    move: Move
    registers: tirx.Buffer
    due: int
    last: int

    def issue(self, registers: tirx.Buffer | None = None) -> tirx.Stmt:
        return self.transfer.read(self.move, self.registers if registers is None else registers)


class Nest:
    """A GEMM as loose statements, for the caller to put in order: `reads` and `products`."""

    def __init__(
        self, tiling: Tiling, sources: Sequence[Source], c: tirx.Buffer, thread: Index
    ) -> None:
        self._tiling, self._c, self._thread = tiling, c, thread
        self._used = cache(self._count_used)
        self._held: dict[tuple[int, int], Held] = {}
        self.transfers: dict[tuple[int, int], Transfer] = {}
        """By operand and segment of K."""
        for operand, source in enumerate(sources):
            for segment in range(len(tiling.segments)):
                self._held[operand, segment] = (
                    source if isinstance(source, Held) else self._stage(operand, segment, source)
                )
        self.order = tiling.products()
        self.products: list[tirx.Stmt] = []
        users: dict[tuple[int, Step, int], list[int]] = {}
        for number, product in enumerate(self.order):
            masks: list[tirx.Stmt] = []
            for operand in tiling.problem.operands:
                part = (operand, product.step, product.blocks[operand % 2])
                if part not in users:
                    masks += self._masks(*part)
                users.setdefault(part, []).append(number)
            self.products.append(device.sequence([*masks, self._multiply(product)]))
        self.reads = sorted(self._reads(users), key=lambda read: read.due)

    def _reads(self, users: dict[tuple[int, Step, int], list[int]]) -> Iterator[Read]:
        by_register = {
            (operand, step.segment, register): numbers
            for (operand, step, block), numbers in users.items()
            if (operand, step.segment) in self.transfers
            for register in self._registers(operand, step, block)
        }
        for key, transfer in self.transfers.items():
            for move in transfer.moves:
                numbers = [n for r in move.registers for n in by_register.get((*key, r), ())]
                if numbers:
                    registers = self._held[key].buffer
                    yield Read(key[0], transfer, move, registers, min(numbers), max(numbers))

    def declarations(self) -> list[tirx.Stmt]:
        arrays = [tirx.AllocBuffer(self._held[key].buffer) for key in self.transfers]
        return arrays + [transfer.declare() for transfer in self.transfers.values()]

    def in_order(self) -> tirx.Stmt:
        """The whole GEMM, each read a little ahead of its use."""
        body = self.declarations() + [transfer.aim() for transfer in self.transfers.values()]
        reads = self.reads[::-1]
        for number, product in enumerate(self.products):
            while reads and reads[-1].due <= number + _LOOKAHEAD:
                body.append(reads.pop().issue())
            if number == 0 and self._tiling.cycles <= LDS_LATENCY and self.reads:
                body.append(device.keep_order())  # The compiler would wait for each in turn.
            body.append(product)
        return device.sequence(body)

    def _stage(self, operand: int, segment: int, window: Window) -> Held:
        problem, distribution = self._tiling.problem, self._tiling.operand(operand, segment)
        start = problem.stored(operand, self._tiling.segments[segment].start)
        self.transfers[operand, segment] = Transfer(
            Pattern(distribution),
            window.moved(problem.k_dim(operand), start),
            self._thread,
            transposed_reads=problem.arch.transposed_reads,
        )
        name, dtype = f"{window.buffer.name}_regs", window.buffer.dtype
        return Held(device.array(name, distribution.registers, dtype), distribution)

    def _count_used(self, operand: int, segment: int) -> int:
        part = self._tiling.segments[segment]
        return part.axes[operand].used(self._tiling.problem.stored(operand, part.extent))

    def _positions(self, operand: int, step: Step) -> range:
        """The step's registers along K, less those that are padding in every lane."""
        stored = self._tiling.problem.stored
        end = stored(operand, step.position + step.instruction.depth)
        return range(stored(operand, step.position), min(end, self._used(operand, step.segment)))

    def _place(self, operand: int, step: Step, block: int, position: int) -> tuple[Index, int]:
        """The register at this position along K, and the stride to the next one."""
        held, k_dim = self._held[operand, step.segment], self._tiling.problem.k_dim(operand)
        outer, k = held.distribution.strides[1 - k_dim], held.distribution.strides[k_dim]
        return block * outer + (held.start + position) * k, k

    def _registers(self, operand: int, step: Step, block: int) -> list[int]:
        return [self._place(operand, step, block, p)[0] for p in self._positions(operand, step)]

    def _masks(self, operand: int, step: Step, block: int) -> Iterator[tirx.Stmt]:
        """Zero what lies beyond K. Both sides need it, as zero times NaN is NaN."""
        problem, segment = self._tiling.problem, self._tiling.segments[step.segment]
        axis, extent = segment.axes[operand], problem.stored(operand, segment.extent)
        if extent % axis.period == 0:
            return
        everyone = np.arange(self._tiling.c.threads)

        def inside(position: int) -> bytes:
            return np.asarray(axis.coordinate(everyone, position) < extent).tobytes()

        for lanes, group in groupby(self._positions(operand, step), key=inside):
            if not all(lanes):
                first, *rest = group
                register, stride = self._place(operand, step, block, first)
                part = device.register_slice(problem.size(operand), 1 + len(rest), stride)
                keep = axis.coordinate(self._thread, first) < extent
                buffer = self._held[operand, step.segment].buffer
                yield device.run(device.template("zero_unless", part), buffer, register, keep)

    def _multiply(self, product: Product) -> tirx.Stmt:
        tiling, step = self._tiling, product.step
        problem, instruction = tiling.problem, step.instruction
        sides = (tiling.x_side, 1 - tiling.x_side)
        types: list[object] = []
        arguments: list[object] = []
        for side in sides:
            positions = self._positions(side, step)
            register, stride = self._place(side, step, product.blocks[side], positions.start)
            part = device.register_slice(problem.size(side), len(positions), stride)
            types.append(_widened(part, problem.formats[side], problem.multiplied_as[side]))
            arguments += [self._held[side, step.segment].buffer, register]

        x, y = sides
        first = tiling.result_position(product.blocks[x])
        count = min(instruction.results, len(range(first, tiling.c.counts[x], tiling.interleave)))
        stride = tiling.c.strides[x] * tiling.interleave
        types.append(device.register_slice(instruction.accumulator.size, count, stride))
        arguments += [
            self._c,
            first * tiling.c.strides[x] + product.blocks[y] * tiling.c.strides[y],
        ]

        if MIXED in instruction.kinds:
            types += [problem.formats[side].selector for side in sides]
        for operand in (side + 2 for side in sides if problem.scaled):
            # Up to four neighbouring scales share a register, and the instruction picks the byte.
            run = min(tiling.segments[0].axes[operand].run(1), 4)
            word, byte = divmod(problem.stored(operand, step.position), run)
            register, stride = self._place(operand, step, product.blocks[operand - 2], word * run)
            count = min(run, self._used(operand, 0) - word * run)
            types += [device.register_slice(1, count, stride), byte]
            arguments += [self._held[operand, 0].buffer, register]
        return device.run(device.template(instruction.name, *types), *arguments)


def _widened(part: str, stored: Format, multiplied: Format) -> str:
    small = stored.minifloat
    if small is None or stored is multiplied:
        return part
    specials = device.template(small.specials)
    return device.template("Widened", part, small.exponent, small.mantissa, small.bias, specials)


def multiply(tiling: Tiling, sources: Sequence[Source], c: tirx.Buffer, thread: Index) -> tirx.Stmt:
    """The whole GEMM: unrolled, or as a loop along K where that would be too long to compile."""
    problem, first = tiling.problem, tiling.segments[0]
    periods = (f.numbers(a.period) for f, a in zip(problem.formats, first.axes, strict=False))
    stride = lcm(tiling.instructions[0].k, *periods)
    trips = first.extent // stride
    long = len(tiling.steps) * tiling.blocks[0] * tiling.blocks[1] > MOST_UNROLLED
    if trips < 2 or not long:
        return Nest(tiling, sources, c, thread).in_order()

    def stretch(trip: Index, extent: int) -> tirx.Stmt:
        moved: list[Source] = []
        for operand, source in enumerate(sources):
            distance = problem.stored(operand, stride)
            if isinstance(source, Held):
                moved.append(replace(source, start=trip * (distance // first.axes[operand].width)))
            else:
                moved.append(source.moved(problem.k_dim(operand), trip * distance))
        return Nest(tiling.with_k(extent), moved, c, thread).in_order()

    body = [device.loop(trips, lambda trip: stretch(trip, stride), tirx.ForKind.SERIAL)]
    if rest := problem.k - trips * stride:
        body.append(stretch(trips, rest))
    return device.sequence(body)
