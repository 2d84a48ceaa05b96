"""Replay finds every change of machine code, and no change of names."""

import re
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import tilelang

from benchmarks.replay.command import main
from benchmarks.replay.differences import compare
from benchmarks.replay.machine_code import MachineCode
from benchmarks.replay.sides import Failure
from benchmarks.replay.trees import FOLDERS
from tilelang_mfma.runtime import executable_of

ROOT = Path(__file__).parents[1]
KERNEL = """
import tilelang.language as T

rows = T.dynamic("rows")

@T.prim_func
def transposed(A: T.Tensor((rows, 64), "float32"), B: T.Tensor((rows, 64), "float32")):
    with T.Kernel(T.ceildiv(rows, 64), threads=64) as block:
        tile = T.alloc_shared((64, 64), "float32")
        T.copy(A[block * 64, 0], tile)
        for i, j in T.Parallel(64, 64):
            B[block * 64 + i, j] = tile[j, i]
    with T.Kernel(1, threads=64):
        T.device_assert(rows > 0, "no rows")
"""
KERNELS = """
import os
import tilelang

def on(chip):
    return lambda: tilelang.compile(transposed, target={"kind": "hip", "mcpu": chip})

def refuse():
    raise ValueError("too large")

def kernels():
    return {"gfx942/same": on("gfx942"), "gfx950/changed": on("gfx950"), %s}.items()
"""


def renamed(source):
    source = source.replace("transposed", "a_name").replace("rows", "size").replace("tile[", "t[")
    return re.sub(r"\btile\b", "t", source.replace("A", "Input").replace("B", "Output"))


def compiled(source, name, folder):
    (path := folder / "kernel.py").write_text(source)
    function = runpy.run_path(str(path))[name]
    kernel = tilelang.compile(function, target={"kind": "hip", "mcpu": "gfx942"})
    return MachineCode.of(executable_of(kernel))


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return compiled(KERNEL, "transposed", tmp_path_factory.mktemp("kernel"))


def test_names_are_no_difference(code, tmp_path):
    other = compiled(renamed(KERNEL), "a_name", tmp_path)
    assert other.assembly != code.assembly and other.host != code.host
    assert compare(code, other, tmp_path / "kernel") is None
    assert other.fingerprint() == code.fingerprint()


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"\.LBB0_", ".LBB7_1"),
        (r"\ts_endpgm", ".Ltmp3:\n\t.loc 1 20 3\n\ts_endpgm ; a comment"),
        (r"__hip_cuid_", "__hip_cuid_93af"),
        (r"\t\.amdgpu_metadata", '\t.section .debug_str,"MS"\n.Lname:\n\t.asciz "a;b"\n\\g<0>'),
    ],
)
def test_labels_comments_and_debug_data_are_no_difference(code, pattern, replacement):
    assembly, count = re.subn(pattern, replacement, code.assembly)
    assert count and replace(code, assembly=assembly).fingerprint() == code.fingerprint()


@pytest.mark.parametrize(
    ("part", "pattern", "replacement"),
    [
        ("assembly", r"lgkmcnt\(0\)", "lgkmcnt(1)"),
        ("assembly", r"\ts_endpgm", "\ts_nop 0\n\\g<0>"),
        ("assembly", r"(\.LBB0_\d+:.*\n)(\ts_\w+.*\n)", r"\2\1"),
        ("assembly", r"next_free_vgpr ", r"\g<0>1"),
        ("assembly", r"private_segment_fixed_size 0", "private_segment_fixed_size 4"),
        ("assembly", r"\.max_flat_workgroup_size: ", r"\g<0>1"),
        ("host", r"\+ 63", "+ 127"),
        ("host", r"\d+, 1, 1, 16384", "1024, 1, 1, 16384"),
        ("host", r"16384\)", "32768)"),
        ("host", r'(packed\("\w+", )(\w+), (\w+)', r"\1\3, \2"),
    ],
)
def test_instructions_resources_and_launches_are_differences(code, part, pattern, replacement):
    text, count = re.subn(pattern, replacement, getattr(code, part))
    assert count and replace(code, **{part: text}).fingerprint() != code.fingerprint()


def test_a_difference_gives_the_resources_of_each_kernel(code, tmp_path):
    larger = replace(code, host=code.host.replace("16384)", "32768)"))
    difference = compare(code, larger, tmp_path / "kernel")
    assert re.search(r"registers \d+/\d+, .*LDS 16384/0 → 32768/0$", difference.summary)
    assert difference.diff in (tmp_path / "kernel.diff").read_text()


def test_a_refusal_may_change_its_words_but_not_its_type(tmp_path):
    refusal, stem = Failure("ValueError", "too large"), tmp_path / "kernel"
    assert compare(refusal, Failure("ValueError", "too big"), stem) is None
    assert "fails after: KeyError" in compare(refusal, Failure("KeyError", "x"), stem).summary


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True).stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Makes a repository of this compiler, with a short list of kernels."""
    root = tmp_path / "a repository"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    more = '"gfx942/old": on("gfx942"), "gfx942/refused": on("gfx942"), "gfx942/dies": on("gfx942")'
    (root / "benchmarks/hazards.py").write_text(KERNEL + KERNELS % more)
    monkeypatch.chdir(root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    git("init")
    git("add", ".")
    git("commit", "-m", "Before")
    return root


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_replay_finds_a_change_to_the_compiler_in_the_working_tree(repository, tmp_path, capsys):
    more = '"gfx942/refused": refuse, "gfx942/dies": os.abort, "gfx942/new": on("gfx942")'
    (repository / "benchmarks/hazards.py").write_text(renamed(KERNEL + KERNELS % more))
    level = '"-O1" if arch == "gfx950" else "-O3"'
    edit(repository / "tilelang_mfma/toolchain/compilers.py", '"-O3"', level)
    edit(repository / "testing/programs/generator/__init__.py", "Random(seed)", "Random(seed + 1)")
    status = git("status", "--short")

    options = ["--seeds", "2", "--jobs", "1", "--lines", "0"]
    assert main(["HEAD", *options, "--output", str(tmp_path / "diffs")]) == 1
    *found, totals, _ = capsys.readouterr().out.splitlines()
    assert found.pop(0).startswith("gfx950/changed: instructions ")
    assert found == [
        "gfx942/old: exists only before",
        "gfx942/refused: fails after: ValueError: too large",
        "gfx942/dies: fails after: crash: the process died with status -6",
        "gfx942/new: exists only after",
    ]
    assert "5 differ, 2 are the same" in totals
    assert "\n+s_" in (tmp_path / "diffs/gfx950/changed.diff").read_text()
    assert git("status", "--short") == status

    git("commit", "-am", "After")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("benchmarks.replay.sides._Worker")  # The commit has the working tree's cache.
        assert main(["HEAD~", "HEAD", *options, "-k", "changed"]) == 1
        assert main(["HEAD~", "HEAD", *options, "-k", "same|programs"]) == 0


def test_a_side_never_uses_an_installed_compiler(repository, capsys):
    git("rm", "tilelang_mfma/__init__.py")  # Python then prefers the installed package.
    git("commit", "-m", "No package")
    with pytest.raises(SystemExit, match="2"):
        main(["HEAD", "--jobs", "1"])
    assert "outside the tree" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-commit"], "is not a commit"),
        (["HEAD", "-k", "("], "regular expression"),
        (["HEAD", "--seeds", "a:b"], "START:STOP"),
        (["HEAD", "--jobs", "0"], "at least 1"),
        (["HEAD", "--output", str(ROOT)], "new or empty"),
    ],
)
def test_a_bad_argument_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
