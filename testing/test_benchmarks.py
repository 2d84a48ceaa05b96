"""The benchmark's machinery: that it judges rightly, not how fast anything is."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks import __main__ as command
from benchmarks import calibration, measure, report, store
from benchmarks.gemm_rows import Gemm
from benchmarks.results import Counted, Estimated, Result
from benchmarks.search import best_knobs
from benchmarks.targets import verdicts

ROOT = Path(__file__).parents[1]
MEASUREMENTS = ROOT.parent / "shared/hardware/measurements.json"
ROW = Gemm("gfx942", "f16", "nt", 256, ragged=False)


@pytest.fixture(autouse=True)
def private_store(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "store")


def result(compiler, busy=0.97, **changes):
    counted = Counted(1024, 16, 0, 8, 0, 1024, 1024, 0, 200, 65536, [1, 2])
    estimated = Estimated(1024 / busy, busy, 1e5, 1, "")
    return Result(ROW.name, compiler, {}, replace(counted, **changes), estimated, correct=True)


def missed(ours, triton=None, stock=None):
    results = (ours, triton or result("triton"), stock or result("stock", busy=0.5))
    table = {ROW: {each.compiler: each for each in results}}
    return [verdict.target for verdict in verdicts(table) if not verdict.met]


def test_a_tie_with_triton_meets_the_targets():
    assert missed(result("ours")) == []


@pytest.mark.parametrize(
    ("ours", "word"),
    [
        (result("ours", mfma_cycles=1040), "MFMA cycles"),
        (result("ours", lds=16.5), "LDS"),
        (result("ours", valu=9), "VALU"),
        (result("ours", least_in_flight=1008), "in flight"),
        (result("ours", scratch_bytes=4), "scratch"),
        (result("ours", conflict_cycles=1), "conflicts"),
        (result("ours", busy=0.96), "Loop cycles"),
        (replace(result("ours"), correct=False), "torch"),
    ],
)
def test_each_loss_misses_its_own_target(ours, word):
    (target,) = missed(ours)
    assert word in target


def test_the_estimated_targets_need_their_margins():
    (target,) = missed(result("ours", busy=0.96), triton=result("triton", busy=0.89))
    assert "1.1×" in target
    (target,) = missed(result("ours", busy=0.94), triton=result("triton", busy=0.5))
    assert "95%" in target
    assert "1.5×" in missed(result("ours"), stock=result("stock", busy=0.7))[0]


def test_a_row_that_we_cannot_compile_is_a_miss():
    refused = Result(ROW.name, "ours", problem="ValueError: a | b")
    assert len(missed(refused)) == 9
    assert "ValueError: a \\| b" in report.as_markdown({ROW: {"ours": refused}})


def test_the_search_turns_one_knob_at_a_time_unless_exhaustive():
    costs = {(0, 0): 5, (1, 0): 4, (1, 1): 3, (2, 2): 1}
    knobs = {"a": (0, 1, 2), "b": (0, 1, 2)}

    def cost(point):
        return costs.get((point["a"], point["b"]), 9)

    assert best_knobs(knobs, cost) == {"a": 1, "b": 1}
    assert best_knobs(knobs, cost, exhaustive=True) == {"a": 2, "b": 2}


def test_a_stored_result_serves_only_its_own_row():
    first, second = result("triton"), result("triton", valu=1)
    assert store.kept(ROW, "triton", False, lambda: first, fresh=False) == first
    assert store.kept(ROW, "triton", False, lambda: second, fresh=False) == first
    other = replace(ROW, order="nn")
    assert store.kept(other, "triton", False, lambda: second, fresh=False) == second
    assert store.kept(ROW, "triton", False, lambda: second, fresh=True) == second


def test_the_small_run_notices_a_wrong_result():
    class Shifted(Gemm):
        def reference(self, *inputs):
            return super().reference(*inputs).roll(1, dims=0)

    wrong = measure.measure(Shifted("gfx950", "f16", "nt", 128, ragged=True), "triton-plain")
    assert wrong.correct is False
    assert "differ from torch's" in wrong.problem


def test_the_command_reproduces_the_known_counts_of_stock_and_triton(tmp_path):
    output, dump = tmp_path / "results.json", tmp_path / "a dump"
    arguments = ["gfx942/gemm-f16-nt-128-4096", "--compilers", "stock", "triton-plain"]
    assert command.main([*arguments, "--json", str(output), "--dump", str(dump)]) == 0
    document = json.loads(output.read_text())
    names = ("mfma_cycles", "lds", "valu", "least_in_flight")
    found = [[each["counted"][name] for name in names] for each in document["results"]]
    assert found == [[1024, 24, 18, 0], [1024, 24, 16, 1024]]
    assert [each["correct"] for each in document["results"]] == [True, True]
    assert "v_mfma" in (dump / "gfx942/gemm-f16-nt-128-4096/triton-plain.s").read_text()


@pytest.mark.parametrize(("pattern", "message"), [("f64", "--list"), ("(", "regular expression")])
def test_a_bad_pattern_is_explained(pattern, message, capsys):
    with pytest.raises(SystemExit):
        command.main([pattern])
    assert message in capsys.readouterr().err


def test_the_model_is_frozen_at_the_documented_errors():
    assert "\n".join(calibration.table()) in (ROOT / "docs/cycle-model.md").read_text()


@pytest.mark.skipif(not MEASUREMENTS.exists(), reason="needs the published measurements")
def test_calibration_quotes_the_published_figures():
    published = set()
    for row in json.loads(MEASUREMENTS.read_text())["rows"]:
        measured = row["measured"]
        if "mfma_busy_pct" in measured:
            published.add(measured["mfma_busy_pct"])
        elif "loop_cycles" in measured:
            ideal = row["config"]["ideal_loop_cycles"]
            published.add(round(100 * ideal / measured["loop_cycles"], 2))
    assert {figure for case in calibration.CASES for figure in case.busy_percent} <= published
