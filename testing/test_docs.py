"""The manual's snippets and examples run, and its links lead somewhere.

`docs/snippets.py` says which blocks of a page run.
"""

import re
import runpy
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import standin
import torch

import tilelang_mfma

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted({*ROOT.glob("examples/*.py")} - {ROOT / "examples/language_model.py"})
"""The language model is downloaded, and has a test of its own."""
SNIPPETS = runpy.run_path(str(ROOT / "docs/snippets.py"))
FENCE, scripts = SNIPPETS["FENCE"], SNIPPETS["scripts"]
ESTIMATE = re.compile(r"[\d,.]+ (?:µs a call|us  schedule.*)")
LINK = re.compile(r"""\]\(([^)\s]+)|\b(?:src|href)="([^"]+)"|^\[.+\]: +(\S+)""", re.MULTILINE)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """What GitHub makes of the headings."""
    headings = re.findall(r"^#+ +(.+)", prose(page), re.MULTILINE)
    return {
        re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings
    }


def broken_links(page):
    for match in LINK.finditer(re.sub(r"`[^`]*`", "", prose(page))):
        link = urlsplit(match[match.lastindex])
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (
            not target.exists()
            or (link.fragment and target.suffix == ".md" and link.fragment not in anchors(target))
        ):
            yield link.geturl()


@pytest.fixture
def stock_tilelang():
    """As a reader starts: a page that needs `enable()` has to say so."""
    tilelang_mfma.disable()
    yield
    tilelang_mfma.disable()
    tilelang_mfma.enable()


@pytest.fixture
def readers_machine(request):
    """Under the stand-in it is an MI300X, on which tensors are where the reader put them."""
    if request.config.getoption("--device") != "standin":
        yield
        return
    machine = standin.install()
    with machine.present(("gfx942",)), machine.several_devices():
        yield


@pytest.mark.usefixtures("stock_tilelang", "readers_machine")
@pytest.mark.parametrize("page", [p for p in PAGES if any(scripts(p))], ids=lambda p: p.name)
def test_snippets_run_and_print_the_quoted_estimates(page, request, tmp_path, monkeypatch, capsys):
    device = request.config.getoption("--device")
    if device == "standin" and page.stem == "attention-tutorial":
        pytest.skip("timing its full-size kernel would simulate every workgroup")
    monkeypatch.chdir(tmp_path)
    for number, code in enumerate(scripts(page)):
        script = tmp_path / f"{page.stem}_{number}.py"  # TileLang reads a kernel from its file.
        script.write_text(code, "utf-8")
        runpy.run_path(str(script), run_name="__main__")
    if device == "sim":
        quoted = ESTIMATE.findall(page.read_text("utf-8"))
        assert {*quoted} <= {*ESTIMATE.findall(capsys.readouterr().out)}


@pytest.mark.usefixtures("stock_tilelang", "readers_machine")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_examples_run_beside_a_gpu(example, request, monkeypatch):
    if request.config.getoption("--device") == "sim":
        pytest.skip("the examples' own tests run them on the simulator")
    monkeypatch.setattr(sys, "argv", [str(example)])
    if request.config.getoption("--device") == "standin":  # Dynamo cannot trace its tensors.
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    runpy.run_path(str(example), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_faults_in_a_page_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n[ok](#a-b-c) [ok](page.md) [no](page.md#d) ![no](e.png) `f[0](x)`\n"
        '<img src="g.png">\n```py\nh[0](y)\n```\n- item\n  ```python\n  1 / 0\n  ```\n'
    )
    assert list(broken_links(page)) == ["page.md#d", "e.png", "g.png"]
    assert list(scripts(page)) == ["1 / 0\n"]


def test_a_diff_edits_the_first_block_at_one_place(tmp_path):
    page = tmp_path / "page.md"
    start = "```python\na = 1\nb = 1\n```\n```python\nonce\n```\n"
    page.write_text(start + "```diff\n-a = 1\n+a = 2\n@@\n b = 1\n+c = 3\n```\n```python\nd\n```\n")
    assert list(scripts(page)) == ["a = 1\nb = 1\n\nonce\n", "a = 2\nb = 1\nc = 3\n\nd\n"]
    page.write_text(start + "```diff\n-= 1\n```\n")
    with pytest.raises(ValueError, match="matches 2 places"):
        list(scripts(page))
