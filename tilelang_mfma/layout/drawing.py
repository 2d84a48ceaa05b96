"""Draws grids of labelled cells, whose meaning the caller gives.

A grid too large to label is drawn twice: whole, in colour alone, and a viewport of it with labels.
Labels are outlines stamped from one path a character, because a matplotlib `Text` for each cell
takes seconds. Lengths are in inches, and affect only the pictures' looks.
"""

from __future__ import annotations

import io
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch, Rectangle
from matplotlib.path import Path
from matplotlib.textpath import TextPath, text_to_path
from matplotlib.transforms import Affine2D

Viewport = tuple[range, range]

INK = "#1a1a1a"
ALARM = "#a50f15"

_DPI, _STRIPE = 100, 6
_CELL = 0.32
_OVERVIEW = 16 * _CELL
_LEFT, _RIGHT, _ABOVE, _BELOW = 0.62, 0.25, 0.5, 0.2
_LINE = 0.2
_LEAST_WIDTH, _WIDEST_ROW = 4.4, 19.0
_CHARACTERS_PER_INCH = 14.5
_WHOLE_CELLS, _WHOLE_SIDE = 1024, 64
_LINES = {2: ((-0.14, 0.125), (0.26, 0.095)), 3: ((-0.3, 0.085), (0, 0.12), (0.3, 0.085))}
"""By the number of lines in a cell: how far each is below its centre, in cells, and its size."""
_FONT = FontProperties(family="DejaVu Sans", weight="normal", style="normal", size=1)
_CORNER = Path([(0.5, -0.5), (0.5, -0.14), (0.14, -0.5), (0.5, -0.5)], closed=True)


@dataclass(frozen=True, eq=False)
class CellGrid:
    title: str
    notes: Sequence[str]
    axes: tuple[str, str]
    colours: np.ndarray
    """RGB, of [row, column, stripe]: a cell may be striped."""
    label: Callable[[int, int], tuple[str, ...]]
    """A cell's lines: two or three, of which the last but one is large."""
    groups: np.ndarray
    """A border runs between neighbours that differ here."""
    legend: Sequence[tuple[Any, str]] = ()
    """Colours, and what each means."""
    outlined: np.ndarray | None = None
    flagged: np.ndarray | None = None
    regions: np.ndarray | None = None
    """Numbers for the overview to show, where they come in large enough rectangles."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.colours.shape[0], self.colours.shape[1]


class Picture(Figure):
    """Shows itself in a notebook, although pyplot does not hold on to it."""

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def default_viewport(shape: tuple[int, int], around: tuple[int, int] = (0, 0)) -> Viewport:
    """Chooses what to label: all of a small grid, or a large one's part with the cell `around`."""
    rows, columns = shape
    if rows * columns > _WHOLE_CELLS or max(shape) > _WHOLE_SIDE:
        rows, columns = min(rows, 16 if columns > 16 else 32), min(columns, 32)
    top, left = around[0] // rows * rows, around[1] // columns * columns
    return range(top, min(top + rows, shape[0])), range(left, min(left + columns, shape[1]))


def draw(panels: Sequence[tuple[CellGrid, Viewport]]) -> Picture:
    """Draws the grids side by side while they fit, and then on a new row."""
    placed, x, y, width, height = [], 0.0, 0.0, 0.0, 0.0
    for panel in (_Panel(grid, shown) for grid, shown in panels):
        if x and x + panel.width > _WIDEST_ROW:
            x, y = 0.0, height
        placed.append((panel, x, y))
        x += panel.width
        width, height = max(width, x), max(height, y + panel.height)
    figure = Picture(figsize=(width, height), dpi=_DPI, facecolor="white")
    figure.set_layout_engine("none")
    for panel, x, y in placed:
        panel.draw(figure, x, y)
    return figure


