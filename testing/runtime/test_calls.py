"""Calling compiled kernels: arguments, outputs and host code."""

import math

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import add_constant, hip, integers

import tilelang_mfma
from tilelang_mfma import sim
from tilelang_mfma.runtime import devices, executable_of, targets
from tilelang_mfma.seams import backend

M, STRIDE = T.dynamic("M"), T.dynamic("STRIDE")


def simulated(func, out_idx=None, chip="gfx942"):
    return tilelang.compile(func, out_idx, target=hip(chip), execution_backend="simulator")


@T.prim_func
def staged(
    A: T.StridedTensor((M, 64), (STRIDE, 1), "float16"),
    Out: T.Tensor((M, 64), "float32"),
    scale: T.float32,
    repeats: T.int32,
    negate: T.bool,
):
    work = T.alloc_global((M, 64), "float32")
    with T.Kernel(M, threads=64) as row:
        for j in T.Parallel(64):
            work[row, j] = A[row, j] * scale
            Out[row, j] = 0
    for step in T.serial(repeats):
        with T.Kernel(T.ceildiv(M, 2), 2, threads=(32, 2)) as (pair, half):
            for j in T.Parallel(64):
                value = work[pair * 2 + half, 63 - j] + step
                Out[pair * 2 + half, j] += T.if_then_else(negate, -value, value)


@pytest.mark.parametrize(("rows", "negate"), [(1, False), (5, True), (0, False)])
def test_launches_workspace_scalars_and_dynamic_strides(device, rows, negate):
    kernel = tilelang.compile(staged, out_idx=[1], target=hip())
    a = integers(rows, 200).to(device)[:, 8:72]
    expected = (a.float().flip(1) * 0.5 * 3 + 0 + 1 + 2) * (-1 if negate else 1)
    assert torch.equal(kernel(a, 0.5, 3, negate), expected)


def test_each_launch_is_recorded_and_an_empty_grid_is_not_launched():
    kernel = simulated(staged, [1])
    executable = executable_of(kernel)
    kernel(integers(3, 64), 1, 2, False)
    assert [run.workgroups for run in executable.last_runs] == [3, 4, 4]
    assert [launch.grid for launch in executable.launches(M=7, repeats=1)] == [(7, 1, 1), (4, 2, 1)]
    assert executable.launches(M=0, repeats=1) == []
    with pytest.raises(ValueError, match=r"give repeats=\.\.\., M=\.\.\."):
        executable.launches()
    assert "if M > 0" in tilelang.lower(staged, target=hip()).host_mod.script()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"A": torch.zeros(2, 64)}, ValueError, "A has dtype torch.float32, .* torch.float16"),
        ({"A": integers(2, 32)}, ValueError, r"A has shape \(2, 32\), .* \(M = 2, 64\)"),
        ({"A": integers(64)}, ValueError, r"A has shape \(64,\), .* \(M, 64\)"),
        ({"A": integers(64, 2).T}, ValueError, r"A has strides \(1, 2\), .*contiguous"),
        ({"A": integers(2, 64).to("meta")}, ValueError, "A is on meta"),
        ({"A": integers(2, 64).to_sparse()}, ValueError, "A is sparse"),
        ({"A": np.zeros((2, 64))}, TypeError, "A must be a torch.Tensor, not ndarray"),
        ({"A": None}, ValueError, "A is expected to have non-NULL"),
        ({"Out": torch.zeros(3, 64)}, ValueError, r"Out has shape \(3, 64\), .* \(M = 2, 64\)"),
        ({"Out": torch.zeros(64).expand(2, 64)}, ValueError, r"Out has strides \(0, 1\)"),
        ({"scale": "1"}, TypeError, "scale must be a Python number"),
        ({"repeats": 1.5}, TypeError, "repeats must be a Python int"),
        ({"repeats": 2**31}, ValueError, "repeats is 2147483648, beyond int32"),
        ({"extra": 1}, ValueError, r"takes 5 arguments \(A, Out, scale, repeats, negate\)"),
    ],
)
def test_bad_argument(arguments, error, message):
    good = {"A": integers(2, 64), "Out": torch.ones(2, 64), "scale": 1, "repeats": 1, "negate": 0}
    with pytest.raises(error, match=message):
        simulated(staged)(*{**good, **arguments}.values())
    assert good["Out"].eq(1).all()


