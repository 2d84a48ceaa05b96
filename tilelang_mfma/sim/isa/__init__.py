"""The instruction set. Each module has a `TABLE` from mnemonics to decoders.

A decoder turns an instruction into a closure that executes it for a cohort of waves. That happens
when the instruction is first reached, and kernels with the same line share the result.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tilelang_mfma.arch import Arch
from tilelang_mfma.sim.errors import UnsupportedInstruction
from tilelang_mfma.sim.isa import (
    control,
    convert,
    dpp,
    ds,
    indexing,
    lanes,
    mfma,
    packed,
    scalar,
    vector,
    vmem,
)
from tilelang_mfma.sim.isa.alu import Table
from tilelang_mfma.sim.isa.operands import Decoder, Op
from tilelang_mfma.sim.program import Instruction, Kernel
from tilelang_mfma.sim.sanitizer.hazards import Hazard, HazardCheck

if TYPE_CHECKING:
    from tilelang_mfma.sim.machine import Cohort

TABLE: Table = {
    mnemonic: decoder
    for module in (control, convert, ds, lanes, mfma, packed, scalar, vector, vmem)
    for mnemonic, decoder in module.TABLE.items()
}

_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp)$")
_MODIFIER = re.compile(
    r"(vm|lgkm|exp)cnt|offset[01]?|offen|idxen|lds|glc|slc|scc|sc[01]|nt|clamp|mul|div|bitop3|cbsz"
    r"|abid|blgp|op_sel(_hi)?|neg(_lo|_hi)?|(src[01]|dst)_sel|dst_unused|(row|bank)_mask"
    r"|bound_ctrl|" + "|".join(dpp.SOURCES)
)
_SHARED_OPS = 1 << 15
_shared: dict[tuple[str, str], Op] = {}


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and not value.startswith("swizzle(")


def decode(instruction: Instruction, arch: Arch) -> Op:
    key = instruction.text, arch.name
    if key not in _shared:
        build = TABLE.get(_ENCODING.sub("", instruction.mnemonic))
        if build is None:
            raise UnsupportedInstruction(instruction)
        for name, value in instruction.modifiers.items():
            if not _MODIFIER.fullmatch(name) or (name.startswith("offset") and _is_formula(value)):
                raise UnsupportedInstruction(instruction, f"the modifier {name} as it is written")
        if len(_shared) >= _SHARED_OPS:
            _shared.clear()
        d = Decoder(instruction, arch)
        _shared[key] = d.finish(build(d))
    return _shared[key]


def hazards(kernel: Kernel) -> dict[Instruction, Hazard]:
    """The sanitizer's hazards on every path through a kernel, without running it."""
    check = HazardCheck(kernel, decode)
    return {each: found for at, each in enumerate(kernel.instructions) if (found := check.at(at))}


class Code:
    """A kernel's instructions, decoded as they are reached."""

    def __init__(self, kernel: Kernel, sanitize: bool) -> None:
        self._instructions, self._arch = kernel.instructions, kernel.arch
        self._hazards = HazardCheck(kernel, decode) if sanitize else None
        self._indexed = indexing.modes(kernel.instructions)
        self.ops: list[Op | None] = [None] * len(kernel.instructions)

    def decode(self, index: int) -> Op:
        instruction = self._instructions[index]
        if index in self._indexed:
            d = Decoder(instruction, self._arch)
            op = d.finish(indexing.indexed(d, self._indexed[index], decode))
        else:
            op = decode(instruction, self._arch)
        if hazard := self._hazards and self._hazards.at(index):
            kind, name, detail = hazard

            def report(c: Cohort) -> None:
                raise c.fault(kind, name, 0, detail)

            op = replace(op, run=report)
        self.ops[index] = op
        return op


_codes: WeakKeyDictionary[Kernel, dict[bool, Code]] = WeakKeyDictionary()


def code_for(kernel: Kernel, sanitize: bool) -> Code:
    codes = _codes.setdefault(kernel, {})
    if sanitize not in codes:
        codes[sanitize] = Code(kernel, sanitize)
    return codes[sanitize]
