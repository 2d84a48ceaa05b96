"""Makes views of TileLang's `Fragment` and `Layout`."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from tilelang.layout import Fragment
from tvm import DataType

from tilelang_mfma.arch import Arch
from tilelang_mfma.device.formats import F16, OPERAND_FORMATS
from tilelang_mfma.intrinsics.tiling import Problem
from tilelang_mfma.layout.tir import NotConstant, fragment_tables, offset_function
from tilelang_mfma.tileop import tilings
from tilelang_mfma.tools.instructions import find_format
from tilelang_mfma.tools.views import Holders, LdsMap, View, as_matrix, default_axes

_MOST_ENTRIES = 1 << 24
_INSTRUCTION_ROWS = 16


def layout_view(name: str, layout: Any, dtype: str | None, arch: Arch, base: int = 0) -> View:
    """Tabulates a `Fragment`, or a `Layout`, which is taken to be of a tile in LDS."""
    try:
        shape = tuple(int(n) for n in layout.get_input_shape())
        replicas = int(layout.replicate_size) if isinstance(layout, Fragment) else 1
    except TypeError:
        raise ValueError(
            f"{name} has a symbolic shape: give it constant sizes to draw it"
        ) from None
    if not 0 < replicas * prod(shape) <= _MOST_ENTRIES:
        raise ValueError(
            f"{name} places {replicas * prod(shape)} elements, but 1 to {_MOST_ENTRIES} can be "
            "drawn: draw one tile of it"
        )
    view = View(name, shape, dtype, default_axes(len(shape)))
    try:
        if isinstance(layout, Fragment):
            thread, register = (as_matrix(table, 1) for table in fragment_tables(layout))
            first = 0 if layout.thread_range is None else int(layout.thread_range.min)
            return replace(view, holders=Holders(thread + first, register))
        offsets = np.broadcast_to(offset_function(layout)(*np.indices(shape)), shape)
    except NotConstant as error:
        raise ValueError(f"{name} cannot be drawn, as {error}") from None
    if offsets.min() < 0:
        raise ValueError(f"{name} gives the offset {offsets.min()}, but offsets start at 0")
    return replace(view, memory=LdsMap(as_matrix(offsets), bits_of(dtype), arch, base))


def bits_of(dtype: str | None) -> int:
    if dtype in {f.name for f in OPERAND_FORMATS}:
        return 8 * find_format(dtype).size
    try:
        found = DataType(dtype or F16.dtypes[0])
    except ValueError:
        raise ValueError(f"{dtype!r} is not a dtype: give one such as 'float16'") from None
    return max(found.bits, 8 if dtype == "bool" else 1) * found.lanes


def read_by_a_gemm(view: View) -> View:
    """Adds the reads that one wave's GEMM would make, so that their conflicts show."""
    memory = view.memory
    assert memory
    alike = (f for f in OPERAND_FORMATS if f.bits == memory.bits >= 8 and f.minifloat is None)
    if len(view.shape) != 2 or (number := next(alike, None)) is None:
        return view
    k_last = view.axes[0] != "K"
    outer, k = view.shape if k_last else view.shape[::-1]
    problem = Problem(memory.arch, outer, _INSTRUCTION_ROWS, k, (number, number), (k_last, True))
    shape = next(i.shape for i in problem.instructions(False) if i.m == _INSTRUCTION_ROWS)
    request = tilings.Request(problem, 1, (False, False), instruction=shape, k_major=(k_last, True))
    uses = tuple(tilings.operand_uses(tilings.candidates(request)[0][1], 0, (0, 0)))
    return replace(view, memory=replace(memory, uses=uses)).noting(
        f"The reads are those of a {shape.replace('x', '×')} MFMA on {memory.bits}-bit elements, "
        f"with K along each {'row' if k_last else 'column'}."
    )
