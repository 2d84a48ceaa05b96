"""Declares the C++ helpers in `include/` with their effects, calls them, and includes them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.device import ir
from tilelang_mfma.layout.tir import as_expr

IMPORT = "pragma_import_c"
_CALL = re.compile(r"tl_mfma::([\w:]+)(?:<(.*)>)?$")
_EXTERNS = ("tirx.call_extern", "tirx.call_pure_extern")
_NEEDS = {
    **dict.fromkeys(("float16", "float8", "integers", "fast"), ("lanes",)),
    "functions": ("lanes", "fast"),
    "instructions": ("helpers",),
}
"""The headers that a header builds on."""
_LANE_BOUND = {
    f"tl.{name}"
    for name in ("get_lane_idx", "get_warp_idx", "get_warp_idx_sync", "get_warp_group_idx")
} | {"tl.tl_shuffle_elect", "tl.ds_read_tr16_b64", "tl.ds_read_tr8_b64"}
"""TileLang lists these as pure, though they depend on the lane."""
FAST_MATHS = {f"tl.__{f}" for f in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan")}
"""TileLang lists these as opaque, though they are pure."""


@dataclass(frozen=True)
class Helper:
    """Builds calls: `helper[parameters](arguments)` is a statement. A buffer passes its address."""

    name: str
    header: str = "helpers"
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """Positions of the arguments through which it reads, and writes."""
    pure: bool = False
    """Whether it only computes a value from its arguments."""
    lanes: int = 0
    """If it takes vectors as well as numbers: how many lanes it is best given."""
    definition: str = ""
    """C++ that follows the header."""
    parameters: str = ""

    def __getitem__(self, given: Any) -> Helper:
        listed = given if isinstance(given, tuple) else (given,)
        texts = (str(p).lower() if isinstance(p, bool) else str(p) for p in listed)
        return replace(self, parameters=", ".join(texts))

    def __str__(self) -> str:
        return f"tl_mfma::{self.name}" + (f"<{self.parameters}>" if self.parameters else "")

    def __call__(self, *arguments: Any) -> tirx.Stmt:
        return tirx.Evaluate(self.value("handle", *arguments))

    def value(self, dtype: Any, *arguments: Any) -> tirx.Call:
        values = [a.data if isinstance(a, tirx.Buffer) else as_expr(a) for a in arguments]
        return tirx.Call(dtype, _EXTERNS[self.pure], [tirx.StringImm(str(self)), *values])

    def is_called_by(self, node: Any) -> bool:
        found = called(node)
        return found is not None and found.name == self.name


_KNOWN: dict[str, Helper] = {}


def define(name: str, header: str = "helpers", **facts: Any) -> Helper:
    _KNOWN[name] = Helper(name, header, **facts)
    return _KNOWN[name]


WIDENED = Helper("Widened")

COPY_ALL = define("copy_all", writes=(0,), reads=(1,))
COPY_NOW = define("copy_now", writes=(0,), reads=(1,))
CLEAR = define("clear", writes=(0,))
KEEP_ACCUMULATOR = define("keep_accumulator", writes=(0,), reads=(0,))
KEEP_MFMA_ALIVE = define("keep_mfma_alive", reads=(0,))
PACK = define("pack", "instructions", writes=(0,), reads=(1,))
KEEP_ALIVE = define("keep_alive", reads=(0,))
ZERO_UNLESS = define("zero_unless", writes=(0,), reads=(0,))

LDS_ADDRESS = define("lds_address", pure=True)
LDS_WORD = define("lds_word", pure=True)
LDS_READ = define("lds_read", writes=(0,), reads=(2,))
LDS_READ_TRANSPOSED = define("lds_read_transposed", writes=(0,), reads=(2,))
LDS_WRITE = define("lds_write", reads=(0,), writes=(2,))
GLOBAL_LOAD = define("global_load", writes=(0,), reads=(2,))
NEAR_LOAD = define("near_load", writes=(0,), reads=(2,))
GLOBAL_LOAD_PART = define("global_load_part", writes=(0,), reads=(0, 2))
GLOBAL_STORE = define("global_store", reads=(0,), writes=(2,))
GLOBAL_STORE_PART = define("global_store_part", reads=(0,), writes=(2,))
ROW_ADDRESS = define("row_address")
ROW_LOAD = define("row_load", writes=(0,))
DESCRIBE = define("describe", writes=(0,))
BUFFER_LOAD = define("buffer_load", writes=(0,), reads=(2,))
BUFFER_LOAD_TO_LDS = define("buffer_load_to_lds", writes=(0,), reads=(1,))

ALL = define("all", pure=True)
IF_ALL = define("if_all", pure=True)
MOVED = define("moved", pure=True)
WRAPPED = define("wrapped", pure=True)
UNIFORM = define("uniform", pure=True)
OPAQUE_VGPR = define("opaque_vgpr")
OPAQUE_SGPR = define("opaque_sgpr")
UNPACKED = define("unpacked", pure=True)
OF_PAIR = define("of_pair")
TABLE_ENTRY = define("table_entry", "tables", pure=True)
FROM_LANE = define("from_lane")

FROM_E2M1 = define("num::from_e2m1", "microscaling", pure=True)
TO_E2M1 = define("num::to_e2m1", "microscaling", pure=True)
SCALED = define("num::scaled", "microscaling", pure=True)

SCHED_BARRIER = define("sched_barrier")
FETCH_ARGUMENT = define("fetch_argument")
WAIT_VMCNT = define("wait_vmcnt")
BARRIER = define("__syncthreads")
BARRIER_AFTER_LDS = define("barrier_after_lds")
BARE_BARRIER = define("bare_barrier")
SET_PRIORITY = define("set_priority")
WAVES_PER_SIMD = define("waves_per_simd")
PREFERS_WAVES = define("prefers_waves")


def register_slice(size: int, count: int, stride: int = 1) -> Helper:
    return Helper("Slice")[size, count, stride if count > 1 else 1]


def called(node: Any) -> Helper | None:
    """Finds the helper that a call or a statement calls, with its template parameters."""
    if ir.op_name(node) not in _EXTERNS:
        return None
    call = node.value if isinstance(node, tirx.Evaluate) else node
    match = _CALL.search(call.args[0].value)
    return _KNOWN[match[1]][match[2] or ""] if match and match[1] in _KNOWN else None


def moves_memory(node: Any) -> bool:
    """Tells whether it reads or writes LDS at an integer address, which TIR sees as no access."""
    return any(h.is_called_by(node) for h in (LDS_READ, LDS_READ_TRANSPOSED, LDS_WRITE))


def crosses_lanes(node: Any) -> bool:
    return OF_PAIR.is_called_by(node) or FROM_LANE.is_called_by(node)


def is_pure(call: tirx.Call) -> bool:
    """Tells whether it has no effects, and gives any lane the same value for the same arguments."""
    name = ir.op_name(call)
    if name in _EXTERNS:
        return (helper := called(call)) is not None and helper.pure
    effect = call.op.get_attr("TCallEffectKind") if isinstance(call.op, Op) else None
    listed = effect is not None and effect.value <= tirx.CallEffectKind.Pure.value
    return name in FAST_MATHS or (listed and name not in _LANE_BOUND)


def attach(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Embeds the C++ that a lowered function calls, so that its source needs no file of ours."""
    used = {helper.name for helper in map(called, ir.nodes(function.body, tirx.Call)) if helper}
    texts: dict[str, str] = {}
    for helper in (_KNOWN[name] for name in sorted(used)):
        headers = (*_NEEDS.get(helper.header, ()), helper.header)
        texts |= {header: _header(header) for header in headers if header}
        if helper.definition:
            texts[helper.name] = f"namespace tl_mfma {{ {helper.definition} }}\n"
    if not texts:
        return function
    source = "".join(  # Guarded, as several kernels can share one source file.
        f"#ifndef TL_MFMA_{name}\n#define TL_MFMA_{name}\n{text}#endif\n"
        for name, text in texts.items()
    )
    return function.with_body(tirx.AttrStmt(0, IMPORT, tirx.StringImm(source), function.body))


@cache
def _header(name: str) -> str:
    return files(__package__).joinpath("include", f"{name}.h").read_text(encoding="utf-8")
