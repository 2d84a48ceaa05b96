"""Other libraries' kernels, unedited, and first drafts of common ones. See docs/corpus.md.

kernel, arguments = corpus.load("fla/attention", "gfx942")
print(tilelang_mfma.report(kernel, inputs=arguments))
"""

from __future__ import annotations

from typing import Any

from benchmarks.corpus.calls import Call
from benchmarks.corpus.cases import CASES

__all__ = ["CASES", "call", "load"]


def call(name: str, chip: str = "gfx942", *, small: bool = False) -> Call:
    """Returns a kernel's function, options and arguments, with nothing compiled."""
    if name not in CASES:
        raise ValueError(f"the corpus has no kernel {name!r}: it has {', '.join(CASES)}")
    return CASES[name].call(chip, small)


def load(
    name: str, chip: str = "gfx942", *, small: bool = False, compiler: str = "ours"
) -> tuple[Any, list[Any]]:
    """Returns a compiled kernel and its arguments. It leaves `tilelang_mfma` enabled."""
    found = call(name, chip, small=small)
    return found.compile(compiler), found.arguments
