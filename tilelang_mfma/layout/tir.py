"""Converts our layouts to and from TileLang's. No other module here knows TVM."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from math import gcd, prod
from typing import Any, cast

import numpy as np
from tilelang.layout import Fragment, Layout
from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.layout.distribution import Distribution, Index, fit_axis, unused_digits
from tilelang_mfma.layout.swizzle import TileLayout, stacked

DIGITS = "parts that each count threads or registers, by powers of two within a wave"
"""How messages describe the layouts that `from_fragment` finds."""


class NotConstant(ValueError):
    """An expression depends on something that is unknown while compiling."""


def _truncated(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


_BINARY: Mapping[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Div: _truncated,
    tirx.Mod: np.fmod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
_CALLS: Mapping[str, Callable[..., Any]] = {
    "tirx.bitwise_and": operator.and_,
    "tirx.bitwise_or": operator.or_,
    "tirx.bitwise_xor": operator.xor,
    "tirx.bitwise_not": operator.invert,
    "tirx.shift_left": operator.lshift,
    "tirx.shift_right": operator.rshift,
    "tirx.if_then_else": np.where,
    "tirx.likely": np.asarray,
}


def evaluate(expr: tirx.PrimExpr, values: Mapping[tirx.Var, Any]) -> Any:
    """Evaluates an integer expression, for arrays of values of its variables."""

    def value(e: tirx.PrimExpr) -> Any:
        if isinstance(e, tirx.IntImm):
            return e.value
        if isinstance(e, tirx.Var) and e in values:
            return values[e]
        if type(e) in _BINARY:
            return _BINARY[type(e)](value(e.a), value(e.b))
        if isinstance(e, tirx.Not):
            return np.logical_not(value(e.a))
        if isinstance(e, tirx.Cast) and "float" not in str(e.dtype):
            return np.asarray(value(e.value)).astype(str(e.dtype))[()]
        if isinstance(e, tirx.Select):
            return np.where(value(e.condition), value(e.true_value), value(e.false_value))
        if isinstance(e, tirx.Call) and getattr(e.op, "name", "") in _CALLS:
            return _CALLS[e.op.name](*map(value, e.args))
        raise NotConstant(f"{e} is not known while compiling")

    return value(expr)


def as_expr(index: Index) -> tirx.PrimExpr:
    return index if isinstance(index, tirx.PrimExpr) else tirx.IntImm("int32", int(index))


class _DistributedFragment(Fragment):
    """Remembers its distribution, which then need not be found again."""

    __slots__ = ("distribution",)


@lru_cache(maxsize=256)
def to_fragment(distribution: Distribution, shape: tuple[int, ...] | None = None) -> Fragment:
    """Makes TileLang's `Fragment` of a distribution. `shape` may include the padding."""
    rank = len(distribution.shape)
    fragment = _DistributedFragment(
        list(shape or distribution.shape),
        forward_thread_fn=lambda *at: as_expr(distribution.locate(at[:rank], *at[rank:])[0]),
        forward_index_fn=lambda *at: as_expr(distribution.locate(at)[1]),
        replicate=distribution.replicas,
    )
    fragment.distribution = distribution
    return fragment


class _StackedLayout(Layout):
    """Remembers its tile, whose offsets are simpler than those of TileLang's expression."""

    __slots__ = ("tile",)


@lru_cache(maxsize=256)
def to_layout(tile: TileLayout, leading: tuple[int, ...] = ()) -> Layout:
    """Makes TileLang's `Layout` of a stack of such tiles."""
    shape = [*leading, *tile.shape]

    def place(*at: Index) -> list[Index]:
        return [stacked(shape, tile)(*at)] if tile.band else [*at[:-2], tile.offset(*at[-2:])]

    layout = _StackedLayout(shape, place)
    layout.tile = tile
    return layout


