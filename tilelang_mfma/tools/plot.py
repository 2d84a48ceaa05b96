"""Draws layouts, for `plot_layout`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tilelang_mfma.arch import GFX942, get_arch
from tilelang_mfma.intrinsics.catalogue import Instruction
from tilelang_mfma.layout import drawing
from tilelang_mfma.tools.grids import difference, grid_of
from tilelang_mfma.tools.instructions import find_instruction, operand_view
from tilelang_mfma.tools.views import AXES, View, times

FORMATS = ("png", "svg", "pdf")
_MOST_LABELLED = 128 * 128


def plot_layout(
    what: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    operand: str | None = None,
    buffer: str | None = None,
    against: Any = None,
    window: tuple[slice, slice] | None = None,
    axes: Sequence[str] | None = None,
    title: str | None = None,
    dtype: Any = None,
    arch: str | None = None,
) -> Figure:
    """Draws which lane and register hold each element of a tile, or which LDS bank does.

    Args:
        what: An instruction's name, a TileLang `Fragment` or `Layout`, or a compiled kernel.
        path: Where to save the picture, ending in .png, .svg or .pdf.
        operand: An instruction's "A", "B", "C", "scale_a" or "scale_b". The default is the first
            three together.
        buffer: The name of a kernel's fragment or shared buffer.
        against: A second layout, to show where the two differ: another operand or buffer of
            `what` by name, a `Fragment` or `Layout`, or a pair such as `(kernel, "c")`.
        window: The rows and columns to label, such as `numpy.s_[32:48, :32]`. The default is all
            of a small tile, and a corner of a large one.
        axes: The names of the rows and the columns, such as "MK".
        title: In place of the layout's name.
        dtype: The elements of a `Layout` (float16 by default), or of an f8f6f4 operand (e4m3).
        arch: The chip whose banks a `Layout` is drawn on. The default is the one that `enable`
            was given, or gfx942.
    """
    if path is not None and Path(path).suffix[1:].lower() not in FORMATS:
        raise ValueError(f"cannot tell the format of {str(path)!r}: end it in .png, .svg or .pdf")
    if axes is not None and len(axes) != 2:
        raise ValueError(f"axes is {axes!r}, but must name the rows and the columns, as 'MK' does")
    is_instruction = isinstance(what, str | Instruction)
    if (buffer if is_instruction else operand) is not None:
        raise ValueError("operand= goes with an instruction, and buffer= with a compiled kernel")
    dtype = None if dtype is None else str(dtype).removeprefix("torch.")
    look, part = _source(what, dtype, arch, axes), operand or buffer

    if is_instruction and part is None and against is None:
        views = [look(role) for role in AXES]
    else:
        views = [look(part)]
    if isinstance(against, str) and part is not None:
        views.append(look(against))
    elif against is not None:
        other, name = against if isinstance(against, tuple) else (against, None)
        views.append(_source(other, dtype, arch, axes)(name))
    if axes is not None:
        views = [replace(view, axes=(axes[0], axes[1])) for view in views]

    grids, focus = [grid_of(view) for view in views], (0, 0)
    if title is not None:
        grids[0] = replace(grids[0], title=title)
    if against is not None:
        grids.append(difference(*views))
        focus = divmod(int(np.argmax(grids[-1].groups > 0)), grids[-1].shape[1])
    figure = drawing.draw([(grid, _window(window, grid.shape, focus)) for grid in grids])
    if path is not None:
        figure.savefig(path)
    return figure


def _source(
    what: Any, dtype: str | None, arch: str | None, axes: Sequence[str] | None
) -> Callable[[str | None], View]:
    """Returns a function that gives the view of each part of `what`."""
    if not isinstance(what, str | Instruction):
        return _tilelang_source(what, dtype, arch, axes)
    instruction = find_instruction(what) if isinstance(what, str) else what
    if arch is not None and get_arch(arch).name not in instruction.cycles:
        raise ValueError(f"{arch} lacks {instruction.name}: use {', '.join(instruction.cycles)}")

    def look(operand: str | None) -> View:
        if operand is None:
            raise ValueError(
                f"say which operand of {instruction.name} to compare, with operand='A' or "
                f"against=({instruction.name!r}, 'A')"
            )
        return operand_view(instruction, operand, dtype)

    return look


def _tilelang_source(
    what: Any, dtype: str | None, arch: str | None, axes: Sequence[str] | None
) -> Callable[[str | None], View]:
    # TileLang takes seconds to load, and an instruction is drawn without it.
    from tilelang import JITKernel
    from tilelang.layout import Layout

    from tilelang_mfma.seams.backend import enabled_chip
    from tilelang_mfma.tools.compiled import Compiled
    from tilelang_mfma.tools.layouts import layout_view, read_by_a_gemm

    def whole_layout(part: str | None) -> View:
        kind = type(what).__name__
        if part is not None:
            raise ValueError(f"a {kind} has no part {part!r}: leave out buffer=")
        view = layout_view(kind, what, dtype, get_arch(arch or enabled_chip() or GFX942))
        if view.memory is None:
            return view
        return read_by_a_gemm(replace(view, axes=(axes[0], axes[1])) if axes else view)

    def one_buffer(name: str | None) -> View:
        if name is None:
            raise ValueError(f"say which buffer= to draw: one of {', '.join(compiled.buffers())}")
        return compiled.buffer(name)

    if isinstance(what, Layout):
        return whole_layout
    if not isinstance(what, JITKernel):
        raise TypeError(
            f"cannot draw a {type(what).__name__}: pass an instruction's name, a TileLang Fragment "
            "or Layout, or what tilelang.compile returns"
        )
    compiled = Compiled(what)
    return one_buffer


def _window(window: Any, shape: tuple[int, int], focus: tuple[int, int]) -> drawing.Viewport:
    if window is None:
        return drawing.default_viewport(shape, focus)
    slices = window if isinstance(window, tuple) and len(window) == 2 else (None, None)
    if not all(isinstance(s, slice) and s.step in (None, 1) for s in slices):
        raise ValueError(f"window is {window!r}: give two slices, such as numpy.s_[:16, 32:64]")
    rows, columns = (range(n)[s] for n, s in zip(shape, window, strict=True))
    if not 0 < len(rows) * len(columns) <= _MOST_LABELLED:
        raise ValueError(
            f"the window takes {len(rows)}×{len(columns)} cells of a {times(shape)} tile, but 1 to "
            f"{_MOST_LABELLED} can be labelled: move or shrink it"
        )
    return rows, columns
