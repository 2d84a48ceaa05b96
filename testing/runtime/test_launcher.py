"""Calls through TileLang's real launcher, which must mean what they mean on the simulator."""

import ctypes
import re

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch
import tvm_ffi
from runtime_kernels import add_constant, hip, integers, matmul, product
from test_calls import scatter, staged

from tilelang_mfma import sim, toolchain
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.seams import backend

M = T.dynamic("M")
pytestmark = pytest.mark.usefixtures("gpu")


def both(function, out_idx, *calls, chip="gfx942"):
    """Each call's outputs on the GPU, which are checked against the simulator's."""
    on_gpu, simulated = (
        tilelang.compile(function, out_idx, target=hip(chip), execution_backend=name)
        for name in ("auto", "simulator")
    )
    assert on_gpu.execution_backend == "tvm_ffi"
    results = [on_gpu(*inputs) for inputs in calls]
    for result, inputs in zip(results, calls, strict=True):
        expected = simulated(*inputs)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)
    return results


def test_the_code_that_is_launched_is_the_code_that_is_simulated(gpu):
    kernel = tilelang.compile(matmul(K=192), [2], target=hip("gfx950"))
    a, b = integers(64, 192), integers(64, 192)
    with gpu.capture() as launches:
        result = kernel(a, b)
    (simulated,) = executable_of(kernel).launches()
    assert repr(launches[0].kernel.instructions) == repr(simulated.kernel.instructions)
    assert (*launches[0].grid, launches[0].lds) == (*simulated.grid, simulated.dynamic_lds)
    launches[0].run()
    assert torch.equal(result, product(a, b))
    assert kernel.n_regs == executable_of(kernel).build.resources[simulated.symbol].vgpr_count


def test_stock_lowering_takes_the_same_launcher():
    ours = tilelang.compile(matmul(), [2], target=hip())
    stock = backend.compile_stock(matmul(), [2], target=hip())
    assert stock.get_kernel_source() == executable_of(stock).lowered.source
    assert stock.get_kernel_source() != ours.get_kernel_source()
    a, b = integers(64, 64), integers(64, 64)
    assert torch.equal(stock(a, b), product(a, b))


def test_a_compilers_error_arrives_whole():
    with pytest.raises(toolchain.CompileError, match="unknown argument") as caught:
        tilelang.compile(add_constant(1), target=hip(), compile_flags=["-fno-such-flag"])
    assert "__global__" in caught.value.source


def test_adjacent_bools_and_a_float():
    @T.prim_func
    def flags(Out: T.Tensor((1,), "float32"), first: T.bool, second: T.bool, x: T.float32):
        with T.Kernel(1, threads=1):
            Out[0] = T.cast(first, "float32") + 2 * T.cast(second, "float32") + x

    results = both(flags, [0], (True, True, 10.0), (False, np.True_, 10), (1, 0, np.float32(0.5)))
    assert torch.cat(results).tolist() == [13, 12, 1.5]


@pytest.mark.parametrize(
    ("dtype", "given", "wanted"),
    [
        ("int8", -128, -128),
        ("uint8", 255, 255),
        ("int16", -300, -300),
        ("uint16", 65535, 65535),
        ("uint32", 2**32 - 1, 2**32 - 1),
        ("int64", -(2**40), -(2**40)),
        ("uint64", 2**63 + 2**20, 2**63 + 2**20),
        ("float16", 0.1, float(np.float16(0.1))),
        ("bfloat16", 257.5, 258),
        ("float8_e4m3fn", 17.5, 18),
        ("float64", 0.1, 0.1),
    ],
)
def test_a_scalar_of_each_type(dtype, given, wanted):
    kind = getattr(T, dtype)

    @T.prim_func
    def widen(Out: T.Tensor((2,), "float64"), a: kind, b: kind):
        with T.Kernel(1, threads=1):
            Out[0], Out[1] = T.cast(a, "float64"), T.cast(b, "float64")

    assert both(widen, [0], (given, 3))[0].tolist() == [wanted, 3]


def test_host_code_can_work_on_a_float16():
    @T.prim_func
    def choose(Out: T.Tensor((1,), "float16"), x: T.float16):
        square = x * x
        if x + x > 1:
            with T.Kernel(1, threads=1):
                Out[0] = x + 1
        else:
            with T.Kernel(1, threads=1):
                Out[0] = square

    assert torch.cat(both(choose, [0], (0.75,), (0.25,))).tolist() == [1.75, 0.0625]


