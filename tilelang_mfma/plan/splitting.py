"""Splits a load off an elementwise statement, so that it can be made earlier.

It fills a fragment that lies as the statement needs it, with each element once:

    c[i, j] += p[i, j] * S[k, j // 32]    ->    s[q] = S[k, q]
                                                c[i, j] += p[i, j] * s[j // 32]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution
from tilelang_mfma.plan.budget import registers
from tilelang_mfma.plan.subscripts import Subscript, Term, wanted
from tilelang_mfma.program.effects import Effects
from tilelang_mfma.program.feeding import may_speculate
from tilelang_mfma.program.model import Program
from tilelang_mfma.program.nodes import Map, Node

_UNSURE = tirx.IfThenElse | tirx.For | tirx.While | tirx.And | tirx.Or | tirx.Select


@dataclass(frozen=True, eq=False)
class Split:
    """A statement's load, the fragment's that can take its place, and the loop that fills that."""

    user: Map
    old: tirx.BufferLoad
    new: tirx.BufferLoad
    fill: Map
    layout: Distribution

    @property
    def registers(self) -> int:
        return registers([self.layout.registers], ir.element_size(self.new.buffer))


def _has_choices(node: Map) -> bool:
    """Whether an iteration may skip part of the body."""
    return any(isinstance(x, _UNSURE) or ir.op_name(x) == ir.CHOICE for x in ir.nodes(node.body))


def splits_of(
    program: Program, node: Node, can_move: Callable[[tirx.BufferLoad], bool]
) -> Iterator[Split]:
    """Splits off the outermost loads of tensors that `can_move`."""
    kernel = program.kernel
    if not isinstance(node, Map) or not any(map(ir.is_global, node.effects.buffers)):
        return
    if not (node.place.group.everyone and all(isinstance(n, int) for n in node.extents)):
        return
    pointed = {access.storage for access in node.effects.accesses if access.indices is None}
    kept, inner = pointed | kernel.changed_by(node.effects), ir.defined(node.body)
    found, is_sure = list[tirx.BufferLoad](), not _has_choices(node)

    def note(load: tirx.BufferLoad) -> tirx.BufferLoad | None:
        effects, tensor = Effects.of(load), load.buffer
        if not (
            kernel.is_plain_tensor(tensor)
            and ir.is_movable(tensor)
            and load.dtype.lanes == 1
            and effects.is_pure
            and not (effects.touches & kept or effects.variables & {*inner} or effects.fragments)
            and not program.uniformity.varies(effects)
            and (is_sure or may_speculate(kernel, load))
            and can_move(load)
        ):
            return None
        if not any(ir.same(load, other) for other in found):
            found.append(load)
        return load

    ir.rewrite(node.body, note, "BufferLoad", outermost=True)
    yield from filter(None, (_split(program, node, load) for load in found))


def without_loads(node: Map, splits: Sequence[Split]) -> Map:
    """Has the statement read the fragments of these splits."""

    def held(old: tirx.BufferLoad) -> tirx.BufferLoad | None:
        return next((split.new for split in splits if ir.same(split.old, old)), None)

    body = ir.rewrite(node.body, held, "BufferLoad", outermost=True)
    plain = Map(node.place, node.variables, node.extents, body)
    return replace(plain, given=node.given, layout=node.layout, once=node.once)


def _split(program: Program, node: Map, load: tirx.BufferLoad) -> Split | None:
    assert node.layout is not None
    subscripts, spans, at, value = [], dict[tirx.Var, int](), [], load
    for number, (variable, extent) in enumerate(zip(node.variables, node.extents, strict=True)):
        if ir.mentions(load, [variable]):
            own, divisor = tirx.Var(variable.name, "int32"), _divisor(program, node, load, number)
            subscripts.append(Subscript((Term(1, number, divisor),)))
            at.append(variable // divisor)
            spans[own], value = extent // divisor, ir.substitute(value, {variable: own * divisor})
    if not spans:
        subscripts, spans, at = [Subscript(())], {tirx.Var("only", "int32"): 1}, [0]
    if (layout := wanted(subscripts, (*spans.values(),), node.layout)) is None:
        return None
    facts = program.kernel.facts.with_loops([*spans], layout.shape)
    value = ir.load(load.buffer, list(map(facts.simplify, value.indices)))
    fragment = tirx.decl_buffer(layout.shape, load.dtype, load.buffer.name, scope="local.fragment")
    body = ir.store(fragment, [*spans], value)
    fill = Map(node.place, (*spans,), layout.shape, body, layout=layout)
    return Split(node, load, ir.load(fragment, at), fill, layout)


def _divisor(program: Program, node: Map, load: tirx.BufferLoad, axis: int) -> int:
    """Counts the neighbours along an axis that load the same element."""
    facts = program.kernel.facts.with_loops(node.variables, node.extents)
    extent, divisor, (group, member) = node.extents[axis], 1, ir.variables(2)
    while extent % (wider := 2 * divisor) == 0:
        inside = facts.with_loops([group, member], [extent // wider, wider])
        moved = (
            ir.substitute(i, {node.variables[axis]: group * wider + member}) for i in load.indices
        )
        if any(ir.mentions(inside.simplify(index), [member]) for index in moved):
            break
        divisor = wider
    return divisor
