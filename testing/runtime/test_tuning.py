import importlib
import math

import pytest
import tilelang
import tilelang.language as T
import torch
from runtime_kernels import add_constant, hip, integers, matmul, product
from tilelang.autotuner import AutoTuner, set_autotune_inputs
from tilelang.profiler import Profiler

from benchmarks.workloads.decode_gemm import decode_gemm
from tilelang_mfma import gemm_configs
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.runtime import adapter, executable_of, targets, tuning
from tilelang_mfma.runtime.tuning import Trial, search
from tilelang_mfma.seams import passes
from tilelang_mfma.sim.timing import time_launch
from tilelang_mfma.toolchain.store import CacheWarning


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "local_chips", tuple)
    monkeypatch.setattr(search, "_STORE", search.Store(f"tuning {tmp_path.name}"))
    monkeypatch.chdir(tmp_path)  # TileLang's tuner writes a log here.


@pytest.fixture
def lowered(monkeypatch):
    """The modules that get lowered."""
    seen, lower = [], passes.lower_module
    monkeypatch.setattr(passes, "lower_module", lambda *a: seen.append(a[0]) or lower(*a))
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
    (launch,) = executable_of(kernel).launches()
    best = kernel.tuning.best
    assert best.microseconds == time_launch(launch.sample, launch.grid).microseconds
    assert best.cost == pytest.approx(best.microseconds * ARCHS["gfx942"].peak_ghz * 1000)
    assert f"estimated at {best.microseconds:.2f} us, not timed" in capsys.readouterr().err
    assert "estimate, not timed" in str(kernel.tuning)


def tune(function, configs, **options):
    tuner = AutoTuner.from_kernel(function, configs).set_compile_args([-1], hip())
    return tuner.set_profile_args(**options).run().kernel.tuning


def test_every_launch_of_a_call_counts():
    def copy(launches):
        @T.prim_func
        def copy(A: T.Tensor((128,), "float32"), B: T.Tensor((128,), "float32")):
            for part in T.serial(launches):
                with T.Kernel(2 // launches, threads=64) as x:
                    for i in T.Parallel(64):
                        B[(part + x) * 64 + i] = A[(part + x) * 64 + i]

        return copy

    two, one = tune(copy, [{"launches": 2}, {"launches": 1}]).trials
    assert two.microseconds == pytest.approx(2 * one.microseconds, rel=0.1)


def test_stages_are_candidates_for_as_long_as_they_change_the_code():
    def decode(num_stages):
        return decode_gemm(16, 8192, 8192, num_stages=num_stages)

    found = tune(decode, [{"num_stages": stages} for stages in (2, 3, 4, 1)])
    assert len(found.ranking) == 3
    assert found.trials[-1].reason == "gives the same code as with num_stages=2"


def steered(threads=256, schedule=None, occupancy=None):
    @T.prim_func
    def matmul(
        A: T.Tensor((64, 512), "float16"),
        B: T.Tensor((64, 512), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            T.annotate_occupancy(occupancy)
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2, annotations={"schedule": schedule}):
                T.copy(A[0, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    return matmul


def test_the_schedule_is_a_knob(lowered):
    names = None, "interleaved", "alternating", "compiler", "ping-pong", "fastest"
    found = tune(steered, [{"schedule": name} for name in names], ref_prog=product)
    _, picked, alternating, compiler, ping_pong, unknown = found.trials
    assert picked.reason == "gives the same code as with schedule=None"
    assert "cannot have the ping-pong schedule" in ping_pong.reason
    assert "threads=512" in ping_pong.reason
    assert "the schedule is 'fastest'" in unknown.reason
    assert len({found.trials[0].cost, alternating.cost, compiler.cost} - {None}) == 3
    assert len(lowered) == 3 and found.checked


def test_the_occupancy_is_a_knob_of_a_decorated_kernel():
    configs = [{"occupancy": count} for count in (None, 1, 4, 5, 64, 0)]
    jitted = tilelang.jit(out_idx=[2], target=hip())(steered)
    found = tilelang.autotune(configs=configs, ref_prog=product)(jitted)().tuning
    assert [trial.reason for trial in found.trials[:3]] == [None] * 3 and found.checked
    lds, slots, none = (trial.reason for trial in found.trials[3:])
    assert "an occupancy of 5" in lds and "16384 bytes of LDS" in lds
    assert "wave slots for 8" in slots
    assert "the occupancy is 0" in none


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


def saved_record():
    (path,) = (path for path in search._STORE.path("").iterdir() if path.is_file())
    return path


def off_by(distance):
    return lambda a, b: product(a, b) + distance


def refuse(outputs, expected):
    raise AssertionError("not to my taste")


def test_a_saved_result_is_checked_again_and_survives_a_failure(monkeypatch):
    first = tuned([SLOW, {}], ref_prog=product)(32, 32, 64).tuning
    record = saved_record().read_bytes()
    monkeypatch.setattr(search, "time_call", None)
    for options in (
        {"ref_prog": off_by(100)},
        {"ref_prog": off_by(0.005), "atol": 1e-4, "rtol": 0},
        {"ref_prog": product, "manual_check_prog": refuse},
    ):
        with pytest.raises(RuntimeError, match=r"none of the 2 .*\n.*is wrong.*\n.*is wrong"):
            tuned([SLOW, {}], **options)(32, 32, 64)
    assert saved_record().read_bytes() == record
    assert first.checked
    assert tuned([SLOW, {}], ref_prog=off_by(0.005))(32, 32, 64).tuning == first
    assert not tuned([SLOW, {}])(32, 32, 64).tuning.checked


def test_a_winner_in_memory_is_checked_again_only_when_the_check_changes():
    calls = []
    function = tuned([{}], ref_prog=lambda a, b: calls.append(a) or product(a, b))
    assert function(32, 32, 64) is function(32, 32, 64)
    assert len(calls) == 1
    function.ref_prog = off_by(100)
    with pytest.raises(RuntimeError, match="is wrong"):
        function(32, 32, 64)
    function.atol = 101
    assert function(32, 32, 64).tuning.checked


def test_each_reference_gets_the_best_candidate_that_passes_it():
    configs = [{"constant": 1}, {"constant": 50}]
    for config in (*configs, *configs):
        found = tune(add_constant, configs, ref_prog=lambda a, c=config: a + c["constant"])
        assert (found.best.config, found.checked) == (config, True)


def test_a_saved_timing_is_checked_again(monkeypatch):
    """The timer is pretended, and the kernels are simulated."""
    timed = []

    def timer(configs):
        timed.extend(configs)
        return [Trial(config, 1.0) for config in configs]

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "AMD Instinct MI300X")
    monkeypatch.setattr(tuning, "Search", lambda **o: search.Search(**o | {"timer": timer}))
    for _ in range(2):
        kernel = tuned([{}], ref_prog=product)(32, 32, 64)
        assert (kernel.latency, kernel.tuning.checked) == (1.0, True)
        with pytest.raises(RuntimeError, match="is wrong"):
            tuned([{}], ref_prog=off_by(100))(32, 32, 64)
    assert timed == [{}]


def test_saved_result_is_reused_and_a_damaged_one_is_named(monkeypatch):
    first = tuned([SLOW, {}])(64, 64, 64).tuning
    with monkeypatch.context() as patch:
        patch.setattr(search, "time_call", None)
        assert tuned([SLOW, {}])(64, 64, 64).tuning == first
    saved = saved_record()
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
