"""Estimates a GEMM's cycles with any tile by a formula, with nothing compiled.

The formula only ranks tiles, for tuning, advice and the operators. A kernel's own estimate always
comes from its machine code.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod, sqrt
from operator import gt

from tilelang_mfma.arch import BANK_BYTES, SIMDS_PER_CU, WAVE, Arch
from tilelang_mfma.device.formats import Format
from tilelang_mfma.intrinsics.catalogue import INSTRUCTIONS
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.runtime.tuning.tiles import BLOCK, GemmTile, TileSpace, operand_bytes
from tilelang_mfma.sim.timing.parameters import PARAMETERS, Parameters

# Round figures. With them `ops.linear`'s formula is off the time model by 5% on average, and 34% at
# most, on 302 bfloat16 tiles of 36 shapes for gfx942 and gfx950. Its best tile is within 2% of the
# model's on average, and halving or doubling a figure does not better that. The sample does not
# test `_ATOMIC` or `_IN_FLIGHT`.
_LOOP_OVERHEAD = 120
"""Cycles of each iteration that go to barriers and loop control."""
_EXPOSED, _ENDS = 0.8, 2.5
"""In latencies of a load: an iteration that prefetches one tile, and the prologue and epilogue."""
_STORE, _ATOMIC = 5, 24
"""Storing an element of C, or adding to one, costs as much as loading this many bytes."""
_OVERLAP = 6
"""An iteration takes this norm of its MFMA, LDS and load times: a little more than the longest."""
_IN_FLIGHT = 1.5
"""Times the bytes that L1 keeps in flight, beyond which another stage hides nothing."""


@dataclass(frozen=True)
class Sketch(TileSpace):
    """A GEMM on a chip, with what the formula needs to price its tiles."""

    rate: int
    """A compute unit's multiply-adds in a clock."""
    batches: int = 1
    mfma_k: int = BLOCK
    shares_k: bool = False
    """Whether waves with no block of their own take a part of K, or repeat the others' work."""

    def workgroups(self, tile: GemmTile) -> int:
        return self.batches * tile.split_k * prod(map(ceil_div, self.sizes[:2], tile))

    def rounds(self, tile: GemmTile) -> int:
        """Counts the workgroups of the busiest compute unit."""
        return ceil_div(self.workgroups(tile), self.arch.compute_units)

    def useful(self, tile: GemmTile) -> float:
        """Gives the share of the multiply-adds that are neither padding nor repeats."""
        done = self._multiply_adds(tile) * self.iterations(tile) * self.workgroups(tile)
        return self.batches * prod(self.sizes) / done

    def needs_its_waves(self, tile: GemmTile) -> bool:
        """Whether at least half of them have a block of C to themselves."""
        return tile.waves <= 2 * tile.blocks

    def needs_its_stages(self, tile: GemmTile) -> bool:
        """Whether its stages pay. More than two need a long loop of short iterations, and room."""
        chip, extra = PARAMETERS[self.arch.name], tile.stages - 2
        return extra <= 0 or (
            self.iterations(tile) >= 2 * tile.stages
            and extra * self.fetched(tile) < _IN_FLIGHT * chip.l1_bytes_in_flight
            and extra * prod(tile[:3]) / self.rate < _EXPOSED * chip.memory_latency
            and self.footprint(tile).distance > extra
        )

    def cycles(self, tile: GemmTile) -> float:
        """Estimates one workgroup's cycles, divided among those that share its compute unit."""
        chip, (is_direct, distance, occupancy) = PARAMETERS[self.arch.name], self.footprint(tile)
        together = max(1, min(self.rounds(tile), occupancy))
        busy = min(1, tile.waves * together / SIMDS_PER_CU)
        fetched, skips_lds = self.fetched(tile), any(map(gt, self.loaded, self.in_lds))
        # An operand that skips LDS needs a second tile: the GEMM holds on to the first's registers.
        if distance > skips_lds:
            loads, exposed = load_cycles(chip, fetched, together * distance), _LOOP_OVERHEAD
        else:
            loads, exposed = _streaming(chip, fetched), _LOOP_OVERHEAD + chip.memory_latency
        mfma = self._multiply_adds(tile) / self.rate / busy
        times = mfma, self._lds_cycles(tile, is_direct) / sqrt(busy), loads
        iteration = sum(time**_OVERLAP for time in times) ** (1 / _OVERLAP) + exposed / together
        result = min(tile.m, self.sizes[0]) * tile.n * (_STORE if tile.split_k == 1 else _ATOMIC)
        ends = _ENDS * chip.memory_latency / together + _streaming(chip, result)
        return self.iterations(tile) * iteration + ends

    def _k_per_wave(self, tile: GemmTile) -> int:
        along_k = max(1, tile.waves // tile.blocks) if self.shares_k else 1
        return min(tile.k, max(ceil_div(tile.k, along_k), self.mfma_k))

    def _multiply_adds(self, tile: GemmTile) -> int:
        k = ceil_div(self._k_per_wave(tile), self.mfma_k) * self.mfma_k
        return tile.waves * prod(tile.per_wave) * k

    def fetched(self, tile: GemmTile) -> int:
        """Counts an iteration's bytes. Each wave loads its own part of an operand not in LDS."""
        sides = zip(self.sizes, tile, tile.per_wave, self.in_lds, strict=False)
        loaders = tile.waves * self._k_per_wave(tile) // tile.k
        rows = [
            min(size, side) if shared else min(size, side, own) * loaders
            for size, side, own, shared in sides
        ]
        return operand_bytes(rows, tile.k, self.loaded)

    def _lds_cycles(self, tile: GemmTile, is_direct: bool) -> float:
        read = tile.waves * operand_bytes(tile.per_wave, self._k_per_wave(tile), self.in_lds)
        written = 0 if is_direct else operand_bytes(tile, tile.k, self.in_lds)
        writing = written / WAVE * PARAMETERS[self.arch.name].lds_write_per_dword
        return (read / self.arch.lds_reads[WIDEST].banks + writing) / BANK_BYTES


def peak_rate(arch: Arch, a: Format, b: Format) -> int:
    """Gives a compute unit's multiply-adds in a clock, or 0 if no instruction takes these."""
    usable = (i for i in INSTRUCTIONS if i.takes(a, b, arch))
    rates = (SIMDS_PER_CU * i.m * i.columns * i.k // i.cycles_on(arch, a, b) for i in usable)
    return max(rates, default=0)


def load_cycles(chip: Parameters, size: float, in_flight: int) -> float:
    """Gives the least cycles to load an iteration's bytes, with so many such loads in flight."""
    streaming = _streaming(chip, size)
    return max(streaming, (_EXPOSED * chip.memory_latency + streaming / 4) / in_flight)


def _streaming(chip: Parameters, size: float) -> float:
    return size / chip.l1_bytes_in_flight * chip.memory_latency
