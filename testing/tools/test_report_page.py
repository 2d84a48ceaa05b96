"""The report's page, in Chromium."""

import json
import shutil

import pytest
import tools_kernels as made

from tilelang_mfma import report
from tilelang_mfma.tools.page import as_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must raise no error and ask for nothing else."""
    page, events, path = browser.new_page(), [], tmp_path / "a report.html"
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: events.append(request.url))

    def open_page(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        page.frames[-1].wait_for_selector("body[data-ready]")
        return page

    yield open_page
    page.close()
    assert events == [path.as_uri()]


def point(page, title, shape, row, column):
    canvas = page.locator("figure", has=page.get_by_text(title)).locator("canvas").first
    box = canvas.bounding_box()
    x, y = (column + 0.5) * box["width"] / shape[1], (row + 0.5) * box["height"] / shape[0]
    canvas.hover(position={"x": x, "y": y})
    return page.inner_text("#tip").splitlines()


def test_pointing_shows_wave_lane_register_and_bank(show):
    page = show(report(made.conflicted()).html())
    name, holder, *_, place, conflict = point(page, "A (a)", (32, 64), 19, 42)
    assert name == "A (a)[M=19, K=42]"
    assert holder == "wave 1, lane 19, register 10"
    assert (place, conflict) == (f"bank 21, offset {19 * 64 + 42}", "4-way bank conflict")
    assert point(page, "C (c)", (32, 32), 3, 6)[1:] == [
        "wave 0, lane 19, register 2",
        "no bank: it is in registers",
    ]
    page.mouse.move(0, 0)
    assert page.locator("#tip").is_hidden()


def test_the_roofline_and_the_timeline_explain_themselves(show):
    found = report(made.conflicted())
    page = show(found.html())
    dot, roof = page.locator(".roofline circle"), page.locator(".roofline polyline").bounding_box()
    dot.hover()
    assert f"{json.loads(found.json())['time']['tflops']:.3g} TFLOPS, est" in page.inner_text(
        "#tip"
    )
    assert dot.bounding_box()["y"] > roof["y"]
    assert page.locator(".timeline text", has_text="wave").count() == 2
    page.locator(".timeline rect.mfma:not(.wait)").first.hover()
    what, instruction, _, source = page.inner_text("#tip").splitlines()
    assert what.startswith("wave 0") and instruction.startswith("v_mfma")
    assert source == made.line_of(made.__file__, "Reads a.")


def test_arrow_keys_move_within_a_tile(show):
    page = show(report(made.two_launches()).html())
    page.locator("canvas").first.focus()
    for key in ("ArrowUp", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#tip").startswith("A (a)[M=1, K=2]\nwave 0, lane 1, register 2")
    lines = point(page, "sums: 16", (1, 16), 0, 5)
    assert lines[0] == "sums[5]" and "more replicas" in lines[-2]


def test_names_with_markup_stay_text(show, monkeypatch):
    def renamed(record):
        text = json.dumps(record)
        for name in ("a", "b", "c", "main", kernel.symbol):
            text = text.replace(f': "{name}"', f": {json.dumps(name + made.MARKUP)}")
        return json.loads(text)

    found = report(made.conflicted())
    (kernel,) = found._compiled.kernels
    vars(kernel).update(plan=renamed(kernel.plan))
    for cached in ("_tiles", "_fragments"):
        del vars(kernel)[cached]
    paths = dict.fromkeys(range(len(found.assembly())), made.MARKUP)
    monkeypatch.setattr(found._compiled.executable, "source_lines", lambda: paths)
    page = show(as_page(renamed(json.loads(found.json())), found._compiled, found._runs))
    page.locator(".timeline rect.mfma:not(.wait)").first.hover()
    assert page.inner_text("#tip").endswith(made.MARKUP)
    page.locator(".roofline circle").hover()
    assert page.inner_text("#tip").startswith(kernel.symbol + made.MARKUP)
    assert page.title().startswith(f"main{made.MARKUP} on gfx942")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    assert point(page, "A (a", (32, 64), 0, 0)[0] == f"A (a{made.MARKUP})[M=0, K=0]"
    assert page.inner_text("main").count(made.MARKUP) > 10


def test_a_notebook_shows_the_page_in_a_frame(show):
    page = show('<meta charset="utf-8">' + report(made.by_hand())._repr_html_())
    frame = page.frames[-1]
    frame.locator("canvas").first.hover(position={"x": 1, "y": 1})
    assert "bank 0, offset 0" in frame.inner_text("#tip")
