"""Turns TVM's internal errors and lost interrupts into exceptions that a user can act on."""

from __future__ import annotations

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.error import InternalError

from tilelang_mfma.device import ir
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import source_of

_OPERATOR = re.compile(r'(?:tl\.)?ir\.Op\(.*?name="([\w.]+)".*?support_level=\d+\)')
_UNRESOLVED = "Unresolved call "
_NO_FORM = (
    " has no form in HIP, at least for these types: write it with T.copy, T.get_thread_binding or "
    "plain arithmetic, or give it in C++ through T.import_source and T.call_extern"
)


def _calls(statement: tirx.Stmt, operator: str) -> bool:
    return operator in map(ir.op_name, ir.nodes(statement, tirx.Call))


@contextmanager
def refusing(code: Any, preface: str) -> Iterator[None]:
    """Turns a failed check in TileLang's C++ into a `ValueError` that names the user's line."""
    try:
        yield
    except InternalError as error:
        functions = [code] if isinstance(code, tirx.PrimFunc) else list(code.functions.values())
        bodies = [ir.nodes(f.body, tirx.Stmt) for f in functions]
        outermost_first = (s for body in bodies for s in reversed(body))
        message, _, where = str(error).partition("\n  --> ")
        if named := _OPERATOR.search(message):
            calls = (s for body in bodies for s in body if _calls(s, named[1]))
            where = next(filter(None, map(source_of, calls)), where)
            message = _OPERATOR.sub(lambda op: f"T.{op[1].partition('.')[2]}", message)
            if message.startswith(_UNRESOLVED):
                message = message.removeprefix(_UNRESOLVED).strip() + _NO_FORM
        where = where or next(filter(None, map(source_of, outermost_first)), "")
        with blaming(where, (buffer for f in functions for buffer in f.buffer_map.values())):
            raise ValueError(f"{preface}: {message.strip()}") from error


@contextmanager
def interruptible() -> Iterator[None]:
    """Preserves a `KeyboardInterrupt`, which TVM's callbacks turn into another error or drop."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = False

    def note(*signal_and_frame: Any) -> None:
        nonlocal pressed
        pressed = True
        signal.default_int_handler(*signal_and_frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt from None
