"""Vector instructions between `s_set_gpr_idx_on` and `s_set_gpr_idx_off`.

The low byte of M0 is added to the vector registers of the operands that the mode names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tilelang_mfma.arch import MAX_VGPRS, Arch
from tilelang_mfma.sim.isa.operands import Decoder, Execute, Op
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.program import Instruction, register

_PLACES = ("DST", "SRC0", "SRC1", "SRC2")
_IRREGULAR = re.compile(r"_co_|scale|mad_[iu]64|rev|mac|ma[ad]?[am]k|swap|mfma")
"""The operands of these are not printed in that order, or are indexed by rules of their own."""


def modes(instructions: Sequence[Instruction]) -> dict[int, str]:
    """The indexing mode of each vector instruction that runs with one."""
    found, mode = {}, ""
    for index, instruction in enumerate(instructions):
        if instruction.mnemonic in ("s_set_gpr_idx_on", "s_set_gpr_idx_off"):
            mode = "".join(instruction.operands[1:])
        elif mode and instruction.mnemonic.startswith("v_"):
            found[index] = mode
    return found


def indexed(d: Decoder, mode: str, decode: Callable[[Instruction, Arch], Op]) -> Execute:
    """Groups the waves by index, and runs the instruction with its registers moved by that."""
    if _IRREGULAR.search(d.instruction.mnemonic):
        raise d.unsupported("register indexing")
    d.moves_data = True  # The plain instruction passes taint along.
    m0 = d.bits("m0", steer=True)

    @cache
    def plain(index: int) -> Op:
        operands = list(d.operands)
        for n, place in enumerate(_PLACES[: len(operands)]):
            if place in mode:
                operands[n] = _moved(d, operands[n], index)
        text = f"{d.instruction.text} ; {mode} + {index}"
        return decode(replace(d.instruction, operands=tuple(operands), text=text), d.arch)

    def run(c: Cohort) -> None:
        indices = m0(c)[:, 0] & 0xFF
        for index in np.unique(indices).tolist():
            plain(index).run_watched(Cohort(c.machine, c.waves[indices == index], c.pc))
        c.load_exec()

    return run


def _moved(d: Decoder, operand: str, index: int) -> str:
    found = register(operand)
    if found is None or found.file == "s":
        return operand
    first = found.first + index
    if first + found.size > MAX_VGPRS:
        raise d.unsupported(f"the index {index}, which is past the last register,")
    return re.sub(r"[va](\d+|\[.*\])", f"{found.file}[{first}:{first + found.size - 1}]", operand)
