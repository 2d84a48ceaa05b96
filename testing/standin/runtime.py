"""HIP's functions, as far as a launch needs them. Any other fails."""

import ctypes
import functools
import struct
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from tilelang_mfma import sim
from tilelang_mfma.runtime.devices import byte_view, span_of
from tilelang_mfma.toolchain.store import Store

_FAILED = 719
_parse = functools.lru_cache(maxsize=8)(sim.parse)


@dataclass(frozen=True)
class Launch:
    kernel: sim.Kernel
    grid: tuple
    block: tuple
    lds: int
    device: int
    stream: int
    arguments: list

    def run(self):
        shape = self.kernel, self.grid, self.block, self.arguments
        return sim.launch(*shape, dynamic_lds=self.lds, progress=False)


class Runtime:
    def __init__(self):
        self.device = 0
        self.calls, self.launches = [], []
        """The names of HIP's functions, and each launch's symbol, device and stream."""
        self.captured = None
        """Unless this is None, launches are kept here and not run, as in a graph's capture."""
        self.milliseconds = 0.0
        """A clock that each launch moves by an amount that grows with its work."""
        self.listings = {}
        """The simulator reads text: the assembly of each code object, or of a file with one."""
        self._tensors = {}
        self._modules, self._functions = [None], [None]
        self._error = ctypes.create_string_buffer(4096)

    def note(self, tensor, address):
        """Only the memory of a tensor whose address was taken can be reached."""
        alive = [known for known in self._tensors.get(address, ()) if known() is not None]
        self._tensors[address] = [*(k for k in alive if k() is not tensor), weakref.ref(tensor)]

    def handle(self, name, words):
        self.calls.append(name)
        try:
            return getattr(self, name)(*words) or 0
        except BaseException as error:  # None can pass through C.
            self._error.value = f"{type(error).__name__}: {error}".encode()[:4095]
            return _FAILED

    def hipGetErrorString(self, *_):
        return ctypes.addressof(self._error)

    def hipSetDevice(self, index, *_):
        self.device = ctypes.c_int(index).value

    def hipGetDevice(self, result, *_):
        ctypes.c_int.from_address(result).value = self.device

    def hipModuleLoadData(self, result, image, *_):
        sections, size, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        self._modules.append(
            (self.device, self._listing(ctypes.string_at(image, sections + size * count)))
        )
        ctypes.c_void_p.from_address(result).value = len(self._modules) - 1

    def hipModuleUnload(self, module, *_):
        self._modules[module] = None

    def hipModuleGetFunction(self, result, module, name, *_):
        self._functions.append((module, ctypes.string_at(name).decode()))
        ctypes.c_void_p.from_address(result).value = len(self._functions) - 1

    def hipModuleLaunchKernel(self, function, *words):
        *sizes, stream, _, extra = words
        *sizes, lds = (ctypes.c_uint(size).value for size in sizes)
        module, symbol = self._functions[function]
        device, listing = self._modules[module]
        if device != self.device or 0 in sizes:
            raise ValueError(f"{sizes} of a module of device {device}, on device {self.device}")
        x, y, z, threads = sizes[:4]
        if x >= 2**31 or x * threads >= 2**32 or max(y, z) > 2**16:  # As in ROCm's hip_module.cpp.
            raise ValueError(f"invalid argument: a grid of {sizes[:3]}")
        _, buffer, _, size = (ctypes.c_uint64 * 4).from_address(extra)
        packed = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        kernel = _parse(listing).kernels[symbol]
        if len(packed) != max((slot.offset + slot.size for slot in kernel.args), default=0):
            raise ValueError(f"{len(packed)} bytes of arguments are not what {symbol} takes")
        arguments = [self._argument(slot, packed) for slot in kernel.args]
        launch = Launch(kernel, sizes[:3], sizes[3:], lds, device, stream, arguments)
        self.launches.append((symbol, device, stream))
        if self.captured is not None:
            self.captured.append(launch)
        else:
            self.milliseconds += 25 + launch.run().instructions / 1000

    def _listing(self, image):
        known = (text for binary, text in reversed(self.listings.items()) if image in binary)
        store = Store("builds")  # Another process may have built it.
        stored = (p for p in store.path("").glob("*.hsaco") if store.get(p.name) == image)
        return next(known, None) or store.get(f"{next(stored).stem}.s").decode()

    def _argument(self, slot, packed):
        value = int.from_bytes(packed[slot.offset :][: slot.size], "little")
        return (
            self._memory(value, f"the argument at {slot.offset}")
            if slot.kind == "global_buffer" and value
            else value
        )

    def _reaching(self, address, starts):
        """The live tensors at these starts that hold the address, with their bytes from there."""
        return [
            (tensor, byte_view(tensor)[address - start :])
            for start in list(starts)
            for known in self._tensors.get(start, ())
            if (tensor := known()) is not None and 0 <= address - start < max(span_of(tensor), 1)
        ]

    def _memory(self, address, name):
        """That of a tensor which starts there or else, as in a warm call, of one around it."""
        reaches = self._reaching(address, [address]) or self._reaching(address, self._tensors)
        (tensor, data), pointees = max(reaches, key=lambda reach: reach[1].size), {}
        if tensor.dtype in (torch.int64, torch.uint64) and data.size < 1 << 16:
            addresses = set(data.view(np.uint64).tolist()) & self._tensors.keys() - {0, address}
            pointees = {at: self._memory(at, f"what {name} points to") for at in addresses}
        return sim.Tensor(name, data, pointees, skew=address % 16)
