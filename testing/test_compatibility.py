"""The harness for TileLang's own examples and tests, on a made-up source tree."""

import ast
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from compatibility import download
from compatibility.__main__ import main
from compatibility.agreement import require_agreement
from compatibility.case import Case
from compatibility.examples import EXAMPLES
from compatibility.isolation import isolated
from compatibility.staging import adapt
from compatibility.tests import TESTS

ROOT = Path(__file__).parent.parent


KERNELS = """
import tilelang, tilelang.language as T, torch

def adder(n):
    @T.prim_func
    def add(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(n // 64, threads=64) as block:
            for i in T.Parallel(64):
                B[block * 64 + i] = A[block * 64 + i] + 1
    return tilelang.compile(add, out_idx=[1], target="cuda")

def lowered_by_us():
    return "ours" in str(adder(64).backend_context.toolchain_stamp({}))
"""
EXAMPLE = """
import torch
from absent import reference
from kernels import adder

N = 1 << 40
a = torch.randn(N, device="cuda")
expected = reference(a)
b = adder(N)(a)
assert torch.equal(b, expected)
"""
TEST_FILE = """
import os, pytest, tilelang.testing, torch
from examples.kernels import adder, lowered_by_us

@tilelang.testing.requires_rocm
@pytest.mark.parametrize("n", [64, 128, 192])
def test_right(n):
    assert adder(n)(torch.zeros(n).cuda()).sum() == n

def test_crash():
    os.abort()

def test_worse():
    assert not lowered_by_us()

def test_gfx950_cp_async_gs_16_in_codegen():
    assert not lowered_by_us()

@tilelang.testing.requires_metal
def test_other_backend():
    raise AssertionError
"""
DRIVER = """
import sys
from compatibility.__main__ import main
from compatibility.case import Case, Check

example = Case("examples/add.py", "N=64", check=Check.STOCK, without=("absent",))
sys.exit(main(sys.argv[1:], [example, Case("testing/python/amd/test_add.py")]))
"""


def test_a_run_tells_regressions_from_other_failures(tmp_path):
    files = {
        "examples/kernels.py": KERNELS,
        "examples/add.py": EXAMPLE,
        "testing/python/amd/test_add.py": TEST_FILE,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    saved = tmp_path / "results.json"
    command = [sys.executable, "-c", DRIVER, "--source", tmp_path, "--json", saved, "--jobs", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    results = {r["name"].split("::")[-1].split("[")[0]: r for r in json.loads(saved.read_text())}
    assert {name: result["verdict"] for name, result in results.items()} == {
        "examples/add.py": "pass",
        "test_right": "pass",
        "test_crash": "fails on stock too",
        "test_worse": "REGRESSION",
        "test_gfx950_cp_async_gs_16_in_codegen": "asserts stock's ways",
    }
    assert results["examples/add.py"]["ours"]["detail"] == "against stock"
    assert results["test_crash"]["ours"]["detail"] == "crashed: SIGABRT"
    assert "stock" not in results["test_right"]
    assert done.stdout.endswith("REGRESSION: testing/python/amd/test_add.py::test_worse\n")


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({"sizes": "M=2"}, "M, N = 8, 8; f(M=8); T.g(M=8)", "M, N = (2, 8)\nf(M=2)\nT.g(M=8)"),
        ({"sizes": "m=2"}, "p.add_argument('--m', default=8)", "p.add_argument('--m', default=2)"),
        ({"sizes": "8=2"}, "f(8, 80, 8.0)", "f(2, 80, 8.0)"),
        ({"call": "f(1)"}, "if __name__ == '__main__': f(9)", "f(1)"),
        (
            {"without": ("a",)},
            "import a; x = a.f(x); y = a.g(); h(x); h(y)",
            "pass\n" * 3 + "h(x)\npass",
        ),
        ({}, "for _ in range(100): f()", "for _ in ():\n    f()"),
        ({}, "for _ in range(100): y = f()", "for _ in (0,):\n    y = f()"),
    ],
)
def test_edits(settings, before, after):
    assert adapt(Case("examples/e.py", **settings), before) == ast.unparse(ast.parse(after))


def test_only_the_amd_tests_keep_their_checks_of_source():
    text = "assert 'x' in kernel.get_kernel_source()\nassert right"
    assert adapt(Case("testing/python/amd/test.py"), text) == text
    assert adapt(Case("testing/python/issue/test.py"), text) == "pass\nassert right"


@pytest.mark.parametrize("settings", [{"sizes": "K=1"}, {"edits": (("K", "1"),)}])
def test_a_setting_that_changes_nothing_is_an_error(settings):
    with pytest.raises(LookupError, match="K"):
        adapt(Case("examples/e.py", **settings), "M = 8")


def test_a_hang_is_stopped():
    assert isolated(lambda: time.sleep(60), timeout=1).error == "timed out after 1 s"


@pytest.mark.parametrize("wrong", [[1.1, 0, torch.inf], [torch.nan, 0, torch.inf], [1.0, 0, 0]])
def test_agreement_ignores_only_what_stock_left_unwritten(wrong):
    stock = torch.tensor([1, torch.nan, torch.inf])
    require_agreement("out", torch.tensor([1.001, 5, torch.inf]), stock)
    with pytest.raises(AssertionError, match="out differs"):
        require_agreement("out", torch.tensor(wrong), stock)


def test_a_failed_download_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(download, "_pip", lambda *_: subprocess.CompletedProcess((), 1, "offline"))
    with pytest.raises(download.DownloadError, match="offline"):
        download.source_tree()
    assert not list(download.cache_folder().iterdir())


def test_each_file_is_listed_once(capsys):
    assert main(["--list", "--slow"]) == 0
    paths = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert len(set(paths)) == len(paths) == len(EXAMPLES + TESTS)
