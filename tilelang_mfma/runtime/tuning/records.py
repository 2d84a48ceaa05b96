"""Holds what tuning found, as users read it and as it is cached."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    """One configuration: its cost, or why it has none."""

    config: Config
    cost: float | None = None
    """Milliseconds where the tuning was timed, and clock cycles where it was estimated."""
    reason: str | None = None
    microseconds: float | None = None
    """The estimated time of the whole call, which `cost` counts at the chip's peak clock."""


@dataclass(frozen=True)
class Tuning:
    method: Literal["timed", "estimated"]
    trials: tuple[Trial, ...]
    """In the order of the configurations."""
    checked: bool
    """Whether the best kernel's result was compared with `ref_prog`'s."""

    @property
    def ranking(self) -> list[Trial]:
        """Lists the trials that have a cost, best first."""
        ranked = (trial for trial in self.trials if trial.cost is not None)
        return sorted(ranked, key=lambda trial: trial.cost or 0)

    @property
    def best(self) -> Trial:
        return self.ranking[0]

    @property
    def dropped(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.cost is None]

    @property
    def latency(self) -> float:
        """Gives the best kernel's milliseconds. An estimate has none, so it gives NaN."""
        return self.best.cost or 0.0 if self.method == "timed" else math.nan

    def figure(self, trial: Trial) -> str:
        """Writes a ranked trial's cost, with its unit."""
        if self.method == "timed":
            return f"{trial.cost:.4f} ms"
        return f"{trial.microseconds:,.2f} us"

    def __str__(self) -> str:
        return "\n".join(
            [
                "Timed on the GPU:" if self.method == "timed" else "Ranked by estimate, not timed:",
                *(f"{self.figure(t):>15}  {describe(t.config)}" for t in self.ranking),
                *(f"     dropped {describe(t.config)}: {t.reason}" for t in self.dropped),
            ]
        )

    def dumps(self) -> bytes:
        """Writes the cache's record. Its key has the configurations and this package's source."""
        trials = [
            {"cost": trial.cost, "reason": trial.reason, "microseconds": trial.microseconds}
            for trial in self.trials
        ]
        record = {"method": self.method, "checked": self.checked, "trials": trials}
        return json.dumps(record, indent=1).encode()

    @classmethod
    def loads(cls, content: bytes, configs: Sequence[Config]) -> Tuning:
        record = json.loads(content)
        pairs = zip(configs, record["trials"], strict=True)
        trials = tuple(Trial(config, **outcome) for config, outcome in pairs)
        return cls(record["method"], trials, record["checked"])


def describe(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def summary(error: BaseException | str) -> str:
    """Puts an error on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else text[:397] + "..."