def test_tensors_are_used_in_place():
    whole = torch.zeros(200, requires_grad=True)
    a, b = whole[3:67], whole[100:164]
    kernel = simulated(add_constant(1))
    (launch,) = executable_of(kernel).launches([a, b])
    assert [arg.data.ctypes.data for arg in launch.args] == [a.data_ptr(), b.data_ptr()]
    kernel(a, b)
    assert whole.nonzero().flatten().tolist() == list(range(100, 164))


def test_copies_keep_strides_and_overlap():
    whole = torch.arange(12.0).view(3, 4)
    column, row, scalar = devices.copies([whole[:, 1], whole[2], 7], "cpu")
    column += 100
    assert (column.stride(), row.tolist(), scalar) == ((4,), [8, 109, 10, 11], 7)
    assert whole[2, 1] == 9


def test_copies_take_only_the_stretch_that_the_views_span():
    whole = torch.arange(1 << 16, dtype=torch.int16)
    views = [whole[30_001:30_011], whole[30_100:30_110:3], whole[:0]]
    copied = devices.copies(views, "cpu")
    assert all(map(torch.equal, copied, views))
    assert copied[0].untyped_storage().nbytes() < 512 and copied[0].data_ptr() % 4 == 2


def test_output_shapes_from_expressions_and_unwritten_elements():
    @T.prim_func
    def halves(
        A: T.Tensor((2 * M + 1,), "float32"),
        Even: T.Tensor((M + 1,), "float32"),
        Odd: T.Tensor((M + 1,), "float32"),
    ):
        with T.Kernel(M, threads=1) as i:
            Even[i], Odd[i] = A[2 * i], A[2 * i + 1]

    kernel = simulated(halves, [-1, 1])
    odd, even = kernel(torch.arange(7.0))
    assert (odd[:3].tolist(), even[:3].tolist()) == ([1, 3, 5], [0, 2, 4])
    assert math.isnan(odd[3])
    with pytest.raises(ValueError, match=r"A has shape \(6,\)"):
        kernel(torch.arange(6.0))


