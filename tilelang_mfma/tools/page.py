"""Writes a report as one HTML page. `page.js` draws the layouts from the tables packed here."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from tilelang_mfma.arch import WAVE
from tilelang_mfma.layout.drawing import ALARM
from tilelang_mfma.sim import timing
from tilelang_mfma.tools import charts, prose
from tilelang_mfma.tools.compiled import Compiled, Record
from tilelang_mfma.tools.grids import describe_conflicts, grid_of
from tilelang_mfma.tools.samples import TracedWorkgroup
from tilelang_mfma.tools.views import View


def as_page(
    facts: Record, compiled: Compiled, runs: Mapping[str, TracedWorkgroup] | None = None
) -> str:
    """Writes the page. Each kernel with a traced run, by its symbol, gets a timeline."""
    style, script = (
        (files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    policy += f"script-src 'sha256-{allowed}'"
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<link rel="icon" href="data:,">',
            _element("title", prose.heading(facts)),
            f'<style>{style}</style>\n<main data-wave="{WAVE}">',
            *_body(facts, compiled, runs or {}),
            '</main>\n<div id="tip" role="status" hidden></div>',
            f"<script>{script}</script>\n</html>",
        ]
    )


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(text)}</{tag}>"


def _body(facts: Record, compiled: Compiled, runs: Mapping[str, TracedWorkgroup]) -> Iterator[str]:
    yield _element("h1", prose.heading(facts))
    yield _section(prose.summary(facts), charts.roofline(facts), ' id="summary"')
    yield _element("p", prose.preamble(facts), ' class="note"')
    yield (
        '<p class="note">Point at a timeline to see the instruction and your line. Point at a '
        "tile, or use the arrow keys on it, to see an element's wave, lane, register and bank.</p>"
    )
    buffers = compiled.buffers()
    for kernel, built in zip(facts["kernels"], compiled.kernels, strict=True):
        yield _element("h2", kernel["symbol"])
        yield from map(_section, prose.cause_sections(kernel))
        if run := runs.get(built.symbol):
            yield _timeline(kernel["sample"], run, compiled.executable.source_lines())
        for section, gemm in zip(prose.gemm_sections(kernel), built.plan["gemms"], strict=True):
            yield _section(section, _tiles(built.operands(gemm)))
        yield from map(_section, prose.kernel_sections(facts, kernel))
    if buffers:
        yield _element("h2", "Buffers")
        yield _section(prose.Section("Fragments and shared tiles", []), _tiles(buffers.values()))


def _timeline(sample: Record, traced: TracedWorkgroup, sources: Mapping[int, str]) -> str:
    span = "one iteration" if sample["counted"]["trips"] > 1 else "the whole kernel"
    intervals = timing.timeline(traced.run, traced.latencies)
    chart = charts.timeline(intervals, sources, sample["estimated"]["workgroups_per_cu"])
    return _section(prose.Section(f"Timeline, estimated: {span}, wave by wave", []), chart)


def _section(section: prose.Section, pictures: str = "", attributes: str = "") -> str:
    rows = (
        _element("dt", label) * bool(label) + _element("dd", text) for label, text in section.rows
    )
    table = f"<dl>{''.join(rows)}</dl>" * bool(section.rows)
    return f"<section{attributes}>{_element('h3', section.title)}{table}{pictures}</section>"


def _tiles(views: Iterable[View]) -> str:
    return f'<div class="tiles">{"".join(map(_figure, views))}</div>'


def _figure(view: View) -> str:
    grid, (rows, columns) = grid_of(view), view.cells
    tables: dict[str, Any] = {}
    if view.holders:
        tables |= {"thread": view.holders.thread, "register": view.holders.register}
    if view.memory:
        tables |= {
            "bank": view.memory.banks,
            "offset": view.memory.offsets,
            "ways": view.memory.ways,
        }
    colours = grid.colours
    if grid.shape != (rows, columns):  # A vector's picture has a row to a replica; here it has one.
        colours = colours[:1]
    tables["pixels"] = (colours * 255).round().astype(np.int64) @ (1, 1 << 8, 1 << 16) - (1 << 24)
    data = {
        "name": view.name,
        "rows": rows,
        "columns": columns,
        "shape": view.shape,
        "axes": view.axes,
        "tables": {name: _packed(table) for name, table in tables.items()},
    }
    notes = list(view.notes)
    if view.memory and not view.holders:
        notes.insert(0, describe_conflicts(view.memory))
    entries = list(grid.legend)
    if view.holders and view.memory and tables["ways"].max() > 1:
        entries.append((ALARM, "conflict"))
    legend = "".join(
        f'<span><i style="background: {to_hex(colour)}"></i>{escape(text)}</span>'
        for colour, text in entries
    )
    axes = f"{view.axes[0]} down, {view.axes[1]} across. " * (len(view.shape) > 1)
    return (
        f'<figure data-view="{escape(json.dumps(data))}">{_element("figcaption", grid.title)}'
        f'<canvas tabindex="0" role="img" aria-label="{escape(grid.title)}"></canvas>'
        f'<p class="legend">{legend}</p>{_element("p", axes + " ".join(notes))}</figure>'
    )


def _packed(table: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(table.astype("<i4").tobytes())).decode()
