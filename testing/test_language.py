"""What TileLang's HIP backend lacks of its language: each works, or is refused by name."""

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import assembly_of, compiled, integers, target

from tilelang_mfma import sim

FLOATS = ("float16", "bfloat16", "float32", "float64")


def elementwise(function, dtype):
    @T.prim_func
    def main(X: T.Tensor((512,), dtype), Y: T.Tensor((512,), dtype), Z: T.Tensor((512,), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512):
                Z[i] = function(X[i], Y[i])

    return main


def per_thread(statement, dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((128,), dtype), Z: T.Tensor((128,), dtype)):
        with T.Kernel(1, threads=64):
            statement(X, Z, T.get_thread_binding())

    return main


FUNCTIONS = {
    "cube": (lambda x, y: T.pow(x, 3), lambda x, y: x**3),
    "sixth power": (lambda x, y: T.pow(x, 6), lambda x, y: x**6),
    "fma": (lambda x, y: T.fma(x, y, x), lambda x, y: x * y + x),
    "fmul": (T.fmul, torch.mul),
    "fast_rcp": (lambda x, y: T.fast_rcp(x), lambda x, y: 1 / x),
    **{name: (getattr(T, name), getattr(torch, name)) for name in ("atan2", "hypot", "copysign")},
    **{
        name: (
            lambda x, y, name=name: getattr(T, name)(x),
            lambda x, y, name=name: getattr(x, name)(),
        )
        for name in ("exp", "log", "tanh", "log1p", "asinh", "sigmoid")
    },
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float16") for name in FUNCTIONS),
        *((name, dtype) for name in ("cube", "fma") for dtype in FLOATS[1:]),
        ("atan2", "bfloat16"),
    ],
)
def test_a_function_is_right_to_within_rounding(name, dtype):
    ours, theirs = FUNCTIONS[name]
    x, y = (torch.rand(512) * 3 + 0.1).to(kind := getattr(torch, dtype)), torch.randn(512).to(kind)
    result = compiled(elementwise(ours, dtype))(x, y)
    torch.testing.assert_close(result, theirs(x.double(), y.double()).to(kind))


def test_powers_of_float16_and_of_integers():
    x, y = (torch.rand(512) * 3).half(), torch.rand(512).half()
    torch.testing.assert_close(compiled(elementwise(T.pow, "float16"))(x, y), x**y)
    n = integers((512,), "int32", -9, 9)
    assert torch.equal(compiled(elementwise(lambda x, y: T.pow(x, 5), "int32"))(n, n), n**5)


