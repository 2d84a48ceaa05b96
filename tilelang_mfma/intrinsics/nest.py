"""Emits a GEMM's LDS reads and MFMAs. One loop nest serves operands in LDS and in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby, product
from math import lcm

import numpy as np
from tvm import tirx

from tilelang_mfma.arch import LDS_LATENCY
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.formats import F16, SCALE_BLOCK
from tilelang_mfma.intrinsics.catalogue import BY_NAME, INSTRUCTIONS, MIXED, Instruction
from tilelang_mfma.intrinsics.tiling import KStep, Mfma, Problem, Tiling
from tilelang_mfma.intrinsics.transfer import Transfer, Window
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.layout.moves import Move, Pattern

_LOOKAHEAD = LDS_LATENCY // BY_NAME["f32_16x16x16_f16"].cycles["gfx942"]
"""MFMAs by which a read goes ahead of its first use: so many typical ones cover its latency."""


def _wrapper(instruction: Instruction) -> helpers.Helper:
    macro = "TL_MFMA_MIXED_INSTRUCTION" if MIXED in instruction.kinds else "TL_MFMA_INSTRUCTION"
    types = ", ".join(f"{element}, {count}" for element, count in instruction.c_types)
    definition = f"{macro}({instruction.name}, {instruction.builtin}, {types})"
    return helpers.define(
        instruction.name, "instructions", reads=(0, 2, 4, 6, 8), writes=(4,), definition=definition
    )


_WRAPPERS = {instruction: _wrapper(instruction) for instruction in INSTRUCTIONS}


@dataclass(frozen=True, eq=False)
class InRegisters:
    """Locates an operand in registers. Its part of K starts `start` registers along that axis."""

    buffer: tirx.Buffer
    distribution: Distribution
    start: Index = 0


Source = InRegisters | Window
OperandSlice = tuple[int, KStep, int]
"""What one instruction takes of an operand: the operand's number, the step along K, and a block."""


@dataclass(frozen=True, eq=False)
class Read:
    """Describes one LDS read. `users` numbers the MFMAs that need it."""

    operand: int
    transfer: Transfer
    move: Move
    registers: tirx.Buffer
    users: frozenset[int]

    def issue(self, shift: Index = 0) -> tirx.Stmt:
        return self.transfer.read(self.move, self.registers, shift)


@dataclass(frozen=True, eq=False)
class Packing:
    """Packs narrow elements from separate reads into the words that the MFMAs `users` take."""

    operand: int
    words: tirx.Buffer
    code: tirx.Stmt
    users: Sequence[int]


@dataclass(frozen=True, eq=False)
class MfmaCode:
    """Holds one MFMA's statement, and the registers that it touches."""

    code: tirx.Stmt
    operands: Sequence[tuple[tirx.Buffer, Sequence[int]]]
    """The registers that it multiplies, but for those that reads fill."""
    result: tuple[tirx.Buffer, range]
    masks: bool
    """Whether it first zeroes a part of its operands, for itself and for later MFMAs."""


