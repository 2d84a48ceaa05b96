"""A divisor, or a costly function, that a loop does not change is worked out once."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, compiled

THREADS, EACH = 64, 16


def kernel_of(work, dtype="float32"):
    """`work` sets Y from X. S is in a tensor, in LDS and in registers, and `one` holds S[0]."""

    @T.prim_func
    def main(
        X: T.Tensor((THREADS, EACH), dtype),
        S: T.Tensor((THREADS,), dtype),
        scale: T.float32,
        count: T.int32,
        Y: T.Tensor((THREADS, EACH), dtype),
    ):
        with T.Kernel(1, threads=THREADS):
            tile = T.alloc_shared((THREADS,), dtype)
            one = T.alloc_fragment((1,), dtype)
            T.copy(S, tile)
            T.copy(S[:1], one)
            work(X, S, tile, one, scale, count, Y)

    return compiled(main, out_idx=None)


def run(kernel, count=EACH, dtype=torch.float32):
    x, s = torch.randn(THREADS, EACH).to(dtype), (torch.rand(THREADS) + 0.5).to(dtype)
    y = torch.zeros_like(x)
    kernel(x, s, 0.7, count, y)
    return x, s[:, None], y


def divisions(kernel):
    """Counts the divisions in float32, and the inversions."""
    return [assembly_of(kernel).count(f"v_div_fixup_f{bits}") for bits in (32, 64)]


@T.macro
def in_parallel(X, S, tile, one, scale, count, Y):
    held = T.alloc_var("float32")
    held = S[1]
    for i, j in T.Parallel(THREADS, EACH):
        named = S[2] * 3
        x = X[i, j] / one[0] / (one[0] / 224) / scale / held
        Y[i, j] = x / named / tile[3] / 30.0


def test_each_spelling_of_a_divisor_in_a_parallel_loop():
    kernel = kernel_of(in_parallel)
    x, s, y = run(kernel)
    for divisor in (s[0], s[0] / torch.tensor([224.0]), 0.7, s[1], s[2] * 3, s[3], 30.0):
        x = x / torch.as_tensor(divisor).expand_as(x).contiguous()
    assert_exact(y, x)
    assert divisions(kernel) == [0, 6]


@pytest.mark.parametrize("loop", ["serial", "unroll", "vectorized"])
def test_each_spelling_of_a_divisor_in_a_threads_loop(loop):
    @T.macro
    def work(X, S, tile, one, scale, count, Y):
        t = T.get_thread_binding()
        own = T.alloc_local((1,), "float32")
        own[0] = S[t] + 1
        for j in getattr(T, loop)(count if loop == "serial" else EACH):
            named = tile[THREADS - 1 - t]
            Y[t, j] = X[t, j] / S[t] / own[0] / named / scale / 30.0

    kernel = kernel_of(work)
    x, s, y = run(kernel)
    for divisor in (s, s + 1, s.flip(0), 0.7, 30.0):
        x = x / torch.as_tensor(divisor).expand_as(x).contiguous()
    assert_exact(y, x)
    assert divisions(kernel) == [0, 4]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_quotients_in_place(dtype):
    @T.macro
    def work(X, S, tile, one, scale, count, Y):
        x = T.alloc_fragment((THREADS, EACH), dtype)
        T.copy(X, x)
        for i, j in T.Parallel(THREADS, EACH):
            x[i, j] /= one[0]
        T.copy(x, Y)

    kernel = kernel_of(work, dtype)
    x, s, y = run(kernel, dtype=getattr(torch, dtype))
    assert_exact(y, (x.double() / s[0]).float().to(x.dtype))
    assert assembly_of(kernel).count("v_rcp_") == 1


def test_a_function_under_a_condition_is_computed_once():
    @T.macro
    def work(X, S, tile, one, scale, count, Y):
        for i, j in T.Parallel(THREADS, EACH):
            if X[i, j] > 0:
                Y[i, j] = X[i, j] * T.rsqrt(one[0] / count + 1e-6) * T.tanh(S[1])

    kernel = kernel_of(work)
    x, s, y = run(kernel)
    torch.testing.assert_close(y, x.relu() * (s[0] / EACH + 1e-6).rsqrt() * s[1].tanh())
    assert [assembly_of(kernel).count(name) for name in ("v_rsq_f32", "v_exp_f32")] == [1, 1]


def test_a_divisor_that_the_loop_changes_is_read_anew():
    @T.macro
    def work(X, S, tile, one, scale, count, Y):
        t = T.get_thread_binding()
        own = T.alloc_var("float32")
        own = 1
        for j in T.serial(count):
            before = own
            own = own + 1
            Y[t, j] = X[t, j] / before / own / tile[t] / S[t]
            tile[t] = tile[t] * 2
            S[t] = 2

    x, s = torch.randn(THREADS, EACH), torch.rand(THREADS, 1) + 0.5
    y, j = torch.zeros_like(x), torch.arange(EACH)
    kernel_of(work)(x, s.flatten().clone(), 0.7, EACH, y)
    assert_exact(y, x / (j + 1) / (j + 2) / (s * 2**j) / torch.where(j == 0, s, 2))


def test_lds_is_not_read_where_the_kernel_would_not():
    """The simulator reports a read outside the tile, and one of LDS that nothing wrote."""

    @T.macro
    def work(X, S, tile, one, scale, count, Y):
        t = T.get_thread_binding()
        few = T.alloc_shared((THREADS,), "float32")
        if t < count:
            few[t] = 2
        for j in T.serial(count):
            if t < count:
                Y[t, j] = X[t, j] / few[t]
        for j in T.serial(count - t):
            Y[t, j] = Y[t, j] / tile[t + THREADS - count]

    count = 5
    x, s, y = run(kernel_of(work), count)
    t, j = torch.arange(THREADS)[:, None], torch.arange(EACH)
    expected = torch.where((t < count) & (j < count), x / 2, 0)
    assert_exact(y, torch.where(j < count - t, expected / s.roll(count), expected))
