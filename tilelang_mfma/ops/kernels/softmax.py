"""What the attention kernels share: a softmax that takes its scores a block at a time."""

import math
from typing import Any

import tilelang.language as T

LOG2_E = math.log2(math.e)
LOWEST = -(2.0**100)
"""In place of minus infinity, so that a row with no score yet gives no NaN."""


@T.macro
def start(out: Any, top: Any, total: Any) -> None:
    T.clear(out)
    T.clear(total)
    T.fill(top, LOWEST)


@T.macro
def take_in(s: Any, out: Any, top: Any, total: Any, scale: Any) -> None:
    """Makes weights of the scores, and rescales what went before. `scale` includes log2(e)."""
    rows, keys = s.shape
    decay = T.alloc_fragment((rows,), "float32")
    added = T.alloc_fragment((rows,), "float32")
    T.copy(top, decay)
    T.reduce_max(s, top, dim=1, clear=False)
    for i in T.Parallel(rows):
        decay[i] = T.exp2((decay[i] - top[i]) * scale)
    for i, j in T.Parallel(rows, keys):
        s[i, j] = T.exp2(s[i, j] * scale - top[i] * scale)
    T.reduce_sum(s, added, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * decay[i] + added[i]
    for i, d in T.Parallel(rows, out.shape[1]):
        out[i, d] *= decay[i]


@T.macro
def finish(out: Any, top: Any, total: Any, scale: Any) -> None:
    """Leaves the log-sum-exp in `top`. A row that saw nothing has zeros, and minus infinity."""
    for i in T.Parallel(top.shape[0]):
        top[i] = (top[i] * scale + T.log2(total[i])) / LOG2_E
        total[i] = T.if_then_else(total[i] == 0, 1, 1 / total[i])
    for i, d in T.Parallel(*out.shape):
        out[i, d] *= total[i]