class Nest:
    """Offers a GEMM as separate statements, `reads` and `mfmas`, for the caller to schedule."""

    def __init__(
        self, tiling: Tiling, sources: Sequence[Source], c: tirx.Buffer, thread: Index
    ) -> None:
        self.tiling, self._c, self._thread = tiling, c, thread
        self._used = cache(self._count_used)
        self._operands: dict[tuple[int, int], InRegisters] = {}
        self._transfers: dict[tuple[int, int], Transfer] = {}
        """Both are keyed by operand and segment of K."""
        for (operand, source), segment in product(enumerate(sources), range(len(tiling.segments))):
            found = self._stage(operand, segment, source) if isinstance(source, Window) else source
            self._operands[operand, segment] = found
        self._packed: dict[OperandSlice, tirx.Buffer] = {}
        self._users: dict[OperandSlice, list[int]] = {}
        for number, mfma in enumerate(tiling.mfmas()):
            for part in self._parts(mfma):
                self._users.setdefault(part, []).append(number)

    @property
    def staged(self) -> dict[Transfer, tirx.Buffer]:
        """Maps each transfer to the registers that it fills."""
        return {transfer: self._operands[key].buffer for key, transfer in self._transfers.items()}

    def share(self, staged: Mapping[Transfer, tirx.Buffer]) -> None:
        """Reuses these transfers in place of equal ones of its own. Call it before all else."""
        for (key, own), (other, registers) in product(self._transfers.items(), staged.items()):
            if own.is_like(other):
                self._transfers[key] = other
                self._operands[key] = replace(self._operands[key], buffer=registers)

    def pack_apart(self) -> Iterator[Packing]:
        """Moves operand packing out of the MFMAs, to be scheduled apart. Call it before `mfmas`."""
        for part in filter(self._is_packable, self._users):
            operand, step, _ = part
            array, count = self._operands[operand, step.segment].buffer, step.instruction.depth
            register, stride = self._place(*part, step.position)
            moves = self._transfers[operand, step.segment].moves
            if any(move.count > 1 and move.stride != stride for move in moves):
                words = self._packed[part] = ir.array(f"{array.name}_packed", count, array.dtype)
                pack = helpers.PACK[helpers.register_slice(ir.element_size(array), count, stride)]
                yield Packing(operand, words, pack(words, array, register), self._users[part])

    def _is_packable(self, part: OperandSlice) -> bool:
        """Tells whether it is read from LDS, has 8 or 16 bits, and is multiplied unchanged."""
        (operand, step, _), problem = part, self.tiling.problem
        return (
            operand < 2
            and (operand, step.segment) in self._transfers
            and problem.formats[operand] is problem.multiplied_as[operand]
            and problem.formats[operand].bits in (8, 16)
            and len(self._positions(operand, step)) == step.instruction.depth
            and not [*self._masks(*part)]
        )

    @cached_property
    def mfmas(self) -> list[MfmaCode]:
        found = []
        for number, mfma in enumerate(self.tiling.mfmas()):
            parts = self._parts(mfma)
            masks = [m for p in parts if self._users[p][0] == number for m in self._masks(*p)]
            operands = [
                (self._operands[key].buffer, self._registers(*part))
                for part in parts
                if (key := (part[0], part[1].segment)) not in self._transfers
            ]
            depth = [*range(mfma.step.instruction.depth)]
            operands += [(self._packed[part], depth) for part in parts if part in self._packed]
            result = self._c, self._results(mfma).registers
            code = ir.sequence([*masks, self._multiply(mfma)])
            found.append(MfmaCode(code, operands, result, bool(masks)))
        return found

    @cached_property
    def reads(self) -> list[Read]:
        return sorted(self._reads(), key=lambda read: min(read.users))

    def _parts(self, mfma: Mfma) -> list[OperandSlice]:
        problem = self.tiling.problem
        return [(i, mfma.step, mfma.blocks[problem.side(i)]) for i in problem.operands]

    def _results(self, mfma: Mfma) -> Move:
        tiling, x = self.tiling, self.tiling.x_side
        first, strides = tiling.result_position(mfma.blocks[x]), tiling.c.strides
        left = len(range(first, tiling.c.counts[x], tiling.interleave))
        return Move(
            first * strides[x] + mfma.blocks[1 - x] * strides[1 - x],
            strides[x] * tiling.interleave,
            min(mfma.step.instruction.results, left),
        )

    def _reads(self) -> Iterator[Read]:
        by_register = defaultdict[tuple[int, ...], list[int]](list)
        for (operand, step, block), numbers in self._users.items():
            if (operand, step.segment) in self._transfers:
                for register in self._registers(operand, step, block):
                    by_register[operand, step.segment, register] += numbers
        for key, transfer in self._transfers.items():
            for move in transfer.moves:
                numbers = [n for r in move.registers for n in by_register.get((*key, r), ())]
                if numbers:
                    registers = self._operands[key].buffer
                    yield Read(key[0], transfer, move, registers, frozenset(numbers))

    def in_order(self) -> tirx.Stmt:
        """Emits the whole GEMM, with each read a little ahead of its first use."""
        body = [tirx.AllocBuffer(registers) for registers in self.staged.values()]
        for transfer in self.staged:
            body += [transfer.declare(), transfer.compute_addresses()]
        reads = self.reads[::-1]
        for number, mfma in enumerate(self.mfmas):
            while reads and min(reads[-1].users) <= number + _LOOKAHEAD:
                body.append(reads.pop().issue())
            if number == 0 and self.tiling.cycles <= LDS_LATENCY and self.reads:
                body.append(helpers.SCHED_BARRIER())  # The compiler would wait for each in turn.
            body.append(mfma.code)
        return ir.sequence(body)

    def _stage(self, operand: int, segment: int, window: Window) -> InRegisters:
        problem, distribution = self.tiling.problem, self.tiling.operand(operand, segment)
        start = problem.stored(operand, self.tiling.segments[segment].start)
        self._transfers[operand, segment] = Transfer(
            Pattern(distribution),
            window.moved(problem.k_dim(operand), start),
            self._thread,
            transposed_reads=problem.arch.transposed_reads,
        )
        name, dtype = f"{window.buffer.name}_regs", window.buffer.dtype
        return InRegisters(ir.array(name, distribution.registers, dtype), distribution)

    def _count_used(self, operand: int, segment: int) -> int:
        part = self.tiling.segments[segment]
        return part.axes[operand].used(self.tiling.problem.stored(operand, part.extent))

    def _positions(self, operand: int, step: KStep) -> range:
        """Lists the step's registers along K, less those that are padding in every lane."""
        stored = self.tiling.problem.stored
        end = stored(operand, step.position + step.instruction.depth)
        start = step.position // SCALE_BLOCK if operand >= 2 else stored(operand, step.position)
        return range(start, min(end, self._used(operand, step.segment)))

    def _place(self, operand: int, step: KStep, block: int, position: int) -> tuple[Index, int]:
        """Gives the register at this position along K, and the stride to the next one."""
        source, k_dim = self._operands[operand, step.segment], self.tiling.problem.k_dim(operand)
        outer, k = source.distribution.strides[1 - k_dim], source.distribution.strides[k_dim]
        return block * outer + (source.start + position) * k, k

    def _registers(self, operand: int, step: KStep, block: int) -> list[int]:
        return [self._place(operand, step, block, p)[0] for p in self._positions(operand, step)]

    def _masks(self, operand: int, step: KStep, block: int) -> Iterator[tirx.Stmt]:
        """Zeroes what lies beyond K. Both sides need it, as zero times NaN is NaN."""
        problem, segment = self.tiling.problem, self.tiling.segments[step.segment]
        axis, extent = segment.axes[operand], problem.stored(operand, segment.extent)
        if extent % axis.period == 0:
            return
        everyone = np.arange(self.tiling.c.threads)

        def inside(position: int) -> bytes:
            return np.asarray(axis.coordinate(everyone, position) < extent).tobytes()

        for lanes, group in groupby(self._positions(operand, step), key=inside):
            if not all(lanes):
                first, *rest = group
                register, stride = self._place(operand, step, block, first)
                part = helpers.register_slice(problem.size(operand), 1 + len(rest), stride)
                keep = axis.coordinate(self._thread, first) < extent
                buffer = self._operands[operand, step.segment].buffer
                yield helpers.ZERO_UNLESS[part](buffer, register, keep)

    def _multiply(self, mfma: Mfma) -> tirx.Stmt:
        tiling, step = self.tiling, mfma.step
        problem, instruction = tiling.problem, step.instruction
        sides = (tiling.x_side, 1 - tiling.x_side)
        types: list[object] = []
        arguments: list[object] = []
        for side in sides:
            positions = self._positions(side, step)
            register, stride = self._place(side, step, mfma.blocks[side], positions.start)
            array = self._operands[side, step.segment].buffer
            if (words := self._packed.get((side, step, mfma.blocks[side]))) is not None:
                array, register, stride = words, 0, 1
            part = helpers.register_slice(problem.size(side), len(positions), stride)
            types.append(_widened(part, problem, side))
            arguments += [array, register]

        d = self._results(mfma)
        types.append(helpers.register_slice(instruction.accumulator.size, d.count, d.stride))
        arguments += [self._c, d.register]

        if MIXED in instruction.kinds:
            types += [problem.formats[side].selector for side in sides]
        if problem.scales_while_widening:
            block, position = mfma.blocks[problem.side(2)], self._positions(2, step).start
            arguments += [self._operands[2, 0].buffer, self._place(2, step, block, position)[0]]
        for operand in (side + 2 for side in sides if instruction.scaled):
            # Up to four neighbouring scales share a register, and the instruction picks the byte.
            run = min(tiling.segments[0].axes[operand].run(1), 4)
            word, byte = divmod(problem.stored(operand, step.position), run)
            register, stride = self._place(operand, step, mfma.blocks[operand - 2], word * run)
            count = min(run, self._used(operand, 0) - word * run)
            types += [helpers.register_slice(1, count, stride), byte]
            arguments += [self._operands[operand, 0].buffer, register]
        types += [tiling.fills_agprs] * instruction.scaled
        return _WRAPPERS[instruction][tuple(types)](*arguments)


