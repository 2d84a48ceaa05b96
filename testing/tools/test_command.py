import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tilelang
import tomli
import torch

from tilelang_mfma import toolchain
from tilelang_mfma.intrinsics.catalogue import INSTRUCTIONS
from tilelang_mfma.runtime import targets
from tilelang_mfma.tools import checkup, cli

ROOT = Path(__file__).parents[2]
SCRIPT = """
import tilelang
import tilelang.language as T
import torch
from gemm_kit import matmul
from tools_kernels import guarded

print("noise")
ready = matmul((16, 16, 16), threads=64)
rows = T.Layout((8, 8), lambda i, j: [i, j])
faulty = [torch.zeros(16, 16).half(), torch.tensor([2]).int(), torch.zeros(16, 16)]

def factory(size, dtype="float16"):
    return matmul((size, 16, 16), dtype=dtype, threads=64)

@tilelang.jit(out_idx=-1)
def jitted(size):
    return matmul((size, 16, 16), threads=64)

@tilelang.jit(target={"kind": "hip", "mcpu": "gfx942"})
def eager(A):
    M = T.const("M")
    A: T.Tensor((M, 16), "float16")
    C = T.empty((M, M), "float32")
    with T.Kernel(1, threads=64):
        c = T.alloc_fragment((M, M), "float32")
        T.gemm_v2(A, A, c, transpose_B=True, clear_accum=True)
        T.copy(c, C)
    return C

def broken():
    return 1 / 0

if __name__ == "__main__":
    raise SystemExit("this must not run")
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that has the script, and gives its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my kernels.py").write_text(SCRIPT)

    def run_command(words):
        try:
            status = cli.main([word.replace("FILE", "my kernels.py") for word in words.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_command


def test_the_project_installs_the_command():
    target = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert importlib.metadata.EntryPoint("", target["tilelang-mfma"], "").load() is cli.main


def test_listing_loads_neither_tilelang_nor_torch():
    code = "import sys; from tilelang_mfma.tools.cli import main; main(['instructions']); "
    code += "sys.exit(sorted({'tilelang', 'torch', 'matplotlib'} & set(sys.modules)) or 0)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(instruction.name in done.stdout for instruction in INSTRUCTIONS)


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ("16x16 --arch gfx942 --dtype float16", ["f32_16x16x16_f16"]),
        ("--dtype xf32 32x32", ["f32_32x32x4_xf32"]),
        ("--dtype fp4 scale", ["scale_f32_16x16x128_f8f6f4", "scale_f32_32x32x64_f8f6f4"]),
        ("--arch gfx90a --dtype int8", ["i32_16x16x16i8", "i32_32x32x8i8"]),
    ],
)
def test_instructions_are_filtered(run, filters, names):
    status, out, _ = run(f"instructions --json {filters}")
    assert (status, [record["name"] for record in json.loads(out)["instructions"]]) == (0, names)


@pytest.mark.parametrize("command", ["", "instructions", "plot", "report", "doctor"])
def test_help(run, command):
    status, out, _ = run(f"{command} --help")
    assert status == 0 and out.startswith(f"usage: tilelang-mfma {command}")


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ("32x32x2_f32 A", "32x32x2_f32_A.png"),
        ("FILE:rows --axes KN --window :4,2: --against FILE:rows -o out.svg", "out.svg"),
        ("FILE:ready c --against f32_16x16x16_f16 C", "ready_c.png"),
    ],
)
def test_plot_writes_a_picture(run, words, file):
    assert run(f"plot {words}")[:2] == (0, f"{file}\n")
    assert Path(file).stat().st_size > 1000


@pytest.mark.parametrize(
    ("words", "arch", "dtype"),
    [
        ("FILE:ready", "gfx942", "f16"),
        ("FILE:jitted --arg size=16", "gfx942", "f16"),
        ("FILE:eager --arg M=16 --arch gfx90a", "gfx90a", "f16"),
        ("FILE:factory --arg size=16 --arg dtype=int8 --arch gfx950", "gfx950", "i8"),
    ],
)
def test_report_finds_the_kernel(run, words, arch, dtype):
    status, out, _ = run(f"report {words} --format json -o page.html")
    facts = json.loads(out)
    assert (status, facts["arch"], facts["kernels"][0]["gemms"][0]["a_type"]) == (0, arch, dtype)
    assert Path("page.html").read_text("utf-8").startswith("<!doctype html>")


def test_a_fault_fails_the_report(run):
    status, out, _ = run("report FILE:guarded --inputs faulty")
    assert status == 1 and "uninitialized-lds" in out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("instructions --arch gfx1100", 2, "gfx942"),
        ("instructions nothing", 1, "no instruction matches"),
        ("instructions --dtype real", 1, "not an operand type"),
        ("plot f32_16x16x16_f61", 1, "try f32_16x16x16_f16"),
        ("plot 16x16x16_f16 -o a.jpg", 2, ".png"),
        ("plot 16x16x16_f16 -o absent/a.png", 2, "no folder"),
        ("plot 16x16x16_f16 --window 4", 2, "0:16,32:64"),
        ("report FILE", 1, "FILE.py:NAME"),
        ("report absent.py:main", 1, "no file"),
        ("report FILE:absent", 1, "ready, rows, factory, jitted"),
        ("report FILE:factory", 1, "--arg"),
        ("report FILE:ready --arg size=3", 1, "drop --arg"),
        ("report FILE:ready --size rows=many", 2, "number"),
        ("report FILE:faulty", 1, "gives a list"),
        ("report FILE:broken", 1, "return 1 / 0"),
        ("doctor nothing", 1, "no instruction matches"),
        ("doctor --json", 1, "is for --bench"),
        ("doctor --bench --size 100", 1, "a positive multiple of 128"),
    ],
)
def test_mistakes_get_a_message_and_a_status(run, words, status, message):
    found, _, err = run(words)
    assert found == status and message in err


def test_doctor_multiplies(run):
    status, out, _ = run("doctor 16x16x128 --arch gfx950")
    assert status == 0 and "2 of 2 GEMMs exact" in out and "clang version" in out


def test_doctor_sees_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(checkup, "_SCALE_BIAS", 128)
    status, out, _ = run("doctor 16x16x128 --arch gfx950")
    assert status == 1 and "1 of 2 GEMMs exact" in out and "differ from torch's" in out


def test_the_bench_says_that_there_is_no_gpu(run, monkeypatch):
    monkeypatch.setattr(targets, "local_chips", tuple)
    status, out, _ = run("doctor --bench")
    assert status == 0 and "Nothing was timed" in out and "no GPU" in out
    record = json.loads(run("doctor --bench --json")[1])
    assert (record["version"], record["gpu"], record["kernels"]) == (1, None, [])


def test_the_bench_checks_each_kernel_and_then_times_it(run, gpu, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, w: x @ w)  # Not transposed.
    status, out, _ = run("doctor --bench --size 128 --json")
    *gemms, attention = json.loads(out)["kernels"]
    assert status == 1 and all("differ from torch's" in row["problem"] for row in gemms)
    assert attention["problem"] is None
    assert attention["measured_us"] > attention["torch_us"] > attention["estimated_us"] > 0


def test_the_bench_prints_a_table(run, gpu, monkeypatch):
    monkeypatch.setattr(tilelang.profiler, "do_bench", lambda call, **_: 0.0125)
    status, out, _ = run("doctor --bench --size 128")
    title, headings, *rows = out.splitlines()
    assert (status, title, len(rows)) == (0, "gfx942 (304 compute units), in microseconds:", 4)
    for row in rows:
        measured, estimated, _, ratio = map(float, row.split()[-4:])
        assert (measured, ratio) == (12.5, pytest.approx(12.5 / estimated, rel=0.05))
    assert "measured / estimated" in headings


def test_doctor_says_what_to_install(run, monkeypatch):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "zig")
    monkeypatch.setattr(toolchain.compilers, "find_zig", lambda: None)
    status, out, err = run("doctor")
    assert status == 1 and "tilelang " in out and "pip install ziglang" in err
