"""The ways to tile one GEMM, and what each would cost.

Costs are rough cycles for one execution of the GEMM. They only rank choices.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache, partial
from itertools import product
from math import prod

from tilelang_mfma.arch import MAX_VGPRS, SIMDS_PER_CU, WAVE, Arch
from tilelang_mfma.device.formats import F32, SCALE_BLOCK, XF32
from tilelang_mfma.intrinsics.catalogue import INSTRUCTIONS, Instruction
from tilelang_mfma.intrinsics.tiling import (
    Problem,
    Segment,
    Tiling,
    deal_k,
    keeps_hardware_order,
)
from tilelang_mfma.layout.distribution import (
    Axis,
    Digit,
    Distribution,
    ceil_div,
    registers,
    threads,
)
from tilelang_mfma.layout.moves import WIDEST, Pattern
from tilelang_mfma.layout.tiles import TileUse
from tilelang_mfma.program.call import GemmCall

_LDS_READ = 2.0
"""The part of a read's time in the shared LDS pipe that MFMAs are not expected to hide. Unproven:
`gfx950/gemm-mxfp4-nt-128-4096` is the same with half, and `gfx950/mla-decode` with double."""
_REGISTER_OPERAND = 4.0
"""Elementwise work spent on each element that arrives in registers. At 0, `gfx942/mla-decode` is
estimated 7% slower."""
_WIDE, _WIDE_IN_STEP = 3 / 8, 1 / 8
"""On top of a 32×32 MFMA's cycles, for the power that it draws. The second is for waves that share
a SIMD with their own workgroup's, and need its long shadow for vector work. With the first at 1/8,
`gfx950/attention-128` is estimated 5% slower, and at 1/2 so is `gfx950/attention-64`. With the
second at 1/32, `gfx950/gemm-mxfp4-nt-256-4096` loses 9%, and at 1/4
`gfx942/attention-8-waves-usual` 2%."""
_SPILL = 64.0
"""For each register. Unproven: `gfx942/gemm-bf16-nt-256-4-waves` is the same at 0."""
_EXCHANGE = 32.0
"""One step of a reduction across lanes, with its share of the work on each result.
`gfx950/attention-64` is the same at 64, and is estimated 5% slower at 0."""
_SUM, _PARTIAL = 450.0, 12.0
"""A sum across waves along K: its pass through LDS, and each register read back. The first doubled,
`gfx942/mla-decode` is estimated 7% slower; the second at 0, `gfx950/mla-decode` 1%."""
SMALLEST_MFMA = min(i.m for i in INSTRUCTIONS if i.blocks == 1)


class Policy(IntEnum):
    """TileLang's `GemmWarpPolicy`."""

    SQUARE = 0
    FULL_ROW = 1
    FULL_COL = 2


@dataclass(frozen=True)
class Request:
    problem: Problem
    waves: int
    in_registers: tuple[bool, ...]
    """For each operand."""
    policy: Policy = Policy.SQUARE
    instruction: str | None = None
    k_pack: int = 1
    result_size: int = 4
    """Bytes in the narrowest element that C is converted to."""
    k_major: tuple[bool, bool] = (True, True)
    """For each side, whether its neighbours along K will be neighbours in LDS."""
    unpacked: int = 1
    """Numbers along K that 128 bits of packed words turn into, for an operand in registers."""
    reductions: tuple[int, int] = (0, 0)
    """How many run along each axis of C, for each execution of the GEMM."""
    runs_per_sum: int = 0
    """Executions of the GEMM for each sum across waves along K, or 0 if it may have none."""
    vgprs: int = MAX_VGPRS
    """That a lane may use. More are priced as spills."""


def request_for(call: GemmCall, arch: Arch, waves: int) -> Request:
    problem = _asking_for_xf32(call.problem(arch), call.instruction)
    in_registers = tuple(region.in_registers for region in call.operands)
    options = Policy(call.policy), call.instruction, call.k_pack
    vgprs = min(arch.registers_per_lane(waves * WAVE), MAX_VGPRS)
    return Request(problem, waves, in_registers, *options, k_major=problem.k_last, vgprs=vgprs)


@lru_cache(maxsize=256)
def candidates(request: Request) -> tuple[tuple[float, Tiling], ...]:
    """Lists every tiling worth a look with its cost, the cheapest first."""
    found = {tiling: cost(request, tiling) for tiling in _tilings(request)}
    return tuple(sorted(((price, tiling) for tiling, price in found.items()), key=lambda c: c[0]))


