"""Judges machine code from a trace of one workgroup, whichever compiler wrote it.

run = launch(kernel, grid, block, args, workgroups=[0], trace=True)
count(run)  # What the main loop executes: exact.
estimate(run)  # How long it might take: a model, never a measurement.
"""

from tilelang_mfma.sim.timing.counts import UNIT_MACS, Counts, count
from tilelang_mfma.sim.timing.estimates import Estimate, Stall, estimate

__all__ = ["UNIT_MACS", "Counts", "Estimate", "Stall", "count", "estimate"]
