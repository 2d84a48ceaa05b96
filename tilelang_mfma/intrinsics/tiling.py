"""Cuts one GEMM into MFMAs: an immutable plan from which every layout and call follows.

Operands are numbered A = 0 and B = 1, which are the two sides, and then their MX scales. Each has K
and an outer axis, which is C's axis of its side's number. So nothing is written twice for B.

The plan fixes C's distribution. One side enters the instruction as Y, whose rows are on the lanes
just as D's columns are, so that side's outer axis is C's. The other enters as X; its outer axis is
C's too, after the digits that D keeps in registers have moved onto the lanes. K may be spread in
any order that both sides share, which lets an accumulator feed the next GEMM in place.

K may have wave digits too. They are those that number C's replicas, which then hold partial sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from math import prod

from tilelang_mfma.arch import BANK_BYTES, MAX_VGPRS, WAVE, Arch
from tilelang_mfma.device.formats import BF16, F16, F32, F64, I8, I32, SCALE_BLOCK, XF32, Format
from tilelang_mfma.intrinsics.catalogue import INSTRUCTIONS, MIXED, Instruction
from tilelang_mfma.layout.distribution import (
    Axis,
    Digit,
    Distribution,
    ceil_div,
    registers,
    threads,
)
from tilelang_mfma.layout.moves import WIDEST

_MOST_UNROLLED = 1024
"""MFMAs in a wave, beyond which K becomes a loop. It guards compile time, and is not tuned."""


def roles(scaled: Sequence[int]) -> tuple[str, ...]:
    """Names the operands, given the sides that have scales."""
    return "A", "B", *(f"scale_{'ab'[side]}" for side in scaled)


@dataclass(frozen=True)
class Problem:
    """Describes C += A·B for one tile. `k` counts numbers, however they are packed."""

    arch: Arch
    m: int
    n: int
    k: int
    formats: tuple[Format, Format]
    k_last: tuple[bool, bool]
    """For each side, whether K is the buffer's last axis."""
    scaled: tuple[int, ...] = ()
    """The sides that have MX scales."""

    def side(self, operand: int) -> int:
        return (0, 1, *self.scaled)[operand]

    @property
    def roles(self) -> tuple[str, ...]:
        return roles(self.scaled)

    def outer(self, operand: int) -> int:
        return (self.m, self.n)[self.side(operand)]

    def stored(self, operand: int, count: int) -> int:
        """Counts the elements of the operand's buffer that go with `count` numbers along K."""
        return self.formats[operand].stored(count) if operand < 2 else ceil_div(count, SCALE_BLOCK)

    def size(self, operand: int) -> int:
        return self.formats[operand].size if operand < 2 else 1

    def k_dim(self, operand: int) -> int:
        return int(operand >= 2 or self.k_last[operand])

    @property
    def operands(self) -> range:
        return range(2 + len(self.scaled))

    @cached_property
    def multiplied_as(self) -> tuple[Format, Format]:
        """Gives the formats that the MFMA takes. f16 and bf16 hold every minifloat exactly."""
        a, b = self.formats
        if any(i.takes(a, b, self.arch) for i in INSTRUCTIONS):
            return a, b
        if {a, b} <= {F32, XF32}:
            return F32, F32
        for wide in (BF16, F16):
            if all(f.minifloat or f is wide for f in self.formats):
                return wide, wide
        raise ValueError(
            f"A is {a.name} and B is {b.name}, but matrix cores multiply two operands of one type "
            "(or an 8-, 6- or 4-bit float by a float of up to 16 bits): cast one operand to the "
            "other's type"
        )

    @property
    def has_scaled_instruction(self) -> bool:
        return any(i.scaled and i.takes(*self.formats, self.arch) for i in INSTRUCTIONS)

    @property
    def scales_while_widening(self) -> bool:
        """Tells whether just one side has scales, and is widened to bf16, with float32's range."""
        is_small = [bool(self.formats[side].minifloat) for side in self.scaled]
        return is_small == [True] and self.multiplied_as[0] is BF16

    @property
    def accumulator(self) -> Format:
        return {F64: F64, I8: I32}.get(self.multiplied_as[0], F32)

    def instructions(self, swapped: bool) -> tuple[Instruction, ...]:
        """Lists the MFMAs that can multiply these operands, the longest K first."""
        x, y = self.multiplied_as[::-1] if swapped else self.multiplied_as
        found = (
            i
            for i in INSTRUCTIONS
            if i.scaled == (bool(self.scaled) and not self.scales_while_widening)
            and i.takes(x, y, self.arch)
            and all(i.depth * f.bits % 8 == 0 for f in self.formats)
        )
        return tuple(sorted(found, key=lambda i: -i.depth))


