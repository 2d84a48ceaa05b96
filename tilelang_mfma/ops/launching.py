"""Compiles an operator's function when it is first needed, and calls it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import tilelang
import torch

from tilelang_mfma.arch import Arch
from tilelang_mfma.ops.checks import autocast_dtype, dtype_name
from tilelang_mfma.runtime.devices import product_holding
from tilelang_mfma.seams.backend import automatic_arch, enabled

Call = tuple[Any, Sequence[Any]]
"""A compiled function and its arguments."""


class Recorder(Protocol):
    """Makes, and takes note of, the calls that torch's dispatcher does not see."""

    def launch(self, kernel: Any, arguments: Sequence[Any]) -> None: ...

    def differentiate(
        self, node: Any, function: Callable[..., Any], inputs: Sequence[Any]
    ) -> Any: ...


_HELD_BACK: ContextVar[list[Call] | None] = ContextVar("calls", default=None)
_COMPUTE_UNITS: ContextVar[int | None] = ContextVar("compute units", default=None)
"""What `call_of` puts in place of the device's own."""
_RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def arch_for(tensor: torch.Tensor) -> Arch:
    """Gives the tensor's GPU if we serve it, or else the machine's or the one to simulate."""
    return (product_holding(tensor) or automatic_arch()).with_compute_units(_COMPUTE_UNITS.get())


def circumstances(tensor: torch.Tensor) -> Hashable:
    """Gives all that decides what a call launches, besides its arguments.

    That is the source of its kernels, torch's modes, and the chip if the tensor is not on it.
    """
    casts = torch._C._is_any_autocast_enabled() and autocast_dtype(tensor.device.type)
    modes = casts, torch.are_deterministic_algorithms_enabled()
    if tensor.is_cuda and _is_served(tensor.get_device()):
        return compiled, modes
    arch = automatic_arch()
    return compiled, modes, arch.name, arch.compute_units


@functools.cache
def _is_served(index: int) -> bool:
    return product_holding(torch.empty(0, device=index)) is not None


def dtype_of(tensor: torch.Tensor) -> str:
    return dtype_name(tensor.dtype)


@functools.cache
def compiled(
    chip: str, compute_units: int, factory: Callable[..., Any], *parameters: Hashable
) -> Any:
    target = {"kind": "hip", "mcpu": chip, "compute_units": compute_units}
    with enabled():
        return tilelang.compile(factory(*parameters), target=target)


def launch(factory: Callable[..., Any], parameters: Sequence[Hashable], *arguments: Any) -> None:
    """Calls `factory(*parameters)`, compiled for the GPU of the first argument."""
    arch = arch_for(arguments[0])
    kernel = compiled(arch.name, arch.compute_units, factory, *parameters)
    if (calls := _HELD_BACK.get()) is not None:
        calls.append((kernel, arguments))
    elif recorder := _RECORDER.get():
        recorder.launch(kernel, arguments)
    else:
        kernel(*arguments)


@contextlib.contextmanager
def recorded_by(recorder: Recorder | None) -> Iterator[None]:
    token = _RECORDER.set(recorder)
    try:
        yield
    finally:
        _RECORDER.reset(token)


def current_recorder() -> Recorder | None:
    return _RECORDER.get()


def is_holding_back() -> bool:
    return _HELD_BACK.get() is not None


def preset(result: torch.Tensor, value: float) -> None:
    """Fills a result that a launch writes only in part. For `call_of` it stays untouched."""
    if not is_holding_back():
        result.fill_(value)


def is_operator(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).startswith(f"{__package__}.")


def call_of(
    operator: Callable[..., Any], inputs: Sequence[Any], compute_units: int | None = None
) -> Call:
    """Returns the one function that the operator would call, and its arguments, unrun.

    It is picked and compiled for `compute_units`, if that is given.
    """
    holding, counting = _HELD_BACK.set(calls := list[Call]()), _COMPUTE_UNITS.set(compute_units)
    try:
        with torch.no_grad():
            operator(*inputs)
    finally:
        _HELD_BACK.reset(holding)
        _COMPUTE_UNITS.reset(counting)
    if not calls:
        raise ValueError(
            "with these inputs the operator launches nothing: give some that hold data"
        )
    (call,) = calls
    return call
