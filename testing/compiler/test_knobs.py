"""What a user can ask for: a loop's schedule, and a kernel's occupancy."""

import json

import pytest
import tilelang
import tilelang.language as T
from gemm_kit import CHIPS, check_matmul, compiled, matmul, plan_of, target
from programs.check import RIGHT, check

import tilelang_mfma

SCHEDULES = {"ping-pong": 512, "alternating": 256, "interleaved": 256, "compiler": 256}


def lowered(function, chip="gfx942"):
    return tilelang.lower(function, target=target(chip)).kernel_source


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize("iterations", [1, 2, 5])
@pytest.mark.parametrize(("schedule", "threads"), SCHEDULES.items())
def test_a_schedule_is_had_and_exact_even_where_it_would_not_be_picked(
    schedule, threads, iterations, chip
):
    options = {"tb": True, "threads": threads, "stages": 3, "schedule": schedule}
    if iterations == 1 and schedule != "compiler":
        with pytest.raises(ValueError, match="has just one iteration"):
            lowered(matmul((64, 64, 64), **options), chip)
        return
    kernel = check_matmul(chip, (64, 64, 64), (64, 64, 64 * iterations), **options)
    (loop,) = plan_of(kernel)["loops"]
    if iterations > 1:
        assert (loop["schedule"], loop["why"]) == (schedule, "it was asked for")


def test_each_schedule_gives_code_of_its_own_and_none_gives_ours():
    def source(notes):
        @T.prim_func
        def main(A: T.Tensor((128, 512), "float16"), C: T.Tensor((128, 128), "float32")):
            with T.Kernel(1, threads=256):
                a, c = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
                T.clear(c)
                for k in T.Pipelined(8, num_stages=2, annotations=notes):
                    T.copy(A[0, k * 64], a)
                    T.gemm_v2(a, a, c, transpose_B=True)
                T.copy(c, C)

        return lowered(main)

    asked = {
        name: source({"schedule": name}) for name in ("alternating", "interleaved", "compiler")
    }
    assert len({*asked.values()}) == 3
    assert source({"schedule": None}) == source({}) == asked["interleaved"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"schedule": "ping-pong"}, "ping-pong schedule, because .* threads=512"),
        ({"schedule": "alternating", "threads": 512}, "at most one wave on each SIMD"),
        ({"schedule": "alternating", "occupancy": 1}, "two workgroups on a compute unit"),
        ({"schedule": "interleaved", "stages": 0}, "not a T.Pipelined loop with num_stages"),
        ({"schedule": "pingpong"}, "the schedule is 'pingpong': use ping-pong, alternating"),
        ({"schedule": 3}, "the schedule is 3"),
        ({"occupancy": 3}, "3 workgroups .* needs 32768 bytes of LDS .* each may have 21504"),
        ({"occupancy": 9}, "wave slots for 8"),
        ({"occupancy": 13, "threads": 64}, "deals out LDS so as to hold 14: ask for 14"),
        ({"occupancy": 8, "flow": "RR"}, r"needs about \d+ registers, and may have 64"),
    ],
)
def test_what_cannot_be_had_is_refused_with_the_reason(options, reason):
    with pytest.raises(ValueError, match=reason) as refusal:
        lowered(matmul((128, 128, 64), (128, 128, 512), **{"stages": 2, **options}))
    assert "gemm_kit.py:" in str(refusal.value)


@pytest.mark.parametrize("workgroups", [0, -1, 1.5, True, "2"])
def test_an_occupancy_is_a_count(workgroups):
    with pytest.raises(ValueError, match="give 1 or more workgroups"):
        matmul((64, 64, 64), occupancy=workgroups)


def occupancy_of(kernel):
    (found,) = json.loads(tilelang_mfma.report(kernel).json())["kernels"]
    return found["occupancy"]["workgroups_per_cu"]


@pytest.mark.parametrize(("chip", "workgroups"), [*zip(CHIPS, (1, 2, 4), strict=True)])
def test_an_occupancy_is_exactly_what_the_machine_code_has(chip, workgroups):
    tile, size = (128, 128, 32), (128, 128, 256)
    kernel = check_matmul(chip, tile, size, tb=True, stages=4, occupancy=workgroups)
    unasked = compiled(matmul(tile, size, tb=True, stages=4), chip)
    assert occupancy_of(kernel) == workgroups != occupancy_of(unasked)


def test_an_occupancy_bounds_only_its_own_kernel_with_or_without_lds():
    @T.prim_func
    def main(X: T.Tensor((4096,), "float32")):
        with T.Kernel(4, threads=256) as bx:
            X[bx * 256 + T.get_thread_binding()] = 1
        with T.Kernel(4, threads=256) as bx:
            T.annotate_occupancy(2)
            X[bx * 256 + T.get_thread_binding()] += 1

    kernel = compiled(main, out_idx=None)
    kernels = json.loads(tilelang_mfma.report(kernel).json())["kernels"]
    assert [found["occupancy"]["workgroups_per_cu"] for found in kernels] == [8, 2]


@pytest.mark.parametrize(
    ("seed", "knobs"),
    [
        (36, {"schedule": "ping-pong"}),
        *((seed, {"schedule": "alternating"}) for seed in (5, 22, 39)),
        *((seed, {"schedule": "interleaved"}) for seed in (29, 41)),
        *((seed, {"schedule": "compiler"}) for seed in (14, 39)),
        *((seed, {"occupancy": 2}) for seed in (5, 26)),
    ],
    ids=str,
)
def test_a_drawn_program_is_exact_whatever_it_is_asked_for(seed, knobs):
    assert str(check(seed, **knobs)) == RIGHT


def test_a_steady_state_that_runs_once_shares_its_statements_with_the_epilogue():
    options = {"flow": "RS", "tb": True, "stages": 2, "schedule": "interleaved"}
    check_matmul("gfx90a", (64, 64, 64), (64, 64, 128), **options)
