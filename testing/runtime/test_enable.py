"""`enable()`, `disable()`, targets, and the caches between them."""

import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import warnings
from types import SimpleNamespace

import pytest
import tilelang
import tilelang.language as T
import tilelang.rocm.language
import torch
from runtime_kernels import add_constant, hip, integers, matmul, product
from tilelang.backend import module as backends
from tilelang.backend.target import determine_target
from tilelang.tileop.gemm import registry

import tilelang_mfma
from tilelang_mfma import tileop, toolchain
from tilelang_mfma.arch import GFX942
from tilelang_mfma.runtime import adapter, executable, executable_of, gpu, targets
from tilelang_mfma.seams import backend, passes
from tilelang_mfma.seams.patches import SeamError
from tilelang_mfma.seams.stages import watching

JIT = importlib.import_module("tilelang.jit")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(targets, "local_chips", tuple)
    monkeypatch.setattr(targets, "has_gpu", lambda: False)


def state():
    return (
        hasattr(T, "gemm_v2"),
        hasattr(tilelang.rocm.language, "gemm_v2"),
        registry._GEMM_IMPLS.copy(),
        backends._BACKENDS.copy(),
        dict(vars(tilelang.JITKernel)),
        dict(vars(JIT.JITImpl)),
        JIT._compile_in_process,
    )


def test_disable_undoes_any_number_of_enables():
    tilelang_mfma.disable()
    stock = state()
    assert stock[:2] == (False, False)
    tilelang_mfma.enable()
    tilelang_mfma.enable("gfx950")
    assert T.gemm_v2 is tilelang.rocm.language.gemm_v2
    target = determine_target("hip", return_object=True)
    assert registry.resolve_gemm_impl("rocm.mfma", target) is tileop.GemmMFMA
    tilelang_mfma.disable()
    tilelang_mfma.disable()
    assert state() == stock


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [
        (registry, "_GEMM_IMPLS", None),
        (JIT, "_compile_in_process", None),
        (tilelang.JITKernel, "_set_adapter", lambda self, renamed: None),
    ],
)
def test_a_moved_seam_is_named_and_nothing_stays_installed(monkeypatch, owner, name, changed):
    tilelang_mfma.disable()
    stock = state()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, changed) if changed else patch.delattr(owner, name)
        with pytest.raises(SeamError, match=f"{name} has moved or changed"):
            tilelang_mfma.enable()
    assert state() == stock


