"""Holds a kernel's registers to the waves on each SIMD that its plan demands, or prefers."""

from __future__ import annotations

import re

from tilelang_mfma.arch import REGISTERS_PER_LANE, get_arch

from .listings import FEW_BYTES, Listing, spills_in_a_loop
from .units import Unit

KERNEL = re.compile(
    r"(?P<opening>__global__ void __launch_bounds__\((?P<threads>\d+))\) (?P<name>\w+)\("
)
_DEMAND = re.compile(
    r"(__launch_bounds__\(\d+)(?=\)(?:(?!__global__).)*waves_per_simd<(\d+)>)", re.S
)
_PREFERENCE = re.compile(
    KERNEL.pattern + r"(?=(?:(?!__global__).)*prefers_waves<(?P<waves>\d+)>)", re.S
)
_NEAR = 64
"""Bounds compile time: with so many registers too many for a second wave, a kernel would spill. A
third wave is worth less, and gets a quarter of them."""


def with_launch_bounds(source: str) -> str:
    """Adds the waves that a kernel demands to its launch bounds. One is no bound."""
    return _DEMAND.sub(lambda k: k[1] if k[2] == "1" else f"{k[1]}, {k[2]}", source)


def with_preferred_waves(unit: Unit, source: str, chip: str) -> str:
    """Gives the assembly, generated again where a few registers cost a preferred wave.

    It keeps that result if nothing spills. A second wave is worth a few spills outside loops.
    """
    free = Listing(chip, unit.assembly())
    bounds = {}
    for kernel in _PREFERENCE.finditer(source):
        arch, threads = get_arch(chip), int(kernel["threads"])
        used = free.resources[kernel["name"]].vgpr_count
        most = arch.registers_per_lane(threads, arch.workgroups_per_cu(threads, 0, used) + 1)
        waves = REGISTERS_PER_LANE // most
        if waves <= int(kernel["waves"]) and used - most <= _NEAR / (waves - 1) ** 2:
            bounds[kernel["name"]] = waves
    if not bounds:
        return free.assembly
    held = Listing(chip, unit.assembly(bounds))
    scratch = max(used.private_segment_fixed_size for used in held.resources.values())
    allowed = FEW_BYTES if max(bounds.values()) == 2 else 0
    return (free if scratch > allowed or spills_in_a_loop(held.assembly) else held).assembly
