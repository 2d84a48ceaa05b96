"""Read-modify-write operations, for global memory and LDS alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np

from tilelang_mfma.sim.isa.operands import DTYPES
from tilelang_mfma.sim.memory import Span

Array = np.ndarray
TYPES: dict[str, np.dtype] = DTYPES | {"bf16": np.dtype(ml_dtypes.bfloat16)}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda old, x: x - old,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "mskor": lambda old, mask, x: old & ~mask | x,
    "inc": lambda old, x: np.where(old >= x, 0, old + 1),
    "dec": lambda old, x: np.where((old == 0) | (old > x), x, old - 1),
    "swap": lambda old, x: x,
    "cmpswap": lambda old, x, expected: np.where(old == expected, x, old),
    "cmpst": lambda old, expected, x: np.where(old == expected, x, old),
}


def update(spans: Iterable[Span], name: str, kind: str, operands: list[Array]) -> Array:
    """Applies an operation lane by lane, and returns the bytes that each lane found."""
    function, dtype, width = OPERATIONS[name], TYPES[kind], operands[0].shape[-1]
    found = np.zeros(operands[0].shape, np.uint8)
    for span in spans:
        lanes = np.ones(found.shape[:2], bool) if span.lanes is None else span.lanes
        offsets = span.offsets.ravel()
        values = [operand[lanes].view(dtype) for operand in operands]
        old = np.empty((offsets.size, width), np.uint8)
        for turn in _turns(offsets):
            old[turn] = before = span.bytes.read(offsets[turn], width)
            after = function(before.view(dtype), *(value[turn] for value in values))
            span.bytes.write(offsets[turn], after.view(np.uint8))
        found[lanes] = old
    return found


def _turns(offsets: Array) -> list[Array]:
    """Groups of lanes with distinct addresses: each address's first lane, its second, and so on."""
    order = np.argsort(offsets, kind="stable")
    ordered = offsets[order]
    rank = np.arange(offsets.size) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])
