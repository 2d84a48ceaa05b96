"""The time of a whole launch: what it must rise with, and the bounds that it never passes."""

import heapq
from itertools import pairwise

import numpy as np
import pytest
import tilelang.language as T
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import compiled

from benchmarks.stand_ins import F16_K16, LDS_DONE, READ, Loop, ping_pong_through_registers
from examples.decode_gemm import decode_gemm
from tilelang_mfma.arch import ARCHS, GFX942
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import Work, estimate, price, time_launch, timeline
from tilelang_mfma.sim.timing.grids import survey
from tilelang_mfma.sim.timing.parameters import PRICES

UNITS = GFX942.compute_units


def timed(function, *inputs):
    (launch,) = executable_of(compiled(function, out_idx=None)).launches(inputs or None)
    return time_launch(launch.sample, launch.grid)


def multiplying(grid, iterations):
    """Workgroups that fill a compute unit's LDS, and run `iterations(x, y, Table)` GEMMs."""

    @T.prim_func
    def main(
        A: T.Tensor((128, 256), "float16"),
        Table: T.Tensor((grid[1],), "int32"),
        C: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(*grid, threads=256) as (x, y):
            a, c = T.alloc_shared((128, 160), "float16"), T.alloc_fragment((128, 128), "float32")
            T.copy(A[0, 0], a)
            T.clear(c)
            for _ in T.serial(iterations(x, y, Table)):
                T.gemm(a, a, c, transpose_B=True)
            if x + y == 0:
                T.atomic_add(C, c)  # With an atomic, the compiler keeps the grid's order.

    return main


FLOPS_AN_ITERATION = 2 * 128 * 128 * 160


def test_one_workgroup_beyond_a_full_round_costs_another_round():
    full, over = (timed(multiplying((n, 1), lambda *_: 30)) for n in (UNITS, UNITS + 1))
    assert (full.flops, full.bound) == (
        pytest.approx(UNITS * 30 * FLOPS_AN_ITERATION),
        "matrix cores",
    )
    assert full.peak_tflops == pytest.approx(1307, abs=1)
    assert over.work.cycles == pytest.approx(2 * full.work.cycles)
    assert full.parts["idle compute units"] == pytest.approx(0, abs=1e-6)
    assert over.parts["idle compute units"] > 0.3 * over.microseconds
    assert sum(over.parts.values()) == pytest.approx(over.microseconds)


def test_causal_work_is_charged_in_full_and_ends_sooner_with_the_longest_first():
    rising, falling = (
        timed(multiplying((8, 76), iterations))
        for iterations in (lambda x, y, _: y // 2 + 1, lambda x, y, _: (75 - y) // 2 + 1)
    )
    assert rising.flops == pytest.approx(8 * 76 * 19.5 * FLOPS_AN_ITERATION, rel=0.03)
    assert falling.flops == pytest.approx(rising.flops, rel=0.03)
    assert rising.work.cycles > 1.3 * falling.work.cycles


def test_one_long_workgroup_among_idle_ones_sets_the_time():
    a, c = torch.zeros(128, 256).half(), torch.zeros(128, 128)
    function = multiplying((1, 9), lambda x, y, table: table[y])
    lone, every = (
        timed(function, a, torch.tensor(iterations, dtype=torch.int32), c)
        for iterations in ([0] * 8 + [40], [40] * 9)
    )
    assert lone.flops == pytest.approx(every.flops / 9)
    assert lone.work.cycles == pytest.approx(every.work.cycles, rel=0.02)


@pytest.mark.parametrize("columns", [65536, 65537])
def test_a_weight_beyond_the_caches_streams_no_faster_than_memory(columns):
    time = timed(decode_gemm(4, columns, 7168))
    assert time.memory_bytes == pytest.approx(2 * 65536 * 7168, rel=0.01)
    assert time.bound == "memory"
    assert 3 < time.tb_per_s < time.peak_tb_per_s == 5.3


def test_bytes_are_those_touched_once_for_loads_and_each_time_for_stores():
    @T.prim_func
    def main(Table: T.Tensor((1 << 16, 256), "float32"), Sum: T.Tensor((256,), "float32")):
        with T.Kernel(100, threads=256) as x:
            for j in T.Parallel(256):
                T.atomic_add(Sum[j], Table[x, j])

    work = timed(main).work
    assert work.loaded_bytes == pytest.approx(100 * 1024, rel=0.01)
    assert (work.stored_bytes, work.flops) == (100 * 1024, 0)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(sorted(ARCHS)), *[st.floats(0, 1e12)] * 5)
def test_no_work_passes_the_peak_rate_or_the_bandwidth(chip, loaded, stored, matrix, mean, cycles):
    arch, seconds = ARCHS[chip], price(Work(chip, 0, loaded, stored, matrix, mean, cycles)) / 1e6
    assert seconds > matrix / (arch.peak_ghz * 1e9)
    assert seconds > (loaded + stored) / (arch.memory_tb_per_s * 1e12)
    assert seconds >= PRICES.launch / 1e6


class Counted:
    """Stands for a `Run` of workgroups whose instructions are known."""

    def __init__(self, work):
        self.work, self.instructions = tuple(work), sum(work)


@pytest.mark.parametrize(
    ("grid", "work", "tolerance"),
    [
        ((40, 9, 3), lambda x, y, z: 500, 0),
        ((40, 9, 3), lambda x, y, z: 100 + 50 * x, 1e-9),
        ((3, 9, 60), lambda x, y, z: 9000 - 100 * z, 1e-9),
        ((2, 2, 1), lambda x, y, z: 100 + 900 * x * y, 1e-9),
        ((30, 30, 1), lambda x, y, z: 3000 if x == 29 else 1000, 1e-9),
        ((64, 32, 1), lambda x, y, z: 100 + 50 * ((x + 64 * y) * 37 % 61), 0.15),
    ],
)
def test_a_few_probes_tell_when_the_last_compute_unit_ends(grid, work, tolerance):
    found = survey(lambda places, **_: Counted([work(*place) for place in places]), grid)
    loads = [0] * UNITS
    for z, y, x in np.ndindex(*grid[::-1]):
        heapq.heapreplace(loads, loads[0] + work(x, y, z))
    assert found.fullest(UNITS) * found.run.work[0] == pytest.approx(max(loads), rel=tolerance)


def test_work_between_two_tiles_is_not_taken_for_an_iteration():
    def persistent(between):
        inner = ["s_movk_i32 s3, 9", ".Linner:", "global_load_dword v24, v3, s[4:5]"]
        inner += [*F16_K16.lasting(256), "s_add_i32 s3, s3, -1", "s_cmp_lg_u32 s3, 0"]
        body = [*inner, "s_cbranch_scc1 .Linner", *["s_nop 15"] * between]
        return estimate(Loop("gfx942", 4, body, iterations=2).run())

    short, long = persistent(20), persistent(120)
    assert long.loop_cycles == pytest.approx(short.loop_cycles)
    assert long.workgroup_cycles - short.workgroup_cycles == pytest.approx(2 * 100 * 64, rel=0.1)


def test_the_timeline_shows_the_halves_of_a_ping_pong_taking_turns():
    run = ping_pong_through_registers().run()
    intervals = timeline(run)
    assert max(each.end for each in intervals) == pytest.approx(estimate(run).loop_cycles, rel=0.02)
    one_simd = sorted(
        (each for each in intervals if each.what == "MFMA" and each.wave in (0, 4)),
        key=lambda each: each.start,
    )
    assert all(a.end <= b.start for a, b in pairwise(one_simd))
    assert 7 <= sum(a.wave != b.wave for a, b in pairwise(one_simd)) <= 9


def test_the_timeline_of_a_kernel_without_a_loop_is_all_of_it():
    run = Loop("gfx942", 1, READ + LDS_DONE + F16_K16.lasting(64), iterations=1).run()
    whats = [each.what for each in timeline(run)]
    assert whats.count("MFMA") == 4
    assert whats.index("LDS read issue") < whats.index("MFMA")
