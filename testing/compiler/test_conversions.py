"""Fragments that are needed in another layout: where the change is made, and by which route."""

from dataclasses import replace

import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, compiled, integers, plan_of
from hypothesis import given, settings
from hypothesis import strategies as st

from tilelang_mfma.arch import ARCHS
from tilelang_mfma.layout.distribution import Axis, Distribution, registers, threads
from tilelang_mfma.layout.exchange import Boxed, rounds, shuffle
from tilelang_mfma.layout.tiles import TileUse, accesses
from tilelang_mfma.layout.tir import to_fragment
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import count


def routes(kernel):
    return [(c["buffer"], c["route"], c["depth"]) for c in plan_of(kernel)["conversions"]]


def conflict_cycles(kernel):
    return count(executable_of(kernel).launches()[0].sample(), whole=True).conflict_cycles


@st.composite
def layouts(draw, shape=(16, 32), count=64):
    """Each bit of each coordinate goes to a register or to a free bit of the thread's number."""
    free = draw(st.permutations([1 << bit for bit in range(count.bit_length() - 1)]))

    def digit():
        return threads(2, free.pop()) if free and draw(st.integers(0, 2)) else registers(2)

    axes = tuple(Axis.of(*(digit() for _ in range(n.bit_length() - 1))) for n in shape)
    return Distribution(shape, axes, count)


def relaid(source, target, dtype, room=None):
    """Out = In, by way of a fragment in each layout. `room` is the LDS that a tile leaves."""
    shape, filler = source.shape, 16 if room is None else 65536 - room

    @T.prim_func
    def main(In: T.Tensor(shape, dtype), Out: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=source.threads):
            a, b = T.alloc_fragment(shape, dtype), T.alloc_fragment(shape, dtype)
            tile = T.alloc_shared(filler, "uint8")
            T.annotate_layout({a: to_fragment(source), b: to_fragment(target)})
            T.clear(tile)
            T.copy(In, a)
            T.copy(a, b)
            for i, j in T.Parallel(*shape):
                Out[i, j] = b[i, j] + T.cast(tile[j % 16], dtype)

    kernel, values = compiled(main), torch.arange(np.prod(shape)).view(shape) % 251
    assert_exact(kernel(values.to(getattr(torch, dtype))), values)
    return kernel


@settings(max_examples=8, deadline=None, derandomize=True)
@given(layouts(), layouts(), st.sampled_from(["float32", "bfloat16", "int64"]))
def test_one_wave_never_needs_lds_to_change_a_layout(source, target, dtype):
    assert {route for _, route, _ in routes(relaid(source, target, dtype))} <= {"lanes"}


@settings(max_examples=8, deadline=None, derandomize=True)
@given(layouts(count=256), layouts(count=256), st.sampled_from([None, 512, 48]))
def test_several_waves_use_what_room_there_is(source, target, room):
    relaid(source, target, "float32", room)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(layouts(count=256), layouts(count=256))
def test_lanes_are_shuffled_just_where_each_wave_has_what_it_needs(source, target):
    def by_wave(layout):
        thread, register = np.indices((layout.threads, layout.registers))
        row, column = layout.coordinates(thread, register)
        return [set(wave.ravel()) for wave in np.split(row * 32 + column, 4)]

    has_it = all(want <= have for have, want in zip(by_wave(source), by_wave(target), strict=True))
    assert (shuffle(source, target) is not None) == has_it


@pytest.mark.parametrize("chip", ARCHS)
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("room", [16384, 4096])
def test_an_accumulator_is_transposed_without_bank_conflicts(chip, size, room):
    rows = Axis.of(threads(16, 1), threads(2, 64))
    columns = Axis.of(registers(4), threads(4, 16), threads(2, 128))
    source = Distribution((64, 64), (rows, columns), 256)
    route = rounds(source, source.transposed(), size, room, ARCHS[chip])
    uses = (
        TileUse(Boxed(source, route.box), write=True),
        TileUse(Boxed(source.transposed(), route.box)),
    )
    assert np.prod(route.layout.shape) * size <= room
    arch = replace(ARCHS[chip], transposed_reads=False)  # An exchange makes none.
    assert not any(a.conflicts(arch) for a in accesses(route.layout, uses, arch))


