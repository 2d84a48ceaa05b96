"""Runs calls through the time model, and keeps the work that it finds. Prices are not kept."""

from __future__ import annotations

import ast
import json
import multiprocessing
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from benchmarks import aiter
from benchmarks.calibration.tables import Call
from benchmarks.files import write_whole
from benchmarks.model_files import counting_files
from compatibility.download import cache_folder
from tilelang_mfma import sim
from tilelang_mfma.arch import PRODUCTS, Arch
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.timing.parameters import PARAMETERS
from tilelang_mfma.toolchain.store import digest

_DOCSTRING = re.compile(r"""Expr\(value=Constant\(value=(['"]).*?\1\)\),? ?""")
_SLICING = ("flow", "slices", "sliced", "traffic")


class Job(NamedTuple):
    call: Call
    compute_units: int


class Outcome(NamedTuple):
    work: timing.Work
    workgroups_per_cu: int


def outcomes_of(jobs: Iterable[Job], processes: int) -> dict[Job, Outcome]:
    distinct = list(dict.fromkeys(jobs))
    missing = [job for job in distinct if not _path(job).exists()]
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        for _ in tqdm(pool.imap(_simulate, missing, 4), "simulating", len(missing), False, delay=5):
            pass
    stored = (json.loads(_path(job).read_text()) for job in distinct)
    outcomes = (Outcome(timing.Work(**work), resident) for work, resident in stored)
    return dict(zip(distinct, outcomes, strict=True))


@cache
def _model() -> str:
    """Hashes the model's code, but not its comments or layout."""
    folder = Path(timing.__file__).parent
    files = [*counting_files(), *(folder.with_name(f"{name}.py") for name in _SLICING)]
    trees = (ast.parse(path.read_text()) for path in sorted(files) if path.stem != "__init__")
    rules = [_DOCSTRING.sub("", ast.dump(tree)) for tree in trees]
    return digest(rules, repr([*PARAMETERS.values(), *PRODUCTS]), aiter.wheel.VERSION)


def _path(job: Job) -> Path:
    return cache_folder("calibration") / f"{digest(_model(), job)}.json"


def _simulate(job: Job) -> None:
    call = job.call
    arch: Arch = call.kernel.arch.with_compute_units(job.compute_units)
    kernel = replace(call.kernel, arch=arch)

    def sample(*arguments: Any, **options: Any) -> sim.Run:
        return replace(call.sample(*arguments, **options), kernel=kernel)

    time = timing.time_launch(sample, call.grid)
    found = asdict(time.work), time.estimate.workgroups_per_cu
    write_whole(_path(job), json.dumps(found).encode())
