"""Tells what a loop feeds, and so which values are known before their iteration starts."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.effects import BREAKS, RETURN, Effects, may_divide_by_zero
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Block, Branch, Loop, Map, Node, Opaque, effects_of, walk
from tilelang_mfma.program.uniformity import Uniformity

_INTERRUPTIONS = {*BREAKS, RETURN, "tl.sync_grid", "tl.atomic_load_elem_op"}


@dataclass(frozen=True, eq=False)
class Feeding:
    kernel: Kernel
    uniformity: Uniformity
    loop: Loop
    apart: bool = False
    """Whether only some of the workgroup's threads may run the loop."""

    @cached_property
    def changed(self) -> frozenset[tirx.Var]:
        """The storage that the loop may write."""
        return self.kernel.changed_by(self.loop.inner_effects)

    @cached_property
    def _defined(self) -> set[tirx.Var]:
        found = set[tirx.Var]()
        for node in walk(self.loop.bodies[0]):
            if isinstance(node, Map):
                found.update(node.variables, ir.defined(node.body))
            elif isinstance(node, Opaque | Block):
                found.update(ir.defined(node.stmt if isinstance(node, Opaque) else node.header))
        return found

    @cached_property
    def obstacle(self) -> str | None:
        """Why nothing may go ahead of its iteration, if that is so."""
        loops = (node for node in walk([self.loop]) if isinstance(node, Loop))
        waits = any(isinstance(loop.header, tirx.While) for loop in loops)
        if waits or self.loop.inner_effects.calls & _INTERRUPTIONS:
            return "the loop may leave early, or wait for another workgroup"
        if self.apart or self.kernel.rows:
            return "only some of the workgroup's threads run the loop"
        return None

    def why_fed(self, value: tirx.PrimExpr, free: Collection[tirx.Var] = ()) -> str | None:
        """Says why the value needs its iteration to have started. It may depend on `free`."""
        effects = Effects.of(value)
        written = self.loop.inner_effects.writes
        if clash := [buffer.name for buffer in effects.buffers if buffer.data in written]:
            return f"the loop writes {clash[0]}, which this load depends on"
        if effects.touches & self.changed:
            return "the loop writes a tensor, and tensors may overlap"
        if effects.touches & self._defined:
            return "the loop finds the tensor's address"
        if named := [v.name for v in effects.variables & self._defined if v not in free]:
            return f"the loop computes {min(named)}, which this load depends on"
        return None

    def is_known(self, value: tirx.PrimExpr, free: Collection[tirx.Var] = ()) -> bool:
        """Whether any thread can work the value out for any iteration, before the loop."""
        effects = Effects.of(value)
        is_plain = effects.is_pure and all(a.indices is not None for a in effects.accesses)
        return is_plain and not (self.uniformity.varies(effects) or self.why_fed(value, free))


def may_speculate(kernel: Kernel, value: tirx.PrimExpr) -> bool:
    """Whether it is harmless to evaluate where the user would not.

    Tensors are checked for bounds. One that the kernel writes may be another workgroup's there.
    """
    return not may_divide_by_zero(value) and all(
        access.storage not in kernel.changed if access.scope == "global" else access.is_scalar
        for access in Effects.of(value).accesses
    )


def feedings(
    kernel: Kernel, uniformity: Uniformity, nodes: Sequence[Node], apart: bool = False
) -> Iterator[Feeding]:
    """Describes each loop with stages, outermost first."""
    for block in (node for node in nodes if isinstance(node, Block)):
        inside = apart or uniformity.diverges(block)
        if isinstance(block, Loop) and block.stages:
            yield Feeding(kernel, uniformity, block, inside)
        for body in block.bodies:
            yield from feedings(kernel, uniformity, body, inside)


def pipelined_loops(kernel: Kernel, nodes: Sequence[Node]) -> list[Feeding]:
    """Lists the loops with stages in which loads may go ahead, and which hold no other."""
    if not any(isinstance(node, Loop) and node.stages for node in walk(nodes)):
        return []
    return [
        feeding
        for feeding in feedings(kernel, Uniformity.of(kernel, nodes), nodes)
        if not any(isinstance(n, Loop) and n.stages for n in walk(feeding.loop.bodies[0]))
        if not feeding.obstacle
    ]


def without_names(feeding: Feeding, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Replaces each name that the loop does not feed with its value, in all that may load."""

    def block(body: Sequence[Node], outer: Mapping[tirx.Var, Index]) -> tuple[Node, ...]:
        values, found, named = dict(outer), list[Node](), dict[Node, tirx.Var]()
        for node in body:
            if isinstance(node, Map | Opaque | Branch) and node.effects.variables & {*values}:
                node = node.rewritten(partial(ir.substitute, values=values))
            if isinstance(node, Block):
                node = replace(node, bodies=tuple(block(inner, values) for inner in node.bodies))
            bind = node.stmt if isinstance(node, Opaque) else None
            is_number = isinstance(bind, tirx.Bind) and str(bind.var.dtype) != "handle"
            if bind is not None and is_number and feeding.is_known(bind.value):
                values[bind.var], named[node] = bind.value, bind.var
            found.append(node)
        used = effects_of(node for node in found if node not in named).variables
        return tuple(node for node in found if node not in named or named[node] in used)

    return block(nodes, {})
