"""Refuses a kernel, with the place in the user's source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm_ffi import register_error


@register_error  # So that it is still itself after passing through one of TVM's visitors.
class Refusal(ValueError):
    """An error that already says where in the user's source its cause is."""


@contextmanager
def blaming(where: str, buffers: Iterable[tirx.Buffer] = ()) -> Iterator[None]:
    """Turns a `ValueError` into a `Refusal` that names these buffers and this `file:line`."""
    try:
        yield
    except Refusal:
        raise
    except ValueError as error:
        names = ", ".join(dict.fromkeys(buffer.name for buffer in buffers))
        notes = (f"\n  buffers: {names}" if names else "") + (f"\n  --> {where}" if where else "")
        raise Refusal(f"{error}{notes}") from error
