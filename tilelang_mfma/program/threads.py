"""Tells whether a kernel may be run with more threads than it asks for."""

from __future__ import annotations

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.program.effects import ATOMICS, BARRIER, BREAKS, Effects, carried
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Block, Map, Node, Table, effects_of, is_tile_level, walk

_WITHIN_A_WAVE = (
    "tl.shfl_",
    "tl.warp_reduce_",
    "tl.ballot",
    "tl.any_sync",
    "tl.all_sync",
    "tl.sync_warp",
)
"""How the names begin of the calls that concern no other wave."""


def takes_more_threads(program: Program) -> bool:
    """Whether the kernel could not tell if further waves shared its tile-level work."""
    kernel, nodes = program.kernel, list(walk(program.nodes))
    notes = (n for n in nodes if isinstance(getattr(n, "header", None), tirx.AttrStmt))
    statements = {node for node in nodes if not isinstance(node, Table)} - {*notes}
    calls = {call for node in statements for call in node.effects.calls}
    return (
        any(map(is_tile_level, nodes))
        and kernel.threads % WAVE == 0
        and not (kernel.rows or kernel.imported)
        and all(call.startswith(_WITHIN_A_WAVE) for call in calls - {BARRIER, *BREAKS, *ATOMICS})
        and not any(f.data in kernel.layouts for f in effects_of(program.nodes).fragments)
        and not any(_parts_threads(program, node) for node in nodes)
    )


def _parts_threads(program: Program, node: Node) -> bool:
    """Whether tile-level work in the node depends on which thread does it."""
    if isinstance(node, Block):
        together = (is_tile_level(n) or BARRIER in n.effects.calls for n in walk([node]))
        return program.uniformity.diverges(node) and any(together)
    own = Effects(
        variables=node.effects.variables | (carried(node.body) if isinstance(node, Map) else set())
    )
    return is_tile_level(node) and (not node.place.group.everyone or program.uniformity.varies(own))
