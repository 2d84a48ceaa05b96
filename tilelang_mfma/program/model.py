"""Builds a `Program` from a launch in TIR, by running this package's passes in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.tir import is_injective
from tilelang_mfma.program import fragments, promotion, reshaping, views
from tilelang_mfma.program.canonical import canonical, flat_tensors
from tilelang_mfma.program.dynamic import with_flat_tiles
from tilelang_mfma.program.fills import loops_on_tensors
from tilelang_mfma.program.forwarding import with_plain_fills
from tilelang_mfma.program.gemms import GemmLegalizer
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.loops import with_implied_stages, with_plain_bodies
from tilelang_mfma.program.masks import with_masks_skipped
from tilelang_mfma.program.nibbles import as_bytes
from tilelang_mfma.program.nodes import (
    Node,
    address_taken,
    effects_of,
    expand,
    redirected,
)
from tilelang_mfma.program.parse import parse
from tilelang_mfma.program.pointers import tensors_in_lds
from tilelang_mfma.program.quotients import with_quotients_named
from tilelang_mfma.program.reducers import without_reducers
from tilelang_mfma.program.renaming import with_one_purpose_each
from tilelang_mfma.program.scales import with_usable_scales
from tilelang_mfma.program.tables import with_tables
from tilelang_mfma.program.uniformity import Uniformity
from tilelang_mfma.program.unrolling import with_short_loops_unrolled


@dataclass(frozen=True, eq=False)
class Program:
    kernel: Kernel
    nodes: tuple[Node, ...]
    uniformity: Uniformity
    given: Mapping[tirx.Buffer, Distribution]
    """The layouts of fragments that are not the planner's to choose."""
    fixed_tiles: frozenset[tirx.Var]
    """Tiles that we may not swizzle: those with a layout, a pointer, several views, a run-time
    size, or elements that no instruction moves whole."""


def read_program(kernel: Kernel) -> Program:
    _check_tile_layouts(kernel)
    kernel, nodes = as_bytes(*parse(kernel, canonical(kernel)))
    kernel, nodes = with_flat_tiles(kernel, without_reducers(kernel, nodes))
    nodes = redirected(nodes, views.grown(kernel, nodes))
    if kernel.asked_threads < kernel.threads:
        nodes = tuple(fragments.only_asked_threads(kernel, nodes, Uniformity.of(kernel, nodes)))
    nodes = fragments.assign_storage(kernel, promotion.with_scans_in_registers(kernel, nodes))
    legalizer = GemmLegalizer(kernel, views.bases(kernel, nodes))
    nodes = expand(expand(nodes, legalizer.around_loop), legalizer.around_gemm)
    nodes = expand(nodes, partial(with_usable_scales, legalizer))
    buffers = effects_of(nodes).buffers
    nodes = redirected(nodes, views.onto_bases(legalizer.bases, kernel, buffers))
    nodes = redirected(nodes, flat_tensors(kernel, buffers) | tensors_in_lds(kernel, nodes))
    nodes = expand(nodes, views.fit_loop_to_fragments)
    kernel, nodes = with_quotients_named(kernel, nodes)
    nodes = with_implied_stages(with_short_loops_unrolled(nodes))
    kernel = replace(kernel, facts=kernel.facts.with_nodes(nodes))
    kernel, nodes = with_tables(kernel, with_plain_bodies(kernel, nodes))
    kernel, nodes = reshaping.as_they_are_read(kernel, with_plain_fills(kernel, nodes))
    nodes = with_masks_skipped(kernel, nodes)
    kernel, nodes = with_one_purpose_each(*reshaping.lines_as_rows(kernel, nodes))
    # Of the loops that these passes made, the planner needs ranges for those it may prefetch.
    kernel = replace(kernel, facts=kernel.facts.with_nodes(loops_on_tensors(nodes)))
    given = fragments.given_layouts(kernel, nodes)
    return Program(kernel, nodes, Uniformity.of(kernel, nodes), given, _fixed_tiles(kernel, nodes))


def _check_tile_layouts(kernel: Kernel) -> None:
    for tile in filter(ir.is_shared, kernel.root.alloc_buffers):
        layout = kernel.layouts.get(tile.data)
        if layout is not None and not (ir.is_static(tile) and is_injective(layout)):
            raise ValueError(
                f"the layout of {tile.name} is not injective, or depends on a run-time size or "
                "value: give each element a constant place of its own, or leave the layout to us"
            )


def _fixed_tiles(kernel: Kernel, nodes: tuple[Node, ...]) -> frozenset[tirx.Var]:
    tiles = {*filter(ir.is_shared, (*kernel.root.alloc_buffers, *effects_of(nodes).buffers))}
    viewed = (data for data, count in Counter(t.data for t in tiles).items() if count > 1)
    odd = (tile.data for tile in tiles if not ir.is_movable(tile))
    return frozenset([*kernel.layouts, *kernel.dynamic_tiles, *viewed, *address_taken(nodes), *odd])
