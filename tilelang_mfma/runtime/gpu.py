"""What we add to TileLang's own way of running a kernel on an AMD GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilelang.rocm.backend import tilelang_callback_hip_compile
from tilelang.rocm.target import target_get_mcpu

from tilelang_mfma import toolchain

from .adapter import device_flags
from .signature import Signature


def compile_hip(source: str, target: Any, pass_configs: Any = None) -> bytearray:
    """TileLang's own call to hipcc where ROCm is installed, and our toolchain elsewhere."""
    if toolchain.find_compiler().name == "hipcc":
        return tilelang_callback_hip_compile(source, target, pass_configs)
    built = toolchain.build(str(source), target_get_mcpu(target), device_flags(pass_configs))
    return bytearray(built.code_object)


def explained(call: Callable[..., Any], kernel: Any, outputs: list[int]) -> Callable[..., Any]:
    """Gives a GPU kernel the simulator's messages for bad arguments.

    TileLang's checks run in C, so ours run only once those have failed, or for an fp8 tensor of
    another encoding, which TileLang would accept.
    """
    signature = Signature(kernel.prim_func, outputs, target_get_mcpu(kernel.target))
    fp8 = {i: p.torch_dtype for i, p in enumerate(signature.inputs) if p.dtype.startswith("float8")}

    @functools.wraps(call)
    def checked(*inputs: Any, **options: Any) -> Any:
        if fp8 and any(
            getattr(x, "dtype", fp8[i]) != fp8[i] for i, x in enumerate(inputs) if i in fp8
        ):
            signature.check(inputs, ("cuda",))
        try:
            return call(*inputs, **options)
        except (RuntimeError, TypeError, ValueError):
            signature.check(inputs, ("cuda",))
            raise

    return checked


def warn_of_spills(kernel: Any) -> None:
    """From the remarks that TileLang collects from hipcc."""
    for symbol, used in kernel.resource_usage.items():
        spills = int(used.extra.get("VGPRs Spill", 0))
        chip = target_get_mcpu(kernel.target)
        toolchain.warn_of_spill(symbol, chip, spills, used.scratch_bytes)
