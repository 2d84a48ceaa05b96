"""Sends every kernel of a case through one lowering, and watches what becomes of it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tilelang
import torch
from tilelang.backend.target import determine_target

import tilelang_mfma
from tilelang_mfma import runtime, sim
from tilelang_mfma.runtime.devices import copies
from tilelang_mfma.seams.backend import compile_stock

from . import device, tuning
from .agreement import require_agreement
from .case import Check, Lowering, Outcome, Status

_WORK_LIMIT = 5_000_000
"""Instructions in one launch, which take the simulator some seconds."""

_compile, _lower = tilelang.compile, tilelang.lower
_call, _run = runtime.Executable.__call__, runtime.Launch.run


class Skipped(BaseException):
    """The case cannot run here. Not an `Exception`, which a test might be waiting for."""


class Session:
    """The state of one process. TileLang's entry points lead here from `install` on."""

    def __init__(self) -> None:
        self._chip, self._lowering, self._check = "gfx942", Lowering.OURS, Check.OWN
        self._sources: dict[runtime.Executable, dict[str, Any]] = {}
        self._twins: dict[runtime.Executable, runtime.Executable] = {}
        self._compiled = self._calls = self._compared = 0
        self._latest: Any = None
        self._inside_stock = False

    def install(self, chip: str) -> None:
        """Redirects TileLang's entry points here. Call it before the case imports them."""
        self._chip = chip
        device.pretend(chip)
        jit = importlib.import_module("tilelang.jit")
        tilelang.compile = jit.compile = self.compile
        tilelang.par_compile = jit.par_compile = self._compile_each
        tilelang.lower = tilelang.engine.lower = self.lower
        importlib.import_module("tilelang.engine.lower").lower = self.lower
        runtime.Executable.__call__ = lambda executable, *inputs: self._call(executable, inputs)
        runtime.Launch.run = _run_if_small
        self._remove_timing()

    def start(self, lowering: Lowering, check: Check, chip: str) -> None:
        self._lowering, self._check = lowering, check
        if chip != self._chip:
            self.install(chip)
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)

    def finish(self) -> Outcome:
        """Judges a case that raised nothing. One that only timed its kernel has it compared."""
        if self._check is Check.STOCK and self._latest and not self._calls:
            self._latest.get_profiler(tilelang.TensorSupplyType.Normal).run_once()
        if not self._compiled:
            return Outcome(Status.SKIP, "compiles no kernel")
        if not self._calls:
            return Outcome(Status.PASS, Check.COMPILES)
        if self._check is Check.STOCK and not self._compared:
            return Outcome(Status.PASS, Check.NONE)
        return Outcome(Status.PASS, self._check)

    def compile(self, *args: Any, **options: Any) -> Any:
        if self._inside_stock:  # `compile_stock` calls `tilelang.compile`.
            return _compile(*args, **options)
        options = inspect.signature(_compile).bind(*args, **options).arguments
        options["target"] = _hip_target(options.get("target"))
        self._compiled += 1
        ours = self._lowering is Lowering.OURS
        kernel = _compile(**options) if ours else self._compile_stock(options)
        self._sources[runtime.executable_of(kernel)] = options
        self._latest = kernel
        return kernel

    def lower(self, func_or_mod: Any, target: Any = "auto", *args: Any, **options: Any) -> Any:
        target = _hip_target(target)
        self._compiled += 1
        with contextlib.nullcontext() if self._lowering is Lowering.OURS else self._disabled():
            return _lower(func_or_mod, target, *args, **options)

    def _compile_stock(self, options: dict[str, Any]) -> Any:
        self._inside_stock = True
        try:
            return compile_stock(**options)
        finally:
            self._inside_stock = False
            self._remove_timing()

    @contextlib.contextmanager
    def _disabled(self) -> Iterator[None]:
        tilelang_mfma.disable()
        try:
            yield
        finally:
            tilelang_mfma.enable(self._chip)
            self._remove_timing()

    def _remove_timing(self) -> None:
        """Stubs the profiler and the tuner, which each change of lowering puts back."""
        tilelang.Profiler.do_bench = lambda *_, **__: 1.0
        tuning.install(self._usable)

    def _compile_each(self, funcs: Any, *args: Any, **options: Any) -> list[Any]:
        for name in ("num_workers", "ignore_error", "executor"):
            options.pop(name, None)
        return [self.compile(func, *args, **options) for func in funcs]

    def _usable(self, make: Callable[[], Any]) -> Any:
        """Makes the kernel. Returns None, not an error, only if stock cannot use it either."""

        def fitting() -> Any:
            kernel = make()
            executable = runtime.executable_of(kernel)
            with contextlib.suppress(ValueError):  # A dynamic shape has no launch without inputs.
                if any(map(self._overflows_lds, executable.launches())):
                    raise MemoryError(f"the configuration needs more LDS than {self._chip} has")
            return kernel

        try:
            return fitting()
        except Exception:
            if self._lowering is Lowering.OURS and self._stock_can(fitting):
                raise
            return None

    def _overflows_lds(self, launch: runtime.Launch) -> bool:
        return launch.dynamic_lds + launch.kernel.resources.lds_bytes > device.LDS_BYTES[self._chip]

    def _stock_can(self, action: Callable[[], Any]) -> bool:
        self._lowering = Lowering.STOCK
        try:
            action()
        except Exception:
            return False
        finally:
            self._lowering = Lowering.OURS
        return True

    def _twin(self, executable: runtime.Executable) -> runtime.Executable:
        if executable not in self._twins:
            kernel = self._compile_stock(self._sources[executable])
            self._twins[executable] = runtime.executable_of(kernel)
        return self._twins[executable]

    def _call(self, executable: runtime.Executable, inputs: tuple[Any, ...]) -> Any:
        self._calls += 1
        if self._check is not Check.STOCK or self._lowering is Lowering.STOCK:
            return _call(executable, *inputs)
        stock_inputs = copies(inputs, "cpu")
        outputs = _call(executable, *inputs)
        try:
            stock_outputs = _call(self._twin(executable), *stock_inputs)
        except Exception as error:
            print(f"stock cannot run {executable.signature.name}: {error}")
            self._check = Check.NONE
            return outputs
        pairs = zip(_tensors(inputs, outputs), _tensors(stock_inputs, stock_outputs), strict=True)
        for index, (ours, stock) in enumerate(pairs):
            require_agreement(f"tensor {index} of {executable.signature.name}", ours, stock)
        self._compared += 1
        return outputs


def _tensors(inputs: Any, outputs: Any) -> list[torch.Tensor]:
    values = [*inputs, *(outputs if isinstance(outputs, list) else [outputs])]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _hip_target(target: Any) -> Any:
    if isinstance(target, str) and target == "cpu":  # No such target exists: this was "cuda".
        target = "hip"
    try:
        found = determine_target(target or "auto", return_object=True)
    except (AssertionError, ValueError):
        raise Skipped("is for another target") from None
    if found.kind.name != "hip":
        raise Skipped("is for another target")
    return found


@functools.wraps(_run)
def _run_if_small(launch: runtime.Launch, **options: Any) -> sim.Run:
    try:
        return _run(launch, work_limit=_WORK_LIMIT, progress=False, **options)
    except sim.LaunchTooLarge:
        raise Skipped("compiles, but is too large to simulate") from None


SESSION = Session()
