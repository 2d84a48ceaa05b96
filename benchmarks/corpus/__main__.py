"""Checks and times kernels from fla, SGLang and TileOPs, beside our drafts and stock TileLang.

Each is checked at a small size on the simulator. Its time at a real size is an estimate.
"""

from __future__ import annotations

import argparse
import gc
import logging
import multiprocessing
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import tilelang_mfma
from benchmarks.corpus import CASES, tables
from benchmarks.corpus.calls import COMPILERS
from benchmarks.corpus.case import CHIPS
from benchmarks.corpus.libraries import prepare
from benchmarks.corpus.measure import Method, measure
from benchmarks.corpus.results import BASELINE, Key, Record, Result
from benchmarks.corpus.targets import Row, verdicts
from benchmarks.simulations import Simulations
from compatibility.download import DownloadError
from tilelang_mfma.arch import get_arch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="REGEX", help="only the kernels whose name matches")
    add("--chips", nargs="+", choices=CHIPS, default=CHIPS)
    add("--compilers", nargs="+", choices=COMPILERS, default=["ours"],
        help="default: ours, beside stock's recorded results")  # fmt: skip
    add("--list", action="store_true", help="print the kernels' names and sizes, and stop")
    add("--no-check", action="store_true", help="do not run the kernels at a small size")
    add("--jobs", type=int, default=1, help="how many kernels to work on at once")
    add("--timeout", type=int, default=Method.timeout, metavar="SECONDS", help="for each kernel")
    add("--dump", type=Path, metavar="DIR", help="write TIR, HIP, assembly and reports here")
    add("--markdown", type=Path, metavar="FILE", help="write the tables here, not to the terminal")
    add("--baseline", type=Path, default=BASELINE, metavar="FILE", help="the recorded results")
    add("--record", metavar="COMMIT", help="put the results in that file, as this commit's")
    add("--fresh", action="store_true", help="simulate again even what has not changed")
    add("--strict", action="store_true", help="exit with status 1 if a target is missed")
    return parser


def _measured(method: Method, key: Key) -> tuple[Key, Result]:
    name, chip, compiler = key
    result, seconds = measure(CASES[name], chip, compiler, method)
    words = *key, tables.time_cell(result), f"({seconds:.0f} s of CPU)"
    print(*words, result.refusal or result.problem, file=sys.stderr, flush=True)
    return key, result


def _results(keys: Sequence[Key], method: Method, jobs: int) -> Iterator[tuple[Key, Result]]:
    tilelang_mfma.enable()
    if jobs == 1:
        yield from map(partial(_measured, method), keys)
        return
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        yield from pool.imap_unordered(partial(_measured, method), keys)


def _baseline(path: Path, commit: str | None) -> Record:
    """Reads the record. One that is about to be written may be new."""
    record = Record(commit, {}) if commit and not path.exists() else Record.read(path)
    if commit and commit != record.commit:
        raise ValueError(f"{path} records {record.commit}: give {commit} another --baseline")
    return record


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    argv = sys.argv[1:] if argv is None else argv
    options = parser.parse_args(argv)
    try:
        cases = [case for name, case in CASES.items() if re.search(options.k, name)]
    except re.error as error:
        parser.error(f"{options.k!r} is not a regular expression: {error}")
    if not cases:
        parser.error(f"no kernel matches {options.k!r}: see --list for their names")
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}: give 1 or more")
    if options.record and options.no_check:
        parser.error("only checked results are recorded: drop --no-check")
    if options.list:
        for case in cases:
            sizes = " ".join(f"{name}={value}" for name, value in case.real.items())
            print(f"{case.name:40}{case.kind:20}{sizes}")
        return 0
    try:
        record = _baseline(options.baseline, options.record)
        for library, chip in product(sorted({case.library for case in cases}), options.chips):
            prepare(library, get_arch(chip))
    except (OSError, ValueError, DownloadError) as error:
        parser.error(str(error))

    method = Method(
        not options.no_check, Simulations.in_cache(options.fresh), options.dump, options.timeout
    )
    pairs = [(case.name, chip) for case in cases for chip in options.chips if chip in case.chips]
    keys = [(*pair, compiler) for pair in pairs for compiler in options.compilers]
    now: dict[Key, Result] = {}
    for key, result in _results(keys, method, options.jobs):
        now[key] = result
        if options.record:
            record = Record(record.commit, {**record.results, key: result})
            record.write(options.baseline)

    chips: dict[str, dict[str, Row]] = {}
    for name, chip in pairs:
        ours, stock = (name, chip, "ours"), (name, chip, "stock")
        row = Row(
            now.get(ours), record.results.get(ours), now.get(stock, record.results.get(stock))
        )
        chips.setdefault(chip, {})[name] = row
    if options.markdown:
        options.markdown.parent.mkdir(parents=True, exist_ok=True)
        command = f"{parser.prog} {shlex.join(argv)}"
        options.markdown.write_text(tables.as_page(chips, record.commit, command))
    else:
        print(tables.as_markdown(chips, record.commit))
    met = all(each.met for chip, rows in chips.items() for each in verdicts(chip, rows))
    return int(options.strict and not met)


if __name__ == "__main__":
    logging.getLogger("tilelang").setLevel(logging.WARNING)
    gc.freeze()  # Else each full collection walks all of torch.
    sys.exit(main())
