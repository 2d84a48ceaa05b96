"""Reads assembly text as far as hazards need: each instruction's registers, and control flow.

A set of registers is an integer with one bit for each. Assembler macros and raw encodings, which
only inline assembly can hold, are not expanded and count for nothing.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tilelang_mfma.arch import MAX_VGPRS

_FILES = {"v": (0, MAX_VGPRS), "a": (MAX_VGPRS, MAX_VGPRS), "s": (2 * MAX_VGPRS, 128)}
"""The first bit and the size of each register file."""


def _run(file: str, first: int, count: int) -> int:
    return (1 << count) - 1 << _FILES[file][0] + first


VGPRS, AGPRS, SCALARS = (_run(file, 0, size) for file, (_, size) in _FILES.items())
VECTORS = VGPRS | AGPRS
VCC, M0, EXEC = _run("s", 106, 2), _run("s", 124, 1), _run("s", 126, 2)
HARDWARE = _run("s", 128, 1)
"""Stands for all that `s_setreg` can set."""
_NAMED = {"vcc": VCC, "m0": M0, "exec": EXEC}
_REGISTER = re.compile(
    r"\b(?:([vsa])(?:cc)?(?:(\d+)\b|\[\s*(\d+)\s*(?::\s*(\d+)\s*)?\]|\[)"
    r"|(?:src_)?(vcc|exec|m0)(?:z|_lo|_hi)?\b)"
)

_VMEM = r"(global|buffer|tbuffer|flat|scratch)_"
_MFMA = r"v_(mfma|smfmac)_(scale_)?[fi]\d"
_TRANSCENDENTAL = r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_"
_KINDS = {
    "valu": r"v_",
    "plain valu": rf"(?!{_MFMA})v_",
    "vmem": _VMEM,
    "memory": rf"ds_|{_VMEM}",
    "salu": r"s_",
    "mfma": _MFMA,
    "dgemm": r"v_mfma_f64",
    "dot": r"v_dot",
    "f64 fma": r"v_fmac?_f64",
    "transcendental": _TRANSCENDENTAL,
    "not transcendental": rf"(?!{_TRANSCENDENTAL})v_",
    "div_fmas": r"v_div_fmas",
    "lane": r"v_(read|readfirst|write)lane",
    "permlane": r"v_permlane",
    "takes m0": r"s_(movrel|sendmsg|ttracedata)|ds_(gws|\w+_addtid)|\w+_lds_",
    "hardware": r"s_[gs]etreg|s_setvskip",
    # These put their result into a part of a register, whatever their modifiers are.
    "partial": r"v_(fma|mad)_mix(lo|hi)|v_cvt_scalef32_(sr_)?(pk_)?(fp8|bf8|fp4)_",
    "two results": r"v_(\w+_co_|div_scale|mad_[iu]64_)",
    "swap": r"v_(permlane\d+_)?swap",
    "accumulates": r"v_((pk_)?f?mac_|dot\dc_|smfmac|writelane|fma_mix[lh]|cvt_(pk|sr)_(fp|bf)8)",
    "loads": rf"{_VMEM}load|ds_(read|\w+_rtn|swizzle|b?permute|append|consume)",
    "atomic": rf"{_VMEM}atomic",
}
_DPP = re.compile(r"_dpp\b|\b(quad_perm|row_\w+|wave_\w+)\b")
_DST_SEL = re.compile(r"dst_sel:\s*(byte|word)")
_OP_SEL = re.compile(r"op_sel:\s*\[([^\]]*)\]")
_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp)$")
_LIST_MODIFIER = re.compile(r"\w:\s*\[")


@dataclass(frozen=True, slots=True)
class AsmInstruction:
    """One line of assembly, with the sets of registers that it reads and writes."""

    text: str
    opcode: str
    kinds: frozenset[str]
    operands: tuple[int, ...]
    reads: int
    """The registers that it reads. EXEC is among them only if an operand names it."""
    writes: int
    late: int
    """What it still reads after it has issued: a wide store's data, or an MFMA's C."""
    addend: int
    """The registers that an MFMA or a dot product adds to."""
    factors: int
    """The registers that it reads, other than the addend."""
    states: int
    """The wait states that it gives to the instructions around it."""

    @property
    def touches(self) -> int:
        return self.reads | self.writes

    @property
    def lanes(self) -> int:
        """EXEC, which every vector instruction obeys."""
        return EXEC

    @property
    def inputs(self) -> int:
        return self.reads | EXEC

    @property
    def lane_select(self) -> int:
        return sum(self.operands[2:3])


LABEL = AsmInstruction("", "", frozenset(), (), 0, 0, 0, 0, 0, 0)


@lru_cache(maxsize=1 << 14)
def registers(operand: str) -> int:
    """Returns the registers that an operand names. A range with a formula means the whole file."""
    if not (match := _REGISTER.search(operand)):
        return 0
    file, single, low, high, name = match.groups()
    if name:
        return _NAMED[name]
    if not (first := single or low):
        return _run(file, 0, _FILES[file][1])
    return _run(file, int(first), max(int(high or first) - int(first), 0) + 1)


@lru_cache(maxsize=4096)
def _opcode_and_kinds(mnemonic: str) -> tuple[str, frozenset[str]]:
    kinds = frozenset(kind for kind, pattern in _KINDS.items() if re.match(pattern, mnemonic))
    return _ENCODING.sub("", mnemonic), kinds


def decode(line: str) -> AsmInstruction:
    text = line.lower()
    mnemonic, rest, *_ = *text.split(None, 1), ""
    opcode, kinds = _opcode_and_kinds(mnemonic)
    if "[" in rest and (modifier := _LIST_MODIFIER.search(rest)):
        rest = rest[: modifier.start()]
    operands = tuple(map(registers, rest.split(",")))
    if "salu" in kinds:
        return _scalar(text, opcode, kinds, operands)
    if "memory" in kinds:
        return _memory(text, opcode, kinds, operands)
    return _vector(text, opcode, kinds, operands)


def _union(sets: Sequence[int]) -> int:
    found = 0
    for members in sets:
        found |= members
    return found


def _scalar(
    text: str, opcode: str, kinds: frozenset[str], operands: tuple[int, ...]
) -> AsmInstruction:
    """Decodes a scalar instruction. Only M0 and the hardware registers lack an interlock."""
    reads, writes, states = M0 * ("takes m0" in kinds), 0, 1
    if "hardware" in kinds:
        reads, writes = HARDWARE, HARDWARE * opcode.startswith("s_set")
    elif opcode == "s_nop":
        count = re.fullmatch(r"s_nop\s+(0x[\da-f]+|[1-9]\d*)", text)
        states += int(count[1], 0) % 16 if count else 0
    if not opcode.startswith(("s_cmp", "s_bitcmp", "s_setreg")):
        writes |= operands[0] & M0
    return AsmInstruction(text, opcode, kinds, operands, reads, writes, 0, 0, 0, states)


def _memory(
    text: str, opcode: str, kinds: frozenset[str], operands: tuple[int, ...]
) -> AsmInstruction:
    flags = text.split()
    if "lds" in flags or "gds" in flags:
        kinds |= {"takes m0"}
    is_buffer = opcode.startswith(("buffer", "tbuffer"))
    returns = "atomic" in kinds and ("glc" in flags or "sc0" in flags)
    loads = "loads" in kinds and not ("vmem" in kinds and "takes m0" in kinds)
    sources = operands[loads or (returns and not is_buffer) :]
    late = 0
    if "vmem" in kinds and "loads" not in kinds:
        late = _union([data for data in sources if (data & VECTORS).bit_count() > 2])
        kinds |= {"store by soffset" if is_buffer and operands[-1] & SCALARS else "store"}
    reads = _union(sources) | M0 * ("takes m0" in kinds)
    writes = operands[0] * (loads or returns)
    return AsmInstruction(text, opcode, kinds, operands, reads, writes, late, 0, reads, 1)


def _vector(
    text: str, opcode: str, kinds: frozenset[str], operands: tuple[int, ...]
) -> AsmInstruction:
    results = 2 if "two results" in kinds or "swap" in kinds else 1
    writes, sources = _union(operands[:results]), operands[results:]
    if ":" in text or "mirror" in text:
        kinds |= _by_modifiers(text, opcode, len(sources))
    if "ccz" in text or "execz" in text:
        kinds |= {"tests for zero"}
    if opcode.startswith("v_cmpx"):
        writes |= EXEC
    addend = 0
    if "accumulates" in kinds:
        addend = operands[0]
    elif "mfma" in kinds or "dot" in kinds:
        addend, sources = sum(sources[2:3]), sources[:2] + sources[3:]
    factors = _union(sources)
    if "swap" in kinds or "dpp" in kinds or "unused_preserve" in text:
        factors |= writes & VECTORS
    if "div_fmas" in kinds:
        factors |= VCC
    late = addend * ("mfma" in kinds)
    reads = factors | addend
    return AsmInstruction(text, opcode, kinds, operands, reads, writes, late, addend, factors, 1)


def _by_modifiers(text: str, opcode: str, sources: int) -> set[str]:
    """Returns the kinds that an instruction's modifiers give it: `dpp` and `partial`.

    In `op_sel`, the bits after those of the sources choose a part of the result's register.
    """
    found = {"dpp"} if _DPP.search(text) else set()
    selected = _OP_SEL.search(text)
    if _DST_SEL.search(text) or (selected and "1" in "".join(selected[1].split(",")[sources:])):
        found.add("partial")
    return found


def _indexed(instruction: AsmInstruction, mode: str) -> AsmInstruction:
    """Widens each operand to all VGPRs from its own upwards, as `s_set_gpr_idx_on` allows."""

    def onward(named: int) -> int:
        vgprs = named & VGPRS
        return named | VGPRS & -(vgprs & -vgprs)

    reads = instruction.reads if "dst" in mode and "src" not in mode else onward(instruction.reads)
    writes = (
        instruction.writes if "src" in mode and "dst" not in mode else onward(instruction.writes)
    )
    return replace(instruction, reads=reads, factors=reads, writes=writes)


_LABEL = re.compile(r"([\w.$]+):[ \t]*")
_LINE = re.compile(
    r"^[ \t]*((?:[\w.$]+:[ \t]*)*)((?:[sv]|ds|t?buffer|global|flat|scratch)_[^;/\n]*)?",
    re.MULTILINE | re.IGNORECASE,
)
"""Any labels, and any instruction without its comment."""
_DISTANCE = re.compile(r"\(([\w.$]+)-[\w.$]+\)")
_FUNCTION = re.compile(r"\.type\s+([\w.$]+),\s*@function")
_KERNEL = re.compile(r"\.amdhsa_kernel\s+([\w.$]+)")
_NEVER_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc_b64", "s_swappc_b64", "s_call_b64")
_CALLS = ("s_swappc_b64", "s_call_b64")


@dataclass(frozen=True)
class ControlFlow:
    """A file's instructions in order, with a `LABEL` wherever a jump or a return can land."""

    instructions: Sequence[AsmInstruction]
    starts: Sequence[int]
    """Where in the text each begins."""
    jumps: Mapping[int, Sequence[int]]
    """The labels to which a branch, call or return can lead."""

    def falls_through(self, index: int) -> bool:
        is_last = index + 1 == len(self.instructions)
        return not is_last and self.instructions[index].opcode not in _NEVER_FALL_THROUGH

    def loop_depth(self, index: int) -> int:
        return sum(to <= index <= at for at, targets in self.jumps.items() for to in targets)


