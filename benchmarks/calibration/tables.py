"""Reads a table of measured times, in either of AITER's two formats."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from pathlib import Path

from benchmarks import aiter
from tilelang_mfma.arch import ARCHS, GFX950

Cells = Mapping[str, str]

_FP4 = ("M", "N", "K", "us", "kernelName")
_ATTENTION = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "causal")
_FORWARD = {f"forward_{arch.product.lower()}": arch.name for arch in ARCHS.values()}
"""Columns of TFLOPS, and the chip of each."""


@dataclass(frozen=True)
class Row:
    kind: str
    arch: str
    problem: Mapping[str, int | str]
    measured_us: float
    call: aiter.Call | None
    """None where the measured kernel is not in the wheel's assembly, or ran on another chip."""
    cleared_bytes: int = 0
    """What the host sets to zero first, in a launch of its own."""


def read_table(path: Path) -> list[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, skipinitialspace=True, restval="")
        columns = set(reader.fieldnames or ())
        if columns.issuperset(_FP4):
            read = _fp4
        elif columns.issuperset(_ATTENTION) and columns & set(_FORWARD):
            read = _attention
        else:
            raise ValueError(
                f"{path} has the columns {', '.join(reader.fieldnames or ['of no table'])}: it "
                f"needs {', '.join(_FP4)}, or else {', '.join(_ATTENTION)} and one of "
                f"{', '.join(_FORWARD)}"
            )
        try:
            return [row for cells in reader if any(cells.values()) for row in read(cells)]
        except ValueError as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from error


def _fp4(cells: Cells) -> Iterator[Row]:
    m, n, k = (_integer(cells, name) for name in "MNK")
    name, split = cells["kernelName"].strip(), _integer({"splitK": "0", **cells}, "splitK")
    units = _integer({"cu_num": str(GFX950.compute_units), **cells}, "cu_num")
    runs = name in aiter.fp4_kernels() and units == GFX950.compute_units
    call = aiter.fp4_gemm(name, m, n, k, split) if runs else None
    problem = {"M": m, "N": n, "K": k, "splitK": split, "kernelName": name}
    cleared = 2 * m * n if call and call.grid[2] > 1 else 0
    yield Row("fp4 GEMM", GFX950.name, problem, _positive(cells, "us"), call, cleared)


def _attention(cells: Cells) -> Iterator[Row]:
    problem = {name: _integer(cells, name) for name in _ATTENTION}
    batch, heads, kv_heads, queries, keys, head_dim, causal = problem.values()
    flops = 4 * batch * heads * queries * keys * head_dim / (2 if causal else 1)
    for column, arch in _FORWARD.items():
        if cells.get(column):
            call = aiter.attention(arch, batch, heads, kv_heads, queries, keys, bool(causal))
            yield Row(
                "causal attention" if causal else "attention",
                arch,
                problem,
                flops / _positive(cells, column) / 1e6,
                call if head_dim == aiter.forward.HEAD_DIM else None,
            )


def _integer(cells: Cells, column: str) -> int:
    if not cells[column].strip().isdecimal():
        raise ValueError(f"{column} is {cells[column]!r}, but it must be a whole number")
    return int(cells[column])


def _positive(cells: Cells, column: str) -> float:
    if not 0 < float(cells[column]) < inf:
        raise ValueError(f"{column} is {cells[column]!r}, but a measurement must be above 0")
    return float(cells[column])
