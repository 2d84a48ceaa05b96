"""Finds this machine's GPUs, and copies tensors between them and the simulator."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tilelang_mfma.arch import Arch, find_arch

_KEPT_ALIGNMENT = 256
_ASSUMED: ContextVar[tuple[str, ...] | None] = ContextVar("chips", default=None)


def local_chips() -> tuple[str, ...]:
    """Lists the AMD GPUs that torch can use, as `gfx942` and the like, the current one first."""
    if (assumed := _ASSUMED.get()) is not None:
        return assumed
    return tuple(dict.fromkeys(map(chip_of, _indices())))


def local_product(chip: str) -> Arch | None:
    """Describes the current GPU if it is this chip, or else the first that is."""
    products = map(_product_of, _indices() if _ASSUMED.get() is None else ())
    return next((arch for arch in products if arch and arch.name == chip), None)


def product_holding(tensor: torch.Tensor) -> Arch | None:
    """Describes a tensor's GPU, if it is on one that we serve."""
    on_amd = tensor.is_cuda and torch.version.hip is not None
    return _product_of(tensor.device.index) if on_amd else None


def _indices() -> list[int]:
    if torch.version.hip is None or not torch.cuda.is_available():
        return []
    return [torch.cuda.current_device(), *range(torch.cuda.device_count())]


def _product_of(index: int) -> Arch | None:
    properties = torch.cuda.get_device_properties(index)
    return _product(properties.gcnArchName, properties.multi_processor_count)


@functools.cache
def _product(mcpu: str, compute_units: int) -> Arch | None:
    arch = find_arch(mcpu)
    return arch and arch.with_compute_units(compute_units)


@contextlib.contextmanager
def assuming(chips: tuple[str, ...] | None) -> Iterator[None]:
    """Makes `local_chips` return these chips within the block, with no GPU asked for anything.

    With None, torch is asked as usual.
    """
    token = _ASSUMED.set(chips)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def chip_of(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]


def has_gpu() -> bool:
    """Whether there is an accelerator of any make."""
    npu = getattr(torch, "npu", None)
    others = torch.backends.mps.is_available() or (npu is not None and npu.is_available())
    return torch.cuda.is_available() or others


def byte_view(tensor: torch.Tensor) -> np.ndarray:
    """Returns `bytes_of` a CPU tensor, as a NumPy array.

    `Tensor.numpy` would forbid resizing the storage ever after, which FSDP does to free a weight.
    """
    if not tensor.numel():
        return np.empty(0, np.uint8)
    span = bytes_of(tensor)
    if (storage := span.untyped_storage()).device.type != "cpu":
        raise TypeError(f"a tensor on {storage.device} has no bytes to read here: use .cpu()")
    address = storage.data_ptr() + span.storage_offset()
    interface = {"version": 3, "data": (address, False), "typestr": "|u1", "shape": (len(span),)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=storage))


def span_of(tensor: torch.Tensor) -> int:
    """Counts the bytes from a tensor's first element to its last, gaps included."""
    if tensor.is_contiguous():  # As every empty tensor is.
        return tensor.nbytes
    last = sum(map(operator.mul, tensor.shape, strides := tensor.stride())) - sum(strides)
    return (last + 1) * tensor.element_size()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor's memory as bytes, from its first element to its last, gaps included."""
    return _over(
        tensor.untyped_storage(), torch.uint8, _offset_of(tensor), (span_of(tensor),), (1,)
    )


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor, and keeps its strides."""
    memory = bytes_of(tensor).clone().untyped_storage()
    return _over(memory, tensor.dtype, 0, tensor.shape, tensor.stride())


def copies(values: Sequence[Any], device: str) -> list[Any]:
    """Copies each tensor among the values to `device`.

    Of each storage, the stretch that its tensors span is copied. So strides and alignment survive,
    and tensors that overlap still do.
    """
    groups = defaultdict[int, list[torch.Tensor]](list)
    for tensor in (value for value in values if isinstance(value, torch.Tensor) and value.numel()):
        groups[tensor.untyped_storage().data_ptr()].append(tensor)
    stretches = {address: _stretch(group, device) for address, group in groups.items()}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        sizes = tensor.shape, tensor.stride()
        if not tensor.numel():
            return torch.empty_strided(*sizes, dtype=tensor.dtype, device=device)
        start, memory = stretches[tensor.untyped_storage().data_ptr()]
        offset = (_offset_of(tensor) - start) // tensor.element_size()
        return _over(memory, tensor.dtype, offset, *sizes)

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in values]


def _stretch(tensors: Sequence[torch.Tensor], device: str) -> tuple[int, torch.UntypedStorage]:
    """Copies the bytes that tensors span in their one storage, and says where those start."""
    start = min(map(_offset_of, tensors)) // _KEPT_ALIGNMENT * _KEPT_ALIGNMENT
    end = max(_offset_of(tensor) + span_of(tensor) for tensor in tensors)
    storage = max((tensor.untyped_storage() for tensor in tensors), key=len)
    stretch = _over(storage, torch.uint8, start, (end - start,), (1,))
    return start, stretch.to(device, copy=True).untyped_storage()


@contextlib.contextmanager
def staged(values: Sequence[Any], device: str) -> Iterator[Sequence[Any]]:
    """Yields the values on `device`, and afterwards copies back any that had to be moved."""
    if all(value.device.type == device for value in values if isinstance(value, torch.Tensor)):
        yield values
        return
    moved = copies(values, device)
    yield moved
    for value, copy in zip(values, moved, strict=True):
        if isinstance(value, torch.Tensor) and value.numel():
            bytes_of(value).copy_(bytes_of(copy))


def _offset_of(tensor: torch.Tensor) -> int:
    """Counts the bytes of its storage that come before a tensor."""
    return int(tensor.storage_offset()) * tensor.element_size()


def _over(
    storage: Any, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
