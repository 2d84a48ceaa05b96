"""A statement means what it says, whatever its names, its scope and the loop around it."""

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assert_exact, compiled, integers, plan_of

import tilelang_mfma
from tilelang_mfma.emit.barriers import Placer

F16, F32 = "float16", "float32"


@pytest.mark.parametrize("fact", ["if", "assume"])
def test_a_fact_ends_with_its_scope(fact):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((64, n), F16), C: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            with T.attr(0, "note", 1):
                if n % 64 == 0:
                    if fact == "assume":
                        T.assume(n % 8 == 0)
                    C[0, 0] = 1
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(n, 64), num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    a = integers((64, 203))
    assert_exact(compiled(main)(a), a.double() @ a.double().T)


def test_a_safe_value_ends_with_its_launch():
    @T.prim_func
    def main(X: T.Tensor((60,), F32), Y: T.Tensor((2, 64), F32)):
        with T.Kernel(1, threads=64):
            T.annotate_safe_value({X: 7})
            for i in T.Parallel(64):
                Y[0, i] = X[i]
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Y[1, i] = X[i]

    assert compiled(main)(torch.ones(60))[:, -1].tolist() == [7, 0]


def sliced_gemm():
    @T.prim_func
    def main(A: T.Tensor((64, 64), F16), C: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            T.copy(A, a)
            left, right = a[:, :32], a[:, 32:]
            T.gemm(left, right, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    return main


def defined_before_enable(factory):
    tilelang_mfma.disable()
    try:
        return factory()
    finally:
        tilelang_mfma.enable()


@pytest.mark.parametrize("early", [False, True])
def test_a_named_slice_in_a_gemm(early):
    a = integers((64, 64))
    kernel = compiled(defined_before_enable(sliced_gemm) if early else sliced_gemm())
    assert_exact(kernel(a), a[:, :32].double() @ a[:, 32:].double().T)


def test_a_lost_slice_that_cannot_be_traced_again_is_refused():
    function = defined_before_enable(sliced_gemm).with_attr("note", 1)
    with pytest.raises(ValueError, match=r"left names a slice .*enable\(\) first"):
        compiled(function)


def test_named_slices_in_the_other_operators():
    @T.prim_func
    def main(X: T.Tensor((16, 64), F32), Y: T.Tensor((16, 64), F32)):
        with T.Kernel(1, threads=64):
            tile, sums = T.alloc_shared((8, 64), F32), T.alloc_shared((16,), F32)
            row = T.alloc_var("int32", init=3)
            source = X[row : row + 8, :]
            row += 5  # The slice was placed before this.
            T.copy(source, tile)
            left, first, line = tile[:, :32], sums[8:], tile[7, :]
            T.reduce_max(left, first, dim=-1)
            T.cumsum(line, dim=1)
            top, low, out = Y[:8, :], Y[8:, :], Y[15, :8]
            T.fill(top, 1)
            T.clear(low)
            T.atomic_add(top, tile)
            T.copy(first, out)

    x = integers((16, 64), F32)
    expected = torch.cat([x[3:10] + 1, x[10:11].cumsum(1) + 1, torch.zeros(8, 64)])
    expected[15, :8] = x[3:11, :32].amax(1)
    assert_exact(compiled(main)(x), expected)


def test_a_named_line_is_still_a_vector_of_its_values():
    @T.prim_func
    def main(X: T.Tensor((8,), F32)):
        with T.Kernel(1, threads=1):
            front = X[0:4]
            X[0:4] = X[4:8]
            X[4:8] = front

    compiled(main, out_idx=None)(x := torch.arange(8.0))
    assert x.tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


@pytest.mark.parametrize("swizzled", [False, True])
def test_imported_cpp_sees_the_kernels_workgroup(swizzled):
    n = T.dynamic("n")

    @T.prim_func
    def main(
        A: T.Tensor((64, 16), F16), C: T.Tensor((n, 16, 16), F32), D: T.Tensor((n, 3), "int32")
    ):
        with T.Kernel(3, n, threads=64) as (x, y):
            T.import_source("__device__ int number() { return blockIdx.y * 3 + blockIdx.x; }")
            T.use_swizzle(2, enable=swizzled)
            a, c = T.alloc_shared((16, 16), F16), T.alloc_fragment((16, 16), F32)
            T.clear(c)
            for k in T.Pipelined(T.min(y, 4), num_stages=2):
                T.copy(A[k * 16, 0], a)
                T.gemm(a, a, c)
            T.copy(c, C[y, :, :])
            D[y, x] = T.call_extern("int32", "number")

    d = torch.zeros(5, 3).int()
    compiled(main, out_idx=None)(integers((64, 16)), torch.zeros(5, 16, 16), d)
    assert d.flatten().tolist() == list(range(15))


def test_imported_cpp_sees_the_kernels_threads():
    @T.prim_func
    def main(Y: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=(32, 4)):
            T.import_source(
                "__device__ int own() { return threadIdx.y * blockDim.x + threadIdx.x; }"
            )
            T.clear(Y)
            Y[T.get_thread_binding(1), T.get_thread_binding(0)] = T.call_extern("int32", "own")

    assert compiled(main)().flatten().tolist() == list(range(128))


LOOPS = {"serial": T.serial, "pipelined": lambda n: T.Pipelined(n, num_stages=2)}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_store_is_the_workgroups_or_the_threads_in_any_loop(loop):
    @T.prim_func
    def main(X: T.Tensor((4, 256), F32), Y: T.Tensor((3, 256), F32)):
        with T.Kernel(1, threads=256):
            total, row = T.alloc_shared((1,), F32), T.alloc_shared((256,), F32)
            x, part = T.alloc_fragment((256,), F32), T.alloc_fragment((1,), F32)
            pair = T.alloc_fragment((2,), F32)
            own = 255 - T.get_thread_binding()
            T.clear(total)
            T.clear(Y)
            for k in LOOPS[loop](4):
                T.copy(X[k, :], row)
                T.copy(row, x)
                T.reduce_sum(x, part, dim=0)
                total[0] += part[0]
                pair[1] = part[0] * 2
                Y[0, 1] += pair[1]
                Y[1, own] += part[0]
                if row[own] == 100:
                    Y[2, k] += part[0]
            Y[0, 0] = total[0]

    x = integers((4, 256), F32)
    x[range(4), [3, 70, 140, 255]] = 100
    expected = torch.zeros(3, 256)
    expected[0, 0], expected[0, 1], expected[1], expected[2, :4] = (
        x.sum(),
        2 * x.sum(),
        x.sum(),
        x.sum(1),
    )
    assert_exact(compiled(main)(x), expected)


@pytest.mark.parametrize("chip", CHIPS)
def test_values_that_all_lanes_share_in_a_scheduled_loop(chip):
    @T.prim_func
    def main(X: T.Tensor((512, 64), F16), Y: T.Tensor((65, 64), F32)):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), F16), T.alloc_fragment((64, 64), F32)
            x, rows = T.alloc_fragment((64, 64), F32), T.alloc_fragment((64,), F32)
            total = T.alloc_fragment((1,), F32)
            T.clear(c)
            T.clear(total)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(X[k * 64, 0], a)
                T.copy(a, x)
                T.reduce_sum(x, rows, dim=1)
                T.reduce_sum(rows, total, dim=0, clear=False)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, Y[:64, :])
            Y[64, 0] = total[0]

    x, kernel = integers((512, 64)), compiled(main, chip)
    assert kernel(x)[64, 0] == x.double().sum()
    assert plan_of(kernel)["loops"][0]["schedule"] not in (None, "compiler")


