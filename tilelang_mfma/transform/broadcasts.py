"""Reads an elementwise loop's rows and columns once, and takes the branches out of what is left.

    a[i, j] = if_then_else(i > j, a[i, j] * exp(g[i] - g[j]), 0)

With `g` in memory, that is a branch and two loads for each element. A thread has only a few values
of `i` and of `j`, so it reads `g` at those beforehand. Then both arms need nothing but registers,
and it computes both.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilelang.transform import get_pass_context
from tvm import tirx
from tvm.tirx.stmt_functor import ir_transform

from tilelang_mfma.intrinsics import device
from tilelang_mfma.layout.distribution import Distribution, Index
from tilelang_mfma.tileop.call import is_fragment, is_shared
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.fragments import Fragments, Stored
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.packing import is_pure
from tilelang_mfma.transform.reductions import collapsed
from tilelang_mfma.transform.tree import Elementwise

_CHOICE = "tirx.if_then_else"
_UNSURE = (tirx.For, tirx.While, tirx.And, tirx.Or, tirx.Select)
"""What these hold may not be evaluated."""
_KINDS = [
    "tirx.BufferLoad",
    "tirx.Call",
    "tirx.IfThenElse",
    *(f"tirx.{k.__name__}" for k in _UNSURE),
]


def elementwise_loop(
    kernel: Kernel,
    fragments: Fragments,
    node: Elementwise,
    loop: Distribution,
    extents: Sequence[Index],
    body: tirx.Stmt,
    held: Mapping[tirx.Buffer, tuple[Stored, bool]],
    register: tirx.Var | None,
) -> tirx.Stmt:
    """What `Fragments.loop` makes of the body, after the reads that can go ahead of it."""
    register = tirx.Var("register", "int32") if register is None else register
    hoister = _Hoister(kernel, node, loop, body, register)
    body = hoister.visit(body, ())
    steps = []
    for line in hoister.lines:
        along = [1 if dim in line.across else n for dim, n in enumerate(extents)]
        read = ir.store(line.array, [register], line.value)
        steps += [
            tirx.AllocBuffer(line.array),
            fragments.loop(node, line.distribution, node.variables, along, read, {}, register),
        ]
    registers = {line.array for line in hoister.lines}
    registers |= {buffer for buffer, (_, exact) in held.items() if exact}
    body = ir.rewrite(body, lambda call: _both_arms(kernel, call, registers), "Call")
    work = fragments.loop(node, loop, node.variables, extents, body, held, register)
    return device.sequence([*steps, work])


@dataclass(frozen=True, eq=False)
class _Line:
    """The values of a load that is the same `across` some of the loop's axes."""

    value: tirx.PrimExpr
    across: list[int]
    distribution: Distribution
    array: tirx.Buffer


class _Hoister:
    def __init__(
        self,
        kernel: Kernel,
        node: Elementwise,
        loop: Distribution,
        body: tirx.Stmt,
        register: tirx.Var,
    ) -> None:
        self._kernel, self._variables, self._loop, self._register = (
            kernel,
            node.variables,
            loop,
            register,
        )
        self._written = ir.Effects.of(body).writes
        self._inner = [register, *(s.var for s in ir.nodes(body, tirx.Bind | tirx.Let))]
        self.lines: list[_Line] = []

    def visit(self, root: Any, conditions: tuple[tirx.PrimExpr, ...]) -> Any:
        """`conditions` are those under which `root` is evaluated."""
        if isinstance(root, tirx.PrimExpr):
            return self.visit(tirx.Evaluate(root), conditions).value

        def arms(test: tirx.PrimExpr, yes: Any, no: Any) -> list[Any]:
            return [
                self.visit(test, conditions),
                self.visit(yes, (*conditions, *_conjuncts(test))),
                no if no is None else self.visit(no, (*conditions, tirx.Not(test))),
            ]

        def enter(node: Any) -> Any:
            if isinstance(node, tirx.BufferLoad):
                return self._hoist(node, conditions)
            if isinstance(node, tirx.IfThenElse):
                return tirx.IfThenElse(*arms(node.condition, node.then_case, node.else_case))
            if ir.op_name(node) == _CHOICE:
                return tirx.Call(node.dtype, node.op, arms(*node.args))
            return node if isinstance(node, _UNSURE) else None

        return ir_transform(root, enter, None, _KINDS)

    def _hoist(self, load: tirx.BufferLoad, conditions: tuple[tirx.PrimExpr, ...]) -> tirx.PrimExpr:
        """A condition on just its own variables goes with a load. Others only thin out its uses."""
        across = [dim for dim, v in enumerate(self._variables) if not ir.mentions(load, [v])]
        others = [self._variables[dim] for dim in across]
        guards = [c for c in conditions if not ir.mentions(c, others)]
        line, position = collapsed(self._loop, across, self._register)
        if line.registers == self._loop.registers or not all(
            map(self._can_go_ahead, (load, *guards))
        ):
            return load
        zero = tirx.const(0, "int32").astype(load.dtype)
        value = tirx.if_then_else(tirx.all(*guards), load, zero) if guards else load
        same = (known for known in self.lines if tirx.analysis.expr_deep_equal(known.value, value))
        if (found := next(same, None)) is None:
            array = device.array(f"{load.buffer.name}_line", line.registers, load.dtype)
            self.lines.append(found := _Line(value, across, line, array))
        return ir.load(found.array, [position])

    def _can_go_ahead(self, expr: tirx.PrimExpr) -> bool:
        if ir.mentions(expr, self._inner) or not _is_harmless(expr):
            return False
        return all(map(self._can_read, ir.nodes(expr, tirx.BufferLoad)))

    def _can_read(self, load: tirx.BufferLoad) -> bool:
        buffer, kernel = load.buffer, self._kernel
        if buffer.data in self._written or load.dtype.lanes > 1 or load.dtype.bits < 8:
            return False
        if is_shared(buffer):
            return kernel.movable(buffer) and _is_inside(kernel, load)
        # TileLang guards what it cannot prove to be inside a tensor.
        is_guarded = not get_pass_context().config.get("tl.disable_safe_memory_legalize", False)
        is_safe = is_guarded or _is_inside(kernel, load)
        return buffer.scope() == "global" and is_safe and not kernel.tensors_may_overlap


def _conjuncts(condition: tirx.PrimExpr) -> Iterator[tirx.PrimExpr]:
    if isinstance(condition, tirx.And):
        yield from _conjuncts(condition.a)
        yield from _conjuncts(condition.b)
    else:
        yield condition


def _is_inside(kernel: Kernel, load: tirx.BufferLoad) -> bool:
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    return not kernel.unproved(*(c for index, size in pairs for c in (index >= 0, index < size)))


def _is_harmless(expr: tirx.PrimExpr) -> bool:
    """Whether evaluating it where the user did not can do nothing, its loads apart."""
    return not ir.may_divide_by_zero(expr) and all(map(is_pure, ir.nodes(expr, tirx.Call)))


def _both_arms(kernel: Kernel, call: tirx.Call, registers: set[tirx.Buffer]) -> tirx.Select | None:
    if ir.op_name(call) != _CHOICE or not all(map(_is_harmless, call.args[1:])):
        return None
    loads = (load for arm in call.args[1:] for load in ir.nodes(arm, tirx.BufferLoad))
    in_registers = all(
        load.buffer in registers and (not is_fragment(load.buffer) or _is_inside(kernel, load))
        for load in loads
    )
    return tirx.Select(*call.args) if in_registers else None
