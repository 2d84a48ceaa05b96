"""Scans stay in registers, in any layout, whether TileLang's or written as a loop."""

import pytest
import tilelang.language as T
from gemm_kit import assert_exact, compiled, integers, plan_of


def expected(x, kind, dim, reverse):
    flip = (lambda t: t.flip(dim)) if reverse else (lambda t: t)
    x = flip(x.double())
    return flip(x.cumsum(dim) if kind == "cumsum" else x.cummax(dim).values)


@pytest.mark.parametrize(
    ("shape", "dim", "threads", "kind", "reverse", "chip"),
    [
        ((16, 128), 1, 128, "cumsum", False, "gfx942"),
        ((16, 128), 0, 128, "cumsum", True, "gfx950"),
        ((2, 2048), 1, 256, "cumsum", True, "gfx942"),
        ((2, 2048), 1, 192, "cummax", False, "gfx950"),
        ((5, 37), 1, 64, "cummax", True, "gfx90a"),
        ((70, 3), 0, 256, "cumsum", False, "gfx942"),
    ],
)
def test_a_fragment_is_scanned_where_it_lies(shape, dim, threads, kind, reverse, chip):
    @T.prim_func
    def main(X: T.Tensor(shape, "float32"), Y: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=threads):
            x = T.alloc_fragment(shape, "float32")
            T.copy(X, x)
            getattr(T, kind)(x, dim=dim, reverse=reverse)
            T.copy(x, Y)

    x, kernel = integers(shape, "float32"), compiled(main, chip)
    assert_exact(kernel(x), expected(x, kind, dim, reverse))
    assert not plan_of(kernel)["tiles"] and not plan_of(kernel)["conversions"]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_gemms_result_is_scanned_in_its_own_layout(dim):
    @T.prim_func
    def main(
        A: T.Tensor((64, 32), "float16"),
        B: T.Tensor((64, 32), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.cumsum(c, dim=dim)
            T.copy(c, C)

    a, b, kernel = integers((64, 32)), integers((64, 32)), compiled(main, "gfx942")
    assert_exact(kernel(a, b), (a.double() @ b.double().T).cumsum(dim))
    assert not plan_of(kernel)["conversions"]


def test_a_loop_along_rows_keeps_each_in_one_thread():
    @T.prim_func
    def main(X: T.Tensor((16, 512), "float32"), Y: T.Tensor((16, 512), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((16, 128), "float32")
            x, y = T.alloc_fragment((16, 128), "float32"), T.alloc_fragment((16, 128), "float32")
            total = T.alloc_fragment((16,), "float32")
            T.clear(total)
            for n in T.serial(4):
                T.copy(X[0, n * 128], tile)
                T.copy(tile, x)
                for i in T.Parallel(16):
                    for j in T.serial(128):
                        total[i] += x[i, j]
                        y[i, j] = total[i]
                T.copy(y, tile)
                T.copy(tile, Y[0, n * 128])

    x, kernel = integers((16, 512), "float32"), compiled(main, "gfx942")
    assert_exact(kernel(x), x.double().cumsum(1))
    assert not plan_of(kernel)["conversions"]