@pytest.mark.parametrize(
    ("chip", "dtype"), [("gfx950", torch.float8_e4m3fn), ("gfx942", torch.float8_e4m3fnuz)]
)
def test_an_fp8_output_has_the_chips_own_encoding(chip, dtype):
    @T.prim_func
    def narrow(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float8_e4m3")):
        with T.Kernel(1, threads=64):
            T.copy(A, B)

    (result,) = both(narrow, [1], (torch.ones(64),), chip=chip)
    assert (result.dtype, result.float().tolist()) == (dtype, [1] * 64)
    kernel = tilelang.compile(narrow, target=hip(chip))
    assert kernel.params[1].dtype == str(dtype).removeprefix("torch.")
    other = ({torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {dtype}).pop()
    with pytest.raises(ValueError, match=f"B has dtype {other}"):
        kernel(torch.ones(64), torch.zeros(64, dtype=other))


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("bool", torch.bool),
        ("bool", torch.uint8),
        ("uint16", torch.uint16),
        ("float8_e5m2fnuz", torch.float8_e5m2fnuz),
        ("float8_e8m0fnu", torch.float8_e8m0fnu),
        ("float4_e2m1fn", torch.uint8),
        ("float4_e2m1fn", torch.float4_e2m1fn_x2),
    ],
)
def test_tensors_of_rarer_types_in_and_out(dtype, stored):
    @T.prim_func
    def copy(A: T.Tensor((M, 64), dtype), B: T.Tensor((M, 64), dtype)):
        with T.Kernel(M, threads=1) as row:
            for i in T.serial(64):
                B[row, i] = A[row, i]

    width = {"float4_e2m1fn": 32, "uint16": 128}.get(dtype, 64)
    data = torch.randint(0, 2 if dtype == "bool" else 256, (2 + 3 * width,), dtype=torch.uint8)
    a = data[2:].view(stored).view(3, -1)
    for name in ("auto", "simulator"):
        kernel = tilelang.compile(copy, [1], target=hip("gfx950"), execution_backend=name)
        assert torch.equal(kernel(a).view(torch.uint8).flatten(), data[2:])
        assert kernel(a[:0]).shape == a[:0].shape


def test_outputs_of_computed_shapes_and_strides_from_empty_and_transposed_inputs():
    @T.prim_func
    def spread(
        Padded: T.StridedTensor((M, 4), (8, 1), "float32"),
        A: T.Tensor((M, 4), "float32"),
        Count: T.Tensor((M + 1,), "int32"),
    ):
        with T.Kernel(M + 1, threads=4) as row:
            Count[row] = row
            for j in T.Parallel(4):
                Padded[row, j] = A[row, j]

    inputs = [torch.randn(3, 4), torch.randn(4, 0).T, torch.randn(4, 1).T, torch.randn(2, 4)]
    for a, (count, padded) in zip(inputs, both(spread, [2, 0], *zip(inputs)), strict=True):
        assert count.tolist() == list(range(len(a) + 1))
        assert torch.equal(padded, a)
        assert padded.stride() == (8, 1)


def test_a_scalar_that_gives_a_size_is_followed_from_call_to_call():
    @tilelang.jit(target=hip())
    def count(n: T.int32):
        Out = T.empty((n,), "int32")
        with T.Kernel(n, threads=1) as i:
            Out[i] = i
        return Out

    assert [count(n).tolist() for n in (2, 3, 0)] == [[0, 1], [0, 1, 2], []]


def test_workspaces_loops_of_launches_and_none():
    a = integers(5, 200)[:, 8:72]
    both(staged, [1], (a, 0.5, 3, True), (a[:0], 1, 1, False), (a[:1], 2, 0, False))

    @T.prim_func
    def fill(Unused: T.Tensor((M, 3), "float32"), B: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=1) as i:
            B[i] = i

    assert both(fill, [1], (None,))[0].tolist() == [0, 1]


def test_bare_pointers_and_tables_of_them(gpu):
    @T.prim_func
    def double(a: T.ptr, n: T.int32):
        with T.Kernel(n, threads=1) as i:
            A = T.make_tensor_from_addr(a, (n,), "float32")
            A[i] *= 2

    kernel, a = tilelang.compile(double, target=hip()), torch.arange(3.0)
    kernel(a, 3)
    kernel(ctypes.c_void_p(a.data_ptr()), 2)
    assert a.tolist() == [0, 4, 4]
    with gpu.several_devices(), gpu.stream(0xB0, device=1):
        kernel(a.to("cuda:1"), 3)
    assert gpu.hip.launches[-1][1:] == (1, 0xB0)

    rows, added = [torch.ones(64) for _ in range(3)], integers(3, 64, dtype=torch.float32)
    tilelang.compile(scatter, target=hip())(added, torch.tensor([r.data_ptr() for r in rows]))
    assert torch.equal(torch.stack(rows), added + 1)


