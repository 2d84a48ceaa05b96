"""Divides a kernel's time among causes: a kind of work or of waiting, at a line of the user's."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from tilelang_mfma import sim
from tilelang_mfma.arch import ARCHS, CACHE_LINE_BYTES
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.timing import prices
from tilelang_mfma.sim.timing.operations import Category, Operation, describe
from tilelang_mfma.sim.timing.parameters import PARAMETERS
from tilelang_mfma.tools.profile import stall_shares
from tilelang_mfma.tools.samples import Timed

TOPICS = {
    "mfma": "MFMAs",
    "vector": "vector instructions",
    "prefetch": "waits for a loop's loads",
    "latency": "waits for global memory",
    "coalescing": "uncoalesced accesses",
    "atomics": "atomics",
    "memory": "transfers to and from memory",
    "scratch": "spills, scratch accesses and AGPR copies",
    "bank-conflicts": "bank conflicts",
    "lds": "LDS accesses and shuffles",
    "barrier": "barriers",
    "control": "branches and scalar instructions",
}
"""What takes the time, by topic."""

_BY_CATEGORY = {
    Category.MFMA: "barrier",  # Other waves wait there for one that still multiplies.
    Category.BARRIER: "barrier",
    Category.VALU: "vector",
    Category.NOP: "vector",
    Category.SCRATCH: "scratch",
    Category.LDS_READ: "lds",
    Category.LDS_WRITE: "lds",
}
_GLOBAL = Category.LOAD, Category.STORE, Category.SCALAR_LOAD
_LDS = Category.LDS_READ, Category.LDS_WRITE
_SCATTERED, _MANY_LINES = 4, 16
"""An access is uncoalesced if it touches so many times the cache lines that its bytes would fill,
and at least so many lines. Below that, they take L1 no longer than twice a wide access's least."""


@dataclass
class Footprint:
    """What one instruction touched, summed over the traced workgroup."""

    accesses: int = 0
    bytes: int = 0
    lines: int = 0
    lds_cycles: int = 0
    tensors: Counter[str] = field(default_factory=Counter)

    @property
    def is_scattered(self) -> bool:
        filled = self.bytes / CACHE_LINE_BYTES
        return self.lines >= max(_SCATTERED * filled, _MANY_LINES * self.accesses, 1)


@dataclass(frozen=True)
class Cause:
    topic: str
    source: str
    microseconds: float
    """Of a whole call."""
    instruction: sim.Instruction
    """The costliest one of the costliest mnemonic."""
    footprint: Footprint
    """That instruction's."""


def causes_of(
    times: Sequence[Timed], sources: Mapping[int, str], syncs: Collection[str]
) -> list[Cause]:
    """Lists a kernel's causes, the largest first. All launches are taken to be like the first.

    Stalls count in full on the compute unit that ends last, so they overlap the idling of others.
    `syncs` are the lines of the user's own barriers.
    """
    time = times[0][1]
    parts = {name: sum(n * each.parts[name] for n, each in times) for name in time.parts}
    work, code = time.work, _Code(time)
    occupied = max(min(work.mean_cycles, work.cycles), work.matrix_cycles)
    stalls = parts["stalls"] * work.cycles / occupied
    places = code.places(sources, syncs)
    spent = defaultdict[tuple[str, str], dict[int, float]](lambda: defaultdict(float))
    for microseconds, shares in (
        (stalls, code.stalls()),
        (parts["memory"], code.traffic()),
        (parts["matrix cores"], code.mfmas()),
    ):
        found = list(shares)
        total = sum(share for *_, share in found)
        for topic, index, share in found:
            spent[topic, places[index]][index] += microseconds * share / (total or 1)
    causes = (code.cause(*key, by_index) for key, by_index in spent.items())
    return sorted((c for c in causes if c.microseconds), key=lambda cause: -cause.microseconds)


