"""Chooses the layout of a tile in LDS, from the ways in which it is read and written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tilelang_mfma.arch import BANK_BYTES, WAVE, Arch
from tilelang_mfma.layout.banks import BankAccess
from tilelang_mfma.layout.moves import Pattern, find_moves
from tilelang_mfma.layout.swizzle import CHUNK_BYTES, TileLayout, solve_swizzle


@dataclass(frozen=True)
class TileUse:
    pattern: Pattern
    origin: tuple[int, int] = (0, 0)
    write: bool = False


def accesses(layout: TileLayout, uses: Sequence[TileUse], arch: Arch) -> Iterator[BankAccess]:
    """Yields the LDS instructions behind these uses, in every whole wave."""
    for use in uses:
        rows, columns = use.pattern.table()
        offsets = layout.offset(rows + use.origin[0], columns + use.origin[1])[None]
        transposed_reads = arch.transposed_reads and not use.write
        moves = find_moves(
            use.pattern.distribution, offsets, layout.size, transposed_reads=transposed_reads
        )
        lanes = offsets.shape[1] // WAVE * WAVE
        for count in {move.count for move in moves if lanes}:
            found = np.array([m.addresses(offsets)[0, :lanes] for m in moves if m.count == count])
            addresses = np.unique(found.reshape(-1, WAVE), axis=0) * layout.size
            yield BankAccess(addresses, count * layout.size, use.write)


@lru_cache(maxsize=256)
def plan_tile(plain: TileLayout, uses: tuple[TileUse, ...], arch: Arch) -> TileLayout:
    return solve_swizzle(plain, accesses(plain, uses, arch), arch)


@lru_cache(maxsize=256)
def plan_any_tile(plain: TileLayout, uses: tuple[TileUse, ...], arch: Arch) -> TileLayout:
    """Tries columns and half chunks too, if `plan_tile` leaves conflicts or narrow reads."""

    def judged(layout: TileLayout) -> tuple[int, bool]:
        """Gives its cycles, and whether it has conflicts or reads of less than a dword."""
        found = list(accesses(layout, uses, arch))
        conflicts = sum(access.conflicts(arch) for access in found)
        narrow = any(access.width < BANK_BYTES and not access.write for access in found)
        return conflicts + sum(len(a.dwords(arch)) for a in found), narrow or conflicts > 0

    usual = plan_tile(plain, uses, arch)
    most, is_flawed = judged(usual)
    others = plain, replace(plain, chunk_bytes=CHUNK_BYTES // 2), replace(plain, transposed=True)
    for other in others if is_flawed else ():
        for for_writes in (False, True):
            layout = solve_swizzle(other, accesses(other, uses, arch), arch, for_writes)
            cycles, is_flawed = judged(layout)
            if not is_flawed and cycles <= most:
                return layout
    return usual
