"""The record of what was decided for a kernel, as JSON. Reports and kernel names read it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from math import prod
from typing import Any

import numpy as np

from tilelang_mfma.intrinsics.tiling import Tiling
from tilelang_mfma.intrinsics.transfer import element_size, possible_values
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.tir import offset_function
from tilelang_mfma.plan import gemm as gemm_planner
from tilelang_mfma.plan.lds import FillPattern, TileUse
from tilelang_mfma.tileop.call import NAMES, Region, is_fragment, is_shared
from tilelang_mfma.transform.lowering import Lowering
from tilelang_mfma.transform.planning import KernelPlan
from tilelang_mfma.transform.prefetch import stages_of
from tilelang_mfma.transform.tree import Gemm, Node, Scope, walk

VERSION = 1


def summarize(plan: KernelPlan, lowering: Lowering) -> str:
    loops = [node for node in walk(plan.nodes) if stages_of(node)]
    planned = {buffer.name for buffer in (*plan.fragments, *plan.tile_uses)}
    record = {
        "version": VERSION,
        "arch": plan.kernel.arch.name,
        "threads": plan.kernel.threads,
        "gemms": [
            _gemm(plan, node, loops.index(loop) if loop else None, loop)
            for node, loop in _gemms(plan.nodes, None)
        ],
        "loops": [
            {
                "variable": loop.stmt.loop_var.name,
                "stages": stages_of(loop),
                "schedule": lowering.schedules.get(loop),
                "fills": [asdict(verdict) for verdict in plan.verdicts.get(loop.stmt.loop_var, ())],
            }
            for loop in loops
        ],
        "conversions": [asdict(conversion) for conversion in lowering.fragments.conversions],
        "fragments": [
            {
                "name": buffer.name,
                "dtype": str(buffer.dtype),
                "team": plan.teams[buffer][0].waves,
                **_distribution(found),
            }
            for buffer, found in plan.fragments.items()
        ],
        "tiles": list(_tiles(plan)),
        "unplanned": [
            buffer.name
            for buffer in plan.kernel.buffers
            if (is_shared(buffer) or is_fragment(buffer)) and buffer.name not in planned
        ],
    }
    return json.dumps(record)


def _gemms(nodes: Sequence[Node], loop: Node | None) -> Iterator[tuple[Gemm, Node | None]]:
    """Each GEMM, with the innermost pipelined loop around it."""
    for node in nodes:
        if isinstance(node, Gemm) and not node.place.repeat:
            yield node, loop
        elif isinstance(node, Scope):
            for body in node.bodies:
                yield from _gemms(body, node if stages_of(node) else loop)


def _distribution(found: Distribution) -> dict[str, Any]:
    axes = [[[digit.size, digit.stride] for digit in axis.digits] for axis in found.axes]
    return {"shape": found.shape, "axes": axes, "threads": found.threads}


def _gemm(
    plan: KernelPlan, node: Gemm, loop_number: int | None, loop: Node | None
) -> dict[str, Any]:
    gemm = plan.graph.gemms[node]
    tiling = plan.layouts.tilings[gemm]
    problem, call = tiling.problem, node.call
    return {
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "a_type": problem.formats[0].name,
        "b_type": problem.formats[1].name,
        "multiplied_as": [f.name for f in problem.multiplied_as],
        "instruction": tiling.steps[0].instruction.shape,
        "instructions": list(dict.fromkeys(step.instruction.name for step in tiling.steps)),
        "waves": tiling.waves,
        "team": node.place.team.waves,
        "replicas": tiling.c.replicas,
        "policy": gemm.request.policy.name,
        "dataflow": "".join("SR"[held] for held in gemm.request.in_registers[:2]),
        "cycles": tiling.cycles,
        "multiply_adds": tiling.multiply_adds,
        "loop": loop_number,
        "stages": stages_of(loop) if loop else 0,
        "why": _why(gemm.request, tiling),
        "c": {**_buffer(plan, call.c), **_distribution(tiling.c)},
        "operands": [
            {
                "role": NAMES[index],
                **_buffer(plan, region),
                "in_registers": region.in_registers,
                "k_dim": problem.k_dim(index),
                **_distribution(tiling.operand(index)),
                "segments": [
                    _distribution(tiling.operand(index, segment))
                    for segment in range(len(tiling.segments))
                ],
            }
            for index, region in enumerate(call.operands)
        ],
    }


def _buffer(plan: KernelPlan, region: Region) -> dict[str, Any]:
    """Its place among the record's fragments or tiles, since names may repeat."""
    buffer = region.buffer
    fragment, tile = (
        list(known).index(buffer) if buffer in known else None
        for known in (plan.fragments, plan.tile_uses)
    )
    corner = [possible_values(start, 0).start for start in region.origin[-2:] if tile is not None]
    return {"name": buffer.name, "fragment": fragment, "tile": tile, "corner": corner}


