"""The chips, as frozen records. Every other module takes its hardware facts from here."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal

WAVE = 64
"""Lanes in a wave."""

MAX_THREADS = 1024
"""Threads in the largest workgroup."""

SIMDS_PER_CU = 4
MAX_WAVES_PER_SIMD = 8
REGISTERS_PER_LANE = 512
"""VGPRs and AGPRs together, shared by the waves on one SIMD."""

_REGISTER_GRANULE = 8
MAX_VGPRS = 256
BANK_BYTES = 4
CACHE_LINE_BYTES = 128
ALIGNMENT = 4
"""Scalar loads, and loads straight into LDS, are defined only at multiples of this many bytes."""
LDS_LATENCY = 128
"""Cycles from issuing a read to using it, with the queue busy."""
MEMORY_LATENCY = 1024
"""Cycles from issuing a load from global memory to using it."""
BYTES_IN_FLIGHT = 32 * 1024
"""The most bytes of outstanding loads that a compute unit can have."""
ISSUE_CYCLES = 4
"""Cycles between two instructions of a wave. A plain vector instruction takes as long."""


@dataclass(frozen=True)
class Pace:
    """The costs on a SIMD's vector unit that the scheduler uses. The cycle model has its own."""

    mfma_hold: int = 4
    """Cycles for which an MFMA blocks the issue of vector instructions."""
    transcendental: int = 16
    packs_beside_mfma: bool = True
    """Whether a packed float32 instruction can run during an MFMA."""
    across_lanes: int = LDS_LATENCY
    """Cycles until a value has come from the wave's other half."""
    narrowing: Mapping[str, float] = field(
        default_factory=lambda: {"float16": 1.5, "bfloat16": 5.5}, compare=False
    )
    """Instructions that it takes to round one float32 to each of these types."""


@dataclass(frozen=True)
class LdsPhases:
    """How the LDS serves one kind of access: a group of lanes at a time.

    A group costs as many cycles as the most distinct dwords that it wants from one bank.
    """

    groups: tuple[tuple[int, ...], ...]
    banks: int

    def __post_init__(self) -> None:
        if sorted(lane for group in self.groups for lane in group) != list(range(WAVE)):
            raise ValueError(f"LDS lane groups must hold each lane once, got {self.groups}")


def _runs(length: int, banks: int) -> LdsPhases:
    starts = range(0, WAVE, length)
    return LdsPhases(tuple(tuple(range(start, start + length)) for start in starts), banks)