def with_result(request: Request, c: Distribution) -> Iterator[Tiling]:
    """Yields the tilings, if any, that leave C in this distribution."""
    if c.threads == request.waves * WAVE:
        for swapped, family in _families(request):
            for interleave, waves in product(
                _interleaves(request, int(swapped)), _along_k(request, c)
            ):
                segments = _segments(request, family, swapped, waves)
                tiling = Tiling(request.problem, family, swapped, c, segments, interleave)
                if tiling.outer_axes:
                    yield tiling


def with_operands(tiling: Tiling, given: Sequence[Distribution | None]) -> Tiling:
    """Deals K out as an operand already has it, if the instruction can take it that way."""
    problem = tiling.problem
    a, b = problem.formats
    if problem.scaled or a.bits != b.bits or a.bits < 8:
        return tiling
    for side, held in enumerate(given[:2]):
        if held is not None and held.axes[1 - problem.k_dim(side)] == tiling.outer_axis(side):
            axis = held.axes[problem.k_dim(side)]
            if _sharers(axis) == _sharers(tiling.segments[0].axes[side]):
                if axis == tiling.segments[0].axes[side]:
                    return tiling
                return replace(tiling, segments=(Segment(0, problem.k, (axis, axis)),))
    return tiling


def following(
    request: Request, tiling: Tiling, c: Distribution, operands: Sequence[Distribution | None]
) -> Tiling:
    """Changes a tiling to take its fragments in these layouts, as far as any instruction can."""
    if c != tiling.c:
        tiling = min(with_result(request, c), key=partial(cost, request), default=tiling)
    return with_operands(tiling, operands)


def _sharers(axis: Axis) -> Axis:
    return Axis.of(*sorted(axis.thread_digits, key=lambda digit: digit.stride))


def operand_uses(tiling: Tiling, operand: int, origin: tuple[int, int]) -> Iterator[TileUse]:
    problem = tiling.problem
    for index, segment in enumerate(tiling.segments):
        start = problem.stored(operand, segment.start)
        row, column = (0, start) if problem.k_dim(operand) else (start, 0)
        yield TileUse(
            Pattern(tiling.operand(operand, index)), (origin[0] + row, origin[1] + column)
        )


def cost(request: Request, tiling: Tiling) -> float:
    problem, first = request.problem, tiling.instructions[0]
    sharing = ceil_div(request.waves, SIMDS_PER_CU)
    matrix = tiling.cycles * sharing
    held = tiling.c.registers * first.accumulator.size // 4
    operands = 0.0
    for side, blocks in enumerate(tiling.blocks):
        elements = blocks * problem.stored(side, tiling.depth)
        if request.in_registers[side]:
            operands += _REGISTER_OPERAND * elements * sharing
            held += elements * problem.size(side) // 4
        else:
            operands += _LDS_READ * request.waves * elements / _read_width(request, tiling, side)
    for operand, side in enumerate(problem.scaled, 2):
        if not request.in_registers[operand]:
            run = tiling.segments[0].axes[operand].run(WIDEST)
            reads = tiling.blocks[side] * len(tiling.k_steps) / run
            operands += _LDS_READ * request.waves * reads
    if request.policy is not Policy.SQUARE:
        against = tiling.waves[int(request.policy is Policy.FULL_ROW)]
        operands = operands / 16 + matrix / 8 * (1 - 1 / against)
    spills = _SPILL * max(0, held - request.vgprs)

    # 16×16 draws less power, and ties go to results that can be stored in wide rows. But only 32×32
    # is sure to add in place where accumulators fill all AGPRs, and the copies cost shallow MFMAs
    # too much: with 16×16, `gfx942/gemm-bf16-nt-256-4-waves` keeps the matrix cores 65% busy.
    copies_hide = first.depth * problem.size(0) >= WIDEST and not problem.scaled
    favourite = 32 if tiling.fills_agprs and not copies_hide else 16
    run = tiling.c.axes[1].run(problem.n) * request.result_size
    wide = (_WIDE_IN_STEP if sharing > 1 else _WIDE) * tiling.cycles
    ties = (first.m != favourite) * (wide + 1) + 1 - min(run, WIDEST) / WIDEST
    if request.unpacked > 1:  # Unpacking fills the vector unit, and each MFMA holds that up.
        matrix += problem.arch.pace.mfma_hold * len(tiling.k_steps) * prod(tiling.blocks) * sharing
    exchanges = _exchanges(request, tiling.c) * sharing
    if tiling.waves_along_k > 1:
        partials = tiling.waves_along_k * tiling.c.registers * first.accumulator.size / 4
        exchanges += (_SUM + _PARTIAL * partials * sharing) / request.runs_per_sum
    return matrix + operands + spills + exchanges + ties + tiling.c.registers / 64


