"""Records the allocations, torch operators and launches of one call, to repeat on other tensors.

A recording is a list of steps over a list of tensors, its slots. The call's own tensors fill the
first slots, and allocations and steps fill the rest. A view is no step unless something needs it,
and then a chain of views is one `as_strided`. A launch on a GPU needs only addresses, so the
workspaces that only launches use share one allocation.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from tilelang_mfma.ops import launching
from tilelang_mfma.runtime.devices import span_of
from tilelang_mfma.runtime.launcher import Address, Launcher

Slots = list[Any]
Step = Callable[[Slots], Any]
Allocation = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]
"""A slot, and its tensor's shape, strides, dtype and device."""

CONSTANTS = frozenset(
    {type(None), bool, int, float, str, torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
"""The types of immutable values that hold no tensor."""
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_POOL_ALIGNMENT = 512
"""In bytes. It is what torch's own allocator gives on a GPU."""


@dataclasses.dataclass(frozen=True)
class Recording:
    slots: int
    allocations: Sequence[Allocation]
    steps: Sequence[Step]
    result: Step

    def repeat(self, tensors: list[Tensor]) -> Any:
        slots = tensors + [None] * (self.slots - len(tensors))
        for slot, shape, strides, dtype, device in self.allocations:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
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
        self._allocated: list[int] = []
        self._needed: set[int] = set()
        """The slots that must hold tensors. Of any other, a launch needs at most the address."""
        self._addresses: list[list[Address]] = []
        """Those of each launch on a GPU."""
        self._is_repeatable = True
        for tensor in tensors:
            self._add_slot(tensor)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        made = tree_leaves(result)
        if torch.Tag.inplace_view in function.tags or not all(isinstance(x, Tensor) for x in made):
            self._is_repeatable = False
        elif function.overloadpacket.__name__ in _ALLOCATIONS:
            self._allocated.append(self._add_slot(result))
        elif not function._schema.is_mutable and all(_is_view(x, args[0]) for x in made):
            self._bases |= {id(x): (x, self._base_of(args[0])) for x in made}
        else:
            self._add_operator(function, args, kwargs, made)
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
        if not self._is_repeatable:
            return None
        needed = {slot: self._slots[slot] for slot in self._allocated if slot in self._needed}
        allocations = [
            (s, tuple(x.shape), x.stride(), x.dtype, x.device) for s, x in needed.items()
        ]
        allocations += self._pooled_workspaces()
        return Recording(len(self._slots), allocations, self._steps, getter)

    def _pooled_workspaces(self) -> list[Allocation]:
        """Gives one allocation for all that only launches use, and moves their addresses there."""
        addressed = {slot for addresses in self._addresses for slot, _ in addresses}
        workspaces = sorted(addressed.intersection(self._allocated) - self._needed)
        if not workspaces:
            return []
        pool, starts, size = workspaces[0], {}, 0
        for slot in workspaces:
            starts[slot] = size
            size += (span_of(self._slots[slot]) // _POOL_ALIGNMENT + 1) * _POOL_ALIGNMENT
        for addresses in self._addresses:
            addresses[:] = [
                (pool, starts[s] + at) if s in starts else (s, at) for s, at in addresses
            ]
        return [(pool, (size,), (1,), torch.uint8, self._slots[pool].device)]

    def _add_operator(self, function: Any, args: Any, kwargs: Any, made: Sequence[Tensor]) -> None:
        arguments = self._getter(args)
        options = {name: self._getter(value) for name, value in kwargs.items()}
        places = slice(len(self._slots), len(self._slots) + len(made))

        def call(slots: Slots) -> None:
            result = function(*arguments(slots), **{k: get(slots) for k, get in options.items()})
            slots[places] = [result] if isinstance(result, Tensor) else result

        self._steps.append(call)
        for tensor in made:
            self._add_slot(tensor)

    def _add_launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        launcher = getattr(kernel, "torch_function", None)
        if isinstance(launcher, Launcher) and (queue := launcher.bound(arguments)):
            addresses = [self._address_of(x) for x in arguments if isinstance(x, Tensor)]
            self._addresses.append(addresses)
            self._steps.append(functools.partial(queue, addresses))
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

    def _address_of(self, tensor: Tensor) -> Address:
        base = self._slots[slot := self._base_of(tensor)]
        return slot, (tensor.storage_offset() - base.storage_offset()) * tensor.itemsize

    def _slot_of(self, tensor: Tensor) -> int:
        """Returns a slot whose tensor is this very view, and adds a step for it if need be."""
        base = self._slots[slot := self._base_of(tensor)]
        self._needed.add(slot)
        dtype, shape, strides = tensor.dtype, tuple(tensor.shape), tensor.stride()
        offset = tensor.storage_offset() - base.storage_offset()
        if (dtype, shape, strides, offset) == (base.dtype, base.shape, base.stride(), 0):
            return slot
        place = self._add_slot(tensor)

        def view(slots: Slots) -> None:
            base = slots[slot]
            made = base.as_strided(shape, strides, base.storage_offset() + offset)
            slots[place] = made if made.dtype is dtype else made.view(dtype)

        self._steps.append(view)
        return place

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
