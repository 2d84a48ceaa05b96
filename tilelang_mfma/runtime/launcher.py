"""A call on a GPU: the simulator's checks and outputs, around TileLang's compiled host code."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi
from tilelang.jit.adapter.base import BaseKernelAdapter

from . import devices
from .arguments import ALIGNED_COPY, WORKSPACE
from .expressions import convert, variables
from .signature import Parameter, Signature, Sizes

_MOST_FORMS = 1024
_ROCM = tvm_ffi.DLDeviceType.kDLROCM


@dataclass(frozen=True)
class _Form:
    """What is the same for all calls whose tensors differ only in where they start."""

    device: torch.device
    has_tensors: bool
    restrided: Mapping[int, Sizes]
    """By position among the inputs."""
    outputs: Mapping[int, Sizes]
    """By position among the parameters, in that order."""


_CALL: ContextVar[tuple[torch.device, list[Any]]] = ContextVar("call")
"""The device of the call in progress, and the values that must live until it is queued."""


class Launcher:
    def __init__(self, signature: Signature, chip: str, host: Callable[..., Any]) -> None:
        """`host` takes a value for each parameter, outputs included."""
        self.signature, self._chip, self._host = signature, chip, host
        self._forms: dict[tuple[Any, ...], _Form] = {}
        sizes = (n for p in signature.parameters for n in (*(p.shape or ()), *p.strides))
        sizing = {var for size in sizes for var in variables(size)}
        self._gives_a_size = [p.var in sizing for p in signature.inputs]

    def __call__(self, *inputs: Any) -> Any:
        signature = self.signature
        signature.check_count(inputs)
        values = list(map(self._taken, signature.inputs, inputs))
        key = tuple(map(_outline, values, self._gives_a_size))
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._form(values)
        values = signature.overlaps.resolved(values)
        for position, sizes in form.restrided.items():
            values[position] = values[position].as_strided(*sizes)
        for index, sizes in form.outputs.items():
            dtype = signature.parameters[index].torch_dtype
            values.insert(index, torch.empty_strided(*sizes, dtype=dtype, device=form.device))
        arguments = list(map(_passed, signature.parameters, values))
        token = _CALL.set((form.device, values))
        try:
            with _on_its_device(form.device), _on_its_stream(form):
                self._host(*arguments)
        finally:
            _CALL.reset(token)
        return signature.returned(values)

    def _taken(self, parameter: Parameter, value: Any) -> Any:
        if parameter.is_scalar:
            return self.signature.scalar(parameter, value)
        is_foreign = not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__")
        return torch.from_dlpack(value) if is_foreign else value

    def _form(self, values: Sequence[Any]) -> _Form:
        signature = self.signature
        values = [
            None if parameter.shape is None and isinstance(value, ctypes.c_void_p) else value
            for parameter, value in zip(signature.inputs, values, strict=True)
        ]
        scope = signature.check(values, ("cuda", "cpu"))
        places = (value.device for value in values if isinstance(value, torch.Tensor))
        device = next(places, None) or BaseKernelAdapter.get_current_device_functor()()
        if tvm_ffi.from_dlpack(torch.empty(0, device=device)).device.dlpack_device_type() != _ROCM:
            signature.check(values, ("cuda",))
        if device.type == "cuda" and (chip := devices.chip_of(device.index)) != self._chip:
            raise ValueError(
                f"{signature.name} is compiled for {self._chip}, but {device} is a {chip}: "
                f"move the tensors, or compile it for {chip}"
            )
        outputs = {i: signature.sizes(signature.parameters[i], scope) for i in signature.outputs}
        given = zip(signature.inputs, values, strict=True)
        has_tensors = bool(outputs) or any(p.shape is not None and x is not None for p, x in given)
        restrided = signature.restrided(values, scope)
        return _Form(device, has_tensors, restrided, dict(sorted(outputs.items())))


def _outline(value: Any, gives_a_size: bool) -> Any:
    if isinstance(value, torch.Tensor):
        is_plain = value.layout is torch.strided and not value.is_neg()
        return value.dtype, value.device, value.shape, is_plain and value.stride()
    return value if gives_a_size else type(value)


def _passed(parameter: Parameter, value: Any) -> Any:
    if parameter.shape is not None:
        return value
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return convert(value, "int64") if parameter.dtype == "uint64" else value


def _on_its_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Host code switches to its tensors' device, and would stay there."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return contextlib.nullcontext() if is_current else torch.cuda.device(device)


def _on_its_stream(form: _Form) -> contextlib.AbstractContextManager[Any]:
    """Host code learns of the stream from a tensor, but not from a bare pointer."""
    if form.has_tensors or form.device.type != "cuda":
        return contextlib.nullcontext()
    stream = torch.cuda.current_stream(form.device).cuda_stream
    return tvm_ffi.use_raw_stream(tvm_ffi.Device(_ROCM, form.device.index), stream)


def _lent(memory: torch.Tensor) -> ctypes.c_void_p:
    """torch reuses it only for work that is queued on this stream after the call's."""
    _CALL.get()[1].append(memory)
    return ctypes.c_void_p(memory.data_ptr())


@tvm_ffi.register_global_func(WORKSPACE, override=True)
def _workspace(size: int) -> ctypes.c_void_p:
    return _lent(torch.empty(size, dtype=torch.uint8, device=_CALL.get()[0]))


@tvm_ffi.register_global_func(ALIGNED_COPY, override=True)
def _aligned_copy(address: ctypes.c_void_p) -> ctypes.c_void_p:
    tensors = (value for value in _CALL.get()[1] if isinstance(value, torch.Tensor))
    spans = (devices.bytes_of(tensor) for tensor in tensors if tensor.data_ptr() == address.value)
    return _lent(max(spans, key=len).clone())
