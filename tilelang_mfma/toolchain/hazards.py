"""The table of hazards: how many wait states one instruction needs after another.

The figures are those of the CDNA3 and CDNA4 ISA guides' two tables of required wait states, and of
LLVM's `GCNHazardRecognizer`, which is the source for gfx90a. `docs/simulator.md` lists where our
LLVM falls short of them. Soft clauses under XNACK are left to LLVM.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tilelang_mfma.arch import ARCHS, WAVE

from .machine_code import EXEC, HARDWARE, M0, SCALARS, VCC, VECTORS, AsmInstruction


class Rule(NamedTuple):
    """A hazard between two kinds of instruction, whose named fields share one of `registers`."""

    earlier: str
    earlier_field: str
    later: str
    later_field: str
    registers: int
    states: tuple[int, ...]
    """For each chip, in the order of `ARCHS`."""


RULES = (
    Rule("hardware", "writes", "hardware", "reads", HARDWARE, (2, 2, 2)),
    Rule("salu", "writes", "takes m0", "reads", M0, (1, 1, 1)),
    Rule("valu", "writes", "vmem", "inputs", SCALARS, (5, 5, 5)),
    Rule("valu", "writes", "valu", "reads", SCALARS, (0, 2, 2)),
    Rule("valu", "writes", "tests for zero", "reads", VCC | EXEC, (5, 5, 5)),
    Rule("valu", "writes", "div_fmas", "reads", VCC, (4, 4, 4)),
    Rule("valu", "writes", "lane", "lane_select", SCALARS, (4, 4, 4)),
    Rule("valu", "writes", "lane", "lanes", EXEC, (0, 4, 4)),
    Rule("valu", "writes", "lane", "factors", VECTORS, (0, 1, 1)),
    Rule("valu", "writes", "dpp", "reads", VECTORS, (2, 2, 2)),
    Rule("valu", "writes", "dpp", "lanes", EXEC, (5, 5, 5)),
    Rule("valu", "writes", "permlane", "reads", VECTORS, (0, 0, 2)),
    Rule("valu", "writes", "permlane", "lanes", EXEC, (0, 0, 4)),
    Rule("valu", "writes", "mfma", "lanes", EXEC, (4, 4, 4)),
    Rule("plain valu", "writes", "mfma", "reads", VECTORS, (2, 2, 2)),
    Rule("transcendental", "writes", "not transcendental", "reads", VECTORS, (0, 1, 1)),
    Rule("partial", "writes", "valu", "touches", VECTORS, (0, 1, 1)),
    Rule("store", "late", "valu", "writes", VECTORS, (1, 2, 2)),
    Rule("store by soffset", "late", "valu", "writes", VECTORS, (0, 1, 1)),
    Rule("dgemm", "lanes", "f64 fma", "lanes", EXEC, (2, 2, 2)),
)
_AFTER_DOT = 3
"""Wait states before any use of a dot product's result, except as the same opcode's addend."""
_ACROSS_DGEMM = {"gfx90a": 2}
"""Wait states from a VALU's result to a memory access, where a DGEMM defeats the interlock."""


class MfmaWaitStates(NamedTuple):
    """The wait states between an MFMA and each later use of its result."""

    unit: str
    """`xdl`, or `sgemm` and `dgemm` for the f32 and f64 operands that the VALU multiplies."""
    chain: object
    """A result is forwarded whole to the C of an MFMA in which this is equal."""
    forwarded: int
    as_addend: dict[str, int]
    """Before any other use as C, by the later MFMA's unit."""
    read: int
    """Before a VALU reads it, or an MFMA as A or B."""
    stored: int
    overwritten: int
    addend_overwritten: int
    """Before its own C may change."""


_SHAPE = re.compile(r"_(\d+)x\d+x\d+_?(?:\d+b_)?(\w+)")


def _mfma(instruction: AsmInstruction, chip: str) -> MfmaWaitStates:
    return _mfma_of(instruction.opcode, *map(int.bit_count, instruction.operands[:3]), chip)


