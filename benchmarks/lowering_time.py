"""How long lowering takes, ours against stock TileLang's, and how planning grows with GEMMs.

    python -m benchmarks.lowering_time

Times are this process's CPU time, the less of two runs. Our planner's memos are emptied
before each run, so every kernel is planned as if for the first time.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from typing import Any

import tilelang
import tilelang.language as T

import tilelang_mfma
from benchmarks import tilelang_gemms
from benchmarks.workloads import w4a16
from examples import flash_attention, kkt
from tilelang_mfma.seams.passes import survey

_RUNS = 2
_F16 = ("float16", "float32", "float16")


def _forget() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("tilelang_mfma."):
            for value in list(vars(module).values()):
                if callable(getattr(value, "cache_clear", None)):
                    value.cache_clear()
    gc.collect()


def _seconds(work: Callable[..., object], *arguments: Any) -> float:
    times = []
    for _ in range(_RUNS):
        _forget()
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def _lower(function: Any, chip: str) -> None:
    with tilelang.tvm.target.Target({"kind": "hip", "mcpu": chip}) as target:
        tilelang.lower(function, target=target)


def chain(count: int) -> Any:
    """Each result, cast, is the next GEMM's A."""

    @T.macro
    def links(previous, w, out, left):
        a, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.copy(previous, a)
        T.gemm_v2(a, w, c, transpose_B=left % 2 == 0, clear_accum=True)
        if left > 1:
            links(c, w, out, left - 1)
        else:
            T.copy(c, out)

    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16"), Out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            w = T.alloc_shared((64, 64), "float16")
            T.copy(X, w)
            links(X, w, Out, count)

    return main


def main() -> None:
    tilelang_mfma.enable()
    square, dynamic = (4096,) * 3, tuple(map(T.dynamic, "MNK"))
    kernels = {
        "GEMM 64×64×32": tilelang_gemms.gemm(*square, 64, 32, 256, 2, _F16, False, True),
        "GEMM 128×128×64": tilelang_gemms.gemm(*square, 128, 64, 256, 2, _F16, False, True),
        "GEMM 128×128×64, NN": tilelang_gemms.gemm(*square, 128, 64, 256, 2, _F16, False, False),
        "GEMM 256×256×64": tilelang_gemms.gemm(*square, 256, 64, 512, 2, _F16, False, True),
        "GEMM 128×128×64, dynamic": tilelang_gemms.gemm(
            *dynamic, 128, 64, 256, 2, _F16, False, True
        ),
        "attention": flash_attention.flash_attention(8, 8, 64, False),
        "KKT": kkt.kkt(2, 4, 128, varlen=True),
        "W4A16": w4a16.w4a16(512, 4096, 4096, "float16"),
    }
    print("| Kernel | Chip | Ours, s | Stock, s | Ratio |\n|---|---|---|---|---|")
    for chip in ("gfx942", "gfx950"):
        for name, function in kernels.items():
            tilelang_mfma.enable()
            ours = _seconds(_lower, function, chip)
            tilelang_mfma.disable()
            stock = _seconds(_lower, function, chip)
            print(f"| {name} | {chip} | {ours:.2f} | {stock:.2f} | {ours / stock:.2f} |")
    tilelang_mfma.enable()
    with tilelang.tvm.target.Target({"kind": "hip", "mcpu": "gfx942"}) as target:
        few, many = (_seconds(survey, chain(count), target) for count in (4, 40))
    print(f"\nPlanning 4 GEMMs: {few:.3f} s; 40: {many:.3f} s; ratio {many / few:.1f}")


if __name__ == "__main__":
    main()
