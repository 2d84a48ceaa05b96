"""The state of a running workgroup.

A lane is a thread, or an iteration of a `T.Parallel`. Statements and expressions take `lanes`, the
numbers of those that are running, and a value is one number for them all or one for each.
A vector has a row of those for each component.
"""

from contextlib import contextmanager

import numpy as np

from .memory import ADD, MAX, MIN, READ, WRITE, Accesses, Array, Storage
from .numbers import Undefined, exactly, quantum, require_exact_sum, widened

WAVE = 64
ATOMICS = {ADD: np.add, MAX: np.maximum, MIN: np.minimum}


class Unbound(Undefined):
    """A variable has no value yet."""


def agreed(value, what):
    value = np.ravel(value)
    if (value != value[0]).any():
        raise Undefined(f"{what} differs between threads")
    return value[0]


class Launch:
    """What all workgroups share."""

    def __init__(self, backward):
        self.backward = backward
        self.memory = {}
        """The storage and the first byte that each pointer points at."""
        self.arrays, self.scalars = {}, {}
        self.threads = ()
        """How many there are along x, y and z."""
        self.accesses = Accesses("workgroups")
        self.saw_order = False
        """Whether an atomic has returned a value, which may depend on the order of lanes."""


class LaneValues:
    """A variable's value in each lane."""

    def __init__(self, name, dtype, count):
        self._name, self._dtype = name, dtype
        self._values, self._known = widened(np.zeros(count), dtype), np.zeros(count, bool)

    def get(self, lanes):
        if not self._known[lanes].all():
            raise Undefined(f"{self._name} is read where it has no value")
        return self._values[lanes]

    def set(self, lanes, values):
        self._values[lanes], self._known[lanes] = exactly(values, self._dtype), True

    def forget(self, lanes):
        self._known[lanes] = False


class Frame:
    """Lanes that run in step, and their accesses to memory."""

    def __init__(self, launch, group, count):
        self.launch, self.group, self.count = launch, group, count
        self.values, self.variables, self.locals = {}, {}, {}
        self.deferred = {}
        """Bindings ahead of a variable that they use, which is how `T.Persistent` is written."""
        self.continued = []
        """The lanes that have met `continue` in this iteration of the innermost loop."""
        self.accesses = None

    def bind(self, var, lanes, value):
        if np.ndim(value):
            spread = np.zeros((*value.shape[:-1], self.count), value.dtype)
            spread[..., lanes] = value
            value = spread
        self.values[var] = value

    def value(self, var, lanes):
        if var not in self.values:
            return self._outer_value(var)
        value = self.values[var]
        return value[..., lanes] if np.ndim(value) else value

    def load(self, array, indices, lanes):
        inside, places = self._touch(array, indices, lanes, READ)
        values = widened(np.zeros(len(lanes)), array.dtype)
        values[inside] = array.read(places)
        return values

    def store(self, array, indices, lanes, values):
        inside, places = self._touch(array, indices, lanes, WRITE)
        array.write(places, np.broadcast_to(values, lanes.shape)[inside])

    def atomic(self, kind, array, indices, lanes, values):
        """Returns what each lane of a sum found, were the lanes to go in the launch's order."""
        inside, places = self._touch(array, indices, lanes, kind)
        values = np.broadcast_to(exactly(values, array.dtype), lanes.shape)[inside]
        touched, which = np.unique(places, return_inverse=True)
        totals, found = array.read(touched), widened(np.zeros(len(lanes)), array.dtype)
        if kind == ADD:
            magnitude = abs(totals) + np.bincount(which, abs(values))
            require_exact_sum(magnitude, min(quantum(totals), quantum(values)), array.dtype)
            found[inside] = totals[which] + _earlier_sums(which, values, self.launch.backward)
        ATOMICS[kind].at(totals, which, values)
        array.write(touched, totals)
        return found

    def _touch(self, array, indices, lanes, kind):
        inside, places = array.locate(indices, len(lanes))
        if self.accesses:
            self.accesses.add(array, places, lanes[inside], kind)
        if array.storage.is_tensor:
            self.launch.accesses.add(array, places, self.group, kind)
        return inside, places

    def local(self, buffer):
        """A `T.alloc_local` of every lane, whose number is the first subscript."""
        shape, dtype = (self.count, *map(int, buffer.shape)), str(buffer.dtype)
        if buffer.data not in self.locals:
            self.locals[buffer.data] = Storage.of_tile(buffer.name, shape, dtype, "local")
        return Array(self.locals[buffer.data], shape, dtype)

    def lane_values(self, buffer):
        if buffer not in self.variables:
            self.variables[buffer] = LaneValues(buffer.name, str(buffer.dtype), self.count)
        return self.variables[buffer]