@dataclass(frozen=True)
class Segment:
    """Covers a stretch of K, in numbers. `axes` distributes each operand's elements along it."""

    start: int
    extent: int
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class KStep:
    """Covers one MFMA's worth of K: each lane's numbers from `position` on, within a segment."""

    instruction: Instruction
    segment: int
    position: int


@dataclass(frozen=True)
class Mfma:
    """Multiplies block `blocks[0]` of A by block `blocks[1]` of B, for one step along K."""

    step: KStep
    blocks: tuple[int, int]


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    instructions: tuple[Instruction, ...]
    """MFMAs of one M×N shape, the longest K first. The others serve tails of K."""
    swapped: bool
    """Whether B is X and A is Y, so that a lane's results are neighbours along N."""
    c: Distribution
    segments: tuple[Segment, ...]
    interleave: int = 1
    """Blocks of X that are interleaved element by element, so that a lane's rows are neighbours."""

    @property
    def x_side(self) -> int:
        return int(self.swapped)

    @cached_property
    def outer_axes(self) -> tuple[Axis, Axis] | None:
        """Derives A's M axis and B's N axis, or None if the instruction cannot produce `c`."""
        instruction = self.instructions[0]
        x = _x_axis(self.c.axes[self.x_side], instruction, self.interleave)
        y = self.c.axes[1 - self.x_side]
        lanes = sorted((d for d in y.split(WAVE) if 0 < d.stride < WAVE), key=lambda d: d.stride)
        if x is None or Axis.of(*lanes) != instruction.result().axes[1]:
            return None
        return (y, x) if self.swapped else (x, y)

    def outer_axis(self, operand: int) -> Axis:
        assert self.outer_axes is not None
        return self.outer_axes[self.problem.side(operand)]

    def operand(self, operand: int, segment: int = 0) -> Distribution:
        """Gives the distribution of a segment of the operand, with axes in the buffer's order."""
        part, problem = self.segments[segment], self.problem
        shape = (problem.outer(operand), problem.stored(operand, part.extent))
        found = Distribution(shape, (self.outer_axis(operand), part.axes[operand]), self.c.threads)
        return found.transposed(problem.k_dim(operand) == 0)

    @cached_property
    def blocks(self) -> tuple[int, int]:
        """Counts the blocks of A and of B that one wave multiplies."""
        problem = self.problem
        return self.outer_axis(0).used(problem.m), self.outer_axis(1).used(problem.n)

    @property
    def waves(self) -> tuple[int, int]:
        m, n = (prod(d.size for d in axis.split(WAVE) if d.stride >= WAVE) for axis in self.c.axes)
        return m, n

    @property
    def waves_along_k(self) -> int:
        return self.segments[0].axes[0].width // self.instructions[0].groups

    @cached_property
    def k_steps(self) -> tuple[KStep, ...]:
        """Lists the steps along K. A lone accumulator keeps to one opcode, if that is as fast.

        Its tail is then zero-extended, since an MFMA must wait for an accumulator that another
        opcode wrote. Among several accumulators, the others' MFMAs fill that wait, and the zeros'
        registers and moves would cost more.
        """
        first, *rest = self._shallowest_k_steps
        if not rest or self.problem.arch.forwards_across_opcodes or self.blocks != (1, 1):
            return self._shallowest_k_steps
        deep = first.instruction
        return first, *(
            replace(step, instruction=deep)
            if self._cycles(step.instruction) == self._cycles(deep)
            and step.instruction.depth < deep.depth
            else step
            for step in rest
        )

    @cached_property
    def _shallowest_k_steps(self) -> tuple[KStep, ...]:
        return tuple(
            step for index in range(len(self.segments)) for step in self._steps_of_segment(index)
        )

    @property
    def depth(self) -> int:
        """Counts the numbers along K that a lane fetches of each block."""
        return sum(step.instruction.depth for step in self._shallowest_k_steps)

    def _steps_of_segment(self, index: int) -> Iterator[KStep]:
        segment, formats = self.segments[index], self.problem.formats
        left = max(
            f.numbers(axis.used(f.stored(segment.extent)))
            for f, axis in zip(formats, segment.axes, strict=False)
        )
        position = 0
        while left > 0:
            instruction = self.instructions[0]
            if left < instruction.depth:
                instruction = min(self.instructions, key=lambda i: self._tail_cost(i, left))
            yield KStep(instruction, index, position)
            position, left = position + instruction.depth, left - instruction.depth

    def _tail_cost(self, instruction: Instruction, left: int) -> tuple[int, int, int]:
        count = ceil_div(left, instruction.depth)
        return count * self._cycles(instruction), count, instruction.depth

    def _cycles(self, instruction: Instruction) -> int:
        return instruction.cycles_on(self.problem.arch, *self.problem.multiplied_as)

    @property
    def cycles(self) -> int:
        """Counts the matrix-core cycles in each wave."""
        per_block = sum(self._cycles(step.instruction) for step in self._shallowest_k_steps)
        return per_block * self.blocks[0] * self.blocks[1]

    @property
    def fills_agprs(self) -> bool:
        """Tells whether the accumulators alone would take every VGPR."""
        return bool(self.c.registers * self.problem.accumulator.size >= BANK_BYTES * MAX_VGPRS)

    @property
    def is_long(self) -> bool:
        """Tells whether a wave has so many MFMAs that K must become a loop."""
        return len(self.k_steps) * self.blocks[0] * self.blocks[1] > _MOST_UNROLLED

    @property
    def multiply_adds(self) -> int:
        """Counts what all the waves compute, padding and replicas included."""
        first = self.instructions[0]
        depth = sum(step.instruction.k for step in self.k_steps)
        blocks = self.blocks[0] * self.blocks[1] * (self.c.threads // WAVE)
        return blocks * first.m * first.columns * depth

    def mfmas(self) -> list[Mfma]:
        """Orders the MFMAs to free each loaded vector soon: the side with more blocks is outer."""
        streamed = int(self.blocks[1] > self.blocks[0])
        outer, inner = range(self.blocks[streamed]), range(self.blocks[1 - streamed])
        return [
            Mfma(step, (j, i) if streamed else (i, j))
            for _, steps in groupby(self.k_steps, key=self._vector)
            for i, step, j in product(outer, steps, inner)
        ]

    def _vector(self, step: KStep) -> tuple[int, int]:
        """Gives one key to the steps that share a 128-bit read."""
        return step.segment, step.position * self.problem.formats[0].bits // (8 * WIDEST)

    def result_position(self, block: int) -> int:
        """Finds a lane's first register along C's axis for this block of X."""
        group, turn = divmod(block, self.interleave)
        return group * self.interleave * self.instructions[0].results + turn

    def with_k(self, extent: int) -> Tiling:
        """Gives the same tiling for a shorter K."""
        segment = replace(self.segments[0], extent=extent)
        return replace(self, problem=replace(self.problem, k=extent), segments=(segment,))


def keeps_hardware_order(problem: Problem, instruction: Instruction) -> bool:
    """Tells whether scales or unequal widths tie the order of K to the hardware's own."""
    a, b = problem.formats
    return instruction.kinds[0] == MIXED and (
        a.bits != b.bits or (instruction.scaled and a.bits == 8)
    )


def deal_k(
    problem: Problem, instruction: Instruction, run: int, waves: Sequence[Digit] = ()
) -> tuple[Axis, ...]:
    """Distributes each operand's K: `run` numbers to a lane at a time, and then over `waves`."""
    fixed = keeps_hardware_order(problem, instruction)
    runs = [f.stored(instruction.native_run(f.bits) if fixed else run) for f in problem.formats]
    runs += [1 if fixed else run // SCALE_BLOCK] * len(problem.scaled)
    axes = (instruction.k_axis(stored) for stored in runs)
    turn = instruction.k if fixed else run * instruction.groups
    return tuple(
        Axis.of(*axis.digits, registers(problem.stored(i, turn) // axis.period), *waves)
        if waves
        else axis
        for i, axis in enumerate(axes)
    )


def _x_axis(c_axis: Axis, instruction: Instruction, interleave: int) -> Axis | None:
    """Moves onto X's lanes the digits of C's axis that number the rows of one instruction."""
    run, groups = instruction.result_run, instruction.groups
    if instruction.result().axes[0].run(instruction.m) == 1:  # Groups first, then registers.
        group_stride, results = 1, [threads(instruction.results, groups)]
    else:
        group_stride = run
        results = [threads(run, 1), threads(instruction.results // run, run * groups)]
    wanted = [digit for digit in (Digit(interleave), *results) if digit.size > 1]
    digits, lanes = [], []
    for digit in c_axis.split(WAVE):
        if 0 < digit.stride < WAVE:
            lanes.append(digit)
            digits.append(threads(digit.size, digit.stride // instruction.columns * group_stride))
            continue
        size = digit.size
        while not digit.stride and wanted and size > 1:
            taken = min(size, wanted[0].size)
            if size % taken or wanted[0].size % taken:
                return None
            digits.append(Digit(taken, wanted[0].stride))
            rest = Digit(wanted[0].size // taken, wanted[0].stride * taken)
            wanted[:1] = [rest] * (rest.size > 1)
            size //= taken
        digits.append(Digit(size, digit.stride))
    if Axis.of(*sorted(lanes, key=lambda d: d.stride)) != instruction.k_axis(1):
        return None
    return Axis.of(*digits, *wanted)
