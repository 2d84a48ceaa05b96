"""Rough cycles of a GEMM with any tile, found with nothing compiled.

They only choose what the tuner tries and what a report suggests. A kernel's own estimate always
comes from its machine code.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt
from operator import gt
from typing import NamedTuple

from tilelang_mfma.arch import BANK_BYTES, MAX_VGPRS, SIMDS_PER_CU, WAVE, Arch
from tilelang_mfma.device.formats import Format
from tilelang_mfma.intrinsics.catalogue import INSTRUCTIONS
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.plan import budget
from tilelang_mfma.sim.timing.parameters import PARAMETERS, Parameters

BLOCK = 16
"""The rows and columns of the smallest instruction."""
SIDES = (*range(BLOCK, 128, BLOCK), *range(128, 257, 2 * BLOCK))
WAVES = (1, 2, 4, 8)
STAGES = (2, 3, 4)
_ROW_BYTES = (64, 128, 256, 512, 1024)
_TRIPS_FOR_DEPTH = 4
"""A loop needs this many for each tile that it keeps in flight in registers."""

# Round figures, fitted to the cycle model.
_TRIP = 120
"""Cycles of each trip that go to barriers and loop control."""
_EXPOSED, _ENDS = 0.8, 2.5
"""In latencies of a load: a trip that loads one tile ahead, and a workgroup's start and end."""
_STORE, _ATOMIC = 5, 24
"""Storing an element of C, or adding to one, costs as much as loading this many bytes."""
_OVERLAP = 6
"""A trip takes this norm of its parts' times: a little more than the longest."""
_IN_FLIGHT = 1.5
"""Times the bytes that L1 keeps in flight, beyond which another stage hides nothing."""


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    waves: int
    stages: int
    """0 if the operands are not loaded ahead."""
    parts: int = 1
    """Workgroups that share K."""


