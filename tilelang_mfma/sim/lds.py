"""The local data share of each workgroup in a batch.

A kernel uses a few address patterns over and over, in every iteration and workgroup. So bounds,
bank conflicts and races are worked out once for a pattern and remembered.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, WAVE
from tilelang_mfma.sim.banks import access_cycles
from tilelang_mfma.sim.batch import Batch, Waves
from tilelang_mfma.sim.counters import ALL, Rows
from tilelang_mfma.sim.errors import Fault
from tilelang_mfma.sim.memory import Bytes, Span, first_lane, is_aligned
from tilelang_mfma.sim.program import Instruction
from tilelang_mfma.sim.results import TracedLdsAccess
from tilelang_mfma.sim.traffic import AccessKind

_CACHED_LANES = 1 << 22
"""Bounds the cache to 512 patterns of 128 waves, and changes no result."""
_ALIGNMENT = 16
"""The widest access: an address that is aligned in one workgroup is aligned in all."""
GARBAGE = 0x7B
"""What LDS holds before it is written: large and positive in every format."""


def _stride(batch: Batch) -> int:
    """The distance in bytes from one workgroup's LDS to the next."""
    return -(-batch.launch.lds_bytes // _ALIGNMENT) * _ALIGNMENT


class AddressPattern:
    """The byte address that each lane of a cohort supplies, before the instruction's offset."""

    def __init__(self, c: Waves, addresses: np.ndarray, active: np.ndarray | None) -> None:
        self.waves = c.waves
        self.active = active
        self.addresses = addresses.astype(np.int32)
        groups = c.waves // c.batch.launch.waves_per_group
        flat = self.addresses + groups[:, None] * _stride(c.batch)
        self.flat = flat if active is None else flat[active]
        """The active lanes' places in the batch's LDS."""
        used = self.addresses if active is None else self.addresses[active]
        self.empty = not used.size
        self.low, self.high = (0, 0) if self.empty else (int(used.min()), int(used.max()))
        self.address_bits = int(np.bitwise_or.reduce(used, axis=None))
        self.costs: dict[tuple[int, int, bool], tuple[np.ndarray, int]] = {}
        self._indices: dict[int, np.ndarray] = {}

    def indices(self, width: int) -> np.ndarray:
        """`flat` in units of `width` bytes."""
        if width not in self._indices:
            self._indices[width] = self.flat // width
        return self._indices[width]

    @property
    def lane_rows(self) -> np.ndarray:
        """The cohort's row for each active lane."""
        lanes = WAVE if self.active is None else self.active.sum(axis=1)
        return np.arange(len(self.waves)).repeat(lanes)

    @cached_property
    def lane_waves(self) -> np.ndarray:
        """The wave of each active lane."""
        return self.waves.astype(np.int16)[self.lane_rows]


@dataclass
class PatternCache:
    patterns: dict[tuple[bytes, bytes, bytes], AddressPattern] = field(default_factory=dict)
    race_free: set[tuple] = field(default_factory=set)
    lanes: int = 0

    def get(self, c: Waves, addresses: np.ndarray, active: np.ndarray | None) -> AddressPattern:
        key = c.key, addresses.tobytes(), b"" if active is None else active.tobytes()
        pattern = self.patterns.get(key)
        if pattern is None:
            self.lanes += addresses.size
            if self.lanes > _CACHED_LANES:
                self.patterns.clear()
                self.race_free.clear()
                self.lanes = 0
            pattern = self.patterns[key] = AddressPattern(c, addresses, active)
        return pattern


@dataclass(slots=True, eq=False)
class LdsAccess:
    """One LDS instruction's access for a cohort, which lasts from its issue to its wait."""

    pattern: AddressPattern
    offset: int
    width: int
    kind: AccessKind
    instruction: Instruction
    start: int
    end: int
    """The range of addresses that holds every lane's bytes."""
    values: np.ndarray | None = None
    open: bool | np.ndarray = True
    """Whether it has yet to retire: for all of its waves, or for each."""
    live: np.ndarray | None = None
    """Its waves that take part in this epoch, if not all do."""

    @property
    def writes(self) -> bool:
        return self.kind is not AccessKind.READ

    @property
    def place(self) -> tuple[AddressPattern, int, int]:
        return self.pattern, self.offset, self.width

    def retire(self, rows: Rows) -> None:
        self.open = False if rows is ALL else self.open & ~np.asarray(rows)

    def gather(self, memory: Bytes) -> np.ndarray:
        """Returns each lane's bytes of `memory`, with zeros for inactive lanes."""
        pattern, offset, width = self.place
        if pattern.empty:
            return np.zeros((*pattern.addresses.shape, width), np.uint8)
        if min(pattern.low, offset) >= 0 and is_aligned(pattern.address_bits | offset, width):
            found = memory.read_aligned(offset, pattern.indices(width), width)
        else:
            found = memory.read(pattern.flat + offset, width)
        if pattern.active is None:
            return found
        values = np.zeros((*pattern.active.shape, width), np.uint8)
        values[pattern.active] = found
        return values

    def scatter(self, memory: Bytes, values: np.ndarray, rows: Rows) -> None:
        """Stores each active lane's `values` in `memory`, for the waves in `rows`."""
        pattern = self.pattern
        if pattern.empty:
            return
        offsets, lanes = pattern.flat + self.offset, pattern.active
        if rows is not ALL:
            chosen = np.broadcast_to(np.asarray(rows)[:, None], pattern.addresses.shape)
            offsets = offsets[chosen if lanes is None else chosen[lanes]]
            lanes = chosen if lanes is None else chosen & lanes
        memory.write(offsets, values if lanes is None else values[lanes])


class Lds:
    """The LDS of a batch's workgroups, one after another in `data`."""

    def __init__(self, batch: Batch, patterns: PatternCache) -> None:
        self._batch = batch
        self._launch = batch.launch
        self.patterns = patterns
        self.stride = _stride(batch)
        self.data = Bytes(np.full(self.stride * len(batch.workgroups), GARBAGE, np.uint8))

    def describe(self, address: int) -> tuple[str, str]:
        """Names the buffer that holds an address, or else the one before it, and the place.

        Buffers that share the same bytes are all named.
        """
        before = [
            (address < start + size, start, name)
            for name, (start, size) in self._launch.lds_names.items()
            if start <= address
        ]
        if not before:
            return "LDS", f"LDS address {address}"
        holds, start, _ = max(before)
        name = " or ".join(name for *place, name in before if place == [holds, start])
        return name, f"LDS address {address} (byte {address - start} of {name})"

    def begin(
        self, c: Waves, pattern: AddressPattern, offset: int, width: int, kind: AccessKind
    ) -> LdsAccess:
        """Starts an access: checks its bounds and counts its cycles."""
        start, end = pattern.low + offset, pattern.high + offset + width
        access = LdsAccess(pattern, offset, width, kind, c.instruction, start, end)
        limit = self._launch.lds_bytes
        if not pattern.empty and (start < 0 or end > limit):
            address = pattern.low if start < 0 else pattern.high
            row, lane = first_lane(pattern.addresses == address, pattern.active)
            buffer, place = self.describe(address + offset)
            detail = f"lane {lane} accesses {width} bytes at {place}; the workgroup has {limit}"
            raise c.fault(Fault.LDS_OUT_OF_BOUNDS, buffer, row, detail)
        if kind is not AccessKind.DIRECT:
            self._count(c, access)
        return access

    def _count(self, c: Waves, access: LdsAccess) -> None:
        pattern = access.pattern
        key = skew, width, write = access.offset % BANK_BYTES, access.width, access.writes
        if key not in pattern.costs:
            arch = self._launch.kernel.arch
            cycles, best = access_cycles(
                arch, pattern.addresses + skew, pattern.active, width, write
            )
            pattern.costs[key] = cycles, int(cycles.sum()) - best * c.size
        cycles, lost = pattern.costs[key]
        if lost:
            self._launch.conflicts[c.pc] = self._launch.conflicts.get(c.pc, 0) + lost
        if self._batch.tracing:
            self._batch.traffic[c.sel, 0] += cycles
            if c.traced and (place := (c.pc, access.place)) not in self._launch.lds_accesses:
                rows, active = slice(len(c.traced)), pattern.active
                self._launch.lds_accesses[place] = TracedLdsAccess(
                    c.pc,
                    pattern.addresses[rows] + access.offset,
                    None if active is None else active[rows],
                    width,
                    write,
                )

    def span(self, access: LdsAccess) -> Span:
        return Span("LDS", self.data, access.pattern.flat + access.offset, access.pattern.active)
