"""Tensors and tiles, and the record of who touched which of their elements."""

from collections import defaultdict
from math import prod

import numpy as np

from .numbers import Undefined, components, exactly, numpy_type, widened

READ, WRITE, ADD, MAX, MIN = range(5)


class Storage:
    """The bytes that a buffer shares with its views. A tile's start out unwritten."""

    def __init__(self, name, data, scope):
        self.name, self.scope, self.is_tensor = name, scope, scope == "global"
        self.bytes = data.reshape(-1).view(np.uint8)
        self.unwritten = None if self.is_tensor else np.ones_like(self.bytes)

    @classmethod
    def of_tile(cls, name, shape, dtype, scope):
        scalar, width = components(dtype)
        return cls(name, np.zeros(prod((*shape, *width)), numpy_type(scalar)), scope)


class Array:
    """A storage from some byte on, seen with a shape and a type. An element's place is its offset.

    The components of a vector type are one more axis.
    """

    def __init__(self, storage, shape, dtype, first_byte=0):
        self.dtype, self.width = components(dtype)
        self.storage, self.shape = storage, (*shape, *self.width)
        self._data = storage.bytes.view(numpy_type(self.dtype))
        self.itemsize = self._data.itemsize
        self._start, misaligned = divmod(first_byte, self.itemsize)
        if misaligned or self._start + prod(self.shape) > len(self._data):
            raise Undefined(f"a view does not lie within {storage.name}")
        if not storage.is_tensor:
            self._unwritten = storage.unwritten.view(f"u{self.itemsize}")

    def locate(self, indices, count):
        """Which of `count` subscripts are inside, and the places of those."""
        inside, places = np.ones(count, bool), np.zeros(count, np.int64)
        for index, extent in zip(indices, self.shape, strict=True):
            inside &= (index >= 0) & (index < extent)
            places = places * extent + index
        if not self.storage.is_tensor and not inside.all():
            raise Undefined(f"an index of {self.storage.name} is out of range")
        return inside, places[inside] + self._start

    def read(self, places):
        if not self.storage.is_tensor and self._unwritten[places].any():
            raise Undefined(f"{self.storage.name} is read before it is written")
        return widened(self._data[places], self.dtype)

    def write(self, places, values):
        self._data[places] = exactly(values, self.dtype)
        if not self.storage.is_tensor:
            self._unwritten[places] = 0


class Accesses:
    """What was touched by some actors that run in no set order."""

    def __init__(self, actors):
        self._actors = actors
        self._entries = defaultdict(list)

    def add(self, array, places, actors, kind):
        if len(places):
            self._entries[array.storage].append((array.itemsize, places, actors, kind))

    def touched(self, scope):
        return any(storage.scope == scope for storage in self._entries)

    def forget(self):
        self._entries.clear()

    def require_independence(self):
        for storage, entries in self._entries.items():
            kinds = {kind for *_, kind in entries}
            if (WRITE in kinds or len(kinds) > 1) and _conflict(entries):
                raise Undefined(f"two {self._actors} conflict on an element of {storage.name}")


def _conflict(entries):
    unit = min(itemsize for itemsize, *_ in entries)
    rows = [
        np.broadcast_arrays(places * (itemsize // unit) + part, actors, kind)
        for itemsize, places, actors, kind in entries
        for part in range(itemsize // unit)
    ]
    places, actors, kinds = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(places, kind="stable")
    starts = np.flatnonzero(np.diff(places[order], prepend=-1))

    def varies(values):
        return np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts)

    actors, kinds = actors[order], kinds[order]
    return (varies(actors) & (varies(kinds) | (kinds[starts] == WRITE))).any()
