"""Compiles kernels at two commits, and lists those whose machine code or launches differ.

Each side compiles its own benchmark rows, examples and operators. Both compile the programs that
BEFORE's generator draws. Names and comments are not compared. The exit status is 1 if a kernel
differs, and 2 if the comparison could not be made.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

from tqdm import tqdm

from benchmarks.replay.differences import Difference, compare
from benchmarks.replay.sides import Failure, Side
from benchmarks.replay.trees import ReplayError, export
from compatibility.download import cache_folder

_KINDS = ("rows", "examples", "workloads", "ops", "programs")


class _Result(NamedTuple):
    name: str
    difference: Difference | None
    failure: Failure | None
    """How the kernel fails after, if it does."""


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _seeds(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a seed nor START:STOP")
    return range(int(match[1]), int(match[2] or int(match[1]) + 1))


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    add = parser.add_argument
    add("before", metavar="BEFORE", help="a commit")
    add("after", metavar="AFTER", nargs="?", help="a commit (default: the working tree)")
    add("--kinds", nargs="+", choices=_KINDS, default=_KINDS, help="only these kinds of kernel")
    add("--chips", nargs="+", metavar="CHIP", help="only these chips")
    add("-k", "--match", type=_pattern, default="", metavar="REGEX", help="only matching names")
    add("--seeds", type=_seeds, default="0:300", metavar="START:STOP",
        help="the drawn programs (default: %(default)s)")  # fmt: skip
    add("--every", type=_positive, default=1, metavar="N", help="only every Nth kernel")
    add("--jobs", type=_positive, default=os.cpu_count(), help="kernels compiled at once")
    add("--lines", type=int, default=12, help="of each diff to print (default: %(default)s)")
    add("--output", type=Path, metavar="DIR", help="for the whole diffs (default: a new folder)")
    add("--list", action="store_true", help="print the kernels' names and stop")
    add("--fresh", action="store_true", help="lower again what a tree has lowered before")
    return parser


def _kind(name: str) -> str:
    """A name is `chip/kind/kernel`, or `chip/row`."""
    return name.split("/")[1] if name.count("/") > 1 else "rows"


def _select(
    before: Side, after: Side, options: argparse.Namespace, pool: Executor
) -> dict[str, str | None]:
    """Maps the name of each kernel to compare to its source, if it is a drawn program."""
    shipped = pool.submit(lambda: [*before.names(), *after.names()]).result()
    kernels: dict[str, str | None] = dict.fromkeys(shipped)
    if unknown := set(options.chips or ()) - (chips := {name.split("/")[0] for name in kernels}):
        raise ReplayError(f"no kernel is for {min(unknown)}: choose from {sorted(chips)}")
    seeds = options.seeds if "programs" in options.kinds else ()
    for seed, (chip, source) in zip(seeds, pool.map(before.draw, seeds), strict=True):
        kernels[f"{chip}/programs/{seed}"] = source
    chosen = [
        name
        for name in kernels
        if _kind(name) in options.kinds
        and (not options.chips or name.split("/")[0] in options.chips)
        and options.match.search(name)
    ]
    if not chosen:
        raise ReplayError("no kernel matches: see --list for their names")
    return {name: kernels[name] for name in chosen[:: options.every]}


def _results(
    sides: Sequence[Side], kernels: Mapping[str, str | None], output: Path, pool: Executor
) -> Iterator[_Result]:
    own = {side: set(pool.submit(side.names).result()) for side in sides}

    def result(name: str, source: str | None) -> _Result:
        before, after = (
            side.compile(name, source) if source or name in own[side] else None for side in sides
        )
        difference = compare(before, after, output / name)
        return _Result(name, difference, after if isinstance(after, Failure) else None)

    return pool.map(result, kernels, kernels.values())


def _report(results: Iterator[_Result], count: int, output: Path, lines: int) -> int:
    start, different, failing = time.monotonic(), 0, 0
    for name, difference, failure in tqdm(results, total=count, leave=False, disable=None):
        if difference:
            different += 1
            shown = difference.diff.splitlines()[: max(lines, 0)]
            tqdm.write("\n    ".join([f"{name}: {difference.summary}", *shown]))
        elif failure:
            failing += 1
            tqdm.write(f"({name} fails on both sides: {failure})")
        sys.stdout.flush()
    same = count - different - failing
    print(
        f"{count} kernels in {time.monotonic() - start:.0f} s: "
        f"{different} differ, {same} are the same, {failing} fail on both sides"
    )
    if output.is_dir() and any(output.iterdir()):
        print(f"The whole diffs are in {output}")
    if failing == count:
        raise ReplayError("no kernel compiled on either side")
    return int(different > 0)


def _replay(options: argparse.Namespace) -> int:
    cache = cache_folder("replay").absolute()
    output = options.output or cache / "diffs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(2)}"
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise ReplayError(f"{output} is in use: give --output a new or empty folder")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="replay-"))).resolve()
        pool = ThreadPoolExecutor(options.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        trees = export(options.before, scratch / "before"), export(options.after, scratch / "after")
        sides = [stack.enter_context(closing(Side(tree, cache, options.fresh))) for tree in trees]
        kernels = _select(*sides, options, pool)
        if options.list:
            print(*kernels, sep="\n")
            return 0
        return _report(_results(sides, kernels, output, pool), len(kernels), output, options.lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    try:
        return _replay(parser.parse_args(argv))
    except ReplayError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
