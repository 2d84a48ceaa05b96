"""Inputs that break other MFMA backends: each gives the float64 product, or a clear error."""

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import assert_exact, check_matmul, compiled, integers, matmul, plan_of, target
from tilelang.layout import make_swizzled_layout

from tilelang_mfma.tileop.gemm_mfma import WideningWarning

FULL_ROW = T.GemmWarpPolicy.FullRow


def tile_kernel(body, m=64, n=64, k=32, threads=256):
    """`body(A, B, C)` is a macro with the whole kernel."""

    @T.prim_func
    def main(
        A: T.Tensor((m, k), "float16"),
        B: T.Tensor((k, n), "float16"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            body(A, B, C)

    return main


def check(body, chip="gfx942", m=64, n=64, k=32, threads=256):
    a, b = integers((m, k)), integers((k, n), seed=1)
    kernel = compiled(tile_kernel(body, m, n, k, threads), chip)
    assert_exact(kernel(a, b), a.double() @ b.double())
    return kernel


@T.macro
def staged(A, B):
    a, b = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
    T.copy(A, a)
    T.copy(B, b)
    return a, b


@pytest.mark.parametrize(
    ("chip", "tile", "options"),
    [
        ("gfx942", (16, 80, 64), {}),
        ("gfx950", (32, 32, 16), {"stages": 2, "size": (64, 64, 64)}),
        ("gfx950", (32, 32, 16), {"stages": 2, "size": (64, 64, 64), "tb": True}),
        ("gfx950", (32, 32, 64), {"dtype": "float8_e4m3fn", "b_dtype": "float8_e5m2"}),
        ("gfx942", (32, 32, 32), {"accum": "float16"}),
        ("gfx942", (64, 64, 32), {"dtype": "float32", "k_pack": 2}),
        *(("gfx942", (m, 64, 32), {}) for m in (48, 112, 144)),
        ("gfx942", (96, 64, 32), {"policy": FULL_ROW}),
        ("gfx942", (16, 32, 32), {}),
        ("gfx942", (4, 64, 64), {}),
        ("gfx942", (1, 64, 64), {}),
        ("gfx942", (64, 64, 8), {}),
        ("gfx950", (64, 64, 72), {}),
        ("gfx90a", (8, 24, 5), {}),
        (
            "gfx90a",
            (24, 24, 40),
            {
                "size": (32, 48, 136),
                "dtype": "int8",
                "ta": True,
                "tb": True,
                "stages": 2,
                "threads": 128,
            },
        ),
        ("gfx942", (64, 64, 32), {"threads": 32, "stages": 2, "size": (64, 64, 96)}),
        ("gfx942", (16, 16, 32), {"threads": (4, 2)}),
        ("gfx942", (64, 64, 32), {"threads": (64, 4)}),
        ("gfx942", (64, 64, 32), {"threads": (16, 16)}),
        ("gfx942", (64, 64, 32), {"threads": 96, "stages": 2, "size": (64, 64, 96)}),
    ],
    ids=str,
)
def test_a_tile(chip, tile, options):
    check_matmul(chip, tile, **options)


@pytest.mark.parametrize(
    ("chip", "dtype", "native"),
    [
        ("gfx950", "float8_e4m3fnuz", "float8_e4m3fn "),
        ("gfx942", "float8_e4m3fn", "float8_e4m3fnuz"),
        ("gfx942", "float8_e5m2", "float8_e5m2fnuz"),
        ("gfx90a", "float8_e5m2fnuz", "bfloat16"),
    ],
)
def test_every_code_of_the_other_fp8_is_widened_exactly(chip, dtype, native):
    function = matmul((256, 16, 1), dtype=dtype)
    with pytest.warns(WideningWarning, match=f"widened exactly.*VALU.*{native}"):
        tilelang.lower(function, target=target(chip))
        kernel = compiled(function, chip)
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))[:, None]
    result = kernel(codes, torch.ones(1, 16).to(codes.dtype))
    torch.testing.assert_close(
        result, codes.float().expand(256, 16), rtol=0, atol=0, equal_nan=True
    )


