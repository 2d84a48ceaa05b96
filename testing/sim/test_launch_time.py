"""The time of a whole launch: what it must rise with, and the bounds that it never passes."""

import heapq
from itertools import pairwise

import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import compiled
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.stand_ins import F16_K16, LDS_DONE, READ, Loop, ping_pong_through_registers
from benchmarks.workloads.decode_gemm import decode_gemm
from tilelang_mfma.arch import ARCHS, GFX942
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import Work, census, estimate, price, rounds, time_launch, timeline
from tilelang_mfma.sim.timing.parameters import PRICES

UNITS = GFX942.compute_units


def timed(function, *inputs):
    executable = executable_of(compiled(function, out_idx=None))
    inputs = inputs or executable.signature.made_up_inputs({}, "meta")
    (launch,) = executable.sandboxed_launches(inputs)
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
    assert over.work.cycles == pytest.approx(2 * full.work.cycles, rel=0.02)
    assert full.parts["idle compute units"] == pytest.approx(0, abs=0.02 * full.microseconds)
    assert over.parts["idle compute units"] > 0.3 * over.microseconds
    assert over.microseconds < 1.7 * full.microseconds  # One unit alone does not slow the clock.
    assert sum(over.parts.values()) == pytest.approx(over.microseconds)


def test_causal_work_is_charged_in_full_and_ends_sooner_with_the_longest_first():
    rising, falling = (
        timed(multiplying((8, 76), iterations))
        for iterations in (lambda x, y, _: y // 2 + 1, lambda x, y, _: (75 - y) // 2 + 1)
    )
    assert rising.flops == pytest.approx(8 * 76 * 19.5 * FLOPS_AN_ITERATION, rel=0.03)
    assert falling.flops == pytest.approx(rising.flops, rel=0.03)
    assert rising.work.cycles > 1.3 * falling.work.cycles


@pytest.mark.parametrize(
    ("grid", "iterations", "tolerance"),
    [
        ((UNITS - 48, 1), lambda *_: 30, 1e-3),
        ((3 * UNITS + 1, 1), lambda *_: 30, 1e-3),
        ((16, 200), lambda x, *_: 2 * (x + 1), 0.1),
    ],
)
def test_a_sampled_grid_ends_when_the_counted_one_does(monkeypatch, grid, iterations, tolerance):
    function = multiplying(grid, iterations)
    monkeypatch.setattr(census, "_BUDGET", 10**9)
    counted = timed(function)
    monkeypatch.setattr(census, "_BUDGET", 150 * grid[0] * grid[1])
    monkeypatch.setattr(rounds, "_DEALT", UNITS)
    sampled = timed(function)
    assert counted.census.is_whole
    assert not sampled.census.is_whole
    assert sampled.work.cycles == pytest.approx(counted.work.cycles, rel=tolerance)


def test_loads_take_longer_on_few_compute_units_than_spread_over_all():
    def microseconds(units):
        return price(Work("gfx950", 256, mean_cycles=units, cycles=256, requested_bytes=2**26))

    alone = 2**16 * PRICES["gfx950"].load_cycles / 2400
    assert microseconds(1) == pytest.approx(alone, rel=0.01)
    assert microseconds(256) < alone / 100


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
    assert (work.stored_bytes, work.atomic_bytes, work.flops) == (0, pytest.approx(100 * 1024), 0)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(sorted(ARCHS)), *[st.floats(0, 1e12)] * 5)
def test_no_work_passes_the_peak_rate_or_the_bandwidth(chip, loaded, stored, matrix, mean, cycles):
    arch = ARCHS[chip]
    bytes_ = {"loaded_bytes": loaded, "stored_bytes": stored}
    seconds = price(Work(chip, arch.compute_units, 0, matrix, 0, mean, cycles, **bytes_)) / 1e6
    assert seconds > matrix / (arch.peak_ghz * 1e9)
    assert seconds > (loaded + stored) / (arch.memory_tb_per_s * 1e12)
    assert seconds >= PRICES[chip].launch / 1e6


