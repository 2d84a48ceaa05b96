"""Reports and estimates touch only what their workgroups do, and change no tensor."""

import ctypes
import functools
import json
import mmap
import tracemalloc

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import compiled, integers, matmul, target

from tilelang_mfma import ops, report, sim
from tilelang_mfma.ops.launching import call_of
from tilelang_mfma.runtime import executable_of, memories, targets
from tilelang_mfma.runtime.tuning import search

ROWS, WIDTH = 1 << 22, 1024
"""Of float32, which makes 16 GiB. Mapping more would not work under a limit on address space."""
_MAP_NORESERVE = 0x4000


class Huge:
    """A tensor that takes no memory, and knows how much of it has been read or written."""

    def __init__(self, memory):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.tensor = torch.frombuffer(memory, dtype=torch.float32).view(ROWS, WIDTH)

    def touched_bytes(self):
        pages = np.zeros(self.tensor.nbytes // mmap.PAGESIZE, np.uint8)
        words = self.tensor.data_ptr(), self.tensor.nbytes, pages.ctypes.data
        assert not ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, words))
        return np.count_nonzero(pages & 1) * mmap.PAGESIZE


@pytest.fixture(scope="module")
def mapping():
    return mmap.mmap(-1, 4 * ROWS * WIDTH, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


@pytest.fixture
def huge(mapping):
    yield Huge(mapping)
    mapping.madvise(mmap.MADV_DONTNEED)


def appending():
    @T.prim_func
    def append(Cache: T.Tensor((ROWS, WIDTH), "float32"), At: T.Tensor((8,), "int64")):
        with T.Kernel(8, threads=256) as row:
            for j in T.Parallel(WIDTH):
                Cache[At[row], j] += 1

    return append


def places():
    return torch.arange(8) * (ROWS // 8) + 5


def faults(*arguments):
    facts = json.loads(report(*arguments).json())
    assert facts["microseconds"] > 0
    return [fault for kernel in facts["kernels"] for fault in kernel["sample"]["faults"]]


def results(kernel, inputs):
    """Runs a whole call in a sandbox, and gives the floats of its last launch's tensors by name."""
    for launch in executable_of(kernel).sandboxed_launches(inputs):
        launch.run()
    return {arg.name: arg.contents().view(np.float32).tolist() for arg in launch.args}


def test_a_few_rows_of_a_huge_cache_are_written(huge):
    assert not faults(compiled(appending(), out_idx=None), [huge.tensor, places()])
    assert 0 < huge.touched_bytes() <= 8 * 4 * WIDTH
    assert not huge.tensor[places()].any()


@pytest.mark.parametrize("step", [1, ROWS // 16])
def test_a_small_view_of_a_huge_tensor(huge, step):
    weight = huge.tensor.view(torch.float16)[::step][:16, :64]
    assert not faults(ops.linear, [torch.ones(4, 64).half(), weight])
    assert 0 < huge.touched_bytes() <= 16 * mmap.PAGESIZE


def test_made_up_inputs_outputs_and_workspaces_take_no_memory():
    shape = 1 << 20, WIDTH  # 4 GiB.

    @T.prim_func
    def main(A: T.Tensor(shape, "float32"), B: T.Tensor(shape, "float32")):
        between = T.alloc_global(shape, "float32")
        with T.Kernel(2, threads=64) as row:
            T.copy(A[row, :], between[row, :])
        with T.Kernel(2, threads=64) as row:
            T.copy(between[row, :], B[row, :])

    kernel = compiled(main)
    tracemalloc.start()  # It counts NumPy's arrays, touched or not.
    try:
        assert not faults(kernel)
        assert tracemalloc.get_traced_memory()[1] < 1 << 30
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [1 << 22, T.dynamic("rows")], ids=["static", "dynamic"])
def test_a_workspace_may_have_over_two_billion_elements(rows):
    @T.prim_func
    def main(X: T.Tensor((rows,), "float32")):
        between = T.alloc_global((rows, 1024), "float32")
        with T.Kernel(rows, threads=64) as row:
            for j in T.Parallel(1024):
                between[row, j] = X[row]
        with T.Kernel(rows, threads=64) as row:
            X[row] = between[row, 1023]

    executable = executable_of(compiled(main, out_idx=None))
    for launch in executable.sandboxed_launches([torch.empty(1 << 22, device="meta")]):
        assert launch.sample([(1 << 22) - 1]).traffic.sizes["between"] == 4 << 32


def test_an_operator_that_is_held_back_does_not_clear_its_result(huge, monkeypatch):
    q = torch.ones(4, 1, 16).half()
    outputs = huge.tensor.view(torch.float16), huge.tensor
    monkeypatch.setattr("tilelang_mfma.ops.prefill._results", lambda *_: outputs)
    monkeypatch.setattr("tilelang_mfma.ops.attention_forward.launch", None)
    with pytest.raises(TypeError, match="not callable"):
        call_of(functools.partial(ops.attention, cu_seqlens_q=torch.tensor([0, 3])), [q] * 3)
    assert huge.touched_bytes() == 0


def test_the_tuner_estimates_on_the_users_own_inputs(huge, monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "local_chips", tuple)
    monkeypatch.setattr(search, "_STORE", search.Store(f"tuning {tmp_path.name}"))
    monkeypatch.chdir(tmp_path)  # TileLang's tuner writes a log here.

    @tilelang.autotune(configs=[{"unused": 0}], supply_prog=lambda _: [huge.tensor, places()])
    @tilelang.jit(target=target("gfx942"))
    def tuned(unused=None):
        return appending()

    assert tuned().tuning.best.microseconds > 0
    assert 0 < huge.touched_bytes() <= 8 * 4 * WIDTH
    assert not huge.tensor[places()].any()


def test_inputs_are_never_written_so_an_interruption_leaves_them_unchanged(huge, monkeypatch):
    cache, launch = huge.tensor, sim.launch

    def interrupted(*arguments, **options):
        launch(*arguments, **options)
        assert not cache[places()].any()
        raise KeyboardInterrupt

    monkeypatch.setattr(sim, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report(compiled(appending(), out_idx=None), [cache, places()])
    assert not cache[places()].any()


def test_inputs_that_overlap_see_each_others_writes():
    @T.prim_func
    def main(
        A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32"), C: T.Tensor((64,), "float32")
    ):
        with T.Kernel(1, threads=64):
            T.fill(A, 7)
        with T.Kernel(1, threads=64):
            T.copy(B, C)

    whole = np.ones(96, np.float32)
    inputs = [torch.from_numpy(whole[:64]), torch.from_numpy(whole[32:])]  # In two storages.
    assert results(compiled(main), inputs)["C"] == [7] * 32 + [1] * 32
    assert whole.tolist() == [1] * 96


def test_an_input_that_a_call_would_copy_keeps_its_old_values():
    @T.prim_func
    def mirror(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((256,), "float32")
            T.copy(X, x)
            for i in T.Parallel(256):
                Y[i] = x[255 - i]

    x = torch.arange(256.0)
    found = results(compiled(mirror, out_idx=None), [x, x])
    assert (found["X"], found["Y"]) == (list(range(256)), list(range(255, -1, -1)))
    assert x.tolist() == list(range(256))


def test_tensors_behind_a_table_of_pointers_are_left_unchanged():
    @T.prim_func
    def main(Table: T.Tensor((1,), T.ptr), C: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            Row = T.make_tensor(Table[0], (64,), "float32")
            for i in T.Parallel(64):
                Row[i] += 1
                C[i] = Row[i]

    row = torch.ones(64)
    assert results(compiled(main), [torch.tensor([row.data_ptr()])])["C"] == [2] * 64
    assert row.tolist() == [1] * 64


def test_only_what_is_read_is_fetched_from_a_gpu(gpu, monkeypatch):
    fetched, gather = [], memories._gather
    monkeypatch.setattr(memories, "_gather", lambda *a: fetched.append(gather(*a)) or fetched[-1])
    kernel = compiled(matmul((16, 16, 16), (1024, 16, 16), threads=64))
    a, b = integers((1024, 16)), integers((16, 16))
    with gpu.several_devices():
        (launch,) = executable_of(kernel).sandboxed_launches([a.cuda(), b.cuda()])
        launch.sample([(0, 3)])
    (c,) = (arg.contents().view(np.float32) for arg in launch.args if arg.name == "C")
    assert c.reshape(1024, 16)[48:64].tolist() == (a[48:64].float() @ b.float()).tolist()
    assert sum(part.size for part in fetched) == 2 * b.nbytes
