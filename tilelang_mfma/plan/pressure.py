"""Estimates register pressure, from the fragments that are live at each statement."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tvm import tirx

from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan.budget import FOR_ADDRESSES, Budget, held_by, registers
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.program.nodes import Block, Convert, Gemm, Loop, Map, Node, Reduce, walk

Live = frozenset[tirx.Buffer]


class Pressure:
    def __init__(
        self, nodes: Sequence[Node], budget: Budget, layouts: Mapping[tirx.Buffer, Distribution]
    ) -> None:
        self._budget, self._layouts, self._peaks = budget, layouts, dict[Node, int]()
        self._block(nodes, Live())

    def held(self, node: Node) -> int:
        """Gives the most that fragments and prefetched tiles hold while the node runs."""
        return self._peaks[node]

    def needed(self, node: Node) -> int:
        """Adds those for addresses, and for operands if the node multiplies."""
        multiplies = any(isinstance(inner, Gemm) for inner in walk([node]))
        held = self.held(node)
        return self._budget.needed(held) if multiplies else held + FOR_ADDRESSES

    def _held(self, buffers: Live) -> int:
        return held_by(buffers, self._layouts)

    def _staging(self, node: Block) -> int:
        return sum(
            self._held(Live([c.target.buffer]))
            if c.target.in_registers
            else c.ahead * registers([c.bytes], 1, self._budget.threads)
            for c in (node.copies if isinstance(node, Pipeline) else ())
        )

    def _block(self, nodes: Sequence[Node], live: Live) -> Live:
        """Works backwards from what is live after the nodes, and gives what is live before."""
        for node in reversed(nodes):
            used = Live(b for b in node.effects.fragments if b.data in node.effects.reads)
            if isinstance(node, Block):
                for _ in range(2 if isinstance(node, Loop) else 1):
                    entries = [self._block(body, live) for body in node.bodies]
                    live = used.union(*entries, live if isinstance(node, Loop) else ())
                inner = (self._peaks[n] for body in node.bodies for n in body)
                self._peaks[node] = max([self._held(live), *inner]) + self._staging(node)
                continue
            after, live = live, live - Live(filter(_sets(node), node.effects.fragments)) | used
            # An elementwise loop frees what it reads as it goes, and a GEMM does not.
            moments = [after | live] if isinstance(node, Gemm) else [after, live]
            self._peaks[node] = max(map(self._held, moments))
        return live


def _sets(node: Node) -> Callable[[tirx.Buffer], bool]:
    """Makes a test of whether the node leaves nothing of what a fragment held."""

    def sets(buffer: tirx.Buffer) -> bool:
        if isinstance(node, Map) and not isinstance(node, Reduce):
            return node.overwrites(buffer)
        return isinstance(node, Gemm | Convert | Reduce) and buffer.data in node.effects.writes

    return sets