@pytest.mark.parametrize("place", [0, 100, 255])
def test_one_long_sequence_is_found_wherever_it_lies(place):
    a, c = torch.zeros(128, 256).half(), torch.zeros(128, 128)
    function, lengths = multiplying((1, 256), lambda x, y, table: table[y]), torch.full((256,), 8)
    lengths[place] = 400
    ragged, long = (timed(function, a, n.int(), c) for n in (lengths, torch.full((256,), 400)))
    assert ragged.flops == (255 * 8 + 400) * FLOPS_AN_ITERATION
    assert ragged.work.cycles == pytest.approx(long.work.cycles, rel=0.05)
    assert (ragged.census.steering, ragged.doubt) == ({"Table"}, "")


def test_work_that_depends_on_too_many_workgroups_data_is_in_doubt(monkeypatch):
    monkeypatch.setattr(census, "_STEERED_BUDGET", 10_000)
    monkeypatch.setattr(census, "_BUDGET", 10_000)
    assert (
        "depends on Table, in too many" in timed(multiplying((1, 256), lambda x, y, t: t[y])).doubt
    )
    assert timed(multiplying((1, 256), lambda x, y, t: y % 8)).doubt == ""


def test_work_that_an_atomic_hands_out_is_in_doubt():
    @T.prim_func
    def main(Next: T.Tensor((1,), "int32"), Out: T.Tensor((512, 64), "int32")):
        with T.Kernel(8, threads=64):
            lane = T.get_thread_binding()
            for step in T.serial(T.atomic_add(Next[0], 1, return_prev=True)):
                Out[step, lane] = step

    assert "atomic_add" in timed(main).doubt


def test_the_largest_grid_costs_no_more_than_a_sample():
    @T.prim_func
    def main(Out: T.Tensor((1024, 64), "int32")):
        with T.Kernel(2**31 - 1, threads=64) as block:
            Out[block % 1024, T.get_thread_binding()] = 1

    time = timed(main)
    assert time.work.stored_bytes == pytest.approx((2**31 - 1) * 256)
    assert len(time.census.ids) < 100_000 and not time.doubt


def tiled(order):
    """A GEMM with a wide grid, in which `order` gives the tile of each workgroup."""

    @T.prim_func
    def main(
        A: T.Tensor((64 * 64, 4096), "float16"),
        B: T.Tensor((512 * 64, 4096), "float16"),
        C: T.Tensor((64 * 64, 512 * 64), "float16"),
    ):
        with T.Kernel(64 * 512, threads=256) as block:
            row, column = order(block)
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(64, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[column * 64, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[row * 64, column * 64])

    return main


def test_workgroups_that_share_an_xcd_miss_less_in_a_square_patch_of_tiles():
    def patches(block):
        xcd, n = block % 8, block // 8
        return n // 1024 * 16 + n % 16, xcd * 64 + n // 16 % 64

    in_patches, in_rows = (
        timed(tiled(patches)),
        timed(tiled(lambda block: (block // 512, block % 512))),
    )
    assert in_patches.work.loaded_bytes == in_rows.work.loaded_bytes == 2 * 576 * 64 * 4096
    assert in_patches.work.missed_bytes < 0.5 * in_rows.work.missed_bytes
    assert in_patches.microseconds < 0.98 * in_rows.microseconds


class Counted:
    """Stands for a `Run` of workgroups whose instructions are known."""

    def __init__(self, work):
        self.work = tuple(work)


def end_of(work, resident=1, pace=lambda sharing: 1):
    counted = census.Census((len(work), 1, 1), (census.Part(np.arange(len(work)), Counted(work)),))
    return rounds.last_end(counted, counted.work, GFX942, resident, pace)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 2000), st.integers(0, 99))
def test_each_xcd_starts_its_workgroups_on_its_first_free_unit(count, seed):
    work = np.random.default_rng(seed).integers(1, 1000, count)
    loads = [[0] * (UNITS // 8) for _ in range(8)]
    for index, each in enumerate(work):
        heapq.heapreplace(loads[index % 8], loads[index % 8][0] + each)
    assert end_of(work) == np.max(loads)


def test_a_workgroup_speeds_up_once_it_has_its_compute_unit_to_itself():
    def pace(sharing):
        return {1: 0.5, 2: 1}[sharing]

    assert end_of([100] * (2 * UNITS + 1), 2, pace) == 100 + 50
    assert end_of([1000] + [100] * (2 * UNITS - 1), 2, pace) == 100 + 450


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
