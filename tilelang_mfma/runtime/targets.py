"""Which chip a target means."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from tilelang.rocm.target import target_get_mcpu, with_rocm_target_attrs

from tilelang_mfma.arch import ARCHS
from tilelang_mfma.forks import NO_FORK

from .devices import has_gpu, local_chips
from .expressions import tvm


def default_chip(fallback: str) -> str:
    """Returns the chip that a HIP target with no `mcpu` means."""
    return next(iter(local_chips()), fallback)


def served_chips() -> tuple[str, ...]:
    """Lists the local GPUs that we lower for. Beside any other, kernels run on the simulator."""
    return tuple(chip for chip in local_chips() if chip in ARCHS)


def detect(fallback: str) -> Any:
    """Resolves the target `"auto"`. Returns None where another maker's GPU should decide."""
    return normalize("hip", fallback) if local_chips() or not has_gpu() else None


def normalize(target: Any, fallback: str) -> Any:
    """Completes a HIP target. Returns None for a target of another kind."""
    if isinstance(target, tvm.target.Target):
        if target.kind.name != "hip":
            return None
        target = target.export()
    elif isinstance(target, str):
        target = {"kind": target.strip()}
    if not isinstance(target, Mapping) or target.get("kind") != "hip":
        return None
    fields = {"mcpu": default_chip(fallback), **target}
    if not str(fields["mcpu"]).startswith("gfx"):
        raise ValueError(f"mcpu is {fields['mcpu']!r}: name an AMD chip, such as 'gfx942'")
    return _target(json.dumps(fields, default=_plain, sort_keys=True))


def runs_on_gpu(target: Any) -> bool:
    return target_get_mcpu(target) in local_chips()


def _plain(value: Any) -> Any:
    if isinstance(value, tvm.target.Target):
        return value.export()
    return dict(value) if isinstance(value, Mapping) else list(value)


@functools.cache
def _target(fields: str) -> Any:
    with _without_message(b"Unable to detect ROCm version"):
        return with_rocm_target_attrs(tvm.target.Target(json.loads(fields)))


@contextlib.contextmanager
def _without_message(text: bytes) -> Iterator[None]:
    """Drops lines with this text from the process's standard error: TVM's C++ writes there."""
    if sys.stderr is None:
        yield
        return
    with NO_FORK, tempfile.TemporaryFile() as captured, open(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.writelines(line for line in captured if text not in line)
