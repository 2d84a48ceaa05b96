"""Small pieces of TIR, and calls to the C++ helpers in `helpers.h`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from tvm import tirx

from tilelang_mfma.intrinsics.catalogue import BY_NAME, MIXED
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr

NAMESPACE = "tl_mfma::"


def template(name: str, *parameters: object) -> str:
    """The C++ name of one of our helpers."""
    text = ", ".join(str(p).lower() if isinstance(p, bool) else str(p) for p in parameters)
    return NAMESPACE + name + (f"<{text}>" if parameters else "")


def register_slice(size: int, count: int, stride: int = 1) -> str:
    return template("Slice", size, count, stride if count > 1 else 1)


def call(name: str, *arguments: Any, dtype: str = "handle") -> tirx.Call:
    """A buffer is passed as its address. A helper that returns a value has no other effect."""
    values = [a.data if isinstance(a, tirx.Buffer) else as_expr(a) for a in arguments]
    op = "tirx.call_extern" if dtype == "handle" else "tirx.call_pure_extern"
    return tirx.Call(dtype, op, [tirx.StringImm(name), *values])


def run(name: str, *arguments: Any) -> tirx.Stmt:
    return tirx.Evaluate(call(name, *arguments))


LDS_ADDRESS = NAMESPACE + "lds_address"


def lds_address(buffer: tirx.Buffer | tirx.Var) -> tirx.PrimExpr:
    return call(LDS_ADDRESS, buffer, dtype="int32")


def pair(value: tirx.PrimExpr, mask: int) -> list[tirx.PrimExpr]:
    """The value in this lane and that in lane `lane ^ mask`, in either order."""
    return [tirx.call_extern(value.dtype, template("of_pair", mask, i), value) for i in (0, 1)]


def concealed(value: tirx.PrimExpr) -> tirx.PrimExpr:
    """The same int, from which the compiler can work out nothing ahead of time."""
    return tirx.call_extern("int32", template("concealed"), value)


def keep_order() -> tirx.Stmt:
    """The compiler moves no instruction across this."""
    return run(template("keep_order"))


def barrier() -> tirx.Stmt:
    scope = tirx.StringImm("shared.dyn")
    return tirx.Evaluate(tirx.Call("int32", "tirx.tvm_storage_sync", [scope]))


TOUCH = NAMESPACE + "touch"
ANOTHER_TRIP = NAMESPACE + "another_trip"
"""Marks a branch that is one trip of an unrolled loop: to skip it is only to end the loop."""


def touch(reads: Iterable[tirx.Buffer] = (), writes: Iterable[tirx.Buffer] = ()) -> tirx.Stmt:
    """Tell TileLang that the helpers that follow read or write anywhere in these LDS buffers.

    It places barriers by these marks, which are removed afterwards. One operation needs one mark:
    a barrier between two would seem to have ended the first's accesses.
    """
    pointers = [b.access_ptr("r") for b in reads] + [b.access_ptr("w") for b in writes]
    return run(TOUCH, *pointers)


def array(name: str, count: int, dtype: Any) -> tirx.Buffer:
    """Registers of one thread."""
    return tirx.decl_buffer((count,), dtype, name, scope="local")


def sequence(statements: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [
        part
        for statement in statements
        for part in (statement.seq if isinstance(statement, tirx.SeqStmt) else [statement])
    ]
    if len(flat) > 1:
        return tirx.SeqStmt(flat)
    return flat[0] if flat else tirx.Evaluate(0)


def when(conditions: Sequence[tirx.PrimExpr], body: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*conditions), body, None) if conditions else body


def loop(
    count: Index, body: Callable[[Any], tirx.Stmt], kind: tirx.ForKind = tirx.ForKind.UNROLLED
) -> tirx.Stmt:
    if isinstance(count, int) and count == 1:
        return body(0)
    count = as_expr(count)
    variable = tirx.Var("r", count.dtype)
    return tirx.For(variable, tirx.IntImm(count.dtype, 0), count, kind, body(variable))


@cache
def _header() -> str:
    return files(__package__).joinpath("helpers.h").read_text()


def helper_source(names: Iterable[str]) -> str:
    """The C++ that defines the helpers with these names."""
    used = {name.removeprefix(NAMESPACE).partition("<")[0] for name in names}
    parts = {"helpers": _header()}
    for instruction in (BY_NAME[name] for name in sorted(used & set(BY_NAME))):
        macro = "TL_MFMA_MIXED_INSTRUCTION" if MIXED in instruction.kinds else "TL_MFMA_INSTRUCTION"
        types = ", ".join(f"{element}, {count}" for element, count in instruction.c_types)
        definition = f"{macro}({instruction.name}, {instruction.builtin}, {types})"
        parts[instruction.name] = f"namespace tl_mfma {{ {definition} }}\n"
    # Several kernels can share one source file.
    return "".join(
        f"#ifndef TL_MFMA_{name}\n#define TL_MFMA_{name}\n{text}#endif\n"
        for name, text in parts.items()
    )
