"""Turns an `if` around the rest of a kernel into a `return`.

TileLang reuses LDS only between a kernel's outermost statements, so under `if row < length:` two
loops that follow one another would each keep tiles of their own.
"""

from __future__ import annotations

from tvm import tirx

from tilelang_mfma.intrinsics import device
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import ROOT, thread_indices, with_block
from tilelang_mfma.transform.packing import is_pure


def exit_early(kernel: tirx.Stmt) -> tirx.Stmt:
    """Where the condition is the same in all threads of a workgroup."""
    varying = thread_indices(kernel)
    written = ir.Effects.of(kernel).writes

    def is_uniform(value: tirx.PrimExpr) -> bool:
        buffers = ir.Effects.of(value).buffers
        steady = all(b.scope() == "global" and b.data not in written for b in buffers)
        pure = all(map(is_pure, ir.nodes(value, tirx.Call)))
        return steady and pure and not ir.mentions(value, varying)

    def flatten(body: tirx.Stmt) -> tirx.Stmt:
        *earlier, last = ir.statements(body)
        for bind in (stmt for stmt in earlier if isinstance(stmt, tirx.Bind)):
            if not is_uniform(bind.value):
                varying.add(bind.var)
        if isinstance(last, tirx.AttrStmt) and last.attr_key.startswith("tl.assume"):
            last = tirx.AttrStmt(last.node, last.attr_key, last.value, flatten(last.body))
        elif (
            isinstance(last, tirx.IfThenElse)
            and last.else_case is None
            and is_uniform(last.condition)
        ):
            leave = tirx.Evaluate(tirx.Call("void", "tirx.thread_return", []))
            earlier.append(tirx.IfThenElse(tirx.Not(last.condition), leave, None))
            reason = tirx.StringImm("the workgroup has not returned")
            last = tirx.AttrStmt(last.condition, "tl.assume", reason, flatten(last.then_case))
        return device.sequence([*earlier, last])

    def root(block: tirx.SBlock) -> tirx.SBlock | None:
        return with_block(block, body=flatten(block.body)) if block.name_hint == ROOT else None

    return ir.rewrite(kernel, root, "SBlock")
