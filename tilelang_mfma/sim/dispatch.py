"""Launches a kernel: checks the request, then runs its workgroups in batches."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from tqdm import tqdm

from tilelang_mfma.sim import abi
from tilelang_mfma.sim.batch import LaunchState
from tilelang_mfma.sim.decoding import DecodedKernel, decoded
from tilelang_mfma.sim.errors import LaunchTooLarge
from tilelang_mfma.sim.lds import PatternCache
from tilelang_mfma.sim.machine import Machine
from tilelang_mfma.sim.memory import GlobalMemory
from tilelang_mfma.sim.program import Kernel
from tilelang_mfma.sim.results import Run
from tilelang_mfma.sim.sanitizer.overwrites import OverwriteCheck, may_take_turns
from tilelang_mfma.sim.scheduler import Scheduler
from tilelang_mfma.sim.sliced import VoidSlice, sliced
from tilelang_mfma.sim.slices import Criterion
from tilelang_mfma.sim.traffic import Traffic

INSTRUCTION_LIMIT = 2_000_000
"""Instructions after which one wave counts as a runaway."""
WORK_LIMIT = 200_000_000
"""Instructions, summed over all waves, beyond which a launch is refused. That is about 100 s
at the 0.5 µs that each takes in `benchmarks/simulator_speed.py`."""

_BATCH_WAVES = 128
"""On an AMD EPYC, the 1024³ f16 GEMM for gfx942 took 0.50, 0.40, 0.27 and 0.25 s with 32, 64, 128
and 256. Memory grows in proportion."""
_SLICE_BATCH_WAVES = 2048
"""Enough for all the waves that an XCD holds at a time, whose accesses then come in step."""
_QUIET_SECONDS = 5
_LEAST_WAVE_WORK = 20
"""A wave counts as at least this many instructions. An empty one takes 2.7 µs on an AMD EPYC, so
the ten million that this admits take half a minute."""


def launch(
    kernel: Kernel,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[abi.Value],
    *,
    dynamic_lds: int = 0,
    lds_names: Mapping[str, tuple[int, int]] | None = None,
    workgroups: Iterable[int | Sequence[int]] | None = None,
    trace: bool = False,
    sanitize: bool = True,
    overwrites: bool = False,
    progress: bool = True,
    instruction_limit: int | None = None,
    work_limit: int | None = None,
    only: Criterion | None = None,
) -> Run:
    """Runs `grid` workgroups of `block` threads, changing the tensors in place.

    Args:
        args: For each explicit argument, a `Tensor` or a number. 0 is a null pointer. Hidden
            arguments and the dispatch packet are filled in.
        dynamic_lds: Bytes of LDS beyond the kernel's static allocation.
        lds_names: The offset and size in bytes of each LDS buffer, for findings to name.
        workgroups: Run only these, each given as (x, y, z) or as a flat index with x fastest.
        trace: Record what each wave of the first workgroup executes.
        sanitize: Look for faults. Out-of-bounds accesses are errors even without it.
        overwrites: Look for workgroups that overwrite each other, even without `sanitize`.
        progress: Show a bar on stderr once the run has taken a few seconds.
        instruction_limit: Stop a wave after this many instructions.
        work_limit: Refuse a launch whose waves would execute more than this many in all. Its first
            workgroups tell while they run, and their stores are undone.
        only: Run just the slice that decides this, which changes no tensor and is not traced,
            sanitized or limited. With `ADDRESSES`, `Run.traffic` follows cache lines.
    """
    shape = _triple("grid", grid, fill=1)
    state = LaunchState(
        kernel,
        _triple("block", block, fill=1),
        kernel.resources.lds_bytes + dynamic_lds,
        lds_names or {},
        sanitize,
        INSTRUCTION_LIMIT if instruction_limit is None else instruction_limit,
    )
    _check_fit(state, dynamic_lds)
    chosen = range(math.prod(shape)) if workgroups is None else _flat_ids(workgroups, shape)
    count = math.prod(shape) if workgroups is None else len(chosen)
    limit = WORK_LIMIT if work_limit is None else work_limit
    lds_bytes = state.lds_bytes

    def run(state: LaunchState, code: DecodedKernel, limit: float, size: int) -> Run:
        traffic = Traffic(follow_lines=only is Criterion.ADDRESSES)
        memory, patterns = GlobalMemory(traffic), PatternCache()
        meter = _Meter(state, memory, count, limit)
        user = abi.user_sgprs(state, memory, shape, args, dynamic_lds)
        compares = (sanitize or overwrites) and count > 1 and not (only or may_take_turns(kernel))
        stores = OverwriteCheck(kernel, shape, memory) if compares else None
        entries, work, cost = None, list[int](), 0
        with meter.showing(progress), np.errstate(all="ignore"):
            for n, batch in enumerate(_batches(chosen, size // state.waves_per_group, not only)):
                ids = np.stack(np.unravel_index(batch, shape[::-1])[::-1], axis=1)
                tracing = trace and n == 0 and not only
                machine = Machine(state, memory, patterns, stores, ids, tracing)
                abi.start_waves(machine, user)
                scheduler = Scheduler(machine, code, meter.update)
                meter.begin(len(batch))
                scheduler.run()
                if machine.tracing:
                    entries = tuple(tuple(wave) for wave in scheduler.trace)
                cost += int(scheduler.executed.sum())
                passed = scheduler.executed + machine.skipped
                work += passed.reshape(len(batch), -1).sum(axis=1).tolist()
                machine.close()
                if stores:
                    stores.end_batch(is_last=len(work) == count)
            meter.begin(0)
        waves, conflicts = count * state.waves_per_group, MappingProxyType(state.conflicts)
        executed = code.totals(state.executed)
        return Run(
            kernel,
            shape,
            lds_bytes,
            waves,
            tuple(work),
            cost,
            traffic,
            executed,
            conflicts,
            entries,
            tuple(state.lds_accesses.values()),
        )

    if only is None:
        return run(state, decoded(kernel, sanitize), limit, _BATCH_WAVES)
    while True:
        code = sliced(kernel, only)
        lean = replace(state, lds_bytes=lds_bytes * code.uses_lds, sanitize=False, sliced=True)
        with suppress(VoidSlice):
            return run(lean, code, math.inf, _SLICE_BATCH_WAVES)


def _triple(name: str, value: int | Sequence[int], fill: int) -> tuple[int, int, int]:
    sizes = [operator.index(n) for n in (value if isinstance(value, Iterable) else [value])]
    if not 1 <= len(sizes) <= 3 or not all(0 <= n < 2**32 for n in sizes):
        raise ValueError(f"{name} is {value}: give one to three integers from 0 to 2**32 - 1")
    x, y, z = sizes + [fill] * (3 - len(sizes))
    return x, y, z


def _check_fit(state: LaunchState, dynamic_lds: int) -> None:
    kernel = state.kernel
    if not 1 <= state.threads <= kernel.max_threads:
        raise ValueError(
            f"a block of {state.block} has {state.threads} threads, "
            f"but {kernel.name} was compiled for 1 to {kernel.max_threads}"
        )
    if dynamic_lds < 0 or state.lds_bytes > kernel.arch.lds_bytes:
        raise ValueError(
            f"{kernel.name} asks for {kernel.resources.lds_bytes} static and {dynamic_lds} dynamic "
            f"bytes of LDS, but {kernel.arch.name} has {kernel.arch.lds_bytes}: use smaller tiles"
        )


def _flat_ids(workgroups: Iterable[int | Sequence[int]], grid: tuple[int, int, int]) -> list[int]:
    ids = []
    for given in workgroups:
        x, y, z = place = _triple("a workgroup", given, fill=0)
        bounds = grid if isinstance(given, Iterable) else (math.prod(grid), 1, 1)
        if any(n >= bound for n, bound in zip(place, bounds, strict=True)):
            raise ValueError(f"workgroup {given} is outside the grid {grid}")
        ids.append(x + grid[0] * (y + grid[1] * z))
    return ids


def _batches(ids: Sequence[int], size: int, gauge: bool) -> Iterator[Sequence[int]]:
    """Splits workgroups into batches. With `gauge`, a long launch's first runs alone."""
    alone = int(gauge and len(ids) > 2 * size)
    if alone:
        yield ids[:1]
    for start in range(alone, len(ids), size):
        yield ids[start : start + size]


