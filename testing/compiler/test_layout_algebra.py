import random

import numpy as np
import pytest

from tilelang_mfma.arch import ARCHS, GFX942
from tilelang_mfma.intrinsics.catalogue import BY_NAME
from tilelang_mfma.layout.banks import BankAccess
from tilelang_mfma.layout.distribution import Axis, Distribution, registers, threads
from tilelang_mfma.layout.moves import Pattern, find_moves
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tiles import TileUse, accesses, plan_tile
from tilelang_mfma.layout.tir import (
    fragment_tables,
    from_fragment,
    offset_function,
    to_fragment,
    to_layout,
)
from tilelang_mfma.plan.fills import fill_pattern


def random_distribution(seed):
    rng = random.Random(seed)
    digits, stride = [[], []], 1
    for size in (4, 4, 2, 2, rng.choice((1, 2, 3)), 2):
        if rng.random() < 0.85:  # Otherwise this digit numbers replicas.
            digits[rng.randrange(2)] += [registers(rng.choice((1, 1, 2, 3))), threads(size, stride)]
        stride *= size
    shape = (rng.randint(1, 70), rng.randint(1, 70))
    return Distribution(shape, tuple(Axis.of(*axis) for axis in digits), stride)


@pytest.mark.parametrize("seed", range(12))
def test_locate_inverts_coordinates(seed):
    found = random_distribution(seed)
    replica, *at = np.indices((found.replicas, *found.padded_shape))
    thread, register = found.locate(at, replica)
    assert np.array_equal(found.coordinates(thread, register), at)
    assert len(np.unique(thread * found.registers + register)) == found.threads * found.registers


@pytest.mark.parametrize("seed", range(6))
def test_a_distribution_survives_a_round_trip_through_tilelang(seed):
    found = random_distribution(seed)
    found = Distribution(found.padded_shape, found.axes, found.threads)
    fragment = to_fragment(found)
    replica, *at = np.indices((found.replicas, *found.shape))
    assert np.array_equal(fragment_tables(fragment)[1], found.locate(at, replica)[1] + 0 * replica)
    assert from_fragment(fragment, found.threads) == found


def test_equal_axes_are_equal_however_they_are_written():
    split = Axis.of(registers(2), registers(2), threads(4, 16), threads(2, 64), registers(5))
    assert split == Axis.of(registers(4), threads(8, 16))


@pytest.mark.parametrize("factor", [2, 4, 8, 16, 64])
def test_a_coarsened_axis_holds_the_quotients(factor):
    axis = Axis.of(registers(4), threads(4, 16))
    coarse, thread = axis.part(factor), np.arange(64)[:, None]
    wanted = axis.coordinate(thread, np.arange(axis.count(128))) // factor
    held = coarse.coordinate(thread, np.arange(coarse.count(128 // factor))) + 0 * thread
    assert [set(row) for row in wanted] == [set(row) for row in held]


def test_clashing_axes_are_refused():
    with pytest.raises(ValueError, match="do not spread"):
        Distribution((16, 16), (Axis.of(threads(16, 1)), Axis.of(threads(4, 8))), 64)


def operand(rows, k, run):
    instruction = BY_NAME["f32_16x16x16_f16"]
    return Distribution((rows, k), (instruction.operand(0).axes[0], instruction.k_axis(run)), 64)


def test_moves_narrow_only_where_the_layout_forces_them_to():
    found = operand(16, 64, 8)
    rows, columns = Pattern(found).table()
    widths = {
        pitch: {m.count for m in find_moves(found, (rows * pitch + columns)[None], 2)}
        for pitch in (64, 68, 66, 65)
    }
    assert widths == {64: {8}, 68: {4}, 66: {2}, 65: {1}}


def test_bank_conflicts_are_counted_by_lane_group():
    lanes = np.arange(64)[None]
    assert BankAccess(lanes * 4, 4).conflicts(GFX942) == 0
    assert BankAccess(lanes * 0, 4).conflicts(GFX942) == 0
    assert BankAccess(lanes * 128, 4).conflicts(GFX942) == 2 * 31


@pytest.mark.parametrize("arch", ARCHS.values(), ids=ARCHS)
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("row_bytes", [64, 128, 192, 256, 384, 512])
def test_a_solved_swizzle_has_no_conflicts_in_reads_or_writes(arch, size, row_bytes):
    shape = (64, row_bytes // size)
    reads = TileUse(Pattern(operand(*shape, 16 // size)))
    writes = TileUse(fill_pattern(shape, size, 256, False, False), write=True)
    plain = TileLayout(shape, size)
    solved = plan_tile(plain, (reads, writes), arch)

    def conflicts(layout):
        return sum(access.conflicts(arch) for access in accesses(layout, (reads, writes), arch))

    assert conflicts(plain) > 0
    assert conflicts(solved) == 0
    at = np.indices(shape)
    offsets = solved.offset(*at)
    assert sorted(offsets.ravel()) == list(range(offsets.size))
    assert np.array_equal(solved.element(offsets), at)
    assert np.array_equal(offset_function(to_layout(solved))(*at), offsets)
