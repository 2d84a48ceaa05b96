import pytest

from benchmarks.report import _joined


@pytest.mark.parametrize(
    ("figures", "cell"),
    [("1 2 1 –", "1 / 2 / 1"), ("– 1 – 2", "– / 1 / – / 2"), ("1 – 1 –", "1"), ("– –", "–")],
)
def test_a_cell_keeps_each_different_figure_in_its_compilers_place(figures, cell):
    assert _joined(figures.split()) == cell
