"""Which device each tensor is on. Its memory is the CPU's in any case."""

import functools
import threading
import weakref

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

_CPU = -1
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint")
_RARER_FACTORIES = ("tensor", "arange", "linspace", "eye", "randperm")
_LIKE = ("empty", "zeros", "ones", "full")
_MAY_MIX = ("copy_", "set_", "index", "index_put", "index_put_", "_index_put_impl_")
_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_device._device_constructors()  # It remembers torch's functions, so it must see the real ones.


def _real_device(tensor):
    with torch._C.DisableTorchFunction():  # A mode would ask our own property.
        return torch._C.TensorBase.device.__get__(tensor)


def _default_device():
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


class Placement(TorchDispatchMode):
    """While it is entered, each result is where its operands are, and they must be in one place."""

    def __init__(self, current_device):
        super().__init__()
        self._current, self._is_strict = current_device, False
        self._homes = weakref.WeakKeyDictionary()
        """By storage. What torch makes for itself has none, and may be used on any device."""

    def index(self, device):
        """None for what is no GPU."""
        if isinstance(device, int):
            return device
        if isinstance(device, str | torch.device) and torch.device(device).type == "cuda":
            return self._current() if (index := torch.device(device).index) is None else index
        return None

    def gpu_of(self, tensor):
        """None for a tensor that no kernel can reach."""
        if (home := self._home(tensor)) not in (None, _CPU):
            return home
        return None if self._is_strict or _real_device(tensor).type != "cpu" else 0

    def patches(self):
        yield torch.Tensor, "to", self._moving(torch.Tensor.to)
        yield torch.Tensor, "cuda", lambda tensor, device="cuda": tensor.to(device)
        for name in _FACTORIES:
            yield torch, name, self._making(getattr(torch, name))

    def strict_patches(self):
        def device(tensor):
            index = self.gpu_of(tensor)
            return _real_device(tensor) if index is None else torch.device("cuda", index)

        def run(thread, plain=threading.Thread.run):
            _push_mode(self)  # Each thread has its own modes.
            try:
                plain(thread)
            finally:
                _pop_mode()

        yield self, "_is_strict", True
        yield threading.Thread, "run", run
        yield torch.Tensor, "device", property(device)
        yield torch.Tensor, "is_cuda", property(lambda tensor: tensor.device.type == "cuda")
        yield torch.Tensor, "is_cpu", property(lambda tensor: tensor.device.type == "cpu")
        yield torch.Tensor, "cpu", lambda tensor: tensor.to("cpu")
        for name in _RARER_FACTORIES:
            yield torch, name, self._making(getattr(torch, name))
        for name in _LIKE:
            yield torch, f"{name}_like", self._making(getattr(torch, f"{name}_like"), True)
            yield (
                torch.Tensor,
                f"new_{name}",
                self._making(getattr(torch.Tensor, f"new_{name}"), True),
            )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "prim", "profiler"):  # Its Python makes tensors too.
            with self:
                return func.redispatch(_ON_THE_CPU, *args, **kwargs)
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        homes = {self._home(x) for x in given if x.ndim or self._home(x) != _CPU} - {None}
        if len(homes) > 1 and func.overloadpacket.__name__ not in _MAY_MIX:
            places = ", ".join(str(x.device) for x in given)
            raise RuntimeError(f"Expected all tensors to be on the same device: {func} of {places}")
        result = func(*args, **kwargs)
        if homes and func.overloadpacket.__name__ not in ("copy_", "set_"):
            for tensor in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
                if tensor.layout is torch.strided:
                    self._homes.setdefault(tensor.untyped_storage(), max(homes))
        return result

    def _home(self, tensor):
        is_plain = tensor.layout is torch.strided and _real_device(tensor).type == "cpu"
        return self._homes.get(tensor.untyped_storage()) if is_plain else None

    def _placed(self, tensor, index):
        if self._is_strict and _real_device(tensor).type == "cpu":
            self._homes[tensor.untyped_storage()] = _CPU if index is None else index
        return tensor

    def _making(self, make, is_like=False):
        @functools.wraps(make)
        def made(*args, **options):
            if (device := options.get("device")) is None:
                device = args[0].device if is_like else _default_device()
            if (index := self.index(device)) is not None:
                options["device"] = "cpu"
            return self._placed(make(*args, **options), index)

        return made

    def _moving(self, move):
        def moved(tensor, *args, **options):
            if "device" in options:
                args = options.pop("device"), *args
            if self._is_strict and args and isinstance(args[0], torch.Tensor):
                args = args[0].device, args[0].dtype, *args[1:]
            if not args or not isinstance(args[0], int | str | torch.device):
                return move(tensor, *args, **options)
            index = self.index(args[0])
            if index != (self.gpu_of(tensor) if self._is_strict else None):
                options["copy"] = True
            result = move(tensor, args[0] if index is None else "cpu", *args[1:], **options)
            return self._placed(result, index)

        return moved
