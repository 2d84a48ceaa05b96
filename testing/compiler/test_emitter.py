"""`MatrixCoreIntrinEmitter`, used by hand."""

import dataclasses

import pytest
import tilelang.language as T
from gemm_kit import accumulator_of, assembly_of, assert_exact, compiled, integers, target

import tilelang_mfma
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter


def emitter_for(chip="gfx942", dtype="float16", **options):
    defaults = {"warp_row_tiles": 32, "warp_col_tiles": 32, "chunk": 64, "target": target(chip)}
    return MatrixCoreIntrinEmitter(dtype, dtype, accumulator_of(dtype), **defaults | options)


@T.macro
def registers(e, dtype):
    a = T.alloc_local(e.warp_rows * e.k_pack * e.local_size_a, dtype)
    b = T.alloc_local(e.warp_cols * e.k_pack * e.local_size_b, dtype)
    c = T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, accumulator_of(dtype))
    T.clear(c)
    return a, b, c


@pytest.mark.parametrize(
    ("chip", "dtype", "ta", "tb", "options"),
    [
        ("gfx942", "float16", False, True, {}),
        ("gfx942", "float16", True, False, {"k_pack": 2, "is_m_first": True}),
        ("gfx942", "float32", False, False, {}),
        ("gfx942", "bfloat16", True, True, {"mfma_shape": (32, 32, 8)}),
        ("gfx90a", "int8", False, True, {}),
        ("gfx950", "float16", False, True, {"k_pack": 2}),
    ],
)
def test_a_gemm_by_hand(chip, dtype, ta, tb, options):
    e = emitter_for(chip, dtype, a_transposed=ta, b_transposed=tb, **options)

    @T.prim_func
    def main(
        A: T.Tensor((128, 128), dtype),
        B: T.Tensor((128, 128), dtype),
        C: T.Tensor((128, 128), accumulator_of(dtype)),
    ):
        with T.Kernel(2, 2, threads=e.threads) as (bx, by):
            a_tile, b_tile = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            a, b, c = registers(e, dtype)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k * 64, by * 64] if ta else A[by * 64, k * 64], a_tile)
                T.copy(B[bx * 64, k * 64] if tb else B[k * 64, bx * 64], b_tile)
                for ki in T.serial(e.chunk // (e.k_pack * e.micro_size_k)):
                    e.ldmatrix_a(a, a_tile, ki)
                    e.ldmatrix_b(b, b_tile, ki)
                    e.mfma(a, b, c)
            e.stmatrix(c, C, pid_m=by, pid_n=bx)

    a, b = integers((128, 128), dtype), integers((128, 128), dtype, seed=1)
    expected = (a.T if ta else a).double() @ (b.T if tb else b).double()
    assert_exact(compiled(main, chip)(a, b), expected)


def test_fragments_in_the_emitters_layouts():
    e = emitter_for()

    @T.prim_func
    def main(
        A: T.Tensor((64, 64), "float16"),
        B: T.Tensor((64, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.annotate_layout(
                {
                    a: e.make_mfma_load_layout(a, "A"),
                    b: e.make_mfma_load_layout(b, "B"),
                    c: e.make_mfma_store_layout(c),
                }
            )
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            for ki in T.unroll(3):
                e.mfma(a, b, c, k_inner=ki)
            T.gemm_v2(A[:, 48:64], B[48:64, :], c)
            T.copy(c, C)

    a, b = integers((64, 64)), integers((64, 64), seed=1)
    assert_exact(compiled(main)(a, b), a.double() @ b.double())


def test_preshuffled_weights_by_hand():
    e = emitter_for(b_transposed=True, k_pack=2, b_preshuffle=True)
    a, b = integers((64, 64)), integers((128, 64), seed=1)
    x, w = tilelang_mfma.preshuffle(a), tilelang_mfma.preshuffle(b)

    @T.prim_func
    def main(
        X: T.Tensor(tuple(x.shape), "float16"),
        W: T.Tensor(tuple(w.shape), "float16"),
        C: T.Tensor((64, 128), "float32"),
    ):
        with T.Kernel(2, threads=256) as block:
            p, q, c = registers(e, "float16")
            for ki in T.serial(2):
                e.ldmatrix_a(p, X, ki, pid_m=0)
                e.ldmatrix_b(q, W, ki, pid_n=block)
                e.mfma(p, q, c)
            e.stmatrix(c, C, pid_m=0, pid_n=block)

    kernel = compiled(main)
    assert_exact(kernel(x, w), a.double() @ b.double().T)
    assert {w for w in assembly_of(kernel).split() if w.startswith("global_load")} == {
        "global_load_dwordx4"
    }


def test_the_store_index_map_and_its_inverse():
    e = emitter_for()
    assert [int(i) for i in e.get_store_index_map().map_indices([37, 3])] == [5, 11]
    assert [int(i) for i in e.get_store_index_map(inverse=True).map_indices([5, 11])] == [37, 3]


def test_it_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        emitter_for().chunk = 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk": 24}, "chunk=24 is not a multiple"),
        ({"warp_row_tiles": 24}, "24×32 are not made of whole 16×16"),
        ({"mfma_shape": (8, 8, 16)}, "no instruction of shape"),
        ({"target": target("gfx1100")}, "gfx1100"),
    ],
)
def test_a_bad_block_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        emitter_for(**options)
