"""The generator, the shrinker and the workers, whatever the compiler does."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import tilelang
import tvm_ffi
from tilelang.engine.callback import register_hip_postproc

from benchmarks.simulations import Simulations

from . import workers
from .check import CRASHED, DECLINED, INVALID, REFUSED, RIGHT, WRONG, Outcome, check
from .command import main
from .generator import draw
from .program import Program
from .shrink import shrink

SOURCE = """
import tilelang.language as T

CHIP = "gfx942"
VALUES = {"n": 3}

@T.prim_func
def main(A: T.Tensor((64, 16), "float32"), B: T.Tensor((16, 16), "float32"), n: T.int32):
    with T.Kernel(1, threads=64):
        s = T.alloc_shared((16, 16), "float32")
        f = T.alloc_fragment((16, 16), "float32")
        T.clear(f)
        for k in T.serial(n):
            T.copy(A[k * 16, 0], s)
            for i, j in T.Parallel(16, 16):
                f[i, j] += 1
                B[i, j] += s[j, i] + f[i, j]
"""


def test_a_seed_always_gives_the_same_program():
    assert draw(1).source == draw(1).source != draw(2).source


def test_one_wrong_element_is_noticed():
    program = Program(SOURCE)
    results = Program(SOURCE).expected
    assert program.difference(results) is None
    results["B"][3, 4] += 1
    assert program.difference(results).startswith("1 of 256 in B")


def test_the_compiler_is_not_blamed_for_an_undefined_program():
    assert check(SOURCE.replace("T.clear(f)", "pass")).verdict == INVALID


@pytest.mark.parametrize(
    ("allowed", "message", "verdict"),
    [
        (["call"], "A and B overlap", DECLINED),
        (["call"], "A overlaps another argument", REFUSED),
        (["kernel"], "A and B overlap", REFUSED),
    ],
)
def test_only_a_refusal_that_is_allowed_and_clear_passes(monkeypatch, allowed, message, verdict):
    def refuse(*_):
        raise ValueError(message)

    monkeypatch.setattr(tilelang.JITKernel, "__call__", refuse)
    assert check(f"{SOURCE}OVERLAP = ('A', 'B', 0)\nMAY_REFUSE = {allowed}").verdict == verdict


def test_shrinking_keeps_the_fault_and_what_makes_it_defined():
    def fails_to_transpose(source):
        try:
            Program(source)
        except Exception:
            return Outcome(INVALID)
        return Outcome(WRONG if "s[j, i]" in source else RIGHT)

    small, outcome = shrink(SOURCE, Outcome(WRONG), fails_to_transpose)
    assert outcome.verdict == WRONG
    body = small.partition("threads=64):")[2].replace("for (i, j)", "for i, j")  # Python 3.10's.
    assert [line.strip() for line in body.strip().splitlines()] == [
        "s = T.alloc_shared((16, 16), 'float32')",
        "T.copy(A[0, 0], s)",
        "for i, j in T.Parallel(16, 16):",
        "B[i, j] += s[j, i]",
    ]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_outlives_a_death_and_a_hang():
    acts = {"die": lambda: os._exit(3), "hang": lambda: time.sleep(600), "pass": Outcome}
    with workers.Worker(lambda case: acts[case](), timeout=3) as worker:
        outcomes = dict(workers.check_all(acts, [worker]))
    assert [outcome.verdict for outcome in outcomes.values()] == [CRASHED, CRASHED, RIGHT]
    assert "died" in outcomes["die"].detail
    assert "still running" in outcomes["hang"].detail


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_command_checks_a_file(tmp_path, capsys, device, monkeypatch):
    if device != "cpu":
        pytest.skip("a forked process cannot use the GPU")
    (path := tmp_path / "program.py").write_text(SOURCE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for flags, skips in (([], False), ([], True), (["--fresh"], False)):
        assert main([str(path), "--jobs", "1", *flags]) == 0
        printed = capsys.readouterr().out
        assert "1 right, 0 wrong" in printed
        assert ("1 were not simulated" in printed) == skips


def test_a_pass_serves_only_the_same_machine_code_and_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(tilelang.env, "is_cache_enabled", lambda: False)  # As the command does
    run = partial(check, simulations=Simulations(tmp_path))
    assert [run(SOURCE).simulated for _ in range(2)] == [True, False]
    assert run(SOURCE.replace('"n": 3', '"n": 2')).simulated
    try:
        register_hip_postproc(lambda code, _: f"// Another source, the same code.\n{code}")
        assert not run(SOURCE).simulated
        register_hip_postproc(lambda code, _: code.replace("1.000000e+00f", "2.0f"))
        assert [run(SOURCE).verdict for _ in range(2)] == [WRONG, WRONG]
    finally:
        tvm_ffi.remove_global_func("tilelang_callback_hip_postproc")


def test_arguments_that_overlap_are_always_simulated(tmp_path):
    source = f"{SOURCE}OVERLAP = ('A', 'B', 1024)"
    outcomes = [check(source, Simulations(tmp_path)) for _ in range(2)]
    assert [(each.verdict, each.simulated) for each in outcomes] == [(RIGHT, True)] * 2


def test_the_command_starts_in_a_fresh_process():
    command = [sys.executable, "-m", "testing.programs", "5", "--schedule", "compiler", "--show"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "T.Pipelined" in done.stdout, done.stderr
