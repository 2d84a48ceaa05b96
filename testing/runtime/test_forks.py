"""A process forks while another of its threads is in the middle of our work."""

import contextlib
import functools
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tilelang
import torch
from runtime_kernels import add_constant, hip
from tilelang.cache.kernel_cache import KernelCache

import tilelang_mfma
from tilelang_mfma import forks, ops
from tilelang_mfma.runtime import targets
from tilelang_mfma.seams import backend, passes
from tilelang_mfma.toolchain import Listing, processes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def holds_in_a_child(check):
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = 0 if check() else 1
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def stopped_in(work):
    """Runs `work(stop)` in another thread, which stays in its first call of `stop()` meanwhile."""
    reached, resume = threading.Event(), threading.Event()

    def stop():
        if not reached.is_set():
            reached.set()
            resume.wait()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work, stop)
        try:
            assert reached.wait(60)
            yield
        finally:
            resume.set()
        working.result()


def linear_is_right(columns):
    return ops.linear(torch.ones(3, 64).half(), torch.ones(columns, 64).half()).eq(64).all()


def test_during_an_operators_first_call_the_child_is_left_disabled_and_can_call(monkeypatch):
    tilelang_mfma.disable()
    lower = passes.lower_module

    def call(stop):
        monkeypatch.setattr(passes, "lower_module", lambda *args: stop() or lower(*args))
        assert linear_is_right(37)

    with stopped_in(call):
        assert holds_in_a_child(lambda: backend.enabled_chip() is None and linear_is_right(41))


def test_during_a_cached_property(monkeypatch):
    descriptor = vars(Listing)["resources"]
    assert isinstance(descriptor, functools.cached_property)

    def read(stop):
        monkeypatch.setattr(descriptor, "func", lambda _: stop() or {})
        return Listing("gfx942", "").resources

    with stopped_in(read):
        assert holds_in_a_child(lambda: Listing("gfx950", "").resources == {})


def test_while_tilelangs_cache_and_a_kernels_own_lock_are_held(monkeypatch):
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx942",))
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    adapter = tilelang.compile(add_constant(1), target=hip()).adapter

    def hold(stop):
        with KernelCache._lock, adapter._executable_lock:
            stop()

    with stopped_in(hold):
        assert holds_in_a_child(
            lambda: KernelCache._lock.acquire(False) and adapter._executable_lock.acquire(False)
        )


def test_a_lock_that_the_forking_thread_holds_stays_its_own():
    with backend.enabled():
        assert holds_in_a_child(backend._lock._is_owned)


def test_during_an_import_the_child_imports_again(tmp_path, monkeypatch):
    (tmp_path / "half_imported.py").write_text("import sys\nsys.stop_here()\nDONE = True")
    monkeypatch.syspath_prepend(tmp_path)

    def load(stop):
        monkeypatch.setattr(sys, "stop_here", stop, raising=False)
        importlib.import_module("half_imported")
        del sys.modules["half_imported"]

    with stopped_in(load):
        assert holds_in_a_child(lambda: importlib.import_module("half_imported").DONE)


def test_an_import_that_cannot_run_twice_is_finished_first(tmp_path, monkeypatch):
    source = "import sys, time\nsys.started.set()\ntime.sleep(0.3)\nDONE = True"
    (tmp_path / "run_once.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "started", threading.Event(), raising=False)
    monkeypatch.setattr(forks, "_AWAITED_IMPORTS", ("run_once",))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(importlib.import_module, "run_once")
        assert sys.started.wait(60)
        assert holds_in_a_child(lambda: sys.modules["run_once"].DONE)
    del sys.modules["run_once"]


def test_a_child_never_holds_the_pipes_of_a_compiler_that_is_starting(monkeypatch):
    starting, started, popen = threading.Event(), threading.Event(), subprocess.Popen

    def slowly(*args, **options):
        starting.set()
        time.sleep(0.3)
        process = popen(*args, **options)
        started.set()
        return process

    monkeypatch.setattr(subprocess, "Popen", slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(processes.run, ["true"])
        assert starting.wait(60)
        assert holds_in_a_child(started.is_set)
