import os
import shlex
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from gemm_kit import compiled, matmul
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
    assert elf[8] == 3, "the ELF ABI version of code object 5, the newest that ROCm 6.0 loads"
    assert b"store.kd" in elf


def test_a_generic_target_gets_the_code_object_version_that_it_needs(zig):
    assert toolchain.build(STORE, "gfx9-4-generic", ["-DVALUE=1"]).code_object[8] == 4


def test_flags_that_leave_no_machine_code_to_pad_are_refused(zig):
    with pytest.raises(toolchain.CompileError, match=r"no machine code .*-emit-llvm"):
        toolchain.build(STORE, "gfx942", ["-DVALUE=1", "-emit-llvm"])


def test_second_build_comes_from_disk_and_flags_are_in_the_key(zig, monkeypatch):
    first = toolchain.build(STORE, "gfx942", ["-DVALUE=0x111"]).assembly
    assert "0x222" in toolchain.build(STORE, "gfx942", ["-DVALUE=0x222"]).assembly
    monkeypatch.setattr(compilers.processes, "run", None)
    assert toolchain.build(STORE, "gfx942", ["-DVALUE=0x111"]).assembly == first


def test_an_edit_to_the_users_header_is_seen(zig, tmp_path):
    folder = tmp_path / "my headers; $(x)"
    folder.mkdir()
    for value in ("0x111", "0x222"):
        (folder / "mine.h").write_text(f"#define VALUE {value}\n")
        built = toolchain.build("#include <mine.h>\n" + STORE, "gfx942", [f"-I{folder}"])
        assert value in built.assembly


@pytest.mark.parametrize(
    ("chip", "dtype"), [("gfx90a", "float16"), ("gfx942", "float16"), ("gfx950", "float8_e4m3fn")]
)
def test_precompiled_headers_leave_the_machine_code_alone(zig, chip, dtype):
    function = matmul((64, 64, 128), (128, 128, 512), dtype=dtype, stages=2)
    source = compiled(function, chip).get_kernel_source()
    assert zig.assembly(source, chip, []) == zig.assembly(source, chip, ["-DWITH_A_FLAG"])


def test_an_error_inside_a_precompiled_header_shows_both_lines(zig):
    source = "#include <tl_templates/hip/copy.h>\n__global__ void k(bool *p) { atomicOr(&p, p); }"
    with pytest.raises(toolchain.CompileError, match=r"(?s)atomics\.h:\d+.*kernel\.hip:2:"):
        toolchain.build(source, "gfx942")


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
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        used = toolchain.build(HUNGRY, "gfx942", ["-DN=100", "-DINDEX=j"]).resources["hungry"]
    assert 100 <= used.vgpr_count <= 128


@pytest.mark.parametrize(
    ("choice", "advice"), [("", "pip install ziglang=="), ("hipcc", "install ROCm")]
)
def test_missing_compiler_is_one_line(monkeypatch, choice, advice):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", choice)
    monkeypatch.setattr(compilers, "find_hipcc", lambda: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(toolchain.MissingCompilerError, match=advice) as caught:
        toolchain.build(STORE, "gfx942")
    assert "\n" not in str(caught.value)


LIMIT = "TILELANG_MFMA_COMPILE_SECONDS"


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class SlowCompiler:
    """A stand-in for hipcc that works for a minute, in a child and a grandchild."""

    def __init__(self, root):
        self._list = root / "processes"
        self._list.touch()
        script = root / "bin" / "hipcc"
        script.parent.mkdir()
        script.write_text(f"""#!/bin/sh
            [ "$1" = --version ] && exit
            echo $$ >> {shlex.quote(str(self._list))}
            case $1 in
                grandchild) exec sleep 60 ;;
                child) "$0" grandchild ;;
                *) "$0" child ;;
            esac
            exit 1
        """)
        script.chmod(0o755)

    def started(self):
        """The ids of its three processes, once all have started."""
        wait_until(lambda: self._list.read_text().count("\n") == 3)
        return [int(line) for line in self._list.read_text().split()]

    def assert_gone(self):
        def ended(pid):
            try:
                return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(ended, self.started())))


