"""Tiles with fewer blocks than waves, whose spare waves share K."""

import json

import pytest
import tilelang.language as T
from gemm_kit import assert_exact, check_matmul, compiled, integers, matmul, plan_of, target
from minifloats import packed, run_gemm, scaled
from tvm.target import Target

from tilelang_mfma import report
from tilelang_mfma.program.nodes import Gemm, Reduce, walk
from tilelang_mfma.seams.passes import plans_of

K = 512


def along_k(kernel):
    return [gemm["waves_along_k"] for gemm in plan_of(kernel)["gemms"]]


def planned(function, kind):
    (plan,) = plans_of(function, Target(target("gfx942")))[1]
    return [node for node in walk(plan.nodes) if isinstance(node, kind)]


@pytest.mark.parametrize(
    ("chip", "tile", "k", "parts", "options"),
    [
        ("gfx942", (4, 16, 256), 2048, 4, {"flow": "SR", "tb": True, "stages": 4}),
        ("gfx950", (16, 16, 256), 2004, 4, {"tb": True, "stages": 2}),
        ("gfx950", (16, 10, 256), 2048, 4, {"ta": True, "stages": 2}),
        ("gfx942", (16, 16, 200), 1600, 4, {"stages": 2}),
        ("gfx90a", (9, 16, 200), 1600, 3, {"flow": "RR", "threads": 192}),
        ("gfx942", (16, 16, 256), 2048, 3, {"threads": 200}),
        ("gfx942", (16, 16, 512), 4096, 8, {"dtype": "int8", "threads": 512, "stages": 2}),
        ("gfx90a", (16, 16, 50), 400, 4, {"dtype": "float64", "flow": "RS"}),
    ],
)
def test_spare_waves_share_k(chip, tile, k, parts, options):
    kernel = check_matmul(chip, tile, (*tile[:2], k), **options)
    assert along_k(kernel) == [parts]


