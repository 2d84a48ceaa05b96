"""`enable()` and `disable()`: the one file that touches TileLang's private registries.

Every change to TileLang goes through a `Patches`, which first checks that the thing is where
it was, and can undo all of them.
"""

from __future__ import annotations

import copy
import dataclasses
import importlib
import inspect
import operator
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tilelang
from tilelang.autotuner.param import AutotuneResult
from tilelang.backend.module import BackendModule, create_backend_context
from tilelang.backend.pass_pipeline import PassPipeline
from tilelang.backend.target import TargetDetectorSpec, TargetNormalizerSpec
from tilelang.language.eager.builder import Builder

from tilelang_mfma import tileop, toolchain
from tilelang_mfma.arch import GFX942, Arch, find_arch, get_arch, target_model
from tilelang_mfma.forks import NO_FORK
from tilelang_mfma.runtime import adapter, arguments, devices, gpu, libraries, targets, tuning
from tilelang_mfma.runtime.lowered import Lowered
from tilelang_mfma.runtime.naming import name_kernels
from tilelang_mfma.seams import language, passes, tracing
from tilelang_mfma.seams.failures import interruptible, refusing
from tilelang_mfma.seams.garbage import uncollected
from tilelang_mfma.seams.patches import Patches, Stock
from tilelang_mfma.tileop.gemm_mfma import check_target
from tilelang_mfma.toolchain import processes
from tilelang_mfma.toolchain.store import digest

_DEFAULT = GFX942
_NAME = "tilelang-mfma"
_CHECK = operator.attrgetter(
    *("ref_prog", "manual_check_prog", "skip_check", "supply_prog", "supply_type"),
    *("atol", "rtol", "max_mismatched_ratio"),
)

_lock = threading.RLock()
_installed: tuple[Arch, Patches] | None = None
_borrowed: list[tuple[int, Arch | None]] = []
"""For each open `_switched`, the outermost first: its thread, and the chip that it will restore."""
_Parts = tuple[Callable[[Patches, Arch], None], ...]


def enable(arch: str | None = None, *, compute_units: int | None = None) -> None:
    """Adds `T.gemm_v2` to TileLang, and takes over its AMD backend.

    `arch` is the chip that the targets `"auto"` and `"hip"` mean on a machine with no AMD GPU.
    The default is gfx942. `compute_units` is how many that chip has, unless a GPU here is one: 80
    for an MI308X, for example. Kernels are planned, tuned and estimated for that number.
    """
    chip = get_arch(_DEFAULT if arch is None else arch)
    _switch(chip.with_compute_units(compute_units), _EVERYTHING)


def disable() -> None:
    """Restores stock TileLang. Kernels that are already compiled keep working."""
    _switch(None)


def enabled_chip() -> str | None:
    """Gives the `arch` in force, or None while disabled."""
    return _installed[0].name if _installed else None


def _enabled_arch() -> Arch | None:
    return _installed[0] if _installed else None


@contextmanager
def enabled() -> Iterator[None]:
    """Enables us for the whole process meanwhile, and then restores the earlier state."""
    with _lock, nullcontext() if _installed else _switched(_EVERYTHING):
        yield


def automatic_arch() -> Arch:
    """Describes a local GPU that we serve, or else the one to simulate."""
    fallback = _enabled_arch() or _DEFAULT
    return targets.default_product(next(iter(targets.served_chips()), fallback.name), fallback)


def compile_stock(func: Any, out_idx: Any = None, target: Any = "auto", **options: Any) -> Any:
    """Runs `tilelang.compile` with stock TileLang's lowering, but our toolchain and simulator.

    It switches TileLang for the whole process meanwhile, so no other thread should be compiling.
    """
    with _switched((_runtime,)):
        kernel = tilelang.compile(func, out_idx, target=target, **options)
        adapter.executable_of(kernel)  # Lowers a GPU's kernel again while that gives stock's.
        return kernel


@contextmanager
def _switched(parts: _Parts) -> Iterator[None]:
    """Installs just these parts meanwhile. Other threads that would switch wait."""
    with _lock:
        _borrowed.append((threading.get_ident(), arch := _enabled_arch()))
        try:
            _switch(arch or _DEFAULT, parts)
            yield
        finally:
            _switch(arch, _EVERYTHING)
            _borrowed.pop()


