"""Reports a kernel's estimated time, what to change, and how it was compiled."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilelang_mfma.ops.launching import call_of, is_operator
from tilelang_mfma.runtime.devices import product_holding
from tilelang_mfma.seams.backend import enabled
from tilelang_mfma.tileop.gemm_mfma import chip_of
from tilelang_mfma.tools.advice import advise
from tilelang_mfma.tools.compiled import Compiled
from tilelang_mfma.tools.facts import gather
from tilelang_mfma.tools.prose import as_text
from tilelang_mfma.tools.samples import TracedWorkgroup


class Report:
    """What `report` found. Printing it gives the text."""

    def __init__(
        self, compiled: Compiled, facts: Mapping[str, Any], runs: Mapping[str, TracedWorkgroup]
    ) -> None:
        self._compiled, self._runs = compiled, runs
        self._json = json.dumps(facts, indent=1, default=lambda number: number.item())

    def text(self) -> str:
        return as_text(json.loads(self._json))

    __str__ = __repr__ = text

    def json(self) -> str:
        return self._json

    def html(self) -> str:
        """Writes one page, which loads nothing else."""
        from tilelang_mfma.tools.page import as_page  # Only the page needs matplotlib's colours.

        return as_page(json.loads(self._json), self._compiled, self._runs)

    def assembly(self) -> str:
        """Gives the machine code that the report's line numbers refer to."""
        return self._compiled.executable.build.assembly

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves text, JSON, a page or assembly, by the ending: .txt, .json, .html or .s."""
        forms = {".txt": self.text, ".json": self.json, ".html": self.html, ".s": self.assembly}
        if (form := forms.get(Path(path).suffix.lower())) is None:
            raise ValueError(
                f"cannot tell the format of {str(path)!r}: end it in .txt, .json, .html or .s"
            )
        Path(path).write_text(form() + "\n", encoding="utf-8")

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 48em; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'


def report(
    kernel: Any,
    inputs: Sequence[Any] | None = None,
    *,
    sizes: Mapping[str, float] | None = None,
    workgroup: Sequence[int] | None = None,
    compute_units: int | None = None,
) -> Report:
    """Estimates a call's time, and says what bounds it, what to change, and how it was compiled.

    It needs no GPU: a few workgroups of each `T.Kernel` run on the simulator.

    Args:
        kernel: What `tilelang.compile` returns, or an operator of `ops`, which needs `inputs`.
            Give an operator its keywords with `functools.partial`.
        inputs: The arguments of a call, which are left unchanged. Without them the tensors hold
            zeros, which will not do where lengths or indices come from a tensor.
        sizes: In place of `inputs`, the dynamic sizes and scalars by name. The report assumes
            any that are missing, and says so.
        workgroup: The one to check and count, as (x, y, z). The default is a typical one. The
            time is the whole grid's in either case.
        compute_units: How many to estimate for. The default is that of the GPU which holds the
            inputs, or else of the kernel's target. An operator also picks its kernel for them.
    """
    if inputs is not None and not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs is a {type(inputs).__name__}: give a list of the call's arguments")
    if inputs is not None and sizes:
        raise ValueError("inputs and sizes are both given, but the inputs fix every size: drop one")
    if workgroup is not None and not (isinstance(workgroup, Sequence) and 1 <= len(workgroup) <= 3):
        raise ValueError(f"workgroup is {workgroup!r}: give its place in the grid, as (0, 0, 0)")
    if not is_operator(kernel):
        if compute_units is None:
            compute_units = _units_holding(inputs or (), kernel)
        return _report(Compiled(kernel, compute_units), inputs, sizes, workgroup)
    if inputs is None:
        raise ValueError("an operator picks its kernel by its arguments: give inputs=[...]")
    with enabled():
        picked, arguments = call_of(kernel, inputs, compute_units)
        return _report(Compiled(picked, is_users=False), arguments, None, workgroup)


def _units_holding(inputs: Sequence[Any], kernel: Any) -> int | None:
    """Counts the compute units of the inputs' GPU, if the kernel can run there."""
    gpus = (product_holding(value) for value in inputs if isinstance(value, torch.Tensor))
    gpu, target = next(gpus, None), getattr(kernel, "target", None)
    return gpu.compute_units if gpu and target and gpu.name == chip_of(target) else None


def _report(
    compiled: Compiled,
    inputs: Sequence[Any] | None,
    sizes: Mapping[str, float] | None,
    workgroup: Sequence[int] | None,
) -> Report:
    study = gather(compiled, inputs, sizes or {}, workgroup)
    runs = {symbol: sample.traced for symbol, sample in study.samples.items() if sample.traced}
    return Report(compiled, study.facts | {"advice": advise(study, compiled)}, runs)
