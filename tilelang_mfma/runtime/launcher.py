"""Calls a kernel on a GPU: checks the arguments, makes the outputs and runs the host code."""

from __future__ import annotations

import contextlib
import ctypes
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import tvm_ffi
from tilelang.jit.adapter.base import BaseKernelAdapter

from tilelang_mfma.arch import ALIGNMENT

from . import devices, dlpack
from .arguments import ALIGNED_COPY, WORKSPACE
from .dlpack import TensorMetadata
from .expressions import convert, variables
from .signature import Parameter, Signature, Sizes

_MOST_FORMS = 1024
_MOST_ADDRESSES = 256
_ROCM = tvm_ffi.DLDeviceType.kDLROCM
_NOTHING = contextlib.nullcontext()

Address = tuple[int, int]
"""A tensor's place in some list, and a number of bytes past that tensor's start."""


@dataclass(frozen=True)
class _CallForm:
    """What is cached for all calls whose tensors differ only in their addresses."""

    device: torch.device
    gpu: tvm_ffi.Device
    """`device`, as host code knows it."""
    stream: Callable[[], int]
    """Returns torch's current stream on that device."""
    metadata: Sequence[TensorMetadata | None]
    """One for each parameter, and None unless it is given a tensor with a shape."""
    outputs: Mapping[int, Sizes]
    """Each output's shape and strides, in the order of its position among the parameters."""
    accepted: set[tuple[int, ...]] = field(default_factory=set)
    """The tensors' addresses in earlier calls that passed the overlap check with no copy."""


_CALL: ContextVar[tuple[torch.device, list[Any]]] = ContextVar("call")
"""The device of the call in progress, and the values that must live until it is queued."""