def _restore_after_fork() -> None:
    """Does in the child what another thread would have done on leaving `_switched`."""
    if _borrowed and _borrowed[0][0] != threading.get_ident():
        _switch(_borrowed[0][1], _EVERYTHING)
        _borrowed.clear()


os.register_at_fork(after_in_child=_restore_after_fork)


def _switch(arch: Arch | None, parts: _Parts = ()) -> None:
    global _installed
    with _lock, NO_FORK:
        if _installed:
            _installed[1].close()
        _installed = None
        if arch:
            with Patches() as patches:
                for install in parts:
                    install(patches, arch)
                _installed = arch, patches.pop_all()


# The compiler: our language, GEMM and passes.


def _compiler(patches: Patches, arch: Arch) -> None:
    for dialect in ("tilelang.language", "tilelang.rocm.language"):
        patches.add(f"{dialect}:gemm_v2", language.gemm_v2)
        patches.add(f"{dialect}:annotate_occupancy", language.annotate_occupancy)
        patches.around(f"{dialect}:cast", tracing.cast)
    patches.edit("tilelang.tileop.gemm.registry:_GEMM_IMPLS", _with_our_gemm)
    patches.around("tilelang.tileop.gemm:Gemm._select_gemm_instruction", _select_instruction)
    patches.around("tilelang.engine.lower:_lower_with_context_impl", _lower_and_print)
    patches.around("tilelang.engine.lower:_prepare_device_codegen_mod", _prepare_for_printing)
    patches.around("tilelang.backend.module:BackendContext.codegen_host", _print_host)
    patches.around("tilelang.cache.kernel_cache:KernelCache.cached", _look_up)
    patches.around("tilelang.language.eager.builder:Macro.__call__", _expand_macro)
    patches.around("tilelang.language.eager.builder:Builder.bind_immutable", tracing.bind)
    patches.around("tilelang.language.eager.builder:Builder.resolve_call", tracing.resolve_call)
    patches.around("tilelang.language.gemm_op:_legalize_buffer_arg", tracing.gemm_operand)
    patches.around("tilelang.language.dtypes:dtype.__call__", tracing.typed)
    patches.around("tilelang.language.eager.builder:Builder.assign_slice", tracing.store)
    patches.replace("tilelang.cuda.debug:_IS_CUDA_AVAILABLE", lambda _: True)  # T.device_assert.
    _edit_rocm(patches, lambda stock: dataclasses.replace(stock, pipelines={"hip": _PIPELINE}))


def _with_our_gemm(entries: list[Any]) -> list[Any]:
    index = [entry.inst_name for entry in entries].index("rocm.mfma")
    entries[index] = dataclasses.replace(entries[index], impl_class=tileop.GemmMFMA)
    return entries


def _select_instruction(stock: Stock, self: Any, thread_nums: Any, target: Any) -> Any:
    """Refuses MFMA's own arguments on other backends. Every backend's GEMM passes here."""
    check_target(target, self.annotations or {})
    return stock(self, thread_nums, target)


def _lower_and_print(stock: Stock, func_or_mod: Any, context: Any, **options: Any) -> Any:
    if context.name != "rocm":
        return stock(func_or_mod, context, **options)
    refusal = refusing(func_or_mod, "TileLang cannot compile this kernel")
    with uncollected(), interruptible(), refusal:
        return stock(tracing.as_written(func_or_mod), context, **options)


def _prepare_for_printing(stock: Stock, device_mod: Any) -> Any:
    prepared = stock(device_mod)
    for_hip = all(map(passes.is_kernel, prepared.functions.values()))
    return passes.for_printing(prepared) if for_hip else prepared


def _print_host(stock: Stock, self: Any, mod: Any) -> Any:
    return stock(self, passes.for_printing(mod) if self.name == "rocm" else mod)


def _look_up(stock: Stock, self: Any, func: Any = None, *args: Any, **options: Any) -> Any:
    return stock(self, tracing.as_written(func), *args, **options)


def _expand_macro(stock: Stock, self: Any, /, *args: Any, **options: Any) -> Any:
    """Gives the caller's line to the code from TileLang's own macros, such as `T.reduce_max`."""
    builder, file = Builder.current(), Path(self.orig_func.__code__.co_filename)
    if builder is None or not file.is_relative_to(Path(tilelang.__file__).parent):
        return stock(self, *args, **options)
    before, builder._spans_enabled = builder._spans_enabled, False
    try:
        return stock(self, *args, **options)
    finally:
        builder._spans_enabled = before


