"""Times the simulator on f16 GEMMs: `python -m benchmarks.simulator_speed`.

Each GEMM is compiled and run, with the sanitizer on, in a fresh process, and checked against torch.
The exit status is 1 if a target is missed. Memory is read from Linux's /proc.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tilelang_mfma.arch import ARCHS

SHAPES = ((1024, 1024, 1024), (10240, 1024, 1024), (1024, 1024, 10240))
"""The base, then ten times its work in workgroups and in iterations."""
MAX_SECONDS, MAX_MIB = 60, 2048
MAX_TIME_GROWTH = 12
MAX_MIB_GROWTH = 16
"""Beyond the tensors: room for the allocator's noise."""
REPEATS = 3


@dataclass(frozen=True)
class Sample:
    instructions: int
    seconds: float
    """CPU time, the least of the repeats."""
    peak_mib: float
    """Of the whole process, with torch, TileLang and the tensors."""
    working_mib: float
    """What the simulator adds to that."""


def _mib(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024


def measure(chip: str, m: int, n: int, k: int) -> Sample:
    import tilelang
    import torch

    import tilelang_mfma
    from benchmarks.tilelang_gemms import gemm
    from tilelang_mfma.runtime import executable_of

    tilelang_mfma.enable()
    function = gemm(m, n, k, 128, 64, 256, 2, ("float16", "float32", "float32"), False, True)
    kernel = tilelang.compile(function, target={"kind": "hip", "mcpu": chip})
    a, b = (torch.randint(-2, 3, (rows, k), dtype=torch.float16) for rows in (m, n))
    c = torch.ones(m, n)
    (launch,) = executable_of(kernel).launches([a, b, c])

    Path("/proc/self/clear_refs").write_text("5")  # Forgets the compiler's peak.
    resident, times = _mib("VmRSS"), []
    for _ in range(REPEATS):
        start = time.process_time()
        run = launch.run()
        times.append(time.process_time() - start)
    peak = _mib("VmHWM")
    torch.testing.assert_close(c, a.float() @ b.float().T, rtol=0, atol=0)
    return Sample(run.instructions, min(times), peak, peak - resident)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHS, default="gfx942")
    chip = parser.parse_args().arch

    print("| M×N×K | Instructions | CPU seconds | Growth | Process, MiB | Simulator, MiB |")
    print("|---|---|---|---|---|---|")
    samples: list[Sample] = []
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for shape in SHAPES:
            samples.append(sample := pool.apply(measure, (chip, *shape)))
            print(
                f"| {'×'.join(map(str, shape))} | {sample.instructions:,} | {sample.seconds:.2f} "
                f"| {sample.seconds / samples[0].seconds:.1f}× | {sample.peak_mib:.0f} "
                f"| {sample.working_mib:.0f} |",
                flush=True,
            )

    base, *larger = samples
    targets = {
        f"under {MAX_SECONDS} s": base.seconds < MAX_SECONDS,
        f"under {MAX_MIB} MiB": base.peak_mib < MAX_MIB,
        f"time grows at most {MAX_TIME_GROWTH}×": all(
            sample.seconds <= MAX_TIME_GROWTH * base.seconds for sample in larger
        ),
        "memory grows only with the tensors": all(
            sample.working_mib <= base.working_mib + MAX_MIB_GROWTH for sample in larger
        ),
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