def offset_function(layout: Layout) -> Callable[..., Index]:
    """Makes a function from indices, as arrays or expressions, to the offset in `layout`."""
    if isinstance(layout, _StackedLayout):
        return stacked([int(n) for n in layout.get_input_shape()], layout.tile)
    variables = list(layout.get_forward_vars())[-len(layout.get_input_shape()) :]
    extents = [int(extent) for extent in layout.get_output_shape()]
    flat = sum(index * prod(extents[i + 1 :]) for i, index in enumerate(layout.index))

    def offset(*indices: Index) -> Index:
        if any(isinstance(index, tirx.PrimExpr) for index in indices):
            at = [tirx.Cast("int32", as_expr(index)) for index in indices]
            return tirx.stmt_functor.substitute(flat, dict(zip(variables, at, strict=True)))
        return evaluate(flat, dict(zip(variables, indices, strict=True)))

    return offset


def as_view(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """Lays out the same bytes as elements of another size; None if that would scatter one."""
    given = [int(n) for n in layout.get_input_shape()]
    old, new = (n // gcd(prod(given), prod(shape)) for n in (prod(given), prod(shape)))
    offset = offset_function(layout)

    def start(number: Index) -> Index:
        """Gives the offset of the original element with this row-major number."""
        return offset(*(number // prod(given[d + 1 :]) % n for d, n in enumerate(given)))

    groups = np.reshape(start(np.arange(prod(given))), (-1, old))
    if (groups != groups[:, :1] // old * old + np.arange(old)).any():
        return None

    def place(*at: Index) -> list[Index]:
        number = sum(index * prod(shape[d + 1 :]) for d, index in enumerate(at))
        return [start(number // new * old) // old * new + number % new]

    return Layout(list(shape), place)


def is_injective(layout: Layout) -> bool:
    """Tells whether each element is known to have an offset of its own."""
    indices = np.indices([int(n) for n in layout.get_input_shape()])
    try:
        return bool(np.unique(offset_function(layout)(*indices)).size == indices[0].size)
    except NotConstant:
        return False


def fragment_tables(fragment: Fragment) -> tuple[np.ndarray, np.ndarray]:
    """Tabulates the thread and the register of each [replica, *coordinates]."""
    shape = [int(fragment.replicate_size), *(int(n) for n in fragment.get_input_shape())]
    replica, *coordinates = np.indices(shape)
    values = dict(zip(fragment.get_forward_vars()[-len(coordinates) :], coordinates, strict=True))
    free = tirx.analysis.undefined_vars(fragment.thread, list(values))
    thread = evaluate(fragment.thread, values | dict.fromkeys(free, replica))
    register = offset_function(fragment)(*coordinates)
    return np.broadcast_to(thread, shape), np.broadcast_to(register, shape)


def from_fragment(fragment: Fragment, group_size: int) -> Distribution | None:
    """Finds the distribution that gives each element to the same threads, if there is one.

    Threads of the group that the fragment does not reach become replicas.
    """
    if isinstance(fragment, _DistributedFragment) and fragment.distribution.threads == group_size:
        return cast(Distribution, fragment.distribution)
    thread, _ = fragment_tables(fragment)
    threads = 1 << int(thread.max()).bit_length()
    threads = group_size if group_size % threads else threads
    first, shape = thread.min(axis=0), thread.shape[1:]
    edges = (np.moveaxis(first, i, 0).reshape(n, -1)[:, 0] for i, n in enumerate(shape))
    axes = tuple(axis for axis in map(fit_axis, edges) if axis is not None)
    if len(axes) < len(shape) or unused_digits(axes, threads) is None:
        return None
    digits = (digit for axis in axes for digit in axis.thread_digits)
    if any(WAVE % n and n % WAVE for d in digits for n in (d.stride, d.stride * d.size)):
        return None
    found = Distribution(shape, axes, threads)
    replica, *coordinates = np.indices((found.replicas, *shape))
    ours = found.locate(coordinates, replica)[0] + 0 * replica
    if not np.array_equal(ours, np.sort(thread, axis=0)):
        return None
    return Distribution(shape, axes, group_size)
