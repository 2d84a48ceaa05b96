"""Keeps the other compilers' results. `simulations.py` keeps ours.

Searching a compiler's knobs and checking its results take longest, and are kept until the kernel or
the model's parameters change. Any other change to the model has the chosen kernel judged again.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import tilelang_mfma
from benchmarks.files import write_whole
from benchmarks.model_files import counting_files
from benchmarks.results import FORMAT_VERSION, Result
from benchmarks.rows import Row
from compatibility.download import cache_folder
from tilelang_mfma.arch import get_arch
from tilelang_mfma.sim.timing.parameters import PARAMETERS, PRICES

_HERE = Path(__file__).parent
_PACKAGE = Path(tilelang_mfma.__file__).parent
_CHOICE = ("row", "compiler", "config", "correct", "problem")


def folder() -> Path:
    return cache_folder("benchmarks")


def _digest(parts: Iterable[object], files: Iterable[Path]) -> str:
    texts = (path.read_text() for path in sorted(files))
    return hashlib.sha256(repr([*parts, *texts]).encode()).hexdigest()


def _key(row: Row, compiler: str, options: object) -> str:
    """Covers the kernel's text, its compiler and the cycle model. `--fresh` covers the rest."""
    parts = [FORMAT_VERSION, row, compiler, options, row.workgroup_macs, PARAMETERS[row.arch]]
    if compiler == "stock":
        parts += [version("tilelang"), version("ziglang"), row.prim_func(False, 2).script()]
        return _digest(parts, _PACKAGE.glob("toolchain/include/**/*.h"))
    call = row.triton_call(*row.arguments(small=True))
    parts += [
        PRICES[row.arch],
        version("triton"),
        call.function.cache_key,
        call.keywords,
        row.triton_knobs(),
    ]
    return _digest(parts, ())


def _judge(row: Row) -> str:
    files = [_HERE / "results.py", _HERE / "launches.py", *counting_files()]
    return _digest([get_arch(row.arch)], files)


def kept(
    row: Row,
    compiler: str,
    options: object,
    measure: Callable[[], Result],
    judge_again: Callable[[Result], Result],
    fresh: bool,
) -> Result:
    """The stored result, or else `measure()`. One without figures is never stored."""
    path = folder() / f"{_key(row, compiler, options)}.json"
    if fresh or not path.exists():
        result = measure()
    elif (stored := json.loads(path.read_text()))["judge"] == _judge(row):
        return Result.from_json(stored["result"])
    else:
        result = judge_again(Result(**{name: stored["result"][name] for name in _CHOICE}))
    if result.counted:
        write_whole(path, json.dumps({"judge": _judge(row), "result": asdict(result)}).encode())
    return result
