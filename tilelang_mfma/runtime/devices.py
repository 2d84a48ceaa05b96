"""The GPUs of this machine, and the way between their memory and the simulator's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch


def local_chips() -> tuple[str, ...]:
    """The AMD GPUs that torch can use, as `gfx942` and the like. The current one comes first."""
    if torch.version.hip is None or not torch.cuda.is_available():
        return ()
    indices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    names = (torch.cuda.get_device_properties(index).gcnArchName for index in indices)
    return tuple(dict.fromkeys(name.partition(":")[0] for name in names))


def has_gpu() -> bool:
    """Whether there is an accelerator of any make."""
    npu = getattr(torch, "npu", None)
    others = torch.backends.mps.is_available() or (npu is not None and npu.is_available())
    return torch.cuda.is_available() or others


def byte_view(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's memory from its first element to its last, gaps included. Not a copy."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    size = (last + 1) * tensor.element_size()
    return _over(tensor.untyped_storage(), torch.uint8, start, (size,), (1,)).numpy()


@contextlib.contextmanager
def staged(values: Sequence[Any], device: str) -> Iterator[list[Any]]:
    """The values with every tensor on `device`; what is written to them there is copied back.

    Whole storages move, so that strides survive and tensors that overlap still do.
    """
    moved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.device.type == device:
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in moved:
            copy = torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
            moved[storage.data_ptr()] = storage, copy
        copy = moved[storage.data_ptr()][1]
        return _over(copy, value.dtype, int(value.storage_offset()), value.shape, value.stride())

    yield [move(value) for value in values]
    for storage, copy in moved.values():
        storage.copy_(copy)


def _over(
    storage: Any, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
