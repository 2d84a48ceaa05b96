"""Attaches the C++ in `include/` to a kernel, so that its source builds with nothing of ours."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from tvm import tirx


def with_headers(body: tirx.Stmt, names: Iterable[str]) -> tirx.Stmt:
    """`body`, with these headers printed ahead of its kernel, in this order."""
    text = "".join(map(_guarded, names))
    return tirx.AttrStmt(0, "pragma_import_c", tirx.StringImm(text), body) if text else body


@functools.cache
def _guarded(name: str) -> str:
    """Several kernels can share one source file."""
    guard = f"TL_MFMA_{name.upper()}_H"
    text = (Path(__file__).with_name("include") / f"{name}.h").read_text(encoding="utf-8")
    return f"#ifndef {guard}\n#define {guard}\n{text}#endif\n\n"
