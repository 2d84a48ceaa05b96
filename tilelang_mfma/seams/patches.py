"""Patches another package, checked and reversibly. Places are named `module:attribute.path`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi

Stock = Callable[..., Any]
"""TileLang's own function, which a wrapper for `Patches.around` takes as its first argument."""


class SeamError(RuntimeError):
    """Something in TileLang is not where or what this package expects."""


class Patches(contextlib.ExitStack):
    """Collects patches. Closing it undoes them all, the latest first."""

    def require(self, place: str) -> None:
        """Checks for something that is used but not changed."""
        with _seam(place):
            getattr(*_locate(place))

    def add(self, place: str, value: Any) -> None:
        """Sets an attribute that does not exist yet."""
        with _seam(place):
            owner, name = _locate(place)
            if name in vars(owner):
                raise AttributeError("it is already defined")
            setattr(owner, name, value)
        self.callback(delattr, owner, name)

    def replace(self, place: str, make: Callable[[Any], Any]) -> None:
        """Sets an attribute to a function of its old value."""
        with _seam(place):
            owner, name = _locate(place)
            old = vars(owner)[name]
            setattr(owner, name, make(old))
        self.callback(setattr, owner, name, old)

    def around(self, place: str, wrapper: Callable[..., Any]) -> None:
        """Routes calls to `wrapper(original, ...)`, whose named parameters must be the same."""

        def make(old: Stock) -> Callable[..., Any]:
            wanted, found = _leading_names(wrapper)[1:], _leading_names(old)
            if found[: len(wanted)] != wanted:
                raise TypeError(f"it takes {found}, not {wanted}")
            return functools.wraps(old)(lambda *args, **options: wrapper(old, *args, **options))

        self.replace(place, make)

    def edit(self, place: str, change: Callable[[Any], Any]) -> None:
        """Changes a list or a dict in place. Entries that others add later survive the undoing."""
        with _seam(place):
            table = getattr(*_locate(place))
            old = table.copy()
            new = change(old.copy())
            _set_contents(table, new)

        def undo() -> None:
            if isinstance(table, list):
                _set_contents(table, [*old, *table[len(new) :]])
            else:
                _set_contents(table, old | {key: table[key] for key in table if key not in new})

        self.callback(undo)

    def function(self, name: str, function: Callable[..., Any]) -> None:
        """Replaces one of the global functions that TVM's C++ calls."""
        with _seam(name):
            old = tvm_ffi.get_global_func(name)
        tvm_ffi.register_global_func(name, function, override=True)
        self.callback(tvm_ffi.register_global_func, name, old, override=True)

    def memo(self, place: str, state: str) -> None:
        """Gives each instance of a dataclass a separate memo for as long as `state` holds."""
        with _seam(place):
            owner, name = _locate(place)
            if name not in owner.__post_init__.__code__.co_names:
                raise AttributeError("__post_init__ does not set it")

        def read(instance: Any) -> Any:
            fields, key = vars(instance), f"{name}:{state}"
            return fields[key] if key in fields else fields.setdefault(key, type(fields[name])())

        def write(instance: Any, value: Any) -> None:
            vars(instance)[name] = value
            vars(instance).pop(f"{name}:{state}", None)

        self.add(place, property(read, write))


@contextlib.contextmanager
def _seam(place: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SeamError(
            f"TileLang's {place} has moved or changed ({type(error).__name__}: {error}): "
            "run `pip install --force-reinstall tilelang-mfma`, which brings the TileLang it needs"
        ) from None


def _locate(place: str) -> tuple[Any, str]:
    module, _, path = place.partition(":")
    parent, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{parent}"), name


def _leading_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def _set_contents(table: Any, content: Any) -> None:
    table.clear()
    (table.extend if isinstance(table, list) else table.update)(content)
