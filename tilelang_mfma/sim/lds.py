"""The local data share of each workgroup in a batch.

A kernel uses a few address patterns over and over, in every trip and every workgroup. So bounds,
bank conflicts and races are worked out once for a pattern and remembered.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, WAVE
from tilelang_mfma.sim.banks import access_cycles
from tilelang_mfma.sim.counters import ALL, Rows
from tilelang_mfma.sim.errors import Fault, Finding
from tilelang_mfma.sim.memory import Bytes, Span, first_lane, is_aligned
from tilelang_mfma.sim.sanitizer.overlaps import Kind
from tilelang_mfma.sim.sanitizer.races import Access, RaceCheck
from tilelang_mfma.sim.sanitizer.taint import GARBAGE, GARBAGE_TAINT

if TYPE_CHECKING:
    from tilelang_mfma.sim.machine import Cohort, Machine

_CACHED_LANES = 1 << 22
_CLEAN_PLACES = 1024
_ALIGNMENT = 16


class Pattern:
    """The byte address that each lane of a cohort supplies, before the instruction's offset."""

    def __init__(self, c: Cohort, addresses: np.ndarray, active: np.ndarray | None) -> None:
        self.waves = c.waves
        self.active = active
        self.addresses = addresses.astype(np.int32)
        groups = c.waves // c.machine.launch.waves_per_group
        flat = self.addresses + groups[:, None] * c.machine.lds.stride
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
    patterns: dict[tuple[bytes, bytes, bytes], Pattern] = field(default_factory=dict)
    race_free: set[tuple] = field(default_factory=set)
    lanes: int = 0

    def get(self, c: Cohort, addresses: np.ndarray, active: np.ndarray | None) -> Pattern:
        key = c.key, addresses.tobytes(), b"" if active is None else active.tobytes()
        pattern = self.patterns.get(key)
        if pattern is None:
            self.lanes += addresses.size
            if self.lanes > _CACHED_LANES:
                self.patterns.clear()
                self.race_free.clear()
                self.lanes = 0
            pattern = self.patterns[key] = Pattern(c, addresses, active)
        return pattern


class Lds:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._launch = launch = machine.launch
        self.stride = -(-launch.lds_bytes // _ALIGNMENT) * _ALIGNMENT
        size = self.stride * len(machine.workgroups)
        self._data = Bytes(np.full(size, GARBAGE, np.uint8))
        self._taint = Bytes(np.full(size if launch.sanitize else 0, GARBAGE_TAINT, np.uint8))
        self._clean: set[tuple[Pattern, int, int]] = set()
        """Accesses that are known to cover no tainted byte."""
        self.races = RaceCheck(machine)

    def describe(self, address: int) -> tuple[str, str]:
        """The buffer that holds this address, or else the nearest before it, and the place.

        Buffers that take turns in one place are all named.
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

    def begin(self, c: Cohort, pattern: Pattern, offset: int, width: int, kind: Kind) -> Access:
        """Checks an access and counts its cycles. It lasts until `Access.retire`."""
        start, end = pattern.low + offset, pattern.high + offset + width
        access = Access(pattern, offset, width, kind, c.instruction, start, end)
        limit = self._launch.lds_bytes
        if not pattern.empty and (start < 0 or end > limit):
            address = pattern.low if start < 0 else pattern.high
            row, lane = first_lane(pattern.addresses == address, pattern.active)
            buffer, place = self.describe(address + offset)
            detail = f"lane {lane} accesses {width} bytes at {place}; the workgroup has {limit}"
            raise c.fault(Fault.LDS_OUT_OF_BOUNDS, buffer, row, detail)
        if kind is not Kind.DIRECT:
            self._count(c, access)
        if self._launch.sanitize and not pattern.empty:
            self._machine.barriers.note_access(c, access)
            self.races.record(access)
        return access

    def _count(self, c: Cohort, access: Access) -> None:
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
        if self._machine.tracing:
            self._machine.traffic[c.sel, 0] += cycles

    def read(self, access: Access) -> np.ndarray:
        return _gather(self._data, access)

    def read_taint(self, access: Access) -> tuple[np.ndarray, Finding] | None:
        """The taint of the bytes that an access reads, if any, and the finding to make of it."""
        if not self._launch.sanitize or access.place in self._clean:
            return None
        taint = _gather(self._taint, access)
        if not taint.any():
            self._note_clean(access)
            return None
        row, lane, byte = np.argwhere(taint)[0].tolist()
        buffer, place = self.describe(
            int(access.pattern.addresses[row, lane]) + access.offset + byte
        )
        detail = f"lane {lane} reads {place}, to which no defined value was written"
        wave = access.pattern.waves[row]
        kind = Fault.UNINITIALIZED_LDS
        return taint, self._machine.finding(kind, buffer, wave, access.instruction, detail)

    def write(self, access: Access, taint: np.ndarray | None = None, rows: Rows = ALL) -> None:
        """Stores `access.values`, for some of its waves."""
        pattern, values = access.pattern, access.values
        assert values is not None
        if pattern.empty:
            return
        offsets, lanes = pattern.flat + access.offset, pattern.active
        if rows is not ALL:
            chosen = np.broadcast_to(np.asarray(rows)[:, None], pattern.addresses.shape)
            offsets = offsets[chosen if lanes is None else chosen[lanes]]
            lanes = chosen if lanes is None else chosen & lanes
        self._data.write(offsets, values if lanes is None else values[lanes])
        if taint is not None:
            self._taint.write(offsets, taint if lanes is None else taint[lanes])
            self._clean.clear()
        elif self._launch.sanitize and access.place not in self._clean:
            self._taint.write(offsets, np.zeros(access.width, np.uint8))
            if rows is ALL:
                self._note_clean(access)

    def _note_clean(self, access: Access) -> None:
        if len(self._clean) >= _CLEAN_PLACES:
            self._clean.clear()
        self._clean.add(access.place)

    def span(self, access: Access) -> Span:
        return Span("LDS", self._data, access.pattern.flat + access.offset, access.pattern.active)


def _gather(memory: Bytes, access: Access) -> np.ndarray:
    pattern, offset, width = access.place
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