def _lower(mod: Any, target: Any) -> Any:
    with target:  # `tilelang.lower` does not enter it, and the passes need it.
        return name_kernels(passes.lower_module(mod, target), mod)


_PIPELINE = PassPipeline("hip", _lower)


def _edit_rocm(patches: Patches, change: Callable[[Any], Any]) -> None:
    patches.edit(
        "tilelang.backend.module:_BACKENDS", lambda known: {**known, "rocm": change(known["rocm"])}
    )


# The runtime: targets, the simulator, and caches that keep the two states apart.


def _runtime(patches: Patches, arch: Arch) -> None:
    detector = TargetDetectorSpec(_NAME, lambda: targets.detect(arch))
    normalizer = TargetNormalizerSpec(_NAME, lambda target: targets.normalize(target, arch))
    patches.edit("tilelang.backend.target:_TARGET_DETECTORS", lambda d: {_NAME: detector, **d})
    patches.edit("tilelang.backend.target:_TARGET_NORMALIZERS", lambda d: {_NAME: normalizer, **d})
    patches.function("tvm_callback_rocm_get_arch", lambda *_: targets.default_chip(arch.name))
    patches.function("tilelang_callback_hip_compile", gpu.compile_hip)
    patches.around("tilelang.contrib.rocm:_which_all", _with_rocm_home)
    patches.around("tilelang.engine.lower:host_codegen", _compile_host)
    patches.replace("tvm.contrib.cc:subprocess", lambda _: _FORK_SAFE_SUBPROCESS)
    patches.around("tilelang.jit.adapter.libgen:LibraryGenerator.compile_lib", _compile_library)
    launch = "tilelang.jit.adapter.wrapper:TLHIPSourceWrapper.get_kernel_launch_code"
    patches.around(launch, gpu.launch_statement)

    _edit_rocm(patches, _Backend.extending)
    caches = {adapter.SIMULATOR.name: adapter.CACHE}
    patches.edit("tilelang.cache:_dispatch_map", lambda stock: {**stock, **caches})
    patches.around("tilelang.jit.kernel:JITKernel._create_adapter_from_artifact", _create_adapter)
    keeping_errors = gpu.keeping_compile_errors()  # As a decorator.
    patches.replace("tilelang.jit.kernel:JITKernel._compile_and_create_adapter", keeping_errors)
    patches.around("tilelang.jit.kernel:JITKernel._set_adapter", _set_adapter)
    patches.replace("tilelang.jit.kernel:JITKernel.resource_usage", _resource_usage)
    patches.around("tilelang.jit.kernel:JITKernel.export_library", _export)
    patches.around("tilelang.profiler:Profiler.do_bench", _profile)
    patches.around("tilelang.profiler.bench:_do_bench_impl", _bench)

    patches.memo("tilelang.jit:JITImpl._kernel_cache", target_model(arch))
    patches.memo("tilelang.jit:JITImpl._call_form_cache", target_model(arch))
    patches.replace(
        "tilelang.jit:_compile_in_process", lambda _: _Worker(arch.name, arch.compute_units)
    )


class _Backend(BackendModule):
    """Extends TileLang's ROCm backend to simulate a chip that is not in this machine."""

    @classmethod
    def extending(cls, stock: Any) -> _Backend:
        fields = {f.name: getattr(stock, f.name) for f in dataclasses.fields(stock) if f.init}
        fields["execution_backends"] += (adapter.SIMULATOR,)
        fields["toolchain_stamp"] = lambda: {  # TileLang adds this to the key of each kernel.
            _NAME: adapter.package_stamp(),
            "lowering": "ours" if stock.pipelines["hip"] is _PIPELINE else "stock",
            "compiler": toolchain.stamp(),
        }
        return cls(**fields)

    def resolve_execution_backend(self, requested: str | None, target: Any) -> Any:
        chosen = super().resolve_execution_backend(requested, target)
        return chosen if targets.runs_on_gpu(target) else adapter.SIMULATOR


def _with_rocm_home(stock: Stock, *args: Any) -> list[str]:
    home = os.environ.get("ROCM_HOME")
    return [*stock(*args), *([os.path.join(home, "bin", "hipcc")] if home else [])]


