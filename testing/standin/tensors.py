"""Makes CPU tensors say that they are ROCm's when TVM asks, by the route that ROCm's torch takes.

From 2.10 that is torch's own exchange table. Before, it is `to_dlpack`: TileLang keeps tvm-ffi from
adding a table to a ROCm build. All but the device is left as this torch exports it.
"""

import ctypes

import torch
import torch.utils.dlpack

HAS_TABLE = hasattr(torch._C, "_dlpack_exchange_api")
TABLE = "__dlpack_c_exchange_api__"

_ROCM, _LABEL = 10, b"dlpack_exchange_api"
_POINTER = ctypes.c_void_p
_Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _POINTER)
_Stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(_POINTER))
_MANAGED_HEADER_BYTES = 32
_unwrap = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Table(ctypes.Structure):
    _fields_ = (
        ("header", _POINTER * 2),
        ("allocate", _POINTER),
        ("managed_from_python", _Export),
        ("managed_to_python", _POINTER),
        ("view_from_python", _Export),
        ("current_stream", _Stream),
    )


class _TensorStart(ctypes.Structure):
    _fields_ = (("data", _POINTER), ("device_type", ctypes.c_int), ("device_id", ctypes.c_int))


def _relabel(address, index):
    """With an `index` of None, it stays the CPU's."""
    if index is not None:
        start = _TensorStart.from_address(address)
        start.device_type, start.device_id = _ROCM, index


def capsule_exporters(device_of):
    """What takes the place of each of torch's functions that give a capsule."""

    def to_dlpack(tensor):
        capsule = torch._C._to_dlpack(tensor)
        _relabel(_unwrap(capsule, b"dltensor"), device_of(tensor))
        return capsule

    yield torch.utils.dlpack, "to_dlpack", to_dlpack
    yield torch.Tensor, "__dlpack__", lambda tensor, **_: to_dlpack(tensor)


def exchange_table(device_of, stream_of):
    """A capsule for `torch.Tensor.__dlpack_c_exchange_api__`, and what must outlive it."""
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, _POINTER, ctypes.c_char_p, _POINTER)
    real = _Table.from_address(_unwrap(getattr(torch.Tensor, TABLE), _LABEL))

    def exporting(export, find):
        def relabelled(tensor, result):
            status = export(tensor, result)
            _relabel(find(result), device_of(tensor))
            return status

        return _Export(relabelled)

    def stream(_, index, result):
        result[0] = stream_of(index)
        return 0

    table = _Table.from_buffer_copy(real)
    table.view_from_python = exporting(real.view_from_python, int)
    table.managed_from_python = exporting(
        real.managed_from_python, lambda at: _POINTER.from_address(at).value + _MANAGED_HEADER_BYTES
    )
    table.current_stream = _Stream(stream)
    return wrap(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(table), _LABEL, None), table
