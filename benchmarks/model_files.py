"""Lists the time model's files on which a stored `Work` depends."""

from __future__ import annotations

from pathlib import Path

from tilelang_mfma.sim import timing

_PRICING = ("parameters", "prices", "accuracy")
"""No work depends on these, once `PARAMETERS` is known."""


def counting_files() -> list[Path]:
    folder = Path(timing.__file__).parent
    return [path for path in folder.glob("*.py") if path.stem not in _PRICING]
