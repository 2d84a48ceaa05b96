"""Cuts sequences that lie end to end into blocks, with no table and no look at their lengths.

The blocks of sequence s are numbered from `Starts[s] // block + s`. That leaves each enough
numbers, and at most one to spare.
"""

from typing import Any

import tilelang.language as T


@T.macro
def unsimplified(value: Any) -> Any:
    """Hides a number from TileLang's simplifier, which takes minutes over nested limits."""
    variable = T.alloc_var("int32")
    variable = value
    number = variable + 0
    return number


def most_blocks(rows: Any, Starts: Any, block: int) -> Any:
    return rows // block + Starts.shape[0] - 1


@T.macro
def find_block(Starts: Any, number: Any, block: int) -> Any:
    """Finds a block's sequence and its first row there. A spare number's row is past the end."""
    low, high = T.alloc_var("int32", init=0), T.alloc_var("int32")
    high = Starts.shape[0] - 1
    while high - low > 1:
        middle = (low + high) // 2
        if Starts[middle] // block + middle <= number:
            low = middle
        else:
            high = middle
    sequence = T.max(low, 0)
    row = (number - Starts[sequence] // block - sequence) * block
    row = unsimplified(T.if_then_else(row < 0, Starts[sequence + 1], row))
    return sequence, T.max(row, 0)


def packed_extent(Starts: Any, sequence: Any, rows: Any) -> tuple[Any, Any]:
    """Gives a sequence's first row and length, within the tensor whatever `Starts` holds."""
    start = T.max(Starts[sequence], 0)
    return start, T.max(T.min(Starts[sequence + 1], rows) - start, 0)


@T.macro
def extent(Starts: Any, sequence: Any, rows: Any) -> Any:
    """Gives `packed_extent`, with the length hidden from the simplifier."""
    start, length = packed_extent(Starts, sequence, rows)
    return start, unsimplified(length)
