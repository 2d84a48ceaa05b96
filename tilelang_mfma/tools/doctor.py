"""Says what is installed, and multiplies with each instruction, for `tilelang-mfma doctor`."""

import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

import tilelang_mfma
from tilelang_mfma.arch import ARCHS, GFX942, Arch
from tilelang_mfma.tools.instructions import Filter, operand_pairs
from tilelang_mfma.tools.views import counted

_PACKAGES = ("tilelang-mfma", "tilelang", "torch", "numpy", "matplotlib", "ziglang")
_NEED_HIPCC = "T.print on a GPU, T.sync_grid and the cython backend"
_PRINTING_KERNEL = """#include <tl_templates/hip/common.h>
#include <tl_templates/hip/debug.h>
extern "C" __global__ void checkup(int value) { printf("%d", value); }
"""
_JSON_VERSION = 1
_SIZE_STEP = 128
_COLUMNS = "{:<34}{:>10}{:>11}{:>10}{:>24}"
_HEADINGS = (
    "kernel, checked against torch",
    "measured",
    "estimated",
    "torch",
    "measured / estimated",
)
_NOTHING_TO_TIME = (
    "Nothing was timed: --bench needs a gfx90a, gfx942 or gfx950 and ROCm's build of torch, and "
    "torch sees {} of AMD's here. `tilelang-mfma report` gives estimates without one."
)


def _say(label: str, text: str, width: int = 16) -> None:
    print(f"{label:<{width}}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _hipcc() -> str:
    """Says what hipcc can build, which it finds by trying."""
    from tilelang_mfma import toolchain

    if not (hipcc := toolchain.find_hipcc()):
        return f"not found: only {_NEED_HIPCC} need it"
    try:
        _ = toolchain.build_with(hipcc, _PRINTING_KERNEL, GFX942.name, ()).code_object
    except (toolchain.CompileError, toolchain.MissingCompilerError) as error:
        return f"{hipcc.path} fails, and {_NEED_HIPCC} need that of ROCm 6.2 or later: {error}"
    scales = " and MX scales" if hipcc.builds_mx_scales else ", but its MX scales need ROCm 7"
    return f"{hipcc.path}: builds T.print{scales}"


def _rocm() -> str:
    import torch

    from tilelang_mfma import toolchain

    found = f"{torch.version.hip}, in torch" if torch.version.hip else "not in this build of torch"
    version = toolchain.CODE_OBJECT_VERSION
    return f"{found}. A GPU needs 6.0 or later, which loads our code objects of version {version}"


def _gpu(chip: str) -> Arch | None:
    """Describes the local GPU that is this chip, if we serve it."""
    from tilelang_mfma.runtime import targets

    return targets.default_product(chip, GFX942) if chip in ARCHS else None


def _described(chip: str) -> str:
    gpu = _gpu(chip)
    return f"{chip} ({counted(gpu.compute_units, 'compute unit')})" if gpu else chip


def examine(archs: Sequence[Arch], words: Sequence[str]) -> bool:
    """Checks each instruction on `archs`, the local GPUs or gfx942, and says if all is well."""
    _say("python", f"{platform.python_version()} ({sys.executable})")
    for package in _PACKAGES:
        _say(package, _version(package))
    tilelang_mfma.enable()
    # These load TileLang, and the versions above are wanted most when that fails.
    from tilelang_mfma import toolchain
    from tilelang_mfma.runtime import targets
    from tilelang_mfma.tools.checkup import multiply

    compiler, chips = toolchain.find_compiler(), targets.local_chips()
    _say("compiler", f"{compiler.name} ({compiler.path}): {compiler.version.splitlines()[0]}")
    _say("hipcc", _hipcc())
    _say("ROCm", _rocm())
    gpus = ", ".join(map(_described, chips))
    _say("GPU", gpus or "no AMD GPU that torch can use: kernels run on the simulator")

    outcomes: list[bool] = []
    for arch in archs or [ARCHS[chip] for chip in chips if chip in ARCHS] or [GFX942]:
        print(f"\n{arch.name}, on {'the GPU' if arch.name in chips else 'the simulator'}:")
        for instruction in Filter([arch], words=words):
            problem = None
            try:
                multiply(instruction, arch, *operand_pairs(instruction, arch)[0])
            except Exception as error:
                problem = f"FAILED: {type(error).__name__}: {error}"
            _say(f"  {instruction.name}", problem or "exact", 32)
            outcomes.append(problem is None)
    if not outcomes:
        raise ValueError(f"no instruction matches {' '.join(words)!r}: try other words, or --arch")
    print(f"\n{sum(outcomes)} of {counted(len(outcomes), 'GEMM')} exact")
    return all(outcomes)


def bench(size: int, as_json: bool) -> bool:
    """Prints the times, and returns whether every kernel that ran was right."""
    if size <= 0 or size % _SIZE_STEP:
        raise ValueError(f"--size is {size}: give a positive multiple of {_SIZE_STEP}")
    tilelang_mfma.enable()
    from tilelang_mfma import toolchain
    from tilelang_mfma.runtime import targets
    from tilelang_mfma.tools.bench import results

    chip = next(iter(targets.local_chips()), "")
    gpu = _gpu(chip)
    note = None if gpu else _NOTHING_TO_TIME.format(f"only a {chip}" if chip else "no GPU")
    found = []
    if not as_json:
        headings = f"{_described(chip)}, in microseconds:\n{_COLUMNS.format(*_HEADINGS)}"
        print(note or headings, flush=True)
    for result in results(size) if gpu else ():
        found.append(result)
        if not as_json:
            print(_line(result), flush=True)
    if as_json:
        record = {
            "version": _JSON_VERSION,
            "gpu": chip or None,
            "compute_units": gpu and gpu.compute_units,
            "note": note,
            "compiler": toolchain.find_compiler().version.splitlines()[0],
            "packages": {package: _version(package) for package in _PACKAGES},
            "kernels": list(map(asdict, found)),
        }
        print(json.dumps(record, indent=2))
    return not any(result.problem for result in found)


def _line(result: Any) -> str:
    if result.problem:
        return f"{result.kernel:<34}FAILED: {result.problem}"
    times = (f"{time:.1f}" for time in (result.measured_us, result.estimated_us, result.torch_us))
    return _COLUMNS.format(result.kernel, *times, f"{result.measured_us / result.estimated_us:.2f}")
