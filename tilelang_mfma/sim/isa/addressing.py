"""Where a vector memory instruction's lanes point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.errors import Fault
from tilelang_mfma.sim.isa.operands import Decoder, Reader
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.memory import PRIVATE_BASE, SCRATCH_FLAG, SHARED_BASE, first_lane

Array = np.ndarray


class AddressSpace(Enum):
    GLOBAL = auto()
    LDS = auto()
    SCRATCH = auto()


class Segment(NamedTuple):
    """Bytes `start` to `start + width` of the access, for the lanes in `active` (None: all)."""

    space: AddressSpace
    addresses: Array
    active: Array | None
    start: int
    width: int


Locate = Callable[[Cohort], list[Segment]]


def _signed(d: Decoder, operand: str, kind: str) -> Reader:
    """An address operand as int64, where `off` is zero."""
    read = d.bits("0" if operand == "off" else operand, kind, steer=True)
    if kind == "u64":
        return lambda c: read(c).view(np.int64)
    return lambda c: read(c).view(np.int32 if kind == "i32" else np.uint32).astype(np.int64)


def _global(d: Decoder, operands: Sequence[str], width: int) -> Locate:
    vector, scalar = operands
    lanes, base = _signed(d, vector, "u64" if scalar == "off" else "u32"), _signed(d, scalar, "u64")
    offset = d.modifiers.get("offset", 0)
    return lambda c: [Segment(AddressSpace.GLOBAL, lanes(c) + (base(c) + offset), c.mask, 0, width)]


def _scratch(d: Decoder, operands: Sequence[str], width: int) -> Locate:
    lanes, base = (_signed(d, operand, "i32") for operand in operands)
    offset = d.modifiers.get("offset", 0)
    return lambda c: [
        Segment(AddressSpace.SCRATCH, c.spread(lanes(c) + base(c) + offset), c.mask, 0, width)
    ]


def _flat(d: Decoder, operands: Sequence[str], width: int) -> Locate:
    pointers, offset = _signed(d, operands[0], "u64"), d.modifiers.get("offset", 0)

    def locate(c: Cohort) -> list[Segment]:
        addresses = pointers(c) + offset
        shared, private = (addresses >> 32 == base >> 32 for base in (SHARED_BASE, PRIVATE_BASE))
        spaces = [
            (AddressSpace.GLOBAL, addresses, ~shared & ~private),
            (AddressSpace.LDS, addresses - SHARED_BASE, shared),
            (AddressSpace.SCRATCH, addresses - PRIVATE_BASE, private),
        ]
        segments = [Segment(space, at, lanes & c.active, 0, width) for space, at, lanes in spaces]
        return [segment for segment in segments if np.any(segment.active)]

    return locate


def _buffer(d: Decoder, operands: Sequence[str], width: int) -> Locate:
    return (_structured if "idxen" in d.modifiers else _raw)(d, operands, width)


def _descriptors(d: Decoder, operand: str) -> Callable[[Cohort], tuple[Array, Array]]:
    """Reads each wave's four words, and the base address in them."""
    first = d.use(operand, steer=True).first

    def read(c: Cohort) -> tuple[Array, Array]:
        words = c.s[c.sel, first : first + 4].astype(np.int64)
        if words[0, 1] >> 31 and not words[0, 3] & SCRATCH_FLAG:
            raise d.unsupported("a swizzled buffer")
        return words, words[:, :1] | (words[:, 1:2] & 0xFFFF) << 32

    return read


def _structured(d: Decoder, operands: Sequence[str], width: int) -> Locate:
    """An array of records: lanes whose index is not below `num_records` are left out."""
    vector, descriptor, scalar = operands
    first, read_descriptors = d.use(vector).first, _descriptors(d, descriptor)
    read_index, read_offset, read_soffset = (
        _signed(d, operand, "u32")
        for operand in (f"v{first}", f"v{first + 1}" if "offen" in d.modifiers else "off", scalar)
    )
    constant = d.modifiers.get("offset", 0)

    def locate(c: Cohort) -> list[Segment]:
        (words, base), index = read_descriptors(c), read_index(c)
        stride = words[:, 1:2] >> 16 & 0x3FFF
        addresses = base + read_soffset(c) + index * stride + read_offset(c) + constant
        return [
            Segment(AddressSpace.GLOBAL, addresses, c.active & (index < words[:, 2:3]), 0, width)
        ]

    return locate


def _raw(d: Decoder, operands: Sequence[str], width: int) -> Locate:
    """An array of bytes: dwords that do not end within `num_records` are left out."""
    vector, descriptor, scalar = operands
    read_descriptors = _descriptors(d, descriptor)
    lanes = d.bits("0" if vector == "off" else vector, steer=True)
    read_soffset, constant = _signed(d, scalar, "u32"), d.modifiers.get("offset", 0)
    unit = min(width, 4)

    def locate(c: Cohort) -> list[Segment]:
        words, base = read_descriptors(c)
        offsets, soffset = c.spread((lanes(c) + constant).astype(np.int64)), read_soffset(c)
        if words[0, 3] & SCRATCH_FLAG:  # Here the base and soffset count a whole wave's bytes.
            return [
                Segment(AddressSpace.SCRATCH, offsets + (base + soffset) // WAVE, c.mask, 0, width)
            ]
        addresses, last = offsets + (base + soffset), words[:, 2:3] - soffset - width
        fits = offsets <= last
        if fits.all():
            return [Segment(AddressSpace.GLOBAL, addresses, c.mask, 0, width)]
        active, room = c.active, words[:, 2:3] - offsets
        counted, ignored = (np.clip(n, 0, width) // unit for n in (room - soffset, room))
        if c.machine.launch.sanitize and ((counted != ignored) & active).any():
            row, lane = first_lane(counted != ignored, active)
            detail = (
                f"lane {lane} is out of range only if soffset counts, and chips may differ on "
                "that: put the whole offset in the VGPR"
            )
            raise c.fault(
                Fault.SOFFSET_RANGE, c.machine.memory.name(int(base[row, 0])), row, detail
            )
        if not (active & ~fits & (counted > 0)).any():
            return [Segment(AddressSpace.GLOBAL, addresses, active & fits, 0, width)]
        return [
            Segment(
                AddressSpace.GLOBAL, addresses + n * unit, active & (counted > n), n * unit, unit
            )
            for n in range(width // unit)
        ]

    return locate


MODES = {"global": _global, "flat": _flat, "scratch": _scratch, "buffer": _buffer}
