"""Starts the loads of straight-line code early, so that their latencies overlap.

LLVM moves no load past a barrier or a branch. So a kernel that loads, multiplies and loads again
waits twice, and a statement with an `if` waits for each vector in turn.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilelang_mfma.arch import MAX_VGPRS
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan.budget import Budget, registers
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.pressure import Pressure
from tilelang_mfma.plan.splitting import Split, splits_of, without_loads
from tilelang_mfma.program.copies import Copy, Fetch
from tilelang_mfma.program.effects import BARRIER, Effects
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import (
    Block,
    Gemm,
    Loop,
    Map,
    Node,
    Opaque,
    effects_of,
    walk,
)

_MOST_IN_FLIGHT = 64
"""Registers. Two waves' loads of so many are all that a compute unit can have outstanding."""


@dataclass(frozen=True, eq=False)
class _Start:
    """A statement's loads, and the position in its body ahead of which they start."""

    user: Map
    loads: Node
    position: int
    pays: bool
    split: Split | None = None


class Fetcher:
    """Moves loads up within each body, at the same occupancy, and adds to `fragments`."""

    def __init__(
        self,
        program: Program,
        budget: Budget,
        nodes: Sequence[Node],
        fragments: MutableMapping[tirx.Buffer, Distribution],
        lds_bytes: int,
    ) -> None:
        self._program, self._kernel, self._fragments = program, program.kernel, fragments
        self._pressure = Pressure(nodes, budget, fragments)
        needed = max(map(self._pressure.needed, nodes), default=0)
        workgroups = self._kernel.resident(budget.workgroups(lds_bytes, needed))
        most = budget.arch.registers_per_lane(budget.threads, workgroups)
        self._most = min(most, budget.registers, max(needed, MAX_VGPRS))

    def block(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        starts = self._starts(nodes)
        passed = {n for s in starts if s.pays for n in nodes[s.position : nodes.index(s.user) + 1]}
        starts = [start for start in starts if start.user in passed]
        self._fragments.update((s.split.new.buffer, s.split.layout) for s in starts if s.split)
        body: list[Node] = []
        for position, node in enumerate(nodes):
            body += [start.loads for start in starts if start.position == position]
            splits = [s.split for s in starts if s.user is node and s.split]
            if isinstance(node, Map) and splits:
                node = without_loads(node, splits)
            elif isinstance(node, Block) and self._enters(node):
                node = replace(node, bodies=tuple(map(self.block, node.bodies)))
            body.append(node)
        return tuple(body)

    def _enters(self, block: Block) -> bool:
        is_rare = block.place.repeat or self._program.uniformity.diverges(block)
        return not (is_rare or isinstance(block, Pipeline))

    def _starts(self, nodes: Sequence[Node]) -> list[_Start]:
        """Finds how far up each statement's loads can go, keeping their order."""
        starts, in_flight = list[_Start](), Counter[Node]()
        for at, node in enumerate(nodes):
            for loads, count, split in self._loads(node):
                passed: list[Node] = []
                for other in nodes[starts[-1].position if starts else 0 : at + 1][::-1]:
                    room = min(self._most - self._pressure.needed(other), _MOST_IN_FLIGHT)
                    is_full = in_flight[other] + count > room
                    if is_full or (passed and not self._may_pass(loads, other)):
                        break
                    passed.append(other)
                if passed and isinstance(node, Map):
                    in_flight.update(dict.fromkeys(passed, count))
                    pays = any(map(_holds_up, passed[1:])) or bool(split and _has_branches(node))
                    starts.append(_Start(node, loads, at + 1 - len(passed), pays, split))
        return starts

    def _loads(self, node: Node) -> list[tuple[Node, int, Split | None]]:
        if isinstance(node, Copy) and ir.is_shared(node.target.buffer):
            count = registers([node.bytes], 1, self._kernel.threads)
            return [(Fetch(node.place, node), count, None)]
        splits = splits_of(self._program, node, lambda _: True) if type(node) is Map else ()
        return [(split.fill, split.registers, split) for split in splits]

    def _may_pass(self, loads: Node, other: Node) -> bool:
        inside, effects, read = list(walk([other])), effects_of([other]), loads.effects.reads
        named = ir.defined(other.stmt) if isinstance(other, Opaque) else ()
        orders = effects.calls - {BARRIER} or (effects.calls and read & self._kernel.changed)
        return not (
            orders
            or any(isinstance(node, Loop) for node in inside)
            or read & self._kernel.changed_by(effects)
            or (loads.effects.variables | read) & {*named}
        )


def _has_branches(node: Map) -> bool:
    """Whether it has a choice that may stay a branch: one around a statement or a load."""
    choices = (call for call in ir.nodes(node.body, tirx.Call) if ir.op_name(call) == ir.CHOICE)
    arms = Effects.of(*(arm for choice in choices for arm in choice.args[1:]))
    return bool(ir.nodes(node.body, tirx.IfThenElse)) or any(a.in_memory for a in arms.accesses)


def _holds_up(node: Node) -> bool:
    """Whether LLVM would keep a later load behind it."""
    if isinstance(node, Block | Gemm) or getattr(node, "exchange", None) or node.effects.calls:
        return True
    return any(a.in_lds and a.reads for a in node.effects.accesses) or (
        isinstance(node, Map) and _has_branches(node)
    )
