from itertools import product

import pytest
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assembly_of, assert_exact, check_matmul, compiled, integers, plan_of

FLOWS = ("SS", "SR", "RS", "RR")
POLICIES = T.GemmWarpPolicy


@pytest.mark.parametrize(
    ("chip", "flow", "ta", "tb"), list(product(CHIPS, FLOWS, *[(False, True)] * 2))
)
def test_every_dataflow_and_transpose_is_exact(chip, flow, ta, tb):
    kernel = check_matmul(chip, (64, 32, 32), (64, 64, 96), flow=flow, ta=ta, tb=tb, stages=2)
    assert plan_of(kernel)["gemms"][0]["dataflow"] == flow


@pytest.mark.parametrize("k_pack", [1, 2])
@pytest.mark.parametrize(
    ("policy", "waves"),
    [(POLICIES.Square, [2, 2]), (POLICIES.FullRow, [4, 1]), (POLICIES.FullCol, [1, 4])],
)
def test_a_policy_is_followed_where_it_costs_nothing(policy, waves, k_pack):
    kernel = check_matmul("gfx942", (64, 64, 64), policy=policy, k_pack=k_pack)
    assert plan_of(kernel)["gemms"][0]["waves"] == waves


@pytest.mark.parametrize(
    ("chip", "dtype", "instruction"),
    [
        ("gfx90a", "bfloat16", "16x16x16"),
        ("gfx90a", "int8", "16x16x16"),
        ("gfx942", "float32", "16x16x4"),
        ("gfx942", "int8", "16x16x32"),
        ("gfx950", "bfloat16", "16x16x32"),
        ("gfx950", "int8", "16x16x64"),
        ("gfx950", "float8_e4m3fn", "16x16x128"),
    ],
)
def test_each_type_gets_its_full_rate_instruction(chip, dtype, instruction):
    kernel = check_matmul(chip, (32, 32, 128), dtype=dtype, tb=True)
    assert plan_of(kernel)["gemms"][0]["instruction"] == instruction


@pytest.mark.parametrize(("side", "depths"), [(32, [32]), (64, [32, 16])])
def test_a_tail_of_k_takes_the_short_instruction_among_several_accumulators(side, depths):
    gemm = plan_of(check_matmul("gfx950", (side, 32, 80), tb=True))["gemms"][0]
    assert gemm["instructions"] == [f"f32_16x16x{depth}_f16" for depth in depths]


@pytest.mark.parametrize(("n", "instruction"), [(256, "4x4x4"), (64, "16x16x16")])
def test_a_few_rows_take_the_4x4_form_where_it_is_faster(n, instruction):
    kernel = check_matmul("gfx942", (4, n, 64), tb=True)
    assert plan_of(kernel)["gemms"][0]["instruction"] == instruction


def test_xf32_is_used_only_when_asked_for():
    assert "xf32" not in assembly_of(check_matmul("gfx942", (32, 32, 32), dtype="float32"))
    asked = check_matmul("gfx942", (32, 32, 32), dtype="float32", a_format="xf32", b_format="xf32")
    assert "xf32" in assembly_of(asked)


def test_a_very_long_k_becomes_a_loop():
    check_matmul("gfx950", (80, 64, 250), dtype="float32", flow="SR", threads=64)
    kernel = check_matmul("gfx950", (80, 80, 250), dtype="float32", threads=64)
    assert assembly_of(kernel).count("v_mfma") < 25 * 250 // 4 // 2


@pytest.mark.parametrize("scope", ["shared", "fragment", "global"])
def test_slices_never_reach_the_nan_around_them(scope):
    allocate = T.alloc_shared if scope == "shared" else T.alloc_fragment

    @T.prim_func
    def main(
        A: T.Tensor((40, 64), "float16"),
        B: T.Tensor((64, 48), "float16"),
        C: T.Tensor((32, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = allocate((40, 64), "float16"), allocate((64, 48), "float16")
            c = T.alloc_fragment((32, 64), "float32")
            T.fill(c, 5)
            if scope == "global":
                T.gemm_v2(A[3:24, 8:45], B[16:53, 5:35], c[0:21, 32:62])
            else:
                T.copy(A, a)
                T.copy(B, b)
                T.gemm_v2(a[3:24, 8:45], b[16:53, 5:35], c[0:21, 32:62])
            T.copy(c, C)

    a, b = (torch.full(shape, torch.nan, dtype=torch.float16) for shape in ((40, 64), (64, 48)))
    a[3:24, 8:45], b[16:53, 5:35] = integers((21, 37)), integers((37, 30))
    expected = torch.full((32, 64), 5.0)
    expected[:21, 32:62] += a[3:24, 8:45].float() @ b[16:53, 5:35].float()
    assert_exact(compiled(main)(a, b), expected)


@pytest.mark.parametrize("clear", [0, 1])
def test_clearing_can_be_decided_at_run_time(clear):
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), flag: T.int32, C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.fill(c, 5)
            T.gemm_v2(a, a, c, clear_accum=flag == 1)
            T.copy(c, C)

    a = integers((32, 32))
    assert_exact(compiled(main)(a, clear), a.double() @ a.double() + 5 * (1 - clear))


@pytest.mark.parametrize("accum", ["float16", "bfloat16"])
def test_a_16_bit_c_is_rounded_once_after_the_loop(accum):
    from gemm_kit import matmul

    kernel = compiled(matmul((16, 16, 16), (16, 16, 256), accum=accum, threads=64, stages=2))
    a, b = torch.ones(16, 256).half(), torch.zeros(256, 16).half()
    b[0], b[16::16] = 4096, 1.75  # Each later iteration adds less than half of the last place.
    assert_exact(kernel(a, b), (a.double() @ b.double()).to(getattr(torch, accum)))


def test_integer_products_can_be_added_to_a_float_c():
    check_matmul("gfx942", (32, 32, 32), (32, 32, 64), dtype="int8", accum="float32")


def test_tilelangs_tfloat32_type_is_refused_with_a_way_out():
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float32"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((32, 32), T.tfloat32), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    with pytest.raises(ValueError, match="declare it float32"):
        compiled(main)
