"""The simulator as one of TileLang's execution backends, and the cache of what it lowers."""

from __future__ import annotations

import dataclasses
import functools
import shlex
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tilelang
from tilelang.backend.execution_backend import ExecutionBackendSpec
from tilelang.contrib.hip_resource_info import KernelResourceUsage
from tilelang.engine.lower import extrac_params
from tilelang.engine.param import CompiledArtifact, KernelParam
from tilelang.env import env
from tilelang.jit.adapter.base import BaseKernelAdapter
from tilelang.rocm.backend import hip_compile_flags
from tilelang.rocm.target import target_get_mcpu
from tilelang.transform.pass_config import PassConfigKey, normalize_pass_configs

from tilelang_mfma import snapshot, toolchain
from tilelang_mfma.arch import modelled_units
from tilelang_mfma.toolchain.store import Store, digest

from .executable import Executable
from .expressions import tvm
from .lines import lower_with_directives, places_in, source_lines
from .lowered import Lowered, lower_quietly
from .signature import Signature

SIMULATOR = ExecutionBackendSpec("simulator")
_STORE = Store("kernels")


def package_stamp() -> str:
    """Hashes all of our loaded source that can change a lowered kernel."""
    return snapshot.stamp(without=("sim/", "tools/"))


def device_flags(pass_configs: Mapping[str, Any] | None, extra: Any = None) -> list[str]:
    configured = (pass_configs or {}).get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)
    return [*hip_compile_flags(configured), *hip_compile_flags(extra)]


def build_options(kernel: Any) -> tuple[str, list[str]]:
    """Returns a kernel's chip and compiler flags."""
    return target_get_mcpu(kernel.target), device_flags(kernel.pass_configs, kernel.compile_flags)


def settings_of(kernel: Any) -> dict[str, Any]:
    """Returns the pass configuration under which a kernel was lowered."""
    _, flags = build_options(kernel)
    return {**kernel.pass_configs, PassConfigKey.TL_DEVICE_COMPILE_FLAGS.value: [shlex.join(flags)]}


def params_of(kernel: Any) -> list[KernelParam]:
    """Returns a kernel's parameters, with fp8 as the chip's own encoding.

    TileLang makes outputs and the profiler's tensors from these.
    """
    signature = Signature(kernel.prim_func, (), target_get_mcpu(kernel.target))
    pairs = zip(signature.parameters, extrac_params(kernel.prim_func), strict=True)
    return [KernelParam(tvm.DataType(ours.dtype), theirs.shape) for ours, theirs in pairs]


def resource_usage(build: toolchain.Listing) -> dict[str, KernelResourceUsage]:
    return {
        symbol: KernelResourceUsage(
            n_regs=used.vgpr_count - used.agpr_count,
            n_spills=used.vgpr_spill_count + used.private_segment_fixed_size // 4,
            scratch_bytes=used.private_segment_fixed_size,
        )
        for symbol, used in build.resources.items()
    }


class SimulatorAdapter(BaseKernelAdapter):
    def __init__(self, kernel: Any, lowered: Lowered, out_idx: Any) -> None:
        super().__init__(None, kernel.artifact.params, out_idx)
        chip, flags = build_options(kernel)
        build = toolchain.build(lowered.source, chip, flags)
        again = functools.partial(
            lower_with_directives, kernel.prim_func, kernel.backend_context, settings_of(kernel)
        )
        signature = Signature(kernel.prim_func, self.result_idx, chip)
        find_lines = functools.partial(source_lines, build, again)
        compute_units = modelled_units(kernel.target.attrs)
        self.simulated = Executable(lowered, signature, build, find_lines, compute_units)

    def _convert_torch_func(self) -> Callable[..., Any]:
        return lambda *inputs: self.simulated(*inputs)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self.simulated.lowered.source


