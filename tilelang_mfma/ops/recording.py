"""Records the allocations, torch operators and launches of one call, to repeat on other tensors.

A recording is a list of steps over a list of tensors, its slots. The call's own tensors fill the
first slots, and a step appends those that it makes. A view is no step, unless something needs it:
a chain of views then becomes one `as_strided`, and a launch on a GPU needs only an address.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from tilelang_mfma.ops import launching
from tilelang_mfma.runtime.devices import span_of
from tilelang_mfma.runtime.launcher import Launcher

Slots = list[Tensor]
Step = Callable[[Slots], Any]

CONSTANTS = frozenset(
    {type(None), bool, int, float, str, torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
"""The types of immutable values that hold no tensor."""
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


@dataclasses.dataclass(frozen=True)
class Recording:
    steps: Sequence[Step]
    result: Step

    def repeat(self, slots: Slots) -> Any:
        for step in self.steps:
            step(slots)
        return self.result(slots)


def record(call: Callable[[], Any], tensors: Sequence[Tensor]) -> tuple[Any, Recording | None]:
    """Makes the call, and returns its result and recording.

    There is no recording if the call reads a tensor's value on the host, or uses a tensor that is
    neither among `tensors` nor made from them.
    """
    recorder = _Recorder(tensors)
    with launching.launching_through(recorder.launch):
        _push_mode(recorder)  # `with` would also set flags that all threads share.
        try:
            result = call()
        finally:
            _pop_mode()
    return result, recorder.finished(result)


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._steps: list[Step] = []
        self._slots: Slots = []
        self._bases: dict[int, tuple[Tensor, int]] = {}
        """By id: each known tensor, kept so that its id stays its own, and the slot it views."""
        self._is_repeatable = True
        for tensor in tensors:
            self._add_slot(tensor)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        made = tree_leaves(result)
        if torch.Tag.inplace_view in function.tags or not all(isinstance(x, Tensor) for x in made):
            self._is_repeatable = False
        elif function.overloadpacket.__name__ in _ALLOCATIONS:
            self._add_allocation(result)
        elif not function._schema.is_mutable and all(_is_view(x, args[0]) for x in made):
            self._bases |= {id(x): (x, self._base_of(args[0])) for x in made}
        else:
            self._add_operator(function, args, kwargs, result)
        return result

    def launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        _pop_mode()  # What the kernel's own host code asks of torch is no step.
        try:
            kernel(*arguments)
            self._add_launch(kernel, arguments)
        finally:
            _push_mode(self)

    def finished(self, result: Any) -> Recording | None:
        getter = self._getter(result)
        return Recording(self._steps, getter) if self._is_repeatable else None

    def _add_allocation(self, tensor: Tensor) -> None:
        if tensor.is_meta:  # It only describes a shape to a check.
            return
        shape, strides = tuple(tensor.shape), tensor.stride()
        dtype, device = tensor.dtype, tensor.device

        def allocate(slots: Slots) -> None:
            slots.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))

        self._steps.append(allocate)
        self._add_slot(tensor)

    def _add_operator(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        arguments, is_single = self._getter(args), isinstance(result, Tensor)
        options = {name: self._getter(value) for name, value in kwargs.items()}

        def call(slots: Slots) -> None:
            made = function(*arguments(slots), **{k: get(slots) for k, get in options.items()})
            slots += [made] if is_single else made

        self._steps.append(call)
        for tensor in [result] if is_single else result:
            self._add_slot(tensor)

    def _add_launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        launcher = getattr(kernel, "torch_function", None)
        if isinstance(launcher, Launcher) and (queue := launcher.bound(arguments)):
            places = [self._slot_at(x) for x in arguments if isinstance(x, Tensor)]
            self._steps.append(lambda slots: queue([slots[place] for place in places]))
        else:
            given = self._getter(tuple(arguments))
            self._steps.append(lambda slots: kernel(*given(slots)))

    def _getter(self, value: Any) -> Step:
        """Returns the function that finds or builds this value's counterpart in a repeat."""
        kind = type(value)
        if isinstance(value, Tensor):
            return itemgetter(self._slot_of(value))
        if kind in (tuple, list):
            items = list(map(self._getter, value))
            return lambda slots: kind([get(slots) for get in items])
        if dataclasses.is_dataclass(kind):
            fields = self._getter([getattr(value, f.name) for f in dataclasses.fields(kind)])
            return lambda slots: kind(*fields(slots))
        self._is_repeatable &= kind in CONSTANTS
        return lambda _: value

    def _slot_at(self, tensor: Tensor) -> int:
        """Returns a slot whose tensor starts where this one does, and is no shorter."""
        base = self._slots[slot := self._base_of(tensor)]
        covers = base.storage_offset() == tensor.storage_offset()
        return slot if covers and span_of(base) >= span_of(tensor) else self._slot_of(tensor)

    def _slot_of(self, tensor: Tensor) -> int:
        """Returns a slot whose tensor is this very view, and adds a step for it if need be."""
        base = self._slots[slot := self._base_of(tensor)]
        dtype, shape, strides = tensor.dtype, tuple(tensor.shape), tensor.stride()
        offset = tensor.storage_offset() - base.storage_offset()
        if (dtype, shape, strides, offset) == (base.dtype, base.shape, base.stride(), 0):
            return slot

        def view(slots: Slots) -> None:
            base = slots[slot]
            made = base.as_strided(shape, strides, base.storage_offset() + offset)
            slots.append(made if made.dtype is dtype else made.view(dtype))

        self._steps.append(view)
        return self._add_slot(tensor)

    def _base_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._bases:
            self._is_repeatable = False
            self._add_slot(tensor)
        return self._bases[id(tensor)][1]

    def _add_slot(self, tensor: Tensor) -> int:
        self._bases[id(tensor)] = tensor, (slot := len(self._slots))
        self._slots.append(tensor)
        return slot


def _is_view(tensor: Tensor, base: Any) -> bool:
    """Whether it has the base's memory and size of element. `reshape` and `to` may copy."""
    is_shared = isinstance(base, Tensor) and tensor.untyped_storage() is base.untyped_storage()
    return is_shared and tensor.itemsize == base.itemsize
