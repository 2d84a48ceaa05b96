import numpy as np
import pytest
from gemm_kit import target
from matplotlib.image import imread
from tilelang import tvm

from examples.plot_layout import fragment_mfma_load_a
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter
from tilelang_mfma.layout.tir import evaluate


def places(fragment):
    """The thread and the register of each replica, row and column."""
    shape = [int(n) for n in (fragment.replicate_size, *fragment.get_input_shape())]
    grid = dict(zip(fragment.get_forward_vars(), np.indices(shape), strict=True))
    return evaluate(fragment.thread, grid), evaluate(fragment.index[0], grid)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("rows", "steps", "down", "across"), [(2, 2, 2, 2), (3, 4, 4, 2)])
def test_repeating_and_replicating_gives_the_emitters_block(chip, rows, steps, down, across):
    block = fragment_mfma_load_a.layouts(target(chip), rows, steps, down, across)["block"]
    emitter = MatrixCoreIntrinEmitter(
        block_row_warps=down,
        block_col_warps=across,
        warp_row_tiles=16 * rows,
        chunk=16 * steps,
        target=target(chip),
    )
    a = tvm.tirx.decl_buffer((16 * rows * down, 16 * steps), "float16")
    threads, registers = places(block)
    own_threads, own_registers = places(emitter.make_mfma_load_layout(a, "A"))
    assert threads.shape == (across, *map(int, a.shape))
    np.testing.assert_array_equal(np.sort(threads, axis=0), np.sort(own_threads, axis=0))
    np.testing.assert_array_equal(registers, own_registers)


def test_draws_three_pictures(tmp_path):
    fragment_mfma_load_a.main(tmp_path / "new folder", target("gfx942"))
    for name in ("instruction", "wave", "block"):
        assert imread(tmp_path / "new folder" / f"mfma_load_a_{name}.png").std() > 0.05
