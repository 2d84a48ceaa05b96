"""The benchmark's machinery: that it judges rightly, not how fast anything is."""

import json
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("triton", minversion="3.9")

from benchmarks import __main__ as command
from benchmarks import measure, report, simulations, store
from benchmarks.fused_rows import fused_rows
from benchmarks.gemm_rows import Gemm
from benchmarks.model_rows import Attention, MlaDecode
from benchmarks.results import Counted, Estimated, Result
from benchmarks.search import best_knobs
from benchmarks.simulations import Simulations
from benchmarks.targets import verdicts
from compatibility import download
from tilelang_mfma import sim
from tilelang_mfma.sim import timing

ROOT = Path(__file__).parents[1]
ROW = Gemm("gfx942", "f16", "nt", 256, ragged=False)


@pytest.fixture(autouse=True)
def private_store(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "folder", lambda: tmp_path / "store")


@pytest.fixture
def priced_as_given(monkeypatch):
    """A launch's work is then just its microseconds."""
    monkeypatch.setattr(timing, "price", lambda work: work)


def result(compiler, time=None, **changes):
    counted = Counted(1024, 16, 0, 8, 0, 1024, 1024, 0, 200, 65536, [1, 2])
    figures = replace(counted, **changes), Estimated(1056, 0.97, 1e5, 1, "")
    return Result(ROW.name, compiler, {}, *figures, (time,) if time else (), correct=True)


def kept(row, measured, fresh=False):
    judge_again = partial(measure.judge_again, row)
    return store.kept(row, "triton", False, lambda: measured, judge_again, fresh)


def missed(ours):
    results = ours, result("triton", 100), result("stock", 300)
    table = {ROW: {each.compiler: each for each in results}}
    return [verdict.target for verdict in verdicts(table) if not verdict.met]


@pytest.mark.usefixtures("priced_as_given")
@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (result("ours", 100, lds=99, valu=99), []),
        (result("ours", 100, scratch_bytes=4), ["scratch"]),
        (replace(result("ours", 100), correct=False), ["torch"]),
        (result("ours", 101), ["Triton's"]),
        (replace(result("ours"), work=(200, 105)), ["stock", "Triton's"]),
    ],
)
def test_each_loss_misses_its_own_target(ours, words):
    assert all(word in target for word, target in zip(words, missed(ours), strict=True))


@pytest.mark.usefixtures("priced_as_given")
@pytest.mark.parametrize(
    ("name", "other", "just_met", "word"),
    [
        ("attention-128-bf16-causal", "aiter", 100, "Attention"),
        ("gemm-mxfp4-nt-256-4096-preshuffled", "aiter", 102, "MXFP4"),
        ("mla-decode", "aiter", 105, "MLA"),
        ("attention-8-waves-sum-last", "attention-8-waves-usual", 105, "order"),
    ],
)
def test_each_margin_is_held_to_its_own_rival(name, other, just_met, word):
    rows = {row.name.removeprefix("gfx950/"): row for row in command.all_rows()}

    def unmet(time):
        table = {rows[name]: {"ours": result("ours", time)}}
        row, compiler = (rows[other], "ours") if other in rows else (rows[name], other)
        table.setdefault(row, {})[compiler] = result(compiler, 100)
        return [verdict.target for verdict in verdicts(table) if not verdict.met]

    assert unmet(just_met) == []
    (target,) = unmet(just_met + 1)
    assert word in target


@pytest.mark.usefixtures("priced_as_given")
def test_a_row_that_we_cannot_compile_is_a_miss():
    refused = Result(ROW.name, "ours", problem="ValueError: a | b")
    assert len(missed(refused)) == 4
    assert "ValueError: a \\| b" in report.as_markdown({ROW: {"ours": refused}})


def test_an_operator_is_timed_on_the_rows_problem():
    row = Attention("gfx950", 64, "bf16", causal=False)
    (work,) = measure.measure(row, "ops").work
    assert (work.chip, work.flops) == ("gfx950", 4 * 32 * 4096**2 * 64)


def test_the_search_turns_one_knob_at_a_time_from_each_value_of_the_first():
    costs = {(0, 0, 0): 5, (0, 1, 0): 4, (1, 0, 1): 6, (1, 1, 1): 3, (1, 2, 2): 1}
    knobs = {"a": (0, 1), "b": (0, 1, 2), "c": (0, 1, 2)}

    def cost(point):
        return costs.get(tuple(point.values()), 9)

    assert best_knobs(knobs, cost) == {"a": 1, "b": 1, "c": 1}
    assert best_knobs(knobs, cost, exhaustive=True) == {"a": 1, "b": 2, "c": 2}


def test_a_stored_result_serves_only_its_own_row():
    first, second = result("triton"), result("triton", valu=1)
    assert kept(ROW, first) == first
    assert kept(ROW, second) == first
    assert kept(replace(ROW, order="nn"), second) == second
    assert kept(ROW, second, fresh=True) == second


