"""`T.use_swizzle` visits every tile once, and keeps each XCD's tiles together."""

import re
from functools import partial

import pytest
import tilelang
import tilelang.language as T
import torch

from tilelang_mfma import toolchain

XCDS = 8


def recorder(grid=None, panel=2, order="row", chip="gfx942"):
    """A kernel that writes, for each tile, the place in the launch of the workgroup that has it."""
    nz, ny, nx = grid or (T.dynamic(name) for name in ("nz", "ny", "nx"))

    def launched(axis):
        return T.call_extern("int32", f"__builtin_amdgcn_workgroup_id_{axis}")

    @T.prim_func
    def main(Places: T.Tensor((nz, ny, nx), "int32")):
        with T.Kernel(nx, ny, nz, threads=64) as (x, y, z):
            early = T.alloc_var("int32", init=x)
            T.use_swizzle(panel, order)
            if T.get_thread_binding() == 0:
                Places[z, y, early] = launched("x") + nx * (launched("y") + ny * launched("z"))

    return tilelang.compile(main, target={"kind": "hip", "mcpu": chip})


def places(kernel, grid):
    result = torch.full(grid, -1, dtype=torch.int32)
    kernel(result)
    assert result.flatten().sort().values.tolist() == list(range(result.numel())), grid
    return result


def patch(places, xcd):
    """The extent of an XCD's tiles along z, y and x."""
    tiles = (places % XCDS == xcd).nonzero()
    return (tiles.amax(0) - tiles.amin(0) + 1).tolist()


@pytest.mark.parametrize(("panel", "order"), [(3, "row"), (10**9, "column")])
def test_every_grid_is_covered_once(panel, order):
    kernel = recorder(panel=panel, order=order)
    grids = [(1, 1, 1), (1, 1, 9), (1, 9, 1), (9, 1, 1), (1, 2, 3), (3, 5, 7), (2, 13, 11)]
    for grid in [*grids, (4, 3, 3), (8, 2, 5), (1, 17, 19)]:
        places(kernel, grid)


@pytest.mark.parametrize(
    ("grid", "extent"), [((1, 16, 16), [1, 4, 8]), ((1, 4, 32), [1, 4, 4]), ((2, 8, 8), [1, 4, 4])]
)
def test_each_xcd_gets_a_patch(grid, extent):
    found = places(recorder(grid, panel=10), grid)
    assert [patch(found, xcd) for xcd in range(XCDS)] == [extent] * XCDS


@pytest.mark.parametrize("order", ["row", "column"])
def test_one_die_is_walked_panel_by_panel(order):
    walk = torch.tensor([[0, 2, 4], [1, 3, 5], [10, 8, 6], [11, 9, 7], [12, 13, 14]])
    walk = walk if order == "row" else walk.T
    grid = (1, *walk.shape)
    assert places(recorder(grid, 2, order, "gfx90a"), grid)[0].tolist() == walk.tolist()


def test_no_vector_unit_divides():
    assembly = toolchain.build(recorder().get_kernel_source(), "gfx942").assembly
    assert "s_flbit" in assembly
    assert not re.findall(r"v_(rcp|cvt|readfirstlane|mul_hi)", assembly)


@pytest.mark.parametrize(
    ("panel", "order", "named"), [(0, "row", "panel_size=0"), (2, "mlx", "MLX")]
)
def test_bad_requests_are_refused(panel, order, named):
    with pytest.raises(ValueError, match=named):
        recorder((1, 2, 2), panel, order)


@pytest.mark.parametrize(("rising", "grid"), [(True, (41, 8)), (False, (41, 8)), (True, (3, 107))])
def test_the_workgroups_with_most_iterations_start_first(rising, grid):
    ny, nx = grid

    def launched(axis):
        return T.call_extern("int32", f"__builtin_amdgcn_workgroup_id_{axis}")

    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), Places: T.Tensor((1, ny, nx), "int32")):
        with T.Kernel(nx, ny, threads=64) as (x, y):
            a, c = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            for _ in T.serial((x if rising else nx - 1 - x) * 4 // nx):
                T.gemm_v2(a, a, c, clear_accum=True)
            if T.get_thread_binding() == 0:
                Places[0, y, x] = launched("x") + nx * launched("y")

    kernel = tilelang.compile(main, target={"kind": "hip", "mcpu": "gfx942"})
    found = places(partial(kernel, torch.ones(16, 16).half()), (1, *grid))[0].float().mean(0)
    assert found.diff().sign().unique().tolist() == [-1 if rising else 1]
