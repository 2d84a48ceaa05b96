"""The number of compute units comes from the device, or from the user, and reaches every choice."""

import json
import math
import sys

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import matmul, run_matmul
from tilelang.backend.target import determine_target

import tilelang_mfma
from tilelang_mfma import gemm_configs, ops, report
from tilelang_mfma.arch import ARCHS, GFX90A, GFX942, GFX950, PRODUCTS, target_arch
from tilelang_mfma.ops.launching import arch_for, call_of
from tilelang_mfma.runtime import executable_of, targets
from tilelang_mfma.runtime.tuning import search
from tilelang_mfma.tools import cli


def hip(**fields):
    return {"kind": "hip", "mcpu": "gfx942", **fields}


def units_of(target):
    return target_arch(determine_target(target, return_object=True).attrs).compute_units


def facts_of(*arguments, **options):
    return json.loads(report(*arguments, **options).json())


def planned(kernel):
    """The compute units that it was planned for, and its loop's schedule."""
    (launch,) = executable_of(kernel).launches()
    return launch.kernel.arch.compute_units, json.loads(launch.plan)["loops"][0]["schedule"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(targets, "local_chips", tuple)
    monkeypatch.setattr(targets, "local_product", lambda chip: None)


@pytest.fixture
def unequal_gpus(gpu, monkeypatch):
    """Device 0, the current one, is an MI300A, and device 1 an MI308X."""
    monkeypatch.setattr(gpu, "compute_units", {0: 228, 1: 80})
    with gpu.several_devices():
        yield gpu


@pytest.mark.parametrize(
    ("chip", "count", "product", "xcds", "tb_per_s"),
    [
        (GFX942, 228, "MI300A", 6, 5.3),
        (GFX942, 80, "MI308X", 4, 5.3),
        (GFX90A, 104, "MI210", 1, 1.6),
        (GFX942, 38, "MI300X with 38 compute units", 1, 5.3 / 8),
        (GFX942, 40, "MI308X with 40 compute units", 2, 5.3 / 2),
        (GFX950, 128, "MI355X with 128 compute units", 4, 4),
        (GFX942, 64, "MI300X with 64 compute units", 2, 5.3 / 4),
        (GFX942, 320, "MI300X with 320 compute units", 8, 5.3),
    ],
)
def test_products_and_partitions(chip, count, product, xcds, tb_per_s):
    arch = chip.with_compute_units(count)
    assert (arch.name, arch.product, arch.compute_units) == (chip.name, product, count)
    assert (arch.xcds, arch.memory_tb_per_s) == (xcds, pytest.approx(tb_per_s))
    assert arch is chip.with_compute_units(count) is arch.with_compute_units(None)
    assert arch.with_compute_units(chip.compute_units) is chip


def test_a_count_names_one_product():
    assert all(ARCHS[each.name].with_compute_units(each.compute_units) is each for each in PRODUCTS)


@pytest.mark.parametrize("count", [0, -8, 80.0, "80", True])
def test_a_bad_count_is_refused(count):
    message = f"compute_units is {count!r}: give a whole number above 0"
    with pytest.raises(ValueError, match=message):
        tilelang_mfma.enable(compute_units=count)
    with pytest.raises(ValueError, match=message):
        tilelang.compile(matmul((16, 16, 16), threads=64), target=hip(compute_units=count))


def test_with_no_gpu_the_user_names_the_count(no_gpu):
    assert units_of("auto") == 304
    tilelang_mfma.enable("gfx942", compute_units=80)
    assert [units_of(t) for t in ("auto", "hip", hip(mcpu="gfx942:xnack-"))] == [80] * 3
    assert units_of(hip(compute_units=304)) == 304
    assert arch_for(torch.empty(0)).product == "MI308X"
    completed = determine_target(hip(), return_object=True)
    assert units_of({**completed.export(), "mcpu": "gfx950"}) == 256
    tilelang_mfma.enable()
    assert units_of(completed) == 80


def test_a_gpu_gives_its_own_count(unequal_gpus):
    tilelang_mfma.enable(compute_units=38)
    assert [units_of(t) for t in ("hip", hip(mcpu="gfx950"), hip(compute_units=20))] == [
        228,
        256,
        20,
    ]
    with torch.cuda.device(1):
        assert units_of("hip") == 80
    assert [arch_for(torch.empty(1, device=at)).compute_units for at in ("cpu", 1)] == [228, 80]


def test_each_count_has_kernels_of_its_own(no_gpu):
    @tilelang.jit(out_idx=-1)
    def jitted():
        return matmul((128, 128, 64), (2048, 2048, 512), tb=True, stages=2)

    assert planned(jitted()) == (304, "interleaved")
    tilelang_mfma.enable(compute_units=80)  # Now two workgroups share each compute unit.
    assert planned(jitted()) == (80, "alternating")


def test_workers_plan_for_their_parents_count(no_gpu):
    tilelang_mfma.enable(compute_units=80)
    functions = [matmul((128, 128, 64), (2048, 2048, k), tb=True, stages=2) for k in (256, 384)]
    for kernel in tilelang.par_compile(functions, [2], num_workers=1, executor="process"):
        assert planned(kernel) == (80, "alternating")


def test_a_kernel_for_one_count_is_right_on_another(unequal_gpus):
    size = (96, 96, 128)
    function = matmul((32, 32, 32), size, stages=2)
    kernel = tilelang.compile(function, out_idx=-1, target=hip(compute_units=4))
    run_matmul(lambda *inputs: kernel(*(x.to("cuda:1") for x in inputs)).cpu(), size)


@pytest.mark.parametrize(("count", "xcds"), [(228, 6), (80, 4), (114, 3)])
def test_swizzling_follows_the_xcds_and_covers_the_grid(no_gpu, count, xcds):
    ny, nx = T.dynamic("ny"), T.dynamic("nx")

    @T.prim_func
    def main(Visits: T.Tensor((ny, nx), "int32")):
        with T.Kernel(nx, ny, threads=1) as (x, y):
            T.use_swizzle(2)
            T.atomic_add(Visits[y, x], 1)

    kernel = tilelang.compile(main, target=hip(compute_units=count))
    assert f"order::tile<{xcds}," in kernel.get_kernel_source()
    for grid in [(1, 1), (1, 7), (5, 3), (13, 11)]:
        kernel(visits := torch.zeros(grid, dtype=torch.int32))
        assert visits.eq(1).all()


def test_the_report_takes_the_keyword_then_the_inputs_then_the_target(unequal_gpus):
    kernel = tilelang.compile(matmul((16, 16, 16), (16, 16, 16), threads=64), -1, target="hip")
    inputs = [torch.ones(16, 16, device="cuda:1").half() for _ in "ab"]
    found = facts_of(kernel), facts_of(kernel, inputs), facts_of(kernel, inputs, compute_units=38)
    assert [facts["compute_units"] for facts in found] == [228, 80, 38]
    assert [facts["product"] for facts in found[:2]] == ["MI300A", "MI308X"]
    text = report(kernel, inputs).text()
    assert "on gfx942 (MI308X)" in text and "on 80 compute units" in text and "304" not in text
    assert executable_of(kernel).arch.compute_units == 228


def test_fewer_compute_units_take_longer(no_gpu):
    kernel = tilelang.compile(matmul((64, 64, 64), (1216, 1024, 512), stages=2), -1, target=hip())
    whole, eighth = (facts_of(kernel, compute_units=n)["microseconds"] for n in (None, 38))
    assert eighth > 2 * whole


def test_operators_pick_kernels_for_their_tensors_gpu(unequal_gpus):
    def picked(device, count=None):
        x, w = (torch.empty(rows, 2048, device=device).bfloat16() for rows in (256, 256))
        kernel, arguments = call_of(ops.linear, [x, w], count)
        (launch, *_) = executable_of(kernel).sandboxed_launches(arguments)
        return executable_of(kernel).arch.compute_units, math.prod(launch.grid)

    counts, workgroups = zip(picked(0), picked(1), picked(1, 20), strict=True)
    assert counts == (228, 80, 20) and workgroups[0] > 2 * workgroups[2]


def test_candidates_fill_the_compute_units_that_there_are(no_gpu):
    def workgroups():
        best = gemm_configs(1024, 1024, 1024, arch="gfx942")[0]
        return -(-1024 // best["block_M"]) * -(-1024 // best["block_N"])

    on_whole = workgroups()
    tilelang_mfma.enable(compute_units=38)
    assert workgroups() < on_whole / 2


def test_each_count_is_tuned_anew(no_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "_STORE", search.Store(f"tuning {tmp_path.name}"))
    monkeypatch.chdir(tmp_path)  # TileLang's tuner writes a log here.

    @tilelang.autotune(configs=[{"side": 32}, {"side": 128}])
    @tilelang.jit(out_idx=-1)
    def tuned(side=32):
        return matmul((side, side, 64), (512, 512, 1024), tb=True, stages=2)

    assert tuned().config == {"side": 32}
    tilelang_mfma.enable(compute_units=16)
    assert tuned().config == {"side": 128}


def test_the_command_compiles_and_estimates_for_the_count(no_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "gemm.py").write_text(
        "import tilelang\nfrom gemm_kit import matmul\n"
        "function = matmul((128, 128, 64), (2048, 2048, 512), tb=True, stages=2)\n"
        "kernel = tilelang.compile(function, target={'kind': 'hip', 'compute_units': 304})\n"
    )
    for name in ("function", "kernel"):
        assert not cli.main(["report", f"{script}:{name}", "--compute-units=80", "--format=json"])
        facts = json.loads(capsys.readouterr().out)
        assert facts["compute_units"] == 80
        assert facts["kernels"][0]["loops"][0]["schedule"] == "alternating"
    with pytest.raises(SystemExit):
        cli.main(["report", f"{script}:kernel", "--compute-units=0"])
    assert "'0' is not a whole number above 0" in capsys.readouterr().err


def test_the_bench_names_the_gpus_count(unequal_gpus, monkeypatch, capsys):
    monkeypatch.setattr("tilelang_mfma.tools.bench._cases", lambda size: ())
    assert not cli.main(["doctor", "--bench", "--json"])
    assert json.loads(capsys.readouterr().out)["compute_units"] == 228
