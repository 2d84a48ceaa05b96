"""Describes which thread and which register hold each element of a tile.

A coordinate along one axis is a number in mixed radix. Each digit comes either from the thread's
number or from the register's. The N axis of a 16×16 accumulator, on two waves, is

    Axis.of(registers(4), threads(4, stride=16), threads(2, stride=64))

so that n = r % 4 + 4 * (t // 16 % 4) + 16 * (t // 64 % 2) + 32 * (r // 4), for thread t and its
r-th element along N. The top digit always counts registers, so one axis fits any extent, and
sizes need not be powers of two.

Axes are independent of each other. A transpose swaps two of them, a reduction drops one, and two
tiles can meet in an elementwise loop when their axes are equal. Thread digits that no axis uses
number the replicas.

Index arguments may be ints, NumPy arrays or TIR expressions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

Index = Any


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


@dataclass(frozen=True)
class Digit:
    """Stands for `thread // stride % size`, or for a register's next digit if `stride` is 0."""

    size: int
    stride: int = 0


def registers(size: int) -> Digit:
    return Digit(size)


def threads(size: int, stride: int) -> Digit:
    return Digit(size, stride)


@dataclass(frozen=True)
class Axis:
    """Lists digits from the least significant up. Build one with `of`, which normalises them."""

    digits: tuple[Digit, ...] = ()

    @staticmethod
    def of(*digits: Digit) -> Axis:
        merged: list[Digit] = []
        for digit in digits:
            if digit.size == 1:
                continue
            if merged and merged[-1].stride * merged[-1].size == digit.stride:
                low = merged.pop()
                digit = Digit(low.size * digit.size, low.stride)
            merged.append(digit)
        if merged and not merged[-1].stride:
            merged.pop()
        return Axis(tuple(merged))

    @cached_property
    def period(self) -> int:
        """Counts the elements after which the threads' pattern repeats."""
        return prod(digit.size for digit in self.digits)

    @cached_property
    def thread_digits(self) -> tuple[Digit, ...]:
        return tuple(digit for digit in self.digits if digit.stride)

    @cached_property
    def width(self) -> int:
        """Counts the threads that this axis is spread over."""
        return prod(digit.size for digit in self.thread_digits)

    def count(self, extent: int) -> int:
        """Counts the registers that each thread needs along this axis, padding included."""
        return ceil_div(extent, self.period) * self.period // self.width

    def used(self, extent: int) -> int:
        """Counts the leading registers that hold an element in at least one thread."""
        return sum(self.coordinate(0, r) < extent for r in range(self.count(extent)))

    def run(self, extent: int) -> int:
        """Counts the neighbouring elements that one thread holds."""
        if not self.digits:
            return extent
        return 1 if self.digits[0].stride else self.digits[0].size

    def coordinate(self, thread: Index, register: Index) -> Index:
        total, place = 0, 1
        for digit in self.digits:
            if digit.stride:
                total = total + thread // digit.stride % digit.size * place
            else:
                total = total + register % digit.size * place
                register = register // digit.size
            place *= digit.size
        return total + register * place

    def locate(self, coordinate: Index) -> tuple[Index, Index]:
        """Inverts `coordinate`: gives this axis's part of the thread number, and the register."""
        thread, register, place = 0, 0, 1
        for digit in self.digits:
            value, coordinate = coordinate % digit.size, coordinate // digit.size
            if digit.stride:
                thread = thread + value * digit.stride
            else:
                register = register + value * place
                place *= digit.size
        return thread, register + coordinate * place

    def part(self, divisor: int, modulus: int = 0) -> Axis | None:
        """Gives the axis of `coordinate // divisor % modulus`, or None if that splits unevenly."""
        high = list(self.digits)
        while high and divisor % high[0].size == 0:
            divisor //= high.pop(0).size
        if high and divisor > 1:
            if high[0].size % divisor:
                return None
            high[0] = Digit(high[0].size // divisor, high[0].stride * divisor)
        quotient = Axis.of(*high)
        if not modulus:
            return quotient
        digits = []
        for digit in quotient.digits:
            size = min(digit.size, modulus)
            if digit.size % size or modulus % size:
                return None
            digits.append(Digit(size, digit.stride))
            modulus //= size
        return Axis.of(*digits)

    def split(self, stride: int) -> Iterator[Digit]:
        """Yields the digits, with the one that straddles thread `stride` cut in two there."""
        for digit in self.digits:
            if 0 < digit.stride < stride < digit.stride * digit.size:
                low = stride // digit.stride
                yield threads(low, digit.stride)
                yield threads(digit.size // low, stride)
            else:
                yield digit


@dataclass(frozen=True)
class Distribution:
    """Spreads a tile over the registers of `threads` threads."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    threads: int

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.axes) or unused_digits(self.axes, self.threads) is None:
            raise ValueError(f"{self.axes} do not spread {self.shape} over {self.threads} threads")

    @cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(axis.count(n) for axis, n in zip(self.axes, self.shape, strict=True))

    @property
    def registers(self) -> int:
        """Counts the elements in each thread."""
        return prod(self.counts)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(n * axis.width for axis, n in zip(self.axes, self.counts, strict=True))

    @cached_property
    def order(self) -> tuple[int, ...]:
        """Orders the axes from the slowest in registers to the fastest: that of the longest run."""
        rank = range(len(self.shape))
        minor = max(rank, key=lambda i: (self.axes[i].run(self.shape[i]), i), default=None)
        return tuple(sorted(rank, key=lambda i: i == minor))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """Gives the step in registers between a thread's successive elements along each axis."""
        return tuple(
            prod(self.counts[j] for j in self.order[self.order.index(i) + 1 :])
            for i in range(len(self.shape))
        )

    @cached_property
    def replica_digits(self) -> tuple[Digit, ...]:
        return unused_digits(self.axes, self.threads) or ()

    @property
    def replicas(self) -> int:
        return prod(digit.size for digit in self.replica_digits)

    def register(self, positions: Sequence[Index]) -> Index:
        """Finds the register at these positions along each axis."""
        return sum(p * stride for p, stride in zip(positions, self.strides, strict=True))

    def coordinates(self, thread: Index, register: Index) -> tuple[Index, ...]:
        return tuple(
            axis.coordinate(thread, register // stride % count)
            for axis, stride, count in zip(self.axes, self.strides, self.counts, strict=True)
        )

    def locate(self, coordinates: Sequence[Index], replica: Index = 0) -> tuple[Index, Index]:
        """Inverts `coordinates`: gives the thread and the register."""
        parts = [axis.locate(c) for axis, c in zip(self.axes, coordinates, strict=True)]
        thread = sum(part[0] for part in parts)
        for digit in self.replica_digits:
            thread, replica = thread + replica % digit.size * digit.stride, replica // digit.size
        return thread, self.register([part[1] for part in parts])

    def is_original(self, thread: Index) -> list[Index]:
        """Lists conditions that hold in just one thread of each set of replicas."""
        return [thread % (d.stride * d.size) < d.stride for d in self.replica_digits]

    def without(self, dims: Collection[int]) -> Distribution:
        """Reduces these axes to one element, which all of their threads then hold."""
        shape = tuple(1 if i in dims else n for i, n in enumerate(self.shape))
        axes = tuple(Axis() if i in dims else axis for i, axis in enumerate(self.axes))
        return Distribution(shape, axes, self.threads)

    def transposed(self, when: bool = True) -> Distribution:
        return Distribution(self.shape[::-1], self.axes[::-1], self.threads) if when else self


def unused_digits(axes: Sequence[Axis], count: int) -> tuple[Digit, ...] | None:
    """Finds the digits of a thread number below `count` that no axis uses; None if axes clash."""
    free, place = [], 1
    used = sorted((d for axis in axes for d in axis.thread_digits), key=lambda d: d.stride)
    for digit in (*used, threads(1, count)):
        if digit.stride % place:
            return None
        if digit.stride > place:
            free.append(threads(digit.stride // place, place))
        place = digit.stride * digit.size
    return tuple(free)


def fit_axis(thread_of: np.ndarray) -> Axis | None:
    """Finds the axis that gives coordinate i to thread `thread_of[i]`, if there is one."""
    digits, rest = [], thread_of
    while len(rest) > 1:
        stride = int(rest[1])
        steady = rest == np.arange(len(rest)) * stride
        size = len(rest) if steady.all() else int(np.argmin(steady))
        if stride < 0 or size < 2:
            return None
        digits.append(Digit(size, stride))
        rest = rest[::size]
    axis = Axis.of(*digits)
    return axis if np.all(axis.locate(np.arange(len(thread_of)))[0] == thread_of) else None
