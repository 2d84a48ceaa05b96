"""The plan gives up LDS, or adds waves, where a compute unit would otherwise be left short."""

import tilelang
import tilelang.language as T
import torch
from gemm_kit import assert_exact, integers, plan_of

from tilelang_mfma.arch import GFX942, target_model
from tilelang_mfma.plan.budget import Concession
from tilelang_mfma.runtime import executable_of

F16, F32 = "float16", "float32"


def on_one_unit(function):
    """Compiles for a chip that a small grid fills."""
    model = target_model(GFX942.with_compute_units(1))
    target = {"kind": "hip", "mcpu": "gfx942", "model": model}
    return tilelang.compile(function, out_idx=-1, target=target)


def lds_bytes(kernel):
    return executable_of(kernel).launches()[0].dynamic_lds


def scaled_gemm(threads, rows=128, depth=64, asked=None):
    """Its line of scales takes 512 bytes beside the tiles."""

    @T.prim_func
    def main(
        A: T.Tensor((rows, 8 * depth), F16),
        B: T.Tensor((128, 8 * depth), F16),
        S: T.Tensor((8, rows), F32),
        Count: T.Tensor((1,), "int32"),
        C: T.Tensor((4, rows, 128), F32),
    ):
        with T.Kernel(4, threads=threads) as bx:
            T.annotate_occupancy(asked)
            a, b = T.alloc_shared((rows, depth), F16), T.alloc_shared((128, depth), F16)
            s = T.alloc_shared((rows,), F32)
            part, c = T.alloc_fragment((rows, 128), F32), T.alloc_fragment((rows, 128), F32)
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * depth], a)
                T.copy(B[0, k * depth], b)
                T.copy(S[k, :], s)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, 128):
                    c[i, j] += part[i, j] * s[i]
            T.atomic_add(Count[0], 1)
            T.copy(c, C[bx, 0, 0])

    a, b, s = integers((rows, 8 * depth)), integers((128, 8 * depth)), integers((8, rows), F32)
    kernel, count = on_one_unit(main), torch.zeros(1).int()
    scaled = a.double() * s.T.repeat_interleave(depth, 1)
    assert_exact(kernel(a, b, s, count), (scaled @ b.double().T).expand(4, -1, -1))
    assert count == 4 * threads, "each thread that the user asked for adds 1"
    return kernel, lds_bytes(kernel)


def test_a_line_of_scales_does_not_cost_a_workgroup():
    kernel, used = scaled_gemm(256)
    assert used == 32768 and plan_of(kernel)["threads"] == 256
    assert plan_of(kernel)["concessions"] == [Concession.DIRECT_READS.value]


def test_two_waves_that_have_a_compute_unit_to_themselves_get_more():
    plan = plan_of(scaled_gemm(128, rows=64, depth=128)[0])
    assert plan["threads"] - plan["added_threads"] == 128 < plan["threads"]


def test_an_occupancy_that_is_asked_for_keeps_the_threads():
    assert plan_of(scaled_gemm(128, rows=64, depth=128, asked=1)[0])["threads"] == 128


def test_operands_that_a_loop_leaves_alone_move_to_registers_to_fit_lds():
    @T.prim_func
    def main(
        K: T.Tensor((2, 128, 128), F16), Q: T.Tensor((128, 128), F16), C: T.Tensor((32, 128), F32)
    ):
        with T.Kernel(1, threads=256):
            k, v = T.alloc_shared((128, 128), F16), T.alloc_shared((128, 128), F16)
            q, c = T.alloc_shared((32, 128), F16), T.alloc_fragment((32, 128), F32)
            T.copy(K[0, 0, 0], k)
            T.copy(K[1, 0, 0], v)
            T.clear(c)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(Q[step * 32, 0], q)
                T.gemm(q, k, c, transpose_B=True)
                T.gemm(q, v, c)
            T.copy(c, C)

    k, q, kernel = (
        integers((2, 128, 128)).double(),
        integers((128, 128)).double(),
        on_one_unit(main),
    )
    assert_exact(kernel(k.half(), q.half()), q.view(4, 32, 128).sum(0) @ (k[0].T + k[1]))
    assert Concession.HOISTED_OPERANDS.value in plan_of(kernel)["concessions"]


def test_a_tile_with_two_purposes_takes_no_lds_between_them():
    @T.prim_func
    def main(Q: T.Tensor((64, 64), F16), K: T.Tensor((256, 64), F16), C: T.Tensor((64, 64), F16)):
        with T.Kernel(1, threads=256):
            q, k = T.alloc_shared((64, 64), F16), T.alloc_shared((64, 64), F16)
            c = T.alloc_fragment((64, 64), F32)
            T.copy(Q, q)
            T.clear(c)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(K[step * 64, 0], k)
                T.gemm(q, k, c, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(c, q)
            T.copy(q, C)

    q, k, kernel = integers((64, 64)), integers((256, 64)), on_one_unit(main)
    assert_exact(kernel(q, k), q.double() @ k.double().view(4, 64, 64).sum(0).T)
    assert lds_bytes(kernel) == 64 * 64 * 2
