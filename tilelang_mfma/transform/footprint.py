"""How much LDS a kernel's buffers take, before TileLang packs them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tvm import tirx

from tilelang_mfma.arch import Arch
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.tileop.call import is_shared
from tilelang_mfma.transform.kernel import Kernel
from tilelang_mfma.transform.tree import Node, Scope, walk


def phases(nodes: Sequence[Node]) -> list[Node]:
    """The kernel's outermost statements. A buffer's storage is reused only between these."""
    flat: list[Node] = []
    for node in nodes:
        if isinstance(node, Scope) and isinstance(node.stmt, tirx.AttrStmt):
            flat += phases(node.bodies[0])
        else:
            flat.append(node)
    return flat


def lds_bytes(kernel: Kernel, buffer: tirx.Buffer) -> int:
    layout = kernel.layouts.get(buffer.data)
    shapes = [buffer.shape, *([layout.get_output_shape()] if layout is not None else [])]
    count = max(prod(kernel.bounds(extent)[1] for extent in shape) for shape in shapes)
    return ceil_div(count * buffer.dtype.bits * buffer.dtype.lanes, 8 * WIDEST) * WIDEST


def lds_in_use(kernel: Kernel, nodes: Sequence[Node]) -> list[int]:
    """Bytes, for each of the `phases`."""
    steps = phases(nodes)
    touched: dict[tirx.Var, list[int]] = {}
    for index, step in enumerate(steps):
        for node in walk([step]):
            for data in node.effects.reads | node.effects.writes:
                touched.setdefault(data, []).append(index)
    used = [0] * len(steps)
    for buffer in filter(is_shared, (*kernel.buffers, *kernel.added)):
        if when := touched.get(buffer.data):
            dynamic = buffer.scope() == "shared.dyn"
            for index in range(when[0], when[-1] + 1) if dynamic else range(len(steps)):
                used[index] += lds_bytes(kernel, buffer)
    return used


def check_lds(arch: Arch, used: int) -> None:
    if used > arch.lds_bytes:
        raise ValueError(
            f"the kernel needs {used} bytes of LDS ({used / 1024:g} KiB), but {arch.name} has "
            f"{arch.lds_bytes} ({arch.lds_bytes // 1024} KiB): use smaller tiles, or keep an "
            "operand in a fragment"
        )
