"""A kernel as a tree of tile-level operations, which is what the planning passes work on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tvm import tirx

from tilelang_mfma.intrinsics.device import sequence
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.plan.team import Team
from tilelang_mfma.tileop.call import GemmCall
from tilelang_mfma.transform.ir import Effects


@dataclass(frozen=True)
class Place:
    """Who runs a statement, and how often."""

    team: Team
    depth: int = 0
    """Loops around it."""
    repeat: bool = False
    """It is a second copy of the user's statement, for the trips that cannot be prefetched."""

    @property
    def weight(self) -> float:
        return 0.0 if self.repeat else 8.0 ** min(self.depth, 3)


@dataclass(eq=False)
class Node:
    """A statement that TileLang lowers, unless it is one of the kinds below."""

    stmt: tirx.Stmt
    place: Place

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(self.stmt)


@dataclass(eq=False)
class Elementwise(Node):
    """`T.Parallel`, or a copy, a fill or an atomic written out as one."""

    variables: tuple[tirx.Var, ...]
    extents: tuple[Index, ...]
    body: tirx.Stmt

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(self.body, *self.extents)


@dataclass(eq=False)
class Reduction(Elementwise):
    """`body` stores the source's element to the destination's; `variables[dim]` is reduced."""

    kind: str
    dim: int
    clear: bool


@dataclass(eq=False)
class Gemm(Node):
    call: GemmCall


@dataclass(eq=False)
class Scope(Node):
    """A loop, a branch or an attribute. Its own effects are those of its header."""

    bodies: list[list[Node]]
    rebuild: Callable[[Sequence[tirx.Stmt]], tirx.Stmt]
    header: Sequence[tirx.PrimExpr] = field(default_factory=tuple)

    @cached_property
    def effects(self) -> Effects:
        return Effects.of(*self.header)


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    """In program order."""
    for node in nodes:
        yield node
        if isinstance(node, Scope):
            for body in node.bodies:
                yield from walk(body)


def replace_nodes(nodes: Sequence[Node], change: Callable[[Node], list[Node] | None]) -> list[Node]:
    """Outermost first. What `change` returns is not looked into; None keeps the node."""
    result: list[Node] = []
    for node in nodes:
        changed = change(node)
        if changed is None and isinstance(node, Scope):
            node.bodies = [replace_nodes(body, change) for body in node.bodies]
        result += [node] if changed is None else changed
    return result


def to_tir(nodes: Sequence[Node]) -> tirx.Stmt:
    """Back to tile-level TIR."""
    return sequence(
        node.rebuild([to_tir(body) for body in node.bodies])
        if isinstance(node, Scope)
        else node.stmt
        for node in nodes
    )
