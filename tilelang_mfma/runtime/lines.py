"""The user's source line for each instruction.

The code that runs is built with no debug information. So the function is lowered again with `#line`
directives and compiled with line tables, and the two listings are matched.
"""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.ir import get_stmt_span, span_to_location

from tilelang_mfma import sim, toolchain
from tilelang_mfma.device import ir

from .lowered import lower_quietly

_LINE_TABLES = ("-gline-tables-only", "-gno-inline-line-tables")
"""The second gives an inlined helper's instructions the line of the statement that called it."""
_EVERY_LINE = 2
_FIRST_MARK = 1_000_000
"""Beyond any real line of a header."""
_DIRECTIVE = re.compile(r'^[ \t]*#line (\d+) "((?:[^"\\]|\\.)*)"\n', re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+\d+\s+(\d+)")
_LIBRARY = Path(tilelang.__file__).parent
_log = logging.getLogger("tilelang_mfma")


def places_in(function: Any) -> tuple[tuple[str, int] | None, ...]:
    """Lists each statement's file and line, which the function's text does not show."""
    spans = map(get_stmt_span, ir.nodes(function.body, tvm.tirx.Stmt))
    return tuple(map(span_to_location, spans))


def lower_with_directives(function: Any, context: Any, settings: Mapping[str, Any]) -> str:
    return lower_quietly(function, context, {**settings, ir.LINE_DIRECTIVES: _EVERY_LINE}).source


def source_lines(build: toolchain.Build, with_directives: Callable[[], str]) -> Mapping[int, str]:
    """Maps lines of the build's assembly to the user's `file:line`.

    Any failure gives an empty mapping, so that it cannot hide the error that is being reported.
    """
    try:
        return MappingProxyType(dict(_matched(build, with_directives())))
    except Exception as error:
        _log.debug("tilelang-mfma: no source lines: %s", error, exc_info=True)
        return MappingProxyType({})


def _matched(build: toolchain.Build, source: str) -> Iterator[tuple[int, str]]:
    if _DIRECTIVE.sub("", source).split() != _DIRECTIVE.sub("", build.source).split():
        raise ValueError("the function now lowers to other code, as it does after disable()")
    marked, places = _marked(source)
    twin = toolchain.build_with(build.compiler, marked, build.arch, (*build.flags, *_LINE_TABLES))
    marks = list(_marks(twin.assembly))
    kernels = sim.parse(twin.assembly).kernels
    for symbol, kernel in sim.parse(build.assembly).kernels.items():
        for real, other in _pairs(kernel, kernels[symbol]):
            if place := places.get(marks[other.line - 1]):
                yield real.line, place


def _marked(source: str) -> tuple[str, dict[int, str]]:
    """Replaces each `#line` place with a number, so that the compiler never quotes a path."""
    marks: dict[str, int] = {}

    def mark(directive: re.Match[str]) -> str:
        file = re.sub(r"\\(.)", r"\1", directive[2])
        users = file != "<tilelang-generated>" and not Path(file).is_relative_to(_LIBRARY)
        place = f"{file}:{directive[1]}" if users else ""
        return f"#line {marks.setdefault(place, _FIRST_MARK + len(marks))}\n"

    return _DIRECTIVE.sub(mark, source), {number: place for place, number in marks.items()}


def _marks(assembly: str) -> Iterator[int]:
    """Yields the `.loc` line number in force at each line of the assembly."""
    mark = 0
    for line in assembly.split("\n"):
        if location := _LOCATION.match(line):
            mark = int(location[1])
        yield mark


def _pairs(real: sim.Kernel, twin: sim.Kernel) -> Iterator[tuple[sim.Instruction, sim.Instruction]]:
    """Pairs the instructions of the two builds, leaving out any that line tables changed."""
    first, second = ([each.text for each in kernel.instructions] for kernel in (real, twin))
    runs = [(0, 0, len(first))]
    if first != second:  # Matching takes up to the square of the length.
        runs = list(difflib.SequenceMatcher(None, first, second).get_matching_blocks())
    for a, b, size in runs:
        yield from zip(real.instructions[a : a + size], twin.instructions[b:], strict=False)
