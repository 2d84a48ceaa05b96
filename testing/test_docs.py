"""The manual's snippets and examples run, and its links lead somewhere.

A page's `python` blocks run in order, as one module. A fragment takes another fence, such as `py`.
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
FENCE = re.compile(r"^( *)```(\w*).*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"""\]\(([^)\s]+)|\b(?:src|href)="([^"]+)"|^\[.+\]: +(\S+)""", re.MULTILINE)


def program(page):
    """The page with all but its Python blanked, so that a traceback's line is the page's."""
    text = page.read_text("utf-8")
    lines = [""] * (text.count("\n") + 1)
    for fence in FENCE.finditer(text):
        indent, language, code = fence.groups()
        if language == "python":
            for number, line in enumerate(code.splitlines(), text.count("\n", 0, fence.start(3))):
                lines[number] = line.removeprefix(indent)
    return "\n".join(lines)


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
@pytest.mark.parametrize("page", [p for p in PAGES if program(p).strip()], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    # TileLang reads a kernel's source from its file.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(page), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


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
    assert program(page).rstrip() == "\n" * 8 + "1 / 0"