class Launcher:
    def __init__(self, signature: Signature, chip: str, host: Callable[..., Any]) -> None:
        """`host` takes a value for each parameter, outputs included."""
        self.signature, self._chip, self._host = signature, chip, host
        self._forms: dict[tuple[Any, ...], _CallForm] = {}
        sizes = (n for p in signature.parameters for n in (*(p.shape or ()), *p.strides))
        sizing = {var for size in sizes for var in variables(size)}
        self._scalars = {p for p in signature.inputs if p.is_scalar}
        self._sizing = {p for p in self._scalars if p.var in sizing}

    def __call__(self, *inputs: Any) -> Any:
        signature = self.signature
        signature.check_count(inputs)
        values, key = self._normalized(inputs)
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._form(values)
        values = self._resolved(form, values)
        for index, sizes in form.outputs.items():
            dtype = signature.parameters[index].torch_dtype
            values.insert(index, torch.empty_strided(*sizes, dtype=dtype, device=form.device))
        self._queue(form, map(_host_argument, signature.parameters, values, form.metadata), values)
        return signature.returned(values)

    def bound(self, inputs: Sequence[Any]) -> Callable[[Sequence[Address], list[Any]], None] | None:
        """Returns a function that repeats a call at other addresses, and checks nothing.

        It takes an address for each tensor among the inputs, and the list that those refer to. The
        caller vouches that they are aligned, and that whatever is written overlaps as it did.
        There is no such function unless this very call has passed, with no copy and no output.
        """
        values, key = self._normalized(inputs)
        form, addresses = self._forms.get(key), _addresses(values)
        if form is None or form.outputs or addresses not in form.accepted:
            return None
        tensors = [
            (i, form.metadata[i]) for i, x in enumerate(values) if isinstance(x, torch.Tensor)
        ]
        if any(at % ALIGNMENT for at in addresses) or any(each is None for _, each in tensors):
            return None
        template = list(map(_host_argument, self.signature.parameters, values, form.metadata))

        def queue(addresses: Sequence[Address], owners: list[Any]) -> None:
            arguments = template.copy()
            for (place, metadata), (owner, offset) in zip(tensors, addresses):  # noqa: B905
                arguments[place] = dlpack.described(owners[owner].data_ptr() + offset, metadata)
            self._queue(form, arguments, [])

        return queue

    def _queue(self, form: _CallForm, arguments: Iterable[Any], values: list[Any]) -> None:
        """Runs the host code, on torch's current stream of the form's device."""
        token = _CALL.set((form.device, values))
        try:
            with _on_its_device(form.device), tvm_ffi.use_raw_stream(form.gpu, form.stream()):
                self._host(*arguments)
        finally:
            _CALL.reset(token)

    def _normalized(self, inputs: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """Converts scalars and other libraries' tensors, and gives the key of the call's form."""
        values, key = list(inputs), list[Any]()
        for index, parameter in enumerate(self.signature.inputs):
            value = values[index]
            if parameter in self._scalars:
                value = values[index] = self.signature.scalar(parameter, value)
                key.append(value if parameter in self._sizing else None)
                continue
            if not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__"):
                value = values[index] = torch.from_dlpack(value)
            if isinstance(value, torch.Tensor):
                is_plain = value.layout is torch.strided and not value.is_neg()
                key += value.dtype, value.device, value.shape, is_plain and value.stride()
            else:
                key.append(type(value))
        return values, tuple(key)

    def _resolved(self, form: _CallForm, values: list[Any]) -> list[Any]:
        if (addresses := _addresses(values)) in form.accepted:
            return values
        resolved = self.signature.overlaps.resolved(values)
        if len(form.accepted) >= _MOST_ADDRESSES:
            form.accepted.clear()
        if all(map(operator.is_, resolved, values)):
            form.accepted.add(addresses)
        return resolved

    def _form(self, values: Sequence[Any]) -> _CallForm:
        signature = self.signature
        values = [
            None if parameter.shape is None and isinstance(value, ctypes.c_void_p) else value
            for parameter, value in zip(signature.inputs, values, strict=True)
        ]
        scope = signature.check(values, ("cuda", "cpu"))
        places = (value.device for value in values if isinstance(value, torch.Tensor))
        device = next(places, None) or BaseKernelAdapter.get_current_device_functor()()
        with _on_its_device(device):
            place = dlpack.device_of(device)
        if place[0] != _ROCM:
            signature.check(values, ("cuda",))
        if device.type == "cuda" and (chip := devices.chip_of(device.index)) != self._chip:
            raise ValueError(
                f"{signature.name} is compiled for {self._chip}, but {device} is a {chip}: "
                f"move the tensors, or compile it for {chip}"
            )
        absent = {p for p, value in zip(signature.inputs, values, strict=True) if value is None}
        sizes = {
            index: signature.sizes(parameter, scope)
            for index, parameter in enumerate(signature.parameters)
            if parameter.shape is not None and parameter not in absent
        }
        metadata = [
            TensorMetadata(place, p.dlpack_dtype, *map(tuple, sizes[i])) if i in sizes else None
            for i, p in enumerate(signature.parameters)
        ]
        outputs = {index: sizes[index] for index in sorted(signature.outputs)}
        stream = BaseKernelAdapter.get_current_stream_functor(torch.device("cuda", place[1]))
        return _CallForm(device, tvm_ffi.Device(*place), stream, metadata, outputs)


def _addresses(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple([value.data_ptr() for value in values if isinstance(value, torch.Tensor)])


def _host_argument(parameter: Parameter, value: Any, metadata: TensorMetadata | None) -> Any:
    if metadata is not None:
        return dlpack.described(value.data_ptr(), metadata)
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    is_wide = parameter.is_scalar and parameter.dtype == "uint64"
    return convert(value, "int64") if is_wide else value


def _on_its_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes the device current for the call. Host code would switch to it, and stay there."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return _NOTHING if is_current else torch.cuda.device(device)


def _kept_alive(memory: torch.Tensor) -> ctypes.c_void_p:
    """Keeps memory alive until the call is queued, and returns its address.

    torch then reuses it only for work that is queued later on this stream.
    """
    _CALL.get()[1].append(memory)
    return ctypes.c_void_p(memory.data_ptr())


@tvm_ffi.register_global_func(WORKSPACE, override=True)
def _workspace(size: int) -> ctypes.c_void_p:
    return _kept_alive(torch.empty(size, dtype=torch.uint8, device=_CALL.get()[0]))


@tvm_ffi.register_global_func(ALIGNED_COPY, override=True)
def _aligned_copy(address: ctypes.c_void_p) -> ctypes.c_void_p:
    tensors = (value for value in _CALL.get()[1] if isinstance(value, torch.Tensor))
    spans = (devices.bytes_of(tensor) for tensor in tensors if tensor.data_ptr() == address.value)
    return _kept_alive(max(spans, key=len).clone())
