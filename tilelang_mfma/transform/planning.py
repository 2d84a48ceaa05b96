"""Everything that is decided about a kernel before any of it is lowered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tilelang_mfma.intrinsics.transfer import element_size, possible_values
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.moves import Pattern
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.plan import lds
from tilelang_mfma.plan.kernel import Subscript, plan_layouts
from tilelang_mfma.plan.lds import TileUse
from tilelang_mfma.plan.team import Team
from tilelang_mfma.tileop.call import Region, is_fragment, is_shared, plain
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fills import Fill, as_fill
from tilelang_mfma.transform.graph import Graph
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.normalize import normalize
from tilelang_mfma.transform.parse import parse
from tilelang_mfma.transform.prefetch import Prefetcher
from tilelang_mfma.transform.tree import Elementwise, Gemm, Node, Place, replace_nodes, walk

_MOST_FILL_BYTES = 512
"""For each thread. A larger fill that is not prefetched is left to TileLang, which loops."""


@dataclass(frozen=True, eq=False)
class TileCopy:
    """A whole fragment, read from a part of an LDS tile with nothing done to it on the way."""

    source: Region
    target: tirx.Buffer


class KernelPlan:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        nodes = normalize(
            kernel, parse(kernel, kernel.root.body, Place(Team.of(0, kernel.threads)))
        )
        prefetcher = Prefetcher(kernel, nodes)
        nodes = prefetcher.run()
        self.verdicts = prefetcher.verdicts

        tiles = dict.fromkeys(region.buffer for _, _, region in _lds_operands(nodes))
        self.nodes = replace_nodes(nodes, lambda node: self._as_fill(node, tiles))
        self._transposed = self._tiles_to_transpose()
        self.graph = Graph(kernel, self.nodes, self._transposed)
        self.layouts = plan_layouts(
            list(self.graph.gemms.values()), list(self.graph.loops.values())
        )
        self.fragments: dict[tirx.Buffer, Distribution] = {
            buffer: self.layouts.of[fragment]
            for buffer, fragment in self.graph.fragments.items()
            if fragment in self.layouts.of
        }
        """The fragments that GEMMs reach. TileLang lays out the others."""
        self.tile_uses = self._tile_uses()
        self.tiles = {
            tile: lds.plan_tile(
                TileLayout(_matrix(tile), element_size(tile), tile in self._transposed),
                uses,
                kernel.arch,
            )
            for tile, uses in self.tile_uses.items()
            if self._is_free(tile)
        }
        self.teams = self._home_teams()

    def loop_layout(self, node: Node) -> Distribution | None:
        loop = self.graph.loops.get(node)
        return None if loop is None else self.layouts.of.get(loop)

    def fill_pattern(self, fill: Fill) -> Pattern:
        tile, threads = fill.target.buffer, self.kernel.threads
        if not is_shared(tile):
            return Pattern(self.layouts.of[self.graph.loops[fill]])
        if fill.direct:
            return lds.direct_pattern(self.tiles[tile], threads, self.kernel.arch)
        shape, gathered = (
            (fill.shape[0], fill.shape[1]),
            bool(not fill.reads and fill.table_entries()),
        )
        return lds.fill_pattern(
            shape, element_size(tile), threads, tile in self._transposed, gathered
        )

    def tile_copy(self, node: Node) -> TileCopy | None:
        loop = self.graph.loops.get(node)
        if (
            loop is None
            or not isinstance(node, Elementwise)
            or not isinstance(store := node.body, tirx.BufferStore)
        ):
            return None
        use = loop.uses[0]
        whole = (
            use.subscripts == (Subscript(0), Subscript(1)) and node.extents == use.fragment.shape
        )
        if (
            not whole
            or len(loop.uses) > 1
            or not is_fragment(store.buffer)
            or not isinstance(store.value, tirx.BufferLoad)
        ):
            return None
        source = self._tile_region(
            node, ir.Access(store.value.buffer, tuple(store.value.indices), False)
        )
        served = store.buffer in self.fragments and self.fragments[
            store.buffer
        ] == self.loop_layout(node)
        return TileCopy(source, store.buffer) if source and served else None

    def _tile_region(self, node: Elementwise, access: ir.Access) -> Region | None:
        """The matrix in LDS that a two-dimensional loop runs over with this access, if any."""
        buffer, variables = access.buffer, node.variables
        static = all(isinstance(extent, int) for extent in node.extents)
        if not (
            is_shared(buffer)
            and static
            and len(variables) == 2 <= len(access.indices)
            and self.kernel.movable(buffer)
        ):
            return None
        steps = [0] * (len(access.indices) - 2) + list(variables)
        origin = tuple(
            plain(index - step) for index, step in zip(access.indices, steps, strict=True)
        )
        if any(ir.mentions(start, variables) for start in origin):
            return None
        return Region(buffer, origin, (*[1] * (len(origin) - 2), *node.extents))

    def _as_fill(self, node: Node, tiles: dict[tirx.Buffer, None]) -> list[Node] | None:
        if isinstance(node, Fill) or not node.place.team.everyone:
            return None
        if any(a.writes and a.buffer in tiles for a in node.effects.accesses):
            fill = as_fill(self.kernel, node)
            if fill is not None and fill.bytes <= _MOST_FILL_BYTES * self.kernel.threads:
                return [fill]
        return None

    def _is_free(self, tile: tirx.Buffer) -> bool:
        return self.kernel.movable(tile) and tile.data not in self.kernel.layouts

    def _tiles_to_transpose(self) -> set[tirx.Buffer]:
        """Those that every GEMM reads down the columns, and that only our own fills write."""
        along_rows: dict[tirx.Buffer, bool] = defaultdict(bool)
        for gemm, operand, region in _lds_operands(self.nodes):
            along_rows[region.buffer] |= operand >= 2 or gemm.call.k_last(operand)
        for node in walk(self.nodes):
            if not isinstance(node, Fill) or node.direct:
                along_rows.update((a.buffer, True) for a in node.effects.accesses if a.writes)
        return {
            tile
            for tile, keep in along_rows.items()
            if not keep
            and self._is_free(tile)
            and lds.worth_transposing(_matrix(tile), element_size(tile), self.kernel.arch)
        }

    def _tile_uses(self) -> dict[tirx.Buffer, tuple[TileUse, ...]]:
        uses: dict[tirx.Buffer, list[TileUse]] = defaultdict(list)
        for gemm, operand, read in _lds_operands(self.nodes):
            tiling = self.layouts.tilings[self.graph.gemms[gemm]]
            uses[read.buffer] += lds.operand_uses(tiling, operand, _corner(read))
        for node in walk(self.nodes):
            if isinstance(node, Fill) and is_shared(tile := node.target.buffer):
                found = uses[tile]
                if not node.direct:  # Direct loads write LDS in order, and cannot conflict.
                    found.append(TileUse(self.fill_pattern(node), _corner(node.target), True))
            elif copy := self.tile_copy(node):
                uses.setdefault(copy.source.buffer, [])
        for node in walk(self.nodes):
            if isinstance(node, Elementwise) and (loop := self.loop_layout(node)):
                for access in (a for a in node.effects.accesses if a.buffer in uses):
                    if region := self._tile_region(node, access):
                        uses[access.buffer].append(
                            TileUse(Pattern(loop), _corner(region), access.writes)
                        )
        return {tile: tuple(dict.fromkeys(found)) for tile, found in uses.items()}

    def _home_teams(self) -> dict[tirx.Buffer, list[Team]]:
        """For each fragment, the teams of the GEMMs that reach it. Those threads hold it."""
        teams = dict.fromkeys(node.place.team for node in self.graph.gemms)
        if len(teams) == 1:
            return {buffer: list(teams) for buffer in self.fragments}
        homes: dict[tirx.Buffer, list[Team]] = defaultdict(list)
        for node in self.graph.gemms:
            for buffer in (b for b in node.effects.buffers if b in self.fragments):
                if node.place.team not in homes[buffer]:
                    homes[buffer].append(node.place.team)
        while len(homes) < len(self.fragments):
            for loop in self.graph.loops.values():
                buffers = [use.fragment.key for use in loop.uses]
                if known := next((homes[b] for b in buffers if b in homes), None):
                    homes.update({b: known for b in buffers if b not in homes})
        return homes


def _lds_operands(nodes: list[Node]) -> Iterator[tuple[Gemm, int, Region]]:
    for node in walk(nodes):
        if isinstance(node, Gemm):
            operands = enumerate(node.call.operands)
            yield from (
                (node, index, region) for index, region in operands if not region.in_registers
            )


def _matrix(buffer: tirx.Buffer) -> tuple[int, int]:
    *_, rows, columns = map(int, buffer.shape)
    return rows, columns


def _corner(region: Region) -> tuple[int, int]:
    """One place where the region can start in its tile."""
    row, column = (possible_values(start, 0).start for start in region.origin[-2:])
    return row, column
