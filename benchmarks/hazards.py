"""Compiles every benchmark row, example and operator, and looks for hazards on every path.

Nothing is run. The check is the sanitizer's, whose table is not the one that pads the code. The
command lists each kernel that the toolchain mended, and exits with status 1 if a hazard is left.
"""

from __future__ import annotations

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import tilelang_mfma
from benchmarks.kernels import Compiled
from benchmarks.kernels import kernels as named_kernels
from tilelang_mfma import sim
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.toolchain import packed_f32, wait_states

_ADDED = re.compile(rf"s_nop (\d+) {re.escape(wait_states.MARK)}")


def kernels() -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yields each kernel's name, and a function that compiles it.

    Replay calls this in other commits too, so it must keep its name and module.
    """
    for name, make in named_kernels().items():
        yield name, partial(_kernel, make)


def _kernel(make: Callable[[], Compiled]) -> Any:
    return make()[0]


def _hazards(assembly: str) -> list[str]:
    return [
        f"{instruction}: {hazard.reason}"
        for kernel in sim.parse(assembly).kernels.values()
        for instruction, hazard in sim.hazards(kernel).items()
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hazards", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="REGEX", help="only the kernels that match all of these")
    add("--list", action="store_true", help="print the kernels' names and stop")
    add("--unpadded", action="store_true", help="take the added wait states out before the check")
    options = parser.parse_args(argv)
    try:
        patterns = [re.compile(text) for text in options.patterns]
    except re.error as error:
        parser.error(f"{error.pattern!r} is not a regular expression: {error}")
    chosen = {name: make for name, make in kernels() if all(p.search(name) for p in patterns)}
    if not chosen:
        parser.error(f"no kernel matches {' '.join(options.patterns)}: see --list for their names")
    if options.list:
        print(*chosen, sep="\n")
        return 0

    tilelang_mfma.enable()
    logging.getLogger("tilelang").setLevel(logging.ERROR)
    padded = faulty = 0
    for name, make in chosen.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Spills and widened operands are no hazards.
            assembly = executable_of(make()).build.assembly
        states = sum(int(count) + 1 for count in _ADDED.findall(assembly))
        rewritten = assembly.count(packed_f32.MARK)
        found = _hazards(_ADDED.sub("", assembly) if options.unpadded else assembly)
        if states or rewritten or found:
            summary = f"{states} wait states added, {rewritten} packed instructions rewritten"
            print(f"{name}: {summary}", *found, sep="\n  ", flush=True)
        padded, faulty = padded + bool(states), faulty + bool(found)
    print(f"{len(chosen)} kernels: {padded} padded, {faulty} with a hazard")
    return int(faulty > 0)


if __name__ == "__main__":
    sys.exit(main())