@pytest.fixture
def slow(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "hipcc")
    # A shell's background jobs, and their children, would otherwise ignore Ctrl-C.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield SlowCompiler(tmp_path)
    signal.signal(signal.SIGINT, previous)


def test_a_slow_compiler_is_stopped_with_its_children(slow, monkeypatch):
    monkeypatch.setenv(LIMIT, "1.5")
    message = rf"hipcc was still compiling after 1\.5 seconds.* smaller tiles.* {LIMIT}"
    with pytest.raises(toolchain.CompileTimeoutError, match=message) as caught:
        toolchain.build(STORE, "gfx942")
    assert isinstance(caught.value, ValueError)
    slow.assert_gone()


def test_an_interrupt_leaves_no_compiler_running(slow):
    def interrupt():
        slow.started()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        toolchain.build(STORE, "gfx942")
    slow.assert_gone()


def test_an_interrupted_compiler_interrupts_a_worker_thread(slow):
    """A terminal sends Ctrl-C to the whole process group, and Python tells only its main thread."""
    with ThreadPoolExecutor() as pool:
        building = pool.submit(toolchain.build, STORE, "gfx942")
        for pid in slow.started():
            assert os.getpgid(pid) == os.getpgrp()
            os.kill(pid, signal.SIGINT)
        assert isinstance(building.exception(), KeyboardInterrupt)


@pytest.mark.parametrize("seconds", ["0", "inf", "1e12", "3600"])
def test_the_limit_can_be_lifted(monkeypatch, seconds):
    monkeypatch.setattr(compilers.processes, "_DEFAULT_SECONDS", 1e-6)
    monkeypatch.setenv(LIMIT, seconds)
    assert "0x111" in toolchain.build(STORE, "gfx942", ["-DVALUE=0x111"]).assembly


@pytest.mark.parametrize("seconds", ["ten", "10m", "-1", "nan"])
def test_a_bad_limit_is_explained(monkeypatch, seconds):
    monkeypatch.setenv(LIMIT, seconds)
    with pytest.raises(ValueError, match=f"{LIMIT} is '{seconds}': set it to a number of seconds"):
        toolchain.build(STORE, "gfx942", ["-DVALUE=1"])


def test_a_bound_on_waves_reaches_only_the_kernel_that_it_names(zig):
    kernel = """extern "C" __global__ void __launch_bounds__(256) NAME(volatile float *x) {
      float held[140];
      _Pragma("unroll") for (float &each : held) each = x[threadIdx.x];
      _Pragma("unroll") for (float each : held) x[threadIdx.x] = each;
    }
    """
    unit = zig._unit(kernel.replace("NAME", "bound") + kernel.replace("NAME", "free"), "gfx942", [])
    used = toolchain.Listing("gfx942", unit.assembly({"bound": 4})).resources
    assert used["bound"].vgpr_count <= 128 < used["free"].vgpr_count


@pytest.mark.parametrize("find", [compilers.find_zig, compilers.find_hipcc])
def test_lds_writes_are_paired_only_where_no_agpr_is_used(find):
    compiler = find() or pytest.skip("needs hipcc")
    source = """#include <hip/hip_runtime.h>
    extern "C" __global__ void write(float *x) {
      __shared__ float tile[256];
      float value = x[threadIdx.x];
      asm volatile("" : "+FILE"(value));
      tile[threadIdx.x] = value, tile[threadIdx.x + 64] = -value;
      __syncthreads();
      x[threadIdx.x] = tile[127 - threadIdx.x];
    }"""
    vgprs, agprs = (compiler.assembly(source.replace("FILE", f), "gfx942", []) for f in "va")
    assert "ds_write2" in vgprs and "ds_write2" not in agprs
