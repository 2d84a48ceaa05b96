"""A plan as JSON. Reports, plots and kernel names read it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from math import prod
from typing import Any

import numpy as np
from tvm import DataType

from tilelang_mfma.arch import WAVE
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.layout.exchange import Shuffle
from tilelang_mfma.layout.tiles import TileUse
from tilelang_mfma.layout.tir import offset_function
from tilelang_mfma.plan.budget import Concession
from tilelang_mfma.plan.fills import FillPattern
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.plan.tiles import LdsTile, Tabled, corner
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.nodes import Block, Convert, Gemm, Loop, Node, is_tile_level, walk
from tilelang_mfma.tileop.tilings import Policy

VERSION = 1
PLAN = "mfma.plan"
"""The attribute of a device function that holds the record."""


def record(plan: Plan) -> str:
    nodes = list(walk(plan.nodes))
    loops = [n for n in nodes if isinstance(n, Loop) and n.stages and not n.place.repeat]
    groups = {
        b: n.place.group.waves for n in nodes for b in n.effects.fragments if is_tile_level(n)
    }
    converts = (
        n for n in nodes if isinstance(n, Convert) and isinstance(n.exchange.route, Shuffle)
    )
    shuffled = {buffer for node in converts for buffer in (node.source, node.target)}
    kernel = plan.program.kernel
    return json.dumps(
        {
            "version": VERSION,
            "arch": kernel.arch.name,
            "threads": kernel.threads,
            "added_threads": kernel.threads - kernel.asked_threads,
            "occupancy": plan.budget.occupancy,
            "concessions": [c.value for c in Concession if c in plan.budget.concessions],
            "gemms": [_gemm(plan, *found, loops) for found in _gemms(plan.nodes, None)],
            "loops": [
                {
                    "variable": loop.header.loop_var.name,
                    "stages": _asked_stages(loop),
                    "schedule": plan.schedules[loop].kind,
                    "why": plan.schedules[loop].reason,
                    "fills": list(map(asdict, plan.verdicts[loop.header.loop_var])),
                }
                for loop in loops
            ],
            "conversions": [
                {key: getattr(conversion, key) for key in ("buffer", "reason", "bytes", "depth")}
                | {"route": "lanes" if conversion.copy in shuffled else "lds"}
                for conversion in plan.conversions
            ],
            "fragments": [
                {"name": b.name, "dtype": str(b.dtype), **_distribution(found)}
                | {"team": groups.get(b) or [*range(-(-found.threads // WAVE))]}
                for b, found in plan.fragments.items()
            ],
            "tiles": [_tile(tile, kernel.layouts.get(data)) for data, tile in plan.tiles.items()],
        }
    )


def _asked_stages(loop: Loop) -> int:
    return 0 if loop.is_implied else loop.stages


def _gemms(nodes: Sequence[Node], loop: Loop | None) -> Iterator[tuple[Gemm, Loop | None]]:
    """Yields each GEMM, with the innermost pipelined loop around it."""
    for node in nodes:
        if isinstance(node, Gemm) and not node.place.repeat:
            yield node, loop
        for body in node.bodies if isinstance(node, Block) else ():
            yield from _gemms(body, node if isinstance(node, Loop) and node.stages else loop)


def _distribution(found: Distribution) -> dict[str, Any]:
    axes = [[[digit.size, digit.stride] for digit in axis.digits] for axis in found.axes]
    return {"shape": found.shape, "axes": axes, "threads": found.threads}


def _gemm(plan: Plan, node: Gemm, loop: Loop | None, loops: list[Loop]) -> dict[str, Any]:
    tiling = node.tiling
    assert tiling is not None
    problem, call = tiling.problem, node.call
    return {
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "a_type": problem.formats[0].name,
        "b_type": problem.formats[1].name,
        "multiplied_as": [f.name for f in problem.multiplied_as],
        "instruction": tiling.k_steps[0].instruction.shape,
        "instructions": list(dict.fromkeys(step.instruction.name for step in tiling.k_steps)),
        "waves": tiling.waves,
        "waves_along_k": tiling.waves_along_k,
        "team": node.place.group.waves,
        "replicas": tiling.c.replicas,
        "policy": Policy(call.policy).name,
        "dataflow": "".join("SR"[region.in_registers] for region in call.operands[:2]),
        "cycles": tiling.cycles,
        "multiply_adds": tiling.multiply_adds,
        "loop": loops.index(loop) if loop else None,
        "stages": _asked_stages(loop) if loop else 0,
        "why": node.reasons,
        "c": {**_buffer(plan, call.c), **_distribution(tiling.c)},
        "operands": [
            {
                "role": problem.roles[index],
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


def _buffer(plan: Plan, region: Region) -> dict[str, Any]:
    """Gives its place among the record's fragments or tiles, since names may repeat."""
    buffer, held = region.buffer, region.in_registers
    original = next((c.buffer for c in plan.conversions if c.copy.same_as(buffer)), buffer.name)
    return {
        "name": original,
        "fragment": list(plan.fragments).index(buffer) if held else None,
        "tile": None if held else [*map(hash, plan.tiles)].index(hash(buffer.data)),
        "corner": [] if held else corner(region),
    }


def _tile(tile: LdsTile, users: Any) -> dict[str, Any]:
    shape, uses = (1, 1, *tile.shape)[-max(2, len(tile.shape)) :], tile.uses
    size = DataType(tile.dtype).itemsize
    record = {"name": tile.name, "dtype": tile.dtype, "shape": shape, "size": size}
    record["uses"] = [_use(use) for use in uses if not isinstance(use.pattern, Tabled)]
    if tile.layout is not None:
        record["layout"] = {k: v for k, v in vars(tile.layout).items() if k not in record}
    elif users is not None:
        at = np.unravel_index(np.arange(prod(shape[-2:])), tile.shape)
        record["offsets"] = np.ravel(offset_function(users)(*at)).tolist()
    return record


def _use(use: TileUse) -> dict[str, Any]:
    record = {"write": use.write, "origin": use.origin, **_distribution(use.pattern.distribution)}
    if isinstance(use.pattern, FillPattern):
        record["fill"] = {"tile": use.pattern.tile, "across": use.pattern.across}
    return record