@pytest.mark.parametrize("width", [256, 64])
def test_an_operand_that_an_inner_loop_reads_by_columns_is_shuffled_once_an_iteration(width):
    @T.prim_func
    def main(
        X: T.Tensor((32, 4 * width), "float16"),
        W: T.Tensor((32, 4 * width), "float32"),
        Squares: T.Tensor((32, 4), "float32"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=256):
            tile, w = T.alloc_shared((32, width), "float16"), T.alloc_shared((32, width), "float32")
            x, c = T.alloc_fragment((32, width), "float32"), T.alloc_fragment((32, 32), "float32")
            squares = T.alloc_fragment((32, 4), "float32")
            T.clear(c)
            T.clear(squares)
            for k in T.Pipelined(4, num_stages=2, annotations={"schedule": "compiler"}):
                T.copy(X[0, k * width], tile)
                T.copy(W[0, k * width], w)
                T.copy(tile, x)
                for step in T.serial(width // 4):
                    for i, j in T.Parallel(32, 4):
                        squares[i, j] += x[i, step * 4 + j] * x[i, step * 4 + j]
                T.gemm(x, w, c, transpose_B=True)
            T.copy(squares, Squares)
            T.copy(c, C)

    x, w = integers((32, 4 * width)), integers((32, 4 * width), "float32", seed=1)
    kernel = compiled(main, out_idx=[2, 3])
    squares, c = kernel(x, w)
    assert_exact(squares, x.double().square().view(32, -1, 4).sum(1))
    assert_exact(c, x.double() @ w.double().T)
    assert routes(kernel) == [("x", "lanes", 1)]
    assert kernel.get_kernel_source().count("__syncthreads()") == 2
    assert "scratch_store" not in assembly_of(kernel)


def after_a_gemm(value, shape=(64, 32), n=64, chip="gfx942"):
    """Out[i, j] = value(c, i, j), for c = a·bᵀ of 64 by n."""

    @T.prim_func
    def main(
        A: T.Tensor((64, 32), "float16"),
        B: T.Tensor((n, 32), "float16"),
        Out: T.Tensor(shape, "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((n, 32), "float16")
            c = T.alloc_fragment((64, n), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(*shape):
                Out[i, j] = value(c, i, j)

    a, b, kernel = integers((64, 32)), integers((n, 32), seed=1), compiled(main, chip)
    return kernel, kernel(a, b), a.double() @ b.double().T


@pytest.mark.parametrize("chip", ARCHS)
def test_a_gate_on_neighbouring_columns_stays_in_registers(chip):
    kernel, out, c = after_a_gemm(lambda c, i, j: c[i, 2 * j] * c[i, 2 * j + 1], chip=chip)
    assert_exact(out, c[:, ::2] * c[:, 1::2])
    assert routes(kernel) == []


def test_an_lds_copy_is_swizzled_for_its_reader():
    kernel, out, c = after_a_gemm(lambda c, i, j: c[63 - i, j], (64, 64))
    assert_exact(out, c.flip(0))
    assert routes(kernel) == [("c", "lds", 0)] and conflict_cycles(kernel) == 0


def test_a_fragment_larger_than_lds_is_gathered_from_in_rounds():
    _, out, c = after_a_gemm(lambda c, i, j: c[63 - i, (j * 7 + i) % 384], (64, 32), n=384)
    i, j = torch.arange(64)[:, None], torch.arange(32)
    assert_exact(out, c[63 - i, (j * 7 + i) % 384])


@pytest.mark.parametrize("threads", [256, 192])
def test_a_fragment_larger_than_lds_is_changed_in_rounds(threads):
    @T.prim_func
    def main(
        X: T.Tensor((192, 128), "float32"),
        Rows: T.Tensor((40,), "int32"),
        Calls: T.Tensor((40, 32), "int32"),
        Out: T.Tensor((192, 128), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            x = T.alloc_fragment((192, 128), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(40, 32):
                Calls[i, j] += 1
                if Rows[i] < 192:
                    x[Rows[i], j * 3 + 5] = x[Rows[i], j * 3 + 5] * 2 + i
            T.copy(x, Out)

    x, rows = integers((192, 128)).float(), torch.arange(40, dtype=torch.int32) * 41 % 211
    calls, expected = torch.zeros(40, 32, dtype=torch.int32), x.double()
    for i, row in enumerate(rows.tolist()):
        expected[row : row + 1, 5:101:3] = expected[row : row + 1, 5:101:3] * 2 + i
    assert_exact(compiled(main)(x, rows, calls), expected)
    assert (calls == 1).all()


def test_a_conversion_leaves_the_loops_that_do_not_change_its_source():
    @T.prim_func
    def main(
        A: T.Tensor((64, 64), "float16"), iterations: T.int32, C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=256):
            a, p = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.clear(c)
            for _ in T.serial(2):
                T.copy(a, p)
                for _ in T.serial(iterations):
                    T.gemm(p, a, c)
                    T.gemm(p, a, c, transpose_A=True)
            T.copy(c, C)

    a, kernel = integers((64, 64)), compiled(main)
    assert_exact(kernel(a, 3), 6 * (a.double() + a.double().T) @ a.double())
    assert routes(kernel) == [("p", "lds", 1)]


def test_one_loop_scatters_into_two_fragments_that_each_fill_lds():
    @T.prim_func
    def main(
        X: T.Tensor((256, 64), "float32"), shift: T.int32, Y: T.Tensor((2, 256, 64), "float32")
    ):
        with T.Kernel(1, threads=512):
            first, second = (
                T.alloc_fragment((256, 64), "float32"),
                T.alloc_fragment((256, 64), "float32"),
            )
            T.fill(first, 7)
            T.fill(second, 9)
            for i, j in T.Parallel(128, 64):
                first[(i + shift) % 256, j] = X[i, j]
                second[(2 * i + shift) % 256, 63 - j] += X[i, j]
            T.copy(first, Y[0, :, :])
            T.copy(second, Y[1, :, :])

    x, rows = integers((256, 64), "float32"), torch.arange(128)
    expected = torch.tensor([7.0, 9.0]).view(2, 1, 1).repeat(1, 256, 64)
    expected[0, (rows + 200) % 256] = x[:128]
    expected[1, (2 * rows + 200) % 256] += x[:128].flip(1)
    assert torch.equal(compiled(main)(x, 200), expected)
