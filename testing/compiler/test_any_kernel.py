"""Kernels with or without a GEMM: casts, small blocks, settings and refusals."""

import os
import re
import signal
import sys

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assembly_of, assert_exact, compiled, integers, matmul, target

from tilelang_mfma.plan import budget
from tilelang_mfma.seams import passes


def mapped(function, source, result, count=4):
    @T.prim_func
    def main(X: T.Tensor((count,), source), Y: T.Tensor((count,), result)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(count):
                Y[i] = function(X[i])

    return main


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_fp8_means_the_same_numbers_without_a_gemm(chip, dtype):
    x = torch.tensor([1, -0.5, 128, 224]).bfloat16()
    narrow = compiled(mapped(lambda v: v, "bfloat16", dtype), chip)(x)
    assert_exact(narrow.float(), x)
    assert_exact(compiled(mapped(lambda v: v, dtype, "bfloat16"), chip)(narrow), x)


@pytest.mark.parametrize(
    ("function", "options", "fast"),
    [
        (T.exp, {}, False),
        (T.exp, {"pass_configs": {"tl.enable_fast_math": True}}, True),
        (T.exp, {"compile_flags": ["-ffast-math"]}, True),
        (T.__exp, {}, True),
    ],
)
def test_exp_is_accurate_unless_the_kernel_asks_for_speed(function, options, fast):
    x = torch.cat([torch.linspace(-80, 80, 255), torch.tensor([-95.0])])
    program = mapped(function, "float32", "float32", 256)
    y = tilelang.compile(program, [1], target=target("gfx942"), **options)(x)
    error = (y.double() / x.double().exp() - 1).abs()[:-1].max()
    assert (error > 2**-22, y[-1] == 0) == (fast, fast) and error < 2**-16


@pytest.mark.parametrize(("shape", "threads"), [((40, 16), 256), ((24, 24), 256), ((7, 5), 96)])
def test_a_tile_of_any_shape_is_filled(shape, threads):
    @T.prim_func
    def main(Out: T.Tensor(shape, "float16")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared(shape, "float16")
            T.fill(tile, 3)
            T.copy(tile, Out)

    assert_exact(compiled(main)(), torch.full(shape, 3))


def test_a_tensors_own_layout_is_obeyed():
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=64):
            T.annotate_layout({A: T.Layout((16, 16), lambda i, j: [j, i])})
            a, c = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.copy(a, c)
            T.gemm(a, a, c)
            T.copy(c, C)

    a = integers((16, 16))
    assert_exact(compiled(main)(a), a.T.double() + a.T.double() @ a.T.double())


@pytest.mark.parametrize("where", ["lds", "global"])
def test_replicas_keep_one_running_total(where):
    @T.prim_func
    def main(
        A: T.Tensor((16, 32), "float16"),
        R: T.Tensor((16,), "float32"),
        Before: T.Tensor((3, 16, 16), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, tile = T.alloc_shared((16, 32), "float16"), T.alloc_shared(16, "float32")
            c = T.alloc_fragment((16, 16), "float32")
            total, before = T.alloc_fragment(16, "float32"), T.alloc_fragment(16, "float32")
            r = tile if where == "lds" else R
            T.copy(A, a)
            T.copy(R, tile)
            for k in T.serial(3):
                T.gemm(a, a, c, transpose_B=True, clear_accum=True)
                T.reduce_sum(c, total, dim=1)
                for i in T.Parallel(16):
                    old = r[i]
                    r[i] = old + total[i]
                    before[i] = old
                for i, j in T.Parallel(16, 16):
                    Before[k, i, j] = before[i] + c[i, j]

    a, start = integers((16, 32)), torch.arange(16.0)
    c = a.float() @ a.float().T
    expected = (start + torch.arange(3)[:, None] * c.sum(1))[..., None] + c
    assert_exact(compiled(main)(a, start.clone()), expected)


def test_threads_that_fill_up_a_wave_do_no_work_of_their_own():
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), Sums: T.Tensor((66,), "float32")):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            own, tx = T.alloc_var("float32", init=0.0), T.get_thread_binding()
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                own += c[i, j]
            Sums[tx] = a[tx, 0]
            T.atomic_add(Sums[64], own)
            T.atomic_add(Sums[65], 1.0)

    a, sums = integers((32, 32)), torch.zeros(66)
    compiled(main, out_idx=None)(a, sums)
    total = (a.float() @ a.float()).sum()
    assert_exact(sums, torch.cat([a[:, 0], torch.zeros(32), torch.tensor([total, 32])]))


def test_64_bit_indices_with_a_scalar_argument():
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), first: T.int32, C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A[first * 32, 0], a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    settings = {"tl.config_index_bitwidth": 64}
    kernel = tilelang.compile(main, [2], target=target("gfx942"), pass_configs=settings)
    a = integers((128, 32))
    assert_exact(kernel(a, 2), a[64:96].double() @ a[64:96].double())


