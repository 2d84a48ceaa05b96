"""Moves between lanes, and between a lane and a scalar register."""

from __future__ import annotations

from functools import partial

import numpy as np

from tilelang_mfma.arch import WAVE
from tilelang_mfma.sim.isa.alu import Alu, Table
from tilelang_mfma.sim.isa.operands import LANES, Decoder, Execute
from tilelang_mfma.sim.machine import Cohort

Array = np.ndarray


def _lane_of(values: Array, lane: Array) -> Array:
    if values.shape[1] == 1:
        return values
    if lane.size == 1:
        return values[:, lane.item() % WAVE, None]
    return np.take_along_axis(values, lane % WAVE, axis=1)


def _read_first_lane(d: Decoder) -> Execute:
    read, write = d.bits(d.operands[1]), d.dest(d.operands[0], "u32")

    def run(c: Cohort) -> None:
        values = read(c)
        write(c, values[:, :1] if c.mask is None else _lane_of(values, c.mask.argmax(1)[:, None]))

    return run


def _write_lane(d: Decoder) -> Execute:
    row = d.rows(d.operands[0], write=True).start
    value, lane = (d.bits(operand) for operand in d.operands[1:])

    def run(c: Cohort) -> None:
        c.v[row, c.waves[:, None], lane(c) % WAVE] = value(c)

    return run


def _swap(distance: int, a: Array, b: Array) -> tuple[Array, Array]:
    """Exchanges the odd rows of `b` with the even rows of `a`."""
    odd, partner = LANES & distance != 0, LANES ^ distance
    return np.where(odd, a.take(partner, axis=1), b), np.where(odd, a, b.take(partner, axis=1))


TABLE: Table = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": Alu("u32 = u32 u32", _lane_of),
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": Alu("b32 b32@1 = b32 b32@0", partial(_swap, 16)),
    "v_permlane32_swap_b32": Alu("b32 b32@1 = b32 b32@0", partial(_swap, 32)),
}
