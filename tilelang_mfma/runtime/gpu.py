"""What TileLang's own backends for an AMD GPU take from us: code, checks and register counts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from tilelang.rocm.target import target_get_mcpu

from tilelang_mfma import toolchain
from tilelang_mfma.arch import ALIGNMENT
from tilelang_mfma.device import helpers

from .adapter import build_options, device_flags
from .launcher import Launcher
from .signature import Signature

_FAILURES: ContextVar[list[Exception]] = ContextVar("failures")


def compile_hip(source: str, target: Any, pass_configs: Any = None) -> bytearray:
    chip, flags = target_get_mcpu(target), device_flags(pass_configs)
    try:
        return bytearray(toolchain.build_for_gpu(str(source), chip, flags).code_object)
    except Exception as error:
        _FAILURES.get([]).append(error)
        raise


@contextlib.contextmanager
def keeping_compile_errors() -> Iterator[None]:
    """`compile_hip` is called from C++, which keeps only an error's text."""
    token = _FAILURES.set(failures := list[Exception]())
    try:
        yield
    except Exception:
        if not failures:
            raise
        raise failures[0] from None
    finally:
        _FAILURES.reset(token)


def build_of(kernel: Any) -> toolchain.Build:
    return toolchain.build_for_gpu(kernel.kernel_source, *build_options(kernel))


def source_for_hipcc(kernel: Any) -> str:
    return toolchain.for_hipcc(kernel.kernel_source, *build_options(kernel))


def caller(kernel: Any, adapter: Any) -> Callable[..., Any]:
    """What takes the place of the adapter's own function."""
    chip = target_get_mcpu(kernel.target)
    signature = Signature(kernel.prim_func, adapter.result_idx, chip)
    if kernel.execution_backend == "tvm_ffi":
        return Launcher(
            signature, chip, lambda *values: adapter.get_exportable_executable()(*values)
        )
    is_direct = f"{helpers.BUFFER_LOAD_TO_LDS}<" in adapter.get_kernel_source(kernel_only=True)
    return _explained(adapter.func, signature, ALIGNMENT if is_direct else 1)


def _explained(
    call: Callable[..., Any], signature: Signature, alignment: int
) -> Callable[..., Any]:
    """Gives the cython backend, which has host code of its own, our messages for bad arguments.

    Our checks run only once its own have failed, or for what it would wrongly accept.
    """

    @functools.wraps(call)
    def checked(*inputs: Any, **options: Any) -> Any:
        for parameter, value in zip(signature.inputs, inputs, strict=False):
            if not isinstance(value, torch.Tensor):
                continue
            if parameter.dtype.startswith("float8") and value.dtype != parameter.torch_dtype:
                signature.check(inputs, ("cuda",))
            if value.data_ptr() % alignment:
                raise ValueError(
                    f"{signature.name}: {parameter.name} does not start at a multiple of "
                    f"{alignment} bytes: pass .clone(), or use the default execution_backend"
                )
        values = signature.overlaps.resolved(inputs)
        try:
            return call(*values, **options)
        except (RuntimeError, TypeError, ValueError):
            signature.check(inputs, ("cuda",))
            raise

    return checked


def warn_of_spills(kernel: Any) -> None:
    """From the remarks that the cython backend collects from hipcc."""
    for symbol, used in kernel.resource_usage.items():
        spills = int(used.extra.get("VGPRs Spill", 0))
        chip = target_get_mcpu(kernel.target)
        toolchain.warn_of_spill(symbol, chip, spills, used.scratch_bytes)
