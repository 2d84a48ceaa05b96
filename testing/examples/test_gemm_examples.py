"""Each example's `main` compares with torch. Sizes here end inside a tile on every axis."""

import pytest
from gemm_kit import plan_of, target

from benchmarks.workloads import decode_gemm
from examples import dataflows, emitter_gemm, gemm, mxfp4, preshuffled_weights, split_k

both_chips = pytest.mark.parametrize("chip", ["gfx942", "gfx950"])


def assert_streams(kernel):
    """Every tile is prefetched, and no fragment changes its layout."""
    plan = plan_of(kernel)
    (loop,) = plan["loops"]
    assert loop["fills"] and all(fill["route"] for fill in loop["fills"]), loop
    assert not plan["conversions"]


@pytest.mark.parametrize("where", ["auto", target("gfx950")], ids=["auto", "gfx950"])
def test_gemm(where):
    kernel = gemm.main(target=where)
    assert_streams(kernel)
    assert plan_of(kernel)["loops"][0]["schedule"] == "interleaved"


@both_chips
def test_dataflows(chip):
    kernels = dataflows.main(70, 100, 200, target(chip))
    assert list(kernels) == ["SS", "SR", "RS", "RR"]
    for flow, kernel in kernels.items():
        assert plan_of(kernel)["gemms"][0]["dataflow"] == flow
        assert_streams(kernel)


@both_chips
@pytest.mark.parametrize(("K", "splits"), [(1000, 3), (300, 4)], ids=["uneven", "empty parts"])
def test_split_k(chip, K, splits):
    assert_streams(split_k.main(70, 90, K, splits, target(chip)))


@both_chips
@pytest.mark.parametrize(("M", "dtype"), [(1, "float16"), (7, "bfloat16"), (16, "float16")])
def test_decode_gemm(chip, M, dtype):
    assert_streams(decode_gemm.main(M, 100, 400, dtype, target(chip)))


def test_mxfp4():
    assert_streams(mxfp4.main(70, 136, 608, target("gfx950")))


def test_mxfp4_with_a_short_loop_and_a_ragged_store():
    """Once the loop is unrolled, LLVM would sink the MFMAs under the store's mask of lanes."""
    mxfp4.main(5, 50, 352, target("gfx950"), block_M=16, block_N=48, block_K=96)


@pytest.mark.filterwarnings("ignore::tilelang_mfma.tileop.gemm_mfma.WideningWarning")
def test_mxfp4_on_a_chip_without_the_instruction():
    mxfp4.main(20, 40, 320, target("gfx942"), block_M=32, block_N=64, block_K=64)


@both_chips
def test_preshuffled_weights(chip):
    kernel = preshuffled_weights.main(70, 150, 204, target(chip))
    assert [tile["name"] for tile in plan_of(kernel)["tiles"]] == ["a"]


@both_chips
def test_emitter_gemm(chip):
    emitter_gemm.main(140, 136, 200, target(chip))
