import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_types_is_current():
    generated = runpy.run_path(str(DOCS / "generate.py"))["types_page"]()
    assert (DOCS / "types.md").read_text("utf-8") == generated, "run `python docs/generate.py`"