def _widened(part: helpers.Helper, problem: Problem, side: int) -> helpers.Helper:
    stored, multiplied = problem.formats[side], problem.multiplied_as[side]
    if (small := stored.minifloat) is None or stored is multiplied:
        return part
    fields = small.exponent, small.mantissa, small.bias, helpers.Helper(small.specials)
    ways = stored.native_on(problem.arch), multiplied is F16, side in problem.scaled
    return helpers.WIDENED[(part, *fields, *ways)]


Arrangement = Callable[[Nest], tirx.Stmt]


def multiply(
    tiling: Tiling, sources: Sequence[Source], c: tirx.Buffer, thread: Index, arrange: Arrangement
) -> tirx.Stmt:
    """Emits the whole GEMM: unrolled, or as a loop along K if that would compile too slowly."""
    problem, first = tiling.problem, tiling.segments[0]
    periods = (f.numbers(a.period) for f, a in zip(problem.formats, first.axes, strict=False))
    stride = lcm(tiling.instructions[0].k, *periods)
    iterations = first.extent // stride
    if iterations < 2 or not tiling.is_long:
        return arrange(Nest(tiling, sources, c, thread))

    def stretch(i: Index, extent: int) -> tirx.Stmt:
        moved: list[Source] = []
        for operand, source in enumerate(sources):
            distance = problem.stored(operand, stride)
            if isinstance(source, InRegisters):
                moved.append(replace(source, start=i * (distance // first.axes[operand].width)))
            else:
                moved.append(source.moved(problem.k_dim(operand), i * distance))
        return arrange(Nest(tiling.with_k(extent), moved, c, thread))

    body = [ir.loop(iterations, lambda i: stretch(i, stride), tirx.ForKind.SERIAL)]
    if rest := problem.k - iterations * stride:
        body.append(stretch(iterations, rest))
    return ir.sequence(body)