def _compile_host(stock: Stock, host_mod: Any, context: Any) -> Any:
    if context.name == "rocm":
        host_mod = passes.each(arguments.with_torch_workspaces)(host_mod)
    return stock(host_mod, context)


_FORK_SAFE_SUBPROCESS = SimpleNamespace(**{**vars(subprocess), "Popen": processes.start})


def _compile_library(stock: Stock, self: Any, *args: Any, **options: Any) -> None:
    if self.target.kind.name == "hip":
        gpu.compile_library(self)
    else:
        stock(self, *args, **options)


def _is_ours(kernel: Any) -> bool:
    return isinstance(kernel.backend, _Backend)


def _is_simulated(kernel: Any) -> bool:
    return kernel.execution_backend == adapter.SIMULATOR.name


def _create_adapter(
    stock: Stock, self: Any, tilelang_func: Any, out_idx: Any, artifact: Any, *more: Any
) -> Any:
    if _is_ours(self):
        artifact.params = adapter.params_of(self)
    if _is_simulated(self):
        return adapter.SimulatorAdapter(self, Lowered.from_artifact(artifact), out_idx)
    if _is_ours(self) and self.execution_backend == "cython":
        artifact.kernel_source = gpu.source_for_hipcc(self)
    return stock(self, tilelang_func, out_idx, artifact, *more)


def _set_adapter(stock: Stock, self: Any, adapter: Any) -> None:
    if _is_ours(self) and not _is_simulated(self):
        adapter.func = gpu.caller(self, adapter)
    stock(self, adapter)


def _resource_usage(stock: property) -> property:
    """Reads the usage from our build. TileLang reads it from the remarks of its own hipcc call."""

    def read(self: Any) -> Any:
        if not _is_ours(self):
            return stock.__get__(self)
        build = self.adapter.simulated.build if _is_simulated(self) else gpu.build_of(self)
        return adapter.resource_usage(build)

    return property(read)


def _export(stock: Stock, self: Any, kernel_file: Any) -> None:
    (libraries.export if _is_ours(self) else stock)(self, kernel_file)


_NEEDS_GPU = (
    "do_bench needs a GPU, and this kernel runs on the simulator, whose speed says nothing of the "
    "chip's: use tilelang_mfma.report(kernel) for an estimate"
)


def _profile(stock: Stock, self: Any, *args: Any, **options: Any) -> Any:
    timed = options.get("func", args[0] if args else None) or self.adapter
    if isinstance(getattr(timed, "adapter", timed), adapter.SimulatorAdapter):
        raise RuntimeError(_NEEDS_GPU)
    return stock(self, *args, **options)


def _bench(stock: Stock, fn: Any, **options: Any) -> Any:
    if not (targets.local_chips() or devices.has_gpu()):
        raise RuntimeError(_NEEDS_GPU)
    return stock(fn, **options)


@dataclass(frozen=True)
class _Worker:
    """Compiles in a process of `par_compile`, in the state of the process that sent the work.

    An enabled parent sends this object itself. A disabled one sends only the name of TileLang's
    function, which finds this object if the worker's copy of `__main__` has called `enable()`.
    """

    chip: str
    compute_units: int
    parents_gpus: tuple[str, ...] | None = None
    """Set once it is pickled, so that no worker has to start the GPU's driver to list them."""
    parents_stamp: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        parents = targets.local_chips(), adapter.package_stamp()
        return _Worker, (self.chip, self.compute_units, *parents)

    def __call__(self, config: Any, task: Any) -> Any:
        with _lock:
            disable()
            stock = importlib.import_module("tilelang.jit")._compile_in_process
            if self.parents_gpus is not None:
                enable(self.chip, compute_units=self.compute_units)
        if self.parents_stamp not in (None, adapter.package_stamp()):
            # The package was upgraded since the parent loaded it, and made the key.
            task = dataclasses.replace(task, key=digest(task.key, adapter.package_stamp()))
        with devices.assuming(self.parents_gpus):
            return stock(config, task)


# Tuning: our search runs in place of TileLang's, and calls on it to time kernels on a GPU.