class SimulatorCache:
    """The simulator backend's kernel cache, as `tilelang.compile` and `par_compile` call it."""

    supports_disk_cache = True

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        """By key and `places_in`: the same function, written elsewhere, has other source lines."""

    def cached(self, func: Any, out_idx: Any = None, **options: Any) -> Any:
        key, kernel = self.lookup(func=func, out_idx=out_idx, **options)
        if kernel is None:
            kernel = self._compile(key, func, out_idx=out_idx, **options)
            self._alive[key, places_in(func)] = kernel
        return kernel

    def lookup(self, *, func: Any, **options: Any) -> tuple[str, Any]:
        context = options["backend_context"]
        pass_configs = normalize_pass_configs(options["pass_configs"])
        places = places_in(func)
        key = digest(
            func.script(show_meta=True),
            str(context.target),
            sorted((str(name), str(value)) for name, value in pass_configs.items()),
            str(options["out_idx"]),
            str(options["compile_flags"]),
            context.toolchain_stamp(pass_configs),
            tilelang.__version__,
            *places if pass_configs.get(PassConfigKey.TL_EMIT_LINE_DIRECTIVES) else (),
        )
        if _post_processed() or not env.is_cache_enabled():
            return key + "-uncached", None
        kernel = self._alive.get((key, places))
        if kernel is None and (kernel := self._load(key, func, options)):
            self._alive[key, places] = kernel
        return key, kernel

    def compile_to_disk(self, func: Any, *, key: str, **options: Any) -> str:
        self._compile(key, func, **options)
        return str(_STORE.path(key))

    def load_published_entry(self, key: str, path: str, *, func: Any, **options: Any) -> Any:
        return self.cached(func, **options)

    def clear_cache(self) -> None:
        self._alive.clear()
        _STORE.clear()

    def _compile(self, key: str, func: Any, **options: Any) -> Any:
        kernel = tilelang.JITKernel(func, **options)
        if not _post_processed():
            _STORE.put(key, kernel.adapter.simulated.lowered.dumps())
        return kernel

    def _load(self, key: str, func: Any, options: Mapping[str, Any]) -> Any:
        if (content := _STORE.get(key)) is None:
            return None
        lowered = Lowered.loads(content)
        kernel = tilelang.JITKernel(func, from_database=True, **options)
        host = tvm.IRModule({"main": lowered.host})
        params = params_of(kernel)
        kernel.artifact = CompiledArtifact(host, None, params, lowered.source, target=kernel.target)
        kernel.adapter = SimulatorAdapter(kernel, lowered, options["out_idx"])
        kernel.torch_function = kernel.adapter.func
        return kernel


def _post_processed() -> bool:
    """Whether the user rewrites each kernel's source, with a function that no key can cover."""
    return tvm.get_global_func("tilelang_callback_hip_postproc", allow_missing=True) is not None


CACHE = SimulatorCache()


def compiled_like(
    kernel: Any, function: Any, pass_configs: Mapping[str, Any], compute_units: int | None
) -> Executable:
    """Compiles another function for the simulator, with a kernel's target, options and outputs."""
    context = dataclasses.replace(kernel.backend_context, execution_backend=SIMULATOR)
    lowered = lower_quietly(function, context, {**settings_of(kernel), **pass_configs})
    chip, flags = build_options(kernel)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        build = toolchain.build(lowered.source, chip, flags)
    signature = Signature(function, executable_of(kernel).signature.outputs, chip)
    return Executable(lowered, signature, build, compute_units=compute_units)


def executable_of(kernel: Any) -> Executable:
    """Returns a compiled kernel's `Executable`. A kernel built for a GPU is lowered again."""
    if not hasattr(kernel.adapter, "simulated"):
        context = kernel.backend_context
        if SIMULATOR not in context.module.execution_backends:
            raise ValueError(
                f"this kernel for {context.target.kind.name} was not compiled by tilelang-mfma: "
                "call tilelang_mfma.enable() first, and give an AMD target"
            )
        twin = CACHE.cached(
            kernel.prim_func,
            kernel.out_idx,
            backend_context=dataclasses.replace(context, execution_backend=SIMULATOR),
            pass_configs=kernel.pass_configs,
            compile_flags=kernel.compile_flags,
        )
        kernel.adapter.simulated = twin.adapter.simulated
    return kernel.adapter.simulated
