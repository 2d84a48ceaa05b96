"""Arguments that share memory give the statement-by-statement result, or are refused by name."""

import itertools
import random
from types import SimpleNamespace

import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import add_constant, hip, integers, matmul, product
from test_libraries import VERSION_1, exported

import tilelang_mfma
from tilelang_mfma.program.aliasing import Aliasing, Sharing
from tilelang_mfma.runtime.gpu import caller
from tilelang_mfma.runtime.libraries import Library
from tilelang_mfma.runtime.overlaps import Overlaps

M, N = T.dynamic("M"), T.dynamic("N")
F32 = "float32"


def over_rows(body, rows=4, width=128):
    """A function of X and Y, in which each workgroup runs the macro on its first row."""

    @T.prim_func
    def f(X: T.Tensor((M, width), F32), Y: T.Tensor((M, width), F32), Ids: T.Tensor((M,), "int32")):
        with T.Kernel(T.ceildiv(M, rows), threads=128) as block:
            body(X, Y, Ids, block * rows)

    return f


@T.macro
def parallel(X, Y, Ids, row):
    for i, j in T.Parallel(4, 128):
        x = X[row + i, j]
        if row + i < M:
            Y[row + i, j] = x * x + 1


@T.macro
def by_thread(X, Y, Ids, row):
    tx = T.get_thread_binding()
    for v in T.vectorized(4):
        Y[row + tx // 32, tx % 32 * 4 + v] = X[row + tx // 32, tx % 32 * 4 + v] + 1


@T.macro
def small_tiles(X, Y, Ids, row):
    staged, tile = T.alloc_shared((4, 8), F32), T.alloc_fragment((4, 8), F32)
    for k in T.Pipelined(16, num_stages=2):
        T.copy(X[row, k * 8], staged)
        for i, j in T.Parallel(4, 8):
            tile[i, j] = staged[i, j] * 2
        T.copy(tile, Y[row, k * 8])


@T.macro
def replicated(X, Y, Ids, row):
    tile = T.alloc_fragment((32,), F32)
    for i, k in T.grid(4, 4):
        T.copy(X[row + i, k * 32 : k * 32 + 32], tile)
        for j in T.Parallel(32):
            tile[j] += 3
        T.copy(tile, Y[row + i, k * 32 : k * 32 + 32])


@T.macro
def two_passes(X, Y, Ids, row):
    tile, most = T.alloc_fragment((4, 32), F32), T.alloc_fragment((4,), F32)
    T.fill(most, -100)
    for k in T.serial(4):
        T.copy(X[row, k * 32], tile)
        T.reduce_max(tile, most, dim=1, clear=False)
    for k in T.serial(4):
        for i, j in T.Parallel(4, 32):
            Y[row + i, k * 32 + j] = X[row + i, k * 32 + j] - most[i]


@T.macro
def halves_swapped(X, Y, Ids, row):
    for i, j in T.Parallel(4, 64):
        low, high = X[row + i, j], X[row + i, j + 64]
        Y[row + i, j] = high
        Y[row + i, j + 64] = low


@T.macro
def in_every_thread(X, Y, Ids, row):
    for i, j in T.grid(4, 128):
        Y[row + i, j] = X[row + i, j] + 1


@T.macro
def looked_up(X, Y, Ids, row):
    for i, j in T.Parallel(4, 128):
        Y[Ids[row + i], j] = X[Ids[row + i], j] + 1


@T.macro
def delayed(X, Y, Ids, row):
    last, now = T.alloc_fragment((128,), F32), T.alloc_fragment((128,), F32)
    T.clear(now)
    for i in T.serial(4):
        T.copy(now, last)
        T.copy(X[row + i, :], now)
        T.copy(last, Y[row + i, :])


@T.macro
def counted(X, Y, Ids, row):
    at = T.alloc_var("int32", T.get_thread_binding())
    while at < 512:
        Y[row + (at >> 7), at & 127] = X[row + (at >> 7), at & 127] + 1
        at += 128


@T.macro
def counted_in_a_wide_loop(X, Y, Ids, row):
    at = T.alloc_var("int32", 0)
    for _ in T.serial(T.int64(4)):
        for j in T.Parallel(128):
            Y[row + at, j] = X[row + at, j] + 1
        at += 1


@T.macro
def branching(X, Y, Ids, row):
    for i, j in T.Parallel(4, 128):
        if X[row + i, j] > 0:
            Y[row + i, j] = -X[row + i, j]
        else:
            Y[row + i, j] = X[row + i, j] * 2


@T.macro
def counted_unevenly(X, Y, Ids, row):
    at = T.alloc_var("int32", 0)
    for k in T.serial(4):
        for j in T.Parallel(128):
            Y[row + at, j] = X[row + at, j] + 1
        at += k % 2


@T.macro
def branching_apart(X, Y, Ids, row):
    for j in T.Parallel(128):
        if Ids[j] > 0:
            Y[row, j] = 1
        else:
            Y[row + 1, j] = X[row, 127 - j]


@T.macro
def twice(X, Y, Ids, row):
    for _ in T.serial(2):
        parallel(X, Y, Ids, row)


@T.macro
def cleared_first(X, Y, Ids, row):
    T.fill(Y[row : row + 4, :], 0)
    for i, j in T.Parallel(4, 128):
        Y[row + i, j] += X[row + i, j]


@T.macro
def from_a_neighbour(X, Y, Ids, row):
    for i, j in T.Parallel(4, 128):
        Y[row + i, j] = X[row + i + 1, j]


@T.macro
def from_the_end(X, Y, Ids, row):
    for i in T.Parallel(4):
        Y[row + i, 127] = 1
    for i in T.Parallel(4):
        Y[row + i, 0] = X[row + i, -1]


@T.macro
def through_a_view(X, Y, Ids, row):
    flat = T.reshape(X, (M * 128,))
    for i, j in T.Parallel(4, 128):
        Y[row + i, j] = flat[row + i]


@T.macro
def until_large(X, Y, Ids, row):
    while X[row, 0] < 10:
        Y[row, 0] = X[row, 0] + 1


@T.macro
def both_written(X, Y, Ids, row):
    parallel(X, Y, Ids, row)
    T.atomic_add(X[row, 0], 1)


SAFE = {
    parallel: (Sharing.IN_PLACE, lambda x: x * x + 1),
    by_thread: (Sharing.IN_PLACE, lambda x: x + 1),
    small_tiles: (Sharing.IN_PLACE, lambda x: x * 2),
    replicated: (Sharing.IN_PLACE, lambda x: x + 3),
    counted: (Sharing.IN_PLACE, lambda x: x + 1),
    counted_in_a_wide_loop: (Sharing.IN_PLACE, lambda x: x + 1),
    branching: (Sharing.COPY, lambda x: torch.where(x > 0, -x, x * 2)),
    two_passes: (Sharing.COPY, lambda x: x - x.amax(1, keepdim=True)),
    halves_swapped: (Sharing.COPY, lambda x: x.roll(64, 1)),
    in_every_thread: (Sharing.COPY, lambda x: x + 1),
    looked_up: (Sharing.COPY, lambda x: x + 1),
    delayed: (Sharing.COPY, lambda x: x.roll(1, 0) * (torch.arange(8) % 4 > 0)[:, None]),
}
UNSAFE = (
    twice,
    cleared_first,
    from_a_neighbour,
    from_the_end,
    through_a_view,
    until_large,
    counted_unevenly,
    branching_apart,
    both_written,
)


def name_of(macro):
    return macro.name


@pytest.mark.parametrize("body", SAFE, ids=name_of)
def test_a_call_in_place_is_right(body):
    function, (sharing, reference) = over_rows(body), SAFE[body]
    assert Aliasing(function).sharing(0, 1) is sharing
    x = integers(8, 128, dtype=torch.float32)
    expected = reference(x)
    tilelang.compile(function, target=hip())(x, x, torch.randperm(8).int())
    assert torch.equal(x, expected)


@pytest.mark.parametrize("body", UNSAFE, ids=name_of)
def test_a_read_that_may_follow_a_write_is_found(body):
    assert Aliasing(over_rows(body)).sharing(0, 1) is Sharing.NONE


def test_persistent_and_grid_stride_loops_run_in_place_unless_their_tiles_meet():
    @T.prim_func
    def persistent(X: T.Tensor((M, N), F32), Y: T.Tensor((M, N), F32)):
        with T.Kernel(3, threads=64) as block:
            for i, j in T.Persistent([T.ceildiv(M, 8), T.ceildiv(N, 64)], 3, block):
                T.copy(X[i * 8 : i * 8 + 8, j * 64 : j * 64 + 64], Y[i * 8, j * 64])

    @T.prim_func
    def strided(X: T.Tensor((M,), F32), Y: T.Tensor((M,), F32), blocks: T.int32):
        with T.Kernel(blocks, threads=64) as block:
            for i in T.serial(block * 64 + T.get_thread_binding(), M, blocks * 64):
                Y[i] = X[i] + 1

    @T.prim_func
    def crowded(X: T.Tensor((M,), F32), Y: T.Tensor((M,), F32), step: T.int32):
        with T.Kernel(1, threads=64):
            for k in T.serial(4):
                for i in T.Parallel(step + 1):
                    Y[k * step + i] = X[k * step + i] + 1

    assert Aliasing(crowded).sharing(0, 1) is Sharing.NONE
    assert Aliasing(persistent).sharing(0, 1) is Sharing.IN_PLACE
    assert Aliasing(strided).sharing(0, 1) is Sharing.IN_PLACE


def test_bare_pointers_are_followed():
    @T.prim_func
    def add(a: T.ptr, b: T.ptr, c: T.ptr, n: T.int32):
        with T.Kernel(n, threads=1) as i:
            A, B = T.make_tensor_from_addr(a, (n,)), T.make_tensor_from_addr(b, (n,))
            C = T.make_tensor_from_addr(c, (n,))
            C[i] = A[i] + B[i]

    kernel, x = tilelang.compile(add, target=hip()), torch.arange(5.0)
    kernel(x, x, x, 5)
    assert x.tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(ValueError, match="a and c overlap"):
        kernel(x[:4], x.clone(), x[1:], 4)


def recurrence(annotated=False):
    @T.prim_func
    def powers(
        X: T.Tensor((320, 64), "float16"),
        W: T.Tensor((64, 64), "float16"),
        Y: T.Tensor((320, 64), "float16"),
    ):
        with T.Kernel(1, threads=256):
            if annotated:
                T.annotate_restrict_buffers(X, Y)
            x, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), F32)
            T.copy(W, w)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k * 64, 0], x)
                T.gemm(x, w, c, clear_accum=True)
                T.copy(c, Y[k * 64 + 64, 0])

    return powers


