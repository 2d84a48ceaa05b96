"""Registers used before the wait for the load that fills them."""

from __future__ import annotations

from collections.abc import Iterable

from tilelang_mfma.sim import registers
from tilelang_mfma.sim.batch import Waves
from tilelang_mfma.sim.counters import WaitCounter
from tilelang_mfma.sim.errors import Fault
from tilelang_mfma.sim.registers import RegisterUse


def check_waits(op: RegisterUse, c: Waves, counters: Iterable[WaitCounter]) -> None:
    """Raises if an instruction uses a register that a load has yet to fill."""
    batch = c.batch
    for counter in counters:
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
                finding = batch.finding(Fault.MISSING_WAIT, name, wave, c.instruction, detail)
                raise batch.error(finding)
