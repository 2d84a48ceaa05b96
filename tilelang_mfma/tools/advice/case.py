"""Defines what a rule of advice is given, `Case`, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import Arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import OPERAND_FORMATS
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.runtime.expressions import Scope
from tilelang_mfma.sim import timing
from tilelang_mfma.sim.timing.parameters import PARAMETERS, Parameters
from tilelang_mfma.tools.advice.trials import Change
from tilelang_mfma.tools.compiled import CompiledKernel, Record
from tilelang_mfma.tools.outline import Outline, SourceGemm
from tilelang_mfma.tools.quoting import quoted, statement_at

FORMATS = {found.name: found for found in OPERAND_FORMATS}

TILE = "tile"
"""The knob for a workgroup's share of the work: its tiles, its threads and its iterations."""


@dataclass(frozen=True)
class Cure:
    """What to do about a cause."""

    text: str
    buffers: Sequence[str] = ()
    knobs: Sequence[str] = ()
    """What it changes, such as `TILE`. No other advice may change the same."""
    change: Change | None = None
    """If it has one, it is given only where that is seen to pay."""
    topic: str = ""
    """In place of the cause's."""


@dataclass(frozen=True)
class Advice:
    """A cause and its cure."""

    topic: str
    text: str
    costs: float | None = None
    """The cause's microseconds in a whole call. None for what must be mended whatever it costs."""
    source: str = ""
    buffers: Sequence[str] = ()
    knobs: Sequence[str] = ()
    change: Change | None = None
    saves: float | None = None
    """The microseconds that the change saved, once it has been tried."""
    guess: float = inf
    """Rough microseconds that a new tile or grid saves. It picks advice, and is never stated."""


@dataclass(frozen=True)
class Case:
    """One kernel, whose sampled workgroup ran to its end and did the kernel's work."""

    built: CompiledKernel
    kernel: Record
    scope: Scope
    time: timing.LaunchTime
    """Of its first launch."""
    microseconds: float
    """Of all its launches."""
    whole_call: float

    @property
    def arch(self) -> Arch:
        return self.built.whole.arch

    @property
    def outline(self) -> Outline:
        return self.built.outline

    @property
    def chip(self) -> Parameters:
        return PARAMETERS[self.arch.name]

    @property
    def counts(self) -> Record:
        return self.kernel["sample"]["counted"]

    @property
    def estimate(self) -> Record:
        return self.kernel["sample"]["estimated"]

    @property
    def workgroups(self) -> int:
        return prod(self.kernel["grid"])

    @property
    def gemms(self) -> list[tuple[Record, SourceGemm]]:
        """Pairs each GEMM as planned with the one in the source, or none if their counts differ."""
        planned = self.kernel["gemms"]
        written = self.outline.gemms if planned else []
        return list(zip(planned, written, strict=True)) if len(planned) == len(written) else []

    @property
    def in_loop(self) -> float:
        """Gives the main loop's share of a workgroup's time."""
        cycles = self.counts["trips"] * self.estimate["loop_cycles"]
        return min(1.0, cycles / self.estimate["workgroup_cycles"])

    def part(self, name: str) -> float:
        """Gives the microseconds of one of the time's parts, in all its launches."""
        return self.time.parts[name] * self.microseconds / self.time.microseconds

    def share(self, microseconds: float) -> str:
        return f"{microseconds / self.whole_call:.0%} of the time"

    def value(self, expression: Index | None) -> int | None:
        """Evaluates it for this call. Gives None if it depends on the workgroup, or on a tensor."""
        if expression is None or isinstance(expression, int):
            return expression
        try:
            return int(self.scope.evaluate(expression))
        except (KeyError, NotImplementedError):
            return None

    def saving(self, share: float, **changes: Any) -> float:
        """Estimates the microseconds saved without this share of the cycles, and with `changes`."""
        work = self.time.work
        left = {"cycles": work.cycles * (1 - share), "mean_cycles": work.mean_cycles * (1 - share)}
        changes = left | changes
        after = timing.price(replace(work, **changes))
        return self.microseconds * (1 - after / self.time.microseconds)


def at(source: str | None) -> str:
    return f" at {source}" if source else ""


def where(source: str | None) -> str:
    """Names a line, with its statement."""
    return f" at {quoted(source, statement_at(source))}" if source else ""


def bytes_of(buffer: tirx.Buffer) -> int:
    return prod(ir.shape_of(buffer)) * ir.element_size(buffer)


def listed(items: Iterable[str]) -> str:
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} and {last}" if others else last


def named(names: Iterable[str]) -> str:
    return listed(f"`{name}`" for name in names)
