"""Finds the values that may differ between a workgroup's threads, and where control diverges."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from tvm import tirx

from tilelang_mfma.program.effects import BREAKS, Effects
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Block, Loop, Node, Opaque, Table


@dataclass(frozen=True)
class Uniformity:
    varying: frozenset[tirx.Var]
    """The variables, and the storage in registers, that may differ between threads."""

    @staticmethod
    def of(kernel: Kernel, nodes: Iterable[Node]) -> Uniformity:
        known = Uniformity(frozenset([kernel.thread, *kernel.rows]))
        while not (found := known._set_by(nodes, False)) <= known.varying:
            known = Uniformity(known.varying | found)
        return known

    def varies(self, effects: Effects) -> bool:
        """Whether the code may compute something else in another thread."""
        uses = effects.variables | effects.reads
        return bool(effects.calls) or not self.varying.isdisjoint(uses)

    def diverges(self, block: Block) -> bool:
        """Whether threads that enter the block together may take different paths through it."""
        uneven = isinstance(block, Loop) and self._breaks_unevenly(block.bodies[0], False)
        return uneven or (
            not isinstance(block.header, tirx.AttrStmt) and self.varies(block.effects)
        )

    def _breaks_unevenly(self, nodes: Iterable[Node], masked: bool) -> bool:
        return any(
            self._breaks_unevenly(chain(*node.bodies), masked or self.diverges(node))
            if isinstance(node, Block)
            else masked and isinstance(node, Opaque) and not node.effects.calls.isdisjoint(BREAKS)
            for node in nodes
            if not isinstance(node, Loop)
        )

    def _set_by(self, nodes: Iterable[Node], masked: bool) -> set[tirx.Var]:
        """Finds what these nodes make varying. `masked` says that only some threads run them."""
        found: set[tirx.Var] = set()
        for node in nodes:
            written = [a for a in node.effects.accesses if a.writes and not a.in_memory]
            if isinstance(node, Block):
                if isinstance(node.header, tirx.For) and self.varies(node.effects):
                    found.add(node.header.loop_var)
                found |= self._set_by(chain(*node.bodies), masked or self.diverges(node))
            elif not isinstance(node, Opaque):
                found.update(access.storage for access in written if access.is_private)
            elif not isinstance(node, Table) and (masked or self.varies(node.effects)):
                found.update(access.storage for access in written)
                if isinstance(node.stmt, tirx.Bind) and self.varies(node.effects):
                    found.add(node.stmt.var)
        return found
