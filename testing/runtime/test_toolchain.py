import shlex
import sys
import warnings

import pytest
from tilelang.env import env

from tilelang_mfma import toolchain
from tilelang_mfma.toolchain import compilers
from tilelang_mfma.toolchain.store import CacheWarning

STORE = """#include <hip/hip_runtime.h>
extern "C" __global__ void store(int *out) { out[threadIdx.x] = VALUE; }
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache with spaces"
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(folder))
    assert env.get_cache_write_dir() == str(folder)
    return folder


@pytest.fixture
def zig(monkeypatch):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "zig")
    return toolchain.find_compiler()


@pytest.mark.parametrize(
    ("arch", "machine"), [("gfx90a", 0x3F), ("gfx942:sramecc+:xnack-", 0x4C), ("gfx950", 0x4F)]
)
def test_code_object_is_a_shared_elf_for_the_chip(zig, arch, machine):
    built = toolchain.build(STORE, arch, ["-DVALUE=0x1234"])
    assert "0x1234" in built.assembly
    elf = built.code_object
    assert (elf[:4], elf[16], elf[18], elf[48]) == (b"\x7fELF", 3, 224, machine)
    assert b"store.kd" in elf


def test_second_build_comes_from_disk_and_flags_are_in_the_key(zig, monkeypatch):
    first = toolchain.build(STORE, "gfx942", ["-DVALUE=0x111"]).assembly
    assert "0x222" in toolchain.build(STORE, "gfx942", ["-DVALUE=0x222"]).assembly
    monkeypatch.setattr(compilers.subprocess, "run", None)
    assert toolchain.build(STORE, "gfx942", ["-DVALUE=0x111"]).assembly == first


def test_an_edit_to_the_users_header_is_seen(zig, tmp_path):
    folder = tmp_path / "my headers; $(x)"
    folder.mkdir()
    for value in ("0x111", "0x222"):
        (folder / "mine.h").write_text(f"#define VALUE {value}\n")
        built = toolchain.build("#include <mine.h>\n" + STORE, "gfx942", [f"-I{folder}"])
        assert value in built.assembly


def test_damaged_entry_is_named_and_replaced(zig, cache):
    good = toolchain.build(STORE, "gfx942", ["-DVALUE=1"]).assembly
    (entry,) = cache.rglob("*.s")
    entry.write_bytes(entry.read_bytes()[:-100])
    with pytest.warns(CacheWarning, match=entry.name):
        assert toolchain.build(STORE, "gfx942", ["-DVALUE=1"]).assembly == good
    assert entry.read_text().endswith(good)


def test_unwritable_cache_only_warns(zig, cache):
    cache.write_text("a file, not a folder")
    with pytest.warns(CacheWarning, match="TILELANG_CACHE_DIR"):
        assert "0x111" in toolchain.build(STORE, "gfx942", ["-DVALUE=0x111"]).assembly


def test_compile_error_shows_the_line():
    with pytest.raises(toolchain.CompileError) as caught:
        toolchain.build(STORE, "gfx942")
    assert "kernel.hip:2:" in str(caught.value)
    assert "undeclared identifier 'VALUE'" in str(caught.value)
    assert caught.value.source == STORE


def test_the_simulators_printf_never_reaches_a_gpu(zig):
    built = toolchain.build(STORE, "gfx942", ['-DVALUE=printf("x")'])
    with pytest.raises(toolchain.CompileError, match=r"T\.print .* install ROCm"):
        built.code_object  # noqa: B018


def test_call_to_an_undefined_function_is_named(zig):
    with pytest.raises(toolchain.CompileError, match="nowhere"):
        source = 'extern "C" __device__ int nowhere();\n' + STORE
        toolchain.build(source, "gfx942", ["-DVALUE=nowhere()"])


@pytest.mark.parametrize("arch", ["sm_90", "", "gfx942 -o /x"])
def test_arch_must_be_an_amd_chip(arch):
    with pytest.raises(ValueError, match="gfx942"):
        toolchain.build(STORE, arch)


HUNGRY = """#include <hip/hip_runtime.h>
extern "C" __global__ void __launch_bounds__(1024) hungry(volatile float *x, int i) {
  float held[N];
  _Pragma("unroll") for (int j = 0; j < N; ++j) held[j] = x[threadIdx.x];
  _Pragma("unroll") for (int j = 0; j < N; ++j) x[threadIdx.x] = held[INDEX];
}
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["-DN=160", "-DINDEX=j"],
            r"hungry spills \d+ vector registers on gfx942, using \d+ bytes",
        ),
        (["-DN=100", "-DINDEX=i"], "hungry keeps a local array in memory"),
    ],
)
def test_scratch_is_named_even_from_the_cache(flags, message):
    for _ in range(2):
        with pytest.warns(toolchain.SpillWarning, match=message):
            toolchain.build(HUNGRY, "gfx942", flags)


def test_kernel_within_its_registers_is_silent():
    with warnings.catch_warnings(action="error"):
        used = toolchain.build(HUNGRY, "gfx942", ["-DN=100", "-DINDEX=j"]).resources["hungry"]
    assert 100 <= used.vgpr_count <= 128


@pytest.mark.parametrize(
    ("choice", "advice"), [("", "pip install ziglang=="), ("hipcc", "install ROCm")]
)
def test_missing_compiler_is_one_line(monkeypatch, choice, advice):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", choice)
    monkeypatch.setattr(compilers, "_find_hipcc", lambda: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(toolchain.MissingCompilerError, match=advice) as caught:
        toolchain.build(STORE, "gfx942")
    assert "\n" not in str(caught.value)


def test_hipcc_is_preferred_and_gets_no_prelude(zig, tmp_path, monkeypatch):
    """The stand-in for hipcc records its arguments, and hands the work to zig."""
    hipcc, log = tmp_path / "rocm 7" / "bin" / "hipcc", tmp_path / "arguments"
    hipcc.parent.mkdir(parents=True)
    clang = shlex.join([str(zig.path), "clang", *zig._flags])
    hipcc.write_text(f'#!/bin/sh\necho "$@" > {shlex.quote(str(log))}\nexec {clang} "$@"\n')
    hipcc.chmod(0o755)
    monkeypatch.setenv("ROCM_PATH", str(hipcc.parents[1]))
    monkeypatch.delenv("TILELANG_MFMA_COMPILER")
    built = toolchain.build(STORE, "gfx950", ["-DVALUE=0x111"])
    assert built.compiler.name == "hipcc"
    assert "0x111" in built.assembly
    assert "--offload-arch=gfx950" in log.read_text()
    assert "prelude" not in log.read_text()
