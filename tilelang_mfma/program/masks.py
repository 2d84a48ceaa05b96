"""Skips a mask in the iterations in which it hides nothing, as in most of causal attention's.

A condition that rises or falls along each axis holds on a whole tile if it holds at one corner:

    s[i, j] = f(s[i, j]) if k + j <= q + i else -inf    ->    s[i, j] = f(s[i, j])
                                                              if not k + 63 <= q:
                                                                  s[i, j] = s[i, j] if .. else -inf
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.program.effects import Effects, may_divide_by_zero
from tilelang_mfma.program.facts import within
from tilelang_mfma.program.feeding import Feeding, pipelined_loops
from tilelang_mfma.program.fills import one_store
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Branch, Gemm, Map, Node, replaced, walk

_FEWEST_ELEMENTS = 8
"""In each thread, for a mask to cost more than the branch around it. Unproven."""
_ORDERS = tirx.LT | tirx.LE | tirx.GT | tirx.GE


def with_masks_skipped(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    made: dict[Node, Sequence[Node]] = {}
    for feeding in pipelined_loops(kernel, nodes):
        body = feeding.loop.bodies[0]
        if any(isinstance(node, Gemm) for node in walk(body)):
            made |= {n: parts for n in body if type(n) is Map and (parts := _split(feeding, n))}
    return replaced(nodes, made)


def _only_store(body: tirx.Stmt) -> tirx.BufferStore | None:
    """Gives the body as one store, if all that precedes it only names values."""
    *names, last = ir.statements(body)
    for name in reversed(names):
        if not (isinstance(name, tirx.Bind) and Effects.of(name.value).is_pure):
            return None
        last = ir.substitute(last, {name.var: name.value})
    return one_store(last)


def _split(feeding: Feeding, node: Map) -> list[Node]:
    store, is_static = _only_store(node.body), all(isinstance(n, int) for n in node.extents)
    if store is None or not (is_static and ir.is_fragment(store.buffer)):
        return []
    is_large = prod(node.extents) >= _FEWEST_ELEMENTS * feeding.kernel.threads
    is_own = len(store.indices) == len(node.variables) and all(
        map(ir.same, store.indices, node.variables)
    )
    own, arms = ir.load(store.buffer, store.indices), _arms(store.value)
    if not (arms and is_large and is_own and node.place.group.everyone):
        return []
    test, yes, no = arms
    for holds, usual, rare in (True, yes, no), (False, no, yes):
        corners = list(_at_worst(node, test, holds))
        if (
            all(corner is not None for corner in corners)
            and _is_a_mask(rare)
            and feeding.is_known(test, node.variables)
            and ir.mentions(test, [feeding.loop.header.loop_var])
            and _is_harmless(feeding.kernel, node, usual)
        ):
            whole = helpers.ALL.value("bool", *corners)
            masked = tirx.Select(test, *((own, rare) if holds else (rare, own)))
            plain, mask = (
                replace(node, body=ir.store(store.buffer, store.indices, v))
                for v in (usual, masked)
            )
            return [
                *[plain] * (not ir.same(usual, own)),
                Branch.when(tirx.Not(whole), mask, node.place),
            ]
    return []


def _arms(value: tirx.PrimExpr) -> list[tirx.PrimExpr]:
    if isinstance(value, tirx.Select):
        return [value.condition, value.true_value, value.false_value]
    return list(value.args) if ir.op_name(value) == ir.CHOICE else []


def _is_a_mask(value: tirx.PrimExpr) -> bool:
    effects = Effects.of(value)
    return not (effects.accesses or effects.variables or effects.calls)


def _is_harmless(kernel: Kernel, node: Map, value: tirx.PrimExpr) -> bool:
    """Whether it may be computed for the elements that the mask hides."""
    effects, facts = Effects.of(value), kernel.facts.with_nodes([node])
    return (
        effects.is_pure
        and not may_divide_by_zero(value)
        and all(
            access.indices is not None
            and access.scope != "global"
            and not facts.unproved(*within(access.indices, access.buffer.shape))
            for access in effects.accesses
        )
    )


def _at_worst(node: Map, test: tirx.PrimExpr, holds: bool) -> Iterator[tirx.PrimExpr | None]:
    """Lists what must be true for the test to equal `holds` throughout the loop.

    Each is a comparison at the corner where it is nearest to failing. None stands for any other.
    """
    joins = (tirx.And, ir.LOGICAL[0]) if holds else (tirx.Or, ir.LOGICAL[1])
    if not ir.mentions(test, node.variables):
        yield test if holds else tirx.Not(test)
    elif isinstance(test, joins[0]) or (ir.op_name(test) == joins[1] and str(test.dtype) == "bool"):
        for part in test.args if isinstance(test, tirx.Call) else (test.a, test.b):
            yield from _at_worst(node, part, holds)
    elif isinstance(test, tirx.Not):
        yield from _at_worst(node, test.a, not holds)
    elif isinstance(test, _ORDERS) and str(test.a.dtype) in ("int32", "int64"):
        room = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) == holds else test.a - test.b
        slopes = [set(_slopes(room, variable, 1)) for variable in node.variables]
        corner = [n - 1 if -1 in own else 0 for own, n in zip(slopes, node.extents, strict=True)]
        worst = ir.substitute(
            test if holds else tirx.Not(test), dict(zip(node.variables, corner, strict=True))
        )
        yield None if any(0 in own or len(own) > 1 for own in slopes) else worst
    else:
        yield None


def _slopes(value: tirx.PrimExpr, variable: tirx.Var, sign: int) -> Iterator[int]:
    """Yields 1 for each term that rises with the variable, -1 for one that falls, and else 0."""
    for part, factor in ir.summands(value, sign):
        own = 1 if factor > 0 else -1
        if part.same_as(variable):
            yield own
        elif (
            isinstance(part, tirx.FloorDiv) and isinstance(part.b, tirx.IntImm) and part.b.value > 0
        ):
            yield from _slopes(part.a, variable, own)
        elif ir.mentions(part, [variable]):
            yield 0
