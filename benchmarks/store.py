"""Keeps the other compilers' results, so that a run after a change to ours redoes only ours."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import tilelang_mfma
from benchmarks.results import FORMAT_VERSION, Result
from benchmarks.rows import Row

_HERE = Path(__file__).parent
_PACKAGE = Path(tilelang_mfma.__file__).parent


def folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tilelang-mfma" / "benchmarks"


def _key(row: Row, compiler: str, options: object) -> str:
    """Covers the kernel's text, its compiler and the judge. `--fresh` covers the rest."""
    files = [_PACKAGE / "arch.py", _HERE / "results.py", *_PACKAGE.glob("sim/timing/*.py")]
    parts = [FORMAT_VERSION, row, compiler, options, row.workgroup_macs]
    if compiler == "stock":
        files += _PACKAGE.glob("toolchain/include/**/*.h")
        parts += [version("tilelang"), version("ziglang"), row.prim_func(False, 2).script()]
    else:
        call = row.triton_call(*row.arguments(small=True))
        parts += [version("triton"), call.function.cache_key, call.keywords, row.triton_knobs()]
    texts = (path.read_text() for path in sorted(files))
    return hashlib.sha256(repr([*parts, *texts]).encode()).hexdigest()


def kept(
    row: Row, compiler: str, options: object, measure: Callable[[], Result], fresh: bool
) -> Result:
    """The stored result, or else `measure()`. One without figures is never stored."""
    path = folder() / f"{_key(row, compiler, options)}.json"
    if path.exists() and not fresh:
        return Result.from_json(json.loads(path.read_text())["result"])
    result = measure()
    if result.counted:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"version": FORMAT_VERSION, "result": asdict(result)}))
        draft.replace(path)
    return result
