"""Builds the main kernels with ROCm's LLVM, and sets their loops beside the bundled compiler's.

The bundled clang parses the source that hipcc would get. ROCm's LLVM, from a wheel, then optimises
it and writes the machine code. Counts are exact; cycles are estimates.
"""

from __future__ import annotations

import argparse
import logging
import re
from collections.abc import Sequence
from unittest import mock

import tilelang

import tilelang_mfma
from benchmarks import rocm_backend
from benchmarks.__main__ import all_rows
from benchmarks.measure import measure
from tilelang_mfma import toolchain
from tilelang_mfma.toolchain import builds, compilers

_ROWS = (
    r".*/(gemm-(f16-nt-(128|256)-4096|mxfp4-nt-256-4096-preshuffled)|attention-128-bf16(-causal)?)"
)


class RocmLlvm(compilers.Zig):
    def assembly(self, source: str, arch: str, flags: Sequence[str]) -> str:
        parsing = [*flags, "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
        bounded = toolchain.for_hipcc(source, arch, flags)
        module, _ = self._generator(bounded, arch, parsing)(())
        return rocm_backend.assembly(module.decode(), arch)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rocm_llvm", description=__doc__)
    parser.add_argument("rows", nargs="?", default=_ROWS, metavar="REGEX", help="of the benchmark")
    pattern = parser.parse_args().rows
    tilelang_mfma.enable()
    tilelang.disable_cache()
    logging.getLogger("tilelang").setLevel(logging.WARNING)
    theirs = [RocmLlvm(compilers.find_zig().path)]
    print("| Row | Loop cycles, ROCm over bundled | VALU, bundled / ROCm | Scratch | Result |")
    print("|---|---|---|---|---|")
    for row in (row for row in all_rows() if re.fullmatch(pattern, row.name)):
        bundled = measure(row, "ours", check=False)
        with mock.patch.object(builds, "compilers_for", lambda arch: theirs):
            rocm = measure(row, "ours")
        cells = ["", "", ""]
        if rocm.counted:
            cells = [
                f"{rocm.estimated.loop_cycles / bundled.estimated.loop_cycles:.2f}",
                f"{bundled.counted.valu:.0f} / {rocm.counted.valu:.0f}",
                str(rocm.counted.scratch_bytes),
            ]
        print("|", " | ".join([row.name, *cells, rocm.problem or "matches torch"]), "|", flush=True)


if __name__ == "__main__":
    main()
