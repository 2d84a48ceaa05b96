"""Evaluates scalar TIR expressions: shapes, grid sizes and the arguments of launches."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tilelang import tvm

tirx = tvm.tirx


def _divide(a: Any, b: Any) -> Any:
    """Divides as C does: integers round towards zero."""
    if isinstance(a, float):
        return a / b if b else math.copysign(math.inf, b) * a
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_BINARY: Mapping[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": lambda a, b: a - b * _divide(a, b),
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda a: not a if isinstance(a, bool) else ~a,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "likely": bool,
    "large_uint_imm": lambda low, high: high << 32 | low,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "round": np.rint,
    "pow": np.power,
    **{
        name: getattr(np, name)
        for name in ("ceil", "floor", "trunc", "fabs", "sqrt", "exp", "exp2", "log", "log2")
    },
}


def convert(value: Any, dtype: str) -> Any:
    """Converts a number to this type as C would. Pointers and vectors pass unchanged."""
    if dtype == "bool":
        return bool(value)
    if dtype in ("float16", "float32", "float64"):
        with np.errstate(over="ignore"):
            return float(np.dtype(dtype).type(value))
    if (bits := dtype.removeprefix("u").removeprefix("int")).isdigit():
        lowest = 0 if dtype.startswith("u") else -(1 << int(bits) - 1)
        return (int(value) - lowest) % (1 << int(bits)) + lowest
    return value


class Scope:
    """Variables with values. Subclasses add calls and loads."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}

    def evaluate(self, node: Any) -> Any:
        """Returns an expression's value. An unbound variable raises KeyError, which holds it."""
        kind = type(node).__name__
        if kind in _BINARY:
            value = _BINARY[kind](self.evaluate(node.a), self.evaluate(node.b))
            return convert(value, str(node.dtype))
        match node:
            case tirx.Var():
                return self.values[node]
            case tirx.IntImm() | tirx.FloatImm() | tirx.StringImm():
                return node.value
            case tirx.Cast():
                return convert(self.evaluate(node.value), str(node.dtype))
            case tirx.And():
                return self.evaluate(node.a) and self.evaluate(node.b)
            case tirx.Or():
                return self.evaluate(node.a) or self.evaluate(node.b)
            case tirx.Not():
                return not self.evaluate(node.a)
            case tirx.Select():
                return self._choose(node.condition, node.true_value, node.false_value)
            case tirx.Let():
                self.values[node.var] = self.evaluate(node.value)
                return self.evaluate(node.body)
            case tirx.BufferLoad():
                return self.load(node)
            case tirx.Call():
                return self.call(operation(node), node)
        raise unsupported(node)

    def call(self, name: str, node: Any) -> Any:
        if name == "if_then_else":
            return self._choose(*node.args)
        if name not in _FUNCTIONS:
            raise unsupported(node)
        return convert(_FUNCTIONS[name](*map(self.evaluate, node.args)), str(node.dtype))

    def load(self, node: Any) -> Any:
        raise unsupported(node)

    def _choose(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return self.evaluate(then if self.evaluate(condition) else otherwise)


def operation(call: Any) -> str:
    """Returns the name of a call's operator, such as `shift_left` for `tirx.shift_left`."""
    return str(getattr(call.op, "name", call.op)).removeprefix("tirx.")


def variables(node: Any) -> list[Any]:
    return list(tirx.analysis.undefined_vars(node))


def unsupported(node: Any) -> NotImplementedError:
    text = str(node).strip().splitlines()[-1][:120]
    return NotImplementedError(
        f"the simulator cannot run `{text}` outside T.Kernel: compute it in Python and pass it in"
    )
