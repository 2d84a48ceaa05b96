"""Rewrites the packed float32 instructions that gfx950 sometimes computes wrongly.

`op_sel` says, for each source, whether the low result takes that source's high register. An add or
a multiply is faulty with `op_sel:[0,1]`, and an FMA if its second or third bit is set. Exchanging
the first two sources mends most at no cost. The other FMAs become two plain ones.
"""

from __future__ import annotations

import re
from typing import NamedTuple

MARK = "; avoids a faulty op_sel"
"""The comment on each rewritten instruction."""
_PACKED = re.compile(
    r"v_pk_(add|mul|fma)_f32(?:_e64)?(?=[^;\n]*op_sel:)[ \t]+([^;\n]*?)[ \t]+"
    r"((?:(?:op_sel|neg)\w*:[ \t]*\[[\d, ]*\][ \t]*|clamp[ \t]*)+)(?=$|;|//)",
    re.MULTILINE,
)
_FLAGS = re.compile(r"(\w+):\s*\[([^\]]*)\]")
_PAIR = re.compile(r"([vs])\[(\d+):\d+\]")
_DEFAULTS = {"op_sel": 0, "op_sel_hi": 1, "neg_lo": 0, "neg_hi": 0}


class Source(NamedTuple):
    operand: str
    op_sel: int
    op_sel_hi: int
    neg_lo: int
    neg_hi: int

    def register(self, half: int) -> str:
        """What one half of the result reads."""
        is_high = (self.op_sel, self.op_sel_hi)[half]
        if pair := _PAIR.fullmatch(self.operand):
            return f"{pair[1]}{int(pair[2]) + is_high}"
        if self.operand in ("vcc", "exec"):
            return f"{self.operand}_{'hi' if is_high else 'lo'}"
        return self.operand

    def signed(self, half: int) -> str:
        name = self.register(half)
        if not (self.neg_lo, self.neg_hi)[half]:
            return name
        return f"-{name}" if name[0].isalpha() else f"neg({name})"


def without_faulty_selects(assembly: str) -> str:
    return _PACKED.sub(_mended, assembly)


def _mended(match: re.Match[str]) -> str:
    operation, operands, modifiers = match.groups()
    result, *names = (operand.strip() for operand in operands.split(","))
    given = {name: [*map(int, bits.split(","))] for name, bits in _FLAGS.findall(modifiers)}
    columns = [given.get(name, []) + [default] * 3 for name, default in _DEFAULTS.items()]
    sources = [Source(*fields) for fields in zip(names, *columns, strict=False)]
    clamp = " clamp" * ("clamp" in modifiers)
    if not _is_faulty(sources):
        return match[0]
    sources[:2] = sources[1::-1]
    if _is_faulty(sources):
        return _unpacked(result, sources, clamp, match[0])
    names, *columns = map(list, zip(*sources, strict=True))
    flags = "".join(
        f" {name}:[{','.join(map(str, bits))}]"
        for (name, default), bits in zip(_DEFAULTS.items(), columns, strict=True)
        if {*bits} != {default}
    )
    return f"v_pk_{operation}_f32 {', '.join([result, *names])}{flags}{clamp} {MARK}"


def _is_faulty(sources: list[Source]) -> bool:
    selects = [source.op_sel for source in sources]
    return any(selects[1:]) if len(selects) == 3 else selects == [0, 1]


def _unpacked(result: str, sources: list[Source], clamp: str, original: str) -> str:
    """Two FMAs, of which the first overwrites nothing that the second reads."""
    targets = [Source(result, 0, 1, 0, 0).register(half) for half in (0, 1)]
    for is_crossed in (0, 1):
        for order in ((0, 1), (1, 0)):
            if targets[order[0] ^ is_crossed] not in [s.register(order[1]) for s in sources]:
                lines = [
                    f"v_fma_f32 {targets[half ^ is_crossed]}, "
                    f"{', '.join(source.signed(half) for source in sources)}{clamp}"
                    for half in order
                ]
                lines += [f"v_swap_b32 {', '.join(targets)}"] * is_crossed
                return "\n\t".join(lines) + f" {MARK}"
    raise ValueError(
        f"gfx950 can compute `{original.strip()}` wrongly, and it cannot be split, as both halves "
        "read both registers of the result: compile this kernel with the flags "
        "['-Xclang', '-target-feature', '-Xclang', '-packed-fp32-ops']"
    )
