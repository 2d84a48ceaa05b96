"""Imports kernels from pinned wheels, as if the chip were the local GPU. Nothing is installed.

The files that hold kernels run as they are. What they import from the rest of their package is
replaced by the few answers below, since it needs a GPU and dozens of dependencies.
"""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from compatibility.download import unpacked_wheel
from tilelang_mfma.arch import Arch

_PYTHON = "3.12"
"""SGLang and TileOPs have no wheel for older ones, but these files run on them."""
_ADA = (8, 9)
"""TileOPs serves only NVIDIA's chips. For this one it picks kernels with no TMA or wgmma."""
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
_imported: dict[tuple[str, str], dict[str, ModuleType]] = {}
"""By library and chip, since a module may ask about the chip as it is imported."""


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    folders: tuple[str, ...]
    modules: tuple[str, ...]
    """Patterns of the modules that are imported as they are. Any other is a stub."""

    def keeps(self, module: str) -> bool:
        return any(fnmatchcase(module, pattern) for pattern in self.modules)

    def download(self) -> Path:
        return unpacked_wheel(self.name, self.version, self.folders, _PYTHON)


WHEELS = {
    "fla": Wheel(
        "fla-core",
        "0.6.2",
        ("fla/",),
        (
            "fla.ops.attn.backends.tilelang",
            "fla.ops.common.backends.tilelang",
            "fla.ops.generalized_delta_rule.dplr.backends.tilelang.*",
            "fla.ops.hc.tilelang",
        ),
    ),
    "sglang": Wheel(
        "sglang",
        "1.0.1",
        ("sglang/kernels/ops/", "sglang/srt/layers/attention/"),
        (
            "sglang.kernels.ops.attention.dsa.tilelang_kernel",
            "sglang.kernels.ops.attention.dsv4.tilelang_fp8_attention",
            "sglang.kernels.ops.layernorm.mhc",
            "sglang.kernels.ops.quantization.act_quant_tilelang",
            "sglang.srt.layers.attention.qsa.mqa",
        ),
    ),
    "tileops": Wheel("tileops", "0.1.0", ("tileops/",), ("*",)),
}


@contextmanager
def importable(library: str, arch: Arch) -> Iterator[None]:
    """Lets a library be imported meanwhile. Tensors for `device="cuda"` are made on the CPU."""
    if library not in WHEELS:
        yield
        return
    finder = _Finder(library, WHEELS[library], _answers(arch))
    with ExitStack() as stack:
        stack.enter_context(_modules_for(library, arch.name))
        stack.enter_context(patch.object(sys, "meta_path", [finder, *sys.meta_path]))
        factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
        stack.enter_context(patch.multiple(torch, **factories))
        capability = _ADA if library == "tileops" else _capability(arch)
        stack.enter_context(patch.multiple(torch.cuda, **_device(arch, capability)))
        if library == "tileops":
            _serve_cpu_tensors(arch)
        yield


@contextmanager
def _modules_for(library: str, chip: str) -> Iterator[None]:
    """Has `sys.modules` hold the chip's copy of the library meanwhile, and no other."""

    def swap(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] == library]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return taken

    installed = swap(_imported.get((library, chip), {}))
    try:
        yield
    finally:
        _imported[library, chip] = swap(installed)


def prepare(library: str, arch: Arch) -> None:
    """Downloads a library, and does the slow part of its import, for forked processes to share."""
    with importable(library, arch):
        if library == "tileops":
            importlib.import_module("tileops.manifest").load_manifest()


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _capability(arch: Arch) -> tuple[int, int]:
    """As torch for ROCm reports it: (9, 4) for gfx942."""
    return int(arch.name[3]), int(arch.name[4])


def _device(arch: Arch, capability: tuple[int, int]) -> dict[str, Any]:
    """Gives the functions of `torch.cuda` that describe the chip."""
    properties = SimpleNamespace(
        major=capability[0],
        minor=capability[1],
        multi_processor_count=arch.compute_units,
        shared_memory_per_block=arch.lds_bytes,
        shared_memory_per_block_optin=arch.lds_bytes,
    )
    return {
        "current_device": _always(0),
        "get_device_capability": _always(capability),
        "get_device_name": _always(arch.product),
        "get_device_properties": _always(properties),
        "is_current_stream_capturing": _always(False),
    }


def _answers(arch: Arch) -> dict[str, Any]:
    """Gives the names that a stub has, whichever module it stands for."""
    fla = {
        "IS_NVIDIA_HOPPER": False,
        "RCP_LN2": 1 / math.log(2),
        "autocast_custom_bwd": lambda function: function,
        "autocast_custom_fwd": lambda function: function,
        "check_shared_mem": _always(arch.lds_bytes >= 102400),  # The threshold is fla's.
        "get_device_capability": _always(_capability(arch)),
        "get_device_smem_optin": _always(arch.lds_bytes),
        "input_guard": lambda function: function,
        "register": _always(lambda function: function),
    }
    sglang = {
        "current_arch": _always(SimpleNamespace(is_sm=_always(False))),
        "filter_hgcc_flags": lambda flags: flags,
        "get_parallel": _always(SimpleNamespace(tp_group=None)),
        "is_allocation_symmetric": _always(False),
        "is_arch_support_pdl": _always(False),
        "is_dsa_prefill_cp_interleave": _always(False),
        "is_gfx942_supported": _always(arch.name == "gfx942"),
        "is_npu": _always(False),
        "use_symmetric_memory": _always(nullcontext()),
        "is_fp8_fnuz": _always(arch.fp8 == "fnuz"),
        "is_gfx95_supported": _always(arch.name == "gfx950"),
        "is_hip": _always(True),
        "is_sail": _always(False),
        "is_sm90_supported": _always(False),
    }
    return fla | sglang


def _serve_cpu_tensors(arch: Arch) -> None:
    """Has TileOPs take CPU tensors for a GPU's, and size its tiles for the chip's LDS."""
    importlib.import_module("tileops._utils.device").current_device = _always(torch.device("cpu"))
    constants = importlib.import_module("tileops._kernels.constants")
    constants.BLOCK_SHARED_BYTES_OPT_IN[89] = arch.lds_bytes
    importlib.import_module("tileops._kernels.kernel_base").Kernel.devices = frozenset({"cpu"})
    importlib.import_module("tileops._utils").forget_device_properties()
    dispatch = importlib.import_module("tileops.backend._dispatch")
    facts = dispatch.DeviceFacts(arch=89, sm_count=arch.compute_units, smem_budget=arch.lds_bytes)
    dispatch.device_facts_and_calibration = _always((facts, None))


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *sizes, device=None, **options: factory(*sizes, **options)


class _Unanswered:
    """A name from a stub. It can be imported and passed on, but not called or tested."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"{self._name} is a stub: answer it in {__name__}")

    __bool__ = __call__


class _Finder(MetaPathFinder, Loader):
    def __init__(self, library: str, wheel: Wheel, answers: Mapping[str, Any]) -> None:
        self._library, self._wheel, self._answers = library, wheel, answers
        self._root = wheel.download()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[0] != self._library:
            return None
        if self._wheel.keeps(name):
            return PathFinder.find_spec(name, [str(self._root.joinpath(*parts[:-1]))])
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> Any:
            if name.startswith("__") or self._wheel.keeps(f"{module.__name__}.{name}"):
                raise AttributeError(name)
            return self._answers.get(name, _Unanswered(f"{module.__name__}.{name}"))

        module.__getattr__ = attribute