@cache
def _mfma_of(opcode: str, d: int, a: int, b: int, chip: str) -> MfmaWaitStates:
    """Derives an MFMA's wait states from its opcode and the register counts of D, A and B."""
    rows, operands = _SHAPE.findall(opcode)[0]
    size, is_gfx90a, is_gfx950 = int(rows), chip == "gfx90a", chip == "gfx950"
    if operands == "f64":
        if size == 4:
            return MfmaWaitStates("dgemm", size, 4, _by_unit(0, 4 * (not is_gfx90a), 4), 6, 9, 6, 0)
        overlap, read = (17, 19) if is_gfx950 else (9, 11)
        return MfmaWaitStates(
            "dgemm", size, 0, _by_unit(0, overlap * (not is_gfx90a), overlap), read, 18, 11, 0
        )

    # A pass is four clocks. From gfx942 on, one block of narrow numbers takes half as many.
    is_slow = is_gfx90a or operands == "f32" or d * WAVE > size**2
    has_bytes = operands == "f8f6f4" and max(a, b) == 8
    passes = size // 2 if is_slow or has_bytes else size // 4
    if is_gfx90a:
        done, overlaps = passes + 3, _by_unit(passes, passes, passes + 1)
        return MfmaWaitStates("xdl", passes, 0, overlaps, done, done, done, passes - 1)
    chain, forwarded = (opcode.replace("_", ""), a, b), 2 * (passes == 2)
    if operands == "f32":
        done, overlaps = passes + 2, _by_unit(passes * (not is_gfx950), passes, passes)
        return MfmaWaitStates("sgemm", chain, forwarded, overlaps, done, done, done, 0)
    longer = is_gfx950 and passes > 2
    done, overlap = passes + 3 + longer, passes + 1 + longer
    overlaps = _by_unit(passes + 1 + is_gfx950, overlap, overlap)
    return MfmaWaitStates("xdl", chain, forwarded, overlaps, done, done, done, passes - 1)


def _by_unit(xdl: int, sgemm: int, dgemm: int) -> dict[str, int]:
    return {"xdl": xdl, "sgemm": sgemm, "dgemm": dgemm}


@dataclass(frozen=True)
class Hazards:
    """The table for one chip."""

    chip: str

    def reach(self, earlier: AsmInstruction) -> int:
        """Returns the most wait states that any instruction can need after this one."""
        if "mfma" in earlier.kinds:
            mfma = _mfma(earlier, self.chip)
            return max(mfma.read, mfma.stored)
        exposed = earlier.writes | earlier.late
        files = VECTORS * bool(exposed & VECTORS) | ~VECTORS * bool(exposed & ~VECTORS)
        return _reach(earlier.kinds, files, self.chip)

    def between(
        self, earlier: AsmInstruction, later: AsmInstruction, follower: AsmInstruction
    ) -> int:
        """Returns the wait states that `later` needs. `follower` comes straight after `earlier`."""
        needed = 0
        for rule, states in _rules(earlier.kinds, later.kinds, self.chip):
            shared = getattr(earlier, rule.earlier_field) & getattr(later, rule.later_field)
            if shared & rule.registers and states > needed:
                needed = states
        if not (earlier.writes | earlier.late) & (later.reads | later.writes) & VECTORS:
            return needed
        return max([needed, *self._of_matrix_cores(earlier, later, follower)])

    def _of_matrix_cores(
        self, earlier: AsmInstruction, later: AsmInstruction, follower: AsmInstruction
    ) -> Iterator[int]:
        result = earlier.writes & VECTORS
        is_read = result & later.reads
        if "dgemm" in follower.kinds and "valu" in earlier.kinds and "memory" in later.kinds:
            yield _ACROSS_DGEMM.get(self.chip, 0) if is_read else 0
        if "dot" in earlier.kinds:
            used = later.factors if later.opcode == earlier.opcode else later.touches
            yield _AFTER_DOT if result & used else 0
        if "mfma" not in earlier.kinds:
            return
        first = _mfma(earlier, self.chip)
        if "mfma" in later.kinds:
            second = _mfma(later, self.chip)
            if result == later.addend and (first.unit, first.chain) == (second.unit, second.chain):
                yield first.forwarded
            elif result & later.addend:
                yield first.as_addend[second.unit]
            yield first.read if result & later.factors else 0
            return
        if is_read:
            yield first.stored if "memory" in later.kinds else first.read
        yield first.overwritten if result & later.writes else 0
        yield first.addend_overwritten if earlier.late & later.writes else 0


@cache
def _rules(earlier: frozenset[str], later: frozenset[str], chip: str) -> list[tuple[Rule, int]]:
    column = list(ARCHS).index(chip)
    return [(r, r.states[column]) for r in RULES if r.earlier in earlier and r.later in later]


@cache
def _reach(kinds: frozenset[str], registers: int, chip: str) -> int:
    column = list(ARCHS).index(chip)
    states = [r.states[column] for r in RULES if r.earlier in kinds and r.registers & registers]
    return max([_AFTER_DOT * ("dot" in kinds), *states])
