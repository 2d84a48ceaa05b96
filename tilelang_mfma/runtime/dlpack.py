"""Describes torch's tensors to TileLang's host code, the same way under every torch.

On ROCm, torch before 2.10 exports no float8 or float4, and gives an axis of size 1 a stride of 1.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

import torch
import tvm_ffi

_MOST_DESCRIPTIONS = 2**14
_CAPSULE_NAME = b"dltensor"
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(
    ("PyMem_RawMalloc", ctypes.pythonapi)
)
_FREE = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _Managed(ctypes.Structure):
    """DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


@dataclass(frozen=True, eq=False)
class TensorMetadata:
    """All that DLPack says of a tensor, except its address."""

    device: tuple[int, int]
    dtype: tuple[int, int, int]
    """The code, bits and lanes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def device_of(device: torch.device) -> tuple[int, int]:
    """Returns DLPack's device type and index. Some torches answer only for the current device."""
    found = tvm_ffi.from_dlpack(torch.empty(0, device=device)).device
    return found.dlpack_device_type(), found.index


@functools.lru_cache(_MOST_DESCRIPTIONS)
def described(address: int, metadata: TensorMetadata) -> tvm_ffi.Tensor:
    """Builds a DLPack tensor at an address.

    It does not own the memory, so it serves whichever tensor is at that address.
    """
    sizes = (ctypes.c_int64 * (2 * len(metadata.shape)))(*metadata.shape, *metadata.strides)
    block = _allocate(ctypes.sizeof(_Managed) + ctypes.sizeof(sizes))  # The deleter frees it whole.
    shape = block + ctypes.sizeof(_Managed)
    strides = shape + ctypes.sizeof(sizes) // 2
    tensor = address, metadata.device, len(metadata.shape), *metadata.dtype, shape, strides, 0
    content = bytes(_Managed(*tensor, None, _FREE)) + bytes(sizes)
    ctypes.memmove(block, content, len(content))
    return tvm_ffi.from_dlpack(_capsule(block, _CAPSULE_NAME, None))
