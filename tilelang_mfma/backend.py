"""`enable()` and `disable()`: the one file that touches TileLang's private registries.

Every change to TileLang goes through a `Patches`, which first checks that the thing is where
it was, and can undo all of them.
"""

from __future__ import annotations

import dataclasses
import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang
from tilelang.backend.module import BackendModule
from tilelang.backend.pass_pipeline import PassPipeline
from tilelang.backend.target import TargetDetectorSpec, TargetNormalizerSpec

from . import language, tileop, toolchain, transform
from .arch import get_arch
from .runtime import adapter, devices, gpu, targets
from .runtime.host import skip_empty_launches
from .runtime.lowered import Lowered
from .runtime.patches import Patches

_DEFAULT_CHIP = "gfx942"
_NAME = "tilelang-mfma"

_lock = threading.RLock()
_installed: tuple[str, Patches] | None = None


def enable(arch: str | None = None) -> None:
    """Adds `T.gemm_v2` to TileLang, and takes over its AMD backend.

    `arch` is the chip that the targets `"auto"` and `"hip"` mean on a machine with no AMD GPU.
    The default is gfx942.
    """
    _switch(get_arch(_DEFAULT_CHIP if arch is None else arch).name, (_compiler, _runtime))


def disable() -> None:
    """Restores stock TileLang. Kernels that are already compiled keep working."""
    _switch(None)


def enabled_chip() -> str | None:
    """The `arch` in force, or None while disabled."""
    return _installed[0] if _installed else None


def compile_stock(func: Any, out_idx: Any = None, target: Any = "auto", **options: Any) -> Any:
    """`tilelang.compile` with stock TileLang's lowering, but our toolchain and simulator.

    It switches TileLang for the whole process meanwhile, so no other thread should be compiling.
    """
    with _lock:
        chip = enabled_chip()
        _switch(chip or _DEFAULT_CHIP, (_runtime,))
        try:
            return tilelang.compile(func, out_idx, target=target, **options)
        finally:
            _switch(chip, (_compiler, _runtime))


def _switch(chip: str | None, parts: tuple[Callable[[Patches, str], None], ...] = ()) -> None:
    global _installed
    with _lock:
        if _installed:
            _installed[1].close()
        _installed = None
        if chip:
            with Patches() as patches:
                for install in parts:
                    install(patches, chip)
                _installed = chip, patches.pop_all()


# The compiler: our language, GEMM and passes.


def _compiler(patches: Patches, chip: str) -> None:
    for dialect in ("tilelang.language", "tilelang.rocm.language"):
        patches.add(f"{dialect}:gemm_v2", language.gemm_v2)
    patches.edit("tilelang.tileop.gemm.registry:_GEMM_IMPLS", _with_our_gemm)
    pipelines = {"hip": PassPipeline("hip", _lower)}
    _edit_rocm(patches, lambda stock: dataclasses.replace(stock, pipelines=pipelines, **_STAMP))


def _with_our_gemm(entries: list[Any]) -> list[Any]:
    index = [entry.inst_name for entry in entries].index("rocm.mfma")
    entries[index] = dataclasses.replace(entries[index], impl_class=tileop.GemmMFMA)
    return entries


def _lower(mod: Any, target: Any) -> Any:
    with target:  # `tilelang.lower` does not enter it, and the passes need it.
        return skip_empty_launches(transform.lower_module(mod, target))


def _stamp(execution_backend: str, pass_configs: Any) -> dict[str, str]:
    return {_NAME: adapter.package_stamp(), "compiler": toolchain.find_compiler().identity}


_STAMP = {"toolchain_stamp": _stamp}


def _edit_rocm(patches: Patches, change: Callable[[Any], Any]) -> None:
    patches.edit(
        "tilelang.backend.module:_BACKENDS", lambda known: {**known, "rocm": change(known["rocm"])}
    )


# The runtime: targets, the simulator, and caches that keep the two states apart.