class _Code:
    """A traced kernel. Its methods yield a topic, an instruction's index and a weight."""

    def __init__(self, time: timing.LaunchTime) -> None:
        self._time, self._run, self._arch = time, time.run, time.run.kernel.arch
        self._chip, self._instructions = PARAMETERS[self._arch.name], time.run.kernel.instructions
        self._operations: list[Operation] = [
            describe(each, self._arch, self._chip) for each in self._instructions
        ]
        self._footprints = defaultdict[int, Footprint](Footprint)
        for entry in (entry for wave in time.run.trace or () for entry in wave):
            if entry.lines or entry.lds_cycles:
                found = self._footprints[entry.instruction]
                found.accesses += 1
                found.bytes += entry.global_bytes
                found.lines += len(entry.lines)
                found.lds_cycles += entry.lds_cycles
                found.tensors[entry.tensor] += entry.global_bytes

    def places(self, sources: Mapping[int, str], syncs: Collection[str]) -> list[str]:
        """Gives each instruction's line, or that of the one before it if LLVM kept none.

        A barrier of the compiler's has no statement, so it gets the line of the next access to LDS.
        """
        places, place = [sources.get(each.line, "") for each in self._instructions], ""
        for index, own in enumerate(places):
            places[index] = place = own or place
        following = ""
        for index, operation in reversed(list(enumerate(self._operations))):
            if operation.kind in _LDS:
                following = places[index]
            elif operation.kind is Category.BARRIER and places[index] not in syncs:
                places[index] = following or places[index]
        return places

    def stalls(self) -> Iterator[tuple[str, int, float]]:
        time, estimate = self._time, self._time.estimate
        has_rounds = prod(self._run.grid) > estimate.workgroups_per_cu * self._arch.compute_units
        stalled = estimate.workgroup_cycles * (1 - time.work.matrix_cycles / time.work.mean_cycles)
        for index, share in stall_shares(time, has_rounds).items():
            if lost := self._run.conflicts.get(index, 0):
                part = share * lost / self._footprints[index].lds_cycles
                part = min(part, lost / max(stalled, 1))
                yield "bank-conflicts", index, part
                share -= part
            yield self._topic(index), index, share

    def _topic(self, index: int) -> str:
        kind, name = self._operations[index].kind, self._instructions[index].mnemonic
        is_repeated = self._run.executed[index] > self._run.waves
        if name.startswith("v_accvgpr") and is_repeated:
            return "scratch"
        if kind not in _GLOBAL:
            return _BY_CATEGORY.get(kind, "control")
        if "_atomic" in name:
            return "atomics"
        if self._footprints[index].is_scattered:
            return "coalescing"
        return "prefetch" if is_repeated and kind is not Category.STORE else "latency"

    def traffic(self) -> Iterator[tuple[str, int, float]]:
        """Weighs each access by the time model's price for its bytes alone."""
        work = self._time.work
        idle = timing.Work(work.chip, work.compute_units)
        for index, found in list(self._footprints.items()):
            kind, topic = self._operations[index].kind, self._topic(index)
            if kind is Category.LOAD:
                wasted = max(1, work.missed_bytes / (work.requested_bytes or 1))
                wasted = wasted if found.is_scattered else 1
                missed = wasted * sum(n * self._miss_ratio(t) for t, n in found.tensors.items())
                loaded = missed * work.loaded_bytes / (work.missed_bytes or 1)
                alone = replace(
                    idle, requested_bytes=found.bytes, missed_bytes=missed, loaded_bytes=loaded
                )
                topic = topic if wasted > 1 else "memory"
            elif kind is Category.STORE and topic == "atomics":
                alone = replace(idle, atomic_bytes=found.bytes)
            elif kind is Category.STORE:
                alone, topic = replace(idle, stored_bytes=found.bytes), "memory"
            else:
                continue
            yield topic, index, prices.parts(alone)["memory"]

    def _miss_ratio(self, tensor: str) -> float:
        """Recovers a tensor's share of misses in L2 from the latency that the model gave it."""
        if tensor not in self._time.latencies:
            return 1
        clock = self._arch.peak_ghz / ARCHS[self._arch.name].peak_ghz
        hit, miss = self._chip.l2_latency * clock, self._chip.memory_latency * clock
        return ((self._time.latencies[tensor].hold - hit) / (miss - hit)) ** 2

    def mfmas(self) -> Iterator[tuple[str, int, float]]:
        for index, operation in enumerate(self._operations):
            if operation.macs:
                yield "mfma", index, operation.matrix * self._run.executed[index]

    def cause(self, topic: str, source: str, spent: Mapping[int, float]) -> Cause:
        by_mnemonic = defaultdict[str, float](float)
        for index, microseconds in spent.items():
            by_mnemonic[self._instructions[index].mnemonic] += microseconds
        worst = max(spent, key=lambda i: (by_mnemonic[self._instructions[i].mnemonic], spent[i]))
        total = sum(spent.values())
        return Cause(topic, source, total, self._instructions[worst], self._footprints[worst])
