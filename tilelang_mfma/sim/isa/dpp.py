"""Data-parallel primitives: an instruction's first source comes from another lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.isa.operands import LANES, Decoder, Execute, Reader, Writer
from tilelang_mfma.sim.machine import Cohort

_ROW, _COLUMN = LANES & ~15, LANES & 15

# The lane that each lane reads. One outside the wave means that there is none.
SOURCES: dict[str, Callable[[Any], np.ndarray]] = {
    "quad_perm": lambda order: LANES & ~3 | np.array(order)[LANES & 3],
    "row_shl": lambda n: np.where(_COLUMN + n < 16, LANES + n, -1),
    "row_shr": lambda n: np.where(n <= _COLUMN, LANES - n, -1),
    "row_ror": lambda n: _ROW | (_COLUMN - n) % 16,
    "wave_shl": lambda n: LANES + n,
    "wave_shr": lambda n: LANES - n,
    "wave_rol": lambda n: (LANES + n) % WAVE,
    "wave_ror": lambda n: (LANES - n) % WAVE,
    "row_mirror": lambda _: LANES ^ 15,
    "row_half_mirror": lambda _: LANES ^ 7,
    "row_bcast": lambda last: (LANES & ~last) - 1,
    "row_newbcast": lambda n: _ROW | n,
}


def applies(d: Decoder) -> bool:
    return not SOURCES.keys().isdisjoint(d.modifiers)


def wrap(d: Decoder, function: Callable[..., Any], reads: list[Reader], write: Writer) -> Execute:
    name = next(name for name in SOURCES if name in d.modifiers)
    source = SOURCES[name](d.modifiers[name])
    exists = (source >= 0) & (source < WAVE)
    source = source % WAVE
    rows, banks = d.modifiers.get("row_mask", 15), d.modifiers.get("bank_mask", 15)
    enabled = (rows >> LANES // 16 & banks >> LANES // 4 % 4 & 1).astype(bool)
    zero_fills = "bound_ctrl" in d.modifiers
    moved, *others = reads

    def run(c: Cohort) -> None:
        mask = c.mask
        valid = exists if mask is None else exists & mask.take(source, axis=1)
        value = moved(c).take(source, axis=1)
        result = function(np.where(valid, value, 0), *[read(c) for read in others])
        c.mask = c.active & (enabled if zero_fills else enabled & valid)
        write(c, result)
        c.mask = mask

    return run
