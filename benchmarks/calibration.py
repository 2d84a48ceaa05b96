"""Checks the cycle model against published measurements: `python -m benchmarks.calibration`.

The figures are AMD's, from instruction traces on MI300X and MI355X, as published in
github.com/ROCm/gfx950-gluon-tutorials. None was reproduced here.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from statistics import fmean

import torch

from benchmarks import stand_ins as loops
from benchmarks.gemm_rows import Gemm
from tilelang_mfma.sim import Run
from tilelang_mfma.sim.timing.estimates import estimate_with
from tilelang_mfma.sim.timing.parameters import PARAMETERS

_FITTED = {
    "memory_latency": (288, 400, 500, 600, 700, 800, 900),
    "barrier_latency": (4, 8, 12, 16, 24, 32),
    "taken_branch": (4, 16, 32),
}
"""The values tried. Memory latency lies between that of L2 and that of HBM."""


@dataclass(frozen=True)
class Case:
    kernel: str
    busy_percent: Sequence[float]
    """As published. Several runs of one loop are one case, so that none is in both halves."""
    fitted: bool
    trace: Callable[[], Run]
    stand_in: bool = True

    @cached_property
    def run(self) -> Run:
        return self.trace()

    @property
    def group(self) -> tuple[str, str]:
        return "fit" if self.fitted else "check", self.run.kernel.arch.name

    def error(self, **changes: int) -> float:
        """Of the estimated loop cycles, as a share of the measured ones."""
        chip = replace(PARAMETERS[self.run.kernel.arch.name], **changes)
        return fmean(self.busy_percent) / 100 / estimate_with(chip, self.run).mfma_busy - 1


def _triton_ping_pong() -> Run:
    a, c = torch.zeros(256, 512, dtype=torch.float16), torch.zeros(256, 256, dtype=torch.float16)
    call = Gemm("gfx942", "f16", "nt", 256, ragged=False).triton_call(a, a, c)
    return call.compile("gfx942", num_stages=2, matrix_instr_nonkdim=32).trace()


FIT, CHECK = True, False
_four, _eight = loops.interleaved_through_registers, loops.ping_pong_through_registers
CASES = (
    Case("8 waves, ping-pong", (99.63, 99.72, 98.07, 99.78, 99.72), FIT, _eight().run),
    Case("4 waves, reads twice as dense", (79.4,), FIT, _four(lds_spacing=16).run),
    Case("4 waves, bank conflicts", (76.2,), FIT, _four(rows_per_swizzle=2).run),
    Case("4 waves, LDS writes deleted", (96.26,), FIT, _four(writes=False).run),
    Case("global prefetch, LLVM's order", (51.87,), FIT, loops.global_prefetch().run),
    Case("4 waves, interleaved", (98.52, 98.66), FIT, loops.interleaved_direct(loops.F16_K32).run),
    Case("bf8, 4 waves, interleaved", (99.52,), FIT, loops.interleaved_direct(loops.BF8).run),
    Case("MXFP4 32×32, ping-pong", (98.0,), FIT, loops.ping_pong_direct(loops.MX_32).run),
    Case("Triton's own GEMM, ping-pong", (97.35,), CHECK, _triton_ping_pong, stand_in=False),
    Case("4 waves, interleaved", (90.88, 90.86, 90.88), CHECK, _four().run),
    Case("4 waves, LLVM's order", (69.8,), CHECK, loops.clumped_through_registers().run),
    Case("8 waves, bank conflicts", (88.97,), CHECK, _eight(rows_per_swizzle=2).run),
    Case("no prefetch", (22.5,), CHECK, loops.no_prefetch().run),
    Case("global and LDS prefetch", (57.67,), CHECK, loops.global_and_lds_prefetch().run),
    Case("8 waves, ping-pong", (99.8, 99.8), CHECK, loops.ping_pong_direct(loops.F16_K32).run),
    Case("MXFP4, 4 waves, interleaved", (93.86,), CHECK, loops.interleaved_direct(loops.MX_16).run),
    Case("MXFP4 16×16, ping-pong", (80.0,), CHECK, loops.ping_pong_direct(loops.MX_16).run),
)


def fit() -> dict[str, int]:
    """The values with the least squared error over the fitted half."""
    grid = (dict(zip(_FITTED, values, strict=True)) for values in product(*_FITTED.values()))
    return min(grid, key=lambda point: sum(c.error(**point) ** 2 for c in CASES if c.fitted))


def table() -> Iterator[str]:
    yield "| Half | Chip | Kernel | Run as | Busy, measured | Busy, estimated | Error in cycles |"
    yield "|---|---|---|---|--:|--:|--:|"
    for case in CASES:
        measured, error = fmean(case.busy_percent), case.error()
        yield (
            f"| {' | '.join(case.group)} | {case.kernel} "
            f"| {'stand-in' if case.stand_in else 'itself'} "
            f"| {measured:.1f}% | {measured / (1 + error):.1f}% | {error:+.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--fit", action="store_true", help="repeat the fit first; changes nothing")
    if parser.parse_args().fit:
        print(f"Best fit: {fit()}\n")
    print(*table(), "", sep="\n")
    for group, cases in groupby(CASES, key=lambda case: case.group):
        errors = [abs(case.error()) for case in cases]
        print(f"{', '.join(group)}: mean error {fmean(errors):.1%}, largest {max(errors):.1%}")


if __name__ == "__main__":
    main()
