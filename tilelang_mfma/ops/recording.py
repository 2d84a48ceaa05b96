"""Records the allocations, torch operators and launches of one call, to repeat on other tensors.

A recording is a list of steps over a list of values, its slots. The call's own tensors fill the
first slots. Constants, allocations and the steps' results fill the rest. A view is no step unless
something needs it, and then a chain of views is one `as_strided`. A launch on a GPU needs only
addresses, so the workspaces that only launches use share one allocation.

Whatever needs a gradient is repeated as it was written, so that autograd builds the same graph. An
operator is then one step: its `autograd.Function`, around a recording of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter, methodcaller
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
    constants: Slots
    """The slots after the call's own tensors, with None in those that are yet to be filled."""
    allocations: Sequence[Allocation]
    steps: Sequence[tuple[int, Step]]
    """Each with the slot for its result."""
    result: int

    def repeat(self, tensors: Sequence[Tensor]) -> Any:
        slots = [*tensors, *self.constants]
        for slot, shape, strides, dtype, device in self.allocations:
            slots[slot] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for slot, step in self.steps:
            slots[slot] = step(slots)
        return slots[self.result]


def record(call: Callable[[], Any], tensors: Sequence[Tensor]) -> tuple[Any, Recording | None]:
    """Makes the call, and returns its result and recording.

    There is no recording if the call reads a tensor's value on the host, or uses a tensor that is
    neither among `tensors` nor made from them.
    """
    recorder = _Recorder(tensors)
    with launching.recorded_by(recorder):
        _push_mode(recorder)  # `with` would also set flags that all threads share.
        try:
            result = call()
        finally:
            _pop_mode()
    return result, recorder.finished(result)


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._steps: list[tuple[int, Step]] = []
        self._slots: Slots = []
        self._bases: dict[int, tuple[Tensor, int]] = {}
        """By id: each known tensor, kept so that its id stays its own, and the slot it views."""
        self._allocated: list[int] = []
        self._needed: set[int] = set()
        """The slots that must hold tensors. Of any other, a launch needs at most the address."""
        self._addresses: list[list[Address]] = []
        """Those of each launch on a GPU."""
        self._is_repeatable = True
        self._given = len(tensors)
        for tensor in tensors:
            self._add_slot(tensor)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        made = tree_leaves(result)
        if torch.Tag.inplace_view in function.tags or not all(isinstance(x, Tensor) for x in made):
            self._is_repeatable = False
        elif function.overloadpacket.__name__ in _ALLOCATIONS:
            self._allocated.append(self._add_slot(result))
        elif not function._schema.is_mutable and all(_is_idle_view(x, args[0]) for x in made):
            self._bases |= {id(x): (x, self._base_of(args[0])) for x in made}
        else:
            self._add_operator(function, args, kwargs, result)
        return result

    def launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        with self._paused():  # What the kernel's own host code asks of torch is no step.
            kernel(*arguments)
            self._add_launch(kernel, arguments)

    def differentiate(self, node: Any, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Calls `function` inside an `autograd.Function`, whose last input makes its output."""
        tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor)]
        recording: Any = None

        def first() -> Any:
            nonlocal recording
            output, recording = record(functools.partial(function, *inputs), tensors)
            return output

        # The tensors are plain, so the checks for `torch.func` in Python's `apply` can be skipped.
        apply = super(torch.autograd.Function, node).apply  # type: ignore[misc]
        with self._paused():
            output = apply(*inputs, first)
        self._is_repeatable &= recording is not None
        arguments, given = self._getter(inputs), self._getter(tensors)

        def call(slots: Slots) -> Any:
            return apply(*arguments(slots), functools.partial(recording.repeat, given(slots)))

        self._add_results(call, output)
        return output

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        _pop_mode()
        try:
            with launching.recorded_by(None):
                yield
        finally:
            _push_mode(self)

    def finished(self, result: Any) -> Recording | None:
        returned = self._slot_for(result)
        if not self._is_repeatable:
            return None
        needed = {slot: self._slots[slot] for slot in self._allocated if slot in self._needed}
        allocations = [
            (s, tuple(x.shape), x.stride(), x.dtype, x.device) for s, x in needed.items()
        ]
        allocations += self._pooled_workspaces()
        constants = [None if isinstance(x, Tensor) else x for x in self._slots[self._given :]]
        return Recording(constants, allocations, self._steps, returned)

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

    def _add_operator(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        arguments, names, options = self._getter(args), list(kwargs), self._getter(kwargs.values())

        def call(slots: Slots) -> Any:
            return function(*arguments(slots), **dict(zip(names, options(slots), strict=True)))

        self._add_results(call, result)

    def _add_results(self, call: Step, result: Tensor | Sequence[Tensor]) -> None:
        if isinstance(result, Tensor):
            self._add_step(call, result)
            return
        slot = self._add_step(call)
        for index, tensor in enumerate(result):
            self._add_call(itemgetter(index), slot, tensor)

    def _add_launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        launcher = getattr(kernel, "torch_function", None)
        if isinstance(launcher, Launcher) and (queue := launcher.bound(arguments)):
            addresses = [self._address_of(x) for x in arguments if isinstance(x, Tensor)]
            self._addresses.append(addresses)
            self._add_step(functools.partial(queue, addresses))
        else:
            given = self._getter(arguments)
            self._add_step(lambda slots: kernel(*given(slots)))

    def _slot_for(self, value: Any) -> int:
        """Returns the slot that holds this value's counterpart, and adds the steps that make it."""
        kind = type(value)
        if isinstance(value, Tensor):
            return self._slot_of(value)
        is_sequence = kind in (tuple, list)
        if is_sequence and not CONSTANTS.issuperset(map(type, value)):
            items = self._getter(value)
            return self._add_step(lambda slots: kind(items(slots)))
        if dataclasses.is_dataclass(kind):
            fields = self._getter([getattr(value, f.name) for f in dataclasses.fields(kind)])
            return self._add_step(lambda slots: kind(*fields(slots)))
        self._is_repeatable &= is_sequence or kind in CONSTANTS
        self._slots.append(value)
        return len(self._slots) - 1

    def _getter(self, values: Iterable[Any]) -> Callable[[Slots], Sequence[Any]]:
        places = list(map(self._slot_for, values))
        return itemgetter(*places) if len(places) > 1 else lambda slots: [slots[i] for i in places]

    def _add_call(self, call: Callable[[Any], Any], slot: int, made: Tensor | None = None) -> int:
        return self._add_step(lambda slots: call(slots[slot]), made)

    def _add_step(self, step: Step, made: Tensor | None = None) -> int:
        """Adds a step, and returns the slot for its result, which in this call is `made`."""
        self._steps.append((len(self._slots), step))
        if made is None:
            self._slots.append(None)
        else:
            self._add_slot(made)
        return len(self._slots) - 1

    def _address_of(self, tensor: Tensor) -> Address:
        base = self._slots[slot := self._base_of(tensor)]
        return slot, (tensor.storage_offset() - base.storage_offset()) * tensor.itemsize

    def _slot_of(self, tensor: Tensor) -> int:
        """Returns a slot whose tensor is this very view, and adds the steps that make it."""
        base = self._slots[first := self._base_of(tensor)]
        dtype, shape, strides = tensor.dtype, tuple(tensor.shape), tensor.stride()
        offset = tensor.storage_offset() - base.storage_offset()
        is_whole = not offset and span_of(tensor) == span_of(base)
        if is_whole and first in self._allocated and first not in self._needed:
            base = self._slots[first] = tensor  # It is allocated in this shape from the start.
        self._needed.add(slot := first)
        if (shape, strides, offset) != (base.shape, base.stride(), 0):
            slot = self._add_step(functools.partial(_view, slot, shape, strides, offset))
        if dtype != base.dtype:
            slot = self._add_call(methodcaller("view", dtype), slot)
        if slot != first and not tensor._is_view():  # Autograd has stricter rules for a view.
            slot = self._add_call(Tensor.detach, slot)
        return slot

    def _base_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._bases:
            self._is_repeatable = False
            self._add_slot(tensor)
        return self._bases[id(tensor)][1]

    def _add_slot(self, tensor: Tensor) -> int:
        self._bases[id(tensor)] = tensor, (slot := len(self._slots))
        self._slots.append(tensor)
        return slot


def _is_idle_view(tensor: Tensor, base: Any) -> bool:
    """Whether it has the base's memory and size of element, and autograd has no part in it.

    `reshape` and `to` may copy.
    """
    is_shared = isinstance(base, Tensor) and tensor.untyped_storage() is base.untyped_storage()
    return is_shared and tensor.itemsize == base.itemsize and not needs_gradient([base])


def needs_gradient(values: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _view(slot: int, shape: Any, strides: Any, offset: int, slots: Slots) -> Tensor:
    base = slots[slot]
    return base.as_strided(shape, strides, base.storage_offset() + offset if offset else None)
