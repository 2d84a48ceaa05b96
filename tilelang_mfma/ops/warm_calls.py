"""Makes a warm call cheap, by repeating an earlier call of the same form.

A call's form is all of it but its tensors' values and addresses. An operator never reads those on
the host, so its checks, its choice of kernel and its workspaces are the same for all calls of one
form. The first such call runs as written, the second is recorded, and the rest repeat that.

A call is repeated only if nothing could tell: its tensors are plain, and no compiler, tracer,
transform, mode or profiler is active.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilelang_mfma.ops import launching
from tilelang_mfma.ops.recording import CONSTANTS, Recording, record

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_FORMS = 4096
_WIDEST_LOAD = 16
"""In bytes. A form includes each tensor's alignment up to this."""
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_RECORDINGS: dict[Hashable, Recording | None] = {}
"""By form. None stands for a call that cannot be repeated."""
_SEEN: set[Hashable] = set()
"""The forms that have been called once. Recording a form that never returns would be a waste."""


def recorded(function: Function, observable: Callable[..., Any] | None = None) -> Function:
    """Wraps an operator, or a part of one, so that its warm calls are repeated.

    The function must depend only on its arguments and `launching.circumstances`, and write to no
    argument. An argument that is not a tensor, a constant or a sequence needs a method `contents`,
    which returns all that the function reads of it: a key, and values that are like arguments. A
    result may also be a dataclass.

    Args:
        observable: Takes the function's place in a call that something could observe.
    """
    observable = observable or function

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return observable(*args, **kwargs)
        if launching.is_holding_back() or is_observed():
            return (function if launching.current_recorder() else observable)(*args, **kwargs)
        parts: list[Any] = [function, *kwargs]
        tensors: list[Tensor] = []
        if not (_describe((*args, *kwargs.values()), parts, tensors) and tensors):
            return observable(*args, **kwargs)
        form: Hashable = *parts, launching.circumstances(tensors[0])
        recording = _RECORDINGS.get(form) or _RECORDINGS.get(form := _with_twins(form, tensors))
        if recording:
            return recording.repeat(tensors)
        if any(tensor.is_meta for tensor in tensors):
            return observable(*args, **kwargs)
        return _run_cold(functools.partial(function, *args, **kwargs), form, tensors)

    return wrapping(function, call)


def wrapping(function: Function, wrapper: Callable[..., Any]) -> Function:
    """Does what `functools.wraps` does, and gives the wrapper a code object of its own.

    Dynamo limits the compilations of each code object, so wrappers must not share one.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.update_wrapper(wrapper, function))


def forget() -> None:
    """Drops every recording."""
    _RECORDINGS.clear()
    _SEEN.clear()


def is_observed() -> bool:
    """Whether a mode, transform, tracer or profiler would miss a call that skips the dispatcher."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or torch._C._autograd._profiler_enabled()
    )


def _describe(values: Iterable[Any], parts: list[Any], tensors: list[Tensor]) -> bool:
    """Adds the values' form to `parts`, and their tensors to `tensors`.

    Returns False if a value has no form.
    """
    for value in values:
        if (kind := type(value)) in CONSTANTS:
            parts += kind, value
        elif kind in _PLAIN:
            try:
                parts += (
                    value.dtype,
                    value.device,
                    value.shape,
                    value.stride(),
                    value.data_ptr() % _WIDEST_LOAD,
                    value.requires_grad and torch.is_grad_enabled(),
                )
            except RuntimeError:  # It is sparse or nested, or has no memory.
                return False
            if value.is_neg():
                return False
            tensors.append(value)
        elif kind is tuple or kind is list or hasattr(kind, "contents"):
            key, items = (len(value), value) if kind is tuple or kind is list else value.contents()
            parts += kind, key
            if not _describe(items, parts, tensors):
                return False
        else:
            return False
    return True


def _with_twins(form: Hashable, tensors: list[Tensor]) -> Hashable:
    """Adds which arguments are one tensor, if any are: their recording suits no other call."""
    ids = list(map(id, tensors))
    return (form, *map(ids.index, ids)) if len(set(ids)) < len(ids) else form


def _run_cold(run: Callable[[], Any], form: Hashable, tensors: list[Tensor]) -> Any:
    if form in _SEEN and form not in _RECORDINGS:
        result, _RECORDINGS[form] = record(run, tensors)
        return result
    if len(_SEEN) >= _MOST_FORMS:
        forget()
    result = run()
    _SEEN.add(form)
    return result
