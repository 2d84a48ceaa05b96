"""One numbering for all registers, so that a set of them is one integer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilelang_mfma.arch import MAX_VGPRS, REGISTERS_PER_LANE
from tilelang_mfma.sim.program import EXEC, M0, VCC, Register

SCC, MODE = 128, 129
"""Kept after the scalar registers, and handled like them."""
SCALAR_REGISTERS = 130
FIRST_SCALAR = REGISTERS_PER_LANE
_SPECIAL = {VCC: "vcc", M0: "m0", EXEC: "exec"}
_FIRST = {"v": 0, "a": MAX_VGPRS, "s": FIRST_SCALAR}


@dataclass(frozen=True, slots=True)
class RegisterUse:
    """The registers that an instruction uses, as bit sets."""

    reads: int
    writes: int
    touches: int
    steers: int
    """The registers that choose an address or a branch."""
    counters: tuple[str, ...]
    """The wait counters in which its writes keep their order."""
    moves_data: bool
    """Whether it accesses memory, and so passes taint along itself."""


def number(register: Register) -> int:
    """The number of a run's first register. For vector registers it is the row of `Batch.v`."""
    return _FIRST[register.file] + register.first


def bit_set(register: Register) -> int:
    return (1 << register.size) - 1 << number(register)


def members(registers: int) -> Iterator[int]:
    while registers:
        lowest = registers & -registers
        yield lowest.bit_length() - 1
        registers ^= lowest


def name(registers: int) -> str:
    """The name of a set's first register."""
    first = next(members(registers))
    if first - FIRST_SCALAR in _SPECIAL:
        return _SPECIAL[first - FIRST_SCALAR]
    file = max((file for file in _FIRST if _FIRST[file] <= first), key=_FIRST.__getitem__)
    return f"{file}{first - _FIRST[file]}"


EXEC_BITS = bit_set(Register("s", EXEC, 2))
VECTOR_BITS = (1 << FIRST_SCALAR) - 1