def test_clearing_with_both_operands_in_registers():
    @T.macro
    def body(A, B, C):
        a, b = T.alloc_fragment(A.shape, A.dtype), T.alloc_fragment(B.shape, B.dtype)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.copy(A, a)
        T.copy(B, b)
        T.fill(c, 5)
        T.gemm(a, b, c, clear_accum=True)
        T.copy(c, C)

    check(body)


USERS_LAYOUTS = {
    "padded": lambda a: T.Layout(a.shape, lambda i, j: i * 40 + j),
    "padded oddly": lambda a: T.Layout(a.shape, lambda i, j: i * 33 + j),
    "by columns": lambda a: T.Layout(a.shape, lambda i, j: [j, i]),
    "swizzled": make_swizzled_layout,
}


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", USERS_LAYOUTS)
def test_the_users_lds_layout_wins(name, chip):
    @T.macro
    def body(A, B, C):
        a, b = T.alloc_shared((64, 32), A.dtype), T.alloc_shared((32, 64), B.dtype)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.annotate_layout({a: USERS_LAYOUTS[name](a)})
        for k in T.Pipelined(3, num_stages=2):
            T.copy(A[0, k * 32], a)
            T.copy(B[k * 32, 0], b)
            T.gemm_v2(a, b, c, clear_accum=k == 0)
        T.copy(c, C)

    tiles = {tile["name"]: tile for tile in plan_of(check(body, chip, k=96))["tiles"]}
    assert "layout" not in tiles["a"] and "layout" in tiles["b"]


