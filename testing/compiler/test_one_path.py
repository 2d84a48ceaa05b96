"""The rarer parts of the language are lowered by our own passes too, or refused with a way out."""

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import assert_exact, compiled, integers, matmul, plan_of, target
from tilelang.layout import make_swizzled_layout

F16, F32 = "float16", "float32"


@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 2), (F16, 4), (F32, 4), ("int8", 4), (F32, 8)])
def test_vector_elements_in_every_kind_of_buffer(dtype, lanes):
    vector = f"{dtype}x{lanes}"

    @T.prim_func
    def main(X: T.Tensor((32, 16 * lanes), dtype), Y: T.Tensor((16, 32 * lanes), dtype)):
        with T.Kernel(1, threads=128):
            x, y = T.view(X, (32, 16), vector), T.view(Y, (16, 32), vector)
            tile, own = T.alloc_shared((32, 16), vector), T.alloc_local((1,), vector)
            rows, columns = T.alloc_fragment((32, 16), vector), T.alloc_fragment((16, 32), vector)
            tx = T.get_thread_binding()
            for k in T.Pipelined(2, num_stages=2):
                T.copy(x[k * 16 : k * 16 + 16, :], tile[k * 16 : k * 16 + 16, :])
            own[0] = tile[(0 - tx) % 32, tx // 32]
            tile[(0 - tx) % 32, tx // 32] = own[0] + own[0]
            T.copy(tile, rows)
            T.copy(rows, x)
            for i, j in T.Parallel(16, 32):
                columns[i, j] = rows[j, i]
            T.copy(columns, y)

    x, kernel = integers((32, 16, lanes), dtype), compiled(main)
    expected = torch.cat([2 * x[:, :4], x[:, 4:]], 1)
    assert_exact(kernel(x.view(32, -1)).view(16, 32, lanes), expected.transpose(0, 1))
    assert plan_of(kernel)["threads"] == 128


def test_a_vector_of_indices_is_checked_lane_by_lane():
    @T.prim_func
    def main(X: T.Tensor((8,), F32), At: T.Tensor((4,), "int32"), Y: T.Tensor((8,), F32)):
        with T.Kernel(1, threads=1):
            at = At[0:4]
            T.clear(Y)
            Y[at - 1] = X[at]

    result = compiled(main)(torch.arange(8.0), torch.tensor([5, 8, 99, 2]).int())
    assert result.tolist() == [0, 2, 0, 0, 5, 0, 0, 0]


@pytest.mark.parametrize("rows", [16, 37])
def test_tiles_of_a_run_time_shape(rows):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 16), F16), Y: T.Tensor((16, n), F16), C: T.Tensor((16, 16), F32)):
        with T.Kernel(1, threads=128):
            first, second = T.alloc_shared((n, 16), F16), T.alloc_shared((16, n), F16)
            fixed, c = T.alloc_shared((16, 16), F16), T.alloc_fragment((16, 16), F32)
            T.copy(X, first)
            T.copy(X[:16, :], fixed)
            for i, j in T.Parallel(16, n):
                second[i, j] = first[j, i]
            T.cumsum(second, dim=1)
            T.gemm(first[:16, :], fixed, c, clear_accum=True)
            T.copy(second, Y)
            T.copy(c, C)

    x = integers((rows, 16))
    y, c = compiled(main, out_idx=[1, 2])(x)
    assert_exact(y, x.T.cumsum(1))
    assert_exact(c, x[:16].double() @ x[:16].double())


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_view_of_another_type_follows_the_tiles_layout(dtype):
    x = integers((32, 64))
    expected = x.view(getattr(torch, dtype))

    @T.prim_func
    def main(X: T.Tensor((32, 64), F16), Y: T.Tensor(tuple(expected.shape), dtype)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 64), F16)
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.copy(X, tile)
            T.copy(T.view(tile, tuple(expected.shape), dtype), Y)

    assert torch.equal(compiled(main)(x), expected)


def test_cp_async_and_a_named_pointer():
    @T.prim_func
    def main(X: T.Tensor((128, 8), F16), Y: T.Tensor((128,), F32)):
        with T.Kernel(1, threads=128):
            T.import_source("__device__ float third(void *p) { return ((half_t *)p)[2]; }")
            tile, tx = T.alloc_shared((128, 8), F16), T.get_thread_binding()
            row = T.alloc_var("int32", init=127 - tx)
            pointer = T.address_of(tile[row, 0])
            row = 0
            ends = T.access_ptr(tile[tx, 0], "w", 8), T.access_ptr(X[tx, 0], "r", 8)
            T.ptx_cp_async(*ends, 8, tx < 100)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            Y[tx] = T.call_extern(F32, "third", pointer)

    x = integers((128, 8))
    assert_exact(compiled(main)(x), (x[:, 2] * (torch.arange(128) < 100)).flip(0))


