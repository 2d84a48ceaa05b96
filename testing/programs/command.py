"""Draws programs, and compares what the compiler makes of each with the reference."""

import argparse
import os
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tilelang  # noqa: F401 (It makes `tvm` importable.)

import tilelang_mfma
from benchmarks.simulations import Simulations
from tilelang_mfma.plan.pipelines import COMPILER
from tilelang_mfma.schedule.orders import KINDS
from tilelang_mfma.seams.stages import watching
from tilelang_mfma.tools.stages import verify

from .check import CRASHED, DECLINED, INVALID, REFUSED, RIGHT, SANITIZER, UNSUITED, WRONG, check
from .generator import draw
from .shrink import shrink
from .workers import Worker, check_all


def _cases(text):
    if text.endswith(".py"):
        return [Path(text)]
    start, _, stop = text.partition(":")
    return range(int(start), int(stop) if stop else int(start) + 1)


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m testing.programs", description=__doc__)
    parser.add_argument("cases", nargs="+", type=_cases, help="START:STOP, a seed, or a .py file")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one program")
    parser.add_argument("--show", action="store_true", help="print the programs, and run none")
    parser.add_argument("--shrink", action="store_true", help="print a small form of each failure")
    parser.add_argument("--fresh", action="store_true", help="simulate code that passed before too")
    parser.add_argument("--schedule", choices=(*KINDS, COMPILER), help="for each pipelined loop")
    parser.add_argument("--occupancy", type=int, help="workgroups on a compute unit to ask for")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def _source(case):
    return draw(case).source if isinstance(case, int) else case


def main(arguments=None):
    options = _options(arguments)
    names = {
        case.read_text() if isinstance(case, Path) else case: case
        for cases in options.cases
        for case in cases
    }
    tilelang_mfma.enable()
    if options.show:
        for case, name in names.items():
            print(f"# {name}\n{_source(case)}")
        return 0

    start, outcomes = time.monotonic(), {}
    with ExitStack() as stack:
        stack.enter_context(watching(verify))
        knobs = {"schedule": options.schedule, "occupancy": options.occupancy}
        run = partial(check, simulations=Simulations.in_cache(options.fresh), **knobs)
        workers = [stack.enter_context(Worker(run, options.timeout)) for _ in range(options.jobs)]
        for case, outcome in check_all(names, workers):
            outcomes[case] = outcome
            if outcome.verdict not in (RIGHT, UNSUITED):
                print(f"{names[case]}: {outcome}", flush=True)
        _print_totals(outcomes.values(), time.monotonic() - start)
        for case, outcome in outcomes.items():
            if options.shrink and not outcome.passed and outcome.verdict != INVALID:
                source, outcome = shrink(_source(case), outcome, workers[0].check)
                print(f"\n# {names[case]}, shrunk. {outcome}\n{source}", flush=True)
    return int(not all(outcome.passed for outcome in outcomes.values()))


def _print_totals(outcomes, elapsed):
    verdicts, reached, seconds = Counter(), Counter(), Counter()
    for outcome in outcomes:
        verdicts[outcome.verdict] += 1
        reached.update(outcome.reached)
        seconds.update(outcome.seconds)
    count = max(len(outcomes), 1)
    order = RIGHT, WRONG, SANITIZER, CRASHED, REFUSED, INVALID, DECLINED, UNSUITED
    totals = (f"{verdicts[verdict]} {verdict}" for verdict in order)
    phases = (f"{phase} {spent / count:.2f}" for phase, spent in seconds.items())
    print(f"\n{len(outcomes)} programs in {elapsed:.0f} s: {', '.join(totals)}")
    if known := sum(outcome.verdict == RIGHT and not outcome.simulated for outcome in outcomes):
        print(f"{known} were not simulated, as the same machine code has passed before")
    print(f"{seconds.total() / count:.2f} s of processor time a program: {', '.join(phases)}")
    for what, programs in sorted(reached.items()):
        print(f"{programs:6} with {what}", flush=True)
