"""A load that its loop does not feed goes ahead, wherever it stands and however it is written."""

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, compiled, integers, plan_of, target

from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import count

both_chips = pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
F16, F32 = "float16", "float32"


def loop_of(kernel):
    return plan_of(kernel)["loops"][-1]


def routes(kernel):
    return {fill["buffer"]: fill["route"] for fill in loop_of(kernel)["fills"]}


def traced(kernel, *arguments):
    return count(executable_of(kernel).launches(arguments)[0].sample())


def blocks(a, b):
    """Each iteration's product, for tiles that are 32 long."""
    a, b = (x.double().view(32, -1, 32).transpose(0, 1) for x in (a, b))
    return a @ b.transpose(1, 2)


def streaming(step, iterations, loop=T.Pipelined, table="int32"):
    """A kernel whose iteration is the macro `step`, on two tiles and an accumulator."""
    length = T.dynamic("length") if iterations is None else iterations * 32
    stages = {"num_stages": 2} if loop is T.Pipelined else {}

    @T.prim_func
    def main(
        A: T.Tensor((32, length), F16),
        B: T.Tensor((32, length), F16),
        Table: T.Tensor((160,), table),
        C: T.Tensor((32, 32), F32),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), F16), T.alloc_shared((32, 32), F16)
            c = T.alloc_fragment((32, 32), F32)
            T.clear(c)
            for k in loop(length // 32, **stages):
                step(A, B, Table, a, b, c, k)
            T.copy(c, C)

    return main


@T.macro
def plain(A, B, Table, a, b, c, k):
    T.copy(A[0, k * 32], a)
    T.copy(B[0, k * 32], b)
    T.gemm(a, b, c, transpose_B=True)


@both_chips
def test_a_plain_loop_with_barriers_is_pipelined(chip):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        T.sync_threads()
        plain(A, B, Table, a, b, c, k)

    a, b = integers((32, 256)), integers((32, 256), seed=1)
    kernel = compiled(streaming(step, 8, T.serial), chip)
    assert_exact(kernel(a, b, torch.zeros(160).int()), blocks(a, b).sum(0))
    assert all(routes(kernel).values()) and loop_of(kernel)["schedule"] == "interleaved"
    assert loop_of(kernel)["stages"] == 0


@both_chips
@pytest.mark.parametrize("table", ["int32", "int64"])
def test_iterations_that_a_table_skips_or_sends_elsewhere(chip, table):
    """The longest run has three strips, of which the second is empty and the last is short."""

    @T.macro
    def step(A, B, Table, a, b, c, k):
        if Table[k] >= 0:
            plain(A, B, Table, a, b, c, Table[k])

    kernel = compiled(streaming(step, None, table=table), chip)
    for iterations in (140, 64, 1):
        a, b = integers((32, iterations * 32)), integers((32, iterations * 32), seed=1)
        number = torch.arange(160)
        entries = torch.where((number % 3 == 1) | (number // 64 == 1), -1, number * 7 % iterations)
        taken = entries[:iterations][entries[:iterations] >= 0]
        assert_exact(kernel(a, b, entries.to(getattr(torch, table))), blocks(a, b)[taken].sum(0))
    assert_exact(kernel(a, b, -torch.ones(160, dtype=getattr(torch, table))), torch.zeros(32, 32))
    assert all(routes(kernel).values()) and loop_of(kernel)["schedule"] == "interleaved"


@both_chips
def test_two_tiles_in_one_statement_on_one_side_of_a_branch(chip):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        if (k + 1) * 32 <= Table[0]:
            T.copy(A[0, k * 32], a)
            T.copy(B[0, k * 32], b)
        else:
            for i, j in T.Parallel(32, 32):
                if k * 32 + j < Table[0]:
                    a[i, j] = A[i, k * 32 + j]
                    b[i, j] = B[i, k * 32 + j]
                else:
                    a[i, j] = 0
                    b[i, j] = 0
        T.gemm(a, b, c, transpose_B=True)

    a, b = integers((32, 128)), integers((32, 128), seed=1)
    kernel = compiled(streaming(step, 4), chip)
    expected = a[:, :77].double() @ b[:, :77].double().T
    assert_exact(kernel(a, b, torch.full((160,), 77).int()), expected)
    assert routes(kernel).keys() == {"a", "b"} and all(routes(kernel).values())


@both_chips
def test_a_tile_that_is_loaded_only_now_and_then_keeps_its_values(chip):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        T.copy(A[0, k * 32], a)
        if k % 3 == 0:
            T.copy(B[0, k * 32], b)
        T.gemm(a, b, c, transpose_B=True)

    a, b = integers((32, 224)), integers((32, 224), seed=1)
    kept = b.view(32, 7, 32)[:, torch.arange(7) // 3 * 3].flatten(1)
    kernel = compiled(streaming(step, 7), chip)
    assert_exact(kernel(a, b, torch.zeros(160).int()), blocks(a, kept).sum(0))
    assert all(routes(kernel).values())


@both_chips
def test_what_an_elementwise_statement_loads_is_in_flight_beside_mfmas(chip):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        plain(A, B, Table, a, b, c, k)
        for i, j in T.Parallel(32, 32):
            c[i, j] += Table[k * 4 + j // 8] * Table[k] - Table[128 + i]

    a, b, table = integers((32, 256)), integers((32, 256), seed=1), integers((160,), "int32")
    added = table[:32].view(8, 4).repeat_interleave(8, 1) * table[:8, None]
    kernel = compiled(streaming(step, 8), chip)
    expected = blocks(a, b).sum(0) + added.sum(0) - 8 * table[128:, None]
    assert_exact(kernel(a, b, table), expected)
    assert routes(kernel)["Table"] == "registers"
    if chip == "gfx942":  # On gfx950, its wait is also for the newest direct loads.
        assert traced(kernel, a, b, table).least_in_flight > 0


@both_chips
def test_packed_words_are_loaded_once_and_wide(chip):
    @T.prim_func
    def main(
        A: T.Tensor((32, 2048), F16), W: T.Tensor((64, 256), "int32"), C: T.Tensor((32, 64), F32)
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 128), F16), T.alloc_shared((64, 128), F16)
            c = T.alloc_fragment((32, 64), F32)
            T.clear(c)
            for k in T.Pipelined(16, num_stages=2):
                T.copy(A[0, k * 128], a)
                for i, j in T.Parallel(64, 128):
                    b[i, j] = (W[i, k * 16 + j % 16] >> j // 16 * 4) & 15
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, w = integers((32, 2048)), integers((64, 256), "int32", 0, 2**31 - 2)
    fields = w.view(64, 16, 1, 16) >> 4 * torch.arange(8).view(8, 1) & 15
    kernel = compiled(main, chip)
    assert_exact(kernel(a, w), a.double() @ fields.flatten(1).double().T)
    assert traced(kernel, a, w).global_loads <= 4 + 2


def test_im2col_loads_whole_vectors():
    @T.prim_func
    def main(
        X: T.Tensor((1, 8, 8, 64), F16), W: T.Tensor((32, 576), F16), Y: T.Tensor((64, 32), F32)
    ):
        with T.Kernel(1, threads=128):
            a, w = T.alloc_shared((64, 32), F16), T.alloc_shared((32, 32), F16)
            c = T.alloc_fragment((64, 32), F32)
            T.clear(c)
            for k in T.Pipelined(18, num_stages=2):
                T.c2d_im2col(X, a, 0, k, 3, 1, 1, 1)
                T.copy(W[0, k * 32], w)
                T.gemm(a, w, c, transpose_B=True)
            T.copy(c, Y)

    x, w, kernel = integers((1, 8, 8, 64)), integers((32, 576)), compiled(main)
    filters = w.view(32, 3, 3, 64).permute(0, 3, 1, 2).double()
    expected = torch.conv2d(x.permute(0, 3, 1, 2).double(), filters, padding=1)
    assert_exact(kernel(x, w), expected.view(32, 64).T)
    assert "load_ushort" not in assembly_of(kernel)


@both_chips
def test_a_loop_with_a_branch_and_an_inner_loop_is_scheduled(chip):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        T.copy(A[0, k * 32], a)
        T.copy(B[0, k * 32], b)
        for h in T.serial(2):
            T.gemm(a[:, h * 16 : h * 16 + 16], b[:, h * 16 : h * 16 + 16], c, transpose_B=True)
        if Table[k] > 0:
            for i, j in T.Parallel(32, 32):
                c[i, j] = -c[i, j]

    a, b, table = integers((32, 192)), integers((32, 192), seed=1), integers((160,), "int32")
    expected = torch.zeros(32, 32).double()
    for block, flag in zip(blocks(a, b), table, strict=False):
        expected = (expected + block) * (-1 if flag > 0 else 1)
    kernel = compiled(streaming(step, 6), chip)
    assert_exact(kernel(a, b, table), expected)
    assert loop_of(kernel)["schedule"] == "interleaved"


@both_chips
@pytest.mark.parametrize(
    "is_kept",
    [
        lambda i, j, k: k * 32 + j <= 100 + i,
        lambda i, j, k: (k * 32 + j > i // 4 + 30) & (k * 32 + j < 170),
        lambda i, j, k: ~((k * 32 - j < 40) | (k * 32 + i >= 200)),
        lambda i, j, k: (k * 32 + j) % 50 < 40,
    ],
)
def test_a_mask_hides_what_it_should_in_every_iteration(chip, is_kept):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        plain(A, B, Table, a, b, c, k)
        for i, j in T.Parallel(32, 32):
            c[i, j] = T.if_then_else(is_kept(i, j, k), c[i, j] + 1, -3)

    a, b = integers((32, 256)), integers((32, 256), seed=1)
    expected, number = torch.zeros(32, 32).double(), torch.arange(32)
    for k, block in enumerate(blocks(a, b)):
        expected = torch.where(is_kept(number[:, None], number, k), expected + block + 1, -3)
    assert_exact(compiled(streaming(step, 8), chip)(a, b, torch.zeros(160).int()), expected)


def test_a_mask_costs_nothing_where_it_hides_nothing():
    def masked(limit):
        @T.macro
        def step(A, B, Table, a, b, c, k):
            plain(A, B, Table, a, b, c, k)
            for i, j in T.Parallel(32, 32):
                c[i, j] = T.if_then_else(k * 32 + j <= Table[0] + i, c[i, j], 0)

        a, table = integers((32, 256)), torch.full((160,), limit).int()
        return traced(compiled(streaming(step, 8)), a, a, table).valu

    assert masked(1000) <= masked(0) - 16


@both_chips
@pytest.mark.parametrize("schedule", [None, "compiler"])
def test_a_persistent_kernel_loads_its_next_tile_before_it_stores_this_one(chip, schedule):
    @T.prim_func
    def main(
        A: T.Tensor((7, 32, 128), F16), B: T.Tensor((32, 128), F16), C: T.Tensor((7, 32, 32), F32)
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), F16), T.alloc_shared((32, 32), F16)
            c = T.alloc_fragment((32, 32), F32)
            for tile in T.serial(7):
                if tile % 4 != 2:
                    T.clear(c)
                    for k in T.Pipelined(4, num_stages=2, annotations={"schedule": schedule}):
                        T.copy(A[tile, 0, k * 32], a)
                        T.copy(B[0, k * 32], b)
                        T.gemm(a, b, c, transpose_B=True)
                    T.copy(c, C[tile, 0, 0])

    a, b, c = integers((7, 32, 128)), integers((32, 128)), torch.zeros(7, 32, 32)
    kernel = compiled(main, chip, out_idx=None)
    kernel(a, b, c)
    assert_exact(c, a.double() @ b.double().T * (torch.arange(7) % 4 != 2).view(7, 1, 1))
    source = kernel.get_kernel_source().rpartition("__global__")[2]
    after_mfmas = source.rpartition("f32_16x16x")[2]
    assert 0 < after_mfmas.rfind("buffer_load") < after_mfmas.find("global_store")


def test_straight_line_code_has_all_its_loads_in_flight_before_the_first_barrier():
    @T.prim_func
    def main(A: T.Tensor((3, 32, 32), F16), C: T.Tensor((32, 32), F32)):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), F16), T.alloc_shared((32, 32), F16)
            c = T.alloc_fragment((32, 32), F32)
            T.copy(A[0, 0, 0], a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(A[1, 0, 0], b)
            T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(32, 32):
                if i >= j:
                    c[i, j] += A[2, i, j]
            T.copy(c, C)

    x, kernel = integers((3, 32, 32)).double(), compiled(main)
    assert_exact(kernel(x.half()), x[0] @ (x[0] + x[1]).T + x[2].tril())
    assert "_load_" not in assembly_of(kernel).partition("s_barrier")[2].replace("s_load_", "")


def test_a_quotient_is_worked_out_once_and_never_by_zero():
    @T.prim_func
    def main(X: T.Tensor((8, 16, 64), F32), n: T.int32, Y: T.Tensor((6, 64), F32)):
        with T.Kernel(6, threads=64) as bx:
            y = T.alloc_fragment((64,), F32)
            T.clear(y)
            for k in T.serial(16):
                for j in T.Parallel(64):
                    y[j] += T.if_then_else(n > 0, X[bx // n, k, j] * X[bx // n + 1, k, j], 1)
            T.copy(y, Y[bx, 0])

    x, kernel = (
        integers((8, 16, 64), F32),
        tilelang.compile(main, out_idx=-1, target=target("gfx942")),
    )
    rows = torch.arange(6) // 4
    assert_exact(kernel(x, 4), (x[rows] * x[rows + 1]).sum(1))
    assert_exact(kernel(x, 0), torch.full((6, 64), 16))
    assert assembly_of(kernel).count("v_rcp_") == 1


@both_chips
def test_scattered_elements_are_in_flight_beside_mfmas(chip):
    @T.macro
    def step(A, B, Table, a, b, c, k):
        T.copy(A[0, k * 32], a)
        for i, j in T.Parallel(32, 32):
            b[i, j] = T.if_then_else((i + j) % 3 != k % 3, B[i, k * 32 + j * 5 % 32 - 2], 0)
        T.gemm(a, b, c, transpose_B=True)

    kernel, table = compiled(streaming(step, 8), chip), torch.zeros(160).int()
    a, b = integers((32, 256)), integers((32, 256), seed=1)
    i, at = torch.arange(32)[:, None], torch.arange(256)
    k, j = at // 32, at % 32
    shifted = torch.nn.functional.pad(b, (2, 0))[:, k * 32 + j * 5 % 32]
    assert_exact(kernel(a, b, table), blocks(a, shifted * ((i + j) % 3 != k % 3)).sum(0))
    assert "buffer_load_ushort" in assembly_of(kernel)
    assert traced(kernel, a, b, table).least_in_flight > 0
