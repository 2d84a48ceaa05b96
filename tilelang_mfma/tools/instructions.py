"""Searches, lists and shows the instruction catalogue. Importing this does not load TileLang."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tilelang_mfma.arch import ARCHS, Arch
from tilelang_mfma.device.formats import OPERAND_FORMATS, Format
from tilelang_mfma.intrinsics.catalogue import BY_NAME, INSTRUCTIONS, MIXED, Instruction
from tilelang_mfma.tools.views import AXES, Holders, View, counted

_REGISTER_BITS = 32
_SCALES = {"SCALE_A": "M", "SCALE_B": "N"}


def find_instruction(name: str) -> Instruction:
    """Finds an instruction by its name, its mnemonic, or an ending that only it has."""
    bare = name.strip().lower().removeprefix("v_").removeprefix("mfma_")
    if bare in BY_NAME:
        return BY_NAME[bare]
    endings = [i for i in INSTRUCTIONS if any(s.endswith(f"_{bare}") for s in (i.name, i.builtin))]
    if len(endings) == 1:
        return endings[0]
    near = [known for known in BY_NAME if bare and bare in known]
    near = near or difflib.get_close_matches(bare, BY_NAME)
    raise ValueError(
        f"{name!r} does not name one MFMA instruction: "
        + (f"try {', '.join(near[:6])}, or " if near else "")
        + "run `tilelang-mfma instructions` for the list"
    )


def find_format(name: str) -> Format:
    for found in OPERAND_FORMATS:
        if name in (found.name, *found.dtypes):
            return found
    known = ", ".join(f.name for f in OPERAND_FORMATS)
    raise ValueError(f"{name!r} is not an operand type: use one of {known}, or a dtype's name")


def operand_pairs(instruction: Instruction, arch: Arch) -> list[tuple[Format, Format]]:
    pairs = product(OPERAND_FORMATS, repeat=2)
    return [(a, b) for a, b in pairs if instruction.takes(a, b, arch)]


def _formats(instruction: Instruction, archs: Sequence[Arch], side: int) -> list[Format]:
    found = (pair[side] for arch in archs for pair in operand_pairs(instruction, arch))
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Filter:
    archs: Sequence[Arch] = tuple(ARCHS.values())
    dtype: str | None = None
    words: Sequence[str] = ()

    def __iter__(self) -> Iterator[Instruction]:
        for instruction in INSTRUCTIONS:
            formats = [f for side in (0, 1) for f in _formats(instruction, self.archs, side)]
            named = all(word.lower() in f"v_mfma_{instruction.name}" for word in self.words)
            if named and any(self._wanted(f) for f in formats):
                yield instruction

    def _wanted(self, found: Format) -> bool:
        if self.dtype in {f.kind for f in OPERAND_FORMATS}:
            return found.kind == self.dtype
        return self.dtype is None or found is find_format(self.dtype)

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "name": i.name,
                "m": i.m,
                "n": i.n,
                "k": i.k,
                "blocks": i.blocks,
                "a": [f.name for f in _formats(i, self.archs, 0)],
                "b": [f.name for f in _formats(i, self.archs, 1)],
                "c": i.accumulator.name,
                "scaled": i.scaled,
                "cycles": {a.name: i.cycles[a.name] for a in self.archs if a.name in i.cycles},
            }
            for i in self
        ]

    def table(self) -> list[list[str]]:
        """Makes a table whose first row is the heading. Each chip's column has cycles."""
        return [["Instruction", "M×N×K", "A", "B", "C", *(arch.name for arch in self.archs)]] + [
            [
                i.name,
                i.shape.replace("x", "×") + (f", {i.blocks} blocks" if i.blocks > 1 else ""),
                *i.kinds,
                i.accumulator.name,
                *(_cycles(i, arch) for arch in self.archs),
            ]
            for i in self
        ]


def _cycles(instruction: Instruction, arch: Arch) -> str:
    found = {instruction.cycles_on(arch, *pair) for pair in operand_pairs(instruction, arch)}
    return "/".join(map(str, sorted(found, reverse=True))) or "–"


def operands_of(instruction: Instruction) -> list[str]:
    return [
        *AXES,
        *(name.lower() for name in _SCALES if instruction.scaled),
    ]


def operand_view(instruction: Instruction, operand: str, dtype: str | None = None) -> View:
    role = "C" if operand.upper() == "D" else operand.upper()
    if role not in map(str.upper, operands_of(instruction)):
        raise ValueError(
            f"{instruction.name} has no operand {operand!r}: use one of "
            f"{', '.join(operands_of(instruction))}"
        )
    side, notes = int(role.endswith("B")), []
    if role == "C":
        found, kind, bits = instruction.result(), instruction.accumulator.name, 0
    elif role in _SCALES:
        found, kind, bits = instruction.scale(side), "e8m0", 0
    else:
        taken = _formats(instruction, tuple(ARCHS.values()), side)
        chosen = find_format(dtype) if dtype else taken[0]
        if chosen not in taken:
            raise ValueError(
                f"{instruction.name} does not take {chosen.name} as {role}: use "
                f"{' or '.join(f.name for f in taken)}"
            )
        kind, bits = instruction.kinds[side], chosen.bits
        kind = chosen.name if kind == MIXED else kind
        found = instruction.operand(side, bits).transposed(role == "B")
    if role not in _SCALES:
        bits = bits or instruction.accumulator.bits
        registers = counted(found.registers * bits // _REGISTER_BITS, "VGPR")
        notes.append(f"A lane packs {counted(found.registers, 'element')} into {registers}.")
    if instruction.blocks > 1:
        notes.append(f"The {instruction.blocks} blocks lie side by side along N, and share one A.")
    axes = AXES[role] if role in AXES else (_SCALES[role], "K / 32")
    name = f"{role if role in AXES else role.lower()} of {instruction.name}"
    return View(name, found.shape, kind, axes, Holders.of(found), notes=tuple(notes))
