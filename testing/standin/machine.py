"""What torch and TileLang's profiler say of the GPUs, their streams and their clock."""

import contextlib
import importlib
from types import SimpleNamespace
from unittest import mock

import torch

from standin import library, tensors
from standin.placement import Placement
from standin.runtime import Runtime
from tilelang_mfma import toolchain
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.runtime import devices, libraries, targets

CHIPS = ("gfx942", "gfx950", "gfx90a")
_WAITS = ("item", "tolist", "cpu", "__bool__", "__int__", "__float__")
_code_object = toolchain.Build.code_object.func
_data_ptr = torch._C.TensorBase.data_ptr


class Machine:
    """Device 0 runs any chip's code. Devices 1 and 2 are a gfx942 and a gfx950."""

    def __init__(self):
        self.hip = Runtime()
        self._streams = {}
        self._placement = Placement(lambda: self.hip.device)
        self.compute_units = {}
        """By device, for those that are not their chip's usual product."""
        self.exported = []
        """The shape of each tensor that went through torch's own DLPack."""
        library.load(self.hip.handle)
        if tensors.HAS_TABLE:
            self._table = tensors.exchange_table(self._exported, self._stream)

    @contextlib.contextmanager
    def present(self, chips=CHIPS):
        with _patched(*self._product(chips), *self._torch(), *self._profiler()) as patches:
            if not tensors.HAS_TABLE and tensors.TABLE in vars(torch.Tensor):
                patches.callback(
                    setattr, torch.Tensor, tensors.TABLE, vars(torch.Tensor)[tensors.TABLE]
                )
                delattr(torch.Tensor, tensors.TABLE)
            yield self

    @contextlib.contextmanager
    def several_devices(self):
        """Tensors stay where they are put, and the CPU is no GPU. It is slow, so few tests ask."""
        available = torch.cuda, "is_available", lambda: True
        count = torch.cuda, "device_count", lambda: 3
        with _patched(available, count, *self._placement.strict_patches()), self._placement:
            yield

    @contextlib.contextmanager
    def stream(self, handle, device=0):
        with mock.patch.dict(self._streams, {device: handle}):
            yield

    @contextlib.contextmanager
    def capture(self):
        """Gives the launches, unrun. As in a graph's capture, nothing may wait for the GPU."""
        with contextlib.ExitStack() as patches:
            for owner, name in [(torch.cuda, "synchronize"), *((torch.Tensor, n) for n in _WAITS)]:
                error = RuntimeError(f"{name} is not permitted during a capture")
                patches.enter_context(mock.patch.object(owner, name, side_effect=error))
            yield patches.enter_context(mock.patch.object(self.hip, "captured", []))

    def _exported(self, tensor):
        self.hip.note(tensor, _data_ptr(tensor))
        self.exported.append(tensor.shape)
        return self._placement.gpu_of(tensor)

    def _stream(self, index):
        return self._streams.get(index, 0)

    def _product(self, chips):
        link, read = _code_object, libraries.Library.read

        def code_object(build):
            self.hip.listings[binary := link(build)] = build.assembly
            return binary

        def read_library(path):
            found = read(path)
            self.hip.listings[found.binary] = found.listing.assembly
            return found

        def local_chips():
            assumed = devices._ASSUMED.get()
            return chips if assumed is None else assumed

        yield toolchain.Build, "code_object", property(code_object)
        yield libraries.Library, "read", staticmethod(read_library)
        yield targets, "local_chips", local_chips

    def _torch(self):
        def data_ptr(tensor):
            self.hip.note(tensor, address := _data_ptr(tensor))
            return address

        def properties(index=None):
            chip = CHIPS[index == 2]
            return SimpleNamespace(
                name=f"stand-in {chip}",
                gcnArchName=f"{chip}:sramecc+:xnack-",
                multi_processor_count=self.compute_units.get(index, ARCHS[chip].compute_units),
            )

        def stream(device):
            return SimpleNamespace(cuda_stream=self._stream(device.index))

        yield torch.version, "hip", "7.2.0"
        if tensors.HAS_TABLE:
            yield torch.Tensor, tensors.TABLE, self._table[0]
        else:
            yield from tensors.capsule_exporters(self._exported)
            yield torch._C, "_cuda_getCurrentRawStream", self._stream
        yield torch.Tensor, "data_ptr", data_ptr
        yield from self._placement.patches()
        yield torch.cuda, "current_device", lambda: self.hip.device
        yield torch.cuda, "set_device", lambda at: self.hip.hipSetDevice(self._placement.index(at))
        yield torch.cuda, "device", self._switched
        yield torch.cuda, "current_stream", stream
        yield torch.cuda, "get_device_properties", properties
        yield torch.cuda, "get_device_name", lambda index=None: properties(index).name
        yield torch.cuda, "synchronize", lambda device=None: None

    def _profiler(self):
        hip = self.hip

        class Event:
            def __init__(self, enable_timing):
                self.synchronize = lambda: None

            def record(self):
                self.time = hip.milliseconds = hip.milliseconds + 25

            def elapsed_time(self, later):
                return later.time - self.time

        for name in ("bench", "torch_bench"):
            module = importlib.import_module(f"tilelang.profiler.{name}")
            yield module, "Event", Event
            yield module, "_flush_cache", lambda cache: None
        yield importlib.import_module("tilelang.profiler.bench"), "device", "cuda"
        yield importlib.import_module("tilelang.utils.device"), "IS_CUDA", True

    @contextlib.contextmanager
    def _switched(self, device):
        with mock.patch.object(self.hip, "device", self._placement.index(device)):
            yield


@contextlib.contextmanager
def _patched(*changes):
    with contextlib.ExitStack() as patches:
        for owner, name, value in changes:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))
        yield patches
