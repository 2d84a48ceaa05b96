"""What an LDS access costs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, Arch, LdsPhases


class Served(NamedTuple):
    """An LDS access as the banks see it, with a row for each wave and lane group."""

    phases: LdsPhases
    dwords: np.ndarray
    """Those that the lanes want, in order. An inactive lane's are negative."""
    ways: np.ndarray
    """For each of them, how many distinct dwords are wanted from its bank."""


def serve(
    arch: Arch, addresses: np.ndarray, active: np.ndarray | None, width: int, write: bool
) -> Served:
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
    return Served(phases, wanted, load[slots])


def access_cycles(
    arch: Arch, addresses: np.ndarray, active: np.ndarray | None, width: int, write: bool
) -> tuple[np.ndarray, int]:
    """Each wave's cycles, and the cycles that the access would take with no conflict."""
    phases, _, ways = serve(arch, addresses, active, width, write)
    worst = ways.reshape(len(addresses), len(phases.groups), -1).max(axis=2)
    return np.maximum(worst, 1).sum(axis=1), len(phases.groups)