class _Meter:
    """Shows progress, and refuses a launch as soon as its first batch shows it to be too large."""

    def __init__(
        self, state: LaunchState, memory: GlobalMemory, workgroups: int, limit: float
    ) -> None:
        self._memory = memory
        self._state, self._total, self._limit = state, workgroups, limit
        self._done = self._running = 0
        self._refuse_above_limit(workgroups * state.waves_per_group * _LEAST_WAVE_WORK)

    def showing(self, show: bool) -> tqdm:
        name = f"simulating {self._state.kernel.name}"
        self._bar = tqdm(
            desc=name,
            total=self._total,
            unit=" workgroups",
            delay=_QUIET_SECONDS,
            mininterval=1,
            miniters=0,
            leave=False,
            disable=not show,
        )
        return self._bar

    def begin(self, workgroups: int) -> None:
        self._bar.update(self._running)
        self._done += self._running
        self._running = workgroups
        self._memory.journal = {} if not self._done and workgroups < self._total else None

    def update(self, instructions: int) -> None:
        if self._memory.journal is not None:
            self._refuse_above_limit(instructions * self._total // self._running)
        self._bar.set_postfix_str(f"{instructions:,} instructions into this batch", refresh=False)
        self._bar.update(0)

    def _refuse_above_limit(self, work: int) -> None:
        if work > self._limit:
            self._memory.roll_back()
            raise LaunchTooLarge(
                f"{self._state.kernel.name} is too large to simulate: its {self._total:,} "
                f"workgroups would execute over {self._limit:,} instructions. No tensor was "
                "changed. Use a smaller problem or a GPU, sample the launch with "
                "workgroups=[...], or raise work_limit"
            )