def test_a_tensor_that_starts_within_a_dword_is_never_loaded_straight_into_lds():
    function = matmul(K=256, block_M=64, block_N=64, block_K=64, threads=256)
    a, b = (integers(64 * 256 + 1)[1:].view(64, 256) for _ in "ab")
    assert torch.equal(both(function, [2], (a, b), chip="gfx950")[0], product(a, b))
    (launch,) = executable_of(tilelang.compile(function, [2], target=hip("gfx950"))).launches(
        [a, b]
    )
    askew = [sim.Tensor(arg.name, arg.data, skew=2) for arg in launch.args]
    with pytest.raises(sim.SanitizerError, match="into LDS from within a dword"):
        sim.launch(launch.kernel, launch.grid, launch.block, askew, dynamic_lds=launch.dynamic_lds)


def test_workspaces_do_not_keep_loads_from_going_straight_into_lds():
    @T.prim_func
    def twice(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        Copy, Sums = T.alloc_global((64, 256), "float16"), T.alloc_global((64, 64), "float32")
        with T.Kernel(1, threads=256):
            T.copy(A, Copy)
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, 64 * k], a)
                T.copy(Copy[0, 64 * k], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, Sums)
        with T.Kernel(1, threads=256):
            T.copy(Sums, C)

    a = integers(64 * 256 + 1)[1:].view(64, 256)
    assert torch.equal(both(twice, [1], (a,), chip="gfx950")[0], product(a, a))
    assembly = executable_of(tilelang.compile(twice, [1], target=hip("gfx950"))).build.assembly
    assert "ds_write" not in assembly


def test_an_odd_view_that_one_launch_writes_and_the_next_loads():
    @T.prim_func
    def square(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(64, threads=64) as row:
            for j in T.Parallel(256):
                A[row, j] = A[row, j] * A[row, j]
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, 64 * k], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    for name in ("auto", "simulator"):
        kernel = tilelang.compile(square, [1], target=hip("gfx950"), execution_backend=name)
        assert re.search(r"buffer_load.* lds", executable_of(kernel).build.assembly)
        a = integers(64 * 256 + 1)[1:].view(64, 256)
        squares = a * a
        assert torch.equal(kernel(a), product(squares, squares))
        assert torch.equal(a, squares)


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.zeros(2, 64), ValueError, "A has dtype torch.float32"),
        (0, integers(64, 2).T, ValueError, r"A has strides \(1, 2\)"),
        (0, integers(2, 64).to("meta"), ValueError, "A is on meta, but must be on cuda"),
        (0, integers(2, 64).to_sparse(), ValueError, "A is sparse"),
        (0, torch._neg_view(integers(2, 64)), ValueError, "lazily negated"),
        (0, [1, 2], TypeError, "A must be a torch.Tensor, not list"),
        (1, "1", TypeError, "scale must be a Python number"),
        (2, 2**31, ValueError, "repeats is 2147483648, beyond int32"),
    ],
)
def test_a_bad_argument_is_refused_even_after_a_good_call(gpu, position, value, error, message):
    kernel, inputs = tilelang.compile(staged, [1], target=hip()), [integers(2, 64), 1, 0, False]
    kernel(*inputs)
    inputs[position] = value
    with pytest.raises(error, match=message):
        kernel(*inputs)
    assert len(gpu.hip.launches) == 1


def test_a_call_goes_to_the_current_stream_and_can_be_captured(gpu):
    kernel, a = tilelang.compile(staged, [1], target=hip()), integers(2, 65)[:, 1:]
    kernel(a, 1, 1, False)
    gpu.hip.calls.clear()
    with gpu.stream(0xA0), gpu.capture() as graph:
        result = kernel(a, 1, 1, False)
    assert [launch.stream for launch in graph] == [0xA0, 0xA0]
    assert set(gpu.hip.calls) == {"hipSetDevice", "hipGetDevice", "hipModuleLaunchKernel"}
    for launch in graph:
        launch.run()
    assert torch.equal(result, a.flip(1).float())


