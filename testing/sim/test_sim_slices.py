"""A slice takes the branches that the whole kernel takes, and finds the same addresses."""

import pytest
import tilelang.language as T
import torch
from gemm_kit import compiled, matmul

from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim import Criterion

CHIPS = ("gfx90a", "gfx942", "gfx950")


def ragged_gemm():
    return matmul((64, 64, 32), (150, 100, 200), tb=True, stages=2), None


def gather_through_lds():
    """Its row numbers pass through LDS, and its loop's length comes from a tensor."""

    @T.prim_func
    def main(
        Rows: T.Tensor((6, 32), "int32"),
        Steps: T.Tensor((6,), "int32"),
        A: T.Tensor((100, 512), "float16"),
        C: T.Tensor((6, 32, 32), "float32"),
    ):
        with T.Kernel(6, threads=128) as block:
            rows, a = T.alloc_shared((32,), "int32"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.copy(Rows[block, :], rows)
            T.clear(c)
            for k in T.serial(Steps[block]):
                for i, j in T.Parallel(32, 32):
                    a[i, j] = A[rows[31 - i], k * 32 + j]
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C[block, :, :])

    rows, steps = torch.randint(-20, 120, (6, 32)).int(), torch.tensor([3, 0, 16, 1, 7, 2]).int()
    return main, [rows, steps, torch.zeros(100, 512).half(), torch.zeros(6, 32, 32)]


def merged_under_a_mask():
    """Lanes that skip a branch keep an older value, which then steers their loop."""

    @T.prim_func
    def main(Extra: T.Tensor((4, 64), "int32"), Out: T.Tensor((4, 32, 64), "float32")):
        with T.Kernel(4, threads=64) as block:
            lane, count = T.get_thread_binding(), T.alloc_var("int32")
            count = lane // 4 + block
            if lane % 3 == 0:
                count = Extra[block, lane]
            for step in T.serial(count):
                Out[block, step, lane] += 1

    return main, [torch.randint(0, 8, (4, 64)).int(), torch.zeros(4, 32, 64)]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("make", [ragged_gemm, gather_through_lds, merged_under_a_mask])
def test_a_slice_agrees_with_the_whole_kernel(make, chip):
    torch.manual_seed(0)
    function, inputs = make()
    (launch,) = executable_of(compiled(function, chip, out_idx=None)).launches(inputs)
    before = [each.clone() for each in inputs or ()]
    branches, addresses = (launch.sample(None, only=criterion) for criterion in Criterion)
    assert all(map(torch.equal, before, inputs or ()))

    whole = launch.sample(None, sanitize=False)
    assert addresses.traffic.moved == whole.traffic.moved
    for index, instruction in enumerate(launch.kernel.instructions):
        if instruction.mnemonic.startswith("v_mfma"):
            assert branches.executed[index] == whole.executed[index]
    assert branches.work == pytest.approx(whole.work, rel=0.3)
    assert sum(branches.work) == branches.instructions > branches.cost


def test_a_gemms_branches_depend_on_no_tensor_and_cost_little():
    function = matmul((128, 128, 64), (256, 256, 4096), tb=True, stages=2)
    (launch,) = executable_of(compiled(function)).launches()
    branches = launch.sample(None, only=Criterion.BRANCHES)
    assert branches.traffic.steering == set()
    assert branches.cost < branches.instructions / 10


def test_only_the_tensor_that_bounds_a_loop_steers_it():
    function, inputs = gather_through_lds()
    (launch,) = executable_of(compiled(function, out_idx=None)).launches(inputs)
    assert launch.sample(None, only=Criterion.BRANCHES).traffic.steering == {"Steps"}