def test_a_reducer_that_is_only_filled():
    with pytest.warns(DeprecationWarning, match="reducer"):

        @T.prim_func
        def main(Y: T.Tensor((64,), F32)):
            with T.Kernel(1, threads=64):
                count = T.alloc_reducer((1,), "int32", "sum", replication="all")
                T.fill(count, 0)
                T.fill(Y, 2)

    assert compiled(main)().eq(2).all()


@pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 0), ("float16", 1), ("int8", 1)])
def test_atomics_at_the_ends_of_a_tensor_of_narrow_numbers(dtype, start):
    @T.prim_func
    def main(Sum: T.Tensor((3,), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(60):
                T.atomic_add(Sum[i % 3], 1)

    memory = torch.zeros(6, dtype=getattr(torch, dtype))
    compiled(main, out_idx=None)(memory[start : start + 3])
    assert memory.roll(-start).tolist() == [20, 20, 20, 0, 0, 0]


def test_names_that_mean_something_in_cpp():
    @T.prim_func
    def main(this: T.Tensor((64,), F32), größe: T.float32, new: T.Tensor((64,), F32)):
        with T.Kernel(1, threads=64):
            half_t, max = T.alloc_shared((64,), F16), T.alloc_var(F32, init=3)
            T.copy(this, half_t)
            for template in T.serial(2):
                threadIdx, expf = T.get_thread_binding(), T.alloc_var(F32, init=0)
                NAN = half_t[63 - threadIdx] * größe
                new[threadIdx] = T.max(NAN, max) + template + T.exp(expf)

    x = torch.arange(64.0)
    assert_exact(compiled(main)(x, 2.0), (2 * x.flip(0)).clamp(min=3) + 2)
    assert [buffer.data.name for buffer in main.buffer_map.values()] == ["this", "new"]


def test_placing_barriers_takes_no_more_than_quadratic_work_in_nested_loops(monkeypatch):
    @T.macro
    def nest(depth, A, a, n):
        if depth:
            for _ in T.serial(n):
                nest(depth - 1, A, a, n)
        else:
            T.copy(A, a)
            T.transpose(a, A)

    @T.prim_func
    def main(A: T.Tensor((64, 64), F16), n: T.int32):
        with T.Kernel(1, threads=256):
            nest(8, A, T.alloc_shared((64, 64), F16), n)

    blocks, place = [], Placer.block
    monkeypatch.setattr(Placer, "block", lambda *given: blocks.append(1) or place(*given))
    tilelang.lower(main, target={"kind": "hip", "mcpu": "gfx942"})
    assert 8 < len(blocks) < 4 * 8**2
