"""Statements on whole tiles."""

from math import prod

import numpy as np

from .expressions import array_of, evaluate, kind_of, name_of
from .frames import agreed
from .memory import ADD, MAX, MIN
from .numbers import Undefined, quantum, require_exact_sum

_REDUCTIONS = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}
_ATOMICS = {"atomicadd": ADD, "atomicmax": MAX, "atomicmin": MIN}


class Region:
    """A box of a buffer, with a lane for each element, or a box for each of some `threads`."""

    def __init__(self, buffer, origin, shape, frame, threads=None):
        self._frame, self._array = frame, array_of(buffer, frame)
        width = self._array.width
        origin, shape = [*origin, *[0] * len(width)], (*map(int, shape), *width)
        self.shape, self.dtype = shape, self._array.dtype
        self._lanes = np.arange(prod(shape))
        steps = np.unravel_index(self._lanes, shape)
        if threads is None:
            self._indices = [start + step for start, step in zip(origin, steps, strict=True)]
        else:
            self.shape, self._lanes = (len(threads), *shape), threads.repeat(prod(shape))
            self._indices = [self._lanes] * (buffer.scope() == "local") + [
                np.add.outer(np.broadcast_to(start, threads.shape), step).ravel()
                for start, step in zip(origin, steps, strict=True)
            ]

    def read(self):
        return self._frame.load(self._array, self._indices, self._lanes).reshape(self.shape)

    def write(self, values):
        self._frame.store(self._array, self._indices, self._lanes, self._flat(values))

    def atomic(self, kind, values):
        self._frame.atomic(kind, self._array, self._indices, self._lanes, self._flat(values))

    def _flat(self, values):
        if np.ndim(values) and np.squeeze(values).shape != tuple(n for n in self.shape if n != 1):
            raise Undefined(f"a tile of {values.shape} goes to one of {self.shape}")
        return np.ravel(values)


def _is_region(node):
    return kind_of(node) == "Call" and name_of(node) == "region"


def run_tile_operation(call, frame, lanes):
    """One on a `T.alloc_local` is each thread's own."""

    def argument(node):
        if isinstance(node, str) or kind_of(node) == "StringImm":
            return getattr(node, "value", node)
        if _is_region(node):
            corner, _, *extents = node.args
            origin = [evaluate(at, frame, lanes) if own else argument(at) for at in corner.indices]
            shape = map(argument, extents)
            return Region(corner.buffer, origin, shape, frame, lanes if own else None)
        return agreed(evaluate(node, frame, lanes), f"an argument of {name}")

    name = name_of(call)
    own = any(node.args[0].buffer.scope() == "local" for node in filter(_is_region, call.args))
    if not own:
        frame.require_whole_waves(lanes)
    elif name not in ("copy", "fill"):
        raise NotImplementedError(f"the reference has no {call.op.name} of a T.alloc_local")
    first, second, *rest = map(argument, call.args)
    if name == "copy":
        with frame.independently("elements of a copy"):
            second.write(first.read())
    elif name == "fill":
        first.write(second)
    elif name in _ATOMICS:
        second.atomic(_ATOMICS[name], first.read() if isinstance(first, Region) else first)
    elif name in _OPERATIONS:
        _OPERATIONS[name](first, second, *rest)
    else:
        raise NotImplementedError(f"the reference has no {call.op.name}")


def _gemm(a, b, c, transpose_a, transpose_b, m, n, k, _policy, clear, *_):
    def matrix(region):
        return region.read().reshape(region.shape[-2:]).astype(np.float64)

    left = matrix(a).T if transpose_a else matrix(a)
    right = matrix(b).T if transpose_b else matrix(b)
    start = np.zeros((m, n)) if clear else matrix(c)
    step = min(quantum(left) * quantum(right), quantum(start))
    require_exact_sum(abs(start) + abs(left) @ abs(right), step, c.dtype)
    c.write(start + left @ right)


def _reduce(source, target, kind, dim, clear):
    values = abs(source.read()) if kind.startswith("abs") else source.read()
    if not clear:
        shape = (*values.shape[:dim], 1, *values.shape[dim + 1 :])
        values = np.concatenate([values, target.read().reshape(shape)], dim)
    if kind.endswith("sum"):
        require_exact_sum(abs(values).sum(dim), quantum(values), target.dtype)
    target.write(_REDUCTIONS[kind.removeprefix("abs")].reduce(values, dim))


def _scan(combine):
    def scan(source, target, dim, reverse):
        flipped = dim if reverse else ()
        values = np.flip(source.read(), flipped)
        if combine is np.add:
            require_exact_sum(abs(values).sum(dim), quantum(values), target.dtype)
        target.write(np.flip(combine.accumulate(values, dim), flipped))

    return scan


_OPERATIONS = {
    "gemm": _gemm,
    "reduce": _reduce,
    "cumsum": _scan(np.add),
    "cummax": _scan(np.maximum),
}
