"""A parsed assembly file, as frozen records."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from tilelang_mfma.arch import Arch


class Register(NamedTuple):
    """A run of registers in one file: `v`, `a` or `s`."""

    file: str
    first: int
    size: int


VCC, M0, EXEC = 106, 124, 126
_NAMED_PAIRS = {"flat_scratch": 102, "xnack_mask": 104, "vcc": VCC, "exec": EXEC}
_NAMED = {
    "m0": Register("s", M0, 1),
    **{name: Register("s", first, 2) for name, first in _NAMED_PAIRS.items()},
    **{f"{name}_lo": Register("s", first, 1) for name, first in _NAMED_PAIRS.items()},
    **{f"{name}_hi": Register("s", first + 1, 1) for name, first in _NAMED_PAIRS.items()},
}
_NUMBERED = re.compile(r"([vas])(?:(\d+)|\[(\d+)(?::(\d+))?\])")
_WRAPPING = re.compile(r"^(?:-|\||(?:neg|abs|sext)\()+|[|)]+$")


@cache
def register(operand: str) -> Register | None:
    """The registers that an operand such as `-|v3|`, `a[0:15]` or `vcc` names, if any.

    Named scalar registers have their hardware numbers: `vcc` is `s[106:107]`.
    """
    bare = _WRAPPING.sub("", operand)
    match = _NUMBERED.fullmatch(bare)
    if match is None:
        return _NAMED.get(bare)
    file, single, low, high = match.groups()
    first = int(single or low)
    return Register(file, first, int(high or first) - first + 1)


@dataclass(frozen=True, eq=False)
class Instruction:
    """One line of machine code.

    `modifiers` maps `offset:16` and `vmcnt(0)` to integers, `op_sel:[0,1]` to a tuple, a bare flag
    such as `offen` to 1, and anything else to its text.
    """

    mnemonic: str
    operands: tuple[str, ...]
    modifiers: Mapping[str, Any]
    text: str
    line: int
    inline: bool = False
    """Whether it came from inline assembly."""

    def __str__(self) -> str:
        return f"`{self.text}` (line {self.line})"


@dataclass(frozen=True)
class Resources:
    """What one thread (registers, scratch) and one workgroup (static LDS) occupy."""

    vgprs: int
    agprs: int
    sgprs: int
    scratch_bytes: int
    spilled_vgprs: int
    spilled_sgprs: int
    lds_bytes: int


@dataclass(frozen=True)
class Argument:
    """An entry of the kernel argument segment. `kind` is the metadata's `value_kind`."""

    kind: str
    offset: int
    size: int
    name: str = ""


@dataclass(frozen=True, eq=False)
class Kernel:
    """An entry point. Its instructions are followed by those of the file's plain functions."""

    name: str
    arch: Arch = field(repr=False)
    instructions: tuple[Instruction, ...] = field(repr=False)
    labels: Mapping[str, int] = field(repr=False)
    """The index of the instruction that each label precedes."""
    args: tuple[Argument, ...] = field(repr=False)
    """The explicit arguments, in order."""
    resources: Resources
    hidden_args: tuple[Argument, ...] = field(repr=False)
    max_threads: int
    descriptor: Mapping[str, int] = field(repr=False)
    """The `.amdhsa_*` directives with constant values, without that prefix."""
    data: bytes = field(repr=False)
    """The file's constants and device variables."""
    data_symbols: Mapping[str, int] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Program:
    arch: Arch
    kernels: Mapping[str, Kernel]
