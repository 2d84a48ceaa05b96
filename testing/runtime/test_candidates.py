"""The tiles that are listed. Times are estimates, and are only compared with one another."""

import pytest
import tilelang
import tilelang.language as T
from runtime_kernels import hip
from tvm.target import Target

from benchmarks.workloads.decode_gemm import decode_gemm
from examples.gemm import matmul
from examples.split_k import split_k
from tilelang_mfma import gemm_configs
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.runtime.tuning.tiles import GemmTile, TileRanges, TileSpace
from tilelang_mfma.seams import passes
from tilelang_mfma.sim.timing import time_launch

KEYS = ["block_M", "block_N", "block_K", "threads", "num_stages"]


def microseconds(function):
    kernel = tilelang.compile(function, target=hip(), execution_backend="simulator")
    (launch,) = executable_of(kernel).launches()
    return time_launch(launch.sample, launch.grid).microseconds


def is_plain(config):
    return all(size.bit_count() == 1 for size in (config["block_M"], config["block_N"]))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "size"), [("float16", 2), ("float32", 4), ("int8", 1)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 8192, 7168), (4096, 4096, 4096), (100, 72, 40)])
def test_candidates_fit_the_problem_and_the_chip(arch, dtype, size, shape):
    configs = gemm_configs(*shape, dtype, arch)
    assert 1 <= len(configs) == len({str(config) for config in configs}) <= 36
    assert any(map(is_plain, configs))
    for config in configs:
        assert list(config) == KEYS
        m, n, k = tile = [config[f"block_{axis}"] for axis in "MNK"]
        assert (m + n) * k * size <= ARCHS[arch].lds_bytes
        assert m * n <= 256 * config["threads"]
        assert all(side == 16 or side < 2 * whole for side, whole in zip(tile, shape, strict=True))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3", "float6_e2m3fn", "float4_e2m1fn"])
def test_every_width_gets_whole_instructions_along_k(arch, dtype):
    assert {config["block_K"] % 16 for config in gemm_configs(16, 512, 4096, dtype, arch)} == {0}


def halves(arch, *sizes):
    return TileSpace(ARCHS[arch], sizes, loaded=(2, 2), in_lds=(2, 2))


@pytest.mark.parametrize(
    ("arch", "tile", "k", "is_direct", "distance"),
    [
        ("gfx942", GemmTile(32, 32, 64, 256, 4), 4096, False, 3),
        ("gfx942", GemmTile(32, 32, 64, 256, 4), 512, False, 2),  # Few iterations.
        ("gfx942", GemmTile(16, 16, 512, 128, 3), 8192, False, 1),  # Few registers.
        ("gfx942", GemmTile(96, 96, 64, 256, 3), 4096, False, 1),  # A long iteration.
        ("gfx950", GemmTile(96, 96, 64, 256, 3), 4096, True, 2),
    ],
)
def test_a_tiles_footprint_is_what_the_planner_gives_it(arch, tile, k, is_direct, distance):
    function = matmul(tile.m, tile.n, k, *tile[:3], tile.stages, tile.threads)
    with Target(hip(arch)) as target:
        _, (plan,) = passes.plans_of(function, target)
    (loop,) = (node for node in plan.nodes if isinstance(node, Pipeline))
    planned = {(c.direct, loop.buffers - 1 if c.direct else c.ahead) for c in loop.copies}
    assert (
        planned == {halves(arch, tile.m, tile.n, k).footprint(tile)[:2]} == {(is_direct, distance)}
    )


def test_only_tiles_that_fit_are_listed():
    ranges = TileRanges([128, 512], [128], [64, 128], [256], lambda tile: tile.k // 32, [1, 4])
    assert list(halves("gfx942", 512, 512, 512).tiles(ranges)) == [
        (128, 128, 64, 256, 2, 1),
        (128, 128, 64, 256, 2, 4),
        (128, 128, 128, 256, 4, 1),  # All of LDS, and too deep for a split.
    ]
    # Four buffers of 64 KiB do not fit, and two of 80 KiB just do.
    listed = halves("gfx950", 512, 512, 128).tiles(ranges)
    assert [tile[:3] for tile in listed] == [(128, 128, 64), (512, 128, 64)]


def test_no_candidate_has_a_stage_that_the_planner_would_not_use():
    shape = (4, 8192, 7168)
    deep = [c for c in gemm_configs(*shape, arch="gfx942") if c["num_stages"] > 2]
    footprints = [halves("gfx942", *shape).footprint(GemmTile(*c.values())) for c in deep]
    assert deep and [f.distance for f in footprints] == [c["num_stages"] - 1 for c in deep]


def test_candidates_follow_the_shape():
    large, decode = gemm_configs(8192, 8192, 8192)[0], gemm_configs(4, 8192, 8192)[0]
    assert large["block_M"] * large["block_N"] >= 128 * 256
    assert (decode["block_M"], decode["block_N"]) == (16, 32)


def test_a_skinny_gemm_is_offered_a_match_for_a_deep_pipeline_on_one_wave():
    shape = (4, 7168, 2048, "bfloat16")
    known = microseconds(decode_gemm(*shape, block_N=16, block_K=128, threads=64, num_stages=4))
    deep = (config for config in gemm_configs(*shape) if config["num_stages"] == 4)
    functions = (decode_gemm(*shape, **{key: config[key] for key in KEYS[1:]}) for config in deep)
    assert any(microseconds(function) <= 1.03 * known for function in functions)


def test_a_tile_that_fills_the_chip_beats_the_powers_of_two():
    shape = (1536, 1824, 1024)  # 16 x 19 tiles of 96 x 96, for 304 compute units.
    configs = gemm_configs(*shape)
    plain = next(filter(is_plain, configs))
    assert (configs[0]["block_M"], configs[0]["block_N"]) == (96, 96)
    assert microseconds(matmul(*shape, **configs[0])) < microseconds(matmul(*shape, **plain))


def test_k_is_split_on_request_where_the_chip_would_idle():
    def estimate(config):
        return microseconds(split_k(*shape, config["split_k"], *(config[key] for key in KEYS[:3])))

    shape = (128, 128, 16384)
    configs = gemm_configs(*shape, split_k=True)
    assert all(list(config) == [*KEYS, "split_k"] for config in configs)
    whole = next(config for config in configs if config["split_k"] == 1)
    assert estimate(configs[0]) < estimate(whole)
    assert gemm_configs(8192, 8192, 1024, split_k=True)[0]["split_k"] == 1
    assert {config["split_k"] for config in gemm_configs(16, 16, 32, split_k=True)} == {1}


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="a typical one"):
        gemm_configs(T.dynamic("M"), 64, 64)
    with pytest.raises(ValueError, match="split_k is 4: give True"):
        gemm_configs(64, 64, 64, split_k=4)
