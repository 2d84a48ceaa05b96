"""Describes a loop whose loads go ahead, and says what keeps its statements in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.effects import ATOMICS, Effects
from tilelang_mfma.program.nodes import Block, Gemm, Loop, Node, Opaque, walk

COMPILER = "compiler"
"""The schedule that keeps the statements in the user's order, and leaves the rest to LLVM."""

_SHORT_LOOP = 2
"""Iterations. A schedule works so many ahead, so such a loop would be all prologue. At 0,
`gfx950/kkt` is estimated 2% slower. At 4, `gfx950/ops/linear-bf16-1` is estimated 6% slower."""


@dataclass(frozen=True)
class Verdict:
    """What became of one copy in a pipelined loop."""

    buffer: str
    route: str | None
    reason: str


@dataclass(frozen=True, eq=False)
class Successor:
    """A pipeline's run in the next iteration of the loop around it, whose first loads it starts."""

    values: Mapping[tirx.Var, tirx.PrimExpr]
    """What the variables are then."""
    is_first: tirx.PrimExpr
    """Whether no run has started this one's loads."""
    exists: tirx.PrimExpr


@dataclass(frozen=True, eq=False)
class Pipeline(Loop):
    """A loop with prefetched copies among the nodes of its body."""

    buffers: int = 1
    """Of each tile that is loaded straight into LDS: 2 for double buffering."""
    obstacle: str | None = "it is a fallback for iterations that the main loop cannot serve"
    """Why its statements must keep their order, if they must."""
    successor: Successor | None = None

    @staticmethod
    def of(loop: Loop) -> Pipeline:
        own = loop.place, loop.header, loop.bodies, loop.stages
        return Pipeline(*own, asked=loop.asked, is_implied=loop.is_implied)

    @property
    def copies(self) -> list[Copy]:
        return [node for node in self.bodies[0] if isinstance(node, Copy) and node.prefetched]

    def touches_early(self, node: Node, tile: tirx.Var) -> bool:
        """Whether the node may touch the tile before its own turn in the body."""
        if not (isinstance(node, Copy) and node in self.copies):
            return False
        return node.direct or not self.obstacle or tile in node.effects.reads

    @property
    def is_short(self) -> bool:
        """Whether it is unrolled completely, and not scheduled."""
        count, is_free = self.header.extent, self.asked in (None, COMPILER)
        return is_free and isinstance(count, tirx.IntImm) and count.value <= _SHORT_LOOP


@dataclass(frozen=True, eq=False)
class Remainder(Pipeline):
    """The iterations that a pipeline cannot serve. Each makes all of its loads before it waits."""


def _needs_barriers(nodes: Sequence[Node]) -> bool:
    """Whether one of the nodes may touch memory that another has written, or itself earlier."""
    uses = [
        (node, access) for node in nodes for access in node.effects.accesses if access.in_memory
    ]
    repeats = any(isinstance(node, Loop) for node in nodes)
    stores = [(node, access) for node, access in uses if access.writes]
    return any(getattr(node, "exchange", None) for node in nodes) or any(
        repeats
        or (other is not node and ((store.in_lds and access.in_lds) or access.scope == store.scope))
        for node, store in stores
        for other, access in uses
    )


def _why_unknown(node: Node) -> str | None:
    calls = node.effects.calls - ATOMICS
    return f"it calls {min(calls)}, whose effects are unknown" if calls else None


def _why_fixed(node: Node) -> str | None:
    """Says why a statement cannot move: its accesses must tell all, and its values be scalars."""
    if isinstance(node, Block):
        inside = list(walk([node]))
        if any(isinstance(inner, Gemm) for inner in inside):
            return "it has a GEMM in a branch or an inner loop"
        if _needs_barriers(inside) or any(isinstance(n, Loop) and n.stages for n in inside):
            return "it has a branch or an inner loop in which the waves meet"
        return next(filter(None, map(_why_fixed, chain(*node.bodies))), None) or _why_unknown(node)
    if reason := _why_unknown(node):
        return reason
    if isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
        is_scalar = str(node.stmt.var.dtype) != "handle" and node.stmt.var.dtype.lanes == 1
        return None if is_scalar else "it names a pointer or a vector"
    return None if node.place.group.everyone else "only some threads run one of its statements"


def why_in_order(loop: Pipeline) -> str | None:
    """Says why the statements of a loop that owns its tiles still cannot be scheduled."""
    gemms = [node for node in loop.bodies[0] if isinstance(node, Gemm)]
    if reason := next(filter(None, map(_why_fixed, loop.bodies[0])), None):
        return reason
    stacks = {copy.target.buffer for copy in loop.copies if copy.direct}
    named = [v for n in loop.bodies[0] if isinstance(n, Opaque) for v in ir.defined(n.stmt)]
    for region in (region for gemm in gemms for region in gemm.call.operands):
        start = Effects.of(*region.origin[region.buffer in stacks :])
        if start.variables & {loop.header.loop_var, *named} or start.accesses:
            return f"a GEMM reads another part of {region.buffer.name} on each iteration"
    return None if gemms else "it has no GEMM"