def read(assembly: str) -> ControlFlow:
    """Decodes a file of assembly, and finds where each branch, call and return can lead."""
    instructions: list[AsmInstruction] = []
    starts: list[int] = []
    labels = defaultdict[str, list[int]](list)
    branches: dict[int, str] = {}
    returns: list[int] = []
    known: dict[str, AsmInstruction] = {}
    far = indexing = ""
    code = assembly.partition(".amdgpu_metadata")[0]
    for match in _LINE.finditer(code):
        names, line = match.groups()
        for label in _LABEL.finditer(names) if names else ():
            labels[label[1]].append(len(instructions))
            instructions.append(LABEL)
            starts.append(match.start(1) + label.start())
        if not line:
            continue
        starts.append(match.start(2))
        if not (found := known.get(line)):
            found = known[line] = decode(line.rstrip())
        instructions.append(_indexed(found, indexing) if indexing and found.writes else found)
        if "salu" not in found.kinds:
            continue
        if "branch" in found.opcode or found.opcode == "s_call_b64":
            branches[len(instructions) - 1] = re.split(r"[\s,]+", line.strip())[-1]
        elif found.opcode in ("s_setpc_b64", "s_swappc_b64"):
            branches[len(instructions) - 1], far = far, ""
        elif found.opcode.startswith("s_set_gpr_idx_"):
            indexing = "" if found.opcode.endswith("off") else found.text
        elif distance := _DISTANCE.search(line):  # A branch too long for `s_branch`.
            far = distance[1]
        if found.opcode in _CALLS:
            returns.append(len(instructions))
            instructions.append(LABEL)
            starts.append(match.end())

    functions = {*_FUNCTION.findall(code)} - {*_KERNEL.findall(code)}
    entries = [index for name in functions for index in labels[name]]

    def targets(index: int, name: str) -> list[int]:
        if name:  # `1b` and `1f` mean one of the labels `1:`.
            return labels[name] or labels[name[:-1]]
        return entries if instructions[index].opcode in _CALLS else entries + returns

    jumps = {at: targets(at, name) for at, name in branches.items()}
    return ControlFlow(instructions, starts, jumps)
