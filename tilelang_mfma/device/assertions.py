"""Lowers `T.device_assert` to a trap, with its message in a comment in the assembly."""

from __future__ import annotations

import hashlib
import re

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.device import helpers, ir

_OPERATORS = ("tl.device_assert_with_msg", "tl.device_assert")
_STACK = re.compile(r"(\n  at .*:\d+ in \S+)*\n\Z")
"""TileLang adds this to a message. It would put the builder's paths into every binary."""
_NOTE = re.compile(r"; assertion ([0-9a-f]+)")


def assertion(condition: tirx.PrimExpr, message: str) -> tirx.Stmt:
    arguments = [condition, tirx.StringImm(message)]
    return tirx.Evaluate(tirx.Call("void", Op.get(_OPERATORS[0]), arguments))


def with_traps(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def trap(statement: tirx.Evaluate) -> tirx.Stmt | None:
        if ir.op_name(statement) not in _OPERATORS:
            return None
        condition, *given = statement.value.args
        message = _STACK.sub("", "".join(text.value for text in given)).encode()
        name = f"fail_{hashlib.sha256(message).hexdigest()[:16]}"
        body = f'asm volatile("s_trap 2 ; assertion {message.hex()}"); __builtin_trap();'
        fail = helpers.define(name, "", definition=f"TL_DEVICE void {name}() {{ {body} }}")
        return ir.when([tirx.Not(condition.astype("bool"))], fail())

    return ir.rewrite(function, trap, "Evaluate")


def message_on(line: str) -> str:
    """Decodes the message of the assertion whose trap is on this line of assembly, if any."""
    note = _NOTE.search(line)
    return bytes.fromhex(note[1]).decode() if note else ""
