"""Makes `T.use_swizzle` give each XCD a near-square patch of tiles.

Each XCD has its own L2, and the chip deals consecutive workgroups to different XCDs. A 16×16 grid
on 8 XCDs is therefore renumbered so that an XCD's 32 workgroups cover 4×8 tiles, and read 12
strips of the operands between them. `panel_size` and `order` say how a patch is walked.

Like TileLang, we declare a `blockIdx` that hides the real one. In TIR the block variables stay
what they were, with their bounds, for every later pass.
"""

from __future__ import annotations

from tvm import tirx
from tvm.tirx.stmt_functor import ir_transform

from tilelang_mfma.arch import Arch

from .headers import with_headers
from .kernel import is_launch

_SWIZZLE = "threadblock_swizzle_pattern"
_BY_ROWS = {"rasterization2DRow": "true", "rasterization2DColumn": "false"}
_LARGEST_PANEL = 2**32 - 1


def order_for_xcds(func: tirx.PrimFunc, arch: Arch) -> tirx.PrimFunc:
    """Reorders each launch in `func` that asks for a swizzle. Launches must be materialised."""

    def launch(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        return _reordered(stmt, arch) if is_launch(stmt) else None

    return func.with_body(ir_transform(func.body, launch, None, ["tirx.AttrStmt"]))


def _reordered(launch: tirx.AttrStmt, arch: Arch) -> tirx.Stmt:
    axes, body = [], launch
    while is_launch(body):
        axes.append(body)
        body = body.body

    requests: list[tirx.Call] = []

    def take_request(stmt: tirx.AttrStmt) -> tirx.Stmt | None:
        if stmt.attr_key != _SWIZZLE:
            return None
        requests.append(stmt.value)
        return stmt.body

    body = ir_transform(body, None, take_request, ["tirx.AttrStmt"])
    if not requests:
        return launch

    sizes = {axis.node.thread_tag: axis.value for axis in axes}
    grid = (sizes.get(f"blockIdx.{name}", tirx.const(1)) for name in "xyz")
    static = [size.value if isinstance(size, tirx.IntImm) else 0 for size in grid]
    arguments = ", ".join(map(str, (arch.xcds, *_walk(requests[0]), *static)))
    declare = f"const dim3 blockIdx = tl_mfma::order::tile<{arguments}>"
    # First of all, wherever the request stood: nothing may have read the real `blockIdx`.
    body = tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("void", declare)), body])
    body = with_headers(body, ["workgroup_order"])
    for axis in reversed(axes):
        body = tirx.AttrStmt(axis.node, axis.attr_key, axis.value, body)
    return body


def _walk(request: tirx.Call) -> tuple[int, str]:
    """The panel's size, and whether panels are made of rows."""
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
