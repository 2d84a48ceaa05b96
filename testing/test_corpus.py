"""The corpus's machinery and judging, on a draft and on mocks. Nothing is downloaded."""

import json
import math
import os
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import tilelang
import tilelang.language as T
import torch

import tilelang_mfma
from benchmarks import corpus
from benchmarks.call_times import call_time
from benchmarks.corpus import __main__ as command
from benchmarks.corpus import libraries, measure, tables
from benchmarks.corpus.case import Case
from benchmarks.corpus.results import BASELINE, Figures, Record, Result
from benchmarks.corpus.targets import PAIRS, Row, verdicts
from benchmarks.simulations import Simulations
from tilelang_mfma.arch import get_arch
from tilelang_mfma.sim.timing import price


@pytest.fixture(autouse=True)
def default_chip():
    yield
    tilelang_mfma.enable()


@tilelang.jit(out_idx=[1])
def doubling(n, lds=256):
    @T.prim_func
    def double(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(n // lds, threads=min(lds, 1024)) as b:
            s = T.alloc_shared((lds,), "float32")
            T.copy(X[b * lds], s)
            for i in T.Parallel(lds):
                s[i] *= 2
            for i in T.Parallel(lds):
                Y[b * lds + i] = s[lds - 1 - i]

    return double


def mock_case(factor=2, lds=256):
    def host(arch, n):
        x = torch.randn(n)
        return doubling(n, lds)(x), lambda: factor * x.view(-1, lds).flip(1).flatten()

    return Case("mock/double", "elementwise", host, {"n": lds}, {"n": 8 * lds})


def measured(case, compiler="ours", **options):
    return measure.measure(case, "gfx942", compiler, measure.Method(**options))[0]


@pytest.mark.parametrize("compiler", ["ours", "stock"])
def test_a_kernel_is_checked_and_timed(compiler):
    result = measured(mock_case(), compiler)
    assert result.correct and result.microseconds > 0
    assert result.figures.lds_bytes == 1024


def test_a_wrong_kernel_has_no_time_to_compare():
    result = measured(mock_case(factor=3))
    assert result.correct is False and "differ" in result.problem
    assert result.figures and result.microseconds is None


@pytest.mark.parametrize("compiler", ["ours", "stock"])
def test_too_much_lds_is_a_refusal(compiler):
    assert "bytes of LDS" in measured(mock_case(lds=32768), compiler).refusal


def test_a_crash_is_a_result():
    assert measured(replace(mock_case(), host=lambda arch, n: os._exit(3))).refusal == "crashed: 3"


def test_only_what_changed_is_simulated_again(tmp_path, monkeypatch):
    simulations = Simulations(tmp_path)
    first = measured(mock_case(), simulations=simulations)
    monkeypatch.setattr(measure, "call_time", None)
    assert measured(mock_case(), simulations=simulations) == first
    assert measured(mock_case(factor=3), simulations=simulations).correct is False
    monkeypatch.setattr(measure, "difference", None)
    assert measured(mock_case(), simulations=simulations).correct


def test_a_draft_loads_with_its_arguments():
    kernel, (x,) = corpus.load("drafts/transpose", "gfx950", small=True)
    assert kernel.target.attrs["mcpu"] == "gfx950"
    assert torch.equal(kernel(x), x.T)
    with pytest.raises(ValueError, match=r"no kernel 'transpose'.*drafts/transpose"):
        corpus.load("transpose")


def test_repeated_launches_all_count():
    def launching(count):
        @T.prim_func
        def repeat(X: T.Tensor((64,), "float32")):
            for _ in T.serial(count):
                with T.Kernel(1, threads=64):
                    for i in T.Parallel(64):
                        X[i] += 1

        kernel = tilelang.compile(repeat, target={"kind": "hip", "mcpu": "gfx942"})
        return call_time(kernel, [torch.zeros(64)])

    one, three = launching(1), launching(3)
    assert three.launches == 3
    assert three.microseconds == pytest.approx(3 * one.microseconds)
    assert sum(map(price, three.work)) == pytest.approx(three.microseconds)


RIGHT = torch.tensor([1.0, -math.inf, *[0.1] * 999])


@pytest.mark.parametrize(
    ("found", "expected", "agrees"),
    [
        (RIGHT.bfloat16(), RIGHT, True),
        (RIGHT + 0.01, RIGHT, False),  # Each element is near enough, but not the whole.
        (RIGHT + 0.03 * (torch.arange(1001) == 5), RIGHT, False),  # The other way round.
        (RIGHT.nan_to_num(neginf=0), RIGHT, False),
        (RIGHT.where(RIGHT != 1, math.nan), RIGHT, False),
        (RIGHT[None], RIGHT, False),
        (torch.tensor([1000, 1]), torch.tensor([1000, 2]), False),
    ],
)
def test_results_are_compared_by_norm_and_by_element(found, expected, agrees):
    assert (not measure.difference(found, expected, 0.01)) == agrees


def test_a_library_sees_the_chip_and_stubs(tmp_path, monkeypatch):
    (tmp_path / "mocklib").mkdir()
    (tmp_path / "mocklib/__init__.py").write_text("import needs_a_gpu")
    (tmp_path / "mocklib/kernels.py").write_text(
        "import torch\n"
        "from mocklib.utils import is_fp8_fnuz, unknown\n"
        "SEEN = is_fp8_fnuz(), torch.cuda.get_device_properties(0).multi_processor_count\n"
        "TABLE = torch.zeros(2, device='cuda')\n"
    )
    wheel = libraries.Wheel("mocklib", "1", (), ("mocklib.kernels",))
    monkeypatch.setitem(libraries.WHEELS, "mocklib", wheel)
    monkeypatch.setattr(libraries, "unpacked_wheel", lambda *_: tmp_path)
    for chip, seen in [("gfx942", (True, 304)), ("gfx950", (False, 256)), ("gfx942", (True, 304))]:
        zeros = torch.zeros
        with libraries.importable("mocklib", get_arch(chip)):
            module = import_module("mocklib.kernels")
        assert seen == module.SEEN and module.TABLE.is_cpu
        assert "mocklib" not in sys.modules and torch.zeros is zeros
    with pytest.raises(NotImplementedError, match=r"mocklib\.utils\.unknown is a stub"):
        bool(module.unknown)


def took(microseconds, correct=True):
    return Result(Figures(microseconds, 0.5, "stalls", 128, 0, 0, 2), correct)


def judged(rows, chip="gfx942"):
    return [(each.found, each.met) for each in verdicts(chip, rows)]


def test_the_mean_leaves_out_copies_and_what_had_no_time():
    rows = {
        "a/four": Row(took(10), took(40), took(11)),
        "a/same": Row(took(10.1), took(10.1), took(5, correct=False)),
        "a/new": Row(took(99), Result(refusal="LDS"), None),
        "copy/1": Row(took(10), took(10), took(10)),
    }
    assert judged(rows) == [
        ("2.00× on 2 kernels", True),
        ("1.00× `a/same`", True),
        ("1.00× `copy/1`", True),
        ("none", True),
        ("none", True),
    ]


def test_each_miss_is_named():
    rows = {
        "a/slower": Row(took(103), took(100), took(50)),
        "a/behind": Row(took(100), took(100), took(97)),
        "a/refused": Row(Result(refusal="a | b"), took(1), took(1)),
        "a/wrong": Row(took(1, correct=False), took(100), took(1)),
    }
    assert judged(rows) == [
        ("0.99× on 2 kernels", False),
        ("1.03× `a/slower`", False),
        ("2.06× `a/slower`, 1.03× `a/behind`", False),
        ("`a/refused`", False),
        ("`a/wrong`", False),
    ]
    text = tables.as_markdown({"gfx942": rows}, "abc")
    assert text.count("**missed**") == 5 and r"| `a/refused` | ours | a \| b |" in text


@pytest.mark.parametrize(
    ("name", "time", "chip", "verdict"),
    [
        ("skip-if", 62, "gfx942", ("1.24×", True)),
        ("skip-if", 63, "gfx942", ("1.26×", False)),
        ("softcap-alibi-mask", 250, "gfx942", ("2.50×", False)),
        ("softcap-alibi-mask", 250, "gfx950", ("2.50×", True)),
    ],
)
def test_drafts_are_judged_against_each_other(name, time, chip, verdict):
    times = {"drafts/attention": 100, f"drafts/attention-{name}": time}
    assert judged({k: Row(took(v), None, None) for k, v in times.items()}, chip)[-1] == verdict


def test_the_record_covers_the_corpus():
    cases = corpus.CASES.values()
    recorded = {(name, chip) for name, chip, by in Record.read(BASELINE).results if by == "ours"}
    assert recorded == {(case.name, chip) for case in cases for chip in case.chips}
    assert {name for pair in PAIRS for name in (pair.kernel, pair.other)} <= {*corpus.CASES}
    assert sum(case.library in libraries.WHEELS for case in cases) >= 40


def test_a_record_of_another_version_is_refused(tmp_path):
    (path := tmp_path / "old.json").write_text(json.dumps({"version": 0}))
    with pytest.raises(ValueError, match="has version 0"):
        Record.read(path)


def test_the_command_records_and_then_compares(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "CASES", {"mock/double": mock_case()})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = ["--chips", "gfx942", "--baseline", str(path := tmp_path / "baseline.json")]
    assert command.main([*options, "--record", "abc", "--dump", str(tmp_path)]) == 0
    assert "s_endpgm" in (tmp_path / "gfx942/mock/double/ours.s").read_text()
    ((key, result),) = Record.read(path).results.items()
    assert command.main([*options, "--strict"]) == 1
    Record("abc", {key: took(2 * result.microseconds)}).write(path)
    assert command.main([*options, "--strict"]) == 0
    assert "2.00× on 1 kernels" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        command.main([*options, "--record", "other"])
    assert "records abc" in capsys.readouterr().err
