"""A compiled kernel with its arguments bound, whichever compiler made it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tilelang_mfma.sim import Run


@dataclass(frozen=True)
class Launch:
    source: str
    assembly: str
    lds_bytes: int
    simulate: Callable[..., Run]
    """Takes the keywords of `sim.launch`."""
    on_gpu: Callable[[], Callable[[], object]]
    """Copies the tensors to the GPU, and returns the call to time."""

    def trace(self) -> Run:
        return self.simulate(workgroups=[0], trace=True, sanitize=False, progress=False)


def on_gpu(values: Iterable[Any]) -> list[Any]:
    return [value.cuda() if isinstance(value, torch.Tensor) else value for value in values]
