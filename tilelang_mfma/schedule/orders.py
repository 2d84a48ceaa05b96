"""The order of everything in one round of a loop: the first of these that applies and fits.

- Ping-pong, for eight waves: bursts of memory instructions and of computing take turns, with a
  barrier after each. Half of the waves run one burst behind, so each SIMD always has one computing.
- Alternating, for two workgroups on a compute unit: one multiplies while the other does all else.
  They have no barrier in common, so wave priorities keep them in step.
- Interleaved, for any loop: memory instructions and vector work are spread among the MFMAs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilelang_mfma.arch import ISSUE_CYCLES, LDS_LATENCY, MEMORY_LATENCY, SIMDS_PER_CU
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.schedule.bursts import Bursts, branching_later, ping_pong
from tilelang_mfma.schedule.dependences import Graph, dependences
from tilelang_mfma.schedule.interleaving import Interleaver, Spacing
from tilelang_mfma.schedule.overlap import in_phases, overlap
from tilelang_mfma.schedule.steps import Do, Event, Machine, Schedule, Step, Unit, peak_registers

_UNEVEN = (0.3, 0.5, 0.7, 1.0)
"""Where bursts of nothing but MFMAs end. The first and the last have most reads to hide."""
_HALVES, _QUARTERS = (0.5, 1.0), (0.25, 0.5, 0.75, 1.0)
_SHORTEST_BURST = 256
"""Cycles of MFMA that it takes to hide a burst of memory instructions."""
_LONGEST_TURN = 1.05
"""Over its MFMAs' cycles. Vector work beyond that, with refills through registers beside it, is
better hidden by a second wave that computes too."""
_SPACINGS = (
    (1, 0.4, True),
    (1, 0.4, False),
    (0.5, 0.4, False),
    (0.5, 0.25, False),
    (0.5, 0, False),
)
"""From the quickest to the leanest: a read's share of the latency, then `gap` and `in_turns`."""


def schedule(steps: Sequence[Step], machine: Machine) -> Schedule:
    """For steps in the user's order: the best that fits the registers, or else the leanest."""
    graph, tried = dependences(steps), []
    for kind in (_ping_pongs, _alternations, _interleavings):
        for option in kind(steps, graph, machine):
            tried.append((peak_registers(steps, option.events), option))
            if tried[-1][0] <= machine.registers:
                return option
    return min(tried, key=lambda entry: entry[0])[1]


def _cycles(steps: Sequence[Step], unit: Unit) -> float:
    return sum(step.cycles for step in steps if step.unit is unit)


def _has_rings(steps: Sequence[Step]) -> bool:
    return all(step.slots for step in steps if step.unit is Unit.MEMORY)


def _ping_pongs(steps: Sequence[Step], graph: Graph, machine: Machine) -> Iterator[Schedule]:
    matrix = _cycles(steps, Unit.MATRIX)
    if machine.waves != 2 * SIMDS_PER_CU or any(step.shares for step in steps):
        return
    is_starved = _cycles(steps, Unit.MEMORY) > 2 * matrix
    # A ring can be refilled at leisure, so its reads need less hurry.
    relaxed = not is_starved and _has_rings(steps)
    shapes = [Bursts(_UNEVEN, hurried, is_starved) for hurried in (1, 2, 3)[relaxed:]]
    if _cycles(steps, Unit.VECTOR):
        shapes = [Bursts(_HALVES, 1, is_starved), Bursts(_QUARTERS, 2, is_starved)]
        shapes.append(Bursts(_QUARTERS, 3, is_starved))
    if shapes := [shape for shape in shapes if matrix >= len(shape.ends) * _SHORTEST_BURST]:
        turn = overlap(steps, graph, machine, machine.pace.mfma_hold)
        if turn.length > _LONGEST_TURN * matrix and not _has_rings(steps):
            return
        found = (ping_pong(steps, graph, turn, shape) for shape in shapes)
        yield from (Schedule("ping-pong", events, staggered=True) for events in found if events)


def _alternations(steps: Sequence[Step], graph: Graph, machine: Machine) -> Iterator[Schedule]:
    if machine.waves > SIMDS_PER_CU or not machine.has_neighbour:
        return
    if not machine.pace.packs_beside_mfma and any(step.always_packed for step in steps):
        return  # Each such instruction would wait for one of the other wave's products.
    if any(step.unit is Unit.VECTOR for step in steps):
        turn = in_phases(steps, graph, machine.pace)
        gap = 0 if _has_rings(steps) else 0.2
        for latency in (LDS_LATENCY, LDS_LATENCY / 2):
            order = Interleaver(steps, graph, turn, Spacing(latency, MEMORY_LATENCY, gap, 0.5))
            yield Schedule("alternating", order.events(), in_phases=True)
    elif machine.waves == SIMDS_PER_CU and _cycles(steps, Unit.MATRIX) >= 2 * _SHORTEST_BURST:
        yield Schedule("alternating", _in_one_burst(steps, graph, machine))


def _in_one_burst(steps: Sequence[Step], graph: Graph, machine: Machine) -> list[Event]:
    """Only the first reads come before the products, which keeps the wait between bursts short."""
    turn = overlap(steps, graph, machine, machine.pace.mfma_hold)
    latency = ceil_div(LDS_LATENCY * len(turn.events), int(turn.length))
    dues: dict[int, int] = {}
    for rank, event in enumerate(turn.events):
        dues |= {read: rank for read in graph.operands[event.number] if read not in dues}
    first = sum(due <= latency for due in dues.values())
    timed = [(rank + 0.5, event) for rank, event in enumerate(turn.events)]
    for rank, (read, due) in enumerate(dues.items()):
        timed.append((min(2 * (rank - first), due - latency), Event(Do.STEP, read)))
    timed.append((0.75, Event(Do.PRIORITY, 1)))
    events = [event for _, event in sorted(timed, key=lambda entry: entry[0])]
    refills = {i: step for i, step in enumerate(steps) if step.unit is Unit.MEMORY}
    events += [Event(Do.PRIORITY, 0), Event(Do.BARRIER)]
    events += [Event(Do.STEP, number, max(step.slots, 1)) for number, step in refills.items()]
    events += [Event(Do.LAND, number, 1) for number, step in refills.items() if step.is_direct]
    events.append(Event(Do.BARRIER))
    # Writing LDS from registers can make the other burst the longer one. In a ring, reads on both
    # sides of the branch would take two sets of addresses.
    return events if any(s.slots for s in refills.values()) else branching_later(steps, events)


def _interleavings(steps: Sequence[Step], graph: Graph, machine: Machine) -> Iterator[Schedule]:
    # Each read takes a turn to issue, and each wait for one does too.
    others = 1.5 * sum(not s.computes for s in steps) / sum(s.unit is Unit.MATRIX for s in steps)
    turn = overlap(steps, graph, machine, max(machine.pace.mfma_hold, ISSUE_CYCLES * (1 + others)))
    sharing = ceil_div(machine.waves, SIMDS_PER_CU) * (1 + machine.has_neighbour)
    for share, gap, in_turns in _SPACINGS:
        spacing = Spacing(share * LDS_LATENCY, MEMORY_LATENCY / sharing, gap, in_turns=in_turns)
        yield Schedule("interleaved", Interleaver(steps, graph, turn, spacing).events())