@pytest.mark.parametrize(
    ("threads", "axis"), [((128, 2), 0), ((8, 32), 1), ((24, 3), 0), ((3, 4), 1)]
)
def test_thread_allreduce(threads, axis):
    @T.prim_func
    def main(X: T.Tensor(threads, F32), Y: T.Tensor(threads, F32)):
        with T.Kernel(1, threads=threads):
            at = T.get_thread_binding(0), T.get_thread_binding(1)
            total = T.alloc_local((1,), F32)
            adding = T.comm_reducer(lambda a, b: a + b, [T.float32(0)])
            with T.attr(adding, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                T.tvm_thread_allreduce(T.uint32(1), X[at], True, total[0], at[axis], dtype="handle")
            Y[at] = total[0]

    x = integers(threads, F32)
    assert_exact(compiled(main)(x), x.sum(axis, keepdim=True).expand(threads))


def test_rows_of_threads_that_would_straddle_waves():
    @T.prim_func
    def main(X: T.Tensor((3, 96), F32), Y: T.Tensor((3, 49), F32)):
        with T.Kernel(1, threads=(48, 3)):
            tx, ty = T.get_thread_binding(0), T.get_thread_binding(1)
            x, total = T.alloc_fragment((96,), F32), T.alloc_fragment((1,), F32)
            T.copy(X[ty, :], x)
            T.reduce_sum(x, total, dim=0)
            T.copy(total, Y[ty, 48:49])
            Y[ty, tx] = tx

    x = integers((3, 96), F32)
    expected = torch.cat([torch.arange(48.0).expand(3, 48), x.sum(1, keepdim=True)], 1)
    assert_exact(compiled(main)(x), expected)


def test_each_row_of_threads_has_its_own_copy_of_a_fragment_in_lds():
    @T.prim_func
    def main(X: T.Tensor((2, 512), F32), At: T.Tensor((32,), "int32"), Y: T.Tensor((2, 32), F32)):
        with T.Kernel(1, threads=(128, 2)):
            ty, x = T.get_thread_binding(1), T.alloc_fragment((512,), F32)
            T.copy(X[ty, :], x)
            for i in T.Parallel(32):
                Y[ty, i] = x[At[i]]

    x, at = torch.arange(1024.0).view(2, 512), integers((32,), "int32", 0, 511)
    assert_exact(compiled(main)(x, at), x[:, at])


def test_each_row_of_threads_passes_its_own_fragments_between_waves():
    @T.prim_func
    def main(X: T.Tensor((3, 64, 64), F32), Y: T.Tensor((3, 65, 64), F32)):
        with T.Kernel(1, threads=(128, 3)):
            ty, sums = T.get_thread_binding(1), T.alloc_fragment((64,), F32)
            x, y = T.alloc_fragment((64, 64), F32), T.alloc_fragment((64, 64), F32)
            T.copy(X[ty, :, :], x)
            for i, j in T.Parallel(64, 64):
                y[i, j] = x[i, j] + 2 * x[j, i]
            T.reduce_sum(x, sums, dim=0)
            T.copy(y, Y[ty, :64, :])
            T.copy(sums, Y[ty, 64, :])

    x = integers((3, 64, 64), F32)
    assert_exact(compiled(main)(x), torch.cat([x + 2 * x.mT, x.sum(1, keepdim=True)], 1))


def test_a_threads_own_copy_does_not_part_the_rows():
    @T.prim_func
    def main(A: T.Tensor((32, 32), F16), C: T.Tensor((32, 32), F32)):
        with T.Kernel(1, threads=(32, 4)):
            x, y = T.get_thread_binding(0), T.get_thread_binding(1)
            tile, own = T.alloc_shared((32, 32), F16), T.alloc_local((8,), F16)
            c = T.alloc_fragment((32, 32), F32)
            T.copy(A[x, y * 8 : y * 8 + 8], own)
            T.copy(own, tile[x, y * 8 : y * 8 + 8])
            T.gemm(tile, tile, c, clear_accum=True)
            T.copy(c, C)

    a = integers((32, 32))
    assert_exact(compiled(main)(a), a.double() @ a.double())


def test_a_tensor_that_is_made_of_a_tiles_address():
    @T.prim_func
    def main(X: T.Tensor((16, 64), F16), Y: T.Tensor((8, 32), "int32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((16, 64), F16)
            words = T.make_tensor(T.address_of(tile[5, 2]), (8, 32), "int32")
            T.copy(X, tile)
            T.copy(words, Y)

    x = integers((16, 64))
    assert torch.equal(compiled(main)(x).flatten(), x.view(torch.int32).flatten()[161:417])


def test_a_launch_without_t_kernel():
    @T.prim_func
    def main(Y: T.Tensor((2, 64), "int32")):
        block = T.launch_thread("blockIdx.x", 2)
        tx = T.launch_thread("threadIdx.x", 64)
        Y[block, tx] = (0 - tx) % 4 // 3

    assert_exact(compiled(main)(), (-torch.arange(64) % 4 // 3).expand(2, 64))


def test_threads_that_are_bound_again():
    @T.prim_func
    def main(Y: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=(32, 4)):
            tile = T.alloc_shared((4, 32), "int32")
            x = T.thread_binding(0, 32, thread="threadIdx.x")
            y = T.thread_binding(0, 4, thread="threadIdx.y")
            tile[y, x] = y * 32 + x
            Y[y, x] = tile[3 - y, 31 - x]

    assert compiled(main)().flatten().tolist() == list(range(127, -1, -1))


def scrambled(by_thread):
    layout = T.Fragment((64,), forward_fn=lambda i: (i * 5 % 64, 0))

    @T.prim_func
    def main(Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64, loop_layout=layout):
                Y[i] = T.get_thread_binding() if by_thread else i

    return main


def test_a_loops_layout_that_nothing_could_tell_is_replaced():
    assert compiled(scrambled(False))().tolist() == list(range(64))


def test_tilelangs_pictures_show_our_layouts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = {"tl.layout_visualization_enable": True, "tl.layout_visualization_formats": "svg"}
    with tilelang.transform.PassContext(config=settings):
        artifact = tilelang.lower(matmul((16, 16, 16), threads=64), target=target("gfx942"))
    assert "c inferred layout:\n  Shape: (16, 16) -> (4,)" in capsys.readouterr().out
    assert [path.name for path in tmp_path.rglob("*.svg")] == ["c_layout.svg"]
    assert "mfma.plan" in str(artifact.device_mod)


def with_body(body):
    @T.prim_func
    def main(X: T.Tensor((64, 64), F16), n: T.int32):
        with T.Kernel(1, threads=64):
            T.macro(body)(X, n)

    return main


def sparse(X, n):
    a, b = T.alloc_shared((64, 32), F16), T.alloc_shared((64, 64), F16)
    e, c = T.alloc_shared((64, 4), "int16"), T.alloc_fragment((64, 64), F32)
    T.gemm_sp(a, e, b, c)


def tma(X, n):
    T.tma_copy(T.alloc_shared((64, 64), F16), X)


def dynamic_fragment(X, n):
    T.copy(T.alloc_fragment((n, 64), F16), X[:n, :])


def overlapping_layout(X, n):
    tile = T.alloc_shared((64, 64), F16)
    T.annotate_layout({tile: T.Layout((64, 64), lambda i, j: [i + j])})
    T.copy(X, tile)


def tensor_in_registers(X, n):
    own = T.alloc_local((64,), F16)
    T.clear(own)
    X[0, 0] = T.make_tensor(T.address_of(own[1]), (8,), F16)[n]


def layout_of_a_run_time_shape(X, n):
    tile = T.alloc_shared((n, 64), F16)
    T.annotate_layout({tile: T.Layout((n, 64), lambda i, j: [i, j])})
    T.copy(X[:n, :], tile)


def narrow_sum(X, n):
    x, sums = T.alloc_fragment((64, 64), F16), T.alloc_fragment((64,), "float4_e2m1fn")
    T.copy(X, x)
    T.reduce_sum(x, sums)
    T.copy(sums, X[0, :])


def atomic_of_two_shapes(X, n):
    tile = T.alloc_shared((8, 8), F16)
    T.atomic_add(X[:4, :16], tile)


REFUSED = {
    layout_of_a_run_time_shape: r"layout of tile .* run-time size",
    narrow_sum: r"too narrow to accumulate in",
    atomic_of_two_shapes: r"shape \[8, 8\] into one of shape \[4, 16\]",
    sparse: r"T.gemm_sp .* dense tile and call T.gemm",
    tma: r"T.tma_copy .* use T.copy",
    dynamic_fragment: r"is in registers, but its shape \[n, 64\] .* largest shape",
    overlapping_layout: r"layout of tile is not injective",
    tensor_in_registers: r"is made of an address .* use T.view",
}


@pytest.mark.parametrize("body", REFUSED, ids=lambda body: body.__name__)
def test_what_is_refused(body):
    with pytest.raises(ValueError, match=rf"(?s){REFUSED[body]}.*--> .*test_one_path.py:\d+"):
        compiled(with_body(body), out_idx=None)


def test_a_loops_layout_that_we_cannot_follow_is_refused():
    with pytest.raises(ValueError, match=r"depends on which thread runs each iteration"):
        compiled(scrambled(True))
