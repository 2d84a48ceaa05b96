"""What the attention kernels share: an online softmax, which takes its scores a block at a time.

Any score will do that is finite in float32 both before and after `scale`, which is positive.
"""

import math
from typing import Any

import tilelang.language as T

LOG2_E = math.log2(math.e)
_LARGEST = (2 - 2.0**-23) * 2.0**127
_EXPONENT = 0x7F800000
_HUGE = 2.0**27
"""Below this, a float32 product is rounded by at most 4."""


def _rounded_down(scale: Any) -> Any:
    """To a power of two."""
    return T.reinterpret(T.reinterpret(T.cast(scale, "float32"), "int32") & _EXPONENT, "float32")


@T.macro
def start(out: Any, top: Any, total: Any, scale: Any = None) -> None:
    """The top starts at the lowest score, since minus infinity would give NaN under a mask."""
    T.clear(out)
    T.clear(total)
    T.fill(top, -_LARGEST if scale is None else -_LARGEST / T.max(_rounded_down(scale), 1))


@T.macro
def take_in(s: Any, out: Any, top: Any, total: Any, scale: Any = None) -> None:
    """Makes weights of the scores, and rescales what went before. With no `scale` they have theirs.

    With one, an exponent is a fused multiply-add. That keeps the rounding error of the top's
    product, which would overflow a weight if the top were huge. Such a top outweighs any lower
    score under a somewhat smaller factor too, so its row takes a power of two, which has no error.
    """
    rows, keys = s.shape
    decay = T.alloc_fragment((rows,), "float32")
    added = T.alloc_fragment((rows,), "float32")
    T.copy(top, decay)
    T.reduce_max(s, top, dim=1, clear=False)
    for i in T.Parallel(rows):
        decay[i] = T.exp2((decay[i] - top[i]) * (LOG2_E if scale is None else scale * LOG2_E))
    if scale is None:
        for i, j in T.Parallel(rows, keys):
            s[i, j] = T.exp2((s[i, j] - top[i]) * LOG2_E)
    else:
        factor = T.alloc_fragment((rows,), "float32")
        for i in T.Parallel(rows):
            factor[i] = T.if_then_else(
                T.abs(top[i]) < _HUGE / (scale * LOG2_E), scale * LOG2_E, _rounded_down(scale)
            )
        for i, j in T.Parallel(rows, keys):
            s[i, j] = T.exp2(s[i, j] * factor[i] - top[i] * factor[i])
    T.reduce_sum(s, added, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * decay[i] + added[i]
    for i, d in T.Parallel(rows, out.shape[1]):
        out[i, d] *= decay[i]


@T.macro
def finish(out: Any, total: Any) -> None:
    """Divides by the total. A row that saw nothing has zeros."""
    inverse = T.alloc_fragment(total.shape, "float32")
    for i in T.Parallel(total.shape[0]):
        inverse[i] = T.if_then_else(total[i] == 0, 1, 1 / total[i])
    for i, d in T.Parallel(*out.shape):
        out[i, d] *= inverse[i]


def log_sum_exp(top: Any, total: Any, scale: Any) -> Any:
    """Of one row. It is minus infinity if the row saw nothing."""
    return top * scale + T.log2(total) * math.log(2)
