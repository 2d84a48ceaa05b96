"""A fragment that is too large for an LDS copy passes through LDS a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution, Index, ceil_div
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.nodes import Loop, Map, Node, Reduce


class _ChunkLoad(Map):
    """Brings in a round's chunk. What the last round left in it is never read again."""

    def overwrites(self, buffer: tirx.Buffer) -> bool:
        return buffer.data in self.effects.writes


@dataclass(frozen=True)
class Chunks:
    fragment: tirx.Buffer
    layout: Distribution
    chunk: tirx.Buffer
    subscripts: Sequence[Index]
    """Of the one element that an iteration touches."""

    def redirect(self, at: Sequence[Index]) -> tuple[tirx.Buffer, Sequence[Index]]:
        return self.chunk, [ir.ravel(at, ir.shape_of(self.fragment)) % self.chunk.shape[0]]

    def around(self, node: Map, *inner: Chunks) -> Loop:
        """Makes the loop of rounds. Each iteration runs once, in the round that has its element.

        The rounds of other fragments that it writes go within each of these.
        """
        shape, (length,) = ir.shape_of(self.fragment), ir.shape_of(self.chunk)
        count, number = ceil_div(prod(shape), length), tirx.Var("round", "int32")
        at = ir.variables(len(shape))

        def in_turn(element: Sequence[Index], body: tirx.Stmt) -> tirx.Stmt:
            turn = tirx.min(tirx.max(ir.ravel(element, shape) // length, 0), count - 1)
            return ir.when([turn == number], body)

        def copy(kind: type[Map], store: tirx.Stmt) -> Map:
            return kind(node.place, tuple(at), shape, in_turn(at, store), layout=self.layout)

        due = replace(node, body=in_turn(self.subscripts, node.body))
        steps: list[Node] = [
            copy(_ChunkLoad, ir.store(*self.redirect(at), ir.load(self.fragment, at))),
            inner[0].around(due, *inner[1:]) if inner else due,
        ]
        if self.chunk.data in node.effects.writes:
            steps.append(copy(Map, ir.store(self.fragment, at, ir.load(*self.redirect(at)))))
        header = tirx.For(number, 0, count, tirx.ForKind.SERIAL, tirx.Evaluate(0))
        return Loop(node.place, header, (tuple(steps),))


def _subscripts(node: Map, fragment: tirx.Buffer) -> list[Sequence[Index]]:
    return [a.indices or () for a in node.effects.accesses if a.buffer == fragment]


def inner_loops(node: Map, at: Sequence[Index]) -> dict[tirx.Var, int]:
    """Finds the inner loops of fixed length on which the subscripts depend."""
    used, loops = Effects.of(*at).variables, ir.nodes(node.body, tirx.For)
    fixed = (f for f in loops if ir.is_zero(f.min) and isinstance(f.extent, tirx.IntImm))
    return {loop.loop_var: loop.extent.value for loop in fixed if loop.loop_var in used}


def known_beforehand(node: Map, fragment: tirx.Buffer) -> bool:
    """Whether the fragment's subscripts can be worked out without running the body."""
    indices = [index for at in _subscripts(node, fragment) for index in at]
    needs, local = Effects.of(*indices), {*ir.defined(node.body)} - {*inner_loops(node, indices)}
    changes = needs.calls or needs.fragments or needs.reads & node.effects.writes
    return not (changes or needs.variables & local)


def only_element(node: Map, fragment: tirx.Buffer) -> Sequence[Index]:
    """Gives the subscripts of the one element that an iteration touches, or else none."""
    first, *others = _subscripts(node, fragment)
    alike = all(len(at) == len(first) and all(map(ir.same, at, first)) for at in others)
    return first if alike and not inner_loops(node, first) and not isinstance(node, Reduce) else ()
