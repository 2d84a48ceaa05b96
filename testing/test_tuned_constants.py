"""The command that changes a constant: that the change reaches the code, and leaves no trace."""

import ast
import re

import pytest

pytest.importorskip("triton", minversion="3.9")

from benchmarks import constants, kernels
from tilelang_mfma.plan import budget, schedules

OPERATOR = "gfx942/ops/linear-bf16-1"


def test_a_change_reaches_the_modules_that_import_the_constant():
    old = budget.FOR_VALUES
    with constants.applied(constants.parse_change("plan.budget.FOR_VALUES=3")):
        assert (budget.FOR_VALUES, schedules.FOR_VALUES) == (3, 3)
    assert old == budget.FOR_VALUES == schedules.FOR_VALUES


def test_another_modules_constant_of_the_same_name_stays():
    change = constants.parse_change("tilelang_mfma.plan.schedules._MOST_UNROLLED=1")
    assert change.bindings == [(schedules, "_MOST_UNROLLED")]


def test_no_cache_hides_a_change_or_keeps_it():
    """The planner's, the operators' and the cache of lowered kernels all lie on this path."""
    make = kernels.kernels()[OPERATOR]
    source = make()[0].get_kernel_source()
    with constants.applied(constants.parse_change("tileop.tilings._SUM=1e9")):
        assert make()[0].get_kernel_source() != source
    assert make()[0].get_kernel_source() == source


def test_only_code_that_differs_is_estimated(capsys, monkeypatch):
    estimated, estimate = [], constants.microseconds
    monkeypatch.setattr(constants, "microseconds", lambda c: estimated.append(c) or estimate(c))
    assert constants.main(["tileop.tilings._SUM=1e9", "-k", f"{OPERATOR}$|gfx942/kkt"]) == 0
    *_, same, different, total = capsys.readouterr().out.splitlines()
    assert (same, total) == ("gfx942/kkt: same machine code", "1 of 2 kernels differ")
    before, after = re.match(rf"{OPERATOR}: estimated (\S+) -> (\S+) µs", different).groups()
    assert before != after
    assert len(estimated) == 2


def test_a_value_that_breaks_the_compiler_is_reported_and_undone():
    make = kernels.kernels()["gfx942/decode"]
    found = constants.effect(constants.parse_change("plan.budget._ITERATIONS_PER_TILE=0"), make)
    assert found.startswith("fails with the change")
    assert budget._ITERATIONS_PER_TILE > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["schedule.overlap._CUTS"], "is not MODULE.NAME=VALUE"),
        (["layout.moves.WIDEST=8"], "is not in plan, schedule"),
        (["plan.nothing.X=1"], "there is no module plan.nothing"),
        (["schedule.overlap._CUT=1"], "it has _CUTS"),
        (["plan.schedules.FOR_VALUES=1"], "defines no constant FOR_VALUES"),
        (["schedule.overlap._CUTS=many"], "give a value like its own"),
        (["schedule.orders._QUARTERS=0.5"], "give a value like its own"),
        (["schedule.overlap._CUTS=8", "-k", "("], "not a regular expression"),
        (["schedule.overlap._CUTS=8", "-k", "gfx1100"], "no kernel matches"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        constants.main(arguments)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("use", ["TWICE = 2 * FOR_VALUES", "def f(room=FOR_VALUES): pass"])
def test_a_constant_that_is_read_on_import_is_refused(monkeypatch, use):
    trees = dict(constants._syntax_trees())
    source = f"from {budget.__name__} import FOR_VALUES\n{use}"
    trees[schedules.__name__] = ast.parse(source)
    monkeypatch.setattr(constants, "_syntax_trees", lambda: trees)
    with pytest.raises(ValueError, match=r"plan\.schedules reads FOR_VALUES as it is imported"):
        constants.parse_change("plan.budget.FOR_VALUES=3")