def test_a_changed_model_judges_the_stored_choice_again_with_no_new_search(monkeypatch):
    config = {"matrix_instr_nonkdim": 32, "num_stages": 1}
    row = replace(ROW, tile=128)
    kept(row, replace(result("triton"), config=config, correct=False, problem="a race"))
    monkeypatch.setattr(store, "_judge", lambda row: "another model")
    again = kept(row, result("triton"))
    assert (again.config, again.correct, again.problem) == (config, False, "a race")
    assert "v_mfma_f32_32x32" in again.assembly
    assert again.work[0].flops == 2 * 4096**3
    assert kept(row, result("triton")) == again


def test_our_row_is_simulated_again_only_if_its_code_or_reference_changes(monkeypatch, tmp_path):
    row, calls, launch = Gemm("gfx950", "f16", "nt", 128, ragged=False), [], sim.launch
    monkeypatch.setattr(sim, "launch", lambda *a, **k: calls.append(a) or launch(*a, **k))

    def simulated(work):
        calls.clear()
        return work(simulations=Simulations(tmp_path)), len(calls)

    first, count = simulated(partial(measure.measure, row, "ours"))
    assert first.correct and count > 1
    assert simulated(partial(measure.measure, row, "ours")) == (first, 0)
    assert simulated(partial(measure._check, row, "ours", {"num_stages": 3})) == ("", 1)
    monkeypatch.setattr(Gemm, "reference", lambda self, a, b: a.double() @ b.double().T + 1)
    for _ in range(2):
        problem, count = simulated(partial(measure._check, row, "ours", {}))
        assert "differ from torch's" in problem and count == 1


def test_a_fresh_failure_or_another_simulator_ends_a_remembered_pass(monkeypatch, tmp_path):
    def result(outcome, fresh=False):
        return Simulations(tmp_path, fresh).result(lambda: outcome, lambda: ["code"])

    assert [result(1), result(2), result(0, fresh=True), result(3)] == [1, 1, 0, 3]
    monkeypatch.setattr(simulations, "_SIMULATOR", "another")
    assert result(4) == 4


@pytest.mark.usefixtures("priced_as_given")
def test_whole_calls_are_compared_wherever_a_rival_has_a_kernel():
    mla, times = MlaDecode("gfx950"), {"ours": 10, "triton": 20, "aiter": 5}
    table = {
        row: {
            name: replace(result(name, time), config={"kernel": "k"} if name == "aiter" else {})
            for name, time in times.items()
            if row.has_kernel(name)
        }
        for row in (ROW, mla)
    }
    page = report.as_page(table, "this command")
    assert f"| {ROW.name} | 10.0 | 20.0 | – | 2.00× | – |" in page
    assert f"| {mla.name} | 10.0 | – | 5.0 | – | 0.50× |" in page
    assert f"| {mla.name} | `k` | {mla.aiter.differences} |" in page
    assert "Generated by `this command`" in page
    results = json.loads(report.as_json(table))["results"]
    assert [each["estimated_microseconds"] for each in results] == [10, 20, 10, 5]


def test_without_aiters_wheel_the_other_compilers_go_on(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(download, "_pip", lambda *_: subprocess.CompletedProcess((), 1, "offline"))
    assert "offline" in measure.measure(MlaDecode("gfx942"), "aiter").problem


def test_tritons_ragged_gemm_is_timed_on_a_whole_tile():
    row = Gemm("gfx942", "int8", "nt", 256, ragged=True)
    *inputs, c = row.arguments(small=False)
    work = row.triton_call(*inputs, c.fill_(77)).compile(row.arch).work()
    assert (c != 77).sum() > 0.99 * 256 * 256
    assert c.nbytes <= work.stored_bytes <= 4096**2 * c.itemsize  # Edges may count as whole.


def test_tritons_causal_attention_matches_torch():
    assert measure.measure(Attention("gfx950", 64, "bf16", causal=True), "triton-plain").correct


@pytest.mark.parametrize(
    "row",
    [row for arch in command.ARCHS for row in fused_rows(arch) if "4-waves" not in row.name],
    ids=lambda row: row.name,
)
def test_each_fused_row_matches_torch(row):
    assert measure._check(row, "ours", {}) == ""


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
    stock, triton = (each["estimated_microseconds"] for each in document["results"])
    assert stock > triton > 2 * 4096**3 / 1307e6  # No faster than the chip's peak.
    assert "v_mfma" in (dump / "gfx942/gemm-f16-nt-128-4096/triton-plain.s").read_text()


@pytest.mark.parametrize(("pattern", "message"), [("f64", "--list"), ("(", "regular expression")])
def test_a_bad_pattern_is_explained(pattern, message, capsys):
    with pytest.raises(SystemExit):
        command.main([pattern])
    assert message in capsys.readouterr().err
