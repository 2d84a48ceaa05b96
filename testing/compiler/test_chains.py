"""Layouts planned across a whole kernel."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import CHIPS, accumulator_of, assert_exact, compiled, integers, plan_of

POLICIES = T.GemmWarpPolicy


def conversions(kernel):
    return [conversion["buffer"] for conversion in plan_of(kernel)["conversions"]]


def attention(d, dtype="float16", m=64, n=32, **options):
    @T.prim_func
    def main(
        Q: T.Tensor((m, d), dtype),
        K: T.Tensor((n, d), dtype),
        V: T.Tensor((n, d), dtype),
        Out: T.Tensor((m, d), "float32"),
    ):
        with T.Kernel(1, threads=256):
            q, k, v = (
                T.alloc_shared((m, d), dtype),
                T.alloc_shared((n, d), dtype),
                T.alloc_shared((n, d), dtype),
            )
            s, p = T.alloc_fragment((m, n), "float32"), T.alloc_fragment((m, n), dtype)
            o = T.alloc_fragment((m, d), "float32")
            top, total = T.alloc_fragment(m, "float32"), T.alloc_fragment(m, "float32")
            T.copy(Q, q)
            T.copy(K, k)
            T.copy(V, v)
            T.gemm_v2(q, k, s, transpose_B=True, clear_accum=True, **options)
            T.reduce_max(s, top, dim=1)
            for i, j in T.Parallel(m, n):
                s[i, j] = T.exp2(T.max(s[i, j] - top[i], -4))
            T.reduce_sum(s, total, dim=1)
            T.copy(s, p)
            T.gemm_v2(p, v, o, clear_accum=True, **options)
            for i, j in T.Parallel(m, d):
                Out[i, j] = o[i, j] / total[i]

    return main


def check_attention(chip, d, dtype="float16", m=64, n=32, **options):
    q, k, v = (integers((rows, d), dtype, -1, 1, seed) for seed, rows in enumerate((m, n, n)))
    s = q.double() @ k.double().T
    p = torch.exp2((s - s.amax(1, keepdim=True)).clamp(min=-4))
    kernel = compiled(attention(d, dtype, m, n, **options), chip)
    torch.testing.assert_close(kernel(q, k, v), (p @ v.double() / p.sum(1, keepdim=True)).float())
    return kernel


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("d", [64, 80, 96, 128, 192])
def test_attention_keeps_p_in_registers(chip, d):
    assert conversions(check_attention(chip, d)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"k_pack": 2},
        {"policy": POLICIES.FullCol},
        {"dtype": "float8_e4m3fnuz", "n": 64},
        {"m": 16},
        {"m": 1, "n": 37},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error::tilelang_mfma.toolchain.SpillWarning")
def test_attention_variants_keep_p_in_registers(options):
    assert conversions(check_attention("gfx942", 64, **options)) == []


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_state_is_multiplied_into_itself_as_b(chip):
    @T.prim_func
    def main(
        A: T.Tensor((32, 32), "float16"),
        S: T.Tensor((32, 32), "float32"),
        Out: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((32, 32), "float16")
            state, cast = (
                T.alloc_fragment((32, 32), "float32"),
                T.alloc_fragment((32, 32), "float16"),
            )
            T.copy(A, a)
            T.copy(S, state)
            for _ in T.serial(2):
                T.copy(state, cast)
                T.gemm_v2(a, cast, state)
            T.copy(state, Out)

    a, state = integers((32, 32), low=-1, high=1), integers((32, 32), "float32")
    step = a.double() + torch.eye(32)
    kernel = compiled(main, chip)
    assert_exact(kernel(a, state), step @ step @ state.double())
    assert conversions(kernel) == []


def square(body, threads=256, n=64, chip="gfx942"):
    """Runs `body(a, c, Out)`, for a tile `a` and c = a·a; returns a, c, Out and the kernel."""

    @T.prim_func
    def main(A: T.Tensor((n, n), "float16"), Out: T.Tensor((n, n), "float32")):
        with T.Kernel(1, threads=threads):
            a, c = T.alloc_shared((n, n), "float16"), T.alloc_fragment((n, n), "float32")
            T.copy(A, a)
            T.gemm_v2(a, a, c, clear_accum=True)
            body(a, c, Out)

    a, kernel = integers((n, n), low=-1, high=1), compiled(main, chip)
    return a.double(), a.double() @ a.double(), kernel(a), kernel


@pytest.mark.parametrize("n", [64, 40])
def test_a_result_used_both_ways_is_converted_once(n):
    @T.macro
    def body(a, c, Out):
        p, d = T.alloc_fragment((n, n), "float16"), T.alloc_fragment((n, n), "float32")
        T.copy(c, p)
        T.gemm_v2(p, a, d, clear_accum=True)
        T.gemm_v2(p, a, d, transpose_A=True, policy=POLICIES.FullRow, k_pack=2)
        T.copy(d, Out)

    a, c, result, kernel = square(body, n=n)
    assert_exact(result, (c + c.T) @ a)
    assert conversions(kernel) == ["p"]


def test_a_transposed_copy_stays_in_registers():
    @T.macro
    def body(a, c, Out):
        p, d = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        for i, j in T.Parallel(64, 64):
            p[j, i] = c[i, j]
        T.gemm_v2(p, a, d, clear_accum=True)
        T.copy(d, Out)

    a, c, result, kernel = square(body)
    assert_exact(result, c.T @ a)
    assert conversions(kernel) == []


def test_gemms_of_different_types_and_policies_share_an_accumulator():
    @T.macro
    def body(a, c, Out):
        wide = T.alloc_shared((64, 64), "float32")
        T.copy(a, wide)
        T.gemm_v2(wide, wide, c, transpose_B=True, policy=POLICIES.FullCol)
        T.gemm_v2(a, a, c, transpose_A=True, instruction="32x32x8")
        T.copy(c, Out)

    a, c, result, kernel = square(body)
    assert_exact(result, c + a @ a.T + a.T @ a)
    assert conversions(kernel) == []


REDUCTIONS = {
    "sum": lambda c, dim: c.sum(dim),
    "max": lambda c, dim: c.amax(dim),
    "min": lambda c, dim: c.amin(dim),
    "abssum": lambda c, dim: c.abs().sum(dim),
    "absmax": lambda c, dim: c.abs().amax(dim),
}


@pytest.mark.parametrize(
    ("kind", "dim", "threads", "n"),
    [
        ("sum", 0, 256, 64),
        ("sum", 1, 192, 40),
        ("max", 0, 384, 50),
        ("min", 1, 96, 24),
        ("abssum", 1, 512, 64),
        ("absmax", 0, 64, 7),
    ],
)
def test_reductions_leave_out_padding_and_replicas(kind, dim, threads, n):
    @T.macro
    def body(a, c, Out):
        line = T.alloc_fragment(n, "float32")
        for i, j in T.Parallel(n, n):
            c[i, j] -= 100
        getattr(T, f"reduce_{kind}")(c, line, dim=dim)
        for i, j in T.Parallel(n, n):
            Out[i, j] = line[i]

    _, c, result, _ = square(body, threads, n)
    assert_exact(result, REDUCTIONS[kind](c - 100, dim)[:, None].expand(n, n))


def test_replicas_add_only_once():
    @T.macro
    def body(a, c, Out):
        T.clear(Out)
        T.sync_threads()
        T.atomic_add(Out, c)

    _, c, result, kernel = square(body, n=16)
    assert plan_of(kernel)["gemms"][0]["replicas"] == 4
    assert_exact(result, c)


@pytest.mark.parametrize("n", [64, 24])
def test_a_loop_may_read_what_other_threads_hold(n):
    @T.macro
    def body(a, c, Out):
        for i, j in T.Parallel(n, n):
            Out[i, j] = c[n - 1 - i, (j + 5) % n]

    _, c, result, kernel = square(body, n=n)
    assert_exact(result, c.flip(0).roll(-5, 1))
    assert conversions(kernel) == ["c"]


@pytest.mark.parametrize("n", [64, 24])
def test_tilelangs_own_operators_work_on_a_result(n):
    @T.macro
    def body(a, c, Out):
        T.cumsum(c, dim=1)
        T.copy(c, Out)

    _, c, result, _ = square(body, n=n)
    assert_exact(result, c.cumsum(1))


@pytest.mark.parametrize("n", [64, 32])
def test_a_reducer_works_on_a_result(n):
    @T.macro
    def body(a, c, Out):
        total = T.alloc_reducer(n, "float32", op="sum", replication="all")
        T.clear(total)
        for i, j in T.Parallel(n, n):
            total[i] += c[i, j]
        T.finalize_reducer(total)
        for i, j in T.Parallel(n, n):
            Out[i, j] = c[i, j] + total[i]

    _, c, result, _ = square(body, n=n)
    assert_exact(result, c + c.sum(1, keepdim=True))


def test_a_view_of_a_result():
    @T.macro
    def body(a, c, Out):
        T.copy(T.reshape(c, (64 * 64,)), T.reshape(Out, (64 * 64,)))

    _, c, result, _ = square(body)
    assert_exact(result, c)


def test_a_scalar_from_a_result_can_steer_a_branch():
    @T.macro
    def body(a, c, Out):
        rows, largest = T.alloc_fragment(64, "float32"), T.alloc_fragment(1, "float32")
        T.reduce_max(c, rows, dim=1)
        T.reduce_max(rows, largest, dim=0)
        if largest[0] > 3:
            for i, j in T.Parallel(64, 64):
                c[i, j] -= largest[0]
        T.copy(c, Out)

    _, c, result, _ = square(body)
    assert_exact(result, c - c.max())


@pytest.mark.parametrize(
    ("chip", "dtype", "keys"),
    [("gfx90a", "float16", 32), ("gfx942", "int8", 64), ("gfx942", "bfloat16", 40)],
)
def test_a_tile_read_along_both_axes_is_packed_ahead_of_its_mfmas(chip, dtype, keys):
    wide = accumulator_of(dtype)

    @T.prim_func
    def main(
        Q: T.Tensor((16, 256), dtype),
        K: T.Tensor((5 * keys, 256), dtype),
        Out: T.Tensor((16, 256), wide),
    ):
        with T.Kernel(1, threads=256):
            q, k = T.alloc_fragment((16, 256), dtype), T.alloc_shared((keys, 256), dtype)
            s, p = T.alloc_fragment((16, keys), wide), T.alloc_shared((16, keys), dtype)
            out = T.alloc_fragment((16, 256), wide)
            T.copy(Q, q)
            T.clear(out)
            for step in T.Pipelined(5, num_stages=2):
                T.copy(K[step * keys, 0], k)
                T.gemm_v2(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(16, keys):
                    p[i, j] = T.max(T.min(s[i, j], 3), -3)
                T.gemm_v2(p, k, out)
            T.copy(out, Out)

    kernel = compiled(main, chip)
    q, k = (integers((rows, 256), dtype) for rows in (16, 5 * keys))
    assert_exact(kernel(q, k), (q.double() @ k.double().T).clamp(-3, 3) @ k.double())
    assert "tl_mfma::pack<" in kernel.get_kernel_source()
