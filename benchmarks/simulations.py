"""Remembers simulations that passed, so that only machine code that changed is simulated again."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.files import write_whole
from compatibility.download import cache_folder
from tilelang_mfma import snapshot

_SIMULATOR = snapshot.stamp("sim/", "runtime/", "arch.py"), version("numpy"), version("ml_dtypes")


@dataclass(frozen=True)
class Simulations:
    """A folder of results, by a hash of what each depends on."""

    folder: Path | None = None
    """None remembers nothing."""
    fresh: bool = False
    """Whether to simulate everything again, and replace what is remembered."""

    @classmethod
    def in_cache(cls, fresh: bool) -> Simulations:
        return cls(cache_folder("simulations"), fresh)

    def result(
        self,
        simulate: Callable[[], Any],
        depends_on: Callable[[], Iterable[object]],
        passed: Callable[[Any], bool] = bool,
    ) -> Any:
        """Returns the remembered result, or else `simulate()`, which must be JSON.

        `depends_on` gives all that decides the result, other than the simulator's source: the
        machine code's fingerprint, the inputs and the reference.
        """
        if self.folder is None:
            return simulate()
        path = self.folder / f"{_digest([_SIMULATOR, *depends_on()])}.json"
        if not self.fresh:
            with suppress(OSError, ValueError):
                return json.loads(path.read_text())
        path.unlink(missing_ok=True)
        if passed(result := simulate()):
            write_whole(path, json.dumps(result).encode())
        return result


ALWAYS_SIMULATE = Simulations()


def _digest(values: Iterable[object]) -> str:
    """Hashes tensors by their contents, files by their text, and other values by their `repr`."""
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            total.update(repr((value.dtype, value.shape, value.stride())).encode())
            value = value.flatten().contiguous().view(torch.uint8).numpy()
        if isinstance(value, np.ndarray):
            total.update(repr((value.dtype, value.shape)).encode())
            total.update(np.ascontiguousarray(value))
        else:
            total.update(repr([value.read_text() if isinstance(value, Path) else value]).encode())
    return total.hexdigest()