def _earlier_sums(groups, values, backward):
    order = np.argsort(groups, kind="stable")[:: -1 if backward else 1]
    before = np.cumsum(values[order]) - values[order]
    starts = np.diff(groups[order], prepend=-1) != 0
    sums = np.empty_like(values)
    sums[order] = before - before[starts][np.cumsum(starts) - 1]
    return sums


class Threads(Frame):
    def __init__(self, launch, group, count, first=0):
        super().__init__(launch, group, count)
        self.first = first
        """The number of the first in its workgroup."""
        self.partial = {}
        """Variables of which only the sum over a thread group is known, and those groups."""

    def get(self, buffer, lanes):
        if buffer in self.partial:
            raise Undefined(f"one thread's share of the sum {buffer.name} is read")
        return self.lane_values(buffer).get(lanes)

    def set(self, buffer, lanes, values):
        if buffer in self.partial and np.isin(self.partial[buffer], lanes).all():
            del self.partial[buffer]
        self.lane_values(buffer).set(lanes, values)

    def shares(self, buffer, lanes):
        if not np.isin(self.partial[buffer], lanes).all():
            raise Undefined(f"only some shares of the sum {buffer.name} are gathered")
        return self.lane_values(buffer).get(lanes)

    def require_whole_waves(self, lanes):
        if np.isin(np.arange(self.count) // WAVE, lanes // WAVE).sum() != len(lanes):
            raise Undefined("a part of a wave runs a statement on whole tiles")

    @contextmanager
    def independently(self, actors):
        self.accesses = Accesses(actors)
        yield
        self.accesses.require_independence()
        self.accesses = None

    def _outer_value(self, var):
        if var not in self.launch.scalars:
            raise Unbound(f"{var.name} has no value")
        return self.launch.scalars[var]


class Iterations(Frame):
    """The iterations of a `T.Parallel`, which `thread_group` shares out in any way."""

    def __init__(self, threads, thread_group, count):
        super().__init__(threads.launch, threads.group, count)
        self.deferred = threads.deferred
        self.accesses = Accesses("iterations")
        self._threads, self._thread_group, self._roles = threads, thread_group, {}

    def get(self, buffer, lanes):
        if buffer in self.variables:
            return self.lane_values(buffer).get(lanes)
        self._use(buffer, "constant")
        return agreed(self._threads.get(buffer, self._thread_group), buffer.name)

    def set(self, buffer, lanes, values):
        self._use(buffer, "temporary")
        self.lane_values(buffer).set(lanes, values)
        self._threads.lane_values(buffer).forget(self._thread_group)

    def local(self, buffer):
        self._threads.locals.pop(buffer.data, None)
        return super().local(buffer)

    def add_to_sum(self, buffer, lanes, values):
        """The thread group's first thread takes every term."""
        self._use(buffer, "sum")
        lane_values = self._threads.lane_values(buffer)
        terms = np.append(
            np.broadcast_to(values, lanes.shape), lane_values.get(self._thread_group[:1])
        )
        require_exact_sum(abs(terms).sum(), quantum(terms), str(buffer.dtype))
        lane_values.set(self._thread_group[:1], terms.sum())
        groups = self._threads.partial
        groups[buffer] = np.union1d(groups.get(buffer, self._thread_group), self._thread_group)

    def _use(self, buffer, role):
        if (first := self._roles.setdefault(buffer, role)) != role:
            raise Undefined(f"{buffer.name} is both a {first} and a {role} in a T.Parallel")

    def _outer_value(self, var):
        return agreed(self._threads.value(var, self._thread_group), var.name)
