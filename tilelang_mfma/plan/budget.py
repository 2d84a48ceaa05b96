"""What a workgroup may take of a compute unit: its registers and its LDS, and so its occupancy.

The planner, the tuner, the advice and the operators all ask here. Counts of registers are for one
lane, and are estimates, since LLVM allocates them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import Any

from tilelang_mfma.arch import BANK_BYTES, MAX_VGPRS, REGISTERS_PER_LANE, SIMDS_PER_CU, WAVE, Arch
from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Distribution, ceil_div
from tilelang_mfma.program.kernel import Kernel

LIMIT = "TILELANG_MFMA_MAX_REGISTERS"
_MOST_IN_A_FRAGMENT = 4 * REGISTERS_PER_LANE
"""Bounds compile time."""
FOR_ADDRESSES = 24
"""Registers. `gfx942/gated-mlp` is estimated 2% slower with half, and 4% with double."""
_FOR_OPERANDS = 24
"""The least that a GEMM reads ahead. `gfx950/gemm-f16-nt-256-ragged` is the same at 12 and 48, and
is estimated 1% slower at 96."""
FOR_VALUES = 16
"""For what a loop's elementwise statements load an iteration ahead. `gfx950/256x128-scaled` is the
same at 8, and is estimated 27% slower at 0."""
_ITERATIONS_PER_TILE = 4
"""A loop needs so many for each tile that it keeps in flight in registers. Halved,
`gfx950/ops/linear-awq-64` is estimated 12% slower."""
_SHORT_ITERATION = 1 << 19
"""Multiply-adds that a compute unit gets through in about half the latency of global memory.
`gfx950/decode` is the same with half or double, and is estimated 63% slower at 0."""


class Concession(Enum):
    """What a plan gives up to fit its share of LDS."""

    DIRECT_READS = "elementwise statements read tensors, not copies of them in LDS"
    COMPUTED_OPERANDS = "an A that the kernel computes stays in registers"
    HOISTED_OPERANDS = "operands that a loop leaves alone stay in registers"
    SHARED_BYTES = "a loop's tiles share bytes, with barriers between their uses"
    NO_WAVES_ALONG_K = "no GEMM splits K among its waves"
    SINGLE_BUFFERING = "no tile is multi-buffered"
    WRITTEN_ORDER = "loops keep the written order, so that prefetched tiles can share bytes too"
    CHUNKED_COPIES = "a fragment's LDS copy lasts for one statement, and goes in chunks"
    NESTED_CHUNKS = "a statement that writes several such copies nests their chunks"


IN_ONE_PROGRAM = tuple(Concession)[3:]
"""Those that leave the program as it is, in the order in which they are made."""


def registers(shape: Sequence[int], size: int, threads: int = 1) -> int:
    """Counts the registers that each thread needs for its share of these elements."""
    return ceil_div(prod(shape) * size, BANK_BYTES * threads)


def held_by(buffers: Iterable[Any], layouts: Mapping[Any, Distribution]) -> int:
    """Counts the registers of these fragments."""
    return sum(registers([layouts[b].registers], ir.element_size(b)) for b in buffers)


def fits_vgprs(held: int) -> bool:
    """Whether a loop that holds so many needs no AGPRs, which leaves room for a second wave."""
    return held + FOR_ADDRESSES <= MAX_VGPRS


@dataclass(frozen=True)
class Budget:
    arch: Arch
    threads: int
    occupancy: int | None = None
    """The workgroups on a compute unit, if the user chose."""
    concessions: frozenset[Concession] = frozenset()
    target: int = 1
    """The workgroups that the plan leaves room for, if the user did not choose."""

    @staticmethod
    def asked(kernel: Kernel, occupancy: Any) -> Budget:
        """Makes the kernel's budget, and refuses an occupancy that its threads rule out."""
        budget = Budget(kernel.arch, kernel.threads * kernel.row_count)
        if occupancy is None:
            return budget
        budget = replace(budget, occupancy=int(occupancy))
        fit = kernel.arch.workgroups_per_cu(budget.threads, budget.lds_bytes, 0)
        if fit != int(occupancy):
            cause = "has wave slots for" if fit < int(occupancy) else "deals out LDS so as to hold"
            raise budget._refusal(f"a compute unit {cause} {fit}", f"ask for {fit}")
        if kernel.dynamic_tiles:
            raise budget._refusal("a tile's size is not known", "give each tile a constant shape")
        if budget.threads < WAVE:
            raise budget._refusal("only whole waves' registers can be bounded", "use more threads")
        return budget

    def conceding(self, concession: Concession) -> Budget:
        return replace(self, concessions=self.concessions | {concession})

    @property
    def registers(self) -> int:
        return self.arch.registers_per_lane(self.threads, self.occupancy or self.target)

    @property
    def waves_per_simd(self) -> int:
        return ceil_div(
            (self.occupancy or self.target) * ceil_div(self.threads, WAVE), SIMDS_PER_CU
        )

    @property
    def lds_bytes(self) -> int:
        return self.arch.lds_per_workgroup(self.occupancy or self.target)

    def workgroups(self, lds_bytes: int, registers: int) -> int:
        """Counts the workgroups that share a compute unit, if each takes so much."""
        fit = self.arch.workgroups_per_cu(self.threads, lds_bytes, registers)
        return min(fit, self.occupancy or fit)

    def lds_at_same_occupancy(self, lds_bytes: int, registers: int) -> int:
        """Gives the bytes to which a workgroup's LDS can grow before one fewer fits."""
        workgroups = max(1, self.workgroups(lds_bytes, registers))
        return max(lds_bytes, self.arch.lds_per_workgroup(workgroups))

    def spilled(self, held: int) -> int:
        """Counts those of so many registers that the VGPRs cannot hold."""
        return max(0, held - min(self.registers, MAX_VGPRS))

    def needed(self, held: int) -> int:
        """Adds the least that a GEMM loop needs beside the registers that it holds throughout."""
        return held + FOR_ADDRESSES + _FOR_OPERANDS

    def spare(self, held: int) -> int:
        """Counts the registers that a loop can add to these, and need no AGPRs if it has none."""
        most = min(self.registers, MAX_VGPRS) if fits_vgprs(held) else self.registers
        return most - self.needed(held)

    def for_operands(self, held: int) -> int:
        """Gives what is left for LDS reads in flight. AGPRs count only if they are in use."""
        most = min(self.registers, MAX_VGPRS) if fits_vgprs(held) else self.registers
        return most - held - FOR_ADDRESSES

    def buffers(self, stages: int, lds_bytes: Callable[[int], int]) -> int:
        """Counts the buffers of each direct load, given the workgroup's LDS with so many."""
        return next((n for n in range(stages, 1, -1) if lds_bytes(n) <= self.lds_bytes), 1)

    def prefetch_distance(
        self, stages: int, accumulators: int, tile: int, iterations: int, multiply_adds: int
    ) -> int:
        """Counts the tiles that a loop keeps in flight, if each takes `tile` registers.

        An iteration of many `multiply_adds` hides a load by itself, and gets just one.
        """
        if multiply_adds > _SHORT_ITERATION:
            return 1
        room = min(self.registers - self.needed(accumulators), MAX_VGPRS // 2) // max(tile, 1)
        return max(1, min(stages - 1, room - 1, iterations // _ITERATIONS_PER_TILE))

    def check_lds(self, used: int) -> None:
        if used <= self.lds_bytes:
            return
        needs = f"the kernel needs {used} bytes of LDS ({used / 1024:g} KiB)"
        cure, most = "use smaller tiles, or keep an operand in a fragment", self.lds_bytes
        if self.occupancy:
            raise self._refusal(f"{needs}, and each may have {most}", f"ask for fewer, {cure}")
        raise ValueError(f"{needs}, but {self.arch.name} has {most} ({most // 1024} KiB): {cure}")

    def check_registers(self, needed: int) -> None:
        """Refuses an occupancy that leaves too few. Without one, the kernel may spill instead."""
        if self.occupancy and needed > self.registers:
            reason = f"a lane needs about {needed} registers, and may have {self.registers}"
            raise self._refusal(reason, "ask for fewer, or use smaller tiles")

    def _refusal(self, reason: str, cure: str) -> ValueError:
        return ValueError(
            f"an occupancy of {self.occupancy} workgroups of {self.threads} threads cannot be had "
            f"on {self.arch.name}, because {reason}: {cure}"
        )


def check_fragment(name: str, count: int) -> None:
    """Refuses a fragment that would spill so many registers that LLVM takes minutes."""
    text = os.environ.get(LIMIT, str(_MOST_IN_A_FRAGMENT))
    if not text.isdecimal():
        raise ValueError(f"{LIMIT} is {text!r}: give a number of registers, or 0 for no limit")
    if 0 < int(text) < count:
        raise ValueError(
            f"{name} would take {count} registers in each lane, which has {REGISTERS_PER_LANE}, "
            f"and over {text} take very long to compile: use a smaller tile or more threads, or "
            f"raise {LIMIT}"
        )