def _tuner(patches: Patches, arch: Arch) -> None:
    patches.around("tilelang.autotuner.tuner:AutoTuner.run", _tune)
    patches.around("tilelang.autotuner.tuner:AutoTuner.generate_cache_key", _tuning_key)
    patches.memo("tilelang.autotuner.tuner:AutoTuneImpl._tuner_cache", target_model(arch))
    patches.around("tilelang.autotuner.tuner:AutoTuneImpl.__call__", _call_tuned)
    patches.require("tilelang.autotuner.tuner:AutoTuner._ensure_jit_functions")
    patches.require("tilelang.autotuner.tuner:AutoTuner._kernel_parameters")


def _context(tuner: Any) -> Any:
    options = tuner.compile_args
    return create_backend_context(options.target, options.target_host, options.execution_backend)


def _call_tuned(stock: Stock, self: Any, /, *args: Any, **options: Any) -> Any:
    """Clears a tuned function's cached winners when the settings that check results change."""
    check = _CHECK(self)
    if self._tuner_cache.setdefault(_NAME, check) != check:
        self._tuner_cache.clear()
        self._tuner_cache[_NAME] = check
    return stock(self, *args, **options)


def _tuning_key(stock: Stock, self: Any, *args: Any) -> str | None:
    """Turns off TileLang's tuning cache on ROCm, as its key does not tell our kernels apart."""
    return None if _context(self).name == "rocm" else stock(self, *args)


def _tune(stock: Stock, self: Any, *args: Any, **options: Any) -> Any:
    context = _context(self)
    if context.name != "rocm" or not find_arch(str(context.target.attrs["mcpu"])):
        return stock(self, *args, **options)
    given_args, given_options = self._kernel_parameters or ((), ())
    if callable(self.configs):
        self.configs = self.configs(*given_args, **dict(given_options))
    configs = list(self.configs)
    parameters = list(inspect.signature(self.fn).parameters)
    knobs = {name for config in configs for name in config} - {"pass_configs"}
    given = {*parameters[: len(given_args)], *dict(given_options)}
    if not configs or knobs - set(parameters) or given & set(configs[0]):
        return stock(self, *args, **options)  # It has nothing to tune, or an error to raise.

    def keywords(config: Any) -> dict[str, Any]:
        chosen = {name: value for name, value in config.items() if name in knobs}
        return {**chosen, "__pass_configs__": config.get("pass_configs")}

    run = inspect.signature(stock).bind(self, *args, **options).arguments
    timer = _Timer(stock, run)
    compile_one, elaborate = self._ensure_jit_functions()
    search = tuning.Search(
        configs=configs,
        elaborate=lambda config: elaborate(**keywords(config)),
        compile=lambda config: compile_one(**keywords(config)),
        survey=lambda function: passes.survey(function, context.target),
        context=context,
        compile_args=self.compile_args,
        profile_args=self.profile_args,
        timer=None if context.execution_backend is adapter.SIMULATOR else timer,
    )
    outcome = search.run()
    config = dict(outcome.best.config)
    kernel = search.compile(config).update_tuner_result(outcome.latency, config, timer.ref_latency)
    kernel.tuning = outcome
    source = kernel.get_kernel_source()
    return AutotuneResult(
        kernel.latency, config, kernel.ref_latency, source, kernel.prim_func, kernel
    )


@dataclass
class _Timer:
    """Runs TileLang's tuner on the configurations that pruning left."""

    run: Stock
    arguments: dict[str, Any]
    ref_latency: float = float("nan")

    def __call__(self, configs: list[Any]) -> list[tuning.Trial]:
        trials = [tuning.Trial(config, reason="was not the fastest") for config in configs]

        def record(report: dict[str, Any]) -> None:
            reason = report["error"] or report["status"]
            cost = report["latency_ms"]
            reason = None if cost is not None else reason.strip().splitlines()[-1]
            trials[report["index"]] = tuning.Trial(configs[report["index"]], cost, reason)
            if listener := self.arguments.get("on_trial"):
                listener(report)

        tuner = copy.copy(self.arguments["self"])
        tuner.configs = configs
        reports = {} if self.arguments.get("early_stop") else {"on_trial": record}
        options = {**self.arguments, **reports}
        del options["self"]
        result = self.run(tuner, **options)
        trials[configs.index(result.config)] = tuning.Trial(result.config, result.latency)
        self.ref_latency = result.ref_latency
        return trials


_EVERYTHING = (_compiler, _runtime, _tuner)
