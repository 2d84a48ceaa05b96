"""`tilelang-mfma doctor`: says what is installed, and multiplies with each instruction."""

import platform
import sys
from collections.abc import Sequence
from importlib import metadata

import tilelang_mfma
from tilelang_mfma.arch import ARCHS, GFX942, Arch
from tilelang_mfma.tools.instructions import Filter, operand_pairs
from tilelang_mfma.tools.views import counted

_PACKAGES = ("tilelang-mfma", "tilelang", "torch", "numpy", "matplotlib", "ziglang")


def _say(label: str, text: str, width: int = 16) -> None:
    print(f"{label:<{width}}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def examine(archs: Sequence[Arch], words: Sequence[str]) -> bool:
    """Whether all is well. With no `archs`, those of the local GPUs are tried, or else gfx942."""
    _say("python", f"{platform.python_version()} ({sys.executable})")
    for package in _PACKAGES:
        _say(package, _version(package))
    tilelang_mfma.enable()
    # These load TileLang, and the versions above are wanted most when that fails.
    from tilelang_mfma import toolchain
    from tilelang_mfma.runtime.devices import local_chips
    from tilelang_mfma.tools.checkup import multiply

    compiler, chips = toolchain.find_compiler(), local_chips()
    _say("compiler", f"{compiler.name} ({compiler.path}): {compiler.version.splitlines()[0]}")
    _say("GPU", ", ".join(chips) or "no AMD GPU that torch can use: kernels run on the simulator")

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
