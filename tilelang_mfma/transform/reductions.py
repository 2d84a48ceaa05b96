"""`T.reduce_*` over a planned fragment: within a thread, then across lanes, then across waves."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from math import inf, prod
from typing import Any

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.intrinsics import device
from tilelang_mfma.intrinsics.elementwise import Element
from tilelang_mfma.layout.distribution import Axis, Distribution, Index
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fragments import Fragments, Stored
from tilelang_mfma.transform.tree import Reduction


def _extreme(dtype: Any, sign: int) -> tirx.PrimExpr:
    if "float" in str(dtype):
        return tirx.const(sign * inf, "float32").astype(dtype)
    return tirx.max_value(dtype) if sign > 0 else tirx.min_value(dtype)


_COMBINE: Mapping[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "max": tirx.max,
    "min": tirx.min,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
}


def _identity(kind: str, dtype: Any) -> tirx.PrimExpr:
    if kind in ("max", "min"):
        return _extreme(dtype, 1 if kind == "min" else -1)
    if "float" in str(
        dtype
    ):  # Adding +0 would change a -0, so the compiler would keep the addition.
        return tirx.const(-0.0, "float32").astype(dtype)
    zero = tirx.const(0, "int32").astype(dtype)
    return ~zero if kind == "bitand" else zero


def collapsed(
    loop: Distribution, dims: Collection[int], register: tirx.Var
) -> tuple[Distribution, Index]:
    """The loop without these axes, and the register there that goes with one of the loop's."""
    every = range(len(loop.shape))
    kept = replace(
        loop,
        shape=tuple(1 if i in dims else loop.shape[i] for i in every),
        axes=tuple(Axis() if i in dims else loop.axes[i] for i in every),
    )
    positions = [0 if i in dims else register // loop.strides[i] % loop.counts[i] for i in every]
    return kept, kept.register(positions)


def reduce(
    fragments: Fragments,
    node: Reduction,
    loop: Distribution,
    held: Mapping[tirx.Buffer, tuple[Stored, bool]],
    body: tirx.BufferStore,
) -> tirx.Stmt:
    dim, dtype = node.dim, body.buffer.dtype
    wide = "float32" if str(dtype) in ("float16", "bfloat16") else dtype
    combine = _COMBINE[node.kind.removeprefix("abs")]
    register = tirx.Var("register", "int32")
    kept, at = collapsed(loop, [dim], register)
    partial = device.array("partial", kept.registers, wide)
    anchor = node.body.buffer

    def slot(element: Element) -> Index:
        return kept.register([0 if i == dim else p for i, p in enumerate(element.positions)])

    def every(update: Callable[[Index], tirx.PrimExpr]) -> tirx.Stmt:
        return device.loop(kept.registers, lambda r: ir.store(partial, [r], update(r)))

    def across_lanes(mask: int) -> tirx.Stmt:
        return every(lambda r: combine(*device.pair(partial[r], mask)))

    value = (body.value.value if isinstance(body.value, tirx.Cast) else body.value).astype(wide)
    if node.kind.startswith("abs"):
        value = tirx.abs(value)
    # The chip adds float32 in pairs, so neighbouring registers go to a running sum each.
    in_pairs = combine is operator.add and str(wide) == "float32" and loop.strides[dim] == 1
    ways = 2 if in_pairs and loop.counts[dim] % 2 == 0 else 1
    running = device.array("running", kept.registers * ways, wide)
    at = at * ways + register % ways
    accumulate = ir.store(running, [at], combine(ir.load(running, [at]), value))
    identity = _identity(node.kind, wide)
    steps = [
        tirx.AllocBuffer(partial),
        tirx.AllocBuffer(running),
        device.loop(kept.registers * ways, lambda r: ir.store(running, [r], identity)),
        fragments.loop(node, loop, node.variables, node.extents, accumulate, held, register),
        every(lambda r: functools.reduce(combine, (running[r * ways + i] for i in range(ways)))),
    ]

    digits = [digit for digit in loop.axes[dim].split(WAVE) if digit.stride]
    for digit in (d for d in digits if d.stride < WAVE):
        steps += [across_lanes(digit.stride << bit) for bit in range(digit.size.bit_length() - 1)]

    if waves := [digit for digit in digits if digit.stride >= WAVE]:
        count = prod(digit.size for digit in waves)
        board = fragments.scratch(node, (count, *kept.shape), wide)

        def post(element: Element, rank: Index) -> tirx.Stmt:
            number: Index = 0
            for digit in waves:
                number = number * digit.size + digit.of(rank)
            first = [
                digit.of(rank) == 0
                for digit in kept.replica_digits
                if digit.stride < WAVE and digit.stride * digit.size <= WAVE
            ]
            return device.when(
                first, ir.store(board, [number, *element.coordinates], partial[slot(element)])
            )

        def collect(element: Element, _: Index) -> tirx.Stmt:
            total = ir.load(board, [0, *element.coordinates])
            for number in range(1, count):
                total = combine(total, ir.load(board, [number, *element.coordinates]))
            return ir.store(partial, [slot(element)], total)

        steps += [
            device.barrier(),
            fragments.over(node, anchor, kept, post),
            device.barrier(),
            fragments.over(node, anchor, kept, collect),
        ]

    result = ir.load(partial, [register])
    if not node.clear:
        result = combine(ir.load(body.buffer, body.indices).astype(wide), result)
    extents = [1 if i == dim else extent for i, extent in enumerate(node.extents)]
    finish = ir.store(body.buffer, body.indices, result)
    steps.append(fragments.loop(node, kept, node.variables, extents, finish, held, register))
    return device.sequence(steps)
