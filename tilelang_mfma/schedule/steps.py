"""The steps that a schedule is made from, and the events that it consists of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tilelang_mfma.arch import Pace


class Unit(Enum):
    MATRIX = auto()
    VECTOR = auto()
    """Whatever else a wave does in the user's statements."""
    LDS = auto()
    """Reads an operand of MATRIX steps into registers."""
    MEMORY = auto()
    """Prefetches a tile from global memory into LDS. The other steps only read such a tile."""


class Cell(NamedTuple):
    """The unit of dependence: an element in registers, or a stretch of memory."""

    store: int
    number: int = 0
    registers: float = 0


@dataclass(frozen=True)
class Step:
    """An MFMA, an LDS read, a part of a prefetch, or a few vector instructions."""

    unit: Unit
    reads: frozenset[Cell] = frozenset()
    writes: frozenset[Cell] = frozenset()
    cycles: float = 0
    """For which it holds its unit. A step of none only names a value, or computes addresses."""
    latency: float = 0
    """From its end until what it writes can be used."""
    saving: float = 0
    """The cycles that packed instructions would save."""
    always_packed: bool = False
    result: Cell | None = None
    """Of an MFMA: the first cell of its accumulator."""
    loads: bool = False
    """It waits for loads into registers, and starts those of the next iteration."""
    buffers: int = 0
    """Of a prefetch: how many its tile has, if it is multi-buffered."""
    is_direct: bool = False
    """It is a load that goes straight into LDS."""
    shares: frozenset[Cell] = frozenset()
    """The memory that it writes, which others may read only after a barrier."""

    @property
    def computes(self) -> bool:
        return self.unit in (Unit.MATRIX, Unit.VECTOR)


@dataclass(frozen=True)
class Simd:
    """What the loop runs on."""

    pace: Pace
    waves: int
    """Of the workgroup."""
    has_neighbour: bool
    """A second workgroup shares the compute unit."""
    registers: float
    """For what the steps hold."""


class Do(Enum):
    STEP = auto()
    PACKED = auto()
    """The step, in packed instructions."""
    WAIT_VMCNT = auto()
    """Wait until the wave's direct loads of that step have arrived."""
    BARRIER = auto()
    HANDOVER = auto()
    """A barrier that only keeps the two halves of a ping-pong in step."""
    PRIORITY = auto()


class Event(NamedTuple):
    do: Do
    number: int = 0
    """The step's, or the priority."""
    lead: int = 0
    """Iterations by which it is ahead of the loop."""

    @property
    def is_step(self) -> bool:
        return self.do in (Do.STEP, Do.PACKED)


def cycles_in(unit: Unit, steps: Sequence[Step]) -> float:
    return sum(step.cycles for step in steps if step.unit is unit)


def has_vector_work(steps: Sequence[Step]) -> bool:
    return any(step.unit is Unit.VECTOR for step in steps)


def peak_registers(steps: Sequence[Step], events: Iterable[Event]) -> float:
    """Finds the register pressure if the events repeat, leaving out what other steps write."""
    backwards = [event.number for event in events if event.is_step][::-1]
    others = (steps[number] for number in set(range(len(steps))).difference(backwards))
    live = {cell for step in others for cell in step.writes}
    held = peak = 0.0
    for step in map(steps.__getitem__, backwards * 2):
        dead = live & step.writes
        live -= dead
        born = step.reads - live
        live |= born
        held += sum(cell.registers for cell in born) - sum(cell.registers for cell in dead)
        peak = max(peak, held)
    return peak
