"""Runs one file: an example as a script, and tests through pytest, each in its own process."""

import contextlib
import dataclasses
import functools
import os
import random
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
import tilelang.testing
import torch
from _pytest.runner import runtestprotocol

import tilelang_mfma
from tilelang_mfma.runtime.adapter import CACHE

from .case import Case, Check, Lowering, Outcome, Result, Settings, Status
from .isolation import isolated, summary
from .session import SESSION, Skipped
from .staging import write_case
from .tests import ASSERTS_STOCK

_MET = ("requires_cuda", "requires_rocm", "requires_cdna", "requires_cuda_or_cdna")


def warm_up() -> None:
    """Does once, before any fork, what the first kernel of each process would."""

    def fill(out: T.Tensor((64,), "float32")) -> None:
        with T.Kernel(1, threads=64):
            T.fill(out, 1)

    torch.set_num_threads(1)
    tilelang_mfma.enable()
    CACHE.clear_cache()  # A kernel from the cache would not repeat the warnings that tests expect.
    with contextlib.suppress(ValueError):  # TVM's first error takes a second to read its symbols.
        tilelang.tvm.target.Target("none")
    torch.testing.assert_close(tilelang.compile(T.prim_func(fill), [0])(), torch.ones(64))


def run_case(case: Case, tree: Path, settings: Settings) -> list[Result]:
    """Runs one file in its own process. Raises if it cannot even be imported or adapted."""
    finished = isolated(lambda: _run_file(case, tree, settings))
    if finished.value is None:
        raise RuntimeError(f"{case.path} could not be run: {finished.error}\n{finished.log}")
    return finished.value


def _run_file(case: Case, tree: Path, settings: Settings) -> list[Result]:
    path = write_case(case, tree)
    os.chdir(path.parent)
    sys.argv = [str(path)]
    sys.path[:0] = [str(path.parent), str(tree)]
    # Without this, our own `examples` package could be found in place of the tree's.
    (tree / "examples" / "__init__.py").touch()
    sys.modules.pop("examples", None)
    SESSION.install(case.chip)
    if case.holds_tests:
        return _run_tests(case, path, settings)
    script = functools.partial(runpy.run_path, str(path), run_name="__main__")
    return [_result(case.path, script, case.check, case.chip, settings)]


def _result(
    name: str, body: Callable[[], object], check: Check, chip: str, settings: Settings
) -> Result:
    def run(lowering: Lowering) -> Outcome:
        SESSION.start(lowering, check, chip)
        try:
            body()
        except (Skipped, pytest.skip.Exception) as reason:
            return Outcome(Status.SKIP, str(reason))
        return SESSION.finish()

    def attempt(lowering: Lowering) -> Outcome:
        finished = isolated(lambda: run(lowering), settings.timeout)
        outcome = finished.value or Outcome(Status.FAIL, finished.error, finished.log)
        return dataclasses.replace(outcome, seconds=finished.seconds)

    asserts_stock = name.rpartition("::")[2].partition("[")[0] in ASSERTS_STOCK
    return Result(name, settings.outcomes(attempt), asserts_stock)


def _run_tests(case: Case, path: Path, settings: Settings) -> list[Result]:
    for name in _MET:
        setattr(tilelang.testing, name, _Met())
    tilelang.testing.requires_gfx950 = pytest.mark.gfx950
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugin = _Plugin(case, settings)
    options = ["-c", os.devnull, "--rootdir", str(path.parent), "--noconftest", "--capture=no"]
    options += ["--assert=plain", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    if (code := pytest.main([str(path), *options], [plugin])) not in (0, 5):
        raise RuntimeError(f"pytest ended with {code!r}")
    return plugin.results


class _Met:
    """Stands for one of TileLang's `requires_` decorators, and skips nothing."""

    def __call__(self, test: object = None, **_: object) -> object:
        return self if test is None else test

    def marks(self, *_: object, **__: object) -> list[object]:
        return []


class _Plugin:
    """Has pytest collect the tests, and runs each in a process of its own."""

    def __init__(self, case: Case, settings: Settings) -> None:
        self._case, self._settings = case, settings
        self._error: BaseException | None = None
        self.results: list[Result] = []

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("the file cannot be imported")
        for item in self._chosen(session.items):
            chip = "gfx950" if item.get_closest_marker("gfx950") else self._case.chip
            name = f"{self._case.path}::{item.nodeid.partition('::')[2]}"
            body = functools.partial(self._run, item)
            self.results.append(_result(name, body, self._case.check, chip, self._settings))
        return True

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and self._error is None:
            self._error = call.excinfo.value

    def _run(self, item: pytest.Item) -> None:
        item.config.option.tbstyle = "no"
        runtestprotocol(item, log=False)
        if self._error and item.get_closest_marker("xfail"):
            raise Skipped(f"is expected to fail: {summary(self._error)}")
        if self._error:
            raise self._error

    def _chosen(self, items: list[pytest.Item]) -> list[pytest.Item]:
        by_test: dict[str, list[pytest.Item]] = {}
        for item in items:
            left_out = self._case.skip and re.search(self._case.skip, item.name)
            if not (left_out or _is_marked_off(item)):
                by_test.setdefault(item.nodeid.partition("[")[0], []).append(item)
        chosen = set()
        for sets in by_test.values():
            count = min(self._settings.sample or len(sets), len(sets))
            chosen.update(random.Random(0).sample(sets, count))
        return [item for item in items if item in chosen]


def _is_marked_off(item: pytest.Item) -> bool:
    """Whether the test is a benchmark, or needs a particular NVIDIA chip or another backend."""
    unmet = any(mark.args and mark.args[0] is True for mark in item.iter_markers("skipif"))
    return unmet or any(item.get_closest_marker(name) for name in ("skip", "perf"))
