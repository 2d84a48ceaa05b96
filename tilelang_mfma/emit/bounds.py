"""Keeps accesses within their tensors: a read beyond one gives zero, and a write does nothing.

Each access is guarded by itself, so a look-up that fails spoils nothing around it. Our helpers take
a tensor by its address, and are told by `within` or by a descriptor how far it goes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.constants import converted
from tilelang_mfma.program.effects import POINTERS, Effects, gives_a_value
from tilelang_mfma.program.facts import Facts, within
from tilelang_mfma.program.kernel import Kernel, safe_values
from tilelang_mfma.program.launch import ROOT, axes_of

UNCHECKED = "tl.disable_safe_memory_legalize"


def speculative(kernel: Kernel, code: tirx.Stmt) -> tirx.Stmt:
    """Guards reads that the user might not have made, even where bounds checks are off."""
    return _Guard(kernel.safe_values).visit(code) if kernel.settings.get(UNCHECKED) else code


def check_bounds(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def guarded(root: tirx.SBlock) -> tirx.SBlock | None:
        return _Guard(safe_values(root)).visit(root) if root.name_hint == ROOT else None

    return ir.rewrite(function, guarded, "SBlock", outermost=True)


def without_certain_guards(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Drops the tests that the grid or a loop's extent rules out, ours and the user's."""

    def pruned(launch: tirx.AttrStmt) -> tirx.Stmt | None:
        if not ir.is_launch(launch):
            return None
        grid = {axis.variable: (0, axis.extent - 1) for axis in axes_of(launch).values()}
        return Facts((), grid).with_code(launch).without_certain_tests(launch)

    return ir.rewrite(function, pruned, "AttrStmt", outermost=True)


@dataclass(frozen=True)
class _Guard:
    safe_values: Mapping[tirx.Var, Any]

    def visit(self, root: Any) -> Any:
        return ir.rewrite(
            root, self._node, "BufferLoad", "BufferStore", "Call", "Evaluate", outermost=True
        )

    def _node(self, node: Any) -> Any:
        if isinstance(node, tirx.BufferLoad | tirx.BufferStore):
            return self._guarded(node, lambda access: access) if ir.is_global(node.buffer) else None
        call = node.value if isinstance(node, tirx.Evaluate) else node
        if not isinstance(call, tirx.Call) or (node is not call and gives_a_value(call)):
            return None
        if ir.op_name(call) in POINTERS:  # An address alone touches nothing.
            target = call.args[0]
            target = ir.moved(target, target.buffer, list(map(self.visit, target.indices)))
            return (
                tirx.Call(call.dtype, call.op, [target, *call.args[1:]]) if node is call else node
            )
        pointers = (i for i, a in enumerate(call.args) if ir.op_name(a) in POINTERS)
        at = next((i for i in pointers if ir.is_global(call.args[i].args[0].buffer)), None)
        if at is None or helpers.is_pure(call) or (node is call and not gives_a_value(call)):
            return None

        def use(target: tirx.BufferLoad) -> Any:
            arguments = [a if i == at else self.visit(a) for i, a in enumerate(call.args)]
            arguments[at] = tirx.Call("handle", call.args[at].op, [target, *call.args[at].args[1:]])
            made = tirx.Call(call.dtype, call.op, arguments, call.annotations)
            return made if node is call else tirx.Evaluate(made)

        return self._guarded(call.args[at].args[0], use)

    def _guarded(self, access: Any, use: Any) -> Any:
        """Guards an access. `use` makes the code that touches the element."""
        if any(i.dtype.lanes > 1 and not isinstance(i, tirx.Ramp) for i in access.indices):
            return self.visit(_lane_by_lane(access))
        buffer, indices = access.buffer, list(map(self.visit, access.indices))
        names = {
            i: tirx.Var("index", x.dtype) for i, x in enumerate(indices) if Effects.of(x).calls
        }
        at = [names.get(i, index) for i, index in enumerate(indices)]
        if isinstance(access, tirx.BufferStore):
            code = tirx.BufferStore(buffer, self.visit(access.value), at)
        else:
            code = use(tirx.BufferLoad(buffer, at))
        ends = [
            (lane, n) for index, n in zip(at, buffer.shape, strict=True) for lane in _ends(index)
        ]
        conditions = within(*zip(*ends, strict=True)) if ends else []
        if isinstance(code, tirx.Stmt):
            binds = (tirx.Bind(name, indices[i]) for i, name in names.items())
            return ir.sequence([*binds, ir.when(conditions, code)])
        safe = converted(self.safe_values.get(buffer.data, 0), buffer.dtype).astype(code.dtype)
        code = ir.provided(conditions, code, safe)
        for i, name in names.items():
            code = tirx.Let(name, indices[i], code)
        return code


def _lane_by_lane(access: Any) -> Any:
    """Splits an access through a vector of indices into one access for each."""
    buffer, is_store = access.buffer, isinstance(access, tirx.BufferStore)
    values = [*access.indices, access.value] if is_store else [*access.indices]
    count = max(index.dtype.lanes for index in access.indices)
    names: dict[tirx.Var, tirx.PrimExpr] = {}

    def named(value: tirx.PrimExpr) -> tirx.Var:
        names[name := tirx.Var("lane", value.dtype)] = value
        return name

    vectors = list(map(named, values))
    # TileLang's simplifier stops at an index that it sees to be a lane of a vector.
    lanes = ([ir.lane_of(v, lane) for v in vectors[: len(access.indices)]] for lane in range(count))
    by_lane = [[named(helpers.WRAPPED.value(i.dtype, i, 0)) for i in at] for at in lanes]
    if is_store:
        stores = (ir.store(buffer, at, ir.lane_of(vectors[-1], n)) for n, at in enumerate(by_lane))
        return ir.sequence([*map(tirx.Bind, names, names.values()), *stores])
    result = tirx.Shuffle([ir.load(buffer, at) for at in by_lane], list(range(count)))
    for name, value in reversed(names.items()):
        result = tirx.Let(name, value, result)
    return result


def _ends(index: tirx.PrimExpr) -> list[tirx.PrimExpr]:
    """Lists the numbers among which an index has its least and its greatest."""
    if isinstance(index, tirx.Ramp):
        return [index.base, index.base + index.stride * (index.dtype.lanes - 1)]
    return [index]