@pytest.mark.parametrize("extent", [3, 200, 5000])
def test_a_loop_of_run_time_length(extent):
    @T.prim_func
    def main(X: T.Tensor((5000,), "float32"), count: T.int32):
        with T.Kernel(1, threads=96):
            for i in T.Parallel(count):
                X[i] += i

    x = torch.ones(5000)
    compiled(main, out_idx=None)(x, extent)
    assert_exact(x, 1 + torch.arange(5000) * (torch.arange(5000) < extent))


@pytest.mark.parametrize("threads", [128, 96])
@pytest.mark.parametrize("subscript", [lambda i, j: i, lambda i, j: (i + j) % 24])
def test_a_reducer_on_a_padded_result(threads, subscript):
    @T.prim_func
    def main(A: T.Tensor((24, 24), "float16"), Out: T.Tensor((24,), "float32")):
        with T.Kernel(1, threads=threads):
            a, c = T.alloc_shared((24, 24), "float16"), T.alloc_fragment((24, 24), "float32")
            total, out = T.alloc_reducer(24, "float32", op="sum"), T.alloc_fragment(24, "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.reducer_init(total, 5.0)
            for i, j in T.Parallel(24, 24):
                T.reducer_update(total[subscript(i, j)], c[i, j])
            T.finalize_reducer(total, out)
            T.copy(out, Out)

    a = integers((24, 24))
    at = subscript(*torch.meshgrid(torch.arange(24), torch.arange(24), indexing="ij"))
    expected = torch.full((24,), 5.0).index_add(0, at.ravel(), (a.float() @ a.float()).ravel())
    assert_exact(compiled(main)(a), expected)


@pytest.mark.parametrize("how", ["while", "break"])
def test_waves_that_leave_a_loop_at_different_times_meet_its_barriers(how):
    @T.prim_func
    def main(A: T.Tensor((4, 64), "float32"), iterations: T.int32, Out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=256):
            tile, own = T.alloc_shared(64, "float32"), T.alloc_fragment(64, "float32")
            done = T.alloc_var("int32", init=0)
            if T.get_thread_binding() >= 128:
                T.clear(own)
                while done < (iterations if how == "while" else 100):
                    if done >= iterations:
                        break
                    T.copy(A[done, :], tile)
                    for i in T.Parallel(64):
                        own[i] += tile[63 - i]
                    done += 1
                T.copy(own, tile)
            T.copy(tile, Out)

    a, kernel = integers((4, 64), "float32"), compiled(main)
    for iterations in (0, 3):
        assert_exact(kernel(a, iterations), a[:iterations].sum(0).flip(0))


def test_threads_that_keep_to_their_own_elements_meet_no_barrier():
    @T.prim_func
    def main(X: T.Tensor((4096,), "float32"), iterations: T.int32):
        with T.Kernel(1, threads=256):
            tx, tile = T.get_thread_binding(), T.alloc_shared(512, "float32")
            for k in T.serial(iterations):
                for j in T.serial(2):
                    tile[tx * 2 + j] = X[k * 512 + tx * 2 + j]
                X[k * 512 + tx * 2] = tile[tx * 2 + 1]

    x, kernel = torch.arange(4096.0), compiled(main, out_idx=None)
    kernel(x, 8)
    assert_exact(x, torch.arange(4096) | 1)
    assert "__syncthreads()" not in kernel.get_kernel_source()


def test_a_cast_through_a_tile_of_run_time_length():
    length = T.dynamic("length")

    @T.prim_func
    def main(X: T.Tensor((length,), "bfloat16"), Y: T.Tensor((length,), "float8_e4m3fn")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((length,), "bfloat16")
            T.copy(X, tile)
            T.copy(tile, Y)

    x, kernel = torch.tensor([1, -0.5, 128, 448]).bfloat16(), compiled(main)
    assert_exact(kernel(x).float(), x)


def refusal(function):
    with pytest.raises(ValueError) as caught:
        tilelang.lower(function(), target=target("gfx942"))
    return str(caught.value)


def one_line(statement):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=64):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, tile)
            T.clear(acc)
            T.gemm_v2(tile, tile[:, 0 : statement["n"]], acc, instruction=statement["instruction"])

    return main


