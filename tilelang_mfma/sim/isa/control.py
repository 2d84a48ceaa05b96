"""Branches, waits, barriers and the mode register.

Executing one of these returns None to fall through, the index of the next instruction, an array
of one such index for each wave, `BARRIER` or `END`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilelang_mfma.sim.errors import KernelTrap, SimulationError, UnsupportedInstruction
from tilelang_mfma.sim.isa.alu import Table
from tilelang_mfma.sim.isa.operands import Decoder, Execute
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.memory import CODE_BASE

BARRIER, END = -1, -2

_HINTS = (
    "s_nop s_sleep s_setprio s_wakeup s_icache_inv s_dcache_inv s_dcache_inv_vol s_dcache_wb "
    "s_dcache_wb_vol s_ttracedata s_incperflevel s_decperflevel s_set_gpr_idx_off v_nop "
    "buffer_inv buffer_invl2 buffer_wbl2 buffer_wbinvl1 buffer_wbinvl1_vol"
)
_HWREG = re.compile(r"hwreg\((?:HW_REG_MODE|1)(?:, *(\d+), *(\d+))?\)")


def _target(c: Cohort, label: str) -> int:
    if label not in c.machine.kernel.labels:
        raise UnsupportedInstruction(c.instruction, f"a branch to {label}, which is not a label")
    return c.machine.kernel.labels[label]


def _branch(d: Decoder) -> Execute:
    return partial(_target, label=d.operands[0])


def _conditional(operand: str, when_set: bool, d: Decoder) -> Execute:
    # Skipping code that no lane runs changes nothing, so taint in EXEC does not steer.
    read = d.bits(operand, "u32" if operand == "scc" else "u64", steer=operand != "exec")
    label = d.operands[0]

    def run(c: Cohort) -> Any:
        values = read(c)
        count = np.count_nonzero(values)
        if count in (0, c.size):
            return _target(c, label) if bool(count) == when_set else None
        return np.where((values[:, 0] != 0) == when_set, _target(c, label), c.pc + 1)

    return run


def _get_pc(d: Decoder) -> Execute:
    write = d.dest(d.operands[0], "u64")
    return lambda c: write(c, np.array(CODE_BASE + 4 * (c.pc + 1), np.uint64))


def _jump(d: Decoder) -> Execute:
    """`s_setpc_b64`, and `s_swappc_b64`, which saves the return address."""
    read = d.bits(d.operands[-1], "u64", steer=True)
    link = _get_pc(d) if len(d.operands) == 2 else None

    def run(c: Cohort) -> Any:
        targets = (read(c)[:, 0].astype(np.int64) - CODE_BASE) // 4
        if targets.min() < 0 or targets.max() >= len(c.machine.kernel.instructions):
            raise SimulationError(f"{c.instruction} jumps outside the kernel's code")
        if link:
            link(c)
        return int(targets[0]) if (targets == targets[0]).all() else targets

    return run


def _wait(d: Decoder) -> Execute:
    return partial(_retire, vm=d.modifiers.get("vmcnt"), lgkm=d.modifiers.get("lgkmcnt"))


def _retire(c: Cohort, vm: int | None, lgkm: int | None) -> None:
    machine = c.machine
    if lgkm is not None:
        machine.ds.wait(c, lgkm)
    if lgkm == 0:  # Scalar loads return in any order.
        machine.smem.wait(c, 0)
    if vm is not None:
        machine.vm.wait(c, vm)
    machine.rewatch()


def _barrier(c: Cohort) -> int:
    c.machine.barriers.arrive(c)
    return BARRIER


def _end(c: Cohort) -> int:
    _retire(c, 0, 0)
    return END


def _trap(c: Cohort) -> None:
    group, wave = divmod(int(c.waves[0]), c.machine.launch.waves_per_group)
    raise KernelTrap(
        f"{c.machine.kernel.name} trapped at {c.instruction}, in wave {wave} of workgroup "
        f"{tuple(c.machine.workgroups[group].tolist())}: a device assertion failed"
    )


def _mode_field(d: Decoder, operand: str) -> tuple[int, int]:
    match = _HWREG.fullmatch(operand)
    if match is None:
        raise d.unsupported(operand)
    shift = int(match[1] or 0)
    return shift, (1 << int(match[2] or 32)) - 1 << shift & 0xFFFFFFFF


def _set_mode(d: Decoder) -> Execute:
    shift, mask = _mode_field(d, d.operands[0])
    old, new, write = d.bits("mode"), d.bits(d.operands[1]), d.dest("mode", "u32")

    def run(c: Cohort) -> None:
        mode = old(c) & (mask ^ 0xFFFFFFFF) | new(c) << shift & mask
        if not np.isin(mode & 15, (0, 12)).all():  # 12: conversions to f16 round toward zero.
            raise UnsupportedInstruction(c.instruction, "directed rounding")
        write(c, mode)

    return run


def _get_mode(d: Decoder) -> Execute:
    shift, mask = _mode_field(d, d.operands[1])
    read, write = d.bits("mode"), d.dest(d.operands[0], "u32")
    return lambda c: write(c, (read(c) & mask) >> shift)


def _set_index(d: Decoder) -> Execute:
    old, index, write = d.bits("m0"), d.bits(d.operands[0]), d.dest("m0", "u32")
    return lambda c: write(c, old(c) & 0xFFFFFF00 | index(c) & 0xFF)


def _always(run: Execute) -> Callable[[Decoder], Execute]:
    return lambda d: run


TABLE: Table = {
    **dict.fromkeys(_HINTS.split(), _always(lambda c: None)),
    "s_branch": _branch,
    "s_cbranch_scc0": partial(_conditional, "scc", False),
    "s_cbranch_scc1": partial(_conditional, "scc", True),
    "s_cbranch_vccz": partial(_conditional, "vcc", False),
    "s_cbranch_vccnz": partial(_conditional, "vcc", True),
    "s_cbranch_execz": partial(_conditional, "exec", False),
    "s_cbranch_execnz": partial(_conditional, "exec", True),
    "s_getpc_b64": _get_pc,
    "s_setpc_b64": _jump,
    "s_swappc_b64": _jump,
    "s_waitcnt": _wait,
    "s_barrier": _always(_barrier),
    "s_endpgm": _always(_end),
    "s_trap": _always(_trap),
    "s_setreg_b32": _set_mode,
    "s_setreg_imm32_b32": _set_mode,
    "s_getreg_b32": _get_mode,
    "s_set_gpr_idx_on": _set_index,
    "s_set_gpr_idx_idx": _set_index,
}