@dataclass(frozen=True)
class Sketch:
    arch: Arch
    sizes: tuple[int, int, int]
    """M, N and K."""
    rate: int
    """A compute unit's multiply-adds in a clock."""
    loaded: tuple[float, float]
    """The bytes that are loaded for an element of A, and of B."""
    in_lds: tuple[float, float]
    """The bytes of LDS that one takes."""
    batches: int = 1
    depth: int = BLOCK
    """An instruction's K."""
    shares_k: bool = False
    """Whether waves with no block of their own take a part of K, or repeat the others' work."""

    def workgroups(self, tile: Tile) -> int:
        return self.batches * tile.parts * prod(map(ceil_div, self.sizes[:2], tile))

    def rounds(self, tile: Tile) -> int:
        return ceil_div(self.workgroups(tile), self.arch.compute_units)

    def useful(self, tile: Tile) -> float:
        """The share of the multiply-adds that are neither padding nor repeats."""
        done = self._macs(tile) * self._trips(tile) * self.workgroups(tile)
        return self.batches * prod(self.sizes) / done

    def fits(self, tile: Tile) -> bool:
        """Whether the chip has room for it, and it has work for its waves."""
        return tile.waves <= 2 * _blocks(tile) and self._residents(tile) > 0

    def needs_its_stages(self, tile: Tile) -> bool:
        """More than two pay only in a long loop, of trips too short to hide a load."""
        chip, extra = PARAMETERS[self.arch.name], tile.stages - 2
        return extra <= 0 or (
            self._trips(tile) >= 2 * tile.stages
            and extra * self._fetched(tile) < _IN_FLIGHT * chip.l1_bytes_in_flight
            and extra * prod(tile[:3]) / self.rate < _EXPOSED * chip.memory_latency
        )

    def cycles(self, tile: Tile) -> float:
        """Of one workgroup, divided among those that share its compute unit."""
        chip = PARAMETERS[self.arch.name]
        together = max(1, min(self.rounds(tile), self._residents(tile)))
        busy = min(1, tile.waves * together / SIMDS_PER_CU)
        ahead, skips_lds = self._ahead(tile), any(map(gt, self.loaded, self.in_lds))
        # An operand that skips LDS needs a second tile: the GEMM holds on to the first's registers.
        if ahead > skips_lds:
            loads, alone = load_cycles(chip, self._fetched(tile), together * ahead), _TRIP
        else:
            loads, alone = _streaming(chip, self._fetched(tile)), _TRIP + chip.memory_latency
        times = self._macs(tile) / self.rate / busy, self._lds_cycles(tile) / sqrt(busy), loads
        trip = sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP) + alone / together
        result = min(tile.m, self.sizes[0]) * tile.n * (_STORE if tile.parts == 1 else _ATOMIC)
        ends = _ENDS * chip.memory_latency / together + _streaming(chip, result)
        return self._trips(tile) * trip + ends

    def _trips(self, tile: Tile) -> int:
        return ceil_div(self.sizes[2], tile.k * tile.parts)

    def _own_k(self, tile: Tile) -> int:
        """A wave's part of K."""
        along_k = max(1, tile.waves // _blocks(tile)) if self.shares_k else 1
        return min(tile.k, max(ceil_div(tile.k, along_k), self.depth))

    def _macs(self, tile: Tile) -> int:
        depth = ceil_div(self._own_k(tile), self.depth) * self.depth
        return tile.waves * prod(_share(tile.m, tile.n, tile.waves)) * depth

    def _fetched(self, tile: Tile) -> int:
        """Bytes a trip. Each wave loads its own part of an operand that skips LDS."""
        sides = zip(self.sizes, tile, _share(tile.m, tile.n, tile.waves), self.in_lds, strict=False)
        loaders = tile.waves * self._own_k(tile) // tile.k
        rows = [
            min(size, side) if shared else min(size, side, own) * loaders
            for size, side, own, shared in sides
        ]
        return _bytes(rows, tile.k, self.loaded)

    def _staged(self, tile: Tile) -> int:
        """The registers that one trip's loads land in."""
        return budget.registers([_bytes(tile, tile.k, self.loaded)], 1, tile.waves * WAVE)

    def _ahead(self, tile: Tile) -> int:
        """Tiles in flight."""
        if self._has_rings(tile):
            return tile.stages - 1
        if tile.stages <= 2:
            return min(1, tile.stages)
        room = MAX_VGPRS // 2 // max(1, self._staged(tile)) - 1
        return max(1, min(tile.stages - 1, room, self._trips(tile) // _TRIPS_FOR_DEPTH))

    def _lds_cycles(self, tile: Tile) -> float:
        read = tile.waves * _bytes(
            _share(tile.m, tile.n, tile.waves), self._own_k(tile), self.in_lds
        )
        written = 0 if self._has_rings(tile) else _bytes(tile, tile.k, self.in_lds)
        writing = written / WAVE * PARAMETERS[self.arch.name].lds_write_per_dword
        return (read / self.arch.lds_reads[WIDEST].banks + writing) / BANK_BYTES

    def _residents(self, tile: Tile) -> int:
        """Workgroups that fit a compute unit. Tiles in flight take LDS, or else registers."""
        threads, lds = tile.waves * WAVE, _bytes(tile, tile.k, self.in_lds)
        held = budget.registers(_share(tile.m, tile.n, tile.waves), int(max(4, *self.loaded)), WAVE)
        if (limits := budget.Budget(self.arch, threads)).spilled(held):
            return 0
        if self._has_rings(tile):
            lds *= tile.stages
        else:
            held += max(1, self._ahead(tile)) * self._staged(tile)
        return limits.workgroups(lds, limits.needed(held))

    def _has_rings(self, tile: Tile) -> bool:
        direct = WIDEST in self.arch.direct_to_lds_bytes
        return direct and tile.stages > 1 and self.loaded == self.in_lds


def depths(bits: int) -> set[int]:
    """A tile's choices of K, for operands of this width: powers of two."""
    return {max(BLOCK, row * 8 >> (bits - 1).bit_length()) for row in _ROW_BYTES}


def peak_rate(arch: Arch, a: Format, b: Format) -> int:
    """Multiply-adds that a compute unit can do in a clock. 0 if no instruction takes these."""
    usable = (i for i in INSTRUCTIONS if i.takes(a, b, arch))
    rates = (SIMDS_PER_CU * i.m * i.columns * i.k // i.cycles_on(arch, a, b) for i in usable)
    return max(rates, default=0)


def load_cycles(chip: Parameters, size: float, in_flight: int) -> float:
    """The least that a trip takes to load so many bytes, with this many trips' loads under way."""
    streaming = _streaming(chip, size)
    return max(streaming, (_EXPOSED * chip.memory_latency + streaming / 4) / in_flight)


def _streaming(chip: Parameters, size: float) -> float:
    return size / chip.l1_bytes_in_flight * chip.memory_latency


def _bytes(rows: Sequence[int], k: int, sizes: tuple[float, float]) -> int:
    return int(k * (rows[0] * sizes[0] + rows[1] * sizes[1]))


def _blocks(tile: Tile) -> int:
    return ceil_div(tile.m, BLOCK) * ceil_div(tile.n, BLOCK)


@functools.cache
def _share(m: int, n: int, waves: int) -> tuple[int, int]:
    """A wave's rows and columns of the tile, in the grid of waves with the least padding."""
    grids = ((down, waves // down) for down in range(1, waves + 1) if waves % down == 0)
    shares = ((ceil_div(m, BLOCK * a) * BLOCK, ceil_div(n, BLOCK * b) * BLOCK) for a, b in grids)
    return min(shares, key=lambda share: (prod(share), sum(share)))
