"""Catches the kernel calls that host code makes, before anything is compiled."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import tilelang

from tilelang_mfma.runtime.signature import Signature
from tilelang_mfma.seams.backend import compile_stock
from tilelang_mfma.toolchain import SpillWarning

COMPILERS = {"ours": tilelang.compile, "stock": compile_stock}
_OPTIONS = ("out_idx", "pass_configs", "compile_flags")


@dataclass(frozen=True)
class Call:
    function: Any
    """The `PrimFunc`."""
    options: dict[str, Any]
    """The keywords that its author gives to `tilelang.compile`."""
    chip: str
    arguments: list[Any]

    def compile(self, compiler: str = "ours") -> Any:
        target = {"kind": "hip", "mcpu": self.chip}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SpillWarning)  # The table shows it.
            return COMPILERS[compiler](self.function, target=target, **self.options)

    def zeros(self) -> Any:
        """Returns what the call would, with zeros for each output."""
        indices = self.options["out_idx"]
        if indices is None:
            indices = self.function.attrs.get("tilelang_out_idx", ())
        count = len(self.function.params)
        outputs = [int(at) % count for at in ([indices] if isinstance(indices, int) else indices)]
        signature = Signature(self.function, outputs, self.chip)
        scope = signature.check(self.arguments, ("cpu",))
        return signature.returned(signature.with_outputs(self.arguments, scope))


_LISTENER: ContextVar[tuple[str, Callable[[Call], Any]]] = ContextVar("listener")


@contextmanager
def caught(chip: str, answer: Callable[[Call], Any]) -> Iterator[None]:
    """Sends each call of a `tilelang.jit` kernel to `answer` meanwhile."""
    token = _LISTENER.set((chip, answer))
    try:
        with patch.object(importlib.import_module("tilelang.jit"), "compile", _deferred):
            yield
    finally:
        _LISTENER.reset(token)


def _deferred(function: Any, **options: Any) -> Callable[..., Any]:
    """Stands for a compiled kernel. Libraries cache it, so each call looks up the listener."""
    kept = {name: options.get(name) for name in _OPTIONS}

    def call(*arguments: Any) -> Any:
        chip, answer = _LISTENER.get()
        return answer(Call(function, kept, chip, list(arguments)))

    return call
