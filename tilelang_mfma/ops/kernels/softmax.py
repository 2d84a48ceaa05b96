"""Computes the attention kernels' online softmax, which takes its scores a block at a time.

Any score will do that is finite in float32 both before and after `scale`, which is positive.
"""

import math
from typing import Any

import tilelang.language as T

LOG2_E = math.log2(math.e)
LARGEST = (2 - 2.0**-23) * 2.0**127
_EXPONENT = 0x7F800000
_HUGE = 2.0**27
"""Below this, a float32 product is rounded by at most 4."""


def _rounded_down(scale: Any) -> Any:
    """Rounds down to a power of two."""
    return T.reinterpret(T.reinterpret(T.cast(scale, "float32"), "int32") & _EXPONENT, "float32")


@T.macro
def initialize(out: Any, row_max: Any, row_sum: Any, scale: Any = None) -> None:
    """Starts the maximum at the lowest score, as minus infinity would give NaN under a mask."""
    T.clear(out)
    T.clear(row_sum)
    T.fill(row_max, -LARGEST if scale is None else -LARGEST / T.max(_rounded_down(scale), 1))


@T.macro
def update(s: Any, out: Any, row_max: Any, row_sum: Any, scale: Any = None) -> None:
    """Makes weights of the scores, and rescales what went before. With no `scale` they have theirs.

    With one, an exponent is a fused multiply-add. That keeps the rounding error of the scaled
    maximum, which would overflow a weight if that were huge. Such a maximum outweighs any lower
    score under a somewhat smaller factor too, so its row takes a power of two, which has no error.
    """
    rows, keys = s.shape
    decay = T.alloc_fragment((rows,), "float32")
    added = T.alloc_fragment((rows,), "float32")
    T.copy(row_max, decay)
    T.reduce_max(s, row_max, dim=1, clear=False)
    for i in T.Parallel(rows):
        decay[i] = T.exp2((decay[i] - row_max[i]) * (LOG2_E if scale is None else scale * LOG2_E))
    if scale is None:
        for i, j in T.Parallel(rows, keys):
            s[i, j] = T.exp2((s[i, j] - row_max[i]) * LOG2_E)
    else:
        factor = T.alloc_fragment((rows,), "float32")
        for i in T.Parallel(rows):
            factor[i] = T.if_then_else(
                T.abs(row_max[i]) < _HUGE / (scale * LOG2_E), scale * LOG2_E, _rounded_down(scale)
            )
        for i, j in T.Parallel(rows, keys):
            s[i, j] = T.exp2(s[i, j] * factor[i] - row_max[i] * factor[i])
    T.reduce_sum(s, added, dim=1)
    for i in T.Parallel(rows):
        row_sum[i] = row_sum[i] * decay[i] + added[i]
    for i, d in T.Parallel(rows, out.shape[1]):
        out[i, d] *= decay[i]


def weight(logit: Any, top: Any) -> Any:
    return T.exp2((logit - top) * LOG2_E)


def finish(top: Any, total: Any, sink: Any = None) -> tuple[Any, Any]:
    """Gives the factor that normalises a row, and its log-sum-exp. `top` is its largest logit.

    A sink is one more logit, which has no value. A row that saw nothing gets minus infinity.
    """
    decay = 1
    if sink is not None:
        higher = T.max(T.max(top, sink), -LARGEST)
        decay = weight(top, higher)
        top, total = higher, total * decay + weight(sink, higher)
    return decay / T.Select(total == 0, T.float32(1), total), top + T.log2(total) * math.log(2)
