"""Registers used before the wait for the load that fills them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilelang_mfma.sim import registers
from tilelang_mfma.sim.errors import Fault

if TYPE_CHECKING:
    from tilelang_mfma.sim.isa.operands import Op
    from tilelang_mfma.sim.machine import Cohort


def check_waits(op: Op, c: Cohort) -> None:
    machine = c.machine
    for counter in (machine.vm, machine.ds, machine.smem):
        # A load may overwrite the target of an older one that retires in order with it.
        used = op.reads if counter.name in op.counters else op.touches
        if not used & counter.registers:
            continue
        for entry in counter.queue:
            if used & entry.registers and (rows := entry.rows_in(c)).any():
                wave = entry.cohort.waves[rows.argmax()]
                name = registers.name(used & entry.registers)
                detail = (
                    f"{entry.instruction} loads it, and no s_waitcnt {counter.name} covers that"
                )
                finding = machine.finding(Fault.MISSING_WAIT, name, wave, c.instruction, detail)
                raise machine.error(finding)
