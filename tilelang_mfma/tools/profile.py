"""Divides a workgroup's cycles among its instructions, by replaying it on the cycle model.

Each clock of each SIMD has one owner. It is the MFMA that runs, or else the vector instruction. A
SIMD that runs neither is charged to whatever held up the wave that next gives it such work. A wait
is passed on to the accesses that it waits for, and a barrier to what its last wave was doing.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tilelang_mfma.arch import SIMDS_PER_CU
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.program import Instruction, register
from tilelang_mfma.sim.timing.compute_unit import ComputeUnit, Streams, _since, _Wave
from tilelang_mfma.sim.timing.estimates import _KEPT_ITERATIONS, Replay
from tilelang_mfma.sim.timing.operations import Category
from tilelang_mfma.sim.timing.queues import Latencies

_LOOKAHEAD = 16
"""Instructions after a wait, among which LLVM puts the one that needed it."""


def stall_shares(time: timing.LaunchTime, has_rounds: bool) -> dict[int, float]:
    """Gives each instruction's share of the cycles in which the matrix cores idle, by its index.

    An MFMA has a share only where other waves wait for it at a barrier.
    """
    replay, estimate = _Profiled(time.run), time.estimate
    group, resident = replay.group, estimate.workgroups_per_cu
    kept = group.shortened(_KEPT_ITERATIONS)
    replay.unit(kept, resident, time.latencies, rounds=1 + has_rounds).run()
    dropped = sum(len(wave.entries) for wave in group.waves) - sum(map(len, kept))
    steady = dropped / estimate.loop_instructions * estimate.loop_cycles
    parts = [(replay.last, estimate.workgroup_cycles - steady)]
    if dropped:
        replay._steady_state(resident, time.latencies)
        parts.append((replay.last, steady))

    cycles = defaultdict[int, float](float)
    for unit, length in parts:
        each = length / (unit.stalled.total() + unit.multiplying or 1)
        for index, clocks in unit.stalled.items():
            cycles[index] += clocks * each
    total = sum(cycles.values())
    return {index: spent / total for index, spent in cycles.items() if spent}


class _Profiled(Replay):
    last: _Profiler

    def unit(
        self, streams: Streams, resident: int, latencies: Latencies, rounds: int = 1
    ) -> ComputeUnit:
        arguments = self._chip, self.group.operations, streams, resident, latencies, rounds
        self.last = _Profiler(self._run.kernel.instructions, *arguments)
        return self.last


class _Profiler(ComputeUnit):
    """Watches the model's compute unit, and changes none of its times."""

    def __init__(self, instructions: Sequence[Instruction], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._instructions = instructions
        self._charged = [0] * SIMDS_PER_CU
        """The clock up to which each SIMD's have an owner."""
        self._requests = defaultdict[tuple[int, bool], list[int]](list)
        """The instruction behind each return, by the wave's age and whether it is LDS's."""

    def run(self, until: Sequence[int] | None = None) -> None:
        self.stalled, self.multiplying = Counter[int](), 0
        super().run(until)
        if until is None:
            for wave in reversed(self._waves):
                self._charge(wave.simd.index, wave.history, wave.history[0] if wave.history else 0)

    def _attempt(self, wave: _Wave) -> None:
        position, before = wave.position, wave.history
        super()._attempt(wave)
        if wave.position == position:
            return
        index, simd = wave.entries[position].instruction, wave.simd.index
        operation = self._operations[index]
        if operation.valu:
            self._charge(simd, before, self.now)
            is_mfma = operation.kind is Category.MFMA
            end = self.now + (operation.matrix if is_mfma else operation.valu)
            clocks, self._charged[simd] = (
                max(0, end - self._charged[simd]),
                max(end, self._charged[simd]),
            )
            self.multiplying += clocks * is_mfma
            self.stalled[index] += clocks * (not is_mfma)
        elif operation.kind is Category.WAIT:
            assert wave.history
            end, cause, _ = wave.history
            wave.history = (
                end,
                cause,
                self._awaited(wave, before, operation.vmcnt, operation.lgkmcnt),
            )
        else:
            for in_lds, returns in ((False, wave.vector_returns), (True, wave.lds_returns)):
                if len(requests := self._requests[wave.age, in_lds]) < len(returns):
                    requests.append(index)

    def _finish(self, wave: _Wave) -> None:
        """Charges the wait for the wave's last stores, and hands its history to any successor."""
        wave.history, started = self._awaited(wave, wave.history, 0, None), len(self._waves)
        super()._finish(wave)
        if successors := self._waves[started:]:
            ended = (each.history for each in self._waves[:started] if each.group is wave.group)
            latest = max(filter(None, ended), key=lambda history: history[0])
            for successor in successors:
                successor.history = latest

    def _awaited(self, wave: _Wave, history: Any, vmcnt: int | None, lgkmcnt: int | None) -> Any:
        """Adds to the history each access that a wait from now on sees return.

        Loads return in order, so all of theirs goes to the one whose result is wanted, if one is.
        """
        arrivals = []
        for in_lds, returns, left in (
            (False, wave.vector_returns, vmcnt),
            (True, wave.lds_returns, lgkmcnt),
        ):
            at = -1 if left is None else len(returns) - 1 - left
            while at >= 0 and returns[at] > self.now:
                arrivals.append((returns[at], at, self._requests[wave.age, in_lds][at]))
                at -= 1
        loads = [index for *_, index in arrivals if self._operations[index].kind is Category.LOAD]
        wanted = self._first_used(wave, loads) if len(loads) > 1 else None
        for end, _, index in sorted(arrivals):
            owner = wanted if wanted is not None and index in loads else index
            history = end, (owner, "wait"), history
        return history

    def _first_used(self, wave: _Wave, loads: Sequence[int]) -> int | None:
        """Finds the load whose registers the wave uses first."""
        results = {
            index: _registers(load.operands[:1])
            for index in loads
            if "lds" not in (load := self._instructions[index]).text
        }
        for entry in wave.entries[wave.position : wave.position + _LOOKAHEAD] if results else ():
            used = _registers(self._instructions[entry.instruction].operands)
            if found := [index for index, result in results.items() if result & used]:
                return found[0]
        return None

    def _charge(self, simd: int, history: Any, until: int) -> None:
        if self._charged[simd] < until:
            for (index, _), clocks in _since(self._charged[simd], history):
                self.stalled[index] += clocks
            self._charged[simd] = until


@lru_cache(1 << 14)
def _registers(operands: tuple[str, ...]) -> frozenset[tuple[str, int]]:
    runs = filter(None, map(register, operands))
    return frozenset((run.file, run.first + n) for run in runs for n in range(run.size))
