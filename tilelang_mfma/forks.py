"""Keeps a fork from hanging either process while other threads compile or call kernels.

A child has only the thread that forked, so whatever the others held stays held. The fork waits for
the few short steps that cannot be left half done, and never for a compiler. The child then frees
every lock of the packages that a call passes through.
"""

from __future__ import annotations

# These two hold a lock of their own across a fork. Hooks run latest first, so ours waits for other
# threads before those locks are taken.
import concurrent.futures.thread  # noqa: F401
import functools
import importlib
import logging  # noqa: F401
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

NO_FORK = threading.RLock()
"""A fork waits while another thread holds this."""

_WITH_LOCKS = (__package__, "tilelang", "tvm", "tvm_ffi", "tqdm")
_AWAITED_IMPORTS = (*_WITH_LOCKS, "torch")
_LOCK, _RLOCK = type(threading.Lock()), type(NO_FORK)
_IMPORTING: Any = importlib.import_module("importlib._bootstrap")
_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def free_locks_of(instance: Any) -> None:
    """Has each forked child reset this object's locks. Modules and classes need no such call."""
    _owners.add(instance)


def install() -> None:
    os.register_at_fork(before=_before, after_in_parent=NO_FORK.release, after_in_child=_in_child)


def _before() -> None:
    """Waits for other threads' imports of these packages, and then takes `NO_FORK`.

    A module that registers things cannot run twice, so the child could not import it again.
    """
    try:
        finished: set[str] = set()
        while names := {n for n in _imports_elsewhere() if _is_in(_AWAITED_IMPORTS, n)} - finished:
            for name in names:
                _IMPORTING._lock_unlock_module(name)
            finished |= names
    finally:
        NO_FORK.acquire()


def _in_child() -> None:
    """Drops the imports that other threads left unfinished, and resets the locks they held."""
    NO_FORK.release()
    for name in _imports_elsewhere():  # As if the import had failed.
        del _IMPORTING._module_locks[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
    modules = (module for name, module in sys.modules.copy().items() if _is_in(_WITH_LOCKS, name))
    for owner in [*modules, *_owners]:
        for lock in _locks_in(owner):
            if type(lock) is _LOCK or not lock._is_owned():
                lock._at_fork_reinit()


def _imports_elsewhere() -> list[str]:
    """Lists the modules that other threads are importing."""
    locks = (reference() for reference in _IMPORTING._module_locks.copy().values())
    return [lock.name for lock in locks if lock and lock.owner not in (None, threading.get_ident())]


def _is_in(packages: tuple[str | None, ...], module: str) -> bool:
    return module.partition(".")[0] in packages


def _locks_in(owner: Any) -> Iterator[Any]:
    """Yields the locks among an object's attributes, its classes' and its cached properties'.

    Before Python 3.12, a `cached_property` has one lock for all instances of its class.
    """
    for value in list(getattr(owner, "__dict__", {}).values()):
        kind = type(value)
        if kind in (_LOCK, _RLOCK):
            yield value
        elif kind is functools.cached_property or (
            issubclass(kind, type) and value.__module__ == getattr(owner, "__name__", None)
        ):
            yield from _locks_in(value)
