"""Launches a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilelang_mfma.sim.errors import SimulationError
from tilelang_mfma.sim.program import Kernel
from tilelang_mfma.sim.results import Run


@dataclass(frozen=True, eq=False)
class Tensor:
    """A pointer argument: `data` is a flat uint8 view of the memory, used in place."""

    name: str
    data: np.ndarray


def launch(
    kernel: Kernel,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Tensor | np.generic | int | float],
    *,
    dynamic_lds: int = 0,
    lds_names: Mapping[str, tuple[int, int]] | None = None,
    workgroups: Iterable[int | Sequence[int]] | None = None,
    trace: bool = False,
    sanitize: bool = True,
    progress: bool = True,
    instruction_limit: int | None = None,
    work_limit: int | None = None,
) -> Run:
    """Runs `grid` workgroups of `block` threads."""
    raise SimulationError("the execution engine is not written yet")
