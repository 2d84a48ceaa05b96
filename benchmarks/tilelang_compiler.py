"""Compiles a TileLang kernel with our lowering or with stock's, on the same toolchain."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import tilelang

from benchmarks.launches import Launch, on_gpu
from benchmarks.replay.machine_code import MachineCode
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.seams.backend import compile_stock
from tilelang_mfma.toolchain import SpillWarning


def compile_tilelang(function: Any, arch: str, arguments: Sequence[Any], ours: bool) -> Launch:
    """Needs `tilelang_mfma.enable()`."""
    compiler = tilelang.compile if ours else compile_stock
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SpillWarning)  # The table shows it.
        kernel = compiler(function, target={"kind": "hip", "mcpu": arch})
        executable = executable_of(kernel)
        (launch,) = executable.launches(arguments)
    return Launch(
        source=kernel.get_kernel_source(),
        assembly=launch.assembly,
        grid=launch.grid,
        lds_bytes=launch.kernel.resources.lds_bytes + launch.dynamic_lds,
        simulate=launch.run,
        on_gpu=lambda: partial(kernel, *on_gpu(arguments)),
        fingerprint=lambda: MachineCode.of(executable).fingerprint(),
    )
