"""The compiler's stages by name, and a way to watch a kernel pass through them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Watcher = Callable[[str, Any], None]
Value = TypeVar("Value")
_watchers: list[Watcher] = []


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Shows the watcher each stage's name and result meanwhile, from every thread."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def reached(stage: str, value: Value) -> Value:
    for watcher in list(_watchers):
        watcher(stage, value)
    return value
