"""Decides how many waves share a compute unit, by the estimated time of each way to get them.

A kernel that was tuned for 32-lane warps and more shared memory often leaves SIMDs idle here. There
are two cures: give up LDS until another workgroup fits, or run each workgroup with more waves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilelang_mfma.arch import SIMDS_PER_CU, WAVE
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.plan import lds
from tilelang_mfma.plan.budget import Budget, Concession
from tilelang_mfma.plan.estimate import launch_cycles
from tilelang_mfma.plan.hoisting import hoisted, steady_operands, worth_hoisting
from tilelang_mfma.plan.planner import Plan, check_fragments, check_registers, fitted
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.forwarding import without_lds_copies
from tilelang_mfma.program.kernel import OCCUPANCY, source_of
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Loop, effects_of, walk
from tilelang_mfma.program.promotion import with_operands_in_registers
from tilelang_mfma.program.threads import takes_more_threads

_ENOUGH_WAVES = 2 * SIMDS_PER_CU
"""With two on each SIMD, one computes while the other waits."""
_WORTHWHILE = 1.1
"""The estimate is rough, so a plan that departs from the kernel as written must gain this much.
At 1, `gfx950/decode` is estimated 2% slower."""

Reader = Callable[[int], Program]
"""Reads the kernel again, for a workgroup of so many threads."""


def make_plan(program: Program, read: Reader) -> Plan:
    """Decides all but the schedules."""
    kernel, tiles = program.kernel, filter(ir.is_shared, effects_of(program.nodes).buffers)
    check_fragments(program.nodes, {})
    with blaming(source_of(kernel.launch)):
        budget = Budget.asked(kernel, kernel.root.annotations.get(OCCUPANCY))
    with blaming(source_of(kernel.launch), tiles):
        plan = _first(program, budget)
        budget.check_lds(plan.lds_bytes)
    asked = budget.occupancy or any(isinstance(n, Loop) and n.asked for n in walk(program.nodes))
    if not (asked or kernel.dynamic_tiles) and _is_short_of_waves(plan):
        best = min(_others(program, plan, read), key=_cycles, default=plan)
        plan = best if _cycles(best) * _WORTHWHILE < _cycles(plan) else plan
    check_registers(plan)
    return plan


def _cycles(plan: Plan) -> float:
    return launch_cycles(plan, plan.workgroups)


def _is_short_of_waves(plan: Plan) -> bool:
    """Whether a grid that can fill the chip still leaves a compute unit with too few."""
    kernel, waves = plan.program.kernel, ceil_div(plan.budget.threads, WAVE)
    is_large = 4 * kernel.most_workgroups >= kernel.arch.compute_units
    return is_large and kernel.resident(plan.workgroups) * waves < _ENOUGH_WAVES


def _first(program: Program, budget: Budget) -> Plan:
    """Plans the kernel as it is written, unless it fits LDS better with fewer tiles there."""
    usual = next(_leaner(program, budget))
    plan = fitted(*usual) if _may_fit(*usual, sharing=True) else None
    fits = plan is not None and plan.lds_bytes <= budget.lds_bytes
    if plan is None or not fits or Concession.WRITTEN_ORDER in plan.budget.concessions:
        plan = min(_sharing(program, budget), key=_cycles, default=plan)
    if plan is None:
        budget.check_lds(lds.total(lds.pack(program.kernel, usual[0].nodes, sharing=True)))
    return plan or fitted(*usual)


def _others(program: Program, first: Plan, read: Reader) -> Iterator[Plan]:
    """Plans for one more workgroup or for enough of them, for more threads, and for both."""
    kernel, budget = program.kernel, Budget(first.budget.arch, first.budget.threads)
    counts = [kernel.threads]
    while takes_more_threads(program) and counts[-1] * 2 <= _ENOUGH_WAVES * WAVE:
        counts.append(counts[-1] * 2)
    for count in counts:
        wider, plan = program, first
        if count > kernel.threads:
            wider, budget = read(count), replace(budget, threads=count)
            if (plan := _first(wider, budget)).lds_bytes > budget.lds_bytes:
                return
            yield plan
        if not _is_short_of_waves(plan):
            return
        for target in {plan.workgroups + 1, ceil_div(_ENOUGH_WAVES * WAVE, count)}:
            if kernel.resident(target) == target:
                yield from _sharing(wider, replace(budget, target=target))


def _sharing(program: Program, budget: Budget) -> Iterator[Plan]:
    """Makes the first plan that fits if each tile has its own bytes, and the first if not."""
    found: dict[int, Plan] = {}
    for sharing in (False, True):
        for number, variant in enumerate(_leaner(program, budget)):
            if number in found or _may_fit(*variant, sharing):
                plan = found[number] = found.get(number) or fitted(*variant)
                if plan.lds_bytes <= budget.lds_bytes:
                    break
    return (plan for plan in found.values() if plan.lds_bytes <= budget.lds_bytes)


def _may_fit(program: Program, budget: Budget, sharing: bool) -> bool:
    return lds.total(lds.pack(program.kernel, program.nodes, sharing)) <= budget.lds_bytes


def _leaner(program: Program, budget: Budget) -> Iterator[tuple[Program, Budget]]:
    """Yields the program as it is usually planned, and then with ever fewer tiles in LDS."""
    changes = {
        Concession.DIRECT_READS: partial(without_lds_copies, program.kernel, program.uniformity),
        Concession.COMPUTED_OPERANDS: partial(with_operands_in_registers, program.kernel),
    }
    for concession in (None, *changes):
        if concession is not None:
            if (nodes := changes[concession](program.nodes)) is program.nodes:
                continue
            program, budget = replace(program, nodes=nodes), budget.conceding(concession)
        chosen = worth_hoisting(program, budget, operands := steady_operands(program))
        yield hoisted(program, chosen), budget
    readers = Counter(operand.tile for operand in operands if operand not in chosen)
    for tile in sorted(readers, key=readers.__getitem__):
        chosen += [o for o in operands if o.tile.same_as(tile) and o not in chosen]
        yield hoisted(program, chosen), budget.conceding(Concession.HOISTED_OPERANDS)