FRAGMENT_LAYOUTS = {
    "by rows": lambda i, j: (i * 4 + j // 8 % 4, j % 8 + j // 32 * 8),
    "by columns": lambda i, j: (j * 8 + i // 8, i % 8),
}


@pytest.mark.parametrize(
    ("role", "name"), [("A", "by rows"), ("C", "by rows"), ("A", "by columns")]
)
def test_the_users_fragment_layout_wins(role, name):
    def given(fragment):
        return {fragment: T.Fragment(fragment.shape, FRAGMENT_LAYOUTS[name])}

    @T.macro
    def body(A, B, C):
        a, b = T.alloc_fragment(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.annotate_layout(given(a if role == "A" else c))
        T.copy(A, a)
        T.copy(B, b)
        T.clear(c)
        T.gemm_v2(a, b, c)
        T.copy(c, C)

    assert {c["buffer"] for c in plan_of(check(body))["conversions"]} == {role.lower()}


@pytest.mark.parametrize(
    "picks",
    [lambda t: t < 128, lambda t: t >= 192, lambda t: t // 64 % 2 == 1],
    ids=["first", "last", "odd"],
)
def test_a_gemm_under_an_if_that_picks_whole_waves(picks):
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.clear(c)
        if picks(T.get_thread_binding()):
            T.gemm_v2(a, b, c)
        T.copy(c, C)

    check(body)


def test_warp_specialised_halves():
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        top, bottom = T.alloc_fragment((32, 64), C.dtype), T.alloc_fragment((32, 64), C.dtype)
        with T.ws(0):
            T.gemm(a[0:32, :], b, top, clear_accum=True)
            T.copy(top, C[0, 0])
        with T.ws(1):
            T.gemm(a[32:64, :], b, bottom, clear_accum=True)
            T.copy(bottom, C[32, 0])

    check(body)


def test_each_row_of_threads_can_have_a_tile_of_its_own():
    @T.macro
    def body(A, B, C):
        row = T.get_thread_binding(1)
        a, b = staged(A, B)
        c = T.alloc_fragment((16, 64), C.dtype)
        T.gemm(a[row * 16 : row * 16 + 16, :], b, c, clear_accum=True)
        T.copy(c, C[row * 16, 0])

    check(body, threads=(64, 4))


@pytest.mark.parametrize("step", [32, 8, 3])
def test_lds_slices_at_run_time_offsets(step):
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.clear(c)
        for k in T.serial(96 // step):
            T.gemm_v2(a[:, k * step : k * step + step], b[k * step : k * step + step, :], c)
        T.copy(c, C)

    check(body, "gfx950" if step == 8 else "gfx942", k=96)


@pytest.mark.parametrize("stages", [0, 2])
def test_multi_buffering_by_hand_indexed_by_stage(stages):
    @T.macro
    def body(A, B, C):
        a, b = T.alloc_shared((2, 64, 32), A.dtype), T.alloc_shared((2, 32, 64), B.dtype)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.clear(c)
        for k in T.Pipelined(3, num_stages=stages):
            T.copy(A[:, k * 32 : k * 32 + 32], a[k % 2, :, :])
            T.copy(B[k * 32 : k * 32 + 32, :], b[k % 2, :, :])
            T.gemm_v2(a[k % 2, :, :], b[k % 2, :, :], c)
        T.copy(c, C)

    check(body, k=96)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_tile_prefetched_by_hand_after_its_use(chip):
    @T.macro
    def body(A, B, C):
        a, b = T.alloc_shared((64, 32), A.dtype), T.alloc_shared((32, 64), B.dtype)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.clear(c)
        T.copy(A[0, 0], a)
        for k in T.Pipelined(3, num_stages=2):
            T.copy(B[k * 32, 0], b)
            T.gemm_v2(a, b, c)
            T.copy(A[0, (k + 1) * 32], a)
        T.copy(c, C)

    check(body, chip, k=96)


@pytest.mark.parametrize("how", ["parallel", "reversed", "async", "halves", "threads"])
def test_every_way_of_filling_a_tile(how):
    @T.macro
    def body(A, B, C):
        a, b = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
        c = T.alloc_fragment(C.shape, C.dtype)
        T.copy(B, b)
        if how == "parallel":
            for j, i in T.Parallel(16, 32):
                a[i, j] = A[i, j]
        elif how == "reversed":
            for i, j in T.Parallel(32, 16):
                a[31 - i, j] = A[31 - i, j]
        elif how == "async":
            T.async_copy(A, a)
            T.ptx_wait_group(0)
        elif how == "halves":
            T.copy(A[:, 0:6], a[:, 0:6])
            T.copy(A[:, 6:16], a[:, 6:16])
        else:
            t = T.get_thread_binding()
            for j in T.vectorized(2):
                a[t // 8, t % 8 * 2 + j] = A[t // 8, t % 8 * 2 + j]
        T.gemm_v2(a, b, c, clear_accum=True)
        T.copy(c, C)

    check(body, "gfx950", m=32, n=32, k=16)


def test_a_fragment_layout_that_digits_cannot_describe():
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        c = T.alloc_fragment(C.shape, C.dtype)
        dealt = T.Fragment((48, 48), lambda i, j: ((i * 48 + j) % 256, (i * 48 + j) // 256))
        T.annotate_layout({c: dealt})
        T.gemm_v2(a, b, c, clear_accum=True)
        T.copy(c, C)

    check(body, m=48, n=48)


def test_a_reduction_across_some_waves_while_the_others_wait():
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        c, top = T.alloc_fragment(C.shape, C.dtype), T.alloc_fragment(16, C.dtype)
        tops, out = T.alloc_shared(16, C.dtype), T.alloc_shared(C.shape, C.dtype)
        if T.get_thread_binding() < 128:
            T.gemm_v2(a, b, c, policy=T.GemmWarpPolicy.FullCol, clear_accum=True)
            T.reduce_max(c, top, dim=1)
            T.copy(top, tops)
            for i, j in T.Parallel(16, 64):
                out[i, j] = c[i, j] - top[i]
        for i, j in T.Parallel(16, 64):
            C[i, j] = out[i, j] + tops[i]

    check(body, m=16)


@pytest.mark.parametrize("how", ["for", "if", "while", "break", "continue"])
def test_barriers_hold_on_every_way_through_a_loop_or_a_branch(how):
    @T.macro
    def step(A, a, b, c):
        T.copy(A, b)
        T.gemm_v2(a, b, c)

    @T.prim_func
    def main(
        A: T.Tensor((64, 64), "float16"), iterations: T.int32, C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            T.copy(A, a)
            if how == "for":
                for _ in T.serial(iterations):
                    step(A, a, b, c)
            elif how == "while":
                done = T.alloc_var("int32", init=0)
                while done < iterations:
                    step(A, a, b, c)
                    done += 1
            else:
                for k in T.serial(3):
                    if how == "if":
                        if k < iterations:
                            step(A, a, b, c)
                    else:
                        if k >= iterations:
                            T.loop_break() if how == "break" else T.continue_loop()
                        step(A, a, b, c)
            T.gemm_v2(a, a, c)
            T.copy(c, C)

    a, kernel = integers((64, 64)), compiled(main)
    for iterations in (0, 2):
        assert_exact(kernel(a, iterations), (iterations + 1) * a.double() @ a.double())


def test_a_conversion_goes_in_rounds_when_lds_is_nearly_full():
    @T.prim_func
    def main(A: T.Tensor((64, 496), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, p = T.alloc_shared((64, 496), "float16"), T.alloc_fragment((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm_v2(a[:, 0:64], a[:, 432:496], c, clear_accum=True)
            T.copy(c, p)
            T.gemm_v2(p, a[:, 0:64], c, clear_accum=True)
            T.gemm_v2(p, a[:, 0:64], c, transpose_A=True)
            T.copy(c, C)

    a = integers((64, 496), low=-1, high=1).double()
    p = a[:, :64] @ a[:, 432:]
    assert_exact(compiled(main)(a.half()), (p + p.T) @ a[:, :64])


def under(condition):
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        c = T.alloc_fragment(C.shape, C.dtype)
        if condition(T.get_thread_binding()):
            T.gemm_v2(a, b, c, clear_accum=True)
            T.copy(c, C)

    return tile_kernel(body)


def calling(call, c_scope=T.alloc_fragment):
    @T.macro
    def body(A, B, C):
        a, b = staged(A, B)
        c = c_scope(C.shape, C.dtype)
        T.clear(c)
        call(a, b, c)
        T.copy(c, C)

    return tile_kernel(body, k=64)


REFUSALS = {
    "A and C are both c": lambda: calling(lambda a, b, c: T.gemm_v2(c, b, c)),
    "only some lanes of wave 0.*whole waves": lambda: under(lambda t: t % 2 == 0),
    "only some lanes of wave 0": lambda: under(lambda t: T.And(t >= 32, t < 160)),
    "2048 threads.*at most 1024": lambda: matmul((64, 64, 32), threads=2048),
    "131072 bytes of LDS.*gfx942 has 65536": lambda: matmul((256, 256, 128)),
    "C is c, in shared.*alloc_fragment": lambda: calling(T.gemm_v2, T.alloc_shared),
    "A is f16 and B is bf16.*cast": lambda: matmul((64, 64, 32), b_dtype="bfloat16"),
    "k_pack is 3: use 1 or 2": lambda: matmul((64, 64, 32), k_pack=3),
    "A is 64×32 and B is 64×64": lambda: calling(lambda a, b, c: T.gemm_v2(a[:, 0:32], b, c)),
    "'16x16x32' does not multiply f16 × f16 on gfx942: use one of 16x16x16": lambda: matmul(
        (64, 64, 32), instruction="16x16x32"
    ),
    "A has dtype int16": lambda: matmul((64, 64, 32), dtype="int16"),
    "unknown format 'e9m9'": lambda: matmul((64, 64, 32), a_format="e9m9"),
    "make C a float fragment": lambda: matmul((64, 64, 32), accum="int32"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_says_what_and_why(message):
    with pytest.raises(ValueError, match=message):
        tilelang.lower(REFUSALS[message](), target=target("gfx942"))


def test_a_chip_without_matrix_cores_is_refused():
    with pytest.raises(ValueError, match="gfx900 has no matrix cores"):
        tilelang.lower(matmul((64, 64, 32)), target=target("gfx900"))


def test_too_many_registers_is_a_warning():
    from tilelang_mfma.toolchain import SpillWarning

    with pytest.warns(SpillWarning, match="spill"):
        check_matmul("gfx942", (256, 256, 4), (256, 256, 256), threads=1024, dtype="float64")