def _exchanges(request: Request, c: Distribution) -> float:
    """Prices reducing C: each row that a lane has a part of is combined with the others'."""
    steps = 0
    for dim, count in enumerate(request.reductions):
        sharers = prod(digit.size for digit in c.axes[dim].thread_digits)
        steps += count * c.counts[1 - dim] * (sharers - 1).bit_length()
    return _EXCHANGE * steps


def _read_width(request: Request, tiling: Tiling, side: int) -> float:
    """Counts the elements in one LDS read of this side."""
    problem, outer = request.problem, tiling.outer_axis(side)
    widest = WIDEST // problem.size(side)
    if request.k_major[side]:
        return min(tiling.segments[0].axes[side].run(widest), widest)
    if problem.arch.transposed_reads and problem.size(side) <= 2:
        # Lanes whose rows are not all neighbours use only part of each 16-byte chunk.
        return widest / (2 if outer.digits[0].size >= tiling.instructions[0].m else 4)
    return min(outer.run(1), widest)


def _tilings(request: Request) -> Iterator[Tiling]:
    problem, waves = request.problem, request.waves
    divisors = [n for n in range(1, waves + 1) if waves % n == 0]
    grids = [(m, n) for m, n in product(divisors[::-1], divisors) if waves % (m * n) == 0]
    for swapped, family in _families(request):
        first, x = family[0], int(swapped)
        runs = {first.result_run, max(first.result_run, WIDEST // request.result_size)}
        for grid, run, x_turns, y_turns in product(
            grids, sorted(runs), _interleaves(request, x), _interleaves(request, 1 - x)
        ):
            # A side with waves to spare would only multiply padding; replicas do the same job.
            spans = (first.columns, first.m) if swapped else (first.m, first.columns)
            if any(grid[s] >= 2 * ceil_div(problem.outer(s), spans[s]) for s in (0, 1)):
                continue
            # Either axis may have the low digit of the wave number, to agree with a neighbour.
            for strides in dict.fromkeys(
                [(1, grid[0]), (waves // grid[0], 1), (1, waves // grid[1])]
            ):
                wave = [threads(n, WAVE * stride) for n, stride in zip(grid, strides, strict=True)]
                x_axis = Axis.of(
                    registers(run * x_turns),
                    threads(first.groups, first.columns),
                    registers(ceil_div(first.results, run)),
                    wave[x],
                )
                y_axis = Axis.of(registers(y_turns), threads(first.columns, 1), wave[1 - x])
                axes = (y_axis, x_axis) if swapped else (x_axis, y_axis)
                c = Distribution((problem.m, problem.n), axes, waves * WAVE)
                for along_k in _along_k(request, c):
                    segments = _segments(request, family, swapped, along_k)
                    yield Tiling(problem, family, swapped, c, segments, x_turns)


def _along_k(request: Request, c: Distribution) -> Iterator[tuple[Digit, ...]]:
    """Yields K's wave digits: none, or C's replicas if the tile has fewer blocks than waves."""
    yield ()
    blocks = prod(ceil_div(extent, SMALLEST_MFMA) for extent in c.shape)
    if request.runs_per_sum and blocks < request.waves and c.replicas > 1:
        yield c.replica_digits


def _interleaves(request: Request, side: int) -> tuple[int, ...]:
    """Lists how many blocks may interleave, so that an M- or N-major tile is read by rows."""
    problem = request.problem
    by_hardware = problem.arch.transposed_reads and problem.size(side) <= 2
    if request.in_registers[side] or request.k_major[side] or by_hardware:
        return (1,)
    return tuple(n for n in (1, 2, 4, 8) if n * problem.size(side) <= WIDEST)


def _families(request: Request) -> Iterator[tuple[bool, tuple[Instruction, ...]]]:
    """Yields, for each way round, the instructions of each M×N shape."""
    problem, name = request.problem, request.instruction
    found = False
    for swapped in (True, False):
        usable = problem.instructions(swapped)
        if name is not None:
            usable = tuple(i for i in usable if name in (i.shape, i.name))[:1]
        for rows in sorted({i.m for i in usable}):
            found = True
            yield swapped, tuple(i for i in usable if i.m == rows)
    if not found:
        raise ValueError(_why_none(request))


def _why_none(request: Request) -> str:
    problem = request.problem
    types = " × ".join(f.name for f in problem.formats)
    shapes = ", ".join(dict.fromkeys(i.shape for i in problem.instructions(False)))
    return (
        f"instruction={request.instruction!r} does not multiply {types} on "
        f"{problem.arch.name}: use one of {shapes}, or leave the choice to the planner"
    )


def _asking_for_xf32(problem: Problem, instruction: str | None) -> Problem:
    """Takes f32 operands as xf32, if an xf32 instruction is named."""
    reduced = replace(problem, formats=(XF32, XF32))
    if problem.formats == (F32, F32) and any(
        instruction in (i.shape, i.name) and i.kinds[0] == XF32.kind
        for i in reduced.instructions(False)
    ):
        return reduced
    return problem


@lru_cache(maxsize=1024)
def _segments(
    request: Request, family: tuple[Instruction, ...], swapped: bool, waves: tuple[Digit, ...]
) -> tuple[Segment, ...]:
    """Deals K out in runs of 128 bits where it can. Operands in LDS may differ in K's tail."""
    problem, first = request.problem, family[0]
    narrowest = min(f.bits for f in problem.formats)
    shortest = SCALE_BLOCK if narrowest < 8 or problem.scaled else family[-1].depth
    longest = max(shortest, 8 * WIDEST // narrowest if narrowest >= 8 else 0)
    if narrowest >= 8 and first.depth <= longest:
        longest = max(longest, request.k_pack * first.depth)
    if narrowest >= 8:
        longest = max(longest, request.unpacked)
    if first.scaled and not keeps_hardware_order(problem, first):
        longest *= 4
    runs = [run for run in (1 << i for i in range(8, -1, -1)) if shortest <= run <= longest]
    lanes = Distribution((first.m, first.columns), first.result().axes, WAVE).transposed(swapped)

    def best(start: int, extent: int) -> Segment:
        options = (Segment(start, extent, deal_k(problem, first, run, waves)) for run in runs)
        return min(options, key=lambda s: _waste(Tiling(problem, family, swapped, lanes, (s,))))

    period = runs[0] * first.groups * prod(digit.size for digit in waves)
    main = problem.k // period * period
    if any(request.in_registers) or problem.scaled or main in (0, problem.k):
        return (best(0, problem.k),)
    return best(0, main), best(main, problem.k - main)


def _waste(tiling: Tiling) -> tuple[int, int]:
    return tiling.cycles, tiling.depth


def reasons(request: Request, tiling: Tiling) -> tuple[str, ...]:
    """Tells the user why a GEMM has this tiling."""
    options = [option for _, option in candidates(request)]
    alone, first = options[0], tiling.instructions[0]
    most_along_k = max(option.waves_along_k for option in options)
    found = [f"instruction={request.instruction!r} was asked for"] if request.instruction else []
    if (_grid(alone), alone.instructions) != (_grid(tiling), tiling.instructions):
        found.append(
            "it shares layouts with the fragments around it; alone it would use "
            f"{alone.k_steps[0].instruction.shape} on {_grid(alone)}"
        )
    else:
        alike = [
            option
            for option in options
            if option.instructions == tiling.instructions
            and option.waves_along_k <= tiling.waves_along_k
        ]
        found.append(_why_grid(request, tiling, min(option.cycles for option in alike)))
        if not request.instruction and first.m != 16:
            found.append(f"{first.shape} costs less than 16×16 on this tile")
        elif not request.instruction:
            found.append("16×16 draws the least power, and no other shape gains enough here")
    if tiling.waves_along_k > 1:
        found.append("the tile has fewer 16×16 blocks than waves, so waves share K")
    elif tiling.c.replicas > 1 and alone.waves_along_k == 1 < most_along_k:
        found.append("waves along K would save less than adding up their sums costs")
    if len({step.instruction for step in tiling.k_steps}) > 1:
        found.append(f"the tail of K uses the shorter {tiling.k_steps[-1].instruction.shape}")
    return tuple(found)


def _grid(tiling: Tiling) -> str:
    (m, n), k = tiling.waves, tiling.waves_along_k
    return f"{m}×{n} waves" if k == 1 else f"{m}×{n}×{k} waves along M×N×K"


def _why_grid(request: Request, tiling: Tiling, fewest: int) -> str:
    policy, merit = request.policy, "fetches its operands most cheaply"
    if policy is not Policy.SQUARE:
        if tiling.waves[int(policy is Policy.FULL_ROW)] > 1:
            return "following the policy would cost more than this wave grid does"
        merit = "follows the policy"
    if tiling.cycles == fewest:
        return f"of the wave grids with the fewest matrix-core cycles, this one {merit}"
    return f"another wave grid takes only {fewest} cycles, but this one {merit}"