class _Panel:
    """Lays out a grid with its title above, and its legend and notes below."""

    def __init__(self, grid: CellGrid, shown: Viewport) -> None:
        self._grid, self._viewport = grid, shown
        rows, columns = grid.shape
        detail = (len(shown[1]) * _CELL, len(shown[0]) * _CELL)
        top = 2 * _LINE + _ABOVE
        self._overview = None
        self._detail = (_LEFT, top, *detail)
        if (len(shown[0]), len(shown[1])) != grid.shape:
            wide = columns >= 4 * rows
            scale = min(_CELL, (detail[0] if wide else _OVERVIEW) / max(rows, columns))
            across, down = max(columns * scale, 1.6), max(rows * scale, 0.5)
            self._overview = (_LEFT, top, across, down)
            self._detail = (
                (_LEFT, top + down + _BELOW + _ABOVE, *detail)
                if wide
                else (2 * _LEFT + across + _RIGHT, top, *detail)
            )
        boxes = [box for box in (self._overview, self._detail) if box]
        self._bottom = max(y + down for _, y, _, down in boxes) + _BELOW / 2
        right = max(x + across for x, _, across, _ in boxes)
        titled = _LEFT + len(grid.title) / _CHARACTERS_PER_INCH * 1.6
        self.width = max(right, _LEAST_WIDTH, min(titled, _WIDEST_ROW)) + _RIGHT

        room = int((self.width - _LEFT - _RIGHT) * _CHARACTERS_PER_INCH)
        self._notes = [line for note in grid.notes for line in textwrap.wrap(note, room)]
        longest = max((len(text) for _, text in grid.legend), default=0)
        self._legend_columns = max(room // (longest + 3), 1)
        self._legend_lines = -(-len(grid.legend) // self._legend_columns)
        self._legend_columns = -(-len(grid.legend) // max(self._legend_lines, 1))
        self.height = self._bottom + (self._legend_lines + len(self._notes) + 1.2) * _LINE

    def draw(self, figure: Figure, x: float, y: float) -> None:
        grid, (width, height) = self._grid, figure.get_size_inches()

        def at(left: float, top: float) -> tuple[float, float]:
            return (x + left) / width, 1 - (y + top) / height

        def axes(left: float, top: float, across: float, down: float) -> Axes:
            return figure.add_axes((*at(left, top + down), across / width, down / height))

        def write(top: float, text: str, size: float, weight: str = "normal") -> None:
            style = {"size": size, "weight": weight, "color": INK, "linespacing": 1.45}
            figure.text(*at(_LEFT, top), text, style, va="top", parse_math=False, usetex=False)

        write(0.14, grid.title, 12, "bold")
        _draw_detail(axes(*self._detail), grid, self._viewport)
        if self._overview:
            _draw_overview(axes(*self._overview), grid, self._viewport, self._overview[2:])
        if grid.legend:
            count = self._legend_columns  # Matplotlib fills a legend column by column.
            entries = [entry for column in range(count) for entry in grid.legend[column::count]]
            figure.legend(
                handles=[Patch(fc=colour, ec=INK, lw=0.4, label=s) for colour, s in entries],
                loc="upper left",
                bbox_to_anchor=at(_LEFT, self._bottom),
                ncols=self._legend_columns,
                fontsize=9,
                labelcolor=INK,
                frameon=False,
                borderpad=0,
                borderaxespad=0,
                handlelength=1.1,
                handletextpad=0.4,
                columnspacing=1.0,
            )
        write(self._bottom + (self._legend_lines + 0.3) * _LINE, "\n".join(self._notes), 9)


def _draw_detail(axes: Axes, grid: CellGrid, shown: Viewport) -> None:
    _frame(axes, grid, shown, (1, 1))
    rows, columns = shown
    part = np.ix_(rows, columns)
    colours = grid.colours[part].reshape(len(rows), -1, 3)
    axes.pcolormesh(
        np.linspace(columns.start, columns.stop, colours.shape[1] + 1) - 0.5,
        np.arange(rows.start, rows.stop + 1) - 0.5,
        colours,
    )
    every = np.arange(len(rows) * len(columns)).reshape(len(rows), -1)
    _borders(axes, every, shown, "white", 0.4)
    _borders(axes, grid.groups[part], shown, "#555555", 0.6)
    if grid.outlined is not None:
        _borders(axes, grid.outlined[part], shown, INK, 2.2, closed=True)
    if grid.flagged is not None:
        corners = np.argwhere(grid.flagged[part])[:, ::-1] + (columns.start, rows.start)
        _stamp(axes, _CORNER, corners, (_CELL, -_CELL), ALARM)
    cells = [(column, row, grid.label(row, column)) for row in rows for column in columns]
    for line, (drop, size) in enumerate(_LINES[len(cells[0][2])]):
        _write(axes, ((x, y + drop, label[line]) for x, y, label in cells), size)


def _draw_overview(axes: Axes, grid: CellGrid, shown: Viewport, size: tuple[float, float]) -> None:
    rows, columns = grid.shape
    steps = (size[1] / rows, size[0] / columns)
    ticks = [1 << max(int(np.ceil(np.log2(0.3 / step))), 0) for step in steps]
    whole = (range(rows), range(columns))
    _frame(axes, grid, whole, ticks)

    # Stripes and flags do not fit in a cell here, so they become diagonal lines of pixels.
    down, across = (
        np.arange(max(n, round(length * _DPI)))
        for n, length in zip(grid.shape, size[::-1], strict=True)
    )
    at = np.ix_(down * rows // len(down), across * columns // len(across))
    diagonal = np.add.outer(down, across)
    pixels = grid.colours[(*at, diagonal // _STRIPE % grid.colours.shape[2])]
    if grid.flagged is not None:
        pixels[grid.flagged[at] & (diagonal % (2 * _STRIPE) < 2)] = to_rgb(ALARM)
    axes.imshow(pixels, extent=(*axes.get_xlim(), *axes.get_ylim()), aspect="auto")
    if grid.outlined is not None:
        _borders(axes, grid.outlined, whole, INK, 0.9, closed=True)
    if grid.regions is not None:
        _number_regions(axes, grid.regions, steps)
    corner = (shown[1].start - 0.5, shown[0].start - 0.5)
    for colour, width in (("white", 3.5), (INK, 1.5)):
        box = Rectangle(corner, len(shown[1]), len(shown[0]), fill=False, ec=colour, lw=width)
        axes.add_patch(box).set(clip_on=False, zorder=5)


def _number_regions(axes: Axes, regions: np.ndarray, steps: tuple[float, float]) -> None:
    cuts = [
        np.flatnonzero(np.r_[True, np.diff(table, axis=0).any(axis=1), True])
        for table in (regions, regions.T)
    ]
    if all(np.diff(cut).min() * step > 0.14 for cut, step in zip(cuts, steps, strict=True)):
        _borders(axes, regions, (range(len(regions)), range(len(regions.T))), "white", 0.8)
        rows, columns = ((cut[1:] + cut[:-1] - 1) / 2 for cut in cuts)
        labels = ((x, y, str(regions[int(y), int(x)])) for y in rows for x in columns)
        _write(axes, labels, 0.12)


def _frame(axes: Axes, grid: CellGrid, shown: Viewport, steps: Sequence[int]) -> None:
    rows, columns = shown
    axes.set(
        xlim=(columns.start - 0.5, columns.stop - 0.5), ylim=(rows.stop - 0.5, rows.start - 0.5)
    )
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    for axis, name, cells, step in zip(
        (axes.yaxis, axes.xaxis), grid.axes, shown, steps, strict=True
    ):
        if len(cells) > 16 and step == 1:
            step = 4
        axis.set_ticks([cell for cell in cells if cell % step == 0])
        axis.set_label_text(name, size=10, color=INK, parse_math=False)
    if len(grid.axes[0]) < 3:
        axes.yaxis.label.set(rotation=0, va="center", ha="right")
    axes.tick_params(labelsize=8, length=2, pad=2, colors=INK)
    axes.grid(False)


def _borders(
    axes: Axes, groups: np.ndarray, shown: Viewport, colour: str, width: float, closed: bool = False
) -> None:
    """Draws lines between cells that differ. If `closed`, the cells outside count as 0."""
    groups = np.pad(groups, 1, "constant" if closed else "edge")
    corner = np.array([shown[1].start, shown[0].start]) - 0.5
    lines = []
    for changes, direction in (
        (groups[1:, 1:-1] != groups[:-1, 1:-1], (1, 0)),
        (groups[1:-1, 1:] != groups[1:-1, :-1], (0, 1)),
    ):
        starts = np.argwhere(changes)[:, ::-1] + corner
        lines += list(np.stack([starts, starts + direction], axis=1))
    style = {"colors": colour, "linewidths": width, "capstyle": "projecting"}
    axes.add_collection(LineCollection(lines, clip_on=not closed, zorder=3, **style), autolim=False)


@cache
def _advance(character: str) -> float:
    """Measures a character at size 1. Bars on both sides make its side bearings count."""
    measure = text_to_path.get_text_width_height_descent
    return measure(f"|{character}|", _FONT, False)[0] - measure("||", _FONT, False)[0]


def _write(axes: Axes, labels: Iterable[tuple[float, float, str]], size: float) -> None:
    """Centres each text on its point, made smaller if it is wider than a cell."""
    inches = axes.transData + axes.figure.dpi_scale_trans.inverted()
    stamps: dict[tuple[str, float], list[np.ndarray]] = defaultdict(list)
    for x, y, text in labels:
        centre = inches.transform((x, y))
        edges = np.cumsum([0, *map(_advance, text)])
        fitted = min(size, np.floor(0.86 * _CELL / max(edges[-1], 1) * 200) / 200)
        for character, edge in zip(text, edges - edges[-1] / 2, strict=False):
            stamps[character, fitted].append(np.add(centre, (edge * fitted, 0)))
    for (character, fitted), places in stamps.items():
        if not character.isspace():
            glyph = TextPath((0, -0.36), character, prop=_FONT)  # Half of a digit's height down.
            _stamp(axes, glyph, inches.inverted().transform(places), (fitted, fitted), INK)


def _stamp(
    axes: Axes, path: Path, offsets: np.ndarray, scale: tuple[float, float], colour: str
) -> None:
    if len(offsets):
        stamps = PathCollection([path], offsets=offsets, offset_transform=axes.transData)
        stamps.set_transform(Affine2D().scale(*scale) + axes.figure.dpi_scale_trans)
        stamps.set(facecolor=colour, edgecolor="none", zorder=4, snap=False)
        axes.add_collection(stamps, autolim=False)