def _runtime(patches: Patches, chip: str) -> None:
    detector = TargetDetectorSpec(_NAME, lambda: targets.detect(chip))
    normalizer = TargetNormalizerSpec(_NAME, lambda target: targets.normalize(target, chip))
    patches.edit("tilelang.backend.target:_TARGET_DETECTORS", lambda d: {_NAME: detector, **d})
    patches.edit("tilelang.backend.target:_TARGET_NORMALIZERS", lambda d: {_NAME: normalizer, **d})
    patches.function("tvm_callback_rocm_get_arch", lambda *_: targets.default_chip(chip))
    patches.function("tilelang_callback_hip_compile", gpu.compile_hip)

    _edit_rocm(patches, _Backend.extending)
    caches = {adapter.SIMULATOR.name: adapter.CACHE}
    patches.edit("tilelang.cache:_dispatch_map", lambda stock: {**stock, **caches})
    patches.around("tilelang.jit.kernel:JITKernel._create_adapter_from_artifact", _create_adapter)
    patches.around("tilelang.jit.kernel:JITKernel._compile_and_create_adapter", _compile)
    patches.around("tilelang.jit.kernel:JITKernel._set_adapter", _set_adapter)
    patches.around("tilelang.profiler:Profiler.do_bench", _profile)
    patches.around("tilelang.profiler.bench:_do_bench_impl", _bench)

    patches.memo("tilelang.jit:JITImpl._kernel_cache", chip)
    patches.memo("tilelang.jit:JITImpl._call_form_cache", chip)
    patches.memo("tilelang.autotuner.tuner:AutoTuneImpl._tuner_cache", chip)
    patches.replace("tilelang.jit:_compile_in_process", lambda _: _Worker(chip))


class _Backend(BackendModule):
    """TileLang's ROCm backend, falling to the simulator for a chip that is not in this machine."""

    @classmethod
    def extending(cls, stock: Any) -> _Backend:
        fields = {f.name: getattr(stock, f.name) for f in dataclasses.fields(stock) if f.init}
        fields["execution_backends"] += (adapter.SIMULATOR,)
        return cls(**fields)

    def resolve_execution_backend(self, requested: str | None, target: Any) -> Any:
        chosen = super().resolve_execution_backend(requested, target)
        return chosen if targets.runs_on_gpu(target) else adapter.SIMULATOR


def _is_simulated(kernel: Any) -> bool:
    return kernel.execution_backend == adapter.SIMULATOR.name


def _create_adapter(
    stock: Callable[..., Any],
    self: Any,
    tilelang_func: Any,
    out_idx: Any,
    artifact: Any,
    *more: Any,
) -> Any:
    if _is_simulated(self):
        return adapter.SimulatorAdapter(self, Lowered.from_artifact(artifact), out_idx)
    return stock(self, tilelang_func, out_idx, artifact, *more)


def _compile(stock: Callable[..., Any], self: Any, tilelang_func: Any, out_idx: Any) -> Any:
    result = stock(self, tilelang_func, out_idx)
    gpu.warn_of_spills(self)
    return result


def _set_adapter(stock: Callable[..., Any], self: Any, adapter: Any) -> None:
    if isinstance(self.backend, _Backend) and not _is_simulated(self):
        adapter.func = gpu.explained(adapter.func, self, adapter.result_idx)
    stock(self, adapter)


_NEEDS_GPU = (
    "do_bench needs a GPU, and this kernel runs on the simulator, whose speed says nothing of the "
    "chip's: use tilelang_mfma.report(kernel) for an estimate"
)


def _profile(stock: Callable[..., Any], self: Any, *args: Any, **options: Any) -> Any:
    timed = options.get("func", args[0] if args else None) or self.adapter
    if isinstance(getattr(timed, "adapter", timed), adapter.SimulatorAdapter):
        raise RuntimeError(_NEEDS_GPU)
    return stock(self, *args, **options)


def _bench(stock: Callable[..., Any], fn: Any, **options: Any) -> Any:
    if not devices.has_gpu():
        raise RuntimeError(_NEEDS_GPU)
    return stock(fn, **options)


@dataclass(frozen=True)
class _Worker:
    """Compiles in a process of `par_compile`, in the state of the process that sent the work.

    An enabled parent sends this object itself. A disabled one sends only the name of TileLang's
    function, which finds this object if the worker's copy of `__main__` has called `enable()`.
    """

    chip: str
    sent: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Worker, (self.chip, True)

    def __call__(self, config: Any, task: Any) -> Any:
        with _lock:
            disable()
            stock = importlib.import_module("tilelang.jit")._compile_in_process
            if self.sent:
                enable(self.chip)
        return stock(config, task)