@pytest.mark.parametrize("fault", [{"n": 32}, {"instruction": "1x1x1"}], ids=["shape", "plan"])
def test_a_refusal_names_the_file_the_line_and_the_buffers(fault):
    message = refusal(lambda: one_line({"n": 64, "instruction": None} | fault))
    assert f"{__file__}:{one_line.__code__.co_firstlineno + 7}" in message
    assert "buffers: tile, acc" in message


def test_a_failed_check_of_tilelangs_is_a_refusal_too():
    message = refusal(
        lambda: mapped(lambda x: T.warp_reduce_sum(x) + T.rng_rand(), "int32", "int32")
    )
    assert "TileLang cannot compile" in message and __file__ in message and "X, Y" in message


def test_a_huge_fragment_is_refused_unless_the_limit_is_lifted(monkeypatch):
    message = refusal(lambda: matmul((1024, 1024, 16)))
    assert "c would take 4096 registers" in message and budget.LIMIT in message
    monkeypatch.setenv(budget.LIMIT, "8")
    assert "over 8" in refusal(lambda: matmul((64, 64, 16)))
    monkeypatch.setenv(budget.LIMIT, "0")
    with tilelang.tvm.target.Target(target("gfx942")) as chip:
        assert passes.survey(matmul((1024, 1024, 16)), chip).spill.registers == 4096


@pytest.mark.parametrize("after", [1, 40, 400])
def test_ctrl_c_in_one_of_tvms_callbacks_is_a_keyboard_interrupt(after, request):
    # A job in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    calls = 0

    def press(frame, event, _):
        nonlocal calls
        calls += frame.f_code.co_name in ("change", "enter", "_node", "visit", "fold")
        if calls == after:
            sys.settrace(None)
            os.kill(os.getpid(), signal.SIGINT)

    function, tracer = matmul((128, 128, 64), (256, 256, 256), stages=2), sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(press)
        try:
            tilelang.lower(function, target=target("gfx942"))
        finally:
            sys.settrace(tracer)


@pytest.mark.parametrize("length", [2, 512], ids=["in registers", "in LDS"])
def test_a_plain_update_of_a_fragment_happens_once(length):
    @T.prim_func
    def main(X: T.Tensor((length,), "float32"), Y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=256):
            x, total = T.alloc_fragment((length,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X, x)
            for step in T.serial(3):
                x[1] = x[1] * 2 + step + T.min(T.get_thread_binding(), 0)
            T.reduce_sum(x, total, dim=0)
            if T.get_thread_binding() == 0:
                Y[0] = total[0]

    x, kernel = integers((length,), "float32"), compiled(main)
    assert kernel(x).item() == x.sum() + 7 * x[1] + 4


def test_one_threads_store_leaves_a_reduction_to_all():
    @T.prim_func
    def main(X: T.Tensor((8192,), "float32"), Y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=256):
            x, total = T.alloc_fragment((8192,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X, x)
            T.reduce_sum(x, total, dim=0)
            if T.get_thread_binding() == 70:
                Y[0] = total[0]

    x, kernel = integers((8192,), "float32"), compiled(main)
    assert kernel(x).item() == x.sum() and "float x[32];" in kernel.get_kernel_source()


def test_a_tile_layout_that_merges_elements_is_refused():
    @T.prim_func
    def main(X: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((128,), "int32")
            T.annotate_layout({tile: T.Layout((128,), lambda i: i % 64)})
            T.copy(X, tile)
            T.copy(tile, X)

    assert "injective" in refusal(lambda: main)


def test_sources_imported_at_two_depths_are_both_there():
    outer = "__device__ int twice(int x) { return 2 * x; }"

    @T.prim_func
    def main(Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64, prelude=outer), T.sblock():
            T.import_source("__device__ int odd(int x) { return twice(x) + 1; }")
            tx = T.get_thread_binding()
            Y[tx] = T.call_extern("int32", "odd", tx)

    assert_exact(compiled(main)(), 2 * torch.arange(64) + 1)


def test_a_fragment_that_is_cleared_first_is_still_moved_in_vectors():
    @T.prim_func
    def main(X: T.Tensor((4, 64, 128), "float32"), Y: T.Tensor((64, 128), "float32")):
        with T.Kernel(1, threads=256):
            total = T.alloc_fragment((64, 128), "float32")
            T.clear(total)
            for k in T.serial(4):
                for i, j in T.Parallel(64, 128):
                    total[i, j] += X[k, i, j]
            T.copy(total, Y)

    x, kernel = integers((4, 64, 128), "float32"), compiled(main)
    assert_exact(kernel(x), x.sum(0))
    assert set(re.findall(r"global_(?:load|store)_(\w+)", assembly_of(kernel))) == {"dwordx4"}
