"""Renumbers workgroups: so that the longest start first, or as `T.use_swizzle` asks.

Each XCD has its own L2, and the chip deals consecutive workgroups to different XCDs. A 16×16 grid
on 8 XCDs is therefore renumbered so that an XCD's 32 workgroups cover 4×8 tiles, and read 12
strips of the operands between them. `panel_size` and `order` say how a patch is walked.

Like TileLang, we declare a `blockIdx` that hides the real one. In TIR the block variables stay
what they were, with their bounds, for every later pass.
"""

from __future__ import annotations

import re

from tvm import tirx

from tilelang_mfma.arch import Arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import define

_TILE = define("order::tile", "workgroup_order")
_LONGEST_FIRST = define("order::longest_first", "workgroup_order")
_SWIZZLE = "threadblock_swizzle_pattern"
_BY_ROWS = {"rasterization2DRow": "true", "rasterization2DColumn": "false"}
_MAY_ASK = re.compile(r"[bB]lockIdx|group_id|cooperative_groups|debug_print|#\s*include")
_LARGEST_PANEL = 2**32 - 1  # The C++ takes it as an `unsigned`.


def reordered(
    launch: tirx.AttrStmt, arch: Arch, uneven: tuple[tirx.Var, bool] | None, imported: str
) -> tirx.Stmt:
    """Renumbers a launch's workgroups, if it has a `T.use_swizzle` or an `uneven` axis.

    `uneven` is a grid axis along which the work changes, and whether it rises. Our `blockIdx` does
    not reach into `imported` C++ or a library's, so the order stays if either may ask for the
    workgroup's number. A builtin that the kernel itself calls asks the hardware.
    """
    axes, body = [], launch
    while ir.is_launch(body):
        axes.append(body)
        body = body.body

    requests: list[tirx.Call] = []

    def take_request(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        if stmt.attr_key != _SWIZZLE:
            return None
        requests.append(stmt.value)
        return stmt.body

    body = ir.rewrite(body, take_request, "AttrStmt")
    if not (requests or uneven):
        return launch

    sizes = {axis.node.thread_tag: axis.value for axis in axes}
    grid = (sizes.get(f"blockIdx.{name}", tirx.const(1)) for name in "xyz")
    static = [size.value if isinstance(size, tirx.IntImm) else 0 for size in grid]
    if uneven and not requests:
        (tag,) = (axis.node.thread_tag for axis in axes if axis.node.var.same_as(uneven[0]))
        order = _LONGEST_FIRST[("xyz".index(tag[-1]), uneven[1], *static)]
    else:
        order = _TILE[(arch.xcds, *_walk(requests[0]), *static)]
    declare = f"const dim3 blockIdx = {order}"
    called = (name.value for name in ir.nodes(body, tirx.StringImm) if name.value.isidentifier())
    texts = [imported, *(name for name in called if not name.startswith("__builtin_"))]
    if not any(map(_MAY_ASK.search, texts)):
        # First of all, wherever the request stood: nothing may have read the real `blockIdx`.
        body = tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("void", declare)), body])
    for axis in reversed(axes):
        body = tirx.AttrStmt(axis.node, axis.attr_key, axis.value, body)
    return body


def _walk(request: tirx.Call) -> tuple[int, str]:
    """Reads a `T.use_swizzle`: the panel's size, and whether panels are made of rows."""
    name, panel = request.args
    if name.value not in _BY_ROWS:
        raise ValueError(
            f"T.use_swizzle asks for {name.value}, which AMD GPUs do not have: "
            "pass order='row' or order='column'"
        )
    if not isinstance(panel, tirx.IntImm) or panel.value < 1:
        raise ValueError(
            f"T.use_swizzle has panel_size={panel}, which is not a constant of at least 1: "
            "give one, or pass enable=False"
        )
    return min(panel.value, _LARGEST_PANEL), _BY_ROWS[name.value]
