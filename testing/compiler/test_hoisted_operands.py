"""What a loop keeps in registers: a hoisted A, and a large tile's accumulators."""

import pytest
import tilelang.language as T
from gemm_kit import assembly_of, assert_exact, check_matmul, compiled, integers, plan_of

from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import count

pytestmark = pytest.mark.parametrize("chip", ["gfx942", "gfx950"])


@pytest.mark.parametrize(("doubled", "dataflow"), [(False, "RS"), (True, "SS")])
def test_a_is_hoisted_unless_the_loop_changes_it(chip, doubled, dataflow):
    @T.prim_func
    def main(
        A: T.Tensor((64, 32), "float16"),
        B: T.Tensor((128, 32), "float16"),
        iterations: T.int32,
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.clear(c)
            for k in T.Pipelined(iterations, num_stages=2):
                T.copy(B[k * 32, 0], b)
                T.gemm_v2(a, b, c, policy=T.GemmWarpPolicy.FullRow)
                if doubled:
                    for i, j in T.Parallel(64, 32):
                        a[i, j] *= 2
            T.copy(c, C)

    a, b, kernel = integers((64, 32)), integers((128, 32)), compiled(main, chip)
    for iterations in (0, 1, 4):
        tiles = (b.double().view(4, 32, 32)[k] * (1 + doubled) ** k for k in range(iterations))
        assert_exact(kernel(a, b, iterations), a.double() @ sum(tiles, b.double()[:32] * 0))
    assert plan_of(kernel)["gemms"][0]["dataflow"] == dataflow


def test_four_waves_accumulate_in_agprs_with_no_moves(chip):
    kernel = check_matmul(chip, (256, 256, 64), (256, 256, 448), tb=True, stages=2, threads=256)
    run = executable_of(kernel).launches()[0].sample(sanitize=False)
    first, last = count(run).lines
    loop = "\n".join(assembly_of(kernel).splitlines()[first - 1 : last])
    assert run.kernel.resources.scratch_bytes == 0
    assert " a[" in loop and "v_accvgpr" not in loop
