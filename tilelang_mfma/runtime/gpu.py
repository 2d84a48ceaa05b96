"""Gives TileLang's own backends for an AMD GPU our code, argument checks and register counts."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from tilelang.rocm.target import target_get_mcpu

from tilelang_mfma import forks, toolchain
from tilelang_mfma.arch import ALIGNMENT
from tilelang_mfma.device import helpers, ir

from .adapter import build_options, device_flags
from .expressions import tirx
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
    """Re-raises the original error of `compile_hip`, whose C++ caller keeps only the text."""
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
    if kernel.execution_backend == "cython":
        return toolchain.build_with_hipcc(kernel.adapter.get_host_source(), *build_options(kernel))
    return toolchain.build_for_gpu(kernel.kernel_source, *build_options(kernel))


def source_for_hipcc(kernel: Any) -> str:
    return toolchain.for_hipcc(kernel.kernel_source, *build_options(kernel))


def compile_library(generator: Any) -> None:
    """Builds the cython backend's library around device code that has all of its wait states.

    TileLang's own single call of hipcc would leave no step at which to add them.
    """
    chip = target_get_mcpu(generator.target)
    inputs = generator.lib_code, chip, device_flags(generator.pass_configs, generator.compile_flags)
    device = toolchain.build_with_hipcc(*inputs).code_object
    library = toolchain.require_hipcc().shared_library(*inputs, device)
    generator.srcpath = _persistent_file(generator.lib_code.encode(), ".cpp")
    generator.libpath = _persistent_file(library, ".so")


def _persistent_file(content: bytes, suffix: str) -> str:
    """Writes a file that outlives the call, as TileLang loads it and later caches it by path."""
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        file.write(content)
    return file.name


def launch_statement(
    plain: Callable[..., str],
    self: Any,
    function_name: str,
    grid_str: str,
    block_str: str,
    smem_str: str,
    call_args: str,
    *more: Any,
) -> str:
    """Writes the cython backend's launch, which is cooperative if the kernel has `T.sync_grid`."""
    calls = ir.nodes(self.device_mod[function_name].body, tirx.Call)
    if "tl.sync_grid" not in map(ir.op_name, calls):
        return plain(self, function_name, grid_str, block_str, smem_str, call_args, *more)
    values = function_name, grid_str, block_str, str(smem_str), "stream", call_args
    launch = f"tl_mfma::launch_cooperatively({', '.join(filter(None, values))})"
    return f"\n#ifndef __HIP_DEVICE_COMPILE__\n\tTILELANG_CHECK({launch});\n#endif\n"


def caller(kernel: Any, adapter: Any) -> Callable[..., Any]:
    """Returns the function that replaces the adapter's own, and checks the arguments."""
    chip = target_get_mcpu(kernel.target)
    signature = Signature(kernel.prim_func, adapter.result_idx, chip)
    if kernel.execution_backend == "tvm_ffi":
        forks.free_locks_of(adapter)
        return Launcher(
            signature, chip, lambda *values: adapter.get_exportable_executable()(*values)
        )
    is_direct = f"{helpers.BUFFER_LOAD_TO_LDS}<" in adapter.get_kernel_source(kernel_only=True)
    return _with_our_checks(adapter.func, signature, ALIGNMENT if is_direct else 1)


def _with_our_checks(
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
