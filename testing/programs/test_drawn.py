"""The first few drawn programs, and rare ones that were kept. The command runs many more."""

from pathlib import Path

import pytest

from .check import RIGHT, check

KEPT = sorted(Path(__file__).with_name("kept").glob("*.py"))


@pytest.mark.parametrize("seed", range(40))
def test_a_drawn_program_is_exact(seed):
    outcome = check(seed)
    assert outcome.passed, f"{outcome}\nTry: python -m testing.programs {seed} --shrink"


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_a_kept_program_is_exact(path):
    outcome = check(path.read_text())
    assert outcome.verdict == RIGHT, str(outcome)
