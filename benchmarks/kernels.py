"""Names every benchmark row, example, workload and operator, and compiles any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilelang
import torch

from benchmarks.__main__ import all_rows
from benchmarks.call_times import operators_for
from benchmarks.rows import OperatorCall, Row
from benchmarks.shipped import examples, operators, workloads
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.ops.launching import call_of

Compiled = tuple[Any, Callable[[], Sequence[Any] | None]]
"""A kernel, and a function that makes its arguments. None stands for zeros."""


def _row(row: Row) -> Compiled:
    def arguments() -> Sequence[Any]:
        torch.manual_seed(0)
        return row.arguments(small=False)

    return _compiled(row.arch, partial(row.prim_func, False, row.num_stages))[0], arguments


def _compiled(chip: str, factory: Callable[[], Any]) -> Compiled:
    return tilelang.compile(factory(), target={"kind": "hip", "mcpu": chip}), lambda: None


def _operator(chip: str, call: Callable[[], OperatorCall]) -> Compiled:
    with operators_for(chip):
        kernel, arguments = call_of(*call())
    return kernel, lambda: arguments


def kernels() -> dict[str, Callable[[], Compiled]]:
    """Maps each kernel's name to a function that compiles it."""
    found = {row.name: partial(_row, row) for row in all_rows()}
    for chip in ARCHS:
        for kind, factories in {"examples": examples(chip), "workloads": workloads()}.items():
            for name, factory in factories.items():
                found[f"{chip}/{kind}/{name}"] = partial(_compiled, chip, factory)
        for name, call in operators().items():
            found[f"{chip}/ops/{name}"] = partial(_operator, chip, call)
    return found
