"""The ways in which serving kernels fill their tiles are all prefetched."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import assert_exact, compiled, integers, matmul, plan_of, run_matmul

from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import count

pytestmark = pytest.mark.parametrize("chip", ["gfx942", "gfx950"])

ROW = torch.arange(128)
TABLE = ((ROW * 37 + 43) % 170 - 4).int()
"""A few of its rows are not among B's 160."""


def routes(kernel):
    return {fill["buffer"]: fill["route"] for fill in plan_of(kernel)["loops"][0]["fills"]}


def main_loop(kernel, **sizes):
    return count(executable_of(kernel).launches(**sizes)[0].sample())


def rows_of(b, rows):
    return b.double()[rows.clamp(0, len(b) - 1)] * ((rows >= 0) & (rows < len(b)))[:, None]


def gemm_with(fill, dtype):
    """A·b, where the macro `fill(b, B, Table, k)` sets an iteration's 32 rows of b."""

    @T.prim_func
    def main(
        A: T.Tensor((32, 128), "float16"),
        B: T.Tensor((160, 64), dtype),
        Table: T.Tensor((128,), "int32"),
        C: T.Tensor((32, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((32, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                fill(b, B, Table, k)
                T.gemm_v2(a, b, c)
            T.copy(c, C)

    return main


def check(chip, fill, expected, dtype="float16"):
    a, b = integers((32, 128)), integers((160, 64), dtype)
    kernel = compiled(gemm_with(fill, dtype), chip)
    assert_exact(kernel(a, b, TABLE), a.double() @ expected(b.double()))
    return kernel


@pytest.mark.parametrize(("width", "gathered"), [(64, False), (48, False), (64, True)])
def test_a_line_of_scales(chip, width, gathered):
    @T.prim_func
    def main(
        A: T.Tensor((32, 128), "float16"),
        Scales: T.Tensor((4 * width - 3,), "float32"),
        Table: T.Tensor((4 * width,), "int32"),
        C: T.Tensor((32, width), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((32, 32), "float16"), T.alloc_shared((width, 32), "float16")
            part, c = (T.alloc_fragment((32, width), "float32") for _ in range(2))
            scales = T.alloc_shared((width,), "float32")
            T.clear(c)
            T.fill(b, 1)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                if gathered:
                    for j in T.Parallel(width):
                        scales[j] = Scales[Table[k * width + j]]
                else:
                    T.copy(Scales[k * width], scales)
                T.gemm_v2(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(32, width):
                    c[i, j] += part[i, j] * scales[j]
            T.copy(c, C)

    a, scales = integers((32, 128)), integers((4 * width - 3,), "float32")
    table = torch.arange(4 * width).flip(0) if gathered else torch.arange(4 * width)
    kernel, picked = compiled(main, chip), rows_of(scales[:, None], table).view(4, width)
    assert_exact(kernel(a, scales, table.int()), a.double().view(32, 4, 32).sum(2) @ picked)
    assert routes(kernel)["scales"] and len({*routes(kernel).values()}) == 1


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_rows_whose_numbers_the_iteration_copies(chip, allocate):
    @T.macro
    def fill(b, B, Table, k):
        numbers = allocate((32,), "int32")
        T.copy(Table[k * 32], numbers)
        for i, j in T.Parallel(32, 64):
            b[i, j] = T.if_then_else(numbers[i] % 3 > 0, B[numbers[i], j], 0)

    kernel = check(chip, fill, lambda b: rows_of(b, TABLE) * (TABLE % 3 > 0)[:, None])
    assert routes(kernel).keys() == {"a", "b"} and routes(kernel)["b"]


@pytest.mark.parametrize("changed", ["before", "never"])
def test_row_numbers_with_other_uses(chip, changed):
    @T.macro
    def fill(b, B, Table, k):
        numbers = T.alloc_shared((32,), "int32")
        T.copy(Table[k * 32], numbers)
        if changed == "before":
            for i in T.Parallel(16):
                numbers[i] += 1
        for i, j in T.Parallel(32, 64):
            b[i, j] = B[numbers[i], j]
        for i, j in T.Parallel(32, 64):
            b[i, j] += numbers[i] % 2

    rows = TABLE + (ROW % 32 < 16) * (changed == "before")
    kernel = check(chip, fill, lambda b: rows_of(b, rows) + (rows % 2)[:, None])
    assert routes(kernel)["numbers"] and bool(routes(kernel)["b"]) == (changed == "never")


@pytest.mark.parametrize("otherwise", ["masked", "cleared", "elsewhere", "kept"])
def test_a_whole_tile_or_else_another_fill(chip, otherwise):
    @T.macro
    def fill(b, B, Table, k):
        if k * 32 + 32 <= Table[1]:
            T.copy(B[k * 32, 0], b)
        elif otherwise == "masked":
            for i, j in T.Parallel(32, 64):
                b[i, j] = T.if_then_else(i + 32 * k < Table[1], B[i + 32 * k, j], 0)
        elif otherwise == "elsewhere":
            first = k * 32 + 5
            T.copy(B[first, 0], b)
        else:
            if otherwise == "cleared":
                T.clear(b)
            for i, j in T.Parallel(32, 64):
                if k * 32 + i < Table[1]:
                    b[i, j] = B[k * 32 + i, j]

    length = int(TABLE[1])
    rows = {
        "elsewhere": torch.where(ROW < 64, ROW, ROW + 5),
        "kept": torch.where(length > ROW, ROW, ROW % 32 + torch.where(ROW % 32 < 12, 64, 32)),
    }.get(otherwise, torch.where(length > ROW, ROW, -1))
    kernel = check(chip, fill, lambda b: rows_of(b, rows))
    plain = "direct" if chip == "gfx950" else "registers"
    assert routes(kernel)["b"] == {"elsewhere": "registers", "kept": "registers"}.get(
        otherwise, plain
    )


@pytest.mark.parametrize(("shape", "stages"), [((32, 64), 2), ((2048,), 2), ((2048,), 0)])
def test_a_page_of_bytes_seen_as_fp8(chip, shape, stages):
    fp8 = "float8_e4m3fnuz" if chip == "gfx942" else "float8_e4m3fn"

    @T.prim_func
    def main(
        Q: T.Tensor((32, 64), fp8),
        Pages: T.Tensor((5, *shape), "uint8"),
        Table: T.Tensor((4,), "int32"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            q, page = T.alloc_shared((32, 64), fp8), T.alloc_shared(shape, "uint8")
            keys, c = T.view(page, (32, 64), fp8), T.alloc_fragment((32, 32), "float32")
            T.copy(Q, q)
            T.clear(c)
            for k in T.Pipelined(4, num_stages=stages):
                if len(shape) == 1:
                    T.copy(Pages[Table[k], :], page)
                else:
                    T.copy(Pages[Table[k], :, :], page)
                T.gemm_v2(q, keys, c, transpose_B=True)
            T.copy(c, C)

    q, pages, table = integers((32, 64), fp8), integers((5, 32, 64), fp8), [3, 0, 4, 3]
    kernel = compiled(main, chip)
    result = kernel(q, pages.view(torch.uint8).view(5, *shape), torch.tensor(table).int())
    assert_exact(result, q.double() @ pages.double()[table].sum(0).T)
    assert all("layout" in tile for tile in plan_of(kernel)["tiles"])
    if stages:
        assert [*routes(kernel).values()] == ["direct" if chip == "gfx950" else "registers"]


def test_a_gathered_row_takes_one_address(chip):
    @T.prim_func
    def main(
        B: T.Tensor((160, 512), "float16"),
        Table: T.Tensor((128,), "int32"),
        C: T.Tensor((16, 16), "float32"),
    ):
        with T.Kernel(1, threads=64):
            b, c = T.alloc_shared((16, 512), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                for i, j in T.Parallel(16, 512):
                    b[i, j] = B[Table[k * 16 + i], j]
                T.gemm_v2(b, b, c, transpose_B=True)
            T.copy(c, C)

    kernel, b = compiled(main, chip), integers((160, 512))
    tiles = rows_of(b, TABLE).view(8, 16, 512)
    assert_exact(kernel(b, TABLE), (tiles @ tiles.mT).sum(0))
    assert main_loop(kernel).valu < 20  # A lane makes 16 loads, all from one row.


def test_gathered_rows_longer_than_an_offset_reaches(chip):
    @T.prim_func
    def main(
        B: T.Tensor((160, 1283), "float32"),
        Table: T.Tensor((128,), "int32"),
        C: T.Tensor((48, 1280), "float32"),
    ):
        with T.Kernel(1, threads=256):
            b = T.alloc_shared((8, 1280), "float32")
            for k in T.Pipelined(6, num_stages=2):
                for i, j in T.Parallel(8, 1280):
                    b[i, j] = B[Table[k * 8 + i], j + 3]
                T.copy(b, C[k * 8, 0])

    kernel, b = compiled(main, chip), integers((160, 1283), "float32")
    assert_exact(kernel(b, TABLE), rows_of(b, TABLE[:48])[:, 3:])
    assert routes(kernel)["b"]


def test_rows_that_turn_out_not_to_be_whole_dwords(chip):
    kernel = compiled(matmul((64, 64, 64), (64, 64, T.dynamic("k")), tb=True, stages=2), chip)
    run_matmul(kernel, (64, 64, 521), tb=True)
    assert main_loop(kernel, k=521).least_in_flight > 0


def test_gathered_rows_that_are_widened_and_scaled(chip):
    @T.macro
    def fill(b, B, Table, k):
        for i, j in T.Parallel(32, 64):
            row = Table[k * 32 + i]
            b[i, j] = T.cast(B[row, j], "float16") * T.cast(B[row + 1, 7], "float16") + k

    def expected(b):
        return rows_of(b, TABLE) * rows_of(b, TABLE + 1)[:, 7:8] + (ROW // 32)[:, None]

    assert routes(check(chip, fill, expected, dtype="int8"))["b"]


def test_a_tile_that_threads_read_for_themselves(chip):
    @T.prim_func
    def main(X: T.Tensor((128, 32), "float16"), Y: T.Tensor((4, 256), "float16")):
        with T.Kernel(1, threads=256):
            x, thread = T.alloc_shared((32, 32), "float16"), T.get_thread_binding()
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k * 32, 0], x)
                Y[k, thread] = x[thread // 8, thread % 8 * 4 + 3]

    x = integers((128, 32), high=100)
    assert_exact(compiled(main, chip)(x), x.view(4, 256, 4)[..., 3])