def _why(request: gemm_planner.Request, tiling: Tiling) -> list[str]:
    options = [option for _, option in gemm_planner.candidates(request)]
    alone, first = options[0], tiling.instructions[0]
    reasons = [f"instruction={request.instruction!r} was asked for"] if request.instruction else []
    if (alone.waves, alone.instructions) != (tiling.waves, tiling.instructions):
        reasons.append(
            "it shares layouts with the fragments around it; alone it would use "
            f"{alone.steps[0].instruction.shape} on {alone.waves[0]}×{alone.waves[1]} waves"
        )
    else:
        alike = [option for option in options if option.instructions == tiling.instructions]
        reasons.append(_why_grid(request, tiling, min(option.cycles for option in alike)))
        if not request.instruction and first.m != 16:
            reasons.append(f"{first.shape} costs less than 16×16 on this tile")
        elif not request.instruction:
            reasons.append("16×16 draws the least power, and no other shape gains enough here")
    if len({step.instruction for step in tiling.steps}) > 1:
        reasons.append(f"the tail of K uses the shorter {tiling.steps[-1].instruction.shape}")
    return reasons


def _why_grid(request: gemm_planner.Request, tiling: Tiling, fewest: int) -> str:
    policy, merit = request.policy, "fetches its operands most cheaply"
    if policy is not gemm_planner.Policy.SQUARE:
        if tiling.waves[int(policy is gemm_planner.Policy.FULL_ROW)] > 1:
            return "following the policy would cost more than this wave grid does"
        merit = "follows the policy"
    if tiling.cycles == fewest:
        return f"of the wave grids with the fewest matrix-core cycles, this one {merit}"
    return f"another wave grid takes only {fewest} cycles, but this one {merit}"


def _tiles(plan: KernelPlan) -> Iterator[dict[str, Any]]:
    """The LDS tiles that GEMMs and fills touch, with every kind of access that they make."""
    for buffer, uses in plan.tile_uses.items():
        layout = plan.tiles.get(buffer)
        record = {
            "name": buffer.name,
            "dtype": str(buffer.dtype),
            "shape": [int(n) for n in buffer.shape],
            "size": element_size(buffer),
        }
        record["uses"] = [_use(use) for use in uses]
        if layout is not None:
            record["layout"] = {
                "transposed": layout.transposed,
                "line_bytes": layout.line_bytes,
                "masks": layout.masks,
            }
        elif (users := plan.kernel.layouts.get(buffer.data)) is not None:
            first_tile = np.arange(prod(map(int, buffer.shape[-2:])))
            at = np.unravel_index(first_tile, [int(n) for n in users.get_input_shape()])
            record["offsets"] = np.ravel(offset_function(users)(*at)).tolist()
        yield record


def _use(use: TileUse) -> dict[str, Any]:
    record = {"write": use.write, "origin": use.origin, **_distribution(use.pattern.distribution)}
    if isinstance(use.pattern, FillPattern):
        record["fill"] = {"tile": use.pattern.tile, "across": use.pattern.across}
    return record
