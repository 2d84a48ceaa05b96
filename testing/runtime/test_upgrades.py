"""The package's files are replaced under a process that has imported it."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import tilelang_mfma
from tilelang_mfma import toolchain
from tilelang_mfma.runtime import adapter
from tilelang_mfma.toolchain import compilers

PACKAGE = Path(tilelang_mfma.__file__).parent
KEYS = """
from tilelang_mfma import snapshot
keys = [snapshot.stamp(), snapshot.stamp("toolchain/"), snapshot.stamp("sim/")]
"""
FIRST_CALL_AFTER_AN_UPGRADE = f"""
import json, pathlib, tilelang_mfma
for file in pathlib.Path(tilelang_mfma.__file__).parent.rglob("*"):
    if file.suffix in (".py", ".h"):
        file.write_text("#error of another release\\nraise ImportError\\n")
import torch
from tilelang_mfma import ops
assert ops.linear(torch.ones(3, 64).half(), torch.ones(8, 64).half()).eq(64).all()
{KEYS}
print(json.dumps(keys))
"""


@pytest.fixture
def run(tmp_path):
    """Runs Python with a copy of the package, in `tmp_path`."""
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    environment = {**os.environ, "PYTHONPATH": "", "TILELANG_CACHE_DIR": str(tmp_path / "cache")}

    def run(code):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "-c", code], **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    return run


def test_modules_headers_kernel_sources_and_keys_stay_those_that_were_imported(run):
    exec(KEYS, ours := {})
    assert json.loads(run(FIRST_CALL_AFTER_AN_UPGRADE)) == ours["keys"]


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("device/include/helpers.h", [True, False, False]),
        ("toolchain/include/cstdint", [True, True, False]),
        ("sim/timing/parameters.py", [True, False, True]),
    ],
)
def test_the_next_process_has_other_keys(run, tmp_path, file, changed):
    exec(KEYS, ours := {})
    with (tmp_path / PACKAGE.name / file).open("a") as edited:
        edited.write("\n")
    theirs = run(f"{KEYS}print(*keys)").split()
    assert [old != new for old, new in zip(ours["keys"], theirs, strict=True)] == changed


def test_bytecode_that_an_old_process_writes_is_not_taken_for_the_new_source(run):
    upgrade = "pathlib.Path('tilelang_mfma/arch.py').write_text('WAVE = 7')"
    show = "from tilelang_mfma.arch import WAVE; print(WAVE)"
    assert run(f"import pathlib, tilelang_mfma; {upgrade}; {show}") == "64"
    assert run(show) == "7"


def test_tilelangs_headers_are_keyed_as_a_build_would_find_them(tmp_path, monkeypatch):
    (folder := tmp_path / "tl_templates" / "hip").mkdir(parents=True)
    monkeypatch.setattr(compilers, "TILELANG_TEMPLATE_PATH", str(tmp_path))
    source = "#include <tl_templates/hip/one.h>\n__global__ void k(int *out) { *out = VALUE; }"
    for value in ("0x111", "0x222"):
        (folder / "one.h").write_text(f"#pragma once\n#define VALUE {value}")
        assert value in toolchain.build(source, "gfx942").assembly


def test_a_worker_of_a_later_release_stores_nothing_under_its_parents_key(monkeypatch):
    @dataclass
    class Task:
        key: str

    jit = sys.modules["tilelang.jit"]
    tilelang_mfma.disable()
    monkeypatch.setattr(jit, "_compile_in_process", lambda config, task: task.key)
    tilelang_mfma.enable()
    sent = pickle.dumps(jit._compile_in_process)
    assert pickle.loads(sent)(None, Task("parent's")) == "parent's"
    monkeypatch.setattr(adapter, "package_stamp", lambda: "later")
    assert pickle.loads(sent)(None, Task("parent's")) != "parent's"
    tilelang_mfma.disable()
