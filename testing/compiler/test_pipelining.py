import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import (
    CHIPS,
    assembly_of,
    assert_exact,
    check_matmul,
    compiled,
    integers,
    matmul,
    plan_of,
    run_matmul,
)

from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import count

BOTH = ["gfx942", "gfx950"]


def routes(kernel):
    return [fill["route"] for fill in plan_of(kernel)["loops"][0]["fills"]]


def main_loop(kernel):
    return count(executable_of(kernel).launches()[0].sample()).normalized()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("ta", "tb"), [(False, True), (False, False), (True, False)])
def test_the_tuned_loop_is_wide_free_of_conflicts_and_prefetches_one_iteration(chip, ta, tb):
    kernel = check_matmul(
        chip, (128, 128, 64), (128, 128, 1024), ta=ta, tb=tb, stages=2, out="float16"
    )
    loop, text = main_loop(kernel), assembly_of(kernel)
    assert (loop.conflict_cycles, loop.narrow_lds_reads) == (0, 0) and "scratch_store" not in text
    assert loop.least_in_flight >= loop.mfma_cycles
    assert routes(kernel) == ["direct" if chip == "gfx950" else "registers"] * 2
    assert "global_store_short" not in text and "global_store_dword " not in text


@pytest.mark.parametrize(
    ("chip", "tile", "size", "threads", "name"),
    [
        ("gfx942", (256, 256, 64), (256, 256, 192), 512, "ping-pong"),
        ("gfx950", (256, 256, 64), (256, 256, 192), 512, "ping-pong"),
        ("gfx942", (128, 128, 64), (T.dynamic("m"), 128, 192), 256, "alternating"),
        ("gfx942", (128, 128, 64), (256, 128, 192), 256, "interleaved"),
    ],
)
def test_each_schedule_is_exact(chip, tile, size, threads, name):
    kernel = compiled(matmul(tile, size, tb=True, stages=2, threads=threads), chip)
    run_matmul(kernel, (256, *size[1:]), tb=True)
    assert plan_of(kernel)["loops"][0]["schedule"] == name


@pytest.mark.parametrize("chip", BOTH)
@pytest.mark.parametrize(("stages", "tb"), [(1, True), (2, False), (3, True), (4, False)])
def test_one_kernel_serves_every_size(chip, stages, tb):
    size = tuple(map(T.dynamic, "mnk"))
    kernel = compiled(matmul((32, 32, 32), size, tb=tb, stages=stages, threads=128), chip)
    for size in [
        (32, 32, 32),
        (1, 1, 1),
        (33, 40, 64),
        (50, 31, 72),
        (7, 66, 199),
        (40, 64, 34),
        (8, 8, 0),
    ]:
        run_matmul(kernel, size, tb=tb)


@pytest.mark.parametrize("flow", ["SR", "SS"])
def test_short_iterations_keep_several_tiles_in_flight(flow):
    kernel = compiled(matmul((16, 64, 64), (16, 64, T.dynamic("k")), flow=flow, tb=True, stages=4))
    assert "3 iterations ahead" in plan_of(kernel)["loops"][0]["fills"][1]["reason"]
    for k in (0, 64, 128, 200, 256, 448, 576):
        run_matmul(kernel, (16, 64, k), tb=True)