@pytest.mark.parametrize(
    ("a_format", "b_format", "k", "fragment"),
    [
        ("e2m1", "e2m1", 1024, ""),
        ("e4m3", "e2m1", 704, "a"),
        ("e4m3", "e5m2", 512, ""),
        ("e2m3", "e3m2", 736, ""),
    ],
)
def test_scales_follow_their_numbers(a_format, b_format, k, fragment):
    iterations = 8
    a, x = packed(a_format, 16, iterations * k, 0)
    b, y = packed(b_format, 16, iterations * k, 1)
    sa, sb = (integers((16, iterations * k // 32), "uint8", 127, 128, seed) for seed in (0, 1))
    kernel, result = run_gemm("gfx950", (a_format, b_format), a, b, (sa, sb), iterations, fragment)
    assert along_k(kernel) == [2]
    assert_exact(result, scaled(x, sa) @ scaled(y, sb).T)


def around(body):
    """C starts as ones. `body` gets the tiles, and a number that is known only at run time."""

    @T.prim_func
    def main(
        A: T.Tensor((16, K), "float32"),
        B: T.Tensor((K, 16), "float32"),
        n: T.int32,
        C: T.Tensor((16, 16), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_fragment((16, K), "float32"), T.alloc_shared((K, 16), "float32")
            c = T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 1)
            body(a, b, c, n)
            T.copy(c, C)

    return main


@T.macro
def adds(a, b, c, n):
    for _ in T.serial(n):
        T.gemm_v2(a, b, c)


@T.macro
def clears_first(a, b, c, n):
    for k in T.serial(n):
        T.gemm_v2(a, b, c, clear_accum=k == 0)


@T.macro
def always_clears(a, b, c, n):
    for _ in T.serial(n):
        T.gemm_v2(a, b, c, clear_accum=True)


@T.macro
def breaks(a, b, c, n):
    for k in T.serial(5):
        if k == n:
            break
        T.gemm_v2(a, b, c)


@T.macro
def doubles(a, b, c, n):
    for k in T.serial(5):
        T.gemm_v2(a, b, c)
        if k == n:
            break
        T.gemm_v2(a, b, c)
        for i, j in T.Parallel(16, 16):
            c[i, j] *= 2


@T.macro
def in_two_waves(a, b, c, n):
    if T.get_thread_binding() < 128:
        adds(a, b, c, n)


@pytest.mark.parametrize(
    ("body", "parts", "depths", "results"),
    [
        (adds, [4], [0], {0: (0, 1), 3: (3, 1)}),
        (clears_first, [4], [0], {0: (0, 1), 3: (3, 0)}),
        (always_clears, [4], [0], {0: (0, 1), 3: (1, 0)}),
        (breaks, [4], [0], {0: (0, 1), 2: (2, 1)}),
        (doubles, [4, 4], [1, 1], {0: (1, 1), 1: (5, 2)}),
        (in_two_waves, [1], [], {2: (2, 1)}),
    ],
)
def test_partial_accumulators_are_added_before_c_is_read(body, parts, depths, results):
    """`results` has, for each n, how often C holds the product and its first value."""
    function, a, b = around(body), integers((16, K), "float32"), integers((K, 16), "float32")
    assert [node.place.depth for node in planned(function, Reduce)] == depths
    kernel = compiled(function)
    assert along_k(kernel) == parts
    for n, (products, ones) in results.items():
        assert_exact(kernel(a, b, n), products * (a @ b) + ones)


def test_a_result_is_summed_before_a_gemm_takes_it_as_an_operand():
    @T.macro
    def body(a, b, c, n):
        d = T.alloc_fragment((16, 16), "float32")
        T.clear(d)
        for _ in T.serial(n):
            T.gemm_v2(a, b, d)
            T.gemm_v2(d, b[:16, :], c)

    kernel, a, b = (
        compiled(around(body)),
        integers((16, K), "float32"),
        integers((K, 16), "float32"),
    )
    assert along_k(kernel)[0] == 4
    assert_exact(kernel(a, b, 2), 3 * (a @ b @ b[:16]) + 1)


def test_a_ragged_loop_and_its_last_iteration_share_one_reduction():
    function = matmul((16, 16, 256), (16, 16, 2004), flow="SR", tb=True, stages=2)
    assert [node.tiling.waves_along_k for node in planned(function, Gemm)] == [4, 4]
    assert len(planned(function, Reduce)) == 1


@pytest.mark.parametrize(
    ("tile", "k"), [((16, 16, 64), 64), ((16, 16, 16), 4096), ((16, 64, 256), 4096)]
)
def test_k_is_not_shared_where_it_gains_nothing(tile, k):
    (gemm,) = planned(matmul(tile, (*tile[:2], k), tb=True), Gemm)
    assert gemm.tiling.waves_along_k == 1


def test_the_plan_says_why_replicas_repeat_their_work():
    (gemm,) = planned(matmul((16, 16, 64), tb=True), Gemm)
    assert "waves along K would save less" in gemm.reasons[-1]


def test_a_kernel_that_fills_lds_still_fits():
    @T.macro
    def body(a, b, c, n):
        rest = T.alloc_shared((K, 16), "float32")
        T.copy(b, rest)
        adds(a, b, c, n)
        for i, j in T.Parallel(16, 16):
            c[i, j] += rest[i, j] - b[i, j]

    kernel, a, b = (
        compiled(around(body)),
        integers((16, K), "float32"),
        integers((K, 16), "float32"),
    )
    assert along_k(kernel) == [1]
    assert_exact(kernel(a, b, 2), 2 * (a @ b) + 1)


def test_the_report_tells_waves_along_k_from_repeats():
    found = report(compiled(matmul((16, 16, 256), (16, 16, 2048), tb=True, stages=2)))
    (gemm,) = json.loads(found.json())["kernels"][0]["gemms"]
    assert [gemm[key] for key in ("waves", "waves_along_k", "waste")] == [[1, 1], 4, 0]
    assert "1×1 along M×N and 4 along K" in str(found) and "repeat" not in str(found)
