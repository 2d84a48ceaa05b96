"""A kernel with no GEMM has only the barriers and the guards that it needs."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, compiled, integers

F32 = "float32"


@pytest.mark.parametrize(("blocks", "is_guarded"), [(T.floordiv, False), (T.ceildiv, True)])
def test_a_guard_stays_only_if_the_grid_can_reach_beyond_the_tensor(blocks, is_guarded):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), F32), Y: T.Tensor((n,), F32)):
        with T.Kernel(blocks(n, 64), threads=64) as bx:
            t = T.get_thread_binding()
            Y[bx * 64 + t] = X[bx * 64 + t] + 1

    x, y, kernel = integers((150,), F32), torch.zeros(150), compiled(main, out_idx=None)
    kernel(x, y)
    assert_exact(y, (x + 1) * (is_guarded | (torch.arange(150) < 128)))
    assert ("s_cbranch" in assembly_of(kernel)) == is_guarded


@pytest.mark.parametrize(("turned", "barriers"), [(False, 0), (True, 1)])
def test_a_tile_needs_a_barrier_only_where_elements_change_threads(turned, barriers):
    @T.prim_func
    def main(X: T.Tensor((64, 64), F32), Y: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=256):
            s = T.alloc_shared((64, 64), F32)
            T.copy(X, s)
            for i, j in T.Parallel(64, 64):
                Y[i, j] = s[j, i] if turned else s[i, j]

    x, kernel = integers((64, 64), F32), compiled(main)
    assert_exact(kernel(x), x.T if turned else x)
    assert assembly_of(kernel).count("s_barrier") == barriers


def test_no_barrier_comes_between_a_threads_own_vectors():
    @T.prim_func
    def main(X: T.Tensor((64, 64), F32), Y: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=256):
            s, t = T.alloc_shared((64, 68), F32), T.get_thread_binding()
            for r in T.unroll(4):
                row = t % 16 * 4 + (r + t // 2) % 4
                for k in T.vectorized(4):
                    s[row, t // 16 * 4 + k] = X[t // 16 * 4 + k, row]
            T.copy(s[:, :64], Y)

    x, kernel = integers((64, 64), F32), compiled(main)
    assert_exact(kernel(x), x.T)
    assert assembly_of(kernel).count("s_barrier") == 1


def test_every_thread_adds_a_reductions_result_to_its_own_variable():
    @T.prim_func
    def main(X: T.Tensor((256,), F32), Y: T.Tensor((256,), F32)):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((256,), F32), T.alloc_fragment((1,), F32)
            shift = T.alloc_var(F32, init=3)
            T.copy(X, x)
            T.reduce_sum(x, total, dim=0)
            shift = shift + total[0]
            for i in T.Parallel(256):
                Y[i] = x[i] + shift

    x = integers((256,), F32)
    assert_exact(compiled(main)(x), x + x.sum() + 3)


@pytest.mark.parametrize("dtype", ["bfloat16", F32, "int32"])
def test_a_small_array_stays_in_registers_when_the_run_picks_its_row(dtype):
    @T.prim_func
    def main(X: T.Tensor((64, 4, 4), dtype), Y: T.Tensor((64, 4), dtype)):
        with T.Kernel(1, threads=64):
            square, t = T.alloc_local((4, 4), dtype), T.get_thread_binding()
            for r, k in T.grid(4, 4):
                square[k, r] = X[t, r, k]
            for k in T.vectorized(4):
                Y[t, k] = square[t // 3 % 4, k]

    x, kernel, t = integers((64, 4, 4), dtype), compiled(main), torch.arange(64)
    assert_exact(kernel(x), x[t, :, t // 3 % 4])
    assert "scratch_" not in assembly_of(kernel).partition("s_endpgm")[0]


def test_a_row_of_a_small_array_is_picked_once_and_can_be_copied():
    @T.prim_func
    def main(X: T.Tensor((64, 4, 4), F32), N: T.Tensor((64,), "int32"), Y: T.Tensor((64, 5), F32)):
        with T.Kernel(1, threads=64):
            square, line = T.alloc_local((4, 4), F32), T.alloc_local((4,), F32)
            t = T.get_thread_binding()
            for r, k in T.grid(4, 4):
                square[r, k], line[k] = X[t, r, k], X[t, 0, k]
            T.copy(square[t % 4, :], Y[t, :4])
            Y[t, 4] = line[T.atomic_add(N[t], 1, return_prev=True)]

    x, t, y = integers((64, 4, 4), F32), torch.arange(64), torch.zeros(64, 5)
    compiled(main, out_idx=None)(x, counts := (t % 3).int(), y)
    assert_exact(y, torch.cat([x[t, t % 4], x[t, 0, t % 3, None]], 1))
    assert_exact(counts, t % 3 + 1)