@pytest.mark.parametrize(
    ("content", "use"),
    [
        (None, "import tilelang_mfma as m; m.enable()"),
        ("__version__ = '0.1.12'", "import tilelang_mfma as m; m.enable()"),
        ("__version__ = '0.1.12'", "from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter"),
    ],
)
def test_another_tilelang_gives_one_line(tmp_path, content, use):
    (tmp_path / "tilelang.py").write_text(content or "raise ModuleNotFoundError(name='tilelang')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {use}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    pinned = ", after any package that pins another, such as vLLM or SGLang" * bool(content)
    assert done.stderr.splitlines()[-1] == (
        f"ImportError: tilelang-mfma needs TileLang 0.1.16, and found "
        f"{'0.1.12' if content else 'none'}: run `pip install tilelang==0.1.16`{pinned}"
    )


def test_unknown_arch_leaves_the_state_alone():
    with pytest.raises(ValueError, match="gfx90a, gfx942, gfx950"):
        tilelang_mfma.enable("gfx1100")
    assert backend.enabled_chip() == "gfx942"


@pytest.mark.parametrize("target", ["auto", "hip", {"kind": "hip"}])
def test_targets_without_a_chip(no_gpu, monkeypatch, target):
    def chip():
        return determine_target(target, return_object=True).attrs["mcpu"]

    assert chip() == "gfx942"
    tilelang_mfma.enable(arch="gfx950:xnack-")
    assert chip() == tilelang.tvm.target.Target("hip").attrs["mcpu"] == "gfx950"
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx90a",))
    assert chip() == "gfx90a"


def test_auto_leaves_another_makers_gpu_to_tilelang(no_gpu, monkeypatch):
    monkeypatch.setattr(targets, "has_gpu", lambda: True)
    assert targets.detect(GFX942) is None


@pytest.mark.parametrize("chip", ["gfx90a:xnack+", "gfx942:sramecc+:xnack-", "gfx950:sramecc+"])
def test_feature_suffixes_and_the_profiler(chip, capfd):
    kernel = tilelang.compile(matmul(), out_idx=[2], target=hip(chip))
    kernel.get_profiler().assert_allclose(product)
    assert executable_of(kernel).program.arch.name == chip[:6]
    assert "ROCm version" not in capfd.readouterr().err


def test_lowered_source_builds_by_itself():
    source = tilelang.lower(matmul(), target=hip()).kernel_source
    assert "v_mfma" in toolchain.build(source, "gfx942").assembly


def test_value_error_from_a_gemm_reaches_the_user(monkeypatch):
    def refuse(*_):
        raise ValueError("a tile of 7 is refused")

    monkeypatch.setattr(tileop.GemmMFMA, "infer_layout", refuse)
    with pytest.raises(ValueError, match="a tile of 7 is refused"):
        tilelang.compile(matmul(K=96), target=hip())


def test_cuda_refuses_an_argument_that_only_mfma_takes():
    @T.prim_func
    def gemm(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            a, c = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm_v2(a, a, c, clear_accum=True, instruction="32x32x8")
            T.copy(c, C)

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    with target, pytest.raises(ValueError, match=r"32x32x8.*cuda does not take"):
        tilelang.lower(gemm, target=target)


def test_stock_and_ours_never_share_a_cache_entry():
    ours = tilelang.compile(matmul(), out_idx=[2], target=hip())
    stock = backend.compile_stock(matmul(), out_idx=[2], target=hip())
    assert tilelang.compile(matmul(), out_idx=[2], target=hip()) is ours
    tilelang_mfma.disable()
    target = determine_target(hip(), return_object=True)
    with target:
        stock_source = tilelang.lower(matmul(), target=target).kernel_source
    assert stock.get_kernel_source() == stock_source != ours.get_kernel_source()
    a, b = integers(64, 64), integers(64, 64)
    assert torch.equal(stock(a, b), product(a, b))
    assert torch.equal(ours(a, b), product(a, b))


@pytest.mark.parametrize("tuned", [False, True])
def test_jit_keeps_a_memo_for_each_state(no_gpu, monkeypatch, tuned):
    tilelang_mfma.disable()

    @tilelang.jit(out_idx=[1])
    def lazy(constant, n=64):
        return add_constant(constant, n)

    call = tilelang.autotune(configs=[{"n": 64}])(lazy) if tuned else lazy
    tilelang_mfma.enable()
    first = call(1)
    assert call(1) is first
    tilelang_mfma.enable("gfx950")
    assert call(1).target.attrs["mcpu"] == "gfx950"
    tilelang_mfma.disable()
    assert not call._tuner_cache
    with monkeypatch.context() as patch:
        patch.setattr(JIT, "compile", lambda *_, **__: "stock's kernel")
        assert lazy(1) == "stock's kernel"
    tilelang_mfma.enable()
    assert call(1) is first


def test_disk_cache_hit_exposes_all_that_a_fresh_kernel_does(no_gpu, monkeypatch):
    def facts():
        kernel = tilelang.compile(matmul(K=128), out_idx=[2], target=hip())
        (launch,) = executable_of(kernel).launches()
        run = launch.sample([3])
        assert (run.workgroups, len(run.trace)) == (1, 1)
        names = "symbol grid block dynamic_lds assembly plan lds_names".split()  # noqa: SIM905
        return {name: getattr(launch, name) for name in names}, kernel.get_kernel_source()

    fresh = facts()
    assert (fresh[0]["grid"], fresh[0]["block"]) == ((2, 2, 1), (64, 1, 1))
    assert sum(size for _, size in fresh[0]["lds_names"].values()) == fresh[0]["dynamic_lds"]
    adapter.CACHE._alive.clear()
    monkeypatch.setattr(passes, "lower_module", None)
    assert facts() == fresh


def test_a_post_processing_callback_is_never_cached_away(no_gpu):
    name = "tilelang_callback_hip_postproc"
    assert tilelang.compile(add_constant(8), [1])(torch.zeros(64))[0] == 8
    tilelang.tvm.register_global_func(name, lambda code, _: code.replace("8.0", "9.0"))
    try:
        assert tilelang.compile(add_constant(8), [1])(torch.zeros(64))[0] == 9
    finally:
        tilelang.tvm.ffi.remove_global_func(name)
    assert tilelang.compile(add_constant(8), [1])(torch.zeros(64))[0] == 8


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_par_compile_builds_our_code(executor):
    funcs = [matmul(K=160 + 32 * (executor == "thread"), block_M=m) for m in (16, 32)]
    workers = 2 if executor == "thread" else 1
    kernels = tilelang.par_compile(funcs, [2], target=hip(), num_workers=workers, executor=executor)
    for func, kernel in zip(funcs, kernels, strict=True):
        assert kernel.get_kernel_source() == tilelang.lower(func, target=hip()).kernel_source
    kernels[0].get_profiler().assert_allclose(product)


def test_worker_follows_its_parent_not_its_own_main(monkeypatch):
    tilelang_mfma.disable()
    monkeypatch.setattr(JIT, "_compile_in_process", lambda *_: backend.enabled_chip())
    tilelang_mfma.enable("gfx950")
    sent = pickle.dumps(JIT._compile_in_process)
    assert JIT._compile_in_process(None, None) is None  # As a disabled parent would name it.
    assert pickle.loads(sent)(None, None) == "gfx950"
    tilelang_mfma.disable()


def compile_many(victim, writing):
    if victim:
        os.replace = lambda *_: (writing.set(), time.sleep(60))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for constant in (101, 102):
            kernel = tilelang.compile(add_constant(constant + 10 * victim), [1], target=hip())
            assert kernel(torch.zeros(64))[0] == constant


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_share_a_cache_and_one_is_killed_while_writing(
    no_gpu, tmp_path, monkeypatch
):
    cache = tmp_path / "one cache for all"
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(cache))
    context = multiprocessing.get_context("fork")
    writing = context.Event()
    workers = [context.Process(target=compile_many, args=(i == 0, writing)) for i in range(8)]
    for worker in workers:
        worker.start()
    assert writing.wait(120)
    workers[0].kill()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [-9] + [0] * 7
    assert len(list(cache.rglob("drafts/*"))) == 1

    gc.collect()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert tilelang.compile(add_constant(111), [1], target=hip())(torch.zeros(64))[0] == 111
        monkeypatch.setattr(passes, "lower_module", None)
        assert tilelang.compile(add_constant(102), [1], target=hip())(torch.zeros(64))[0] == 102


def test_simulator_is_announced_once(no_gpu, monkeypatch, caplog):
    monkeypatch.setattr(executable, "_announced", False)
    with caplog.at_level(logging.WARNING, "tilelang_mfma"):
        for constant in (1, 1, 8):
            tilelang.compile(add_constant(constant), [1])(torch.zeros(64))
    assert caplog.text.count("run on the simulator") == 1


@pytest.mark.parametrize("requested", ["auto", "tvm_ffi", "cython"])
def test_any_execution_backend_falls_to_the_simulator(no_gpu, requested):
    kernel = tilelang.compile(add_constant(1), [1], execution_backend=requested)
    assert torch.equal(kernel(torch.zeros(64)), torch.ones(64))
    with pytest.raises(RuntimeError, match="do_bench needs a GPU"):
        kernel.get_profiler().do_bench()


def test_free_do_bench_needs_a_gpu(no_gpu, monkeypatch):
    monkeypatch.setattr(backend.devices, "has_gpu", lambda: False)
    with pytest.raises(RuntimeError, match="do_bench needs a GPU"):
        tilelang.profiler.do_bench(lambda: None)


def test_chip_that_is_neither_here_nor_simulated(no_gpu):
    kernel = tilelang.compile(add_constant(1), [1], target=hip("gfx1100"))
    with pytest.raises(RuntimeError, match=r"gfx1100.*runs only gfx90a"):
        kernel(torch.zeros(64))


def test_the_cython_backend_is_not_called_with_what_it_would_get_wrong():
    source = tilelang.lower(matmul(K=256, block_K=64), target=hip("gfx950")).kernel_source
    kernel = SimpleNamespace(
        prim_func=add_constant(0, dtype="float8_e4m3fn"),
        target=determine_target(hip("gfx950"), return_object=True),
        execution_backend="cython",
    )
    stock = SimpleNamespace(
        func=lambda a: "launched", result_idx=[1], get_kernel_source=lambda **_: source
    )
    call, a = gpu.caller(kernel, stock), torch.zeros(68, dtype=torch.float8_e4m3fn)
    assert call(a[4:]) == "launched"
    with pytest.raises(ValueError, match="add: A does not start at a multiple of 4 bytes"):
        call(a[1:65])
    with pytest.raises(ValueError, match="add: A"):
        call(a[4:].view(torch.float8_e4m3fnuz))


def test_with_a_gpu_tilelangs_own_runtime_gets_our_code(request, monkeypatch):
    """The GPU is pretended, so the kernel is built and loaded but never launched."""
    monkeypatch.setattr(targets, "local_chips", lambda: ("gfx950",))
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    kernel = tilelang.compile(matmul(), out_idx=[2])
    assert kernel.execution_backend == "tvm_ffi"
    assert kernel.get_kernel_source() == executable_of(kernel).lowered.source
    assert executable_of(kernel).program.arch.name == "gfx950"
    stock = backend.compile_stock(matmul(), out_idx=[2])
    assert stock.get_kernel_source() == executable_of(stock).lowered.source
    assert stock.backend_context.toolchain_stamp() != kernel.backend_context.toolchain_stamp()
    if request.config.getoption("--device") != "standin":  # There the CPU's memory will do.
        with pytest.raises(ValueError, match=r"A is on cpu, but must be on cuda"):
            kernel.adapter(integers(64, 64), integers(64, 64))
    assert tilelang.compile(add_constant(1), target=hip("gfx942")).execution_backend == "simulator"


def test_lowering_leaves_the_garbage_collector_as_it_found_it():
    during = []
    for constant, switch in enumerate([gc.disable, gc.enable], 801):
        switch()
        before = gc.isenabled()
        with watching(lambda *_: during.append(gc.isenabled())):
            tilelang.compile(add_constant(constant), target=hip())
        assert gc.isenabled() == before
    assert during and not any(during)
