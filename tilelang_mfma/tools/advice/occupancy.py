"""Advises where a few registers or bytes of LDS cost each compute unit a workgroup."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from math import prod

from tvm import tirx

from tilelang_mfma.arch import BANK_BYTES
from tilelang_mfma.device import ir
from tilelang_mfma.program.kernel import OCCUPANCY
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.timing import rounds
from tilelang_mfma.sim.timing.estimates import Replay
from tilelang_mfma.tools.advice.case import Advice, Case, bytes_of, listed, where
from tilelang_mfma.tools.advice.trials import with_annotation
from tilelang_mfma.tools.views import counted

_NEAR = 4 / 3
"""A kernel that uses more than this many times the limit needs more than a trim. A choice."""
_NAMED = 3


def lost_occupancy(case: Case) -> Iterator[Advice]:
    arch, used, threads = case.arch, case.kernel["resources"], case.kernel["threads"]
    fit = case.kernel["occupancy"]["workgroups_per_cu"]
    if case.workgroups <= fit * arch.compute_units or arch.workgroups_per_cu(threads, 0, 0) <= fit:
        return
    registers, most = used["vgprs"] + used["agprs"], arch.registers_per_lane(threads, fit + 1)
    lds, most_lds = used["lds_bytes"], arch.lds_per_workgroup(fit + 1)
    if registers > _NEAR * most or lds > _NEAR * most_lds:
        return
    excesses, kinds, limits = [], [], case.kernel["occupancy"]["limited_by"]
    if "registers" in limits:
        excesses.append(f"{registers} registers a lane, {max(registers - most, 1)} too many")
        kinds.append(_largest(case, ir.is_fragment, "fragments", threads * BANK_BYTES, "register"))
    if "LDS" in limits:
        excesses.append(f"{lds:,} bytes of LDS, {lds - most_lds:,} too many")
        kinds.append(_largest(case, ir.is_shared, "tiles", 1, "byte"))
    lost, source = _lost(case, fit + 1), case.outline.source
    cause = (
        f"Low occupancy costs {case.share(lost)}. A compute unit holds "
        f"{counted(fit, 'workgroup')} of the kernel{where(source)}, which has "
        f"{', and '.join(excesses)} for {fit + 1}. "
    ) + "".join(text for text, _ in kinds)
    names = [name for _, largest in kinds for name in largest]
    advice = Advice("occupancy", cause, lost, source, names)
    if not case.kernel["asked_occupancy"]:
        change = with_annotation(case.outline.root, OCCUPANCY, fit + 1)
        cure = f"Add T.annotate_occupancy({fit + 1})."
        yield replace(advice, text=cause + cure, change=change)
    cure = "Make a buffer smaller or of a narrower type, or use one for two jobs."
    yield replace(advice, text=cause + cure)


def _largest(
    case: Case, is_kind: Callable[[tirx.Buffer], bool], kind: str, size: int, unit: str
) -> tuple[str, list[str]]:
    buffers = sorted(filter(is_kind, case.outline.buffers), key=lambda b: -bytes_of(b))[:_NAMED]
    sizes = [f"`{b.name}` ({counted(-(-bytes_of(b) // size), unit)})" for b in buffers]
    return f"Its largest {kind}: {listed(sizes)}. " if sizes else "", [b.name for b in buffers]


def _lost(case: Case, resident: int) -> float:
    """Gives the microseconds that the model saves if the same code has this occupancy."""
    time, replay = case.time, Replay(case.time.run)

    @cache
    def estimate(sharing: int) -> timing.Estimate:
        has_rounds = prod(time.run.grid) > sharing * case.arch.compute_units
        return replay.estimate(sharing, time.latencies, staggered=has_rounds)

    def cycles(typical: timing.Estimate) -> tuple[float, float]:
        """Gives those of the last compute unit, and of the mean one."""
        slots = typical.workgroups_per_cu

        def pace(sharing: int) -> float:
            fewer = typical if sharing == slots else estimate(sharing)
            return sharing * fewer.workgroup_cycles / (slots * typical.workgroup_cycles)

        durations = rounds.durations(time.census, typical, time.run.instructions)
        last = rounds.last_end(time.census, durations, case.arch, slots, pace)
        return last, float(durations @ time.census.weights) / slots / case.arch.compute_units

    (last, mean), (new_last, new_mean) = cycles(time.estimate), cycles(estimate(resident))
    work = time.work
    return case.saving(
        0, cycles=work.cycles * new_last / last, mean_cycles=work.mean_cycles * new_mean / mean
    )