@pytest.mark.parametrize(("inner", "distance"), [(2, "3 iterations"), (4096, "one iteration")])
def test_an_inner_loop_counts_towards_an_iterations_length(inner, distance):
    count = T.dynamic("count")

    @T.prim_func
    def main(A: T.Tensor((count, 16, 64), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((16, 64), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(c)
            for k in T.Pipelined(count, num_stages=4):
                T.copy(A[k, 0, 0], a)
                for _ in T.serial(T.min(count, inner)):
                    T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    kernel, a = compiled(main), integers((5, 16, 64), "float16")
    assert f"{distance} ahead" in plan_of(kernel)["loops"][0]["fills"][0]["reason"]
    assert_exact(kernel(a), (a.double() @ a.double().mT).sum(0) * min(5, inner))


def test_multi_buffering_takes_only_the_lds_that_there_is():
    kernel = check_matmul("gfx950", (256, 128, 64), (256, 128, 320), tb=True, stages=4)
    assert "in 3 buffers" in plan_of(kernel)["loops"][0]["fills"][0]["reason"]


@pytest.mark.parametrize("chip", BOTH)
def test_rows_beyond_4_gib_and_gigabytes_apart(chip):
    rows, pitch = T.dynamic("rows"), T.dynamic("pitch")

    @T.prim_func
    def main(
        A: T.StridedTensor((rows, 64), (pitch, 1), "float16"),
        B: T.Tensor((64, 32), "float16"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[rows - 32, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm_v2(a, b, c)
            T.copy(c, C)

    kernel, b = compiled(main, chip), integers((64, 32))
    for shape in [(1 << 22, 1 << 10), (33, 1 << 27)]:  # NumPy maps zeros only where they are used.
        a = torch.from_numpy(np.zeros(shape, np.float16))[:, :64]
        a[-32:] = integers((32, 64))
        assert_exact(kernel(a, b), a[-32:].double() @ b.double())


@pytest.mark.parametrize("chip", BOTH)
@pytest.mark.parametrize("how", ["pages", "rows", "masked", "shifted", "scaled"])
def test_indirect_and_computed_fills_are_prefetched(chip, how):
    @T.prim_func
    def main(
        A: T.Tensor((32, 96), "float16"),
        B: T.Tensor((160, 64), "float16"),
        Table: T.Tensor((96,), "int32"),
        C: T.Tensor((32, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((32, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=3):
                T.copy(A[0, k * 32], a)
                page = Table[k] % 5
                for i, j in T.Parallel(32, 64):
                    if how == "pages":
                        b[i, j] = B[page * 32 + i, j]
                    elif how == "rows":
                        b[i, j] = B[Table[k * 32 + i], j]
                    elif how == "masked":
                        b[i, j] = T.if_then_else(k * 32 + i < Table[0], B[k * 32 + i, j], 0)
                    elif how == "shifted":
                        b[i, j] = B[k * 32 + i - Table[0], j]
                    else:
                        b[i, j] = B[k * 32 + i, j] * B[0, j] + k
                T.gemm_v2(a, b, c)
            T.copy(c, C)

    a, b, row = integers((32, 96)), integers((160, 64)).double(), torch.arange(96)
    table = ((row * 37 + 43) % 160).int()
    picked = {
        "pages": b[table[row // 32] % 5 * 32 + row % 32],
        "rows": b[table],
        "masked": b[:96] * (row < 43)[:, None],
        "shifted": b[row - 43] * (row >= 43)[:, None],
        "scaled": b[:96] * b[0] + (row // 32)[:, None],
    }[how]
    kernel = compiled(main, chip)
    assert_exact(kernel(a, b.half(), table), a.double() @ picked)
    assert None not in routes(kernel)


@pytest.mark.parametrize("chip", BOTH)
def test_a_load_of_what_the_loop_writes_is_left_alone(chip):
    @T.prim_func
    def main(X: T.Tensor((4, 32, 32), "float16"), W: T.Tensor((32, 32), "float16")):
        with T.Kernel(1, threads=64):
            x, w = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[k, :, :], x)
                T.copy(W, w)
                T.gemm_v2(x, w, c, clear_accum=True)
                T.copy(c, X[k + 1, :, :])
                T.sync_threads()

    x, w = integers((4, 32, 32)), torch.eye(32).roll(1, 0).half()
    kernel = compiled(main, chip, out_idx=None)
    kernel(x, w)
    assert_exact(x[3], x[0].roll(-3, 1))
    first, second = plan_of(kernel)["loops"][0]["fills"]
    assert (first["route"], first["reason"]) == (
        None,
        "the loop writes X, which this load depends on",
    )
    assert second["route"]


@pytest.mark.parametrize("chip", BOTH)
def test_the_last_tile_is_still_there_after_the_loop(chip):
    @T.prim_func
    def main(A: T.Tensor((32, 96), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm_v2(a, a, c, transpose_B=True)
            for i, j in T.Parallel(32, 32):
                C[i, j] = c[i, j] + a[i, j]

    a = integers((32, 96))
    assert_exact(compiled(main, chip)(a), a.double() @ a.double().T + a[:, 64:])


@pytest.mark.parametrize("chip", BOTH)
def test_a_pipelined_loop_inside_another_with_a_staged_result(chip):
    @T.prim_func
    def main(
        A: T.Tensor((96, 64), "float16"),
        B: T.Tensor((64, 64), "float16"),
        C: T.Tensor((96, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c, out = T.alloc_fragment((32, 64), "float32"), T.alloc_shared((32, 64), "float32")
            for tile in T.serial(3):
                for k in T.Pipelined(2, num_stages=4):
                    T.copy(A[tile * 32, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm_v2(a, b, c, clear_accum=k == 0)
                T.copy(c, out)
                T.copy(out, C[tile * 32, 0])

    a, b = integers((96, 64)), integers((64, 64))
    assert_exact(compiled(main, chip)(a, b), a.double() @ b.double())