@pytest.mark.parametrize(
    ("chip", "dtype", "stored"),
    [
        ("gfx942", "float8_e4m3fnuz", torch.float8_e4m3fnuz),
        ("gfx942", "float8_e4m3", torch.float8_e4m3fnuz),
        ("gfx950", "float8_e4m3", torch.float8_e4m3fn),
        ("gfx950", "float8_e5m2", torch.float8_e5m2),
        ("gfx90a", "uint8", torch.uint8),
        ("gfx90a", "bool", torch.bool),
        ("gfx90a", "int64", torch.int64),
    ],
)
def test_narrow_types_in_and_out(chip, dtype, stored):
    @T.prim_func
    def cast(A: T.Tensor((64,), dtype), B: T.Tensor((64,), "float32"), C: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                B[i], C[i] = A[i], A[63 - i]

    kernel = simulated(cast, [1, 2], chip)
    a = torch.randint(0, 5, (64,)).to(stored)
    wide, flipped = kernel(a)
    assert torch.equal(wide, a.float())
    assert flipped.dtype == stored
    assert torch.equal(flipped.float(), a.float().flip(0))
    other = torch.float8_e4m3fn if stored == torch.float8_e4m3fnuz else torch.float8_e4m3fnuz
    with pytest.raises(ValueError, match=f"A has dtype {other}"):
        kernel(a.float().to(other))


def test_fp4_is_two_elements_to_a_byte():
    @T.prim_func
    def widen(A: T.Tensor((M, 64), "float4_e2m1fn"), B: T.Tensor((M, 64), "float32")):
        with T.Kernel(M, threads=64) as row:
            for i in T.Parallel(64):
                B[row, i] = A[row, i]

    packed = torch.arange(256).to(torch.uint8).view(8, 32)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = torch.cat([values, -values])[torch.stack([packed & 15, packed >> 4], -1).long()]
    kernel = simulated(widen, [1], "gfx950")
    assert torch.equal(kernel(packed), expected.view(8, 64))
    assert torch.equal(kernel(packed.view(torch.float4_e2m1fn_x2)), expected.view(8, 64))
    with pytest.raises(ValueError, match=r"\(8, 128\) \(2 elements to a byte\)"):
        kernel(torch.zeros(8, 64, dtype=torch.uint8))


def test_eager_jit_and_compile_flags(device):
    @tilelang.jit(target=hip(), compile_flags=["-DTWICE(x)=(2*(x))"])
    def double(A):
        n = T.const("n")
        A: T.Tensor((n,), "float32")
        B = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            for i in T.Parallel(64):
                B[block * 64 + i] = T.call_extern("float32", "TWICE", A[block * 64 + i])
        return B

    for n in (70, 3):
        a = torch.randn(n, device=device)
        assert torch.equal(double(a), 2 * a)


def test_none_stands_for_a_tensor_that_is_not_used():
    @T.prim_func
    def fill(Unused: T.Tensor((M, 3), "float32"), B: T.Tensor((M,), "int32")):
        with T.Kernel(M, threads=1) as i:
            B[i] = i

    b = torch.zeros(3, dtype=torch.int32)
    simulated(fill)(None, b)
    assert b.tolist() == [0, 1, 2]


@T.prim_func
def scatter(A: T.Tensor((3, 64), "float32"), Table: T.Tensor((3,), T.ptr)):
    with T.Kernel(3, threads=64) as row:
        Row = T.make_tensor(Table[row], (64,), "float32")
        for j in T.Parallel(64):
            Row[j] += A[row, j]


def test_a_table_of_pointers_is_followed():
    kernel, a = simulated(scatter), integers(3, 64, dtype=torch.float32)
    alone, shared = torch.ones(64), torch.ones(2, 64)
    rows = [shared[1], alone, shared[0]]
    table = torch.tensor([row.data_ptr() for row in rows])
    wrappers = []  # These outlive their transforms, and have no memory of their own.
    for transform in (torch.func.grad, torch.func.vmap, torch.func.functionalize):
        transform(lambda x: wrappers.append(x) or x.sum())(torch.ones(2))
    kernel(a, table)
    assert torch.equal(torch.stack(rows), a + 1)
    assert table[1] == alone.data_ptr()

    table[1] += 4
    with pytest.raises(sim.SanitizerError, match=r"out-of-bounds in Table\[1\]"):
        kernel(a, table)
    table[1] = 4096
    with pytest.raises(sim.SanitizerError, match="unmapped memory"):
        kernel(a, table)


def test_beside_a_gpu_that_we_do_not_serve_the_simulator_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx1100",))
    tilelang_mfma.enable("gfx950")
    assert backend.automatic_arch().name == "gfx950"
    tilelang.compile(add_constant(1), [1], target=hip()).export_library(tmp_path / "k.so")
    assert tilelang_mfma.load(tmp_path / "k.so")(torch.zeros(64)).tolist() == [1] * 64
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx1100", "gfx90a"))
    assert backend.automatic_arch().name == "gfx90a"


def test_registers_are_reported_as_on_a_gpu():
    kernel = simulated(add_constant(1))
    (used,) = executable_of(kernel).build.resources.values()
    assert (kernel.n_regs, kernel.n_spills) == (used.vgpr_count, 0)
    assert kernel.n_regs > 0


def test_tensors_that_a_macro_gives_one_name_keep_their_own_sizes(device):
    @T.macro
    def last(tensors, Out, at):
        (X,) = tensors
        with T.Kernel(1, threads=64):
            Out[at] = X[X.shape[0] - 1]

    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def lasts(A: T.Tensor((m,), "int32"), B: T.Tensor((n,), "int32"), Out: T.Tensor((2,), "int32")):
        last((A,), Out, 0)
        last((B,), Out, 1)

    kernel = tilelang.compile(lasts, out_idx=-1, target=hip())
    a, b = (torch.arange(size, dtype=torch.int32).to(device) for size in (9, 5))
    assert kernel(a, b).tolist() == [8, 4]