def test_a_recurrence_is_refused_and_the_way_out_is_right():
    x, w = torch.ones(320, 64).half(), 2 * torch.eye(64).half()
    with pytest.raises(ValueError, match=r"X and Y overlap .* T.annotate_restrict_buffers\(X, Y\)"):
        tilelang.compile(recurrence(), target=hip())(x, w, x)
    tilelang.compile(recurrence(annotated=True), target=hip())(x, w, x)
    assert torch.equal(x, 2.0 ** (torch.arange(320) // 64)[:, None].expand(-1, 64).half())


def test_a_later_launch_sees_what_an_earlier_one_wrote():
    @T.prim_func
    def steps(X: T.Tensor((64,), F32), Y: T.Tensor((64,), F32), Z: T.Tensor((64,), F32)):
        with T.Kernel(1, threads=64):
            T.fill(Y, 7)
        with T.Kernel(1, threads=64):
            T.copy(X, Z)

    x = torch.zeros(65)
    assert tilelang.compile(steps, [2], target=hip())(x[:64], x[1:]).tolist() == [0] + [7] * 63


def test_inputs_may_overlap_but_not_with_a_gemms_output():
    kernel, memory = tilelang.compile(matmul(), target=hip()), integers(128, 64)
    a, c = memory[:64], torch.empty(64, 64)
    kernel(a, a, c)
    assert torch.equal(c, product(a, a))
    with pytest.raises(ValueError, match=r"matmul: A and C overlap .* pass A.clone\(\)"):
        kernel(a, a.clone(), memory.view(torch.float32).view(64, 64))


def test_views_are_refused_just_where_they_share_a_byte():
    overlaps, draw = Overlaps(over_rows(twice), {0: "X", 1: "Y"}), random.Random(0)
    memory, refused = torch.zeros(1024, dtype=torch.uint8), []
    for _ in range(300):
        views, places = [], []
        for dtype in draw.choices([torch.uint8, torch.float16, torch.float32], k=2):
            shape, strides = draw.choices(range(5), k=2), draw.choices(range(13), k=2)
            views.append(memory.view(dtype).as_strided(shape, strides, start := draw.randrange(9)))
            steps = itertools.product(*map(range, (*shape, width := dtype.itemsize)))
            places.append(
                {(start + i * strides[0] + j * strides[1]) * width + b for i, j, b in steps}
            )
        try:
            overlaps.resolved(views)
            refused.append(False)
        except ValueError:
            refused.append(True)
        assert refused[-1] == bool(places[0] & places[1])
    assert 50 < sum(refused) < 250


def test_chunks_of_one_tensor_are_taken_as_they_are_but_no_broadcast_in_place():
    overlaps = Overlaps(over_rows(parallel), {0: "X", 1: "Y"})
    q, k, _ = torch.empty(2, 4096, 3, 32, 128, dtype=torch.float16).unbind(2)
    for given in ([q, k], [q[..., ::2], q[..., 1::2]], [q, q]):
        assert all(a is b for a, b in zip(overlaps.resolved(given), given, strict=True))
    with pytest.raises(ValueError, match="X and Y overlap"):
        overlaps.resolved([torch.zeros(128).expand(4, 128)] * 2)


@pytest.mark.parametrize("way", ["launcher", "library", "simulated library"])
def test_every_way_to_call_a_kernel_checks(request, tmp_path, way):
    function = over_rows(halves_swapped)
    if way in ("launcher", "library"):
        request.getfixturevalue("gpu")
    if "library" in way:
        kernel = tilelang_mfma.load(exported(function, [], tmp_path / "k.so"))
    else:
        kernel = tilelang.compile(function, target=hip())
    x, ids = integers(9, 128, dtype=torch.float32), torch.zeros(8).int()
    for _ in range(2):
        expected = x[:8].roll(64, 1)
        kernel(x[:8], x[:8], ids)
        assert torch.equal(x[:8], expected)
    with pytest.raises(ValueError, match="f: X and Y overlap"):
        kernel(x[:8], x[1:], ids)


def test_the_cython_backend_is_given_the_copy_or_not_called():
    adapter = SimpleNamespace(func=lambda *x: x, result_idx=[], get_kernel_source=lambda **_: "")
    function, target = over_rows(halves_swapped), tilelang.tvm.target.Target(hip())
    kernel = SimpleNamespace(target=target, prim_func=function, execution_backend="cython")
    call, x = caller(kernel, adapter), torch.randn(9, 128)
    source, target, _ = call(x, x, None)
    assert target is x and source.data_ptr() != x.data_ptr() and torch.equal(source, x)
    with pytest.raises(ValueError, match="X and Y overlap"):
        call(x[:8], x[1:], None)


def test_a_library_with_no_record_takes_no_overlap():
    overlaps = Overlaps(Library.read(VERSION_1).header, {0: "A", 1: "B"})
    with pytest.raises(ValueError, match=r"A and B overlap .* export the kernel again"):
        overlaps.resolved([torch.zeros(4)] * 2)


def test_a_warm_call_analyses_nothing(gpu, monkeypatch):
    kernel, x = tilelang.compile(add_constant(1), target=hip()), torch.zeros(64)
    kernel(x, x)
    monkeypatch.delattr(Aliasing, "sharing")
    kernel(y := x.clone(), y)
    assert y.tolist() == [2] * 64
