"""Puts off Python's collections of garbage while a kernel is lowered.

Lowering makes millions of objects, and each full collection walks all of torch's too. That took a
tenth of the time of `benchmarks.first_calls`.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def uncollected() -> Iterator[None]:
    """Turns the collector off for the block, if it is on. Other threads' blocks do not add time."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume)  # The thread that paused it may not be in the child.
