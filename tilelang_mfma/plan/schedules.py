"""Chooses each pipelined loop's schedule: its order, prefetch distances, peeling and unrolling.

The choice is a value, `LoopSchedule`. It is made from the loop's steps, which `emit/bodies.py`
describes, and `emit/` then writes it out and decides nothing more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilelang_mfma.arch import MAX_VGPRS, REGISTERS_PER_LANE, WAVE
from tilelang_mfma.plan.budget import FOR_ADDRESSES, Budget, fits_vgprs
from tilelang_mfma.plan.pipelines import COMPILER, Pipeline, Verdict
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Gemm, Loop
from tilelang_mfma.schedule.expansion import Expansion, expanded
from tilelang_mfma.schedule.orders import ALTERNATING, KINDS, best_order
from tilelang_mfma.schedule.steps import (
    Do,
    Event,
    Simd,
    Step,
    Unit,
    cycles_in,
    has_vector_work,
    peak_registers,
)

_MOST_UNROLLED = 3
"""The most buffers to unroll a loop for. At 1, `gfx950/attention-128` is estimated 2% slower."""
_SHORT_LOOP = 1 << 15
"""Cycles of MFMA up to which the last iteration is peeled. At 0, `gfx950/mxfp4-128-rows` is
estimated 1% slower. Peeling `gfx950/gemm-f16-nt-256-4096` too would gain it nothing."""


@dataclass(frozen=True)
class Iteration:
    """A loop's body as steps, in the user's order."""

    steps: Sequence[Step]
    copies: Sequence[Sequence[int]]
    """The steps that issue the loads of each prefetched copy."""
    staging: int
    """The registers that those loads land in."""


Describe = Callable[[Pipeline], Iteration]
"""Finds a loop's steps."""


@dataclass(frozen=True)
class LoopSchedule:
    kind: str | None
    """One of `KINDS`; `COMPILER` for the order as written; or None if nothing is prefetched."""
    reason: str = field(compare=False)
    distances: tuple[int, ...] = ()
    """For each prefetched copy, the whole iterations by which its loads run ahead."""
    unroll: int | None = 1
    """Iterations between two branches. None if the loop is unrolled completely."""
    steps: Sequence[Step] = field(default=(), compare=False)
    order: Expansion | None = None
    """Of those steps: the prologue, the steady state and any peeled epilogue."""
    in_agprs: bool = False
    """The accumulators that only MFMAs touch stay in AGPRs."""


def schedule_loop(
    loop: Loop,
    kernel: Kernel,
    budget: Budget,
    lds_bytes: int,
    verdicts: Sequence[Verdict],
    describe: Describe,
) -> LoopSchedule:
    """Chooses the loop's schedule, and refuses if the user asked for one that cannot be had."""
    asked = None if loop.place.repeat else loop.asked
    if asked not in (None, *KINDS, COMPILER):
        raise ValueError(f"the schedule is {asked!r}: use {', '.join(KINDS)}, {COMPILER} or None")
    if not isinstance(loop, Pipeline):
        found = LoopSchedule(None, _why_no_prefetch(loop, verdicts))
    elif reason := _obstacle(loop):
        found = _as_written(loop, reason)
    else:
        found = _scheduled(loop, kernel, budget, lds_bytes, describe)
    if asked in KINDS and found.kind != asked:
        given = f" at an occupancy of {budget.occupancy}" * bool(budget.occupancy)
        raise ValueError(
            f"the loop over {loop.header.loop_var.name} cannot have the {asked} schedule{given}, "
            f"because {found.reason}: change that, ask for another schedule, or give None"
        )
    return found


def _why_no_prefetch(loop: Loop, verdicts: Sequence[Verdict]) -> str:
    if not loop.stages:
        return "it is not a T.Pipelined loop with num_stages of 1 or more"
    causes = "; ".join(f"{verdict.buffer}: {verdict.reason}" for verdict in verdicts)
    return f"nothing is prefetched ({causes or 'it loads no tile, or has just one iteration'})"


def _obstacle(loop: Pipeline) -> str | None:
    if loop.asked == COMPILER:
        return "it was asked for"
    if any(isinstance(n, Gemm) and n.tiling and n.tiling.is_long for n in loop.bodies[0]):
        return "a GEMM has too many MFMAs to be unrolled"
    return loop.obstacle or ("it is short, and is unrolled instead" if loop.is_short else None)


def _as_written(loop: Pipeline, reason: str) -> LoopSchedule:
    """Keeps the user's order. Tiles that queue in registers change places by unrolling."""
    distances = tuple(loop.buffers - 1 if copy.direct else copy.ahead for copy in loop.copies)
    queue = max((copy.ahead for copy in loop.copies), default=0)
    unroll = None if loop.is_short else queue + 1 if queue > 1 else 1
    return LoopSchedule(COMPILER, reason, distances, unroll)


def _scheduled(
    loop: Pipeline, kernel: Kernel, budget: Budget, lds_bytes: int, describe: Describe
) -> LoopSchedule:
    iteration = describe(loop)
    steps, staging = iteration.steps, iteration.staging
    computing = (Event(Do.STEP, number) for number, step in enumerate(steps) if step.computes)
    held = staging + int(peak_registers(steps, computing))
    budget.check_registers(held + FOR_ADDRESSES)
    if held > REGISTERS_PER_LANE:  # An order would only lengthen its code.
        return _as_written(loop, f"it holds about {held} registers, so it lives in scratch memory")

    is_crowded = kernel.most_workgroups >= 2 * kernel.arch.compute_units
    has_room = 2 * lds_bytes <= kernel.arch.lds_bytes and fits_vgprs(held)
    has_neighbour = has_room and (is_crowded or loop.asked == ALTERNATING)
    has_neighbour = budget.occupancy > 1 if budget.occupancy else has_neighbour
    registers = budget.for_operands(held) + held - staging
    simd = Simd(kernel.arch.pace, kernel.threads // WAVE, has_neighbour, registers)
    kind, events, passed_over = best_order(steps, simd, loop.asked)
    if kind is None:
        return _as_written(loop, *passed_over.values())
    others = "; ".join(f"not {other}, as {why}" for other, why in passed_over.items())

    # A loop that may be empty needs a branch around its epilogue, which can double its registers.
    fewest, _ = kernel.facts.bounds(loop.header.extent)
    can_peel = fewest > 0 or (not staging and fits_vgprs(2 * held))
    is_short = fewest * cycles_in(Unit.MATRIX, steps) <= _SHORT_LOOP
    leads = {event.number: event.lead for event in events if event.is_step}
    return LoopSchedule(
        kind,
        "it was asked for" if loop.asked else others or "it suits the loop, and comes first",
        tuple(
            max(leads[number] for number in numbers) + (not copy.direct)
            for copy, numbers in zip(loop.copies, iteration.copies, strict=True)
        ),
        # Moving on to a tile's next buffer takes the vector unit, which may have better to do.
        loop.buffers if has_vector_work(steps) and loop.buffers <= _MOST_UNROLLED else 1,
        steps,
        expanded(steps, events, peel=can_peel and is_short and not has_vector_work(steps)),
        in_agprs=budget.registers > MAX_VGPRS and not fits_vgprs(held),
    )
