"""Draws the page's roofline and timeline as SVG. `page.css` colours them; `page.js` adds tips."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import count, groupby
from math import ceil, floor, log10

from tilelang_mfma.sim.timing import Interval
from tilelang_mfma.tools.compiled import Record
from tilelang_mfma.tools.prose import figure

_KINDS = {
    "MFMA": "mfma",
    "MFMA issue": "mfma wait",
    "VALU": "valu",
    "LDS access": "lds",
    "LDS wait": "lds wait",
    "global access": "global",
    "global memory wait": "global wait",
    "barrier": "barrier",
    "other": "other",
}
"""The legend, with each entry's CSS classes."""
_ACCESSES = {"LDS": "LDS access", "global": "global access", "scratch": "global access"}
_ROW, _BAR = 28, 11
_TICKS = 12
_MOST_BARS = 4000


def _tag(name: str, content: str = "", /, **attributes: float | str) -> str:
    """Wraps markup in a tag. Write `class_` for `class`, and `data_tip` for `data-tip`."""
    pairs = (
        (key.rstrip("_").replace("_", "-"), escape(v) if isinstance(v, str) else f"{v:.6g}")
        for key, v in attributes.items()
    )
    listed = "".join(f' {key}="{value}"' for key, value in pairs)
    return f"<{name}{listed}>{content}</{name}>"


def _label(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return _tag("text", escape(text), x=x, y=y, text_anchor=anchor)


def _svg(kind: str, width: int, height: int, label: str, shapes: Sequence[str]) -> str:
    box = f"0 0 {width} {height}"
    return _tag("svg", "".join(shapes), class_=kind, viewBox=box, role="img", aria_label=label)


def roofline(facts: Record) -> str:
    """Draws a point for each kernel with MFMAs under the chip's peaks, or else nothing."""
    times = {k["symbol"]: k["time"] for k in facts["kernels"] if k["time"] and k["time"]["flops"]}
    if not times:
        return ""
    points = {s: (t["flops"] / max(t["memory_bytes"], 1), t["tflops"]) for s, t in times.items()}
    peak, bandwidth = max(t["peak_tflops"] for t in times.values()), facts["time"]["peak_tb_per_s"]
    intensities, rates = zip((peak / bandwidth, peak), *points.values(), strict=True)
    across = _decades(min(*intensities, peak / bandwidth / 10) / 1.5, max(intensities) * 1.5)
    up = _decades(min(min(rates) / 1.5, bandwidth * 10 ** across[0]), peak * 1.5)
    width, height, left, right, top, bottom = 416, 260, 52, 392, 24, 222

    def x(intensity: float) -> float:
        return left + (right - left) * (log10(intensity) - across[0]) / (len(across) - 1)

    def y(rate: float) -> float:
        return bottom - (bottom - top) * (log10(rate) - up[0]) / (len(up) - 1)

    shapes = [_label("TFLOPS", 0, 12, "start"), _label("FLOP a byte", (left + right) / 2, 256)]
    for tick in (10.0**power for power in across):
        shapes.append(_tag("line", x1=x(tick), x2=x(tick), y1=top, y2=bottom))
        shapes.append(_label(figure(tick), x(tick), bottom + 16))
    for tick in (10.0**power for power in up):
        shapes.append(_tag("line", x1=left, x2=right, y1=y(tick), y2=y(tick)))
        shapes.append(_label(figure(tick), left - 6, y(tick) + 4, "end"))
    start = y(bandwidth * 10.0 ** across[0])
    roof = f"{left},{start:.1f} {x(peak / bandwidth):.1f},{y(peak):.1f} {right},{y(peak):.1f}"
    shapes.append(_tag("polyline", points=roof))
    shapes.append(_label(f"Roofline: {bandwidth:g} TB/s, {figure(peak)} TFLOPS", right, 12, "end"))
    for symbol, (intensity, rate) in points.items():
        tip = f"{symbol}\n{figure(rate)} TFLOPS, estimated\n{figure(intensity)} FLOP a byte"
        shapes.append(_tag("circle", cx=x(intensity), cy=y(rate), r=6, data_tip=tip))
    return _svg("roofline", width, height, "Roofline, estimated", shapes)


def _decades(least: float, most: float) -> range:
    return range(floor(log10(least)), ceil(log10(most)) + 1)


def timeline(intervals: Sequence[Interval], sources: Mapping[int, str], occupancy: int) -> str:
    """Draws two bars for each wave: its MFMAs, above what it issues or waits for meanwhile."""
    waves, clocks = 1 + max(i.wave for i in intervals), max(i.end for i in intervals)
    width, left, right, bottom = 1180, 56, 1156, waves * _ROW
    scale = (right - left) / clocks
    shapes = [_label(f"wave {wave}", 0, wave * _ROW + _BAR + 4, "start") for wave in range(waves)]
    steps = (unit * 10**power for power in count() for unit in (1, 2, 5))
    for tick in range(0, clocks + 1, next(step for step in steps if step * _TICKS > clocks)):
        shapes.append(_tag("line", x1=left + tick * scale, x2=left + tick * scale, y1=0, y2=bottom))
        shapes.append(_label(f"{tick:,}", left + tick * scale, bottom + 14))
    shapes.append(_label("clocks", 0, bottom + 14, "start"))
    for bar in _bars(intervals, clocks * waves * 2 // _MOST_BARS):
        instruction = bar.instruction
        tip = [
            f"wave {bar.wave}, clocks {bar.start} to {bar.end}: {bar.what}",
            instruction.text,
            f"assembly line {instruction.line}",
            sources.get(instruction.line, "no known source line"),
        ]
        shapes.append(
            _tag(
                "rect",
                class_=_KINDS[_kind(bar.what)],
                x=left + bar.start * scale,
                y=bar.wave * _ROW + (0 if bar.what == "MFMA" else _BAR + 1),
                width=(bar.end - bar.start) * scale,
                height=_BAR,
                shape_rendering="crispEdges",
                data_tip="\n".join(tip),
            )
        )
    shown = {_kind(interval.what) for interval in intervals}
    legend = (_tag("span", _tag("i", class_=css) + k) for k, css in _KINDS.items() if k in shown)
    chart = _svg("timeline", width, bottom + 20, "Timeline of each wave, estimated", shapes)
    note = "A wave's upper bar is its MFMAs. The lower is what it issues or waits for meanwhile."
    if occupancy > 1:
        note += f" This is one of {occupancy} workgroups that take turns on the compute unit."
    return (
        _tag("div", chart, class_="wide")
        + _tag("p", "".join(legend), class_="legend")
        + _tag("p", note)
    )


def _kind(what: str) -> str:
    return what if what in _KINDS else _ACCESSES.get(what.split()[0], "other")


def _bars(intervals: Sequence[Interval], grain: int) -> Iterator[Interval]:
    """Keeps a long iteration's page small: the longest bar in `grain` clocks stands for all."""

    def row(interval: Interval) -> tuple[int, bool]:
        return interval.wave, interval.what == "MFMA"

    if len(intervals) <= _MOST_BARS:
        yield from intervals
        return
    for _, same_row in groupby(sorted(intervals, key=row), row):
        for _, group in groupby(same_row, lambda interval: interval.start // max(grain, 1)):
            near = list(group)
            longest = max(near, key=lambda interval: interval.end - interval.start)
            yield longest._replace(start=near[0].start, end=near[-1].end)
