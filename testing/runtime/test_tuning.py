import importlib
import math

import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import hip, integers, matmul, product
from tilelang.autotuner import AutoTuner, set_autotune_inputs
from tilelang.profiler import Profiler

from tilelang_mfma import gemm_configs, transform
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.runtime import adapter, executable_of, targets
from tilelang_mfma.runtime.tuning import search
from tilelang_mfma.toolchain.store import CacheWarning


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "local_chips", tuple)
    monkeypatch.setattr(search, "_STORE", search.Store(f"tuning {tmp_path.name}"))
    monkeypatch.chdir(tmp_path)  # TileLang's tuner writes a log here.


@pytest.fixture
def lowered(monkeypatch):
    """The modules that get lowered."""
    seen, lower = [], transform.lower_module
    monkeypatch.setattr(transform, "lower_module", lambda *a: seen.append(a[0]) or lower(*a))
    return seen


def tuned(configs, **options):
    @tilelang.autotune(configs=configs, **options)
    @tilelang.jit(out_idx=[2], target=hip())
    def kernel(M, N, K, block_M=32, block_N=32, block_K=32, threads=64, unused=0):
        assert unused >= 0, "unused must not be negative"
        return matmul(M, N, K, block_M, block_N, block_K, threads, unused=unused)

    return kernel


SLOW = {"block_M": 16, "block_N": 16}
FAST = {"block_M": 64, "block_N": 64, "threads": 256}


def test_ranks_by_estimate_says_so_and_has_no_latency(capsys):
    kernel = tuned([SLOW, FAST])(2048, 2048, 256)
    assert kernel.config == FAST
    assert [trial.config for trial in kernel.tuning.ranking] == [FAST, SLOW]
    assert kernel.tuning.method == "estimated"
    assert math.isnan(kernel.latency)
    assert "not timed" in capsys.readouterr().err
    assert "not timed" in str(kernel.tuning)


def test_drops_have_reasons_and_are_never_compiled(lowered):
    dropped = {
        "LDS": {"block_M": 128, "block_N": 128, "block_K": 256, "threads": 256},
        "it would spill": {"block_M": 256, "block_N": 256, "threads": 64},
        "gives the same code as with unused=0": {"unused": 1},
        "is listed twice": {"unused": 0},
        "must not be negative": {"unused": -1},
    }
    kernel = tuned([{"unused": 0}, *dropped.values()], ref_prog=product)(64, 32, 512)
    assert len(lowered) == 1
    assert kernel.tuning.checked
    for trial, (reason, config) in zip(kernel.tuning.dropped, dropped.items(), strict=True):
        assert trial.config == config
        assert reason in trial.reason


def test_nothing_usable_lists_every_reason():
    with pytest.raises(RuntimeError, match=r"none of the 1 .*\n.*block_K=32: is wrong"):
        tuned([{"block_K": 32}], ref_prog=lambda a, b: product(a, b) + 1)(64, 64, 64)


def test_saved_result_is_reused_and_a_damaged_one_is_named(monkeypatch):
    first = tuned([SLOW, {}])(64, 64, 64).tuning
    with monkeypatch.context() as patch:
        patch.setattr(search.timing, "estimate", None)
        assert tuned([SLOW, {}])(64, 64, 64).tuning == first
    (saved,) = (path for path in search._STORE.path("").iterdir() if path.is_file())
    saved.write_bytes(saved.read_bytes().replace(b"estimated", b"timed"))
    with pytest.warns(CacheWarning, match=f"{saved.name} is damaged"):
        assert tuned([SLOW, {}])(64, 64, 64).tuning == first


def test_a_gpu_times_again_what_was_only_estimated(monkeypatch, lowered):
    """The GPU is pretended: TileLang's tuner runs, on kernels whose timer favours the slow one."""
    configs = [{"block_K": 2048}, SLOW, FAST]
    assert tuned(configs)(2048, 2048, 256).config == FAST

    def milliseconds(profiler, **_):
        return 1.0 if "16x16x32_w1" in profiler.adapter.get_kernel_source() else 2.0

    tuner = importlib.import_module("tilelang.autotuner.tuner")
    with monkeypatch.context() as patch:
        patch.setattr(targets, "local_chips", lambda: ("gfx942",))
        patch.setattr(torch.cuda, "get_device_name", lambda: "AMD Instinct MI300X")
        patch.setattr(tuner, "_init_logger_handlers", lambda: None)
        patch.setattr(Profiler, "do_bench", milliseconds)
        patch.setitem(tilelang.cache._dispatch_map, "tvm_ffi", Uncached())
        for _ in range(2):
            kernel = tuned(configs)(2048, 2048, 256)
            assert (kernel.config, kernel.latency, kernel.tuning.method) == (SLOW, 1.0, "timed")
            assert [trial.cost for trial in kernel.tuning.trials] == [None, 1.0, 2.0]
            patch.setattr(Profiler, "do_bench", None)
    assert tuned(configs)(2048, 2048, 256).tuning.method == "estimated"


class Uncached:
    """TileLang's own cache would need a C compiler for the host."""

    def cached(self, func, out_idx, **options):
        return tilelang.JITKernel(func, out_idx, **options)


def test_dynamic_shapes_need_example_inputs():
    with pytest.raises(ValueError, match="set_autotune_inputs"):
        tuned([SLOW])(T.dynamic("M"), 32, 64)
    a, b = integers(40, 64), integers(32, 64)
    with set_autotune_inputs(a, b):
        kernel = tuned([SLOW], ref_prog=product)(T.dynamic("M"), 32, 64)
    assert torch.equal(kernel(a[:7], b), product(a[:7], b))


def test_a_given_knob_skips_tuning():
    kernel = tuned([SLOW, FAST])(64, 64, 64, block_M=32, block_N=32)
    assert executable_of(kernel).launches()[0].grid == (2, 2, 1)


def test_autotuner_class_with_our_candidates():
    def kernel(block_M, block_N, block_K, threads, num_stages):
        return matmul(8, 16, 32, block_M, block_N, block_K, threads)

    tuner = AutoTuner.from_kernel(kernel, gemm_configs(8, 16, 32))
    result = tuner.set_compile_args([2], hip()).set_profile_args(ref_prog=product).run()
    assert isinstance(result.kernel.adapter, adapter.SimulatorAdapter)
    assert (result.config["block_M"], result.config["block_N"]) == (16, 16)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "size"), [("float16", 2), ("float32", 4), ("int8", 1)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 8192, 7168), (4096, 4096, 4096), (100, 72, 40)])
def test_candidates_fit_the_problem_and_the_chip(arch, dtype, size, shape):
    configs = gemm_configs(*shape, dtype, arch)
    assert 1 <= len(configs) == len({str(config) for config in configs}) <= 36
    for config in configs:
        m, n, k = tile = [config[f"block_{axis}"] for axis in "MNK"]
        assert (m + n) * k * size <= ARCHS[arch].lds_bytes
        assert all(side == 16 or side < 2 * whole for side, whole in zip(tile, shape, strict=True))


def test_candidates_follow_the_shape():
    large, decode = gemm_configs(8192, 8192, 8192)[0], gemm_configs(4, 8192, 8192)[0]
    assert large["block_M"] * large["block_N"] >= 128 * 256
    assert (decode["block_M"], decode["block_N"]) == (16, 32)
    with pytest.raises(ValueError, match="a typical one"):
        gemm_configs(T.dynamic("M"), 64, 64)