def test_fmul_is_rounded_before_it_is_added_to():
    x = torch.rand(512) + 1
    kernel = compiled(elementwise(lambda x, y: T.fmul(x, x) - y, "float32"))
    assert not kernel(x, x * x).any()


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_nextafter(dtype):
    special = torch.tensor([0, -0.0, 1, -1, 1e-45, torch.inf, -torch.inf, torch.nan])
    x, y = (
        torch.cartesian_prod(special, special).repeat(8, 1).T.to(getattr(torch, dtype)).contiguous()
    )
    result = compiled(elementwise(T.nextafter, dtype))(x, y)
    torch.testing.assert_close(result, torch.nextafter(x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int64", "int16", "int8"])
def test_atomics_on_each_type_need_no_overload_of_the_preludes(dtype):
    @T.macro
    def update(X, Z, i):
        T.atomic_add(Z[0], X[i])
        T.atomic_max(Z[1], X[i], memory_order="acq_rel")
        Z[64 + i] = T.atomic_min(X[64 + i], X[i], return_prev=True)

    kernel = compiled(per_thread(update, dtype), out_idx=None)
    x, z = integers((128,), dtype), torch.zeros(128, dtype=getattr(torch, dtype))
    first, second = x.clone().view(2, 64)
    kernel(x, z)
    assert z[:2].tolist() == [first.sum(), first.max()]
    assert torch.equal(z[64:], second)
    assert torch.equal(x[64:], first.minimum(second))
    assert " Atomic" not in kernel.get_kernel_source().partition("__global__")[2]


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_atomics_on_pairs(dtype):
    @T.macro
    def update(X, Z, i):
        T.atomic_addx2(Z[i % 2 * 2], X[2 * i])

    x, z = integers((128,), dtype), torch.zeros(128, dtype=getattr(torch, dtype))
    compiled(per_thread(update, dtype), out_idx=None)(x, z)
    assert torch.equal(z[:4], x.view(32, 4).sum(0))


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_arithmetic_on_pairs(dtype):
    @T.macro
    def body(X, Z, i):
        x, y = X[T.Ramp(2 * i, 1, 2)], X[T.Ramp(126 - 2 * i, 1, 2)]
        Z[T.Ramp(2 * i, 1, 2)] = T.add2(
            T.min2(T.abs2(x), T.max2(x, y)), T.sub2(T.fma2(x, y, x), T.mul2(y, y))
        )

    x = integers((128,), dtype, -9, 9)
    y = x.view(64, 2).flip(0).flatten()
    expected = x.abs().minimum(x.maximum(y)) + x * y + x - y * y
    assert torch.equal(compiled(per_thread(body, dtype))(x), expected)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_16_bit_floats_pass_between_lanes(dtype):
    @T.macro
    def body(X, Z, i):
        Z[i], Z[64 + i] = T.shfl_xor(X[i], 1), T.warp_reduce_sum(X[i])

    x = integers((128,), dtype)
    swapped, sums = compiled(per_thread(body, dtype))(x).view(2, 64)
    assert torch.equal(swapped, x[:64].view(32, 2).flip(1).flatten())
    assert torch.equal(sums, x[:64].view(2, 32).sum(1).repeat_interleave(32))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("width", [256, 512, 1024])
def test_a_page_of_bytes_is_copied_through_a_table(dtype, width):
    pages = T.dynamic("pages")

    @T.prim_func
    def gather(
        Pages: T.Tensor((pages, width), dtype),
        Table: T.Tensor((1,), "int32"),
        Out: T.Tensor((width,), dtype),
    ):
        with T.Kernel(1, threads=64):
            page = T.alloc_shared((width,), dtype)
            T.copy(Pages[Table[0], :], page)
            T.copy(page, Out)

    kernel, data = compiled(gather), integers((3, width), dtype, 1, 100)
    assert torch.equal(kernel(data, torch.tensor([2]).int()), data[2])
    assert not kernel(data, torch.tensor([3]).int()).any()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
def test_a_byte_fills_a_vector_and_zeros_stand_beyond_a_tensor(dtype, lanes):
    @T.macro
    def body(X, Z, i):
        if i == 0:
            byte = X[0]
            for j in T.vectorized(lanes):
                Z[j] = byte
            for j in T.vectorized(lanes):
                Z[16 + j] = X[T.cast(X[1], "int32") * 16 + j]

    x = torch.full((128,), -100).to(getattr(torch, dtype))
    z = compiled(per_thread(body, dtype))(x)
    assert torch.equal(z[:lanes], x[:lanes])
    assert not z[16 : 16 + lanes].any()


def test_a_gemm_of_32_threads_on_a_table_of_pointers():
    @T.prim_func
    def square(Table: T.Tensor((2,), T.ptr), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            which = T.alloc_var("int32")
            which = 1
            A = T.make_tensor(Table[which], (16, 16), "float16")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    a = integers((16, 16))
    assert torch.equal(compiled(square)(torch.tensor([0, a.data_ptr()])), a.float() @ a.float())


def test_nvidias_hints_leave_the_code_as_it_was():
    def copy(hinted):
        @T.macro
        def body(X, Z, i):
            if hinted:
                T.pdl_sync()
                T.prefetch_l2(X[i])
                T.inc_max_nreg(240)
                T.fence_proxy_async()
            Z[i] = X[i]
            if hinted:
                T.pdl_trigger()

        return assembly_of(compiled(per_thread(body)))

    assert copy(True) == copy(False)


MESSAGE = 'x must be "positive": 100% of it \\ é\n"); #error'


@T.macro
def with_device_assert(X, Z, i):
    T.device_assert(X[i] > 0, MESSAGE)
    Z[i] = X[i]


@T.macro
def with_assert(X, Z, i):
    assert X[i] > 0, MESSAGE
    Z[i] = X[i]


@pytest.mark.parametrize("body", [with_device_assert, with_assert])
def test_a_failed_assertion_stops_the_kernel_with_its_line_and_message(body):
    kernel = tilelang.compile(
        per_thread(body), [1], target=target("gfx942"), execution_backend="simulator"
    )
    x = torch.ones(128)
    assert kernel(x)[:64].eq(1).all()
    x[37] = -1
    with pytest.raises(sim.KernelTrap, match=r"test_language\.py:\d+") as caught:
        kernel(x)
    assert f"({MESSAGE})" in str(caught.value)


def test_an_assertion_in_a_parallel_loop_sees_only_real_elements():
    @T.prim_func
    def check(X: T.Tensor((50,), "float32"), Z: T.Tensor((50,), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment((50,), "float32")
            T.copy(X, x)
            for i in T.Parallel(50):
                T.device_assert(x[i] > 0)
            T.copy(x, Z)

    kernel, x = compiled(check), torch.ones(50)
    assert torch.equal(kernel(x), x)
    x[49] = 0
    with pytest.raises(RuntimeError, match="assertion failed"):
        kernel(x)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("T.get_lane_idx", lambda x: x + T.get_lane_idx()),
        ("T.ieee_add", lambda x: T.ieee_add(x, x, "rz")),
        ("T.match_any_sync", lambda x: T.match_any_sync(x)),
        ("T.cluster_sync", lambda x: T.evaluate(T.cluster_sync()) or x),
        ("wait_wgmma", lambda x: T.evaluate(T.wait_wgmma(0)) or x),
        ("T.sync_grid", lambda x: T.evaluate(T.sync_grid()) or x),
    ],
)
def test_what_has_no_form_here_is_refused_by_name(monkeypatch, name, use):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "zig")

    @T.macro
    def body(X, Z, i):
        Z[i] = use(X[i])

    with pytest.raises(ValueError, match=name):
        compiled(per_thread(body))


@pytest.mark.parametrize(("dtype", "least"), [("int4", -8), ("uint4", 0)])
def test_integers_of_4_bits(dtype, least):
    @T.prim_func
    def main(X: T.Tensor((64,), dtype), Y: T.Tensor((64,), dtype), Z: T.Tensor((63,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((63,), dtype)
            for i in T.Parallel(63):
                tile[i] = X[i + 1] + X[i]
            for i in T.Parallel(63):
                Z[i] = tile[62 - i]
            T.copy(X, Y)

    data = torch.arange(32, dtype=torch.uint8) * 37
    copy, sums = torch.zeros_like(data), torch.zeros(63).int()
    compiled(main, out_idx=None)(data, copy, sums)
    fields = torch.stack([data & 15, data >> 4], 1).flatten().int()
    assert torch.equal(copy, data)
    assert torch.equal(sums.flip(0), (fields[1:] + fields[:-1] - least) % 16 + least)


def test_parameters_that_share_an_annotation_are_refused():
    vector = T.Tensor((64,), "float32")

    @T.prim_func
    def copy(X: vector, Z: vector):
        with T.Kernel(1, threads=64):
            T.copy(X, Z)

    with pytest.raises(ValueError, match=r"X shares its T\.Tensor"):
        compiled(copy)
