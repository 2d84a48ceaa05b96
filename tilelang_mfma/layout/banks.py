"""Counts the bank conflicts of LDS instructions, from the addresses of their lanes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, Arch, LdsPhases


@dataclass(frozen=True, eq=False)
class BankAccess:
    """Holds the byte `addresses`, by [instruction, lane], of LDS instructions of one kind."""

    addresses: np.ndarray
    width: int
    write: bool = False

    def cut(self, width: int) -> BankAccess:
        """Splits each instruction into ones of at most `width` bytes."""
        parts = [self.addresses + start for start in range(0, self.width, width)]
        return BankAccess(np.vstack(parts), min(self.width, width), self.write)

    def phases(self, arch: Arch) -> LdsPhases:
        return (arch.lds_writes if self.write else arch.lds_reads)[max(self.width, BANK_BYTES)]

    def dwords(self, arch: Arch) -> np.ndarray:
        """Lists the dwords that are accessed at once: a row for each instruction and lane group."""
        first = self.addresses[:, np.array(self.phases(arch).groups)] // BANK_BYTES
        dwords = first[..., None] + np.arange(max(self.width // BANK_BYTES, 1))
        return dwords.reshape(first.shape[0] * first.shape[1], -1)

    def conflicts(self, arch: Arch) -> int:
        """Counts the cycles lost to bank conflicts. Without any, a lane group takes one cycle."""
        banks, dwords = self.phases(arch).banks, np.sort(self.dwords(arch))
        is_new = np.diff(dwords, prepend=-1) != 0  # Lanes that want one dword share it.
        places = np.arange(len(dwords))[:, None] * banks + dwords % banks
        counts = np.bincount(places[is_new], minlength=len(dwords) * banks).reshape(-1, banks)
        return int(counts.max(1).sum()) - len(dwords)