def test_a_tensor_on_the_cpu_is_refused(gpu):
    kernel = tilelang.compile(add_constant(2), [1], target=hip())
    with gpu.several_devices():
        with torch.device("cuda"):
            a = torch.arange(64).float()
        assert torch.equal(kernel(a * 2).cpu(), torch.arange(64.0) * 2 + 2)
        with pytest.raises(ValueError, match="A is on cpu, but must be on cuda"):
            kernel(a.cpu())
        with pytest.raises(RuntimeError, match="on the same device"):
            a + torch.ones(64)


def test_strides_and_fp8_do_not_depend_on_what_torch_exports(gpu):
    step, dtype = T.dynamic("step"), "float8_e4m3fnuz"

    @T.prim_func
    def widen(A: T.StridedTensor((M, 64), (step, 1), dtype), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            T.assume(step % 8 == 0)
            for i in T.Parallel(64):
                B[i] = A[0, i].astype("float32") + step

    a = integers(1, 128, dtype=torch.float8_e4m3fnuz)[:, :64]
    assert torch.equal(both(widen, [1], (a,))[0], a[0].float() + 128)
    assert gpu.exported == [(0,)]


def test_the_stand_in_exports_as_this_torch_does_on_rocm():
    stride = tvm_ffi.convert_func(lambda tensor: tensor.strides[0])
    row = torch.zeros(1, 128)[:, :64]
    assert stride(row) == (128 if torch.__version__ >= "2.10" else 1)
    assert tvm_ffi.from_dlpack(row).device.type == "rocm"


@pytest.mark.parametrize("backend", ["auto", "simulator"])
def test_a_grid_that_hip_would_refuse(gpu, backend):
    @T.prim_func
    def mark(Out: T.Tensor((1,), "int32"), x: T.int32, y: T.int32, z: T.int32):
        with T.Kernel(x, y, z, threads=256):
            Out[0] = 1

    kernel = tilelang.compile(mark, [0], target=hip(), execution_backend=backend)
    for axis, grid in zip("xyz", [(2**24, 1, 1), (1, 2**16 + 1, 1), (2, 1, 70000)], strict=True):
        with pytest.raises(ValueError, match=re.escape(f"grid of {grid}") + f".* along {axis}"):
            kernel(*grid)
    assert not gpu.hip.launches
    kernel(0, 70000, 1)
    if backend == "auto":
        with gpu.capture() as launches:
            kernel(2**24 - 1, 2**16, 2**16)
        assert launches[0].grid == [2**24 - 1, 2**16, 2**16]
        with pytest.raises(ValueError, match="invalid argument"):
            gpu.hip.hipModuleLaunchKernel(-1, 1, 2**16 + 1, 1, 256, 1, 1, 0, 0, 0, 0)


def test_a_second_device_and_one_of_another_chip(gpu):
    kernel = tilelang.compile(add_constant(2), [1], target=hip("gfx942"))
    with gpu.several_devices(), gpu.stream(0xA0), gpu.stream(0xB0, device=1):
        results = [kernel(torch.ones(64, device=f"cuda:{index}")) for index in (1, 0, 1)]
        assert [launch[1:] for launch in gpu.hip.launches] == [(1, 0xB0), (0, 0xA0), (1, 0xB0)]
        assert (results[2].device.index, torch.cuda.current_device()) == (1, 0)
        with pytest.raises(ValueError, match="compiled for gfx942, but cuda:2 is a gfx950"):
            kernel(torch.ones(64, device="cuda:2"))
        with pytest.raises(ValueError, match="on one device"):
            in_place = tilelang.compile(add_constant(2), target=hip())
            in_place(torch.ones(64, device="cuda:1"), torch.ones(64))
    assert torch.equal(torch.stack(results), torch.full((3, 64), 3.0))


def test_do_bench_times_launches(gpu):
    kernel = tilelang.compile(add_constant(1), [1], target=hip())
    assert kernel.get_profiler().do_bench() == pytest.approx(50, abs=1)  # A launch and an event.
    assert len(gpu.hip.launches) > 5


def test_timed_tuning_picks_the_fastest_and_checks_it():
    configs = [{"block_M": m, "block_N": m} for m in (16, 64)]

    @tilelang.autotune(configs=configs, ref_prog=product, skip_check=False)
    @tilelang.jit(out_idx=[2], target=hip())
    def tuned(block_M=32, block_N=32):
        return matmul(block_M=block_M, block_N=block_N)

    kernel = tuned()
    assert (kernel.tuning.method, kernel.tuning.checked) == ("timed", True)
    assert kernel.config == configs[1]
