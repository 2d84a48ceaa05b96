"""What an LDS access costs."""

from __future__ import annotations

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, Arch


def access_cycles(
    arch: Arch, addresses: np.ndarray, active: np.ndarray | None, width: int, write: bool
) -> tuple[np.ndarray, int]:
    """Each wave's cycles, and the cycles that the access would take with no conflict."""
    by_width = arch.lds_writes if write else arch.lds_reads
    phases = by_width[min(size for size in by_width if size >= width)]
    groups = np.array(phases.groups)
    dwords = addresses[..., None] // BANK_BYTES + np.arange(-(-width // BANK_BYTES))
    idle = np.iinfo(np.int32).min
    if active is not None:
        dwords[~active] = idle
    wanted = np.sort(dwords[:, groups].reshape(len(addresses) * len(groups), -1))
    distinct = wanted != idle
    distinct[:, 1:] &= wanted[:, 1:] != wanted[:, :-1]
    slots = wanted % phases.banks + np.arange(len(wanted))[:, None] * phases.banks
    load = np.bincount(slots[distinct], minlength=len(wanted) * phases.banks)
    worst = load.reshape(len(addresses), len(groups), phases.banks).max(axis=2)
    return np.maximum(worst, 1).sum(axis=1), len(groups)
