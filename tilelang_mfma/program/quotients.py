"""Names each quotient by a run-time divisor that the kernel would otherwise work out again.

TileLang's simplifier writes a name such as `head = bx % heads` out at every use. Each is then some
forty instructions and a few branches, or a hundred in a 64-bit address.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.program.effects import Effects, is_arithmetic, may_divide_by_zero
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Block, Loop, Map, Node, Opaque, Table, expand, walk
from tilelang_mfma.program.uniformity import Uniformity

_DIVISIONS = "Div", "Mod", "FloorDiv", "FloorMod"


def with_quotients_named(
    kernel: Kernel, nodes: tuple[Node, ...]
) -> tuple[Kernel, tuple[Node, ...]]:
    if not may_divide_by_zero(kernel.root.body):
        return kernel, nodes
    namer = _Namer(kernel, Uniformity.of(kernel, nodes))
    nodes = tuple(namer.block(nodes))
    return replace(kernel, facts=kernel.facts.with_ranges(namer.ranges)), nodes


class _Namer:
    def __init__(self, kernel: Kernel, uniformity: Uniformity) -> None:
        self._facts, self._uniformity = kernel.facts, uniformity
        self.ranges: dict[tirx.Var, tuple[int, int]] = {}

    def block(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Names a quotient just before the first node that has it, if its operands are known."""
        left = list(nodes)
        while left:
            if (quotient := next(self._repeated(left), None)) is not None:
                name = tirx.Var("quotient", quotient.dtype)
                yield from self._naming(left[0], name, quotient)
                left = list(_with_name(left, name, quotient))
                continue
            node = left.pop(0)
            if isinstance(node, Block) and not self._uniformity.diverges(node):
                node = replace(node, bodies=tuple(tuple(self.block(body)) for body in node.bodies))
            yield node

    def _repeated(self, nodes: Sequence[Node]) -> Iterator[Any]:
        """Finds the first node's quotients that loops or later nodes have too, innermost first."""
        inside = list(walk(nodes[:1]))
        own = {v for n in inside for v in (*ir.defined(_code(n)), *getattr(n, "variables", ()))}
        repeats = {n for loop in inside if isinstance(loop, Loop) for n in walk(loop.bodies[0])}
        for node in inside:
            for quotient in _quotients(node):
                effects = Effects.of(quotient)
                if effects.variables & own or self._uniformity.varies(effects):
                    continue
                others = (x for n in walk(nodes) if n is not node for x in _quotients(n))
                if (
                    node in repeats
                    or isinstance(node, Map)
                    or any(ir.same(quotient, x) for x in others)
                ):
                    yield quotient

    def _naming(self, first: Node, name: tirx.Var, quotient: Any) -> list[Node]:
        """Works it out through a variable, which the simplifier leaves alone."""
        low, high = self._facts.bounds(quotient)
        self.ranges[name] = min(low, 0), max(high, 0)
        self._facts = self._facts.with_ranges(self.ranges)
        value = ir.provided([quotient.b != 0], quotient)  # The user may not have divided.
        value = helpers.UNIFORM.value("int32", value) if value.dtype.bits == 32 else value
        table = Table.of(first.place, "quotient", value)
        return [table, Opaque(first.place, tirx.Bind(name, table.value))]


def _code(node: Node) -> tirx.Stmt:
    if isinstance(node, Block | Map):
        return node.header if isinstance(node, Block) else node.body
    return node.stmt if isinstance(node, Opaque) else tirx.Evaluate(0)


def _quotients(node: Node) -> list[Any]:
    found: list[Any] = []
    ir.rewrite(_code(node), found.append, *_DIVISIONS)
    whole = (x for x in found if str(x.dtype) in ("int32", "int64"))
    return [x for x in whole if not isinstance(x.b, tirx.IntImm) and is_arithmetic(x)]


def _with_name(nodes: Sequence[Node], name: tirx.Var, quotient: tirx.PrimExpr) -> tuple[Node, ...]:
    def named(code: Any) -> Any:
        return ir.rewrite(code, lambda x: name if ir.same(x, quotient) else None, *_DIVISIONS)

    return expand(nodes, lambda node: [node.rewritten(named) if _quotients(node) else node])
