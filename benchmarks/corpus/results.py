"""What a compiler made of a kernel, and the file that records it for one commit."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

BASELINE = Path(__file__).with_name("baseline.json")
_VERSION = 1

Key = tuple[str, str, str]
"""A kernel's name, the chip and the compiler."""


@dataclass(frozen=True)
class Figures:
    """The time is the whole call's. The rest is of its longest launch."""

    microseconds: float
    matrix_busy: float
    """The share of the launch's cycles in which the mean matrix core is busy."""
    bound: str
    registers: int
    lds_bytes: int
    scratch_bytes: int
    workgroups_per_cu: int


@dataclass(frozen=True)
class Result:
    figures: Figures | None = None
    correct: bool | None = None
    """Whether it matched torch with no sanitizer finding. None if it was not run."""
    problem: str = ""
    """Why it is not correct."""
    refusal: str = ""
    """Why there is no kernel: an error, a crash or a time-out."""

    @property
    def microseconds(self) -> float | None:
        """None unless the kernel has a time, and is not known to be wrong."""
        return self.figures.microseconds if self.figures and self.correct is not False else None


@dataclass(frozen=True)
class Record:
    commit: str
    """The one whose compiler gave the results."""
    results: Mapping[Key, Result]

    @classmethod
    def read(cls, path: Path) -> Record:
        stored = json.loads(path.read_text())
        if stored.get("version") != _VERSION:
            raise ValueError(
                f"{path} has version {stored.get('version')}, and this code reads {_VERSION}: "
                "use the commit that wrote it, or record it again"
            )
        results = {tuple(key.split()): _result(each) for key, each in stored["results"].items()}
        return cls(stored["commit"], results)

    def write(self, path: Path) -> None:
        """Writes JSON with a line for each result."""
        lines = ",\n".join(
            f"{json.dumps(' '.join(key))}: {json.dumps(_fields(result))}"
            for key, result in sorted(self.results.items())
        )
        head = f'"version": {_VERSION}, "commit": {json.dumps(self.commit)}'
        path.write_text(f'{{{head}, "results": {{\n{lines}\n}}}}\n')


def _fields(result: Result) -> dict[str, Any]:
    return {name: value for name, value in asdict(result).items() if value not in (None, "")}


def _result(fields: dict[str, Any]) -> Result:
    return Result(**fields | {"figures": fields.get("figures") and Figures(**fields["figures"])})
