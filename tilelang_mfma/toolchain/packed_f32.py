"""Rewrites the packed float32 instructions that gfx950 sometimes computes wrongly.

`op_sel` says, for each source, whether the low result takes that source's high register. An add or
a multiply is faulty with `op_sel:[0,1]`, and an FMA if its second or third bit is set. Commuting
the first two sources fixes most at no cost. The other FMAs become two plain ones, or else have a
source's registers swapped around them. No rewrite needs a spare register or changes SCC.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

MARK = "; avoids a faulty op_sel"
"""The comment on each rewritten instruction."""
_PACKED = re.compile(
    r"^([ \t]*(?:[\w.$]+:[ \t]*)*)v_pk_(add|mul|fma)_f32(?:_e64)?(?=[^;\n]*op_sel:)[ \t]+([^;\n]*?)"
    r"[ \t]+((?:(?:op_sel|neg)\w*:[ \t]*\[[\d, ]*\][ \t]*|clamp[ \t]*)+)(?=$|;|//)",
    re.MULTILINE,
)
_FLAGS = re.compile(r"(\w+):\s*\[([^\]]*)\]")
_PAIR = re.compile(r"([vs])\[(\d+):\d+\]")
_DEFAULTS = {"op_sel": 0, "op_sel_hi": 1, "neg_lo": 0, "neg_hi": 0}


def _halves(operand: str) -> tuple[str, str]:
    """Returns a pair's two registers, or a constant twice."""
    if pair := _PAIR.fullmatch(operand):
        return f"{pair[1]}{pair[2]}", f"{pair[1]}{int(pair[2]) + 1}"
    return (f"{operand}_lo", f"{operand}_hi") if operand == "vcc" else (operand, operand)


def _is_scalar(operand: str) -> bool:
    return operand.startswith(("s", "vcc"))


def _swap(pair: str) -> list[str]:
    """Exchanges a pair's registers. Reversing bits is the scalar way that leaves SCC alone."""
    low, high = _halves(pair)
    if _is_scalar(pair):
        return [f"s_brev_b64 {pair}, {pair}", *(f"s_brev_b32 {x}, {x}" for x in (low, high))]
    return [f"v_swap_b32 {low}, {high}"] * (low != high)


class PackedOperand(NamedTuple):
    """A source of a packed instruction, with its bit of each modifier."""

    operand: str
    op_sel: int
    op_sel_hi: int
    neg_lo: int
    neg_hi: int

    def register(self, half: int) -> str:
        """Returns the register that one half of the result reads."""
        return _halves(self.operand)[(self.op_sel, self.op_sel_hi)[half]]

    def signed(self, half: int) -> str:
        name = self.register(half)
        return f"neg({name})" if (self.neg_lo, self.neg_hi)[half] else name

    def swapped(self) -> PackedOperand:
        return self._replace(op_sel=1 - self.op_sel, op_sel_hi=1 - self.op_sel_hi)


@dataclass(frozen=True)
class PackedInstruction:
    operation: str
    result: str
    sources: Sequence[PackedOperand]
    clamp: str

    def __str__(self) -> str:
        names, *columns = zip(*self.sources, strict=True)
        flags = "".join(
            f" {name}:[{','.join(map(str, bits))}]"
            for (name, default), bits in zip(_DEFAULTS.items(), columns, strict=True)
            if {*bits} != {default}
        )
        return f"v_pk_{self.operation}_f32 {', '.join([self.result, *names])}{flags}{self.clamp}"

    @property
    def is_faulty(self) -> bool:
        selects = [source.op_sel for source in self.sources]
        return any(selects[1:]) if self.operation == "fma" else selects == [0, 1]

    def rewrites(self) -> Iterator[list[str]]:
        """Yields equivalent instruction sequences with no faulty select, the cheapest first."""
        yield from ([line] for line in self._commuted())
        yield from self._unpacked()
        pairs = dict.fromkeys(source.operand for source in self.sources)
        for chosen in (*combinations(pairs, 1), *combinations(pairs, 2)):
            sources = [s.swapped() if s.operand in chosen else s for s in self.sources]
            before = [line for pair in chosen for line in _swap(pair)]
            after = [line for pair in chosen if pair != self.result for line in _swap(pair)]
            yield from ([*before, x, *after] for x in replace(self, sources=sources)._commuted())

    def _commuted(self) -> Iterator[str]:
        first, second, *addend = self.sources
        for form in (self, replace(self, sources=[second, first, *addend])):
            if not form.is_faulty:
                yield str(form)

    def _unpacked(self) -> Iterator[list[str]]:
        """Yields the ways to do it as two plain FMAs.

        The first may not overwrite what the second reads, and neither may read two SGPRs.
        """
        targets = _halves(self.result)
        reads = [{source.register(half) for source in self.sources} for half in (0, 1)]
        if any(sum(map(_is_scalar, registers)) > 1 for registers in reads):
            return
        for first, second in ((0, 1), (1, 0)):
            if targets[first] not in reads[second]:
                yield [
                    f"v_fma_f32 {targets[half]}, "
                    f"{', '.join(source.signed(half) for source in self.sources)}{self.clamp}"
                    for half in (first, second)
                ]


def without_faulty_selects(assembly: str) -> str:
    return _PACKED.sub(_rewritten, assembly) if "op_sel:" in assembly else assembly


def _rewritten(match: re.Match[str]) -> str:
    opening, operation, operands, modifiers = match.groups()
    result, *names = (operand.strip() for operand in operands.split(","))
    given = {name: [*map(int, bits.split(","))] for name, bits in _FLAGS.findall(modifiers)}
    columns = [given.get(name, []) + [default] * 3 for name, default in _DEFAULTS.items()]
    sources = [PackedOperand(*fields) for fields in zip(names, *columns, strict=False)]
    packed = PackedInstruction(operation, result, sources, " clamp" * ("clamp" in modifiers))
    if not packed.is_faulty:
        return match[0]
    if lines := next(packed.rewrites(), None):
        return opening + "\n\t".join(lines) + f" {MARK}"
    raise ValueError(
        f"gfx950 can compute `{packed}` wrongly, and no other form of it fits its registers: "
        "compile this kernel with the flags -Xclang -target-feature -Xclang -packed-fp32-ops"
    )
