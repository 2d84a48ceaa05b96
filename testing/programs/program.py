"""A program is Python source that defines these names:

- `main`, the kernel, and `CHIP`;
- `VALUES`, by name: scalar arguments, dynamic sizes, and the contents of tables. Every other
  tensor, written or not, starts with whole numbers from -2 to 2 that depend on its name;

and, if need be, these:

- `UNORDERED`: the tensors whose elements may come out in any order;
- `BITWISE`: the tensors in which the sign of a zero counts;
- `OVERLAP`: two tensors that are one memory, and how many elements after the first the second
  starts;
- `BY_ROWS`: true if `threadIdx.y` picks tiles, so that each row of threads has its own;
- `PASS_CONFIGS`, for `tilelang.compile`;
- `MAY_REFUSE`: "kernel" if a `ValueError` from the compiler is a right outcome too, and "call" if
  one from the call is, where it names both tensors of `OVERLAP`.
"""

import functools
import linecache
import mmap
import zlib
from math import prod
from pathlib import Path

import numpy as np

from tilelang_mfma.arch import get_arch, target_model

from . import reference
from .reference import Undefined

END_ROWS = 1024
"""A huge tensor has numbers in this many rows at each end, and only those are compared."""
_HUGE = 1 << 28
_NO_RESERVE = 0x4000
_FILE = "<program>"


class Program:
    """Raises `Undefined` unless the source has one exact result."""

    def __init__(self, source):
        self._plain_source = reference.with_slices_in_place(source)
        names = _defined_by(self._plain_source)
        self.source, self._plain, self.chip = source, names["main"], names["CHIP"]
        self.target = {"kind": "hip", "mcpu": self.chip}
        if units := names.get("COMPUTE_UNITS"):
            self.target["model"] = target_model(get_arch(self.chip).with_compute_units(units))
        self.pass_configs, self.may_refuse = names.get("PASS_CONFIGS"), names.get("MAY_REFUSE", ())
        self.overlap, self._bitwise = names.get("OVERLAP"), names.get("BITWISE", ())
        self._values, self._unordered = names.get("VALUES", {}), names.get("UNORDERED", ())
        self.expected = self.arguments()
        run = functools.partial(reference.run, self._plain, by_rows=names.get("BY_ROWS", False))
        if run(self.expected.values()):
            other = self.arguments()
            run(other.values(), backward=True)
            if self.difference(other):
                raise Undefined("the result depends on the order of atomics")

    @functools.cached_property
    def function(self):
        """As it was written. Building it is the compiler's work if it has named slices."""
        return (
            self._plain if self.source == self._plain_source else _defined_by(self.source)["main"]
        )

    def arguments(self):
        """Fresh ones, by name."""
        found = {}
        for parameter in self._plain.params:
            if (buffer := self._plain.buffer_map.get(parameter)) is None:
                found[parameter.name] = self._values[parameter.name]
            else:
                found[buffer.name] = self._tensor(buffer)
        if self.overlap:
            first, second, distance = self.overlap
            found[first], found[second] = _overlapped(found[first], found[second], distance)
        return found

    def contents(self):
        """Yields all that decides whether a run's result is right."""
        yield from (self.source, Path(__file__))
        for value in (*self.arguments().values(), *self.expected.values()):
            yield _compared(value) if isinstance(value, np.ndarray) else value

    def difference(self, arguments):
        """What is wrong with the arguments after a run, in words, or None."""
        for name, value in arguments.items():
            if not isinstance(value, np.ndarray):
                continue
            got, expected = (_compared(x) for x in (value, self.expected[name]))
            if name in self._unordered:
                got, expected = np.sort(got, None), np.sort(expected, None)
            differs = got != expected
            if name in self._bitwise:
                differs |= np.signbit(got) != np.signbit(expected)
            if len(wrong := np.argwhere(differs)):
                at = tuple(wrong[0].tolist())
                return (
                    f"{len(wrong)} of {got.size} in {name}: "
                    f"{got[at]} at {at} should be {expected[at]}"
                )
        return None

    def _tensor(self, buffer):
        dtype = reference.numpy_type(str(buffer.dtype))
        shape = [self._values[n.name] if hasattr(n, "name") else int(n) for n in buffer.shape]
        if buffer.name in self._values:
            return np.array(self._values[buffer.name], dtype).reshape(shape)
        rng = np.random.default_rng(zlib.crc32(buffer.name.encode()))
        low = 0 if dtype.kind == "u" else -2
        if prod(shape) < _HUGE:
            return rng.integers(low, 3, shape).astype(dtype)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=flags)
        tensor = np.frombuffer(memory, dtype).reshape(shape)
        tensor[:END_ROWS], tensor[-END_ROWS:] = rng.integers(low, 3, (2, END_ROWS, *shape[1:]))
        return tensor


def _defined_by(source):
    linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)
    names = {"__name__": "program"}
    exec(compile(source, _FILE, "exec"), names)
    return names


def _overlapped(first, second, distance):
    memory = np.zeros(max(first.size, distance + second.size), first.dtype)
    views = memory[: first.size], memory[distance : distance + second.size]
    views[1][:], views[0][:] = second.ravel(), first.ravel()
    return views[0].reshape(first.shape), views[1].reshape(second.shape)


def _compared(tensor):
    if tensor.size >= _HUGE:
        tensor = np.concatenate([tensor[:END_ROWS], tensor[-END_ROWS:]])
    return tensor if tensor.dtype.kind in "iu" else tensor.astype(np.float64)
