"""Compiles an operator's function when it is first needed, and calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import tilelang
import torch

from tilelang_mfma.arch import Arch, find_arch, get_arch
from tilelang_mfma.runtime.devices import chip_of
from tilelang_mfma.seams.backend import automatic_chip, enabled

Call = tuple[Any, Sequence[Any]]
"""A compiled function and its arguments."""

_HELD_BACK: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


def arch_for(tensor: torch.Tensor) -> Arch:
    """Gives the tensor's chip if we serve it, or else the machine's or the one to simulate."""
    on_amd = tensor.is_cuda and torch.version.hip is not None
    own = find_arch(chip_of(tensor.device.index)) if on_amd else None
    return own or get_arch(automatic_chip())


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@functools.cache
def compiled(chip: str, factory: Callable[..., Any], *parameters: Hashable) -> Any:
    with enabled():
        return tilelang.compile(factory(*parameters), target={"kind": "hip", "mcpu": chip})


def launch(factory: Callable[..., Any], parameters: Sequence[Hashable], *arguments: Any) -> None:
    """Calls `factory(*parameters)`, compiled for the chip of the first argument."""
    kernel = compiled(arch_for(arguments[0]).name, factory, *parameters)
    if (calls := _HELD_BACK.get()) is None:
        kernel(*arguments)
    else:
        calls.append((kernel, arguments))


def is_operator(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).startswith(f"{__package__}.")


def call_of(operator: Callable[..., Any], inputs: Sequence[Any]) -> Call:
    """Returns the one function that the operator would call, and its arguments, unrun."""
    token = _HELD_BACK.set(calls := list[Call]())
    try:
        with torch.no_grad():
            operator(*inputs)
    finally:
        _HELD_BACK.reset(token)
    if not calls:
        raise ValueError(
            "with these inputs the operator launches nothing: give some that hold data"
        )
    (call,) = calls
    return call
