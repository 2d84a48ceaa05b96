"""Makes a fragment of a tile in LDS, where no thread needs to see another's elements there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Block, Gemm, Map, Node, Scan, redirected, walk
from tilelang_mfma.program.uniformity import Uniformity


def with_scans_in_registers(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Promotes the tiles that are scanned. TileLang passes a fragment through one to scan it."""
    scans = (node for node in walk(nodes) if isinstance(node, Scan))
    tiles = {b for scan in scans for b in scan.effects.buffers if ir.is_shared(b)}
    multiplied = {r.buffer for n in walk(nodes) if isinstance(n, Gemm) for r in n.call.operands}
    return _promoted(kernel, nodes, tiles - multiplied)


def with_operands_in_registers(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Promotes each A that the kernel computes. It gives the same nodes if there is none."""
    gemms = (node for node in walk(nodes) if isinstance(node, Gemm))
    copies = (node for node in walk(nodes) if isinstance(node, Map) and _only_copies(node))
    copied = {data for node in copies for data in node.effects.writes}
    tiles = (gemm.call.operands[0].buffer for gemm in gemms)
    return _promoted(kernel, nodes, {t for t in tiles if ir.is_shared(t) and t.data not in copied})


def _only_copies(node: Map) -> bool:
    loaded = [access for access in node.effects.accesses if access.reads and not access.is_private]
    return len(node.effects.writes) == 1 and {"global"} == {access.scope for access in loaded}


def _promoted(
    kernel: Kernel, nodes: tuple[Node, ...], tiles: Iterable[tirx.Buffer]
) -> tuple[Node, ...]:
    free = [
        tile for tile in tiles if ir.is_static(tile) and ir.is_movable(tile) and not kernel.rows
    ]
    known = Uniformity.of(kernel, nodes) if free else None
    apart = {*walk(n for n in walk(nodes) if known and isinstance(n, Block) and known.diverges(n))}
    targets = {}
    for tile in free:
        users = [node for node in walk(nodes) if tile.data in node.effects.touches]
        if apart.isdisjoint(users) and all(_takes_as_it_lies(node, tile) for node in users):
            own = tirx.decl_buffer(tile.shape, tile.dtype, tile.name, scope="local.fragment")
            targets[tile] = ir.onto(own)
    return redirected(nodes, targets) if targets else nodes


def _takes_as_it_lies(node: Node, tile: tirx.Buffer) -> bool:
    """Whether all threads run it, and it takes the whole tile as A, or an element an iteration."""
    accesses = node.effects.on(tile.data)
    if not (
        node.place.group.everyone
        and all(a.buffer is not None and a.buffer.same_as(tile) for a in accesses)
    ):
        return False
    if isinstance(node, Gemm):
        a, is_plain = node.call.operands[0], not any((*node.call.formats, *node.call.preshuffled))
        is_a = len(accesses) == 1 and a.buffer.same_as(tile) and len(node.call.operands) == 2
        return is_plain and is_a and a.whole and len(a.extents) == 2
    return isinstance(node, Map) and all(
        not access.atomic and _is_elementwise(node, access.indices or (), ir.shape_of(tile))
        for access in accesses
    )


def _is_elementwise(node: Map, indices: Sequence[tirx.PrimExpr], shape: Sequence[int]) -> bool:
    spans = dict(zip(node.variables, node.extents, strict=True))
    along = [spans.pop(index, int(ir.is_zero(index))) for index in indices]
    is_whole = len(along) == len(shape) and all(map(ir.same, along, shape))
    return is_whole and all(ir.same(extent, 1) for extent in spans.values())
