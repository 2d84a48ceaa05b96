"""Generates a source's machine code, and again where only the output shows a need to.

Parsing and optimising take two thirds of LLVM's time. So every further try resumes from one module
of LLVM IR, stopped before the structurizer, and differs only in its functions' attributes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from . import hoisting

Generate = Callable[[Sequence[str]], tuple[bytes, str]]
"""Compiles the source with these further options, and returns the output and the log."""

_AN_AGPR = re.compile(r"^\s+(?:v|ds)_\w+ [^;\n]*\ba(?:\d|\[)", re.MULTILINE)
_DEFINITION = re.compile(r'^(define [^@]*@"?(?P<name>[^"(]+).*\) [\w ]*)#(?P<group>\d+)', re.M)
_ATTRIBUTES = re.compile(r"^attributes #(\d+) = \{ (.*) \}$", re.MULTILINE)


class Unit:
    """A translation unit in LLVM's hands."""

    def __init__(self, generate: Generate, resume: Callable[[str], str]) -> None:
        """`resume` generates the rest of the code for a stopped module."""
        self._generate, self._resume = generate, resume
        text, log = generate(hoisting.PRINTING)
        self._first, self._is_exposed = text.decode(), hoisting.is_exposed(log)
        self._stopped = ""

    def assembly(self, waves: Mapping[str, int] | None = None) -> str:
        """Gives code that is clear of two faults of LLVM.

        Args:
            waves: By kernel, how many waves its registers must leave room for on a SIMD.
        """
        bounds = {name: str(count) for name, count in (waves or {}).items()}

        def module() -> str:
            return _with_attribute(self._module(), "amdgpu-waves-per-eu", bounds.get)

        text = self._resume(module()) if bounds or self._is_exposed else self._first
        # A failed try at pairing an LDS write of an AGPR leaves its neighbour with a wrong offset.
        if "ds_write2" in text and _AN_AGPR.search(text):
            return self._resume(_with_attribute(module(), "target-features", _without_pairing))
        return text

    def _module(self) -> str:
        if not self._stopped:
            module = hoisting.module_of(self._generate(hoisting.STOPPING)[0].decode())
            self._stopped = hoisting.guarded(module) if self._is_exposed else module
        return self._stopped


def _without_pairing(function: str, features: str) -> str:
    return f"{features},-load-store-opt".lstrip(",")


def _with_attribute(module: str, key: str, change: Callable[[str, str], str]) -> str:
    """Sets one attribute of each function to `change(name, value)`. An empty value is none."""
    groups = dict(_ATTRIBUTES.findall(module))
    added: list[str] = []

    def changed(function: re.Match[str]) -> str:
        before, _, rest = groups[function["group"]].partition(f'"{key}"="')
        value, _, after = rest.partition('"')
        if (new := change(function["name"], value)) == value:
            return function[0]
        number = len(groups) + len(added)  # Other functions may share its group.
        added.append(f'attributes #{number} = {{ {before} "{key}"="{new}" {after} }}')
        return f"{function[1]}#{number}"

    return "\n".join([_DEFINITION.sub(changed, module), *added])