def _quads(*groups: tuple[int, ...], banks: int) -> LdsPhases:
    """Builds lane groups from the first lane of each quad. The upper half-wave repeats them."""
    return LdsPhases(
        tuple(
            tuple(half + quad + lane for quad in group for lane in range(4))
            for half in (0, WAVE // 2)
            for group in groups
        ),
        banks,
    )


@dataclass(frozen=True)
class Arch:
    """One CDNA chip, in one product. `ARCHS` holds each chip's default product."""

    name: str
    product: str
    compute_units: int
    xcds: int
    peak_ghz: float
    memory_tb_per_s: float
    l1_bytes: int
    """The vector cache of each compute unit."""
    l2_bytes: int
    """The cache of each XCD."""
    last_level_bytes: int
    """The cache that all XCDs share, or 0 where there is none."""
    lds_bytes: int
    lds_granule: int
    """LDS is allocated in multiples of this many bytes."""
    lds_reads: Mapping[int, LdsPhases] = field(compare=False, repr=False)
    """By bytes per lane. Narrower accesses behave as 4 bytes, and transposed reads as 8."""
    lds_writes: Mapping[int, LdsPhases] = field(compare=False, repr=False)
    fp8: Literal["fnuz", "ocp"] | None
    """The fp8 encoding that the matrix cores and the conversion instructions use."""
    direct_to_lds_bytes: tuple[int, ...]
    """Bytes per lane that a load can move from global memory straight into LDS, with no gaps."""
    transposed_reads: bool
    pace: Pace = Pace()
    forwards_across_opcodes: bool = False
    """Whether an MFMA can add at once to the result of another opcode that takes as long."""
    faulty_packed_selects: bool = False
    """Whether some `op_sel` make packed float32 arithmetic wrong: see `toolchain/packed_f32.py`."""

    def with_compute_units(self, count: int | None) -> Arch:
        """Returns this chip in the product that has this many compute units. None keeps this one.

        A count that no known product has is taken for a partition of one: see `_product`.
        """
        if count is None:
            return self
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ValueError(
                f"compute_units is {count!r}: give a whole number above 0, such as the device's "
                f"multi_processor_count, or None for the {self.product}'s {self.compute_units}"
            )
        return self if count == self.compute_units else _product(self.name, int(count))

    def waves_per_simd(self, vgprs: int, agprs: int = 0) -> int:
        """Returns the occupancy: how many waves with this many registers fit on one SIMD."""
        total = _round_up(_round_up(vgprs, 4) + agprs, _REGISTER_GRANULE)
        return min(MAX_WAVES_PER_SIMD, REGISTERS_PER_LANE // max(total, 1))

    def registers_per_lane(self, threads: int, workgroups: int = 1) -> int:
        """Returns a lane's register limit, if this many workgroups share a compute unit."""
        waves = -(-workgroups * -(-threads // WAVE) // SIMDS_PER_CU)
        return REGISTERS_PER_LANE // waves // _REGISTER_GRANULE * _REGISTER_GRANULE

    def lds_per_workgroup(self, workgroups: int) -> int:
        """Returns a workgroup's limit of LDS bytes, if this many share a compute unit."""
        return self.lds_bytes // workgroups // self.lds_granule * self.lds_granule

    def workgroups_per_cu(self, threads: int, lds_bytes: int, vgprs: int, agprs: int = 0) -> int:
        """Returns the occupancy: how many such workgroups one compute unit holds at a time."""
        waves = -(-threads // WAVE)
        fit = self.waves_per_simd(vgprs, agprs) * SIMDS_PER_CU // waves
        if lds_bytes:
            fit = min(fit, self.lds_bytes // _round_up(lds_bytes, self.lds_granule))
        return fit


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


_WRITES = MappingProxyType({4: _runs(32, 32), 8: _runs(16, 32), 16: _runs(8, 32)})
_READS_32_BANKS = MappingProxyType(
    {4: _runs(32, 32), 8: _runs(16, 32), 16: _quads((0, 20), (4, 16), (8, 28), (12, 24), banks=32)}
)
# Sources disagree on gfx950's 4-byte reads: one group on 64 banks, or two on 32.
_READS_64_BANKS = MappingProxyType(
    {4: _runs(64, 64), 8: _runs(32, 64), 16: _quads((0, 12, 20, 24), (4, 8, 16, 28), banks=64)}
)

GFX90A = Arch(
    name="gfx90a",
    product="MI250X",
    compute_units=110,
    xcds=1,
    peak_ghz=1.7,
    memory_tb_per_s=1.6,
    l1_bytes=16 * 1024,
    l2_bytes=8 * 2**20,
    last_level_bytes=0,
    lds_bytes=64 * 1024,
    lds_granule=512,
    lds_reads=_READS_32_BANKS,  # No measurement is published: assumed to be gfx942's.
    lds_writes=_WRITES,
    fp8=None,
    direct_to_lds_bytes=(4,),
    transposed_reads=False,
    forwards_across_opcodes=True,
)
GFX942 = Arch(
    name="gfx942",
    product="MI300X",
    compute_units=304,
    xcds=8,
    peak_ghz=2.1,
    memory_tb_per_s=5.3,
    l1_bytes=32 * 1024,
    l2_bytes=4 * 2**20,
    last_level_bytes=256 * 2**20,
    lds_bytes=64 * 1024,
    lds_granule=512,
    lds_reads=_READS_32_BANKS,
    lds_writes=_WRITES,
    fp8="fnuz",
    direct_to_lds_bytes=(4,),
    transposed_reads=False,
)
GFX950 = Arch(
    name="gfx950",
    product="MI355X",
    compute_units=256,
    xcds=8,
    peak_ghz=2.4,
    memory_tb_per_s=8.0,
    l1_bytes=32 * 1024,
    l2_bytes=4 * 2**20,
    last_level_bytes=256 * 2**20,
    lds_bytes=160 * 1024,
    lds_granule=1280,
    lds_reads=_READS_64_BANKS,
    lds_writes=_WRITES,
    fp8="ocp",
    direct_to_lds_bytes=(4, 16),
    transposed_reads=True,
    pace=Pace(8, 8, False, 8, {"float16": 0.5, "bfloat16": 0.5}),
    faulty_packed_selects=True,
)

ARCHS: Mapping[str, Arch] = MappingProxyType({a.name: a for a in (GFX90A, GFX942, GFX950)})

# Products with one count share a record: the MI325X has the MI300X's, the MI350X the MI355X's, and
# one die of an MI250 the MI210's. Counts and caches are from ROCm's table of GPU specifications.
PRODUCTS = (
    *ARCHS.values(),
    replace(GFX90A, product="MI210", compute_units=104),
    replace(GFX942, product="MI300A", compute_units=228, xcds=6),
    # That table has no MI308X. Its count, clock and caches are from a user's `rocminfo`, and others
    # run it at 1.8 GHz. Unconfirmed: the XCDs and the bandwidth, which are from users' notes.
    replace(GFX942, product="MI308X", compute_units=80, xcds=4, peak_ghz=1.42),
)


@functools.cache
def _product(chip: str, count: int) -> Arch:
    """Finds the product with this many compute units, or else describes a partition of one.

    A partition is whole XCDs, with their share of the bandwidth and of the last-level cache. They
    are those of the first product whose XCDs add up to the count, or else the default product's.
    """
    known = [arch for arch in PRODUCTS if arch.name == chip]
    if exact := [arch for arch in known if arch.compute_units == count]:
        return exact[0]
    larger = (arch for arch in known if arch.compute_units > count)
    whole = next((a for a in larger if count * a.xcds % a.compute_units == 0), known[0])
    xcds = min(whole.xcds, -(-count * whole.xcds // whole.compute_units))
    return replace(
        whole,
        product=f"{whole.product} with {count} compute unit{'s' * (count > 1)}",
        compute_units=count,
        xcds=xcds,
        memory_tb_per_s=whole.memory_tb_per_s * xcds / whole.xcds,
        last_level_bytes=whole.last_level_bytes * xcds // whole.xcds,
    )


def find_arch(mcpu: str) -> Arch | None:
    """Looks up a name such as `gfx942:sramecc+:xnack-`. Returns None for an unsupported chip."""
    return ARCHS.get(mcpu.partition(":")[0].strip().lower())


def get_arch(mcpu: str | Arch) -> Arch:
    """Looks up a chip as `find_arch` does, but raises for an unsupported one."""
    arch = mcpu if isinstance(mcpu, Arch) else find_arch(str(mcpu))
    if arch is None:
        raise ValueError(f"{mcpu!r} is not a chip with MFMA support here: use {', '.join(ARCHS)}")
    return arch


def target_model(arch: Arch) -> str:
    """Writes the `model` by which a TVM target names a product. It has no field for the count."""
    return f"{arch.name}-{arch.compute_units}cu"


def modelled_units(attrs: Mapping[str, Any]) -> int | None:
    """Reads the count from a target's attributes, if their `model` is one of their own chip."""
    chip = re.escape(str(attrs.get("mcpu")).partition(":")[0])
    match = re.fullmatch(rf"{chip}-(\d+)cu", str(attrs.get("model")))
    return int(match[1]) if match else None


def target_arch(attrs: Mapping[str, Any]) -> Arch:
    """Returns the chip and product that a target's attributes name."""
    return get_arch(str(attrs["mcpu"])).with_compute_units(modelled_units(attrs))
